//! The tools, as the model meets them.

use std::os::unix::fs::PermissionsExt;

use crate::support::*;

fn read_call(path: &str) -> Reply {
    call("read", json!({"path": path}))
}

#[test]
fn a_flood_keeps_its_start_its_end_and_a_capped_copy() {
    let world = World::new();
    let told = world.shell(
        "echo first-$((1+1)); head -c 100000000 /dev/zero | tr '\\0' x; printf '\\n\\377last-%s' 4; exit 37",
        &[],
    );
    assert_has(&told, &["first-2", "\u{fffd}last-4", "exit code 37"]);
    let copy = read(told.split("read ").nth(1).unwrap().split(" for more").next().unwrap());
    assert!(told.len() < 20_000 && copy.starts_with("first-2") && (8 << 20..9 << 20).contains(&copy.len()));
}

#[test]
fn nothing_that_waits_makes_a_call_hang() {
    for world in World::at_each_level().take(2) {
        world.sh("git init -q; git config user.name A; git config user.email a@example.com; git commit -q --allow-empty -m one");
        let endless = call("shell", json!({"command": format!("{RAN}; yes"), "timeout": 0.3}));
        let told = world.results(
            [
                shell(&format!("yes > /dev/stderr & sleep 60 & {RAN} > out")),
                shell(&format!("cat; git log; git commit --allow-empty; : < /dev/tty; {RAN}")),
                endless,
            ],
            &[],
        );
        assert_eq!(read(world.work.join("out")), "ran-42\n");
        assert_has(&told[1], &["one", "empty commit message", "/dev/tty", "ran-42"]);
        assert_has(&told[2], &["ran-42", "timed out after 300ms"]);
    }
}

#[test]
fn a_background_process_lives_between_commands_and_ends_with_the_task() {
    for world in World::at_each_level() {
        let serve = format!(
            "(setsid {} &); (while :; do echo noise; sleep 0.01; done) & echo $! > pid; until [ -e lock.held ]; do sleep 0.01; done",
            holding("lock")
        );
        let told = world.results(
            [shell(&serve), shell("sleep 0.1; flock -n lock true || echo held; kill $(cat pid) && echo killed")],
            &[],
        );
        assert_eq!(told[1], "held\nkilled\n");
        assert!(!is_locked(world.work.join("lock")));
    }
}

#[test]
fn read_pages_through_text_and_knows_other_files() {
    let world = World::new();
    world.sh("seq 100000 > long; printf 'a\\0b' > binary; printf 'caf\\351' > latin; printf '\\377\\376h\\0i\\0' > wide; mkfifo pipe; mkdir d; touch empty");
    let part = call("read", json!({"path": "long", "offset": "7", "limit": 2}));
    let calls = ["long", "binary", "latin", "wide", "pipe", ".", "empty"].map(read_call);
    let told =
        world.results(calls.into_iter().chain([part, call("read", json!({"path": "long", "offset": 200_000}))]), &[]);
    assert!(told[0].len() < 20_000 && told[0].ends_with("4021\n[Lines 1 to 4021. Go on with offset=4022.]"));
    let expected = [
        "not text",
        "caf\u{fffd}\n[This file is not UTF-8",
        "hi",
        "not a regular file",
        "binary\nd/\n",
        "(empty)",
        "7\n8\n[Lines 7 to 8",
        "only 100000 lines",
    ];
    told[1..].iter().zip(expected).for_each(|(told, part)| assert_has(told, &[part]));
}

#[test]
fn a_pdf_is_read_as_text_and_a_broken_one_fails_only_its_call() {
    let world = World::new();
    put(world.work.join("a.pdf"), pdf("Invoice 4711"));
    put(world.work.join("b.pdf"), "%PDF-1.4 and nothing more");
    let told = world.results(["a.pdf", "b.pdf"].map(read_call), &[]);
    assert!(told[0] == "Invoice 4711" && told[1].contains("damaged"));
}

#[test]
fn write_and_edit_keep_a_files_mode_and_a_link_to_it() {
    let world = World::new();
    world.sh("printf 'one\\r\\ntwo\\r\\n' > run.sh; echo old > other; chmod 751 run.sh other; ln -s run.sh link");
    world.results(
        [
            call("edit", json!({"path": "link", "old": "one\ntwo", "new": "1\n2"})),
            call("write", json!({"path": "other", "content": "new"})),
        ],
        &[],
    );
    assert_eq!([read(world.work.join("run.sh")), read(world.work.join("other"))], ["1\r\n2\r\n", "new"]);
    assert!(
        ["run.sh", "other"]
            .iter()
            .all(|name| world.work.join(name).metadata().unwrap().permissions().mode() & 0o777 == 0o751)
    );
    assert!(world.work.join("link").is_symlink());
}

#[test]
fn the_file_tools_and_commands_share_one_private_temporary_folder() {
    for world in World::at_each_level().take(2) {
        let write = call("write", json!({"path": "/tmp/eva-test-note", "content": "one"}));
        let told = world.results(
            [
                write,
                shell("cat $TMPDIR/eva-test-note; echo two > $TMPDIR/b; echo \" $TMPDIR\""),
                read_call("$TMPDIR/b"),
            ],
            &[],
        );
        let scratch = told[1].strip_prefix("one ").unwrap().trim();
        assert_eq!(told[2], "two\n");
        assert!(!std::path::Path::new(scratch).exists() && !std::path::Path::new("/tmp/eva-test-note").exists());
    }
}

#[test]
fn fetch_gives_markdown_and_checks_every_redirect() {
    let world = World::new();
    let closed = Model::start(|_| Answer::Http(200, String::new(), b"private".into()));
    let elsewhere = closed.url.clone();
    let site = Model::start(move |request| match &*request.path {
        "/page" => Answer::Http(
            200,
            "content-type: text/html; charset=iso-8859-1\r\n".into(),
            b"<script>x()</script><h1>Caf\xe9</h1>".into(),
        ),
        "/moved" => Answer::Http(302, "location: /page\r\n".into(), vec![]),
        "/away" => Answer::Http(302, format!("location: {elsewhere}\r\n"), vec![]),
        _ => Answer::Http(404, String::new(), b"no such page".into()),
    });
    let urls = ["moved", "away", "absent"]
        .map(|page| format!("{}/{page}", site.url))
        .into_iter()
        .chain(["file:///etc/passwd".into()]);
    let policy = world.policy(&format!("[network]\nallow = [\"{}\"]", site.address()));
    let told = world.results(urls.map(|url| call("fetch", json!({"url": url}))), &[&policy]);
    assert_eq!((&*told[0], closed.count()), ("# Café", 0));
    assert_has(&told[1], &["denied", &format!("allow = [\"{}\"]", closed.address())]);
    assert!(told[2].contains("404") && told[3].contains("denied"));

    let by_name = call("fetch", json!({"url": site.url.replace("127.0.0.1", "localhost") + "/page"}));
    assert_has(
        &world.results([by_name.clone()], &[&world.policy("[network]\nallow = [\"*\"]")])[0],
        &["denied", "private address"],
    );
    assert_eq!(world.results([by_name], &[&world.policy("[network]\nallow = [\"localhost\"]")])[0], "# Café");
}

#[test]
fn a_mistake_goes_back_to_the_model_with_its_cure() {
    let told = World::new().results(
        [call("teleport", json!({})), call("shell", json!({"cmd": "ls"})), call("write", json!({"path": "a"}))],
        &[],
    );
    assert_has(&told[0], &["teleport", "shell, read"]);
    assert!(told[1].contains("`command`") && told[2].contains("`content`"));
}

#[test]
fn a_plain_command_means_what_it_does_to_bash() {
    let world = World::new();
    world.sh("echo 'echo no-shebang' > script; chmod +x script");
    let told = world.results(["./script", "absent-program -x", "exit 3", "printenv PWD", "umask"].map(shell), &[]);
    assert!(
        told[0] == "no-shebang\n"
            && told[1].contains("command not found\n[exit code 127]")
            && told[2] == "[exit code 3]"
    );
    assert!(told[3].trim_end() == world.work.to_str().unwrap() && told[4].starts_with('0'));
}
