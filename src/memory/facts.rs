//! Facts of a project and notes of an agent: each has a source, a date and a way back.

use std::path::{Path, PathBuf};

use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::index::{Entry, Index, Writing};
use super::log::{self, Change, Pen, Record};
use super::wording::{Gist, normal};
use crate::error::{At, Error, Result};
use crate::home::Home;
use crate::home::shapes::secret_shape;
use crate::journal::Reader;
use crate::units::{Span, new_id, now};

pub const MOST_BYTES: usize = 1000;
/// All the pinned constraints that one task gets.
pub const MOST_PINNED_BYTES: usize = 2000;
pub const PERSON: &str = "person";
/// A new fact is compared with so many of the latest on its subject.
const MOST_COMPARED: i64 = 20;
const ON_SHELF: &str = "shelf = (SELECT id FROM shelves WHERE name = ?)";

/// Whose a fact is, and so who can find it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "scope", rename_all = "lowercase")]
pub enum Scope {
    Agent {
        agent: String,
        workspace: PathBuf,
    },
    Project {
        project: PathBuf,
    },
    /// Every project's.
    Home,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Proposed,
    Active,
    Denied,
    Forgotten,
    /// Never stored: an active or proposed one whose time is past.
    Expired,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Fact {
    pub id: String,
    pub text: String,
    #[serde(flatten)]
    pub scope: Scope,
    pub state: State,
    /// The id of the task that first said it, or `person`.
    pub source: String,
    /// When its text was last stated or confirmed.
    pub date: String,
    pub confidence: f64,
    pub expires: Option<String>,
    pub pinned: bool,
    pub revision: u32,
    /// Who made this revision.
    pub by: String,
}

pub enum Outcome {
    Added,
    /// It was there already, and now has this one's date.
    Merged,
    /// A person has denied or forgotten the same before, and an agent cannot bring it back.
    Rejected,
}

impl Scope {
    pub fn shelf(&self) -> String {
        match self {
            Self::Agent { agent, workspace } => format!("notes {}\n{agent}", workspace.display()),
            Self::Project { project } => format!("facts {}", project.display()),
            Self::Home => "facts".into(),
        }
    }
}

impl Fact {
    /// A person's is active and certain. An agent's is a guess, which for a project it can only propose.
    pub fn new(text: &str, scope: Scope, source: &str, ttl: Option<Span>) -> Self {
        let (certain, own) = (source == PERSON, matches!(scope, Scope::Agent { .. }));
        Self {
            id: new_id(),
            text: text.trim().into(),
            state: if certain || own { State::Active } else { State::Proposed },
            source: source.into(),
            date: now(),
            confidence: if certain { 1.0 } else { 0.5 },
            expires: ttl.map(|ttl| crate::units::after(ttl.0)),
            pinned: false,
            revision: 1,
            by: source.into(),
            scope,
        }
    }

    fn read(json: &str) -> Result<Self> {
        let fact: Self = serde_json::from_str(json).at("search.db")?;
        let expired = fact.stands() && fact.expires.as_ref().is_some_and(|time| *time <= now());
        Ok(Self { state: if expired { State::Expired } else { fact.state }, ..fact })
    }

    pub fn stands(&self) -> bool {
        matches!(self.state, State::Active | State::Proposed)
    }

    pub fn day(&self) -> &str {
        crate::text::head(&self.date, "YYYY-MM-DD".len())
    }
}

/// Refuses what must not be remembered.
pub fn check(text: &str) -> Result<(), String> {
    match (text.trim().len(), secret_shape(text)) {
        (0, _) => Err("the text is empty".into()),
        (length, _) if length > MOST_BYTES => Err(format!("a fact may have {MOST_BYTES} bytes, and this has {length}")),
        (_, Some(_)) => {
            Err("denied: this looks like a secret, which memory does not take. Say where it is kept instead.".into())
        }
        _ => Ok(()),
    }
}

/// Brings the index in line with one revision.
pub(super) fn store(index: &Writing, fact: &Fact) -> Result<()> {
    let (shelf, gist) = (index.shelf_or_new(&fact.scope.shelf())?, Gist::of(&fact.text));
    let run = |sql: &str, values: &[&dyn rusqlite::ToSql]| index.connection.prepare_cached(sql)?.execute(values);
    let state = serde_json::json!(fact.state);
    let row = params![
        fact.id,
        shelf,
        state.as_str(),
        fact.pinned,
        fact.expires,
        normal(&fact.text),
        gist.subject(),
        fact.text,
        serde_json::json!(fact).to_string()
    ];
    run(
        "INSERT INTO facts VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9) ON CONFLICT DO UPDATE SET (state, pinned, expires, normal, subject, text, json) = (?3, ?4, ?5, ?6, ?7, ?8, ?9)",
        row,
    )?;
    if fact.revision > 1 {
        run(
            "DELETE FROM conflicts WHERE other = ?1 AND one IN (SELECT other FROM conflicts WHERE one = ?1)",
            params![fact.id],
        )?;
        run("DELETE FROM conflicts WHERE one = ?1", params![fact.id])?;
    }
    for id in rivals(index, fact, MOST_COMPARED)?.into_iter().filter(|_| fact.stands()) {
        run("INSERT OR IGNORE INTO conflicts VALUES (?1, ?2), (?2, ?1)", params![fact.id, id])?;
    }
    match fact.state {
        State::Active => index.put(shelf, &fact.id, "", &[Entry { text: fact.text.clone(), ..Entry::default() }]),
        _ => index.remove(shelf, &fact.id),
    }
}

/// The ids of those that seem to say otherwise, among the latest on its subject that a task would get beside it.
fn rivals(index: &Index, fact: &Fact, most: i64) -> Result<Vec<String>> {
    let shelves = match &fact.scope {
        Scope::Agent { .. } => vec![fact.scope.shelf()],
        Scope::Project { .. } => vec![fact.scope.shelf(), Scope::Home.shelf()],
        Scope::Home => index.shelves_from(&Scope::Home.shelf())?.into_iter().map(|(_, name)| name).collect(),
    };
    let alike = format!(
        "SELECT id, text FROM facts WHERE {ON_SHELF} AND subject = ? AND id != ? AND state IN ('active', 'proposed') ORDER BY rowid DESC LIMIT ?"
    );
    let (mut alike, gist, mut found) = (index.connection.prepare_cached(&alike)?, Gist::of(&fact.text), Vec::new());
    for shelf in shelves {
        for other in
            alike.query_map(params![shelf, gist.subject(), fact.id, most], |row| <(String, String)>::try_from(row))?
        {
            let (id, text) = other?;
            found.extend(gist.conflicts(&Gist::of(&text)).then_some(id));
        }
    }
    Ok(found)
}

pub struct Facts<'a> {
    home: &'a Home,
    index: &'a Index,
}

impl<'a> Facts<'a> {
    pub fn new(home: &'a Home, index: &'a Index) -> Result<Self> {
        log::follow(home, index)?;
        let facts = Self { home, index };
        // What has expired would otherwise crowd the rest out of a search.
        let past = facts.select("WHERE state = 'active' AND expires <= ?", [now()])?;
        let retire = |index: &Writing, fact: &Fact| {
            index
                .connection
                .prepare_cached("UPDATE facts SET state = 'expired' WHERE id = ? AND expires <= ?")?
                .execute([&fact.id, &now()])?;
            index.remove(index.shelf_or_new(&fact.scope.shelf())?, &fact.id)
        };
        if !past.is_empty() {
            index.write(|index| {
                facts
                    .select("WHERE state = 'active' AND expires <= ?", [now()])?
                    .iter()
                    .try_for_each(|fact| retire(index, fact))
            })?;
        }
        Ok(facts)
    }

    fn select(&self, condition: &str, values: impl rusqlite::Params) -> Result<Vec<Fact>> {
        let mut query = self.index.connection.prepare_cached(&format!("SELECT json FROM facts {condition}"))?;
        query.query_map(values, |row| row.get::<_, String>(0))?.map(|json| Fact::read(&json?)).collect()
    }

    pub fn get(&self, id: &str) -> Result<Option<Fact>> {
        Ok(self.select("WHERE id = ?", [id])?.pop())
    }

    /// The shelves of a project, of the home, and of every agent in a workspace.
    pub fn shelves(&self, project: &Path, workspace: &Path) -> Result<Vec<String>> {
        let notes = Scope::Agent { agent: String::new(), workspace: workspace.into() }.shelf();
        let notes = self.index.shelves_from(&notes)?.into_iter().map(|(_, name)| name);
        Ok([Scope::Project { project: project.into() }.shelf(), Scope::Home.shelf()].into_iter().chain(notes).collect())
    }

    /// Oldest first.
    pub fn on(&self, shelves: &[String], only_pinned: bool) -> Result<Vec<Fact>> {
        let condition = format!("WHERE {ON_SHELF} {}", if only_pinned { "AND pinned" } else { "" });
        let mut facts =
            shelves.iter().map(|shelf| self.select(&condition, [shelf])).collect::<Result<Vec<_>>>()?.concat();
        facts.retain(|fact| !only_pinned || fact.state == State::Active);
        facts.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(facts)
    }

    /// The notes of every agent that still stand.
    pub fn notes(&self) -> Result<Vec<Fact>> {
        self.select("WHERE state = 'active' AND json ->> 'scope' = 'agent'", [])
    }

    /// Those of every project that wait for a person.
    pub fn proposed(&self) -> Result<Vec<Fact>> {
        Ok(self.select("WHERE state = 'proposed' ORDER BY id", [])?.into_iter().filter(Fact::stands).collect())
    }

    /// Those that stand and seem to say otherwise, the latest first.
    pub fn conflicts(&self, fact: &Fact) -> Result<Vec<Fact>> {
        let found =
            self.select("WHERE id IN (SELECT other FROM conflicts WHERE one = ?) ORDER BY id DESC", [&fact.id])?;
        Ok(found.into_iter().filter(|other| other.stands() && fact.stands()).collect())
    }

    /// Compares it with all on its subject, however old.
    pub fn is_contested(&self, fact: &Fact) -> Result<bool> {
        Ok(!rivals(self.index, fact, i64::MAX)?.is_empty())
    }

    /// The one in this scope that says the same, and by preference still stands.
    fn same(&self, scope: &Scope, text: &str) -> Result<Option<Fact>> {
        let same = self.select(&format!("WHERE {ON_SHELF} AND normal = ?"), [scope.shelf(), normal(text)])?;
        Ok(same.into_iter().max_by_key(Fact::stands))
    }

    /// Gives each as it then stands. Nothing is ever written over: what differs is added beside it.
    pub fn add(&self, new: impl IntoIterator<Item = Fact>) -> Result<Vec<(Fact, Outcome)>> {
        log::write(self.home, self.index, |pen| new.into_iter().map(|fact| self.add_one(pen, fact)).collect())
    }

    fn add_one(&self, pen: &mut Pen, new: Fact) -> Result<(Fact, Outcome)> {
        let wider = match &new.scope {
            _ if new.source == PERSON => Vec::new(),
            Scope::Agent { workspace, .. } => {
                vec![Scope::Project { project: super::project_of(workspace, self.home) }, Scope::Home]
            }
            _ => vec![Scope::Home],
        };
        for scope in wider {
            if let Some(rejected) =
                self.same(&scope, &new.text)?.filter(|fact| matches!(fact.state, State::Denied | State::Forgotten))
            {
                return Ok((rejected, Outcome::Rejected));
            }
        }
        let Some(known) = self.same(&new.scope, &new.text)? else {
            return Ok((self.record(pen, new)?, Outcome::Added));
        };
        let merged = match (known.state, new.source == PERSON) {
            (_, true) => Fact {
                source: known.source,
                pinned: new.pinned || (known.pinned && known.state == State::Active),
                ..new
            },
            (State::Denied | State::Forgotten, _) => return Ok((known, Outcome::Rejected)),
            (State::Expired, _) => new,
            // An agent changes nothing of what a person has approved.
            _ if known.by == new.by || (known.state == State::Active && new.state == State::Proposed) => {
                return Ok((known, Outcome::Merged));
            }
            _ => Fact { confidence: (known.confidence + 0.1).min(0.8), source: known.source, ..new },
        };
        Ok((self.record(pen, Fact { id: known.id, revision: known.revision + 1, ..merged })?, Outcome::Merged))
    }

    fn record(&self, pen: &mut Pen, fact: Fact) -> Result<Fact> {
        if fact.pinned && fact.state == State::Active {
            let bytes_on = |shelf: String| {
                let others = self.on(&[shelf], true)?.into_iter().filter(|other| other.id != fact.id);
                Result::<_>::Ok(others.map(|other| other.text.len()).sum::<usize>())
            };
            let projects = self.index.shelves_from("facts ")?.into_iter().map(|(_, name)| name);
            let projects = projects.filter(|name| fact.scope == Scope::Home || *name == fact.scope.shelf());
            let fullest = projects.map(bytes_on).collect::<Result<Vec<_>>>()?.into_iter().max().unwrap_or(0);
            let bytes = fullest + bytes_on(Scope::Home.shelf())? + fact.text.len();
            if bytes > MOST_PINNED_BYTES {
                let cause =
                    format!("every task gets what is pinned, so that may have {MOST_PINNED_BYTES} bytes in all");
                return Err(Error::usage(cause).hint("unpin another, or put long rules in AGENTS.md"));
            }
        }
        pen.record(Change::Fact(fact.clone().into())).map(|()| fact)
    }

    /// Makes a new revision, unless `change` refuses.
    pub fn revise(&self, id: &str, by: &str, change: impl FnOnce(&mut Fact) -> Result<()>) -> Result<Fact> {
        log::write(self.home, self.index, |pen| {
            let mut fact = self
                .get(id)?
                .ok_or_else(|| Error::usage(format!("there is no fact {id}")).hint("`eva memory list` shows them"))?;
            let before = fact.clone();
            change(&mut fact)?;
            if normal(&fact.text) != normal(&before.text) {
                if let Some(same) = self.same(&fact.scope, &fact.text)?.filter(Fact::stands) {
                    return Err(Error::usage(format!("{} says that already", same.id))
                        .hint(format!("`eva memory forget {id}` drops this one")));
                }
                // What a person has corrected, no agent may say again.
                self.record(pen, Fact { id: new_id(), state: State::Forgotten, revision: 1, by: by.into(), ..before })?;
            }
            // Its time is still past, which is all that counts.
            let state = if fact.state == State::Expired { State::Active } else { fact.state };
            self.record(pen, Fact { revision: fact.revision + 1, by: by.into(), state, ..fact })
        })
    }

    /// A verdict on a proposal.
    pub fn decide(&self, id: &str, by: &str, approved: bool) -> Result<Fact> {
        self.revise(id, by, |fact| {
            if fact.state != State::Proposed {
                return Err(
                    Error::usage(format!("nothing is waiting under the id {id}")).hint("`eva approve` lists the queue")
                );
            }
            let confidence = if by == PERSON { 0.9 } else { 0.8 };
            (fact.state, fact.confidence) = if approved { (State::Active, confidence) } else { (State::Denied, 0.0) };
            Ok(())
        })
    }

    /// Every revision, oldest first, with its time.
    pub fn history(&self, id: &str) -> Result<Vec<(String, Fact)>> {
        let (mut reader, mut revisions) = (Reader::open(&self.home.memory_journal())?, Vec::new());
        while let Some(Record { time, event }) = reader.next()? {
            revisions.extend(if let Change::Fact(fact) = event {
                (fact.id == id).then_some((time, *fact))
            } else {
                None
            });
        }
        Ok(revisions)
    }
}
