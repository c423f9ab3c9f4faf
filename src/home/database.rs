//! The home's SQLite database. It holds only indexes, so it can always be built again.

use std::fs::File;
use std::path::Path;

use rusqlite::{Connection, OpenFlags};

use super::Home;
use crate::error::{At, Result};
use crate::text::optional;

const VERSION: i64 = 3;
const SCHEMA: &str = "
    CREATE TABLE cursor (offset INTEGER NOT NULL, hash TEXT NOT NULL);
    CREATE TABLE tasks (id TEXT PRIMARY KEY, dir TEXT, state TEXT, time TEXT, parent TEXT, trigger TEXT, backstage INTEGER) WITHOUT ROWID;
    CREATE INDEX open_tasks ON tasks (state) WHERE state IN ('running', 'waiting');
    CREATE INDEX families ON tasks (parent, backstage);
    CREATE TABLE listing (id TEXT PRIMARY KEY, running INTEGER, line TEXT, json TEXT) WITHOUT ROWID;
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

/// SQLite's own waiting loses writes among hundreds of processes, and this does not.
pub fn lock(path: &Path) -> Result<File> {
    let lock = File::create(path).at(path)?;
    fs2::FileExt::lock_exclusive(&lock).at(path).map(|()| lock)
}

/// `None` if it is missing, damaged or of another version.
pub fn open_current(path: &Path, version: i64) -> Option<Connection> {
    let connection =
        Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX).ok()?;
    let is_current = connection.pragma_query_value(None, "user_version", |row| row.get(0)) == Ok(version);
    connection.pragma_update(None, "synchronous", "NORMAL").ok().filter(|()| is_current).map(|()| connection)
}

/// Starts an empty one in place of any that is not current.
pub fn open_or_create(path: &Path, (version, schema): (i64, &str), _lock: &File) -> Result<Connection> {
    if let Some(connection) = open_current(path, version) {
        return Ok(connection);
    }
    for ending in ["db", "db-wal", "db-shm"] {
        optional(std::fs::remove_file(path.with_extension(ending))).at(path)?;
    }
    let create = format!("PRAGMA journal_mode = WAL; BEGIN; {schema} PRAGMA user_version = {version}; COMMIT;");
    Connection::open(path).and_then(|connection| connection.execute_batch(&create)).at(path)?;
    open_current(path, version).ok_or("it cannot be opened").at(path)
}
