//! Time, passed in so that a year can go by in a moment.

use std::cell::Cell;
use std::time::{Duration, Instant};

pub enum Clock {
    Real(Instant),
    /// Shows these seconds since 1970 until it is set.
    Simulated(Cell<f64>),
}

impl Clock {
    pub fn real() -> Self {
        Self::Real(Instant::now())
    }

    /// Seconds since 1970. A person can set this clock, and it goes on while the machine sleeps.
    pub fn wall(&self) -> f64 {
        match self {
            Self::Real(_) => crate::units::seconds(),
            Self::Simulated(now) => now.get(),
        }
    }

    /// For delays: it never jumps.
    pub fn steady(&self) -> Duration {
        match self {
            // It starts far from zero, so that a time from before this process can be shown on it.
            Self::Real(start) => start.elapsed() + seconds(f64::INFINITY),
            Self::Simulated(now) => seconds(now.get()),
        }
    }

    /// When the steady clock will be at this wall time, if nobody sets the other.
    pub fn steady_at(&self, wall: f64) -> Duration {
        let ahead = seconds(wall - self.wall());
        if ahead.is_zero() { ahead } else { self.steady() + ahead }
    }
}

/// What is negative is no time, and what is endless is a century.
pub fn seconds(seconds: f64) -> Duration {
    Duration::try_from_secs_f64(seconds.min(3e9)).unwrap_or_default()
}
