//! `WATCH`: each path and content once, when its writer is through.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::sync::Notify;

use super::book::{Change, Mark, Memory};
use super::version::Version;
use super::watcher::{Listener, Touch, is_shared};
use super::{Arrival, Shared};
use crate::folder::{open_file, resolve};
use crate::pattern::Pattern;
use crate::sandbox::Access;
use crate::sandbox::notices::has_writer;

/// What programs call a file while they write it.
const DRAFTS: [&str; 9] = ["~", ".tmp", ".temp", ".part", ".partial", ".filepart", ".crdownload", ".swp", ".!sync"];
/// A file exists for a moment before the kernel counts its creator as a writer.
const AFTER_CREATION: Duration = Duration::from_millis(100);
/// Where nothing tells whether a file is open: how long it must stay the same, and how long if a write was heard but no close.
const QUIET: Duration = Duration::from_secs(2);
const QUIET_UNCLOSED: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_secs(1);

pub struct Files {
    watch: Rc<Watch>,
    listener: Listener,
    /// When to look again, where not every change is heard.
    poll: Option<Duration>,
}

/// What the listener and the trigger share.
struct Watch {
    shared: Rc<Shared>,
    version: Rc<Version>,
    /// Where each pattern's base led at the last look.
    roots: RefCell<Vec<PathBuf>>,
    look_at_all: Cell<bool>,
    new_folders: RefCell<BTreeSet<(usize, PathBuf)>>,
    pending: RefCell<HashMap<Rc<Path>, Pending>>,
    by_time: RefCell<BTreeSet<(Duration, Rc<Path>)>>,
    /// What a person has been told cannot be read.
    unreadable: RefCell<HashSet<PathBuf>>,
}

#[derive(Clone, Copy)]
struct Pending {
    due: Duration,
    touch: Touch,
    /// How it looked when it was last due.
    stamp: Option<Mark>,
}

impl Files {
    pub fn new(shared: Rc<Shared>, version: Rc<Version>, bell: Rc<Notify>) -> Self {
        let (roots, new_folders, pending, by_time, unreadable) = Default::default();
        let watch = Rc::new(Watch {
            shared,
            version,
            roots,
            look_at_all: true.into(),
            new_folders,
            pending,
            by_time,
            unreadable,
        });
        let hearing = watch.clone();
        let listener = Rc::new(move |path: &Path, touch| {
            if hearing.hear(path, touch) {
                bell.notify_one();
            }
        });
        Self { watch, listener, poll: None }
    }

    pub fn due(&self) -> Option<Duration> {
        let must_look = self.watch.look_at_all.get() || !self.watch.new_folders.borrow().is_empty();
        let first = self.watch.by_time.borrow().first().map(|(due, _)| *due);
        first.into_iter().chain(self.poll).chain(must_look.then_some(Duration::ZERO)).min()
    }

    /// Deals with one thing that is due.
    pub async fn take(&mut self, memory: &Memory) -> Option<Arrival> {
        let (watch, now) = (self.watch.clone(), self.watch.shared.clock.steady());
        if watch.look_at_all.take() || self.poll.is_some_and(|poll| poll <= now) {
            self.look_at_all(memory).await;
            return None;
        }
        let folder = watch.new_folders.borrow_mut().pop_first();
        if let Some((pattern, folder)) = folder {
            let (heard, _) = self.scan(pattern, &folder, memory).await;
            self.poll = self.poll.or((!heard).then_some(now + POLL));
            return None;
        }
        let path = watch.by_time.borrow().first().filter(|(due, _)| *due <= now)?.1.clone();
        watch.examine(&path, watch.unqueue(&path)?, memory).await
    }

    async fn look_at_all(&mut self, memory: &Memory) {
        let Watch { shared, version, roots, .. } = &*self.watch;
        let found: Vec<_> = version.watch.iter().map(|pattern| resolve(&version.place(&pattern.base)).path).collect();
        roots.replace(found.clone());
        let (mut all_heard, mut cost) = (true, Duration::ZERO);
        for (pattern, root) in found.iter().enumerate() {
            all_heard &= shared.watcher.watch_nearest(root, &self.listener);
            let (heard, took) = self.scan(pattern, root, memory).await;
            (all_heard, cost) = (all_heard && heard, cost + took);
        }
        shared.scan_cost.set(shared.scan_cost.get() + cost);
        self.poll = (!all_heard).then(|| shared.clock.steady() + POLL.max(cost * 50));
    }

    /// Listens to a folder and those in it, and queues the files that have changed. Says whether all will be heard, and the cost.
    async fn scan(&self, at: usize, folder: &Path, memory: &Memory) -> (bool, Duration) {
        let (watch, root) = (&self.watch, self.watch.roots.borrow()[at].clone());
        let pattern = &watch.version.watch[at];
        let depth = pattern.depth.saturating_sub(folder.iter().count().saturating_sub(root.iter().count()));
        let wanted = |entry: &walkdir::DirEntry| {
            let open = || watch.version.view.access(entry.path()) > Access::None;
            (entry.depth() == 0 || pattern.shows(entry.file_name())) && (!entry.file_type().is_dir() || open())
        };
        let (mut heard, mut cost, mut began) = (true, Duration::ZERO, Instant::now());
        let entries =
            walkdir::WalkDir::new(folder).follow_root_links(false).max_depth(depth).into_iter().filter_entry(wanted);
        let complain = |error: walkdir::Error| {
            let cause = error.io_error().filter(|cause| cause.kind() == io::ErrorKind::PermissionDenied);
            cause.zip(error.path()).inspect(|(cause, path)| watch.complain(path, cause));
        };
        for (count, entry) in entries.filter_map(|entry| entry.map_err(complain).ok()).enumerate() {
            let path = entry.path();
            if entry.file_type().is_dir() && entry.depth() < depth {
                heard &= watch.shared.watcher.watch(path, &self.listener);
            } else if entry.file_type().is_file()
                && path.strip_prefix(&root).is_ok_and(|inner| takes(pattern, inner))
                && path.symlink_metadata().is_ok_and(|found| memory.stamps.get(&name(path)) != Some(&stamp(&found)))
                && !watch.pending.borrow().contains_key(path)
            {
                watch.queue(path, Touch::Unknown, watch.version.settle, None);
            }
            if count % 256 == 255 {
                cost += began.elapsed();
                tokio::task::yield_now().await;
                began = Instant::now();
            }
        }
        (heard, cost + began.elapsed())
    }
}

impl Watch {
    /// Says whether it is of any concern.
    fn hear(&self, path: &Path, touch: Touch) -> bool {
        let (settle, mut concerns) = (self.version.settle, false);
        for (at, (pattern, root)) in self.version.watch.iter().zip(&*self.roots.borrow()).enumerate() {
            if touch == Touch::Unknown || root.starts_with(path) {
                concerns |= !self.look_at_all.replace(true);
            }
            let Ok(inner) = path.strip_prefix(root) else { continue };
            let may_hold_more = inner.iter().count() < pattern.depth && inner.iter().all(|name| pattern.shows(name));
            if may_hold_more && matches!(touch, Touch::Created | Touch::Finished) && path.is_dir() {
                concerns |= self.new_folders.borrow_mut().insert((at, path.into()));
            } else if takes(pattern, inner) {
                match touch {
                    Touch::Gone => drop(self.unqueue(path)),
                    Touch::Finished => self.queue(path, touch, settle, None),
                    // A change of mode says nothing of a writer.
                    Touch::Created if self.pending.borrow().contains_key(path) => {}
                    _ => self.queue(path, touch, settle.max(AFTER_CREATION), None),
                }
                concerns = true;
            }
        }
        concerns
    }

    fn queue(&self, path: &Path, touch: Touch, wait: Duration, stamp: Option<Mark>) {
        self.unqueue(path);
        let (path, due) = (Rc::<Path>::from(path), self.shared.clock.steady() + wait);
        self.by_time.borrow_mut().insert((due, path.clone()));
        self.pending.borrow_mut().insert(path, Pending { due, touch, stamp });
    }

    fn unqueue(&self, path: &Path) -> Option<Pending> {
        let (path, pending) = self.pending.borrow_mut().remove_entry(path)?;
        self.by_time.borrow_mut().remove(&(pending.due, path));
        if self.by_time.borrow().is_empty() {
            self.pending.borrow_mut().shrink_to(16);
        }
        Some(pending)
    }

    async fn examine(&self, path: &Path, pending: Pending, memory: &Memory) -> Option<Arrival> {
        let found = path.symlink_metadata().ok().filter(Metadata::is_file)?;
        let (seen, shown) = (stamp(&found), self.shown(path)?);
        let mut arrival = Arrival { changes: vec![Change::Stamp(name(path), seen)], ..Arrival::default() };
        if self.version.view.access(path) == Access::None {
            return None;
        }
        let file = match open_file(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return None,
            opened => opened,
        };
        if let Some(wait) = file.as_ref().ok().and_then(|file| self.unfinished(path, file, pending, seen)) {
            self.queue(path, pending.touch, wait, Some(seen));
            return None;
        }
        let digest = match (file, shown.to_str()) {
            (Ok(file), Some(_)) => hash(file, found.len()).await,
            (Err(error), _) => Err(error),
            (_, None) => Err(io::Error::other("its name is not UTF-8; rename it")),
        };
        if path.symlink_metadata().is_ok_and(|now| stamp(&now) != seen) {
            self.queue(path, pending.touch, self.version.settle, None);
            return None;
        }
        // Without its stamp, the next search finds it again.
        let digest = digest.map_err(|error| self.complain(path, &error)).ok()?;
        let content = Mark::of(&[path.as_os_str().as_encoded_bytes(), digest.as_bytes()]);
        if !memory.marks.contains(&content) {
            arrival.changes.push(Change::Mark(content));
            (arrival.event, arrival.content) = (Some(json!({"path": shown, "sha256": digest})), Some(content));
            arrival.written = Some(changed_at(&found));
        }
        Some(arrival)
    }

    fn complain(&self, path: &Path, error: &io::Error) {
        if self.unreadable.borrow_mut().insert(path.into()) {
            self.shared
                .say(&self.version.name, format_args!("{} waits, as it cannot be read: {error}", path.display()));
        }
    }

    /// How long to wait before another look, unless its writer is through.
    fn unfinished(&self, path: &Path, file: &File, pending: Pending, seen: Mark) -> Option<Duration> {
        // Firefox holds the name with an empty file while it downloads beside it.
        let is_placeholder =
            || file.metadata().is_ok_and(|found| found.len() == 0) && path.with_added_extension("part").exists();
        match (has_writer(file).filter(|open| *open || !is_shared(path)), pending.touch) {
            (Some(true), _) => Some(POLL),
            _ if is_placeholder() => Some(POLL),
            (Some(false), _) | (None, Touch::Finished) => None,
            _ if pending.stamp == Some(seen) => None,
            (None, Touch::Written) => Some(QUIET_UNCLOSED),
            (None, _) => Some(QUIET.max(self.version.settle)),
        }
    }

    /// The path as the script wrote its pattern.
    fn shown(&self, path: &Path) -> Option<PathBuf> {
        self.version.watch.iter().zip(&*self.roots.borrow()).find_map(|(pattern, root)| {
            path.strip_prefix(root).ok().filter(|inner| takes(pattern, inner)).map(|inner| pattern.base.join(inner))
        })
    }
}

/// A draft's name matches only a pattern that spells its ending out. Office's `~$` files hold locks.
fn takes(pattern: &Pattern, inner: &Path) -> bool {
    let name = inner.file_name().unwrap_or_default().as_encoded_bytes();
    let is_draft = |ending: &&str| name.ends_with(ending.as_bytes()) && !pattern.wild().ends_with(ending);
    !name.is_empty() && !name.starts_with(b"~$") && !DRAFTS.iter().any(is_draft) && pattern.matches(inner)
}

fn name(path: &Path) -> Mark {
    Mark::of(&[path.as_os_str().as_encoded_bytes()])
}

fn stamp(found: &Metadata) -> Mark {
    let numbers = [found.ino() as i64, found.len() as i64, found.mtime(), found.ctime(), found.ctime_nsec()];
    Mark::of(&[numbers.map(i64::to_le_bytes).as_flattened()])
}

pub fn changed_at(found: &Metadata) -> f64 {
    found.ctime() as f64 + found.ctime_nsec() as f64 / 1e9
}

/// A large file is read on another thread, so that it holds up no other trigger.
async fn hash(file: File, length: u64) -> io::Result<String> {
    let read = move || {
        let (mut reader, mut digest) =
            (io::BufReader::with_capacity(length.clamp(512, 1 << 18) as usize, file), Sha256::new());
        while let chunk @ [_, ..] = io::BufRead::fill_buf(&mut reader)? {
            let length = chunk.len();
            digest.update(chunk);
            io::BufRead::consume(&mut reader, length);
        }
        Ok(hex::encode(digest.finalize()))
    };
    if length < 1 << 20 { read() } else { tokio::task::spawn_blocking(read).await? }
}
