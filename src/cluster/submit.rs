//! Gathers the children that are ready into job arrays, each with its share of the budget.

use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::job::{Fate, Job};
use super::order::{Item, Order};
use super::{Cluster, POLL, slurm, terms};
use crate::error::{Error, Result};
use crate::gate::Amount;
use crate::task::event::Event;
use crate::task::jobs::{Batch, JobId};
use crate::task::settings::Launch;

/// While children keep coming, they wait this long for others to fill an array.
const GATHERING: Duration = Duration::from_secs(5);

impl Cluster<'_> {
    pub(super) async fn submit_arrays(&self) -> Result<Infallible> {
        let (home, mut seen, mut since) = (&self.task.home, 0, Instant::now());
        let (config, array_size) = (&home.config.slurm, slurm::array_size(home).await);
        let mut most_jobs = config.jobs.get();
        loop {
            tokio::time::sleep(POLL).await;
            let open = self.jobs.borrow().len();
            if open == 0 && self.ready.borrow().is_empty() {
                self.feed_hungry();
            }
            let (ready, room) = (self.ready.borrow().len(), most_jobs.saturating_sub(open).min(array_size));
            let is_growing =
                std::mem::replace(&mut seen, ready) < ready && ready < room.saturating_mul(config.items.get());
            since = if ready == 0 { Instant::now() } else { since };
            // Each free place would otherwise become an array of its own.
            let is_worth_it = room >= most_jobs.div_ceil(10).min(array_size).min(ready.div_ceil(config.items.get()));
            if ready == 0 || !is_worth_it || (is_growing && since.elapsed() < GATHERING) {
                continue;
            }
            match self.submit(ready.min(room.saturating_mul(config.items.get()))).await {
                Ok(()) => {}
                Err(refusal) if slurm::is_submit_limit(&refusal) && most_jobs > 1 => {
                    most_jobs = ((open + ready.div_ceil(config.items.get()).min(room)) / 2).max(1)
                }
                Err(refusal) => return Err(refusal.hint("see `[slurm]` in config.toml")),
            }
        }
    }

    fn feed_hungry(&self) {
        let mut hungry = self.hungry.borrow_mut();
        if self.portion.get() == 0 {
            hungry.drain(..).for_each(|launch| self.tell(&launch.dir, Fate::Starved));
        }
        let count = hungry.len().min(self.portion.get());
        self.sharing.set((count > 0).then_some(count));
        self.ready.borrow_mut().extend(hungry.drain(..count));
    }

    async fn submit(&self, count: usize) -> Result<()> {
        let (task, config, name) = (self.task, &self.task.home.config.slurm, crate::units::new_id());
        let unplaced = self.unended.get().saturating_sub(
            task.state().jobs.placed.len() + self.hungry.borrow().len() * usize::from(self.sharing.get().is_some()),
        );
        let claimants = unplaced.max(count);
        let share = task.gate.ledger.borrow().share(claimants as u64)?;
        let mut parent = task.as_parent()?;
        parent.inherited.max_agents = config.agents.get() as u64;
        let launches: Vec<_> = self.ready.borrow_mut().drain(..count).collect();
        let order = |launches: &[Launch]| {
            let items = launches.iter().map(|launch| Item::new(task, launch.clone())).collect::<Result<_>>()?;
            Ok(Order { parent: parent.clone(), share, items })
        };
        let script =
            self.spool.write(task, &name, launches.chunks(config.items.get()).map(order), (&self.kit, &self.pinned))?;
        let named = |launch: &Launch| launch.dir.file_name().unwrap_or_default().to_string_lossy().into();
        let jobs: Vec<Vec<_>> =
            launches.chunks(config.items.get()).map(|launches| launches.iter().map(named).collect()).collect();
        let made: Vec<_> =
            (0..jobs.len()).map(|index| Job::new(&self.spool, JobId { batch: name.clone(), index })).collect();
        task.gate.ledger.borrow().rebook(Amount::default(), Amount::of(share, count))?;
        task.record(Event::JobsSubmitted(Batch { name: name.clone(), jobs, share, terms: terms(task) }))?;
        task.commit()?;
        self.own_batches.borrow_mut().insert(name.clone());
        if let Err(refusal) = slurm::submit(&task.home, &name, made.len(), &script).await {
            let again = |dir: &PathBuf, fate| {
                self.tell(
                    dir,
                    if let Fate::Lost { reason, .. } = fate { Fate::Lost { reason, counts: false } } else { fate },
                )
            };
            made.into_iter().try_for_each(|job| job.close(task, refusal.to_string(), false, &again))?;
            return Err(if script.len() < slurm::SCRIPT_BYTES {
                refusal
            } else {
                Error::fault(format!(
                    "{refusal}; the home's adapters/ goes in each job's script, and is too large for that"
                ))
            });
        }
        self.jobs.borrow_mut().extend(made);
        Ok(())
    }
}
