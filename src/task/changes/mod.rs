//! What a root task changes in its workspace.
//!
//! A run notes the workspace before its first change, and again at its end. Only the difference is kept for the task.
//! The last note of each workspace spares the next run from reading the files that are as they were.

mod presence;
mod scan;
pub mod undo;

pub(super) use self::presence::Presence;
use std::collections::{BTreeSet, HashSet};
use std::fs::{self};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Task;
use super::state::State;
use crate::error::{At, Error, Result};
use crate::folder::save;
use crate::home::Home;
use crate::sandbox::Access;
use crate::store::{Digest, Store, Tree};
use crate::text::optional;

const SHARED: &str =
    "some of these changes may be others': another task worked here meanwhile, or this one lay interrupted";
pub const PRESENT: &str = "records/present";
pub const FOLDER: &str = "records";
pub const WORKSPACES: &str = "records/workspaces";

/// `records/ID`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The entries that differ, as they were and as the task left them.
    pub trees: Option<[Digest; 2]>,
    #[serde(flatten)]
    doubts: Doubts,
}

/// What keeps a record from being the whole truth about a task.
#[derive(Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Doubts {
    /// Whether changes of others cannot be told from its own: of a task beside it, or of anybody while it lay interrupted.
    pub shared: bool,
    /// Why some run has no record.
    missing: Option<String>,
    /// Files that are new to the record but older than the run, such as an ignored one that was moved.
    older: BTreeSet<String>,
    /// Files that somebody changed between two runs, so that only the later run's change is known.
    partial: BTreeSet<String>,
}

#[derive(Default)]
pub struct Changes {
    pub before: Tree,
    pub after: Tree,
    pub doubts: Doubts,
}

impl Doubts {
    pub fn notes(&self) -> Vec<String> {
        let listed = |paths: &BTreeSet<String>, what: &str| {
            paths
                .first()
                .map(|_| format!("{what}: {}", crate::text::one_line(&Vec::from_iter(paths.clone()).join(", "), 500)))
        };
        let notes = [
            self.shared.then(|| SHARED.into()),
            self.missing.as_ref().map(|reason| format!("one of its runs has no record: {reason}")),
            listed(&self.older, "older than the task, though not recorded before it, and so never removed by an undo"),
            listed(&self.partial, "also edited between its runs, so its earlier changes there are not in the record"),
        ];
        notes.into_iter().flatten().collect()
    }
}

fn record_file(home: &Home, id: &str) -> PathBuf {
    home.path.join(FOLDER).join(id)
}

/// The workspace as a run that has not ended found it.
fn open_file(home: &Home, id: &str) -> PathBuf {
    record_file(home, id).with_extension("tree")
}

fn workspace_file(home: &Home, workspace: &Path) -> PathBuf {
    home.path.join(WORKSPACES).join(Digest::of(workspace.as_os_str().as_encoded_bytes()).short())
}

pub fn read_tree(file: &Path) -> Result<Option<Tree>> {
    optional(fs::read(file)).at(file)?.map(|bytes| Tree::from_bytes(&bytes).at(file)).transpose()
}

impl Record {
    pub fn read(file: &Path) -> Result<Self> {
        optional(fs::read(file)).at(file)?.map_or(Ok(Self::default()), |bytes| serde_json::from_slice(&bytes).at(file))
    }

    fn changes(&self, store: &Store) -> Result<Changes> {
        let [before, after] =
            [0, 1].map(|side| self.trees.map_or(Ok(Tree::default()), |trees| store.tree(trees[side])));
        Ok(Changes { before: before?, after: after?, doubts: self.doubts.clone() })
    }
}

impl Changes {
    /// Of a task's whole tree, up to now. An error says why there is no record.
    pub fn of(home: &Home, store: &Store, state: &State) -> Result<Self> {
        let (id, root) = (&state.origin.id, state.origin.root());
        if root != id {
            return Err(Error::usage("a child's changes are a part of its root's").hint(format!("name that, {root}")));
        }
        let record = Record::read(&record_file(home, id))?;
        if let Some(reason) = record.doubts.missing.as_ref().filter(|_| record.trees.is_none()) {
            return Err(Error::fault(format!("there is no record of this task's changes: {reason}")));
        }
        let mut changes = record.changes(store)?;
        if let Some(before) = read_tree(&open_file(home, id))? {
            changes.add(home, state, &before, &scan::after(home, store, state, &before)?);
        }
        Ok(changes)
    }

    /// Where somebody has changed a file between two runs, only the later run's change stands.
    fn add(&mut self, home: &Home, state: &State, before: &Tree, after: &Tree) {
        let began = open_file(home, &state.origin.id).metadata().and_then(|found| found.modified()).ok();
        let known = std::cell::LazyCell::new(|| before.iter().map(|(_, node)| node.digest).collect::<HashSet<_>>());
        for change in before.changes(after) {
            let born =
                || state.origin.workspace.join(change.path).symlink_metadata().and_then(|found| found.created()).ok();
            if change.before.is_none()
                && born().zip(began).is_some_and(|(born, began)| born < began)
                && change.after.is_some_and(|node| !node.kind().is_dir() && !known.contains(&node.digest))
            {
                self.doubts.older.insert(change.path.to_string_lossy().into());
            }
            let (first, last) = (self.before.get(change.path), self.after.get(change.path));
            self.doubts
                .partial
                .extend((first != last && last != change.before).then(|| change.path.to_string_lossy().into()));
            let first = if first != last && last == change.before { first } else { change.before };
            let differs = first != change.after;
            self.before.set(change.path, first.filter(|_| differs));
            self.after.set(change.path, change.after.filter(|_| differs));
        }
    }
}

impl Task {
    fn records_changes(&self) -> bool {
        self.origin.lineage.ancestors.is_empty() && !self.origin.is_triggers_own() && self.home.stage.is_none()
    }

    /// Comes before anything that may change the workspace. A task can do without a record.
    pub fn before_change(&self) -> Result<()> {
        if self.presence.borrow().is_some() || !self.records_changes() {
            return Ok(());
        }
        let view = self.gate.view()?;
        let workspace = &self.origin.workspace;
        let writes = view.access(workspace) == Access::Write || view.writable().any(|path| path.starts_with(workspace));
        self.presence.replace(Some(Presence::default()));
        if writes { self.open_record().or_else(|error| self.do_without_record(error)) } else { Ok(()) }
    }

    fn open_record(&self) -> Result<()> {
        let (home, id) = (&self.home, &self.origin.id);
        home.folder(WORKSPACES)?;
        let (latest, own) = (workspace_file(home, &self.origin.workspace), open_file(home, id));
        self.presence.replace(Some(Presence::enter(home, &self.origin, own.exists())?));
        if own.exists() {
            return Ok(());
        }
        let (store, latest) = (Store::open(home)?, latest.with_extension("tree"));
        let tree = scan::before(home, &store, &self.state(), &read_tree(&latest).ok().flatten().unwrap_or_default())?;
        store.sync()?;
        let file = save(&own, &tree.to_bytes())?;
        if tree.0.is_empty() { Ok(()) } else { file.sync_data().at(&own) }
    }

    /// Also closes the record that a killed run has left open.
    pub(super) fn after_changes(&self) -> Result<()> {
        let (presence, own) = (self.presence.take(), open_file(&self.home, &self.origin.id));
        if !self.records_changes() || !own.exists() {
            return Ok(());
        }
        self.close_record(&own, presence.is_none_or(|presence| presence.is_shared()))
            .or_else(|error| self.do_without_record(error))
    }

    fn close_record(&self, own: &Path, shared: bool) -> Result<()> {
        let (home, file) = (&self.home, record_file(&self.home, &self.origin.id));
        let (store, before) = (Store::open(home)?, read_tree(own)?.unwrap_or_default());
        let after = scan::after(home, &store, &self.state(), &before)?;
        let latest = workspace_file(home, &self.origin.workspace).with_extension("tree");
        if before == after {
            return fs::rename(own, latest).at(own);
        }
        let record = Record::read(&file)?;
        let mut changes = record.changes(&store)?;
        changes.add(home, &self.state(), &before, &after);
        let trees = Some([store.put_tree(&changes.before)?, store.put_tree(&changes.after)?]);
        store.sync()?;
        let record = Record { trees, doubts: Doubts { shared: shared || changes.doubts.shared, ..changes.doubts } };
        save(&file, &serde_json::to_vec(&record).at(&file)?)?.sync_data().at(&file)?;
        save(&latest, &after.to_bytes())?;
        fs::remove_file(own).at(own)
    }

    fn do_without_record(&self, error: Error) -> Result<()> {
        let mut record = Record::read(&record_file(&self.home, &self.origin.id)).unwrap_or_default();
        record.doubts.missing = Some(error.to_string());
        save(&record_file(&self.home, &self.origin.id), &serde_json::to_vec(&record).at(FOLDER)?)?;
        optional(fs::remove_file(open_file(&self.home, &self.origin.id))).at(FOLDER)?;
        let is_wanted = self.home.config.record_limit.0 > 0;
        if is_wanted {
            self.notice(format!("there is no record for `eva diff` and `eva undo`: {error}"))
        } else {
            Ok(())
        }
    }
}
