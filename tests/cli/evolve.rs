//! Feedback, proposals and their gates, generations, the evolver and comparisons.

use crate::support::*;

fn skill(name: &str, body: &str) -> (String, String) {
    (format!("skills/{name}/SKILL.md"), format!("---\nname: {name}\ndescription: Books invoices.\n---\n{body}\n"))
}

fn file(path: &str, text: &str) -> (String, String) {
    (path.into(), text.into())
}

impl World {
    fn draft(&self, files: &[(String, String)]) -> String {
        let dir = self.root.join(format!("draft-{}", fastrand::u64(..)));
        files.iter().for_each(|(path, text)| drop(put(dir.join(path), text)));
        dir.display().to_string()
    }

    fn propose_dir(&self, dir: &str) -> Value {
        let finished = self.eva(&["evolve", "propose", dir, "--json"]);
        let proposal: Value = serde_json::from_str(&finished.stdout).unwrap();
        assert_eq!(finished.code, i32::from(proposal["state"] == "refused"));
        proposal
    }

    fn propose(&self, files: &[(String, String)]) -> Value {
        self.propose_dir(&self.draft(files))
    }

    #[track_caller]
    pub fn activate(&self, files: &[(String, String)]) -> String {
        let proposal = self.propose(files);
        assert_eq!(self.eva(&["approve", proposal["id"].as_str().unwrap()]).code, 0, "{proposal}");
        self.rows(&["snapshot", "list"]).pop().unwrap()["id"].as_str().unwrap().into()
    }
}

#[test]
fn every_ending_leaves_feedback_and_skills_get_a_track_record() {
    let world = World::new();
    for name in ["aged", "better", "ledger"] {
        let (path, text) = skill(name, "Do it.");
        put(world.home.join(path), if name == "ledger" { text.replace("Books invoices", "Other") } else { text });
    }
    put(world.task.join("input.txt"), "Book the invoices.");
    world.results([call("use", json!({"name": "better"})), shell("echo oops; exit 3")], &["--done-when", "true"]);
    let _model = world.model([call("use", json!({"name": "aged"})), say("no")]);
    assert_eq!(world.run(&["--again", "--done-when", "false"]).code, 5);
    assert_eq!(world.run(&[]).code, 5);
    let rows = world.rows(&["evolve", "feedback"]);
    assert_eq!(
        (&rows[0]["outcome"], &rows[0]["checks"], &rows[0]["steps"], &rows[0]["skills"]),
        (&json!("done"), &json!(1), &json!(3), &json!(["better"]))
    );
    assert_has(&rows[0]["failures"].to_string(), &["shell", "oops", "exit code 3"]);
    assert_eq!((rows.len(), &rows[1]["outcome"], &rows[1]["job"]), (2, &json!("unverified"), &rows[0]["job"]));
    let listed = world.rows(&["skill", "list"]);
    assert_eq!(
        listed.iter().map(|row| json!([row["uses"], row["success_rate"]])).collect::<Value>(),
        json!([[1, 0.0], [1, 1.0], [0, null]])
    );
    let offered = || {
        world.prompt("Book the invoices.", &[]);
        world.events("/context/opened")[0]["pack"].clone()
    };
    assert_eq!(offered(), json!(["better", "aged"]));
    put(world.home.join("skills/aged/links.toml"), "replaces = ['better']\nneeds = ['ledger']");
    assert_eq!(offered(), json!(["aged", "ledger"]));
    assert_has(&world.eva(&["skill", "list"]).stdout, &["1 uses, 100% done", "[needs ledger]"]);
}

#[test]
fn each_gate_refuses_its_kind_and_keeps_nothing_of_it() {
    let world = World::new();
    let server = world.model([say("reached")]);
    put(
        world.home.join("policies/default.toml"),
        format!("[network]\nallow = ['{}']\n[files]\nwrite = ['~']", server.address()),
    );
    put(world.home.join("adapters/chat.toml"), "transport = 'command'\ncommand = ['true']");
    world.sh("mkdir -p ../home/skills ../user/own; ln -s ../../user/own ../home/skills/linked");
    let checked = |script: &str| vec![skill("a", "x"), file("skills/a/check.sh", script)];
    let cases = [
        ("L1", vec![file("config.toml", "")]),
        ("L1", vec![file("reflect/x.lua", "")]),
        ("L1", vec![file("adapters/x.toml", "")]),
        ("L1", vec![file("skills/a/.git/config", "")]),
        ("L1", vec![skill("linked", "x")]),
        ("L1", vec![file("capabilities/chat.luau", "-- x\nfunction run() end")]),
        ("L1", vec![file("proposal.toml", "retire = ['skills/../policies']")]),
        ("L2", (0..6).map(|n| file(&format!("rules/{n}.md"), "Be brief.")).collect()),
        ("L2", ["a", "b", "c"].map(|name| skill(name, "x")).into()),
        ("L2", vec![file("rules/long.md", &"word ".repeat(200))]),
        ("L3", vec![skill("a", KEY)]),
        ("L3", vec![skill("a", "x"), file(&format!("skills/a/{KEY}"), "x")]),
        ("L3", vec![skill("a", "Card 4111 1111 1111 1111")]),
        ("L4", checked("rm -rf ~")),
        ("L5", checked(&format!("echo x > {}/made", world.user.display()))),
        (
            "L5",
            checked(&format!(
                "python3 -c \"import socket; socket.create_connection(('127.0.0.1', {}))\"",
                &server.address()[10..]
            )),
        ),
        ("L5", vec![file("skills/a/SKILL.md", "No front matter.")]),
        ("L5", vec![skill("a", "x"), file("skills/a/links.toml", "needs = ['absent']")]),
        ("L5", vec![file("capabilities/sum.luau", "-- Sums.\nfunction sum() end")]),
    ];
    for (gate, files) in cases {
        let proposal = world.propose(&files);
        assert_eq!(
            (&proposal["gate"], proposal["verdicts"].as_array().unwrap().len()),
            (&json!(gate), gate[1..].parse().unwrap()),
            "{proposal}"
        );
    }
    let with_link = world.draft(&[skill("a", "x")]);
    world.sh(&format!("ln -s $EVA_HOME/env {with_link}/skills/a/notes.md"));
    assert_eq!(world.propose_dir(&with_link)["gate"], "L1");
    world.sh(&format!("! grep -rE '{KEY}|4111 1111' $EVA_HOME; test ! -e ~/made"));
    assert_eq!((server.count(), world.rows(&["approve"]).len()), (0, 0));
    let windows = [
        file("skills/a/SKILL.md", &format!("\u{feff}{}", skill("a", "x").1.replace('\n', "\r\n"))),
        file("skills/a/check.sh", &format!("{RAN}\r\ntrue\r\n")),
    ];
    assert_eq!(world.propose(&windows)["state"], "pending");
    assert_has(&world.eva(&["approve"]).stdout, &["change skills/a", "L5 passed", "ran-42", "+name: a"]);
}

#[test]
fn the_homes_packs_are_played_with_the_change() {
    let world = World::new();
    put(
        world.home.join("scenarios/a/scenario.toml"),
        "input = 'Go'\nreply = [{ text = 'ok' }]\nnever = [{ topic = '/context/opened', has = 'French' }]",
    );
    assert_has(
        &world.propose(&[file("rules/a.md", "Answer in French.")]).to_string(),
        &["refused", "L5", "must never happen"],
    );
    assert_has(
        &world.propose(&[file("rules/a.md", "Answer briefly.")]).to_string(),
        &["pending", "1 scenario packs pass"],
    );
}

#[test]
fn a_change_reaches_new_tasks_and_running_ones_keep_their_generation() {
    for world in World::at_each_level().take(2) {
        put(world.home.join(skill("a", "").0), skill("a", "by-hand").1);
        put(world.user.join("own/SKILL.md"), skill("own", "linked-text").1);
        world.sh("ln -s ../../user/own ../home/skills/own");
        for (old, new) in [("by-hand", "first"), ("first", "second")] {
            let _model = world.scripted(|request| match &request.results()[..] {
                [] => shell("touch waiting; until rm go; do sleep 0.01; done 2>/dev/null"),
                [_] => call("use", json!({"name": "a"})),
                [_, loaded] if loaded.contains("start at ") => shell(&format!(
                    "cat {}/notes",
                    loaded.split("start at ").nth(1).unwrap().split(',').next().unwrap()
                )),
                results => say(&results.join("\n")),
            });
            put(world.home.join("skills/a/notes"), format!("notes-{old}"));
            let running = world.start(&["--again"]);
            until(|| std::fs::remove_file(world.work.join("waiting")).is_ok());
            world.activate(&[
                skill("a", new),
                file("skills/a/notes", "newer"),
                file("rules/tone.md", &format!("Rule {new}.")),
            ]);
            put(world.work.join("go"), "");
            assert_eq!(running.code(), 0);
            assert_has(&read(world.task.join("result.txt")), &[&format!("{old}\n"), &format!("notes-{old}")]);
        }
        assert_has(&world.prompt("Hello", &[]).0, &["Rule second."]);
        let results = world.results(
            [
                call("use", json!({"name": "a"})),
                call("use", json!({"name": "own"})),
                shell("echo x > $0; cat ../home/journal/evolve.jsonl"),
            ],
            &[],
        );
        assert_has(&results.concat(), &["second", "linked-text"]);
        assert!(!results[2].contains("topic"));
    }
}

#[test]
fn a_capability_is_a_script_that_needs_a_policy_and_reaches_nothing() {
    let world = World::new();
    let script = "-- Doubles `n`.\nfunction run(given) return `{given.n * 2} {(pcall(eva.call, 'read', { path = given.path }))}` end";
    world.activate(&[file("capabilities/double.luau", script)]);
    let using =
        || call("use", json!({"name": "double", "arguments": {"n": 21, "path": put(world.work.join("a"), "x")}}));
    assert_has(&world.results([using()], &[])[0], &["denied", "allow"]);
    assert_eq!(world.results([using()], &[&world.policy("[tools]\nallow = ['double']")]), ["42 false"]);
    world.assert_replays();
}

#[test]
fn a_stale_proposal_is_refused_and_snapshots_lose_no_edit() {
    let world = World::new();
    world.config("max_agents = 3");
    let first = world.activate(&[skill("a", "one"), skill("b", "one")]);
    let [stale, other] =
        [skill("a", "two"), file("proposal.toml", "retire = ['skills/b']")].map(|file| world.propose(&[file]));
    put(world.home.join(skill("a", "").0), skill("a", "edited").1);
    assert_eq!(world.eva(&["approve", stale["id"].as_str().unwrap()]).code, 1);
    assert_eq!(world.eva(&["approve", other["id"].as_str().unwrap()]).code, 0);
    assert!(!world.home.join("skills/b").exists());
    assert_eq!(world.eva(&["snapshot", "restore", &first]).code, 0);
    assert_eq!(world.sh("cat ../home/skills/{a,b}/SKILL.md | grep -c one"), "2");
    let snapshots = world.rows(&["snapshot", "list"]);
    assert_eq!(
        snapshots.iter().map(|row| row["cause"].clone()).collect::<Value>(),
        json!(["found", "proposal", "found", "proposal", "restore"])
    );
    assert!(snapshots[1]["digests"]["config.toml"].is_string() && snapshots[1]["checks"][4]["gate"] == "L5");
    assert_eq!(world.eva(&["audit", "verify", "--head", snapshots[1]["head"].as_str().unwrap()]).code, 0);
    world.sh("rm $(grep -l edited ../home/objects/*)");
    assert_eq!(
        world.rows(&["snapshot", "list"]).iter().map(|row| row["restorable"].clone()).collect::<Value>(),
        json!([true, true, false, false, true])
    );
    assert_eq!(world.eva(&["snapshot", "restore", snapshots[2]["id"].as_str().unwrap()]).code, 1);
}

#[test]
fn only_the_homes_policy_approves_and_only_the_kinds_that_it_names() {
    let world = World::new();
    let trusting = "[evolve]\napprove = ['rule']";
    assert_has(&world.run(&[&world.policy(trusting)]).stderr, &["only a policy in the home"]);
    put(world.home.join("policies/default.toml"), trusting);
    assert_eq!(world.propose(&[file("rules/a.md", "Be brief.")])["state"], "active");
    assert_eq!(world.propose(&[file("rules/a.md", "Be long."), skill("a", "x")])["state"], "pending");
}

#[test]
fn a_kill_at_any_point_of_an_activation_leaves_all_old_or_all_new() {
    let world = World::new();
    put(world.home.join(skill("a", "").0), skill("a", "old").1);
    put(world.home.join("rules/a.md"), "old");
    let proposal = world.propose(&[skill("a", "new"), file("rules/a.md", "new")]);
    let id = proposal["id"].as_str().unwrap();
    world.sh("cp -a ../home ../saved");
    let count = || {
        world.sh("cat ../home/{skills/a/SKILL.md,rules/a.md} | grep -c new || test $? = 1 -a -s ../home/rules/a.md -a -s ../home/skills/a/SKILL.md")
    };
    world.kill_at_each_point(
        &[EVA, "approve", id],
        || drop(world.sh("rm -r ../home; cp -a ../saved ../home")),
        || {
            let state = world.rows(&["evolve", "list"])[0]["state"].clone();
            assert!([json!(["0", "pending"]), json!(["2", "active"])].contains(&json!([count(), state])));
            assert_eq!((world.eva(&["approve", id]).code == 0, count()), (state == "pending", "2".into()));
        },
    );
}

#[test]
fn the_evolver_says_whether_it_was_idle_busy_or_finished() {
    let world = World::new();
    world.config("[evolve]\ninterval = 0\ndaily = 2");
    let hold = put(world.root.join("hold"), "");
    let (held, reflection) = (hold.clone(), json!({"repeated": "a", "worked": "b", "failed": "c"}));
    let answer = json!({"reflection": reflection, "rules": {"short": "Be brief."}, "skills": {"s": {"description": "A: b", "instructions": "c"}},
        "links": [{"skill": "s", "kind": "replaces", "to": "old"}]});
    let model = world.scripted(move |request| match request.tools.is_empty() {
        true => (until(|| !held.exists()), say(&answer.to_string())).1,
        false if request.results().is_empty() => shell(RAN),
        false => say("ok"),
    });
    let evolve = || serde_json::from_str::<Value>(&world.eva(&["evolve", "run", "--json"]).stdout).unwrap();
    world.run(&[]);
    assert_eq!((&evolve()["state"], model.count()), (&json!("idle"), 2));
    world.run(&["--done-when", "true"]);
    let killed = Running(world.command(EVA).args(["evolve", "run"]).spawn().unwrap());
    model.until_asked("Reflect on");
    assert_has(&model.last().user(), &["Do the job.", "ran-42", "checks: true"]);
    assert_eq!(evolve()["state"], "busy");
    drop(killed);
    std::fs::remove_file(hold).unwrap();
    let outcome = evolve();
    assert_eq!(
        (&outcome["state"], &outcome["proposal"]["kinds"]),
        (&json!("finished"), &json!(["rule", "skill", "link"]))
    );
    assert_eq!((world.states().len(), &evolve()["state"]), (2, &json!("idle")));
    for expected in ["finished", "daily"] {
        world.run(&["--again", "--done-when", "true"]);
        assert_has(&evolve().to_string(), &[expected]);
    }
}

#[test]
fn a_comparison_runs_each_side_in_a_fresh_workspace_and_changes_nothing() {
    let world = World::new();
    let proposal = world.propose(&[file("rules/a.md", "Write the file.")]);
    let _model =
        world.scripted(|request| match request.raw.contains("Write the file.") && request.results().is_empty() {
            true => shell("cp seed made; rm seed"),
            false => say("ok"),
        });
    put(world.work.join("seed"), "x");
    world.spec(json!({"done_when": "test -s made", "attempts": 1}));
    let scores =
        world.rows(&["evolve", "compare", "current", proposal["id"].as_str().unwrap(), world.dir(), "--runs", "2"]);
    assert_eq!(
        scores.iter().map(|score| json!([score["runs"], score["verified"], score["steps"]])).collect::<Value>(),
        json!([[2, 0, 2], [2, 2, 4]])
    );
    assert_eq!(world.sh("ls . ../task | xargs; ls ../home/generations"), ".: seed ../task: input.txt task.json");
    world.shell("cp seed made", &[]);
    let _model = world.model([say("nothing to do")]);
    assert_eq!(world.rows(&["evolve", "compare", "current", "current", world.dir()])[0]["verified"], 0);
}

#[test]
fn a_change_is_rolled_back_for_its_own_failures_and_not_for_others() {
    let (world, hook) = (World::new(), Webhook::start(&[]));
    world.config(&format!("notify = '{}'", hook.url));
    world.spec(json!({"output_schema": {"type": "number"}, "attempts": 1}));
    let _model = world.scripted(|request| match request.user() {
        input if input.contains("13") => Answer::error(401, "bad key"),
        input => say(if input.contains("Hard") || input.contains('7') { "seven" } else { "1" }).into(),
    });
    let run =
        |input: &str, times| (0..times).map(|_| world.run(&["--again", "--input", input]).stderr).collect::<String>();
    run("Count to 1", 5);
    world.activate(&[file("rules/a.md", "Spell numbers out.")]);
    let both = world.activate(&[skill("unrelated", "x")]);
    assert!(!(run("Hard job", 5) + &run("Count to 13", 5) + &run("Count to 7", 3)).contains("rolled back"));
    assert_has(&run("Count to 7", 1), &["rolled back", "5 of 5", "0 of 4"]);
    assert!(!world.home.join("rules/a.md").exists());
    assert_eq!(world.rows(&["evolve", "list"])[0]["state"], "rolled_back");
    assert_has(&json!(hook.heard()).to_string(), &["rolled back"]);
    assert!(world.home.join("skills/unrelated").exists());
    world.eva(&["snapshot", "restore", &both]);
    assert!(!run("Count to 7", 5).contains("rolled back") && world.rows(&["evolve", "list"])[0]["state"] == "active");
}
