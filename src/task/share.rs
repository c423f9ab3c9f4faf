//! A task's share of what its tree has: a slot to work in, and the accounts that it spends from.

use std::cell::{Cell, RefCell};
use std::fs::File;
use std::time::Duration;

use super::Task;
use crate::error::Result;

#[derive(Default)]
pub(super) struct Share {
    /// This task's place among `max_agents`.
    slot: RefCell<Option<File>>,
    /// How many waits for children are under way.
    waits: Cell<usize>,
}

/// While this lives, the task holds no slot and its clock stands still.
pub struct Waiting<'a>(&'a Task);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        let waits = &self.0.share.waits;
        waits.set(waits.get() - 1);
        self.0.run_clock(waits.get() == 0);
    }
}

impl Task {
    pub fn waiting(&self) -> Waiting<'_> {
        self.share.waits.set(self.share.waits.get() + 1);
        self.share.slot.take();
        self.run_clock(false);
        Waiting(self)
    }

    /// Returns once this task may work. Slots are file locks, which cannot be waited for as a set.
    pub async fn take_slot(&self) -> Result<()> {
        let (mut pause, mut waiting) = (Duration::from_millis(1), None);
        let pool = self.settings.pool.clone().or(self.gate.ledger.borrow().accounts.first().cloned());
        while let Some(pool) = pool.as_ref().filter(|_| self.share.slot.borrow().is_none()) {
            let slot = self.gate.ledger.borrow().try_slot(pool, self.max_agents())?;
            if slot.is_some() {
                self.share.slot.replace(slot);
                break;
            }
            waiting.get_or_insert_with(|| self.waiting());
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(50));
        }
        Ok(())
    }

    /// The most agents of this tree that work at once.
    pub fn max_agents(&self) -> u64 {
        let inherited = self.settings.inherited.as_ref().map(|inherited| inherited.max_agents);
        inherited.or(self.settings.jobs).unwrap_or(self.home.config.max_agents.get())
    }

    /// Gives this task an account, if its children need one to hold them to its limits.
    pub(super) fn open_account(&self) -> Result<()> {
        let (mut ledger, budget) = (self.gate.ledger.borrow_mut(), self.gate.budget);
        let shared = |budget: crate::gate::Budget| (budget.tokens, budget.usd, budget.children);
        let own_limits =
            self.settings.inherited.as_ref().is_none_or(|inherited| shared(inherited.budget) != shared(budget));
        if own_limits && !ledger.accounts.contains(&self.origin.id) {
            ledger.open_account(&self.home, &self.origin.id, budget, self.state().total_usage())?;
        }
        Ok(())
    }

    /// A task that rests or has ended takes no place from the others.
    pub(super) fn release_slot(&self) {
        self.share.slot.take();
    }
}
