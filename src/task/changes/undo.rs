//! Takes a task's changes back. Cut short, it can be run again: what is as it was before is passed over.

use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, unlinkat};
use serde_json::json;

use super::Changes;
use crate::error::{At, Error, Kind, Result};
use crate::folder::{Folder, resolve};
use crate::home::Home;
use crate::journal::Writer;
use crate::store::{Change, Node, Store, sync_all_at};
use crate::task::bulletin::{Emitted, Entry, HomeEvent};
use crate::task::state::State;
use crate::task::status::Phase;
use crate::text::optional;

/// Has a folder for each task, with the files as they were before an undo.
pub const KEPT: &str = "undone";

pub struct Undone {
    /// Each path, with `restored` or `removed`.
    pub files: Vec<(PathBuf, &'static str)>,
    pub kept: Option<PathBuf>,
    pub notes: Vec<String>,
}

/// `only` are paths from the workspace. With none, it is all or nothing.
pub fn undo(home: &Home, id: &str, only: &[PathBuf]) -> Result<Undone> {
    let busy = || Error::new(Kind::Busy, "this task is running").hint(format!("`eva stop {id}` stops it"));
    let _lock = Writer::try_open(&home.task_journal(id))?.ok_or_else(busy)?;
    let (state, store) = (State::of(home, id)?, Store::open(home)?);
    if state.phase == Phase::Running {
        let cause = "this task was interrupted, so its changes cannot be told from later ones";
        return Err(Error::fault(cause)
            .hint(format!("`eva diff {id}` shows them all, and after `eva stop {id}` they can be undone")));
    }
    let (Changes { before, after, doubts }, workspace) = (Changes::of(home, &store, &state)?, &state.origin.workspace);
    let mut changes = before.changes(&after);
    if let Some(path) = only.iter().find(|path| !changes.iter().any(|change| change.path.starts_with(path))) {
        return Err(Error::usage(format!("this task did not change {}", workspace.join(path).display())));
    } else if doubts.shared && only.is_empty() && !changes.is_empty() {
        return Err(Error::fault(super::SHARED)
            .hint(format!("see `eva diff {id}`, then name the paths to undo, or the workspace")));
    }
    changes.retain(|change| only.is_empty() || only.iter().any(|path| change.path.starts_with(path)));
    changes.retain(|change| change.before.is_some() || !doubts.older.contains(&*change.path.to_string_lossy()));
    let due = check(&store, workspace, changes)?;
    let is_file = |node: &Option<Node>| node.is_some_and(|node| !node.kind().is_dir());
    let kept = home.path.join(KEPT).join(id).join(crate::units::new_id());
    for change in
        due.iter().filter(|change| change.after.is_some_and(|node| node.kind().is_file() || node.kind().is_symlink()))
    {
        crate::folder::copy(&workspace.join(change.path), &kept.join(change.path)).at(change.path)?;
    }
    let kept = kept.exists().then(|| sync_all_at(&kept).at(&kept).map(|()| kept.clone())).transpose()?;
    let files = due.iter().filter(|change| is_file(&change.before) || is_file(&change.after));
    let files: Vec<_> = files
        .map(|change| (change.path.into(), if is_file(&change.before) { "restored" } else { "removed" }))
        .collect();
    if !due.is_empty() {
        let event = Emitted::own("/task/undone", json!({"id": id, "files": files.len(), "kept": kept}));
        Entry::of(&state.origin, HomeEvent::Emitted(event)).publish(home)?;
    }
    take_back(&store, workspace, &due)?;
    Ok(Undone { files, kept, notes: super::Doubts { shared: false, ..doubts }.notes() })
}

fn take_back(store: &Store, workspace: &Path, due: &[Change]) -> Result<()> {
    due.iter()
        .filter(|change| change.after.is_some_and(|node| node.kind().is_dir()))
        .for_each(|change| crate::folder::make_changeable(&workspace.join(change.path)));
    for Change { path, before, after } in due.iter().rev() {
        if let Some(now) = after.filter(|now| before.is_none_or(|old| old.kind().is_dir() != now.kind().is_dir())) {
            remove(&workspace.join(path), now, before.is_some()).at(path)?;
        }
    }
    due.iter().try_for_each(|change| change.before.map_or(Ok(()), |old| old.place(store, &workspace.join(change.path))))
}

/// Takes a task's changes out of a copy of its workspace, whatever has become of those files since.
pub fn rewind_copy(home: &Home, state: &State, copy: &Path) -> Result<()> {
    let store = Store::open(home)?;
    let Changes { before, after, .. } = Changes::of(home, &store, state)?;
    let mut changes = before.changes(&after);
    changes.retain(|change| change.before.is_some() || copy.join(change.path).symlink_metadata().is_ok());
    take_back(&store, copy, &changes)
}

/// The changes that still stand, each with what is there now. Refuses if any cannot be undone.
fn check<'a>(store: &Store, workspace: &Path, changes: Vec<Change<'a>>) -> Result<Vec<Change<'a>>> {
    let (mut due, mut problems) = (Vec::<Change>::new(), Vec::new());
    for Change { path, before, after } in changes {
        let whole = workspace.join(path);
        let links = whole.parent().map(resolve).map(|folder| folder.links).unwrap_or_default();
        let found = whole.symlink_metadata().ok().filter(|_| links.is_empty());
        let now = match &found {
            Some(found) if after == Some(Node::unkept(found)) => after,
            found => found.as_ref().map(|found| Node::keep(store, &whole, found)).transpose()?,
        };
        let goes = |link: &PathBuf| due.iter().any(|change| workspace.join(change.path) == *link);
        // A folder that was a file, or the reverse, is gone for a moment of an undo.
        let is_midway =
            now.is_none() && before.zip(after).is_some_and(|(old, new)| old.kind().is_dir() != new.kind().is_dir());
        match before {
            _ if now == before => {}
            _ if links.first().is_some_and(|(link, _)| !goes(link)) || (now != after && !is_midway) => {
                problems.push(format!("{} has changed since", path.display()));
            }
            Some(old) if !old.kind().is_dir() && store.get(old.digest).is_err() => {
                problems.push(format!(
                    "{} has no copy: it could not be read, or had a key that is not set now",
                    path.display()
                ));
            }
            _ => due.push(Change { path, before, after: now }),
        }
    }
    let more = problems.len().checked_sub(21).map(|more| format!("and {} more", more + 1));
    match problems.into_iter().take(20).chain(more).collect::<Vec<_>>().join("\n") {
        problems if problems.is_empty() => Ok(due),
        problems => {
            Err(Error::fault(format!("nothing was undone:\n{problems}"))
                .hint("name the other paths to undo just those"))
        }
    }
}

/// A folder that holds anything else stays, unless it is in the way.
fn remove(path: &Path, node: Node, is_in_the_way: bool) -> io::Result<()> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let flags = if node.kind().is_dir() { AtFlags::REMOVEDIR } else { AtFlags::empty() };
    match unlinkat(Folder::open(folder)?, name, flags) {
        Err(rustix::io::Errno::NOTEMPTY) if !is_in_the_way => Ok(()),
        removed => optional(removed.map_err(Into::into)).map(drop),
    }
}
