//! Limits, and a model that goes in circles.

use crate::support::*;

fn busy_model(world: &World) -> Model {
    world.config(
        "[models.\"openai-chat/mock\"]\nusd_per_million = { input = 100.0, output = 1000.0, cache_read = 10.0 }",
    );
    world.scripted(|request| Reply {
        tokens: Some((2000, 1000)),
        ..shell(&format!("sleep 0.05; echo {}", request.number))
    })
}

#[test]
fn each_limit_ends_the_task_is_remembered_and_can_be_raised() {
    for (flag, low, high) in [
        ("--max-steps", "2", "4"),
        ("--max-tokens", "5000", "9000"),
        ("--max-usd", "0.4", "0.7"),
        ("--timeout", "200ms", "1500ms"),
    ] {
        let world = World::new();
        let model = busy_model(&world);
        let finished = world.run(&[flag, low]);
        assert!(finished.code == 4 && finished.stderr.contains(flag));
        let spent = model.count();
        assert!(flag == "--timeout" || spent == 2, "{flag}: {spent}");
        assert_eq!((world.run(&[]).code, model.count()), (4, spent));
        assert!(world.run(&[flag, high]).code == 4 && model.count() > spent);
    }
}

#[test]
fn cached_tokens_cost_less_and_a_reply_gets_only_what_is_left() {
    let world = World::new();
    let model = busy_model(&world);
    world.run(&["--max-usd", "0.4"]);
    assert_eq!(world.status()["usage"]["usd"], 0.24);
    assert!(model.last().body()["max_tokens"].as_u64().unwrap() <= 80);
}

#[test]
fn a_task_can_lower_a_limit_and_only_a_later_flag_raises_it() {
    let world = World::new();
    let model = busy_model(&world);
    world.spec(json!({"budget": {"steps": 100}}));
    world.run(&["--max-steps", "1"]);
    assert_eq!(model.count(), 1);
    world.spec(json!({"budget": {"steps": 2}}));
    world.run(&["--max-steps", "9", "--again"]);
    assert_eq!(model.count(), 1 + 2);
    world.run(&["--max-steps", "3"]);
    assert_eq!(model.count(), 1 + 3);
}

#[test]
fn dollars_need_a_price_for_every_model_that_may_run() {
    let world = World::new();
    let model = world.model([say("ok")]);
    world.config(
        "fallback = [\"openai/unpriced\"]\n[models.\"openai-chat/mock\"]\nusd_per_million = { input = 1, output = 1 }",
    );
    let finished = world.run(&["--max-usd", "1"]);
    assert!(finished.code == 2 && finished.stderr.contains("openai/unpriced") && model.count() == 0);
}

#[test]
fn a_circle_of_calls_is_warned_and_then_failed() {
    for length in [1, 2] {
        let world = World::new();
        let model = world.scripted(move |request| shell(&format!("seq {} 10000", request.number % length)));
        assert!(world.run(&[]).code == 1 && model.count() <= 12);
        assert_eq!(model.last().user().matches("repeating").count(), 1);
    }
}

#[test]
fn one_call_with_changing_results_is_no_circle() {
    assert_eq!(World::new().results(vec![shell("echo x >> f; wc -l f"); 15], &[]).len(), 15);
}
