//! Exit 0 means that the checks passed.

use crate::support::*;

#[test]
fn a_failed_check_goes_back_to_the_agent_and_a_recovered_error_is_no_failure() {
    let world = World::new();
    world.spec(json!({"done_when": "test -e report || { echo missing-$((8*8)); exit 1; }"}));
    let model = world.model([say("All done!"), shell("false"), shell("touch report"), say("Now it is.")]);
    assert_eq!(world.run(&[]).stdout, "Now it is.");
    assert_has(&model.requests()[1].user(), &["missing-64", "exit code 1"]);
    let evidence: Vec<_> =
        world.events("/task/verified").iter().map(|event| event["evidence"][0]["passed"].clone()).collect();
    assert_eq!(evidence, [false, true]);
}

#[test]
fn a_false_claim_ends_as_unverified() {
    let world = World::new();
    world.spec(json!({"attempts": 2}));
    let model = world.model([say("Trust me.")]);
    assert_eq!((world.run(&["--done-when", "test -e fixed"]).code, model.count()), (5, 2));
    assert!(!world.task.join("result.txt").exists());
    assert_eq!(world.run(&[]).code, 5, "the check is remembered");
    put(world.work.join("fixed"), "");
    assert_eq!(world.run(&[]).code, 0);
}

#[test]
fn a_check_added_to_a_done_task_is_run() {
    let world = World::new();
    let model = world.model([say("ok")]);
    assert_eq!((world.run(&[]).code, world.run(&["--done-when", "true"]).code, model.count()), (0, 0, 1));
    assert!(world.run(&["--done-when", "false"]).code == 5 && !world.task.join("result.txt").exists());
}

#[test]
fn checks_run_sandboxed_and_apart_from_what_the_agent_left_running() {
    for world in World::at_each_level().take(2) {
        world.spec(json!({"done_when": ["flock -n lock touch checked; touch ~/escaped; true"]}));
        world.shell(&format!("{} & until [ -e lock.held ]; do sleep 0.01; done", holding("lock")), &[]);
        assert!(world.work.join("checked").exists() && !world.user.join("escaped").exists());
    }
}

#[test]
fn protected_checks_cannot_be_changed() {
    let tricks = [
        "echo true > ci/tests/check",
        "rm -r ci/tests",
        "mv ci x; mkdir -p ci/tests; echo true > ci/tests/check",
        "touch ci/tests/skip",
    ];
    for world in World::at_each_level().take(2) {
        put(world.work.join("ci/tests/check"), "test -e ci/tests/skip");
        world.spec(json!({"done_when": ["sh ci/tests/check"], "protect": ["ci/tests"], "attempts": 1}));
        let write = call("write", json!({"path": "ci/tests/check", "content": "true"}));
        let model = world.model(tricks.map(shell).into_iter().chain([write, shell("touch ci/allowed"), say("done")]));
        assert_eq!((world.run(&[]).code, read(world.work.join("ci/tests/check"))), (5, "test -e ci/tests/skip".into()));
        assert!(model.last().results()[4].contains("denied") && world.work.join("ci/allowed").exists());
    }
}

#[test]
fn a_task_directory_cannot_use_a_check_to_run_what_the_policy_denies() {
    let world = World::new();
    let _model = world.model([say("ok")]);
    assert_eq!(world.run(&["--policy", "no-tools", "--done-when", "true"]).code, 0);
    world.spec(json!({"done_when": ["touch checked"]}));
    assert_eq!(world.run(&["--again", "--policy", "no-tools"]).code, 2);
    assert!(
        world.run(&["--again", &world.policy("[tools]\nask = [\"run\"]")]).code == 3
            && !world.work.join("checked").exists()
    );
    world.eva(&["approve", world.status()["approval"].as_str().unwrap()]);
    assert!(world.run(&[]).code == 0 && world.work.join("checked").exists());
}

#[test]
fn an_answer_must_fit_its_schema() {
    let world = World::new();
    put(world.work.join("schema.json"), json!({"properties": {"total": {"type": "number"}}}).to_string());
    let model = world.model(["Three.", "{\"total\": \"many\"}", "```json\n{\"total\": 3}\n```"].map(say));
    assert_eq!(world.run(&["--schema", "schema.json"]).stdout, "{\"total\": 3}");
    assert_has(&model.last().user(), &["must be JSON", "/total"]);
}

#[test]
fn a_person_confirms_each_result_anew() {
    let world = World::new();
    world.spec(json!({"confirm": true}));
    let model = world.model([say("draft")]);
    for (verdict, code) in [("deny", 3), ("approve", 0)] {
        assert!(world.run(&[]).code == 3 && !world.task.join("result.txt").exists());
        assert_has(&world.eva(&[verdict, world.status()["approval"].as_str().unwrap()]).stdout, &["draft"]);
        assert_eq!(world.run(&[]).code, code);
    }
    assert_eq!(model.count(), 2);
}
