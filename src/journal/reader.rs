//! Reads a journal, checking the chain as it goes.

use std::fs::File;
use std::io::{BufRead, BufReader, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::{FORMAT, Header, SEAL_LENGTH, link, unseal};
use crate::error::{At, Error, Result};

/// The place after a record, with that record's hash.
#[derive(Debug, Default, Clone, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Position {
    pub offset: u64,
    pub hash: String,
}

pub struct Reader {
    path: PathBuf,
    file: BufReader<File>,
    line: Vec<u8>,
    pub position: Position,
}

impl Reader {
    pub fn open(path: &Path) -> Result<Self> {
        let file = BufReader::with_capacity(64 << 10, File::open(path).at(path)?);
        Ok(Self { path: path.into(), file, line: Vec::new(), position: Position::default() })
    }

    /// Skips to a position from an earlier reading, and says whether the journal still has it.
    pub fn skip_to(&mut self, position: Position) -> Result<bool> {
        let mut seal = [0; SEAL_LENGTH];
        let start = position.offset.saturating_sub(SEAL_LENGTH as u64);
        let found = self.file.get_ref().read_exact_at(&mut seal, start).is_ok()
            && unseal(&seal).is_some_and(|(_, hash)| hash == position.hash);
        if found {
            self.file.seek(SeekFrom::Start(position.offset)).at(&self.path)?;
            self.position = position;
        }
        Ok(found)
    }

    /// The next whole record. After `None`, it can be asked again for what was added since.
    #[expect(clippy::should_implement_trait, reason = "the caller chooses each record's type")]
    pub fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        if self.position.offset == 0 {
            let Some(header) = self.line()? else { return Ok(None) };
            check_format(&self.path, header)?;
        }
        self.line()
    }

    fn line<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        self.line.clear();
        self.file.read_until(b'\n', &mut self.line).at(&self.path)?;
        if !self.line.ends_with(b"\n") {
            self.file.seek(SeekFrom::Start(self.position.offset)).at(&self.path)?;
            return Ok(None);
        }
        let place = |problem| format!("the record at byte {} {problem}", self.position.offset);
        let sound = unseal(&self.line).filter(|(members, hash)| link(&self.position.hash, members) == *hash);
        let (_, hash) = sound.ok_or_else(|| place("was changed, or one before it was removed".into())).at(&self.path)?;
        let record = serde_json::from_slice(&self.line).map_err(|error| place(format!("cannot be read: {error}")));
        let record = record.at(&self.path)?;
        self.position = Position { offset: self.position.offset + self.line.len() as u64, hash: hash.into() };
        Ok(Some(record))
    }
}

pub(super) fn check_format(path: &Path, header: Header) -> Result<()> {
    if header.format > FORMAT {
        let cause = format!("{} has format {}, from a newer eva", path.display(), header.format);
        return Err(Error::usage(cause).hint("upgrade eva"));
    }
    Ok(())
}
