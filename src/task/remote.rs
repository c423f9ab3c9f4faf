//! Waiting for, stopping and speaking to a task that another process has, or that none has.

use std::path::PathBuf;
use std::time::Duration;

use super::bell::{self, Bell};
use super::bulletin::{Entry, HomeEvent};
use super::dir::{self, STOP};
use super::state::State;
use super::status::Phase;
use super::{launch, mail};
use crate::error::{At, Error, Result};
use crate::folder::Folder;
use crate::home::Home;
use crate::journal::{Reader, Writer};

/// A process that dies or lets go rings no bell, so the poll starts fast and slows to this.
const SLOWEST_POLL: Duration = Duration::from_millis(100);

/// Follows a task's journal until `enough` holds or no process has the task. Also says whether one has.
async fn follow(home: &Home, id: &str, enough: impl Fn(&State) -> bool) -> Result<(State, bool)> {
    let journal = home.task_journal(id);
    let (mut reader, mut state) = (Reader::open(&journal)?, State::default());
    state.catch_up(&mut reader)?;
    let folder = Folder::open(&state.origin.dir).ok();
    let (mut bell, mut poll) = (Bell::new()?, Duration::from_millis(1));
    folder.iter().for_each(|folder| bell.hang(folder));
    loop {
        let alive = Writer::is_held(&journal);
        state.catch_up(&mut reader)?;
        if !alive && state.phase == Phase::Running {
            state.phase = Phase::Interrupted;
        }
        if !alive || enough(&state) {
            return Ok((state, alive));
        }
        bell.rung(poll).await;
        poll = if state.phase == Phase::Running { (poll * 2).min(SLOWEST_POLL) } else { Duration::from_millis(2) };
    }
}

/// Returns once the task has ended or rests, and its directory says so.
pub async fn wait(home: &Home, id: &str) -> Result<State> {
    let published = |state: &State| {
        let status = Folder::open(&state.origin.dir)
            .and_then(|folder| folder.read(dir::STATUS))
            .and_then(std::io::read_to_string);
        status.map_or(true, |status| status == dir::status_text(&state.status()))
    };
    Ok(follow(home, id, |state| {
        state.phase != Phase::Running
            && published(state)
            && (state.phase != Phase::Done || !mail::is_pending(home, &state.origin))
    })
    .await?
    .0)
}

/// The task's directory, unless another task has taken it over.
fn folder_of(state: &State) -> Result<Folder> {
    let folder = Folder::open(&state.origin.dir)
        .ok()
        .filter(|folder| dir::claimed_id(folder).as_ref() == Some(&state.origin.id));
    folder.ok_or_else(|| Error::usage(format!("{} is gone, or has another task now", state.origin.dir.display())))
}

pub async fn stop(home: &Home, id: &str) -> Result<State> {
    let (state, alive) = follow(home, id, |_| true).await?;
    if !alive && !matches!(state.phase, Phase::Waiting | Phase::Interrupted) {
        return Ok(state);
    }
    // A task whose directory is gone stops by itself.
    if alive && !state.origin.dir.exists() {
        return Ok(follow(home, id, |_| false).await?.0);
    }
    let folder = folder_of(&state)?;
    folder.replace(STOP, b"", None).at(state.origin.dir.join(STOP))?;
    // Only a process that has the task may end it.
    let resumed = if alive { Ok(()) } else { launch::resume(&state).await };
    let (state, _) = follow(home, id, |_| false).await?;
    // The task may have ended by itself first, and the file would stop its next run.
    folder.remove(STOP).at(state.origin.dir.join(STOP))?;
    resumed.map(|()| state)
}

/// A reply that no process has taken.
pub struct Untaken {
    pub state: State,
    pub letter: PathBuf,
}

/// Returns once a process has taken the message, or it is clear that none will by itself.
pub async fn reply(home: &Home, id: &str, text: &str) -> Result<Option<Untaken>> {
    if text.trim().is_empty() {
        return Err(Error::usage("the reply is empty"));
    }
    let (state, alive) = follow(home, id, |_| true).await?;
    let (folder, steers) = (folder_of(&state)?, alive && state.phase == Phase::Running);
    if !steers && !state.origin.takes_replies() {
        return Err(Error::usage("a map takes no reply")
            .hint(format!("reply to an item, such as {}", state.origin.child_dir("0").display())));
    }
    let letter = mail::post(home, id, &mail::letter_name(steers), text)?;
    bell::ring(&folder);
    let parked = |state: &State| state.status().approval.is_some();
    let (state, _) = follow(home, id, |state| !letter.exists() || parked(state)).await?;
    Ok(letter.exists().then_some(Untaken { state, letter }))
}

/// Tells the root of a task's tree that an approval is decided. Gives its state if no process takes that up.
pub async fn wake(home: &Home, id: &str, approval: &str) -> Result<Option<State>> {
    let id = &State::of(home, id)?.origin.root().to_owned();
    folder_of(&State::of(home, id)?).iter().for_each(bell::ring);
    let parked = |state: &State| state.approvals().any(|awaited| awaited == approval);
    let (state, alive) = follow(home, id, |state| !parked(state)).await?;
    Ok(Some(state).filter(|state| !alive && parked(state)))
}

/// Records that a person has answered a resting task. Says whether the trigger that started it will go on with it,
/// under its own limits and with its own keys.
pub async fn hand_to_trigger(home: &Home, state: &State) -> Result<bool> {
    let Some(by) = state.origin.lineage.trigger.as_ref() else { return Ok(false) };
    Entry::of(&state.origin, HomeEvent::Answered { dir: state.origin.dir.clone() }).append(home)?;
    let is_root = state.origin.lineage.ancestors.is_empty();
    if !(is_root && state.phase == Phase::Waiting && Writer::is_held(&home.trigger_journal(&by.id))) {
        return Ok(false);
    }
    // `eva wait` should find it running, unless it has to queue.
    for pause in (0..9).map(|doublings| Duration::from_millis(4 << doublings)) {
        tokio::time::sleep(pause).await;
        if State::of(home, &state.origin.id)?.runs > state.runs {
            break;
        }
    }
    Ok(true)
}
