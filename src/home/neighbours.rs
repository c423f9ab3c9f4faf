//! The directories of root tasks that lie outside the home, and so perhaps in another task's workspace.
//!
//! Whoever can write one could speak for its caller. They are listed in a plain file, as opening the index takes as long as a start.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::Home;
use crate::error::{At, Result};

const FILE: &str = "neighbours";
const MOST_READ: u64 = 256 << 10;

impl Home {
    pub fn add_neighbour(&self, dir: &Path) -> Result<()> {
        let append = || {
            File::options()
                .append(true)
                .create(true)
                .open(self.path.join(FILE))?
                .write_all(&[dir.as_os_str().as_encoded_bytes(), b"\0"].concat())
        };
        if dir.starts_with(&self.path) { Ok(()) } else { append().at(self.path.join(FILE)) }
    }

    /// The latest first.
    pub fn neighbours(&self) -> Vec<PathBuf> {
        let end = File::open(self.path.join(FILE))
            .and_then(|file| crate::text::read_end(file, MOST_READ))
            .unwrap_or_default();
        let mut seen = std::collections::HashSet::new();
        end.rsplit('\0').filter(|dir| dir.starts_with('/') && seen.insert(*dir)).map(Into::into).collect()
    }
}
