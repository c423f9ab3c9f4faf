//! `ask`: parks the task until its caller answers, or a person grants what it needs.

use std::path::Path;

use serde::Deserialize;
use serde_json::json;

use super::{Invocation, ToolError, ToolResult, parameters};
use crate::gate::{Grant, Internal};
use crate::model::ToolSpec;
use crate::task::event::{Halt, Subject, Wait};
use crate::task::mail;
use crate::task::spec::one_or_more;

pub fn spec() -> ToolSpec {
    ToolSpec {
        name: "ask",
        description: "Pause until the caller answers, which may take days. For when you cannot go on. grant: paths (prefix read: if that is enough) or hosts you need.",
        parameters: parameters(json!({"question": "string", "grant?": {"type": "array", "items": {"type": "string"}}})),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    question: String,
    #[serde(default, deserialize_with = "one_or_more")]
    grant: Vec<String>,
    /// For scripts: takes a person's approval in place of a reply.
    #[serde(default)]
    approval: bool,
}

pub(super) fn run(invocation: &Invocation) -> ToolResult {
    let (Arguments { question, grant, approval }, task) = (invocation.arguments()?, invocation.task);
    if question.trim().is_empty() {
        return Err(ToolError::Failed("the question is empty".into()));
    }
    let grants = grant.iter().map(|text| parse_grant(invocation, text.trim())).collect::<Result<Vec<_>, _>>()?;
    invocation.admit(|| Internal)?;
    if grants.is_empty() && !approval {
        let (answer, asked) = (task.state().answer.clone(), task.state().wait.is_some());
        let early = || mail::reply_arrival(&task.dir.borrow(), &task.home, &task.origin.id) == mail::Arrival::Ready;
        if answer.is_none() && !asked && task.origin.script.is_none() && !task.may_be_forged() && early() {
            mail::collect(task, mail::Replies::Steer)?;
            return Ok("The caller has not seen your question, but wrote the message below. Ask again if that does not settle it.".to_owned().into());
        }
        return Ok(answer.ok_or(Halt::Waiting(Wait::Question(question)))?.into());
    }
    if !task.approval(Subject::Grant { question, grants: grants.clone() })? {
        return Err(ToolError::Denied(
            "a person refused it. Do without it, or use `ask` to say that you cannot.".into(),
        ));
    }
    if grants.is_empty() {
        return Ok("Approved.".to_owned().into());
    }
    task.gate.grant(&grants);
    Ok(format!("Approved. You may now {}.", grants.iter().map(Grant::to_string).collect::<Vec<_>>().join(", ")).into())
}

/// A grant never goes past a `deny`, so nobody is asked for one that could not work.
fn parse_grant(invocation: &Invocation, text: &str) -> Result<Grant, ToolError> {
    let (gate, read_only) = (&invocation.task.gate, text.strip_prefix("read:"));
    let named = read_only.or(text.strip_prefix("write:")).unwrap_or(text).trim();
    if named == text && !text.starts_with(['/', '~', '.']) {
        gate.chain().consult("fetch")?;
        let host = text.split_once("://").map_or(text, |(_, rest)| rest.split('/').next().unwrap_or(rest));
        return host
            .to_owned()
            .try_into()
            .map(Grant::Host)
            .map_err(|error| ToolError::Failed(format!("{error}. A path starts with /, ~ or ./")));
    }
    gate.chain().consult("read")?;
    let path = gate.grantable(Path::new(named))?;
    Ok(if read_only.is_some() || !gate.chain().writes_anywhere() { Grant::Read(path) } else { Grant::Write(path) })
}
