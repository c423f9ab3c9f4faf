//! The home's SQLite database. It holds only indexes, so it can always be built again.

use std::fs::File;
use std::path::Path;

use rusqlite::{Connection, OpenFlags};

use super::Home;
use crate::error::{At, Result};
use crate::text::optional;

const VERSION: i64 = 2;
const SCHEMA: &str = "
    CREATE TABLE cursor (offset INTEGER NOT NULL, hash TEXT NOT NULL);
    CREATE TABLE tasks (id TEXT PRIMARY KEY, dir TEXT NOT NULL, status TEXT NOT NULL, personal_run INTEGER NOT NULL) WITHOUT ROWID;
    CREATE INDEX personal_runs ON tasks (id) WHERE personal_run;
    CREATE TABLE person (seen TEXT NOT NULL);
    INSERT INTO person VALUES ('');
    CREATE TABLE approvals (id TEXT PRIMARY KEY, task TEXT NOT NULL, dir TEXT NOT NULL, subject TEXT NOT NULL, approved INTEGER);
    CREATE INDEX open_approvals ON approvals (dir) WHERE approved IS NULL;
";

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
