//! The home's journal, which orders what all tasks, people and triggers do.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::event::Subject;
use super::feedback::Feedback;
use super::settings::{Origin, Triggered};
use super::state::State;
use super::status::Status;
use crate::error::{At, Result};
use crate::home::Home;
use crate::journal::Writer;

pub const PAYLOAD_LIMIT: u64 = 1 << 20;

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub task: Option<String>,
    /// The hash of the last record in the task's journal.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub head: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trigger: Option<Triggered>,
    pub event: HomeEvent,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "topic", content = "payload")]
pub enum HomeEvent {
    #[serde(rename = "/task/state")]
    State {
        dir: PathBuf,
        status: Box<Status>,
        /// What the status's approval is for, where the task itself asks for it.
        #[serde(skip_serializing_if = "Option::is_none")]
        subject: Option<Subject>,
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        created: bool,
    },
    #[serde(rename = "/task/feedback")]
    Feedback(Box<Feedback>),
    /// Their journals are gone by design.
    #[serde(rename = "/task/pruned")]
    Pruned { tasks: Vec<String> },
    /// A person has given a resting task a reason to go on.
    #[serde(rename = "/task/answered")]
    Answered { dir: PathBuf },
    #[serde(rename = "/approval/decided")]
    Decided { id: String, approved: bool },
    #[serde(rename = "/event/emitted")]
    Emitted(Emitted),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Emitted {
    /// The same when a crash makes a trigger publish it again.
    pub id: String,
    pub topic: String,
    pub payload: Value,
}

impl Emitted {
    /// An event from a person, a script or a webhook.
    pub fn new(topic: &str, payload: Value) -> Result<Self, String> {
        super::topic::check(topic)?;
        // The journal's reader allows for less nesting than a payload's own parser.
        match serde_json::json!([[[[[[[[payload]]]]]]]]).to_string() {
            text if text.len() as u64 > PAYLOAD_LIMIT => {
                Err(format!("the payload is larger than the limit of {}", bytesize::ByteSize(PAYLOAD_LIMIT)))
            }
            text if serde_json::from_str::<Value>(&text).is_err() => Err("the payload is nested too deeply".into()),
            _ => Ok(Self::own(topic, payload)),
        }
    }

    pub fn own(topic: &str, payload: Value) -> Self {
        let payload = if payload.is_null() { Value::Object(Default::default()) } else { payload };
        Self { id: crate::units::new_id(), topic: topic.into(), payload }
    }
}

impl Entry {
    pub fn new(event: HomeEvent) -> Self {
        Self { time: crate::units::now(), task: None, head: None, parent: None, trigger: None, event }
    }

    pub fn of(origin: &Origin, event: HomeEvent) -> Self {
        let (parent, trigger) = (origin.lineage.ancestors.last().cloned(), origin.lineage.trigger.clone());
        Self { task: Some(origin.id.clone()), parent, trigger, ..Self::new(event) }
    }

    /// The journal stays locked until the result is dropped or synced.
    pub fn append(&self, home: &Home) -> Result<Writer> {
        let mut journal = Writer::open(&home.journal())?;
        journal.append(serde_json::to_string(self).at(home.journal())?)?;
        Ok(journal)
    }

    pub fn publish(&self, home: &Home) -> Result<()> {
        self.append(home)?.release_and_sync()
    }

    /// Whether it is about the task in which a trigger makes its own calls, which is no work of anybody's.
    pub fn is_backstage(&self) -> bool {
        matches!(self.event, HomeEvent::State { .. }) && self.trigger.as_ref().is_some_and(|by| by.own_calls)
    }
}

impl Emitted {
    /// Publishes one of eva's own that belongs to no task.
    pub fn publish(home: &Home, topic: &str, payload: Value) -> Result<()> {
        Entry::new(HomeEvent::Emitted(Self::own(topic, payload))).publish(home)
    }
}

/// With an ending goes its feedback.
pub(super) fn announce_ending(home: &Home, state: &State, head: String) -> Result<()> {
    let mut journal = announce(home, state, Some(head))?;
    if !state.origin.is_triggers_own() {
        let entry = Entry::of(&state.origin, HomeEvent::Feedback(state.feedback().into()));
        journal.append(serde_json::to_string(&entry).at(home.journal())?)?;
    }
    drop(journal);
    if !state.experience.skills.is_empty() {
        // Without it, skills are ranked by older figures.
        let _ = super::index::track_records(home);
    }
    Ok(())
}

pub(super) fn announce(home: &Home, state: &State, head: Option<String>) -> Result<Writer> {
    let status = Box::new(state.status());
    let asked = state.approval.as_ref().filter(|approval| Some(&approval.id) == status.approval.as_ref());
    let (dir, subject) = (state.origin.dir.clone(), asked.map(|approval| approval.subject.clone()));
    let event = HomeEvent::State { dir, status, subject, created: state.seq == 1 };
    Entry { head, ..Entry::of(&state.origin, event) }.append(home)
}
