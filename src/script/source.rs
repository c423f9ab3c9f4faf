//! Finds a script and the modules that it requires, so that a task can pin them all at its start.

use std::path::{Path, PathBuf};

use crate::error::{At, Error, Result};
use crate::folder::{MayRead, read_named, resolve};
use crate::task::settings::Script;

const BUILT_IN: [(&str, &str); 2] =
    [("map", include_str!("../../lua/map.luau")), ("plan", include_str!("../../lua/plan.luau"))];

fn built_in(name: &str) -> Option<String> {
    BUILT_IN.iter().find(|(built_in, _)| *built_in == name).map(|(_, source)| (*source).into())
}

/// Loads a built-in by its name, or a file from `base`, and checks that it compiles.
pub fn load(name: &str, base: &Path, may_read: MayRead) -> Result<Script> {
    let read = |file: &Path| read_named(file, may_read);
    let mut script = match built_in(name) {
        Some(source) => Script { name: name.into(), source, ..Script::default() },
        None => {
            let file = resolve(&base.join(name)).path;
            let source =
                read(&file)?.ok_or_else(|| Error::usage(format!("the agent {} does not exist", file.display())))?;
            Script { name: file.to_string_lossy().into(), source, files: vec![file], ..Script::default() }
        }
    };
    compile(&script.source).input_at(&script.name)?;
    let folder = script.files.first().and_then(|file| file.parent()).map(Path::to_owned);
    let mut ahead = required(&script.source);
    while let Some(name) = ahead.pop() {
        if script.modules.contains_key(&name) {
            continue;
        }
        let stem = name.trim_start_matches("./");
        let siblings = folder
            .iter()
            .filter(|_| !stem.contains('/'))
            .flat_map(|folder| ["lua", "luau"].map(|ending| folder.join(format!("{stem}.{ending}"))));
        let sibling: Option<PathBuf> = siblings.into_iter().find(|file| file.exists());
        // A name that is not found may be in a comment. If it is not, `require` says so.
        let Some(source) = sibling.as_deref().map_or(Ok(None), read)? else { continue };
        compile(&source).input_at(sibling.as_deref().unwrap_or(stem.as_ref()))?;
        ahead.extend(required(&source));
        script.files.extend(sibling);
        script.modules.insert(name, source);
    }
    Ok(script)
}

fn compile(source: &str) -> Result<(), String> {
    mlua::chunk::Compiler::new()
        .compile(source)
        .map(drop)
        .map_err(|error| error.to_string().replacen("syntax error: ", "line ", 1))
}

fn required(source: &str) -> Vec<String> {
    let quoted = |after: &str| {
        let rest = after.trim_start_matches([' ', '(']).strip_prefix(['"', '\''])?;
        Some(rest.split(['"', '\'']).next()?.to_owned())
    };
    source.split("require").skip(1).filter_map(quoted).collect()
}
