//! The loop of one trigger: take an event, call the script, commit what it returns, and see that work through.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use tokio::sync::Notify;

use super::book::{Book, Change};
use super::guest::Guest;
use super::loops::{INNOCENT_HOPS, MOST_HOPS, SUSPECT_HOPS, Spell};
use super::queue::Line;
use super::runner::{self, Outcome};
use super::sources::{self, Source};
use super::version::Version;
use super::work::{Callback, Item, Work};
use super::{Aim, Arrival, Shared};
use crate::error::Result;
use crate::task::bulletin::{Entry, HomeEvent};
use crate::task::settings::{Launch, Triggered};

/// How long after a callback its sandbox is ended and its garbage freed.
const LINGER: Duration = Duration::from_secs(1);

pub enum Signal {
    Reload,
    Removed,
    /// Something has happened to the task in this directory.
    Look(PathBuf),
    /// A person's word on a dead letter.
    Letter(PathBuf),
    Attended(u64, Outcome),
    Delivered(u64, Result<(), String>),
}

#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Loading,
    /// No version has loaded, or it is a module.
    Unarmed,
    Armed,
    /// It has nothing more to do, unless it is changed.
    Retired,
    Gone,
}

/// How others reach a trigger, and what they can know of it.
#[derive(Default)]
pub struct Handle {
    signals: RefCell<VecDeque<Signal>>,
    pub id: String,
    pub bell: Rc<Notify>,
    /// Whether its script is running, which the end of the process does not wait for.
    pub in_script: Cell<bool>,
    pub standing: Cell<Standing>,
    /// Those that it was loaded from.
    pub files: RefCell<Vec<PathBuf>>,
    /// Why its file did not load the last time. The cause may lie elsewhere, so it is tried again now and then.
    pub problem: RefCell<Option<String>>,
}

impl Handle {
    pub fn send(&self, signal: Signal) {
        self.signals.borrow_mut().push_back(signal);
        self.bell.notify_one();
    }

    pub fn has_signals(&self) -> bool {
        !self.signals.borrow().is_empty()
    }
}

pub struct Trigger {
    pub(super) shared: Rc<Shared>,
    pub(super) book: Book,
    pub handle: Rc<Handle>,
    pub(super) guest: Option<Guest>,
    pub(super) version: Rc<Version>,
    pub(super) line: Rc<Line>,
    pub(super) sources: Vec<Source>,
    /// The items that are to be taken up, each with its time. The others are under way, or parked.
    pub(super) agenda: BTreeMap<u64, Duration>,
    pub(super) under_way: BTreeSet<u64>,
    /// Those that something has happened to while they were under way.
    stirred: BTreeSet<u64>,
    /// Checks that may be part of a loop, each with its cause.
    held: HashMap<u64, Rc<Spell>>,
    pub(super) ticked: Option<Duration>,
    pub(super) wake: Option<f64>,
    pub(super) rest_at: Option<Duration>,
    pub(super) removed: bool,
    /// With `ONCE`: it takes no more events in this run, though it may in the next.
    pub(super) spent: bool,
}

impl Drop for Trigger {
    fn drop(&mut self) {
        self.line.dismiss();
        self.stand(Standing::Gone);
    }
}

impl Trigger {
    pub fn new(shared: Rc<Shared>, book: Book) -> Self {
        let agenda = book.items.keys().map(|number| (*number, Duration::ZERO)).collect();
        let handle = Rc::new(Handle { id: book.id.clone(), ..Handle::default() });
        let (guest, version, line, sources, under_way, stirred, held) = Default::default();
        let (ticked, wake, rest_at, removed, spent) = Default::default();
        Self {
            shared,
            book,
            handle,
            guest,
            version,
            line,
            sources,
            agenda,
            under_way,
            stirred,
            held,
            ticked,
            wake,
            rest_at,
            removed,
            spent,
        }
    }

    /// Its work is boxed, as room for all of it would be 30 KB for each trigger at rest.
    pub async fn run(mut self) -> Result<()> {
        Box::pin(self.reload()).await?;
        self.inherit_times();
        let bell = self.handle.bell.clone();
        loop {
            let next = Box::pin(self.advance()).await?;
            if self.shared.ending.get() || (self.removed && self.under_way.is_empty()) {
                Box::pin(self.see_notices_through()).await?;
                self.bequeath_times();
                self.save_cursor()?;
                return Box::pin(self.rest(true)).await;
            }
            let _ = tokio::time::timeout(next.saturating_sub(self.shared.clock.steady()), bell.notified()).await;
        }
    }

    /// Does all that is due, and gives the time at which more will be.
    pub async fn advance(&mut self) -> Result<Duration> {
        while !self.shared.ending.get() {
            let signal = self.handle.signals.borrow_mut().pop_front();
            match signal {
                Some(signal) => self.hear(signal).await?,
                None if self.step().await? => {}
                None => break,
            }
            tokio::task::coop::consume_budget().await;
        }
        let next = self.next_time();
        let parked = self.shared.options.aim == Aim::Watch && !self.book.items.is_empty();
        let given_up = self.version.once && self.book.health.pause.is_some();
        self.shared.note_failure(given_up.into());
        let listens = self.shared.options.aim == Aim::Watch && !self.is_retired() && !given_up && self.listens();
        let unread = self.shared.options.aim == Aim::Trial
            && next < self.shared.clock.steady() + self.version.settle + LINGER / 4;
        self.stand(match &self.guest {
            None => Standing::Unarmed,
            _ if parked || listens || unread || !self.under_way.is_empty() || !self.agenda.is_empty() => {
                Standing::Armed
            }
            _ => Standing::Retired,
        });
        Ok(next)
    }

    fn has_notices_under_way(&self) -> bool {
        self.under_way
            .iter()
            .any(|number| self.book.items.get(number).is_some_and(|item| matches!(item.work, Work::Notify(_))))
    }

    pub(super) fn is_notifying(&self) -> bool {
        !self.handle.has_signals() && self.has_notices_under_way()
    }

    /// A successor would send them again.
    async fn see_notices_through(&mut self) -> Result<()> {
        while self.shared.handing_over.get() && self.has_notices_under_way() {
            let signal = self.handle.signals.borrow_mut().pop_front();
            match signal {
                Some(signal @ Signal::Delivered(..)) => self.hear(signal).await?,
                Some(_) => {}
                None => self.handle.bell.notified().await,
            }
        }
        Ok(())
    }

    fn stand(&self, standing: Standing) {
        if self.handle.standing.replace(standing) != standing {
            self.shared.bell.notify_one();
        }
    }

    fn listens(&self) -> bool {
        self.version.schedule.as_ref().is_none_or(|schedule| !schedule.enabled || self.wake.is_some())
    }

    pub(super) fn is_retired(&self) -> bool {
        self.version.once && (self.spent || self.book.retired.as_ref() == Some(&self.version.digest))
    }

    pub(super) fn say(&self, text: impl std::fmt::Display) {
        self.shared.say(&self.version.name, text);
    }

    async fn hear(&mut self, signal: Signal) -> Result<()> {
        match signal {
            Signal::Reload => self.reload().await?,
            Signal::Removed => {
                self.guest.iter().for_each(|_| self.say("its file is gone, so it takes no more work"));
                (self.removed, self.sources) = (true, Vec::new());
                self.line.dismiss();
            }
            Signal::Look(dir) => {
                for (number, _) in
                    self.book.items.iter().filter(|(_, item)| item.work.job().is_some_and(|job| job.dir == dir))
                {
                    match self.under_way.contains(number) {
                        true => drop(self.stirred.insert(*number)),
                        false => drop(self.agenda.entry(*number).or_default()),
                    }
                }
            }
            Signal::Letter(file) => self.obey(&file)?,
            Signal::Attended(number, outcome) => {
                self.under_way.remove(&number);
                self.attended(number, outcome)?;
                if self.stirred.remove(&number) && self.book.items.contains_key(&number) {
                    self.agenda.entry(number).or_default();
                }
            }
            Signal::Delivered(number, outcome) => {
                self.under_way.remove(&number);
                self.delivered(number, outcome)?;
            }
        }
        Ok(())
    }

    /// The new version takes over only once it has loaded.
    pub async fn reload(&mut self) -> Result<()> {
        let (file, first) = (self.book.file.clone(), self.guest.is_none());
        let loaded = match Guest::load(&self.shared, &file, &self.book.state).await {
            Ok(None) if !first || self.shared.loaded_from.contains(&file) => {
                Err(format!("{}: it has no function `check`", file.display()))
            }
            loaded => loaded.map_err(|error| error.to_string()),
        };
        let problem = loaded.as_ref().err().cloned();
        if let Some(problem) = problem.clone().filter(|_| self.handle.problem.replace(problem.clone()) != problem) {
            let kept = if first { "it is skipped" } else { "the last good version goes on" };
            self.shared.refuse(format!("{problem} ({kept})"));
        }
        let guest = loaded.ok().inspect(|_| drop(self.handle.problem.take())).flatten();
        let was_removed = std::mem::take(&mut self.removed);
        if let Some(guest) = guest.filter(|guest| was_removed || guest.version.digest != self.version.digest) {
            self.rest(true).await?;
            self.save_cursor()?;
            self.ticked.take_if(|_| std::mem::take(&mut self.spent) || self.book.retired.is_some());
            self.version = guest.version.clone();
            self.guest = Some(guest);
            self.handle.files.replace(self.version.script.files.clone());
            if self.version.script.files.iter().any(|loaded| *loaded != file) {
                self.shared.look_soon();
            }
            self.wake = self.version.schedule.as_ref().map(|_| 0.0).or(self.wake);
            self.take_over(first)?;
        } else if !was_removed || first {
            return Ok(());
        }
        self.sources = sources::arm(&self.shared, &self.version, &mut self.book, &self.handle.bell)?;
        self.stand(Standing::Armed);
        Ok(())
    }

    /// What it has passed over must not be heard by a version with other topics.
    fn save_cursor(&mut self) -> Result<()> {
        let read = self
            .sources
            .iter()
            .find_map(|source| if let Source::Topics(feed, _) = source { Some(feed.position()) } else { None });
        self.commit(Vec::from_iter(
            read.filter(|read| self.book.cursor.as_ref() != Some(read)).map(|read| Change::Cursor(Some(read))),
        ))
    }

    pub(super) async fn rest(&mut self, for_good: bool) -> Result<()> {
        self.rest_at = None;
        match &mut self.guest {
            Some(guest) => guest.rest(for_good).await,
            None => Ok(()),
        }
    }

    /// Does one thing that is due, and says whether there was one.
    async fn step(&mut self) -> Result<bool> {
        let now = self.shared.clock.steady();
        let open = self.opens().is_some_and(|opens| opens <= now);
        if !self.line.open.replace(open) && open {
            self.shared.queue.admit();
        }
        let is_call =
            |number: &u64| self.book.items.get(number).is_some_and(|item| matches!(item.work, Work::Call(..)));
        let mut due = self.agenda.iter().filter(|(number, time)| **time <= now && (!self.removed || is_call(number)));
        if let Some((&number, _)) = due.next().filter(|_| self.guest.is_some()) {
            self.agenda.remove(&number);
            self.take_up(number).await?;
        } else if let Some(planned) = self.tick_time().filter(|time| *time <= now) {
            // A tick that is a little late does not move the next.
            let on_time =
                self.ticked.is_some() && self.version.interval.is_some_and(|interval| now - planned < interval / 2);
            self.ticked = Some(if on_time { planned } else { now });
            self.wake.take_if(|wake| *wake <= self.shared.clock.wall());
            self.tick().await?;
        } else if let Some((_, at)) = self.next_source().filter(|(due, _)| *due <= now) {
            let arrival = self.sources[at].take(&self.book).await?;
            self.sources.rotate_left(at + 1);
            self.receive(arrival)?;
        } else if self.rest_at.is_some_and(|time| time <= now) {
            self.rest(false).await?;
        } else {
            return Ok(false);
        }
        Ok(true)
    }

    /// Saves the changes as one record, and puts the items that it adds on the agenda.
    pub(super) fn commit(&mut self, changes: Vec<Change>) -> Result<()> {
        for change in &changes {
            if let Change::Put(number, _) = change
                && !self.book.items.contains_key(number)
            {
                self.agenda.insert(*number, Duration::ZERO);
            }
        }
        self.book.commit(changes)
    }

    fn receive(&mut self, Arrival { mut changes, event, content, hops, written }: Arrival) -> Result<()> {
        let Some(mut event) = event else { return self.commit(changes) };
        self.shared.secrets.mask_value(&mut event, &["path"]);
        let cause = written.and_then(|time| self.shared.activity.cause(event["path"].as_str()?.as_ref(), time));
        let hops = cause.as_ref().map_or(hops, |cause| cause.hops);
        if written.is_some() && hops <= INNOCENT_HOPS {
            for (number, _) in self.held.drain() {
                changes.extend(
                    self.book
                        .items
                        .get(&number)
                        .map(|item| Change::Put(number, Item { hops: 0, ..item.clone() }.into())),
                );
                self.agenda.insert(number, Duration::ZERO);
            }
        }
        // A file that comes again takes the place of its dead letter.
        let superseded =
            self.book.dead.iter().filter(|(_, letter)| content.is_some() && letter.item.content == content);
        changes.extend(superseded.map(|(id, _)| Change::Unbury(id.clone())));
        changes.push(self.book.add(Item { hops, content, ..Work::Call(Callback::Check, event).into() }));
        self.held.extend(cause.filter(|_| hops >= SUSPECT_HOPS).map(|cause| (self.book.last_item, cause)));
        self.commit(changes)
    }

    async fn tick(&mut self) -> Result<()> {
        let now = self.shared.clock.wall();
        let mut event = self.version.schedule.as_ref().map_or(json!({}), |schedule| schedule.event(now));
        event["open_tasks"] = self.book.items.values().filter_map(|item| item.work.job()).count().into();
        if self.version.schedule.is_some() && self.shared.options.aim != Aim::Watch {
            event["by_hand"] = true.into();
        }
        self.call(None, Work::Call(Callback::Check, event).into()).await
    }

    async fn take_up(&mut self, number: u64) -> Result<()> {
        let (Some(item), now) = (self.book.items.get(&number).cloned(), self.shared.clock.wall()) else {
            return Ok(());
        };
        if let Some(until) = self.held.get(&number).map(|cause| cause.holds_until(now)).filter(|until| *until > now) {
            self.agenda.insert(number, self.shared.clock.steady_at(until));
            return Ok(());
        }
        self.held.remove(&number);
        let (shared, handle, by) = (self.shared.clone(), self.handle.clone(), self.cause(&item));
        let trial = shared.options.aim == Aim::Trial;
        match item.work {
            Work::Call(Callback::Check, _) if item.hops >= MOST_HOPS => {
                let error = format!(
                    "this looks like a loop: it follows from {MOST_HOPS} reactions in a row, the limit of hops"
                );
                return self.give_up(number, item, error, Vec::new());
            }
            Work::Call(Callback::Check, _) if self.is_retired() => {}
            Work::Call(..) => return self.call(Some(number), item).await,
            Work::Task(job) if trial => {
                shared.show(json!({"trigger": self.version.name, "task": job.asked, "event": job.event}))
            }
            Work::Emit(event) if trial => self.say(format_args!("would emit {} {}", event.topic, event.payload)),
            Work::Notify(_) if trial => {}
            Work::Task(job) => {
                self.book.sync()?;
                self.under_way.insert(number);
                let launch = Launch { dir: job.dir.clone(), trigger: Some(by), ..self.version.launch(&shared) };
                let line = self.line.clone();
                tokio::task::spawn_local(async move {
                    handle.send(Signal::Attended(number, runner::attend(&shared, &line, &job, launch).await));
                });
                return Ok(());
            }
            Work::Notify(notice) => {
                self.under_way.insert(number);
                tokio::task::spawn_local(async move {
                    handle.send(Signal::Delivered(number, notice.deliver(&shared.home).await))
                });
                return Ok(());
            }
            Work::Emit(event) => {
                self.book.sync()?;
                let by = Triggered { hops: item.hops, ..by };
                Entry { trigger: Some(by), ..Entry::new(HomeEvent::Emitted(event)) }.publish(&shared.home)?;
            }
            Work::Resume => {}
        }
        self.commit(vec![Change::Close(number)])
    }

    /// What follows from an item is one hop further.
    pub(super) fn cause(&self, item: &Item) -> Triggered {
        Triggered { id: self.book.id.clone(), hops: item.hops + 1, own_calls: false }
    }

    /// `number` is the item's, unless it is a tick, which is not worth a record.
    async fn call(&mut self, number: Option<u64>, item: Item) -> Result<()> {
        let (by, began) = (self.cause(&item), self.shared.clock.wall());
        let (Some(guest), Work::Call(callback, argument)) = (&mut self.guest, &item.work) else { return Ok(()) };
        if !self.version.callbacks.contains(callback) {
            return self.commit(number.map(Change::Close).into_iter().collect());
        }
        self.handle.in_script.set(true);
        let returned = guest.call(&self.shared, by, *callback, argument).await;
        self.handle.in_script.set(false);
        self.rest_at = Some(self.shared.clock.steady() + LINGER);
        self.shared.worked.set(true);
        match (returned, number) {
            (Ok(returned), _) => self.returned(number, &item, returned),
            // What a stop has cut short is tried again at the next start.
            (Err(_), _) if self.shared.ending.get() => Ok(()),
            (Err(error), Some(number)) => self.raised(number, item, error),
            (Err(error), None) => self.tick_raised(error, began),
        }
    }
}
