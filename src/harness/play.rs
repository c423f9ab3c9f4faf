//! `eva __scenario`: does what a pack says, through the ways in that a person has.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::pack::{FILE, Pack, Step};
use super::{judge, timeline};
use crate::adapter::manifest::{self, Manifest};
use crate::agent::Agent;
use crate::error::{At, Error, Result};
use crate::folder::Folder;
use crate::home::Home;
use crate::home::stage::Stage;
use crate::memory::facts::{self, Fact, Facts, PERSON, Scope};
use crate::memory::search::{Effort, Search};
use crate::memory::{self, knowledge};
use crate::reflect::rehearsal::Rehearsal;
use crate::task::bulletin::{Emitted, Entry, HomeEvent};
use crate::task::event::Evidence;
use crate::task::settings::Launch;
use crate::task::state::State;
use crate::task::status::Phase;
use crate::task::{index, mail};
use crate::units::Span;

/// Where the files beside a pack's own are copied to.
pub const PACK: &str = "/pack";
const TIMEOUT: Span = Span(Duration::from_secs(60));
/// Time enough for a file to settle.
const STEP: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub struct Verdict {
    /// The first thing that is not as the pack expects, with the events around it.
    pub difference: Option<String>,
    /// If it was asked for: a line for each step, and the task's answer.
    pub story: Vec<String>,
    pub answer: Option<String>,
    pub checks: Vec<Evidence>,
}

pub(super) struct Play<'a> {
    pub home: &'a Rc<Home>,
    pub stage: &'a Stage,
    pub pack: &'a Pack,
    pub workspace: PathBuf,
    launch: Launch,
    decide_change: DecideChange,
}

/// Decides the oldest proposed change, and says whether there was one. It is passed in, as trials of changes are scenarios.
pub type DecideChange = fn(&Home, bool) -> Result<bool>;

pub async fn main(narrates: bool, policy: Option<String>, decide_change: DecideChange) -> Result<Verdict> {
    let mut home = Home::open()?;
    make_up_secrets(&mut home);
    let home = Rc::new(home);
    let stage = home.stage.as_ref().ok_or_else(|| Error::usage("this is for `eva test` to start"))?;
    let pack = Pack::load(&stage.confine(PACK.as_ref()))?;
    let (workspace, mut policies) =
        (stage.confine(&pack.paths.workspace), policy.map_or(pack.policy.clone(), |one| vec![one]).into_iter());
    let launch = Launch {
        cwd: stage.confine(PACK.as_ref()),
        workspace: Some(workspace.clone()),
        policy: policies.next(),
        narrowing: policies.next(),
        agent: pack.agent.clone(),
        budget: pack.budget,
        done_when: pack.done_when.clone(),
        schema: pack.schema.clone(),
        ..Launch::default()
    };
    let (play, limit) =
        (Play { home: &home, stage, pack: &pack, workspace, launch, decide_change }, pack.timeout.unwrap_or(TIMEOUT));
    let played = tokio::time::timeout(limit.0, play.run()).await;
    let stuck = played.unwrap_or_else(|_| Ok(Some(format!("it did not end within its `timeout` of {limit}"))));
    let shown = |error: Error| {
        Error::new(error.kind, timeline::unstaged(stage, &error.to_string()))
            .hint("paths are as the pack's scratch folder has them")
    };
    let (stuck, events) = (stuck.map_err(shown)?, timeline::read(&home, stage)?);
    Ok(Verdict {
        difference: judge::first_difference(&play, &events, stuck)?,
        checks: events
            .iter()
            .filter(|event| narrates && event.topic == "/task/verified")
            .flat_map(|event| serde_json::from_value::<Vec<_>>(event.payload["evidence"].clone()).unwrap_or_default())
            .collect(),
        story: events.iter().filter(|_| narrates).filter_map(timeline::Happening::told).collect(),
        answer: play
            .task()?
            .and_then(|task| task.result)
            .filter(|_| narrates)
            .map(|answer| timeline::unstaged(stage, &answer)),
    })
}

/// An adapter refuses to work without its secrets, and a double has its real manifest.
fn make_up_secrets(home: &mut Home) {
    let manifests: Vec<_> = manifest::all(home).collect();
    let names = manifests
        .iter()
        .flat_map(|manifest| manifest.secret_names().into_iter().filter(|name| !manifest.has_default(name)));
    let lines: String =
        names.filter(|name| home.env.get(name).is_none()).map(|name| format!("\n{name}=made-up-{name}")).collect();
    let file = home.path.join("env");
    let added = std::fs::File::options()
        .append(true)
        .create(true)
        .open(&file)
        .and_then(|mut file| file.write_all(lines.as_bytes()));
    // Without them the adapter says which it lacks.
    if let (Ok(()), Ok(env)) = (added, crate::home::Env::load(&file)) {
        home.env = env;
    }
}

impl Play<'_> {
    /// Gives the reason, if a step could not be taken.
    async fn run(&self) -> Result<Option<String>> {
        self.check_doubles()?;
        self.seed().await?;
        let mut triggers = Rehearsal::open(self.home.clone(), self.launch.clone()).await?;
        if triggers.is_none() && self.pack.input.is_none() {
            return Err("there is no `input`, and no trigger in home/reflect or home/schedules").input_at(FILE);
        }
        if self.pack.input.is_some() {
            self.run_task(&Step::default()).await?;
        }
        let mut pass = async |time: Duration| match &mut triggers {
            Some(triggers) => triggers.pass(time).await,
            None => self.home.set_stage_clock(self.stage.now()? + time.as_secs_f64()),
        };
        pass(STEP).await?;
        for (number, step) in (1..).zip(&self.pack.step) {
            if let Err(reason) = self.take(step).await? {
                return Ok(Some(format!("step {number} cannot be taken: {reason}")));
            }
            pass(step.wait.map_or(STEP, |wait| wait.0)).await?;
        }
        match triggers {
            Some(triggers) => triggers.end().await.map(|()| None),
            None => Ok(None),
        }
    }

    fn check_doubles(&self) -> Result<()> {
        for name in self
            .pack
            .double
            .iter()
            .filter_map(|double| double.adapter.split('.').next())
            .filter(|name| !name.is_empty())
        {
            Manifest::load(self.home, name)?
                .ok_or(format!("a double needs the manifest home/adapters/{name}.toml"))
                .input_at(FILE)?;
        }
        Ok(())
    }

    async fn seed(&self) -> Result<()> {
        let (Pack { facts: stated, pinned, knowledge: documents, .. }, search) =
            (self.pack, Search::new(self.home, "", Effort::Thorough));
        stated.iter().chain(pinned).try_for_each(|text| facts::check(text)).input_at(FILE)?;
        if !(stated.is_empty() && pinned.is_empty()) {
            let scope = Scope::Project { project: memory::project_of(&self.workspace, self.home) };
            let fact = |text: &String, pinned| Fact { pinned, ..Fact::new(text, scope.clone(), PERSON, None) };
            let all = stated.iter().map(|text| fact(text, false)).chain(pinned.iter().map(|text| fact(text, true)));
            Facts::new(self.home, search.index()?)?.add(all)?;
        }
        for path in documents {
            self.place(path).metadata().input_at(path)?;
            knowledge::set(&search, &self.place(path), true)?;
        }
        if !documents.is_empty() {
            knowledge::find(&search, 1, |_| true, &|_| true).await?;
        }
        Ok(())
    }

    /// Relative paths start at the workspace.
    pub fn place(&self, path: &Path) -> PathBuf {
        self.stage.confine(&self.workspace.join(crate::home::expand(path, &self.home.user)))
    }

    /// The one that `input` has started.
    pub fn task(&self) -> Result<Option<State>> {
        let id = self
            .pack
            .input
            .as_ref()
            .and_then(|_| index::find(self.home, &self.stage.confine(&self.pack.paths.task)).ok());
        id.map(|id| State::of(self.home, &id)).transpose()
    }

    async fn run_task(&self, step: &Step) -> Result<()> {
        let launch = Launch {
            dir: self.stage.confine(&self.pack.paths.task),
            input: self.pack.input.clone(),
            policy: step.policy.clone().or(self.launch.policy.clone()),
            done_when: [&self.launch.done_when[..], &step.done_when].concat(),
            ..self.launch.clone()
        };
        let agent = Agent::open(self.home.clone(), launch, Box::new(|_, _| {}))?;
        agent.run(agent.start()?, Duration::ZERO, None).await
    }

    async fn take(&self, step: &Step) -> Result<Result<(), String>> {
        for (path, text, anew) in step
            .write
            .iter()
            .map(|(path, text)| (path, text, true))
            .chain(step.append.iter().map(|(path, text)| (path, text, false)))
        {
            let place = self.place(path);
            let (folder, name) = (
                Folder::create(place.parent().unwrap_or(&place)).input_at(path)?,
                place.file_name().unwrap_or_default(),
            );
            match anew {
                true => folder.replace(name, text.as_bytes(), None).map(drop),
                false => folder.append(&name.to_string_lossy()).and_then(|mut file| file.write_all(text.as_bytes())),
            }
            .input_at(path)?;
        }
        if let Some(topic) = &step.emit {
            let event = Emitted::new(topic, step.payload.clone().unwrap_or_default()).input_at(FILE)?;
            Entry::new(HomeEvent::Emitted(event)).publish(self.home)?;
        }
        if let Some(text) = &step.reply {
            let Some(id) = self.listener()? else { return Ok(Err("no task waits for a reply".into())) };
            mail::post(self.home, &id, &mail::letter_name(false), text)?;
        }
        if let Some(approved) = step.approve
            && !self.decide(step.task.as_deref(), approved)?
        {
            return Ok(Err("nothing waits for approval".into()));
        }
        let goes_on =
            |task: State| step.rerun || (task.phase.rests() && (step.reply.is_some() || step.approve.is_some()));
        if self.task()?.is_some_and(goes_on) {
            self.run_task(step).await?;
        }
        Ok(Ok(()))
    }

    /// The oldest root that asks something, or else the pack's own task.
    fn listener(&self) -> Result<Option<String>> {
        let states = index::tasks(self.home)?.into_iter().map(|row| State::of(self.home, &row.status.id));
        let asks = |state: &State| state.phase == Phase::Waiting && state.origin.lineage.ancestors.is_empty();
        let asking = states.collect::<Result<Vec<_>>>()?.into_iter().find(asks);
        Ok(asking.or(self.task()?).map(|state| state.origin.id.clone()))
    }

    /// Decides the oldest request of a task, or else the oldest proposal of a fact or a change. Says whether there was one.
    fn decide(&self, task: Option<&str>, approved: bool) -> Result<bool> {
        for request in index::pending(self.home)? {
            let name = State::of(self.home, &request.task)?.origin.name();
            if task.is_none_or(|task| task == name) {
                return index::decide(self.home, &request.id, approved).map(|_| true);
            }
        }
        let store = memory::index::Index::open(self.home)?;
        let facts = Facts::new(self.home, &store)?;
        let oldest = facts.proposed()?.into_iter().next().filter(|_| task.is_none());
        oldest.map_or_else(
            || Ok(task.is_none() && (self.decide_change)(self.home, approved)?),
            |fact| facts.decide(&fact.id, PERSON, approved).map(|_| true),
        )
    }
}
