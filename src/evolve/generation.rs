//! Makes a generation beside the live one, and switches to it with one rename.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::json;

use super::log::{Cause, Event, Log, Snapshot};
use crate::error::{At, Error, Result};
use crate::folder::{self, Folder, entries, without_dots};
use crate::home::Home;
use crate::home::generation::{CURRENT, FIRST, PARTS, link_of};
use crate::journal::Writer;
use crate::store::{Digest, Node, Store, Tree, sync_all_at};
use crate::task::bulletin::Emitted;
use crate::text::optional;

const RECORD: &str = "snapshot.json";

/// The home's skills, rules and capabilities as they are now.
pub fn scan(home: &Home, store: &Store) -> Result<Tree> {
    let mut tree = Tree::default();
    for (part, folder) in PARTS.into_iter().filter(|part| !home.is_foreign(part)).map(|part| (part, home.live(part))) {
        for entry in walkdir::WalkDir::new(&folder).min_depth(1).into_iter().filter(|_| folder.exists()) {
            let path = entry.at(&folder)?.into_path();
            let (found, inner) = (path.symlink_metadata().at(&path)?, path.strip_prefix(&folder).at(&path)?);
            if found.is_dir() || found.is_file() || found.is_symlink() {
                tree.set(Path::new(part).join(inner), Some(Node { stamp: 0, ..Node::keep(store, &path, &found)? }));
            }
        }
    }
    Ok(tree)
}

/// The live tree with `next` at these places, unless they have other files than `base`.
pub fn replace(live: &Tree, places: &[PathBuf], base: &Tree, next: &Tree) -> Option<Tree> {
    let files = |tree: &Tree| Tree(tree.0.clone().into_iter().filter(|(_, node)| !node.kind().is_dir()).collect());
    let mut tree = live.clone();
    tree.0.retain(|path, _| !places.iter().any(|place| Path::new(path).starts_with(place)));
    tree.0.extend(next.0.clone());
    (files(&live.within(places)) == files(base)).then_some(tree)
}

pub fn write(store: &Store, tree: &Tree, root: &Path) -> Result<()> {
    PARTS.iter().try_for_each(|part| fs::create_dir_all(root.join(part))).at(root)?;
    tree.iter().try_for_each(|(path, node)| node.place(store, &root.join(path)))
}

/// The snapshot that the live generation was made as.
pub fn current(home: &Home) -> Result<Option<Snapshot>> {
    made_as(&home.generation_dir(CURRENT))
}

pub fn made_as(generation: &Path) -> Result<Option<Snapshot>> {
    let file = generation.join(RECORD);
    optional(fs::read(&file)).at(&file)?.map(|bytes| serde_json::from_slice(&bytes).at(&file)).transpose()
}

/// Makes the tree that `next` gives the live one, if it gives any. What it replaces is in a snapshot first.
pub fn change(
    home: &Home,
    log: &mut Log,
    store: &Store,
    cause: Cause,
    next: impl Fn(&Tree) -> Option<Tree>,
) -> Result<Option<Snapshot>> {
    adopt(home)?;
    let live = scan(home, store)?;
    let Some(tree) = next(&live) else { return Ok(None) };
    let found = snapshot(home, log, store.put_tree(&live)?, Cause::Found)?;
    if log.snapshots.last().is_none_or(|last| last.tree != found.tree) {
        store.sync()?;
        log.record(Event::Snapshot(found.into()))?;
    }
    let (id, generations) = (crate::units::new_id(), home.folder("generations")?);
    write(store, &tree, &generations.join(&id))?;
    // The umask has had its say on the folders, so the tree is noted as it has come out.
    let made = Snapshot {
        id: id.clone(),
        ..snapshot(home, log, store.put_tree(&with_folders(tree, &generations.join(&id))?)?, cause)?
    };
    let folder = Folder::open(&generations).at(&generations)?;
    fs::write(generations.join(&id).join(RECORD), json!(made).to_string())
        .and_then(|()| sync_all_at(&generations))
        .and_then(|()| folder.link(CURRENT, id.as_ref()))
        .and_then(|()| folder.handle().sync_all())
        .at(&generations)?;
    log.record(Event::Snapshot(made.clone().into())).map(|()| Some(made))
}

fn with_folders(mut tree: Tree, root: &Path) -> Result<Tree> {
    let folders: Vec<PathBuf> = tree
        .iter()
        .flat_map(|(path, _)| path.ancestors().skip(1))
        .filter(|path| path.iter().count() > 1)
        .map(Into::into)
        .collect();
    for folder in folders {
        let mode = std::os::unix::fs::MetadataExt::mode(&root.join(&folder).metadata().at(&folder)?);
        tree.set(folder, Some(Node { mode, ..Node::FOLDER }));
    }
    Ok(tree)
}

pub fn restore(home: &Home, id: &str) -> Result<Snapshot> {
    let (mut log, store) = (Log::open(home)?, Store::open(home)?);
    let wanted = log.snapshot(id)?.clone();
    let tree =
        restorable(home, &store, &wanted).map_err(|error| Error::fault(format!("{id} cannot be restored: {error}")))?;
    let made =
        change(home, &mut log, &store, Cause::Restore { of: id.into() }, |_| Some(tree.clone()))?.unwrap_or(wanted);
    Emitted::publish(home, "/evolve/activated", json!({"snapshot": made.id, "restores": id})).map(|()| made)
}

/// Its tree, once every file of it is known to be whole and to have a place.
pub fn restorable(home: &Home, store: &Store, snapshot: &Snapshot) -> Result<Tree> {
    let tree = store.tree(snapshot.tree)?;
    if let Some(part) =
        PARTS.iter().find(|part| home.is_foreign(part) && tree.iter().any(|(path, _)| path.starts_with(part)))
    {
        return Err("is now a link to somewhere else").at(home.path.join(part));
    }
    tree.iter().filter(|(_, node)| !node.kind().is_dir()).try_for_each(|(_, node)| store.get(node.digest).map(drop))?;
    Ok(tree)
}

fn snapshot(home: &Home, log: &Log, tree: Digest, cause: Cause) -> Result<Snapshot> {
    let authority = ["policies", "adapters"].into_iter().flat_map(|folder| entries(&home.path.join(folder)));
    let authority = authority.chain([home.path.join("config.toml")]).filter(|file| file.is_file());
    let digest =
        |file: PathBuf| Some((file.strip_prefix(&home.path).ok()?.to_str()?.into(), Digest::of(fs::read(&file).ok()?)));
    let checks = match &cause {
        Cause::Proposal { proposal, .. } => log.proposal(proposal)?.verdicts.clone(),
        _ => Vec::new(),
    };
    Ok(Snapshot {
        id: crate::units::new_id(),
        time: crate::units::now(),
        version: env!("CARGO_PKG_VERSION").into(),
        format: home.format,
        digests: authority.filter_map(digest).collect::<BTreeMap<_, _>>(),
        head: Writer::open(&home.journal())?.end.hash,
        tree,
        cause,
        checks,
    })
}

/// Moves each part that is still a plain folder into the live generation. No step changes what a path leads to.
fn adopt(home: &Home) -> Result<()> {
    let name = home.generation().unwrap_or(FIRST.into());
    let generation = home.folder(home.generation_dir(&name))?;
    Folder::open(&home.path.join("generations"))
        .and_then(|folder| folder.link(CURRENT, name.as_ref()))
        .at(&generation)?;
    for part in PARTS.into_iter().filter(|part| !home.path.join(part).is_symlink()) {
        let (live, kept) = (home.folder(part)?, generation.join(part));
        anchor_links(&live).at(&live)?;
        // A person has put a folder of their own in place of the link.
        if kept.is_dir() {
            fs::rename(&kept, kept.with_extension(crate::units::new_id())).at(&kept)?;
        }
        Folder::open(&generation)
            .and_then(|folder| folder.link(part, &link_of(part)))
            .and_then(|()| folder::swap(&live, &kept))
            .at(&live)?;
    }
    Ok(())
}

/// Makes absolute the links that lead out of a folder, so that it can be moved.
fn anchor_links(folder: &Path) -> std::io::Result<()> {
    for entry in walkdir::WalkDir::new(folder).into_iter().flatten().filter(|entry| entry.file_type().is_symlink()) {
        let (parent, target) = (entry.path().parent().unwrap_or(folder), entry.path().read_link()?);
        let whole = without_dots(&parent.join(&target));
        if target.is_relative() && !whole.starts_with(folder) {
            Folder::open(parent)?.link(entry.file_name(), &whole)?;
        }
    }
    Ok(())
}
