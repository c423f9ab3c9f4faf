//! Disarms the git directories that commands made or changed.
//!
//! The workspace's own repository is protected throughout. But git also obeys a repository that is
//! new, renamed, nested or linked in as a submodule, and those can be found only by looking.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::guard::{Moment, Node, unlock_above};
use crate::folder::resolve;
use crate::sandbox::{Access, Plan, git};

const CONFIGS: [&str; 2] = ["config", "config.worktree"];
const MOST_HOOK_BYTES: u64 = 64 << 20;

pub struct Sweep {
    began: Moment,
    /// The git directories that were there before any command ran, by inode, as they may be moved.
    known: BTreeMap<u64, Known>,
}

#[derive(Default)]
struct Known {
    hooks: BTreeMap<OsString, Node>,
    configs: [String; 2],
}

impl Sweep {
    pub fn new(plan: &Plan) -> Option<Self> {
        let began = plan.sweep.then(Moment::now)?;
        let read = |directory: PathBuf| {
            let hook = |name: OsString| {
                let node = Node::read(&directory.join("hooks").join(&name), &mut MOST_HOOK_BYTES.clone());
                (name, node.unwrap_or(Node::Special))
            };
            let configs = CONFIGS.map(|name| git::read(&directory.join(name)).unwrap_or_default());
            Some((directory.metadata().ok()?.ino(), Known { hooks: hooks(&directory).map(hook).collect(), configs }))
        };
        Some(Self { began, known: search(plan, |_| false).0.into_iter().filter_map(read).collect() })
    }

    pub fn run(&self, plan: &Plan) -> Vec<String> {
        let changed = |path: &PathBuf| path.symlink_metadata().is_ok_and(|found| Moment::of(&found) >= self.began);
        let ((directories, strays), mut notes, unknown) = (search(plan, changed), Vec::new(), Known::default());
        let linked = directories.iter().flat_map(|directory| git::SENSITIVE.map(|name| directory.join(name)));
        for pointer in linked.filter(|path| path.is_symlink()).chain(strays).filter(changed) {
            Node::Absent.restore(plan, &pointer, &mut notes);
        }
        for directory in directories {
            let known = directory.metadata().ok().and_then(|found| self.known.get(&found.ino())).unwrap_or(&unknown);
            for name in hooks(&directory) {
                known.hooks.get(&name).unwrap_or(&Node::Absent).restore(
                    plan,
                    &directory.join("hooks").join(name),
                    &mut notes,
                );
            }
            for (config, before) in CONFIGS.map(|name| directory.join(name)).iter().zip(&known.configs) {
                let Ok(found) = config.metadata() else { continue };
                match git::read(config).map(|text| git::disarm(&text, before)) {
                    Some(None) => {}
                    Some(Some(text)) => Node::File { bytes: text.into(), mode: found.mode(), stamp: None }
                        .restore(plan, config, &mut notes),
                    None if changed(config) => Node::Absent.restore(plan, config, &mut notes),
                    None => {}
                }
            }
        }
        notes
    }
}

fn hooks(directory: &Path) -> impl Iterator<Item = OsString> {
    let entries = directory.join("hooks").read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.file_name()).filter(|name| !name.as_encoded_bytes().ends_with(b".sample"))
}

/// The writable git directories, and the pointers that lead git to one beyond the search.
///
/// Whatever their names, git knows its directories by `HEAD` and `objects`, or by where `commondir` leads.
fn search(plan: &Plan, changed: impl Fn(&PathBuf) -> bool) -> (BTreeSet<PathBuf>, Vec<PathBuf>) {
    let searched = |path: &Path| plan.view.access(path) == Access::Write && !path.starts_with(&plan.scratch);
    let mut ahead: Vec<_> = plan.view.writable().filter(|root| searched(root)).map(Path::to_owned).collect();
    let (mut found, mut strays, mut unlocked) = (BTreeSet::new(), Vec::new(), BTreeSet::new());
    while let Some(root) = ahead.pop() {
        for entry in WalkDir::new(root) {
            match entry {
                Ok(entry) if entry.file_name() == "HEAD" => {
                    let (directory, pointer) =
                        (entry.path().with_file_name(""), entry.path().with_file_name("commondir"));
                    let common = git::read(&pointer).map(|to| resolve(&directory.join(to.trim_end())).path);
                    strays.extend(common.as_ref().filter(|common| !searched(common)).map(|_| pointer));
                    if common.as_ref().unwrap_or(&directory).join("objects").exists() {
                        found.extend(common.into_iter().chain([resolve(&directory).path]));
                    }
                }
                Ok(entry) if entry.file_name() == ".git" && !searched(&git::directory_of(entry.path())) => {
                    strays.push(entry.into_path())
                }
                // git needs no right to list a folder, so a command could hide one by taking that away.
                Err(error) => {
                    let hidden =
                        error.path().map(Path::to_owned).filter(|path| changed(path) && unlocked.insert(path.clone()));
                    ahead.extend(hidden.inspect(|path| unlock_above(plan, &path.join("HEAD"))));
                }
                Ok(_) => {}
            }
        }
    }
    found.retain(|directory| searched(&directory.join("config")));
    strays.retain(|pointer| searched(pointer));
    (found, strays)
}
