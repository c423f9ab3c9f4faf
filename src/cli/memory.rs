//! `eva memory`.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::output::{self, say};
use crate::error::{At, Error, Result};
use crate::folder::absolute;
use crate::home::Home;
use crate::memory::facts::{self, Fact, Facts, Outcome, PERSON, Scope, State};
use crate::memory::search::{Effort, Search};
use crate::memory::{past, project_of};
use crate::text::{self, one_line};
use crate::units::Span;

const MOST_HITS: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Whose project is meant [default: the current directory]
    #[arg(long, global = true, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// One JSON object a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// State a fact of this project
    Add {
        /// With -, each line of standard input is a fact
        #[arg(required = true)]
        text: Vec<String>,
        /// Give it to every task, as a constraint
        #[arg(long)]
        pin: bool,
        /// For every project of this home
        #[arg(long)]
        everywhere: bool,
        /// How long it holds
        #[arg(long, value_name = "DURATION")]
        ttl: Option<Span>,
    },
    /// Show the facts, the proposals and the agents' notes, oldest first
    List {
        /// Also those that are denied, forgotten or expired
        #[arg(long)]
        all: bool,
    },
    /// Show those that bear on a text
    Search {
        #[arg(required = true)]
        text: Vec<String>,
        /// Search the project's past tasks instead
        #[arg(long)]
        tasks: bool,
    },
    /// Take facts out of use
    Forget {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
    /// Give a fact another text
    Edit { id: String, text: String },
    /// Give a fact to every task, as a constraint
    Pin { id: String },
    /// Give it only to the tasks that it bears on
    Unpin { id: String },
    /// Show a fact's revisions
    History { id: String },
    /// Go back to a fact's revision before the last
    Undo { id: String },
}

pub async fn run(home: &Home, Arguments { command, workspace, json }: Arguments) -> Result<u8> {
    let workspace = workspace.unwrap_or(".".into());
    let workspace = workspace.metadata().and_then(|_| absolute(&workspace)).input_at(&workspace)?;
    let (project, question) = (
        project_of(&workspace, home),
        if let Command::Search { text, .. } = &command { text.join(" ") } else { String::new() },
    );
    let search = Search::new(home, &question, Effort::Thorough);
    let facts = Facts::new(home, search.index()?)?;
    let revise = |id: &str, change: &dyn Fn(&mut Fact)| {
        facts
            .revise(id, PERSON, |fact| {
                change(fact);
                Ok(())
            })
            .map(|fact| vec![fact])
    };
    let shown = match command {
        Command::Add { text, pin, everywhere, ttl } => {
            let scope = if everywhere { Scope::Home } else { Scope::Project { project } };
            let added = facts.add(
                texts(home, &text)?
                    .iter()
                    .map(|text| Fact { pinned: pin, ..Fact::new(text, scope.clone(), PERSON, ttl) }),
            )?;
            added
                .iter()
                .filter(|(_, outcome)| matches!(outcome, Outcome::Merged))
                .for_each(|(fact, _)| say(format_args!("{} said the same, and stands for it", fact.id)));
            if let Some((shelf, _)) = search.index()?.shelf(&scope.shelf())? {
                search.add_vectors(shelf).await?;
            }
            added.into_iter().map(|(fact, _)| fact).collect()
        }
        Command::List { all } => facts
            .on(&facts.shelves(&project, &workspace)?, false)?
            .into_iter()
            .filter(|fact| all || fact.stands())
            .collect(),
        Command::Search { tasks: true, .. } => {
            let row = |task: crate::task::state::State| json!({"id": task.origin.id, "date": task.created, "dir": task.origin.dir, "input": task.origin.input, "result": task.result});
            let line = |row: &Value| {
                ["id", "input", "result"].map(|key| one_line(row[key].as_str().unwrap_or_default(), 100)).join("  ")
            };
            output::rows(json, past::find(&search, &project, MOST_HITS).await?.into_iter().map(row), line)?;
            Vec::new()
        }
        Command::Search { .. } => {
            let hits = search.find_on(&facts.shelves(&project, &workspace)?, MOST_HITS).await?;
            hits.iter().filter_map(|hit| facts.get(&hit.entry.source).transpose()).collect::<Result<_>>()?
        }
        Command::Forget { ids } => {
            ids.iter().try_for_each(|id| {
                facts.get(id)?.map(drop).ok_or_else(|| Error::usage(format!("there is no fact {id}")))
            })?;
            ids.iter().map(|id| revise(id, &|fact| fact.state = State::Forgotten)).collect::<Result<Vec<_>>>()?.concat()
        }
        Command::Edit { id, text } => {
            let text = texts(home, &[text])?.join(" ");
            revise(&id, &|fact| (fact.text, fact.date, fact.confidence) = (text.clone(), crate::units::now(), 1.0))?
        }
        Command::Pin { id }
            if facts
                .get(&id)?
                .is_some_and(|fact| fact.state != State::Active || matches!(fact.scope, Scope::Agent { .. })) =>
        {
            return Err(Error::usage("only an active fact of a project can be pinned")
                .hint("`eva memory add --pin TEXT` makes one"));
        }
        Command::Pin { id } => revise(&id, &|fact| fact.pinned = true)?,
        Command::Unpin { id } => revise(&id, &|fact| fact.pinned = false)?,
        Command::History { id } => {
            facts.get(&id)?.ok_or_else(|| Error::usage(format!("there is no fact {id}")))?;
            let rows = facts.history(&id)?.into_iter().map(|(time, fact)| Fact { date: time, ..fact });
            let line = |fact: &Fact| format!("{} {} by {}: {}", fact.revision, fact.date, fact.by, describe(fact));
            return output::rows(json, rows, line).map(|()| 0);
        }
        Command::Undo { id } => {
            let before = facts
                .get(&id)?
                .map(|_| facts.history(&id))
                .transpose()?
                .and_then(|history| history.into_iter().nth_back(1));
            revise(&id, &|fact| match &before {
                Some((_, before)) => *fact = Fact { revision: fact.revision, ..before.clone() },
                None => fact.state = State::Forgotten,
            })?
        }
    };
    search.problems.take().into_iter().for_each(say);
    let rows = shown.into_iter().map(|fact| Ok((facts.conflicts(&fact)?, fact))).collect::<Result<Vec<_>>>()?;
    let lines = |(conflicts, fact): &(Vec<Fact>, Fact)| match json {
        true => {
            let mut row = json!(fact);
            row["conflicts"] = conflicts.iter().map(|other| other.id.clone()).collect();
            row.to_string()
        }
        false => {
            let beside = conflicts.iter().take(3).map(|other| format!("\n  may conflict with {}", describe(other)));
            text::printable(&(describe(fact) + &beside.collect::<String>())).into()
        }
    };
    output::print(rows.iter().map(lines)).map(|()| 0)
}

pub fn describe(fact: &Fact) -> String {
    let state = match (&fact.scope, fact.state) {
        (_, State::Active) if fact.pinned => "pinned".into(),
        (Scope::Agent { .. }, State::Active) => "note".into(),
        (_, state) => format!("{state:?}").to_lowercase(),
    };
    format!("{}  {}  {state:9} {}", fact.id, fact.day(), one_line(&fact.text, facts::MOST_BYTES))
}

/// All are checked before any is stored.
fn texts(home: &Home, words: &[String]) -> Result<Vec<String>> {
    let texts = match words {
        [dash] if dash == "-" => super::run::read_piped(text::INPUT_LIMIT)?
            .lines()
            .filter(|line| !line.trim().is_empty())
            .map(String::from)
            .collect(),
        words => vec![words.join(" ")],
    };
    let secrets = crate::model::catalog::secrets(home);
    for (number, text) in (1..).zip(&texts) {
        let checked = if secrets.mask(text) == **text {
            facts::check(text)
        } else {
            Err("denied: this has the value of a key".into())
        };
        checked
            .map_err(|error| Error::usage(if texts.len() > 1 { format!("fact {number}: {error}") } else { error }))?;
    }
    Ok(texts)
}
