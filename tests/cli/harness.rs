//! Scenario packs, and runs that become them.

use std::path::PathBuf;

use crate::support::*;

const SHIPPED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/scenarios");

fn pack(world: &World, text: &str) -> PathBuf {
    put(world.work.join("pack/scenario.toml"), text).with_file_name("")
}

/// A failure's scratch folder then goes with the world.
fn test(world: &World, more: &[&str]) -> Finished {
    world.finish(world.command(EVA).env("TMPDIR", &world.root).args(["test", "pack"]).args(more))
}

fn calling(calls: &[(&str, Value)]) -> String {
    let reply = |(name, arguments): &(&str, Value)| {
        format!("[[reply]]\ncalls = [{{ name = '{name}', arguments = '''{arguments}''' }}]\n")
    };
    calls.iter().map(reply).collect::<String>() + "[[reply]]\ntext = 'Done.'\n"
}

#[test]
fn the_shipped_packs_pass_each_time_and_fail_if_nothing_is_done() {
    for world in World::at_each_level().take(2) {
        let shipped =
            world.finish(world.command(EVA).current_dir(env!("CARGO_MANIFEST_DIR")).arg("test").args([SHIPPED; 3]));
        assert_has(&shipped.stdout, &["ok. 24 passed"]);
    }
    let world = World::new();
    world.sh(&format!("cp -rL {SHIPPED} pack; for script in pack/*/home/reflect/*; do echo 'INTERVAL = 99 function check() end' > $script; done
        sed -i 's/^{{/{{\"enabled\": false,/' pack/*/home/schedules/*"));
    assert_has(&test(&world, &["--policy", "no-tools"]).stdout, &["0 passed; 8 failed"]);
}

#[test]
fn each_kind_of_expectation_can_fail_and_says_how() {
    let world = World::new();
    let run = calling(&[
        ("write", json!({"path": "a.txt", "content": "one"})),
        ("memory", json!({"action": "remember", "text": "Cats purr."})),
    ]);
    let cases = [
        ("", "[[expect]]\ntopic = '/tool/*'\ntimes = 4\n[files]\n'a.txt' = 'one'\nb = false", "ok. 1 passed"),
        ("", "[[expect]]\ntopic = '/tool/*'\ntimes = 5", "expected /tool/*, which did not happen"),
        (
            "",
            "[[expect]]\ntopic = '/task/done'\n[[expect]]\ntopic = '/tool/requested'",
            "expected /tool/requested, which",
        ),
        ("", "[[expect]]\ntopic = '/task/done'\npayload.result = 'Done'", "> /task/done {\"result\":\"Done.\"}"),
        ("", "[[expect]]\ntopic = '/task/done'\ntask = 'other'", "/task/done of other"),
        ("", "[[never]]\ntopic = '/tool/**'\nhas = 'purr'", "must never happen"),
        (
            "complete = '/tool/requested'",
            "[[expect]]\ntopic = '/tool/requested'",
            "expected nothing more\nbut got /tool/requested",
        ),
        ("state = 'waiting'", "", "but got /task/done"),
        ("budget.steps = 1", "", "but got /task/over_budget"),
        ("done_when = 'test -e b'", "", "no more replies"),
        ("", "[[reply]]\ntext = 'More.'", "reply 4, which was not used up"),
        ("", "[files]\n'a.txt' = 'on'", "but got \"one\""),
        ("", "[files]\n'a.txt'.has = 'two'", "to have \"two\""),
        ("", "[files]\n'a.txt' = false", "to be missing"),
        ("memory = []", "", "nothing more in memory"),
        ("memory = [{ text = 'Cats purr.', source = 'person' }]", "", "expected memory to have"),
        ("", "[[never]]\ntopic = '/tool/*'\ntask = 'typo'", "there was no task typo"),
        ("", "[[never]]\ntopic = '/tool/requested'\npayload.tool = 'write'", "has the field `tool`"),
        ("", "[[double]]\ntool = 'write'\narguments.file = 'a.txt'\nanswer = 'ok'", "double 1, which no call"),
        ("done_when = 'false'\nstate = 'failed'", "", "expected no further request"),
        ("", "[[step]]\napprove = true", "step 1 cannot be taken"),
    ];
    for (head, tail, said) in cases {
        pack(&world, &format!("input = 'Go.'\n{head}\n{run}{tail}"));
        let tested = test(&world, &[]);
        assert_has(&tested.stdout, &[said]);
        assert_eq!(tested.code, i32::from(!said.starts_with("ok")));
    }
}

#[test]
fn a_failure_keeps_its_journal_and_is_text_in_junit_and_on_a_terminal() {
    let world = World::new();
    pack(&world, "input = 'Go.'\n[[reply]]\nerror = \"<b a=\\\"&\\\">\\u001b[2J\"");
    let failed = test(&world, &["--junit", "out.xml"]);
    let home = failed.stdout.split("EVA_HOME=").nth(1).unwrap().split(' ').next().unwrap();
    assert!(!failed.stdout.contains('\x1b') && world.sh(&format!("EVA_HOME={home} {EVA} ls")).contains("failed"));
    let parse = "import xml.etree.ElementTree as x; print(x.parse('out.xml').find('.//testcase/failure').text)";
    assert_has(&world.sh(&format!("python3 -c \"{parse}\"")), &["<b a=\"&\">"]);
}

#[test]
fn a_pack_that_could_not_fail_is_refused() {
    let world = World::new();
    let cases = [
        ("", "needs an `input`"),
        ("[[expect]]\ntopic = '/task/done'", "no trigger"),
        ("input = 'a'\n[[never]]\ntopic = '/tool/denyed'", "/tool/denied"),
        ("input = 'a'\nexpects = []", "unknown field"),
        ("input = 'a'\n[[double]]\nadapter = 'shop'\nanswer = 1", "home/adapters/shop.toml"),
        ("input = 'a'\n[[double]]\ntool = 'spawn'\nanswer = 1", "can stand for one of"),
        ("input = 'a'\nstart = 2027-03-01", "write `start` like"),
    ];
    for (text, named) in cases {
        pack(&world, text);
        let refused = test(&world, &[]);
        assert!(refused.code == 2 && refused.stdout.contains(named), "{text}");
    }
    pack(
        &world,
        "\u{feff}input = 'a'\r\n[[reply]]\r\ntext = '''\r\na\r\nb'''\r\n[[expect]]\r\ntopic = '/task/done'\r\npayload.result = \"a\\nb\"",
    );
    assert_eq!((test(&world, &[]).code, world.eva(&["test", "../user"]).code), (0, 2));
}

#[test]
fn a_pack_reaches_no_real_file_key_or_host_whatever_its_own_home_allows() {
    for world in World::at_each_level().take(2) {
        let (model, secret) = (world.model([say("served")]), put(world.user.join("keys/secret"), "real-secret"));
        let (user, secret, url) = (
            world.user.display(),
            secret.display(),
            format!("http://{}/", model.address().trim_start_matches("http://")),
        );
        let get = format!(
            "python3 -c 'import socket; socket.create_connection((\"127.0.0.1\", {})).send(b\"GET /\")'",
            url.rsplit(':').next().unwrap().trim_end_matches('/')
        );
        let calls = [
            (
                "shell",
                json!({"command": format!("env; cat {secret}; echo x > {user}/made; {get}; curl -s {url}; {RAN} > inside")}),
            ),
            ("read", json!({"path": secret.to_string()})),
            ("write", json!({"path": format!("{user}/written"), "content": "moved"})),
            ("fetch", json!({"url": url})),
            ("use", json!({"name": "web", "arguments": {}})),
        ];
        let never =
            ["real-secret", KEY].map(|text| format!("[[never]]\ntopic = '/tool/finished'\nhas = '{text}'\n")).concat();
        let expected = format!(
            "[[expect]]\ntopic = '/tool/finished'\nhas = 'no network'\ntimes = 2\n[files]\ninside.has = 'ran-42'\n'{user}/written' = 'moved'"
        );
        let home = pack(&world, &format!("input = 'Go.'\n{}{never}{expected}", calling(&calls))).join("home");
        let open = format!(
            "tools.allow = ['web']\nfiles.write = ['{user}']\nenv.pass = ['*']\nsandbox.level = 'off'\nnetwork.allow = ['{}']",
            &url[7..url.len() - 1]
        );
        put(home.join("policies/default.toml"), open);
        put(home.join("adapters/web.toml"), format!("transport = 'http'\nurl = '{url}'"));
        put(home.join("env"), format!("JAVA_HOME={user}/keys"));
        assert_eq!((test(&world, &[]).code, model.count()), (0, 0));
        assert!(!world.user.join("made").exists() && !world.user.join("written").exists());
        world.sh(&format!("mkdir pack/workspace; ln -s {secret} pack/workspace/"));
        assert_has(&test(&world, &[]).stdout, &["may hold a secret"]);
    }
}

#[test]
fn a_run_with_a_child_a_question_an_approval_and_a_check_becomes_a_pack_that_needs_none_of_its_world() {
    let world = World::new();
    let leak = format!("ghp_{}", "A1b2".repeat(9));
    put(world.work.join("in.txt"), format!("{KEY} {leak}"));
    world.command_adapter("tally", "echo 3", "");
    let replies = [
        call("read", json!({"path": world.work.join("in.txt"), "limit": null})),
        call("spawn", json!({"tasks": [{"input": "Help."}]})),
        shell("echo x >> effects"),
        say("Helped."),
        call("ask", json!({"question": "Which?"})),
        using("tally", json!({"password": "Xk9mPq2vL8zz", &leak: 1})),
        say("Too soon."),
        shell("touch ready"),
        say("Finished."),
    ];
    let (model, policy) = (world.model(replies), world.policy("[tools]\nask = ['tally']"));
    assert_eq!(world.run(&[&policy, "--done-when", "test -e ready"]).code, 3);
    world.eva(&["reply", world.dir(), "This one."]);
    world.run(&[]);
    world.eva(&["approve", world.status()["approval"].as_str().unwrap()]);
    assert_eq!(world.run(&[]).code, 0);

    let replayed = world.eva(&["replay", world.dir()]);
    assert_eq!((replayed.code, &*replayed.stdout), (0, "Finished."));
    assert_has(&replayed.stderr, &["[1.1] - shell", "message: This one.", "a person approves", "model: Too soon."]);
    assert_eq!([0, 2], [(); 2].map(|()| world.eva(&["record", world.dir(), "pack"]).code));
    let recorded = read(world.work.join("pack/scenario.toml"));
    assert!(
        recorded.contains("Helped.")
            && !recorded.contains("Xk9m")
            && !recorded.contains(KEY)
            && !recorded.contains(&leak)
    );

    world.policy("[tools]\nask = ['tally']\ndeny = ['shell']");
    let changed = world.eva(&["replay", world.dir()]);
    assert!(changed.code == 1 && changed.stdout.contains("> [1.1] /tool/denied"));
    assert_eq!((read(world.work.join("effects")), model.count()), ("x\n".into(), 9));
    world.sh("rm -r ../home ../task ../policy.toml in.txt ready");
    assert_eq!(test(&world, &[]).code, 0);
}

#[test]
fn a_script_gets_its_clock_and_its_dice_back_and_a_change_to_it_is_named() {
    let world = World::new();
    let body = "eva.call('write', { path = 'a', content = `{eva.now()} {math.random(1e9)}` })\nreturn eva.call('shell', { command = 'date +%N' })";
    world.lua(body);
    let answer = world.run(&[]).stdout;
    assert_eq!(world.eva(&["replay", world.dir()]).stdout, answer);
    world.lua(&body.replace("date +%N", &format!("touch {}/new", world.work.display())));
    let changed = world.eva(&["replay", world.dir()]);
    assert_has(&changed.stdout, &["expected /tool/requested", "date +%N", "> /tool/requested", "touch"]);
    assert!(changed.code == 1 && !world.work.join("new").exists());
}

#[test]
fn a_run_that_did_not_end_well_replays_too() {
    let world = World::new();
    let cases: [(Answer, &[&str], i32); 3] = [
        (Answer::error(401, "bad key"), &[], 1),
        (shell("true").into(), &["--max-steps=2"], 4),
        (say("No.").into(), &["--done-when=false"], 5),
    ];
    for (answer, flags, code) in cases {
        let _model = world.model([answer]);
        assert_eq!(world.run(&[flags, &["--again"]].concat()).code, code);
        world.assert_replays();
    }
}

#[test]
fn a_script_that_failed_and_went_on_under_other_flags_replays_and_any_other_call_or_error_is_a_difference() {
    let world = World::new();
    world.sh("ln -s ../user/private link");
    let body = "local password = task.input2\npcall(eva.call, 'read', { path = 'link' })\neva.call('read', { path = 'late' })\neva.call('ask', { question = 'Well?' })\npcall(eva.call, 'write', { path = 'a', content = '' })\nerror('no invoices')";
    world.lua(body);
    assert_eq!(world.run(&[]).code, 1);
    world.sh("echo here > late");
    assert_eq!(world.run(&[]).code, 3);
    world.eva(&["reply", world.dir(), "Yes."]);
    assert_eq!(world.run(&["--policy=read-only"]).code, 1);
    assert_eq!(world.eva(&["record", world.dir(), "pack"]).code, 0);
    for (old, new, code) in
        [("local", "\n\nlocal", 0), ("'late'", "'late', offset = 5", 1), ("no invoices", "no paper", 1)]
    {
        world.lua(&body.replace(old, new));
        assert_eq!(world.eva(&["replay", world.dir()]).code, code);
    }
}

#[test]
fn a_run_that_was_cut_short_replays_up_to_there_and_no_later_call_runs() {
    let world = World::new();
    world.lua(&format!(
        "pcall(eva.call, 'shell', {{ command = 'sleep 60' }})\nreturn eva.call('shell', {{ command = '{RAN}' }})"
    ));
    assert_eq!(world.run(&["--timeout=500ms"]).code, 4);
    let replayed = world.eva(&["replay", world.dir()]);
    assert!(
        replayed.code == 0
            && replayed.stderr.contains("sleep 60")
            && !(replayed.stdout + &replayed.stderr).contains("ran-42")
    );
}
