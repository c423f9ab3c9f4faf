//! `write`: a whole file, all or nothing.

use std::path::PathBuf;

use serde::Deserialize;
use serde_json::json;

use super::{Invocation, ToolError, ToolResult, failed_on, parameters};
use crate::gate::WriteFile;
use crate::model::ToolSpec;
use crate::text::optional;

pub fn spec() -> ToolSpec {
    ToolSpec {
        name: "write",
        description: "Create or replace a file, making its folders.",
        parameters: parameters(json!({"path": "string", "content": "string"})),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    path: PathBuf,
    content: String,
}

pub(super) fn run(invocation: &Invocation) -> ToolResult {
    let Arguments { path, content } = invocation.arguments()?;
    refuse_masks(invocation, &content)?;
    let permit = invocation.admit(|| WriteFile(path.clone()))?;
    let write = || {
        let existing = optional(permit.open())?.map(|file| file.metadata()).transpose()?;
        permit.replace(content.as_bytes(), existing.as_ref())
    };
    write().map_err(failed_on(path.display()))?;
    // Commands may know a private temporary file only by its real path.
    let shown = if path.starts_with("/tmp") { permit.path() } else { &path };
    Ok(format!("Wrote {} bytes to {}.", content.len(), shown.display()).into())
}

/// Writing back a file that was read with a key masked would destroy the key.
pub(super) fn refuse_masks(invocation: &Invocation, text: &str) -> Result<(), ToolError> {
    invocation.task.secrets.mask_in(text).map_or(Ok(()), |mask| {
        Err(ToolError::Failed(format!(
            "nothing was written: {mask} only stands in for a secret. Use `edit` on the text around it."
        )))
    })
}
