//! Walks a project as git would see it. An agent may have written the ignore files, so none is followed or blocks.

use std::path::Path;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use walkdir::{DirEntry, WalkDir};

use crate::folder::open_file;
use crate::text;

pub const IGNORE_FILE: &str = ".gitignore";

fn rules_of(folder: &Path) -> Gitignore {
    let mut rules = GitignoreBuilder::new(folder);
    for file in [".git/info/exclude", IGNORE_FILE] {
        let read = open_file(&folder.join(file))
            .and_then(|file| text::read_bytes(file, text::SETTINGS_LIMIT))
            .unwrap_or_default();
        encoding_rs::UTF_8.decode(&read).0.lines().for_each(|line| _ = rules.add_line(None, line));
    }
    rules.build().unwrap_or_else(|_| Gitignore::empty())
}

/// The root and the entries beneath it that are `wanted` and not ignored, by the root's rules or those of a checkout around it.
pub fn unignored(root: &Path, wanted: impl Fn(&DirEntry) -> bool) -> impl Iterator<Item = DirEntry> {
    let outer = root.ancestors().position(|folder| folder.join(".git").exists()).unwrap_or(0);
    let mut rules: Vec<_> = root.ancestors().skip(1).take(outer).map(rules_of).collect();
    rules.reverse();
    let walk = WalkDir::new(root).follow_root_links(false).into_iter().filter_entry(move |entry| {
        let is_dir = entry.file_type().is_dir();
        rules.truncate(outer + entry.depth());
        let mut verdicts = rules.iter().rev().map(|rules| rules.matched(entry.path(), is_dir));
        let kept = entry.depth() == 0
            || (wanted(entry)
                && !verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore()));
        rules.extend((kept && is_dir).then(|| rules_of(entry.path())));
        kept
    });
    walk.flatten()
}
