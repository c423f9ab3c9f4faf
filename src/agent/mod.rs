//! Runs a task: its agent, a watcher beside it, and the wait for another round.

mod children;
mod context;
pub mod desk;
pub mod hands;
mod lua;
pub mod map;
mod model_loop;
mod pack;
mod prompt;
mod request;
mod scripted;
mod verify;
mod watch;

use std::rc::Rc;
use std::time::Duration;

use tokio::time::Instant;

use crate::adapter::{self, Adapters};
use crate::error::{Error, Result};
use crate::home::Home;
use crate::model::catalog;
use crate::task::event::{Halt, Wait};
use crate::task::launcher::On;
use crate::task::mail::Replies;
use crate::task::settings::Launch;
use crate::task::status::Phase;
use crate::task::{Prepared, Progress, Task, dir, index, mail};
use request::Models;
pub use request::UNAVAILABLE;
use verify::Checks;
pub use verify::compile_schema;

use watch::{ParentLines, Watcher};

pub struct Agent {
    pub task: Task,
    adapters: Adapters,
    models: Models,
    checks: Checks,
    watcher: Watcher,
}

impl Agent {
    /// Checks all that the caller gave, and only then takes the task on.
    pub fn open(home: Rc<Home>, launch: Launch, progress: Progress) -> Result<Self> {
        let mut prepared = Prepared::new(home.clone(), &launch, |name, base, may_read| {
            crate::script::source::load(&home.confine(name.into()).to_string_lossy(), base, may_read)
        })?;
        let watcher = Watcher::new()?;
        let stopping = prepared.dir.folder.stat(dir::STOP).is_some();
        if !stopping {
            mail::check(&prepared.dir)?;
        }
        let checks = Checks::new(&prepared.settings, &launch.dir)?;
        let models = Models::new(&prepared);
        if let Some(model) = models.current().ok().filter(|_| !stopping) {
            // Whoever sent a reply may have another environment, and did not mean to move the conversation.
            if let Some(last) = prepared
                .settings
                .server
                .as_ref()
                .filter(|last| launch.only.is_some() && launch.parent.is_none() && **last != model.server())
            {
                let cause = format!("this task talks to {last}, but here {} is at {}", model.id, model.server());
                return Err(
                    Error::usage(cause).hint("set the provider's address as it was, best in the home's `env` file")
                );
            }
            (prepared.settings.model, prepared.settings.server) = (Some(model.id.clone()), Some(model.server()));
        }
        // A Lua agent may never need a model, and neither a stored answer nor a stop does.
        let origin = prepared.start.origin();
        let is_new = |(receipt, _): &&(String, String)| {
            prepared.start.state().is_some_and(|state| !state.receipts.contains(receipt))
        };
        if let Some((receipt, text)) = launch.reply.as_ref().filter(is_new) {
            mail::post(&home, &origin.id, receipt, text)?;
        }
        let done = prepared.start.state().is_some_and(|state| state.phase == Phase::Done);
        let stored = done && mail::reply_arrival(&prepared.dir, &home, &origin.id) == mail::Arrival::None;
        if !stopping && ((origin.script.is_none() && !stored) || launch.model.is_some() || needs_model(&launch)) {
            models.current()?;
        }
        if prepared.settings.on == Some(On::Slurm) && !stopping && !done && home.stage.is_none() {
            crate::cluster::check(&home)?;
        }
        if prepared.start.state().is_none() {
            crate::cluster::abandon(&home, &prepared.dir.path)?;
        }
        let keys = key_variables(&prepared);
        Ok(Self {
            task: Task::accept(prepared, keys, progress)?,
            adapters: Adapters::default(),
            models,
            checks,
            watcher,
        })
    }

    /// Has the model's text passed on as it comes, before it is known to be whole.
    pub fn stream_to(&mut self, listener: request::Listener) {
        self.models.listener = Some(listener);
    }

    /// Says whether there is work, and if so marks the task as running.
    pub fn start(&self) -> Result<bool> {
        let task = &self.task;
        let phase = task.state().phase;
        let replies = match (&task.state().wait, &task.origin.script) {
            (Some(Wait::Question(_)), _) => Replies::Take,
            // A new round would abandon a script's unfinished one.
            (_, Some(_)) if phase != Phase::Done || !task.origin.takes_replies() => Replies::Wait,
            (Some(Wait::Approval(_)), _) => Replies::Steer,
            _ => Replies::Take,
        };
        let has_work = !phase.rests() || self.is_woken()?;
        if has_work {
            task.begin()?
        } else {
            task.reconcile()?
        }
        // A reply is meant for the end of a round, and an interrupted round has not ended.
        if has_work && phase != Phase::Running && !self.stop_is_asked() {
            mail::collect(task, replies)?;
        }
        Ok(has_work)
    }

    /// Works until the task ends, or rests for longer than `wait`. `working` is what `start` said.
    pub async fn run(&self, mut working: bool, wait: Duration, mut parent: Option<ParentLines>) -> Result<()> {
        loop {
            if working {
                let ending = tokio::select! {
                    biased;
                    halt = self.watcher.watch(&self.task) => Err(halt),
                    halt = watch::hear_parent(&self.task, parent.as_mut()) => Err(halt),
                    ending = self.work() => ending,
                };
                self.finish(ending).await?;
            }
            if !self.task.state().phase.rests() || !self.rest(wait).await? {
                return Ok(());
            }
            working = self.start()?;
        }
    }

    async fn work(&self) -> Result<String, Halt> {
        match &self.task.origin.script {
            Some(script) => lua::run(self, script).await,
            None => model_loop::run(self).await,
        }
    }

    async fn finish(&self, ending: Result<String, Halt>) -> Result<()> {
        let stopped = matches!(ending, Err(Halt::Stopped(_)));
        self.adapters.end().await.into_iter().try_for_each(|note| self.task.notice(note))?;
        Box::pin(crate::cluster::recall(&self.task))
            .await
            .or_else(|error| self.task.notice(format!("jobs may go on until their lease ends: {error}")))?;
        self.task.finish(ending).await?;
        // A failure leaves them proposed, which is safe.
        let _ = crate::tools::memory::approve_if_verified(&self.task);
        if stopped { self.task.dir.borrow().remove(dir::STOP).map(drop) } else { Ok(()) }
    }

    /// Waits for a reason to go on, and says whether one came.
    async fn rest(&self, wait: Duration) -> Result<bool> {
        let deadline = Instant::now() + wait;
        // A reply that is still being written gets time to be finished, even with no wait.
        let patience = deadline.max(Instant::now() + watch::WRITERS_TIME);
        loop {
            self.watcher.listen(&self.task).await;
            let reply = self.reply_state();
            if self.stop_is_asked() && self.task.state().phase == Phase::Done && reply == mail::Arrival::None {
                return self.task.dir.borrow().remove(dir::STOP).map(|_| false);
            }
            if self.is_woken()? {
                return Ok(true);
            }
            let left = if reply == mail::Arrival::Unfinished { patience } else { deadline }
                .saturating_duration_since(Instant::now());
            if left.is_zero() {
                return Ok(false);
            }
            if let Err(halt) = self.watcher.pause(left, reply == mail::Arrival::Unfinished).await {
                let waiting = self.task.state().phase == Phase::Waiting;
                return if waiting { self.finish(Err(halt)).await.map(|()| false) } else { Ok(false) };
            }
        }
    }

    fn stop_is_asked(&self) -> bool {
        self.task.dir.borrow().folder.stat(dir::STOP).is_some()
    }

    fn takes_replies(&self) -> bool {
        self.task.origin.takes_replies() && !matches!(self.task.state().wait, Some(Wait::Approval(_)))
    }

    fn reply_state(&self) -> mail::Arrival {
        let arrival = || mail::reply_arrival(&self.task.dir.borrow(), &self.task.home, &self.task.origin.id);
        if self.takes_replies() { arrival() } else { mail::Arrival::None }
    }

    /// Whether a resting task has been given something to do.
    fn is_woken(&self) -> Result<bool> {
        let state = self.task.state();
        let decided = index::any_decided(&self.task.home, state.approvals())?;
        let more_checks = state.phase == Phase::Done && self.task.settings.check_count() > state.settings.check_count();
        let stopped = state.phase == Phase::Waiting && self.stop_is_asked();
        Ok(decided || more_checks || stopped || self.reply_state() == mail::Arrival::Ready)
    }
}

/// The variables that no command of the task gets.
fn key_variables(Prepared { home, settings, .. }: &Prepared) -> Vec<String> {
    [catalog::key_variables(home), adapter::secret_names(home, &settings.chain())].concat()
}

/// Rather than fail each item of a map for want of a model, the map is refused.
fn needs_model(launch: &Launch) -> bool {
    let job = launch.input.as_deref().filter(|_| launch.agent.as_deref() == Some(map::AGENT));
    let job = job.and_then(|input| serde_json::from_str::<map::Job>(input).ok());
    launch.agent.as_deref() == Some("plan")
        || job.is_some_and(|job| job.reduce.is_some() || !job.each.contains_key("agent"))
}
