//! The record: `eva log`, `eva ls` and `eva audit verify`.

use crate::support::*;

fn finished_world() -> World {
    let world = World::new();
    world.results([shell("echo pay-one"), call("write", json!({"path": "../user/x", "content": ""}))], &[]);
    world
}

#[test]
fn each_event_names_its_cause() {
    let world = finished_world();
    let events = world.rows(&["log", world.dir()]);
    let cause_of = |topic: &str| {
        let event = events.iter().find(|event| event["topic"] == topic).unwrap();
        events.iter().find(|cause| cause["id"] == event["causation_id"]).unwrap()["topic"].clone()
    };
    let causes = ["/model/replied", "/tool/requested", "/tool/finished", "/tool/denied"].map(cause_of);
    assert_eq!(causes, ["/model/requested", "/model/replied", "/tool/requested", "/model/replied"]);
}

#[test]
fn the_audit_notices_a_journal_that_is_changed_shortened_or_gone() {
    let damages = [
        "sed -i s/pay-one/pay-two/ $TASK",
        "sed -i '$d' $TASK",
        "sed -i 4d $TASK",
        "rm $TASK",
        "rm home.jsonl",
        "sed -i 2d home.jsonl",
    ];
    for damage in damages {
        let world = finished_world();
        assert_eq!(world.eva(&["audit", "verify"]).code, 0);
        world.sh(&format!("cd ../home/journal; TASK={}.jsonl; {damage}", world.status()["id"]));
        assert_eq!(world.eva(&["audit", "verify"]).code, 1, "{damage}");
    }
}

#[test]
fn a_head_kept_elsewhere_catches_a_rewritten_home() {
    let world = finished_world();
    let head = world.eva(&["audit", "verify"]).stdout;
    world.results([], &[]);
    assert_eq!(world.eva(&["audit", "verify", "--head", &head]).code, 0);
    world.sh("rm -r ../home/journal");
    world.results([], &[]);
    assert_eq!([world.eva(&["audit", "verify"]).code, world.eva(&["audit", "verify", "--head", &head]).code], [0, 1]);
}

#[test]
fn the_index_is_built_again_from_the_journal() {
    let world = finished_world();
    let listed = world.rows(&["ls"]);
    put(world.home.join("index.db"), "not a database, and long enough to be read as the header of one");
    assert_eq!((world.rows(&["ls"]), listed.len()), (listed.clone(), 1));
}

#[test]
fn many_tasks_share_a_new_home() {
    let mut world = World::new();
    let _model = world.model([say("ok")]);
    let mut start = |number: u32| {
        world.task = world.root.join(format!("task-{number}"));
        world.start(&["--input", "Go."])
    };
    let running: Vec<_> = (0..30).map(&mut start).collect();
    assert!(running.into_iter().all(|process| process.code() == 0));
    assert_eq!((world.rows(&["ls"]).len(), world.eva(&["audit", "verify"]).code), (30, 0));
}
