//! The work that a trigger has taken on. Each item stays in its book until it is done or set aside.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::book::Mark;
use super::notice::Notice;
use crate::task::bulletin::Emitted;
use crate::task::spec::Spec;
use crate::text::INPUT_LIMIT;

#[derive(Clone, Serialize, Deserialize)]
pub struct Item {
    pub work: Work,
    /// How many reactions in a row have led to it.
    pub hops: u32,
    #[serde(default)]
    pub failures: u32,
    /// The content of the file that it is about, which is not handled if this is set aside.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub content: Option<Mark>,
}

impl From<Work> for Item {
    fn from(work: Work) -> Self {
        Self { work, hops: 0, failures: 0, content: None }
    }
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Work {
    Call(Callback, Value),
    Task(Box<Job>),
    Emit(Emitted),
    Notify(Notice),
    /// Ends a pause. It exists only as a dead letter, so that retrying it is the way to go on.
    Resume,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Callback {
    Check,
    OnDone,
    OnDead,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Job {
    #[serde(flatten)]
    pub asked: Asked,
    pub dir: PathBuf,
    pub event: Value,
    /// Whether nothing will bring it up again, so that a failure is retried, and then set aside.
    pub lasting: bool,
    /// Names the last of its endings that was dealt with.
    pub heard: Option<String>,
}

/// A task as `check` returns it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Asked {
    #[serde(alias = "task")]
    pub input: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<f64>,
    /// The time after which it is neither started nor retried.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadline: Option<f64>,
    #[serde(flatten)]
    pub spec: Map<String, Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct DeadLetter {
    pub time: String,
    pub error: String,
    pub item: Item,
}

impl Work {
    /// The event that it goes back to.
    pub fn event(&self) -> Option<&Value> {
        match self {
            Self::Call(Callback::Check, event) => Some(event),
            Self::Task(job) => Some(&job.event),
            Self::Call(_, ending) => ending.get("event"),
            Self::Emit(_) | Self::Notify(_) | Self::Resume => None,
        }
    }

    pub fn job(&self) -> Option<&Job> {
        if let Self::Task(job) = self { Some(job) } else { None }
    }
}

impl Asked {
    pub fn all(returned: Value) -> Result<Vec<Self>, String> {
        let tasks = match returned {
            Value::Array(tasks) => tasks,
            Value::Object(keys) if keys.is_empty() => Vec::new(),
            one => vec![one],
        };
        let tasks = tasks.into_iter().filter(|task| !matches!(task, Value::Null | Value::Bool(false)));
        tasks.map(Self::one).collect::<Result<_, _>>().map_err(|error| format!("`check` returned a bad task: {error}"))
    }

    fn one(task: Value) -> Result<Self, String> {
        let task = match task {
            Value::String(input) => serde_json::json!({"input": input}),
            Value::Object(_) => task,
            other => return Err(format!("{other} is neither a text nor a table")),
        };
        let mut asked: Self = serde_path_to_error::deserialize(task).map_err(|error| error.to_string())?;
        Spec::check(&mut asked.spec).map_err(|error| Spec::or_own(error, "input, key, priority, deadline"))?;
        match asked.input.trim().len() as u64 {
            1..=INPUT_LIMIT => Ok(asked),
            _ => Err(format!("its input must have 1 byte to {}", bytesize::ByteSize(INPUT_LIMIT))),
        }
    }

    pub fn key_mark(&self) -> Option<Mark> {
        let text = |key: &Value| crate::text::of_value(key);
        self.key.as_ref().map(|key| Mark::of(&[b"key", text(key).as_bytes()]))
    }
}
