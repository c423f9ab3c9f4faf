//! `search.db`: the one index of all that can be searched. It is built from files and journals, and can be deleted.
//!
//! Entries stand on shelves, such as one project's facts. A shelf is a range of row ids, which FTS5
//! can keep to without reading the rest.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;

use rusqlite::{Connection, OptionalExtension, params};

use super::words;
use crate::error::{At, Result};
use crate::home::Home;
use crate::home::database;

const VERSION: i64 = 1;
const SCHEMA: &str = "
    CREATE TABLE shelves (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, stamp TEXT NOT NULL);
    CREATE TABLE sources (shelf INTEGER, name TEXT, stamp TEXT NOT NULL, first INTEGER NOT NULL, count INTEGER NOT NULL,
        PRIMARY KEY (shelf, name)) WITHOUT ROWID;
    CREATE TABLE entries (id INTEGER PRIMARY KEY, source TEXT NOT NULL, line INTEGER NOT NULL, title TEXT NOT NULL, text TEXT NOT NULL);
    CREATE VIRTUAL TABLE words USING fts5(title, text, content='', contentless_delete=1, tokenize='porter unicode61 remove_diacritics 2');
";
/// Scoring takes time for each entry, so a search scores about this many at most: those with its rarer words.
const MOST_SCORED: i64 = 1500;

pub struct Index {
    pub(super) connection: Connection,
    lock: PathBuf,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shelf(i64);

#[derive(Debug, Default, Clone)]
pub struct Entry {
    /// The file, fact or task that it is from, and where in that it starts.
    pub source: String,
    pub line: u32,
    pub title: String,
    pub text: String,
}

#[derive(Debug)]
pub struct Hit {
    pub entry: Entry,
    /// Higher is better.
    pub score: f64,
}

impl Shelf {
    fn range(self) -> (i64, i64) {
        (self.0 << 32, (self.0 << 32) + i64::from(u32::MAX))
    }
}

impl Index {
    /// Readers take no lock, so none waits for a writer.
    pub fn open(home: &Home) -> Result<Self> {
        let (path, lock) = (home.path.join("search.db"), home.path.join("search.lock"));
        let connection = match database::open_current(&path, VERSION) {
            Some(connection) => connection,
            None => database::open_or_create(&path, (VERSION, SCHEMA), &database::lock(&lock)?)?,
        };
        Ok(Self { connection, lock })
    }

    /// Makes changes as the only writer, all or none.
    pub fn write<T>(&self, change: impl FnOnce(&Writing) -> Result<T>) -> Result<T> {
        let _lock: File = database::lock(&self.lock)?;
        let transaction =
            rusqlite::Transaction::new_unchecked(&self.connection, rusqlite::TransactionBehavior::Immediate)?;
        let outcome = change(&Writing(self))?;
        transaction.commit().at("search.db").map(|()| outcome)
    }

    /// A shelf, with the stamp of what it was last brought in line with.
    pub fn shelf(&self, name: &str) -> Result<Option<(Shelf, String)>> {
        let mut query = self.connection.prepare_cached("SELECT id, stamp FROM shelves WHERE name = ?")?;
        Ok(query.query_row([name], |row| Ok((Shelf(row.get(0)?), row.get(1)?))).optional()?)
    }

    /// The stamp of each source on a shelf.
    pub fn stamps(&self, shelf: Shelf) -> Result<HashMap<String, String>> {
        let mut query = self.connection.prepare_cached("SELECT name, stamp FROM sources WHERE shelf = ?")?;
        Ok(query.query_map([shelf.0], |row| row.try_into())?.collect::<Result<_, _>>()?)
    }

    fn entry(&self, id: i64) -> Result<Option<Entry>> {
        let mut query = self.connection.prepare_cached("SELECT source, line, title, text FROM entries WHERE id = ?")?;
        let read =
            |row: &rusqlite::Row| row.try_into().map(|(source, line, title, text)| Entry { source, line, title, text });
        Ok(query.query_row([id], read).optional()?)
    }

    /// The entries that best answer a plain question, by its words.
    pub fn search(&self, shelf: Shelf, question: &str, most: usize) -> Result<Vec<Hit>> {
        let (first, last) = shelf.range();
        let within = "FROM words WHERE words MATCH ?1 AND rowid BETWEEN ?2 AND ?3";
        let mut count =
            self.connection.prepare_cached(&format!("SELECT count(*) FROM (SELECT 1 {within} LIMIT ?4)"))?;
        let counted = |term: String| {
            Ok((count.query_row(params![term, first, last, MOST_SCORED + 1], |row| row.get::<_, i64>(0))?, term))
        };
        let mut terms = words::terms(question).into_iter().map(counted).collect::<Result<Vec<_>>>()?;
        terms.retain(|(count, _)| *count > 0);
        terms.sort();
        let mut sum = 0;
        let rare = terms.iter().take_while(|(count, _)| (sum += count, sum <= MOST_SCORED).1).count();
        let join = |terms: &[(i64, String)], by| terms.iter().map(|(_, term)| &**term).collect::<Vec<_>>().join(by);
        let queries = match terms.split_at(rare) {
            ([], []) => Vec::new(),
            (rare, []) => vec![join(rare, " OR ")],
            ([], common) => vec![join(common, " AND "), join(common, " OR ")],
            // Naming the rare ones twice lets an entry match without a common one.
            (rare, _) => vec![format!("({}) AND ({})", join(rare, " OR "), join(&terms, " OR "))],
        };
        let scored = format!("SELECT rowid, -bm25(words, 2.0, 1.0) AS score {within} ORDER BY rowid DESC LIMIT ?4");
        let mut best = self
            .connection
            .prepare_cached(&format!("SELECT * FROM ({scored}) ORDER BY score DESC, rowid DESC LIMIT ?5"))?;
        let mut hits = Vec::new();
        for query in queries {
            let found = best
                .query_map(params![query, first, last, MOST_SCORED, most as i64], |row| <(i64, f64)>::try_from(row))?;
            for (id, score) in found.collect::<Result<Vec<_>, _>>()? {
                hits.extend(self.entry(id)?.map(|entry| Hit { entry, score }));
            }
            if !hits.is_empty() {
                break;
            }
        }
        Ok(hits)
    }
}

pub struct Writing<'a>(&'a Index);

impl std::ops::Deref for Writing<'_> {
    type Target = Index;

    fn deref(&self) -> &Index {
        self.0
    }
}

impl Writing<'_> {
    /// Makes the shelf if it is missing.
    pub fn stamp_shelf(&self, name: &str, stamp: &str) -> Result<Shelf> {
        let upsert =
            "INSERT INTO shelves (name, stamp) VALUES (?1, ?2) ON CONFLICT DO UPDATE SET stamp = ?2 RETURNING id";
        Ok(Shelf(self.connection.prepare_cached(upsert)?.query_row([name, stamp], |row| row.get(0))?))
    }

    pub fn remove(&self, shelf: Shelf, source: &str) -> Result<()> {
        let mut take = self
            .connection
            .prepare_cached("DELETE FROM sources WHERE shelf = ? AND name = ? RETURNING first, count")?;
        let (first, count): (i64, i64) =
            take.query_row(params![shelf.0, source], |row| row.try_into()).optional()?.unwrap_or_default();
        for id in first..first + count {
            for statement in ["DELETE FROM entries WHERE id = ?", "DELETE FROM words WHERE rowid = ?"] {
                self.connection.prepare_cached(statement)?.execute([id])?;
            }
        }
        Ok(())
    }

    /// Replaces all the entries of a source.
    pub fn put(&self, shelf: Shelf, source: &str, stamp: &str, entries: &[Entry]) -> Result<()> {
        self.remove(shelf, source)?;
        let (start, end) = shelf.range();
        let mut last = self.connection.prepare_cached("SELECT max(id) FROM entries WHERE id BETWEEN ? AND ?")?;
        let first = last.query_row([start, end], |row| row.get::<_, Option<i64>>(0))?.map_or(start, |last| last + 1);
        let mut add = self.connection.prepare_cached("INSERT INTO sources VALUES (?, ?, ?, ?, ?)")?;
        add.execute(params![shelf.0, source, stamp, first, entries.len() as i64])?;
        for (id, Entry { line, title, text, .. }) in (first..).zip(entries) {
            self.connection
                .prepare_cached("INSERT INTO entries VALUES (?, ?, ?, ?, ?)")?
                .execute(params![id, source, line, title, text])?;
            let mut index =
                self.connection.prepare_cached("INSERT INTO words (rowid, title, text) VALUES (?, ?, ?)")?;
            index.execute(params![id, words::spaced(title), words::spaced(text)])?;
        }
        Ok(())
    }
}
