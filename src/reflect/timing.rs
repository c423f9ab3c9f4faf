//! When a trigger next has something to do.

use std::time::Duration;

use super::Aim;
use super::sources::Source;
use super::trigger::Trigger;
use super::version::SHORTEST_INTERVAL;
use super::work::{Callback, Work};

/// With this many tasks under way, further events stay where they are.
const MOST_UNDER_WAY: usize = 1000;

impl Trigger {
    /// When its tasks may start, unless it is paused.
    pub(super) fn opens(&self) -> Option<Duration> {
        match self.shared.options.aim {
            Aim::Watch if self.book.health.pause.is_some() || self.removed => None,
            Aim::Watch => Some(self.shared.clock.steady_at(self.book.health.rests_until)),
            Aim::Trial | Aim::RunNow => Some(Duration::ZERO),
        }
    }

    fn takes_events(&self) -> bool {
        self.guest.is_some() && self.opens().is_some() && !self.is_retired() && self.under_way.len() < MOST_UNDER_WAY
    }

    pub(super) fn tick_time(&self) -> Option<Duration> {
        let by_interval =
            self.version.interval.map(|interval| self.ticked.map_or(Duration::ZERO, |last| last + interval));
        // Ticks must not add to a queue faster than it moves.
        let by_interval = by_interval.filter(|_| !self.line.has_waiting());
        // A script that always wants to be woken at once must not take a whole core.
        let soonest = self
            .ticked
            .filter(|_| self.version.schedule.is_none())
            .map_or(Duration::ZERO, |last| last + SHORTEST_INTERVAL);
        let time = by_interval
            .into_iter()
            .chain(self.wake.map(|wake| self.shared.clock.steady_at(wake).max(soonest)))
            .min()?;
        (self.takes_events() && (self.ticked.is_none() || self.shared.options.aim == Aim::Watch))
            .then(|| self.opens().max(Some(time)))?
    }

    /// The source that is due first.
    pub(super) fn next_source(&self) -> Option<(Duration, usize)> {
        let is_retried = |number: &u64| {
            self.book
                .items
                .get(number)
                .is_some_and(|item| item.failures > 0 && matches!(item.work, Work::Call(Callback::Check, _)))
        };
        let open =
            |source: &Source| self.takes_events() && !(source.keeps_order() && self.agenda.keys().any(is_retried));
        self.sources
            .iter()
            .enumerate()
            .filter_map(|(at, source)| Some((source.due().filter(|_| open(source))?, at)))
            .min()
    }

    pub(super) fn next_time(&self) -> Duration {
        let opening = self.opens().filter(|_| !self.line.open.get());
        let agenda = self.agenda.values().copied().min().filter(|_| self.guest.is_some() && !self.removed);
        // Nothing tells a trigger that its last task has left the queue.
        let blocked = self
            .version
            .interval
            .filter(|_| self.line.has_waiting())
            .map(|interval| self.shared.clock.steady() + interval);
        let times = [opening, agenda, blocked, self.tick_time(), self.next_source().map(|(due, _)| due), self.rest_at];
        times.into_iter().flatten().min().unwrap_or(Duration::MAX)
    }

    /// Takes over the times of the process before an upgrade, so that no interval starts anew.
    pub(super) fn inherit_times(&mut self) {
        let (clock, inherited) = (&self.shared.clock, self.shared.baton.borrow_mut().times.remove(&self.book.id));
        let Some((ticked, wake)) = inherited else { return };
        self.ticked = ticked.map(|wall| clock.steady().saturating_sub(super::clock::seconds(clock.wall() - wall)));
        self.wake = self.wake.or(wake);
    }

    pub(super) fn bequeath_times(&self) {
        let clock = &self.shared.clock;
        let ticked = self.ticked.map(|steady| clock.wall() - clock.steady().saturating_sub(steady).as_secs_f64());
        if self.version.schedule.is_none() && (ticked.is_some() || self.wake.is_some()) {
            self.shared.baton.borrow_mut().times.insert(self.book.id.clone(), (ticked, self.wake));
        }
    }
}
