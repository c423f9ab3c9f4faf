//! `TOPICS`: the home's journal as events, each once and in order.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::Notify;

use super::book::{Change, Memory};
use super::version::Version;
use super::watcher::Listener;
use super::{Arrival, Shared};
use crate::error::Result;
use crate::home::Home;
use crate::journal::{Position, Reader, Writer};
use crate::task::bulletin::{Emitted, Entry, HomeEvent};
use crate::task::family::answer_of;
use crate::task::status::Phase;

/// A cursor that has passed only events of no concern is saved once it is this far ahead.
const UNSAVED_BYTES: u64 = 256 << 10;

/// Follows the home's journal.
pub struct Feed {
    shared: Rc<Shared>,
    reader: Reader,
    listener: Listener,
    due: Rc<Cell<Option<Duration>>>,
}

impl Feed {
    pub fn end(home: &Home) -> Result<Position> {
        Ok(Writer::open(&home.journal())?.end)
    }

    /// If the journal no longer has `from`, it is another, and all in it is new.
    pub fn new(shared: Rc<Shared>, from: Position, bell: Rc<Notify>) -> Result<Self> {
        Self::end(&shared.home)?;
        let mut reader = Reader::open(&shared.home.journal())?;
        reader.skip_to(from)?;
        let due = Rc::new(Cell::new(Some(Duration::ZERO)));
        let next = due.clone();
        let listener = Rc::new(move |_: &Path, _| {
            if next.replace(Some(Duration::ZERO)) != Some(Duration::ZERO) {
                bell.notify_one();
            }
        });
        Ok(Self { shared, reader, listener, due })
    }

    pub fn due(&self) -> Option<Duration> {
        self.due.get()
    }

    pub fn position(&self) -> Position {
        self.reader.position.clone()
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        if let Some(entry) = self.reader.next()? {
            return Ok(Some(entry));
        }
        let heard = self.shared.watcher.watch(&self.shared.home.journal(), &self.listener);
        let entry = self.reader.next()?;
        let poll = (!heard).then(|| self.shared.clock.steady() + Duration::from_millis(250));
        self.due.set(entry.as_ref().map(|_| Duration::ZERO).or(poll));
        Ok(entry)
    }

    /// Reads on to the next event that the script wants, or for a moment if there is none.
    pub fn take(&mut self, version: &Version, memory: &Memory) -> Result<Arrival> {
        let mut arrival = Arrival::default();
        for _ in 0..256 {
            let Some(entry) = self.next_entry()? else { break };
            let (hops, task) = (entry.trigger.as_ref().map_or(0, |by| by.hops), entry.task.clone());
            let wanted = |event: &Emitted| {
                version.topics.iter().any(|pattern| pattern.matches(&event.topic)) && !memory.recent.contains(&event.id)
            };
            let time = entry.time.clone();
            if let Some(Emitted { id, topic, mut payload }) = published(entry).filter(wanted) {
                if let Some(task) = task.as_ref().filter(|_| topic == "/task/done") {
                    payload["result"] = json!(answer_of(&self.shared.home, task).unwrap_or_default());
                }
                arrival.event = Some(json!({"id": id, "time": time, "task": task, "topic": topic, "payload": payload}));
                (arrival.hops, arrival.changes) = (hops, vec![Change::Heard(id)]);
                break;
            }
        }
        let saved = memory.cursor.as_ref().map_or(0, |cursor| cursor.offset);
        if arrival.event.is_some() || self.reader.position.offset.abs_diff(saved) > UNSAVED_BYTES {
            arrival.changes.push(Change::Cursor(Some(self.reader.position.clone())));
        }
        Ok(arrival)
    }
}

/// An entry as scripts hear it, if they do.
fn published(entry: Entry) -> Option<Emitted> {
    let (id, topic, payload): (_, _, Value) = match entry.event {
        _ if entry.is_backstage() => return None,
        HomeEvent::Emitted(event) => return Some(event),
        HomeEvent::Decided { id, approved } => {
            (id.clone(), "/approval/decided".into(), json!({"id": id, "approved": approved}))
        }
        HomeEvent::State { dir, status, created, .. } if created || status.state != Phase::Running => {
            let mut payload = json!(status);
            (payload["dir"], payload["parent"]) = (json!(dir), json!(entry.parent));
            let topic = if created { "/task/created".into() } else { format!("/task/{}", status.state) };
            // A trigger's further tries of a task are no news, and would make a chain of reactions branch.
            let retried = entry.trigger.is_some() && status.state == Phase::Failed;
            let head = entry.head.filter(|_| !retried).map(|head| crate::text::head(&head, 20).into());
            (head.unwrap_or(format!("{}-{}-{}", status.id, status.round, status.state)), topic, payload)
        }
        _ => return None,
    };
    Some(Emitted { id, topic, payload })
}
