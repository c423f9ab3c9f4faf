//! The home's triggers on a scenario's clock, which moves only when they have nothing left to do.

use std::rc::Rc;
use std::time::Duration;

use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use super::book::Book;
use super::clock::Clock;
use super::trigger::{Signal, Trigger};
use super::{News, Options, Shared};
use crate::error::{At, Error, Result};
use crate::home::Home;
use crate::task::settings::Launch;

/// Past a due time, so that no rounding leaves the clock short of it.
const NUDGE: f64 = 1e-4;

pub struct Rehearsal {
    shared: Rc<Shared>,
    triggers: Vec<Trigger>,
}

impl Rehearsal {
    /// `None` if the home has no trigger.
    pub async fn open(home: Rc<Home>, launch: Launch) -> Result<Option<Self>> {
        let files = crate::reflect::survey::list(&home.trigger_folders());
        let Some(stage) = home.stage.as_ref().filter(|_| !files.is_empty()) else { return Ok(None) };
        // Asking whether a file has a writer may raise this.
        drop(signal(SignalKind::io()).at("SIGIO")?);
        ["triggers", "ledgers"].iter().try_for_each(|folder| home.folder(folder).map(drop))?;
        let noting = home.clone();
        let tell = move |news| {
            if let News::Line(text) = news {
                let _ = noting.note_on_stage("/trigger/said", json!({"text": text}));
            }
        };
        let options = Options { launch, ..Options::default() };
        let shared = Shared::new(home.clone(), options, Clock::Simulated(stage.now()?.into()), Box::new(tell));
        let mut triggers = Vec::new();
        for file in files {
            let mut trigger = Trigger::new(shared.clone(), Book::open(&home, &file)?);
            trigger.reload().await?;
            trigger.handle.problem.take().map_or(Ok(()), |problem| Err(Error::usage(problem)))?;
            triggers.push(trigger);
        }
        Ok(Some(Self { shared, triggers }))
    }

    pub async fn pass(&mut self, time: Duration) -> Result<()> {
        let shared = self.shared.clone();
        let Clock::Simulated(clock) = &shared.clock else { return Ok(()) };
        let end = clock.get() + time.as_secs_f64();
        for trigger in &self.triggers {
            let jobs = trigger.book.items.values().filter_map(|item| item.work.job());
            jobs.for_each(|job| trigger.handle.send(Signal::Look(job.dir.clone())));
        }
        shared.watcher.doubt();
        while clock.get() < end {
            let mut next = self.settle().await?.as_secs_f64() + NUDGE;
            // The day's cap ends with the day.
            next = if shared.queue.closed.get() { next.min(clock.get() + 60.0) } else { next };
            clock.set(next.max(clock.get() + NUDGE).min(end));
            shared.home.set_stage_clock(clock.get())?;
            shared.queue.closed.get().then(|| shared.spend(Default::default()));
        }
        Ok(())
    }

    /// Does all that is due, one task at a time, and gives the time at which more will be.
    async fn settle(&mut self) -> Result<Duration> {
        let shared = self.shared.clone();
        let length = || shared.home.journal().metadata().map_or(0, |found| found.len());
        loop {
            let (before, mut next) = (length(), Duration::MAX);
            for at in 0..self.triggers.len() {
                next = next.min(self.triggers[at].advance().await?);
                tokio::task::yield_now().await;
                while shared.queue.running.get() > 0 || self.triggers[at].is_notifying() {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            }
            let is_stirred = self.triggers.iter().any(|trigger| trigger.handle.has_signals());
            if !(shared.worked.take() | is_stirred) && length() == before {
                return Ok(next);
            }
            shared.watcher.doubt();
        }
    }

    pub async fn end(mut self) -> Result<()> {
        for trigger in &mut self.triggers {
            trigger.rest(true).await?;
        }
        Ok(())
    }
}
