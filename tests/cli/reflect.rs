//! Triggers: their scripts, their authority, their tasks and their events.

use std::io::{Read, Write};

use crate::support::*;

fn once(body: &str) -> String {
    format!("INTERVAL = '1h'\nONCE = true\nfunction check() {body} end\n")
}

#[test]
fn once_retires_for_good_and_exits_with_its_tasks_code() {
    let world = World::new();
    let model = world.model([Answer::error(401, "no such key"), say("fine").into()]);
    world.trigger(
        "o.lua",
        &(once("return 'Go.'") + "function on_done(r) print('heard', r.state, r.result or r.error) end"),
    );
    let first = world.eva(&["reflect"]);
    assert_has(&first.stderr, &["heard\tfailed", "no such key"]);
    assert_eq!((first.code, world.eva(&["reflect"]).code, model.count()), (1, 0, 1));
    assert_eq!(world.rows(&["reflect", "--again"])[0]["result"], "fine");
}

#[test]
fn state_keeps_its_keys_and_its_tables_and_a_failed_call_leaves_no_trace() {
    let world = World::new();
    world.trigger(
        "s.lua",
        "TOPICS = '/go'\neva.state.seen = eva.state.seen or { ['#x'] = true }\nlocal seen = eva.state.seen
        function check(e)
          seen[e.payload.n] = true
          if e.payload.n == 13 and not failed then failed = true; seen.trace = true; eva.emit('/go', { n = 99 }); error('once') end
          print('has', seen[500], seen['#x'], seen.trace, seen[99], e.payload.n)
        end",
    );
    for n in [500, 13, 7] {
        let reflect = world.reflect(&[]);
        world.eva(&["emit", "/go", &json!({"n": n}).to_string()]);
        reflect.until_said(&format!("has\ttrue\ttrue\tnil\tnil\t{n}"), 1);
        reflect.terminate();
    }
}

#[test]
fn scripts_and_modules_come_change_and_go_while_it_runs() {
    let world = World::new();
    let reflect = world.reflect(&[]);
    let script = "INTERVAL = '20ms'\nlocal word = require('word')\nfunction check() print(word) end";
    world.trigger("word.lua", "return 'first'");
    let file = world.trigger("a.lua", script);
    reflect.until_said("a.lua: first", 1);
    world.trigger("word.lua", "return 'second'");
    reflect.until_said("a.lua: second", 1);
    for (count, bad) in
        ["INTERVAL = 'soon'\nfunction check() end", "error('at load')", "", "WATCH = 'x'"].iter().enumerate()
    {
        world.trigger("a.lua", bad);
        reflect.until_said("the last good version goes on", count + 1);
    }
    reflect.until_said("a.lua: second", reflect.said().matches("a.lua: second").count() + 1);
    std::fs::remove_file(file).unwrap();
    reflect.until_said("its file is gone", 1);
    world.trigger("word.lua", "return 'third'");
    world.trigger("a.lua", script);
    reflect.until_said("a.lua: third", 1);
    assert!(!reflect.said().contains("word.lua"));
}

#[test]
fn a_script_that_cannot_work_is_reported_with_its_cause() {
    let cases = [
        ("function check() end", "INTERVAL, WATCH"),
        ("INTERVAL = '1h'\nfunction chek() end", "no global function `check`"),
        ("INTERVAL = 0\nfunction check() end", "INTERVAL must be"),
        ("WATCH = '.'\nfunction check() end", "is a folder"),
        ("TOPICS = { 'deploy' }\nfunction check() end", "is not a topic"),
        ("INTERVAL = 1\nPOLICY = 'nope'\nfunction check() end", "`nope`"),
        ("INTERVAL = 1\neva.call('shell', { command = 'true' })\nfunction check() end", "only inside check"),
    ];
    for (script, cause) in cases {
        let world = World::new();
        let finished = world.eva(&["reflect", world.trigger("a.lua", script).to_str().unwrap()]);
        assert_eq!(finished.code, 2);
        assert_has(&finished.stderr, &["a.lua", cause]);
    }
}

#[test]
fn a_triggers_own_calls_pass_the_gate_and_cannot_wait_for_a_person() {
    let world = World::new();
    let _model = world.model([say("ok")]);
    let calls = format!(
        "print(pcall(eva.call, 'shell', {{ command = '{RAN}; eva run hello 2>&1 || true' }}))
        print(pcall(eva.call, 'write', {{ path = 'made', content = 'x' }})); print(pcall(eva.call, 'read', {{ path = '../home/env' }}))
        print(pcall(eva.call, 'spawn', {{ tasks = {{ 'x' }} }})); print(eva.model, eva.spawn); return 'Go.'"
    );
    world.trigger("o.lua", &once(&calls));
    let said = world.eva(&["reflect", &world.policy("[tools]\nask = ['edit']")]).stderr;
    assert_has(
        &said,
        &["ran-42", "a trigger starts a task by returning", "closed to every task", "cannot call `spawn`", "nil\tnil"],
    );
    assert_eq!(world.states(), ["done"]);
    world.sh("rm made");
    assert_has(
        &world.eva(&["reflect", "--again", &world.policy("[tools]\nask = ['write']")]).stderr,
        &["cannot wait for one"],
    );
    assert!(!world.work.join("made").exists());
}

#[test]
fn only_a_file_in_the_home_widens_and_never_past_the_flag() {
    let world = World::new();
    let _model = world.scripted(|r| {
        if r.results().is_empty() { shell(&format!("{RAN}; touch ../other/made")) } else { say(&r.results()[0]) }
    });
    world.sh("mkdir ../other");
    put(world.home.join("policies/wide.toml"), "[files]\nwrite = ['../other']");
    let script = format!("POLICY = 'wide'\n{}", once("return 'Go.'"));
    let (inside, outside) = (world.trigger("o.lua", &script), put(world.root.join("o.lua"), &script));
    for (file, flags, made) in
        [(&outside, &[][..], false), (&inside, &["--policy", "default"], false), (&inside, &[], true)]
    {
        let rows = world.rows(&[&["reflect", "--again", file.to_str().unwrap()], flags].concat());
        assert_has(rows[0]["result"].as_str().unwrap(), &["ran-42"]);
        assert_eq!(world.root.join("other/made").exists(), made);
    }
    let moved = format!("WORKSPACE = '../other'\n{}", once("return 'Go.'"));
    assert_has(
        &world.eva(&["reflect", put(&outside, &moved).to_str().unwrap()]).stderr,
        &["only a file in eva's home"],
    );
    assert_eq!(world.eva(&["reflect", put(&inside, &moved).to_str().unwrap()]).code, 0);
}

#[test]
fn a_task_cannot_change_the_folder_that_its_triggers_come_from() {
    for world in World::at_each_level().step_by(2) {
        let _model = world.model([shell("echo x >> hooks/o.lua; echo x > hooks/new.lua; touch made"), say("ok")]);
        let script = put(world.work.join("hooks/o.lua"), once("return 'Go.'"));
        assert_eq!(world.eva(&["reflect", "hooks"]).code, 0);
        assert!(world.work.join("made").exists() && !world.work.join("hooks/new.lua").exists());
        assert_eq!(read(script), once("return 'Go.'"));
    }
}

#[test]
fn tasks_queue_by_priority_within_max_agents() {
    let world = World::new();
    let model = world.model([say("ok")]);
    world.config("max_agents = 1");
    world.trigger(
        "o.lua",
        &once("return { 'a', 'b', { input = 'low', priority = -1 }, 'c', { input = 'high', priority = 5 } }"),
    );
    assert_eq!(world.eva(&["reflect"]).code, 0);
    let mut order = model.tasks();
    order.retain(|task| task != "a");
    assert_eq!((order, model.count()), (["high", "b", "c", "low"].map(String::from).to_vec(), 5));
}

#[test]
fn an_interrupted_task_goes_on_at_the_next_start_and_is_heard_once_it_ends() {
    for kill in [true, false] {
        let world = World::new();
        let model = world.model([shell(&holding("lock")), say("ok")]);
        world.trigger("o.lua", &(once("return 'Go.'") + "function on_done(r) print('heard', r.state) end"));
        let reflect = world.reflect(&[]);
        until(|| world.work.join("lock.held").exists());
        assert_eq!(world.eva(&["reflect"]).code, 6);
        if kill {
            drop(reflect)
        } else {
            assert_eq!(reflect.terminate(), 130)
        }
        until(|| !is_locked(world.work.join("lock")));
        assert_eq!(world.eva(&["reflect"]).stderr.matches("heard").collect::<String>(), "heard");
        assert_eq!((world.states(), model.count()), (vec!["done".into()], 2));
    }
}

#[test]
fn a_task_that_needs_a_person_parks_says_so_and_goes_on_with_the_keys_of_reflect() {
    let (world, hook) = (World::new(), Webhook::start(&[]));
    let _model = world.model([shell(RAN), call("ask", json!({"question": "Which?"})), say("ok")]);
    world.config("notify = '${CHAT_URL}'");
    world.set("CHAT_URL", &hook.url);
    world.trigger("o.lua", &once("return 'Go.'"));
    let reflect = world.reflect(&[&world.policy("[tools]\nask = ['shell']")]);
    world.set("OPENAI_BASE_URL", "http://127.0.0.1:1");
    until(|| hook.heard().len() == 1);
    let request = world.rows(&["approve"]).remove(0);
    assert_has(
        hook.heard()[0]["text"].as_str().unwrap(),
        &[&format!("eva approve {}", request["id"].as_str().unwrap())],
    );
    assert_eq!(world.eva(&["approve", request["id"].as_str().unwrap()]).code, 0);
    until(|| hook.heard().len() == 2);
    assert_has(&hook.heard()[1].to_string(), &["Which?", "waiting", "o.lua"]);
    assert_eq!(world.eva(&["reply", request["task"].as_str().unwrap(), "That."]).code, 0);
    assert_eq!((reflect.process.code(), world.states()), (0, vec!["done".into()]));
}

#[test]
fn many_failures_bring_one_notice_and_a_background_task_has_one_too() {
    let (world, hook) = (World::new(), Webhook::start(&[]));
    let _model = world.model([Answer::error(401, "no such key")]);
    world.config(&format!("notify = '{}'", hook.url));
    world.trigger("t.lua", "INTERVAL = '50ms'\nfunction check() return 'Go.' end");
    world.reflect(&[]).until_said("is failed", 2);
    assert_eq!((hook.heard().len(), &hook.heard()[0]["state"]), (1, &json!("failed")));
    world.run(&["--background"]);
    until(|| hook.heard().iter().any(|notice| notice["dir"] == world.dir()));
}

#[test]
fn past_the_daily_cap_work_waits_also_across_a_restart() {
    let (world, hook) = (World::new(), Webhook::start(&[]));
    let model = world.model([Reply { tokens: Some((1000, 10)), ..say("ok") }]);
    let config = |cap| format!("max_agents = 1\ndaily_tokens = {cap}\nnotify = '{}'", hook.url);
    world.config(&config(1500));
    world.trigger("o.lua", &once("return { 'a', 'b', 'c' }"));
    for _ in 0..2 {
        let reflect = world.reflect(&[]);
        reflect.until_said("waits until tomorrow", 1);
        until(|| !hook.heard().is_empty());
        reflect.terminate();
    }
    assert_eq!((model.count(), hook.heard().len()), (2, 1));
    world.config(&config(9000));
    assert_eq!((world.eva(&["reflect"]).code, model.count()), (0, 3));
}

#[test]
fn a_dead_letter_is_retried_with_the_mended_script_and_the_others_kept_their_order() {
    let world = World::new();
    let script = |field| format!("TOPICS = '/n/*'\nfunction check(e) print('got-' .. e.payload{field}) end");
    world.trigger("s.lua", &script(".n"));
    let reflect = world.reflect(&[]);
    for payload in [r#"{"n": 1}"#, r#"{"m": 2}"#, r#"{"n": 3}"#] {
        assert_eq!(world.eva(&["emit", "/n/x", payload]).code, 0);
    }
    reflect.until_said("got-3", 1);
    assert_has(reflect.said().split("got-3").next().unwrap(), &["got-1", "dead letter"]);
    world.trigger("s.lua", &script(".m"));
    reflect.until_said("reloaded", 1);
    let id = world.rows(&["dead-letters"])[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(
        [world.eva(&["dead-letters", "retry", &id]).code, world.eva(&["dead-letters", "retry", &id]).code],
        [0, 2]
    );
    reflect.until_said("got-2", 1);
    assert!(world.rows(&["dead-letters"]).is_empty());
}

#[test]
fn a_loop_through_events_meets_the_hop_limit() {
    for body in [
        "TOPICS = '/ping'\nfunction check() eva.emit('/ping') end",
        "TOPICS = { '/ping', '/task/done' }\nfunction check() return 'Go.' end",
    ] {
        let world = World::new();
        let _model = world.model([say("ok")]);
        world.trigger("s.lua", body);
        let reflect = world.reflect(&[]);
        world.eva(&["emit", "/ping"]);
        reflect.until_said("looks like a loop", 1);
        assert_eq!(world.states().len(), if body.contains("Go.") { 12 } else { 0 });
    }
}

#[test]
fn a_dead_letter_for_a_loop_does_not_start_it_again() {
    let world = World::new();
    world.trigger("s.lua", "TOPICS = { '/ping', '/mark', '/trigger/*' }\nfunction check(e) print('got', e.topic); if e.topic ~= '/mark' then eva.emit('/ping') end end");
    let reflect = world.reflect(&[]);
    world.eva(&["emit", "/ping"]);
    reflect.until_said("looks like a loop", 1);
    world.eva(&["emit", "/mark"]);
    reflect.until_said("got\t/mark", 1);
    assert_eq!(reflect.said().matches("got").count(), 13);
}

#[test]
fn a_script_that_failed_for_want_of_a_module_loads_once_that_is_mended() {
    let world = World::new();
    world.trigger("word.lua", "return oops(");
    world.trigger("a.lua", "INTERVAL = '1h'\nlocal word = require('word')\nfunction check() print(word) end");
    let reflect = world.reflect(&[]);
    world.trigger("word.lua", "return 'mended'");
    reflect.until_said("a.lua: mended", 1);
}

#[test]
fn an_agent_needs_the_capability_to_emit_and_nobody_can_use_evas_topics() {
    let world = World::new();
    world.trigger(
        "s.lua",
        "TOPICS = { '/said', '/task/done' }\nfunction check(e) print(e.topic, e.payload.by or e.payload.result) end",
    );
    let reflect = world.reflect(&[]);
    let allow = world.policy("[tools]\nallow = ['emit']");
    assert_has(&world.shell("eva emit /said '{\"by\": \"denied\"}'", &[]), &["denied", "allow = [\"emit\"]"]);
    assert_has(&world.shell("eva emit /said '{\"by\": \"shell\"}'; eva emit /task/done", &[&allow]), &["reserved"]);
    world.lua("eva.emit('/said', { by = 'lua' }); return 'the-end'");
    assert_eq!(
        [world.run(&[]).code, world.run(&["--again", &allow]).code, world.eva(&["emit", "/task/done"]).code],
        [1, 0, 2]
    );
    reflect.until_said("/task/done\tthe-end", 1);
    assert_eq!(
        reflect.said().lines().filter_map(|line| line.split("/said\t").nth(1)).collect::<Vec<_>>(),
        ["shell", "lua"]
    );
}

#[test]
fn a_webhook_with_the_token_becomes_an_event() {
    let world = World::new();
    world.trigger("s.lua", "TOPICS = '/hook/**'\nfunction check(e) print(e.topic, eva.json.encode(e.payload)) end");
    assert_has(&world.eva(&["reflect", "--listen", "0"]).stderr, &["EVA_WEBHOOK_TOKEN"]);
    world.set("EVA_WEBHOOK_TOKEN", "made-up-webhook-token");
    let reflect = world.reflect(&["--listen", "0"]);
    let address = reflect.said().split("http://").last().unwrap().trim().to_owned();
    let post = |line: &str, token: &str, body: &str| {
        let (mut stream, mut answer) = (std::net::TcpStream::connect(&address).unwrap(), String::new());
        let head =
            format!("{line} HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {token}\r\ncontent-length: {}", body.len());
        let _ = stream.write_all(format!("{head}\r\n\r\n{body}").as_bytes());
        let _ = stream.read_to_string(&mut answer);
        answer[9..12].to_owned()
    };
    let (good, bad) = ("made-up-webhook-token", "made-up-webhook-tokem");
    let codes = [post("POST /hook/no", bad, ""), post("GET /hook/no", good, ""), post("POST /task/done", good, "{}")];
    assert_eq!(codes, ["401", "405", "400"]);
    assert_eq!([post("POST /hook/a", good, "{\"n\": 1}"), post("POST /hook/b", good, "plain")], ["202", "202"]);
    reflect.until_said("/hook/b\t{\"text\":\"plain\"}", 1);
    assert!(reflect.said().contains("/hook/a\t{\"n\":1}") && !reflect.said().contains("/hook/no"));
}

#[test]
fn a_dry_run_shows_the_tasks_and_leaves_no_trace() {
    let world = World::new();
    let model = world.model([say("ok")]);
    put(world.work.join("inbox/a"), "1");
    let script = "WATCH = 'inbox/*'\nfunction check(e) pcall(eva.call, 'write', { path = 'made', content = '' }); return { input = e.path, key = 'k' } end";
    world.trigger("w.lua", script);
    for _ in 0..2 {
        assert_eq!(world.rows(&["reflect", "--dry-run"])[0]["task"]["input"], "inbox/a");
    }
    assert!(model.count() == 0 && !world.work.join("made").exists());
    let _reflect = world.reflect(&[]);
    model.until_asked("inbox/a");
    assert!(world.work.join("made").exists() && world.rows(&["reflect", "--dry-run"]).is_empty());
    world.trigger("bad.lua", "INTERVAL = 1\nfunction check() return { input = 'x', done_wen = 'y' } end");
    let finished = world.eva(&["reflect", "--dry-run"]);
    assert!(finished.code == 1 && finished.stderr.contains("done_wen"));
}

#[test]
fn idle_autonomy_takes_one_item_at_a_time_and_only_when_nobody_works() {
    let world = World::new();
    let model =
        world.scripted(
            |request| if request.user() == "Do the job." { Answer::Stalled(say("never")) } else { say("ok").into() },
        );
    // The script itself says what it sees, so no check that began before a person came is still under way.
    let probe = "print('idle', eva.idle() == 0, eva.idle() > 1800)\nif eva.idle()";
    world.trigger(
        "idle.luau",
        &include_str!("../../reflect/idle.luau").replace("\"5m\"", "'20ms'").replace("if eva.idle()", probe),
    );
    let reflect = world.reflect(&[]);
    reflect.until_said("idle\tfalse\ttrue", 5);
    put(world.work.join("backlog.txt"), "\u{feff}First.\r\n\r\n  Second.\r\n");
    reflect.until_said("is done", 2);
    let person = world.start(&[]);
    reflect.until_said("idle\ttrue\tfalse", 1);
    drop(person);
    put(world.work.join("backlog.txt"), "Third.");
    reflect.until_said("idle\tfalse\tfalse", 10);
    assert_eq!(model.tasks()[..2], ["First.", "Second."]);
    assert!(!model.tasks().contains(&"Third.".into()));
}

#[test]
fn in_the_background_it_returns_once_it_is_ready() {
    let world = World::new();
    let _model = world.model([say("ok")]);
    world.trigger("s.lua", "TOPICS = '/go'\nONCE = true\nfunction check() return 'Go.' end");
    assert_eq!([world.eva(&["reflect", "--background"]).code, world.eva(&["reflect", "--background"]).code], [0, 6]);
    world.eva(&["emit", "/go"]);
    until(|| read(world.home.join("reflect.log")).contains("is done"));
}

#[test]
fn the_service_names_the_keys_that_it_would_lack_and_holds_none() {
    let world = World::new();
    let _model = world.model([say("ok")]);
    world.config("notify = '${CHAT_URL}'");
    put(world.home.join("env"), "EVA_MODEL=openai-chat/mock");
    let finished = world.eva(&["service", "install", "--done-when", "test 100% = \"$X\""]);
    assert_has(&finished.stderr, &["would lack: CHAT_URL, OPENAI_API_KEY, OPENAI_BASE_URL\n", "systemctl --user"]);
    let unit = read(world.user.join(".config/systemd/user/eva.service"));
    assert_has(
        &unit,
        &[
            r#""reflect" "--stay" "--done-when" "test 100%% = \"$$X\"""#,
            &format!("WorkingDirectory={}", world.work.display()),
        ],
    );
    assert!(!unit.contains(KEY));
}

#[test]
fn a_task_that_is_killed_between_its_journals_ending_and_its_files_gets_them() {
    let world = World::new();

    let (held, locked) = (world.home.join("journal/home.jsonl"), std::sync::Arc::new(std::sync::Mutex::new(None)));
    let lock = locked.clone();
    // An ending is announced before its files are written, so this lock holds the task just there.
    let _model = world.scripted(move |_| {
        *lock.lock().unwrap() = Some(std::fs::File::open(&held).inspect(|file| file.lock().unwrap()));
        say("ok")
    });
    world.trigger("t.lua", "INTERVAL = '1h'\nfunction check() return 'Go' end\nfunction on_done(ending) print('ended ' .. ending.state) end");
    let reflect = world.reflect(&[]);
    until(|| world.sh("cat ../home/journal/1*.jsonl || true").contains("\"result\":\"ok\""));
    world.sh(&format!("kill -9 $(cat /proc/{}/task/*/children)", reflect.process.0.id()));
    locked.lock().unwrap().take();
    reflect.until_said("ended done", 1);
    assert_eq!((world.sh("cat ../home/tasks/*/result.txt"), world.states()), ("ok".into(), vec!["done".into()]));
}
