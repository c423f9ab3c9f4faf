//! Dead letters as a person sees them. A word on one goes by mail, as only a trigger writes its own book.

use std::path::{Path, PathBuf};

use serde::Serialize;
use serde_json::Value;

use super::book::Memory;
use super::work::{Callback, DeadLetter, Work};
use crate::error::{At, Result};
use crate::folder::entries;
use crate::home::Home;
use crate::journal::Writer;

pub const MAILBOX: &str = "mail/triggers";

#[derive(Serialize)]
pub struct Row {
    pub id: String,
    pub time: String,
    pub trigger: PathBuf,
    /// What kept failing.
    pub kind: &'static str,
    pub error: String,
    pub event: Option<Value>,
    pub dir: Option<PathBuf>,
}

impl Row {
    pub(super) fn new(id: &str, trigger: &Path, DeadLetter { time, error, item }: &DeadLetter) -> Self {
        let (kind, dir) = match &item.work {
            Work::Call(Callback::Check, _) => ("check", None),
            Work::Call(Callback::OnDone, ending) => ("on_done", ending["dir"].as_str().map(Into::into)),
            Work::Call(Callback::OnDead, _) => ("on_dead", None),
            Work::Task(job) => ("task", Some(job.dir.clone())),
            Work::Notify(notice) => ("notify", notice.message.dir.clone()),
            Work::Emit(_) => ("emit", None),
            Work::Resume => ("pause", None),
        };
        let (time, error, event) = (time.clone(), error.clone(), item.work.event().cloned());
        Self { id: id.into(), time, trigger: trigger.into(), kind, error, event, dir }
    }

    /// Has the trigger retry it or drop it. Says whether that is running, or will do so at its next start.
    pub fn send(&self, home: &Home, retry: bool) -> Result<bool> {
        let trigger = super::book::id_of(&self.trigger);
        let file =
            home.folder(MAILBOX)?.join(format!("{trigger}.{}.{}", self.id, if retry { "retry" } else { "drop" }));
        std::fs::write(&file, "").at(&file)?;
        Ok(Writer::is_held(&home.trigger_journal(&trigger)))
    }
}

/// The trigger and the letter that a file in the mailbox names, and whether it is to be retried.
pub fn order_in(file: &Path) -> Option<(String, String, bool)> {
    let [trigger, letter, word] = file.file_name()?.to_str()?.split('.').collect::<Vec<_>>()[..] else { return None };
    Some((trigger.into(), letter.into(), word == "retry"))
}

/// Those of every trigger that nobody has dealt with, oldest first.
pub fn list(home: &Home) -> Result<Vec<Row>> {
    let answered: Vec<_> = entries(&home.path.join(MAILBOX)).filter_map(|file| Some(order_in(&file)?.1)).collect();
    let mut rows = Vec::new();
    for memory in Memory::of_all(home)? {
        let open = memory.dead.iter().filter(|(id, _)| !answered.contains(id));
        rows.extend(open.map(|(id, letter)| Row::new(id, &memory.file, letter)));
    }
    rows.sort_by(|a, b| a.id.cmp(&b.id));
    Ok(rows)
}
