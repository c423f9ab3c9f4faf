//! `eva.emit`: an event in the home's journal. A model has `eva emit` in its shell.

use serde::Deserialize;
use serde_json::Value;

use super::{Invocation, ToolError, ToolResult};
use crate::gate::Emit;
use crate::task::bulletin::Emitted;

#[derive(Deserialize)]
struct Arguments {
    topic: String,
    #[serde(default)]
    payload: Value,
}

pub(super) fn run(invocation: &Invocation) -> ToolResult {
    let Arguments { topic, payload } = invocation.arguments()?;
    let event = Emitted::new(&topic, payload).map_err(ToolError::Failed)?;
    invocation.task.emit(invocation.admit(|| Emit)?, event)?;
    Ok(String::new().into())
}
