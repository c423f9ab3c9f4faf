//! The task directory, and what running it again means.

use crate::support::*;

#[test]
fn a_task_leaves_its_answer_its_status_and_its_account() {
    let world = World::new();
    let answer = "a\n[ROUND END]\n\x1b[2J b";
    let _model = world.model([shell("echo raw-$((2+3)); echo '[ROUND END]'"), say(answer)]);
    let finished = world.run(&["--verbose"]);
    assert_eq!((finished.code, &*finished.stdout), (0, answer));
    assert_eq!(read(world.task.join("result.txt")), answer);
    let account = read(world.task.join("output.txt"));
    assert!(account.contains("raw-5") && account.ends_with("\n[ROUND END]\n") && !account.contains('\x1b'));
    assert_eq!(account.matches("[ROUND END]").count(), 1);
    let status = world.status();
    assert_eq!([&status["state"], &status["round"], &status["steps"]], [&json!("done"), &json!(1), &json!(2)]);
    assert!(status["sandbox"] == "namespaces" || status["sandbox"] == "landlock");
}

#[test]
fn running_again_is_free_until_the_task_is_another() {
    let world = World::new();
    let model = world.scripted(|request| say(&request.number.to_string()));
    assert_eq!([world.run(&[]).stdout, world.run(&[]).stdout], ["0", "0"]);
    put(world.task.join("input.txt"), "\u{feff}Do the job.\r\n");
    assert_has(&world.run(&[]).stderr, &["stored answer"]);
    assert_eq!([world.run(&["--input", "Other."]).stdout, world.run(&["--again"]).stdout], ["1", "2"]);
    assert_eq!((model.count(), world.rows(&["ls"]).len()), (3, 3));
}

#[test]
fn a_done_task_gets_its_lost_files_back_without_a_model() {
    let world = World::new();
    let model = world.model([say("kept")]);
    world.run(&[]);
    let account = read(world.task.join("output.txt"));
    world.sh("rm ../task/result.txt ../task/output.txt");
    world.set("EVA_MODEL", "nobody/nothing");
    assert_eq!((&*world.run(&[]).stdout, model.count()), ("kept", 1));
    assert_eq!([read(world.task.join("result.txt")), read(world.task.join("output.txt"))], ["kept", &account]);
}

#[test]
fn a_copy_of_a_directory_is_not_the_task() {
    let world = World::new();
    let _model = world.model([say("ok")]);
    world.run(&[]);
    world.sh("cp -r ../task ../copy");
    let finished = world.eva(&["--task-dir", "../copy"]);
    assert_eq!(finished.code, 2);
    assert_has(&finished.stderr, &["--again"]);
    assert_eq!(world.eva(&["--task-dir", "../copy", "--again"]).code, 0);
}

#[test]
fn a_second_process_is_turned_away() {
    let world = World::new();
    let model = world.model([Answer::Stalled(say("slow"))]);
    let _first = world.start(&[]);
    until(|| model.count() == 1);
    assert_eq!(world.run(&["--input", "Another."]).code, 6);
    assert_eq!(
        (read(world.task.join("input.txt")), &world.status()["state"]),
        ("Do the job.".into(), &json!("running"))
    );
}

#[test]
fn bad_input_is_named_and_nothing_runs_or_is_lost() {
    let too_long = vec![b'x'; (16 << 20) + 1];
    let cases: [(&str, &[u8], &[&str]); 13] = [
        ("task/task.json", b"", &["task.json", "empty"]),
        ("task/task.json", b"{\"protect\": [\"tests/*.sh\"]}", &["protect", "tests/*.sh"]),
        ("task/input.txt", b" \n", &["input.txt", "empty"]),
        ("task/input.txt", b"ok\ncaf\xe9", &["input.txt", "line 2", "UTF-8"]),
        ("task/input.txt", &too_long, &["input.txt", "16.0 MiB"]),
        ("task/task.json", b"{\"done_wen\": []}", &["task.json", "done_wen"]),
        ("task/task.json", b"{\n\"budget\": {\"time\": \"soon\"}}", &["budget.time", "line 2", "10m"]),
        ("task/task.json", b"{\"output_schema\": {\"type\": 3}}", &["output_schema"]),
        ("task/task.json", b"{\"agent\": \"absent.lua\"}", &["absent.lua"]),
        ("task/reply.txt", b"\xff", &["reply.txt"]),
        ("home/config.toml", b"modle = 1", &["config.toml", "line 1", "modle"]),
        ("home/env", b"just-a-key", &["env", "line 1"]),
        ("home/policies/default.toml", b"[tools]\ndeny = [\"shel\"]", &["default.toml", "shel"]),
    ];
    for (file, content, named) in cases {
        let world = World::new();
        let model = world.model([say("first")]);
        world.run(&[]);
        put(world.root.join(file), content);
        let finished = world.run(&["--again"]);
        assert_eq!((finished.code, model.count()), (2, 1), "{file}");
        assert_has(&finished.stderr, named);
        assert_eq!(read(world.task.join("result.txt")), "first");
    }
}

#[test]
fn settings_may_have_comments_and_come_from_windows() {
    let world = World::new();
    let model = world.model([say("ok")]);
    let wide = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    put(world.task.join("task.json"), wide("{\r\n// why\r\n\"model\": \"mine/chosen\",\r\n}"));
    put(world.home.join("env"), wide("MY_KEY=from-the-file\r\n"));
    put(
        world.home.join("config.toml"),
        wide(&format!("[providers.mine]\r\nbase_url = \"{}\"\r\nkey = \"MY_KEY\"\r\n", model.url)),
    );
    assert_eq!(world.run(&[]).code, 0);
    assert_has(&model.last().headers, &["Bearer from-the-file\r\n"]);
    assert_eq!(model.last().body()["model"], "chosen");
}

#[test]
fn without_a_model_the_message_says_how_to_get_one() {
    let finished = World::new().run(&[]);
    assert_eq!(finished.code, 2);
    assert_has(&finished.stderr, &["ANTHROPIC_API_KEY", "EVA_MODEL"]);
}

#[test]
fn run_joins_its_prompt_and_its_input() {
    let world = World::new();
    let model = world.model([say("fine")]);
    let printed: Value = serde_json::from_str(&world.sh(&format!("echo piped | {EVA} run Check this --json"))).unwrap();
    assert_eq!((&printed["result"], model.last().user().trim_end()), (&json!("fine"), "Check this\n\npiped"));
    assert!(world.rows(&["ls"])[0]["dir"].as_str().unwrap().starts_with(world.home.to_str().unwrap()));
}

#[test]
fn a_place_that_is_too_wide_is_never_the_workspace() {
    for place in ["user", "task", "."] {
        let world = World::new();
        let _model = world.model([shell("touch made"), say("ok")]);
        let finished =
            world.finish(world.command(EVA).args(["--task-dir", world.dir()]).current_dir(world.root.join(place)));
        assert!(world.task.join("work/made").exists() && finished.stderr.contains("task/work"), "{place}");
    }
    assert_eq!(World::new().eva(&["--task-dir", "../user", "--input", "Read it all."]).code, 2);
}

#[test]
fn a_begun_task_takes_only_edits_that_narrow_it() {
    let begun = json!({"policy": "read-only", "done_when": ["true"]});
    let edits = [
        (json!({"policy": "default", "done_when": ["true"]}), 2),
        (json!({"done_when": ["true"]}), 2),
        (json!({"policy": "read-only"}), 2),
        (json!({"policy": "no-tools", "done_when": ["true", ":"], "model": "openai/other"}), 0),
    ];
    for (edit, code) in edits {
        let world = World::new();
        let _model = world.model([Answer::error(401, "no"), say("ok").into()]);
        world.spec(begun.clone());
        assert_eq!(world.run(&[]).code, 1);
        world.spec(edit.clone());
        assert_eq!(world.run(&[]).code, code, "{edit}");
    }
}

#[test]
fn a_misnamed_blank_or_doubled_setting_is_never_passed_over() {
    let skill = "---\ndescription: Deploys. Use when: asked\ndisable-model-invocation: True # people only\n---\n";
    let schedule = r#"{"schedule": "09:00", "task": "x", "done_when": "false", "done_when": "true"}"#;
    let cases: [(&str, &str, &[&str], &str); 6] = [
        ("task/task.json.txt", "{}", &["--task-dir", "../task"], "rename it to task.json"),
        ("task/Reply.txt", "x", &["--task-dir", "../task"], "rename it to reply.txt"),
        ("p.toml", "\n", &["run", "Go", "--policy", "../p.toml"], "is empty"),
        ("s.json", schedule, &["schedule", "next", "../s.json"], "duplicate field `done_when`"),
        ("home/skills/a/skill.md", skill, &["skill", "list"], "rename it to SKILL.md"),
        ("home/skills/a/SKILL.md", skill, &["skill", "list", "--json"], "\"manual\":true"),
    ];
    for (file, text, command, said) in cases {
        let world = World::new();
        put(world.root.join(file), text);
        let finished = world.eva(command);
        assert_has(&(finished.stdout + &finished.stderr), &[said]);
    }
    let world = World::new();
    world.sh("mkdir ../home; mkfifo ../home/env");
    assert_has(&world.eva(&["ls"]).stderr, &["env: is not a regular file"]);
}
