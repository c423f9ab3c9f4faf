//! A change as it is proposed, before any gate has seen it.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::error::{At, Result};
use crate::folder::{absolute, open_file};
use crate::text;

const NOTE: &str = "proposal.toml";
/// A folder may mirror much more than it changes, but it is not read without end.
const MOST_READ_FILES: usize = 10_000;
const MOST_READ_BYTES: u64 = 64 << 20;
/// What file managers leave behind.
const LITTER: [&str; 3] = [".DS_Store", "Thumbs.db", "desktop.ini"];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Draft {
    pub reason: String,
    /// Skills, rules and capabilities to remove, by their paths in the home.
    pub retire: Vec<PathBuf>,
    #[serde(skip)]
    pub files: BTreeMap<PathBuf, File>,
    /// Whether there was more than could be read.
    #[serde(skip)]
    pub is_vast: bool,
}

pub enum File {
    Plain {
        bytes: Vec<u8>,
        executable: bool,
    },
    /// A link, a pipe or a device.
    Special,
}

impl Draft {
    /// From a folder that mirrors the home.
    pub fn read(dir: &Path) -> Result<Self> {
        let dir = dir.read_dir().and_then(|_| absolute(dir)).input_at(dir)?;
        let note = text::optional(crate::folder::read_text(&dir.join(NOTE)));
        let mut draft: Self =
            toml::from_str(&note.input_at(dir.join(NOTE))?.unwrap_or_default()).input_at(dir.join(NOTE))?;
        draft.retire.iter_mut().for_each(|path| *path = path.strip_prefix(".").unwrap_or(path).components().collect());
        let mut room = MOST_READ_BYTES;
        for entry in walkdir::WalkDir::new(&dir).min_depth(1) {
            let entry = entry.input_at(&dir)?;
            let (path, found) = (entry.path(), entry.path().symlink_metadata().input_at(entry.path())?);
            if found.is_dir() || path == dir.join(NOTE) || LITTER.iter().any(|name| path.ends_with(name)) {
                continue;
            }
            draft.is_vast = draft.files.len() >= MOST_READ_FILES || found.len() > room;
            if draft.is_vast {
                break;
            }
            room -= found.len();
            let file = match found.is_file() {
                true => File::Plain {
                    bytes: open_file(path).and_then(|file| text::read_bytes(file, found.len())).input_at(path)?,
                    executable: found.permissions().mode() & 0o100 != 0,
                },
                false => File::Special,
            };
            draft.files.insert(path.strip_prefix(&dir).at(path)?.into(), file);
        }
        Ok(draft)
    }

    pub fn add(&mut self, path: impl Into<PathBuf>, text: &str) {
        let bytes = format!("{}\n", text.trim_end()).into_bytes();
        self.files.insert(path.into(), File::Plain { executable: bytes.starts_with(b"#!"), bytes });
    }
}
