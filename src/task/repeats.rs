//! Notices a model that goes in circles.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};

use super::conversation::Call;
use super::event::Ended;

/// The longest circle of calls that is recognised.
const MEMORY: usize = 4;

#[derive(Debug, Default)]
pub struct Repeats {
    recent: VecDeque<u64>,
    /// How many calls in a row, with their results, were among the recent ones.
    pub count: u64,
}

impl Repeats {
    pub fn see(&mut self, call: u64, result: &str, ended: Ended) {
        if ended == Ended::Interrupted {
            return;
        }
        let seen = hash(&(call, result));
        self.count = if self.recent.contains(&seen) { self.count + 1 } else { 0 };
        self.recent.push_front(seen);
        self.recent.truncate(MEMORY);
    }

    pub fn reset_if(&mut self, condition: bool) {
        if condition {
            *self = Self::default();
        }
    }
}

/// For comparisons within one process. It is never stored.
fn hash(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Call {
    /// The same for the same tool and arguments, in whatever order their keys come.
    pub fn fingerprint(&self) -> u64 {
        hash(&(&self.name, &self.arguments))
    }
}
