//! Memory at a size that years of use would give it.

use std::process::Stdio;
use std::time::Instant;

use crate::support::*;
use crate::{report, timed, timed_run};

/// Made-up words, of which the common ones are as common as in prose (Zipf's law).
fn words(random: &mut fastrand::Rng, count: usize) -> String {
    let mut word = || {
        let rank = 50_000f64.powf(0.3 + 0.7 * random.f64()) as usize;
        format!("{rank}")
            .bytes()
            .map(|digit| ["ba", "do", "fi", "gu", "ka", "lo", "mi", "nu", "ra", "to"][usize::from(digit - b'0')])
            .collect::<String>()
    };
    (0..count).map(|_| word()).collect::<Vec<_>>().join(" ")
}

fn index(world: &World, what: &str, folder: &str, bytes: usize) {
    let took = timed(world, &["knowledge", "add", folder], 0);
    println!(
        "indexing {} MB of {what}: {took:.2?}, {:.1} MB a second",
        bytes / 1_000_000,
        bytes as f64 / 1e6 / took.as_secs_f64()
    );
}

pub fn large() {
    let (empty, full, mut random, mut bytes) = (World::new(), World::new(), fastrand::Rng::with_seed(1), 0);
    for file in 0..2500 {
        let text: String =
            (0..40).map(|_| format!("# {}\n\n{}.\n\n", words(&mut random, 3), words(&mut random, 70))).collect();
        bytes += text.len();
        put(full.work.join(format!("docs/{}/{file}.md", file / 25)), text);
    }
    index(&full, "Markdown, in 100,000 passages", "docs", bytes);
    let facts = put(full.root.join("facts"), (0..100_000).map(|_| words(&mut random, 12) + "\n").collect::<String>());
    let began = Instant::now();
    full.command(EVA)
        .args(["memory", "add", "-"])
        .stdin(std::fs::File::open(facts).unwrap())
        .stdout(Stdio::null())
        .status()
        .unwrap();
    println!("adding 100,000 facts: {:.2?}", began.elapsed());

    for (what, length) in [("2 words", 2), ("8 words", 8), ("40 words", 40)] {
        let questions: Vec<_> = (0..50).map(|_| words(&mut random, length)).collect();
        for command in ["memory", "knowledge"] {
            report(
                &format!("`eva {command} search`, {what}"),
                questions.iter().map(|question| timed(&full, &[command, "search", question], 0)),
            );
        }
        for (world, memory) in [(&empty, "an empty"), (&full, "that")] {
            let model = world.model([say("ok")]);
            let start = |question: &String| {
                let launched = Instant::now();
                timed_run(world, &["--input", question], 0);
                model.last().received - launched
            };
            report(&format!("launch to request with {memory} memory, {what}"), questions.iter().map(start));
        }
    }

    let sources = walkdir::WalkDir::new(concat!(env!("CARGO_MANIFEST_DIR"), "/src")).into_iter().flatten();
    let sources: Vec<_> = sources
        .filter(|entry| entry.path().extension().is_some_and(|ending| ending == "rs"))
        .map(|entry| read(entry.path()))
        .collect();
    sources
        .iter()
        .cycle()
        .take(20 * sources.len())
        .enumerate()
        .for_each(|(number, text)| drop(put(empty.work.join(format!("{}/{number}.rs", number / 50)), text)));
    index(&empty, "Rust", ".", 20 * sources.concat().len());
}

pub fn writers() {
    let (world, began) = (World::new(), Instant::now());
    let write = |number| {
        world
            .command(EVA)
            .args(["memory", "add", &format!("Shelf {number} is full.")])
            .stdout(Stdio::null())
            .spawn()
            .unwrap()
    };
    let processes: Vec<_> = (0..200).map(write).collect();
    assert!(processes.into_iter().all(|mut process| process.wait().unwrap().success()));
    let took = began.elapsed();
    println!("200 processes that add a fact at once: {took:.2?}, {} are kept", world.rows(&["memory", "list"]).len());
}
