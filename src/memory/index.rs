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

const VERSION: i64 = 2;
const SCHEMA: &str = "
    CREATE TABLE shelves (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, stamp TEXT NOT NULL);
    CREATE TABLE sources (shelf INTEGER, name TEXT, stamp TEXT NOT NULL, first INTEGER NOT NULL, count INTEGER NOT NULL,
        PRIMARY KEY (shelf, name)) WITHOUT ROWID;
    CREATE TABLE entries (id INTEGER PRIMARY KEY, source TEXT NOT NULL, line INTEGER NOT NULL, title TEXT NOT NULL, text TEXT NOT NULL);
    CREATE VIRTUAL TABLE words USING fts5(title, text, content='', contentless_delete=1, tokenize='porter unicode61 remove_diacritics 2');
    INSERT INTO words (words, rank) VALUES ('hashsize', 33554432);
    CREATE TABLE vectors (id INTEGER PRIMARY KEY, model TEXT NOT NULL, numbers BLOB NOT NULL);
    CREATE TABLE facts (id TEXT NOT NULL UNIQUE, shelf INTEGER, state TEXT, pinned INTEGER, expires TEXT, normal TEXT, subject TEXT, text TEXT, json TEXT);
    CREATE INDEX same_facts ON facts (shelf, normal);
    CREATE INDEX alike_facts ON facts (shelf, subject);
    CREATE INDEX pinned_facts ON facts (shelf) WHERE pinned;
    CREATE INDEX proposed_facts ON facts (id) WHERE state = 'proposed';
    CREATE INDEX expiring_facts ON facts (expires) WHERE state = 'active' AND expires IS NOT NULL;
    CREATE TABLE conflicts (one TEXT, other TEXT, PRIMARY KEY (one, other)) WITHOUT ROWID;
";
const EMBEDDED: &str = "ltrim(title || char(10) || text, char(10))";

/// What a search by words may spend. Scoring takes time for each entry, and for each use of a term anywhere.
#[derive(Clone, Copy)]
pub struct Limits {
    /// It scores about this many entries: those with its rarer words. A word that more have is a common one.
    pub scored: i64,
    /// So many of the rarest terms count.
    pub terms: usize,
}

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
    pub shelf: Shelf,
    pub entry: Entry,
    /// Higher is better.
    pub score: f64,
    /// The cosine of its vector and the question's, or 0 without them.
    pub likeness: f64,
}

impl rusqlite::ToSql for Shelf {
    fn to_sql(&self, to: rusqlite::types::Assign) -> rusqlite::Result<()> {
        self.0.to_sql(to)
    }
}

impl Shelf {
    pub(super) fn of(entry: i64) -> Self {
        Self(entry >> 32)
    }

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
        connection.set_prepared_statement_cache_capacity(64);
        Ok(Self { connection, lock })
    }

    /// Empties it, even if it is damaged.
    pub fn discard(home: &Home) -> Result<()> {
        if Self::open(home).and_then(|index| index.write(|index| index.clear())).is_ok() {
            return Ok(());
        }
        let _lock = database::lock(&home.path.join("search.lock"))?;
        std::fs::remove_file(home.path.join("search.db")).at("search.db")
    }

    /// Makes changes as the only writer, all or none.
    pub fn write<T>(&self, change: impl FnOnce(&Writing) -> Result<T>) -> Result<T> {
        let _lock: File = database::lock(&self.lock)?;
        let transaction =
            rusqlite::Transaction::new_unchecked(&self.connection, rusqlite::TransactionBehavior::Immediate)?;
        let outcome = change(&Writing(self))?;
        transaction.commit().at("search.db").map(|()| outcome)
    }

    /// Whether a change would have to wait.
    pub fn is_busy(&self) -> bool {
        File::create(&self.lock).is_ok_and(|lock| fs2::FileExt::try_lock_exclusive(&lock).is_err())
    }

    /// A shelf, with the stamp of what it was last brought in line with.
    pub fn shelf(&self, name: &str) -> Result<Option<(Shelf, String)>> {
        let mut query = self.connection.prepare_cached("SELECT id, stamp FROM shelves WHERE name = ?")?;
        Ok(query.query_row([name], |row| Ok((Shelf(row.get(0)?), row.get(1)?))).optional()?)
    }

    /// The stamp of each source on a shelf.
    pub fn stamps(&self, shelf: Shelf) -> Result<HashMap<String, String>> {
        let mut stamps = HashMap::new();
        self.each_stamp(shelf, |source, stamp| drop(stamps.insert(source.into(), stamp.into()))).map(|()| stamps)
    }

    pub(super) fn entry(&self, id: i64) -> Result<Option<Entry>> {
        let mut query = self.connection.prepare_cached("SELECT source, line, title, text FROM entries WHERE id = ?")?;
        let read =
            |row: &rusqlite::Row| row.try_into().map(|(source, line, title, text)| Entry { source, line, title, text });
        Ok(query.query_row([id], read).optional()?)
    }

    /// The entries that best fit a question's terms, with their scores.
    pub(super) fn by_words(
        &self,
        shelf: Shelf,
        terms: &[String],
        most: usize,
        limits: Limits,
    ) -> Result<Vec<(i64, f64)>> {
        let (first, last) = shelf.range();
        let within = "FROM words WHERE words MATCH ?1 AND rowid BETWEEN ?2 AND ?3";
        let mut count =
            self.connection.prepare_cached(&format!("SELECT count(*) FROM (SELECT 1 {within} LIMIT ?4)"))?;
        let counted = |term: String| {
            Ok((count.query_row(params![term, first, last, limits.scored + 1], |row| row.get::<_, i64>(0))?, term))
        };
        let mut terms = terms.iter().cloned().map(counted).collect::<Result<Vec<_>>>()?;
        terms.retain(|(count, _)| *count > 0);
        terms.sort();
        // A common word says little beside three that are not.
        let telling = terms.iter().filter(|(count, _)| *count <= limits.scored).count();
        terms.truncate(if telling >= 3 { telling } else { 4 }.min(limits.terms));
        let mut sum = 0;
        let rare = terms.iter().take_while(|(count, _)| (sum += count, sum <= limits.scored).1).count();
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
        for query in queries {
            let found =
                best.query_map(params![query, first, last, limits.scored, most as i64], |row| row.try_into())?;
            if let found @ [_, ..] = &found.collect::<Result<Vec<_>, _>>()?[..] {
                return Ok(found.into());
            }
        }
        Ok(Vec::new())
    }

    /// Every entry that has a vector, with how alike it is to this one.
    pub(super) fn by_vector(&self, shelf: Shelf, model: &str, vector: &[i8]) -> Result<Vec<(i64, f64)>> {
        let (first, last) = shelf.range();
        let mut query =
            self.connection.prepare_cached("SELECT id, numbers FROM vectors WHERE id BETWEEN ? AND ? AND model = ?")?;
        let length = f64::from(vector.iter().map(|number| i32::from(*number).pow(2)).sum::<i32>()).sqrt();
        let likeness = |row: &rusqlite::Row| {
            let pairs = row
                .get_ref(1)?
                .as_blob()?
                .iter()
                .zip(vector)
                .map(|(theirs, ours)| (i32::from(theirs.cast_signed()), i32::from(*ours)));
            let (product, square) = pairs
                .fold((0, 0), |(product, square), (theirs, ours)| (product + theirs * ours, square + theirs * theirs));
            Ok((row.get(0)?, f64::from(product) / (length * f64::from(square).sqrt()).max(1.0)))
        };
        Ok(query.query_map(params![first, last, model], likeness)?.collect::<Result<_, _>>()?)
    }

    /// The texts of the newest entries before this one that have no vector from this model.
    pub(super) fn without_vector(
        &self,
        shelf: Shelf,
        model: &str,
        before: i64,
        most: usize,
    ) -> Result<Vec<(i64, String)>> {
        let lacks = "NOT EXISTS (SELECT 1 FROM vectors WHERE vectors.id = entries.id AND model = ?)";
        let query =
            format!("SELECT id, {EMBEDDED} FROM entries WHERE id BETWEEN ? AND ? AND {lacks} ORDER BY id DESC LIMIT ?");
        let ((first, last), mut query) = (shelf.range(), self.connection.prepare_cached(&query)?);
        Ok(query
            .query_map(params![first, last.min(before - 1), model, most as i64], |row| row.try_into())?
            .collect::<Result<_, _>>()?)
    }

    pub fn has_entries(&self, shelf: Shelf) -> bool {
        self.connection.query_row("SELECT 1 FROM entries WHERE id BETWEEN ? AND ?", shelf.range(), |_| Ok(())).is_ok()
    }

    pub fn has_more_sources(&self, shelf: Shelf, than: usize) -> Result<bool> {
        Ok(self
            .connection
            .prepare_cached("SELECT 1 FROM sources WHERE shelf = ? LIMIT 1 OFFSET ?")?
            .exists(params![shelf, than as i64])?)
    }

    /// Its sources that have entries, and those entries.
    pub fn size(&self, shelf: Shelf) -> Result<(i64, i64)> {
        let count = "SELECT count(*), coalesce(sum(count), 0) FROM sources WHERE shelf = ? AND count > 0";
        Ok(self.connection.query_row(count, [shelf], |row| row.try_into())?)
    }

    /// Those whose names start so.
    pub fn shelves_from(&self, start: &str) -> Result<Vec<(Shelf, String)>> {
        let mut query = self.connection.prepare_cached(
            "SELECT id, name FROM shelves WHERE name >= ?1 AND name < ?1 || char(1114111) ORDER BY name",
        )?;
        Ok(query.query_map([start], |row| Ok((Shelf(row.get(0)?), row.get(1)?)))?.collect::<Result<_, _>>()?)
    }

    pub fn stamp(&self, shelf: Shelf, source: &str) -> Result<Option<String>> {
        let mut query = self.connection.prepare_cached("SELECT stamp FROM sources WHERE shelf = ? AND name = ?")?;
        Ok(query.query_row(params![shelf, source], |row| row.get(0)).optional()?)
    }

    pub fn each_stamp(&self, shelf: Shelf, mut visit: impl FnMut(&str, &str)) -> Result<()> {
        let mut query = self.connection.prepare_cached("SELECT name, stamp FROM sources WHERE shelf = ?")?;
        let visited = query.query_map([shelf], |row| {
            visit(row.get_ref(0)?.as_str()?, row.get_ref(1)?.as_str()?);
            Ok(())
        })?;
        Ok(visited.collect::<Result<_, _>>()?)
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

    pub fn shelf_or_new(&self, name: &str) -> Result<Shelf> {
        self.shelf(name)?.map_or_else(|| self.stamp_shelf(name, ""), |(shelf, _)| Ok(shelf))
    }

    pub fn remove_shelf(&self, name: &str) -> Result<()> {
        let Some((shelf, _)) = self.shelf(name)? else { return Ok(()) };
        self.stamps(shelf)?.keys().try_for_each(|source| self.remove(shelf, source))?;
        Ok(self.connection.execute("DELETE FROM shelves WHERE id = ?", [shelf]).map(drop)?)
    }

    pub fn clear(&self) -> Result<()> {
        let tables = ["shelves", "sources", "entries", "vectors", "facts", "conflicts"]
            .map(|table| format!("DELETE FROM {table};"));
        Ok(self
            .connection
            .execute_batch(&format!("{} INSERT INTO words (words) VALUES ('delete-all')", tables.concat()))?)
    }

    /// The entry may have been replaced while its vector was on its way.
    pub(super) fn put_vector(&self, (id, text): &(i64, String), model: &str, vector: &[i8]) -> Result<()> {
        let put =
            format!("INSERT OR REPLACE INTO vectors SELECT id, ?, ? FROM entries WHERE id = ? AND {EMBEDDED} = ?");
        let numbers: Vec<_> = vector.iter().map(|number| number.cast_unsigned()).collect();
        Ok(self.connection.prepare_cached(&put)?.execute(params![model, numbers, id, text]).map(drop)?)
    }

    pub fn remove(&self, shelf: Shelf, source: &str) -> Result<()> {
        // `RETURNING` would make FTS5 write out all that it has gathered.
        let mut find =
            self.connection.prepare_cached("SELECT first, count FROM sources WHERE shelf = ? AND name = ?")?;
        let found = find.query_row(params![shelf, source], |row| <(i64, i64)>::try_from(row)).optional()?;
        let Some((first, count)) = found else { return Ok(()) };
        self.connection
            .prepare_cached("DELETE FROM sources WHERE shelf = ? AND name = ?")?
            .execute(params![shelf, source])?;
        for id in first..first + count {
            for statement in [
                "DELETE FROM entries WHERE id = ?",
                "DELETE FROM vectors WHERE id = ?",
                "DELETE FROM words WHERE rowid = ?",
            ] {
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
            index.execute(params![id, words::spaced(&words::unfolded(title)), words::spaced(text)])?;
        }
        Ok(())
    }
}
