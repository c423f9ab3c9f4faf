//! Finds the files of triggers and checks their settings, without running any.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use super::{Aim, Options, notice};
use crate::error::{At, Error, Result};
use crate::folder::entries;
use crate::home::Home;

/// Editors keep their drafts and locks under names that start with a dot or a `#`.
pub(super) fn is_trigger_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    !name.starts_with(['.', '#', '~'])
        && [".lua", ".luau", ".json"].iter().any(|ending| name.ends_with(ending))
        && !name.ends_with(".d.luau")
}

/// The triggers that these files and folders amount to.
pub fn list(paths: &[PathBuf]) -> BTreeSet<PathBuf> {
    let inside = paths.iter().flat_map(|path| entries(path)).filter(|file| is_trigger_file(file));
    paths.iter().cloned().chain(inside).filter(|file| file.is_file()).collect()
}

/// Refuses flags and settings that would fail every task, and gives the warnings on the rest.
pub fn check(home: &Home, options: &Options) -> Result<Vec<String>> {
    let (flags, mut warnings) = (&options.launch, Vec::new());
    options.paths.iter().try_for_each(|path| path.metadata().input_at(path).map(drop))?;
    if let Some(workspace) = flags.workspace.as_ref().filter(|workspace| !workspace.is_dir()) {
        return Err(Error::usage(format!("the workspace {} is not a folder", workspace.display())));
    }
    flags
        .policy
        .iter()
        .try_for_each(|name| crate::gate::Policy::load(name, &flags.cwd, &flags.cwd, home, &|_| true).map(drop))?;
    flags.agent.iter().try_for_each(|name| crate::script::source::load(name, &flags.cwd, &|_| true).map(drop))?;
    flags.schema.iter().try_for_each(|schema| crate::agent::compile_schema(schema).map(drop))?;
    let model = crate::model::catalog::choose(home, flags.model.as_deref(), None);
    match model.and_then(|id| crate::model::catalog::find(home, &id)) {
        Err(error) if flags.model.is_some() => return Err(error),
        Err(error) if options.aim == Aim::Watch && flags.agent.is_none() => {
            warnings.push(format!("tasks that need a model will fail: {error}"))
        }
        Ok(model) if flags.budget.usd.is_some() => model.need_price()?,
        _ => {}
    }
    if options.aim == Aim::Watch {
        home.config
            .notify
            .iter()
            .try_for_each(|to| notice::is_capability(home, to).map(drop))
            .input_at("`notify` in config.toml")?;
    }
    if options.aim == Aim::Watch && flags.workspace.is_none() && !crate::task::is_safe_workspace(&flags.cwd, home) {
        let cure = "--workspace or WORKSPACE names one, as a script that watches files needs";
        warnings.push(format!(
            "each task works in a folder of its own, as {} is not safe to hand over; {cure}",
            flags.cwd.display()
        ));
    }
    Ok(warnings)
}
