//! The files of a task directory.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::spec::Spec;
use super::status::Status;
use crate::error::{At, Error, Kind, Result};
use crate::folder::{Folder, open_file};
use crate::text::{self, INPUT_LIMIT, SETTINGS_LIMIT, optional};

pub const INPUT: &str = "input.txt";
pub const SPEC: &str = "task.json";
pub const OUTPUT: &str = "output.txt";
pub const RESULT: &str = "result.txt";
pub const STATUS: &str = "status.json";
pub const STOP: &str = "stop.txt";
const TOOL_OUTPUTS: &str = "tool-outputs";
/// All that eva may make in a task directory.
pub const WRITTEN: [&str; 8] = [INPUT, SPEC, OUTPUT, RESULT, STATUS, TOOL_OUTPUTS, "tasks", "work"];

/// Where the whole of a tool's output is kept when the model is shown less.
pub fn output_name(name: impl std::fmt::Display) -> String {
    format!("{TOOL_OUTPUTS}/{name}.txt")
}

/// Whether a task directory has more than the files through which eva and its caller speak.
pub fn holds_callers_files(dir: &Path) -> bool {
    crate::folder::entries(dir).any(|path| !is_evas(path.strip_prefix(dir).unwrap_or(&path)))
}

/// `inner` starts at a task directory.
pub fn is_evas(inner: &Path) -> bool {
    let name = inner.iter().next().unwrap_or_default().to_string_lossy();
    name.starts_with(".eva-")
        || [".ring", ".slurm"].contains(&&*name)
        || WRITTEN.into_iter().chain(super::mail::reserved_names()).any(|own| own == name)
}

pub fn is_task_dir(path: &Path) -> bool {
    [STATUS, INPUT, OUTPUT].iter().all(|name| path.join(name).exists())
}

/// A task directory that this process has locked.
pub struct TaskDir {
    pub path: PathBuf,
    pub folder: Folder,
    /// `output.txt`, and how long eva has made it.
    output: Option<(File, u64)>,
}

impl TaskDir {
    pub fn lock(path: &Path, create: bool) -> Result<Self> {
        let folder = if create { Folder::create(path) } else { Folder::open(path) };
        let folder = folder
            .input_at(path)
            .map_err(|error| error.hint("--task-dir takes a folder with an input.txt; --input TEXT makes both"))?;
        match fs2::FileExt::try_lock_exclusive(folder.handle()) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                let cause = format!("another process is running the task in {}", path.display());
                Err(Error::new(Kind::Busy, cause).hint("`eva wait` waits for it, and `eva stop` stops it"))
            }
            locked => locked.at(path).map(|()| Self { path: path.into(), folder, output: None }),
        }
    }

    pub fn read_text(&self, name: &str, limit: u64) -> Result<Option<String>> {
        let read = || optional(self.folder.read(name))?.map(|file| text::read(file, limit)).transpose();
        read().input_at(self.path.join(name))
    }

    pub fn input(&self) -> Result<String> {
        let text = self.read_text(INPUT, INPUT_LIMIT)?;
        let problem = if text.is_some() { "is empty" } else { "does not exist" };
        let input = text.filter(|text| !text.trim().is_empty()).ok_or(problem).input_at(self.path.join(INPUT));
        input.map_err(|error| error.hint("write the task into it, or pass --input TEXT"))
    }

    pub fn spec(&self) -> Result<Spec> {
        let text = self.read_text(SPEC, SETTINGS_LIMIT)?;
        // A failed export must not pass for a task without checks.
        if text.as_ref().is_some_and(|text| text.trim().is_empty()) {
            return Err("is empty; write {} into it, or remove it").input_at(self.path.join(SPEC));
        }
        text.map_or(Ok(Spec::default()), |text| text::parse_json(&text)).input_at(self.path.join(SPEC))
    }

    /// Whether a file that eva writes has exactly these bytes.
    pub fn holds(&self, name: &str, bytes: &[u8]) -> bool {
        self.folder
            .read(name)
            .and_then(|file| text::read_bytes(file, bytes.len() as u64))
            .is_ok_and(|found| found == bytes)
    }

    pub fn write(&self, name: &str, bytes: &[u8]) -> Result<File> {
        self.folder.replace(name, bytes, None).at(self.path.join(name))
    }

    pub fn remove(&self, name: &str) -> Result<bool> {
        self.folder.remove(name).at(self.path.join(name))
    }

    /// Makes a file and its name survive a loss of power.
    pub fn sync(&self, name: &str) -> Result<()> {
        self.folder
            .read(name)
            .and_then(|file| file.sync_data())
            .and_then(|()| self.folder.handle().sync_all())
            .at(&self.path)
    }

    /// Keeps a tool's output where the agent can read it.
    pub fn keep_output(&self, name: impl std::fmt::Display, text: &str) -> Result<PathBuf> {
        self.keep(self.path.join(output_name(name)), text.as_bytes())
    }

    /// The same for what is not text. It is named by its content.
    pub fn keep_file(&self, bytes: &[u8]) -> Result<PathBuf> {
        let name = output_name(hex::encode(&<sha2::Sha256 as sha2::Digest>::digest(bytes)[..6]));
        self.keep(self.path.join(name).with_extension(infer::get(bytes).map_or("bin", |kind| kind.extension())), bytes)
    }

    fn keep(&self, path: PathBuf, bytes: &[u8]) -> Result<PathBuf> {
        let name = path.file_name().unwrap_or_default();
        Folder::create(&self.path.join(TOOL_OUTPUTS)).and_then(|folder| folder.replace(name, bytes, None)).at(&path)?;
        Ok(path)
    }

    pub fn kept_output(&self, seq: u64) -> Option<String> {
        let file = open_file(&self.path.join(output_name(seq))).ok()?;
        text::read(file, SETTINGS_LIMIT).ok()
    }

    pub fn restart_account(&mut self, text: &str) -> Result<()> {
        self.output = Some((self.write(OUTPUT, text.as_bytes())?, text.len() as u64));
        Ok(())
    }

    pub fn add_to_account(&mut self, text: &str) -> Result<()> {
        let mut append = || -> io::Result<()> {
            let (mut file, length) = match self.output.take() {
                Some(open) => open,
                None => self
                    .folder
                    .append(OUTPUT)
                    .and_then(|file| Ok((file.metadata()?.len(), file)))
                    .map(|(length, file)| (file, length))?,
            };
            file.write_all(text.as_bytes())?;
            self.output = Some((file, length + text.len() as u64));
            Ok(())
        };
        append().at(self.path.join(OUTPUT))
    }

    pub fn account_ends_with(&self, ending: &str) -> bool {
        let mut found = vec![0; ending.len()];
        let mut read =
            |file: File| file.read_exact_at(&mut found, file.metadata()?.len().saturating_sub(ending.len() as u64));
        self.folder.read(OUTPUT).and_then(&mut read).is_ok() && found == ending.as_bytes()
    }

    /// Whether `output.txt` is still the file that eva writes, with nothing added.
    pub fn account_is_intact(&self) -> bool {
        let ours = self.output.as_ref().and_then(|(file, length)| Some((file.metadata().ok()?.ino(), *length)));
        ours.is_some() && ours == self.folder.stat(OUTPUT).map(|found| (found.st_ino, found.st_size as u64))
    }

    pub fn is_gone(&self) -> bool {
        self.folder.handle().metadata().is_ok_and(|found| found.nlink() == 0)
    }

    /// Takes the path back if a command has removed or replaced the directory. Says whether it had to.
    pub fn reclaim(&mut self) -> Result<bool> {
        let ours = self.folder.handle().metadata().at(&self.path)?.ino();
        match self.path.symlink_metadata() {
            Ok(found) if found.ino() == ours => return Ok(false),
            Ok(found) if !found.is_dir() => std::fs::remove_file(&self.path).at(&self.path)?,
            _ => {}
        }
        *self = Self::lock(&self.path, true)?;
        Ok(true)
    }
}

pub fn status_text(status: &Status) -> String {
    serde_json::to_string_pretty(status).unwrap_or_default() + "\n"
}

/// The id that a directory's `status.json` claims. Only the journal can confirm it.
pub fn claimed_id(folder: &Folder) -> Option<String> {
    let bytes = match optional(folder.read(STATUS)).transpose()? {
        Ok(file) => text::read_bytes(file, INPUT_LIMIT).unwrap_or_default(),
        Err(_) => Vec::new(),
    };
    let status: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
    Some(status["id"].as_str().filter(|id| crate::units::is_id(id)).unwrap_or("unknown").into())
}
