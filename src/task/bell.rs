//! Wakes a process when something appears in a task's directory.

use std::time::Duration;

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::error::{At, Result};
use crate::folder::Folder;
use crate::sandbox::notices;

/// Behind the kernel's notices, for mounts that send none.
const SLOW_POLL: Duration = Duration::from_secs(1);
/// For systems that have no notices at all.
const FAST_POLL: Duration = Duration::from_millis(50);

pub struct Bell {
    signal: Signal,
    poll: Duration,
}

impl Bell {
    pub fn new() -> Result<Self> {
        Ok(Self { signal: signal(SignalKind::io()).at("SIGIO")?, poll: FAST_POLL })
    }

    /// Rings for what appears in `folder` from now on, for as long as it stays open.
    pub fn hang(&mut self, folder: &Folder) {
        if notices::signal_on_new_entries(folder.handle()) {
            self.poll = SLOW_POLL;
        }
    }

    /// Returns when it may be worth looking, and after `at_most` at the latest.
    pub async fn rung(&mut self, at_most: Duration) {
        let _ = tokio::time::timeout(at_most.min(self.poll), self.signal.recv()).await;
    }
}

/// Wakes whoever waits on this directory.
pub fn ring(folder: &Folder) {
    const NAME: &str = ".ring";
    let _ = folder.append(NAME).and_then(|_| folder.remove(NAME));
}
