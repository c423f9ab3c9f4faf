//! `memory`: the task's working notes.

use serde::Deserialize;
use serde_json::json;

use super::{Invocation, ToolError, ToolResult, parameters};
use crate::gate::Internal;
use crate::model::ToolSpec;
use crate::task::event::Event;

/// Notes are repeated after every summary, so they must stay a small part of any window.
const MOST_NOTE_BYTES: usize = 8000;

pub fn spec() -> ToolSpec {
    ToolSpec {
        name: "memory",
        description: "note: keep a short fact for this task; old steps get summarised, notes stay.",
        parameters: parameters(json!({"action": {"type": "string", "enum": ["note"]}, "text": "string"})),
    }
}

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "lowercase")]
enum Arguments {
    Note { text: String },
}

pub(super) fn run(invocation: &Invocation) -> ToolResult {
    let (Arguments::Note { text }, task) = (invocation.arguments()?, invocation.task);
    invocation.admit(|| Internal)?;
    if !task.state().notes.contains(&text) {
        if task.state().notes.iter().chain([&text]).map(String::len).sum::<usize>() > MOST_NOTE_BYTES {
            return Err(ToolError::Failed(format!(
                "the notes are full ({MOST_NOTE_BYTES} bytes). Keep details in a file."
            )));
        }
        task.record(Event::Noted { text })?;
    }
    Ok("Noted.".to_owned().into())
}
