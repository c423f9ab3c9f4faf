//! Anthropic's Messages.

use serde_json::{Map, Value, json};

use super::{Decoder, Format, Model, Progress, Prompt, Stop, append, count_of, text_of};
use crate::gate::Usage;
use crate::task::conversation::{Inputs, Reply, Turn};
use crate::task::event::Ended;

pub struct Messages;

fn cache_mark() -> Value {
    json!({"type": "ephemeral"})
}

impl Format for Messages {
    fn head(&self, model: &Model, prompt: &Prompt) -> Value {
        let tools = prompt
            .tools
            .iter()
            .map(|tool| json!({"name": tool.name, "description": tool.description, "input_schema": tool.parameters}));
        let system = (!prompt.system.is_empty())
            .then(|| json!([{"type": "text", "text": prompt.system, "cache_control": cache_mark()}]));
        json!({"model": model.name, "stream": true, "tools": Value::from_iter(tools), "system": system})
    }

    fn list(&self, _: &Prompt) -> (&'static str, Option<Value>) {
        ("messages", None)
    }

    fn turn(&self, model: &Model, turns: &[Turn], newest: bool) -> Vec<Value> {
        // Other providers' ids may repeat, or have characters that this one refuses.
        let id = |id: &str, at: usize| match &turns[at] {
            Turn::Assistant(reply) if model.native(reply).is_some() => id.into(),
            _ => format!("{}_{at}", id.replace(|c: char| !c.is_ascii_alphanumeric(), "_")),
        };
        let at = turns.len().saturating_sub(1);
        let (role, mut blocks) = match turns.last() {
            Some(Turn::User(inputs)) => ("user", user_blocks(inputs, |call| id(call, at.saturating_sub(1)))),
            // A thinking block is signed together with all before it.
            Some(Turn::Assistant(reply)) => {
                match model.native(reply).filter(|native| !native.moved).and_then(|native| native.content.as_array()) {
                    Some(blocks) => ("assistant", blocks.clone()),
                    None => ("assistant", plain_blocks(reply, |call| id(call, at))),
                }
            }
            None => return Vec::new(),
        };
        if let Some(last) = blocks.last_mut().filter(|_| newest) {
            last["cache_control"] = cache_mark();
        }
        vec![json!({"role": role, "content": blocks})]
    }

    fn output_limit_key(&self, _: &Model) -> &'static str {
        "max_tokens"
    }

    fn new_text<'a>(&self, event: &'a Value) -> &'a Value {
        &event["delta"]["text"]
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<MessagesDecoder>::default()
    }
}

fn user_blocks(inputs: &Inputs, id: impl Fn(&str) -> String) -> Vec<Value> {
    let results = inputs.results.iter().map(|result| {
        let content = match &result.image {
            Some(image) => {
                let source = json!({"type": "base64", "media_type": image.media_type, "data": image.base64});
                json!([{"type": "text", "text": result.text}, {"type": "image", "source": source}])
            }
            None => json!(result.text),
        };
        let mut block = json!({"type": "tool_result", "tool_use_id": id(&result.id), "content": content});
        if result.ended != Ended::Ok {
            block["is_error"] = true.into();
        }
        block
    });
    results.chain(inputs.texts.iter().map(|text| json!({"type": "text", "text": text.text}))).collect()
}

fn plain_blocks(reply: &Reply, id: impl Fn(&str) -> String) -> Vec<Value> {
    let text = (!reply.text.trim().is_empty()).then(|| json!({"type": "text", "text": reply.text}));
    let calls = reply.calls.iter().map(
        |call| json!({"type": "tool_use", "id": id(&call.id), "name": call.name, "input": call.valid_arguments()}),
    );
    text.into_iter().chain(calls).collect()
}

#[derive(Default)]
struct MessagesDecoder {
    blocks: Vec<Block>,
    /// Each count is cumulative, and a later event may leave some out.
    counts: Map<String, Value>,
}

struct Block {
    index: Value,
    members: Value,
    /// A call's arguments as they stream in.
    input: String,
}

impl Decoder for MessagesDecoder {
    fn feed(&mut self, mut event: Value, progress: &mut Progress) {
        let block =
            |index, members: Value| members.is_object().then_some(Block { index, members, input: String::new() });
        match text_of(&event["type"]) {
            "message_start" => self.note(&event["message"]["usage"], &Value::Null, progress),
            "message_delta" => self.note(&event["usage"], &event["delta"]["stop_reason"], progress),
            "message_stop" => progress.closed = true,
            "content_block_start" => self.blocks.extend(block(event["index"].take(), event["content_block"].take())),
            "content_block_delta" => {
                let Some(block) = self.blocks.iter_mut().rfind(|block| block.index == event["index"]) else { return };
                match text_of(&event["delta"]["type"]).strip_suffix("_delta") {
                    Some("input_json") => block.input += text_of(&event["delta"]["partial_json"]),
                    Some(key @ ("text" | "thinking" | "signature")) => {
                        append(&mut block.members[key], text_of(&event["delta"][key]))
                    }
                    _ => {}
                }
            }
            "message" => {
                self.blocks.extend(
                    event["content"]
                        .as_array()
                        .into_iter()
                        .flatten()
                        .filter_map(|members| block(Value::Null, members.clone())),
                );
                self.note(&event["usage"], &event["stop_reason"], progress);
            }
            _ => {}
        }
    }

    fn finish(self: Box<Self>) -> (Reply, Value) {
        let (mut reply, mut native) = (Reply::default(), Vec::new());
        for Block { mut members, input, .. } in self.blocks {
            match text_of(&members["type"]) {
                "text" => reply.text += text_of(&members["text"]),
                "tool_use" => {
                    let input = if input.is_empty() { members["input"].to_string() } else { input };
                    let call = reply.add_call(text_of(&members["id"]), text_of(&members["name"]), &input);
                    (members["id"], members["input"]) = (call.id.clone().into(), call.valid_arguments());
                }
                _ => {}
            }
            // The API sends blank text blocks, but does not take them.
            if members["type"] != "text" || !text_of(&members["text"]).trim().is_empty() {
                native.push(members);
            }
        }
        (reply, native.into())
    }
}

impl MessagesDecoder {
    fn note(&mut self, usage: &Value, stop_reason: &Value, progress: &mut Progress) {
        let given = usage.as_object().into_iter().flatten().filter(|(_, count)| count_of(count) > 0);
        self.counts.extend(given.map(|(key, count)| (key.clone(), count.clone())));
        let count = |key: &str| self.counts.get(key).map_or(0, count_of);
        let (read, written) = (count("cache_read_input_tokens"), count("cache_creation_input_tokens"));
        progress.usage = Usage {
            input_tokens: count("input_tokens") + read + written,
            output_tokens: count("output_tokens"),
            cache_read_tokens: read,
            cache_write_tokens: written,
            usd: 0.0,
        };
        progress.stop = match text_of(stop_reason) {
            "" => return,
            "end_turn" | "stop_sequence" => Some(Stop::Whole),
            "tool_use" => Some(Stop::Calls),
            "max_tokens" | "model_context_window_exceeded" => Some(Stop::OutputLimit),
            "refusal" => Some(Stop::Refused("refusal".into())),
            other => Some(Stop::Broken(other.into())),
        };
    }
}
