//! Puts back the protected paths that no mount could protect: all of them without namespaces, and
//! with namespaces those that did not exist. The changed copy is kept, in case a person made it.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::fs::{self, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use rustix::time::{ClockId, clock_gettime};

use super::doing;
use crate::folder::{Folder, open_file};
use crate::sandbox::{Access, Level, Plan, git};
use crate::text;

pub const STUCK: &str = "could not be put back";
const SET_ASIDE: &str = ".eva-set-aside";
const MOST_BYTES: u64 = 256 << 20;

/// A time on the clock that stamps files.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Moment(i64, i64);

impl Moment {
    pub fn now() -> Self {
        let now = clock_gettime(ClockId::RealtimeCoarse);
        Self(now.tv_sec, now.tv_nsec)
    }

    /// When the file last changed in any way. No program can set this.
    pub fn of(metadata: &Metadata) -> Self {
        Self(metadata.ctime(), metadata.ctime_nsec())
    }
}

/// What a path held.
#[derive(Default)]
pub enum Node {
    #[default]
    Absent,
    /// `stamp` is the file's inode and change time, once they are old enough to vouch for its bytes.
    File {
        bytes: Vec<u8>,
        mode: u32,
        stamp: Option<(u64, Moment)>,
    },
    Link(PathBuf),
    Folder(BTreeMap<OsString, Node>),
    Special,
}

pub struct Guard {
    paths: Vec<(PathBuf, Node)>,
    /// The git configs that mounts protect, each with its inode and its text. A person's `git config`
    /// replaces the file, and the mount goes with the old one.
    mounted: Vec<(PathBuf, u64, String)>,
}

impl Guard {
    pub fn new(plan: &Plan) -> io::Result<Self> {
        let (mut guard, mut room) = (Self { paths: Vec::new(), mounted: Vec::new() }, MOST_BYTES);
        for path in &plan.protected {
            let found = path.symlink_metadata().ok().filter(|found| !found.is_symlink());
            match (plan.level, found) {
                (Level::Namespaces, _) if plan.view.inherited(path) != Access::Write => {}
                (Level::Namespaces, Some(found)) if path.ends_with("config") => {
                    guard.mounted.extend(git::read(path).map(|text| (path.clone(), found.ino(), text)));
                }
                (Level::Namespaces, Some(_)) => {}
                _ => guard.paths.push((path.clone(), Node::read(path, &mut room).map_err(doing(path.display()))?)),
            }
        }
        Ok(guard)
    }

    /// Takes the paths as they are now.
    pub fn accept(&mut self) {
        for (path, node) in self.paths.iter_mut().filter(|(path, node)| !node.is_whole(path)) {
            if let Ok(now) = Node::read(path, &mut MOST_BYTES.clone()) {
                *node = now;
            }
        }
    }

    /// Also sets aside the reserved files that were written while commands ran. Returns a note for each change.
    pub fn restore(&self, plan: &Plan, busy_since: Option<Moment>) -> Vec<String> {
        let mut notes = Vec::new();
        for (path, node) in &self.paths {
            // No link led to the path when it was read.
            if let Some(link) = path
                .ancestors()
                .skip(1)
                .take_while(|above| plan.view.is_exposed(above))
                .find(|above| above.is_symlink())
            {
                Node::Absent.restore(plan, link, &mut notes);
            }
            node.restore(plan, path, &mut notes);
        }
        for (path, inode, before) in self.mounted.iter().filter(|_| busy_since.is_some()) {
            let replaced = path.metadata().ok().filter(|found| found.ino() != *inode);
            if let Some((text, found)) =
                replaced.and_then(|found| Some((git::disarm(&git::read(path)?, before)?, found)))
            {
                Node::File { bytes: text.into(), mode: found.mode(), stamp: None }.restore(plan, path, &mut notes);
            }
        }
        let reserved = plan.reserved.iter().filter(|_| plan.level == Level::Landlock);
        for (path, since) in reserved.zip(busy_since.into_iter().cycle()) {
            if path.symlink_metadata().is_ok_and(|metadata| Moment::of(&metadata) >= since) {
                Node::Absent.restore(plan, path, &mut notes);
            }
        }
        // Those about a copy that was set aside matter most.
        notes.sort_by_key(|note| note.ends_with("was put back"));
        notes.truncate(20);
        notes
    }
}

impl Node {
    pub fn read(path: &Path, room: &mut u64) -> io::Result<Self> {
        let Ok(metadata) = path.symlink_metadata() else { return Ok(Self::Absent) };
        Ok(if metadata.is_symlink() {
            Self::Link(fs::read_link(path)?)
        } else if metadata.is_dir() {
            let entries =
                path.read_dir()?.map(|entry| entry.and_then(|e| Ok((e.file_name(), Self::read(&e.path(), room)?))));
            Self::Folder(entries.collect::<io::Result<_>>()?)
        } else if metadata.is_file() {
            let too_much = || io::Error::other("without namespaces, protected paths may hold at most 256 MiB");
            *room = room.checked_sub(metadata.len()).ok_or_else(too_much)?;
            let settled = Moment::of(&metadata).0 + 2 < Moment::now().0;
            let stamp = settled.then(|| (metadata.ino(), Moment::of(&metadata)));
            Self::File { bytes: contents(path, metadata.len())?, mode: metadata.mode(), stamp }
        } else {
            Self::Special
        })
    }

    /// Makes `path` hold this again.
    pub fn restore(&self, plan: &Plan, path: &Path, notes: &mut Vec<String>) {
        let found = path.symlink_metadata().inspect_err(|error| unlock_if_denied(error, plan, path));
        let found = found.or_else(|_| path.symlink_metadata()).ok();
        if !self.is_like(path, found.as_ref()) {
            let outcome = self.replace(plan, path, found.is_some());
            notes.push(match outcome {
                Ok(None) => format!("{} is protected, and was put back", path.display()),
                Ok(Some(kept)) => {
                    format!("{} is protected; the changed copy is now {}", path.display(), kept.display())
                }
                Err(error) => format!("{} is protected, but {STUCK}: {error}", path.display()),
            });
        }
        if let Self::Folder(known) = self {
            let present = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.file_name());
            for name in present.chain(known.keys().cloned()).collect::<BTreeSet<_>>() {
                known.get(&name).unwrap_or(&Self::Absent).restore(plan, &path.join(name), notes);
            }
        }
    }

    /// Whether `path` holds this, with all that is in it.
    fn is_whole(&self, path: &Path) -> bool {
        let Self::Folder(known) = self else { return self.is_like(path, path.symlink_metadata().ok().as_ref()) };
        path.read_dir().is_ok_and(|entries| entries.count() == known.len())
            && known.iter().all(|(name, node)| node.is_whole(&path.join(name)))
    }

    fn is_like(&self, path: &Path, found: Option<&Metadata>) -> bool {
        match (self, found) {
            (Self::Absent, None) | (Self::Special, _) => true,
            (Self::File { bytes, mode, stamp }, Some(found)) => {
                *stamp == Some((found.ino(), Moment::of(found)))
                    || (found.mode() == *mode && contents(path, bytes.len() as u64).is_ok_and(|now| now == *bytes))
            }
            (Self::Link(target), Some(_)) => fs::read_link(path).is_ok_and(|now| now == *target),
            (Self::Folder(_), Some(found)) => found.is_dir(),
            _ => false,
        }
    }

    /// Returns where the entry that was in the way has gone.
    fn replace(&self, plan: &Plan, path: &Path, in_the_way: bool) -> io::Result<Option<PathBuf>> {
        unlock_above(plan, path);
        let kept = in_the_way.then(|| set_aside(plan, path)).transpose()?;
        if !matches!(self, Self::Absent) {
            path.parent().map_or(Ok(()), fs::create_dir_all)?;
        }
        match self {
            Self::File { bytes, mode, .. } => {
                use std::io::Write;
                use std::os::unix::fs::OpenOptionsExt;
                fs::File::options().write(true).create_new(true).mode(*mode).open(path)?.write_all(bytes)?;
            }
            Self::Link(target) => symlink(target, path)?,
            Self::Folder(_) => fs::create_dir(path)?,
            Self::Absent | Self::Special => {}
        }
        Ok(kept)
    }
}

fn contents(path: &Path, limit: u64) -> io::Result<Vec<u8>> {
    text::read_bytes(open_file(path)?, limit)
}

fn unlock_if_denied(error: &io::Error, plan: &Plan, path: &Path) {
    if error.kind() == io::ErrorKind::PermissionDenied {
        unlock_above(plan, path);
    }
}

/// A command may have taken the owner's rights off a folder, to keep its change in place.
pub fn unlock_above(plan: &Plan, path: &Path) {
    let above: Vec<_> = path.ancestors().skip(1).filter(|above| plan.view.access(above) == Access::Write).collect();
    for folder in above.into_iter().rev() {
        if let Some(mode) = folder.metadata().ok().map(|metadata| metadata.mode()).filter(|mode| mode & 0o700 != 0o700)
        {
            let _ = fs::set_permissions(folder, Permissions::from_mode(mode | 0o700));
        }
    }
}

/// Moves an entry to where git and test runners do not look, without leaving its mount.
fn set_aside(plan: &Plan, path: &Path) -> io::Result<PathBuf> {
    let name = format!("{}-{}", crate::units::new_id(), path.file_name().unwrap_or_default().display());
    let roots = plan.view.writable().filter(|root| path.starts_with(root));
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for base in roots.chain(path.ancestors().skip(1).take(2).collect::<Vec<_>>().into_iter().rev()) {
        let folder = base.join(SET_ASIDE);
        let ignored = Folder::create(&folder).and_then(|folder| folder.replace(".gitignore", b"*\n", None));
        outcome = ignored.and_then(|_| fs::rename(path, folder.join(&name))).map(|()| folder.join(&name));
        if outcome.is_ok() {
            return outcome;
        }
    }
    // A command can block every such folder, but its change must go all the same.
    let beside = path.with_file_name(format!(".{name}"));
    fs::rename(path, &beside).map(|()| beside).or(outcome)
}
