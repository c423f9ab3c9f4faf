//! Questions, approvals and grants.

use crate::support::*;

fn decide(world: &World, verdict: &str) -> Finished {
    world.eva(&[verdict, world.status()["approval"].as_str().unwrap()])
}

#[test]
fn a_blocked_agent_says_so_and_waits_without_a_process() {
    let world = World::new();
    let model = world.model([call("ask", json!({"question": "Which branch?"})), say("ok")]);
    assert_eq!([world.run(&[]).code, world.run(&[]).code], [3, 3]);
    assert_eq!(
        (&world.status()["question"], read(world.task.join("output.txt")).matches("[ROUND END]").count()),
        (&json!("Which branch?"), 1)
    );
    assert_has(&world.eva(&["reply", world.dir(), "main"]).stderr, &["eva --task-dir"]);
    assert_eq!((world.run(&[]).code, model.last().results()), (0, vec!["main".into()]));
}

#[test]
fn an_approval_is_for_those_arguments_once() {
    let world = World::new();
    let model = world.model([shell("echo x >> effects"), shell("echo x >> effects"), say("ok")]);
    assert_eq!(world.run(&[&world.policy("[tools]\nask = [\"write\"]")]).code, 3);
    assert_eq!(world.rows(&["approve"])[0]["arguments"]["command"], "echo x >> effects");
    assert_eq!([decide(&world, "approve").code, decide(&world, "deny").code], [0, 2]);
    assert_eq!((world.run(&[]).code, decide(&world, "deny").code, world.run(&[]).code), (3, 0, 0));
    assert!(
        read(world.work.join("effects")) == "x\n"
            && model.last().results()[1].contains("denied")
            && world.rows(&["approve"]).is_empty()
    );
}

#[test]
fn a_waiting_process_hears_an_approval() {
    let world = World::new();
    let _model = world.model([shell("touch made"), say("ok")]);
    let _process = world.start(&["--wait", "1m", &world.policy("[tools]\nask = [\"shell\"]")]);
    until(|| world.status()["state"] == "waiting");
    decide(&world, "approve");
    assert!(world.eva(&["wait", world.dir()]).code == 0 && world.work.join("made").exists());
}

#[test]
fn a_grant_opens_a_path_for_one_task() {
    let world = World::new();
    put(world.user.join("notes/a"), "noted");
    let (ask, try_it) = (
        call("ask", json!({"question": "May I?", "grant": ["read:~/notes"]})),
        shell("cat ~/notes/a; touch ~/notes/b"),
    );
    let model = world.model([try_it.clone(), ask, try_it.clone(), say("ok")]);
    assert_eq!(world.run(&[]).code, 3);
    put(world.task.join("reply.txt"), "Words are no approval.");
    assert_eq!((world.run(&[]).code, &world.status()["question"]), (3, &json!("May I?")));
    assert_has(&decide(&world, "approve").stdout, &["read ", "user/notes"]);
    assert_eq!(world.run(&[]).code, 0);
    assert!(model.count() == 4 && model.last().user().contains("Words are no approval."));
    let told = model.last().results();
    assert!(!told[0].contains("noted") && told[2].contains("noted") && !world.user.join("notes/b").exists());
    assert!(!world.results([try_it], &[])[0].contains("noted"));
}

#[test]
fn nobody_is_asked_for_a_grant_past_a_deny() {
    let world = World::new();
    let asks = ["example.com", "../home/env"].map(|grant| call("ask", json!({"question": "May I?", "grant": grant})));
    assert!(
        world
            .results(asks, &[&world.policy("[tools]\ndeny = [\"network\"]")])
            .iter()
            .all(|told| told.starts_with("denied"))
    );
}

#[test]
fn a_request_lapses_when_its_task_is_stopped_or_replaced() {
    for ending in [&["stop", "../task"][..], &["--task-dir", "../task", "--again"]] {
        let world = World::new();
        let _model = world.model([shell("true"), say("ok")]);
        world.run(&[&world.policy("[tools]\nask = [\"shell\"]")]);
        assert_eq!(world.rows(&["approve"]).len(), 1);
        assert!(world.eva(ending).code == 0 && world.rows(&["approve"]).is_empty());
    }
}

#[test]
fn flags_given_to_a_waiting_task_hold_when_it_goes_on() {
    let world = World::new();
    let _model = world.model([call("ask", json!({"question": "Now?"})), shell("touch made"), say("ok")]);
    assert_eq!([world.run(&[]).code, world.run(&["--policy", "read-only", "--done-when", "false"]).code], [3, 3]);
    put(world.task.join("reply.txt"), "Yes.");
    assert!(world.run(&[]).code == 5 && !world.work.join("made").exists());
}

#[test]
fn a_reply_from_before_a_question_does_not_pass_for_its_answer() {
    let world = World::new();
    let reply = world.task.join("reply.txt");
    let model = world.scripted(move |request| match request.number {
        0 => (put(&reply, "yes, add a changelog"), call("ask", json!({"question": "Delete it all?"}))).1,
        _ => say("ok"),
    });
    assert_eq!(world.run(&[]).code, 0);
    assert!(model.last().results()[0].contains("has not seen") && model.last().user().ends_with("add a changelog"));
}

#[test]
fn a_reply_that_cannot_be_taken_up_is_not_left_behind() {
    let world = World::new();
    let model = world.model([say("ok")]);
    world.run(&["--background"]);
    world.eva(&["wait", world.dir()]);
    let elsewhere = world.finish(world.command(EVA).env("OPENAI_BASE_URL", "http://127.0.0.1:1/v1").args([
        "reply",
        world.dir(),
        "Pay.",
    ]));
    assert!(elsewhere.code == 2 && elsewhere.stderr.contains(&model.url));
    world.set("EVA_MODEL", "openai/other");
    world.eva(&["reply", world.dir(), "Pay."]);
    assert_eq!((world.eva(&["wait", world.dir()]).code, model.last().user()), (0, "Do the job.\nPay.".into()));
    assert_eq!(model.last().body()["model"], "mock");
}
