//! Opens the home's SQLite databases, which are all caches.

use std::fs::File;
use std::path::Path;

use rusqlite::{Connection, OpenFlags};

use crate::error::{At, Result};
use crate::text::optional;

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

impl From<rusqlite::Error> for crate::error::Error {
    fn from(error: rusqlite::Error) -> Self {
        Self::fault(format!("the home's index: {error}"))
            .hint("index.db and search.db in the home can be deleted; eva builds them again")
    }
}
