//! Children on a cluster, with a stand-in for Slurm. `tests/slurm.rs` has the real one.

use std::path::PathBuf;
use std::process::Stdio;

use crate::support::*;

const HANG: &str = "echo once >> effects; flock lock sh -c 'touch lock.held; until [ -e go ]; do sleep 0.02; done'";

impl World {
    fn with_slurm(self, config: &str) -> Self {
        let stand_in = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/support/slurm.py");
        self.sh(&format!("mkdir ../bin ../slurm ../nodes; for name in sbatch squeue scancel scontrol; do ln -s {stand_in} ../bin/$name; done"));
        self.set("PATH", format!("{}/bin:/usr/local/bin:/usr/bin:/bin", self.root.display()));
        self.set("FAKE_SLURM", self.root.join("slurm").display());
        self.config(&format!("[slurm]\nscratch = '{}/nodes'\n{config}", self.root.display()));
        self
    }

    fn map(&self, words: &[&str]) -> std::process::Command {
        let mut command = self.command(EVA);
        command.args(["map", "--on", "slurm", "--input", "{}", "--out", self.dir()]).args(words);
        command
    }

    fn jobs(&self) -> Vec<PathBuf> {
        self.root
            .join("slurm")
            .read_dir()
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .filter(|path| path.is_dir())
            .collect()
    }

    /// Returns once the item `hang` is in its command.
    fn start_hanging(&self, items: &[&str]) -> (Model, Running) {
        let model = self.scripted(|request| match (request.user().starts_with("hang"), &request.results()[..]) {
            (true, []) => shell(HANG),
            (_, results) => say(&format!("{} {}", request.user(), results.concat())),
        });
        let running = Running(self.map(items).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap());
        until(|| self.work.join("lock.held").exists());
        (model, running)
    }

    fn assert_whole(&self) {
        assert_eq!(self.eva(&["audit", "verify"]).code, 0);
        assert!(!self.states().iter().any(|state| state == "running" || state == "interrupted"));
    }
}

#[test]
fn a_map_runs_in_arrays_and_its_journals_join_the_tree() {
    for world in World::at_each_level().take(2) {
        let world = world.with_slurm(
            "items = 2\npartition = 'short'\ntime = '90s'\nmemory = '1GiB'\ncpus = 2\noptions = ['--qos=low']",
        );
        put(world.home.join("rules/a.md"), "A rule.");
        world.eva(&["memory", "add", "--pin", "A constraint."]);
        let probe = format!(
            "{RAN}; cat {}/config.toml ../nodes/*/*/outpost.json; echo $OPENAI_API_KEY; grep -rls '{}''{}' ../task; true",
            world.home.display(),
            &KEY[..5],
            &KEY[5..]
        );
        let model = world.scripted(move |request| match (request.user().as_str(), &request.results()[..]) {
            ("0", []) => call("spawn", json!({"tasks": ["deeper"]})),
            ("1", []) => call("memory", json!({"action": "remember", "text": "A note."})),
            (_, []) => shell(&probe),
            (_, results) => say(&results.concat().replace('\n', " ")),
        });
        let policy = world.policy(&format!("[files]\nread = ['{}', '../nodes']", world.home.display()));
        let finished = world.finish(&mut world.map(&["0", "1", "2", "3", "4", "5", "6", "7", &policy]));
        assert_eq!(
            (
                finished.code,
                finished.stdout.matches("ran-42").count(),
                finished.stdout.matches("denied: on a cluster").count()
            ),
            (0, 7, 1)
        );
        assert!(
            ["[slurm]", "relay", "masked", "../task"].iter().all(|seen| !finished.stdout.contains(seen)),
            "{}",
            finished.stdout
        );
        assert_has(&model.last().raw, &["A rule.", "A constraint."]);
        let arguments = read(world.root.join("slurm/arguments"));
        assert_has(
            &arguments,
            &["--partition=short --time=2 --mem=1024M --cpus-per-task=2 --qos=low", "--array=0-2", "--array=0-0"],
        );
        let sent: u64 = model.requests().iter().map(|request| request.raw.len() as u64 / 4).sum();
        assert_eq!(
            (world.status()["usage"]["input_tokens"].as_u64(), world.rows(&["report", world.dir()]).len()),
            (Some(sent), 10)
        );
        world.assert_whole();

        until(|| world.sh("ls -A ../nodes/*").is_empty());
        assert!(!world.task.join(".slurm").exists() && !arguments.contains(KEY));
    }
}

#[test]
fn a_lost_or_requeued_job_loses_no_item_and_repeats_no_command() {
    let lost = "echo NODE_FAIL > state; kill -9 $(cat pid)";
    // The first run is still alive when the second begins.
    let requeued = "SLURM_ARRAY_TASK_ID=0 sh script || true";
    for mishap in [lost, requeued] {
        let world = World::new().with_slurm("agents = 1");
        let (model, running) = world.start_hanging(&["a", "hang", "b"]);
        world.sh(&format!("cd {}; {mishap}", world.jobs()[0].display()));
        assert_eq!((running.code(), read(world.work.join("effects")), model.count()), (0, "once\n".into(), 4));
        assert_has(&read(world.task.join("tasks/1/result.txt")), &["interrupted"]);
        assert!(!is_locked(world.work.join("lock")) && world.jobs().len() == 2);
        world.assert_whole();
    }
}

#[test]
fn a_parent_that_is_run_again_finds_its_job_and_steers_it() {
    let world = World::new().with_slurm("agents = 1");
    let (model, running) = world.start_hanging(&["a", "hang", "b"]);
    until(|| world.states() == ["running", "done", "running"]);
    drop(running);
    let running = world.start(&[]);
    until(|| world.states() == ["running", "done", "running"]);
    put(world.task.join("inject_message.txt"), "Hurry.");
    until(|| read(world.task.join("tasks/1/output.txt")).contains("Hurry."));
    put(world.work.join("go"), "");
    assert_eq!((running.code(), world.jobs().len(), model.count()), (0, 1, 4));
    assert_eq!(
        read(world.task.join("tasks/1/result.txt")).split_whitespace().collect::<Vec<_>>(),
        ["hang", "Hurry.", "(no", "output)"]
    );
    world.assert_whole();
}

#[test]
fn a_stop_cancels_the_jobs_and_so_does_a_lease_that_runs_out() {
    for is_stopped in [true, false] {
        let world = World::new().with_slurm(if is_stopped { "agents = 1" } else { "agents = 1\nlease = '2s'" });
        let (model, running) = world.start_hanging(&["hang", "b"]);
        until(|| world.states().len() == 2);
        if is_stopped {
            world.eva(&["stop", world.dir()]);
            assert_eq!((running.code(), world.states()), (130, vec!["stopped".to_owned(); 2]));
            assert_eq!(read(world.jobs()[0].join("state")), "CANCELLED");
        } else {
            drop(running);
        }
        until(|| !is_locked(world.work.join("lock")) && world.sh("ls -A ../nodes/*").is_empty());
        (!is_stopped).then(|| {
            assert_has(&world.eva(&["--task-dir", "../task/tasks/0"]).stderr, &["a job on the cluster has this task"])
        });
        assert_eq!(
            (model.count(), world.run(&[]).code, model.count(), read(world.work.join("effects"))),
            (1, 0, 3, "once\n".into())
        );
        world.assert_whole();
    }
}

#[test]
fn a_forged_journal_is_not_taken_in() {
    let world = World::new().with_slurm("");
    let (_model, running) = world.start_hanging(&["hang"]);
    world.sh("cd ../task/.slurm/*/0; sed s/hang/fine/ 1 > .forged; mv .forged $(ls | grep -c '^[0-9]')");
    assert_eq!(running.code(), 1);
    assert_has(&world.status().to_string(), &["not written by eva"]);
    until(|| !is_locked(world.work.join("lock")));
}

#[test]
fn what_keeps_jobs_from_running_is_named() {
    let attempt = |world: World, code, part: &str| {
        let model = world.model([say("ok")]);
        let finished = world.finish(&mut world.map(&["a", "b", "c"]));
        assert_has(&finished.stderr, &[part]);
        assert_eq!((finished.code, model.count()), (code, if code == 0 { 3 } else { 0 }));
        (code == 0).then(|| world.assert_replays());
    };
    let with = |name: &str, value: &str| {
        let world = World::new().with_slurm("items = 1");
        world.set(name, value.replace("TASK", world.dir()));
        world
    };
    attempt(with("PATH", "/no/slurm"), 2, "sbatch is not on PATH");
    attempt(World::new().with_slurm("partition = 'absent'"), 1, "invalid partition");
    attempt(World::new().with_slurm("eva = '/no/such/eva'"), 1, "/no/such/eva: not found");
    attempt(with("UNSEEN", "TASK"), 1, "its node cannot see");
    attempt(with("MOST_JOBS", "1"), 0, "in 1 jobs");
}

#[test]
fn shares_hold_the_budget_and_what_one_child_leaves_goes_to_another() {
    for (steps, code) in [(6, 0), (100, 1)] {
        let world = World::new().with_slurm("");
        let model = world.scripted(move |request| match request.results().len() {
            taken if request.user() == "long" && taken < steps => shell(&format!("echo {taken}")),
            _ => say("ok"),
        });
        assert_eq!(world.finish(&mut world.map(&["a", "b", "c", "long", "--max-tokens", "16000"])).code, code);
        let sent: usize = model.requests().iter().map(|request| request.raw.len() / 4).sum();
        assert!((10_000..=16_000).contains(&sent) && world.jobs().len() > 1, "{sent}");
    }
}

#[test]
fn an_agent_needs_the_config_and_its_child_gets_replies_and_verdicts() {
    let world = World::new().with_slurm("");
    let spawn = |more: Value| {
        call("spawn", json!({"tasks": [{"name": "far", "on": "slurm", "input": "child", "reply": more}]}))
    };
    assert_has(&world.results([spawn(Value::Null)], &[])[0], &["denied", "spawn = true"]);
    world.config("[slurm]\nspawn = true");
    let _model = world.scripted(move |request| match (request.user().starts_with("child"), &request.results()[..]) {
        (false, []) => spawn(Value::Null),
        (false, [_]) => spawn("red".into()),
        (true, []) => call("ask", json!({"question": "Which?"})),
        (true, [_]) => shell(RAN),
        (_, results) => say(&results.concat()),
    });
    assert_eq!(world.run(&["--again", &world.policy("[tools]\nask = ['shell']")]).code, 3);
    world.eva(&["approve", world.status()["approval"].as_str().unwrap()]);
    assert_has(&world.run(&[]).stdout, &["Which?", "redran-42"]);
    assert_eq!(world.jobs().len(), 3);
}

#[test]
fn shares_that_are_too_small_for_all_go_to_a_few_at_a_time() {
    let world = World::new().with_slurm("");
    let _model = world.model([Reply { tokens: Some((200, 0)), ..say("ok") }]);
    assert_eq!(world.finish(&mut world.map(&["a", "b", "c", "d", "e", "f", "--max-tokens", "3000"])).code, 0);
}

#[test]
fn a_job_keeps_its_child_to_itself_until_a_new_map_takes_the_directory() {
    let world = World::new().with_slurm("agents = 1");
    let (model, running) = world.start_hanging(&["a", "hang", "old"]);
    until(|| world.states().len() == 3);
    drop(running);
    assert_eq!(world.eva(&["--task-dir", "../task/tasks/1"]).code, 6);
    assert_eq!(world.eva(&["map", "--input", "{}", "--out", world.dir(), "x", "y", "z"]).stdout, "x \ny \nz");
    until(|| world.sh("ls -A ../nodes/*").is_empty());
    assert_eq!(model.count(), 5);
}

#[test]
fn only_the_jobs_in_a_directorys_own_journal_are_cancelled_for_its_new_task() {
    let world = World::new().with_slurm("");
    let (_model, running) = world.start_hanging(&["hang"]);
    drop(running);
    world.sh("mkdir -p ../other/.slurm/$(basename ../task/.slurm/*/); rm ../bin/scancel; printf '#!/bin/sh\\necho $1 >> %s/cancelled' $PWD > ../bin/scancel; chmod +x ../bin/scancel");
    for (dir, calls) in [("../other", 0), (world.dir(), 1)] {
        assert_eq!(world.eva(&["--task-dir", dir, "--input", "Go", "--again"]).code, 0);
        assert_eq!(read(world.work.join("cancelled")).lines().count(), calls);
    }
}
