//! Backups, formats, upgrades, `eva gc` and `eva doctor`.

use std::path::PathBuf;

use crate::support::*;

fn state_of(world: &World) -> String {
    world.sh("cd $EVA_HOME; find . -type f | sort | xargs sha256sum")
}

#[test]
fn a_backup_among_running_tasks_restores_whole_and_without_keys() {
    let world = World::new();
    put(world.home.join("env"), "SOME_TOKEN=value-of-the-env-file");
    world.eva(&["memory", "add", "A fact."]);
    world.activate(&[("rules/a.md".into(), "A rule.".into())]);
    let model = world.scripted(|request| {
        if request.results().len() < 3 { shell(&format!("echo {}", request.number)) } else { say("ok") }
    });
    let _map = Running(
        world
            .command(EVA)
            .args(["map", "--jobs=3", "--input", "{}"])
            .args((0..500).map(|n| n.to_string()))
            .stderr(std::process::Stdio::null())
            .spawn()
            .unwrap(),
    );
    for round in 1..4 {
        until(|| model.count() > 10 * round);
        world.set("EVA_HOME", world.home.display());
        assert_eq!(world.eva(&["backup", "b.tgz"]).code, 0);
        assert_has(&world.eva(&["restore", "b.tgz"]).stderr, &["has data"]);
        world.set("EVA_HOME", put(world.root.join(format!("new-{round}/env")), "A=kept").parent().unwrap().display());
        assert_eq!((world.eva(&["restore", "b.tgz"]).code, world.eva(&["audit", "verify"]).code), (0, 0));
        assert!(world.states().contains(&"interrupted".into()));
        assert_has(
            &world.sh(&format!(
                "{EVA} memory list; cat $EVA_HOME/{{env,rules/a.md}}; ! zcat b.tgz | grep -a value-of-the"
            )),
            &["A fact.", "A=kept", "A rule."],
        );
    }
    let whole = std::fs::read(world.work.join("b.tgz")).unwrap();
    world.set("EVA_HOME", world.root.join("last").display());
    let flipped = |at: usize| [&whole[..at], &[!whole[at]], &whole[at + 1..]].concat();
    for damaged in [whole[..whole.len() - 5].into(), flipped(whole.len() / 2), flipped(whole.len() - 6), b"text".into()]
    {
        put(world.work.join("bad"), damaged);
        assert!(world.eva(&["restore", "bad"]).code > 0 && world.states().is_empty());
    }
    assert_has(&world.eva(&["backup", "bad"]).stderr, &["is no backup"]);
}

#[test]
fn a_kill_at_any_point_of_a_restore_leaves_nothing_or_all() {
    let world = World::new();
    world.lua("return 'ok'");
    world.run(&[]);
    world.eva(&["backup", "b"]);
    world.kill_at_each_point(
        &[EVA, "restore", "b"],
        || drop(world.sh("rm -r ../home; mkdir ../home; echo A=1 > ../home/env")),
        || {
            let was_restored = world.home.join("journal/home.jsonl").exists();
            assert_eq!(world.eva(&["restore", "b"]).code == 0, !was_restored);
            assert_eq!((world.states(), read(world.home.join("env"))), (vec!["done".into()], "A=1\n".into()));
        },
    );
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let world = World::new();
    world.eva(&["memory", "add", "A fact."]);
    world.eva(&["backup", "b"]);
    put(world.home.join("format"), "99\n");
    let before = state_of(&world);
    for command in [&["ls"][..], &["gc"], &["run", "Go"], &["backup", "c"]] {
        let finished = world.eva(command);
        assert!(finished.code == 2 && finished.stderr.contains("newer eva"));
    }
    assert_eq!(state_of(&world), before);
    world.set("EVA_HOME", world.root.join("new").display());
    world.sh("mkdir x; tar -xzf b -C x; cd x; sed -i 's/\"format\":[0-9]*/\"format\":99/' eva-backup.json; tar -czf ../b eva-backup.json journal");
    assert_has(&world.eva(&["restore", "b"]).stderr, &["newer eva"]);
}

/// A copy of eva that can be replaced, and a candidate that runs `first` and then the real one.
fn installed(world: &World, first: &str) -> (String, PathBuf) {
    let own = world.root.join("bin/eva");
    world.sh(&format!("mkdir -p ../bin; rm -f ../bin/*; ln {EVA} ../bin/eva || cp {EVA} ../bin/eva"));
    let candidate = put(world.root.join("candidate"), format!("#!/bin/sh\n{first}\nexec {EVA} \"$@\"\n"));
    (own.display().to_string(), candidate)
}

#[test]
fn an_upgrade_hands_reflect_over_without_losing_or_doubling_work() {
    let world = World::new();
    let model = world.scripted(|request| match request.user().contains("slow") && request.results().is_empty() {
        true => shell("touch waiting; until [ -e go ]; do sleep 0.02; done; echo once >> effects"),
        false => say("ok"),
    });
    world.trigger("hourly.lua", "INTERVAL = '1h'\nfunction check() return 'slow' end\nfunction on_done(ending) eva.log('ended ' .. ending.state) end");
    world.trigger("events.lua", "TOPICS = '/n'\nfunction check(event) return 'event ' .. event.payload end");
    put(world.home.join("scenarios/a/scenario.toml"), "input = 'Go'\nreply = [{ text = 'ok' }]");
    let (own, candidate) = installed(&world, "");
    let (log, is_new) = (world.root.join("log"), || read(&own).starts_with("#!"));
    let mut reflect =
        Running(world.command(&own).arg("reflect").stderr(std::fs::File::create(&log).unwrap()).spawn().unwrap());
    until(|| world.work.join("waiting").exists());
    let upgrade = |first: &str| {
        put(&candidate, format!("#!/bin/sh\n{first}\nexec {EVA} \"$@\"\n"));
        world.finish(world.command(&own).arg("upgrade").arg(&candidate))
    };
    for (first, said) in [
        ("exit 0", "no eva"),
        ("[ $1 = test ] && exit 1", "`eva test`"),
        ("[ $1 = reflect ] && exit 9", "old binary is back"),
    ] {
        let finished = upgrade(first);
        assert!(finished.code == 1 && finished.stderr.contains(said) && !is_new());
    }
    let emitter = Running(
        world
            .command("bash")
            .args(["-c", &format!("for n in $(seq 40); do {EVA} emit /n $n; sleep 0.03; done")])
            .spawn()
            .unwrap(),
    );
    assert!(upgrade("").code == 0 && is_new(), "{}", read(&log));
    assert_eq!((emitter.code(), read(&log).matches("ready, with 2").count()), (0, 2));
    put(world.work.join("go"), "");
    until(|| read(&log).contains("ended done") && world.states() == ["done"; 41]);
    assert_eq!(
        (model.count(), read(world.work.join("effects")), reflect.0.try_wait().unwrap()),
        (42, "once\n".into(), None)
    );
}

#[test]
fn a_kill_at_any_point_of_an_upgrade_leaves_one_binary_or_the_other() {
    let world = World::new();
    let (own, candidate) = installed(&world, "");
    world.sh("ln ../bin/eva ../old");
    world.kill_at_each_point(
        &[&own, "upgrade", candidate.to_str().unwrap()],
        || drop(world.sh("rm -rf ../bin/* ../home; ln ../old ../bin/eva")),
        || {
            world.sh(&format!("[ ../bin/eva -ef ../old ] || cmp ../bin/eva ../candidate; {own} audit verify"));
        },
    );
}

#[test]
fn gc_removes_old_tasks_and_spares_what_is_still_needed() {
    let world = World::new();
    let _model = world.scripted(|request| match (&*request.user(), request.results().len()) {
        ("ask", _) => call("ask", json!({"question": "Which?"})),
        ("hang", _) => shell(&holding("lock")),
        ("note", 0) => call("memory", json!({"action": "remember", "text": "A note."})),
        ("tree", 0) => call("spawn", json!({"tasks": ["child"]})),
        ("write", 0) => shell("echo only-here > a"),
        _ => say("ok"),
    });
    for input in ["ask", "note", "tree", "write"] {
        world.eva(&["run", input]);
    }
    world.finish(world.command(EVA).args(["run", "write"]).current_dir(&world.user));
    world.run(&[]);
    world.run(&["--again"]);
    let _running = Running(world.command(EVA).args(["run", "hang", "--policy", "default"]).spawn().unwrap());
    until(|| world.work.join("lock.held").exists());
    let head = world.eva(&["audit", "verify"]).stdout;
    assert_eq!(world.rows(&["gc"])[0]["tasks"], 0);
    assert_eq!((&world.rows(&["gc", "--keep=0", "--dry-run"])[0]["tasks"], world.states().len()), (&json!(4), 9));
    assert_eq!(world.rows(&["gc", "--keep=0"])[0]["spared"], 3);
    assert_eq!(world.states(), ["waiting", "done", "done", "done", "running"]);
    assert_eq!((world.eva(&["audit", "verify", "--head", &head]).code, world.run(&[]).stdout), (0, "ok".into()));
    assert_eq!(world.sh("ls ../home/journal | grep -c '^[0-9]'; cat ../home/tasks/*/work/a"), "5\nonly-here");
    assert_has(&world.eva(&["diff", world.rows(&["ls"])[2]["id"].as_str().unwrap()]).stdout, &["+only-here"]);
    assert_eq!(world.rows(&["gc", "--keep=0", "--with-work"])[0]["tasks"], 1);
}

#[test]
fn reflect_applies_the_retention() {
    let world = World::new();
    let _model = world.model([say("ok")]);
    world.config("keep = '1s'");
    world.eva(&["run", "Go"]);
    assert_eq!(world.states(), ["done"]);
    let _reflect = world.reflect(&[]);
    until(|| world.states().is_empty());
}

#[test]
fn the_doctor_names_each_problem_with_its_cure() {
    let world = World::new();
    let problems = || {
        let rows = world
            .eva(&["doctor", "--json"])
            .stdout
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect::<Vec<Value>>();
        rows.into_iter()
            .filter(|row| row["ok"] == false)
            .map(|row| format!("{} {}\n", row["check"], row["cure"]))
            .collect::<String>()
    };
    assert_has(&problems(), &["model", "export ANTHROPIC_API_KEY"]);
    let model = world.model([Answer::json(json!({})), Answer::error(401, "no")]);
    assert_eq!((world.eva(&["doctor"]).code, &*model.last().path), (0, "/v1/models"));
    world.schedule("daily", json!({"schedule": "09:00", "task": "Go"}));
    put(world.home.join("adapters/gone.toml"), "transport = 'mcp'\ncommand = ['no-such-program']");
    put(world.home.join("policies/default.toml"), "[sandbox]\nlevel = 'off'");
    world.sh("chmod 755 ../home");
    assert_has(
        &problems(),
        &["check OPENAI_API_KEY", "eva service install", "adapters/gone.toml", "remove `level", "chmod 700"],
    );
    world.config("modle = 1");
    assert_has(&problems(), &["home"]);
}

#[test]
fn a_backup_has_linked_parts_and_a_restore_takes_no_file_for_a_cache() {
    let world = World::new();
    world.lua("return 'ok'");
    world.run(&[]);
    world.sh("mv ../home/journal ../disk; ln -s ../disk ../home/journal; echo x > ../home/index.md; echo A=1 > ../home/env-old");
    assert_has(&world.eva(&["backup", "b"]).stderr, &["with 1 tasks"]);
    assert_eq!(world.sh("tar -tzf b | grep -e ^index -e ^env"), "index.md");
    world.set("EVA_HOME", put(world.root.join("new/index.html"), "x").parent().unwrap().display());
    assert_has(&world.eva(&["restore", "b"]).stderr, &["has data"]);
}
