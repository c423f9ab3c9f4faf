//! `TAIL`: the whole lines that are added to a log, across rotation.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::sync::Notify;

use super::book::{Change, Mark};
use super::version::Version;
use super::watcher::{Listener, Touch};
use super::{Arrival, Shared};
use crate::folder::{open_file, resolve};
use crate::sandbox::Access;
use crate::sandbox::notices::has_writer;

/// The most that one event has. A longer line comes in parts.
const MOST_BYTES: u64 = 256 << 10;
const POLL: Duration = Duration::from_secs(1);

/// How far a file has been read. The bytes before that point tell whether it is still the same file.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Place {
    inode: u64,
    offset: u64,
    before: Mark,
}

impl Place {
    fn at(file: &File, offset: u64) -> Option<Self> {
        let mut before = vec![0; offset.min(256) as usize];
        file.read_exact_at(&mut before, offset.saturating_sub(256)).ok()?;
        Some(Self { inode: file.metadata().ok()?.ino(), offset, before: Mark::of(&[&before]) })
    }

    /// This place in that file, if it is the same or a copy of it.
    fn find_in(self, file: &File) -> Option<Self> {
        Self::at(file, self.offset)
            .filter(|found| found.before == self.before && (self.offset > 0 || found.inode == self.inode))
    }
}

pub struct Tail {
    shared: Rc<Shared>,
    version: Rc<Version>,
    pub written: PathBuf,
    listener: Listener,
    due: Rc<Cell<Option<Duration>>>,
    /// The files of the last look stay open, in case rotation removes one.
    open: Vec<File>,
    /// As written, and where that led at the last look.
    logs: Rc<RefCell<[PathBuf; 2]>>,
    complained: bool,
}

impl Tail {
    pub fn new(shared: Rc<Shared>, version: Rc<Version>, written: PathBuf, bell: Rc<Notify>) -> Self {
        let due = Rc::new(Cell::new(Some(Duration::ZERO)));
        let (next, settle, clock) = (due.clone(), version.settle, shared.clone());
        let logs = Rc::new(RefCell::new([version.place(&written), version.place(&written)]));
        let known = logs.clone();
        let listener = Rc::new(move |path: &Path, touch| {
            let soon = clock.clock.steady() + settle;
            let concerns =
                touch == Touch::Unknown || known.borrow().iter().any(|log| log.starts_with(path) || is_kin(path, log));
            if concerns && next.get().is_none_or(|due| due > soon) {
                next.set(Some(soon));
                bell.notify_one();
            }
        });
        Self { shared, version, written, listener, due, logs, open: Vec::new(), complained: false }
    }

    pub fn path(&self) -> PathBuf {
        self.version.place(&self.written)
    }

    pub fn due(&self) -> Option<Duration> {
        self.due.get()
    }

    /// Where a log that is new to the trigger is taken up: so many bytes before its end.
    pub fn start(&self, back: u64) -> Vec<Place> {
        let end = |file: File| Place::at(&file, file.metadata().ok()?.len().saturating_sub(back));
        self.readable(&self.path()).and_then(end).into_iter().collect()
    }

    fn readable(&self, path: &Path) -> Option<File> {
        let real = resolve(path).path;
        (self.version.view.access(&real) > Access::None).then(|| open_file(&real).ok())?
    }

    /// `known` has the place in the log last, after that in the file that it was before its latest rotation.
    pub fn take(&mut self, known: &[Place]) -> Arrival {
        let path = self.path();
        let real = resolve(&path).path;
        let heard =
            [&path, &real].map(|log| self.shared.watcher.watch_nearest(log.parent().unwrap_or(log), &self.listener));
        self.due.set(heard.contains(&false).then(|| self.shared.clock.steady() + POLL));

        self.logs.borrow_mut()[1] = real.clone();
        // One that appears or goes just now is not closed.
        let exists = || path.try_exists().unwrap_or(true);
        let (existed, current) = (exists(), self.readable(&path));
        let closed = current.is_none() && existed && exists();
        if !std::mem::replace(&mut self.complained, closed) && closed {
            self.shared.say(
                &self.version.name,
                format_args!("{} cannot be read, by this user or under its policy", path.display()),
            );
        }
        let in_current = |place: &Place| current.as_ref().and_then(|file| place.find_in(file));
        let (earlier, last) = match known.split_last() {
            Some((last, earlier)) if in_current(last).is_some() => (earlier, in_current(last)),
            _ => (known, current.as_ref().and_then(|file| Place::at(file, 0))),
        };
        let mut files: Vec<_> = earlier.iter().filter_map(|place| self.rotated(*place, &real)).collect();
        if earlier.len() == known.len() {
            let between = files.last().map(|(_, file)| self.rotated_since(file, &real)).unwrap_or_default();
            files.extend(between);
        }
        // A log that is away for now, as on a mount that comes late, keeps its place.
        if files.is_empty() && current.is_none() {
            return Arrival::default();
        }
        let rotated = files.len();
        files.extend(last.zip(current));

        let mut arrival = Arrival::default();
        let found = files.iter_mut().enumerate().find_map(|(at, (place, file))| {
            let lines = read_lines(file, place, at < rotated && has_writer(file) != Some(true))?;
            Some((lines, file.metadata().ok()))
        });
        match found {
            Some((lines, found)) => {
                arrival.event = Some(json!({"path": self.written, "lines": lines}));
                arrival.written = found.as_ref().map(super::files::changed_at);
                self.due.set(Some(Duration::ZERO));
            }
            None => drop(files.drain(..files.len().saturating_sub(2))),
        }
        let places: Vec<_>;
        (places, self.open) = files.into_iter().unzip();
        arrival.changes.extend((places != known).then(|| Change::Tail(path, Some(places))));
        arrival
    }

    /// The files of further rotations while eva was down, the oldest first. Compressed ones are left out.
    fn rotated_since(&self, read: &File, log: &Path) -> Vec<(Place, File)> {
        let age = |file: &File| file.metadata().and_then(|found| found.modified()).ok();
        let is_numbered = |path: &PathBuf| {
            let [name, stem] =
                [path.file_name(), log.file_stem()].map(|name| name.unwrap_or_default().to_string_lossy());
            let rest = name
                .strip_prefix(&*stem)
                .map(|rest| rest.replace(&*log.extension().unwrap_or_default().to_string_lossy(), ""));
            rest.is_some_and(|rest| rest.contains(|c: char| c.is_ascii_digit()) && !rest.contains(char::is_alphabetic))
        };
        let beside = log.parent().into_iter().flat_map(crate::folder::entries).filter(is_numbered);
        let mut newer: Vec<_> =
            beside.filter_map(|path| self.readable(&path)).filter(|file| age(file) > age(read)).collect();
        newer.sort_by_key(age);
        let is_read = |file: &File| {
            Place::at(read, read.metadata().map_or(0, |found| found.len())).and_then(|end| end.find_in(file)).is_some()
        };
        newer.into_iter().filter(|file| !is_read(file)).filter_map(|file| Some((Place::at(&file, 0)?, file))).collect()
    }

    /// The file that a log has been renamed or copied to.
    fn rotated(&self, place: Place, log: &Path) -> Option<(Place, File)> {
        let beside = std::iter::once_with(|| log.parent()?.read_dir().ok()).flatten().flatten().flatten();
        let kin = beside.map(|entry| entry.path()).filter(|path| path != log && is_kin(path, log));
        let mut files = self
            .open
            .iter()
            .filter_map(|file| file.try_clone().ok())
            .chain(kin.filter_map(|path| self.readable(&path)));
        files.find_map(|file| Some((place.find_in(&file)?, file)))
    }
}

/// `app.log.1` and `app-2027-01-02.log` are both kin of `app.log`.
fn is_kin(path: &Path, log: &Path) -> bool {
    let [name, stem] = [path.file_name(), log.file_stem()].map(|name| name.unwrap_or_default().as_encoded_bytes());
    path.parent() == log.parent() && name.starts_with(stem)
}

/// Moves the place past what it gives. In a file that has `ended`, the last line needs no line end.
fn read_lines(file: &File, place: &mut Place, ended: bool) -> Option<Vec<String>> {
    let mut bytes = vec![0; file.metadata().ok()?.len().saturating_sub(place.offset).min(MOST_BYTES) as usize];
    file.read_exact_at(&mut bytes, place.offset).ok()?;
    let full = bytes.len() as u64 == MOST_BYTES;
    let whole = memchr::memrchr(b'\n', &bytes).map(|at| at + 1);
    bytes.truncate(if ended && !full { bytes.len() } else { whole.or(full.then_some(bytes.len()))? });
    *place = Place::at(file, place.offset + bytes.len() as u64).filter(|_| !bytes.is_empty())?;
    // A log that was truncated under a writer that does not append starts with a hole.
    let text = String::from_utf8_lossy(&bytes);
    Some(text.trim_start_matches(['\u{feff}', '\0']).lines().map(String::from).collect())
}
