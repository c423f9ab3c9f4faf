//! Removes the tasks that ended long ago, and what only they needed.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use serde::Serialize;

use crate::error::{At, Result};
use crate::evolve::log::Log;
use crate::folder::{self, Folder, entries};
use crate::home::Home;
use crate::home::generation::{CURRENT, FIRST};
use crate::journal::Writer;
use crate::memory::facts::Facts;
use crate::reflect::book::Memory;
use crate::store::{Digest, Store};
use crate::task::bulletin::{Entry, HomeEvent};
use crate::task::changes::{self, Record, undo};
use crate::task::dir::{self, TaskDir};
use crate::task::index::{self, Listed};
use crate::task::state::State;

/// The folders with an entry for each task, named by its id.
const BY_TASK: [&str; 5] = [changes::PRESENT, "journal", "ledgers", "mail", changes::FOLDER];
/// So many trees are locked, recorded and removed together.
const BATCH: usize = 200;

pub struct Options {
    pub keep: Duration,
    /// Also removes a task whose own workspace has files.
    pub with_work: bool,
    pub dry_run: bool,
}

#[derive(Default, Serialize)]
pub struct Swept {
    pub tasks: usize,
    /// Those that are old enough, but still needed.
    pub spared: usize,
    pub bytes: u64,
}

struct Sweep<'a> {
    home: &'a Home,
    options: Options,
    swept: Swept,
}

pub fn run(home: &Home, options: Options) -> Result<Swept> {
    // The first keeps backups, activations and another sweep away.
    let (log, store) = (Log::open(home)?, Store::open(home)?);
    let mut sweep = Sweep { home, options, swept: Swept::default() };
    let tasks = index::listed(home, "", [])?;
    let gone = sweep.tasks(&tasks)?;
    let known: HashSet<_> = tasks.iter().map(|task| &*task.id).collect();
    for path in BY_TASK.iter().flat_map(|folder| entries(&home.path.join(folder))) {
        let id = path.file_stem().and_then(|stem| stem.to_str()).filter(|id| crate::units::is_id(id));
        // What no task claims was left by a crash, perhaps of an earlier sweep.
        let is_stray =
            |id: &str| !known.contains(id) && sweep.is_older(&path, sweep.options.keep.max(Duration::from_secs(3600)));
        if id.is_some_and(|id| gone.contains(id) || is_stray(id)) {
            sweep.remove(&path)?;
        }
    }
    for path in [changes::WORKSPACES, undo::KEPT]
        .iter()
        .flat_map(|folder| entries(&home.path.join(folder)))
        .filter(|path| sweep.is_old(path))
        .collect::<Vec<_>>()
    {
        sweep.remove(&path)?;
    }
    sweep.generations(&tasks, &log)?;
    if store.claim() {
        let needed = needed_copies(home, &log, &store, &gone)?;
        store
            .files()
            .filter(|(digest, _)| !digest.is_some_and(|digest| needed.contains(&digest)))
            .try_for_each(|(_, path)| sweep.remove(&path))?;
    }
    Ok(sweep.swept)
}

impl Sweep<'_> {
    fn is_older(&self, path: &Path, age: Duration) -> bool {
        path.symlink_metadata().and_then(|found| found.modified()).map_or(true, |time| time + age < SystemTime::now())
    }

    fn is_old(&self, path: &Path) -> bool {
        self.is_older(path, self.options.keep)
    }

    fn remove(&mut self, path: &Path) -> Result<()> {
        let files = walkdir::WalkDir::new(path)
            .follow_root_links(false)
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_file());
        self.swept.bytes +=
            files.filter_map(|entry| entry.path().symlink_metadata().ok()).map(|found| found.len()).sum::<u64>();
        if self.options.dry_run { Ok(()) } else { folder::remove_all(path) }
    }

    /// A tree goes whole or not at all. The home's journal says so first, which keeps the audit whole.
    fn tasks(&mut self, tasks: &[Listed]) -> Result<HashSet<String>> {
        let (home, by_id) = (self.home, tasks.iter().map(|task| (&task.id, task)).collect::<HashMap<_, _>>());
        let mut trees = std::collections::BTreeMap::<&String, Vec<&Listed>>::new();
        for task in tasks {
            let line = std::iter::successors(Some(task), |task| by_id.get(task.parent.as_ref()?).copied());
            trees.entry(&line.take(1000).last().unwrap_or(task).id).or_default().push(task);
        }
        let has_ended = |task: &&Listed| {
            task.state != "waiting"
                && self.is_old(&home.task_journal(&task.id))
                && !Writer::is_held(&home.task_journal(&task.id))
        };
        let old: Vec<_> = trees
            .into_iter()
            .filter(|(_, tree)| tree.iter().all(has_ended))
            .map(|(root, tree)| (by_id[root], tree))
            .collect();
        let (needed, mut gone) = (if old.is_empty() { HashSet::new() } else { referred_to(home)? }, HashSet::new());
        for batch in old.chunks(BATCH) {
            let (mut ids, mut dirs) = (Vec::new(), Vec::new());
            for (root, tree) in batch {
                let is_needed = |task: &&Listed| needed.contains(Path::new(&task.id)) || needed.contains(&task.dir);
                match self.claim(root).filter(|_| !tree.iter().any(is_needed)) {
                    Some(dir) => (ids.extend(tree.iter().map(|task| task.id.clone())), dirs.extend(dir)).0,
                    None => self.swept.spared += tree.len(),
                }
            }
            dirs.iter().try_for_each(|dir| self.remove(&dir.path))?;
            if !self.options.dry_run && !ids.is_empty() {
                Entry::new(HomeEvent::Pruned { tasks: ids.clone() }).publish(home)?;
            }
            self.swept.tasks += ids.len();
            gone.extend(ids);
        }
        Ok(gone)
    }

    /// `None` if the task must stay, and else its directory if that goes with it. A directory that a person keeps
    /// outside the home needs its journal in order to be run again.
    fn claim(&self, root: &Listed) -> Option<Option<TaskDir>> {
        let is_its_own =
            Folder::open(&root.dir).is_ok_and(|folder| dir::claimed_id(&folder).as_ref() == Some(&root.id));
        if !is_its_own {
            return Some(None);
        }
        let is_in_home =
            ["tasks", "triggers"].iter().any(|folder| root.dir.parent() == Some(&self.home.path.join(folder)));
        let has_work = entries(&root.dir.join("work")).next().is_some() || dir::holds_callers_files(&root.dir);
        let locked =
            (is_in_home && (self.options.with_work || !has_work)).then(|| TaskDir::lock(&root.dir, false).ok())??;
        self.is_old(&self.home.task_journal(&root.id)).then_some(Some(locked))
    }

    /// Snapshots stay, so this removes only the folders that tasks read.
    fn generations(&mut self, tasks: &[Listed], log: &Log) -> Result<()> {
        let (home, folders) = (self.home, entries(&self.home.path.join("generations")).collect::<Vec<_>>());
        if folders.is_empty() {
            return Ok(());
        }
        let ended =
            index::runs(home, "GROUP BY json ->> 'generation'", [])?.into_iter().map(|run| run.feedback.generation);
        let open =
            tasks.iter().filter(|task| task.state == "running").filter_map(|task| State::of(home, &task.id).ok());
        let used = ended
            .chain(open.map(|state| state.origin.lineage.generation.clone()))
            .chain([home.generation(), Some(CURRENT.into())]);
        let used: HashSet<_> = used.map(|name| home.generation_dir(name.as_deref().unwrap_or(FIRST))).collect();
        // An editor that stood in it when it was replaced has written what no snapshot has.
        let is_edited = |folder: &PathBuf| {
            let next = log
                .snapshots
                .iter()
                .find(|next| folder.file_name().is_some_and(|name| next.id.as_str() > &*name.to_string_lossy()));
            let replaced = next
                .and_then(|next| humantime::parse_rfc3339(&next.time).ok())
                .map(|time| time + Duration::from_millis(20));
            let files = walkdir::WalkDir::new(folder)
                .min_depth(2)
                .into_iter()
                .flatten()
                .filter(|entry| entry.file_type().is_file());
            files
                .filter_map(|entry| entry.path().metadata().ok()?.modified().ok())
                .any(|time| replaced.is_some_and(|replaced| time > replaced))
        };
        let unused: Vec<_> = folders
            .into_iter()
            .filter(|folder| !used.contains(folder) && self.is_old(folder) && !is_edited(folder))
            .collect();
        unused.iter().try_for_each(|folder| self.remove(folder))
    }
}

/// The directories of the triggers' open work and dead letters, and the ids of the tasks whose notes still stand.
fn referred_to(home: &Home) -> Result<HashSet<PathBuf>> {
    let mut needed = HashSet::new();
    for memory in Memory::of_all(home)? {
        let items = memory.items.values().chain(memory.dead.values().map(|letter| &letter.item));
        needed.extend(items.filter_map(|item| Some(item.work.job()?.dir.clone())));
    }
    if !crate::memory::is_empty(home) {
        needed.extend(
            Facts::new(home, &crate::memory::index::Index::open(home)?)?
                .notes()?
                .into_iter()
                .map(|note| note.source.into()),
        );
    }
    Ok(needed)
}

fn needed_copies(home: &Home, log: &Log, store: &Store, gone: &HashSet<String>) -> Result<HashSet<Digest>> {
    let changes = log
        .proposals
        .values()
        .filter_map(|proposal| proposal.change.as_ref())
        .flat_map(|change| [change.base, change.next]);
    let (mut trees, mut needed) =
        (changes.chain(log.snapshots.iter().map(|snapshot| snapshot.tree)).collect::<Vec<_>>(), HashSet::new());
    let (records, workspaces) = (home.path.join(changes::FOLDER), home.path.join(changes::WORKSPACES));
    for file in entries(&records)
        .chain(entries(&workspaces))
        .filter(|file| !gone.contains(&*file.file_stem().unwrap_or_default().to_string_lossy()))
    {
        match file.extension() {
            Some(ending) if ending == "tree" => needed.extend(
                changes::read_tree(&file)
                    .ok()
                    .flatten()
                    .into_iter()
                    .flat_map(|tree| tree.0.into_values())
                    .map(|node| node.digest),
            ),
            None if file.is_file() && !file.starts_with(&workspaces) => {
                trees.extend(Record::read(&file).at("nothing more was removed")?.trees.into_iter().flatten())
            }
            _ => {}
        }
    }
    needed.extend(
        trees
            .iter()
            .filter_map(|tree| store.tree(*tree).ok())
            .flat_map(|tree| tree.0.into_values())
            .map(|node| node.digest),
    );
    Ok(needed.into_iter().chain(trees).collect())
}
