//! OpenAI's Chat Completions, with the ways in which compatible servers bend it.

use serde::de::IgnoredAny;
use serde_json::{Map, Value, json};

use super::{Decoder, Format, Model, Progress, Prompt, Stop, append, count_of, text_of};
use crate::gate::Usage;
use crate::task::conversation::{Inputs, Reply, Turn};

pub struct Chat;

impl Format for Chat {
    fn head(&self, model: &Model, prompt: &Prompt) -> Value {
        let tools = prompt.tools.iter().map(|tool| {
            json!({"type": "function", "function": {"name": tool.name, "description": tool.description, "parameters": tool.parameters}})
        });
        // OpenRouter caches for Anthropic's models only when asked.
        let caching = (model.provider == "openrouter" && model.name.starts_with("anthropic/"))
            .then(|| json!({"type": "ephemeral"}));
        json!({
            "model": model.name, "stream": true, "stream_options": {"include_usage": true},
            "cache_control": caching, "tools": Value::from_iter(tools),
        })
    }

    fn list(&self, prompt: &Prompt) -> (&'static str, Option<Value>) {
        ("messages", (!prompt.system.is_empty()).then(|| json!({"role": "system", "content": prompt.system})))
    }

    fn turn(&self, model: &Model, turns: &[Turn], _newest: bool) -> Vec<Value> {
        match turns.last() {
            Some(Turn::User(inputs)) => user_messages(inputs),
            Some(Turn::Assistant(reply)) => vec![assistant_message(model, reply)],
            None => Vec::new(),
        }
    }

    /// OpenAI's reasoning models refuse the old name, and other servers ignore the new one.
    fn output_limit_key(&self, model: &Model) -> &'static str {
        let openai = model.url.host_str().is_some_and(|host| host == "api.openai.com" || host.ends_with(".azure.com"));
        if openai { "max_completion_tokens" } else { "max_tokens" }
    }

    fn new_text<'a>(&self, event: &'a Value) -> &'a Value {
        &event["choices"][0]["delta"]["content"]
    }

    fn decoder(&self) -> Box<dyn Decoder> {
        Box::<ChatDecoder>::default()
    }
}

fn user_messages(inputs: &Inputs) -> Vec<Value> {
    let results =
        inputs.results.iter().map(|result| json!({"role": "tool", "tool_call_id": result.id, "content": result.text}));
    // A tool's message cannot hold an image.
    let images = inputs.results.iter().filter_map(|result| result.image.as_ref());
    let mut parts: Vec<_> =
        images.map(|image| json!({"type": "image_url", "image_url": {"url": image.data_url()}})).collect();
    let content = if parts.is_empty() {
        inputs.joined_text().map(Value::from)
    } else {
        parts.extend(inputs.joined_text().map(|text| json!({"type": "text", "text": text})));
        Some(parts.into())
    };
    results.chain(content.map(|content| json!({"role": "user", "content": content}))).collect()
}

fn assistant_message(model: &Model, reply: &Reply) -> Value {
    let native = model.native(reply).map_or(&Value::Null, |native| &native.content);
    let mut message = json!({"role": "assistant", "content": Some(&reply.text).filter(|text| !text.is_empty())});
    // These two refuse a turn without its reasoning, and document a stand-in for one that has none.
    if model.provider == "deepseek" {
        message["reasoning_content"] = " ".into();
    }
    let unsigned = (model.provider == "gemini" && native.is_null())
        .then(|| json!({"google": {"thought_signature": "skip_thought_signature_validator"}}));
    for (key, value) in native["message"].as_object().into_iter().flatten() {
        message[key] = value.clone();
    }
    let calls = reply.calls.iter().enumerate().map(|(at, call)| {
        let function = json!({"name": call.name, "arguments": call.valid_arguments().to_string()});
        let mut entry = json!({"id": call.id, "type": "function", "function": function});
        if let Some(extra) = native["calls"].get(at).filter(|extra| !extra.is_null()).or(unsigned.as_ref()) {
            entry["extra_content"] = extra.clone();
        }
        entry
    });
    if !reply.calls.is_empty() {
        message["tool_calls"] = calls.collect();
    }
    message
}

#[derive(Default)]
struct ChatDecoder {
    text: String,
    /// The members that carry reasoning, to be sent back as they came.
    reasoning: Map<String, Value>,
    calls: Vec<PartialCall>,
}

#[derive(Default)]
struct PartialCall {
    index: Option<u64>,
    id: String,
    name: String,
    arguments: String,
    extra_content: Value,
}

impl Decoder for ChatDecoder {
    fn feed(&mut self, event: Value, progress: &mut Progress) {
        if event["usage"].is_object() {
            progress.usage = usage(&event["usage"]);
        }
        let choice = &event["choices"][0];
        let delta = choice.get("delta").unwrap_or(&choice["message"]);
        match &delta["content"] {
            Value::Array(parts) => self.text.extend(parts.iter().map(|part| text_of(&part["text"]))),
            text => self.text += text_of(text),
        }
        for key in ["reasoning_content", "reasoning"] {
            if let Some(piece) = delta[key].as_str() {
                append(self.reasoning.entry(key).or_insert(Value::Null), piece);
            }
        }
        delta["reasoning_details"].as_array().into_iter().flatten().for_each(|detail| self.add_detail(detail));
        self.reasoning.extend(delta.get("extra_content").map(|extra| ("extra_content".into(), extra.clone())));
        delta["tool_calls"].as_array().into_iter().flatten().for_each(|piece| self.add_to_call(piece));
        let stop = match text_of(&choice["finish_reason"]) {
            _ if !text_of(&delta["refusal"]).is_empty() => Stop::Refused("refusal".into()),
            "" if choice.get("message").is_none() || choice.get("delta").is_some() => return,
            "tool_calls" | "function_call" => Stop::Calls,
            "length" | "model_length" | "max_tokens" => Stop::OutputLimit,
            reason @ ("content_filter" | "sensitive") => Stop::Refused(reason.into()),
            reason @ ("error"
            | "network_error"
            | "aborted"
            | "abort"
            | "insufficient_system_resource"
            | "MALFORMED_FUNCTION_CALL") => Stop::Broken(reason.into()),
            _ => Stop::Whole,
        };
        if matches!(progress.stop, None | Some(Stop::Whole)) {
            progress.stop = Some(stop);
        }
    }

    fn finish(self: Box<Self>) -> (Reply, Value) {
        // A server with no parser for reasoning leaves it in the text.
        let thought = self
            .text
            .trim_start()
            .strip_prefix("<think>")
            .map(|rest| rest.split_once("</think>").unwrap_or((rest, "")));
        let thought = thought.or(self.text.split_once("\n</think>\n"));
        let mut reply =
            Reply { text: thought.map_or(&*self.text, |(_, text)| text.trim_start()).into(), ..Reply::default() };
        for call in &self.calls {
            reply.add_call(&call.id, &call.name, &call.arguments);
        }
        let extras: Vec<_> = self.calls.into_iter().map(|call| call.extra_content).collect();
        let bare = self.reasoning.is_empty() && extras.iter().all(Value::is_null);
        (reply, if bare { Value::Null } else { json!({"message": self.reasoning, "calls": extras}) })
    }
}

impl ChatDecoder {
    /// OpenRouter streams a detail in pieces of one type, and a signature closes it.
    fn add_detail(&mut self, piece: &Value) {
        let Value::Array(details) = self.reasoning.entry("reasoning_details").or_insert(json!([])) else { return };
        let open = |last: &&mut Value| {
            last["type"] == piece["type"]
                && piece["type"] != "reasoning.encrypted"
                && text_of(&last["signature"]).is_empty()
        };
        match (details.last_mut().filter(open).and_then(Value::as_object_mut), piece.as_object()) {
            (Some(last), Some(piece)) => {
                for (key, value) in piece.iter().filter(|(_, value)| !value.is_null()) {
                    let member = last.entry(key).or_insert(Value::Null);
                    if key == "text" || key == "summary" {
                        append(member, text_of(value))
                    } else {
                        *member = value.clone()
                    }
                }
            }
            _ => details.push(piece.clone()),
        }
    }

    /// Servers omit, repeat and reuse both the index and the id, so neither alone says which call a piece is of.
    fn add_to_call(&mut self, piece: &Value) {
        let (index, id, name) = (piece["index"].as_u64(), text_of(&piece["id"]), text_of(&piece["function"]["name"]));
        let arguments = match &piece["function"]["arguments"] {
            object @ Value::Object(_) => object.to_string(),
            text => text_of(text).into(),
        };
        let same_index = |call: &PartialCall| index.is_none() || call.index == index;
        let by_id = self.calls.iter().rposition(|call| !id.is_empty() && call.id == id && same_index(call));
        let nameless = self.calls.len().checked_sub(1).filter(|_| name.is_empty() && !arguments.starts_with("{\""));
        let known = by_id.or(self.calls.iter().rposition(same_index)).or(nameless);
        let mut inherited = String::new();
        let continued = known.filter(|&at| {
            let call = &mut self.calls[at];
            let whole = || {
                call.arguments.trim_end().ends_with('}') && serde_json::from_str::<IgnoredAny>(&call.arguments).is_ok()
            };
            let named_anew = !name.is_empty() && !call.name.is_empty();
            let other_id = !id.is_empty() && !call.id.is_empty() && by_id.is_none();
            let another =
                (named_anew && (other_id || name != call.name && whole())) || (arguments.starts_with('{') && whole());
            // Some send a placeholder first, and some send the whole call once more at the end.
            let restated = another
                && !other_id
                && (call.arguments == "{}" || by_id.is_some() && call.arguments == arguments)
                && (name.is_empty() || name == call.name);
            if restated {
                call.arguments.clear();
            }
            inherited.clone_from(&call.name);
            restated || !another
        });
        let at = continued.unwrap_or_else(|| {
            self.calls.push(PartialCall {
                index,
                name: if name.is_empty() { inherited } else { String::new() },
                ..PartialCall::default()
            });
            self.calls.len() - 1
        });
        let call = &mut self.calls[at];
        if call.id.is_empty() {
            call.id = id.into();
        }
        if call.name != name {
            call.name += name;
        }
        call.arguments += &arguments;
        if let Some(extra) = piece.get("extra_content") {
            call.extra_content = extra.clone();
        }
    }
}

fn usage(given: &Value) -> Usage {
    let (input, details) = (count_of(&given["prompt_tokens"]), &given["prompt_tokens_details"]);
    Usage {
        input_tokens: input,
        // Where reasoning is left out of the completion, the total still has it.
        output_tokens: count_of(&given["completion_tokens"])
            .max(count_of(&given["total_tokens"]).saturating_sub(input)),
        cache_read_tokens: count_of(&details["cached_tokens"]).max(count_of(&given["prompt_cache_hit_tokens"])),
        cache_write_tokens: count_of(&details["cache_write_tokens"]),
        usd: 0.0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each piece is `index|id|name|arguments`, with what the server omits left empty.
    fn calls(pieces: &[&str]) -> Vec<String> {
        let mut decoder = Box::<ChatDecoder>::default();
        for piece in pieces {
            let parts: Vec<_> = piece.split('|').collect();
            let function = json!({"name": parts[2], "arguments": parts[3]});
            decoder.add_to_call(&json!({"index": parts[0].parse::<u64>().ok(), "id": parts[1], "function": function}));
        }
        let calls = decoder.finish().0.calls;
        assert!(calls.iter().all(|call| calls.iter().filter(|other| other.id == call.id).count() == 1));
        calls.iter().map(|call| format!("{}{}", call.name, call.arguments)).collect()
    }

    #[test]
    fn each_call_keeps_its_own_arguments() {
        let streams: [&[&str]; 10] = [
            &["0|a|f|", "1|b|f|", "0|||{\"x\":", "1|||{\"x\":", "0|||1}", "1|||2}"],
            &["|a|f|{\"x\":", "|||1}", "|b|f|{\"x\":2}"],
            &["0|a|f|{\"x\":1}", "0|b|f|{\"x\":2}"],
            &["||f|{\"x\":1}", "||f|{\"x\":2}"],
            &["0||f|", "0|||{\"x\":1}", "0||f|", "0|||{\"x\":2}"],
            &["0|a|f|{\"x\":1}", "1|a|f|{\"x\":2}"],
            &["3|a|f|{\"x\"", "3|a|f|:1}", "3|a|f|{\"x\":1}", "4|b|f|{}", "4|||{\"x\":2}"],
            &["0|a|f|{\"x\"", "0|q||:1}", "1|b|f|{\"x\"", "2|||:2}"],
            &["|a|f|{\"x\":", "|b|f|{\"x\":", "|a||1}", "|b||2}"],
            &["0|||{\"x\":1}", "0|a|f|", "1|b|f|\"{\\\"x\\\":2}\""],
        ];
        for stream in streams {
            assert_eq!(calls(stream), ["f{\"x\":1}", "f{\"x\":2}"], "{stream:?}");
        }
    }

    #[test]
    fn reasoning_details_join_until_a_signature() {
        let mut decoder = ChatDecoder::default();
        let text = |text: &str, signature: Option<&str>| json!({"type": "reasoning.text", "text": text, "signature": signature});
        [text("a", None), text("b", Some("s")), text("c", None)].iter().for_each(|piece| decoder.add_detail(piece));
        assert_eq!(decoder.reasoning["reasoning_details"], json!([text("ab", Some("s")), text("c", None)]));
    }
}
