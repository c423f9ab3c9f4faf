//! The tables of `index.db`. It holds only what the home's journal does, so it can always be built again.

use std::fs::File;

use rusqlite::Connection;

use crate::error::Result;
use crate::home::Home;
use crate::home::database::{lock, open_or_create};

const VERSION: i64 = 4;
const SCHEMA: &str = "
    CREATE TABLE cursor (offset INTEGER NOT NULL, hash TEXT NOT NULL);
    CREATE TABLE tasks (id TEXT PRIMARY KEY, dir TEXT, state TEXT, time TEXT, parent TEXT, trigger TEXT, backstage INTEGER) WITHOUT ROWID;
    CREATE INDEX open_tasks ON tasks (state) WHERE state IN ('running', 'waiting');
    CREATE INDEX families ON tasks (parent, backstage);
    CREATE TABLE listing (id TEXT PRIMARY KEY, running INTEGER, line TEXT, json TEXT) WITHOUT ROWID;
    CREATE INDEX lines ON listing (id, running, line);
    CREATE TABLE feedback (task TEXT PRIMARY KEY, time TEXT, job TEXT, counts INTEGER, json TEXT) WITHOUT ROWID;
    CREATE INDEX endings ON feedback (time);
    CREATE INDEX jobs ON feedback (job, time);
    CREATE TABLE uses (task TEXT, name TEXT, done INTEGER, tokens INTEGER, usd REAL, PRIMARY KEY (task, name)) WITHOUT ROWID;
    CREATE TABLE skills (name TEXT PRIMARY KEY, uses INTEGER, done INTEGER, tokens INTEGER, usd REAL) WITHOUT ROWID;
    CREATE TABLE person (seen TEXT NOT NULL);
    INSERT INTO person VALUES ('');
    CREATE TABLE approvals (id TEXT PRIMARY KEY, task TEXT NOT NULL, dir TEXT NOT NULL, subject TEXT NOT NULL, approved INTEGER);
    CREATE INDEX open_approvals ON approvals (dir) WHERE approved IS NULL;";

/// An open database, with the lock that makes this process its only user.
pub struct Database {
    pub connection: Connection,
    _lock: File,
}

impl Database {
    pub fn open(home: &Home) -> Result<Self> {
        let lock = lock(&home.path.join("index.lock"))?;
        Ok(Self { connection: open_or_create(&home.path.join("index.db"), (VERSION, SCHEMA), &lock)?, _lock: lock })
    }

    /// For a long reading, which must not hold up the others.
    pub fn unlocked(self) -> Connection {
        let _ = self.connection.pragma_update(None, "mmap_size", 1i64 << 32);
        self.connection
    }
}
