//! `eva reflect`: turns time, files and events into ordinary tasks.
//!
//! Each file is a [`trigger`] with a loop, a Lua machine and a [`book`] of its own. The [`hub`] starts
//! and ends them as their files come and go.

pub mod book;
pub mod calendar;
pub mod clock;
mod crontab;
mod errands;
mod files;
mod guest;
pub mod handover;
mod health;
pub mod hub;
pub mod letters;
pub mod listen;
mod loops;
pub mod notice;
mod outcomes;
mod queue;
pub mod rehearsal;
mod runner;
pub mod schedule;
mod sources;
mod spend;
pub mod survey;
mod tail;
#[cfg(test)]
mod tests;
mod timing;
mod topics;
mod trigger;
mod version;
mod watcher;
mod work;

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;
use tokio::sync::Notify;

use crate::gate::Usage;
use crate::home::Home;
use crate::home::secrets::Secrets;
use crate::task::settings::Launch;
use crate::units::Span;
use book::{Change, Mark};
use clock::Clock;

#[derive(Default, Clone, Copy, PartialEq, Eq)]
pub enum Aim {
    #[default]
    Watch,
    /// Calls `check` for what there is now, and shows the tasks. Nothing is started, changed or remembered.
    Trial,
    /// Runs a schedule's task once, outside its slots.
    RunNow,
}

#[derive(Default)]
pub struct Options {
    /// Files and folders. With none, the home's.
    pub paths: Vec<PathBuf>,
    /// The flags that every task gets.
    pub launch: Launch,
    pub wait: Span,
    pub listen: Option<String>,
    /// Goes on when no trigger is left.
    pub stay: bool,
    pub aim: Aim,
}

pub enum News {
    /// For a person.
    Line(String),
    /// A task's ending, or in a trial the task itself.
    Row(Value),
    Ready(String),
}

/// What a source has found.
#[derive(Default)]
struct Arrival {
    /// Its new position.
    changes: Vec<Change>,
    event: Option<Value>,
    content: Option<Mark>,
    /// An event knows its hops. For a file they are inferred from when it was written.
    hops: u32,
    written: Option<f64>,
}

/// What the triggers of one process have in common.
struct Shared {
    home: Rc<Home>,
    options: Options,
    /// The default one, if there is any that is safe.
    workspace: Option<PathBuf>,
    /// The files and folders that were named, which no task may change.
    loaded_from: Vec<PathBuf>,
    clock: Clock,
    secrets: Secrets,
    tell: Box<dyn Fn(News)>,
    watcher: Rc<watcher::Watcher>,
    queue: Rc<queue::Queue>,
    activity: loops::Activity,
    scheduler: guest::Engine,
    /// The time that has gone into looking for changes that raised no event.
    scan_cost: Cell<Duration>,
    /// The hub's.
    bell: Rc<Notify>,
    /// When the hub is to look at the triggers' files again.
    look_at: Cell<Option<Duration>>,
    /// Rings when the queue closes.
    closing: Notify,
    ending: Cell<bool>,
    /// Whether it ends in order to go on as another binary, and what that will be told.
    handing_over: Cell<bool>,
    baton: RefCell<handover::Baton>,
    /// Whether a script has been called since the hub last looked.
    worked: Cell<bool>,
    /// The exit code, if the process ends because no trigger is left.
    code: Cell<u8>,
}

impl Shared {
    fn new(home: Rc<Home>, options: Options, clock: Clock, tell: Box<dyn Fn(News)>) -> Rc<Self> {
        let Launch { cwd, workspace, .. } = &options.launch;
        let workspace = workspace.clone().or(crate::task::is_safe_workspace(cwd, &home).then(|| cwd.clone()));
        let own = || home.trigger_folders().into();
        let loaded_from = Some(options.paths.clone()).filter(|paths| !paths.is_empty()).unwrap_or_else(own);
        let secrets = crate::model::catalog::secrets(&home);
        // A scenario must go the same way each time.
        let (watcher, queue) = match home.stage {
            Some(_) => (watcher::Watcher::by_hand(), queue::Queue::new(1)),
            None => (watcher::Watcher::start(), queue::Queue::new(home.config.max_agents.get())),
        };
        let (activity, scheduler, scan_cost, bell, look_at, closing, ending, worked, code) = Default::default();
        Rc::new(Self {
            home,
            options,
            workspace,
            loaded_from,
            clock,
            secrets,
            tell,
            watcher,
            queue,
            activity,
            scheduler,
            scan_cost,
            bell,
            look_at,
            closing,
            ending,
            handing_over: false.into(),
            baton: Default::default(),
            worked,
            code,
        })
    }

    fn say(&self, name: &str, text: impl Display) {
        // An error of Lua starts with the name already.
        let text = text.to_string();
        let line = if text.starts_with(&format!("{name}:")) { text } else { format!("{name}: {text}") };
        (self.tell)(News::Line(self.secrets.mask(line).into()));
    }

    fn show(&self, row: Value) {
        (self.tell)(News::Row(row));
    }

    /// Not at once, as an editor saves in several steps.
    fn look_soon(&self) {
        let soon = self.clock.steady() + Duration::from_millis(40);
        self.look_at.set(Some(self.look_at.get().map_or(soon, |planned| planned.min(soon))));
        self.bell.notify_one();
    }

    /// Reports a file that does not load.
    fn refuse(&self, error: String) {
        self.say("eva", &error);
        self.note_failure(if self.options.aim == Aim::Watch { 0 } else { 2 });
        self.notify("failed", error);
    }

    /// A notice that belongs to no trigger's book.
    fn notify(&self, state: &str, text: String) {
        if let Some(to) = self.home.config.notify.clone().filter(|_| self.options.aim == Aim::Watch) {
            let message = notice::Message {
                text: self.secrets.mask(text).into(),
                name: "eva".into(),
                state: state.into(),
                dir: None,
            };
            tokio::task::spawn_local(notice::Notice { to, message }.insist(self.home.clone(), 12));
        }
    }

    fn note_failure(&self, code: u8) {
        self.code.set(if self.code.get() == 0 { code } else { self.code.get() });
    }

    /// Adds to the day's spend. Past the cap, running tasks are stopped, and wait with the others.
    fn spend(&self, more: Usage) {
        let capped = spend::add(&self.home, more, self.clock.wall()).unwrap_or_else(|error| {
            Some(spend::Capped {
                reason: format!("work waits, as its cost cannot be recorded: {error}"),
                is_news: false,
            })
        });
        let capped = capped.filter(|_| self.options.aim == Aim::Watch);
        let was_closed = self.queue.closed.replace(capped.is_some() || self.ending.get());
        match capped {
            Some(spend::Capped { reason, is_news }) if !was_closed => {
                self.say("eva", &reason);
                self.closing.notify_waiters();
                is_news.then(|| self.notify("paused", reason));
            }
            _ => self.queue.admit(),
        }
    }
}
