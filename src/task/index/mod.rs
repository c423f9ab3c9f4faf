//! The index that is folded from the home's journal.
//!
//! Tasks only append. Whoever reads the index first brings it up to date, so no task waits for SQLite.

mod fold;
mod history;
mod overview;
mod schema;

use std::path::{Path, PathBuf};

use rusqlite::OptionalExtension;
use serde::Serialize;

use super::bulletin::{Entry, HomeEvent};
use super::event::Subject;
use super::state::State;
use super::status::{Phase, Status};
use crate::error::{At, Error, Result};
use crate::folder::{Folder, absolute};
use crate::home::Home;
use crate::journal::{Reader, Writer};
use crate::task::index::schema::Database;
use fold::open;
pub use history::{Listed, Run, TrackRecord, listed, listing, noted_track_records, runs, track_records};
pub use overview::{Known, overview};

/// The tasks that run or wait, in the words that let SQLite use its index of them.
pub const OPEN: &str = "INDEXED BY open_tasks WHERE state IN ('running', 'waiting')";

/// A line of `eva ls`.
#[derive(Serialize, serde::Deserialize)]
pub struct Row {
    #[serde(flatten)]
    pub status: Status,
    pub dir: PathBuf,
}

/// An entry of the approval queue.
#[derive(Serialize)]
pub struct Pending {
    pub id: String,
    pub task: String,
    pub dir: PathBuf,
    #[serde(flatten)]
    pub subject: Subject,
}

impl Row {
    pub const HEADING: &str = "ID                   STATE       STEPS    TOKENS      USD  DIR";

    fn line(&self) -> String {
        let (Status { id, state, steps, usage, .. }, dir) = (&self.status, self.dir.to_string_lossy());
        let dir = crate::text::printable(&dir).replace('\n', " ");
        format!("{id}  {state:11} {steps:5} {:9} {:8.4}  {dir}", usage.tokens(), usage.usd)
    }
}

/// Every task of this home, oldest first.
pub fn tasks(home: &Home) -> Result<Vec<Row>> {
    let mut rows = Vec::new();
    listing(home, true, None, |json| rows.push(serde_json::from_slice(json)))?;
    rows.into_iter().collect::<Result<_, _>>().at("index.db")
}

/// A task's state as seen from outside its process.
pub fn observe(home: &Home, id: &str) -> Result<State> {
    let journal = home.task_journal(id);
    let alive = Writer::is_held(&journal);
    let mut state = State::of(home, id)?;
    if state.phase == Phase::Running && !alive && !Writer::is_held(&journal) {
        state.phase = Phase::Interrupted;
    }
    Ok(state)
}

pub fn find_id(home: &Home, name: &Path) -> Option<String> {
    name.to_str().filter(|id| crate::units::is_id(id) && home.task_journal(id).exists()).map(String::from)
}

/// The id of the task that a directory or an id names.
pub fn find(home: &Home, name: &Path) -> Result<String> {
    if let Some(id) = find_id(home, name) {
        return Ok(id);
    }
    let unknown =
        || Error::usage(format!("{} is no task that this home knows", name.display())).hint("`eva ls` lists them");
    let dir = absolute(name).input_at(name)?;
    let id = Folder::open(&dir).ok().and_then(|folder| super::dir::claimed_id(&folder)).ok_or_else(unknown)?;
    let first = Reader::open(&home.task_journal(&id)).map_err(|_| unknown())?.next::<super::event::Record>()?;
    match first.map(|record| record.event) {
        Some(super::event::Event::Created(origin)) if origin.dir == dir => Ok(id),
        _ => Err(unknown()),
    }
}

fn pending_in(database: &Database) -> Result<Vec<Pending>> {
    let mut query = database
        .connection
        .prepare("SELECT id, task, dir, subject FROM approvals WHERE approved IS NULL ORDER BY id")?;
    let rows = query.query_map([], |row| <(String, String, String, String)>::try_from(row))?;
    let pending = |(id, task, dir, subject): (_, _, String, String)| {
        Ok(Pending { id, task, dir: dir.into(), subject: serde_json::from_str(&subject).at("index.db")? })
    };
    rows.map(|row| pending(row?)).collect()
}

pub fn pending(home: &Home) -> Result<Vec<Pending>> {
    pending_in(&open(home)?)
}

/// Records a person's verdict. The index's lock keeps two people from deciding the same request.
pub fn decide(home: &Home, id: &str, approved: bool) -> Result<Pending> {
    let database = open(home)?;
    let request = pending_in(&database)?.into_iter().find(|request| request.id == id);
    let request = request.ok_or_else(|| {
        Error::usage(format!("nothing is waiting under the id {id}")).hint("`eva approve` lists the queue")
    })?;
    Entry { task: Some(request.task.clone()), ..Entry::new(HomeEvent::Decided { id: id.into(), approved }) }
        .publish(home)?;
    Ok(request)
}

fn verdict_in(database: &Database, id: &str) -> Result<Option<bool>> {
    let found = database.connection.query_row("SELECT approved FROM approvals WHERE id = ?", [id], |row| row.get(0));
    Ok(found.optional()?.flatten())
}

pub fn verdict(home: &Home, id: &str) -> Result<Option<bool>> {
    verdict_in(&open(home)?, id)
}

pub fn any_decided<'a>(home: &Home, ids: impl Iterator<Item = &'a String>) -> Result<bool> {
    let mut ids = ids.peekable();
    let Some(database) = ids.peek().map(|_| open(home)).transpose()? else { return Ok(false) };
    ids.try_fold(false, |any, id| Ok(any || verdict_in(&database, id)?.is_some()))
}

/// The seconds from when a person last started or answered a task until `now`, or 0 while one of theirs runs.
pub fn idle(home: &Home, now: f64) -> Result<f64> {
    let database = open(home)?;
    let mut query = database.connection.prepare(&format!(
        "SELECT id FROM tasks {OPEN} AND state = 'running' AND parent IS NULL AND trigger IS NULL"
    ))?;
    if query.query_map([], |row| row.get(0))?.flatten().any(|id: String| Writer::is_held(&home.task_journal(&id))) {
        return Ok(0.0);
    }
    let seen: String = database.connection.query_row("SELECT seen FROM person", [], |row| row.get(0))?;
    Ok((now - crate::units::seconds_of(&seen).unwrap_or(0.0)).max(0.0))
}
