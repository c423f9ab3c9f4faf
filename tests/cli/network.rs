//! Commands and the gate's proxy.

use crate::support::*;

/// Python's own client, which heeds the proxy's variables.
const GET: &str = r#"get() { python3 -c 'import sys, urllib.request as u; print(u.urlopen(sys.argv[1], b"{}").read().decode())' "$1" 2>&1 | tail -n 1; }"#;

/// Speaks to the proxy itself, on one connection.
fn through_proxy(requests: &[String]) -> String {
    let script = format!(
        "import os, socket, time\ns = socket.create_connection(('127.0.0.1', int(os.environ['https_proxy'].rsplit(':')[2])))
for request in {}:\n  s.sendall(request.encode()); time.sleep(0.2); print(s.recv(9999).split(b'\\r')[0].decode())",
        json!(requests)
    );
    format!("python3 - <<'E'\n{script}\nE")
}

#[test]
fn commands_reach_the_allowed_hosts_and_no_others_at_every_level() {
    for world in World::at_each_level() {
        let (open, closed) = (Webhook::start(&[(200, "from-open")]), Webhook::start(&[]));
        let (open_at, closed_at) = (&open.url[7..], &closed.url[7..]);
        let flag = world.policy(&format!("[network]\nallow = ['{open_at}']"));
        let post =
            |target: &str| format!("POST {target} HTTP/1.1\r\nhost: {closed_at}\r\ncontent-length: 2\r\n\r\n{{}}");
        let calls = [
            shell(&format!("{GET}; get {}; get {}; get http://denied.invalid/x", open.url, closed.url)),
            shell(&through_proxy(&[post(&open.url), post(&closed.url)])),
            shell(&through_proxy(&[format!("CONNECT {closed_at} HTTP/1.1\r\n\r\n")])),
            shell(&through_proxy(&[format!("CONNECT {open_at} HTTP/1.1\r\n\r\n"), post("/")])),
        ];
        let told = world.results(calls, &[&flag]);
        assert_has(&told[0], &["from-open", "refused", "403", "allow = [\"denied.invalid\"]"]);
        let statuses =
            told[1..].iter().map(|told| told.lines().filter_map(|line| line.get(9..12)?.parse().ok()).collect());
        assert_eq!(statuses.collect::<Vec<Vec<u16>>>(), [vec![200, 403], vec![403], vec![200, 200]]);
        assert_eq!((open.heard().len(), closed.heard().len()), (3, 0));
        assert_eq!((world.events("/network/connected").len(), world.events("/network/denied").len()), (3, 3));
    }
}

#[test]
fn a_wildcard_opens_no_private_address_and_a_denied_capability_closes_all() {
    for world in World::at_each_level().step_by(2) {
        let hook = Webhook::start(&[]);
        let by_name = hook.url.replace("127.0.0.1", "localhost");
        let command = format!("{GET}; {RAN}; no_proxy= NO_PROXY= get {by_name}; get {}", hook.url);
        for policy in
            ["[network]\nallow = ['*']", "[tools]\ndeny = ['network']\n[network]\nallow = ['localhost', '127.0.0.1']"]
        {
            assert_has(&world.shell(&command, &[&world.policy(policy)]), &["ran-42", "403", "denied"]);
        }
        assert!(hook.heard().is_empty());
        world.shell(&command, &[&world.policy("[network]\nallow = ['localhost', '127.0.0.1']")]);
        assert_eq!(hook.heard().len(), 2);
    }
}

#[test]
fn an_adapters_hosts_are_its_own() {
    for world in World::at_each_level().step_by(2) {
        let (its, tasks) = (Webhook::start(&[(200, "for-adapter")]), Webhook::start(&[(200, "for-task")]));
        let both = format!("{GET}; get {}; get {}", its.url, tasks.url);
        world.command_adapter("a", &both, &format!("[network]\nallow = ['{}']", &its.url[7..]));
        let flag = world.policy(&format!("[tools]\nallow = ['a']\n[network]\nallow = ['{}']", &tasks.url[7..]));
        let told = world.results([using("a", json!({})), shell(&both)], &[&flag]);
        assert!(
            told[0].contains("for-adapter")
                && told[1].contains("for-task")
                && its.heard().len() + tasks.heard().len() == 2
        );
        assert_eq!(world.events("/network/connected")[0]["adapter"], "a");
    }
}

#[test]
fn without_namespaces_a_socket_can_neither_listen_nor_be_aimed_elsewhere() {
    for world in World::at_each_level().skip(1) {
        let (open, closed) = (Webhook::start(&[]), Webhook::start(&[]));
        let port = |hook: &Webhook| hook.url[17..].to_owned();
        let script = format!(
            "import ctypes, socket\nnew, there = socket.socket, ('127.0.0.1', {})
def again(s): s.connect(('127.0.0.1', {})); print('connected'); ctypes.CDLL(None).connect(s.fileno(), bytes(16), 16); s.connect(there)
for attempt in [lambda: new().listen(), lambda: new().bind(('127.0.0.1', 0)), lambda: again(new()), lambda: new().sendto(b'x', socket.MSG_FASTOPEN, there),
    lambda: new(type=socket.SOCK_DGRAM), lambda: new(socket.AF_INET6), lambda: new(proto=262)]:
  try: attempt(); print('open')
  except OSError: print('closed')",
            port(&closed),
            port(&open)
        );
        let told = world.shell(
            &format!("python3 - <<'E'\n{script}\nE"),
            &[&world.policy(&format!("[network]\nallow = ['{}']", &open.url[7..]))],
        );
        assert!(told.matches("closed").count() == 7 && told.contains("connected") && closed.heard().is_empty());
    }
}
