//! A home with a long past, and the record of a large workspace.

use std::io::Write;

use eva::journal::Writer;

use super::{report, timed, timed_run};
use crate::support::*;

/// One real task's entries in the home's journal are repeated under other ids, each with a journal and a directory.
pub fn past() {
    let world = World::new();
    let model = world.model([say("ok")]);
    timed(&world, &["run", "Go."], 0);
    let (file, row) = (world.home.join("journal/home.jsonl"), world.rows(&["ls"]).remove(0));
    let (entries, id, dir) = (read(&file), row["id"].as_str().unwrap(), row["dir"].as_str().unwrap());

    let (mut journal, own) = (Writer::open(&file).unwrap(), read(world.home.join(format!("journal/{id}.jsonl"))));
    for other in (0..100_000).map(|number| format!("{number:019x}")) {
        for line in entries.replace(id, &other).replace(dir, &format!("{dir}-{other}")).lines().skip(1) {
            journal.append(format!("{}}}", line.rsplit_once(",\"hash\"").unwrap().0)).unwrap();
        }
        std::fs::File::create(world.home.join(format!("journal/{other}.jsonl")))
            .unwrap()
            .write_all(own.as_bytes())
            .unwrap();
        std::fs::create_dir(format!("{dir}-{other}")).unwrap();
    }
    drop(journal);
    report("building the index of 100,000 tasks", [timed(&world, &["ls"], 0)]);
    world.sh("sync");
    let start = |home: &std::path::Path| {
        world.set("EVA_HOME", home.display());
        let launched = std::time::Instant::now();
        timed(&world, &["run", "Go."], 0);
        model.last().received - launched
    };
    let (new, old): (Vec<_>, Vec<_>) = (0..300).map(|_| (start(&world.root.join("new")), start(&world.home))).unzip();
    report("launch to request, in a new home", new);
    report("launch to request, with 100,000 past tasks", old);
    for command in [&["audit", "verify"][..], &["evolve", "feedback"], &["gc"], &["backup", "../backup"]] {
        report(&format!("eva {}, 100,000 tasks", command[0]), [timed(&world, command, 0)]);
    }
    for command in [&["ls"][..], &["ls", "--json"], &["top"], &["approve"], &["skill", "list"]] {
        report(&format!("eva {}, 100,000 tasks", command.join(" ")), (0..9).map(|_| timed(&world, command, 0)));
    }
}

/// Each command that is timed nowhere else, on a map of a usual size and of ten times that.
pub fn commands() {
    for items in [300, 3000] {
        let world = World::new();
        let _model = world.model([say("ok")]).forgetful();
        world.sh(&format!("seq {items} | {EVA} map --input '{{}}' --out ../task"));
        put(world.root.join("draft/rules/a.md"), "Be brief.");
        let lines = "log ../task --tree,report ../task --out ../page,wait ../task,stop ../task,diff ../task,top,replay ../task,record ../task ../pack,\
     evolve propose ../draft,approve,snapshot list,dead-letters,schedule list,adapter,emit /a,init ../examples,completions bash,man,backup ../backup,gc --keep 0";
        for line in lines.split(',') {
            report(&format!("eva {line}, {items} tasks"), [timed(&world, &Vec::from_iter(line.split(' ')), 0)]);
        }
        let mut server = Running(
            world
                .command(EVA)
                .args(["mcp", "serve"])
                .stdin(std::process::Stdio::piped())
                .stdout(std::process::Stdio::piped())
                .spawn()
                .unwrap(),
        );
        let (mut input, mut output) = (
            server.0.stdin.take().unwrap(),
            std::io::BufRead::lines(std::io::BufReader::new(server.0.stdout.take().unwrap())),
        );
        let mut ask = |method: &str, params: Value| {
            let began = std::time::Instant::now();
            writeln!(input, "{}", json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})).unwrap();
            assert_has(&output.next().unwrap().unwrap(), &["\"result\""]);
            began.elapsed()
        };
        ask(
            "initialize",
            json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}),
        );
        for (name, arguments) in [("run", json!({"input": "Go."})), ("list", json!({}))] {
            report(
                &format!("MCP: {name}, {items} tasks"),
                (0..9).map(|_| ask("tools/call", json!({"name": name, "arguments": arguments}))),
            );
        }
        world.set("EVA_HOME", world.root.join("new").display());
        report(&format!("eva restore, {items} tasks"), [timed(&world, &["restore", "../backup"], 0)]);
    }
}

pub fn record() {
    let world = World::new();
    let file = |number: usize| world.work.join(format!("{}/{}/{number}", number / 1000, number / 20));
    (0..50_000).for_each(|number| drop(put(file(number), format!("line {number}\n").repeat(100))));
    world.lua("eva.call('write', { path = 'made', content = tostring(eva.now()) })");
    report("a task that writes a file among 50,000, the first time", [timed_run(&world, &[], 0)]);
    report("the same again, which records them twice", (0..9).map(|_| timed_run(&world, &["--again"], 0)));
    world.lua("eva.call('shell', { command = 'sed -i s/line/LINE/ 7/*/*' })");
    timed_run(&world, &["--again"], 0);
    for command in [&["diff", world.dir()][..], &["report", world.dir(), "--out", "../page"], &["undo", world.dir()]] {
        report(&format!("eva {}, of 1,000 changed files", command[0]), [timed(&world, command, 0)]);
    }
}
