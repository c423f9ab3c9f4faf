//! A home with a long past, and the record of a large workspace.

use std::io::Write;

use eva::journal::Writer;

use super::{report, timed, timed_run};
use crate::support::*;

/// One real task's entries in the home's journal are repeated under other ids, each with a journal and a directory.
pub fn past() {
    let world = World::new();
    let model = world.model([say("ok")]);
    let starts = |what: &str| {
        let start = |_| {
            let launched = std::time::Instant::now();
            timed(&world, &["run", "Go."], 0);
            model.last().received - launched
        };
        report(&format!("launch to request, {what}"), (0..200).map(start));
    };
    timed(&world, &["run", "Go."], 0);
    let (file, row) = (world.home.join("journal/home.jsonl"), world.rows(&["ls"]).remove(0));
    let (entries, id, dir) = (read(&file), row["id"].as_str().unwrap(), row["dir"].as_str().unwrap());
    starts("in a new home");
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
    starts("with 100,000 past tasks");
    for command in [&["ls"][..], &["ls", "--json"], &["top"], &["approve"], &["skill", "list"]] {
        report(&format!("eva {}, 100,000 tasks", command.join(" ")), (0..9).map(|_| timed(&world, command, 0)));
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
