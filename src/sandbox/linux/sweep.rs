//! Disarms the git directories that commands made or changed.
//!
//! The workspace's own repository is protected throughout. But git also obeys a repository that is
//! new, renamed, nested or linked in as a submodule, and those can be found only by looking.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::guard::{Moment, Node, unlock_above};
use crate::sandbox::{Access, Plan, git};

/// How deep the first look goes. A repository that lies deeper keeps whatever it did not change.
const FIRST_DEPTH: usize = 4;
/// What `git init`, `clone` and everyday commands write, none of which names a program.
const HARMLESS: &str = "core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.ignorecase \
    core.symlinks core.precomposeunicode core.autocrlf core.eol core.sparsecheckout core.sparsecheckoutcone \
    core.worktree extensions.objectformat extensions.refstorage extensions.worktreeconfig user.name user.email \
    remote.url remote.fetch remote.pushurl branch.remote branch.merge branch.rebase submodule.url submodule.active \
    init.defaultbranch pull.rebase pull.ff push.default commit.gpgsign tag.gpgsign gc.auto";

pub struct Sweep {
    began: Moment,
    /// The hooks and the config lines that were there before any command ran.
    hooks: BTreeMap<PathBuf, Node>,
    settings: BTreeSet<(String, String)>,
}

impl Sweep {
    pub fn new(plan: &Plan) -> Option<Self> {
        let mut sweep =
            plan.sweep.then(|| Self { began: Moment::now(), hooks: BTreeMap::new(), settings: BTreeSet::new() })?;
        for directory in git_directories(plan, FIRST_DEPTH, |_| false) {
            for config in configs(&directory).iter().filter_map(|config| git::read(config)) {
                sweep.settings.extend(git::settings(&config).map(|line| (line.key, line.line.to_owned())));
            }
            sweep.hooks.extend(
                hooks(&directory).filter_map(|hook| Some((hook.clone(), Node::read(&hook, &mut (1 << 20)).ok()?))),
            );
        }
        Some(sweep)
    }

    pub fn run(&self, plan: &Plan) -> Vec<String> {
        let mut notes = Vec::new();
        let changed =
            |path: &PathBuf| path.symlink_metadata().is_ok_and(|metadata| Moment::of(&metadata) >= self.began);
        for directory in git_directories(plan, usize::MAX, changed) {
            let linked = git::SENSITIVE.iter().map(|name| directory.join(name)).filter(|path| path.is_symlink());
            linked.filter(changed).for_each(|link| Node::Absent.restore(plan, &link, &mut notes));
            // A folder that was moved into place brings files that look unchanged.
            let moved =
                changed(&directory.join("hooks")) && !self.hooks.keys().any(|hook| hook.starts_with(&directory));
            for hook in hooks(&directory).filter(|hook| moved || changed(hook)) {
                self.hooks.get(&hook).unwrap_or(&Node::Absent).restore(plan, &hook, &mut notes);
            }
            for config in configs(&directory).into_iter().filter(changed) {
                self.disarmed(&config).restore(plan, &config, &mut notes);
            }
        }
        notes
    }

    fn disarmed(&self, config: &Path) -> Node {
        let Some((text, metadata)) = git::read(config).zip(config.metadata().ok()) else { return Node::Absent };
        let harmless = |line: &git::Setting| {
            let usual = line.key.is_empty() || HARMLESS.split_whitespace().any(|key| key == line.key);
            usual || self.settings.contains(&(line.key.clone(), line.line.to_owned()))
        };
        // Once a line is in doubt, so is the section that the following ones belong to.
        let readable = git::settings(&text).take_while(|line| line.key != "?" || harmless(line));
        let kept: String = readable.filter(harmless).flat_map(|line| [line.line, "\n"]).collect();
        Node::File { bytes: kept.into(), mode: std::os::unix::fs::MetadataExt::mode(&metadata), stamp: None }
    }
}

fn configs(directory: &Path) -> [PathBuf; 2] {
    ["config", "config.worktree"].map(|name| directory.join(name))
}

fn hooks(directory: &Path) -> impl Iterator<Item = PathBuf> {
    let entries = directory.join("hooks").read_dir().into_iter().flatten().flatten();
    entries.map(|entry| entry.path()).filter(|hook| hook.extension().is_none())
}

/// Whatever their names, git knows its directories by `HEAD` and `objects`, or by where `commondir` leads.
fn git_directories(plan: &Plan, depth: usize, changed: impl Fn(&PathBuf) -> bool) -> BTreeSet<PathBuf> {
    let mut ahead: Vec<_> = plan.view.writable().filter(|root| *root != plan.scratch).map(Path::to_owned).collect();
    let (mut found, mut unlocked) = (BTreeSet::new(), BTreeSet::new());
    while let Some(root) = ahead.pop() {
        for entry in WalkDir::new(root).max_depth(depth) {
            match entry {
                Ok(entry) if entry.file_name() == "HEAD" => {
                    let directory = entry.path().with_file_name("");
                    let common = git::read(&directory.join("commondir")).map(|to| directory.join(to.trim_end()));
                    if common.as_ref().unwrap_or(&directory).join("objects").exists() {
                        found.extend(
                            common.into_iter().chain([directory]).map(|path| crate::folder::resolve(&path).path),
                        );
                    }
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
    found.retain(|directory| plan.view.access(&directory.join("config")) == Access::Write);
    found
}
