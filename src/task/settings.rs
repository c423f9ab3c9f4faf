//! What a task is, and what it runs under. Both are journalled, so running it again needs no flags.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::spec::Spec;
use crate::error::{Error, Result};
use crate::gate::{Budget, Chain, Policy};
use crate::home::Home;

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
}

/// What never changes in a task.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    pub id: String,
    pub dir: PathBuf,
    pub workspace: PathBuf,
    pub input: String,
    pub script: Option<Script>,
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
    pub model_flag: Option<String>,
    pub agent_flag: Option<String>,
    pub budget_flags: Budget,
    /// The spec's budget, except where a later flag has changed it.
    pub own_budget: Budget,
    pub done_when_flags: Vec<String>,
    pub schema_flags: Vec<Value>,
    /// The model that this run chose.
    pub model: Option<String>,
    pub verbose: bool,
    pub background: bool,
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
        if let Some(name) = launch.policy.as_deref().or(last.is_none().then_some("default")) {
            settings.launcher.join(Policy::load(name, &launch.cwd, &origin.workspace, home)?);
        }
        if let Some(name) = &spec.policy {
            let policy = Policy::load(name, &origin.dir, &origin.workspace, home)?;
            if spec.policy != settings.spec.policy && settings.own.0.last().is_some_and(|had| !policy.is_within(had)) {
                return Err(refuse("policy"));
            }
            settings.own.join(policy);
        }
        let budget_flags = launch.budget.or(settings.budget_flags);
        settings.own_budget = match last {
            None => spec.budget,
            Some(last) => {
                let raised = launch.budget.changed_from(last.budget_flags);
                let edited = spec.budget.changed_from(last.spec.budget);
                // A limit that is no longer in the spec is gone.
                raised.or(edited).or(last.own_budget.within_keys_of(spec.budget))
            }
        };
        settings.budget_flags = budget_flags;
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
        Ok(Self { spec, verbose: launch.verbose, background: launch.background, ..settings })
    }

    pub fn chain(&self) -> Chain {
        Chain([self.launcher.0.clone(), self.own.0.clone()].concat())
    }

    /// Flags replace the launcher's limits. The task's own can only lower them.
    pub fn budget(&self) -> Budget {
        self.budget_flags.or(self.launcher.budget()).with_defaults().min(self.own.budget()).min(self.own_budget)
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
