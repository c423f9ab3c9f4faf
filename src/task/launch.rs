//! Runs a task in a process that outlives this one.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use serde::{Deserialize, Serialize};

use super::settings::Launch;
use super::state::State;
use crate::error::{At, Error, Kind, Result};
use crate::sandbox::own_command;
use crate::units::Span;

/// What `eva __task` reads from the first line of its standard input.
#[derive(Serialize, Deserialize)]
pub struct Order {
    pub launch: Launch,
    pub wait: Span,
}

/// What it answers on its standard output, once the task is accepted or refused.
pub type Acceptance = Result<super::status::Status>;

/// Returns when the other process has accepted the task.
pub fn detach(order: &Order) -> Acceptance {
    let mut command = own_command().at("eva")?;
    command.arg("__task").envs(std::env::vars_os()).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut child = command.spawn().at("eva")?;
    let (mut answer, order) = (String::new(), serde_json::to_string(order).at("eva")?);
    if let Some((mut stdin, stdout)) = child.stdin.take().zip(child.stdout.take()) {
        writeln!(stdin, "{order}").and_then(|()| BufReader::new(stdout).read_line(&mut answer)).at("eva")?;
    }
    serde_json::from_str(&answer)
        .unwrap_or_else(|_| Err(Error::fault("the background process ended before it took the task")))
}

/// Makes a task go on in the background, as it was.
pub fn resume(state: &State) -> Result<()> {
    let (origin, settings) = (&state.origin, &state.settings);
    let launch = Launch {
        dir: origin.dir.clone(),
        cwd: origin.workspace.clone(),
        only: Some(origin.id.clone()),
        verbose: settings.verbose,
        background: settings.background,
        ..Launch::default()
    };
    match detach(&Order { launch, wait: Span::default() }) {
        // Whoever has the task will find what was left for it.
        Err(error) if error.kind == Kind::Busy => Ok(()),
        accepted => accepted.map(drop),
    }
}
