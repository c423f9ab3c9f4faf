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

fn rules_of(folder: &Path) -> Gitignore {
    // Most folders have none, and that takes fewer calls to find out than to open one with care.
    let files = RULE_FILES.iter().map(|name| folder.join(name)).filter(|file| file.symlink_metadata().is_ok());
    rules_in(folder, files.filter_map(|file| text::read_bytes(open_file(&file).ok()?, text::SETTINGS_LIMIT).ok()))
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
    let outer = depth_in_checkout(root);
    let mut rules: Vec<_> = root.ancestors().skip(1).take(outer).map(rules_of).collect();
    rules.reverse();
    let walk = WalkDir::new(root).follow_root_links(false).into_iter().filter_entry(move |entry| {
        let is_dir = entry.file_type().is_dir();
        rules.truncate(outer + entry.depth());
        let mut verdicts = rules.iter().rev().map(|rules| rules.matched(entry.path(), is_dir));
        let kept = entry.depth() == 0
            || (entry.file_name() == IGNORE_FILE && wanted(entry))
            || (wanted(entry)
                && !verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore()));
        rules.extend((kept && is_dir).then(|| rules_of(entry.path())));
        kept
    });
    walk.flatten()
}
