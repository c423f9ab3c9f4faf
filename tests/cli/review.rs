//! `eva report`, `eva log --follow`, and the conventions of the command line.

use crate::support::*;

#[test]
fn a_report_has_the_whole_tree_and_nobodys_markup() {
    let (world, markup) = (World::new(), "</title></pre><script>alert(1)</script><img src=x>");
    world.config("[models.'openai-chat/mock']\nusd_per_million = { input = 3.0, output = 15.0 }");
    let _model = world.scripted(move |request| match (request.user().starts_with("child"), request.results().len()) {
        (false, 0) => call("spawn", json!({"tasks": [{"name": "<b x=\"", "input": format!("child {markup}")}]})),
        (true, 0) => {
            call("write", json!({"path": "<i>.txt", "content": format!("{markup}\npassword = hunter2hunter2\n")}))
        }
        (true, 1) => call("fetch", json!({"url": "http://closed.invalid/"})),
        _ => say(markup),
    });
    world.run(&["--input", markup, "--done-when", &format!("{RAN} # {markup}")]);
    let rows = world.rows(&["report", world.dir(), "--out", "../page.html"]);
    let page = read(world.root.join("page.html"));
    let cost = format!("${:.4}", world.status()["usage"]["usd"].as_f64().unwrap());
    assert_has(
        &page,
        &[
            "&lt;script&gt;",
            "&lt;i&gt;.txt",
            "ran-42",
            "closed.invalid",
            "<rect class=\"model\"",
            "class=\"spend\"",
            &cost,
        ],
    );
    for forbidden in ["<script", "<img", "<b x", "<i>", "hunter2", "href=", "url("] {
        assert!(!page.contains(forbidden), "{forbidden}");
    }
    assert_eq!(
        rows.iter().map(|row| json!([row["steps"], row["denials"].as_array().unwrap().len()])).collect::<Value>(),
        json!([[2, 0], [3, 1]])
    );
}

#[test]
fn a_followed_log_has_each_event_of_the_tree_once_and_ends_with_the_task() {
    let world = World::new();
    let _model = world.scripted(|request| match (request.user().as_str(), request.results().len()) {
        ("child", 0) => shell("touch waiting; until [ -e go ]; do sleep 0.01; done; printf '\\033[2J'"),
        (_, 0) => call("spawn", json!({"tasks": [{"name": "kid", "input": "child"}]})),
        _ => say("ok"),
    });
    let _running = world.start(&[]);
    until(|| world.work.join("waiting").exists());
    world.sh(&format!("set -o pipefail; {EVA} log ../task -f 2>../complaint | head -n 1; test ! -s ../complaint"));
    let follower =
        Running(world.command("bash").args(["-c", &format!("{EVA} log ../task -f --tree > ../log")]).spawn().unwrap());
    until(|| read(world.root.join("log")).contains("[kid] shell: touch waiting"));
    put(world.work.join("go"), "");
    assert_eq!(follower.code(), 0);
    let log = read(world.root.join("log"));
    assert!(log.trim_end().ends_with("/task/done          ok") && !log.contains('\x1b'), "{log}");
    assert_eq!(log.lines().count(), world.rows(&["log", world.dir(), "--tree"]).len());
}

#[test]
fn help_completions_and_man_pages_need_no_home() {
    let world = World::new();
    assert_has(&world.eva(&["undo", "--help"]).stdout, &["Examples:\n  eva undo"]);
    let complete = "COMP_WORDS=(eva map --red); COMP_CWORD=2; _eva eva --red map; echo $COMPREPLY";
    assert_eq!(world.sh(&format!("source <({EVA} completions bash); {complete}")), "--reduce");
    assert_has(
        &world.sh(&format!("{EVA} man; {EVA} man --out pages; cat pages/eva-gc.1")),
        &[".TH eva 1", "dry\\-run"],
    );
    assert!(!world.home.exists());
    world.set("EVA_LOG", "debug");
    world.lua("return 'ok'");
    assert_has(&world.run(&[]).stderr, &["DEBUG", "journalled"]);
}

#[test]
fn a_task_can_neither_speak_for_a_neighbours_caller_nor_hide_files_nor_bend_a_report() {
    for world in World::at_each_level().take(2) {
        let _model = world.model([say("ok")]);
        world.eva(&["--task-dir", "jobs/other", "--input", "Go"]);
        let outside = put(world.root.join("outside"), "kept");
        let command = "echo x > jobs/other/reply.txt; mkdir src; cp jobs/other/{input.txt,output.txt,status.json} src; ln -s ../outside page";
        world.results([shell(command), call("write", json!({"path": "jobs/other/reply.txt", "content": "x"}))], &[]);
        assert!(!world.work.join("jobs/other/reply.txt").exists() || world.status()["sandbox"] == "landlock");
        assert_has(&world.eva(&["diff", world.dir(), "--stat"]).stdout, &["src/input.txt"]);
        world.eva(&["report", world.dir(), "--out", "page"]);
        assert!(read(outside) == "kept" && read(world.work.join("page")).contains("Denials"));
        assert_eq!(world.events("/tool/denied").len(), 1);
    }
}
