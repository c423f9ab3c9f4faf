//! Adapters: their transports, their sandboxes and their faults.

use crate::support::*;

#[test]
fn finding_a_capability_does_not_authorise_it() {
    let world = World::new();
    world.command_adapter("count", RAN, "");
    let calls = || [looking_up("what runs things"), looking_up("count"), using("count", json!({}))];
    let told = world.results(calls(), &[]);
    assert!(told.iter().all(|told| told.contains("denied") && !told.contains("ran-42")));
    assert_has(&told[2], &["allow = [\"count\"]"]);
    assert_eq!(world.results(calls(), &[&world.allow(&["count"])])[2], "ran-42\n");
    for closing in ["deny = ['count']", "deny = ['run']", "deny = ['use']"] {
        assert_has(
            &world
                .results([using("count", json!({}))], &[&world.policy(&format!("[tools]\nallow = ['*']\n{closing}"))])
                [0],
            &["denied"],
        );
    }
    world.spec(json!({"policy": "read-only"}));
    assert_has(&world.results(calls(), &[&world.allow(&["count"])])[2], &["denied"]);
}

#[test]
fn a_capability_under_ask_waits_for_a_person() {
    let world = World::new();
    world.command_adapter("count", RAN, "");
    let model = world.model([using("count", json!({})), say("ok")]);
    assert_eq!(world.run(&[&world.policy("[tools]\nask = ['count']")]).code, 3);
    world.eva(&["approve", world.status()["approval"].as_str().unwrap()]);
    assert_eq!((world.run(&[]).code, model.last().results()), (0, vec!["ran-42\n".into()]));
}

#[test]
fn an_adapter_has_its_own_sandbox_and_its_own_secrets() {
    for world in World::at_each_level().step_by(2) {
        world.sh("echo from-workspace > file; mkdir ../given; echo from-given > ../given/file; git init -q");
        world.set("PIN", "4 \"71");
        let script = format!(
            "ls -A | wc -l; cat {0}/work/file {0}/given/file {0}/task/input.txt {0}/home/adapters/a.toml; echo \"$PIN\" ${{#PIN}} $OPENAI_API_KEY; python3 -c 'import json,os; print(json.dumps(os.environ[\"PIN\"]))'",
            world.root.display()
        );
        world.command_adapter("a", &script, "secrets = ['PIN']\n[files]\nread = ['../given']");
        world.command_adapter(
            "b",
            "cd $EVA_WORKSPACE; touch made; echo x > .git/hooks/pre-commit; true",
            "[files]\nwrite = ['.']",
        );
        let flag = world.policy("[tools]\nallow = ['a', 'b']\n[env]\npass = ['*']");
        let told = world.results([using("a", json!({})), shell("echo pin=$PIN."), using("b", json!({}))], &[&flag]);
        assert_eq!(told[..2], ["0\nfrom-given\n[masked PIN] 5\n\"[masked PIN]\"\n", "pin=.\n"]);
        assert!(world.work.join("made").exists() && !world.work.join(".git/hooks/pre-commit").exists());
        world.sh("rm made; echo oops >> ../home/adapters/a.toml");
        let flag = world.policy("extends = 'read-only'\n[tools]\nallow = ['b']\n[env]\npass = ['*']");
        assert_eq!(
            world.results([using("b", json!({})), shell("echo pin=$PIN.")], &[&flag]),
            ["(no output)", "pin=.\n"]
        );
        assert!(!world.work.join("made").exists());
    }
}

#[test]
fn errors_say_whether_a_retry_can_help() {
    let (world, hook) =
        (World::new(), Webhook::start(&[(429, "slow"), (404, "gone"), (200, "{\"n\": \"x\"}"), (200, "{\"n\": 1}")]));
    world.command_adapter("busy", "echo try-later >&2; exit 75", "");
    world.command_adapter("wrong", "exit 2", "");
    world.command_adapter("slow", "echo stuck >&2; sleep 60", "timeout = '300ms'");
    world.command_adapter("flood", "yes", "");
    world.command_adapter("keyless", RAN, "secrets = ['ABSENT']");
    world.adapter(
        "web",
        &format!("transport = 'http'\nurl = '{}'\n[output_schema]\nproperties.n.type = 'number'", hook.url),
    );
    world.adapter("broken", "transport = 'http'\nurl = 'x'\ncommand = ['y']");
    let cases: [(_, &[_]); 10] = [
        ("busy", &["exit code 75", "try-later", "(a retry may help)"]),
        ("wrong", &["exit code 2", "will not help"]),
        ("slow", &["timed out after 300ms", "stuck", "may have taken effect"]),
        ("flood", &["output is over"]),
        ("keyless", &["ABSENT", "will not help"]),
        ("broken", &["broken.toml", "`command` has no meaning"]),
        ("web", &["429", "(a retry may help)"]),
        ("web", &["404", "will not help"]),
        ("web", &["breaks its output schema", "/n"]),
        ("web", &["{\"n\": 1}"]),
    ];
    let told = world.results(cases.map(|(name, _)| using(name, json!({"a": 1}))), &[&world.allow(&["*"])]);
    cases.iter().zip(&told).for_each(|((_, parts), told)| assert_has(told, parts));
    assert_eq!(hook.heard()[0], json!({"a": 1}));
}

#[test]
fn a_key_stays_the_same_until_its_call_succeeds_and_only_an_idempotent_call_is_repeated() {
    for idempotent in [true, false] {
        let world = World::new();
        let script = format!(
            "cd {}; echo $EVA_IDEMPOTENCY_KEY >> keys; test $(wc -l < keys) != 1 || sleep 60",
            world.work.display()
        );
        world.command_adapter("pay", &script, &format!("idempotent = {idempotent}\n[files]\nwrite = ['.']"));
        let model = world.model([using("pay", json!({})), using("pay", json!({})), say("ok")]);
        let process = world.start(&[&world.allow(&["pay"])]);
        until(|| read(world.work.join("keys")).ends_with('\n'));
        drop(process);
        assert_eq!(world.run(&[]).code, 0);
        let keys: Vec<_> = read(world.work.join("keys")).lines().map(String::from).collect();
        assert_eq!(
            (model.last().results()[0].contains("interrupted"), keys.len()),
            (!idempotent, 2 + usize::from(idempotent))
        );
        assert!(keys[0] == keys[1] && keys.get(2) != Some(&keys[0]));
    }
}

#[test]
fn concurrency_holds_across_tasks() {
    let world = World::new();
    let script =
        format!("cd {}; mkdir busy || touch clash; sleep 0.05; rmdir busy; echo >> runs", world.work.display());
    world.command_adapter("one", &script, "concurrency = 1\n[files]\nwrite = ['.']");
    let agent =
        put(world.root.join("a.lua"), "function run() return eva.call('use', { name = 'one', arguments = {} }) end");
    assert_eq!(
        world
            .eva(&[
                "map",
                "--input",
                "{}",
                "--agent",
                agent.to_str().unwrap(),
                &world.allow(&["one"]),
                "1",
                "2",
                "3",
                "4"
            ])
            .code,
        0
    );
    assert!(read(world.work.join("runs")).len() == 4 && !world.work.join("clash").exists());
}

#[test]
fn a_server_that_hangs_or_dies_hurts_only_itself_and_leaves_no_process() {
    for world in World::at_each_level().step_by(2) {
        world.set("SERVER_KEY", "made-up-server-key");
        world.server_adapter("s", "count hang die refuse shot", "timeout = '3s'\nsecrets = ['SERVER_KEY']");
        world.adapter("absent", "transport = 'mcp'\ncommand = ['bash', '-c', 'echo no-such-module >&2; exit 9']");
        let cases: [(_, _, &[_]); 13] = [
            ("s.count", json!({}), &["call 1"]),
            ("s.count", json!({}), &["call 2"]),
            ("s.odd name/v1.2", json!({"n": 21}), &["{\"n\":42}"]),
            ("s.odd name/v1.2", json!({"n": "x"}), &["was not run", "/n"]),
            ("s.odd name/v1.2", json!({"n": 0}), &["breaks its output schema"]),
            ("s.sloppy", json!({}), &["caf\u{fffd} \u{1f600}", "hologram"]),
            ("s.refuse", json!({}), &["no such row"]),
            ("s.shot", json!({}), &["image/png", "shown here", ".png"]),
            ("s.hang", json!({}), &["timed out", "last-words of hang [masked SERVER_KEY]"]),
            ("s.die", json!({}), &["has died", "last-words of die", "may have taken effect"]),
            ("absent.any", json!({}), &["exit code 9", "no-such-module"]),
            ("s", json!({}), &["- s.count()", "- s.odd name/v1.2(n)"]),
            ("s.count", json!({}), &["call 1"]),
        ];
        let told = world.results(
            cases.clone().map(|(name, arguments, _)| using(name, arguments)),
            &[&world.allow(&["s", "absent.*"])],
        );
        cases.iter().zip(&told).for_each(|((.., parts), told)| assert_has(told, parts));
        assert!(!is_locked(world.home.join("adapters/s/server.py")));
    }
}

#[test]
fn a_server_starts_only_when_used_and_ends_when_its_agent_is_killed() {
    let world = World::new();
    world.server_adapter("s", "count hang", "");
    let server = world.home.join("adapters/s/server.py");
    assert_has(&world.results([looking_up("s")], &[])[0], &["denied"]);
    let model = world.model([Answer::Stalled(say("never"))]);
    let process = world.start(&["--again", &world.allow(&["s.hang"])]);
    until(|| model.count() == 1);
    assert!(model.last().raw.contains("- s (many tools") && !is_locked(&server));
    drop(process);
    let _model = world.model([using("s.hang", json!({}))]);
    let process = world.start(&[]);
    until(|| is_locked(&server));
    drop(process);
    until(|| !is_locked(&server));
}

#[test]
fn a_lua_adapter_is_held_to_its_manifest_and_its_calls_are_journalled() {
    let world = World::new();
    put(world.work.join("file"), "secret");
    let calls = format!(
        "eva.call('shell', {{ command = '{RAN}' }}), select(2, pcall(eva.call, 'read', {{ path = '{}/file' }}))",
        world.work.display()
    );
    put(
        world.home.join("adapters/l.lua"),
        format!("function run(arguments, context) return {{ arguments.n + 1, context.env.A, {calls} }} end"),
    );
    world.adapter("l", "transport = 'lua'\nscript = 'l.lua'\n[env]\nA = 'from-env'");
    let told =
        world.results([using("l", json!({"n": 1}))], &[&world.policy("[tools]\nallow = ['l']\ndeny = ['shell']")]);
    assert_has(&told[0], &["[2,\"from-env\",\"ran-42\\n\"", "denied"]);
    assert_eq!(world.events("/adapter/called")[0]["call"]["name"], "shell");
}

#[test]
fn list_and_check_report_each_adapter_by_itself() {
    let world = World::new();
    world.server_adapter("server", "count", "");
    world.command_adapter("sick", RAN, "health = ['bash', '-c', 'echo no-disk >&2; exit 1']");
    world.command_adapter("well", "grep -q ping", "health = { ping = true }");
    world.adapter("absent", "transport = 'command'\ncommand = ['no-such-program']");
    world.adapter("broken", "transport = 'command'\ntoken = 'made-up-key");
    world.adapter("shell", "transport = 'command'\ncommand = ['true']");
    let broken: Vec<_> = world.rows(&["adapter", "list"]).iter().map(|row| row["error"].is_string()).collect();
    assert_eq!(broken, [false, true, false, true, false, false]);
    let checked = world.eva(&["adapter", "check"]);
    assert_has(
        &checked.stdout,
        &["no-such-program is not to be found", "line 2", "3 tools: count", "no-disk", "well is ok"],
    );
    assert!(
        checked.code == 1
            && !checked.stdout.contains("made-up-key")
            && world.eva(&["adapter", "check", "well"]).code == 0
    );
    assert!(world.states().is_empty());
}

#[test]
fn imported_servers_work_and_their_keys_stay_out_of_their_manifests() {
    let world = World::new();
    let server = put(world.root.join("project/server.py"), include_str!("../support/mcp_server.py"));
    put(world.home.join("env"), "\u{feff}KEPT=1");
    let servers = json!({"mcpServers": {
        "my.db": {"command": "python3", "args": [server, "die"], "env": {"SERVER_KEY": "made-up 'key' #1", "PORT": 5, "MAX_TOKENS": 1000}},
        "web": {"type": "http", "url": "https://example.com/mcp", "headers": {"Authorization": "Bearer made-up-token"}},
        "old": {"type": "sse", "url": "https://example.com/sse"},
        "off": {"command": "x", "disabled": true},
    }});
    let file = put(world.root.join("claude.json"), servers.to_string());
    let import = || world.eva(&["adapter", "import", file.to_str().unwrap()]);
    assert_has(&import().stdout, &["my-db.toml", "web.toml", "older SSE", "off: skipped"]);
    assert_has(&import().stdout, &["was left as it is"]);
    assert!(
        !world.sh("cat ../home/adapters/*").contains("made-up") && read(world.home.join("env")).starts_with("KEPT=1\n")
    );
    assert_has(
        &world.results([using("my-db.die", json!({}))], &[&world.allow(&["my-db"])])[0],
        &["last-words of die [masked MY_DB_SERVER_KEY]"],
    );
}

#[test]
fn the_chat_example_posts_and_can_carry_notices() {
    let (world, hook) = (World::new(), Webhook::start(&[]));
    world.example_adapter("chat", &[]);
    world.set("CHAT_URL", format!("{}/services/T0/B0/X", hook.url));
    world.results([using("chat", json!({"text": "<!here>"}))], &[&world.allow(&["chat"])]);
    let _model = world.model([say("done")]);
    world.schedule("s", json!({"schedule": "09:00", "task": "Go.", "notify": "chat"}));
    assert_eq!(world.eva(&["schedule", "run", "s"]).code, 0);
    assert_eq!(hook.heard(), [json!({"text": "&lt;!here&gt;"}), json!({"text": "s\ndone"})]);
}

#[test]
fn the_serial_example_talks_to_a_device_on_a_pseudo_terminal() {
    let device = "import os, pty, tty\nours, theirs = pty.openpty()\ntty.setraw(theirs)\nopen('../port', 'w').write(os.ttyname(theirs))
os.write(ours, b'stale\\r\\n')\nfor line in os.fdopen(ours, 'rb'): os.write(ours, b'got ' + line)";
    for world in World::at_each_level().step_by(2) {
        let _device = Running(world.command("python3").args(["-c", device]).spawn().unwrap());
        until(|| !read(world.root.join("port")).is_empty());
        let port = read(world.root.join("port"));
        world.example_adapter("serial", &[("/dev/ttyUSB0", &port)]);
        let calls = [
            using("serial", json!({"line": "$(id) %s"})),
            using("serial", json!({"line": "a\nb"})),
            shell(&format!("echo x > {port}")),
        ];
        let told = world.results(calls, &[&world.allow(&["serial"])]);
        assert!(told[0] == "got $(id) %s" && told[1].contains("not run") && told[2].contains("exit code"));
        assert_eq!(world.eva(&["adapter", "check"]).code, 0);
    }
}
