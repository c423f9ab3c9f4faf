//! The journal of what is remembered. It is the only copy that counts, and the index follows it.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::facts::Fact;
use super::index::{Index, Writing};
use crate::error::{At, Result};
use crate::home::Home;
use crate::journal::{Position, Reader, Writer};

/// The shelf whose stamp says how far the index has followed.
const CURSOR: &str = "memory.jsonl";

#[derive(Serialize, Deserialize)]
#[serde(tag = "topic", content = "payload")]
pub enum Change {
    /// A fact as it is from now on.
    #[serde(rename = "/memory/fact")]
    Fact(Box<Fact>),
    #[serde(rename = "/memory/knowledge")]
    Knowledge { path: PathBuf, indexed: bool },
}

#[derive(Serialize, Deserialize)]
pub struct Record {
    pub time: String,
    pub event: Change,
}

/// Whether nothing was ever remembered, which takes no database to tell.
pub fn is_empty(home: &Home) -> bool {
    !home.memory_journal().exists()
}

fn cursor(index: &Index) -> Result<Position> {
    Ok(index.shelf(CURSOR)?.and_then(|(_, stamp)| serde_json::from_str(&stamp).ok()).unwrap_or_default())
}

/// Comes before any reading. It costs little when there is nothing new.
pub fn follow(home: &Home, index: &Index) -> Result<()> {
    let length = home.memory_journal().metadata().map_or(0, |found| found.len());
    if cursor(index)?.offset == length { Ok(()) } else { index.write(|index| catch_up(home, index)) }
}

fn catch_up(home: &Home, index: &Writing) -> Result<()> {
    let (known, mut reader) =
        (cursor(index)?, (!is_empty(home)).then(|| Reader::open(&home.memory_journal())).transpose()?);
    if !reader.as_mut().map_or(Ok(false), |reader| reader.skip_to(known.clone()))? && known.offset > 0 {
        index.clear()?;
    }
    while let Some(Record { event, .. }) = reader.as_mut().map_or(Ok(None), Reader::next)? {
        apply(index, &event)?;
    }
    set_cursor(index, &reader.map(|reader| reader.position).unwrap_or_default())
}

fn set_cursor(index: &Writing, position: &Position) -> Result<()> {
    index.stamp_shelf(CURSOR, &serde_json::json!(position).to_string()).map(drop)
}

fn apply(index: &Writing, change: &Change) -> Result<()> {
    match change {
        Change::Fact(fact) => super::facts::store(index, fact),
        Change::Knowledge { path, indexed: true } => index.shelf_or_new(&super::knowledge::shelf_name(path)).map(drop),
        Change::Knowledge { path, indexed: false } => index.remove_shelf(&super::knowledge::shelf_name(path)),
    }
}

/// Makes changes as the only writer, who sees all that came before.
pub struct Pen<'a> {
    pub index: &'a Writing<'a>,
    /// They reach the journal only if all the changes succeed.
    lines: Vec<String>,
}

impl Pen<'_> {
    pub fn record(&mut self, event: Change) -> Result<()> {
        let record = Record { time: crate::units::now(), event };
        self.lines.push(serde_json::to_string(&record).at(CURSOR)?);
        apply(self.index, &record.event)
    }
}

/// Returns once the changes would survive a loss of power.
pub fn write<T>(home: &Home, index: &Index, change: impl FnOnce(&mut Pen) -> Result<T>) -> Result<T> {
    index.write(|index| {
        catch_up(home, index)?;
        let mut pen = Pen { index, lines: Vec::new() };
        let outcome = change(&mut pen)?;
        if !pen.lines.is_empty() {
            let mut journal = Writer::open(&home.memory_journal())?;
            pen.lines.into_iter().try_for_each(|line| journal.append(line))?;
            journal.sync()?;
            set_cursor(index, &journal.end)?;
        }
        Ok(outcome)
    })
}
