//! The figures in docs/speed.md: `cargo bench`, or `cargo bench -- NAME...` for some of them.
//!
//! Each runs the real binary, sandboxed and journalled, against a model on loopback that answers at once.
#![allow(clippy::unwrap_used, clippy::print_stdout)]

mod adapters;
mod harness;
mod memory;
mod reflect;
mod review;
#[path = "../../tests/support/mod.rs"]
mod support;

use std::process::Stdio;
use std::time::{Duration, Instant};

use support::*;

const UNLIMITED: [&str; 4] = ["--max-steps", "100000", "--max-tokens", "10000000000"];

fn main() {
    let wanted: Vec<_> = std::env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let all: &[(&str, fn())] = &[
        ("steer", steer),
        ("resume", resume),
        ("growth", growth),
        ("tools", tools),
        ("lua", lua),
        ("home", home),
        ("past", review::past),
        ("commands", review::commands),
        ("record", review::record),
        ("crowd", crowd),
        ("map", map),
        ("limited", limited),
        ("memory", memory::large),
        ("writers", memory::writers),
        ("packs", harness::packs),
        ("unused", adapters::unused),
        ("calls", adapters::calls),
        ("react", reflect::react),
        ("idle", reflect::idle),
        ("flood", reflect::flood),
    ];
    all.iter()
        .filter(|(name, _)| wanted.is_empty() || wanted.iter().any(|word| word == name))
        .for_each(|(_, measure)| measure());
}

fn report(what: &str, samples: impl IntoIterator<Item = Duration>) {
    let mut samples: Vec<_> = samples.into_iter().map(|sample| sample.as_secs_f64() * 1000.0).collect();
    samples.sort_by(f64::total_cmp);
    println!(
        "{what:58} median {:9.2} ms, worst {:9.2} ms, of {}",
        samples[samples.len() / 2],
        samples[samples.len() - 1],
        samples.len()
    );
}

/// How long a command of eva takes, which must end with `code`.
fn timed(world: &World, arguments: &[&str], code: i32) -> Duration {
    let began = Instant::now();
    let status = world.command(EVA).args(arguments).stdout(Stdio::null()).stderr(Stdio::null()).status().unwrap();
    assert_eq!(status.code(), Some(code), "{arguments:?}");
    began.elapsed()
}

fn timed_run(world: &World, flags: &[&str], code: i32) -> Duration {
    timed(world, &[&["--task-dir", world.dir()], flags].concat(), code)
}

fn steer() {
    let world = World::new();
    let model = world.model([say("ok")]);
    let process = world.start(&["--wait", "1m"]);
    report(
        "reply.txt to the model's request",
        (1..=50).map(|round| {
            until(|| read(world.task.join("output.txt")).matches("[ROUND END]").count() == round);
            let written = Instant::now();
            put(world.task.join("reply.txt"), "More.");
            until(|| model.count() > round);
            model.last().received - written
        }),
    );
    drop(process);
    report(
        "stop.txt to the exit, in a running command",
        (0..30).map(|_| {
            let world = World::new();
            let _model = world.model([shell(&holding("lock"))]);
            let mut process = world.start(&[]);
            until(|| world.work.join("lock.held").exists());
            let written = Instant::now();
            put(world.task.join("stop.txt"), "");
            assert_eq!(process.0.wait().unwrap().code(), Some(130));
            written.elapsed()
        }),
    );
}

/// A model whose steps each print another 2 KB.
fn printer(world: &World, steps: usize, last: Answer) -> Model {
    let taken = std::sync::atomic::AtomicUsize::new(0);
    world.scripted(move |request| match request.tools.is_empty() {
        true => say("Summary.").into(),
        false => match taken.fetch_add(1, std::sync::atomic::Ordering::SeqCst) {
            step if step < steps => shell(&format!("seq {0} {1}", 1_000_000 + step, 1_000_255 + step)).into(),
            _ => last.clone(),
        },
    })
}

fn resume() {
    let world = World::new();
    let model = printer(&world, 1000, Answer::error(401, "no"));
    timed_run(&world, &UNLIMITED, 1);
    report(
        "launch to request, resuming 1,000 steps of 2 KB",
        (0..20).map(|_| {
            let launched = Instant::now();
            timed_run(&world, &[], 1);
            model.last().received - launched
        }),
    );
}

fn growth() {
    for steps in [100, 200, 400, 800, 1600] {
        let world = World::new();
        let model = printer(&world, steps, say("ok").into());
        timed_run(&world, &UNLIMITED, 0);
        let sent: usize = model.requests().iter().map(|request| request.raw.len()).sum();
        println!("{:58} {:6} KB a step", format!("sent over {steps} steps of 2 KB"), sent / steps / 1000);
    }
}

fn tools() {
    for (size, lines) in [("4 KB", 100), ("40 MB", 1_000_000)] {
        let world = World::new();
        put(
            world.work.join("file"),
            (0..lines).map(|line| format!("{line:09} is a line of forty characters\n")).collect::<String>(),
        );
        let edit = |from: u32| {
            call("edit", json!({"path": "file", "old": format!("{from:09} is"), "new": format!("{from:09} IS")}))
        };
        let steps: [(&str, &dyn Fn(u32) -> Reply); 3] = [
            ("read the last lines of", &|step| call("read", json!({"path": "file", "offset": lines - 50 + step}))),
            ("edit", &edit),
            ("shell: cat", &|step| shell(&format!("cat file # {step}"))),
        ];
        for (name, step) in steps {
            let model = world.model((0..9).map(step).chain([say("ok")]));
            timed_run(&world, &["--again"], 0);
            report(
                &format!("{name} a file of {size}"),
                model.requests().windows(2).map(|pair| pair[1].received - pair[0].received),
            );
        }
    }
    for files in [0, 100_000] {
        let world = World::new();
        (0..files).for_each(|file| drop(put(world.work.join(format!("{}/{}/{file}", file / 1000, file / 20)), "")));
        let _model = world.scripted(|request| if request.results().is_empty() { shell("true") } else { say("ok") });
        report(
            &format!("a task with one command, among {files} files"),
            (0..9).map(|_| timed_run(&world, &["--again"], 0)),
        );
    }
}

fn lua() {
    let bodies = [
        ("a Lua agent that does nothing", ""),
        ("Lua: 10,000 reads", "for _ = 1, 10000 do eva.call('read', { path = '../task/input.txt' }) end"),
        ("Lua: 1,000 commands", "for _ = 1, 1000 do eva.call('shell', { command = { 'true' } }) end"),
        ("Lua: a loop of 10,000,000 turns", "local sum = 0 for n = 1, 1e7 do sum += n % 7 end"),
    ];
    for (name, body) in bodies {
        let world = World::new();
        world.lua(body);
        report(name, (0..5).map(|_| timed_run(&world, &["--again"], 0)));
    }
}

fn home() {
    let world = World::new();
    let _model = world.model([say("ok")]).forgetful();
    report("a task of one turn", (0..2000).map(|_| timed_run(&world, &["--again"], 0)));
    report("eva ls, 2,000 tasks", (0..9).map(|_| timed(&world, &["ls"], 0)));
    report("eva audit verify, 2,000 tasks", (0..9).map(|_| timed(&world, &["audit", "verify"], 0)));
}

/// The proportional memory of a process and all beneath it, in KB.
fn memory_of_tree(pid: &str) -> u64 {
    let children = read(format!("/proc/{pid}/task/{pid}/children"));
    kilobytes(&format!("/proc/{pid}/smaps_rollup"), "Pss:")
        + children.split_whitespace().map(memory_of_tree).sum::<u64>()
}

fn kilobytes(file: &str, key: &str) -> u64 {
    read(file).lines().find_map(|line| line.strip_prefix(key)?.trim().strip_suffix(" kB")?.parse().ok()).unwrap_or(0)
}

fn start_map(world: &World, items: usize, flags: &[&str]) -> Running {
    let items = put(world.root.join("items"), (0..items).map(|item| format!("{item}\n")).collect::<String>());
    let (input, output) =
        (std::fs::File::open(items).unwrap(), std::fs::File::create(world.root.join("rows")).unwrap());
    let mut command = world.command(EVA);
    Running(
        command
            .args(["map", "--input", "Item {}.", "--json"])
            .args(flags)
            .stdin(input)
            .stdout(output)
            .stderr(Stdio::null())
            .spawn()
            .unwrap(),
    )
}

fn assert_all_done(world: &World, mut process: Running, items: usize) {
    assert!(process.0.wait().unwrap().success());
    assert_eq!(read(world.root.join("rows")).matches("\"state\":\"done\"").count(), items);
}

/// Each agent has run a command, so it has a sandbox, and waits for the model.
fn crowd() {
    const AGENTS: usize = 1000;
    let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: limit.maximum, ..limit },
    )
    .unwrap();
    let (world, together) = (World::new(), std::sync::Arc::new(std::sync::Barrier::new(AGENTS + 1)));
    let barrier = together.clone();
    let _model = world.scripted(move |request| {
        if request.results().is_empty() { shell("true") } else { (barrier.wait(), barrier.wait(), say("ok")).2 }
    });
    let (began, process) = (Instant::now(), start_map(&world, AGENTS, &["--jobs", "1000"]));
    together.wait();
    let (started, memory) = (began.elapsed(), memory_of_tree(&process.0.id().to_string()));
    together.wait();
    assert_all_done(&world, process, AGENTS);
    println!(
        "{:58} {} MB, all alive after {started:.1?}",
        "1,000 agents at once, each with its sandbox",
        memory / 1024
    );
}

fn map() {
    for size in [10, 20_000] {
        let world = World::new();
        let _model = world.model([say(&"x".repeat(size))]).forgetful();
        let (began, mut process, mut peak) = (Instant::now(), start_map(&world, 10_000, &[]), 0);
        while process.0.try_wait().unwrap().is_none() {
            peak = peak.max(kilobytes(&format!("/proc/{}/status", process.0.id()), "VmHWM:"));
            std::thread::sleep(Duration::from_millis(20));
        }
        let rate = 10_000.0 / began.elapsed().as_secs_f64();
        assert_all_done(&world, process, 10_000);
        println!(
            "{:58} {rate:.0} items a second, root's peak {} MB",
            format!("map of 10,000 items, answers of {size} bytes"),
            peak / 1024
        );
    }
}

fn limited() {
    let world = World::new();
    let model = world.scripted(rate_limited(20));
    let began = Instant::now();
    assert_all_done(&world, start_map(&world, 600, &[]), 600);
    println!(
        "{:58} all done in {:.1?}, {} refusals",
        "map of 600 items, 20 requests a second allowed",
        began.elapsed(),
        model.count() - 600
    );
}
