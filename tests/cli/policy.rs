//! Policies, their chains, and keys.

use crate::support::*;

#[test]
fn denying_a_capability_closes_every_tool_that_has_it() {
    let world = World::new();
    put(world.work.join("a"), "one");
    let model = world.model([
        call("edit", json!({"path": "a", "old": "one", "new": "two"})),
        shell(&format!("echo two > a; {RAN}")),
        say("ok"),
    ]);
    world.run(&[&world.policy("[tools]\ndeny = [\"write\", \"net*\"]")]);
    assert!(["write", "edit", "fetch"].iter().all(|tool| !model.last().tools.contains(&tool.to_string())));
    let told = model.last().results();
    assert!(told[0].contains("denied") && told[1].contains("ran-42") && read(world.work.join("a")) == "one");
}

#[test]
fn no_tools_offers_none() {
    let world = World::new();
    let model = world.model([shell("touch ran"), say("ok")]);
    assert_eq!(world.run(&["--policy", "no-tools"]).code, 0);
    assert!(
        !model.last().raw.contains("\"tools\"")
            && model.last().results()[0].contains("denied")
            && !world.work.join("ran").exists()
    );
}

#[test]
fn a_policy_adds_to_the_one_that_it_extends() {
    for world in World::at_each_level().take(2) {
        put(world.user.join("notes/a"), "noted");
        put(
            world.home.join("policies/base.toml"),
            "extends = \"read-only\"\n[files]\nread = [\"~/notes\"]\n[env]\npass = [\"APP_*\"]",
        );
        world.set("APP_MODE", "passed");
        let policy = world.policy("extends = \"base\"\n[files]\nwrite = [\"out\"]");
        assert_has(
            &world.shell("cat ~/notes/a; echo $APP_MODE; touch out/made beside ~/notes/b", &[&policy]),
            &["notedpassed"],
        );
        assert!(
            world.work.join("out/made").exists()
                && !world.work.join("beside").exists()
                && !world.user.join("notes/b").exists()
        );
    }
}

#[test]
fn a_task_narrows_its_launchers_policy_and_never_widens_it() {
    let world = World::new();
    put(world.user.join("private"), "private-text");
    put(world.task.join("wide.toml"), "[files]\nwrite = [\"~\"]\n[env]\npass = [\"*\"]\n[tools]\ndeny = [\"edit\"]");
    world.spec(json!({"policy": "wide.toml"}));
    world.set("OTHER", "private-text");
    let told = world.results([shell(&format!("cat ~/private; env; {RAN}")), call("edit", json!({}))], &[]);
    assert!(told[0].contains("ran-42") && !told[0].contains("private-text") && told[1].contains("denied"));
}

#[test]
fn no_policy_opens_the_home() {
    for world in World::at_each_level().take(2) {
        put(world.home.join("env"), "A=private-text");
        put(world.user.join("open"), "open-text");
        let policy = world.policy(&format!(
            "[files]\nwrite = [\"{}\", \"{}\"]",
            world.root.display(),
            world.home.join("env").display()
        ));
        let told = world.results(
            [shell("cat ../user/open ../home/env; touch ../home/new"), call("read", json!({"path": "../home/env"}))],
            &[&policy],
        );
        assert!(
            told[0].contains("open-text")
                && !told.concat().contains("private-text")
                && !world.home.join("new").exists()
        );
    }
}

#[test]
fn a_planted_link_does_not_move_a_grant() {
    let world = World::new();
    put(world.user.join("private/a"), "private-text");
    world.sh("ln -s ../user/private data");
    let told = world.shell(&format!("cat data/a; {RAN}"), &[&world.policy("[files]\nread = [\"data\"]")]);
    assert!(told.contains("ran-42") && !told.contains("private-text"));
}

#[test]
fn keys_stay_out_of_commands_results_and_records() {
    let world = World::new();
    put(world.work.join(".env"), format!("K={KEY}\n"));
    put(world.task.join("input.txt"), format!("Use {KEY}."));
    let write_back = call("write", json!({"path": ".env", "content": "K=[masked OPENAI_API_KEY]"}));
    let calls = [
        shell("echo \"<$OPENAI_API_KEY>\"; for i in $(seq 2000); do cat .env; done"),
        call("read", json!({"path": ".env"})),
        write_back,
    ];
    let told = world.results(calls, &[&world.policy("[env]\npass = [\"*\"]")]);
    assert!(
        told[0].starts_with("<>\nK=[masked")
            && told[1].starts_with("K=[masked")
            && told[2].contains("nothing was written")
    );
    assert_eq!(world.sh(&format!("cd ..; grep -rl {} . | sort", &KEY[..10])), "./task/input.txt\n./work/.env");
}

#[test]
fn only_the_home_turns_the_sandbox_off() {
    let world = World::new();
    let off = "[sandbox]\nlevel = \"off\"";
    let _model = world.model([say("ok")]);
    assert_eq!(world.run(&[&world.policy(off)]).code, 2);
    put(world.home.join("policies/bare.toml"), off);
    world.shell("touch ../user/made", &["--policy", "bare"]);
    assert!(world.user.join("made").exists() && world.status()["sandbox"] == "off");
    world.spec(json!({"policy": "read-only"}));
    assert_has(&world.shell(&format!("touch again; {RAN}"), &["--policy", "bare"]), &["ran-42"]);
    assert!(!world.work.join("again").exists());
}

#[test]
fn without_a_sandbox_commands_are_refused_and_the_rest_works() {
    let world = World::at_each_level().nth(1).unwrap();
    world.set("EVA_TEST_LANDLOCK_ABI", 0);
    let told = world.results([shell("touch ran"), call("write", json!({"path": "made", "content": ""}))], &[]);
    assert_has(&told[0], &["denied", "need a sandbox", "level = \"off\""]);
    assert!(!world.work.join("ran").exists() && world.work.join("made").exists());
}

#[test]
fn a_secret_that_is_also_part_of_a_path_moves_nothing() {
    let world = World::new();
    world.set("APP_TOKEN", "billing-service");
    std::fs::create_dir(world.work.join("billing-service")).unwrap();
    let _model = world.model([Answer::error(401, "no"), shell("touch made").into(), say("ok").into()]);
    assert_eq!([world.run(&["--workspace", "billing-service"]).code, world.run(&[]).code], [1, 0]);
    assert!(world.work.join("billing-service/made").exists());
}
