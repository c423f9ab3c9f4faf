//! Runs a task in another process: a child, or one in the background.
//!
//! That process is `eva __task`. It reads an [`Order`] from its standard input, and writes a
//! [`Report`] or an error when it has accepted the task and again when it ends. A child reads on:
//! each further line is a message, and the end of its input means that its parent has gone.

use std::path::PathBuf;
use std::process::Stdio;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdin, ChildStdout};

use super::settings::Launch;
use super::state::State;
use super::status::Status;
use crate::error::{At, Error, Kind, Result};
use crate::sandbox::own_command;
use crate::units::Span;

/// In place of a message: the end of the input will mean nothing.
pub const LET_GO: Option<String> = None;

pub const TERMINATED: &str = "by SIGTERM";
pub const ORPHANED: &str = "because its parent ended";

/// Whether a task was stopped for this reason along with all else, as at a shutdown, and not by a wish to be rid of it.
pub fn is_interruption(reason: &str) -> bool {
    [TERMINATED, ORPHANED].contains(&reason)
}

#[derive(Default, Serialize, Deserialize)]
pub struct Order {
    pub launch: Launch,
    pub wait: Span,
    /// Whether it stops when this process lets go of it, as a child always does.
    #[serde(default)]
    pub tethered: bool,
}

/// How a task stands, from its journal.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Report {
    pub status: Status,
    pub dir: PathBuf,
    pub result: Option<String>,
}

impl State {
    pub fn report(&self) -> Report {
        Report { status: self.status(), dir: self.origin.dir.clone(), result: self.result.clone() }
    }
}

pub struct Process {
    pub child: Child,
    pub input: Input,
    output: Lines<BufReader<ChildStdout>>,
}

pub struct Input(Option<ChildStdin>);

impl Input {
    /// A process that has gone is noticed by its output.
    pub async fn send(&mut self, message: &impl Serialize) {
        if let Some((stdin, line)) = self.0.as_mut().zip(serde_json::to_string(message).ok()) {
            let _ = stdin.write_all((line + "\n").as_bytes()).await;
        }
    }

    pub fn close(&mut self) {
        self.0 = None;
    }
}

impl Process {
    pub fn spawn() -> Result<Self> {
        Self::spawn_in(None)
    }

    /// In another home than this process's.
    pub fn spawn_in(home: Option<&std::path::Path>) -> Result<Self> {
        let mut command = tokio::process::Command::from(own_command().at("eva")?);
        command.arg("__task").envs(std::env::vars_os()).envs(home.map(|home| ("EVA_HOME", home))).current_dir("/");
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().at("eva")?;
        let output = BufReader::new(child.stdout.take().ok_or("no pipe").at("eva")?).lines();
        Ok(Self { input: Input(child.stdin.take()), output, child })
    }

    /// Gives the order, and returns once the task is accepted or refused.
    pub async fn begin(&mut self, order: &Order) -> Result<Report> {
        self.input.send(order).await;
        self.report().await.unwrap_or_else(|| Err(Error::fault("its process ended before it took the task")))
    }

    pub async fn report(&mut self) -> Option<Result<Report>> {
        serde_json::from_str(&self.output.next_line().await.ok()??).ok()
    }
}

/// Returns when a process that outlives this one has accepted the task.
pub async fn detach(order: &Order) -> Result<Report> {
    Process::spawn()?.begin(order).await
}

impl Launch {
    /// Goes on with a task as it was.
    pub fn resuming(State { origin, settings, .. }: &State) -> Self {
        let (dir, cwd, only) = (origin.dir.clone(), origin.workspace.clone(), Some(origin.id.clone()));
        Self {
            dir,
            cwd,
            only,
            model: settings.model.clone(),
            verbose: settings.verbose,
            background: settings.background,
            ..Self::default()
        }
    }
}

/// Makes a task go on in the background.
pub async fn resume(state: &State) -> Result<()> {
    match detach(&Order { launch: Launch::resuming(state), ..Order::default() }).await {
        // Whoever has the task will find what was left for it.
        Err(error) if error.kind == Kind::Busy => Ok(()),
        accepted => accepted.map(drop),
    }
}

/// Raises the limit on open files, as far as it can be, to leave room for this many more than a task needs.
pub fn allow_open_files(more: u64) {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit.maximum.map_or(more + 256, |most| most.min(more + 256));
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.current.map(|now| now.max(wanted)), ..limit });
}
