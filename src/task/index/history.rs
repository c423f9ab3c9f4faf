//! What the index knows of many tasks at once.

use std::collections::BTreeMap;
use std::path::PathBuf;

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::fold::open;
use super::{Row, observe};
use crate::error::{At, Result};
use crate::home::Home;
use crate::task::feedback::Feedback;

const TRACK_RECORDS: &str = "track-records.json";

/// A task's place in the home.
pub struct Listed {
    pub id: String,
    pub dir: PathBuf,
    /// As the home's journal has it, so `running` may be `interrupted`.
    pub state: String,
    /// Of its last change of state.
    pub time: String,
    pub parent: Option<String>,
}

/// A task with its latest ending.
#[derive(Serialize)]
pub struct Run {
    pub task: String,
    pub time: String,
    #[serde(flatten)]
    pub feedback: Feedback,
}

/// The sums over the tasks that have loaded a skill.
#[derive(Debug, Default, Clone, Copy, Serialize, Deserialize)]
pub struct TrackRecord {
    pub uses: u64,
    pub done: u64,
    pub tokens: u64,
    pub usd: f64,
}

/// `condition` is SQL on the table `tasks`.
pub fn listed(home: &Home, condition: &str, values: impl rusqlite::Params) -> Result<Vec<Listed>> {
    let database = open(home)?;
    let mut query =
        database.connection.prepare(&format!("SELECT id, dir, state, time, parent FROM tasks {condition}"))?;
    let read = |row: &rusqlite::Row| {
        let (id, dir, state, time, parent): (_, String, _, _, _) = row.try_into()?;
        Ok(Listed { id, dir: dir.into(), state, time, parent })
    };
    Ok(query.query_map(values, read)?.collect::<Result<_, _>>()?)
}

/// The lines of `eva ls`, oldest first, for the `last` tasks or all. They are stored ready, as there may be very many.
pub fn listing(home: &Home, json: bool, last: Option<usize>, mut take: impl FnMut(&[u8])) -> Result<()> {
    let database = open(home)?.unlocked();
    let column = if json { "json" } else { "line" };
    let start = "coalesce((SELECT id FROM listing ORDER BY id DESC LIMIT 1 OFFSET ?), '')";
    let start = if last.is_some() { start } else { "substr(?, 1, 0)" };
    let mut query =
        database.prepare(&format!("SELECT running, {column}, id FROM listing WHERE id > {start} ORDER BY id"))?;
    let mut rows = query.query([last.unwrap_or(0) as i64])?;
    while let Some(row) = rows.next()? {
        // A running task's own journal is ahead of the home's.
        match row.get::<_, bool>(0)?.then(|| observe(home, &row.get::<_, String>(2).ok()?).ok()).flatten() {
            Some(state) => {
                let row = Row { status: state.status(), dir: state.origin.dir.clone() };
                take(if json { serde_json::json!(row).to_string() } else { row.line() }.as_bytes());
            }
            None => take(row.get_ref(1)?.as_bytes().unwrap_or_default()),
        }
    }
    Ok(())
}

/// `condition` is SQL on the table `feedback`.
pub fn runs(home: &Home, condition: &str, values: impl rusqlite::Params) -> Result<Vec<Run>> {
    let database = open(home)?;
    let mut query = database.connection.prepare(&format!("SELECT task, time, json FROM feedback {condition}"))?;
    let run = |(task, time, json): (_, _, String)| {
        Ok(Run { task, time, feedback: serde_json::from_str(&json).at("index.db")? })
    };
    query.query_map(values, |row| row.try_into())?.map(|row| run(row?)).collect()
}

/// Also writes them where a task can read them without opening the index.
pub fn track_records(home: &Home) -> Result<BTreeMap<String, TrackRecord>> {
    let database = open(home)?;
    let read = |row: &rusqlite::Row| {
        let (name, uses, done, tokens, usd): (_, i64, i64, i64, _) = row.try_into()?;
        Ok((name, TrackRecord { uses: uses as u64, done: done as u64, tokens: tokens as u64, usd }))
    };
    let mut query = database.connection.prepare("SELECT * FROM skills WHERE uses > 0")?;
    let records = query.query_map(params![], read)?.collect::<Result<_, _>>()?;
    let (folder, text) = (home.folder("catalogues")?, serde_json::to_vec(&records).at(TRACK_RECORDS)?);
    crate::folder::save(&folder.join(TRACK_RECORDS), &text)?;
    Ok(records)
}

pub fn noted_track_records(home: &Home) -> BTreeMap<String, TrackRecord> {
    let bytes = std::fs::read(home.path.join("catalogues").join(TRACK_RECORDS)).unwrap_or_default();
    serde_json::from_slice(&bytes).unwrap_or_default()
}
