//! Kills at random moments, cut journals and a disk that fills.
//!
//! `EVA_TEST_KILLS` and `EVA_TEST_SEED` make the same tests longer and different.

use std::time::{Duration, Instant};

use crate::support::*;

const STEPS: usize = 30;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |value| value.parse().unwrap())
}

/// Each step leaves its number once, and holds a lock for as long as its process lives.
fn counting_model(world: &World) -> Model {
    world.scripted(|request| match request.results().len() {
        step if step < STEPS => {
            shell(&format!("flock -s lock sh -c 'echo {step} >> effects; echo did-{step}; (sleep 60 >/dev/null &) '"))
        }
        _ => say(&json!(request.results()).to_string()),
    })
}

fn assert_whole(world: &World) {
    let effects: Vec<usize> = read(world.work.join("effects")).lines().map(|line| line.parse().unwrap()).collect();
    let told: Vec<String> = serde_json::from_str(&read(world.task.join("result.txt"))).unwrap();
    assert_eq!(told.len(), STEPS);
    for (step, told) in told.iter().enumerate() {
        let times = effects.iter().filter(|effect| **effect == step).count();
        assert!(
            if told.contains("interrupted") {
                times <= 1
            } else {
                times == 1 && told.contains(&format!("did-{step}\n"))
            },
            "{step}: {times} {told}"
        );
    }
    until(|| !is_locked(world.work.join("lock")));
    assert_eq!(world.eva(&["audit", "verify"]).code, 0);
    assert_eq!(read(world.task.join("output.txt")).matches("[ROUND END]").count(), 1);
    assert_eq!(world.rows(&["ls"]).iter().filter(|row| row["state"] == "done").count(), 1);
}

#[test]
fn kills_at_random_moments_repeat_and_lose_nothing() {
    let mut random = fastrand::Rng::with_seed(setting("EVA_TEST_SEED", 1));
    let (mut kills, mut pace) = (0, None::<Duration>);
    while kills < setting("EVA_TEST_KILLS", 40) {
        let world =
            World::at_each_level().nth(random.usize(0..2)).unwrap().with_provider(PROVIDERS[random.usize(0..3)]);
        let _model = counting_model(&world);
        let began = Instant::now();
        // The first task runs undisturbed, to show how long one takes on this machine.
        while let Some(pace) = pace.filter(|_| world.status()["state"] != "done") {
            let mut process = world.start(&[]);
            std::thread::sleep(pace.mul_f64(random.f64() / 4.0));
            kills += u64::from(process.0.try_wait().unwrap().is_none());
        }
        assert_eq!(world.run(&[]).code, 0);
        pace.get_or_insert(began.elapsed());
        assert_whole(&world);
    }
}

#[test]
fn kills_of_a_tree_or_of_one_of_its_children_repeat_and_lose_nothing() {
    let mut random = fastrand::Rng::with_seed(setting("EVA_TEST_SEED", 1));
    let (mut kills, mut pace) = (0, None::<Duration>);
    while kills < setting("EVA_TEST_KILLS", 40) / 2 {
        let world = World::at_each_level().nth(random.usize(0..2)).unwrap();
        world.lua("for _, child in eva.spawn{ 'a', 'b', { name = 'c', input = 'c' }, { input = 'd', after = 'c' } } do assert(child.state == 'done') end");
        let _model = world.scripted(|request| match (request.results().len(), &request.user()[..1]) {
            (step @ ..5, child) => {
                shell(&format!("flock -s lock sh -c 'echo {child}{step} >> effects; (sleep 60 >/dev/null &)'"))
            }
            _ => say(&request.results().iter().filter(|told| told.contains("interrupted")).count().to_string()),
        });
        let (began, mut tries) = (Instant::now(), 0);
        while let Some(pace) = pace.filter(|_| world.status()["state"] != "done") {
            assert!(read(world.task.join("output.txt")).matches("failed: job.lua").count() < 100, "it cannot go on");
            // Each kill lengthens the journal, so at one pace every later run could die before it has read it.
            tries += 1;
            let pace = pace * (1 + tries / 20);
            let mut process = world.start(&[]);
            std::thread::sleep(pace.mul_f64(random.f64() / 2.0));
            let children = read(format!("/proc/{0}/task/{0}/children", process.0.id()));
            let is_task = |pid: &&str| read(format!("/proc/{pid}/cmdline")).contains("__task");
            // A stopped parent cannot reap its child, so the id stays that child's.
            if let Some(child) = children.split_whitespace().find(is_task).filter(|_| random.bool()) {
                world.sh(&format!(
                    "kill -STOP {0}; grep -qw {child} /proc/{0}/task/{0}/children && kill -9 {child}; kill -CONT {0}",
                    process.0.id()
                ));
                std::thread::sleep(pace.mul_f64(random.f64() / 8.0));
            }
            kills += u64::from(process.0.try_wait().unwrap().is_none());
        }
        assert_eq!(world.run(&[]).code, 0);
        pace.get_or_insert(began.elapsed());
        let effects = read(world.work.join("effects"));
        assert!(effects.lines().all(|line| effects.matches(line).count() == 1), "{effects}");
        let answers = ["1.1", "1.2", "c", "1.4"].map(|name| read(world.task.join(format!("tasks/{name}/result.txt"))));
        assert!(
            effects.lines().count() + answers.iter().map(|count| count.parse::<usize>().unwrap()).sum::<usize>() >= 20
        );
        until(|| !is_locked(world.work.join("lock")));
        assert_eq!(world.eva(&["audit", "verify"]).code, 0);
    }
}

#[test]
fn a_task_goes_on_from_any_prefix_of_its_journal() {
    let world = World::new();
    let _model = world.scripted(|request| if request.results().len() < 2 { shell("true") } else { say("ok") });
    world.run(&["--done-when", "true"]);
    let path = world.home.join(format!("journal/{}.jsonl", world.status()["id"].as_str().unwrap()));
    let whole = std::fs::read(&path).unwrap();
    let ends = whole.iter().enumerate().filter(|(_, byte)| **byte == b'\n').map(|(at, _)| at + 1);
    for length in ends.skip(1).flat_map(|end| [end, end + 30]) {
        put(&path, &whole[..length.min(whole.len())]);
        assert_eq!(world.run(&[]).stdout, "ok", "{length}");
    }
}

/// A limit on the size of files fails eva's writes as a full disk does, and needs no mount.
#[test]
fn when_writes_fail_no_effect_happens_unrecorded() {
    let mut random = fastrand::Rng::with_seed(setting("EVA_TEST_SEED", 1));
    let mut failures = 0;
    while failures < setting("EVA_TEST_KILLS", 40) {
        let (world, mut room) = (World::new(), 1000);
        let _model = counting_model(&world);
        loop {
            room += random.usize(..4000);
            let limited = format!("trap '' XFSZ; exec prlimit --fsize={room} {EVA} --task-dir ../task");
            let finished = world.finish(world.command("bash").args(["-c", &limited]));
            if finished.code == 0 {
                break;
            }
            assert!(
                finished.code == 1 && finished.stderr.contains("too large") && !world.task.join("result.txt").exists()
            );
            failures += 1;
        }
        assert_whole(&world);
    }
}

/// The same on a small file system that really is full.
#[test]
#[ignore = "mounts a tmpfs; run by scripts/crash-test"]
fn on_a_full_disk_no_effect_happens_unrecorded() {
    let mut random = fastrand::Rng::with_seed(setting("EVA_TEST_SEED", 1));
    let mut failures = 0;
    while failures < setting("EVA_TEST_KILLS", 40) {
        let mut world = World::new();
        let _model = counting_model(&world);
        world.sh("mkdir ../disk; mount -t tmpfs -o size=1m none ../disk");
        world.task = put(world.root.join("disk/task/input.txt"), "Count.").with_file_name("");
        world.set("EVA_HOME", world.root.join("disk/home").display());
        loop {
            let free = 4096 * random.usize(0..6);
            world.sh(&format!("cat /dev/zero >> ../disk/filler || truncate -s -{free} ../disk/filler"));
            match world.run(&[]) {
                finished if finished.code == 0 => break,
                finished => assert_has(&finished.stderr, &["No space left"]),
            }
            failures += 1;
        }
        world.sh("rm ../disk/filler");
        assert_whole(&world);
        world.sh("umount -l ../disk");
    }
}
