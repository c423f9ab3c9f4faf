//! OpenAI's Responses, with nothing stored on the server.

use serde_json::{Value, json};

use super::{Decoder, Format, Model, Progress, Prompt, Stop, count_of, text_of};
use crate::gate::Usage;
use crate::task::conversation::{Inputs, Reply, Turn};

pub struct Responses;

impl Format for Responses {
    fn head(&self, model: &Model, prompt: &Prompt) -> Value {
        // Left to itself, the API makes a schema strict, and with that every optional argument required.
        let tools = prompt.tools.iter().map(|tool| {
            json!({"type": "function", "name": tool.name, "description": tool.description, "parameters": tool.parameters, "strict": false})
        });
        json!({
            "model": model.name, "stream": true, "store": false, "include": ["reasoning.encrypted_content"],
            "tools": Value::from_iter(tools), "instructions": Some(prompt.system).filter(|system| !system.is_empty()),
        })
    }

    fn list(&self, _: &Prompt) -> (&'static str, Option<Value>) {
        ("input", None)
    }

    fn turn(&self, model: &Model, turns: &[Turn], _newest: bool) -> Vec<Value> {
        match turns.last() {
            Some(Turn::User(inputs)) => user_items(inputs),
            Some(Turn::Assistant(reply)) => model
                .native(reply)
                .and_then(|native| native.content.as_array().cloned())
                .unwrap_or_else(|| plain_items(reply)),
            None => Vec::new(),
        }
    }

    fn output_limit_key(&self, _: &Model) -> &'static str {
        "max_output_tokens"
    }

    fn new_text<'a>(&self, event: &'a Value) -> &'a Value {
        if event["type"] == "response.output_text.delta" { &event["delta"] } else { &Value::Null }
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<ResponsesDecoder>::default()
    }
}

fn user_items(inputs: &Inputs) -> Vec<Value> {
    let results = inputs.results.iter().map(|result| {
        let output = match &result.image {
            Some(image) => json!([{"type": "input_text", "text": result.text}, {"type": "input_image", "image_url": image.data_url()}]),
            None => json!(result.text),
        };
        json!({"type": "function_call_output", "call_id": result.id, "output": output})
    });
    results.chain(inputs.joined_text().map(|text| json!({"role": "user", "content": text}))).collect()
}

fn plain_items(reply: &Reply) -> Vec<Value> {
    let message =
        json!({"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": reply.text}]});
    let calls = reply.calls.iter().map(|call| {
        json!({"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.valid_arguments().to_string()})
    });
    Some(message).filter(|_| !reply.text.is_empty()).into_iter().chain(calls).collect()
}

/// Only finished items count: the deltas repeat them, and an opened item lacks its encrypted reasoning.
#[derive(Default)]
struct ResponsesDecoder {
    items: Vec<Value>,
}

impl Decoder for ResponsesDecoder {
    fn feed(&mut self, mut event: Value, progress: &mut Progress) {
        let response = match text_of(&event["type"]) {
            "response.output_item.done" => return self.items.push(event["item"].take()),
            "response.completed" | "response.incomplete" | "response.failed" => &event["response"],
            "" if event["object"] == "response" => &event,
            _ => return,
        };
        if let Some(output) = response["output"].as_array().filter(|output| output.len() > self.items.len()) {
            self.items.clone_from(output);
        }
        let (usage, details) = (&response["usage"], &response["usage"]["input_tokens_details"]);
        progress.usage = Usage {
            input_tokens: count_of(&usage["input_tokens"]),
            output_tokens: count_of(&usage["output_tokens"]),
            cache_read_tokens: count_of(&details["cached_tokens"]),
            cache_write_tokens: count_of(&details["cache_write_tokens"]),
            usd: 0.0,
        };
        let refusal = self.items.iter().flat_map(parts).find_map(|part| part["refusal"].as_str());
        let status =
            response["status"].as_str().or(text_of(&event["type"]).strip_prefix("response.")).unwrap_or_default();
        progress.stop = Some(match (refusal, status, text_of(&response["incomplete_details"]["reason"])) {
            (Some(refusal), ..) => Stop::Refused(refusal.into()),
            (_, "completed", _) => Stop::Whole,
            (.., "max_output_tokens") => Stop::OutputLimit,
            (.., "content_filter") => Stop::Refused("content_filter".into()),
            (_, status, reason) => Stop::Broken(format!("{status} {reason}").trim().into()),
        });
        progress.closed = true;
    }

    fn finish(mut self: Box<Self>) -> (Reply, Value) {
        let mut reply = Reply::default();
        // Commentary is what a model says on the way, and no part of its answer.
        let answers = self.items.iter().any(|item| item["phase"] == "final_answer");
        for item in &mut self.items {
            match text_of(&item["type"]) {
                "message" if !answers || item["phase"] != "commentary" => {
                    reply.text.extend(parts(item).map(|part| text_of(&part["text"])))
                }
                "function_call" => {
                    let call =
                        reply.add_call(text_of(&item["call_id"]), text_of(&item["name"]), text_of(&item["arguments"]));
                    item["call_id"] = call.id.clone().into();
                    if !call.arguments.is_object() || text_of(&item["arguments"]).trim().is_empty() {
                        item["arguments"] = "{}".into();
                    }
                }
                _ => {}
            }
        }
        (reply, self.items.into())
    }
}

fn parts(item: &Value) -> impl Iterator<Item = &Value> {
    item["content"].as_array().into_iter().flatten()
}
