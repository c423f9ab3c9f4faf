//! What makes a home that of one job on a cluster. It lasts as long as the job, and answers to the parent's.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{At, Result};

const FILE: &str = "outpost.json";

#[derive(Serialize, Deserialize)]
pub struct Outpost {
    /// The parent's home, which may be mounted here too, and the homes and scripts of other jobs.
    pub closed: Vec<PathBuf>,
    /// The job's folder, through which journals go back, and the key that seals what is in it.
    pub relay: PathBuf,
    pub key: String,
    /// The id and the text of each constraint that a person has set.
    pub pinned: Vec<(String, String)>,
}

impl Outpost {
    pub(super) fn read(home: &Path) -> Result<Option<Self>> {
        let bytes = crate::text::optional(std::fs::read(home.join(FILE))).at(home.join(FILE))?;
        bytes.map(|bytes| serde_json::from_slice(&bytes).at(home.join(FILE))).transpose()
    }

    pub fn write(&self, home: &Path) -> Result<()> {
        std::fs::write(home.join(FILE), serde_json::json!(self).to_string()).at(home)
    }
}
