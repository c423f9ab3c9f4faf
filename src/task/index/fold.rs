//! Brings the index up to date with the home's journal.

use rusqlite::{OptionalExtension, Transaction, params};
use serde_json::json;

use super::Row;
use crate::error::Result;
use crate::home::Home;
use crate::journal::{Position, Reader};
use crate::task::bulletin::{Entry, HomeEvent};
use crate::task::index::schema::Database;
use crate::task::status::Phase;

const CLEAR: &str =
    "DELETE FROM tasks; DELETE FROM listing; DELETE FROM approvals; DELETE FROM feedback; DELETE FROM uses;
    DELETE FROM skills; UPDATE person SET seen = ''";

pub(super) fn open(home: &Home) -> Result<Database> {
    let mut database = Database::open(home)?;
    if !home.journal().exists() {
        return Ok(database);
    }
    let (mut reader, index) = (Reader::open(&home.journal())?, database.connection.transaction()?);
    let read = |row: &rusqlite::Row| Ok(Position { offset: row.get::<_, i64>(0)? as u64, hash: row.get(1)? });
    let known = index.query_row("SELECT offset, hash FROM cursor", [], read).optional()?.unwrap_or_default();
    if !reader.skip_to(known.clone())? {
        index.execute_batch(CLEAR)?;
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
    let run = |sql: &str, values: &[&dyn rusqlite::ToSql]| index.prepare_cached(sql)?.execute(values).map(drop);
    let (backstage, Entry { time, task, head, parent, trigger, event }) = (entry.is_backstage(), entry);
    let by_person = || run("UPDATE person SET seen = max(seen, ?)", params![time]);
    match event {
        HomeEvent::State { dir, status, subject, .. } => {
            let (trigger, place) = (trigger.map(|by| by.id), dir.to_string_lossy());
            let row = params![task, place, status.state.to_string(), time, parent, trigger, backstage];
            run("INSERT OR REPLACE INTO tasks VALUES (?, ?, ?, ?, ?, ?, ?)", row)?;
            if backstage {
                return Ok(());
            }
            if status.state == Phase::Running && parent.is_none() && trigger.is_none() && head.is_none() {
                by_person()?;
            }
            // A request lapses when its task goes on without it, or another task takes the directory.
            run(
                "DELETE FROM approvals WHERE dir = ? AND approved IS NULL AND id IS NOT ?",
                params![place, status.approval],
            )?;
            if let Some(subject) = subject {
                let row = params![status.approval, task, place, json!(subject).to_string()];
                run("INSERT OR IGNORE INTO approvals VALUES (?, ?, ?, ?, NULL)", row)?;
            }
            let (running, row) = (status.state == Phase::Running, Row { status: *status, dir });
            run(
                "INSERT OR REPLACE INTO listing VALUES (?, ?, ?, ?)",
                params![task, running, row.line(), json!(row).to_string()],
            )
        }
        HomeEvent::Feedback(feedback) => {
            let row = params![task, time, feedback.job, feedback.counts, json!(feedback).to_string()];
            run("INSERT OR REPLACE INTO feedback VALUES (?, ?, ?, ?, ?)", row)?;
            // Only a task's latest ending counts.
            let take_back = "UPDATE skills SET (uses, done, tokens, usd) = (uses - 1, skills.done - old.done,
                skills.tokens - old.tokens, skills.usd - old.usd) FROM uses AS old WHERE old.task = ? AND old.name = skills.name";
            if !feedback.skills.is_empty() {
                run(take_back, params![task])?;
                run("DELETE FROM uses WHERE task = ?", params![task])?;
            }
            for name in feedback.skills.iter().filter(|_| feedback.counts) {
                let row = params![task, name, feedback.outcome == Phase::Done, feedback.tokens as i64, feedback.usd];
                run("INSERT INTO uses VALUES (?, ?, ?, ?, ?)", row)?;
                let add = "INSERT INTO skills VALUES (?2, ?1 IS NOT NULL, ?3, ?4, ?5) ON CONFLICT DO UPDATE
                    SET (uses, done, tokens, usd) = (uses + 1, done + ?3, tokens + ?4, usd + ?5)";
                run(add, row)?;
            }
            Ok(())
        }
        HomeEvent::Pruned { tasks } => {
            let tables =
                [("tasks", "id"), ("listing", "id"), ("feedback", "task"), ("uses", "task"), ("approvals", "task")];
            let tasks = json!(tasks).to_string();
            tables.iter().try_for_each(|(table, key)| {
                run(&format!("DELETE FROM {table} WHERE {key} IN (SELECT value FROM json_each(?))"), params![tasks])
            })
        }
        HomeEvent::Answered { .. } => by_person(),
        HomeEvent::Emitted(_) => Ok(()),
        HomeEvent::Decided { id, approved } => {
            by_person()?;
            let decide =
                "INSERT INTO approvals VALUES (?1, ?2, '', 'null', ?3) ON CONFLICT DO UPDATE SET approved = ?3";
            run(decide, params![id, task, approved])
        }
    }
}
