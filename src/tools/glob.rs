//! `eva.glob`: the files that match a pattern. Only scripts have it; a model has `shell`.

use serde::Deserialize;
use serde_json::json;

use super::{Invocation, ToolResult, failed_on};
use crate::gate::ReadFile;
use crate::pattern::Pattern;
use crate::sandbox::Access;

#[derive(Deserialize)]
struct Arguments {
    pattern: String,
}

pub(super) async fn run(invocation: &Invocation<'_>) -> ToolResult {
    let Arguments { pattern } = invocation.arguments()?;
    let pattern = Pattern::new(&pattern).map_err(failed_on(&pattern))?;
    let permit = invocation.admit(|| ReadFile(pattern.base.clone()))?;
    let visible = |entry: &walkdir::DirEntry| {
        pattern.shows(entry.file_name())
            && invocation.gate().access(entry.path()).is_ok_and(|access| access > Access::None)
    };
    let walk = walkdir::WalkDir::new(permit.path()).min_depth(1).max_depth(pattern.depth);
    let matching = |entry: walkdir::DirEntry| {
        let inner = entry.path().strip_prefix(permit.path()).ok().filter(|inner| pattern.matches(inner))?;
        Some(pattern.base.join(inner).to_string_lossy().into_owned())
    };
    let mut paths = Vec::new();
    for entry in walk.into_iter().filter_entry(visible).flatten() {
        paths.extend(matching(entry));
        // A long walk must hold up neither a stop nor another trigger.
        tokio::task::coop::consume_budget().await;
    }
    paths.sort();
    Ok(json!(paths).to_string().into())
}
