//! Sees a trigger's task to its next ending. The task's journal says where it stands, so a restart needs no other path.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use super::Shared;
use super::clock::seconds;
use super::loops::Spell;
use super::queue::Line;
use super::work::Job;
use crate::error::{Error, Kind, Result};
use crate::folder::Folder;

use crate::task::family::as_ended;
use crate::task::launch::is_interruption;
use crate::task::launch::{LET_GO, Order, Process, Report};
use crate::task::settings::Launch;
use crate::task::state::State;
use crate::task::status::{Phase, Status};
use crate::task::{dir, index, mail, remote};

/// How often the spend of a running task is added to the day's.
const SPEND_POLL: Duration = Duration::from_secs(2);

/// Of a task that is done by its journal, so that its directory says so too.
const MOST_RERUNS: u32 = 3;

pub enum Outcome {
    /// `name` tells it from the task's other endings.
    Ended {
        report: Box<Report>,
        name: String,
        began: f64,
    },
    Refused(Error),
    /// Its deadline came before its turn.
    Missed,
    /// It waits for a person, as was known.
    Parked,
    /// Its trigger has gone, or this process is ending.
    Left,
}

pub async fn attend(shared: &Shared, line: &Rc<Line>, job: &Job, launch: Launch) -> Outcome {
    follow(shared, line, job, launch).await.unwrap_or_else(Outcome::Refused)
}

async fn follow(shared: &Shared, line: &Rc<Line>, job: &Job, launch: Launch) -> Result<Outcome> {
    let (home, mut began, mut reruns) = (&shared.home, None, 0..MOST_RERUNS);
    loop {
        let state = index::find(home, &job.dir).ok().map(|id| index::observe(home, &id)).transpose()?;
        if let Some(state) = &state {
            let name = format!("{}-{}-{}", state.origin.id, state.runs, state.phase);
            let is_news = job.heard.as_ref() != Some(&name);
            let ended = match state.phase {
                Phase::Running => {
                    // It may be one that the process before an upgrade has let go.
                    let ended = remote::wait(home, &state.origin.id).await?;
                    shared.spend(ended.total_usage().beyond(state.total_usage()));
                    continue;
                }
                Phase::Stopped if state.error.as_deref().is_some_and(is_interruption) => false,
                Phase::Interrupted => began.is_some(),
                // A kill may have come between the journal's ending and the files.
                Phase::Done => {
                    status_in(&job.dir).is_some_and(|status| status.state == Phase::Done) || reruns.next().is_none()
                }
                Phase::Waiting if began.is_none() && is_answered(shared, state)? => false,
                Phase::Waiting if !is_news => return Ok(Outcome::Parked),
                _ => is_news || began.is_some(),
            };
            if ended {
                let began = began.unwrap_or(shared.clock.wall());
                return Ok(Outcome::Ended { report: as_ended(state.report(), None).into(), name, began });
            }
        } else if began.is_some() {
            return Err(Error::fault(format!("{} was removed", job.dir.display())));
        }
        // What has got somewhere is finished, however late.
        let deadline = job.asked.deadline.filter(|_| state.as_ref().is_none_or(|state| state.phase == Phase::Failed));
        let left = || deadline.map_or(Duration::MAX, |deadline| seconds(deadline - shared.clock.wall()));
        let turn = tokio::time::timeout(left(), shared.queue.turn(line, job.asked.priority.unwrap_or(0.0))).await;
        let _turn = match turn {
            Ok(None) => return Ok(Outcome::Left),
            Ok(Some(turn)) if !left().is_zero() => turn,
            _ => return Ok(Outcome::Missed),
        };
        let launch = match &state {
            Some(_) => Launch { workspace: None, ..launch.clone() },
            None => {
                Launch { input: Some(job.asked.input.clone()), spec: Some(job.asked.spec.clone()), ..launch.clone() }
            }
        };
        let spell = shared.activity.begin(launch.trigger.as_ref().map_or(0, |by| by.hops), shared.clock.wall());
        let ran = run(shared, launch, &spell).await;
        spell.ended.set(Some(shared.clock.wall()));
        match ran {
            Err(error) if error.kind == Kind::Busy => tokio::time::sleep(Duration::from_millis(50)).await,
            ran => began = ran.map(|()| Some(spell.began))?,
        }
    }
}

fn is_answered(shared: &Shared, state: &State) -> Result<bool> {
    match state.status().approval {
        Some(_) => index::any_decided(&shared.home, state.approvals()),
        None => Ok(mail::is_pending(&shared.home, &state.origin)),
    }
}

/// The task stops when this process lets go of it, which it does once the queue is closed.
async fn run(shared: &Shared, launch: Launch, spell: &Spell) -> Result<()> {
    let (dir, mut process) = (launch.dir.clone(), Process::spawn()?);
    let accepted = process.begin(&Order { launch, wait: shared.options.wait, tethered: true }).await;
    if let Ok(Report { status: Status { usage: mut counted, ref id, .. }, .. }) = accepted {
        spell.follow(shared.home.task_journal(id));
        let mut count = || {
            let usage = status_in(&dir).map_or(counted, |status| status.usage);
            shared.spend(usage.beyond(std::mem::replace(&mut counted, usage)));
        };
        loop {
            if shared.handing_over.get() {
                process.input.send(&LET_GO).await;
                shared.baton.borrow_mut().tasks.extend(process.child.id());
                count();
                return Ok(());
            } else if shared.queue.closed.get() {
                process.input.close();
            }
            tokio::select! {
                _ = process.report() => break count(),
                () = tokio::time::sleep(SPEND_POLL) => count(),
                () = shared.closing.notified() => {}
            }
        }
    }
    let _ = process.child.wait().await;
    accepted.map(drop)
}

/// No agent can write this file, as it lies in the home.
fn status_in(dir: &Path) -> Option<Status> {
    let status = Folder::open(dir).and_then(|folder| folder.read(dir::STATUS)).and_then(std::io::read_to_string);
    serde_json::from_str::<Status>(&status.ok()?).ok()
}
