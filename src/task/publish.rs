//! Keeps what a task's directory shows in line with its journal.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use super::event::Event;
use super::settings::Settings;
use super::status::{Phase, Status};
use super::{Task, account, dir};
use crate::error::Result;

/// What `status.json` shows, since when, and whether there have been records since.
#[derive(Default)]
pub(super) struct Display {
    shown: RefCell<Option<Status>>,
    published: Cell<Option<Instant>>,
    stale: Cell<bool>,
    changed: tokio::sync::Notify,
}

impl Display {
    pub fn fall_behind(&self) {
        self.stale.set(true);
        self.changed.notify_one();
    }
}

impl Task {
    pub(super) fn publish_ending(&self) -> Result<()> {
        super::bulletin::announce_ending(&self.home, &self.state(), self.journal.borrow().end.hash.clone())?;
        let dir = self.dir.borrow();
        match &self.state().result {
            _ if dir.is_gone() => return Ok(()),
            Some(result) => dir.write(dir::RESULT, result.as_bytes()).map(drop)?,
            None => dir.remove(dir::RESULT).map(drop)?,
        }
        self.publish_status()
    }

    /// Keeps the flags that a resting task was given, and brings its directory in line with its journal,
    /// which a crash may have left ahead.
    pub fn reconcile(&self) -> Result<()> {
        let last = self.state().settings.clone();
        if *last != (Settings { verbose: last.verbose, ..self.settings.clone() }) {
            self.record(Event::Configured(self.settings.clone().into()))?;
            self.sync_journal()?;
        }
        let (state, dir) = (self.state(), self.dir.borrow());
        let result_holds = state.result.as_ref().is_none_or(|result| dir.holds(dir::RESULT, result.as_bytes()));
        let status_holds = dir.holds(dir::STATUS, dir::status_text(&state.status()).as_bytes());
        let marked = state.phase == Phase::Waiting && state.status().question.is_none()
            || dir.account_ends_with(account::ROUND_END);
        drop(dir);
        if !(result_holds && status_holds) {
            self.sync_journal()?;
            self.publish_ending()?;
        }
        if marked { Ok(()) } else { self.rebuild_account() }
    }

    /// Returns once `status.json` is behind the journal.
    pub async fn changed(&self) {
        while !self.display.stale.get() {
            self.display.changed.notified().await;
        }
    }

    pub fn publish_status_unless_fresh(&self, age: Duration) -> Result<()> {
        let due = self.display.stale.get() && self.display.published.get().is_none_or(|time| time.elapsed() >= age);
        if due && self.display.shown.borrow().as_ref() != Some(&self.state().status()) {
            return self.publish_status();
        }
        self.display.stale.set(self.display.stale.get() && !due);
        Ok(())
    }

    pub(super) fn publish_status(&self) -> Result<()> {
        self.display.published.set(Some(Instant::now()));
        self.display.stale.set(false);
        self.display.shown.replace(Some(self.state().status()));
        let dir = self.dir.borrow();
        let written = dir.write(dir::STATUS, dir::status_text(&self.state().status()).as_bytes());
        if dir.is_gone() { Ok(()) } else { written.map(drop) }
    }

    /// Undoes what a command did to eva's own files, where no mount could keep it from them.
    pub fn mend_dir(&self, thoroughly: bool) -> Result<()> {
        if !self.gate.exposes_task_dir() {
            return Ok(());
        }
        let replaced = self.dir.borrow_mut().reclaim()?;
        if replaced || thoroughly || !self.dir.borrow().account_is_intact() {
            self.rebuild_account()?;
        }
        self.publish_status()
    }

    fn rebuild_account(&self) -> Result<()> {
        let account = account::rebuild(&self.home.task_journal(&self.origin.id))?;
        let mut dir = self.dir.borrow_mut();
        // An unchanged file stays the one that `tail -f` has open.
        if dir.account_is_intact() && dir.holds(dir::OUTPUT, account.as_bytes()) {
            Ok(())
        } else {
            dir.restart_account(&account)
        }
    }
}
