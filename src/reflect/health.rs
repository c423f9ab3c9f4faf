//! How a trigger meets failure: one notice, growing delays, and then a pause.

use std::time::Duration;

use serde::{Deserialize, Serialize};

const FAILURES_TO_PAUSE: u32 = 7;
const LONGEST_DELAY: Duration = Duration::from_secs(2 * 3600);
/// An outage ends by itself, so it never pauses a trigger, and the wait for its end is shorter.
const LONGEST_IN_OUTAGE: Duration = Duration::from_secs(15 * 60);

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Health {
    /// Failures in a row, those that were outages, and when the last was counted.
    failures: u32,
    outages: u32,
    failed_at: f64,
    /// Whether a task was among them, in which case only a task can show that all is well.
    of_task: bool,
    /// No task starts before this time.
    pub rests_until: f64,
    /// Whether a person has been told since anything last went well.
    pub noticed: bool,
    pub pause: Option<Pause>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Pause {
    pub letter: String,
    /// Another version of the file ends it.
    pub digest: String,
}

pub struct Failure {
    pub of_task: bool,
    pub outage: bool,
    /// Whether it may be the fault of one file or event, which must not hold up the others.
    pub of_one: bool,
    pub began: f64,
}

/// The wait after so many failures: 2 s, 10 s, 50 s and so on.
pub fn delay(failures: u32, outage: bool) -> Duration {
    let Some(before) = failures.checked_sub(1) else { return Duration::ZERO };
    (Duration::from_secs(2) * 5u32.pow(before.min(10))).min(if outage { LONGEST_IN_OUTAGE } else { LONGEST_DELAY })
}

impl Health {
    /// With no failure on record.
    pub fn with(pause: Option<Pause>) -> Self {
        Self { pause, ..Self::default() }
    }

    /// Says whether it is time to pause. Things that failed side by side count once.
    pub fn fail(&mut self, Failure { of_task, outage, of_one, began }: Failure, now: f64) -> bool {
        if began < self.failed_at && now >= self.failed_at {
            return false;
        }
        (self.failures, self.outages) = (self.failures + 1, self.outages + u32::from(outage));
        (self.failed_at, self.of_task) = (now, self.of_task || of_task);
        self.rests_until = now + delay(self.failures.saturating_sub(if of_one { 2 } else { 0 }), outage).as_secs_f64();
        self.failures - self.outages >= FAILURES_TO_PAUSE && self.pause.is_none()
    }

    pub fn succeed(&mut self, of_task: bool) {
        if of_task || !self.of_task {
            *self = Self::with(self.pause.take());
        }
    }

    pub fn failures(&self) -> u32 {
        self.failures
    }
}
