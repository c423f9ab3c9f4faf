//! What a folder held at one time.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{Metadata, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use super::{Digest, Store};
use crate::error::{At, Result};
use crate::folder::{Folder, open_file};
use crate::text;

/// A file, a link or a folder.
#[derive(Debug, Clone, Copy)]
pub struct Node {
    pub mode: u32,
    /// Of a file's content or a link's target.
    pub digest: Digest,
    /// Changes whenever the entry does, or is 0 where that is not certain.
    pub stamp: u64,
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        (self.mode, self.digest) == (other.mode, other.digest)
    }
}

/// By their paths from the folder, which puts each folder before what it holds.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Tree(pub BTreeMap<OsString, Node>);

pub struct Change<'a> {
    pub path: &'a Path,
    pub before: Option<Node>,
    pub after: Option<Node>,
}

impl Node {
    pub const FOLDER: Self = Self { mode: 0o040_755, digest: Digest([0; 32]), stamp: 0 };

    pub fn file(digest: Digest, executable: bool) -> Self {
        Self { mode: if executable { 0o100_755 } else { 0o100_644 }, digest, stamp: 0 }
    }

    pub fn stamp_of(found: &Metadata) -> u64 {
        let numbers = [found.ino(), found.len(), found.mtime() as u64, found.ctime() as u64, found.ctime_nsec() as u64];
        numbers
            .iter()
            .fold(1, |stamp: u64, number| (stamp ^ number).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(29))
    }

    /// One that can be told from other versions, though its content is not kept.
    pub fn unkept(found: &Metadata) -> Self {
        Self { mode: found.mode(), digest: Digest::of(format!("\0{}", Self::stamp_of(found))), stamp: 0 }
    }

    /// Keeps a copy of what is at a link-free path.
    pub fn keep(store: &Store, path: &Path, found: &Metadata) -> Result<Self> {
        let content = match found.file_type() {
            kind if kind.is_dir() => return Ok(Self { mode: found.mode(), ..Self::FOLDER }),
            kind if kind.is_symlink() => path.read_link().map(|target| target.into_os_string().into_encoded_bytes()),
            _ => open_file(path).and_then(|file| text::read_bytes(file, found.len())),
        };
        let Ok(content) = content else { return Ok(Self::unkept(found)) };
        // A write within the same tick of the file system's clock would leave the stamp as it is.
        let tick = if found.ctime_nsec() == 0 { 2.0 } else { 0.02 };
        let age = crate::units::seconds() - found.ctime() as f64 - found.ctime_nsec() as f64 / 1e9;
        let stamp = if age > tick { Self::stamp_of(found) } else { 0 };
        Ok(Self { mode: found.mode(), digest: store.put(&content)?, stamp })
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.mode as _)
    }

    /// Makes it at a link-free path, in place of any file or link that is there.
    pub fn place(&self, store: &Store, path: &Path) -> Result<()> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or("has no name").at(path)?;
        let (parent, mode) = (
            Folder::create(parent).at(path)?,
            Permissions::from_mode(self.mode & 0o777 | if self.kind().is_dir() { 0o700 } else { 0 }),
        );
        match self.kind() {
            FileType::Directory => Folder::create(path).and_then(|folder| folder.handle().set_permissions(mode)),
            FileType::Symlink => parent.link(name, OsStr::from_bytes(&store.get(self.digest)?).as_ref()),
            _ => {
                let owner = parent.handle().metadata().at(path)?;
                let owner = path.symlink_metadata().unwrap_or(owner);
                parent.replace_as(name, &store.get(self.digest)?, Some((&owner, mode))).map(drop)
            }
        }
        .at(path)
    }
}

impl Tree {
    pub fn get(&self, path: impl AsRef<OsStr>) -> Option<Node> {
        self.0.get(path.as_ref()).copied()
    }

    pub fn set(&mut self, path: impl AsRef<OsStr>, node: Option<Node>) {
        match node {
            Some(node) => self.0.insert(path.as_ref().into(), node),
            None => self.0.remove(path.as_ref()),
        };
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = (&Path, Node)> {
        self.0.iter().map(|(path, node)| (Path::new(path), *node))
    }

    /// The part that is at or beneath any of these paths.
    pub fn within(&self, places: &[PathBuf]) -> Self {
        let inside = self.iter().filter(|(path, _)| places.iter().any(|place| path.starts_with(place)));
        Self(inside.map(|(path, node)| (path.into(), node)).collect())
    }

    /// In the order of their paths.
    pub fn changes<'a>(&'a self, after: &'a Self) -> Vec<Change<'a>> {
        let (mut changes, mut later) = (Vec::new(), after.0.iter().peekable());
        let added =
            |(path, node): (&'a OsString, &Node)| Change { path: path.as_ref(), before: None, after: Some(*node) };
        for (path, node) in &self.0 {
            changes.extend(std::iter::from_fn(|| later.next_if(|(theirs, _)| *theirs < path)).map(added));
            let after = later.next_if(|(theirs, _)| *theirs == path).map(|(_, node)| *node);
            changes.extend((after != Some(*node)).then(|| Change { path: path.as_ref(), before: Some(*node), after }));
        }
        changes.extend(later.map(added));
        changes
    }

    /// For each entry: its mode, digest and stamp, then its path and a zero byte. Paths need not be text.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (path, Node { mode, digest, stamp }) in &self.0 {
            for part in [&mode.to_le_bytes()[..], &digest.0, &stamp.to_le_bytes(), path.as_bytes(), &[0]] {
                bytes.extend_from_slice(part);
            }
        }
        bytes
    }

    pub fn from_bytes(mut bytes: &[u8]) -> Result<Self, &'static str> {
        let entry = || {
            let (mode, rest) = bytes.split_first_chunk()?;
            let (digest, rest) = rest.split_first_chunk()?;
            let (stamp, rest) = rest.split_first_chunk()?;
            let (path, rest) = rest.split_at(memchr::memchr(0, rest)?);
            bytes = &rest[1..];
            let (mode, stamp) = (u32::from_le_bytes(*mode), u64::from_le_bytes(*stamp));
            Some((OsStr::from_bytes(path).into(), Node { mode, digest: Digest(*digest), stamp }))
        };
        let tree = Self(std::iter::from_fn(entry).collect());
        bytes.is_empty().then_some(tree).ok_or("is cut short")
    }
}
