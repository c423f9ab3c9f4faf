//! The running account in `output.txt`, which is also the progress on standard error.

use std::path::Path;

use super::conversation::Call;
use super::event::{Ended, Event, MessageKind, Purpose, Record, Rewrite, Wait};
use super::jobs::Batch;
use crate::error::Result;
use crate::journal::Reader;
use crate::text::{one_line, printable};

pub const ROUND_END: &str = "[ROUND END]\n";
const BRIEF: usize = 200;

/// An event's lines, or nothing for one that a person need not see.
pub fn lines(event: &Event, verbose: bool) -> Option<String> {
    let text = match event {
        Event::Created(origin) => format!("task {}: {}", origin.id, one_line(&origin.input, BRIEF)),
        Event::Message(message) if message.kind == MessageKind::Correction => {
            format!("! {}", one_line(&message.text, BRIEF))
        }
        Event::Message(message) => format!("> {}", one_line(&message.text, BRIEF)),
        Event::Notice { text } => format!("! {text}"),
        Event::ModelReplied { purpose: Purpose::Turn, reply, .. } if !reply.calls.is_empty() => {
            reply.text.trim().into()
        }
        Event::ModelFailed { error, .. } => format!("! {}", one_line(error, 2 * BRIEF)),
        Event::ToolRequested(call) => describe(call),
        Event::ToolDenied { call, reason } => format!("{}\n  denied: {reason}", describe(call)),
        Event::ToolFinished(outcome) if verbose => outcome.text.trim_end().into(),
        Event::ToolFinished(outcome) if outcome.ended != Ended::Ok => {
            format!("  {}", one_line(outcome.text.lines().last().unwrap_or_default(), BRIEF))
        }
        Event::ScriptAnswered { call, .. } if call.name == "eva.log" => call.arguments.as_str()?.into(),
        Event::ChildEnded { dir, status } => {
            let detail = status
                .error
                .as_ref()
                .or(status.question.as_ref())
                .map(|detail| format!(": {}", one_line(detail, BRIEF)));
            format!("  {} is {}{}", dir.file_name()?.display(), status.state, detail.unwrap_or_default())
        }
        Event::ChildRefused { dir, error } => {
            format!("  {} did not start: {}", dir.file_name()?.display(), one_line(error, BRIEF))
        }
        Event::JobsSubmitted(Batch { name, jobs, .. }) => format!(
            "  {} tasks go to Slurm, in {} jobs named eva-{name}",
            jobs.iter().map(Vec::len).sum::<usize>(),
            jobs.len()
        ),
        Event::Remembered { id, proposed: true } => format!("  proposed; `eva approve {id}` makes it a fact"),
        Event::CheckRequested { command } => format!("- check: {}", one_line(command, BRIEF)),
        Event::Verified { passed: true, evidence } if !evidence.is_empty() => "  the checks passed".into(),
        Event::ApprovalRequested { subject, .. } => {
            format!("? needs approval to {}", one_line(&subject.to_string(), 10 * BRIEF))
        }
        Event::ApprovalDecided { approved, .. } => format!("> {}", if *approved { "approved" } else { "denied" }),
        Event::ContextRewritten(Rewrite::Summary { .. }) => {
            "! earlier steps were summarised to fit the model's window".into()
        }
        Event::Done { result } => result.trim_end().into(),
        Event::Waiting(Wait::Question(question)) => format!("? {question}"),
        Event::Waiting(Wait::Approval(id)) => format!("waiting for `eva approve {id}` or `eva deny {id}`"),
        Event::Failed { error } => format!("failed: {error}"),
        Event::OverBudget { error } => format!("over budget: {error}"),
        Event::Unverified { error } => format!("unverified: {error}"),
        Event::Stopped { error } => format!("stopped: {error}"),
        _ => return None,
    };
    // Not even a search for the marker as a substring may find one that eva did not write.
    let mut lines = printable(&text).replace(ROUND_END.trim_end(), "[ROUND-END]");
    lines.extend((!text.is_empty()).then_some('\n'));
    lines.extend(matches!(event, Event::Done { .. } | Event::Waiting(Wait::Question(_))).then_some(ROUND_END));
    Some(lines).filter(|lines| !lines.is_empty())
}

/// Any event on one line.
pub fn gist(event: &Event) -> String {
    let text = match event {
        Event::Created(origin) => origin.input.clone(),
        Event::Started(settings) => {
            let policies: Vec<_> = settings.chain().0.into_iter().map(|policy| policy.name).collect();
            format!("under the policy {}", policies.join(" and "))
        }
        Event::ModelRequested { model, .. } => model.clone(),
        Event::SandboxStarted { level } => format!("{level:?}").to_lowercase(),
        Event::ModelReplied { reply, usage, .. } => {
            format!("{} tokens in, {} out, ${:.4}  {}", usage.input_tokens, usage.output_tokens, usage.usd, reply.text)
        }
        Event::ToolFinished(outcome) if outcome.ended == Ended::Ok => outcome.text.clone(),
        Event::ChildStarted { dir, id } => format!("{} is {id}", dir.file_name().unwrap_or_default().display()),
        Event::ContextOpened { system, pack } => format!("a prompt of {} bytes {}", system.len(), pack.join(" ")),
        Event::Verified { evidence, .. } => {
            let verdicts =
                evidence.iter().map(|one| format!("{} {}", one.check, if one.passed { "passed" } else { "failed" }));
            Some(verdicts.collect::<Vec<_>>().join("; ")).filter(|all| !all.is_empty()).unwrap_or("no checks".into())
        }
        event => match lines(event, false) {
            Some(lines) => lines.trim_end_matches(ROUND_END).trim_start_matches(['-', '!', '>', '?', ' ']).into(),
            None => serde_json::json!(event)["payload"].to_string(),
        },
    };
    printable(&one_line(text.trim(), BRIEF)).into()
}

fn describe(call: &Call) -> String {
    if let Some(tasks) = call.arguments["tasks"].as_array() {
        return format!("- {} ({})", one_line(&call.name, 40), tasks.len());
    }
    let main = ["command", "path", "url", "question", "text", "name"]
        .iter()
        .find_map(|key| call.arguments.get(key))
        .unwrap_or(&call.arguments);
    format!("- {}: {}", one_line(&call.name, 40), one_line(&crate::text::of_value(main), BRIEF))
}

/// The whole account, for when the file has been lost or changed.
pub fn rebuild(journal: &Path) -> Result<String> {
    let (mut reader, mut account, mut verbose) = (Reader::open(journal)?, String::new(), false);
    while let Some(Record { event, .. }) = reader.next()? {
        if let Event::Started(settings) = &event {
            verbose = settings.verbose;
        }
        account.extend(lines(&event, verbose));
    }
    Ok(account)
}
