//! Runs the same tasks under two generations, each time in a fresh copy of the workspace.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::generation;
use super::log::Log;
use crate::error::{At, Error, Result};
use crate::folder::{self, Folder, absolute};
use crate::home::Home;
use crate::home::generation::TRIAL;
use crate::store::{Store, Tree};
use crate::task::launch::{Order, Process};
use crate::task::settings::Launch;
use crate::task::state::State;
use crate::task::status::Phase;
use crate::task::{dir, index, is_safe_workspace};

#[derive(Default, Serialize)]
pub struct Score {
    pub generation: String,
    pub runs: u64,
    pub done: u64,
    /// Done, with checks that passed.
    pub verified: u64,
    pub steps: u64,
    pub tokens: u64,
    pub usd: f64,
    pub tasks: Vec<String>,
}

/// `launch` has the caller's flags. The two sides take turns, so that neither meets a slow hour alone.
pub async fn run(
    home: &Home,
    names: [String; 2],
    tasks: &[PathBuf],
    runs: u64,
    launch: Launch,
    tell: impl Fn(String),
) -> Result<[Score; 2]> {
    let tasks = tasks.iter().map(|task| source(home, task, &launch)).collect::<Result<Vec<_>>>()?;
    let (generations, store) = (home.folder("generations")?, Store::open(home)?);
    let stage = |name: &String| {
        let folder = folder::private(&generations, TRIAL)?;
        generation::write(&store, &tree_of(home, &store, name)?, folder.path()).map(|()| folder)
    };
    let staged = [stage(&names[0])?, stage(&names[1])?];
    let mut scores = names.map(|generation| Score { generation, ..Score::default() });
    for (dir, workspace, launch, past) in (0..runs).flat_map(|_| &tasks) {
        for (folder, score) in staged.iter().zip(&mut scores) {
            let generation = folder.path().file_name().map(|name| name.to_string_lossy().into());
            let state = run_one(home, dir, (workspace, past.as_ref()), Launch { generation, ..launch.clone() }).await?;
            if let Some(error) =
                state.error.as_ref().filter(|_| state.experience.model_failed || state.phase == Phase::Stopped)
            {
                return Err(Error::fault(format!("nothing was compared, as a run could not go on: {error}")));
            }
            let feedback = state.feedback();
            tell(format!("{} under {}: {}, in {} steps", dir.display(), score.generation, state.phase, state.steps));
            (score.runs, score.steps) = (score.runs + 1, score.steps + feedback.steps);
            score.done += u64::from(state.phase == Phase::Done);
            score.verified += u64::from(feedback.is_verified());
            (score.tokens, score.usd) = (score.tokens + feedback.tokens, score.usd + feedback.usd);
            score.tasks.push(state.origin.id.clone());
        }
    }
    Ok(scores)
}

/// A snapshot, a proposal on top of the live files, or those alone.
fn tree_of(home: &Home, store: &Store, name: &str) -> Result<Tree> {
    let log = Log::open(home)?;
    match log.proposals.get(name).and_then(|proposal| proposal.change.as_ref()) {
        _ if name == "current" => generation::scan(home, store),
        Some(change) => generation::replace(
            &generation::scan(home, store)?,
            &change.places,
            &store.tree(change.base)?,
            &store.tree(change.next)?,
        )
        .ok_or_else(|| {
            Error::usage(format!("{name} was made against files that have changed since")).hint("name a snapshot")
        }),
        None => store.tree(log.snapshot(name)?.tree),
    }
}

/// A task's directory and workspace. One that has run brings the checks and the policy that its flags gave it.
fn source(home: &Home, task: &Path, flags: &Launch) -> Result<(PathBuf, PathBuf, Launch, Option<State>)> {
    let past = index::find(home, task).ok().map(|id| State::of(home, &id)).transpose()?;
    let dir = past.as_ref().map_or_else(|| absolute(task).input_at(task), |past| Ok(past.origin.dir.clone()))?;
    dir.join(dir::INPUT).metadata().input_at(dir.join(dir::INPUT))?;
    let own = past.as_ref().map(|past| past.origin.workspace.clone());
    let workspace = flags.workspace.clone().or(own).or(is_safe_workspace(&flags.cwd, home).then(|| flags.cwd.clone()));
    let workspace =
        workspace.ok_or_else(|| Error::usage("this folder is no workspace to copy").hint("pass --workspace"))?;
    let mut launch = flags.clone();
    if let Some(settings) = past.as_ref().map(|past| &past.settings) {
        launch.done_when.extend(settings.done_when_flags.clone());
        launch.schema = launch.schema.or(settings.schema_flags.last().cloned());
        launch.agent = launch.agent.or(settings.agent_flag.clone());
        launch.policy = launch.policy.or(settings.launcher.0.last().map(crate::gate::Policy::as_flag));
    }
    Ok((dir, workspace, launch, past.filter(|_| flags.workspace.is_none())))
}

async fn run_one(
    home: &Home,
    from: &Path,
    (workspace, past): (&Path, Option<&State>),
    launch: Launch,
) -> Result<State> {
    let (dir, copy) = (
        home.folder(format!("tasks/compare-{}", crate::units::new_id()))?,
        folder::private(&std::env::temp_dir(), "eva-compare-")?,
    );
    let is_callers = |path: &Path| {
        [dir::INPUT, dir::SPEC].iter().any(|name| path == from.join(name))
            || !dir::is_evas(path.strip_prefix(from).unwrap_or(path))
    };
    copy_all(from, &dir, is_callers)?;
    copy_all(workspace, copy.path(), |path| path != home.path)?;
    // What the task made then would pass its checks now, whatever the agent does.
    let cure = "--workspace names a folder that has the files as the task should find them";
    past.map(|past| crate::task::changes::undo::rewind_copy(home, past, copy.path()))
        .transpose()
        .map_err(|error| error.hint(cure))?;
    let (mut process, launch) = (Process::spawn()?, Launch { dir, workspace: Some(copy.path().into()), ..launch });
    let accepted = process.begin(&Order { launch, tethered: true, ..Order::default() }).await?;
    process.report().await;
    index::observe(home, &accepted.status.id)
}

/// Links stay links. One that leads into the original by an absolute path leads to what the sandbox keeps closed.
fn copy_all(from: &Path, to: &Path, wanted: impl Fn(&Path) -> bool) -> Result<()> {
    for entry in walkdir::WalkDir::new(from)
        .min_depth(1)
        .into_iter()
        .filter_entry(|entry| wanted(entry.path()) && entry.path() != to)
    {
        let entry = entry.input_at(from)?;
        let place = to.join(entry.path().strip_prefix(from).at(from)?);
        match entry.file_type() {
            kind if kind.is_dir() => Folder::create(&place).map(drop),
            kind if kind.is_file() || kind.is_symlink() => folder::copy(entry.path(), &place),
            _ => Ok(()),
        }
        .input_at(entry.path())?;
    }
    Ok(())
}
