//! Tells whether two tasks have been at work in the same files at the same time.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use crate::error::{At, Result};
use crate::home::Home;
use crate::journal::Writer;
use crate::task::settings::Origin;

/// Held from a run's first change to its end. Its file names the workspace, and a task that meets it adds a zero byte.
#[derive(Default)]
pub struct Presence {
    file: Option<PathBuf>,
    has_met: bool,
}

impl Presence {
    pub(super) fn enter(home: &Home, Origin { id, workspace, .. }: &Origin, was_interrupted: bool) -> Result<Self> {
        let (folder, mut has_met) = (home.folder(super::PRESENT)?, was_interrupted);
        let file = folder.join(id);
        fs::write(&file, workspace.as_os_str().as_encoded_bytes()).at(&file)?;
        for other in crate::folder::entries(&folder).filter(|other| *other != file) {
            let named = fs::read_to_string(&other).unwrap_or_default();
            let theirs = Path::new(named.trim_end_matches('\0'));
            let is_alive =
                || Writer::is_held(&home.task_journal(&other.file_name().unwrap_or_default().to_string_lossy()));
            if !named.is_empty() && (theirs.starts_with(workspace) || workspace.starts_with(theirs)) && is_alive() {
                has_met = true;
                let _ = File::options().append(true).open(&other).and_then(|mut other| other.write_all(&[0]));
            }
        }
        Ok(Self { file: Some(file), has_met })
    }

    pub(super) fn is_shared(&self) -> bool {
        self.has_met || self.file.as_ref().is_some_and(|file| fs::read(file).is_ok_and(|bytes| bytes.ends_with(&[0])))
    }
}

impl Drop for Presence {
    fn drop(&mut self) {
        let _ = self.file.as_ref().map(fs::remove_file);
    }
}
