//! `journal/evolve.jsonl`: proposals with their verdicts, snapshots, and the evolver's runs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{At, Error, Result};
use crate::gate::ChangeKind;
use crate::home::Home;
use crate::journal::{Reader, Writer};
use crate::store::{Digest, Store, diff};

#[derive(Serialize, Deserialize)]
#[serde(tag = "topic", content = "payload")]
pub enum Event {
    #[serde(rename = "/evolve/proposed")]
    Proposed { id: String, source: String, reason: String },
    #[serde(rename = "/evolve/judged")]
    Judged { id: String, verdict: Verdict },
    #[serde(rename = "/evolve/passed")]
    Passed { id: String, change: Change },
    #[serde(rename = "/evolve/closed")]
    Closed { id: String, state: Standing },
    #[serde(rename = "/evolve/snapshot")]
    Snapshot(Box<Snapshot>),
    /// The evolver's task, which reads the runs that ended up to `until`.
    #[serde(rename = "/evolve/reflecting")]
    Reflecting { dir: PathBuf, until: String },
    #[serde(rename = "/evolve/reflected")]
    Reflected { reflection: Value },
}

#[derive(Serialize, Deserialize)]
struct Record {
    time: String,
    event: Event,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Standing {
    /// It is at the gates, or its process died there.
    Unjudged,
    Refused,
    Pending,
    Denied,
    Stale,
    Active,
    RolledBack,
}

impl std::fmt::Display for Standing {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.pad(serde_json::json!(self).as_str().unwrap_or_default())
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Verdict {
    pub gate: String,
    pub passed: bool,
    pub detail: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Change {
    pub kinds: BTreeSet<ChangeKind>,
    /// The skills, rules and capabilities that it touches, and their trees before and after.
    pub places: Vec<PathBuf>,
    pub base: Digest,
    pub next: Digest,
}

#[derive(Clone, Serialize)]
pub struct Proposal {
    pub id: String,
    pub state: Standing,
    /// The one that has refused it.
    pub gate: Option<String>,
    pub time: String,
    pub source: String,
    pub reason: String,
    pub verdicts: Vec<Verdict>,
    #[serde(flatten)]
    pub change: Option<Change>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(tag = "cause", rename_all = "snake_case")]
pub enum Cause {
    /// The files as a person had left them, before a change.
    Found,
    Proposal {
        proposal: String,
        by: String,
    },
    Restore {
        of: String,
    },
    Rollback {
        proposal: String,
        reason: String,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Snapshot {
    pub id: String,
    pub time: String,
    #[serde(flatten)]
    pub cause: Cause,
    pub tree: Digest,
    /// Of eva, and of the home's format.
    pub version: String,
    pub format: u32,
    /// Of the config, the policies and the manifests, by their paths in the home.
    pub digests: BTreeMap<String, Digest>,
    /// Of the home's journal.
    pub head: String,
    pub checks: Vec<Verdict>,
}

pub struct Reflection {
    pub time: String,
    pub dir: PathBuf,
    pub until: String,
    /// `None` until it has ended, and null if it gave none.
    pub outcome: Option<Value>,
}

/// The whole journal, and the lock on it.
pub struct Log {
    journal: Writer,
    pub proposals: BTreeMap<String, Proposal>,
    pub snapshots: Vec<Snapshot>,
    pub reflections: Vec<Reflection>,
    /// The proposals that each snapshot has in force.
    in_force: BTreeMap<String, BTreeSet<String>>,
}

impl Log {
    pub fn open(home: &Home) -> Result<Self> {
        let (journal, (proposals, snapshots, reflections, in_force)) =
            (Writer::open(&home.evolve_journal())?, Default::default());
        let (mut log, mut reader) =
            (Self { journal, proposals, snapshots, reflections, in_force }, Reader::open(&home.evolve_journal())?);
        while let Some(record) = reader.next()? {
            log.apply(record);
        }
        // The switch is what makes a generation count, and a crash may have come before its record.
        let current = super::generation::current(home)?;
        if let Some(unrecorded) = current.filter(|current| log.snapshots.iter().all(|known| known.id != current.id)) {
            log.record(Event::Snapshot(unrecorded.into()))?;
        }
        Ok(log)
    }

    /// `None` for a home in which nothing was ever proposed.
    pub fn open_if_any(home: &Home) -> Result<Option<Self>> {
        home.evolve_journal().exists().then(|| Self::open(home)).transpose()
    }

    pub fn record(&mut self, event: Event) -> Result<()> {
        let record = Record { time: crate::units::now(), event };
        self.journal.append(serde_json::to_string(&record).at("evolve.jsonl")?)?;
        self.apply(record);
        self.journal.sync()
    }

    fn apply(&mut self, Record { time, event }: Record) {
        let mut update =
            |id: &str, change: &dyn Fn(&mut Proposal)| self.proposals.get_mut(id).into_iter().for_each(change);
        match event {
            Event::Proposed { id, source, reason } => {
                let (state, (gate, verdicts, change)) = (Standing::Unjudged, Default::default());
                self.proposals.insert(id.clone(), Proposal { id, state, gate, time, source, reason, verdicts, change });
            }
            Event::Judged { id, verdict } => update(&id, &|proposal| {
                if !verdict.passed {
                    (proposal.state, proposal.gate) = (Standing::Refused, Some(verdict.gate.clone()));
                }
                proposal.verdicts.push(verdict.clone());
            }),
            Event::Passed { id, change } => {
                update(&id, &|one| (one.state, one.change) = (Standing::Pending, Some(change.clone())))
            }
            Event::Closed { id, state } => update(&id, &|proposal| proposal.state = state),
            Event::Snapshot(snapshot) => {
                match &snapshot.cause {
                    Cause::Proposal { proposal, .. } => update(proposal, &|proposal| proposal.state = Standing::Active),
                    Cause::Rollback { proposal, .. } => {
                        update(proposal, &|proposal| proposal.state = Standing::RolledBack)
                    }
                    Cause::Restore { of } => {
                        let then = self.in_force.get(of).cloned().unwrap_or_default();
                        for one in self
                            .proposals
                            .values_mut()
                            .filter(|one| matches!(one.state, Standing::Active | Standing::RolledBack))
                        {
                            one.state = if then.contains(&one.id) { Standing::Active } else { Standing::RolledBack };
                        }
                    }
                    Cause::Found => {}
                }
                let active =
                    self.proposals.values().filter(|one| one.state == Standing::Active).map(|one| one.id.clone());
                self.in_force.insert(snapshot.id.clone(), active.collect());
                self.snapshots.push(*snapshot);
            }
            Event::Reflecting { dir, until } => self.reflections.push(Reflection { time, dir, until, outcome: None }),
            Event::Reflected { reflection } => {
                if let Some(last) = self.reflections.last_mut() {
                    last.outcome = Some(reflection);
                }
            }
        }
    }

    pub fn proposal(&self, id: &str) -> Result<&Proposal> {
        self.proposals
            .get(id)
            .ok_or_else(|| Error::usage(format!("there is no proposal {id}")).hint("`eva evolve list` shows them"))
    }

    pub fn snapshot(&self, id: &str) -> Result<&Snapshot> {
        let found = self.snapshots.iter().find(|snapshot| snapshot.id == id);
        found.ok_or_else(|| Error::usage(format!("there is no snapshot {id}")).hint("`eva snapshot list` shows them"))
    }

    pub fn pending(&self) -> impl Iterator<Item = &Proposal> {
        self.proposals.values().filter(|proposal| proposal.state == Standing::Pending)
    }
}

impl Proposal {
    pub fn diff(&self, store: &Store) -> Result<String> {
        let Some(change) = &self.change else { return Ok(String::new()) };
        let (base, next) = (store.tree(change.base)?, store.tree(change.next)?);
        Ok(diff::patches(store, base.changes(&next)).map(|patch| patch.patch).collect())
    }

    /// What it touches, or why it was refused.
    pub fn summary(&self) -> String {
        match (&self.change, self.verdicts.last().filter(|verdict| !verdict.passed)) {
            (Some(change), _) => {
                change.places.iter().map(|place| place.to_string_lossy()).collect::<Vec<_>>().join(", ")
            }
            (_, Some(Verdict { gate, detail, .. })) => format!("{gate}: {}", crate::text::one_line(detail, 600)),
            _ => String::new(),
        }
    }

    /// What a person needs in order to decide.
    pub fn evidence(&self, store: &Store) -> Result<String> {
        let reason = if self.reason.is_empty() { "none is given" } else { &self.reason };
        let verdict = |Verdict { gate, passed, detail }: &Verdict| {
            format!(
                "{gate} {}: {}\n",
                if *passed { "passed" } else { "refused" },
                detail.trim_end().replace('\n', "\n    ")
            )
        };
        let verdicts: String = self.verdicts.iter().map(verdict).collect();
        Ok(format!(
            "from: {}\nreason: {}\n{verdicts}{}",
            self.source,
            reason.replace('\n', "\n    "),
            self.diff(store)?
        ))
    }
}
