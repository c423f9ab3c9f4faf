//! A home of each format, as the eva of its day wrote it. Every later one must open them whole, so they never change.

use crate::support::*;

const DATA: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data");

/// Tasks remember their directories, so a stored world has one place.
fn world_of(format: u32) -> World {
    let name = format!("eva-stored-{format}");
    let _ = std::fs::remove_dir_all(format!("/tmp/{name}"));
    World::within(tempfile::Builder::new().prefix(&name).rand_bytes(0).tempdir_in("/tmp").unwrap())
}

fn model(world: &World) -> Model {
    world.scripted(|request| match (request.user().split_whitespace().next().unwrap(), &request.results()[..]) {
        ("tree", []) => call("spawn", json!({"tasks": ["write", "note"]})),
        ("write", []) => shell("echo new > file"),
        ("note", []) => {
            call("memory", json!({"action": "remember", "text": "Invoices are due in 30 days.", "scope": "project"}))
        }
        ("ask", []) => call("ask", json!({"question": "Which?"})),
        ("guarded", []) => shell(RAN),
        (_, results) => say(&format!("ok {}", results.concat())),
    })
}

const TRIGGER: &str = "TOPICS = '/n/*'\nfunction check(event) assert(event.topic == '/n/good') eva.state.count = (eva.state.count or 0) + 1 return `event {eva.state.count}` end";

#[test]
#[ignore = "writes the home of a new format; EVA_TEST_BINARY names the eva that makes it"]
fn store_a_home() {
    let (eva, format) = (std::env::var("EVA_TEST_BINARY").unwrap(), std::env::var("EVA_TEST_FORMAT").unwrap());
    let world = world_of(format.parse().unwrap());
    let _model = model(&world);
    world.trigger("t.lua", TRIGGER);
    put(world.home.join("policies/ask.toml"), "[tools]\nask = ['shell']");
    put(world.root.join("draft/rules/tone.md"), "Be brief.");
    put(world.work.join("a.lua"), "function run(task) return eva.model(task.input) .. eva.now() end");
    put(world.work.join("file"), "old\n");
    world.sh(&format!(
        "eva() {{ {eva} \"$@\"; }}; set +e
        eva --task-dir ../task --input tree --done-when 'test -s file'; eva map --input 'item {{}}' --agent a.lua 1 2
        eva --task-dir ../ask --input ask; eva --task-dir ../guarded --input guarded --policy ask; eva run short --max-steps 0
        eva memory add --pin 'Never push.'; eva knowledge add file
        eva approve $(eva evolve propose ../draft | cut -c-19)
        {eva} reflect 2> ../log & until grep -q ready ../log; do sleep 0.1; done; eva emit /n/good; eva emit /n/bad
        until eva dead-letters | grep -q .; do sleep 0.1; done; kill $!; wait"
    ));
    let rows = |words: &str| {
        let finished = world.finish(world.command(&eva).args(words.split(' ')).arg("--json"));
        (finished.code == 0).then(|| {
            (words.to_owned(), Value::from_iter(finished.stdout.lines().map(|line| line.parse::<Value>().unwrap())))
        })
    };
    let logs: Vec<_> = rows("ls")
        .unwrap()
        .1
        .as_array()
        .unwrap()
        .iter()
        .map(|row| format!("log {}", row["id"].as_str().unwrap()))
        .collect();
    let lists = [
        "ls",
        "approve",
        "memory list",
        "knowledge list",
        "dead-letters",
        "evolve list",
        "snapshot list",
        "diff ../task",
    ];
    put(
        world.root.join("expected.json"),
        Value::from_iter(lists.into_iter().chain(logs.iter().map(String::as_str)).filter_map(rows)).to_string(),
    );
    world.sh(&format!("cd ..; tar -czf {DATA}/home-{format}.tar.gz --owner 0 --group 0 --numeric-owner --exclude '*.lock' home work task ask guarded expected.json"));
}

#[test]
fn a_home_of_each_format_opens_whole_and_its_work_goes_on() {
    for format in 1..=eva::home::format::FORMAT {
        let world = world_of(format);
        let model = model(&world);
        world.sh(&format!("tar -xzf {DATA}/home-{format}.tar.gz --no-same-owner -C .."));
        let expected: serde_json::Map<_, _> = serde_json::from_str(&read(world.root.join("expected.json"))).unwrap();
        assert!(expected.len() > 10);
        for (words, rows) in expected {
            let found = Value::from(world.rows(&Vec::from_iter(words.split(' '))));
            assert!(eva::home::cues::fits(&rows, &found), "{words}:\n{rows}\n{found}");
        }
        assert_eq!(world.rows(&["evolve", "feedback"]).len(), world.states().len());
        assert_eq!(world.sh("ls ../home/backups 2>/dev/null | wc -l") == "1", format < eva::home::format::FORMAT);
        assert_eq!((world.run(&["--input", "tree"]).code, model.count()), (0, 0));

        put(world.root.join("ask/reply.txt"), "That one.");
        let status: Value = read(world.root.join("guarded/status.json")).parse().unwrap();
        world.eva(&["approve", status["approval"].as_str().unwrap()]);
        assert_eq!(
            world.sh(&format!("{EVA} --task-dir ../ask; {EVA} --task-dir ../guarded")),
            "ok That one.\nok ran-42"
        );
        world.eva(&["emit", "/n/good"]);
        let reflect = world.reflect(&[]);
        model.until_asked("event 2");
        reflect.terminate();
        assert_eq!(world.eva(&["audit", "verify"]).code, 0);
    }
}
