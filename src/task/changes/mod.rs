//! What a root task changes in its workspace.
//!
//! A run notes the workspace before its first change, and again at its end. Only the difference is kept for the task.
//! The last note of each workspace spares the next run from reading the files that are as they were.

mod scan;
pub mod undo;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Task;
use super::state::State;
use crate::error::{At, Error, Result};
use crate::folder::Folder;
use crate::home::Home;
use crate::sandbox::Access;
use crate::store::{Digest, Store, Tree};
use crate::text::optional;

pub const FOLDER: &str = "records";
pub const WORKSPACES: &str = "records/workspaces";

/// `records/ID`.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    /// The entries that differ, as they were and as the task left them.
    pub trees: Option<[Digest; 2]>,
    /// Whether another task worked there meanwhile, whose changes cannot be told from this one's.
    shared: bool,
    /// Why some run has no record.
    missing: Option<String>,
}

#[derive(Default)]
pub struct Changes {
    pub before: Tree,
    pub after: Tree,
    pub shared: bool,
}

/// Held from a run's first change to its end. The file has the id of the last task to take it.
pub(super) struct Presence {
    file: Option<File>,
    shared: bool,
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

fn save(file: &Path, bytes: &[u8]) -> Result<File> {
    let (folder, name) = file.parent().zip(file.file_name()).ok_or("has no name").at(file)?;
    Folder::open(folder).and_then(|folder| folder.replace(name, bytes, None)).at(file)
}

impl Record {
    pub fn read(file: &Path) -> Result<Self> {
        optional(fs::read(file)).at(file)?.map_or(Ok(Self::default()), |bytes| serde_json::from_slice(&bytes).at(file))
    }

    fn changes(&self, store: &Store) -> Result<Changes> {
        let Some([before, after]) = self.trees else { return Ok(Changes::default()) };
        Ok(Changes { before: store.tree(before)?, after: store.tree(after)?, shared: self.shared })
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
        if let Some(reason) = &record.missing {
            return Err(Error::fault(format!("there is no record of this task's changes: {reason}")));
        }
        let mut changes = record.changes(store)?;
        if let Some(before) = read_tree(&open_file(home, id))? {
            changes.add(&before, &scan::after(home, store, state, &before)?);
        }
        Ok(changes)
    }

    /// Where somebody has changed a file between two runs, only the later run's change stands.
    fn add(&mut self, before: &Tree, after: &Tree) {
        for change in before.changes(after) {
            let (first, last) = (self.before.get(change.path), self.after.get(change.path));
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
        self.presence.replace(Some(Presence { file: None, shared: false }));
        if writes { self.open_record().or_else(|error| self.do_without_record(error)) } else { Ok(()) }
    }

    fn open_record(&self) -> Result<()> {
        let (home, id) = (&self.home, &self.origin.id);
        home.folder(WORKSPACES)?;
        let (latest, own) = (workspace_file(home, &self.origin.workspace), open_file(home, id));
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&latest).at(&latest)?;
        let shared = file.try_lock().is_err() || (own.exists() && !names(&file, id));
        file.lock_shared().and_then(|()| file.write_all_at(id.as_bytes(), 0)).at(&latest)?;
        self.presence.replace(Some(Presence { file: Some(file), shared }));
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
        let is_shared = |Presence { file, shared }: &Presence| {
            *shared || file.as_ref().is_some_and(|file| !names(file, &self.origin.id))
        };
        self.close_record(&own, presence.as_ref().is_some_and(is_shared)).or_else(|error| self.do_without_record(error))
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
        changes.add(&before, &after);
        let trees = Some([store.put_tree(&changes.before)?, store.put_tree(&changes.after)?]);
        store.sync()?;
        let record = Record { trees, shared: shared || record.shared, ..record };
        save(&file, &serde_json::to_vec(&record).at(&file)?)?.sync_data().at(&file)?;
        save(&latest, &after.to_bytes())?;
        fs::remove_file(own).at(own)
    }

    fn do_without_record(&self, error: Error) -> Result<()> {
        let record = Record { missing: Some(error.to_string()), ..Record::default() };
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

fn names(file: &File, id: &str) -> bool {
    let mut found = vec![0; id.len()];
    file.read_exact_at(&mut found, 0).is_ok() && found == id.as_bytes()
}
