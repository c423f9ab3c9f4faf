//! The one inotify instance of a process, shared by all that listen to folders.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Bound;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};

use notify::event::{AccessKind, EventKind, ModifyKind, RenameMode};
use notify::{EventKindMask, RecommendedWatcher, RecursiveMode, Watcher as _};
use tokio::sync::mpsc::unbounded_channel;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Touch {
    /// Made, or given another mode or owner.
    Created,
    Written,
    /// Closed by a writer, or moved into place.
    Finished,
    Gone,
    /// Events may have been lost, so it is time to look at everything. This comes with no path.
    Unknown,
}

/// It hears for as long as its owner keeps it.
pub type Listener = Rc<Hear>;
type Hear = dyn Fn(&Path, Touch);

#[derive(Default)]
struct Watched {
    /// `None` while the system does not watch it.
    inode: Option<u64>,
    listeners: Vec<Weak<Hear>>,
}

#[derive(Default)]
pub struct Watcher {
    /// The user may have no inotify instance left, and then all is polled.
    system: RefCell<Option<RecommendedWatcher>>,
    watched: RefCell<BTreeMap<PathBuf, Watched>>,
    by_hand: bool,
}

impl Watcher {
    /// One whose owner calls [`Self::doubt`] after each change.
    pub fn by_hand() -> Rc<Self> {
        Rc::new(Self { by_hand: true, ..Self::default() })
    }

    pub fn start() -> Rc<Self> {
        let (sender, mut events) = unbounded_channel();
        let kinds = EventKindMask::CREATE
            | EventKindMask::REMOVE
            | EventKindMask::MODIFY_DATA
            | EventKindMask::MODIFY_NAME
            | EventKindMask::MODIFY_META
            | EventKindMask::ACCESS_CLOSE;
        let config = notify::Config::default().with_event_kinds(kinds);
        let system = RecommendedWatcher::new(move |event| drop(sender.send(event)), config).ok().into();
        let watcher = Rc::new(Self { system, ..Self::default() });
        let relay = Rc::downgrade(&watcher);
        tokio::task::spawn_local(async move {
            while let Some((event, watcher)) = events.recv().await.zip(relay.upgrade()) {
                watcher.relay(event);
            }
        });
        watcher
    }

    /// Listens to a file, or to the entries of a folder. Says whether every change there will be heard.
    pub fn watch(&self, path: &Path, listener: &Listener) -> bool {
        let mut all = self.watched.borrow_mut();
        let (watched, listener) = (all.entry(path.into()).or_default(), Rc::downgrade(listener));
        if !watched.listeners.iter().any(|known| known.ptr_eq(&listener)) {
            watched.listeners.push(listener);
        }
        let inode = path.metadata().ok().map(|found| found.ino());
        if watched.inode != inode {
            let mut system = self.system.borrow_mut();
            watched.inode = inode.filter(|_| {
                self.by_hand
                    || system.as_mut().is_some_and(|system| system.watch(path, RecursiveMode::NonRecursive).is_ok())
            });
        }
        watched.inode.is_some() && !is_shared(path)
    }

    /// Listens to a folder, or while it is missing to the nearest above it.
    pub fn watch_nearest(&self, folder: &Path, listener: &Listener) -> bool {
        let nearest = || folder.ancestors().find(|above| above.is_dir()).unwrap_or(folder);
        loop {
            let found = nearest();
            let heard = self.watch(found, listener);
            // The next one down may have been made just before the watch.
            if nearest() == found {
                return heard;
            }
        }
    }

    /// Has every listener look at all that it watches, and lets go of what nobody listens to.
    pub fn doubt(&self) {
        self.watched.borrow_mut().retain(|path, watched| {
            watched.listeners.retain(|listener| listener.strong_count() > 0);
            let wanted = !watched.listeners.is_empty() && watched.inode.is_some();
            self.system.borrow_mut().iter_mut().filter(|_| !wanted).for_each(|system| drop(system.unwatch(path)));
            !watched.listeners.is_empty()
        });
        let listeners: Vec<_> = self.watched.borrow().values().flat_map(|watched| watched.listeners.clone()).collect();
        listeners.iter().filter_map(Weak::upgrade).for_each(|listener| listener("".as_ref(), Touch::Unknown));
    }

    fn relay(&self, event: notify::Result<notify::Event>) {
        let Some(event) = event.ok().filter(|event| !event.need_rescan()) else {
            self.forget("/".as_ref());
            return self.doubt();
        };
        let touch = match event.kind {
            EventKind::Modify(ModifyKind::Name(RenameMode::Both)) => return,
            EventKind::Remove(_) | EventKind::Modify(ModifyKind::Name(RenameMode::From)) => Touch::Gone,
            EventKind::Access(AccessKind::Close(_)) | EventKind::Modify(ModifyKind::Name(_)) => Touch::Finished,
            EventKind::Create(_) | EventKind::Modify(ModifyKind::Metadata(_)) => Touch::Created,
            _ => Touch::Written,
        };
        for path in &event.paths {
            if touch == Touch::Gone {
                self.forget(path);
            }
            let listeners = |path| self.watched.borrow().get(path).map(|watched| watched.listeners.clone());
            let listeners: Vec<_> = path.ancestors().take(2).filter_map(listeners).flatten().collect();
            listeners.iter().filter_map(Weak::upgrade).for_each(|listener| listener(path, touch));
        }
    }

    /// A folder that is made anew often gets the old one's inode.
    fn forget(&self, path: &Path) {
        let mut all = self.watched.borrow_mut();
        let from_here = all.range_mut::<Path, _>((Bound::Included(path), Bound::Unbounded));
        from_here.take_while(|(inner, _)| inner.starts_with(path)).for_each(|(_, watched)| watched.inode = None);
    }
}

/// Whether another machine may write here, which raises no event and holds no lease.
pub fn is_shared(path: &Path) -> bool {
    // NFS, SMB in three versions, FUSE (with virtiofs and sshfs), 9P, Ceph, Lustre and VirtualBox.
    const SHARED: [u32; 9] =
        [0x6969, 0x517b, 0xff53_4d42, 0xfe53_4d42, 0x6573_5546, 0x0102_1997, 0x00c3_6400, 0x0bd0_0bd0, 0x786f_4256];
    rustix::fs::statfs(path).is_ok_and(|system| SHARED.contains(&(system.f_type as u32)))
}
