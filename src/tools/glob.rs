//! `eva.glob`: the files that match a pattern. Only scripts have it; a model has `shell`.

use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::json;

use super::{Invocation, ToolResult, failed_on};
use crate::gate::ReadFile;
use crate::sandbox::Access;

#[derive(Deserialize)]
struct Arguments {
    pattern: String,
}

/// As in a shell, a wildcard matches no name that starts with a dot.
pub(super) fn run(invocation: &Invocation) -> ToolResult {
    let Arguments { pattern } = invocation.arguments()?;
    let is_plain = |name: &&std::ffi::OsStr| !name.to_string_lossy().contains(['*', '?', '[', '{']);
    let names: Vec<_> = Path::new(&pattern).iter().collect();
    let (base, rest) =
        names.split_at(names.iter().take(names.len().saturating_sub(1)).copied().take_while(is_plain).count());
    let (base, wild) = (PathBuf::from_iter(base), PathBuf::from_iter(rest).to_string_lossy().into_owned());
    let matcher = globset::GlobBuilder::new(&wild)
        .literal_separator(true)
        .build()
        .map_err(failed_on(&pattern))?
        .compile_matcher();
    let permit = invocation.admit(|| ReadFile(base.clone()))?;

    let dots = wild.starts_with('.') || wild.contains("/.");
    let walk = walkdir::WalkDir::new(permit.path()).min_depth(1).max_depth(if wild.contains("**") {
        usize::MAX
    } else {
        rest.len()
    });
    let visible = |entry: &walkdir::DirEntry| {
        (dots || !entry.file_name().as_encoded_bytes().starts_with(b"."))
            && invocation.task.gate.access(entry.path()).is_ok_and(|access| access > Access::None)
    };
    let entries = walk.into_iter().filter_entry(visible).flatten();
    let matching = |entry: walkdir::DirEntry| {
        let inner = entry.path().strip_prefix(permit.path()).ok().filter(|inner| matcher.is_match(inner))?;
        Some(base.join(inner).to_string_lossy().into_owned())
    };
    let mut paths: Vec<_> = entries.filter_map(matching).collect();
    paths.sort();
    Ok(json!(paths).to_string().into())
}
