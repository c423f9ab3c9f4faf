//! Journals on their way from a node's home to the parent's.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::event::{Event, Record};
use super::state::State;
use super::status::Phase;
use super::{Task, bulletin, index};
use crate::error::{At, Error, Result};
use crate::home::Home;
use crate::journal::Writer;
use crate::journal::relay::Relay;

/// What a job's relay holds.
#[derive(Serialize, Deserialize)]
pub enum Dispatch {
    /// The first, by which one process makes the job its own.
    Claimed {
        node: String,
    },
    Lines {
        id: String,
        offset: u64,
        text: String,
    },
    /// A child's process is over. It has a task's id, unless it was refused.
    Ended {
        dir: PathBuf,
        outcome: Result<String>,
    },
    /// The last of a job that has seen each of its children to an end.
    Finished,
}

impl Task {
    /// On a node, a record counts only once the parent can have it. So a job that is fenced has no further effect.
    pub(super) fn mirror(&self) -> Result<()> {
        let Some(outpost) = &self.home.outpost else { return Ok(()) };
        let (journal, mut mirrored) = (self.journal.borrow(), self.mirrored.borrow_mut());
        let (relay, offset) = mirrored.get_or_insert_with(|| (Relay::new(outpost.relay.clone(), &outpost.key), 0));
        if *offset < journal.end.offset {
            relay.append(&Dispatch::Lines {
                id: self.origin.id.clone(),
                offset: *offset,
                text: journal.text_from(*offset)?,
            })?;
            *offset = journal.end.offset;
        }
        Ok(())
    }
}

/// The parent's copy of a journal. Its lock is held while the task runs, so that it shows as alive.
pub struct Import {
    writer: Writer,
    pub state: State,
    /// Whether this process has yet to see that the home's journal knows how it stands.
    is_doubtful: bool,
}

impl Import {
    pub fn open(home: &Home, id: &str) -> Result<Self> {
        let path = home.task_journal(crate::units::is_id(id).then_some(id).ok_or("is no id").at(id)?);
        let writer = Writer::try_open(&path)?.ok_or("another process has this task").at(&path)?;
        let mut state = State::default();
        state.catch_up(&mut crate::journal::Reader::open(&path)?)?;
        Ok(Self { writer, is_doubtful: state.seq > 0, state })
    }

    /// Passes over the lines that it has. Each other must follow from the last, and be of a descendant of `parent`.
    pub fn extend(&mut self, parent: &Task, id: &str, mut offset: u64, text: &str) -> Result<()> {
        let home = &parent.home;
        if std::mem::take(&mut self.is_doubtful) {
            let known = index::listed(home, "WHERE id = ? AND state = ?", (id, self.state.phase.to_string()))?;
            known.is_empty().then(|| self.announce(home)).transpose()?;
        }
        let known = self.writer.text_from(offset.min(self.writer.end.offset))?;
        if !known.starts_with(text) && !text.starts_with(&known) {
            return Err(Error::fault(format!("the task {id} has gone another way here than on its node")));
        }
        for line in text.split_inclusive('\n') {
            offset += line.len() as u64;
            if offset <= self.writer.end.offset {
                continue;
            }
            let record: Record = serde_json::from_str(line).at(id)?;
            let origin = if let Event::Created(origin) = &record.event { &**origin } else { &*self.state.origin };
            if origin.id != id || !origin.lineage.ancestors.contains(&parent.origin.id) {
                return Err(Error::fault(format!("the journal {id} is not that of a descendant")));
            }
            self.writer.adopt(line)?;
            let before = (self.state.seq > 0).then_some(self.state.phase);
            self.state.apply(record);
            (before != Some(self.state.phase)).then(|| self.announce(home)).transpose()?;
        }
        Ok(())
    }

    pub fn ends_at(&self, offset: u64) -> bool {
        self.writer.end.offset == offset
    }

    fn announce(&mut self, home: &Home) -> Result<()> {
        if self.state.phase == Phase::Running {
            return bulletin::announce(home, &self.state, None).map(drop);
        }
        self.writer.sync()?;
        bulletin::announce_ending(home, &self.state, self.writer.end.hash.clone())
    }

    /// For a task that was lost while it ran.
    pub fn abandon(mut self, home: &Home) -> Result<()> {
        self.writer.sync()?;
        bulletin::announce(home, &self.state, Some(self.writer.end.hash.clone())).map(drop)
    }
}
