//! What a trigger remembers, as a fold over a journal of its own. Whoever holds that journal runs the trigger.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::health::Health;
use super::tail::Place;
use super::work::{DeadLetter, Item};
use crate::error::{At, Error, Kind, Result};
use crate::home::Home;
use crate::journal::{Position, Reader, Writer};

/// An event that a crash made somebody publish twice comes soon after its twin.
const RECENT_EVENTS: usize = 256;
/// A journal is started anew from what it amounts to, once it is this much longer than twice that.
const SLACK_BYTES: u64 = 1 << 20;

/// Stands for something that has been dealt with: a key, or a file's content.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Mark(#[serde(with = "hex")] [u8; 16]);

impl Mark {
    pub fn of(parts: &[&[u8]]) -> Self {
        let digest =
            parts.iter().fold(Sha256::new(), |digest, part| digest.chain_update(part).chain_update([0])).finalize();
        Self(std::array::from_fn(|at| digest[at]))
    }
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    pub file: PathBuf,
    pub state: Value,
    /// How far it has read the home's journal, and the ids of the last events that it took.
    pub cursor: Option<Position>,
    pub recent: VecDeque<String>,
    pub tails: BTreeMap<PathBuf, Vec<Place>>,
    pub marks: HashSet<Mark>,
    /// For each path, how its file looked when it was last hashed.
    pub stamps: HashMap<Mark, Mark>,
    /// The work that is open, in the order in which it arose.
    pub items: BTreeMap<u64, Item>,
    pub last_item: u64,
    pub dead: BTreeMap<String, DeadLetter>,
    pub health: Health,
    /// The digest of the version with `ONCE` that has had its task.
    pub retired: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    File(PathBuf),
    State(Value),
    Cursor(Option<Position>),
    Heard(String),
    Tail(PathBuf, Option<Vec<Place>>),
    Mark(Mark),
    Unmark(Mark),
    Stamp(Mark, Mark),
    Put(u64, Box<Item>),
    Close(u64),
    Bury(String, Box<DeadLetter>),
    Unbury(String),
    Health(Health),
    Retired(Option<String>),
}

#[derive(Serialize, Deserialize)]
struct Record<M, C> {
    time: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    all: Option<M>,
    changes: C,
}

impl Memory {
    /// Also gives the length of the journal up to its first record.
    fn fold(journal: &Path) -> Result<(Self, u64)> {
        let (mut reader, mut memory, mut base) = (Reader::open(journal)?, Self::default(), 0);
        while let Some(Record { all, changes, .. }) = reader.next::<Record<Self, Vec<Change>>>()? {
            all.into_iter().for_each(|all| (memory, base) = (all, reader.position.offset));
            changes.into_iter().for_each(|change| memory.apply(change));
        }
        Ok((memory, base))
    }

    /// As seen from outside the process that runs the trigger.
    pub fn read(home: &Home, id: &str) -> Result<Self> {
        let journal = home.trigger_journal(id);
        if journal.exists() { Ok(Self::fold(&journal)?.0) } else { Ok(Self::default()) }
    }

    /// Of each trigger that has ever run in this home.
    pub fn of_all(home: &Home) -> Result<Vec<Self>> {
        let journals = crate::folder::with_extension(&home.path.join("triggers"), "jsonl");
        journals.map(|journal| Ok(Self::fold(&journal)?.0)).collect()
    }

    fn apply(&mut self, change: Change) {
        match change {
            Change::File(file) => self.file = file,
            Change::State(state) => self.state = state,
            Change::Cursor(cursor) => self.cursor = cursor,
            Change::Heard(id) => {
                self.recent.push_front(id);
                self.recent.truncate(RECENT_EVENTS);
            }
            Change::Tail(path, Some(places)) => drop(self.tails.insert(path, places)),
            Change::Tail(path, None) => drop(self.tails.remove(&path)),
            Change::Mark(mark) => drop(self.marks.insert(mark)),
            Change::Unmark(mark) => drop(self.marks.remove(&mark)),
            Change::Stamp(path, stamp) => drop(self.stamps.insert(path, stamp)),
            Change::Put(number, item) => {
                self.last_item = self.last_item.max(number);
                self.items.insert(number, *item);
            }
            Change::Close(number) => drop(self.items.remove(&number)),
            Change::Bury(id, letter) => drop(self.dead.insert(id, *letter)),
            Change::Unbury(id) => drop(self.dead.remove(&id)),
            Change::Health(health) => self.health = health,
            Change::Retired(digest) => self.retired = digest,
        }
    }
}

pub struct Book {
    pub id: String,
    memory: Memory,
    /// Without one, nothing outlives the process.
    journal: Option<Writer>,
    base: u64,
}

impl std::ops::Deref for Book {
    type Target = Memory;

    fn deref(&self) -> &Memory {
        &self.memory
    }
}

/// A trigger is known by the path of its file.
pub fn id_of(file: &Path) -> String {
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    let plain: String = stem.chars().filter(|c| c.is_alphanumeric() || *c == '-').take(40).collect();
    format!("{plain}-{}", hex::encode(&Sha256::digest(file.as_os_str().as_encoded_bytes())[..8]))
}

impl Book {
    pub fn open(home: &Home, file: &Path) -> Result<Self> {
        let id = id_of(file);
        let path = home.trigger_journal(&id);
        let busy = || Error::new(Kind::Busy, format!("another process is running {}", file.display()));
        let journal = Some(Writer::try_open(&path)?.ok_or_else(busy)?);
        let (memory, base) = Memory::fold(&path)?;
        let mut book = Self { id, memory, journal, base };
        book.commit(Vec::from_iter((book.file != file).then(|| Change::File(file.into()))))?;
        Ok(book)
    }

    /// A copy that is thrown away, without the work that belongs to whoever runs the trigger.
    pub fn borrow(home: &Home, file: &Path) -> Result<Self> {
        let id = id_of(file);
        let Memory { state, cursor, recent, tails, marks, stamps, .. } = Memory::read(home, &id)?;
        let memory = Memory { file: file.into(), state, cursor, recent, tails, marks, stamps, ..Memory::default() };
        Ok(Self { id, memory, journal: None, base: 0 })
    }

    /// The change that adds an item.
    pub fn add(&mut self, item: Item) -> Change {
        self.memory.last_item += 1;
        Change::Put(self.last_item, item.into())
    }

    /// Saves the changes as one record.
    pub fn commit(&mut self, changes: Vec<Change>) -> Result<()> {
        let line = |all: Option<&Memory>, changes: &[Change]| {
            serde_json::to_string(&Record { time: crate::units::now(), all, changes }).at("a trigger's journal")
        };
        if let Some(journal) = self.journal.as_mut().filter(|_| !changes.is_empty()) {
            if journal.end.offset > 2 * self.base + SLACK_BYTES {
                journal.restart(line(Some(&self.memory), &[])?)?;
                self.base = journal.end.offset;
            }
            journal.append(line(None, &changes)?)?;
        }
        changes.into_iter().for_each(|change| self.memory.apply(change));
        Ok(())
    }

    /// Comes before anything acts on what was committed.
    pub fn sync(&mut self) -> Result<()> {
        self.journal.as_mut().map_or(Ok(()), Writer::sync)
    }
}
