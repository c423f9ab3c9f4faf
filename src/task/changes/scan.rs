//! Notes what a workspace holds, as git would see it.

use std::ffi::{OsStr, OsString};
use std::fs::Metadata;
use std::path::Path;

use bytesize::ByteSize;

use crate::error::{Error, Result};
use crate::home::Home;
use crate::store::{Node, Store, Tree};
use crate::task::state::State;
use crate::walk;

/// Fewer are not worth a thread.
const MANY: usize = 2000;
const MOST_ENTRIES: usize = 200_000;

/// Leaves out what is git's or eva's own.
fn entries(home: &Home, state: &State, most: usize) -> Vec<(OsString, Metadata)> {
    let workspace = &state.origin.workspace;
    let wanted = move |entry: &walkdir::DirEntry| match entry.file_type() {
        _ if entry.file_name() == ".git" || entry.file_name() == ".eva-set-aside" => false,
        kind if kind.is_dir() => {
            let path = entry.path();
            path != home.path
                && path != state.origin.dir
                && !(crate::task::dir::is_task_dir(path) && crate::task::index::find(home, path).is_ok())
        }
        kind => kind.is_file() || kind.is_symlink(),
    };
    let start = workspace.as_os_str().len() + usize::from(workspace.parent().is_some());
    let mut paths: Vec<_> =
        walk::unignored(workspace, wanted).skip(1).take(most).map(|entry| entry.into_path().into_os_string()).collect();
    paths.sort_unstable();
    let look_at = |paths: &[OsString]| {
        let inner = |path: &OsString| {
            <OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(&path.as_encoded_bytes()[start..]).to_owned()
        };
        Vec::from_iter(paths.iter().filter_map(|path| Some((inner(path), Path::new(path).symlink_metadata().ok()?))))
    };
    if paths.len() < MANY {
        return look_at(&paths);
    }
    let share = paths.len().div_ceil(std::thread::available_parallelism().map_or(1, usize::from)).max(MANY);
    std::thread::scope(|scope| {
        let parts: Vec<_> = paths.chunks(share).map(|paths| scope.spawn(|| look_at(paths))).collect();
        parts
            .into_iter()
            .flat_map(|part| part.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// Past `room`, a file that has changed is noted without its content.
fn note(
    store: &Store,
    workspace: &Path,
    found: Vec<(OsString, Metadata)>,
    known: &Tree,
    mut room: u64,
) -> Result<Tree> {
    let node = |(path, found): (OsString, Metadata)| {
        let node = match known.get(&path).filter(|node| node.stamp == Node::stamp_of(&found)) {
            Some(node) => node,
            None if found.is_file() && found.len() > room => Node::unkept(&found),
            None => {
                room -= if found.is_file() { found.len() } else { 0 };
                Node::keep(store, &workspace.join(&path), &found)?
            }
        };
        Ok((path, node))
    };
    found.into_iter().map(node).collect::<Result<_>>().map(Tree)
}

/// Refuses a workspace that is past a limit, before it copies anything.
pub fn before(home: &Home, store: &Store, state: &State, known: &Tree) -> Result<Tree> {
    let limit = home.config.record_limit.0;
    if limit == 0 {
        return Err(Error::fault("`record_limit` is 0 in config.toml"));
    }
    let found = entries(home, state, MOST_ENTRIES + 1);
    let bytes: u64 = found.iter().filter(|(_, found)| found.is_file()).map(|(_, found)| found.len()).sum();
    let passed = match (bytes > limit, found.len() > MOST_ENTRIES) {
        (true, _) => format!("{} (`record_limit` in config.toml)", ByteSize(limit).display().si()),
        (_, true) => format!("{MOST_ENTRIES} files"),
        _ => return note(store, &state.origin.workspace, found, known, u64::MAX),
    };
    Err(Error::fault(format!("the workspace has more than {passed} that no .gitignore leaves out")))
}

/// A file that a changed rule hides was not deleted, and one that it shows was not made.
pub fn after(home: &Home, store: &Store, state: &State, before: &Tree) -> Result<Tree> {
    let (workspace, room) = (&state.origin.workspace, home.config.record_limit.0);
    let mut after = note(store, workspace, entries(home, state, usize::MAX), before, room)?;
    if after == *before {
        return Ok(after);
    }
    let still_there = |path: &Path| {
        let whole = workspace.join(path);
        let found = whole.symlink_metadata().ok()?;
        whole.parent().filter(|folder| crate::folder::resolve(folder).path == *folder).map(|_| (path.into(), found))
    };
    let hidden = before.iter().filter(|(path, _)| after.get(path).is_none()).filter_map(|(path, _)| still_there(path));
    after.0.append(&mut note(store, workspace, hidden.collect(), before, room)?.0);
    if before.changes(&after).iter().any(|change| change.path.ends_with(walk::IGNORE_FILE)) {
        after.0.append(&mut note(store, workspace, newly_hidden(store, workspace, before, &after), before, room)?.0);
    }
    let lost_rules =
        before.iter().filter(|(path, node)| path.ends_with(walk::IGNORE_FILE) && after.get(path) != Some(*node));
    for (file, node) in lost_rules.collect::<Vec<_>>() {
        let folder = file.parent().unwrap_or(file);
        let rules = walk::rules_in(&workspace.join(folder), [store.get(node.digest).unwrap_or_default()]);
        after.0.retain(|path, node| {
            let is_hidden =
                || rules.matched_path_or_any_parents(workspace.join(path), node.kind().is_dir()).is_ignore();
            before.get(path).is_some() || !Path::new(path).starts_with(folder) || !is_hidden()
        });
    }
    Ok(after)
}

/// New files that only a changed rule leaves out. A new folder that is left out, as a build's is, stays out.
fn newly_hidden(store: &Store, workspace: &Path, before: &Tree, after: &Tree) -> Vec<(OsString, Metadata)> {
    let inner = |path: &Path| path.strip_prefix(workspace).unwrap_or(path).to_owned();
    let earlier_rules = |folder: &Path| match folder == workspace || before.get(inner(folder)).is_some() {
        true => walk::rules_given(
            folder,
            before.get(inner(&folder.join(walk::IGNORE_FILE))).and_then(|node| store.get(node.digest).ok()),
        ),
        false => walk::rules_of(folder),
    };
    let wanted = |entry: &walkdir::DirEntry| match (entry.file_type(), after.get(inner(entry.path()))) {
        (kind, known) if kind.is_dir() => known.is_some(),
        (kind, known) => known.is_none() && (kind.is_file() || kind.is_symlink()) && entry.file_name() != ".git",
    };
    let found = walk::unignored_by(workspace, wanted, earlier_rules).filter(|entry| !entry.file_type().is_dir());
    found.filter_map(|entry| Some((inner(entry.path()).into(), entry.path().symlink_metadata().ok()?))).collect()
}
