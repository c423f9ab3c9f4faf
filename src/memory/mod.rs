//! What agents can look up: facts, notes, documents, past tasks and skills, all through one search.

pub mod facts;
pub mod index;
pub mod knowledge;
pub mod links;
mod log;
pub mod past;
pub mod rack;
pub mod rules;
pub mod search;
pub mod skills;
mod split;
mod syntax;
mod wording;
pub mod words;

use std::path::{Path, PathBuf};

use crate::home::Home;
use crate::sandbox::git::Repository;

pub use log::is_empty;

/// The folders and worktrees of one repository share their facts. Elsewhere a workspace is a project by itself.
pub fn project_of(workspace: &Path, home: &Home) -> PathBuf {
    Repository::around(workspace, &home.user).map_or(workspace.into(), |Repository { top, common }| {
        common.parent().filter(|_| common.ends_with(".git")).map_or(top, Into::into)
    })
}
