//! The wire formats, and the ways in which providers fail.

use crate::support::*;

fn thinking(reasoning: &str, reply: Reply) -> Answer {
    Reply { reasoning: reasoning.into(), ..reply }.into()
}

#[test]
fn requests_only_grow_and_the_first_is_small() {
    for provider in PROVIDERS {
        let world = World::new().with_provider(provider);
        let model = world.model([shell("echo a"), shell("echo b"), say("ok")]);
        world.run(&[]);
        let requests = model.requests();
        assert!(requests.len() == 3 && requests[0].raw.len() <= 4400, "{}", requests[0].raw.len());
        assert!(
            requests.windows(2).all(|pair| pair[1].items.starts_with(&pair[0].items) && pair[0].tools == pair[1].tools)
        );
        assert_eq!(requests[2].raw.matches("cache_control").count(), if provider == "anthropic" { 2 } else { 0 });
    }
}

#[test]
fn half_a_reply_neither_runs_nor_is_kept() {
    for provider in PROVIDERS {
        let world = World::new().with_provider(provider);
        world.config("stall_timeout = \"300ms\"");
        let partial = Reply { text: "partial".into(), ..shell("echo wrong >> effects") };
        let at_limit = Reply { at_output_limit: true, ..partial.clone() };
        let model = world.model([
            Answer::Cut(partial.clone()),
            Answer::Stalled(partial),
            shell("echo right >> effects").into(),
            at_limit.into(),
            say("ok").into(),
        ]);
        assert_eq!((world.run(&[]).code, read(world.work.join("effects"))), (0, "right\n".into()));
        assert!(!model.last().raw.contains("partial") && model.last().user().contains("output limit"));
        assert_eq!(world.status()["steps"], 2);
        assert!(world.events("/model/failed").iter().all(|failed| failed["usage"]["input_tokens"].as_u64() > Some(0)));
    }
}

#[test]
fn a_reply_that_stays_empty_or_cut_off_is_never_done() {
    for reply in [say(" \n"), Reply { at_output_limit: true, ..say("The answer is fo") }] {
        let world = World::new();
        let model = world.model([reply]);
        assert_eq!((world.run(&[]).code, model.count()), (1, 4));
        assert!(!world.task.join("result.txt").exists());
    }
}

#[test]
fn a_refusal_or_an_error_inside_a_stream_is_no_answer() {
    let piece = json!({"choices": [{"delta": {"content": "half"}}]});
    let world = World::new();
    let filtered = json!({"choices": [{"delta": {}, "finish_reason": "content_filter"}]});
    let model = world.model([
        Answer::Events(vec![piece.clone(), json!({"error": {"code": 502, "message": "upstream"}}), json!("[DONE]")]),
        Answer::Events(vec![piece, filtered, json!("[DONE]")]),
    ]);
    let finished = world.run(&[]);
    assert_eq!((finished.code, model.count()), (1, 2));
    assert_has(&finished.stderr, &["upstream", "content_filter"]);
}

#[test]
fn a_rate_limit_is_waited_out_and_can_be_stopped() {
    let world = World::new();
    let model = world.model([Answer::rate_limit("1"), Answer::rate_limit("3600")]);
    let process = world.start(&[]);
    until(|| model.count() == 2);
    let requests = model.requests();
    assert!((requests[1].received - requests[0].received).as_secs() >= 1);
    put(world.task.join("stop.txt"), "");
    assert_eq!((process.code(), model.count()), (130, 2));
}

#[test]
fn a_refused_key_or_a_spent_quota_ends_at_once_and_resumably() {
    for (status, words) in [(401, format!("the key {KEY} is wrong")), (429, "insufficient_quota: pay up".into())] {
        let world = World::new();
        let model = world.model([shell("echo x >> effects").into(), Answer::error(status, &words), say("ok").into()]);
        let finished = world.run(&[]);
        assert_eq!((finished.code, model.count()), (1, 2));
        assert_has(&finished.stderr, &[&words.replace(KEY, "[masked ANTHROPIC_API_KEY]")]);
        assert_eq!((world.run(&[]).stdout, read(world.work.join("effects"))), ("ok".into(), "x\n".into()));
    }
}

#[test]
fn reasoning_goes_back_to_its_own_provider_also_after_a_resume() {
    for (provider, other) in PROVIDERS.into_iter().zip(PROVIDERS.into_iter().cycle().skip(1)) {
        let world = World::new().with_provider(provider);
        let model = world.model([thinking("plan", shell("true")), Answer::error(401, "no")]);
        world.run(&[]);
        world.run(&[]);
        world.run(&["--model", &format!("{other}/mock")]);
        let requests = model.requests();
        assert!(requests[1].raw.contains("signed-plan") && requests[1].raw == requests[2].raw);
        assert!(!requests[3].raw.contains("signed-plan") && requests[3].results().len() == 1);
    }
}

#[test]
fn a_signature_on_a_call_goes_back_with_it() {
    let world = World::new();
    let extra = json!({"google": {"thought_signature": "c2ln"}});
    let call = json!({"id": "a", "function": {"name": "shell", "arguments": "{\"command\": \"true\"}"}, "extra_content": extra});
    let model = world.model([
        Answer::Events(vec![json!({"choices": [{"delta": {"tool_calls": [call]}, "finish_reason": "stop"}]})]),
        say("ok").into(),
    ]);
    assert_eq!(world.run(&[]).code, 0);
    assert_eq!(model.last().body()["messages"][2]["tool_calls"][0]["extra_content"], extra);
    assert!(
        world.events("/model/replied")[0]["usage"]["input_tokens"].as_u64() > Some(300),
        "missing usage is estimated"
    );
}

#[test]
fn refused_reasoning_is_dropped() {
    let world = World::new().with_provider("anthropic");
    let model = world.model([
        thinking("plan", shell("true")),
        Answer::error(400, "Invalid `signature` in `thinking` block"),
        say("ok").into(),
    ]);
    assert_eq!(world.run(&[]).code, 0);
    assert!(!model.last().raw.contains("signed-plan"));
}

#[test]
fn unreadable_arguments_are_neither_run_nor_sent_back() {
    for provider in PROVIDERS {
        let world = World::new().with_provider(provider);
        let calls = vec![
            ("shell".into(), "{\"command\": \"touch wrong".into()),
            ("shell".into(), json!({"command": RAN}).to_string()),
        ];
        let told = world.results([Reply { calls, ..Reply::default() }], &[]);
        assert!(
            told[0].contains("not a JSON object") && told[1].contains("ran-42") && !world.work.join("wrong").exists()
        );
    }
}

#[test]
fn a_call_written_as_text_is_corrected_and_never_the_answer() {
    let as_text = say("<tool_call>{\"name\": \"shell\", \"arguments\": {\"command\": \"ls\"}}</tool_call>");
    let world = World::new();
    let model = world.model([as_text.clone(), say("ok")]);
    assert!(world.run(&[]).stdout == "ok" && model.last().user().contains("written as text"));
    let model = world.model([as_text]);
    assert_eq!((world.run(&["--again"]).code, model.count()), (1, 4));
}

#[test]
fn a_trimmed_prompt_is_named_and_counted_whole() {
    let world = World::new();
    let _model = world.model([Reply { tokens: Some((2048, 0)), ..say("ok") }]);
    assert_has(&world.run(&["--input", &"word ".repeat(20_000)]).stderr, &["trim", "2048"]);
    assert!(world.status()["usage"]["input_tokens"].as_u64() > Some(20_000));
}

#[test]
fn a_fallback_takes_over_from_a_model_that_stays_unavailable() {
    let world = World::new();
    world.config("fallback = [\"anthropic/spare\"]");
    let model = world.scripted(|request| {
        if request.path.ends_with("messages") {
            say("spare").into()
        } else {
            Answer::Http(503, "retry-after: 0\r\n".into(), vec![])
        }
    });
    assert_eq!((&*world.run(&[]).stdout, model.count()), ("spare", 5));
}

#[test]
fn a_server_that_does_not_stream_is_understood() {
    let whole = [
        json!({"choices": [{"message": {"content": "<think>hm</think>\nok"}, "finish_reason": "stop"}]}),
        json!({"object": "response", "status": "completed", "output": [{"type": "message", "content": [{"text": "ok"}]}]}),
        json!({"type": "message", "content": [{"type": "text", "text": "ok"}], "stop_reason": "end_turn"}),
    ];
    for (provider, body) in PROVIDERS.into_iter().zip(whole) {
        let world = World::new().with_provider(provider);
        let _model =
            world.model([Answer::Http(200, "content-type: application/json\r\n".into(), body.to_string().into())]);
        assert_eq!(world.run(&[]).stdout, "ok");
    }
}

#[test]
fn an_image_reaches_the_model_unless_it_is_refused() {
    for (provider, mark) in PROVIDERS.into_iter().zip(["[image_url]", "[input_image]", "[image]"]) {
        let world = World::new().with_provider(provider);
        put(world.work.join("a.png"), b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR");
        let model = world.model([
            call("read", json!({"path": "a.png"})).into(),
            Answer::error(400, "no image input"),
            say("ok").into(),
        ]);
        assert_eq!(world.run(&[]).code, 0);
        let shown = &model.requests()[1];
        assert!(shown.items.last().unwrap().2.contains(mark) && shown.raw.contains("iVBORw0KGgo"));
        assert!(!model.last().raw.contains("iVBORw0KGgo") && model.last().results()[0].contains("refused"));
    }
}

#[test]
fn the_config_adds_to_a_request() {
    let world = World::new();
    world.config("[models.\"openai-chat/mock\"]\nmax_output_tokens = 777\nextra = { reasoning_effort = \"low\" }");
    let model = world.model([say("ok")]);
    world.run(&[]);
    assert_has(&model.last().raw, &["\"max_tokens\":777", "\"reasoning_effort\":\"low\""]);
}
