//! Children on Slurm. It places the work; this module sees each child to one outcome, whatever becomes of the jobs.

mod job;
pub mod node;
mod order;
mod slurm;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::convert::Infallible;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use self::job::{Fate, Job};
use self::order::{Item, Lease, Order, Spool};
pub use self::slurm::check;
use crate::error::{Error, Result};
use crate::gate::Amount;
use crate::store::Digest;
use crate::task::event::Event;
use crate::task::jobs::{Batch, JobId};
use crate::task::launch::{Report, allow_open_files};
use crate::task::launcher::{Launcher, Local};
use crate::task::settings::Launch;
use crate::task::state::State;

use crate::task::{Task, index, mail};

const MOST_LOSSES: u32 = 3;
const POLL: Duration = Duration::from_millis(50);
/// While children keep coming, they wait this long for others to fill an array.
const GATHERING: Duration = Duration::from_secs(5);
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
                Fate::Ended(outcome) => match *outcome {
                    Ok(report) => return Ok(report),
                    Err(error) => error,
                },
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
            let is_known = self
                .task
                .state()
                .children
                .get(&launch.dir)
                .is_some_and(|child| child.detail == Some(error.to_string()));
            (!is_known)
                .then(|| self.task.record(Event::ChildRefused { dir: launch.dir.clone(), error: error.to_string() }))
                .transpose()?;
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
        if task.state().jobs.open.values().any(|job| job.terms != terms(task)) {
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

    async fn renew_lease(&self) -> Result<Infallible> {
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
    async fn follow_jobs(&self) -> Result<Infallible> {
        loop {
            let (began, tell) = (Instant::now(), |dir: &PathBuf, fate| self.tell(dir, fate));
            self.jobs.borrow_mut().iter_mut().try_for_each(|job| job.read(self.task, &tell))?;
            let settled: Vec<_> = self.jobs.borrow_mut().extract_if(.., |job| job.is_settled()).collect();
            settled.into_iter().try_for_each(|job| job.close(self.task, String::new(), true, &tell))?;
            tokio::time::sleep(POLL + (2 * began.elapsed()).min(Duration::from_secs(2))).await;
        }
    }

    async fn submit_arrays(&self) -> Result<Infallible> {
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

    /// Closes the jobs that have ended without a last word. A controller is asked less often as time goes on.
    async fn ask_slurm(&self) -> Result<Infallible> {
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
pub fn abandon(home: &crate::home::Home, dir: &std::path::Path) -> Result<()> {
    for batch in crate::folder::entries(&dir.join(order::SPOOL)).filter(|batch| batch.is_dir()) {
        crate::folder::entries(&batch).try_for_each(|job| crate::journal::relay::Relay::new(job, "").fence())?;
        let (home, name) = (
            home.env.iter().map(|(name, value)| (name.to_owned(), value.to_owned())),
            batch.file_name().unwrap_or_default().display(),
        );
        let _ = std::process::Command::new("scancel").arg(format!("--name=eva-{name}")).envs(home).output();
    }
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
