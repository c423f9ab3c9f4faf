//! Runs beside the agent: hears stops and messages, keeps the clock, and keeps `status.json` fresh.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use tokio::io::{BufReader, Lines};
use tokio::net::unix::pipe;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::Mutex;

use super::desk;
use crate::error::{At, Result};
use crate::gate::Exceeded;
use crate::task::bell::Bell;
use crate::task::dir::STOP;
use crate::task::event::{Halt, MessageKind};
use crate::task::launch::{ORPHANED, TERMINATED};
use crate::task::mail::Replies;
use crate::task::{Task, mail};

/// How long a message that is still being written can hold up an ending.
pub const WRITERS_TIME: Duration = Duration::from_secs(10);
/// Closing a file raises no notice, so one that is being written is polled.
pub const WRITER_POLL: Duration = Duration::from_millis(2);
/// Fast steps share one write of the status.
const STATUS_DELAY: Duration = Duration::from_millis(250);

pub struct Watcher(Mutex<Senses>);

struct Senses {
    bell: Bell,
    interrupt: Signal,
    terminate: Signal,
}

impl Watcher {
    pub fn new() -> Result<Self> {
        let (interrupt, terminate) =
            (signal(SignalKind::interrupt()).at("SIGINT")?, signal(SignalKind::terminate()).at("SIGTERM")?);
        Ok(Self(Senses { bell: Bell::new()?, interrupt, terminate }.into()))
    }

    /// Returns only with a reason to end the agent's work at once.
    pub async fn watch(&self, task: &Task) -> Halt {
        let (mut errands, mut proxy) = (FuturesUnordered::new(), std::pin::pin!(task.serve_proxy()));
        loop {
            let requests = task.gate.desk().map(desk::collect).into_iter().flatten();
            errands.extend(requests.map(|(errand, back)| desk::serve(task, errand, back)));
            tokio::select! {
                looked = self.look(task) => if let Err(halt) = looked { return halt },
                Some(()) = errands.next() => {}
                never = &mut proxy => match never {},
            }
        }
    }

    async fn look(&self, task: &Task) -> Result<(), Halt> {
        self.listen(task).await;
        task.record_children()?;
        let (left, writing) = check(task)?;
        tokio::select! {
            paused = self.pause(left, writing) => paused,
            () = async { task.changed().await; tokio::time::sleep(STATUS_DELAY).await } => Ok(()),
        }?;
        Ok(task.publish_status_unless_fresh(STATUS_DELAY)?)
    }

    /// Comes before each look at the directory, so that nothing arrives unheard in between.
    pub async fn listen(&self, task: &Task) {
        self.0.lock().await.bell.hang(&task.dir.borrow().folder);
    }

    /// Sleeps until something may have changed.
    pub async fn pause(&self, at_most: Duration, writing: bool) -> Result<(), Halt> {
        let Senses { bell, interrupt, terminate } = &mut *self.0.lock().await;
        tokio::select! {
            _ = interrupt.recv() => Err(Halt::Stopped("by SIGINT".into())),
            _ = terminate.recv() => Err(Halt::Stopped(TERMINATED.into())),
            () = bell.rung(if writing { at_most.min(WRITER_POLL) } else { at_most }) => Ok(()),
        }
    }
}

pub type ParentLines = Lines<BufReader<pipe::Receiver>>;

/// Delivers what a parent passes down. Returns when the parent stops this task, or has died.
pub async fn hear_parent(task: &Task, parent: Option<&mut ParentLines>) -> Halt {
    let Some(parent) = parent else { return std::future::pending().await };
    while let Ok(Some(line)) = parent.next_line().await {
        let Some(text) = serde_json::from_str(&line).unwrap_or(crate::task::launch::LET_GO) else {
            return std::future::pending().await;
        };
        if let Err(error) = mail::deliver(task, MessageKind::Instruction, text, crate::units::new_id()) {
            return error.into();
        }
    }
    Halt::Stopped(ORPHANED.into())
}

/// Takes in what callers have said. Gives the time that is left, and whether a message is still being written.
pub fn check(task: &Task) -> Result<(Duration, bool), Halt> {
    if task.dir.borrow().folder.stat(STOP).is_some() {
        return Err(Halt::Stopped(format!("by {STOP}")));
    }
    if task.dir.borrow().is_gone() && !task.gate.exposes_task_dir() {
        return Err(Halt::Stopped("because its directory was removed".into()));
    }
    let left = task
        .gate
        .budget
        .time
        .map(|limit| limit.0.checked_sub(task.worked()).ok_or_else(|| Exceeded::time(limit)))
        .transpose()?;
    Ok((left.unwrap_or(Duration::MAX), mail::collect(task, Replies::Wait)?))
}
