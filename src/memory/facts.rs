//! Facts of a project and notes of an agent: each has a source, a date and a way back.

use std::path::{Path, PathBuf};

use rusqlite::{OptionalExtension, params};
use serde::{Deserialize, Serialize};

use super::index::{Entry, Index, Writing};
use super::log::{self, Change, Pen, Record};
use super::wording::{Gist, normal};
use crate::error::{At, Error, Result};
use crate::gate::secret_shape;
use crate::home::Home;
use crate::journal::Reader;
use crate::units::{Span, new_id, now};

pub const MOST_BYTES: usize = 1000;
/// All the pinned constraints that one task gets.
pub const MOST_PINNED_BYTES: usize = 2000;
pub const PERSON: &str = "person";
/// A new fact is compared with so many of the latest on its subject.
const MOST_COMPARED: i64 = 20;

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
            expires: ttl.map(|ttl| humantime::format_rfc3339_millis(std::time::SystemTime::now() + ttl.0).to_string()),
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
    let alike = "SELECT id, text FROM facts WHERE shelf = ? AND subject = ? AND id != ? AND state IN ('active', 'proposed') ORDER BY rowid DESC LIMIT ?";
    let mut alike = index.connection.prepare_cached(alike)?;
    for other in alike
        .query_map(params![shelf, gist.subject(), fact.id, MOST_COMPARED], |row| <(String, String)>::try_from(row))?
    {
        let (id, text) = other?;
        if fact.stands() && gist.conflicts(&Gist::of(&text)) {
            run("INSERT OR IGNORE INTO conflicts VALUES (?1, ?2), (?2, ?1)", params![fact.id, id])?;
        }
    }
    match fact.state {
        State::Active => index.put(shelf, &fact.id, "", &[Entry { text: fact.text.clone(), ..Entry::default() }]),
        _ => index.remove(shelf, &fact.id),
    }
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
        let condition = format!(
            "WHERE shelf = (SELECT id FROM shelves WHERE name = ?) {}",
            if only_pinned { "AND pinned" } else { "" }
        );
        let mut facts =
            shelves.iter().map(|shelf| self.select(&condition, [shelf])).collect::<Result<Vec<_>>>()?.concat();
        facts.retain(|fact| !only_pinned || fact.state == State::Active);
        facts.sort_by(|a, b| a.id.cmp(&b.id));
        Ok(facts)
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

    /// Gives each as it then stands. Nothing is ever written over: what differs is added beside it.
    pub fn add(&self, new: impl IntoIterator<Item = Fact>) -> Result<Vec<(Fact, Outcome)>> {
        log::write(self.home, self.index, |pen| new.into_iter().map(|fact| self.add_one(pen, fact)).collect())
    }

    fn add_one(&self, pen: &mut Pen, new: Fact) -> Result<(Fact, Outcome)> {
        let same = "SELECT json FROM facts WHERE shelf = (SELECT id FROM shelves WHERE name = ?) AND normal = ?";
        let known = self
            .index
            .connection
            .prepare_cached(same)?
            .query_row([new.scope.shelf(), normal(&new.text)], |row| row.get::<_, String>(0))
            .optional()?;
        let Some(known) = known.as_deref().map(Fact::read).transpose()? else {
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
            let others = self
                .on(&[fact.scope.shelf(), Scope::Home.shelf()][..1 + usize::from(fact.scope != Scope::Home)], true)?;
            let bytes: usize =
                others.iter().filter(|other| other.id != fact.id).chain([&fact]).map(|fact| fact.text.len()).sum();
            if bytes > MOST_PINNED_BYTES {
                let cause =
                    format!("every task gets what is pinned, so that may have {MOST_PINNED_BYTES} bytes in all");
                return Err(Error::usage(cause).hint("unpin another, or put long rules in AGENTS.md"));
            }
        }
        pen.record(Change::Fact(fact.clone().into())).map(|()| fact)
    }

    /// Makes a new revision, if `change` says so.
    pub fn revise(&self, id: &str, by: &str, change: impl FnOnce(&mut Fact) -> Result<()>) -> Result<Fact> {
        log::write(self.home, self.index, |pen| {
            let mut fact = self
                .get(id)?
                .ok_or_else(|| Error::usage(format!("there is no fact {id}")).hint("`eva memory list` shows them"))?;
            change(&mut fact)?;
            let state = if fact.state == State::Expired { State::Forgotten } else { fact.state };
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
