//! Starts, reloads and ends triggers as their files come and go.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::signal::unix::{SignalKind, signal};

use super::book::{Book, id_of};
use super::clock::Clock;
use super::handover::{self, Baton, Upgrade};
use super::letters::{self, MAILBOX};
use super::survey::{check, is_trigger_file, list};
use super::topics::Feed;
use super::trigger::{Handle, Signal, Standing, Trigger};
use super::watcher::Listener;
use super::{Aim, News, Options, Shared, listen};
use crate::error::{At, Error, Kind, Result};
use crate::folder::entries;
use crate::home::Home;
use crate::task::bulletin::HomeEvent;
use crate::task::launch::allow_open_files;

/// How often the clocks are compared, as a sleep of the machine wakes no timer.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// Looking for changes that raised no event takes no more than one part in so many of the time.
const SCAN_SHARE: u32 = 4000;
const RETRY: Duration = Duration::from_secs(30);
const TIME_TO_END: Duration = Duration::from_secs(2);

struct Known {
    handle: Rc<Handle>,
    /// Of the file and its modules, when it was last told to load.
    stamps: Vec<Option<[i64; 4]>>,
    removed: bool,
}

struct Hub {
    shared: Rc<Shared>,
    triggers: BTreeMap<PathBuf, Known>,
    /// Files that could not be taken on, of which a person has been told.
    refused: RefCell<BTreeSet<PathBuf>>,
    listener: Listener,
    feed: Feed,
    /// When files that did not load were last tried again.
    retried: Instant,
    /// The upgrade to follow, and the binary of the last that was tried.
    upgrade: Option<Upgrade>,
    tried: u64,
}

/// Gives the exit code.
pub async fn run(home: Rc<Home>, mut options: Options, tell: Box<dyn Fn(News)>) -> Result<u8> {
    let [interrupt, terminate, lease] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::io()].map(signal);
    let (mut interrupt, mut terminate, _lease) =
        (interrupt.at("SIGINT")?, terminate.at("SIGTERM")?, lease.at("SIGIO")?);
    let pool = id_of(&options.paths.iter().fold(home.path.clone(), |all, path| all.join(id_of(path))).join("reflect"));
    (options.launch.pool, options.launch.background) = (Some(pool.clone()), true);
    ["triggers", "ledgers", MAILBOX].iter().try_for_each(|folder| home.folder(folder).map(drop))?;
    let shared = Shared::new(home, options, Clock::real(), tell);
    check(&shared.home, &shared.options)?.iter().for_each(|warning| shared.say("eva", warning));
    let mut baton = Baton::take();
    if let Some(triggers) = baton.trial.take() {
        return handover::prove_fit(&shared, &triggers).await;
    }
    shared.baton.replace(Baton { tasks: Vec::new(), ..baton });
    let lock = (shared.options.aim == Aim::Watch).then(|| lock(&shared.home, &pool)).transpose()?;
    let mut hub = Hub::new(shared.clone())?;
    let mut ready = Some(match &shared.options.listen {
        Some(address) => format!(", and webhooks at http://{}", listen::start(shared.clone(), address).await?),
        None => String::new(),
    });
    shared.spend(Default::default());
    hub.look(true)?;
    let mut pulse = Pulse::new(&shared.clock);
    let code = loop {
        let next = hub.attend(&mut pulse)?;
        let count = |standing| hub.triggers.values().filter(|known| known.handle.standing.get() == standing).count();
        let (loading, armed, retired) = (count(Standing::Loading), count(Standing::Armed), count(Standing::Retired));
        let may_get_more = shared.options.aim == Aim::Watch && shared.loaded_from.iter().any(|path| !path.is_file());
        if ready.is_some() && loading + armed + retired == 0 && !may_get_more {
            return Err(Error::usage("there is no trigger to run"));
        }
        if let Some(more) = ready.take_if(|_| loading == 0).filter(|_| shared.options.aim == Aim::Watch) {
            let (count, holder) = (armed + retired, serde_json::json!(shared.baton.borrow().holder).to_string());
            lock.iter()
                .try_for_each(|lock| lock.set_len(0).and_then(|()| lock.write_all_at(holder.as_bytes(), 0)))
                .at(&pool)?;
            (shared.tell)(News::Ready(format!(
                "ready, with {count} trigger{}{more}",
                if count == 1 { "" } else { "s" }
            )));
        }
        if loading + armed == 0 && (retired > 0 || shared.options.aim != Aim::Watch) && !shared.options.stay {
            break shared.code.get();
        }
        if let Some(upgrade) = hub.upgrade.take_if(|_| ready.is_none()) {
            hub.hand_over(upgrade).await?;
        }
        tokio::select! {
            _ = interrupt.recv() => break 130,
            // A service manager takes any other code for a failure.
            _ = terminate.recv() => break if shared.options.stay { 0 } else { 130 },
            _ = tokio::time::timeout(next.saturating_sub(shared.clock.steady()), shared.bell.notified()) => {}
        }
    };
    hub.end().await;
    Ok(code)
}

/// Keeps a second process off the same paths, even while they have no trigger.
fn lock(home: &Home, pool: &str) -> Result<std::fs::File> {
    let path = home.path.join(format!("triggers/{pool}.lock"));
    let lock = std::fs::File::options().append(true).create(true).open(&path).at(&path)?;
    crate::journal::Writer::try_lock(&lock)
        .then_some(lock)
        .ok_or(Error::new(Kind::Busy, "another process is running these triggers"))
}

/// The hub's own times.
struct Pulse {
    beat_at: Duration,
    scanned: Duration,
    /// The wall clock less the steady one.
    offset: f64,
    worked: bool,
}

impl Pulse {
    fn new(clock: &Clock) -> Self {
        let now = clock.steady();
        Self { beat_at: now + HEARTBEAT, scanned: now, worked: true, offset: clock.wall() - now.as_secs_f64() }
    }
}

impl Hub {
    fn new(shared: Rc<Shared>) -> Result<Self> {
        let hearing = shared.clone();
        let listener = Rc::new(move |path: &Path, touch| {
            let mailbox = hearing.home.path.join(MAILBOX);
            let on_the_way = hearing.loaded_from.iter().any(|loaded| loaded.starts_with(path));
            if touch == super::watcher::Touch::Unknown
                || on_the_way
                || is_trigger_file(path)
                || path.starts_with(mailbox)
            {
                hearing.look_soon();
            }
        });
        let feed = Feed::new(shared.clone(), Feed::end(&shared.home)?, shared.bell.clone())?;
        Ok(Self {
            shared,
            triggers: BTreeMap::new(),
            refused: Default::default(),
            listener,
            feed,
            retried: Instant::now(),
            upgrade: None,
            tried: 0,
        })
    }

    /// Does what is due, and gives the time at which more will be.
    fn attend(&mut self, pulse: &mut Pulse) -> Result<Duration> {
        let (shared, now) = (self.shared.clone(), self.shared.clock.steady());
        if pulse.beat_at <= now {
            let fresh = Pulse::new(&shared.clock);
            let jumped = (fresh.offset - pulse.offset).abs() > 0.02;
            self.triggers.values().filter(|_| jumped).for_each(|known| known.handle.bell.notify_one());
            let scan = now - pulse.scanned >= shared.scan_cost.get() * SCAN_SHARE;
            if scan {
                shared.scan_cost.take();
                shared.watcher.doubt();
            }
            shared.queue.closed.get().then(|| shared.spend(Default::default()));
            (shared.options.aim == Aim::Watch).then(|| super::errands::sweep_if_due(&shared));
            let worked = shared.worked.take();
            if pulse.worked && !worked {
                crate::sandbox::system::return_free_memory();
            }
            let offset = if jumped { fresh.offset } else { pulse.offset };
            *pulse = Pulse { scanned: if scan { now } else { pulse.scanned }, offset, worked, ..fresh };
        }
        if shared.look_at.get().is_some_and(|time| time <= now) && shared.options.aim == Aim::Watch {
            self.look(false)?;
        }
        while self.feed.due().is_some_and(|due| due <= now) {
            let Some(entry) = self.feed.next_entry()? else { break };
            let (HomeEvent::State { dir, .. } | HomeEvent::Answered { dir }) = entry.event else { continue };
            let by = entry.trigger.filter(|by| !by.own_calls && entry.parent.is_none());
            let known = by.and_then(|by| self.triggers.values().find(|known| known.handle.id == by.id));
            known.inspect(|known| known.handle.send(Signal::Look(dir)));
        }
        let look_at = shared.look_at.get().filter(|_| shared.options.aim == Aim::Watch);
        Ok([look_at, self.feed.due()].into_iter().flatten().fold(pulse.beat_at, Duration::min))
    }

    /// Brings the triggers in line with the files. At the start, one that another process runs is an error.
    fn look(&mut self, at_start: bool) -> Result<()> {
        let (shared, began) = (self.shared.clone(), Instant::now());
        let mailbox = shared.home.path.join(MAILBOX);
        let loaded = self.triggers.values().flat_map(|known| known.handle.files.borrow().clone());
        let named =
            shared.loaded_from.iter().map(|path| if is_trigger_file(path) { path.clone() } else { path.join("*") });
        let folders: BTreeSet<_> =
            named.chain(loaded).filter_map(|file| Some(file.parent()?.to_owned())).chain([mailbox.clone()]).collect();
        let deaf = folders.iter().filter(|folder| !shared.watcher.watch_nearest(folder, &self.listener)).count();
        shared.look_at.set((deaf > 0).then(|| shared.clock.steady() + Duration::from_secs(1)));

        self.upgrade =
            handover::due(&shared).filter(|upgrade| upgrade.binary != self.tried && shared.options.aim == Aim::Watch);
        let files = list(&shared.loaded_from);
        allow_open_files(8 * (files.len() as u64 + shared.home.config.max_agents.get()) + 256);
        // A script that spins as it loads takes seconds to fail, so it is not tried at every look.
        let in_doubt = self.retried.elapsed() > RETRY;
        self.retried = if in_doubt { began } else { self.retried };
        self.triggers.retain(|_, known| known.handle.standing.get() != Standing::Gone);
        // What does not load may be waiting for a module beside it.
        let is_module = |file: &PathBuf, known: &Known| {
            known.handle.standing.get() == Standing::Unarmed && stamps(file, &known.handle) != known.stamps
        };
        let in_doubt = in_doubt
            || self.triggers.iter().any(|(file, known)| is_module(file, known))
            || files.len() > self.triggers.len();
        for (file, known) in &mut self.triggers {
            let (stamps, removed) = (stamps(file, &known.handle), !files.contains(file));
            match removed {
                true if !known.removed => known.handle.send(Signal::Removed),
                false
                    if known.removed
                        || stamps != known.stamps
                        || (in_doubt && known.handle.problem.borrow().is_some()) =>
                {
                    known.handle.send(Signal::Reload)
                }
                _ => {}
            }
            (known.stamps, known.removed) = (stamps, removed);
        }
        let mut books = Vec::new();
        for file in files.into_iter().filter(|file| !self.triggers.contains_key(file)) {
            match self.open(&file) {
                Ok(book) => books.push(book),
                Err(error) if at_start && error.kind == Kind::Busy => return Err(error),
                Err(error) if self.refused.borrow_mut().insert(file) => shared.refuse(error.to_string()),
                Err(_) => {}
            }
        }
        books.into_iter().for_each(|book| self.start(book));
        for file in entries(&mailbox).filter(|_| shared.options.aim == Aim::Watch) {
            let addressed = |known: &&Known| letters::order_in(&file).is_some_and(|(id, ..)| known.handle.id == id);
            self.triggers.values().find(addressed).inspect(|known| known.handle.send(Signal::Letter(file.clone())));
        }
        shared.scan_cost.set(shared.scan_cost.get() + began.elapsed());
        Ok(())
    }

    fn open(&self, file: &Path) -> Result<Book> {
        let home = &self.shared.home;
        file.to_str().ok_or("its name is not UTF-8; rename it").input_at(file)?;
        match self.shared.options.aim {
            Aim::Watch => Book::open(home, file),
            Aim::Trial => Book::borrow(home, file),
            // What `eva reflect` has left undone is not for this run to take up.
            Aim::RunNow => Book::open(home, file)
                .ok()
                .filter(|book| book.items.is_empty())
                .map_or_else(|| Book::borrow(home, file), Ok),
        }
    }

    /// A trigger that ends in an error, as on a full disk, is started again at the next look.
    fn start(&mut self, book: Book) {
        let (file, shared) = (book.file.clone(), self.shared.clone());
        let trigger = Trigger::new(shared.clone(), book);
        let handle = trigger.handle.clone();
        self.refused.borrow_mut().remove(&file);
        self.triggers.insert(file.clone(), Known { stamps: stamps(&file, &handle), handle, removed: false });
        tokio::task::spawn_local(async move {
            let ended = trigger.run().await.inspect_err(|error| shared.say(&file.to_string_lossy(), error));
            shared.note_failure(u8::from(ended.is_err()));
            tokio::time::sleep(HEARTBEAT * u32::from(ended.is_err())).await;
            shared.look_soon();
        });
    }

    /// Returns only if this process stays as it is, or has nothing to become.
    async fn hand_over(&mut self, upgrade: Upgrade) -> Result<()> {
        let (shared, is_sound) =
            (&self.shared, |known: &Known| !known.removed && known.handle.problem.borrow().is_none());
        let sound = self.triggers.iter().filter(|(_, known)| is_sound(known)).map(|(file, _)| file.clone());

        if !handover::try_successor(shared, &upgrade, sound.collect()).await {
            // It is not tried again if it could not be put away. Otherwise the next candidate may get its inode.
            self.tried = handover::due(shared).map_or(0, |stuck| stuck.binary);
            return Ok(());
        }
        shared.say("eva", "handing over to the new binary");
        shared.handing_over.set(true);
        self.end().await;
        // A callback that was cut short would be called twice.
        while shared.queue.running.get() > 0
            || self.triggers.values().any(|known| known.handle.standing.get() != Standing::Gone)
        {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Err(shared.baton.take().pass(&shared.home, &upgrade))
    }

    /// Stops the running tasks, which go on at the next start.
    async fn end(&self) {
        let (shared, began) = (&self.shared, Instant::now());
        shared.ending.set(true);
        shared.queue.closed.set(true);
        shared.closing.notify_waiters();
        self.triggers.values().for_each(|known| known.handle.bell.notify_one());
        let at_work = || {
            self.triggers
                .values()
                .any(|known| known.handle.standing.get() != Standing::Gone && !known.handle.in_script.get())
        };
        while (shared.queue.running.get() > 0 || at_work()) && began.elapsed() < TIME_TO_END {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
    }
}

fn stamps(file: &Path, handle: &Handle) -> Vec<Option<[i64; 4]>> {
    let stamp = |file: &Path| {
        file.metadata().ok().map(|found| [found.ino() as i64, found.len() as i64, found.ctime(), found.ctime_nsec()])
    };
    [file].into_iter().chain(handle.files.borrow().iter().skip(1).map(PathBuf::as_path)).map(stamp).collect()
}
