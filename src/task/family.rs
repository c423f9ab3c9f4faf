//! The one way to start a child, and to see each child to exactly one outcome.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use tokio::sync::{mpsc, watch};

use super::event::Event;
use super::launch::{Order, Process, Report, allow_open_files};
use super::settings::{Inheritance, Launch, Lineage, Parent};
use super::state::State;
use super::status::Phase;
use super::{Task, place};
use crate::error::{Error, Kind, Result};
use crate::gate::{Permit, Spawn};
use crate::home::Home;

#[derive(Default)]
pub struct Family {
    running: RefCell<BTreeMap<PathBuf, Running>>,
    /// The instructions of this run, for children that are elsewhere.
    told: RefCell<Vec<(String, String)>>,
}

struct Running {
    child: Child,
    /// Dropping this stops the child.
    messages: Option<mpsc::UnboundedSender<String>>,
    announced: bool,
}

#[derive(Default)]
struct Progress {
    accepted: Option<Result<Report>>,
    ended: Option<Result<Report>>,
}

/// A handle on a child's process. Dropping it leaves the child running.
#[derive(Clone)]
pub struct Child(watch::Receiver<Progress>);

impl Child {
    pub async fn accepted(&mut self, task: &Task) -> Result<Report> {
        self.reach(task, |progress| &progress.accepted).await
    }

    pub async fn ended(&mut self, task: &Task) -> Result<Report> {
        self.accepted(task).await?;
        self.reach(task, |progress| &progress.ended).await
    }

    async fn reach(&mut self, task: &Task, stage: fn(&Progress) -> &Option<Result<Report>>) -> Result<Report> {
        let report = self
            .0
            .wait_for(|progress| stage(progress).is_some())
            .await
            .ok()
            .and_then(|progress| stage(&progress).clone());
        task.record_children()?;
        report.unwrap_or_else(|| Err(Error::fault("a child was lost")))
    }
}

impl Task {
    /// Whether a child of this task would be within the tree's depth.
    pub fn may_have_children(&self) -> bool {
        !self.origin.is_triggers_own()
            && self.gate.budget.depth.is_none_or(|most| (self.origin.lineage.ancestors.len() as u64) < most)
    }

    /// Comes before the first child. The sandbox's warden then knows the protected paths as no child has seen them.
    pub async fn prepare_for_children(&self) -> Result<()> {
        self.before_change()?;
        self.open_account()?;
        if !self.has_running_children() {
            self.take_slot().await?;
        }
        let guards = self.origin.lineage.ancestors.is_empty() || !self.settings.spec.protect.is_empty();
        if guards
            && self.gate.offers("shell")
            && self.gate.chain().writes_anywhere()
            && !self.has_running_children()
            && !self.gate.is_running()
        {
            // Where there is no sandbox, the children cannot run commands either.
            let _ = self.prepare_sandbox().await;
        }
        if self.max_agents() > 200 {
            allow_open_files(4 * self.max_agents());
        }
        Ok(())
    }

    /// Starts the task in `launch.dir`, or goes on with it, under this task's policies and out of its budget.
    pub fn start_child(&self, _: &Permit<Spawn>, launch: Launch) -> Result<Child> {
        self.record_children()?;
        if self.family.running.borrow().contains_key(&launch.dir) {
            return Err(Error::new(Kind::Busy, format!("the child in {} is still running", launch.dir.display())));
        }
        let dir = launch.dir.clone();
        let order = Order {
            launch: Launch {
                parent: Some(self.as_parent()?.into()),
                background: false,
                pool: self.settings.pool.clone(),
                trigger: None,
                ..launch
            },
            ..Order::default()
        };
        let ((progress, watching), (messages, inbox)) =
            (watch::channel(Progress::default()), mpsc::unbounded_channel());
        tokio::task::spawn_local(supervise(Process::spawn()?, order, inbox, progress, self.home.clone()));
        let child = Child(watching);
        self.family
            .running
            .borrow_mut()
            .insert(dir, Running { child: child.clone(), messages: Some(messages), announced: false });
        Ok(child)
    }

    pub fn as_parent(&self) -> Result<Parent> {
        let (origin, place) = (&self.origin, place(&self.origin, &self.settings, Vec::new()));
        let mut readable = self.gate.view()?;
        origin
            .script
            .iter()
            .flat_map(|script| &script.files)
            .chain(&self.settings.shared)
            .for_each(|file| readable.grant(file, crate::sandbox::Access::Read));
        let inherited = Inheritance {
            budget: self.gate.budget,
            accounts: self.gate.ledger.borrow().accounts.clone(),
            max_agents: self.max_agents(),
            model: self.settings.model.clone(),
            protected: place.protected,
        };
        let ancestors = [&origin.lineage.ancestors[..], std::slice::from_ref(&origin.id)].concat();
        let lineage = Lineage {
            ancestors,
            dirs: place.task_dirs,
            workspace: place.workspace,
            cause: self.state().seq,
            trigger: origin.lineage.trigger.clone(),
            generation: origin.lineage.generation.clone(),
        };
        Ok(Parent { lineage, inherited, chain: self.settings.chain(), readable })
    }

    pub fn running_child(&self, dir: &Path) -> Option<Child> {
        self.family.running.borrow().get(dir).map(|running| running.child.clone())
    }

    pub fn has_running_children(&self) -> bool {
        !self.family.running.borrow().is_empty()
    }

    /// Journals the children that have started or ended since the last look.
    pub fn record_children(&self) -> Result<()> {
        let mut events = Vec::new();
        self.family.running.borrow_mut().retain(|dir, running| {
            let (progress, dir) = (running.child.0.borrow(), dir.clone());
            if let Some(Ok(accepted)) =
                progress.accepted.as_ref().filter(|_| !std::mem::replace(&mut running.announced, true))
            {
                events.push(Event::ChildStarted { dir: dir.clone(), id: accepted.status.id.clone() });
            }
            match &progress.ended {
                Some(Ok(Report { status, .. })) => {
                    events.push(Event::ChildEnded { dir, status: status.clone().into() })
                }
                Some(Err(error)) => events.push(Event::ChildRefused { dir, error: error.to_string() }),
                None => return true,
            }
            false
        });
        events.into_iter().try_for_each(|event| self.record(event))
    }

    /// Gives the children that were running when this task was killed their outcome, and counts their spend.
    pub(super) fn record_orphans(&self) -> Result<()> {
        let orphans: Vec<_> = self
            .state()
            .children
            .iter()
            .filter(|(dir, child)| child.phase == Phase::Interrupted && !self.state().jobs.placed.contains_key(*dir))
            .map(|(_, child)| child.id.clone())
            .collect();
        for state in orphans.iter().filter_map(|id| State::of(&self.home, id).ok()) {
            let Report { dir, status, .. } = as_ended(state.report(), None);
            self.record(Event::ChildEnded { dir, status: status.into() })?;
        }
        Ok(())
    }

    /// Stops the children that are parked, so that their requests leave the queue.
    pub(super) async fn stop_parked_children(&self) {
        let parked: Vec<_> = self
            .state()
            .children
            .values()
            .filter(|child| child.approval.is_some())
            .map(|child| child.id.clone())
            .collect();
        for id in parked {
            // One whose directory has changed cannot run anyway.
            let _ = super::remote::stop(&self.home, &id).await;
        }
    }

    /// Passes an instruction on to the running children.
    pub(super) fn tell_children(&self, text: &str) {
        self.family.told.borrow_mut().push((crate::units::new_id(), self.secrets.mask(text).into()));
        for messages in self.family.running.borrow().values().filter_map(|running| running.messages.as_ref()) {
            let _ = messages.send(text.into());
        }
    }

    /// Each instruction that has been passed on, after an id.
    pub fn told(&self) -> Vec<(String, String)> {
        self.family.told.borrow().clone()
    }

    /// Returns once no child is running. With `stop`, they are stopped first.
    pub async fn join_children(&self, stop: bool) -> Result<()> {
        let _waiting = self.has_running_children().then(|| self.waiting());
        loop {
            self.family.running.borrow_mut().values_mut().filter(|_| stop).for_each(|running| running.messages = None);
            let Some(mut child) = self.family.running.borrow().values().next().map(|running| running.child.clone())
            else {
                return Ok(());
            };
            let _ = child.0.wait_for(|progress| progress.ended.is_some()).await;
            self.record_children()?;
        }
    }
}

/// Follows one child's process. It knows nothing of the parent's task, so it goes on whatever that is doing.
async fn supervise(
    mut process: Process,
    order: Order,
    mut inbox: mpsc::UnboundedReceiver<String>,
    progress: watch::Sender<Progress>,
    home: Rc<Home>,
) {
    let accepted = process.begin(&order).await;
    let Launch { dir, cwd, parent, .. } = order.launch;
    progress.send_modify(|progress| progress.accepted = Some(accepted.clone()));
    let (mut last, mut listening) = (None, true);
    while accepted.is_ok() && last.is_none() {
        tokio::select! {
            report = process.report() => last = Some(report),
            message = inbox.recv(), if listening => match message {
                Some(message) => process.input.send(&message).await,
                None => (listening, ()) = (false, process.input.close()),
            },
        }
    }
    let _ = process.child.wait().await;
    let ended = match (accepted, last.flatten()) {
        (Err(refusal), _) => Err(refusal),
        (_, Some(Ok(report))) => Ok(report),
        // The journal tells how far a child got that could not say so itself.
        (Ok(accepted), fault) => {
            let state = State::of(&home, &accepted.status.id);
            let report = as_ended(state.map_or(accepted, |state| state.report()), fault.and_then(Result::err));
            // One that was killed between its journal's ending and its files needs only to be run again.
            if report.status.state == Phase::Done
                && let Ok(mut again) = Process::spawn()
            {
                let launch = Launch { dir, cwd, parent, only: Some(report.status.id.clone()), ..Launch::default() };
                let _ = again.begin(&Order { launch, ..Order::default() }).await;
                let _ = again.child.wait().await;
            }
            Ok(report)
        }
    };
    progress.send_modify(|progress| progress.ended = Some(ended));
}

pub fn as_ended(mut report: Report, fault: Option<Error>) -> Report {
    if report.status.state == Phase::Running {
        let error = fault.map_or("interrupted: its process was killed".into(), |fault| fault.to_string());
        (report.status.state, report.status.error) = (Phase::Failed, Some(error));
    }
    report
}

/// A done child's answer, from its journal.
pub fn answer_of(home: &Home, id: &str) -> Result<Option<String>> {
    Ok(State::of(home, id)?.result)
}
