//! `eva reflect`: how soon it reacts, what it costs at rest, and how it takes a flood.

use std::time::{Duration, Instant, SystemTime};

use crate::report;
use crate::support::*;

/// From `cause` returning to the model's request.
fn delays(what: &str, script: &str, cause: impl Fn(&World, usize)) {
    let world = World::new();
    let model = world.model([say("ok")]);
    world.trigger("t.lua", &format!("{script}\nfunction check() return 'Go.' end"));
    std::fs::create_dir(world.work.join("inbox")).unwrap();
    let reflect = world.reflect(&[]);
    let delay = |round| {
        std::thread::sleep(Duration::from_millis(50));
        let began = Instant::now();
        cause(&world, round);
        reflect.until_said("is done", round);
        model.last().received - began
    };
    report(what, (1..=40).map(delay));
}

pub fn react() {
    let drop_file = |world: &World, round: usize| drop(put(world.work.join(format!("inbox/{round}")), "x"));
    delays("a file to the model's request", "WATCH = 'inbox/*'", drop_file);
    delays("the same with SETTLE = 0", "WATCH = 'inbox/*'\nSETTLE = 0", drop_file);
    delays("the launch of `eva emit` to the model's request", "TOPICS = '/go'", |world, _| {
        world.command(EVA).args(["emit", "/go"]).status().unwrap();
    });

    let world = World::new();
    let model = world.model([say("ok")]);
    world.schedule("s", json!({"schedule": "every 1s", "task": "Go."}));
    let reflect = world.reflect(&[]);
    reflect.until_said("is done", 15);
    let (now, wall) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap());
    let late = |received: Instant| {
        Duration::from_nanos((wall - now.saturating_duration_since(received)).subsec_nanos().into())
    };
    report("a schedule's time to the model's request", model.requests().iter().map(|request| late(request.received)));
}

/// The CPU time of all its threads, and the memory that it has in RAM.
fn use_of(reflect: &Reflect) -> (Duration, f64) {
    let process = format!("/proc/{}", reflect.process.0.id());
    let threads = std::fs::read_dir(format!("{process}/task")).unwrap().flatten();
    let ran = |thread: std::fs::DirEntry| read(thread.path().join("schedstat")).split(' ').next()?.parse::<u64>().ok();
    let kilobytes = crate::kilobytes(&format!("{process}/status"), "VmRSS:") as f64;
    (Duration::from_nanos(threads.filter_map(ran).sum()), kilobytes / 1000.0)
}

/// `EVA_BENCH_IDLE` gives the seconds to watch. The rare search for changes that raised no event shows only over many minutes.
pub fn idle() {
    let time = Duration::from_secs(std::env::var("EVA_BENCH_IDLE").map_or(60, |seconds| seconds.parse().unwrap()));
    let worlds = [(1, 0, 1), (100, 1000, 1000)].map(|(scripts, schedules, files)| {
        let world = World::new();
        for script in 0..scripts {
            let count = format!("seen = (seen or 0) + 1; if seen == {files} then print('all seen') end");
            world.trigger(
                &format!("{script}.lua"),
                &format!("WATCH = 'in/{script}/*.csv'\nfunction check() {count} end"),
            );
            (0..files).for_each(|file| drop(put(world.work.join(format!("in/{script}/{file}.csv")), file.to_string())));
        }
        for number in 0..schedules {
            world
                .schedule(&number.to_string(), json!({"schedule": format!("{} 3 29 2 *", number % 60), "task": "Go."}));
        }
        let began = Instant::now();
        let reflect = world.reflect(&[]);
        let ready = began.elapsed();
        while reflect.said().matches("all seen").count() < scripts {
            std::thread::sleep(Duration::from_millis(100));
        }
        let what = format!("{scripts} scripts, {schedules} schedules, {} files", scripts * files);
        println!("{what}: ready after {ready:.2?}, and through the files after {:.2?}", began.elapsed());
        (what, reflect, world)
    });
    std::thread::sleep(Duration::from_secs(12));
    let before = worlds.each_ref().map(|(_, reflect, _)| use_of(reflect).0);
    std::thread::sleep(time);
    for ((what, reflect, _), before) in worlds.iter().zip(before) {
        let (cpu, memory) = use_of(reflect);
        let share = 100.0 * cpu.saturating_sub(before).as_secs_f64() / time.as_secs_f64();
        println!("idle for {time:?} with {what}: {share:.4}% of a core, {memory:.1} MB (RSS)");
    }
}

pub fn flood() {
    for files in [200, 2000] {
        let world = World::new();
        let _model = world.model([say("ok")]).forgetful();
        world.trigger("t.lua", "WATCH = 'inbox/*'\nfunction check(event) return event.path end");
        let (reflect, began) = (world.reflect(&[]), Instant::now());
        (0..files).for_each(|file| drop(put(world.work.join(format!("inbox/{file}")), "x")));
        reflect.until_said("is done", files);
        println!("{files} files at once, each with a task: {:.2?}, in {:.1} MB", began.elapsed(), use_of(&reflect).1);
    }
    let world = World::new();
    world.trigger(
        "t.lua",
        "TAIL = 'log'\nfunction check(event) if event.lines[#event.lines] == 'end' then print('through') end end",
    );
    let (reflect, began) = (world.reflect(&[]), Instant::now());
    put(world.work.join("log"), format!("{}end\n", format!("{:99}\n", "a line").repeat(1_000_000)));
    reflect.until_said("through", 1);
    println!("a log of a million lines and 100 MB: {:.2?}, in {:.1} MB", began.elapsed(), use_of(&reflect).1);
}
