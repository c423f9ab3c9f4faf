//! Triggers, maps and a flaky model together, with random kills. `EVA_TEST_MINUTES` (20) says for how long.
#![allow(clippy::unwrap_used, clippy::print_stdout)]

mod support;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Write;
use std::process::Stdio;
use std::time::{Duration, Instant};

use support::*;

const ITEMS: usize = 20;

/// The ids of this world's processes, with their command lines.
fn processes(world: &World) -> Vec<(String, String)> {
    let ids = std::fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let is_ours = |id: &String| {
        let is_in_sandbox = std::fs::read_link(format!("/proc/{id}/cwd")).is_ok_and(|cwd| cwd.starts_with(&world.root));
        is_in_sandbox || read(format!("/proc/{id}/environ")).contains(&format!("EVA_HOME={}\0", world.home.display()))
    };
    ids.filter(is_ours).map(|id| (read(format!("/proc/{id}/cmdline")), id)).map(|(line, id)| (id, line)).collect()
}

/// Its private memory in KB, and its open files.
fn size_of(reflect: &Reflect) -> (u64, usize) {
    let proc = format!("/proc/{}", reflect.process.0.id());
    let memory = read(format!("{proc}/status"))
        .split("RssAnon:")
        .nth(1)
        .unwrap()
        .split_whitespace()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    (memory, std::fs::read_dir(format!("{proc}/fd")).unwrap().count())
}

#[test]
#[ignore = "takes 20 minutes"]
fn nothing_is_lost_doubled_or_left_running() {
    let (world, length) = (
        World::new(),
        Duration::from_mins(std::env::var("EVA_TEST_MINUTES").map_or(20, |minutes| minutes.parse().unwrap())),
    );
    let _model = world
        .scripted(|request| match (fastrand::u8(..100), &request.results()[..]) {
            (0..2, _) => Answer::error(500, "flaky"),
            (2, _) => Answer::rate_limit("1"),
            (3, _) => Answer::Cut(say("half")),
            (_, []) => {
                shell(&format!("echo {} >> effects; sleep 0.1; (sleep 600 >/dev/null &)", request.user())).into()
            }
            (_, results) => say(&format!("{} {}", request.user(), results[0].starts_with("interrupted"))).into(),
        })
        .forgetful();
    put(world.root.join("steady.lua"), "TOPICS = '/n'\nfunction check(event) return `event-{event.payload}` end");
    put(world.root.join("killed.lua"), "WATCH = 'inbox/*'\nfunction check(event) return event.path end");
    let (steady, mut killed) = (world.reflect(&["../steady.lua"]), world.reflect(&["../killed.lua"]));
    let map = |number: usize| {
        let mut command = world.command(EVA);
        command.args([
            "map",
            "--jobs=2",
            "--input",
            &format!("map-{number}-{{}}"),
            "--out",
            &format!("../maps/{number}"),
        ]);
        Running(
            command
                .args((0..ITEMS).map(|item| item.to_string()))
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    };
    let (began, mut running, mut sizes) = (Instant::now(), map(0), Vec::new());
    let (mut maps, mut sent, mut kills) = (0, 0, 0);
    while began.elapsed() < length {
        world.command(EVA).args(["emit", "/n", &sent.to_string()]).status().unwrap();
        put(world.work.join(format!("inbox/{sent}")), "x");
        sent += 1;
        if let Some(status) = running.0.try_wait().unwrap() {
            maps += usize::from(status.success());
            running = map(maps);
        }
        std::thread::sleep(Duration::from_millis(fastrand::u64(..1000)));
        let task =
            fastrand::choice(Vec::from_iter(processes(&world).into_iter().filter(|(_, line)| line.contains("__task"))));
        match (fastrand::u8(..20), task) {
            (0, _) => killed = (drop(killed), world.reflect(&["../killed.lua"])).1,
            (1, _) => running.0.kill().unwrap(),
            (2..8, Some((id, _))) => drop(world.command("kill").args(["-9", &id]).output()),
            _ => kills -= 1,
        }
        kills += 1;
        sizes.push(size_of(&steady));
    }
    while !running.0.wait().unwrap().success() {
        running = map(maps);
    }

    let items = (0..=maps).flat_map(|map| (0..ITEMS).map(move |item| format!("map-{map}-{item}")));
    let expected: BTreeSet<_> =
        (0..sent).flat_map(|number| [format!("event-{number}"), format!("inbox/{number}")]).chain(items).collect();
    let (ended, letters) = (Instant::now(), world.rows(&["dead-letters", "retry", "--all"]).len());
    while world.states().iter().filter(|state| *state == "done").count() < expected.len() + maps + 1 {
        assert!(ended.elapsed() < Duration::from_secs(180), "{}", world.eva(&["top"]).stdout);
        std::thread::sleep(Duration::from_secs(1));
    }
    std::thread::sleep(Duration::from_secs(1));
    // A task that was killed before it had a status.json has done nothing, and another has taken its place.
    let answers = world
        .rows(&["ls"])
        .into_iter()
        .filter(|row| row["state"] == "done")
        .map(|row| read(format!("{}/result.txt", row["dir"].as_str().unwrap())));
    let answers: Vec<_> = answers.filter(|answer| !answer.ends_with("items are done")).collect();
    let was_cut: BTreeMap<_, _> = answers.iter().map(|answer| answer.split_once(' ').unwrap()).collect();
    assert!(answers.len() == expected.len() && was_cut.keys().eq(expected.iter()));
    let effects = read(world.work.join("effects"));
    let distinct: BTreeSet<_> = effects.lines().collect();
    assert!(
        distinct.len() == effects.lines().count()
            && was_cut.iter().all(|(name, cut)| *cut == "true" || distinct.contains(name))
    );
    assert_eq!(world.eva(&["audit", "verify"]).code, 0);

    let quarters: Vec<_> = sizes
        .chunks(sizes.len().div_ceil(4))
        .map(|part| (part.iter().map(|size| size.0).min().unwrap(), part.iter().map(|size| size.1).min().unwrap()))
        .collect();
    // The harness keeps what `println!` prints.
    let summary = format!(
        "{} tasks, {kills} kills, {letters} dead letters retried; least KB and files in each quarter: {quarters:?}",
        expected.len()
    );
    writeln!(std::io::stderr(), "{summary}").unwrap();
    assert!(quarters[3].0 < quarters[1].0 + 1000 && quarters[3].1 <= quarters[1].1 + 3);
    drop((steady, killed));
    until(|| processes(&world).is_empty());
}
