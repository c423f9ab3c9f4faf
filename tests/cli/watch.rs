//! `WATCH` and `TAIL`.

use std::io::Write;

use crate::support::*;

const WATCHDOG: &str =
    "WATCH = 'inbox/**'\nfunction check(event) return event.path .. '=' .. eva.call('read', { path = event.path }) end";

/// Events are taken in order of time, so once a later file has had its task, an earlier one would have too.
fn tasks_by_now(world: &World, model: &Model) -> Vec<String> {
    let mark = format!("mark-{}", fastrand::u64(..));
    put(world.work.join("inbox").join(&mark), "");
    model.until_asked(&mark);
    until(|| world.states().iter().all(|state| state == "done"));
    let mut tasks: Vec<_> = model.tasks().into_iter().filter(|task| !task.contains("mark-")).collect();
    tasks.sort();
    tasks
}

#[test]
fn each_real_change_is_handled_once_however_it_is_saved() {
    let world = World::new();
    let model = world.model([say("ok")]);
    world.trigger("w.lua", WATCHDOG);
    let reflect = world.reflect(&[]);
    world.sh("mkdir -p inbox/deep/er; echo -n 1 > inbox/deep/er/a; echo -n x > ../secret; ln -s ../../secret inbox/link; mkfifo inbox/pipe
        for draft in .b.swp b.part b.crdownload 'b~' '~$b'; do echo -n draft > inbox/$draft; done
        echo -n 2 > inbox/b.tmp; mv inbox/b.tmp inbox/b; mkdir ../moved; echo -n 3 > ../moved/c; mv ../moved inbox/");
    let mut slow = std::fs::File::create(world.work.join("inbox/slow")).unwrap();
    slow.write_all(b"half").unwrap();
    assert_eq!(tasks_by_now(&world, &model), ["inbox/b=2", "inbox/deep/er/a=1", "inbox/moved/c=3"]);
    slow.write_all(b"+half").unwrap();
    drop(slow);
    world.sh("touch inbox/b; cat inbox/b; echo -n 1 > inbox/deep/er/a");
    assert_eq!(tasks_by_now(&world, &model)[2..], ["inbox/moved/c=3", "inbox/slow=half+half"]);

    drop(reflect);
    world.sh("echo -n 4 > inbox/b; touch inbox/slow");
    let _reflect = world.reflect(&[]);
    assert_eq!(tasks_by_now(&world, &model)[..3], ["inbox/b=2", "inbox/b=4", "inbox/deep/er/a=1"]);
    world.sh("rm -r inbox; mkdir inbox; echo -n 5 > inbox/z");
    assert_eq!(tasks_by_now(&world, &model)[4..], ["inbox/slow=half+half", "inbox/z=5"]);
}

#[test]
fn a_burst_that_overflows_the_kernels_queue_loses_nothing() {
    let world = World::new();
    let queue: usize = read("/proc/sys/fs/inotify/max_queued_events").trim().parse().unwrap_or(16384).min(20_000);
    let files = queue / 2 + 100;
    world.trigger("w.lua", &format!("WATCH = 'inbox/*'\nfunction check() eva.state.n = (eva.state.n or 0) + 1; if eva.state.n >= {files} then print('count', eva.state.n) end end"));
    world.sh("mkdir inbox");
    let reflect = world.reflect(&[]);
    let pid = reflect.process.0.id();
    world.sh(&format!("kill -STOP {pid}; for n in $(seq {files}); do echo $n > inbox/$n; done; kill -CONT {pid}"));
    reflect.until_said(&format!("count\t{files}"), 1);
}

#[test]
fn a_change_that_raises_no_event_is_found() {
    let world = World::new();
    let model = world.model([say("ok")]);
    world.trigger("w.lua", WATCHDOG);
    world.sh("mkdir inbox; echo -n 1 > ../outside; ln ../outside inbox/a");
    let _reflect = world.reflect(&[]);
    model.until_asked("a=1");
    world.sh("echo -n 2 > ../outside");
    // The time between two looks grows with what the last one took, and so with the machine's load.
    within(300, || model.tasks().concat().contains("a=2"));
}

#[test]
fn a_loop_through_files_meets_the_limit_and_a_steady_stream_does_not() {
    let world = World::new();
    let model = world.scripted(|request| match (request.user(), request.results().len()) {
        (task, 0) if task.contains("loop") => shell("echo $RANDOM$RANDOM > inbox/loop-$RANDOM$RANDOM"),
        (task, 0) if task.contains("stream") => shell("sleep 0.2"),
        _ => say("ok"),
    });
    world.trigger("w.lua", "WATCH = 'inbox/*'\nSETTLE = 0\nfunction check(event) return event.path end");
    let reflect = world.reflect(&[]);
    world.sh("mkdir inbox; for n in $(seq 30); do echo $n > inbox/stream-$n; sleep 0.1; done");
    reflect.until_said("is done", 30);
    assert_eq!((model.count(), world.rows(&["dead-letters"]).len()), (60, 0));
    put(world.work.join("inbox/loop"), "x");
    reflect.until_said("looks like a loop", 1);
    assert!((5..=12).contains(&(world.states().len() - 30)));
}

#[test]
fn a_writer_that_answers_each_request_with_a_file_is_no_loop() {
    let world = World::new();
    let model = world.model([say("ok")]);
    world.trigger("w.lua", "WATCH = 'inbox/*'\nSETTLE = 0\nfunction check(event) return event.path end");
    let _reflect = world.reflect(&[]);
    for count in 0..30 {
        put(world.work.join(format!("inbox/{count}")), "x");
        until(|| model.count() > count);
    }
}

#[test]
fn a_file_whose_task_fails_is_set_aside_alone_and_can_come_again() {
    let world = World::new();
    let model = world.scripted(|request| say(if request.user().contains("bad") { "no JSON" } else { "1" }));
    world.trigger("w.lua", "WATCH = 'inbox/*'\nfunction check(e) return { input = e.path, attempts = 1, output_schema = { type = 'number' } } end");
    let reflect = world.reflect(&[]);
    world.sh("mkdir inbox; echo 1 > inbox/bad");
    reflect.until_said("dead letter", 1);
    assert_eq!(world.rows(&["dead-letters"])[0]["event"]["path"], "inbox/bad");
    world.sh("echo 1 > inbox/good");
    reflect.until_said("is done", 1);
    drop(reflect);
    let reflect = world.reflect(&[]);
    world.sh("echo 1 > inbox/other");
    until(|| world.states() == ["unverified", "done", "done"]);
    assert_eq!(model.count(), 3);
    world.sh("echo 1 > inbox/bad");
    reflect.until_said("dead letter", 1);
}

#[test]
fn two_hundred_files_and_three_kills_give_199_rows_and_one_dead_letter() {
    let world = World::new();
    let _model = world.scripted(|request| match &request.results()[..] {
        [] => call("read", json!({"path": request.user().split(' ').nth(3).unwrap()})),
        [total] if total.trim().parse::<u32>().is_ok() => {
            say(&format!(r#"{{"date": "", "party": "a\"b", "total": {total}, "currency": ""}}"#))
        }
        _ => say(r#"{"corrupt": true}"#),
    });
    world.trigger("drop-folder.luau", include_str!("../../reflect/drop-folder.luau"));
    let mut reflect = world.reflect(&[]);
    world.sh("mkdir inbox; for n in $(seq 200); do echo $n > inbox/$n.txt; done; head -c 99 /dev/zero > inbox/77.txt");
    let rows = || {
        read(world.work.join("ledger.jsonl"))
            .lines()
            .map(|row| serde_json::from_str(row).unwrap())
            .collect::<Vec<Value>>()
    };
    let mut random = fastrand::Rng::new();
    println!("seed {}", random.get_seed());
    for kill in 0..3 {
        let enough = kill * 50 + random.usize(..50);
        until(|| rows().len() >= enough);
        drop(reflect);
        reflect = world.reflect(&[]);
    }
    until(|| rows().len() >= 199 && world.work.join("rejected/77.txt").exists());
    assert_eq!(reflect.terminate(), 130);
    let mut totals: Vec<_> = rows().iter().map(|row| row["invoice"]["total"].as_u64().unwrap()).collect();
    totals.sort();
    assert_eq!(totals, (1..=200).filter(|n| *n != 77).collect::<Vec<_>>());
    assert_eq!((world.rows(&["dead-letters"]).len(), world.states()), (1, vec!["done".to_owned(); 200]));
    assert_eq!(world.eva(&["audit", "verify"]).code, 0);
}

#[test]
fn a_log_is_followed_through_every_kind_of_rotation() {
    let world = World::new();
    world.trigger("t.lua", "TAIL = 'logs/app.log'\nSETTLE = 0\nfunction check(e) for _, line in e.lines do print('<' .. line .. '>') end end");
    let (mut reflect, mut heard) = (world.reflect(&[]), String::new());
    let steps = [
        (false, "mkdir logs; printf '\\xef\\xbb\\xbfa\\r\\nb' > logs/app.log", "a"),
        (false, "echo c >> logs/app.log", "bc"),
        (
            false,
            "exec 3>> logs/app.log; mv logs/app.log logs/app.log.1; touch logs/app.log; sleep 0.1; echo d >&3",
            "d",
        ),
        (false, "echo e >> logs/app.log", "e"),
        (
            true,
            "echo f >> logs/app.log; cp logs/app.log logs/app.log.2; echo g-is-longer > logs/app.log",
            "g-is-longer",
        ),
        (true, "printf h >> logs/app.log; mv logs/app.log logs/app-old.log; echo i > logs/app.log", "i"),
        (false, "rm logs/app.log; echo j > logs/app.log", "j"),
        (
            true,
            "cd logs; rm app.log.*; for line in k l; do sleep 0.02; test $line = k || mv app.log.1 app.log.2; mv app.log app.log.1; echo $line > app.log; done",
            "l",
        ),
    ];
    for (while_down, script, last) in steps {
        if while_down {
            heard += &reflect.said();
            reflect.terminate();
            world.sh(script);
            reflect = world.reflect(&[]);
        } else {
            world.sh(script);
        }
        reflect.until_said(&format!("<{last}>"), 1);
    }
    let lines: Vec<_> =
        (heard + &reflect.said()).lines().filter_map(|line| line.strip_prefix("t.lua: ").map(String::from)).collect();
    assert_eq!(lines.concat(), "<a><bc><d><e><f><g-is-longer><h><i><j><k><l>");
}

#[test]
fn a_trigger_hears_only_of_files_that_its_policy_may_read() {
    let world = World::new();
    let log = put(world.root.join("private/app.log"), "");
    let script = |path: &str| format!("TAIL = '{path}'\nfunction check(e) print('got', e.lines[1]) end");
    world.trigger("outside.lua", &script(log.to_str().unwrap()));
    world.trigger("planted.lua", &script("planted.log"));
    world.trigger("allowed.lua", &format!("POLICY = 'logs'\n{}", script(log.to_str().unwrap())));
    put(world.home.join("policies/logs.toml"), "[files]\nread = ['../private']");
    let reflect = world.reflect(&[]);
    world.sh("ln -s ../private/app.log planted.log; echo one >> planted.log");
    reflect.until_said("allowed.lua: got\tone", 1);
    world.sh("echo two >> planted.log");
    reflect.until_said("allowed.lua: got\ttwo", 1);
    assert_has(&reflect.said(), &["outside.lua: denied", "[files] read"]);
    assert_eq!(reflect.said().matches("got").count(), 2);
}

#[test]
fn the_log_watchdog_explains_each_kind_of_error_once() {
    let world = World::new();
    let model = world.model([say("the disk")]);
    world.trigger("log-watch.luau", &include_str!("../../reflect/log-watch.luau").replace("\"2s\"", "0"));
    let _reflect = world.reflect(&[]);
    put(
        world.work.join("app.log"),
        "10:01 ERROR job 4f2 lost\n  at db\n10:02 ok\n10:03 ERROR job 77a lost\n10:04 FATAL full\n",
    );
    until(|| world.sh("cat findings/* || true").matches("the disk").count() == 2);
    assert_eq!((model.count(), world.states().len()), (2, 2));
    model.until_asked("ERROR job 4f2 lost\n  at db");
}
