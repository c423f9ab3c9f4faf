//! What skills and adapters cost a task that has them, and one that uses them.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;
use std::time::Instant;

use crate::support::*;
use crate::{report, timed_run};

pub fn unused() {
    let worlds = [(0, 0, false), (1000, 50, false), (1000, 50, true)].map(|(skills, adapters, allowed)| {
        let world = World::new();
        for number in 0..skills {
            let about = format!(
                "Handles topic{number} and its files. Use when somebody asks for a report on area{}.",
                number % 40
            );
            world.skill(&format!("skill-{number}"), &about, &"A step.\n".repeat(200));
        }
        (0..adapters)
            .for_each(|number| world.command_adapter(&format!("a{number}"), "cat", "[input_schema]\ntype = 'object'"));
        let (model, flag) = (world.model([say("ok")]), world.allow(if allowed { &["*"] } else { &[] }));
        put(world.task.join("input.txt"), "Write a report on the files that changed last week in area7, and mail it.");
        (
            format!(
                "launch to request, {skills} skills, {adapters} adapters{}",
                if allowed { ", all allowed" } else { "" }
            ),
            world,
            model,
            flag,
        )
    });
    let mut samples = worlds.each_ref().map(|_| Vec::new());
    for _ in 0..200 {
        for ((_, world, model, flag), samples) in worlds.iter().zip(&mut samples) {
            let launched = Instant::now();
            timed_run(world, &["--again", flag], 0);
            samples.push(model.last().received - launched);
        }
    }
    worlds.iter().zip(samples).for_each(|((what, ..), samples)| report(what, samples));
}

pub fn calls() {
    const CALLS: u32 = 2000;
    let world = World::new();
    world.server_adapter("s", "count", "");
    let mut server = world.command("python3");
    server.arg(world.home.join("adapters/s/server.py")).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut server = Running(server.spawn().unwrap());
    let mut lines = BufReader::new(server.0.stdout.take().unwrap()).lines();
    lines.next();
    let request =
        json!({"id": 1, "method": "tools/call", "params": {"name": "count", "_meta": {"eva/idempotencyKey": "k"}}})
            .to_string()
            + "\n";
    let call = |_| {
        let began = Instant::now();
        server.0.stdin.as_mut().unwrap().write_all(request.as_bytes()).unwrap();
        lines.next().map(|_| began.elapsed()).unwrap()
    };
    report("an MCP call, straight to the server", (0..CALLS).map(call));

    world.command_adapter("c", "cat", "");
    for (what, name) in [("an MCP call from Lua", "s.count"), ("a call of a command adapter from Lua", "c")] {
        let call = format!("eva.call('use', {{ name = '{name}', arguments = {{}} }})");
        world.lua(&format!(
            "{call}; local began = eva.now(); for _ = 1, {CALLS} do {call} end; return tostring(eva.now() - began)"
        ));
        let seconds = |_| {
            timed_run(&world, &["--again", &world.allow(&["*"])], 0);
            read(world.task.join("result.txt")).parse().unwrap()
        };
        report(what, (0..3).map(seconds).map(|seconds| std::time::Duration::from_secs_f64(seconds) / CALLS));
    }
}
