//! What cargo, npm and Python's tools need above a workspace that is only a part of a project.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::git;

/// Tools look for these in every folder above them, and give up if they find one that they cannot read.
const SOUGHT: &str = "Cargo.toml .cargo/config.toml rust-toolchain.toml rust-toolchain package.json pyproject.toml \
    setup.cfg tox.ini pytest.ini conftest.py .python-version .editorconfig";
/// A kind of project that has members: its manifest, what marks the root's, and what a member writes there.
const KINDS: [(&str, &str, [&str; 2]); 2] = [
    ("Cargo.toml", "[workspace", ["target", CARGO_LOCK]),
    ("package.json", "\"workspaces\"", ["node_modules", "package-lock.json"]),
];
const CARGO_LOCK: &str = "Cargo.lock";

/// The workspace and the folders above it that can be its project's. The user's home cannot, nor can a
/// folder such as /tmp, where anybody could leave a project's mark and so open all that is in it.
pub fn enclosing<'a>(workspace: &'a Path, user: &'a Path) -> impl Iterator<Item = &'a Path> {
    let shared =
        move |folder: &Path| folder != workspace && folder.metadata().map_or(true, |found| found.mode() & 0o002 != 0);
    workspace.ancestors().take_while(move |folder| !user.starts_with(folder) && !shared(folder))
}

#[derive(Default)]
pub struct Surroundings {
    /// The roots of the projects of which the workspace is a member.
    pub roots: Vec<PathBuf>,
    pub files: Vec<PathBuf>,
    pub built: Vec<PathBuf>,
}

impl Surroundings {
    pub fn of(workspace: &Path, user: &Path) -> Self {
        let above = || enclosing(workspace, user).skip(1);
        let sought = above().flat_map(|folder| SOUGHT.split_whitespace().map(|name| folder.join(name)));
        let mut found = Self {
            files: sought.filter(|file| file.symlink_metadata().is_ok_and(|found| found.is_file())).collect(),
            ..Self::default()
        };
        for (manifest, mark, built) in KINDS.into_iter().filter(|(manifest, ..)| workspace.join(manifest).exists()) {
            let is_root = |folder: &&Path| git::read(&folder.join(manifest)).is_some_and(|text| text.contains(mark));
            if let Some(root) = above().find(is_root).filter(|_| !is_root(&workspace)) {
                found.roots.push(root.into());
                found.built.extend(built.map(|name| root.join(name)));
            }
        }
        found
    }
}

/// Makes a writable path that is missing, as only what exists can be mounted or given a rule.
/// A name with an extension is taken for a file, which is left to the `write` tool.
pub fn make(path: &Path) -> std::io::Result<()> {
    use crate::folder::Folder;
    match path.parent() {
        Some(folder) if path.ends_with(CARGO_LOCK) => {
            Folder::open(folder)?.replace(CARGO_LOCK, b"version = 3\n", None).map(drop)
        }
        _ if path.extension().is_none() && !path.starts_with("/dev") => Folder::create(path).map(drop),
        _ => Ok(()),
    }
}
