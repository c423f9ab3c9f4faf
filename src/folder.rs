//! A handle on a directory whose contents an agent may control.
//!
//! Every operation names one entry, follows no link and blocks on no FIFO. Confining links to the
//! directory would not do: a link inside a workspace can lead to its `.git/hooks`.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::{Component, Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, Stat, mkdirat, openat, renameat, statat, unlinkat};
use rustix::io::Errno;

use crate::error::At;
use crate::text::{self, optional};

const CAREFUL: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);
/// Passing through a directory needs no right to list it, where the system can say so.
#[cfg(target_os = "linux")]
const THROUGH: OFlags = OFlags::PATH;
#[cfg(not(target_os = "linux"))]
const THROUGH: OFlags = OFlags::RDONLY;

pub struct Folder(File);

impl Folder {
    /// Opens an absolute path that has no links in it.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::walk(path, false)
    }

    /// As `open`, making what is missing.
    pub fn create(path: &Path) -> io::Result<Self> {
        Self::walk(path, true)
    }

    fn walk(path: &Path, create: bool) -> io::Result<Self> {
        let mut here: Option<OwnedFd> = None;
        let mut names = path.iter().peekable();
        while let Some(name) = names.next() {
            let parent = here.as_ref().map_or(CWD, AsFd::as_fd);
            let flags = CAREFUL | OFlags::DIRECTORY | if names.peek().is_some() { THROUGH } else { OFlags::RDONLY };
            let mut opened = openat(parent, name, flags, Mode::empty());
            if create && matches!(opened, Err(Errno::NOENT)) {
                match mkdirat(parent, name, Mode::from_raw_mode(0o777)) {
                    Ok(()) | Err(Errno::EXIST) => opened = openat(parent, name, flags, Mode::empty()),
                    Err(error) => return Err(error.into()),
                }
            }
            here = Some(opened?);
        }
        here.map(|fd| Self(fd.into())).ok_or(io::ErrorKind::NotFound.into())
    }

    pub fn handle(&self) -> &File {
        &self.0
    }

    pub fn read(&self, name: impl AsRef<OsStr>) -> io::Result<File> {
        self.regular(name.as_ref(), OFlags::RDONLY)
    }

    pub fn append(&self, name: &str) -> io::Result<File> {
        self.regular(name.as_ref(), OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE)
    }

    fn regular(&self, name: &OsStr, flags: OFlags) -> io::Result<File> {
        let file = match openat(self, name, flags | CAREFUL, Mode::from_raw_mode(0o666)) {
            Err(Errno::LOOP) => return Err(io::Error::other("is a symbolic link, which eva does not follow here")),
            opened => File::from(opened?),
        };
        match file.metadata()?.file_type() {
            kind if kind.is_file() => Ok(file),
            kind if kind.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            _ => Err(io::Error::other("is not a regular file")),
        }
    }

    /// Puts `bytes` in place of the entry, all or nothing. `like` gives its mode and owner.
    pub fn replace(&self, name: impl AsRef<OsStr>, bytes: &[u8], like: Option<&fs::Metadata>) -> io::Result<File> {
        self.replace_as(name, bytes, like.map(|like| (like, like.permissions())))
    }

    pub fn replace_as(
        &self,
        name: impl AsRef<OsStr>,
        bytes: &[u8],
        like: Option<(&fs::Metadata, fs::Permissions)>,
    ) -> io::Result<File> {
        let draft = draft_name();
        let flags = OFlags::WRONLY | OFlags::APPEND | OFlags::CREATE | OFlags::EXCL | CAREFUL;
        let mut file = File::from(openat(self, &draft, flags, Mode::from_raw_mode(0o666))?);
        let mut fill = || {
            if let Some((like, mode)) = like.clone() {
                // Only root may give a file away; for others it stays theirs, as with any editor.
                let _ = fchown(&file, Some(like.uid()), Some(like.gid()));
                file.set_permissions(mode)?;
            }
            file.write_all(bytes)?;
            self.rename(&draft, name.as_ref())
        };
        fill().inspect_err(|_| drop(self.remove(&draft)))?;
        Ok(file)
    }

    /// Puts a symbolic link in place of the entry, all or nothing.
    pub fn link(&self, name: impl AsRef<OsStr>, target: &Path) -> io::Result<()> {
        let draft = draft_name();
        rustix::fs::symlinkat(target, self, &draft)?;
        self.rename(&draft, name)
    }

    pub fn rename(&self, from: &str, to: impl AsRef<OsStr>) -> io::Result<()> {
        Ok(renameat(self, from, self, to.as_ref())?)
    }

    /// Removes a file, and says whether there was one.
    pub fn remove(&self, name: &str) -> io::Result<bool> {
        Ok(optional(unlinkat(self, name, AtFlags::empty()).map_err(Into::into))?.is_some())
    }

    pub fn stat(&self, name: &str) -> Option<Stat> {
        statat(self, name, AtFlags::SYMLINK_NOFOLLOW).ok()
    }
}

fn draft_name() -> String {
    format!(".eva-{:016x}.tmp", fastrand::u64(..))
}

impl AsFd for Folder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Opens a regular file by an absolute path that has no links in it.
pub fn open_file(path: &Path) -> io::Result<File> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::IsADirectory)?;
    Folder::open(folder)?.read(name)
}

/// Writes a file that a person has named. It may lie in a workspace, so it replaces any link or FIFO of that name.
pub fn write_named(file: &Path, text: &str) -> crate::error::Result<()> {
    let whole = std::path::absolute(file).input_at(file)?;
    match whole.parent().zip(whole.file_name()).filter(|_| !whole.starts_with("/dev")) {
        Some((folder, name)) => {
            Folder::open(&resolve(folder).path).and_then(|folder| folder.replace(name, text.as_bytes(), None)).map(drop)
        }
        None => fs::write(file, text),
    }
    .input_at(file)
}

/// What one of eva's own folders holds, if it exists.
pub fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Windows hides the `.txt` that its editor adds, and takes no heed of case. Such a file must not be passed over in silence.
pub fn refuse_misnamed(folder: &Path, names: &[&str]) -> crate::error::Result<()> {
    for path in entries(folder) {
        let found = path.file_name().unwrap_or_default().to_string_lossy();
        let is_meant = |name: &&&str| {
            [&*found, found.strip_suffix(".txt").unwrap_or_default()]
                .iter()
                .any(|found| found.eq_ignore_ascii_case(name))
        };
        if let Some(name) = names.iter().find(is_meant).filter(|name| found != **name && !folder.join(name).exists()) {
            return Err(format!("is not read under this name; rename it to {name}")).input_at(&path);
        }
    }
    Ok(())
}

/// The current directory.
pub fn here() -> crate::error::Result<PathBuf> {
    absolute(".".as_ref()).input_at(".")
}

pub fn with_extension(folder: &Path, ending: &'static str) -> impl Iterator<Item = PathBuf> + use<> {
    entries(folder).filter(move |path| path.extension().is_some_and(|found| found == ending))
}

/// A file of settings, at a path without links.
pub fn read_text(path: &Path) -> io::Result<String> {
    text::read(open_file(path)?, text::SETTINGS_LIMIT)
}

/// Puts `bytes` in place of a file, at a path without links, all or nothing.
pub fn save(file: &Path, bytes: &[u8]) -> crate::error::Result<File> {
    let (folder, name) = file.parent().zip(file.file_name()).ok_or("has no name").at(file)?;
    Folder::open(folder).and_then(|folder| folder.replace(name, bytes, None)).at(file)
}

/// A folder in `parent` that nobody else can enter, and that is removed when it is dropped.
pub fn private(parent: &Path, prefix: &str) -> crate::error::Result<tempfile::TempDir> {
    let (parent, mode) = (absolute(parent).at(parent)?, std::os::unix::fs::PermissionsExt::from_mode(0o700));
    tempfile::Builder::new().prefix(prefix).permissions(mode).tempdir_in(&parent).at(parent)
}

/// Removes whatever is at a path of eva's own, and follows no link.
pub fn remove_all(path: &Path) -> crate::error::Result<()> {
    let is_folder = path.symlink_metadata().is_ok_and(|found| found.is_dir());
    let remove = || if is_folder { fs::remove_dir_all(path) } else { fs::remove_file(path) };
    // Tools such as go leave folders that their owner may not change.
    let open_up = || {
        walkdir::WalkDir::new(path)
            .follow_root_links(false)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_dir())
            .for_each(|entry| make_changeable(entry.path()))
    };
    optional(remove().or_else(|_| (open_up(), remove()).1)).at(path).map(drop)
}

/// Lets the owner of a folder, at a path without links, add and remove entries.
pub fn make_changeable(folder: &Path) {
    let with_owner = |found: fs::Metadata| std::os::unix::fs::PermissionsExt::from_mode(found.mode() | 0o700);
    let _ = Folder::open(folder).and_then(|folder| folder.0.set_permissions(with_owner(folder.0.metadata()?)));
}

/// Copies a file with its mode, or a link as a link, to a new name.
pub fn copy(from: &Path, to: &Path) -> io::Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    if let Ok(target) = from.read_link() {
        return std::os::unix::fs::symlink(target, to);
    }
    let (mut from, mut to) = (open_file(from)?, File::create_new(to)?);
    to.set_permissions(from.metadata()?.permissions()).and_then(|()| io::copy(&mut from, &mut to).map(drop))
}

/// Gives each of two entries the other's name, at once.
pub fn swap(one: &Path, other: &Path) -> io::Result<()> {
    match rustix::fs::renameat_with(CWD, one, CWD, other, rustix::fs::RenameFlags::EXCHANGE) {
        Err(Errno::INVAL) => Err(io::Error::other("its file system cannot swap two names at once, as NFS cannot")),
        swapped => Ok(swapped?),
    }
}

/// For folders that are read at every start. It spares the allocations and calls of `read_dir`.
pub fn for_each_entry(folder: &impl AsFd, mut visit: impl FnMut(&OsStr, rustix::fs::FileType)) {
    let mut take = |name: &std::ffi::CStr, kind| {
        if !matches!(name.to_bytes(), b"." | b"..") {
            visit(OsStr::from_bytes(name.to_bytes()), kind);
        }
    };
    #[cfg(target_os = "linux")]
    {
        let mut buffer = [std::mem::MaybeUninit::uninit(); 8192];
        let mut entries = rustix::fs::RawDir::new(folder, &mut buffer);
        while let Some(Ok(entry)) = entries.next() {
            take(entry.file_name(), entry.file_type());
        }
    }
    #[cfg(not(target_os = "linux"))]
    rustix::fs::Dir::read_from(folder)
        .into_iter()
        .flatten()
        .flatten()
        .for_each(|entry| take(entry.file_name(), entry.file_type()));
}

/// Where a path leads, whether or not its end exists.
pub struct Resolved {
    pub path: PathBuf,
    /// The symbolic links on the way, each with what it says.
    pub links: Vec<(PathBuf, PathBuf)>,
}

/// Follows the links of an absolute path.
pub fn resolve(path: &Path) -> Resolved {
    resolve_by(path, |path| fs::read_link(path).ok())
}

/// Resolves many paths that begin alike, asking the system about each entry once.
#[derive(Default)]
pub struct Resolver(RefCell<HashMap<OsString, Option<PathBuf>>>);

impl Resolver {
    pub fn resolve(&self, path: &Path) -> Resolved {
        resolve_by(path, |path| {
            self.0.borrow_mut().entry(path.into()).or_insert_with(|| fs::read_link(path).ok()).clone()
        })
    }
}

fn resolve_by(path: &Path, read_link: impl Fn(&Path) -> Option<PathBuf>) -> Resolved {
    const MOST_LINKS: usize = 40;
    let parts = |path: &Path| path.components().map(|part| PathBuf::from(part.as_os_str())).collect::<Vec<_>>();
    let (mut here, mut links, mut ahead) = (PathBuf::from("/"), Vec::new(), VecDeque::from(parts(path)));
    while let Some(part) = ahead.pop_front() {
        match part.components().next() {
            Some(Component::ParentDir) => drop(here.pop()),
            Some(Component::CurDir) => {}
            Some(Component::RootDir) => here = part,
            _ => {
                here.push(part);
                if let Some(target) = read_link(&here).filter(|_| links.len() < MOST_LINKS) {
                    parts(&target).into_iter().rev().for_each(|part| ahead.push_front(part));
                    links.push((here.clone(), target));
                    here.pop();
                }
            }
        }
    }
    Resolved { path: here, links }
}

/// Whether whoever named a file may read it. eva reads it outside the sandbox, and may quote it in an error.
pub type MayRead<'a> = &'a dyn Fn(&Path) -> bool;

/// Reads a policy or a script, if it exists.
pub fn read_named(file: &Path, may_read: MayRead) -> crate::error::Result<Option<String>> {
    let real = resolve(file).path;
    if !may_read(&real) {
        return Err("denied: the parent task may not read this").input_at(file);
    }
    optional(crate::folder::read_text(&real)).input_at(file)
}

/// Takes `.` and `..` out by the names alone, so that paths can be compared by their starts.
pub fn without_dots(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut plain, part| {
        match part {
            Component::ParentDir => drop(plain.pop()),
            part => plain.push(part),
        }
        plain
    })
}

/// The link-free absolute form of a path that may start at the current directory.
pub fn absolute(path: &Path) -> io::Result<PathBuf> {
    let path = resolve(&std::path::absolute(path)?).path;
    // Paths are journalled as JSON strings.
    path.to_str().is_some().then_some(path).ok_or(io::Error::other("the path is not UTF-8; rename it"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::os::unix::fs::symlink;

    #[test]
    fn links_are_resolved_but_never_opened() {
        let scratch = tempfile::tempdir().unwrap();
        let root = absolute(scratch.path()).unwrap();
        Folder::create(&root.join("real/deep")).unwrap().replace("file", b"x", None).unwrap();
        symlink("real/deep", root.join("link")).unwrap();
        symlink("loop", root.join("loop")).unwrap();
        assert_eq!(resolve(&root.join("link/../new/file")).path, root.join("real/new/file"));
        assert_eq!(resolve(&root.join("loop")).path, root.join("loop"));
        assert!(Folder::open(&root.join("real/deep")).unwrap().read("file").is_ok());
        assert!(Folder::open(&root.join("link")).is_err());
        assert!(Folder::open(&root).unwrap().read("loop").is_err());
    }
}
