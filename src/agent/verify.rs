//! Decides whether an answer counts: its schemas, its commands, and a person's word.

use std::path::Path;
use std::time::Duration;

use jsonschema::Validator;
use serde_json::Value;

use crate::error::{Error, Result};
use crate::gate::{Chain, Refusal, Request, Run};
use crate::sandbox::Command;
use crate::task::Task;
use crate::task::event::{Event, Evidence, Halt, Subject};
use crate::task::settings::Settings;
use crate::text;
use crate::tools::{ToolError, shell};

const DEFAULT_ATTEMPTS: u64 = 3;
const CHECK_TIMEOUT: Duration = Duration::from_secs(3600);
const MOST_OUTPUT: usize = 6000;

pub struct Checks {
    schemas: Vec<Validator>,
}

impl Checks {
    /// Refuses checks that could never pass.
    pub fn new(settings: &Settings, dir: &Path) -> Result<Self> {
        if settings
            .commands()
            .filter_map(|command| settings.judges_of(command))
            .any(|(judges, tool)| judges.consult(tool).is_err())
        {
            let cause = format!(
                "{}: `done_when` needs to run commands, which the policy denies",
                dir.join("task.json").display()
            );
            return Err(
                Error::usage(cause).hint("pass the check as --done-when, which has the command line's authority")
            );
        }

        Ok(Self { schemas: settings.schemas().map(compile_schema).collect::<Result<_>>()? })
    }

    /// The result to publish, or what is wrong with the answer. The evidence is journalled.
    pub async fn verify(&self, task: &Task, answer: &str) -> Result<Result<String, String>, Halt> {
        let result = if self.schemas.is_empty() { answer } else { text::unfenced(answer) };
        let mut evidence: Vec<_> = self.schemas.iter().map(|schema| fit(schema, result)).collect();
        let passed = |evidence: &[Evidence]| evidence.iter().all(|evidence| evidence.passed);
        if passed(&evidence) {
            evidence.extend(run_commands(task).await?);
        }
        let record = |evidence: &[Evidence]| {
            task.record(Event::Verified { passed: passed(evidence), evidence: evidence.into() })
        };
        record(&evidence)?;
        if passed(&evidence)
            && task.settings.spec.confirm
            && !task.approval(Subject::Result { result: result.into() })?
        {
            evidence = vec![Evidence {
                check: "confirm".into(),
                passed: false,
                output: "a person rejected this result".into(),
            }];
            record(&evidence)?;
        }
        let faults = evidence
            .iter()
            .filter(|evidence| !evidence.passed)
            .map(|failed| format!("The check `{}` failed:\n{}", failed.check, failed.output));
        Ok(if passed(&evidence) { Ok(result.into()) } else { Err(faults.collect::<Vec<_>>().join("\n")) })
    }
}

pub fn compile_schema(schema: &Value) -> Result<Validator> {
    jsonschema::validator_for(schema).map_err(|error| {
        Error::usage(format!("output_schema is not a valid JSON Schema, at \"{}\": {error}", error.instance_path()))
    })
}

/// Ends the task once it has used up its answers.
pub fn count_attempt(task: &Task, faults: &str) -> Result<(), Halt> {
    let allowed = task.settings.spec.attempts.map_or(DEFAULT_ATTEMPTS, Into::into);
    if task.state().rejected < allowed { Ok(()) } else { Err(unverified(faults)) }
}

pub fn unverified(faults: &str) -> Halt {
    Halt::Unverified(text::clip(faults, 1000, "cut").into())
}

fn fit(schema: &Validator, result: &str) -> Evidence {
    let faults = match serde_json::from_str::<Value>(result) {
        Ok(value) => schema
            .iter_errors(&value)
            .take(10)
            .map(|error| format!("at \"{}\": {}", error.instance_path(), text::one_line(&error.to_string(), 300)))
            .collect(),
        Err(error) => vec![format!("the answer must be JSON and nothing else ({error})")],
    };
    Evidence { check: "output_schema".into(), passed: faults.is_empty(), output: faults.join("\n") }
}

/// Runs the checks in a fresh sandbox, where nothing that the agent left running can sway them.
async fn run_commands(task: &Task) -> Result<Vec<Evidence>, Halt> {
    let (settings, unjudged) = (&task.settings, Chain::default());
    if settings.commands().next().is_none() {
        return Ok(Vec::new());
    }
    task.end_sandbox().await?;
    let needs_person = |command: &&String| {
        settings.judges_of(command).is_some_and(|(judges, tool)| judges.consult(tool).is_ok_and(|asks| asks))
    };
    let commands: Vec<_> = settings.commands().filter(needs_person).cloned().collect();
    // Once the result is up for approval, the checks have had theirs.
    let past_checks =
        task.state().approval.as_ref().is_some_and(|approval| matches!(approval.subject, Subject::Result { .. }));
    if !commands.is_empty() && !past_checks && !task.approval(Subject::Checks { commands })? {
        return Err(Halt::Unverified("a person refused to let the checks run".into()));
    }
    task.before_change()?;
    let mut evidence = Vec::new();
    for command in settings.commands() {
        let (judges, tool) = settings.judges_of(command).unwrap_or((&unjudged, "run"));
        let journal = |_| task.record(Event::CheckRequested { command: command.clone() }).and_then(|()| task.commit());
        let check = Run(Command::new(shell::bash(command), CHECK_TIMEOUT));
        let admit = || {
            task.gate
                .admit_by(judges, Request { tool, approved: true, journal: &journal }, check)
                .map_err(|refusal: Refusal| refusal.into())
        };
        let unrun = |error| match error {
            ToolError::Halt(halt) => halt,
            ToolError::Denied(reason) | ToolError::Failed(reason) | ToolError::Doubled(reason) => {
                Halt::Unverified(format!("a check could not run: {reason}"))
            }
        };
        if let Some(outcome) =
            task.double("check", &serde_json::json!({"command": command}))?.map(|double| double.outcome())
        {
            admit().map_err(unrun)?;
            evidence.push(Evidence {
                check: command.clone(),
                passed: outcome.is_ok(),
                output: outcome.unwrap_or_else(|output| output),
            });
            continue;
        }
        let finished = shell::execute(task, admit).await.map_err(unrun)?;
        let (passed, ending) = (finished.succeeded(), finished.ending().join("; "));
        let output = task.secrets.mask(String::from_utf8_lossy(&finished.stdout.into_bytes()).into_owned());
        evidence.push(Evidence {
            check: command.clone(),
            passed,
            output: format!("{}{ending}", text::clip(&output, MOST_OUTPUT, "cut")),
        });
    }
    task.end_sandbox().await?;
    Ok(evidence)
}
