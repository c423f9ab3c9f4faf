//! Lua agents.

use crate::support::*;

#[test]
fn a_script_has_tools_json_and_modules() {
    let world = World::new();
    world.sh("mkdir -p d/.hidden; touch a.md d/b.md d/.hidden/c.md d/e.txt");
    put(world.task.join("helper.lua"), "return { twice = function(text) return text .. text end }");
    world.lua(
        r#"print("logged", 1)
        local said = eva.call("shell", { command = { "printf", "%s", "$(a) 'b'" } })
        local _, failure = pcall(eva.call, "shell", { command = "echo why >&2; exit 3" })
        local row = eva.json.decode('{"list": [], "gone": null, "holes": [1, null, 3]}')
        return { require("helper").twice(said), failure, eva.glob("**/*.md"), eva.glob("d/*.txt"), row, task.input }"#,
    );
    let expected = json!(["$(a) 'b'$(a) 'b'", "why\nexit code 3", ["a.md", "d/b.md"], ["d/e.txt"], {"holes": [1, null, 3], "list": []}, "Do the job."]);
    assert_eq!(world.run(&[]).stdout, expected.to_string());
    assert_has(&read(world.task.join("output.txt")), &["\nlogged\t1\n"]);
}

#[test]
fn a_script_has_no_authority_of_its_own() {
    let world = World::new();
    put(world.user.join("private.lua"), "return 1");
    world.lua(
        r#"local open = { io, os.execute, os.getenv, loadstring, load, getfenv, setfenv, debug, package, dofile }
        local _, denial = pcall(eva.call, "read", { path = "~/private.lua" })
        return `{next(open)} {(pcall(require, "../user/private"))} {(pcall(eva.glob, "../user/*"))} {denial:sub(1, 6)} {#eva.glob("../task/*.lua")}`"#,
    );
    assert_eq!(world.run(&[]).stdout, "nil false false denied 1");
}

#[test]
fn an_error_names_its_line() {
    let world = World::new();
    world.lua("local x = = 1");
    let finished = world.run(&[]);
    assert!(finished.code == 2 && finished.stderr.contains("job.lua: line 2"));
    world.lua("\neva.call('read', { path = 'absent' })");
    let finished = world.run(&[]);
    assert!(finished.code == 1 && finished.stderr.contains("job.lua:3: absent"));
}

#[test]
fn pcall_catches_no_limit() {
    let cases = [
        ("while true do pcall(function() while true do end end) end", 4),
        ("pcall(string.find, string.rep('a', 3e7), string.rep('a', 1e7) .. 'b', 1, true)", 4),
        ("pcall(eva.call, 'ask', { question = 'May I?' })", 3),
        ("local t = {} while true do t[#t + 1] = string.rep('x', 1e7) .. #t end", 1),
        ("local t = {} t.t = t return t", 1),
    ];
    for (body, code) in cases {
        let world = World::new();
        world.lua(&format!("do {body} end return 'escaped'"));
        assert_eq!(world.run(&["--timeout", if code == 4 { "300ms" } else { "1m" }]).code, code, "{body}");
    }
}

#[test]
fn a_resumed_script_gets_the_same_results_clock_and_dice() {
    let world = World::new();
    let model = world.model([say("modelled")]);
    world.lua(
        r#"local seen = `{eva.model("Say.")} {eva.now()} {os.time()} {math.random(1e9)}`
        eva.call("shell", { command = `echo {seen} >> effects` })
        return seen .. eva.call("ask", { question = "And?" })"#,
    );
    assert_eq!(world.run(&[]).code, 3);
    put(world.task.join("reply.txt"), "!");
    assert_eq!((world.run(&[]).stdout.replace('!', "\n"), model.count()), (read(world.work.join("effects")), 1));
}

#[test]
fn a_call_that_ended_the_script_is_tried_again_unless_it_was_interrupted() {
    let world = World::new();
    world.lua("eva.call('shell', { command = 'echo x >> effects' })\neva.call('read', { path = 'late' })\neva.call('shell', { command = 'echo y >> effects; sleep 60' })");
    assert_eq!(world.run(&[]).code, 1);
    put(world.work.join("late"), "");
    let process = world.start(&[]);
    until(|| read(world.work.join("effects")).contains('y'));
    drop(process);
    assert_has(&world.run(&[]).stderr, &["interrupted"]);
    assert_eq!((world.run(&[]).code, read(world.work.join("effects"))), (1, "x\ny\n".into()));
}

#[test]
fn a_script_that_strays_from_its_journal_fails_before_any_effect() {
    let world = World::new();
    // The address of a table is the one thing that differs between runs.
    world.lua("eva.call('shell', { command = 'echo x >> effects # ' .. tostring({}) })\neva.call('ask', { question = 'And?' })");
    assert_eq!(world.run(&[]).code, 3);
    put(world.task.join("reply.txt"), "Go on.");
    assert_has(&world.run(&[]).stderr, &["other calls"]);
    assert_eq!(read(world.work.join("effects")), "x\n");
}

#[test]
fn a_changed_script_or_module_is_a_new_task_and_a_reply_a_new_round() {
    let world = World::new();
    world.lua("return `{require('part')} {task.round} {task.input}`");
    for word in ["one", "two"] {
        put(world.task.join("part.lua"), format!("return '{word}'"));
        assert_eq!(world.run(&[]).stdout, format!("{word} 1 Do the job."));
    }
    put(world.task.join("reply.txt"), "More.\n");
    assert_eq!(world.run(&[]).stdout, "two 2 More.");
}

#[test]
fn each_reply_is_a_round_and_none_passes_for_done_before_it_has_run() {
    let world = World::new();
    world.lua("eva.call('shell', { command = `echo '{task.input}' >> rounds` })\nif task.input == 'B' then return nil, 'no B' end");
    world.run(&[]);
    world.sh(&format!("{EVA} reply ../task A; {EVA} reply ../task B"));
    assert_eq!(world.eva(&["wait", world.dir()]).code, 3);
    assert_has(&world.run(&[]).stderr, &["failed: no B"]);
    assert_eq!(read(world.work.join("rounds")), "Do the job.\nA\nB\n");
}
