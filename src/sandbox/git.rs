//! Where git keeps a workspace's data, and which of those files make it run programs.
//!
//! git itself is never run to find out: an agent may have written what it would read.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::folder::{open_file, resolve};
use crate::home::{Home, expand};
use crate::text;

/// The entries of a git directory that choose what git runs, or which directory it obeys.
pub const SENSITIVE: [&str; 4] = ["hooks", "config", "config.worktree", "commondir"];

/// What `git init`, `clone` and everyday commands write, none of which names a program.
const HARMLESS: &str = "core.repositoryformatversion core.filemode core.bare core.logallrefupdates core.ignorecase \
    core.symlinks core.precomposeunicode core.autocrlf core.eol core.sparsecheckout core.sparsecheckoutcone \
    core.worktree extensions. user.name user.email remote.url remote.fetch remote.pushurl remote.promisor remote.mirror \
    remote.partialclonefilter remote.tagopt branch.remote branch.merge branch.rebase branch.vscode-merge-base color. \
    advice. index. submodule.url submodule.active init.defaultbranch pull.rebase pull.ff push.default commit.gpgsign \
    tag.gpgsign gc.auto lfs.repositoryformatversion";

pub struct Repository {
    /// The top of the checkout, at or above the workspace.
    pub top: PathBuf,
    /// The git directory that holds objects, refs and any worktrees' own directories.
    pub common: PathBuf,
}

impl Repository {
    /// The checkout around a workspace.
    pub fn around(workspace: &Path, user: &Path) -> Option<Self> {
        // git passes over an empty `.git`, which other tools leave behind.
        let is_top = |folder: &&Path| folder.join(".git").is_file() || folder.join(".git/HEAD").exists();
        let top = super::project::enclosing(workspace, user).find(is_top)?;
        let marker = top.join(".git");
        let own = directory_of(&marker);
        // An agent may have written a pointer, so one that leads out counts only when the other side agrees.
        let points_back = |to: &str, expected: &Path| resolve(&own.join(to.trim())).path == expected;
        let common = if own == marker || (own.starts_with(top) && own != top && own.join("objects").is_dir()) {
            own
        } else if read(&own.join("gitdir")).is_some_and(|to| points_back(&to, &marker)) {
            let common = own.parent().filter(|worktrees| worktrees.ends_with("worktrees"))?.parent()?;
            Some(common.to_owned()).filter(|common| common.join("objects").is_dir() && common != top)?
        } else {
            let config = read(&own.join("config")).filter(|_| !own.starts_with(top))?;
            let submodule = settings(&config).any(|line| line.key == "core.worktree" && points_back(line.value, top));
            submodule.then_some(own)?
        };
        Some(Self { top: top.into(), common })
    }

    /// What git would later run or obey, whether or not it exists yet.
    pub fn protected(&self, global: &Named, user: &Path) -> Vec<PathBuf> {
        let marker = Some(self.top.join(".git")).filter(|marker| *marker != self.common);
        let (mut paths, directories) = (Vec::from_iter(marker), self.directories());
        paths.extend(directories.iter().flat_map(|directory| SENSITIVE.map(|name| directory.join(name))));
        let named = Named::by(directories.iter().map(|directory| directory.join("config")).collect(), user);
        let chosen = named.hooks.iter().chain(&global.hooks).map(|hooks| self.top.join(hooks));
        for folder in chosen.chain(directories.iter().map(|directory| directory.join("hooks"))) {
            // A hook is often a link to a script in the checkout.
            let hooks = folder.read_dir().into_iter().flatten().flatten().map(|hook| hook.path());
            paths.extend(hooks.filter(|hook| hook.is_symlink()));
            // husky points git at `.husky/_`, whose stubs run the scripts one level up.
            let whole = folder.parent().filter(|_| folder.ends_with("_")).unwrap_or(&folder);
            paths.extend(Some(whole.to_owned()).filter(|whole| *whole != self.top));
        }
        paths.extend(named.configs);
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
    let file = open_file(&resolve(path).path).ok()?;
    Some(String::from_utf8_lossy(&text::read_bytes(file, text::SETTINGS_LIMIT).ok()?).into())
}

/// Whether writing this file could tell git what to run, or make a folder with such a file into a git directory.
pub fn is_obeyed(path: &Path) -> bool {
    let is_named = |path: &Path, name: &str| path.file_name().is_some_and(|own| own.eq_ignore_ascii_case(name));
    let in_directory = |entry: &Path| {
        entry.with_file_name("HEAD").is_file() || entry.parent().is_some_and(|folder| is_named(folder, ".git"))
    };
    is_named(path, ".git")
        || path.ancestors().any(|entry| SENSITIVE.iter().any(|name| is_named(entry, name)) && in_directory(entry))
        || (is_named(path, "HEAD") && !path.exists() && SENSITIVE.iter().any(|name| path.with_file_name(name).exists()))
}

/// Where a checkout's `.git` leads, whether it is a folder, a link or a pointer file.
pub fn directory_of(marker: &Path) -> PathBuf {
    let pointer =
        read(marker).and_then(|text| Some(marker.with_file_name("").join(text.strip_prefix("gitdir:")?.trim())));
    resolve(pointer.as_deref().unwrap_or(marker)).path
}

/// The paths that some configs name.
#[derive(Default)]
pub struct Named {
    /// The configs themselves, and all that they include.
    pub configs: Vec<PathBuf>,
    pub data: Vec<PathBuf>,
    /// A relative one starts at the top of each checkout.
    pub hooks: Vec<PathBuf>,
}

impl Named {
    pub fn by(mut ahead: Vec<PathBuf>, user: &Path) -> Self {
        let (mut named, most) = (Self::default(), ahead.len() + 100);
        while let Some(config) = ahead.pop().filter(|_| named.configs.len() < most) {
            for Setting { key, value, .. } in settings(&read(&config).unwrap_or_default()) {
                let path = expand(value.as_ref(), user);
                match &*key {
                    "include.path" | "includeif.path" => ahead.push(config.with_file_name("").join(path)),
                    "core.excludesfile" | "core.attributesfile" | "commit.template" => named.data.push(path),
                    "core.hookspath" => named.hooks.push(path),
                    _ => {}
                }
            }
            named.configs.push(config);
        }
        named
    }

    /// The user's own configuration.
    pub fn global(home: &Home) -> Self {
        let folder = home.env.get("XDG_CONFIG_HOME").map_or(home.user.join(".config"), PathBuf::from).join("git");
        let mut named = Self::by(vec![home.user.join(".gitconfig"), folder.join("config")], &home.user);
        named.data.extend(["ignore", "attributes"].map(|name| folder.join(name)));
        named
    }
}

/// A config without the settings that could name a program, apart from those that it had `before`.
/// `None` when it has none.
pub fn disarm(config: &str, before: &str) -> Option<String> {
    let had: BTreeSet<_> = settings(before).map(|line| (line.key, line.line)).collect();
    let harmless = |line: &Setting| {
        let is_usual = |usual: &str| line.key == usual || (usual.ends_with('.') && line.key.starts_with(usual));
        line.key.is_empty() || HARMLESS.split_whitespace().any(is_usual) || had.contains(&(line.key.clone(), line.line))
    };
    // Once a line is in doubt, so is the section that the following ones belong to.
    let readable = settings(config).take_while(|line| line.key != "?" || harmless(line));
    let kept = || readable.filter(harmless).flat_map(|line| [line.line, "\n"]).collect();
    (!settings(config).all(|line| harmless(&line))).then(kept)
}

/// A line of a git config.
struct Setting<'a> {
    /// `section.name` in lower case, without the subsection. It is empty for a line that sets nothing,
    /// and `?` for one in a form that git itself never writes.
    key: String,
    value: &'a str,
    line: &'a str,
}

fn settings(config: &str) -> impl Iterator<Item = Setting<'_>> {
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
