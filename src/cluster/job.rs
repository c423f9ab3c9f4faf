//! One job as its parent follows it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use super::order::{self, Spool};
use super::slurm::Queued;
use crate::error::{Error, Kind, Result};
use crate::gate::Amount;
use crate::journal::relay::{Next, Relay};
use crate::task::event::Event;
use crate::task::family::as_ended;
use crate::task::jobs::JobId;
use crate::task::launch::{Report, is_interruption};
use crate::task::mirror::{Dispatch, Import};
use crate::task::state::State;
use crate::task::status::Phase;
use crate::task::{Task, mail};

/// What has become of a child in one job.
pub enum Fate {
    Ended(Box<Result<Report>>),
    /// Its job has ended first, and it is not to be tried again.
    Failed(String),
    /// It has used up its share of the budget.
    Hungry(Box<Report>),
    /// No further share is to be had.
    Starved,
    /// It may go on in another. `counts` is false where the job only ended before its turn.
    Lost {
        reason: String,
        counts: bool,
    },
}

pub struct Job {
    pub id: JobId,
    relay: Relay,
    /// Once it has been claimed.
    pub node: Option<String>,
    /// Whether it has nothing more to say, and if that is because it is through.
    pub end: Option<bool>,
    /// Why its relay cannot be believed.
    damage: Option<Error>,
    imports: BTreeMap<String, Import>,
    /// The id of each child that has begun here.
    begun: BTreeMap<PathBuf, String>,
    /// Those whose outcome is not their own doing.
    cut_short: Vec<PathBuf>,
    new_tasks: std::collections::BTreeSet<String>,
}

impl Job {
    pub fn new(spool: &Spool, id: JobId) -> Self {
        let (node, end, damage, imports, begun, cut_short, new_tasks) = Default::default();
        Self { relay: spool.job(&id), id, node, end, damage, imports, begun, cut_short, new_tasks }
    }

    fn has(&self, task: &Task, dir: &PathBuf) -> bool {
        task.state().jobs.placed.get(dir) == Some(&self.id)
    }

    /// Whether its end needs no word from Slurm.
    pub fn is_settled(&self) -> bool {
        self.damage.is_some() || (self.end == Some(true) && self.cut_short.is_empty())
    }

    /// Takes in what is new. A later run reads it all again, and passes over what the journals have.
    pub fn read(&mut self, task: &Task, tell: &dyn Fn(&PathBuf, Fate)) -> Result<()> {
        while self.end.is_none() {
            let mut taken = Ok(());
            match self.relay.read() {
                Ok(Next::Nothing) => break,
                Ok(Next::Fence) => self.end = Some(false),
                Ok(Next::Entry(Dispatch::Finished)) => self.end = Some(true),
                Ok(Next::Entry(Dispatch::Claimed { node })) => self.node = Some(node),
                Ok(Next::Entry(Dispatch::Lines { id, offset, text })) => taken = self.import(task, id, offset, &text),
                Ok(Next::Entry(Dispatch::Ended { dir, outcome })) => self.end_child(task, dir, outcome, tell)?,
                Err(error) => taken = Err(error),
            }
            if let Err(error) = taken {
                (self.end, self.damage) = (Some(false), Some(error));
            }
        }
        Ok(())
    }

    fn import(&mut self, task: &Task, id: String, offset: u64, text: &str) -> Result<()> {
        let mut import = self.imports.remove(&id).map_or_else(|| Import::open(&task.home, &id), Ok)?;
        import.extend(task, &id, offset, text)?;
        let State { origin, phase, receipts, runs, .. } = &import.state;
        self.new_tasks.extend((offset == 0 && *runs == 1).then(|| id.clone()));
        let is_read =
            |letter: &PathBuf| letter.file_name().is_some_and(|name| receipts.contains(&*name.to_string_lossy()));
        mail::letters(&task.home, &id)
            .into_iter()
            .filter(is_read)
            .for_each(|letter| drop(std::fs::remove_file(letter)));
        if self.has(task, &origin.dir) && self.begun.insert(origin.dir.clone(), id.clone()).is_none() {
            task.record(Event::ChildStarted { dir: origin.dir.clone(), id: id.clone() })?;
        }
        // A later job may have taken the task further since.
        if *phase == Phase::Running && import.ends_at(offset + text.len() as u64) {
            self.imports.insert(id, import);
        }
        Ok(())
    }

    fn end_child(
        &mut self,
        task: &Task,
        dir: PathBuf,
        outcome: Result<String>,
        tell: &dyn Fn(&PathBuf, Fate),
    ) -> Result<()> {
        let report = match outcome.map(|id| State::of(&task.home, &id)) {
            _ if !self.has(task, &dir) => return Ok(()),
            Ok(Ok(state)) if state.phase != Phase::Running && !state.error.as_deref().is_some_and(is_interruption) => {
                Ok(state.report())
            }
            Err(refusal) if refusal.kind == Kind::Usage => Err(refusal),
            _ => {
                self.cut_short.push(dir);
                return Ok(());
            }
        };
        task.record(match &report {
            Ok(report) => Event::ChildEnded { dir: dir.clone(), status: report.status.clone().into() },
            Err(refusal) => Event::ChildRefused { dir: dir.clone(), error: refusal.to_string() },
        })?;
        let share = task.state().jobs.open.get(&self.id).map(|job| job.share).unwrap_or_default();
        tell(
            &dir,
            match report {
                Ok(report) if report.status.error.as_ref().is_some_and(|error| share.is_spend_limit_in(error)) => {
                    Fate::Hungry(report.into())
                }
                other => Fate::Ended(other.into()),
            },
        );
        Ok(())
    }

    /// Why it has ended before it was through, by Slurm's word and its own.
    pub fn describe(&self, queued: Option<&Queued>) -> String {
        let log = crate::folder::open_file(&self.relay.folder.join(order::LOG))
            .and_then(|file| crate::text::read_end(file, 500));
        let said = match log.map(|said| crate::text::one_line(&said, 1000)) {
            Ok(said) if said.is_empty() => String::new(),
            Ok(said) => format!(": {said}"),
            Err(_) if queued.is_some_and(|queued| queued.state == "FAILED") => {
                format!(": its node cannot see {}", self.relay.folder.display())
            }
            Err(_) => String::new(),
        };
        let place = self.node.as_ref().map_or(String::new(), |node| format!(" on {node}"));
        match queued {
            Some(queued) if queued.waits() => format!("the job {}{place} was requeued{said}", queued.id),
            Some(Queued { id, state, .. }) => format!("the job {id}{place} is {state}{said}"),
            None => format!("its job{place} is not in Slurm's queue{said}"),
        }
    }

    /// Fences it, gives each of its children a fate, and takes back what it has not spent.
    /// With `is_final`, they are not to be tried again.
    pub fn close(mut self, task: &Task, reason: String, is_final: bool, tell: &dyn Fn(&PathBuf, Fate)) -> Result<()> {
        // Without its folder, a job can do as little as behind a fence.
        if self.end != Some(true) && self.relay.folder.exists() {
            self.relay.fence()?;
            self.read(task, tell)?;
        }
        std::mem::take(&mut self.imports).into_values().try_for_each(|import| import.abandon(&task.home))?;
        let is_final = is_final || self.damage.is_some();
        let reason = self.damage.as_ref().map_or(reason, Error::to_string);
        let dirs = task.state().jobs.open.get(&self.id).map(|job| job.dirs.clone()).unwrap_or_default();
        let mut fates = Vec::new();
        for dir in dirs.into_iter().filter(|dir| self.has(task, dir)) {
            let interrupted = || {
                task.state()
                    .children
                    .get(&dir)
                    .filter(|child| child.phase == Phase::Interrupted)
                    .map(|child| child.id.clone())
            };
            let id = self.begun.get(&dir).cloned().or_else(interrupted);
            if let Some(state) = id.as_ref().map(|id| State::of(&task.home, id)).transpose()? {
                let status = as_ended(state.report(), Some(Error::fault(&reason))).status.into();
                task.record(Event::ChildEnded { dir: dir.clone(), status })?;
            }
            let counts = id.is_some() || self.begun.is_empty() || self.cut_short.contains(&dir);
            fates.push((
                dir,
                if is_final { Fate::Failed(reason.clone()) } else { Fate::Lost { reason: reason.clone(), counts } },
            ));
        }
        // A crash between the record and the refund leaves too much booked, never too little.
        let amounts = task
            .state()
            .jobs
            .open
            .get(&self.id)
            .map(|job| (job.prepaid(), Amount { usage: job.spent, tasks: self.new_tasks.len() as u64 }));
        task.record(Event::JobClosed(self.id.clone()))?;
        task.commit()?;
        amounts.map_or(Ok(()), |(prepaid, spent)| task.gate.ledger.borrow().rebook(prepaid, spent))?;
        fates.into_iter().for_each(|(dir, fate)| tell(&dir, fate));
        // A fence must stay for as long as a process may still come to it.
        if self.end == Some(true) || self.node.is_none() && self.damage.is_none() {
            // The order goes first, so a job that finds the fence gone also finds that gone.
            let _ = crate::folder::Folder::open(&self.relay.folder)
                .and_then(|folder| folder.remove(order::ORDER))
                .and_then(|_| std::fs::remove_dir_all(&self.relay.folder));
        }
        Ok(())
    }
}
