//! A log on a shared file system: a folder of files named 0, 1, 2 and so on, each sealed with a key.
//!
//! Writers take the next number with `link`, which is atomic on NFS too, and need no lock. An empty file is a fence:
//! whatever was appended comes before it, and nothing can be appended after it.

use std::io;
use std::path::PathBuf;

use hmac::{Hmac, KeyInit, Mac};
use rustix::fs::{AtFlags, linkat};
use rustix::io::Errno;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{At, Result};
use crate::folder::Folder;
use crate::text::{optional, read_bytes};

const MOST_BYTES: u64 = 1 << 30;

/// Agents may be able to write the folder, and do not have the key.
#[derive(Clone)]
pub struct Relay {
    pub folder: PathBuf,
    key: String,
    /// The first number that is not known to be taken.
    pub next: u64,
}

pub enum Next<T> {
    Entry(T),
    Fence,
    Nothing,
}

pub fn derive_key(key: &str, purpose: &str) -> String {
    hex::encode(mac(key, purpose, b"").finalize().into_bytes())
}

fn mac(key: &str, name: &str, bytes: &[u8]) -> Hmac<sha2::Sha256> {
    let mac = Hmac::new_from_slice(key.as_bytes()).expect("HMAC takes a key of any length");
    mac.chain_update(name).chain_update([0]).chain_update(bytes)
}

impl Relay {
    pub fn new(folder: PathBuf, key: &str) -> Self {
        Self { folder, key: key.into(), next: 0 }
    }

    /// The seal covers the path, so no file can stand in for another.
    fn mac(&self, name: &str, bytes: &[u8]) -> Hmac<sha2::Sha256> {
        mac(&self.key, &self.folder.join(name).to_string_lossy(), bytes)
    }

    fn seal(&self, name: &str, value: &impl Serialize) -> io::Result<Vec<u8>> {
        let bytes = serde_json::to_vec(value)?;
        Ok([&self.mac(name, &bytes).finalize().into_bytes()[..], &bytes].concat())
    }

    /// A sealed file beside the log.
    pub fn put(&self, name: &str, value: &impl Serialize) -> Result<()> {
        let write = || Folder::open(&self.folder)?.replace(name, &self.seal(name, value)?, None)?.sync_data();
        write().at(self.folder.join(name))
    }

    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<Next<T>> {
        // Opening the folder anew makes NFS forget that a name was missing.
        let file = Folder::open(&self.folder).and_then(|folder| optional(folder.read(name)));
        let bytes = file.and_then(|file| file.map(|file| read_bytes(file, MOST_BYTES)).transpose());
        let read = match bytes.at(self.folder.join(name))?.as_deref().map(<[u8]>::split_first_chunk::<32>) {
            None => Ok(Next::Nothing),
            Some(None) => Ok(Next::Fence),
            Some(Some((seal, bytes))) if self.mac(name, bytes).verify_slice(seal).is_ok() => {
                serde_json::from_slice(bytes).map(Next::Entry).map_err(|error| error.to_string())
            }
            Some(_) => Err("was not written by eva, or has been changed".into()),
        };
        read.at(self.folder.join(name))
    }

    pub fn read<T: DeserializeOwned>(&mut self) -> Result<Next<T>> {
        let next = self.get(&self.next.to_string())?;
        self.next += u64::from(matches!(next, Next::Entry(_)));
        Ok(next)
    }

    /// Moves to the end, and says whether the log is still open.
    pub fn is_open(&mut self) -> Result<bool> {
        let folder = Folder::open(&self.folder).at(&self.folder)?;
        loop {
            match folder.stat(&self.next.to_string()) {
                Some(found) if found.st_size == 0 => return Ok(false),
                Some(_) => self.next += 1,
                None => return Ok(true),
            }
        }
    }

    /// Says whether the next number was still free.
    fn place(&self, bytes: &[u8]) -> io::Result<bool> {
        let (folder, draft) = (Folder::open(&self.folder)?, format!(".{}", crate::units::new_id()));
        folder.replace(&draft, bytes, None)?.sync_data()?;
        let linked = linkat(&folder, &draft, &folder, self.next.to_string(), AtFlags::empty());
        // NFS reports a link as taken when it has had to repeat the request.
        let is_ours = linked.is_ok() || folder.stat(&draft).is_some_and(|draft| draft.st_nlink > 1);
        folder.remove(&draft)?;
        match linked {
            _ if is_ours => folder.handle().sync_all().map(|()| true),
            Ok(()) | Err(Errno::EXIST) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    /// Writes under the next number, unless another writer has taken that.
    pub fn claim(&self, value: &impl Serialize) -> Result<bool> {
        self.seal(&self.next.to_string(), value).and_then(|bytes| self.place(&bytes)).at(&self.folder)
    }

    pub fn append(&mut self, value: &impl Serialize) -> Result<()> {
        while self.is_open()? {
            if self.claim(value)? {
                return Ok(());
            }
        }
        Err("this job has been called off").at(&self.folder)
    }

    pub fn fence(&self) -> Result<()> {
        let mut end = self.clone();
        while end.is_open()? && !end.place(b"").at(&self.folder)? {}
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_what_was_appended_comes_before_the_fence_and_nothing_else_is_read() {
        let folder = tempfile::tempdir().unwrap();
        let relay = Relay::new(folder.path().canonicalize().unwrap(), "key");
        let mut appended: Vec<(u32, u32)> = std::thread::scope(|scope| {
            let write = |writer| {
                let mut relay = relay.clone();
                scope.spawn(move || {
                    Vec::from_iter((0..).map(|n| (writer, n)).take_while(|entry| relay.append(entry).is_ok()))
                })
            };
            let writers: Vec<_> = (0..3).map(write).collect();
            while !relay.folder.join("30").exists() {
                std::thread::yield_now();
            }
            relay.fence().unwrap();
            writers.into_iter().flat_map(|writer| writer.join().unwrap()).collect()
        });
        let mut reader = relay.clone();
        while let Next::Entry(entry) = reader.read::<(u32, u32)>().unwrap() {
            appended.remove(appended.iter().position(|known| *known == entry).unwrap());
        }
        assert!(appended.is_empty() && reader.next > 30);
        assert!(Relay::new(relay.folder.clone(), "another key").read::<(u32, u32)>().is_err());
        std::fs::rename(relay.folder.join("1"), relay.folder.join("0")).unwrap();
        assert!(relay.clone().read::<(u32, u32)>().is_err());
    }
}
