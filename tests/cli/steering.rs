//! Replies, injected text, stops, and tasks in the background.

use std::io::Write;

use crate::support::*;

const AWAIT_GO: &str = "touch started; until [ -e go ]; do sleep 0.01; done";

#[test]
fn a_reply_starts_a_round_later_or_at_once() {
    let world = World::new();
    let model = world.model(["first", "second", "third"].map(say));
    world.run(&[]);
    put(world.task.join("reply.txt"), "And then?");
    let process = world.start(&["--wait", "1m"]);
    until(|| read(world.task.join("output.txt")).matches("[ROUND END]").count() == 2);
    assert_eq!(world.eva(&["reply", world.dir(), "And last?"]).code, 0);
    assert_eq!(world.eva(&["wait", world.dir()]).stdout, "third");
    assert_eq!(
        (model.last().user(), &world.status()["round"]),
        ("Do the job.\nAnd then?\nAnd last?".into(), &json!(3))
    );
    world.eva(&["stop", world.dir()]);
    assert_eq!(process.code(), 0);
}

#[test]
fn a_file_is_taken_once_and_only_when_its_writer_has_closed_it() {
    let world = World::new();
    let model = world.model([shell(AWAIT_GO), say("early"), say("heard")]);
    let process = world.start(&[]);
    until(|| world.work.join("started").exists());
    let mut slow = std::fs::File::create(world.task.join("inject_message.txt")).unwrap();
    write!(slow, "turn ").unwrap();
    put(world.task.join("inject_context.txt"), "a fact");
    put(world.work.join("go"), "");
    until(|| model.count() == 2);
    write!(slow, "left").unwrap();
    drop(slow);
    assert_eq!((process.code(), read(world.task.join("result.txt"))), (0, "heard".into()));
    assert_eq!(model.last().user(), "Do the job.\n[Working note] a fact\nturn left");
}

#[test]
fn writers_that_collide_lose_nothing() {
    let world = World::new();
    let model = world.model([shell(AWAIT_GO), say("ok")]);
    let process = world.start(&[]);
    until(|| world.work.join("started").exists());
    world.sh(&format!("for i in $(seq 20); do {EVA} reply ../task \"<$i>\" & done; wait; touch go"));
    assert_eq!(process.code(), 0);
    assert!((1..=20).all(|number| model.last().user().matches(&format!("<{number}>")).count() == 1));
}

#[test]
fn a_claimed_message_that_a_crash_left_behind_is_delivered() {
    let world = World::new();
    let model = world.model([say("ok")]);
    put(world.task.join(".inject_message.claimed"), "left behind");
    world.run(&[]);
    assert!(model.last().user().contains("left behind") && !world.task.join(".inject_message.claimed").exists());
}

#[test]
fn an_unreadable_message_is_kept_and_reported() {
    let world = World::new();
    let _model = world.model([shell(AWAIT_GO), say("ok")]);
    let process = world.start(&[]);
    until(|| world.work.join("started").exists());
    world.sh("printf 'caf\\351' > ../task/inject_message.txt; touch go");
    assert_eq!(process.code(), 0);
    assert!(
        world.task.join("inject_message.txt.rejected").exists()
            && read(world.task.join("output.txt")).contains("not delivered")
    );
}

#[test]
fn a_stop_ends_a_command_and_the_model_is_told_later() {
    for how in ["touch ../task/stop.txt", "kill -INT $PID", "kill -TERM $PID", "$EVA stop ../task"] {
        let world = World::new();
        let calls = [holding("lock"), "touch dependent".into()]
            .map(|command| ("shell".into(), json!({"command": command}).to_string()));
        let model = world.model([Reply { calls: calls.into(), ..Reply::default() }, say("went on")]);
        let process = world.start(&[]);
        until(|| world.work.join("lock.held").exists());
        world.sh(&format!("PID={} EVA={EVA}; {how}", process.0.id()));
        assert_eq!((process.code(), is_locked(world.work.join("lock"))), (130, false), "{how}");
        assert_eq!(world.run(&[]).stdout, "went on");
        let told = model.last().results();
        assert!(
            told[0].contains("may or may not") && told[1].contains("not run") && !world.work.join("dependent").exists()
        );
    }
}

#[test]
fn a_stop_that_is_there_first_lets_nothing_begin() {
    let world = World::new();
    let model = world.model([say("ok")]);
    put(world.task.join("stop.txt"), "");
    assert_eq!((world.run(&[]).code, model.count()), (130, 0));
    assert_eq!(world.run(&[]).code, 0);
}

#[test]
fn a_background_task_goes_on_by_itself() {
    let world = World::new();
    let _model = world.model([call("ask", json!({"question": "Which?"})), shell("touch made"), say("finished")]);
    assert_eq!(world.run(&["--background", "--policy", "absent"]).code, 2);
    assert_eq!(world.run(&["--background", &world.policy("[tools]\nask = [\"shell\"]")]).code, 0);
    assert_eq!(world.eva(&["wait", world.dir()]).code, 3);
    world.eva(&["reply", world.dir(), "That one."]);
    assert_eq!(world.eva(&["wait", world.dir()]).code, 3);
    world.eva(&["approve", world.status()["approval"].as_str().unwrap()]);
    assert_eq!(world.eva(&["wait", world.status()["id"].as_str().unwrap()]).stdout, "finished");
    assert!(world.work.join("made").exists());
}

#[test]
fn steering_needs_no_inotify_instance() {
    let world = World::new();
    let model = world.model([Answer::Stalled(say("slow"))]);
    let process = world.start(&[]);
    until(|| model.count() == 1);
    let descriptors = world.sh(&format!("ls -l /proc/{}/fd", process.0.id()));
    assert!(descriptors.contains("journal") && !descriptors.contains("inotify"));
}

#[test]
fn a_task_whose_directory_is_removed_stops() {
    let world = World::new();
    let model = world.model([Answer::Stalled(say("slow"))]);
    let process = world.start(&[]);
    until(|| model.count() == 1);
    until(|| std::fs::remove_dir_all(&world.task).is_ok());
    assert_eq!(process.code(), 130);
}
