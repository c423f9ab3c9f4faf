//! `eva approve` and `eva deny`.

use serde_json::{Value, json};

use super::output;
use crate::error::Result;
use crate::home::Home;
use crate::memory;
use crate::memory::facts::{Fact, Facts, PERSON, Scope};
use crate::memory::index::Index;
use crate::task::index::{self, Pending};
use crate::task::remote;

#[derive(clap::Args)]
pub struct Arguments {
    /// The request's id, as in status.json
    id: Option<String>,
    /// One JSON object a line
    #[arg(long)]
    json: bool,
}

pub async fn run(home: &Home, Arguments { id, json }: Arguments, approved: bool) -> Result<u8> {
    let store = (!memory::is_empty(home)).then(|| Index::open(home)).transpose()?;
    let facts = store.as_ref().map(|index| Facts::new(home, index)).transpose()?;
    let Some(id) = id else {
        output::rows(json, index::pending(home)?, |request: &Pending| {
            format!("{}  {}  {}", request.id, request.dir.display(), request.subject)
        })?;
        return facts.map_or(Ok(()), |facts| show_facts(&facts, facts.proposed()?, json, "")).map(|()| 0);
    };
    if let Some(facts) = facts.filter(|facts| facts.get(&id).is_ok_and(|fact| fact.is_some())) {
        let decided = facts.decide(&id, PERSON, approved)?;
        return show_facts(&facts, vec![decided], json, if approved { "approved: " } else { "denied: " }).map(|()| 0);
    }
    let request = index::decide(home, &id, approved)?;
    let idle = remote::wake(home, &request.task, &id).await?;
    output::rows(json, [request], |request| {
        format!("{}: {}", if approved { "approved" } else { "denied" }, request.subject)
    })?;
    if let Some(idle) = idle {
        super::run::resume(home, &idle).await?;
    }
    Ok(0)
}

fn show_facts(facts: &Facts, shown: Vec<Fact>, json: bool, verdict: &str) -> Result<()> {
    let row = |fact: Fact| {
        let conflicts: Vec<_> =
            facts.conflicts(&fact)?.iter().map(|other| json!({"id": other.id, "text": other.text})).collect();
        let project = if let Scope::Project { project } = &fact.scope { Some(project) } else { None };
        Ok(
            json!({"id": fact.id, "task": fact.source, "dir": project, "kind": "fact", "text": fact.text, "conflicts": conflicts}),
        )
    };
    let line = |row: &Value| {
        let beside = row["conflicts"]
            .as_array()
            .into_iter()
            .flatten()
            .take(3)
            .map(|other| format!(" (may conflict with {})", other["text"]));
        let [id, dir] = ["id", "dir"].map(|key| row[key].as_str().unwrap_or_default());
        format!("{verdict}{id}  {dir}  remember {}{}", row["text"], beside.collect::<String>())
    };
    output::rows(json, shown.into_iter().map(row).collect::<Result<Vec<_>>>()?, line)
}
