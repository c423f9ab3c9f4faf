//! Appends to a journal, as its only writer.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::reader::check_format;
use super::{FORMAT, HASH_KEY, LINE_END, Position, SEAL_LENGTH, link, unseal};
use crate::error::{At, Result};

pub struct Writer {
    path: PathBuf,
    file: File,
    pub end: Position,
    unsynced: bool,
    /// The file's name is not yet known to be on disk.
    fresh: bool,
}

impl Writer {
    /// Waits for the journal's lock, which lasts as long as this value.
    pub fn open(path: &Path) -> Result<Self> {
        let file = create(path)?;
        fs2::FileExt::lock_exclusive(&file).at(path)?;
        Self::take(path, file)
    }

    /// `None` if another process has the journal, or has just put another in its place.
    pub fn try_open(path: &Path) -> Result<Option<Self>> {
        let file = create(path)?;
        let ours = Self::try_lock(&file) && file.metadata().at(path)?.nlink() > 0;
        ours.then(|| Self::take(path, file)).transpose()
    }

    /// For any file that `is_held` is asked about, which takes the lock for a moment.
    pub fn try_lock(file: &File) -> bool {
        [0, 2, 20].into_iter().any(|pause| {
            std::thread::sleep(Duration::from_millis(pause));
            fs2::FileExt::try_lock_exclusive(file).is_ok()
        })
    }

    /// Puts a journal of this one record in the place of the whole, all or nothing.
    pub fn restart(&mut self, object: String) -> Result<()> {
        let draft = self.path.with_extension("new");
        crate::text::optional(std::fs::remove_file(&draft)).at(&draft)?;
        let mut new = Self::open(&draft)?;
        new.append(object)?;
        new.file.sync_data().and_then(|()| std::fs::rename(&draft, &self.path)).at(&draft)?;
        *self = Self { path: self.path.clone(), ..new };
        Ok(())
    }

    fn take(path: &Path, file: File) -> Result<Self> {
        let length = file.metadata().at(path)?.len();
        let offset = end_of_last_line(&file, length).at(path)?;
        let mut writer = Self { path: path.into(), file, end: Position::default(), unsynced: true, fresh: false };
        if offset > 0 {
            writer.end = Position { offset, hash: writer.check_ends(offset)? };
        }
        if offset < length {
            writer.file.set_len(offset).at(path)?;
        }
        if offset == 0 {
            writer.fresh = true;
            writer.append(format!("{{\"format\":{FORMAT}}}"))?;
        }
        Ok(writer)
    }

    /// Checks the format, and gives the last hash.
    fn check_ends(&self, end: u64) -> Result<String> {
        let (mut first, mut seal) = ([0; 256], [0; SEAL_LENGTH]);
        self.file.read_at(&mut first, 0).at(&self.path)?;
        let header = first.split(|&byte| byte == b'\n').next().unwrap_or_default();
        check_format(&self.path, serde_json::from_slice(header).at(&self.path)?)?;
        self.file.read_exact_at(&mut seal, end.saturating_sub(SEAL_LENGTH as u64)).at(&self.path)?;
        unseal(&seal).map(|(_, hash)| hash.into()).ok_or("the last record is damaged").at(&self.path)
    }

    /// Whether a living process has this journal open for writing.
    pub fn is_held(path: &Path) -> bool {
        File::open(path).is_ok_and(|file| fs2::FileExt::try_lock_shared(&file).is_err())
    }

    /// Appends a JSON object that has members and is on one line. A failure leaves the journal as it was.
    pub fn append(&mut self, object: String) -> Result<()> {
        let mut line = object.into_bytes();
        line.pop();
        let hash = link(&self.end.hash, &line);
        line.extend([HASH_KEY, hash.as_bytes(), LINE_END].concat());
        self.file.write_all(&line).inspect_err(|_| drop(self.file.set_len(self.end.offset))).at(&self.path)?;
        self.end = Position { offset: self.end.offset + line.len() as u64, hash };
        self.unsynced = true;
        Ok(())
    }

    /// Appends a whole line of another copy of this journal, if it is the one that follows.
    pub fn adopt(&mut self, line: &str) -> Result<()> {
        let follows = unseal(line.as_bytes()).filter(|(members, hash)| link(&self.end.hash, members) == *hash);
        let (members, _) = follows.ok_or("was sent a record that does not follow its last").at(&self.path)?;
        self.append(format!("{}}}", &line[..members.len()]))
    }

    /// Its lines from this place on.
    pub fn text_from(&self, offset: u64) -> Result<String> {
        let mut bytes = vec![0; (self.end.offset - offset) as usize];
        self.file.read_exact_at(&mut bytes, offset).at(&self.path)?;
        String::from_utf8(bytes).at(&self.path)
    }

    pub fn is_fresh(&self) -> bool {
        self.fresh
    }

    /// Returns once all that was appended would survive a loss of power.
    pub fn sync(&mut self) -> Result<()> {
        if self.unsynced {
            self.file.sync_data().at(&self.path)?;
        }
        if let Some(folder) = self.path.parent().filter(|_| self.fresh) {
            File::open(folder).and_then(|folder| folder.sync_all()).at(folder)?;
        }
        (self.unsynced, self.fresh) = (false, false);
        Ok(())
    }

    /// Syncs after letting the next writer in, so that many writers share one flush.
    pub fn release_and_sync(mut self) -> Result<()> {
        fs2::FileExt::unlock(&self.file).at(&self.path)?;
        self.sync()
    }
}

fn create(path: &Path) -> Result<File> {
    File::options().read(true).append(true).create(true).mode(0o600).open(path).at(path)
}

fn end_of_last_line(file: &File, mut end: u64) -> io::Result<u64> {
    let mut block = [0; 1024];
    while end > 0 {
        let start = end.saturating_sub(block.len() as u64);
        let block = &mut block[..(end - start) as usize];
        file.read_exact_at(block, start)?;
        if let Some(at) = memchr::memrchr(b'\n', block) {
            return Ok(start + at as u64 + 1);
        }
        end = start;
    }
    Ok(0)
}
