//! `eva diff` and `eva undo`.

use std::path::{Path, PathBuf};

use serde_json::json;

use super::output::{self, Format, say};
use crate::error::{At, Error, Result};
use crate::folder::{absolute, without_dots};
use crate::home::Home;
use crate::store::Store;
use crate::store::diff::{self, Patch};
use crate::task::changes::{Changes, undo};
use crate::task::index;
use crate::task::state::State;

#[derive(clap::Args)]
pub struct Undo {
    /// A task's directory or id
    task: PathBuf,
    /// Only these files and folders
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Diff {
    #[command(flatten)]
    chosen: Undo,
    /// A line for each file, in place of the patch
    #[arg(long, conflicts_with = "json")]
    stat: bool,
}

impl Undo {
    /// The task, and the paths from its workspace. Outside that, relative ones start there.
    fn find(&self, home: &Home) -> Result<(State, Vec<PathBuf>)> {
        let state = index::observe(home, &index::find(home, &self.task)?)?;
        let workspace = &state.origin.workspace;
        let here = crate::folder::here().ok().filter(|here| here.starts_with(workspace)).unwrap_or(workspace.clone());
        let inner = |path: &PathBuf| {
            let (named, real) = (without_dots(&here.join(path)), absolute(&here.join(path)).input_at(path)?);
            let inner = named.strip_prefix(workspace).or(real.strip_prefix(workspace)).map(Path::to_owned);
            inner.map_err(|_| {
                Error::usage(format!("{} is outside the workspace {}", path.display(), workspace.display()))
            })
        };
        let paths = self.paths.iter().map(inner).collect::<Result<_>>()?;
        Ok((state, paths))
    }
}

pub fn diff(home: &Home, Diff { chosen, stat }: Diff) -> Result<u8> {
    let ((state, only), store) = (chosen.find(home)?, Store::open(home)?);
    let Changes { before, after, doubts } = Changes::of(home, &store, &state)?;
    let mut changes = before.changes(&after);
    changes.retain(|change| only.is_empty() || only.iter().any(|path| change.path.starts_with(path)));
    let mut patches = diff::patches(&store, changes).peekable();
    patches.peek().is_none().then(|| say("no recorded file has changed; what git ignores is not recorded"));
    doubts.notes().iter().for_each(say);
    if stat || chosen.format.json {
        let line =
            |Patch { path, change, added, removed, .. }: &Patch| format!("{change:8} {path}  +{added} -{removed}");
        output::rows(chosen.format.json, patches, line)?;
    } else if output::has_colour() {
        let painted = |line: &str| {
            let style = match diff::kind_of(line) {
                "added" => output::GOOD,
                "removed" => output::BAD,
                "head" => output::NOTABLE,
                _ => Default::default(),
            };
            output::paint(style, line) + "\n"
        };
        patches.all(|one| output::show(one.patch.lines().map(painted).collect::<String>()));
    } else {
        output::print(patches.map(|one| one.patch))?;
    }
    Ok(0)
}

pub fn undo(home: &Home, chosen: Undo) -> Result<u8> {
    let (state, only) = chosen.find(home)?;
    let undo::Undone { files, kept, notes } = undo::undo(home, &state.origin.id, &only)?;
    files.is_empty().then(|| say("there is nothing to undo"));
    let rows = files.iter().map(|(path, action)| json!({"path": path.to_string_lossy(), "action": action}));
    let line = |row: &serde_json::Value| ["action", "path"].map(|key| row[key].as_str().unwrap_or_default()).join(" ");
    output::rows(chosen.format.json, rows, line)?;
    notes.iter().for_each(say);
    kept.iter().for_each(|kept| say(format_args!("the task's versions are kept in {}", kept.display())));
    Ok(0)
}
