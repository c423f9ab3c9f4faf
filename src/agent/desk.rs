//! Serves `eva` typed in the agent's own shell, which has no key, home or network.
//!
//! The client leaves a request in a private folder and reads the answer from a FIFO beside it. That
//! works at every sandbox level, and through programs that close the descriptors they inherit.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe;

use super::map;
use crate::error::{At, Error, Result};
use crate::folder::Folder;
use crate::gate::{Emit, Permit, Refusal, Request, Spawn};
use crate::sandbox::Access;
use crate::sandbox::system::DESK_VARIABLE;
use crate::task::bulletin::Emitted;
use crate::task::launch::Report;
use crate::task::settings::Launch;
use crate::task::state::State;
use crate::task::{Task, dir, index, remote};
use crate::text;

/// Its paths are absolute, as the sandbox sees them.
#[derive(Serialize, Deserialize)]
pub enum Errand {
    /// With no directory, the child gets a new one in its parent's.
    Run(Box<Launch>),
    Wait(PathBuf),
    Stop(PathBuf),
    Reply(PathBuf, String),
    Rows(PathBuf),
    Emit(String, Value),
}

/// The desk of the agent around this process, if there is one.
pub fn around() -> Option<PathBuf> {
    std::env::var_os(DESK_VARIABLE).map(PathBuf::from)
}

/// The client's side.
pub fn send<T: DeserializeOwned>(desk: &Path, errand: &Errand) -> Result<T> {
    let name = crate::units::new_id();
    let exchange = || {
        crate::sandbox::notices::make_fifo(&desk.join(&name))?;
        // With a writer of its own, the FIFO opens at once and cannot end before the answer comes.
        let answers = File::options().read(true).write(true).open(desk.join(&name))?;
        Folder::open(desk)?.replace(format!("{name}.json"), &serde_json::to_vec(errand)?, None)?;
        let mut line = String::new();
        io::BufRead::read_line(&mut io::BufReader::new(answers), &mut line)?;
        io::Result::Ok(serde_json::from_str(&line)?)
    };
    exchange().at("the agent around this command")?
}

/// Takes the requests that have come in, each with the way back to its client.
pub(super) fn collect(desk: &Folder) -> Vec<(Result<Errand>, pipe::Sender)> {
    let entries = rustix::fs::Dir::read_from(desk).into_iter().flatten().flatten();
    let names: Vec<String> =
        entries.filter_map(|entry| Some(entry.file_name().to_str().ok()?.strip_suffix(".json")?.into())).collect();
    let take = |name: String| {
        let request = format!("{name}.json");
        let bytes = desk.read(&request).and_then(|file| text::read_bytes(file, 4 * text::INPUT_LIMIT));
        let back = rustix::fs::openat(
            desk,
            &name,
            OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::CLOEXEC,
            Mode::empty(),
        );
        desk.remove(&request).ok().zip(desk.remove(&name).ok())?;
        let back = Some(File::from(back.ok()?))
            .filter(|back| back.metadata().is_ok_and(|found| found.file_type().is_fifo()))?;
        let errand = bytes.and_then(|bytes| Ok(serde_json::from_slice(&bytes)?)).input_at("the request");
        Some((errand, pipe::Sender::from_file_unchecked(back).ok()?))
    };
    names.into_iter().filter_map(take).collect()
}

/// A client that has gone ends its errand, but not a child that it started.
pub(super) async fn serve(task: &Task, errand: Result<Errand>, mut back: pipe::Sender) {
    let gone = async { while back.ready(tokio::io::Interest::ERROR).await.is_ok_and(|ready| !ready.is_error()) {} };
    let answer = tokio::select! {
        answer = async { carry_out(task, errand?).await } => answer,
        () = gone => return,
    };
    let mut line = Vec::new();
    let _ = writeln!(line, "{}", json!(answer));
    let _ = back.write_all(&line).await;
}

async fn carry_out(task: &Task, errand: Errand) -> Result<Value> {
    Ok(match errand {
        Errand::Run(launch) => json!(run(task, *launch).await?),
        Errand::Wait(name) => {
            let (state, _waiting) = (descendant(task, &name)?, task.waiting());
            let report = match task.running_child(&state.origin.dir) {
                Some(mut child) => child.ended(task).await?,
                None => remote::wait(&task.home, &state.origin.id).await?.report(),
            };
            task.heard_from(&report.dir)?;
            json!(report)
        }
        Errand::Stop(name) => {
            let report = remote::stop(&task.home, &descendant(task, &name)?.origin.id).await?.report();
            if let Some(mut child) = task.running_child(&report.dir) {
                child.ended(task).await?;
            }
            task.heard_from(&report.dir)?;
            json!(report)
        }
        Errand::Reply(name, text) => json!(reply(task, &descendant(task, &name)?, &text).await?),
        Errand::Emit(topic, payload) => json!(emit(task, &topic, payload)?),
        Errand::Rows(name) => json!(map::rows(&task.home, &descendant(task, &name)?)?.collect::<Vec<_>>()),
    })
}

fn denied(refusal: Refusal) -> Error {
    match refusal {
        Refusal::Denied(reason) => Error::usage(format!("denied: {reason}")),
        Refusal::Ask => Error::usage(
            "denied: this needs a person's approval, which a command cannot wait for. For a child, use the `spawn` tool.",
        ),
        Refusal::Fault(error) => error,
    }
}

fn emit(task: &Task, topic: &str, payload: Value) -> Result<()> {
    let event = Emitted::new(topic, payload).map_err(Error::usage)?;
    let request = Request { tool: "emit", approved: false, journal: &|_| task.commit() };
    task.emit(task.gate.admit(request, Emit).map_err(denied)?, event)
}

/// The command that asks for the child is the intent that the journal already has.
pub(super) async fn admit(task: &Task) -> Result<Permit<Spawn>> {
    if task.origin.is_triggers_own() {
        return Err(Error::usage("denied: a trigger starts a task by returning it from `check`"));
    }
    task.prepare_for_children().await?;
    let request = Request { tool: "spawn", approved: false, journal: &|_| task.commit() };
    task.gate.admit(request, Spawn { more: 0, deep_enough: !task.may_have_children() }).map_err(denied)
}

async fn run(task: &Task, launch: Launch) -> Result<Report> {
    let locate = |path: &Path| task.gate.locate(path).map_err(denied);
    let dir = if launch.dir.as_os_str().is_empty() {
        task.origin.child_dir(&crate::units::new_id())
    } else {
        locate(&launch.dir)?
    };
    // eva writes these outside the sandbox, so the agent must be one who could write them itself.
    let own = dir.parent() == task.origin.child_dir("name").parent();
    for name in dir::WRITTEN.into_iter().filter(|_| !own) {
        if task.gate.access(&dir.join(name))? != Access::Write || dir.iter().any(|part| part == ".git") {
            return Err(Error::usage(format!("denied: {} is not a folder that this agent may write", dir.display())));
        }
    }
    let (cwd, shared) = (locate(&launch.cwd)?, &task.origin.workspace);
    let workspace = match launch.workspace.as_deref().map(locate).transpose()? {
        Some(named) if !named.starts_with(shared) => {
            return Err(Error::usage(format!("denied: a child works within {}", shared.display())));
        }
        named => {
            named.or(Some(cwd.clone()).filter(|cwd| cwd.starts_with(shared) && *cwd != dir)).unwrap_or(shared.clone())
        }
    };
    // A file's name may be one that only the sandbox knows.
    let file = |name: Option<String>| {
        name.map(|name| {
            if name.starts_with('/') {
                locate(name.as_ref()).map_or(name, |path| path.display().to_string())
            } else {
                name
            }
        })
    };
    let (background, policy, agent) = (launch.background, file(launch.policy.clone()), file(launch.agent.clone()));
    let launch = Launch { dir, cwd, workspace: Some(workspace), policy, agent, reply: None, only: None, ..launch };
    let mut child = task.start_child(&admit(task).await?, launch)?;
    if background {
        return child.accepted(task).await;
    }
    let _waiting = task.waiting();
    let report = child.ended(task).await?;
    task.heard_from(&report.dir).map(|()| report)
}

/// A child of this task goes on by itself. A deeper one has the reply when its own parent runs it.
async fn reply(task: &Task, state: &State, text: &str) -> Result<()> {
    let idle = remote::reply(&task.home, &state.origin.id, text).await?;
    if let Some(idle) =
        idle.map(|untaken| untaken.state).filter(|idle| idle.origin.lineage.ancestors.last() == Some(&task.origin.id))
    {
        if let Some(mut ending) = task.running_child(&idle.origin.dir) {
            ending.ended(task).await?;
        }
        task.start_child(&admit(task).await?, Launch::resuming(&idle))?.accepted(task).await?;
    }
    Ok(())
}

fn descendant(task: &Task, name: &Path) -> Result<State> {
    let id = name.file_name().map(Path::new).and_then(|id| index::find_id(&task.home, id));
    let id = id.or_else(|| index::find(&task.home, &task.gate.locate(name).ok()?).ok());
    let state = id.and_then(|id| State::of(&task.home, &id).ok());
    let state = state.filter(|state| state.origin.lineage.ancestors.contains(&task.origin.id));
    state.ok_or_else(|| Error::usage(format!("denied: {} is no descendant of this agent", name.display())))
}
