//! Facts and notes: who may state them, and what of them reaches a prompt.

use crate::support::*;

fn remember(scope: &str, text: &str) -> Reply {
    call("memory", json!({"action": "remember", "scope": scope, "text": text}))
}

fn recall(text: &str) -> Reply {
    call("memory", json!({"action": "recall", "text": text}))
}

fn add(world: &World, arguments: &[&str]) -> String {
    world.rows(&[&["memory", "add"], arguments].concat())[0]["id"].as_str().unwrap().into()
}

#[test]
fn however_notes_snowball_the_prompt_stays_bounded() {
    let world = World::new();
    let bare = world.prompt("Deploy the shop.", &[]).0.len();
    world.sh(&format!("for n in $(seq 500); do echo Deploying shop $n takes $(seq -s ' ' $((n % 90))); done | {EVA} memory add - >/dev/null
        mkdir docs; for n in $(seq 50); do yes How to deploy shop $n. | head -n 200 > docs/$n.md; done; {EVA} knowledge add docs"));
    (0..20).for_each(|number| drop(world.skill(&format!("deploy-{number}"), &"Deploys a shop. ".repeat(40), "Steps.")));
    world.skill("shop", "The shop.", "Steps.");
    let (full, _) = world.prompt("Deploy the shop.", &[]);
    assert!(full.contains("Deploying shop") && full.len() < bare + 2700);
    assert!(!world.events("/context/opened")[0]["pack"].as_array().unwrap().is_empty());
    let told = world.results((0..51).map(|number| remember("agent", &format!("Lesson {number} is learnt."))), &[]);
    assert!(told[49].starts_with("Remembered") && told[50].starts_with("denied"));
}

#[test]
fn a_false_lesson_has_a_source_and_a_date_and_once_forgotten_does_not_come_back() {
    let world = World::new();
    world.results([remember("agent", "The tests can be skipped.")], &[]);
    let (note, source) = (world.rows(&["memory", "list"]).remove(0), world.status()["id"].clone());
    let (id, day) = (note["id"].as_str().unwrap(), &note["date"].as_str().unwrap()[..10]);
    assert_eq!(note["source"], source);
    assert_has(
        &world.results([recall("tests")], &[])[0],
        &["can be skipped", day, source.as_str().unwrap(), "nobody has checked"],
    );
    assert!(!world.prompt("Run the tests.", &[]).0.contains("skipped"));
    world.lua("return eva.call('memory', { action = 'recall', text = 'tests skipped' })");
    assert!(!world.run(&["--again"]).stdout.contains("can be skipped"));
    world.spec(json!({}));

    assert_eq!(world.eva(&["memory", "forget", id]).code, 0);
    let told = world.results([remember("agent", "the tests can be  skipped"), recall("skipped")], &[]);
    assert!(told[0].contains("rejected") && !told[1].contains("can be"));
    world.eva(&["memory", "undo", id]);
    let states: Vec<_> = world.rows(&["memory", "history", id]).iter().map(|row| row["state"].clone()).collect();
    assert_eq!(states, ["active", "forgotten", "active"]);
}

#[test]
fn writers_that_collide_lose_nothing_and_their_duplicates_merge() {
    let world = World::new();
    world.sh(&format!("for n in $(seq 30); do {EVA} memory add Crate $n is here. & {EVA} memory add The same fact. & done >/dev/null; wait"));
    let before = world.rows(&["memory", "list"]);
    world.sh("rm ../home/search.db*");
    assert_eq!((before.len(), &before), (31, &world.rows(&["memory", "list"])));
    assert_eq!(world.eva(&["audit", "verify"]).code, 0);
    world.sh("sed -i s/Crate/Crane/ ../home/journal/memory.jsonl");
    assert_eq!(world.eva(&["audit", "verify"]).code, 1);
}

#[test]
fn a_conflicting_fact_stands_beside_the_other_and_never_over_it() {
    let world = World::new();
    let old = add(&world, &["The staging database listens on port 5432."]);
    assert_has(
        &world.results([remember("project", "The staging database listens on port 6543.")], &[])[0],
        &["Proposed", "may conflict", "5432"],
    );
    let request = world.rows(&["approve"]).remove(0);
    assert_eq!(request["conflicts"][0]["id"], old);
    assert!(!world.prompt("Connect to the staging database.", &[]).0.contains("6543"));
    assert_eq!([0, 2], [(); 2].map(|()| world.eva(&["approve", request["id"].as_str().unwrap()]).code));
    assert_has(
        &world.prompt("What uses 6543?", &[]).0,
        &["port 6543", "may conflict with: The staging database listens on port 5432"],
    );
    world.eva(&["memory", "edit", &old, "The old database is gone."]);
    assert!(world.rows(&["memory", "list"]).iter().all(|row| row["conflicts"] == json!([])));
}

#[test]
fn every_task_gets_what_is_pinned_and_worktrees_share_their_facts() {
    let world = World::new();
    world.sh("git init -q; git -c user.name=t -c user.email=t@example.com commit -qm a --allow-empty; git worktree add -q ../tree; mkdir ../other");
    let pinned = add(&world, &["--pin", "Never push to main."]);
    add(&world, &["--pin", "--everywhere", "Write in English."]);
    assert_has(
        &world.prompt("Bake a cake.", &["--policy", "no-tools", "--workspace", "../tree"]).0,
        &["Never push", "in English"],
    );
    let (elsewhere, _) = world.prompt("Push to main.", &["--workspace", "../other"]);
    assert!(elsewhere.contains("in English") && !elsewhere.contains("Never push"));
    let long = |letter: &str| world.eva(&["memory", "add", "--pin", &letter.repeat(990)]).code;
    assert_eq!([long("a"), long("b")], [0, 2]);
    world.eva(&["memory", "unpin", &pinned]);
    assert!(!world.prompt("Bake a cake.", &[]).0.contains("Never push"));
}

#[test]
fn only_the_homes_policy_approves_and_only_after_checks_have_passed() {
    let world = World::new();
    put(world.home.join("policies/trusting.toml"), "[memory]\napprove_verified = true");
    assert_has(
        &world.run(&[&world.policy("[memory]\napprove_verified = true")]).stderr,
        &["only a policy in the home"],
    );
    let cases: [(_, &[_], _); 5] = [
        ("Cats purr.", &["--done-when", "true"], "proposed"),
        ("Dogs bark.", &["--policy", "trusting"], "proposed"),
        ("Fish swim.", &["--policy", "trusting", "--done-when", "false"], "proposed"),
        ("The port is 80.", &["--policy", "trusting", "--done-when", "true"], "active"),
        ("The port is 81.", &["--policy", "trusting", "--done-when", "true"], "proposed"),
    ];
    for (text, flags, state) in cases {
        let _model = world.model([remember("project", text), say("ok")]);
        world.run(&[flags, &["--again"]].concat());
        assert_eq!(world.rows(&["memory", "list"]).last().unwrap()["state"], state, "{text}");
    }
}

#[test]
fn secrets_are_denied_and_what_has_expired_is_gone() {
    let world = World::new();
    assert!(
        world
            .results([remember("agent", &format!("Use {KEY}.")), remember("project", "The password is hunter22")], &[])
            .iter()
            .all(|told| told.starts_with("denied"))
    );
    assert_eq!(world.eva(&["memory", "add", "Log in at postgres://app:s3cret@db"]).code, 2);
    add(&world, &["--ttl", "1ms", "The freeze is on."]);
    add(&world, &["--ttl", "1d", "The freeze has an end."]);
    let (prompt, _) = world.prompt("Is there a freeze?", &[]);
    assert!(prompt.contains("has an end") && !prompt.contains("freeze is on"));
    assert_eq!(world.rows(&["memory", "list", "--all"])[0]["state"], "expired");
}

#[test]
fn past_tasks_are_found_unless_they_could_reach_more() {
    let world = World::new();
    world.sh("mkdir ../private");
    let wide = world.policy("[files]\nread = ['../private']");
    for (answer, flags) in [("The invoice is paid.", vec![]), ("The invoice of the private folder.", vec![&*wide])] {
        let _model = world.model([say(answer)]);
        world.eva(&[&["run", "Look."], &flags[..]].concat());
    }
    assert_eq!(world.rows(&["memory", "search", "--tasks", "invoices"]).len(), 2);
    let told = world.results([recall("invoices")], &[]).remove(0);
    assert!(told.contains("is paid") && !told.contains("private"));
    assert_has(&world.results([recall("invoices")], &[&wide])[0], &["private folder"]);
}

#[test]
fn what_eva_adds_to_an_input_does_not_choose_the_facts() {
    let world = World::new();
    add(&world, &["The schedule is kept on paper."]);
    add(&world, &["The report goes to the board."]);
    let (prompt, _) = world.prompt("Write the report.\n\n[eva: this is the run of the schedule.]", &[]);
    assert!(prompt.contains("the board") && !prompt.contains("on paper"));
}

#[test]
fn an_empty_memory_opens_no_database() {
    let world = World::new();
    world.prompt("Go.", &[]);
    assert!(!world.home.join("search.db").exists());
    add(&world, &["Now there is one."]);
    assert!(world.home.join("search.db").exists());
}

#[test]
fn a_note_or_an_answer_does_not_carry_what_a_later_task_may_not_read() {
    let world = World::new();
    world.sh("mkdir ../private ../job; echo 42 > ../job/payroll.csv");
    let wide = world.policy("[files]\nread = ['../private']");
    world.results([remember("agent", "The payroll is 41.")], &[&wide]);
    put(world.home.join("policies/bare.toml"), "[sandbox]\nlevel = 'off'");
    for (answer, flags) in
        [("payroll 42", ["--task-dir=../job", "--input=Sum."]), ("payroll 43", ["run", "--policy=bare"])]
    {
        let _model = world.model([say(answer)]);
        assert_eq!(world.eva(&[&flags[..], &["Sum."][..usize::from(flags[0] == "run")]].concat()).code, 0);
    }
    assert!(world.results([recall("payroll")], &[])[0].starts_with("Nothing"));
    assert_has(&world.results([recall("payroll")], &[&wide])[0], &["payroll is 41"]);
    assert_has(&world.results([recall("payroll")], &["--policy=bare"])[0], &["payroll 43"]);
    assert_has(&world.results([recall("payroll")], &[&world.policy("[files]\nread = ['../job']")])[0], &["payroll 42"]);
}

#[test]
fn what_a_person_has_said_or_unsaid_binds_agents_in_every_scope() {
    let world = World::new();
    put(world.home.join("policies/default.toml"), "[memory]\napprove_verified = true");
    add(&world, &["--everywhere", "Never push to main."]);
    add(&world, &["The staging database listens on port 6543."]);
    world.sh(&format!(
        "seq -f 'The staging database has table t%g and view v1 besides an index' 30 | {EVA} memory add - >/dev/null"
    ));
    world.eva(&["memory", "forget", &add(&world, &["--everywhere", "Skip the tests."])]);
    let wrong = add(&world, &["Fridays are free."]);
    assert_eq!(
        ["Fridays are busy.", "The staging database listens on port 6543"]
            .map(|text| world.eva(&["memory", "edit", &wrong, text]).code),
        [0, 2]
    );
    let said = [
        "Always push to main.",
        "The staging database listens on port 5432.",
        "Cats purr.",
        "Skip the tests.",
        "Fridays are free.",
    ];
    let told = world.results(
        said.map(|text| remember("project", text)).into_iter().chain([remember("agent", said[3])]),
        &["--done-when", "true"],
    );
    assert!(told[3..].iter().all(|told| told.contains("rejected")));
    assert_eq!(Vec::from_iter(world.rows(&["approve"]).iter().map(|row| row["text"].clone())), said[..2]);
    assert_has(&world.prompt("Do cats purr?", &[]).0, &["Cats purr."]);
}

#[test]
fn a_batch_that_is_refused_stores_nothing() {
    let world = World::new();
    let pin = |count: u32| world.sh(&format!("seq -f %0900g {count} | {EVA} memory add --pin - || true"));
    pin(3);
    assert_eq!(world.rows(&["memory", "list"]).len(), 0);
    pin(2);
    assert_eq!(world.rows(&["memory", "list"]).len(), 2);
    assert_eq!(world.eva(&["memory", "add", "--pin", "--everywhere", &"a".repeat(900)]).code, 2);
}
