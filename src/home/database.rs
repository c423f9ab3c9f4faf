//! The home's SQLite database. It holds only indexes, so it can always be built again.

use std::fs::File;

use rusqlite::Connection;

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
    /// Opens the database, or starts an empty one in place of one that is damaged or of another version.
    pub fn open(home: &Home) -> Result<Self> {
        let (path, lock_path) = (home.path.join("index.db"), home.path.join("index.lock"));
        let lock = File::create(&lock_path).at(&lock_path)?;
        fs2::FileExt::lock_exclusive(&lock).at(&lock_path)?;
        let mut connection = Connection::open(&path).at(&path)?;
        if connection.pragma_query_value(None, "user_version", |row| row.get(0)) != Ok(VERSION) {
            drop(connection);
            for suffix in ["", "-wal", "-shm"] {
                optional(std::fs::remove_file(home.path.join(format!("index.db{suffix}")))).at(&path)?;
            }
            connection = Connection::open(&path).at(&path)?;
            let create = format!("PRAGMA journal_mode = WAL; BEGIN; {SCHEMA} PRAGMA user_version = {VERSION}; COMMIT;");
            connection.execute_batch(&create).at(&path)?;
        }
        connection.pragma_update(None, "synchronous", "NORMAL").at(&path)?;
        Ok(Self { connection, _lock: lock })
    }
}
