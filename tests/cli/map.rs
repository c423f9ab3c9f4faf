//! `eva map`.

use crate::support::*;

fn rows(finished: &Finished) -> Vec<Value> {
    finished.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn an_items_text_stays_text() {
    let world = World::new();
    let _model = world.scripted(|request| say(&request.user()));
    let items = ["$(touch x) %1 {}", "../..", "\"总\" \\n", "same", "same"];
    put(world.work.join("items"), format!("\u{feff}{}\r\n\r\n", items.join("\r\n")));
    let expected: Vec<_> = items.iter().map(|item| format!("<{item}|{item}>")).collect();
    assert_eq!(world.sh(&format!("{EVA} map --input '<{{}}|{{}}>' --policy no-tools < items")), expected.join("\n"));
    world.assert_replays();
}

#[test]
fn every_item_has_one_row_and_a_second_run_does_what_is_left() {
    let world = World::new();
    put(world.work.join("schema.json"), "{\"type\": \"object\"}");
    let command = [
        "map",
        "--input",
        "{}",
        "--schema",
        "schema.json",
        "--reduce",
        "Sum.",
        "--out",
        "out",
        "--json",
        "1",
        "2",
        "3",
    ];
    let answer = |request: &Request| say(&json!({"seen": request.user()}).to_string());
    let model = world
        .scripted(move |request| if request.user() == "2" { Answer::error(400, "no") } else { answer(request).into() });
    let first = world.eva(&command);
    assert_eq!((first.code, model.count()), (1, 3));
    assert_eq!(
        rows(&first)[0],
        json!({"index": 0, "item": "1", "state": "done", "result": {"seen": "1"}, "error": null})
    );
    assert!(
        rows(&first).len() == 3
            && rows(&first)[1]["state"] == "failed"
            && rows(&first)[1]["error"].as_str().unwrap().contains("no")
    );
    let model = world.scripted(answer);
    assert_eq!((world.eva(&command).code, world.eva(&command).code, model.count()), (0, 0, 2));
    assert_has(&read(world.work.join("out/result.txt")), &["Sum.", "from=\\\"2\\\""]);
}

#[test]
fn a_stopped_map_still_has_a_row_for_each_item() {
    let world = World::new();
    let stop = world.work.join("out/stop.txt");
    let _model = world.scripted(move |request| {
        if request.user() == "a" { say("ok").into() } else { (put(&stop, ""), Answer::Stalled(say("x"))).1 }
    });
    let finished = world.eva(&["map", "--input", "{}", "--out", "out", "--jobs", "1", "--json", "a", "b", "c"]);
    assert_eq!(
        (finished.code, json!(rows(&finished).iter().map(|row| &row["state"]).collect::<Vec<_>>())),
        (130, json!(["done", "stopped", "skipped"]))
    );
}

#[test]
fn a_reduce_goes_in_stages_when_the_answers_outgrow_the_window() {
    let world = World::new();
    world.config("[models.\"openai-chat/mock\"]\ncontext_tokens = 3000");
    let model = world.scripted(|request| {
        let sum: u64 =
            request.user().split('=').skip(1).filter_map(|rest| rest.split(';').next()?.parse::<u64>().ok()).sum();
        say(&format!("={sum};{}", " filler".repeat(150)))
    });
    let finished = world.sh(&format!("seq 30 | {EVA} map --input '={{}};' --reduce 'Add up.'"));
    assert!(finished.starts_with("=465;") && model.count() > 30 + 8);
    assert!(model.requests().iter().all(|request| request.raw.len() / 4 < 3000));
    world.assert_replays();
}

#[test]
fn a_map_of_a_lua_agent_needs_no_model_and_any_other_says_so_at_once() {
    let world = World::new();
    put(world.root.join("upper.lua"), "function run(task) return task.input:upper() end");
    assert_eq!(world.eva(&["map", "--input", "{}", "--agent", "../upper.lua", "a", "b"]).stdout, "A\nB");
    assert_eq!((world.eva(&["map", "--input", "{}", "a"]).code, world.rows(&["ls"]).len()), (2, 3));
}

#[test]
fn a_rate_limit_costs_no_item() {
    let world = World::new();
    let _model = world.scripted(rate_limited(20));
    assert_eq!(world.sh(&format!("seq 70 | {EVA} map --input '{{}}' --policy no-tools")).lines().count(), 70);
}

#[test]
fn replies_under_way_together_stay_within_the_budget() {
    let world = World::new();
    let _model = world.scripted(|request| {
        std::thread::sleep(std::time::Duration::from_millis(100));
        let usage = json!({"prompt_tokens": request.raw.len() / 4, "completion_tokens": request.body()["max_tokens"].as_u64().unwrap() - 1});
        Answer::Events(vec![json!({"choices": [{"delta": {"content": "ok"}, "finish_reason": "stop"}], "usage": usage})])
    });
    world.sh(&format!("seq 16 | {EVA} map --input '{{}}' --max-tokens 20000 --out ../task --again || true"));
    let usage = &world.status()["usage"];
    assert!(
        (15_000..=20_000)
            .contains(&(usage["input_tokens"].as_u64().unwrap() + usage["output_tokens"].as_u64().unwrap())),
        "{usage}"
    );
}

#[test]
fn a_schema_reaches_each_item_whole_and_a_changed_agent_is_a_new_map() {
    let world = World::new();
    put(world.work.join("schema.json"), "{\"const\": null}");
    for (answer, code) in [("1", 1), ("null", 0), ("2", 1)] {
        put(world.work.join("a.lua"), format!("function run() return '{answer}' end"));
        assert_eq!(
            world
                .eva(&["map", "--input", "{}", "--agent", "a.lua", "--schema", "schema.json", "--out", "out", "x"])
                .code,
            code
        );
        assert_eq!(world.eva(&["reply", "out", "More."]).code, 2);
    }
}
