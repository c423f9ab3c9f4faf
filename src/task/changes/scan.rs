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

const MOST_ENTRIES: usize = 200_000;

/// Leaves out what is git's or eva's own.
fn entries<'a>(home: &'a Home, state: &'a State) -> impl Iterator<Item = (OsString, Metadata)> + 'a {
    let workspace = &state.origin.workspace;
    let wanted = move |entry: &walkdir::DirEntry| match entry.file_type() {
        _ if entry.file_name() == ".git" => false,
        kind if kind.is_dir() => {
            let path = entry.path();
            path != home.path
                && path != state.origin.dir
                && !(crate::task::dir::is_task_dir(path) && crate::task::index::find(home, path).is_ok())
        }
        kind => kind.is_file() || kind.is_symlink(),
    };
    let start = workspace.as_os_str().len() + usize::from(workspace.parent().is_some());
    walk::unignored(workspace, wanted).skip(1).filter_map(move |entry| {
        let inner: &OsStr =
            std::os::unix::ffi::OsStrExt::from_bytes(&entry.path().as_os_str().as_encoded_bytes()[start..]);
        Some((inner.into(), entry.path().symlink_metadata().ok()?))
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
    let (limit, mut bytes, mut found) = (home.config.record_limit.0, 0, Vec::new());
    if limit == 0 {
        return Err(Error::fault("`record_limit` is 0 in config.toml"));
    }
    for entry in entries(home, state) {
        bytes += if entry.1.is_file() { entry.1.len() } else { 0 };
        found.push(entry);
        let passed = match (bytes > limit, found.len() > MOST_ENTRIES) {
            (true, _) => format!("{} (`record_limit` in config.toml)", ByteSize(limit).display().si()),
            (_, true) => format!("{MOST_ENTRIES} files"),
            _ => continue,
        };
        return Err(Error::fault(format!("the workspace has more than {passed} that no .gitignore leaves out")));
    }
    note(store, &state.origin.workspace, found, known, u64::MAX)
}

/// A file that a changed rule hides was not deleted, and one that it shows was not made.
pub fn after(home: &Home, store: &Store, state: &State, before: &Tree) -> Result<Tree> {
    let (workspace, room) = (&state.origin.workspace, home.config.record_limit.0);
    let mut after = note(store, workspace, entries(home, state).collect(), before, room)?;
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
