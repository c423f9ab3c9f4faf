//! Works out what running a directory means: a new task, or the old one going on. It writes nothing.

use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant};

use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::dir::{self, TaskDir};
use super::settings::{Launch, Lineage, Origin, Script, Settings};
use super::state::State;
use crate::error::{At, Error, Kind, Result};
use crate::folder::MayRead;
use crate::home::Home;
use crate::text::{SETTINGS_LIMIT, parse_json};
use crate::units::new_id;

const PREDECESSORS_TIME: Duration = Duration::from_secs(10);

/// A locked directory whose files have all been read and found good.
pub struct Prepared {
    pub home: Rc<Home>,
    pub dir: TaskDir,
    pub settings: Settings,
    pub start: Start,
    /// The text of `--input`, where `input.txt` does not have it yet.
    pub(super) new_input: Option<String>,
    pub(super) new_spec: Option<String>,
    /// Whether a running parent has started this process.
    pub(super) attached: bool,
    pub(super) notices: Vec<String>,
}

pub enum Start {
    New(Box<Origin>),
    Again(Box<State>),
}

impl Prepared {
    /// `load_script` finds a Lua agent by its name, from a folder.
    pub fn new(
        home: Rc<Home>,
        launch: &Launch,
        load_script: impl Fn(&str, &Path, MayRead) -> Result<Script>,
    ) -> Result<Self> {
        if launch.trigger.as_ref().is_none_or(|by| !by.own_calls) {
            check_place(&launch.dir, &home)?;
        }
        let given = launch.input.as_ref().map(|input| input.replace("\r\n", "\n"));
        if given.as_ref().is_some_and(|input| input.trim().is_empty()) {
            return Err(Error::usage("the task's text is empty").hint("say what is to be done"));
        }
        let began = Instant::now();
        let dir = loop {
            match TaskDir::lock(&launch.dir, given.is_some()) {
                // The child of a parent that was killed a moment ago is still stopping.
                Err(error)
                    if error.kind == Kind::Busy && launch.parent.is_some() && began.elapsed() < PREDECESSORS_TIME =>
                {
                    std::thread::sleep(Duration::from_millis(10));
                }
                locked => break locked?,
            }
        };
        crate::folder::refuse_misnamed(&dir.path, &[dir::INPUT, dir::SPEC, "reply.txt"])?;
        let on_disk = dir.input();
        let new_input = given.filter(|given| on_disk.as_ref().ok() != Some(given));
        let input = new_input.clone().map_or(on_disk, Ok)?;
        let lineage = launch.parent.as_ref().map(|parent| parent.lineage.clone());
        let earlier = match &lineage {
            _ if launch.again => None,
            // What another parent or a person left here is not this parent's to continue.
            Some(lineage) => earlier_task(&dir, &home)
                .ok()
                .flatten()
                .filter(|state| state.origin.lineage.ancestors == lineage.ancestors),
            None => earlier_task(&dir, &home)?,
        };
        // The keys that a parent gives for a child that goes on are added to those that it has.
        let new_spec = launch.spec.clone().map(|given| {
            let had = earlier
                .as_ref()
                .filter(|_| new_input.is_none())
                .and_then(|_| dir.read_text(dir::SPEC, SETTINGS_LIMIT).ok()?);
            let mut keys: Map<_, _> = had.and_then(|text| parse_json(&text).ok()).unwrap_or_default();
            keys.extend(given);
            format!("{:#}\n", Value::from(keys))
        });
        let spec = new_spec.as_deref().map_or_else(|| dir.spec(), |text| parse_json(text).input_at(dir::SPEC))?;
        let from_flag = launch.agent.as_ref().or(earlier.as_ref().and_then(|state| state.settings.agent_flag.as_ref()));
        let named = from_flag.map(|name| (name, &launch.cwd)).or(spec.agent.as_ref().map(|name| (name, &dir.path)));
        let script = named.map(|(name, base)| load_script(name, base, &|path| launch.may_read(path))).transpose()?;
        let digest = digest(&input, script.as_ref());

        let mut notices = Vec::new();
        let start = match earlier.filter(|state| state.origin.digest == digest) {
            Some(state)
                if launch
                    .workspace
                    .as_ref()
                    .is_some_and(|workspace| workspace_for(workspace, &dir.path) != state.origin.workspace) =>
            {
                let cause = format!("this task works in {}, and cannot move", state.origin.workspace.display());
                return Err(Error::usage(cause).hint("leave --workspace out, or pass --again to start a new task"));
            }
            Some(state) => Start::Again(state.into()),
            None => {
                let workspace = choose_workspace(launch, &home, &mut notices)?;
                Start::New(
                    Origin {
                        id: new_id(),
                        dir: dir.path.clone(),
                        workspace,
                        input,
                        script,
                        lineage: lineage.unwrap_or_else(|| Lineage {
                            trigger: launch.trigger.clone(),
                            generation: launch.generation.clone().or_else(|| home.generation()),
                            ..Lineage::default()
                        }),
                        digest,
                    }
                    .into(),
                )
            }
        };
        if launch.only.as_ref().is_some_and(|id| *id != start.origin().id) {
            let cause = format!("{} has been changed into another task", dir.path.display());
            return Err(Error::usage(cause).hint("run it with `eva --task-dir`"));
        }
        for id in start.origin().lineage.ancestors.iter().filter(|_| launch.parent.is_none()) {
            if let Some(parent) = State::of(&home, id)
                .ok()
                .filter(|parent| dir.path.ancestors().any(|dir| parent.jobs.placed.contains_key(dir)))
            {
                return Err(Error::new(Kind::Busy, "a job on the cluster has this task")
                    .hint(format!("run or stop its parent, {}", parent.origin.dir.display())));
            }
        }
        // A task that was killed before its first start has no settings yet.
        let last = start.state().map(|state| &*state.settings).filter(|settings| !settings.launcher.0.is_empty());
        let settings = Settings::resolve(last, launch, spec, start.origin(), &home)?;
        if last.is_some_and(|last| last.inherited.is_none() && last.launcher.0.len() < settings.launcher.0.len()) {
            notices.push(
                "this policy joins the one that the task began with, and can only narrow it; --again starts anew"
                    .into(),
            );
        }
        let absent =
            settings.spec.protect.iter().filter(|path| last.is_none() && !start.origin().workspace.join(path).exists());
        notices.extend(
            absent.map(|path| {
                format!("`protect` names {}, which does not exist; the agent cannot make it", path.display())
            }),
        );
        Ok(Self { home, dir, settings, start, new_input, new_spec, attached: launch.parent.is_some(), notices })
    }
}

impl Start {
    pub fn origin(&self) -> &Origin {
        match self {
            Self::New(origin) => origin,
            Self::Again(state) => &state.origin,
        }
    }

    pub fn state(&self) -> Option<&State> {
        match self {
            Self::New(_) => None,
            Self::Again(state) => Some(state),
        }
    }
}

/// The agent may read its directory, so that must not be a way to read what is private.
fn check_place(dir: &Path, home: &Home) -> Result<()> {
    let in_home =
        dir.starts_with(&home.path) && !dir.parent().is_some_and(|parent| parent.starts_with(home.path.join("tasks")));
    if home.user.starts_with(dir) || home.path.starts_with(dir) || in_home {
        let cause = format!("{} cannot be a task directory, as the agent could read all that is in it", dir.display());
        return Err(Error::usage(cause).hint("give the task a folder of its own"));
    }
    Ok(())
}

fn earlier_task(dir: &TaskDir, home: &Home) -> Result<Option<State>> {
    let Some(id) = dir::claimed_id(&dir.folder) else { return Ok(None) };
    let journal = home.task_journal(&id);
    let state = journal.exists().then(|| State::of(home, &id)).transpose();
    match state.map_err(|error| error.hint("--again starts a new task"))?.filter(|state| state.origin.dir == dir.path) {
        Some(state) => Ok(Some(state)),
        None => {
            let cause = format!(
                "{}: this home knows no such task at this path; is it a copy?",
                dir.path.join(dir::STATUS).display()
            );
            Err(Error::usage(cause).hint("--again starts a new task here"))
        }
    }
}

pub fn digest(input: &str, script: Option<&Script>) -> String {
    let sources = script.map(|script| (&script.source, &script.modules));
    hex::encode(Sha256::digest(serde_json::json!([input.trim_end(), sources]).to_string()))
}

fn workspace_for(named: &Path, dir: &Path) -> PathBuf {
    if named == dir { dir.join("work") } else { named.into() }
}

/// Whether a current directory can be handed to an agent without being asked for.
pub fn is_safe_workspace(cwd: &Path, home: &Home) -> bool {
    !(home.user.starts_with(cwd) || home.path.starts_with(cwd) || cwd.starts_with(&home.path))
}

fn choose_workspace(launch: &Launch, home: &Home, notices: &mut Vec<String>) -> Result<PathBuf> {
    let Launch { dir, cwd, .. } = launch;
    let in_home = |path: &Path| path.starts_with(&home.path) && !path.starts_with(dir);
    let workspace = match &launch.workspace {
        // The parent has checked it.
        named if launch.parent.is_some() => workspace_for(named.as_ref().unwrap_or(cwd), dir),
        Some(named) if in_home(named) || !named.is_dir() => {
            let problem =
                if named.is_dir() { "lies in eva's home, which tasks cannot write" } else { "is not a folder" };
            return Err(Error::usage(format!("the workspace {} {problem}", named.display())));
        }
        Some(named) => workspace_for(named, dir),
        None if cwd == dir || !(is_safe_workspace(cwd, home) || cwd.starts_with(dir)) => {
            let work = dir.join("work");
            notices.push(format!(
                "the workspace is {}, as {} is not safe to hand over; --workspace names another",
                work.display(),
                cwd.display()
            ));
            work
        }
        None => cwd.clone(),
    };
    Ok(workspace)
}
