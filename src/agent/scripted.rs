//! A scenario's reply, in place of a model's.

use serde_json::Value;

use crate::error::Result;
use crate::gate::Usage;
use crate::home::cues;
use crate::model::{BYTES_PER_TOKEN, Completion, Fault, FaultKind};
use crate::task::Task;
use crate::task::conversation::{Call, Reply};
use crate::task::event::Purpose;

/// With a reply comes any message that is to follow it.
type Scripted = (Result<Completion, Fault>, Option<String>);

/// `None` unless the task is on a stage.
pub fn complete(task: &Task, purpose: Purpose, input: Usage) -> Result<Option<Scripted>> {
    let Some(stage) = &task.home.stage else { return Ok(None) };
    // When a conversation is summed up depends on the model, so no pack can plan for it.
    let cue = match purpose {
        Purpose::Summary => {
            Some(cues::Reply { text: "(a summary)".into(), tokens: Some([0, 0]), ..Default::default() })
        }
        _ => task.in_role(|role| stage.reply(role))?,
    };
    let cue = cue.unwrap_or(cues::Reply { error: Some(cues::NO_MORE_REPLIES.into()), ..Default::default() });
    if let Some(error) = cue.error {
        return Ok(Some((Err(Fault::new(FaultKind::Final, error)), None)));
    }
    let call = |(at, cues::Call { name, arguments })| {
        let written = arguments.as_str().and_then(|text| serde_json::from_str(text).ok()).map(Value::Object);
        Call { id: format!("call_{}_{at}", task.state().steps + 1), name, arguments: written.unwrap_or(arguments) }
    };
    let reply = Reply { text: cue.text, calls: cue.calls.into_iter().enumerate().map(call).collect(), native: None };
    let [input_tokens, output_tokens] =
        cue.tokens.unwrap_or([input.input_tokens, serde_json::json!(reply).to_string().len() as u64 / BYTES_PER_TOKEN]);
    let usage = Usage { input_tokens, output_tokens, usd: cue.usd, ..Usage::default() };
    Ok(Some((Ok(Completion { reply, usage, trimmed_to: None }), cue.then)))
}
