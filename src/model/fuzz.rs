//! Streams that no server should send.

use serde_json::{Value, json};

use super::*;
use crate::fuzz;
use crate::home::config::ProviderConfig;
use crate::task::conversation::Native;

fn samples(wire: Wire) -> Value {
    let call = json!({"index": 0, "id": "a", "function": {"name": "shell", "arguments": "{\"command\":"}, "extra_content": {"a": 1}});
    let usage = json!({"prompt_tokens": 9, "input_tokens": 9, "output_tokens": 2, "cache_read_input_tokens": 3, "total_tokens": 11});
    let item = json!({"type": "function_call", "id": "i", "call_id": "a", "name": "shell", "arguments": "{}"});
    let message = json!({"type": "message", "content": [{"type": "output_text", "text": "Hi"}, {"type": "refusal", "refusal": ""}]});
    match wire {
        Wire::Chat => json!([
            {"choices": [{"delta": {"content": "<think>a</think>b", "reasoning": "c", "reasoning_details": [{"type": "t", "text": "d"}]}}]},
            {"choices": [{"delta": {"tool_calls": [call]}}]},
            {"choices": [{"delta": {"tool_calls": [{"index": 0, "function": {"arguments": "\"ls\"}"}}]}, "finish_reason": "tool_calls"}], "usage": usage},
            {"choices": [{"message": {"content": [{"text": "a"}], "tool_calls": [call]}}], "error": {"message": "maximum context length is 9 tokens", "code": 429}},
        ]),
        Wire::Messages => json!([
            {"type": "message_start", "message": {"usage": usage}},
            {"type": "content_block_start", "index": 0, "content_block": {"type": "thinking", "thinking": ""}},
            {"type": "content_block_delta", "index": 0, "delta": {"type": "signature_delta", "signature": "s"}},
            {"type": "content_block_start", "index": 1, "content_block": {"type": "tool_use", "id": "a", "name": "shell", "input": {}}},
            {"type": "content_block_delta", "index": 1, "delta": {"type": "input_json_delta", "partial_json": "{\"a\":1}"}},
            {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": usage},
            {"type": "message", "content": [{"type": "text", "text": "Hi"}], "stop_reason": "end_turn", "usage": usage},
        ]),
        Wire::Responses => json!([
            {"type": "response.output_text.delta", "delta": "Hi"},
            {"type": "response.output_item.done", "item": {"type": "reasoning", "id": "r", "encrypted_content": "e", "summary": []}},
            {"type": "response.output_item.done", "item": item},
            {"type": "response.completed", "response": {"status": "completed", "output": [message, item], "usage": usage}},
        ]),
    }
}

#[test]
fn any_stream_gives_a_reply_that_can_be_sent_back() {
    for wire in [Wire::Chat, Wire::Messages, Wire::Responses] {
        let mut home = crate::home::Home::bare("/home".into(), "/user".into());
        home.config.providers.insert(
            "own".into(),
            ProviderConfig { wire: Some(wire), base_url: Some("http://own.invalid".into()), key: None },
        );
        let (model, sample, mut calls) = (catalog::find(&home, "own/a").unwrap(), samples(wire), 0);
        for mut random in fuzz::rounds() {
            let (mut decoder, mut progress) = (model.format().decoder(), Progress::default());
            for event in fuzz::values(&mut random, sample.as_array().unwrap()) {
                let _ = (Fault::in_event(&event), model.format().new_text(&event));
                decoder.feed(event, &mut progress);
            }
            let (mut reply, content) = decoder.finish();
            let ids: std::collections::BTreeSet<_> =
                reply.calls.iter().map(|call| &call.id).filter(|id| !id.is_empty()).collect();
            assert_eq!(ids.len(), reply.calls.len());
            calls += ids.len();
            reply.native = (!content.is_null()).then(|| Native { provider: "own".into(), content, moved: false });
            let turns = [Turn::User(Default::default()), Turn::Assistant(reply), Turn::User(Default::default())];
            serde_json::from_slice::<Value>(
                &model.request(&Prompt { turns: &turns, ..Prompt::default() }).finish(None),
            )
            .unwrap();
        }
        assert!(calls > 100);
    }
}
