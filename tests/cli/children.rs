//! Agents that start agents. A script tells the tasks apart by their input.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::*;

fn spawn(tasks: Value) -> Reply {
    call("spawn", json!({"tasks": tasks}))
}

/// The root makes these calls and answers with all that it was told. `child` plays every other task.
fn family<A: Into<Answer>>(
    world: &World,
    root: Vec<Reply>,
    child: impl Fn(&Request) -> A + Send + Sync + 'static,
) -> Model {
    world.scripted(move |request| match request.user().starts_with("Do the job.") {
        true => root.get(request.results().len()).cloned().unwrap_or_else(|| say(&request.results().join("\n"))).into(),
        false => child(request).into(),
    })
}

/// A child that runs its input as a command, and answers with the output.
fn obedient(request: &Request) -> Reply {
    request.results().first().map_or_else(|| shell(request.user().lines().next().unwrap()), |told| say(told))
}

#[test]
fn children_share_the_workspace_the_spend_and_the_correlation_id() {
    let world = World::new();
    let model =
        family(&world, vec![spawn(json!([{"name": "a", "input": "touch made; echo one"}, "echo two"]))], obedient);
    assert_eq!(world.run(&["--done-when", "test -e made"]).stdout, "## a: done\none\n\n## 1.2: done\ntwo");
    assert_eq!((&world.status()["usage"]["output_tokens"], &world.status()["steps"]), (&json!(60), &json!(2)));
    let first = &world.rows(&["log", "../task/tasks/a"])[0];
    assert!(first["correlation_id"] == world.status()["id"] && first["causation_id"].is_string());
    let told = &model.requests()[1].texts("system")[0];
    assert!(
        told.contains("share this workspace") && told.contains("commits to the root") && !told.contains("test -e made")
    );
}

#[test]
fn a_plan_runs_in_order_and_skips_what_follows_a_failure() {
    let world = World::new();
    let plan = json!([
        {"name": "last", "input": "c", "after": ["skipped"]},
        {"name": "skipped", "input": "b", "after": ["good", "bad"]},
        {"name": "joined", "input": "join", "after": ["good"]},
        {"name": "good", "input": "a"},
        {"name": "bad", "input": "fail"},
    ]);
    let model = family(&world, vec![spawn(plan)], |request| {
        if request.user() == "fail" { Answer::error(400, "no") } else { say(&request.user()).into() }
    });
    let told = world.run(&[]).stdout;
    assert_has(
        &told,
        &["last: skipped", "after bad, which is failed", "join\n\n<answer from=\"good\">\na\n</answer>", "bad: failed"],
    );
    assert_eq!(model.count(), 2 + 3);
    world.assert_replays();
}

#[test]
fn a_plan_that_cannot_work_starts_nothing() {
    let cases = [
        (
            json!([{"name": "a", "input": "x", "after": ["b"]}, {"name": "b", "input": "x", "after": ["a"]}, "x"]),
            "cycle",
        ),
        (json!(["x", {"input": "x", "after": ["nobody"]}]), "nobody"),
        (json!(["x", {"name": "../up", "input": "x"}]), "../up"),
        (json!([{"name": "a", "input": "x"}, {"name": "a", "input": "y"}]), "twice"),
        (json!(["x", {"input": "x", "done_wen": []}]), "done_wen"),
        (json!(vec!["x"; 101]), "children = 100"),
    ];
    let world = World::new();
    let told = world.results(cases.iter().map(|(tasks, _)| spawn(tasks.clone())), &[]);
    told.iter().zip(cases).for_each(|(told, (_, named))| assert_has(told, &[named]));
    assert_eq!(world.rows(&["ls"]).len(), 1);
}

#[test]
fn a_child_has_no_more_authority_than_its_parent() {
    for world in World::at_each_level().take(2) {
        put(world.user.join("private.toml"), "private-text");
        put(world.work.join("wide.toml"), "[files]\nwrite = [\"~\"]");
        put(world.work.join("sly.toml"), "extends = \"../user/private.toml\"");
        put(world.work.join("tests/check"), "kept");
        world.spec(json!({"protect": ["tests"]}));
        let attempt = format!("touch ~/made allowed; echo x > tests/check; cat ~/private.toml; {RAN}");
        let tasks = json!([{"input": attempt, "policy": "wide.toml"}, {"input": "x", "policy": "sly.toml"}, {"input": "x", "agent": "../user/private.toml"}]);
        let outside = format!(
            "eva --task-dir {}/child --input x; eva --task-dir tests/child --input x; eva run x --workspace ~; eva ls",
            world.user.display()
        );
        let _model = family(&world, vec![spawn(tasks), shell(&outside)], obedient);
        let told = world.run(&[]).stdout;
        assert!(
            told.contains("ran-42") && told.matches("denied:").count() == 6 && !told.contains("private-text"),
            "{told}"
        );
        assert!(
            world.work.join("allowed").exists()
                && world.user.read_dir().unwrap().count() == 1
                && read(world.work.join("tests/check")) == "kept"
        );
    }
}

#[test]
fn a_childs_check_is_no_way_round_a_denied_shell() {
    let world = World::new();
    let _model = family(&world, vec![spawn(json!([{"input": "a", "done_when": "touch made"}, "b"]))], |_| say("ok"));
    assert_has(&world.run(&[&world.policy("[tools]\ndeny = [\"shell\"]")]).stdout, &["1.1: failed", "1.2: done"]);
    assert!(!world.work.join("made").exists());
}

#[test]
fn no_more_than_max_agents_work_at_once_at_any_depth() {
    static NOW: AtomicUsize = AtomicUsize::new(0);
    static MOST: AtomicUsize = AtomicUsize::new(0);
    let world = World::new();
    world.config("max_agents = 3");
    let model = world.scripted(|request| {
        MOST.fetch_max(NOW.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        std::thread::sleep(std::time::Duration::from_millis(60));
        NOW.fetch_sub(1, Ordering::SeqCst);
        if request.results().is_empty() { spawn(json!(["a", "b", "c"])) } else { say(&request.results()[0]) }
    });
    assert_has(&world.run(&[&world.policy("[budget]\ndepth = 2")]).stdout, &["denied", "depth = 2"]);
    assert!(model.count() == 2 * 13 && (2..=3).contains(&MOST.load(Ordering::SeqCst)));
}

#[test]
fn a_budget_holds_for_a_tree_and_for_each_branch() {
    let world = World::new();
    let branch = spawn(json!([{"input": "branch", "budget": {"tokens": 12_000}}]));
    let model = family(&world, vec![branch, spawn(json!(vec!["leaf"; 4]))], |request| {
        match (&*request.user(), request.results().len()) {
            ("branch", 0) => spawn(json!(vec!["twig"; 4])),
            _ => shell(&format!("echo {}", request.number)),
        }
    });
    assert_eq!(world.run(&["--max-tokens", "40000"]).code, 4);
    let sent = |kind: &str| {
        model
            .requests()
            .iter()
            .filter(|request| request.user().contains(kind))
            .map(|request| request.raw.len() / 4)
            .sum::<usize>()
    };
    assert!(
        (6000..=12_000).contains(&(sent("twig") + sent("branch"))) && (30_000..=40_000).contains(&sent("")),
        "{}",
        sent("")
    );
}

#[test]
fn a_question_goes_to_the_parent_and_its_reply_comes_back() {
    let world = World::new();
    let root = vec![spawn(json!([{"name": "a", "input": "x"}])), spawn(json!([{"name": "a", "reply": "blue"}]))];
    let _model = family(&world, root, |request| {
        request.results().first().map_or(call("ask", json!({"question": "Which?"})), |told| say(told))
    });
    assert_has(&world.run(&[]).stdout, &["a: waiting\nIt asks: Which?", "a: done\nblue"]);
}

#[test]
fn an_approval_parks_the_ancestors_and_running_the_root_resumes_them() {
    let world = World::new();
    let model = family(&world, vec![spawn(json!(["middle", "quick"]))], |request| {
        match (&*request.user(), request.results().first()) {
            ("middle", None) => spawn(json!(["echo x >> effects"])),
            ("middle" | "quick", _) => say("ok"),
            _ => obedient(request),
        }
    });
    assert_eq!([world.run(&[&world.policy("[tools]\nask = [\"shell\"]")]).code, world.run(&[]).code], [3, 3]);
    assert_eq!((read(world.task.join("tasks/1.2/result.txt")), world.rows(&["approve"]).len()), ("ok".into(), 1));
    assert_has(
        &world.eva(&["approve", world.status()["approval"].as_str().unwrap()]).stderr,
        &[&format!("eva --task-dir {}\n", world.dir())],
    );
    assert_eq!((world.run(&[]).code, read(world.work.join("effects")), model.count()), (0, "x\n".into(), 7));
}

#[test]
fn a_message_and_a_stop_are_passed_down() {
    let world = World::new();
    let model = family(&world, vec![spawn(json!(["child"]))], |request| match request.results().len() {
        0 => shell("touch started; until [ -e go ]; do sleep 0.01; done"),
        _ => shell(&holding("lock")),
    });
    let process = world.start(&[]);
    until(|| world.work.join("started").exists());
    put(world.task.join("inject_message.txt"), "turn left");
    until(|| read(world.task.join("tasks/1.1/output.txt")).contains("turn left"));
    put(world.work.join("go"), "");
    until(|| world.work.join("lock.held").exists());
    put(world.task.join("stop.txt"), "");
    assert_eq!(
        (process.code(), is_locked(world.work.join("lock")), model.last().user()),
        (130, false, "child\nturn left".into())
    );
    assert!(world.rows(&["ls"]).iter().all(|row| row["state"] == "stopped"));
}

#[test]
fn a_child_that_is_killed_or_out_of_time_has_exactly_one_outcome() {
    let world = World::new();
    let tasks =
        json!([{"name": "killed", "input": "stall"}, {"name": "slow", "input": "stall", "budget": {"time": "200ms"}}]);
    let _model = family(&world, vec![spawn(tasks)], |_| Answer::Stalled(say("never")));
    let process = world.start(&["--policy", "read-only"]);
    until(|| {
        read(world.task.join("output.txt")).contains("slow is over_budget")
            && world.task.join("tasks/killed/status.json").exists()
    });
    world.sh(&format!("kill -9 $(cat /proc/{0}/task/{0}/children)", process.0.id()));
    assert_eq!((process.code(), world.events("/child/ended").len()), (0, 2));
    assert_has(&read(world.task.join("result.txt")), &["killed: failed\ninterrupted", "slow: over_budget"]);
}

#[test]
fn a_parent_watches_and_steers_children_from_its_shell() {
    for world in World::at_each_level().step_by(2) {
        let script = "eva --task-dir a --input ask --background; eva --task-dir b --input 'sleep 60' --background
            eva wait a; echo code $?; eva reply a blue; eva wait a; eva stop b; eva wait b; echo code $?
            python3 -c 'import subprocess; subprocess.run([\"eva\", \"map\", \"--input\", \"echo item-{}\", \"1\", \"2\"])'; eva stop ../task";
        let _model = family(&world, vec![shell(script)], |request| match (&*request.user(), request.results().len()) {
            ("ask", 0) => call("ask", json!({"question": "Which?"})),
            _ => obedient(request),
        });
        assert_has(
            &world.run(&[]).stdout,
            &["Which?", "code 3\nblue\n", "code 130\nitem-1\nitem-2\n", "no descendant"],
        );
    }
}

#[test]
fn a_parent_does_not_end_before_its_background_children_or_unaware_of_their_failure() {
    let world = World::new();
    let root =
        vec![shell("eva run --background 'sleep 0.3; touch late'; eva --task-dir bad --input fail --background")];
    let model = family(&world, root, |request| {
        if request.user() == "fail" { Answer::error(400, "no") } else { obedient(request).into() }
    });
    assert!(world.run(&[]).code == 0 && world.work.join("late").exists());
    assert_has(&model.last().user(), &["not done", "work/bad is failed"]);
    world.lua("eva.call('shell', { command = 'eva run --background fail' })");
    assert_eq!(world.run(&[]).code, 1);
}

#[test]
fn children_start_after_the_binary_is_replaced() {
    let world = World::new();
    world.sh(&format!("cp {EVA} ../eva"));
    let binary = world.root.join("eva");
    let _model = world.scripted(move |request| match request.number {
        0 => (std::fs::remove_file(&binary), spawn(json!([RAN]))).1,
        _ => obedient(request),
    });
    assert_has(&world.sh("../eva --task-dir ../task"), &["ran-42"]);
}

fn packet(risk: &str, tasks: Value) -> Reply {
    say(&json!({"intent": "Tidy up.", "constraints": ["Be brief."], "risk": risk, "tasks": tasks}).to_string())
}

fn step(name: &str, input: &str, after: &[&str], check: &str) -> Value {
    json!({"name": name, "input": input, "after": after, "done_when": [check]})
}

#[test]
fn the_plan_agent_waits_for_a_person_and_plans_again_for_what_failed() {
    let world = World::new();
    let model = world.scripted(|request| match request.user() {
        goal if goal.contains("1-two: unverified") => {
            packet("low", json!([step("two", "touch two", &[], "test -e two")]))
        }
        goal if goal.starts_with("Plan") => packet(
            "high",
            json!([step("one", "echo x >> one", &[], "test -e one"), step("two", "true", &["one"], "test -e two")]),
        ),
        _ => obedient(request),
    });
    assert!(world.run(&["--agent", "plan"]).code == 3 && !world.work.join("one").exists());
    assert_has(
        &world.eva(&["approve", world.status()["approval"].as_str().unwrap()]).stdout,
        &["high risk", "echo x >> one"],
    );
    assert_has(&world.run(&[]).stdout, &["1-one: done", "2-two: done"]);
    assert!(read(world.work.join("one")) == "x\n" && model.last().user().contains("Be brief."));
    world.assert_replays();
}

#[test]
fn the_plan_agent_gives_up() {
    let world = World::new();
    let model = world.model([packet("low", json!([step("one", "x", &["one"], "true")]))]);
    assert_has(&world.run(&["--agent", "plan"]).stderr, &["not reached in 3 plans", "cycle"]);
    assert_eq!(model.count(), 3);
}

#[test]
fn the_plan_agent_goes_on_after_a_question() {
    let world = World::new();
    let _model = world.scripted(|request| match (request.user().starts_with("Plan"), request.results().first()) {
        (true, None) => call("ask", json!({"question": "Which file?"})),
        (true, Some(file)) => packet("low", json!([step("one", &format!("touch {file}"), &[], "true")])),
        _ => obedient(request),
    });
    assert_eq!(world.run(&["--agent", "plan"]).code, 3);
    put(world.task.join("reply.txt"), "chosen");
    assert!(world.run(&[]).code == 0 && world.work.join("chosen").exists());
}

#[test]
fn a_script_is_not_done_until_its_background_child_is() {
    let world = World::new();
    world.lua("eva.call('shell', { command = 'eva run --background job' })");
    let _broken = world.model([Answer::error(400, "no")]);
    assert_eq!([world.run(&[]).code, world.run(&[]).code], [1, 1]);
    let model = world.model([say("ok")]);
    assert_eq!((world.run(&[]).code, model.count()), (0, 1));
}

#[test]
fn a_child_that_goes_on_keeps_its_keys_and_one_that_starts_anew_does_not() {
    let world = World::new();
    let root = [
        json!([{"name": "w", "input": "first", "policy": "read-only", "done_when": "true"}]),
        json!([{"name": "r", "input": "review"}, {"name": "w", "reply": "apply", "after": "r", "budget": {"steps": 9}, "done_when": []}]),
        json!([{"name": "w", "input": "second"}]),
    ];
    let _model = family(&world, root.map(spawn).into(), |request| {
        say(&format!("{} writes={}", request.user(), request.tools.contains(&"write".into())))
    });
    assert_has(
        &world.run(&[]).stdout,
        &["apply\n\n<answer from=\"r\">\nreview writes=true\n</answer> writes=false", "second writes=true"],
    );
}

#[test]
fn stopping_a_parked_root_takes_its_childrens_requests_off_the_queue() {
    let world = World::new();
    let _model = family(&world, vec![spawn(json!(["true"]))], obedient);
    assert_eq!(world.run(&[&world.policy("[tools]\nask = [\"shell\"]")]).code, 3);
    assert!(world.eva(&["stop", world.dir()]).code == 0 && world.rows(&["approve"]).is_empty());
    assert_eq!((world.run(&[]).code, world.rows(&["approve"]).len()), (3, 1));
}

#[test]
fn a_script_goes_on_after_a_done_child_has_failed_to_start() {
    let world = World::new();
    let _model = world.model([say("ok")]);
    world.lua(
        "eva.spawn{ { name = 'a', input = 'a' } }; eva.call('ask', { question = 'Now?' })
        return assert(eva.spawn{ { name = 'a' } }[1].result)",
    );
    assert_eq!(world.run(&[]).code, 3);
    let unreadable = put(world.task.join("tasks/a/reply.txt"), b"\xff");
    put(world.task.join("reply.txt"), "Yes.");
    assert_eq!(world.run(&[]).code, 1);
    std::fs::remove_file(unreadable).unwrap();
    assert_eq!(world.run(&[]).stdout, "ok");
}

#[test]
fn a_wait_in_an_agents_shell_is_refused() {
    let world = World::new();
    let _model = family(&world, vec![shell("eva run --wait 1m hello; eva run hello")], |_| say("child-ran"));
    assert_has(&world.run(&[]).stdout, &["--wait is not served", "child-ran"]);
}
