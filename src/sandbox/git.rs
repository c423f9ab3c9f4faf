//! Where git keeps a workspace's data, and which of those files make it run programs.
//!
//! git itself is never run to find out: an agent may have written what it would read.

use std::path::{Path, PathBuf};

use crate::folder::{Folder, resolve};
use crate::home::expand;
use crate::text;

/// The entries of a git directory that choose what git runs, or which directory it obeys.
pub const SENSITIVE: [&str; 4] = ["hooks", "config", "config.worktree", "commondir"];

pub struct Repository {
    /// The top of the checkout, at or above the workspace.
    pub top: PathBuf,
    /// The git directory that holds objects, refs and any worktrees' own directories.
    pub common: PathBuf,
}

impl Repository {
    /// The checkout around a workspace. One at the user's home or above does not count.
    pub fn around(workspace: &Path, user: &Path) -> Option<Self> {
        let mut candidates = workspace.ancestors().take_while(|above| !user.starts_with(above));
        let top = candidates.find(|above| above.join(".git").symlink_metadata().is_ok())?;
        let marker = top.join(".git");
        if marker.symlink_metadata().ok()?.is_dir() {
            return Some(Self { top: top.into(), common: marker });
        }
        // An agent may have written this pointer, so it counts only when the other side agrees.
        let own = resolve(&top.join(read(&marker)?.strip_prefix("gitdir:")?.trim())).path;
        let points_back = |to: &str, expected: &Path| resolve(&own.join(to.trim())).path == expected;
        let common = if own.starts_with(top) {
            return None;
        } else if read(&own.join("gitdir")).is_some_and(|to| points_back(&to, &marker)) {
            own.parent().filter(|worktrees| worktrees.ends_with("worktrees"))?.parent()?.into()
        } else {
            let config = read(&own.join("config"))?;
            let submodule = settings(&config).any(|line| line.key == "core.worktree" && points_back(line.value, top));
            submodule.then_some(own)?
        };
        Some(Self { top: top.into(), common })
    }

    /// What git would later run or obey, whether or not it exists yet.
    pub fn protected(&self, user: &Path) -> Vec<PathBuf> {
        let marker = Some(self.top.join(".git")).filter(|marker| *marker != self.common);
        let mut paths = Vec::from_iter(marker);
        for directory in self.directories() {
            paths.extend(SENSITIVE.map(|name| directory.join(name)));
            // A hook is often a link to a script in the checkout.
            let hooks = directory.join("hooks").read_dir().into_iter().flatten().flatten();
            paths.extend(
                hooks.filter(|hook| hook.file_type().is_ok_and(|kind| kind.is_symlink())).map(|hook| hook.path()),
            );
            paths.extend(included(&directory.join("config"), user));
        }
        let config = read(&self.common.join("config")).unwrap_or_default();
        for line in settings(&config).filter(|line| line.key == "core.hookspath") {
            // husky points git at `.husky/_`, whose stubs run the scripts one level up.
            let hooks = self.top.join(expand(line.value.trim_end_matches("/_").as_ref(), user));
            paths.extend(Some(hooks).filter(|hooks| *hooks != self.top));
        }
        paths
    }

    /// The common directory, and those of its worktrees and submodules.
    fn directories(&self) -> Vec<PathBuf> {
        let (mut found, mut ahead) = (Vec::new(), vec![self.common.clone()]);
        while let Some(folder) = ahead.pop() {
            if folder == self.common || folder.join("HEAD").is_file() {
                ahead.extend(["modules", "worktrees"].map(|name| folder.join(name)));
                found.push(folder);
            } else {
                let entries = folder.read_dir().into_iter().flatten().flatten();
                ahead.extend(
                    entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|e| e.path()),
                );
            }
        }
        found
    }
}

pub fn read(path: &Path) -> Option<String> {
    let path = resolve(path).path;
    let file = Folder::open(path.parent()?).ok()?.read(path.file_name()?).ok()?;
    Some(String::from_utf8_lossy(&text::read_bytes(file, text::SETTINGS_LIMIT).ok()?).into())
}

/// The files that a config makes git read as well.
pub fn included(config: &Path, user: &Path) -> Vec<PathBuf> {
    let text = read(config).unwrap_or_default();
    let keys = ["include.path", "includeif.path", "core.excludesfile", "core.attributesfile", "commit.template"];
    let named = settings(&text).filter(|line| keys.contains(&&*line.key));
    named.map(|line| config.parent().unwrap_or(config).join(expand(line.value.as_ref(), user))).collect()
}

/// A line of a git config.
pub struct Setting<'a> {
    /// `section.name` in lower case, without the subsection. It is empty for a line that sets nothing,
    /// and `?` for one in a form that git itself never writes.
    pub key: String,
    pub value: &'a str,
    pub line: &'a str,
}

pub fn settings(config: &str) -> impl Iterator<Item = Setting<'_>> {
    let mut section = String::new();
    config.lines().map(move |line| {
        let bare = line.trim();
        let (name, value) = bare.split_once('=').unwrap_or((bare, ""));
        let header =
            bare.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).filter(|inside| !inside.contains(']'));
        let key = if bare.is_empty() || bare.starts_with(['#', ';']) {
            String::new()
        } else if bare.contains(['\\', '\r']) {
            "?".into()
        } else if let Some(header) = header {
            section = header.split([' ', '\t']).next().unwrap_or_default().to_lowercase();
            String::new()
        } else if name.trim().bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
            format!("{section}.{}", name.trim().to_lowercase())
        } else {
            "?".into()
        };
        Setting { key, value: value.trim().trim_matches('"'), line }
    })
}
