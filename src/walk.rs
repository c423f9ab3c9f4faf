//! Walks a project as git would see it. An agent may have written the ignore files, so none is followed or blocks.

use std::path::{Path, PathBuf};

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use walkdir::{DirEntry, WalkDir};

use crate::folder::open_file;
use crate::text;

pub const IGNORE_FILE: &str = ".gitignore";
const RULE_FILES: [&str; 2] = [".git/info/exclude", IGNORE_FILE];

pub fn holds_rules(path: &str) -> bool {
    RULE_FILES.iter().any(|name| path.ends_with(name))
}

/// How many folders above this one its checkout starts.
fn depth_in_checkout(root: &Path) -> usize {
    root.ancestors().position(|folder| folder.join(".git").exists()).unwrap_or(0)
}

/// The files, present or not, whose rules reach into a walk of `root` without being met on it.
pub fn outer_rules(root: &Path) -> Vec<PathBuf> {
    let folders: Vec<_> = root.ancestors().take(depth_in_checkout(root) + 1).collect();
    let above = folders[1..].iter().map(|folder| folder.join(IGNORE_FILE));
    above.chain(folders.last().map(|top| top.join(RULE_FILES[0]))).collect()
}

/// What a folder says of the entries beneath it.
pub struct Rules {
    own: Gitignore,
    /// A checkout starts here, so nothing above it counts.
    is_top: bool,
}

fn read_rules(file: PathBuf) -> Option<Vec<u8>> {
    // Most folders have none, and that takes fewer calls to find out than to open one with care.
    text::read_bytes(file.symlink_metadata().and_then(|_| open_file(&file)).ok()?, text::SETTINGS_LIMIT).ok()
}

pub fn rules_of(folder: &Path) -> Rules {
    rules_given(folder, read_rules(folder.join(IGNORE_FILE)))
}

/// As they would be with this in its own ignore file.
pub fn rules_given(folder: &Path, own: Option<Vec<u8>>) -> Rules {
    let is_top = folder.join(".git").symlink_metadata().is_ok();
    let of_checkout = || {
        [
            ignore::gitignore::gitconfig_excludes_path().and_then(|file| file.canonicalize().ok()),
            Some(folder.join(RULE_FILES[0])),
        ]
    };
    let of_checkout = is_top.then(of_checkout).into_iter().flatten().flatten().filter_map(read_rules);
    Rules { own: rules_in(folder, of_checkout.chain(own)), is_top }
}

/// `rules` are those of the folders above it, the nearest last.
fn is_ignored(rules: &[Rules], path: &Path, is_dir: bool) -> bool {
    let within = &rules[rules.iter().rposition(|rules| rules.is_top).unwrap_or(0)..];
    let mut verdicts = within.iter().rev().map(|rules| rules.own.matched(path, is_dir));
    verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
}

/// The rules that ignore files with these contents give in a folder.
pub fn rules_in(folder: &Path, files: impl IntoIterator<Item = Vec<u8>>) -> Gitignore {
    let mut rules = GitignoreBuilder::new(folder);
    for bytes in files {
        encoding_rs::UTF_8.decode(&bytes).0.lines().for_each(|line| _ = rules.add_line(None, line));
    }
    rules.build().unwrap_or_else(|_| Gitignore::empty())
}

/// The root and the entries beneath it that are `wanted` and not ignored, by the root's rules or those of a checkout around it.
pub fn unignored(root: &Path, wanted: impl Fn(&DirEntry) -> bool) -> impl Iterator<Item = DirEntry> {
    unignored_by(root, wanted, rules_of)
}

pub fn unignored_by(
    root: &Path,
    wanted: impl Fn(&DirEntry) -> bool,
    rules_of: impl Fn(&Path) -> Rules,
) -> impl Iterator<Item = DirEntry> {
    let mut rules = Vec::new();
    for folder in root.ancestors().take(depth_in_checkout(root) + 1).collect::<Vec<_>>().into_iter().rev() {
        // A folder that the checkout around it ignores is no part of that.
        if is_ignored(&rules, folder, true) {
            rules.clear();
            break;
        }
        rules.extend((folder != root).then(|| rules_of(folder)));
    }
    let outer = rules.len();
    let walk = WalkDir::new(root).follow_root_links(false).into_iter().filter_entry(move |entry| {
        let is_dir = entry.file_type().is_dir();
        rules.truncate(outer + entry.depth());
        let kept = entry.depth() == 0
            || (wanted(entry) && (entry.file_name() == IGNORE_FILE || !is_ignored(&rules, entry.path(), is_dir)));
        rules.extend((kept && is_dir).then(|| rules_of(entry.path())));
        kept
    });
    walk.flatten()
}
