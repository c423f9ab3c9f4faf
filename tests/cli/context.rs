//! Long tasks in small windows.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::support::*;

/// A model with a window of `tokens` that takes `steps` steps. `summary` answers a request without tools.
fn worker(world: &World, tokens: usize, steps: usize, step: fn(usize) -> Reply, summary: Answer) -> Model {
    let taken = AtomicUsize::new(0);
    world.scripted(move |request| match request.raw.len() / 4 {
        size if size > tokens => Answer::error(400, &format!("prompt is too long: {size} tokens > {tokens} maximum")),
        _ if request.tools.is_empty() => summary.clone(),
        _ => match taken.fetch_add(1, Ordering::SeqCst) {
            0 => call("memory", json!({"action": "note", "text": "my-own-note"})).into(),
            number if number < steps => Reply { reasoning: format!("plan-{number}"), ..step(number) }.into(),
            _ => say("finished").into(),
        },
    })
}

fn wordy(number: usize) -> Reply {
    call("write", json!({"path": format!("file-{number}"), "content": "word ".repeat(300)}))
}

#[test]
fn old_results_become_pointers_in_rare_steps() {
    let world = World::new().with_provider("anthropic");
    let model =
        worker(&world, usize::MAX, 60, |number| shell(&format!("seq {number}0000 {number}1000")), say("unused").into());
    assert_eq!(world.run(&[]).stdout, "finished");
    let requests = model.requests();
    let breaks: Vec<_> = requests.windows(2).filter(|pair| !pair[1].items.starts_with(&pair[0].items)).collect();
    assert!((1..=3).contains(&breaks.len()) && requests.iter().all(|request| request.raw.len() < 250_000));
    assert!(breaks.iter().all(|pair| !pair[1].raw.contains("signed-")), "a signature covers all before it");
    let told = model.last().results();
    assert!(told[59].starts_with("590000\n") && model.last().raw.contains("signed-plan-59"));
    assert!(read(told[1].split(' ').nth(2).unwrap()).starts_with("10000\n10001\n"));
}

#[test]
fn what_matters_survives_a_summary_with_or_without_the_model() {
    let summaries = [
        say("the-summary").into(),
        Answer::error(400, "maximum context length is 8000 tokens"),
        Answer::error(403, "no"),
    ];
    for (provider, summary) in PROVIDERS.into_iter().zip(summaries) {
        let world = World::new().with_provider(provider);
        put(world.task.join("inject_context.txt"), "a-standing-fact");
        put(world.task.join("inject_message.txt"), "an-instruction");
        let model = worker(&world, 8000, 50, wordy, summary);
        assert_eq!(world.run(&[]).stdout, "finished");
        let last = model.last();
        let first_kept = serde_json::from_str::<Value>(&last.texts("call")[0]).unwrap()["path"].as_str().unwrap()[5..]
            .parse::<usize>()
            .unwrap();
        assert_has(
            &last.user(),
            &["Do the job.", "a-standing-fact", "an-instruction", "my-own-note", &format!("file-{}", first_kept - 1)],
        );
        assert_eq!(last.user().contains("the-summary"), provider == "openai-chat");
        assert_eq!(
            model.requests().iter().filter(|request| request.raw.len() / 4 > 8000).count(),
            1,
            "the window is learnt once"
        );
    }
}

#[test]
fn summaries_are_paid_for_but_are_no_steps() {
    let world = World::new();
    world.config("[models.\"openai-chat/mock\"]\ncontext_tokens = 8000");
    let model = worker(&world, 8000, 30, wordy, say("Summary.").into());
    world.run(&[]);
    assert!(
        model.count() > 31
            && world.status()["steps"] == 31
            && world.status()["usage"]["output_tokens"] == 10 * model.count()
    );
}

#[test]
fn a_task_that_cannot_fit_says_so() {
    let world = World::new();
    let model = worker(&world, 2000, 1, wordy, say("unused").into());
    let finished = world.run(&["--input", &"word ".repeat(5000)]);
    assert!(finished.code == 1 && finished.stderr.contains("context window has 2000") && model.count() == 1);
}

#[test]
fn the_cost_of_a_long_task_grows_with_its_steps() {
    let world = World::new();
    put(world.work.join("long"), "a line of some forty characters, or so.\n".repeat(1000));
    let model = worker(
        &world,
        usize::MAX,
        400,
        |number| call("read", json!({"path": "long", "offset": number, "limit": 100})),
        say("Summary.").into(),
    );
    assert_eq!(world.run(&["--max-steps", "500", "--max-tokens", "100000000"]).code, 0);
    let sizes: Vec<_> = model.requests().iter().map(|request| request.raw.len()).collect();
    let (first, second) = sizes.split_at(sizes.len() / 2);
    assert!(
        second.iter().sum::<usize>() * 2 < first.iter().sum::<usize>() * 3,
        "a square law would make it three times as much"
    );
}

#[test]
fn a_learnt_window_leaves_room_for_the_reply_and_is_forgotten_after_a_failure() {
    let world = World::new();
    let _model =
        world.scripted(|request| match request.raw.len() as u64 / 4 + request.body()["max_tokens"].as_u64().unwrap() {
            ..=8192 => say("ok").into(),
            _ => Answer::error(400, "maximum context length is 8192 tokens"),
        });
    assert_eq!(world.run(&["--max-tokens", "100000"]).code, 0);
    assert_eq!(world.run(&["--max-tokens", "100000", "--input", &"word ".repeat(9000)]).code, 1);
    let _larger = world.model([say("ok")]);
    assert_eq!(world.run(&[]).code, 0);
}
