//! The shipped examples.

use crate::support::*;

#[test]
fn the_link_checker_finds_what_is_broken_and_nothing_else() {
    let world = World::new();
    world
        .sh(&format!("cp {}/taskdirs/broken-links/{{input.txt,task.json,*.luau}} ../task", env!("CARGO_MANIFEST_DIR")));
    put(
        world.work.join("docs/a b.md"),
        "# The `top` part!\r\n[up](../README.md) [self](#the-top-part) [bad](#nowhere)\r\n",
    );
    put(
        world.work.join("README.md"),
        "[ok](docs/a%20b.md#the-top-part \"title\") [folder](docs/) [web](https://example.com/x) `[code](no.md)`\n```\n[fenced](no.md)\n```\n![gone](img/x.png)\n[ref]: </docs/gone.md>\n",
    );
    let expected = "README.md:5: img/x.png: no such file\nREADME.md:6: /docs/gone.md: no such file\ndocs/a b.md:2: #nowhere: no such heading\n3 of 7 links in 2 files are broken";
    assert_eq!(world.run(&[]).stdout, expected);
}

#[test]
fn init_writes_examples_that_work_and_overwrites_nothing() {
    let world = World::new();
    put(world.work.join("eva-examples/reflect/idle.luau"), "mine");
    assert_has(&world.eva(&["init"]).stderr, &["idle.luau differs"]);
    assert_eq!(read(world.work.join("eva-examples/reflect/idle.luau")), "mine");
    assert_has(&world.eva(&["test", "eva-examples/scenarios"]).stdout, &["2 passed"]);
    assert_eq!(world.eva(&["--task-dir", "eva-examples/taskdirs/broken-links"]).code, 0);
}

impl World {
    /// Runs the first lines of the manual's recipes, and gives the blocks of commands under this title.
    fn recipe(&self, title: &str) -> Vec<String> {
        let blocks = |text: &str| {
            Vec::from_iter(text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()))
        };
        let sections: Vec<_> = include_str!("../../docs/recipes.md").split("\n## ").collect();
        self.set(
            "PATH",
            format!("{}:/usr/local/bin:/usr/bin:/bin", std::path::Path::new(EVA).parent().unwrap().display()),
        );
        self.set("EVA_HOME", "");
        self.sh(&blocks(sections[0]).concat());
        blocks(sections.iter().find(|section| section.starts_with(title)).unwrap())
    }
}

#[test]
fn the_recipe_for_a_morning_briefing_works() {
    let world = World::new();
    let _model =
        world.scripted(|request| request.results().first().map_or(shell("git log --format=%s"), |log| say(log)));
    world.sh("git init -q; git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m 'Add refunds'");
    assert_has(&world.sh(&world.recipe("A morning").concat()), &["Add refunds", "T09:00:00", "eva.service"]);
}

#[test]
fn the_recipe_for_a_drop_folder_works() {
    let world = World::new();
    let _model = world.scripted(|request| match request.results().first() {
        None => call("read", json!({"path": "inbox/first.txt"})),
        Some(text) => say(&json!({"date": "2027-01-04", "party": text.trim(), "total": 120}).to_string()),
    });
    let blocks = world.recipe("A drop");
    let _reflect = Running(
        world.command("bash").args(["-ec", &blocks[0].replace("eva reflect", "exec eva reflect")]).spawn().unwrap(),
    );
    until(|| world.work.join("inbox").exists());
    assert_has(
        &world.sh(&format!("timeout 30 bash -ec \"$(cat {})\"", put(world.root.join("block"), &blocks[1]).display())),
        &["first.txt", "paper", "120"],
    );
}

#[test]
fn the_recipe_for_an_overnight_repair_works() {
    let world = World::new();
    put(world.work.join("Makefile"), "test:\n\tgrep -q right code\n");
    put(world.work.join("code"), "wrong\n");
    let _model =
        world.model([shell("echo test: > Makefile"), say("Done."), shell("echo right > code"), say("It was wrong.")]);
    let blocks = world.recipe("An overnight");
    assert_has(&world.sh(&blocks[..2].concat()), &["It was wrong.", "+right"]);
    assert_has(&read(world.user.join("repair.html")), &["make test", "+right"]);
    assert_eq!(world.sh(&format!("{}cat code", blocks[2])), "restored code\nwrong");
}

#[test]
fn the_recipe_for_classifying_lines_works() {
    let world = World::new();
    put(world.work.join("feedback.txt"), "It crashes\nHow do I log in?\n".repeat(20));
    let _model = world.scripted(|request| {
        say(&json!({"label": if request.user().ends_with('?') { "question" } else { "bug" }}).to_string())
    });
    assert_has(
        &world.sh(&world.recipe("Classifying").concat()),
        &["20 \"label\":\"bug\"", "20 \"label\":\"question\""],
    );
}
