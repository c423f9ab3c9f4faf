//! What a task's journal holds. Every other view of a task is a fold over these.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::conversation::{Call, Image, Reply};
use super::jobs::{Batch, JobId};
use super::settings::{Origin, Settings};
use super::status::Status;
use crate::gate::{Destination, Exceeded, Grant, Usage};
use crate::sandbox::Level;

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    /// Counts from 1.
    pub seq: u64,
    pub time: String,
    /// The `seq` of the record that led to this one, or 0.
    pub cause: u64,
    /// The time that counts against the budget, over all runs so far.
    pub worked_ms: u64,
    pub event: Event,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "topic", content = "payload")]
pub enum Event {
    #[serde(rename = "/task/created")]
    Created(Box<Origin>),
    /// A process takes the task up, for the first time or again.
    #[serde(rename = "/task/started")]
    Started(Box<Settings>),
    /// It is given other settings while it rests.
    #[serde(rename = "/task/configured")]
    Configured(Box<Settings>),
    #[serde(rename = "/task/message")]
    Message(Message),
    /// Something that a person should know, and the model need not.
    #[serde(rename = "/task/notice")]
    Notice { text: String },
    #[serde(rename = "/task/verified")]
    Verified { passed: bool, evidence: Vec<Evidence> },
    #[serde(rename = "/check/requested")]
    CheckRequested { command: String },
    #[serde(rename = "/sandbox/started")]
    SandboxStarted { level: Level },

    /// Until an outcome follows, the input counts as spent.
    #[serde(rename = "/model/requested")]
    ModelRequested { model: String, reserved: Usage },
    #[serde(rename = "/model/replied")]
    ModelReplied { purpose: Purpose, reply: Reply, usage: Usage, request_bytes: u64 },
    #[serde(rename = "/model/failed")]
    ModelFailed { error: String, usage: Usage },

    #[serde(rename = "/tool/requested")]
    ToolRequested(Call),
    #[serde(rename = "/tool/denied")]
    ToolDenied { call: Call, reason: String },
    #[serde(rename = "/tool/finished")]
    ToolFinished(Outcome),

    /// A command's connection through the proxy.
    #[serde(rename = "/network/connected")]
    Connected(Destination),
    #[serde(rename = "/network/denied")]
    ConnectionDenied(Destination),
    /// A call that a Lua adapter makes within the open one.
    #[serde(rename = "/adapter/called")]
    AdapterCalled { adapter: String, call: Call },
    #[serde(rename = "/child/started")]
    ChildStarted { dir: PathBuf, id: String },
    #[serde(rename = "/child/ended")]
    ChildEnded { dir: PathBuf, status: Box<Status> },
    /// It never began.
    #[serde(rename = "/child/refused")]
    ChildRefused { dir: PathBuf, error: String },
    /// The agent has learnt, other than from `spawn`, that this child is not done.
    #[serde(rename = "/child/reported")]
    ChildReported { dir: PathBuf },

    /// Children go to a cluster. If a job was not queued after all, it is closed like a lost one.
    #[serde(rename = "/child/submitted")]
    JobsSubmitted(Batch),
    /// Nothing more can come of it.
    #[serde(rename = "/child/job_closed")]
    JobClosed(JobId),
    #[serde(rename = "/approval/requested")]
    ApprovalRequested { id: String, subject: Subject },
    #[serde(rename = "/approval/decided")]
    ApprovalDecided { id: String, approved: bool },

    #[serde(rename = "/context/opened")]
    ContextOpened {
        system: String,
        /// The facts, passages and skills of the context pack.
        #[serde(default)]
        pack: Vec<String>,
    },
    #[serde(rename = "/memory/remembered")]
    Remembered { id: String, proposed: bool },
    #[serde(rename = "/memory/embedding")]
    EmbeddingRequested { model: String, texts: usize },
    #[serde(rename = "/context/loaded")]
    SkillLoaded { skill: String },
    #[serde(rename = "/context/noted")]
    Noted { text: String },
    #[serde(rename = "/context/rewritten")]
    ContextRewritten(Rewrite),
    /// A provider's refusal has shown how many tokens the model takes.
    #[serde(rename = "/context/measured")]
    WindowMeasured { model: String, tokens: u64 },

    /// The result of a Lua agent's call that is neither a tool's nor a model's.
    #[serde(rename = "/script/answered")]
    ScriptAnswered { call: Call, value: Value },
    /// Its call of a model, which the next reply answers.
    #[serde(rename = "/script/prompted")]
    ScriptPrompted(Call),
    #[serde(rename = "/script/raised")]
    ScriptRaised { error: String },

    #[serde(rename = "/task/done")]
    Done { result: String },
    #[serde(rename = "/task/waiting")]
    Waiting(Wait),
    #[serde(rename = "/task/failed")]
    Failed { error: String },
    #[serde(rename = "/task/over_budget")]
    OverBudget { error: String },
    #[serde(rename = "/task/unverified")]
    Unverified { error: String },
    #[serde(rename = "/task/stopped")]
    Stopped { error: String },
}

impl Event {
    /// Who brought the event about.
    pub fn source(&self) -> &'static str {
        match self {
            Self::Message(Message { kind: MessageKind::Correction, .. }) => "eva",
            Self::Created(_) | Self::Started(_) | Self::Configured(_) | Self::Message(_) => "caller",
            Self::ApprovalDecided { .. } => "person",
            Self::ModelReplied { .. } | Self::ModelFailed { .. } => "model",
            Self::ToolRequested(_) | Self::Noted { .. } | Self::ScriptRaised { .. } => "agent",
            Self::ToolDenied { .. }
            | Self::ApprovalRequested { .. }
            | Self::Connected(_)
            | Self::ConnectionDenied(_) => "gate",
            Self::ToolFinished(_) => "tool",
            Self::ChildEnded { .. } => "child",
            _ => "eva",
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Message {
    pub kind: MessageKind,
    pub text: String,
    /// Identifies the file that it came from, so that a crash cannot deliver it twice.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub receipt: Option<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum MessageKind {
    /// Answers the open question, or starts a round.
    Reply,
    Instruction,
    Context,
    /// From eva to the model.
    Correction,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    Turn,
    Summary,
    Script,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Outcome {
    pub id: String,
    pub ended: Ended,
    pub text: String,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<Image>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Ended {
    Ok,
    Failed,
    /// eva was stopped or killed first, so nobody knows what happened.
    Interrupted,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Evidence {
    pub check: String,
    pub passed: bool,
    pub output: String,
}

/// What a person is asked to approve.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Subject {
    Call { tool: String, arguments: Value },
    Grant { question: String, grants: Vec<Grant> },
    Checks { commands: Vec<String> },
    Result { result: String },
}

impl std::fmt::Display for Subject {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Call { tool, arguments } => write!(f, "call {tool} {arguments}"),
            Self::Grant { question, grants } if grants.is_empty() => f.write_str(question),
            Self::Grant { question, grants } => {
                write!(f, "{} ({question})", grants.iter().map(Grant::to_string).collect::<Vec<_>>().join(", "))
            }
            Self::Checks { commands } => write!(f, "run the checks {}", Value::from(commands.clone())),
            Self::Result { result } => write!(f, "accept the result: {result}"),
        }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "what", rename_all = "lowercase")]
pub enum Rewrite {
    /// The tool results of the turns before this one become pointers to files.
    Results {
        before: usize,
    },
    /// The turns before this one become a summary.
    Summary {
        before: usize,
        text: String,
    },
    /// The provider has refused the images, or the reasoning that was sent back.
    Images,
    Reasoning,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wait {
    Question(String),
    Approval(String),
}

/// Every way in which work on a task ends without an answer.
#[derive(Debug)]
pub enum Halt {
    Waiting(Wait),
    Failed(String),
    OverBudget(String),
    Unverified(String),
    Stopped(String),
}

impl From<Halt> for Event {
    fn from(halt: Halt) -> Self {
        match halt {
            Halt::Waiting(wait) => Self::Waiting(wait),
            Halt::Failed(error) => Self::Failed { error },
            Halt::OverBudget(error) => Self::OverBudget { error },
            Halt::Unverified(error) => Self::Unverified { error },
            Halt::Stopped(error) => Self::Stopped { error },
        }
    }
}

impl From<crate::error::Error> for Halt {
    fn from(error: crate::error::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<Exceeded> for Halt {
    fn from(exceeded: Exceeded) -> Self {
        Self::OverBudget(exceeded.0)
    }
}
