//! The index that is folded from the home's journal.
//!
//! Tasks only append. Whoever reads the index first brings it up to date, so no task waits for SQLite.

use std::path::{Path, PathBuf};

use rusqlite::{OptionalExtension, Transaction, params};
use serde::Serialize;

use super::bulletin::{Entry, HomeEvent};
use super::event::Subject;
use super::state::State;
use super::status::{Phase, Status};
use crate::error::{At, Error, Result};
use crate::folder::{Folder, absolute};
use crate::home::Home;
use crate::home::database::Database;
use crate::journal::{Position, Reader, Writer};

/// A line of `eva ls`.
#[derive(Serialize)]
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

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::fault(format!("the home's index: {error}"))
            .hint("index.db and search.db in the home can be deleted; eva builds them again")
    }
}

fn open(home: &Home) -> Result<Database> {
    let mut database = Database::open(home)?;
    if !home.journal().exists() {
        return Ok(database);
    }
    let (mut reader, index) = (Reader::open(&home.journal())?, database.connection.transaction()?);
    let read = |row: &rusqlite::Row| Ok(Position { offset: row.get::<_, i64>(0)? as u64, hash: row.get(1)? });
    let known = index.query_row("SELECT offset, hash FROM cursor", [], read).optional()?.unwrap_or_default();
    if !reader.skip_to(known.clone())? {
        index.execute_batch("DELETE FROM tasks; DELETE FROM approvals; UPDATE person SET seen = ''")?;
    }
    while let Some(entry) = reader.next()? {
        fold(&index, entry)?;
    }
    if reader.position != known {
        index.execute("DELETE FROM cursor", [])?;
        index.execute(
            "INSERT INTO cursor VALUES (?, ?)",
            params![reader.position.offset as i64, reader.position.hash],
        )?;
    }
    index.commit()?;
    Ok(database)
}

fn fold(index: &Transaction, entry: Entry) -> rusqlite::Result<()> {
    if entry.is_backstage() {
        return Ok(());
    }
    let Entry { time, task, head, parent, trigger, event } = entry;
    let by_person = || index.prepare_cached("UPDATE person SET seen = max(seen, ?)")?.execute([&time]);
    match event {
        HomeEvent::State { dir, status, subject, .. } => {
            let at_work = status.state == Phase::Running && parent.is_none() && trigger.is_none();
            if at_work && head.is_none() {
                by_person()?;
            }
            let dir = dir.to_string_lossy();
            let row = params![task, dir, serde_json::json!(status).to_string(), at_work];
            index.prepare_cached("INSERT OR REPLACE INTO tasks VALUES (?, ?, ?, ?)")?.execute(row)?;
            // A request lapses when its task goes on without it, or another task takes the directory.
            let lapse = "DELETE FROM approvals WHERE dir = ? AND approved IS NULL AND id IS NOT ?";
            index.prepare_cached(lapse)?.execute(params![dir, status.approval])?;
            if let Some(subject) = subject {
                let row = params![status.approval, task, dir, serde_json::json!(subject).to_string()];
                index.prepare_cached("INSERT OR IGNORE INTO approvals VALUES (?, ?, ?, ?, NULL)")?.execute(row)?;
            }
        }
        HomeEvent::Answered { .. } => drop(by_person()?),
        HomeEvent::Emitted(_) => {}
        HomeEvent::Decided { id, approved } => {
            by_person()?;
            let decide =
                "INSERT INTO approvals VALUES (?1, ?2, '', 'null', ?3) ON CONFLICT DO UPDATE SET approved = ?3";
            index.prepare_cached(decide)?.execute(params![id, task, approved])?;
        }
    }
    Ok(())
}

/// Every task of this home, oldest first.
pub fn tasks(home: &Home) -> Result<Vec<Row>> {
    let stored: Vec<(String, String)> = {
        let database = open(home)?;
        let mut query = database.connection.prepare("SELECT dir, status FROM tasks ORDER BY id")?;
        query.query_map([], |row| row.try_into())?.collect::<Result<_, _>>()?
    };
    let row = |(dir, status): (String, String)| {
        let stored: Status = serde_json::from_str(&status).at("index.db")?;
        // A running task's own journal is ahead of the home's.
        let live = (stored.state == Phase::Running).then(|| observe(home, &stored.id).ok()).flatten();
        Ok(Row { status: live.map_or(stored, |state| state.status()), dir: dir.into() })
    };
    stored.into_iter().map(row).collect()
}

/// A task's state as seen from outside its process.
pub fn observe(home: &Home, id: &str) -> Result<State> {
    let journal = home.task_journal(id);
    let alive = Writer::is_held(&journal);
    let mut state = State::load(&journal)?;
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
    let mut query = database.connection.prepare("SELECT id FROM tasks WHERE personal_run")?;
    if query.query_map([], |row| row.get(0))?.flatten().any(|id: String| Writer::is_held(&home.task_journal(&id))) {
        return Ok(0.0);
    }
    let seen: String = database.connection.query_row("SELECT seen FROM person", [], |row| row.get(0))?;
    Ok((now - seen.parse().map_or(0.0, |time: jiff::Timestamp| time.as_duration().as_secs_f64())).max(0.0))
}
