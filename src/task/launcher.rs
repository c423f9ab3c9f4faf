//! Where children run.

use serde::{Deserialize, Serialize};
use tokio::sync::Semaphore;

use super::Task;
use super::launch::Report;
use super::settings::Launch;
use crate::error::Result;
use crate::gate::{Permit, Spawn};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum On {
    Local,
    Slurm,
}

pub trait Launcher {
    /// How many children it is worth giving it at once.
    fn room(&self) -> usize;

    /// Starts a child, or goes on with it, and sees it to one outcome.
    fn run(&self, launch: Launch) -> impl Future<Output = Result<Report>>;
}

/// Processes on this machine.
pub struct Local<'a> {
    task: &'a Task,
    permit: &'a Permit<Spawn>,
    most: usize,
    free: Semaphore,
}

impl<'a> Local<'a> {
    pub fn new(task: &'a Task, permit: &'a Permit<Spawn>) -> Self {
        let most = task.settings.jobs.unwrap_or(u64::MAX).min(task.max_agents()).min(u32::MAX.into()) as usize;
        Self { task, permit, most, free: Semaphore::new(most) }
    }
}

impl Launcher for Local<'_> {
    fn room(&self) -> usize {
        self.most
    }

    async fn run(&self, launch: Launch) -> Result<Report> {
        let _place = self.free.acquire().await;
        self.task.start_child(self.permit, launch)?.ended(self.task).await
    }
}
