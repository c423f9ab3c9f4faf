//! `status.json`, and the exit code that goes with it.

use serde::{Deserialize, Serialize};

use crate::gate::Usage;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Phase {
    #[default]
    Running,
    /// Running by its journal, but no process has it. This is never stored.
    Interrupted,
    Done,
    Failed,
    Waiting,
    OverBudget,
    Unverified,
    Stopped,
}

impl Phase {
    pub fn exit_code(self) -> u8 {
        match self {
            Self::Done => 0,
            Self::Failed | Self::Interrupted | Self::Running => 1,
            Self::Waiting => 3,
            Self::OverBudget => 4,
            Self::Unverified => 5,
            Self::Stopped => 130,
        }
    }

    /// Whether the task has nothing to do until somebody speaks.
    pub fn rests(self) -> bool {
        matches!(self, Self::Done | Self::Waiting)
    }
}

impl std::fmt::Display for Phase {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(serde_json::json!(self).as_str().unwrap_or_default())
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Status {
    pub id: String,
    pub state: Phase,
    pub round: u64,
    pub steps: u64,
    pub usage: Usage,
    /// `namespaces`, `landlock`, `off`, or `unused` until a command has needed one.
    pub sandbox: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub question: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval: Option<String>,
}
