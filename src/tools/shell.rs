//! `shell`: a command in the task's sandbox.

use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use serde_json::json;

use super::{Caller, Invocation, ToolError, ToolResult, failed_on, parameters};
use crate::gate::{Permit, Run};
use crate::model::ToolSpec;
use crate::sandbox::{Capture, Command, Finished, Level};
use crate::task::Task;
use crate::text;
use crate::units::Span;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// Linux passes no longer argument to a program.
const MOST_COMMAND_BYTES: usize = 100_000;
const NO_NETWORK: [&str; 10] = [
    "(from versions: none)",
    "Could not resolve",
    "Couldn't resolve",
    "failure in name resolution",
    "Name or service not known",
    "Network is unreachable",
    "EAI_AGAIN",
    "ENOTFOUND",
    "Couldn't connect to server",
    "Failed to establish a new connection",
];
const MISSING: &str = "No such file or directory";
const REFUSED: [&str; 5] = ["Read-only file system", "Permission denied", "Device or resource busy", "EROFS", "EACCES"];

pub fn spec() -> ToolSpec {
    ToolSpec {
        name: "shell",
        description: "Run a bash command, starting in the workspace. No stdin or terminal. Background processes live on between calls. timeout: seconds, default 300.",
        parameters: parameters(json!({"command": "string", "timeout?": "number"})),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    command: Line,
    timeout: Option<Span>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string")]
enum Line {
    Bash(String),
    Words(Vec<String>),
}

pub fn bash(script: &str) -> Vec<String> {
    vec!["bash".into(), "-c".into(), script.into()]
}

pub(super) async fn run(invocation: &Invocation<'_>) -> ToolResult {
    let Arguments { command, timeout } = invocation.arguments()?;
    let argv = match command {
        Line::Bash(script) => bash(&script),
        Line::Words(words) => words,
    };
    if argv.is_empty() || argv.iter().map(String::len).sum::<usize>() > MOST_COMMAND_BYTES {
        return Err(ToolError::Failed(format!(
            "a command must have 1 to {MOST_COMMAND_BYTES} bytes. Use `write` for long text."
        )));
    }
    let timeout = timeout.map(|span| span.0).filter(|timeout| !timeout.is_zero()).unwrap_or(DEFAULT_TIMEOUT);
    let (task, split) = (invocation.task, invocation.caller == Caller::Script);
    let admit = || invocation.admit(|| Run(Command { split, ..Command::new(argv.clone(), timeout) }));
    let finished = match invocation.within {
        None => execute(task, admit).await?,
        Some(adapter) => {
            adapter.gate.prepare_sandbox().await?;
            adapter.gate.run(admit()?).await.map_err(failed_on("the command did not start"))?
        }
    };
    let (succeeded, ending) = (finished.succeeded(), finished.ending());
    if !split {
        let mut text = String::from_utf8_lossy(&finished.stdout.into_bytes()).into_owned();
        for note in hint(task, &text, succeeded)
            .filter(|_| !ending.iter().any(|note| note.contains("denied")))
            .into_iter()
            .chain(ending)
        {
            text += &format!("{}[{note}]", if text.is_empty() || text.ends_with('\n') { "" } else { "\n" });
        }
        return if succeeded { Ok(text.into()) } else { Err(ToolError::Failed(text)) };
    }
    if !succeeded {
        let said = [finished.stdout, finished.stderr]
            .map(|capture| text::tail(&String::from_utf8_lossy(&capture.into_bytes()), 2000).to_owned());
        return Err(ToolError::Failed(format!("{}{}", said.concat(), ending.join("; "))));
    }
    if finished.stdout.lost > 0 {
        return Err(ToolError::Failed(format!(
            "the output is over {}; send it to a file",
            bytesize::ByteSize(Capture::LIMIT as u64)
        )));
    }
    Ok(String::from_utf8_lossy(&finished.stdout.into_bytes()).into_owned().into())
}

/// Runs the command that `admit` permits, once the sandbox stands.
pub async fn execute(
    task: &Task,
    admit: impl FnOnce() -> Result<Permit<Run>, ToolError>,
) -> Result<Finished, ToolError> {
    // A recording answers each command, so it also plays where there is no sandbox.
    let is_recorded = task.home.stage.as_ref().is_some_and(|stage| stage.recorded);
    let earlier = if is_recorded { Vec::new() } else { task.prepare_sandbox().await? };
    let finished = task.gate.run(admit()?).await;
    task.mend_dir(false)?;
    let mut finished = finished.map_err(failed_on("the command did not start"))?;
    finished.notes.splice(..0, earlier);
    finished.notes.extend(task.gate.denied_hosts());
    finished
        .notes
        .iter()
        .filter(|note| note.contains("protected") || note.contains("denied"))
        .try_for_each(|note| task.notice(note))?;
    Ok(finished)
}

/// A program reports the sandbox's refusal as a broken network or a missing file. This says what it was.
fn hint(task: &Task, output: &str, succeeded: bool) -> Option<String> {
    let output = text::tail(output, if succeeded { 500 } else { 4000 });
    if task.state().sandbox == Some(Level::Off) {
        return None;
    }
    if NO_NETWORK.iter().any(|mark| output.contains(mark)) {
        return Some(
            "the sandbox denies direct connections. Programs that heed $https_proxy reach the hosts in the policy's `[network] allow`, and a port of this machine must be listed there as 127.0.0.1:PORT"
                .into(),
        );
    }
    let complains = |line: &&str| line.contains(MISSING) || REFUSED.iter().any(|mark| line.contains(mark));
    // Some programs name the path some lines before the cause, and quote it then.
    let late_cause = !succeeded && REFUSED.iter().any(|mark| output.contains(mark));
    let lines = output
        .lines()
        .rev()
        .filter(complains)
        .chain(output.lines().rev().filter(|line| late_cause && line.contains("`/")));
    let words = lines.flat_map(|line| {
        line.rsplit([' ', '\'', '"', '`', ':', '‘', '’']).map(move |word| (word, line.contains(MISSING)))
    });
    let named = words.filter(|(word, _)| word.starts_with('/') || word.starts_with('.') && word.contains('/'));
    let read_only = (!task.gate.chain().writes_anywhere() && REFUSED.iter().any(|mark| output.contains(mark)))
        .then_some((".", false));
    // A program's own path often starts its message.
    let is_program = |word: &str| word.contains("/bin/") || word.contains("/lib/") && Path::new(word).is_file();
    named
        .filter(|(word, _)| !is_program(word))
        .chain(read_only)
        .find_map(|(word, missing)| task.gate.explain(word.as_ref(), missing))
}
