//! The input of the built-in agent `map`, and its outcome as one row for each item.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{At, Result};
use crate::home::Home;
use crate::task::family::answer_of;
use crate::task::state::State;
use crate::task::status::Phase;

pub const AGENT: &str = "map";

#[derive(Serialize, Deserialize)]
pub struct Job {
    pub input: String,
    pub items: Vec<String>,
    pub reduce: Option<String>,
    /// The `task.json` of each item's child.
    pub each: Map<String, Value>,
    /// Of their agent, so that a map with a changed one is another task.
    pub digest: String,
}

#[derive(Serialize, Deserialize)]
pub struct Row {
    /// Counts from 0, and names the child.
    pub index: usize,
    pub item: String,
    pub state: String,
    pub result: Value,
    pub error: Option<String>,
}

/// Each answer is read from its child's journal when its row is wanted, so they are never all in memory.
pub fn rows<'a>(home: &'a Home, map: &'a State) -> Result<impl Iterator<Item = Row> + 'a> {
    let job: Job = serde_json::from_str(&map.origin.input).input_at(&map.origin.dir)?;
    let structured = job.each.contains_key("output_schema");
    Ok(job.items.into_iter().enumerate().map(move |(index, item)| {
        let row = |state: &str, result, error| Row { index, item, state: state.into(), result, error };
        let Some(child) = map.children.get(&map.origin.child_dir(&index.to_string())) else {
            return row("skipped", Value::Null, Some("the map ended before this item's turn".into()));
        };
        match (child.phase == Phase::Done).then(|| answer_of(home, &child.id)) {
            Some(Ok(Some(answer))) if structured => {
                row("done", serde_json::from_str(&answer).unwrap_or(answer.into()), None)
            }
            Some(Ok(Some(answer))) => row("done", answer.into(), None),
            Some(Ok(None)) => row("failed", Value::Null, Some("its task has been continued since".into())),
            Some(Err(error)) => row("failed", Value::Null, Some(error.to_string())),
            None => row(
                &child.phase.to_string(),
                Value::Null,
                Some(child.detail.clone().unwrap_or_else(|| child.describe())),
            ),
        }
    }))
}
