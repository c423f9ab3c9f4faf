//! What a scenario has the model say, and what answers in place of a tool or an adapter.

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub const NO_MORE_REPLIES: &str = "the pack has no more replies for this task";
/// The tools that have an effect outside eva, or read from there.
pub const TOOLS: [&str; 9] = ["shell", "read", "write", "edit", "fetch", "memory", "use", "glob", "check"];
pub const SCRIPT_VALUES: [&str; 4] = ["eva.now", "eva.idle", "eva.window", "eva.seed"];

pub fn can_be_doubled(tool: &str) -> bool {
    TOOLS.contains(&tool) || SCRIPT_VALUES.contains(&tool)
}

/// Those for one task, each with its number in the pack.
#[derive(Default, Serialize, Deserialize)]
pub struct Cues {
    pub replies: Vec<(usize, Reply)>,
    pub doubles: Vec<(usize, Double)>,
}

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Reply {
    #[serde(skip_serializing_if = "is_default")]
    pub task: String,
    /// A part of the task's input.
    #[serde(skip_serializing_if = "is_default")]
    pub input: String,
    pub times: Option<NonZeroU64>,
    #[serde(skip_serializing_if = "is_default")]
    pub text: String,
    /// The request fails with this, for good.
    pub error: Option<String>,
    /// A message that arrives while the model writes.
    pub then: Option<String>,
    /// In and out.
    pub tokens: Option<[u64; 2]>,
    #[serde(skip_serializing_if = "is_default")]
    pub usd: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<Call>,
}

impl Reply {
    pub fn times(&self) -> u64 {
        self.times.map_or(1, Into::into)
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Call {
    pub name: String,
    /// A table, or the text that a model would write.
    #[serde(default = "nothing")]
    pub arguments: Value,
}

fn nothing() -> Value {
    serde_json::json!({})
}

#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Double {
    #[serde(skip_serializing_if = "is_default")]
    pub task: String,
    #[serde(skip_serializing_if = "is_default")]
    pub input: String,
    /// It stands for all that a tool does past the gate, or for an adapter's transport alone.
    #[serde(skip_serializing_if = "is_default")]
    pub tool: String,
    #[serde(skip_serializing_if = "is_default")]
    pub adapter: String,
    #[serde(skip_serializing_if = "is_default")]
    pub arguments: Value,
    pub answer: Option<Value>,
    pub error: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub retry: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub timeout: bool,
}

impl Double {
    pub fn outcome(self) -> Result<String, String> {
        match (self.error, self.answer) {
            (Some(error), _) => Err(error),
            (_, Some(Value::String(text))) => Ok(text),
            (_, answer) => Ok(answer.unwrap_or_default().to_string()),
        }
    }
}

/// Whether a value has all that a pattern names. An empty table stands for anything, as TOML has no null.
pub fn fits(pattern: &Value, value: &Value) -> bool {
    match (pattern, value) {
        (Value::Null, _) => true,
        (Value::Object(members), _) => members.iter().all(|(key, member)| fits(member, &value[key])),
        (Value::Array(ours), Value::Array(theirs)) => {
            ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(pattern, value)| fits(pattern, value))
        }
        (Value::Number(ours), Value::Number(theirs)) => ours.as_f64() == theirs.as_f64(),
        _ => pattern == value,
    }
}
