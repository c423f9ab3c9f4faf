//! Copies of files, each named by its content: what workspaces held, and what snapshots and proposals hold.

pub mod diff;
mod tree;

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::Sha256;

use crate::error::{At, Result};
use crate::home::Home;
use crate::home::secrets::Secrets;
pub use tree::{Change, Node, Tree};

/// Past this many new files, one sync of the whole file system is faster than one for each.
const MOST_SYNCED_ALONE: usize = 16;

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Digest(#[serde(with = "hex")] pub [u8; 32]);

impl Digest {
    pub fn of(bytes: impl AsRef<[u8]>) -> Self {
        Self(<Sha256 as sha2::Digest>::digest(bytes).into())
    }

    /// Enough of it for a name.
    pub fn short(&self) -> String {
        hex::encode(&self.0[..8])
    }
}

/// While one is open, `eva gc` removes no copy.
pub struct Store {
    folder: PathBuf,
    lock: File,
    unsynced: RefCell<Vec<PathBuf>>,
    /// A copy has masks in their place, so that no key gets into the home or a backup by way of a workspace.
    secrets: Secrets,
}

impl Store {
    pub fn open(home: &Home) -> Result<Self> {
        let folder = home.folder("objects")?;
        let lock = File::open(&folder).and_then(|lock| lock.lock_shared().map(|()| lock)).at(&folder)?;
        let keys: Vec<_> = home.config.providers.values().filter_map(|provider| provider.key.clone()).collect();
        Ok(Self { folder, lock, unsynced: Default::default(), secrets: Secrets::new(&home.env, &keys, |_| false) })
    }

    /// Says whether this is now the only one that is open.
    pub fn claim(&self) -> bool {
        self.lock.try_lock().is_ok()
    }

    fn path(&self, digest: Digest) -> PathBuf {
        self.folder.join(hex::encode(digest.0))
    }

    /// Every copy, and whatever else is there.
    pub fn files(&self) -> impl Iterator<Item = (Option<Digest>, PathBuf)> {
        let named = |path: PathBuf| {
            let digest = path.file_name().and_then(|name| hex::FromHex::from_hex(name.as_encoded_bytes()).ok());
            (digest.map(Digest), path)
        };
        crate::folder::entries(&self.folder).map(named)
    }

    pub fn put(&self, bytes: &[u8]) -> Result<Digest> {
        let digest = Digest::of(bytes);
        let path = self.path(digest);
        let masked = self.secrets.occur_in_bytes(bytes).then(|| rewrite(bytes, |text| self.secrets.mask(text).into()));
        let bytes = masked.as_deref().unwrap_or(bytes);
        // A crash can leave a copy short, and whoever writes it at the same time writes the same.
        if !path.metadata().is_ok_and(|found| found.len() == bytes.len() as u64) {
            let mut file =
                File::options().write(true).create(true).truncate(false).mode(0o600).open(&path).at(&path)?;
            file.write_all(bytes).and_then(|()| file.set_len(bytes.len() as u64)).at(&path)?;
            self.unsynced.borrow_mut().push(path);
        }
        Ok(digest)
    }

    pub fn get(&self, digest: Digest) -> Result<Vec<u8>> {
        let path = self.path(digest);
        let bytes = fs::read(&path).at(&path)?;
        if Digest::of(&bytes) == digest {
            return Ok(bytes);
        }
        let unmasked = Some(rewrite(&bytes, |text| self.secrets.unmask(text.into())));
        unmasked
            .filter(|bytes| Digest::of(bytes) == digest)
            .ok_or("is damaged, or had a key that is not set now")
            .at(&path)
    }

    pub fn put_tree(&self, tree: &Tree) -> Result<Digest> {
        self.put(&tree.to_bytes())
    }

    pub fn tree(&self, digest: Digest) -> Result<Tree> {
        Tree::from_bytes(&self.get(digest)?).at(self.path(digest))
    }

    /// Returns once all that was put would survive a loss of power.
    pub fn sync(&self) -> Result<()> {
        match &self.unsynced.take()[..] {
            [] => Ok(()),
            few if few.len() <= MOST_SYNCED_ALONE => {
                few.iter().try_for_each(|path| File::open(path)?.sync_data()).and_then(|()| self.lock.sync_all())
            }
            _ => sync_all_at(&self.folder),
        }
        .at(&self.folder)
    }
}

/// Changes the runs of text among any bytes.
fn rewrite(bytes: &[u8], change: impl Fn(&str) -> String) -> Vec<u8> {
    bytes
        .utf8_chunks()
        .flat_map(|chunk| change(chunk.valid()).into_bytes().into_iter().chain(chunk.invalid().iter().copied()))
        .collect()
}

/// Syncs the file system that has this folder.
pub fn sync_all_at(folder: &Path) -> io::Result<()> {
    let folder = File::open(folder)?;
    #[cfg(target_os = "linux")]
    rustix::fs::syncfs(&folder)?;
    #[cfg(not(target_os = "linux"))]
    rustix::fs::sync();
    folder.sync_all()
}
