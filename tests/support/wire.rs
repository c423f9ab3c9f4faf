//! The server's side of the three wire formats.

use serde_json::{Value, json};

use super::server::{Reply, Request};

type Item = (&'static str, String, String);

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn text(content: &Value) -> String {
    match content {
        Value::Array(parts) => parts.iter().map(text).collect::<Vec<_>>().join("\n"),
        Value::Object(part) => part.get("text").map_or_else(|| format!("[{}]", text(&content["type"])), text),
        other => other.as_str().unwrap_or_default().into(),
    }
}

/// A request's conversation and the names of its tools.
pub fn read(body: &Value) -> (Vec<Item>, Vec<String>) {
    let system = [&body["system"], &body["instructions"]].into_iter().filter(|system| !system.is_null());
    let mut items: Vec<Item> = system.map(|system| ("system", String::new(), text(system))).collect();
    for entry in list(&body["messages"]).chain(list(&body["input"])) {
        let role = ["system", "user", "assistant"].into_iter().find(|role| entry["role"] == *role).unwrap_or_default();
        let blocks = if body["system"].is_array() { list(&entry["content"]).collect() } else { vec![entry] };
        for block in blocks {
            items.extend(match block["type"].as_str() {
                Some("tool_use") => Some(("call", text(&block["id"]), block["input"].to_string())),
                Some("tool_result") => Some(("result", text(&block["tool_use_id"]), text(&block["content"]))),
                Some("function_call") => Some(("call", text(&block["call_id"]), text(&block["arguments"]))),
                Some("function_call_output") => Some(("result", text(&block["call_id"]), text(&block["output"]))),
                Some("text") => Some((role, String::new(), text(block))),
                Some("thinking" | "reasoning") => None,
                _ if entry["role"] == "tool" => Some(("result", text(&block["tool_call_id"]), text(&block["content"]))),
                _ => (!block["content"].is_null()).then(|| (role, String::new(), text(&block["content"]))),
            });
        }
        items.extend(
            list(&entry["tool_calls"]).map(|call| ("call", text(&call["id"]), text(&call["function"]["arguments"]))),
        );
    }
    (items, list(&body["tools"]).map(|tool| text(&tool.get("function").unwrap_or(tool)["name"])).collect())
}

/// A reply as a stream, whose last two events close it.
pub fn events(request: &Request, reply: &Reply) -> Vec<Value> {
    let (input, cached) = reply.tokens.unwrap_or((request.raw.len() as u64 / 4, 0));
    let calls = reply
        .calls
        .iter()
        .enumerate()
        .map(|(at, (name, arguments))| (at, format!("call_{}_{at}", request.number), name, arguments));
    let (reasons, speaks, limited) = (!reply.reasoning.is_empty(), !reply.text.is_empty(), reply.at_output_limit);
    let signature = format!("signed-{}", reply.reasoning);
    let mut events = Vec::new();
    if request.path.ends_with("/messages") {
        let usage = json!({"input_tokens": input - cached, "cache_read_input_tokens": cached, "output_tokens": 1});
        events.push(json!({"type": "message_start", "message": {"usage": usage}}));
        let mut block = |opening: Value, deltas: Vec<Value>| {
            let index = events.len();
            events.push(json!({"type": "content_block_start", "index": index, "content_block": opening}));
            events.extend(
                deltas.into_iter().map(|delta| json!({"type": "content_block_delta", "index": index, "delta": delta})),
            );
        };
        if reasons {
            let deltas = vec![
                json!({"type": "thinking_delta", "thinking": reply.reasoning}),
                json!({"type": "signature_delta", "signature": signature}),
            ];
            block(json!({"type": "thinking", "thinking": ""}), deltas);
        }
        block(json!({"type": "text", "text": ""}), vec![json!({"type": "text_delta", "text": reply.text})]);
        for (_, id, name, arguments) in calls {
            block(
                json!({"type": "tool_use", "id": id, "name": name, "input": {}}),
                vec![json!({"type": "input_json_delta", "partial_json": arguments})],
            );
        }
        let stop = if limited { "max_tokens" } else { "end_turn" };
        events.extend([
            json!({"type": "message_delta", "delta": {"stop_reason": stop}, "usage": {"output_tokens": 10}}),
            json!({"type": "message_stop"}),
        ]);
    } else if request.path.ends_with("/responses") {
        let reasoning =
            reasons.then(|| json!({"type": "reasoning", "id": "rs", "summary": [], "encrypted_content": signature}));
        let message = speaks.then(|| json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": reply.text}]}));
        let calls = calls.map(|(_, id, name, arguments)| json!({"type": "function_call", "call_id": id, "name": name, "arguments": arguments}));
        events.extend(
            reasoning
                .into_iter()
                .chain(message)
                .chain(calls)
                .map(|item| json!({"type": "response.output_item.done", "item": item})),
        );
        let usage = json!({"input_tokens": input, "input_tokens_details": {"cached_tokens": cached}, "output_tokens": 10, "total_tokens": input + 10});
        let (status, details) =
            if limited { ("incomplete", json!({"reason": "max_output_tokens"})) } else { ("completed", Value::Null) };
        let response = json!({"id": "r", "status": status, "incomplete_details": details, "usage": usage});
        events.extend([
            json!({"type": "keepalive"}),
            json!({"type": format!("response.{status}"), "response": response}),
        ]);
    } else {
        let calls = calls.map(|(at, id, name, arguments)| json!({"tool_calls": [{"index": at, "id": id, "function": {"name": name, "arguments": arguments}}]}));
        let deltas = reasons
            .then(|| json!({"reasoning_content": signature}))
            .into_iter()
            .chain([json!({"content": reply.text})])
            .chain(calls);
        events.extend(deltas.map(|delta| json!({"choices": [{"delta": delta}]})));
        let usage = json!({"prompt_tokens": input, "prompt_tokens_details": {"cached_tokens": cached}, "completion_tokens": 10});
        events.extend([json!({"choices": [{"delta": {}, "finish_reason": if limited { "length" } else { "stop" }}], "usage": usage}), json!("[DONE]")]);
    }
    events
}
