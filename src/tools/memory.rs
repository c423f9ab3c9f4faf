//! `memory`: the task's working notes, and what outlives the task.

use serde::Deserialize;
use serde_json::json;

use super::recall::{self, Recall};
use super::{Invocation, ToolError, ToolResult, parameters};
use crate::error::Result;
use crate::gate::{Internal, Remember};
use crate::memory::facts::{self, Fact, Facts, Outcome, Scope, State};
use crate::memory::index::Index;
use crate::memory::search::Effort;
use crate::model::ToolSpec;
use crate::task::Task;
use crate::task::event::Event;
use crate::task::status::Phase;
use crate::units::Span;

/// Notes are repeated after every summary, so they must stay a small part of any window.
const MOST_NOTE_BYTES: usize = 8000;
/// Of a model in one task, so that its lessons cannot snowball.
const MOST_REMEMBERED: usize = 50;

pub fn spec() -> ToolSpec {
    let one_of = |words: &[&str]| json!({"type": "string", "enum": words});
    ToolSpec {
        name: "memory",
        description: "note: keep text for this task; old steps get summarised, notes stay. remember: keep one short fact for your later tasks, or with scope project propose it to all. ttl: like 7d. recall: search facts, documents and past tasks.",
        parameters: parameters(
            json!({"action": one_of(&["note", "remember", "recall"]), "text": "string", "scope?": one_of(&["agent", "project"]), "ttl?": "string"}),
        ),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    action: Action,
    text: String,
    scope: Option<Reach>,
    ttl: Option<serde_json::Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Action {
    Note,
    Remember,
    Recall,
}

#[derive(Deserialize, PartialEq, Clone, Copy)]
#[serde(rename_all = "lowercase")]
enum Reach {
    Agent,
    Project,
}

pub(super) async fn run(invocation: &Invocation<'_>) -> ToolResult {
    let Arguments { action, text, scope, ttl } = invocation.arguments()?;
    let ttl = ttl.filter(|ttl| ttl != "").map(serde_json::from_value).transpose().map_err(super::failed_on("ttl"))?;
    match action {
        Action::Note => note(invocation, text),
        Action::Remember => remember(invocation, &text, scope == Some(Reach::Project), ttl),
        Action::Recall => recall(invocation, &text).await,
    }
}

fn note(invocation: &Invocation, text: String) -> ToolResult {
    let task = invocation.task;
    invocation.admit(|| Internal)?;
    if !task.state().notes.contains(&text) {
        if task.state().notes.iter().chain([&text]).map(String::len).sum::<usize>() > MOST_NOTE_BYTES {
            return Err(ToolError::Failed(format!(
                "the notes are full ({MOST_NOTE_BYTES} bytes). Keep details in a file."
            )));
        }
        task.record(Event::Noted { text })?;
    }
    Ok("Noted.".to_owned().into())
}

fn remember(invocation: &Invocation, text: &str, for_project: bool, ttl: Option<Span>) -> ToolResult {
    let task = invocation.task;
    if task.secrets.mask(text) != text || text.contains("[masked ") {
        return Err(ToolError::Denied(
            "this has a secret, which memory does not take. Say where it is kept instead.".into(),
        ));
    } else if task.state().remembered.len() >= MOST_REMEMBERED && task.origin.script.is_none() {
        return Err(ToolError::Denied(format!("a task may remember {MOST_REMEMBERED} things. Keep more in a file.")));
    }
    facts::check(text).map_err(|error| {
        error.strip_prefix("denied: ").map_or(ToolError::Failed(error.clone()), |why| ToolError::Denied(why.into()))
    })?;
    invocation.admit(|| Remember)?;
    let scope = if for_project { Scope::Project { project: recall::project(task) } } else { recall::own_scope(task) };
    let store = || {
        let index = Index::open(&task.home)?;
        let facts = Facts::new(&task.home, &index)?;
        let (fact, outcome) = facts.add([Fact::new(text, scope, &task.origin.id, ttl)])?.remove(0);
        Result::<_>::Ok((facts.conflicts(&fact)?, fact, outcome))
    };
    let (conflicts, fact, outcome) = store().map_err(super::failed_on("it was not remembered"))?;
    let mut told = match (outcome, fact.state) {
        (Outcome::Rejected, _) => {
            return Err(ToolError::Denied("a person has rejected this before. Do not rely on it.".into()));
        }
        (_, State::Proposed) => "Proposed. Other tasks get it once it is approved; you need not wait.",
        (Outcome::Merged, _) => "This was known already.",
        (Outcome::Added, _) => "Remembered. Your later tasks here can recall it.",
    }
    .to_owned();
    task.record(Event::Remembered { id: fact.id, proposed: fact.state == State::Proposed })?;
    let active = conflicts.iter().filter(|other| other.state == State::Active).take(3);
    told.extend(active.map(|other| {
        format!("\nIt may conflict with this, which stays beside it: {}", recall::quote(other, recall::MOST_BESIDE))
    }));
    Ok(told.into())
}

async fn recall(invocation: &Invocation<'_>, question: &str) -> ToolResult {
    invocation.admit(|| Internal)?;
    let question = invocation.task.secrets.mask(question);
    let recall = Recall::new(invocation.task, &question, Effort::Thorough);
    let sections = [
        ("Your own notes, which nobody has checked", recall.facts(true, 8).await),
        ("Facts of this project", recall.facts(false, 8).await),
        ("From documents", recall.passages(4).await),
        ("Past tasks", recall.past_tasks(3).await),
        ("Skills, for `use`", recall.skills(3).await),
    ];
    let section = |(title, lines)| {
        let lines: Vec<_> = recall.or_nothing(lines).into_iter().map(|line| line.text).collect();
        (!lines.is_empty()).then(|| format!("{title}:\n{}", lines.join("\n")))
    };
    let found: Vec<_> = sections.into_iter().filter_map(section).collect();
    recall.finish()?;
    Ok(if found.is_empty() { "Nothing is remembered under those words.".into() } else { found.join("\n\n") }.into())
}

/// Where the home's policy says so, a root task that has passed its checks needs no person for its proposals.
/// A child's checks may be a model's words, and a conflict always needs a person.
pub fn approve_if_verified(task: &Task) -> Result<()> {
    let (state, trusts) = (
        task.state(),
        task.settings.launcher.0.iter().all(|policy| policy.rules.memory.approve_verified == Some(true)),
    );
    let verified = state.phase == Phase::Done
        && task.origin.lineage.ancestors.is_empty()
        && task.settings.commands().next().is_some();
    if !(trusts && verified && state.remembered.iter().any(|(_, proposed)| *proposed)) {
        return Ok(());
    }
    let index = Index::open(&task.home)?;
    let facts = Facts::new(&task.home, &index)?;
    for (id, _) in &state.remembered {
        if let Some(fact) = facts.get(id)?.filter(|fact| fact.state == State::Proposed)
            && !facts.is_contested(&fact)?
        {
            facts.decide(id, "policy", true)?;
        }
    }
    Ok(())
}
