//! Keeps the jobs alive, takes in what they send, and notices those that are lost.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::job::Job;
use super::order::Lease;
use super::{Cluster, POLL, order, slurm};
use crate::error::{Error, Result};

impl Cluster<'_> {
    pub(super) async fn renew_lease(&self) -> Result<Infallible> {
        let (lease, mut last) = (self.task.home.config.slurm.lease.0, None::<(Instant, usize)>);
        loop {
            let told = self.task.told();
            if last.is_none_or(|(renewed, count)| renewed.elapsed() > lease / 6 || count < told.len()) {
                last = Some((Instant::now(), told.len()));
                self.spool
                    .at("")
                    .put(order::LEASE, &Lease { until: (crate::units::since_epoch() + lease).as_secs_f64(), told })?;
            }
            tokio::time::sleep(2 * POLL).await;
        }
    }

    /// With many jobs or a slow file system, it looks less often.
    pub(super) async fn follow_jobs(&self) -> Result<Infallible> {
        loop {
            let (began, tell) = (Instant::now(), |dir: &PathBuf, fate| self.tell(dir, fate));
            self.jobs.borrow_mut().iter_mut().try_for_each(|job| job.read(self.task, &tell))?;
            let settled: Vec<_> = self.jobs.borrow_mut().extract_if(.., |job| job.is_settled()).collect();
            settled.into_iter().try_for_each(|job| job.close(self.task, String::new(), true, &tell))?;
            tokio::time::sleep(POLL + (2 * began.elapsed()).min(Duration::from_secs(2))).await;
        }
    }

    /// Closes the jobs that have ended without a last word. A controller is asked less often as time goes on.
    pub(super) async fn ask_slurm(&self) -> Result<Infallible> {
        let (home, began, mut any_ran, mut noticed) = (&self.task.home, Instant::now(), false, BTreeSet::new());
        let mut waiting = BTreeSet::new();
        loop {
            tokio::time::sleep((began.elapsed() / 10).clamp(Duration::from_secs(1), Duration::from_secs(30))).await;
            // Only what was known before the question can be judged by the answer.
            let asked: BTreeMap<_, _> =
                self.jobs.borrow().iter().map(|job| (job.id.clone(), job.node.is_some())).collect();
            if asked.is_empty() {
                continue;
            }
            let mut notice = |text: String| noticed.insert(text.clone()).then(|| self.task.notice(text)).transpose();
            let queue = match slurm::queue(home, asked.keys().map(|id| &*id.batch)).await {
                Ok(queue) => queue,
                Err(error) => {
                    notice(format!("lost jobs go unnoticed for now: {error}"))?;
                    continue;
                }
            };
            let (tell, mut jobs) = (|dir: &PathBuf, fate| self.tell(dir, fate), self.jobs.take());
            jobs.iter_mut().try_for_each(|job| job.read(self.task, &tell))?;
            any_ran |= jobs.iter().any(|job| job.node.is_some()) || !self.task.state().children.is_empty();
            let is_over = |job: &mut Job| {
                let is_lost = |was_claimed: &bool| {
                    queue.get(&job.id).is_none_or(|queued| queued.has_ended() || (queued.waits() && *was_claimed))
                };
                !job.is_settled() && asked.get(&job.id).is_some_and(is_lost)
            };
            let over: Vec<_> = jobs.extract_if(.., is_over).collect();
            self.jobs.replace(jobs);
            let mut requeued = Vec::new();
            for job in over {
                // Slurm keeps no trace of a part of an array that is cancelled while it waits.
                let (queued, has_vanished) = (queue.get(&job.id), job.node.is_none() && waiting.contains(&job.id));
                let state = queued.map(|queued| &*queued.state).or(has_vanished.then_some("CANCELLED"));
                let reason = job.describe(queued);
                if !any_ran && state == Some("FAILED") && self.own_batches.borrow().contains(&job.id.batch) {
                    return Err(Error::fault(reason).hint(
                        "the nodes need this binary, the task's directory and the workspace, at the same paths",
                    ));
                }
                notice(reason.clone())?;
                job.close(self.task, reason, state == Some("CANCELLED"), &tell)?;
                requeued.extend(queued.filter(|queued| queued.waits()).map(|queued| queued.id.clone()));
            }
            waiting = queue.iter().filter(|(_, queued)| queued.waits()).map(|(id, _)| id.clone()).collect();
            let is_held_up = |queued: &&slurm::Queued| {
                queued.waits()
                    && ["Limit", "Held", "Down", "Inactive", "Never", "Invalid"]
                        .iter()
                        .any(|word| queued.place.contains(word))
            };
            queue
                .values()
                .filter(is_held_up)
                .try_for_each(|queued| notice(format!("Slurm holds jobs back {}", queued.place)).map(drop))?;
            for id in requeued {
                slurm::cancel(home, id).await;
            }
        }
    }
}
