//! The one queue of all that needs a person: what tasks ask for, proposed facts, and proposed changes.

use serde_json::{Value, json};

use crate::error::Result;
use crate::evolve;
use crate::evolve::log::{Log, Proposal};
use crate::home::Home;
use crate::memory;
use crate::memory::facts::{Fact, Facts, PERSON, Scope};
use crate::memory::index::Index;
use crate::store::Store;
use crate::task::index::{self, Pending};
use crate::task::remote;
use crate::task::state::State;

pub struct Request {
    pub id: String,
    /// The task that waits for it.
    pub task: Option<String>,
    /// Whose it is, what it is for, and any further lines that a person should read first.
    pub place: String,
    pub summary: String,
    pub details: String,
    pub row: Value,
}

impl From<Pending> for Request {
    fn from(request: Pending) -> Self {
        let (row, place, summary) = (json!(request), request.dir.display().to_string(), request.subject.to_string());
        Self { id: request.id, task: Some(request.task), place, summary, details: String::new(), row }
    }
}

fn of_fact(facts: &Facts, fact: Fact) -> Result<Request> {
    let conflicts: Vec<_> =
        facts.conflicts(&fact)?.iter().map(|other| json!({"id": other.id, "text": other.text})).collect();
    let project = if let Scope::Project { project } = &fact.scope { project.to_str() } else { None };
    let beside: String =
        conflicts.iter().take(3).map(|other| format!(" (may conflict with {})", other["text"])).collect();
    Ok(Request {
        row: json!({"id": fact.id, "task": fact.source, "dir": project, "kind": "fact", "text": fact.text, "conflicts": conflicts}),
        place: project.unwrap_or_default().into(),
        summary: format!("remember {}{beside}", json!(fact.text)),
        details: String::new(),
        task: None,
        id: fact.id,
    })
}

fn of_proposal(home: &Home, proposal: &Proposal) -> Result<Request> {
    let (store, mut row) = (Store::open(home)?, json!(proposal));
    (row["kind"], row["diff"]) = ("change".into(), proposal.diff(&store)?.into());
    let (place, summary) = (home.path.display().to_string(), format!("change {}", proposal.summary()));
    Ok(Request { id: proposal.id.clone(), task: None, place, summary, details: proposal.evidence(&store)?, row })
}

fn open_memory(home: &Home) -> Result<Option<Index>> {
    (!memory::is_empty(home)).then(|| Index::open(home)).transpose()
}

pub fn waiting(home: &Home) -> Result<Vec<Request>> {
    let mut requests: Vec<Request> = index::pending(home)?.into_iter().map(Into::into).collect();
    if let Some(index) = open_memory(home)? {
        let facts = Facts::new(home, &index)?;
        facts
            .proposed()?
            .into_iter()
            .try_for_each(|fact| of_fact(&facts, fact).map(|request| requests.push(request)))?;
    }
    for proposal in Log::open_if_any(home)?.iter().flat_map(Log::pending) {
        requests.push(of_proposal(home, proposal)?);
    }
    Ok(requests)
}

/// Also gives the task that could now go on, if no process takes it up.
pub async fn decide(home: &Home, id: &str, approved: bool) -> Result<(Request, Option<State>)> {
    if Log::open_if_any(home)?.is_some_and(|log| log.proposals.contains_key(id)) {
        return Ok((of_proposal(home, &evolve::decide(home, id, PERSON, approved)?)?, None));
    }
    if let Some(index) = open_memory(home)? {
        let facts = Facts::new(home, &index)?;
        if facts.get(id)?.is_some() {
            return Ok((of_fact(&facts, facts.decide(id, PERSON, approved)?)?, None));
        }
    }
    let request = index::decide(home, id, approved)?;
    let idle = remote::wake(home, &request.task, id).await?;
    Ok((request.into(), idle))
}
