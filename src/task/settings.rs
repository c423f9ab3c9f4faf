//! What a task is, and what it runs under. Both are journalled, so running it again needs no flags.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::launcher::On;
use super::spec::Spec;
use crate::error::{Error, Result};
use crate::gate::{Budget, Chain, Policy};
use crate::home::Home;
use crate::sandbox::{Access, View};

/// What the caller asks for, as on the command line. Its paths are absolute.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Launch {
    pub dir: PathBuf,
    /// Where relative names of policies and agents start, and the default workspace.
    pub cwd: PathBuf,
    pub input: Option<String>,
    pub workspace: Option<PathBuf>,
    pub policy: Option<String>,
    /// A trigger's own policy, where it may only narrow the one above.
    pub narrowing: Option<String>,
    /// A capability that the home or the command line has named for eva itself to use.
    pub allow: Option<String>,
    pub model: Option<String>,
    pub agent: Option<String>,
    pub budget: Budget,
    pub done_when: Vec<String>,
    pub schema: Option<Value>,
    pub again: bool,
    /// Goes on with this task, and starts no other if the directory has changed.
    pub only: Option<String>,
    pub verbose: bool,
    /// Nobody will run it again by hand, so a reply or an approval does.
    pub background: bool,
    /// What to write to `task.json`.
    pub spec: Option<Map<String, Value>>,
    /// A parent's reply, after the receipt that keeps it from being delivered twice.
    pub reply: Option<(String, String)>,
    /// For a map: its number of items, how many work at once, and the files of their agent.
    pub scale: u64,
    pub jobs: Option<u64>,
    pub shared: Vec<PathBuf>,
    pub parent: Option<Box<Parent>>,
    /// For a trigger's task: where it comes from, and the name of the slots that it shares with others.
    pub trigger: Option<Triggered>,
    pub pool: Option<String>,
    /// One that is being tried, in place of the home's.
    pub generation: Option<String>,
    /// Whether a person reads along, and answers.
    pub attended: bool,
    /// Where its children run, unless they say otherwise.
    pub on: Option<On>,
}

/// What a running parent hands to a child.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Parent {
    pub lineage: Lineage,
    pub inherited: Inheritance,
    pub chain: Chain,
    /// The files that the child may be given as its policy or its agent.
    pub readable: View,
}

/// A task's place in its tree. A root's is empty.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Lineage {
    /// The ids and the directories of its ancestors, the root's first.
    pub ancestors: Vec<String>,
    pub dirs: Vec<PathBuf>,
    /// The root's.
    pub workspace: PathBuf,
    /// The record in the parent's journal that led to it.
    pub cause: u64,
    /// The trigger that started the root.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trigger: Option<Triggered>,
    /// Of the home's skills, rules and capabilities when the root began.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub generation: Option<String>,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Triggered {
    pub id: String,
    /// How many reactions in a row have led here.
    pub hops: u32,
    /// Whether this is the task in which the trigger makes its own calls.
    pub own_calls: bool,
}

/// What a child has from its parent, as of the parent's latest run.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Inheritance {
    pub budget: Budget,
    pub accounts: Vec<String>,
    pub max_agents: u64,
    pub model: Option<String>,
    pub protected: Vec<PathBuf>,
}

impl Launch {
    pub fn may_read(&self, path: &Path) -> bool {
        self.parent.as_ref().is_none_or(|parent| parent.readable.access(path) > Access::None)
    }
}

impl Origin {
    pub fn child_dir(&self, name: &str) -> PathBuf {
        self.dir.join("tasks").join(name)
    }

    /// A map's input is its job, which no reply can stand in for.
    pub fn takes_replies(&self) -> bool {
        self.script.as_ref().is_none_or(|script| script.name != "map")
    }

    pub fn is_triggers_own(&self) -> bool {
        self.lineage.trigger.as_ref().is_some_and(|by| by.own_calls)
    }

    /// Its name beneath the root of its tree, whose own is empty.
    pub fn name(&self) -> String {
        let names = self.lineage.dirs.iter().chain([&self.dir]).skip(1).filter_map(|dir| dir.file_name());
        names.collect::<PathBuf>().to_string_lossy().into()
    }

    /// Of its script's random numbers, which must be the same in each run.
    pub fn seed(&self) -> i32 {
        i32::from_str_radix(crate::text::tail(&self.id, 7), 16).unwrap_or_default()
    }

    pub fn root(&self) -> &str {
        self.lineage.ancestors.first().unwrap_or(&self.id)
    }
}

/// What never changes in a task.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    pub id: String,
    pub dir: PathBuf,
    pub workspace: PathBuf,
    pub input: String,
    pub script: Option<Script>,
    pub lineage: Lineage,
    /// Of the input and the script before any masking. When it differs, the task is another.
    pub digest: String,
}

/// A Lua agent with the modules that it requires.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Script {
    /// A built-in's name, or an absolute path.
    pub name: String,
    pub source: String,
    pub modules: BTreeMap<String, String>,
    pub files: Vec<PathBuf>,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub spec: Spec,
    /// The launcher's policies, and those by which the task's own spec narrows them.
    pub launcher: Chain,
    pub own: Chain,
    pub inherited: Option<Inheritance>,
    pub scale: u64,
    pub jobs: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    pub shared: Vec<PathBuf>,
    pub model_flag: Option<String>,
    pub agent_flag: Option<String>,
    pub budget_flags: Budget,
    /// The budget of the spec and its policy, except where a later flag has changed it.
    pub own_budget: Budget,
    pub done_when_flags: Vec<String>,
    pub schema_flags: Vec<Value>,
    /// The model that this run chose, and its server.
    pub model: Option<String>,
    pub server: Option<String>,
    pub verbose: bool,
    pub background: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub attended: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub on: Option<On>,
}

impl Settings {
    /// The settings of this run: those of the last, if any, as far as `launch` and `spec` may change them.
    pub fn resolve(last: Option<&Self>, launch: &Launch, spec: Spec, origin: &Origin, home: &Home) -> Result<Self> {
        let mut settings = last.cloned().unwrap_or_default();
        let refuse = |key| {
            let cause = format!(
                "{}: `{key}` was changed in a way that a begun task cannot take",
                origin.dir.join("task.json").display()
            );
            Error::usage(cause).hint("undo the edit to go on, or pass --again to start a new task")
        };
        if let Some(key) = last.and_then(|last| spec.forbidden_edit(&last.spec)) {
            return Err(refuse(key));
        }
        if let Some(parent) = &launch.parent {
            (settings.launcher, settings.inherited) = (parent.chain.clone(), Some(parent.inherited.clone()));
        }
        let load = |name, base| Policy::load(name, base, &origin.workspace, home, &|path| launch.may_read(path));
        if let Some(name) = launch.policy.as_deref().or(settings.launcher.0.is_empty().then_some("default")) {
            // Whoever starts a child, its launcher is its parent.
            let chain = if settings.inherited.is_some() { &mut settings.own } else { &mut settings.launcher };
            chain.join(load(name, &launch.cwd)?);
        }
        for policy in settings.launcher.0.iter_mut().filter(|_| origin.is_triggers_own()) {
            policy.rules.tools.allow.extend(launch.allow.clone());
        }
        if let Some(name) = &launch.narrowing {
            settings.own.join(load(name, &launch.cwd)?);
        }
        if let Some(name) = &spec.policy {
            let policy = load(name, &origin.dir)?;
            let had = settings.own.0.iter().rfind(|had| Some(&had.name) == settings.spec.policy.as_ref());
            if spec.policy != settings.spec.policy && had.is_some_and(|had| !policy.is_within(had)) {
                return Err(refuse("policy"));
            }
            settings.own.join(policy);
        }
        if let Some(pattern) = spec
            .protect
            .iter()
            .find(|path| path.to_string_lossy().contains(['*', '?']) && !origin.workspace.join(path).exists())
        {
            let cause = format!(
                "{}: `protect` takes plain paths, not {}",
                origin.dir.join("task.json").display(),
                pattern.display()
            );
            return Err(Error::usage(cause).hint("name the folder, or each file"));
        }
        let budget_flags = launch.budget.or(settings.budget_flags);
        let own_limits = spec.budget.min(settings.own.budget());
        settings.own_budget = match last {
            None => own_limits,
            Some(last) => {
                let raised = launch.budget.changed_from(last.budget_flags);
                let edited = own_limits.changed_from(last.spec.budget.min(last.own.budget()));
                // A limit that is no longer in the spec is gone.
                raised.or(edited).or(last.own_budget.within_keys_of(own_limits))
            }
        };
        settings.budget_flags = budget_flags;
        (settings.scale, settings.jobs) = (settings.scale.max(launch.scale), launch.jobs.or(settings.jobs));
        add_new(&mut settings.shared, launch.shared.iter().filter(|file| launch.may_read(file)));
        let kept_model = settings.model_flag.take().filter(|_| spec.model == settings.spec.model);
        settings.model_flag = launch.model.clone().or(kept_model);
        add_new(&mut settings.done_when_flags, launch.done_when.iter());
        add_new(&mut settings.schema_flags, launch.schema.iter());
        settings.agent_flag = origin
            .script
            .as_ref()
            .filter(|_| launch.agent.is_some())
            .map(|script| script.name.clone())
            .or(settings.agent_flag);
        settings.on = launch.on.or(settings.on);
        settings.attended |= launch.attended && launch.parent.is_none();
        Ok(Self { spec, pool: launch.pool.clone(), verbose: launch.verbose, background: launch.background, ..settings })
    }

    pub fn chain(&self) -> Chain {
        Chain([self.launcher.0.clone(), self.own.0.clone()].concat())
    }

    /// A root's flags replace its policy's limits. A child's flags, and any task's own limits, can only lower them.
    pub fn budget(&self) -> Budget {
        let given = match &self.inherited {
            Some(inherited) => inherited.budget.min(self.budget_flags),
            None => self.budget_flags.or(self.launcher.budget()).with_defaults(self.scale),
        };
        given.min(self.own_budget)
    }

    /// The policies that bind whoever set this check, and the name by which they judge it.
    /// A root's flags have the command line's authority. A child's checks may be a model's words.
    pub fn judges_of(&self, command: &String) -> Option<(&Chain, &'static str)> {
        match self.inherited {
            Some(_) => Some((&self.launcher, "shell")),
            None => self.spec.done_when.contains(command).then_some((&self.launcher, "run")),
        }
    }

    pub fn schemas(&self) -> impl Iterator<Item = &Value> {
        self.spec.output_schema.iter().chain(&self.schema_flags)
    }

    pub fn commands(&self) -> impl Iterator<Item = &String> {
        self.spec.done_when.iter().chain(&self.done_when_flags)
    }

    /// Checks can only be added, so a greater count means that an accepted answer must be checked again.
    pub fn check_count(&self) -> usize {
        self.schemas().count() + self.commands().count() + usize::from(self.spec.confirm)
    }
}

fn add_new<'a, T: PartialEq + Clone + 'a>(list: &mut Vec<T>, more: impl Iterator<Item = &'a T>) {
    for item in more {
        if !list.contains(item) {
            list.push(item.clone());
        }
    }
}
