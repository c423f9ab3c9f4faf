//! The conversation and `eva top`, in a real terminal.

use crate::support::*;

const SET_TITLE: &str = "\x1b]2;owned\x07";

#[test]
fn a_conversation_streams_outlives_ctrl_c_and_is_picked_up() {
    let world = World::new();
    let model = world.scripted(|request| match (request.user().lines().last().unwrap(), request.results().len()) {
        ("one", _) => say(&format!("first{SET_TITLE} answer")).into(),
        ("two", _) => Answer::Stalled(say("half of it")),
        ("three", 0) => call("spawn", json!({"tasks": ["child"]})).into(),
        ("child", _) => shell(&holding("lock")).into(),
        _ => say(&format!("heard {}", request.user().split_whitespace().collect::<Vec<_>>().join("+"))).into(),
    });
    let terminal = world.terminal("");
    terminal.say("one").until("answer").say("two").until("half of").press(&["C-c"]).until("stopped").say("three");
    until(|| world.work.join("lock.held").exists());
    terminal.press(&["C-c"]).say("four").until("heard one+two+three+four");
    assert!(!is_locked(world.work.join("lock")) && model.last().results()[0].contains("interrupted"));
    assert_eq!(model.tasks().iter().filter(|task| *task == "child").count(), 1);
    assert_ne!(terminal.tmux(&["display", "-p", "#T"]).trim(), "owned");
    terminal.until_it_ends_with("\n>").press(&["C-d"]).assert_left_well();
    drop(terminal);

    let terminal = world.terminal("--resume");
    terminal.until("heard one").until_it_ends_with("\n>").press(&["Up", "!", "Enter"]).until("three+four+four!");
    terminal.until_it_ends_with("\n>");
    world.sh("kill $(cat ../pid)");
    terminal.assert_left_well();
    assert_eq!((world.states(), world.eva(&[]).code), (vec!["done".into(), "stopped".into()], 2));
}

#[test]
fn a_conversation_asks_for_approvals_in_place() {
    let world = World::new();
    let _model = world.scripted(|request| match request.results().len() {
        0 => (until(|| std::path::Path::new(&request.user()).exists()), shell("touch refused")).1,
        1 => shell("touch allowed"),
        2 => call("ask", json!({"question": "Which colour?"})),
        _ => say(&format!("so {}", request.results()[2])),
    });
    let (terminal, go) = (world.terminal(&world.policy("[tools]\nask = ['shell']")), world.root.join("go"));
    terminal.say(go.to_str().unwrap());
    until(|| !world.states().is_empty());
    terminal.press(&["y", "Enter"]).until_it_ends_with("\ny");
    put(go, "");
    terminal.until("touch refused").until_it_ends_with("[y/N]").press(&["Enter"]);
    terminal.until("touch allowed").until_it_ends_with("[y/N]").press(&["y", "Enter"]);
    terminal.until("Which colour?").say("red").until("so red");
    assert_eq!(world.sh("ls"), "allowed");
}

#[test]
fn top_shows_the_tree_and_its_keys_approve_reply_and_stop() {
    let world = World::new();
    let _model = world.scripted(|request| match (request.user().as_str(), request.results().len()) {
        ("parent", _) => call("spawn", json!({"tasks": [{"name": "kid", "input": format!("hang{SET_TITLE}")}]})),
        ("guarded", 0) => shell("touch approved"),
        ("guarded", 1) => call("ask", json!({"question": "Which colour?"})),
        ("guarded", _) => say(&format!("so {}", request.results()[1])),
        _ => shell(&holding("lock")),
    });
    world.trigger("quiet.lua", "TOPICS = '/x'\nfunction check() end");
    let _reflect = world.reflect(&[]);
    world.eva(&["run", "guarded", "--background", &world.policy("[tools]\nask = ['shell']")]);
    let terminal = world.terminal("top");
    terminal
        .until("to call shell")
        .until("armed")
        .press(&["a"])
        .until("y approve")
        .until("touch approved")
        .press(&["y"]);
    terminal.until("? Which colour?").press(&["r", "red", "Enter"]).until("so red").until("1 done");
    assert!(world.work.join("approved").exists());

    world.eva(&["run", "parent", "--background"]);
    terminal.until("└ kid: hang").until("shell: flock").until("2 running");
    let rows = world.rows(&["top"]);
    assert_eq!(
        rows.iter().map(|row| json!([row["depth"], row["state"]])).collect::<Value>(),
        json!([[0, "running"], [1, "running"], [0, "done"], [0, "armed"]])
    );
    terminal.press(&["Up", "Up", "s"]).until("y stops parent").press(&["y"]).until("the task is stopped");
    assert_eq!(world.states(), ["done", "stopped", "stopped"]);
    assert_ne!(terminal.tmux(&["display", "-p", "#T"]).trim(), "owned");
    terminal.press(&["q"]).assert_left_well();
}

#[test]
fn colour_is_for_terminals_without_no_color() {
    let world = World::new();
    world.lua("return 'ok'");
    world.run(&[]);
    assert!(!world.eva(&["log", world.dir()]).stdout.contains('\x1b'));
    for (value, has_colour) in [("", true), ("1", false)] {
        world.set("NO_COLOR", value);
        for words in ["log ../task", "top"] {
            let screen = world.terminal(words).until("done").tmux(&["capture-pane", "-pe"]);
            assert_eq!(screen.contains("[32m") || screen.contains("[38;5;2m"), has_colour, "{screen}");
        }
    }
}
