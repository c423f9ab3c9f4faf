//! Children on Slurm. It places the work; this module sees each child to one outcome, whatever becomes of the jobs.

mod job;
pub mod node;
mod order;
mod slurm;
mod submit;
mod watch;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use self::job::{Fate, Job};
use self::order::{Lease, Spool};
pub use self::slurm::check;
use crate::error::{Error, Result};
use crate::folder::entries;
use crate::home::Home;
use crate::journal::relay::Relay;
use crate::store::Digest;
use crate::task::event::Event;
use crate::task::launch::{Report, allow_open_files};
use crate::task::launcher::{Launcher, Local};
use crate::task::settings::Launch;
use crate::task::state::State;

use crate::task::{Task, index, mail};

const MOST_LOSSES: u32 = 3;
const POLL: Duration = Duration::from_millis(50);
const TIME_TO_STOP: Duration = Duration::from_secs(5);

pub struct Cluster<'a> {
    task: &'a Task,
    local: &'a Local<'a>,
    spool: Spool,
    pinned: Vec<(String, String)>,
    kit: String,
    /// The children of this call that have not ended, here or elsewhere. They all have a claim on the budget.
    pub unended: Cell<usize>,
    ready: RefCell<VecDeque<Launch>>,
    /// Those whose share has run out. They get another once all else has been settled.
    hungry: RefCell<VecDeque<Launch>>,
    /// How many of them divide what is left. It halves when that does not suffice, and is 0 once not even one can go on.
    portion: Cell<usize>,
    /// How many are doing so now.
    sharing: Cell<Option<usize>>,
    waiters: RefCell<BTreeMap<PathBuf, oneshot::Sender<Fate>>>,
    /// The arrays that this run has submitted.
    own_batches: RefCell<BTreeSet<String>>,
    jobs: RefCell<Vec<Job>>,
}

impl Launcher for Cluster<'_> {
    fn room(&self) -> usize {
        self.task.home.config.slurm.jobs.get().saturating_mul(self.task.home.config.slurm.items.get())
    }

    async fn run(&self, launch: Launch) -> Result<Report> {
        let (mut losses, mut starved) = (0, None::<Report>);
        loop {
            let is_placed = self.task.state().jobs.placed.contains_key(&launch.dir);
            if !is_placed && self.has_no_work(&launch)? {
                return self.local.run(launch).await;
            }
            let (waiter, fate) = oneshot::channel();
            self.waiters.borrow_mut().insert(launch.dir.clone(), waiter);
            match starved {
                _ if is_placed => {}
                Some(_) => self.hungry.borrow_mut().push_back(launch.clone()),
                None => self.ready.borrow_mut().push_back(launch.clone()),
            }
            let error = match fate.await.map_err(Error::fault)? {
                Fate::Ended(outcome) => return *outcome,
                Fate::Failed(reason) => Error::fault(reason),
                Fate::Starved => return starved.ok_or(Error::fault("the budget is used up")),
                Fate::Hungry(report) => {
                    if starved.as_ref().is_some_and(|before| before.status.usage == report.status.usage) {
                        self.portion.set(self.portion.get().min(self.sharing.get().unwrap_or(1) / 2));
                    }
                    starved = Some(*report);
                    continue;
                }
                Fate::Lost { reason, counts } => {
                    losses += u32::from(counts);
                    if losses < MOST_LOSSES {
                        continue;
                    } else {
                        Error::fault(format!("it was lost {losses} times; last, {reason}"))
                    }
                }
            };
            self.task.record(Event::ChildRefused { dir: launch.dir.clone(), error: error.to_string() })?;
            return Err(error);
        }
    }
}

/// What a job's children run under. A later run takes up only the jobs that it would have sent itself.
fn terms(task: &Task) -> Digest {
    Digest::of(serde_json::json!([task.settings.chain(), task.settings.model, task.settings.spec.protect]).to_string())
}

impl<'a> Cluster<'a> {
    pub async fn open(task: &'a Task, local: &'a Local<'a>, pinned: Vec<(String, String)>) -> Result<Self> {
        check(&task.home)?;
        let terms = terms(task);
        if task.state().jobs.open.values().any(|job| job.terms != terms) {
            recall(task).await?;
        }
        let (spool, (unended, ready, hungry, sharing, waiters, own_batches)) = (Spool::open(task)?, Default::default());
        let jobs = RefCell::new(task.state().jobs.open.keys().map(|id| Job::new(&spool, id.clone())).collect());
        let config = &task.home.config.slurm;
        allow_open_files(config.jobs.get().saturating_mul(config.agents.get()).min(1 << 20) as u64);
        let (kit, portion) = (spool.write_kit(task)?, usize::MAX.into());
        Ok(Self {
            task,
            local,
            spool,
            pinned,
            kit,
            unended,
            ready,
            hungry,
            portion,
            sharing,
            waiters,
            own_batches,
            jobs,
        })
    }

    /// A child that only has its last outcome to give does that here.
    fn has_no_work(&self, launch: &Launch) -> Result<bool> {
        let (home, id) = (&self.task.home, self.task.state().children.get(&launch.dir).map(|child| child.id.clone()));
        let Some(state) = id.and_then(|id| State::of(home, &id).ok()) else { return Ok(false) };
        let is_same = launch
            .input
            .as_ref()
            .is_none_or(|input| self.task.secrets.mask(input.replace("\r\n", "\n")) == state.origin.input);
        let is_spoken_to = mail::is_pending(home, &state.origin)
            || launch.reply.as_ref().is_some_and(|(receipt, _)| !state.receipts.contains(receipt));
        Ok(state.phase.rests() && is_same && !is_spoken_to && !index::any_decided(home, state.approvals())?)
    }

    fn tell(&self, dir: &PathBuf, fate: Fate) {
        if let Some(waiter) = self.waiters.borrow_mut().remove(dir) {
            let _ = waiter.send(fate);
        }
    }

    /// Does the launcher's work, and returns only if no child can go on.
    pub async fn serve(&self) -> Result<Infallible> {
        tokio::select! {
            biased;
            failed = self.renew_lease() => failed,
            failed = self.follow_jobs() => failed,
            failed = self.submit_arrays() => failed,
            failed = self.ask_slurm() => failed,
        }
    }

    /// Waits for the jobs whose children have all ended to say so, and takes back what they have not spent.
    pub async fn finish(self) -> Result<()> {
        wind_up(self.task, &self.spool, self.jobs.take()).await
    }
}

/// Stops a task's jobs, if it has any, and takes in what they have done.
pub async fn recall(task: &Task) -> Result<()> {
    let open: Vec<_> = task.state().jobs.open.keys().cloned().collect();
    if open.is_empty() {
        return Ok(());
    }
    let spool = Spool::open(task)?;
    spool.at("").put(order::LEASE, &Lease::default())?;
    for batch in open.iter().map(|id| &id.batch).collect::<BTreeSet<_>>() {
        slurm::cancel(&task.home, format!("--name=eva-{batch}")).await;
    }
    wind_up(task, &spool, open.into_iter().map(|id| Job::new(&spool, id)).collect()).await
}

/// A directory is about to get a new task, whose children must not meet those of the last.
pub fn abandon(home: &Home, dir: &Path) -> Result<()> {
    let batches: Vec<_> = entries(&dir.join(order::SPOOL)).filter(|batch| batch.is_dir()).collect();
    if batches.is_empty() {
        return Ok(());
    }
    batches.iter().flat_map(|batch| entries(batch)).try_for_each(|job| Relay::new(job, "").fence())?;
    // An agent may have made those folders, so only the journal can name what is cancelled.
    let open =
        index::find(home, dir).and_then(|id| State::of(home, &id)).map(|last| last.jobs.open).unwrap_or_default();
    open.keys()
        .map(|id| &id.batch)
        .collect::<BTreeSet<_>>()
        .into_iter()
        .for_each(|batch| slurm::cancel_blocking(home, batch));
    Ok(())
}

async fn wind_up(task: &Task, spool: &Spool, mut jobs: Vec<Job>) -> Result<()> {
    let began = Instant::now();
    loop {
        jobs.iter_mut().try_for_each(|job| job.read(task, &|_, _| {}))?;
        if jobs.iter().all(|job| job.end.is_some() || job.node.is_none()) || began.elapsed() > TIME_TO_STOP {
            break;
        }
        tokio::time::sleep(POLL / 5).await;
    }
    jobs.into_iter().try_for_each(|job| job.close(task, "its job was called off".into(), true, &|_, _| {}))?;
    spool.tidy();
    Ok(())
}
