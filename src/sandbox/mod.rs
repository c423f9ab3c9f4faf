//! Runs an agent's commands where they can reach only what a [`View`] grants.
//!
//! On Linux the agent starts a *warden*, which forks a *holder*. The holder confines itself and
//! starts each command, so a command costs little more than a bare one. The warden stays outside,
//! ends every descendant when the agent goes away, and puts protected paths back.
#![allow(unsafe_code)]

mod capture;
pub mod cargo;
pub mod git;
#[cfg(linux_sandbox)]
mod linux;
pub mod notices;
pub mod project;
pub mod system;
mod unconfined;
mod view;

use std::collections::BTreeMap;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::ExitStatus;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use capture::Capture;
#[cfg(linux_sandbox)]
pub use linux::warden_main;
pub use view::{Access, View};

/// Ordered from the weakest to the strongest.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Level {
    Off,
    Landlock,
    /// The strongest level that this system has.
    Auto,
    Namespaces,
}

/// Everything that a sandbox is built from.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Plan {
    pub level: Level,
    pub view: View,
    pub workspace: PathBuf,
    /// The private temporary folder. With namespaces it is also `/tmp`.
    pub scratch: PathBuf,
    pub env: BTreeMap<String, String>,
    /// Paths that must stay as they are, although they lie in a writable folder.
    pub protected: Vec<PathBuf>,
    /// Files in a writable folder through which only the task's caller may speak.
    pub reserved: Vec<PathBuf>,
    /// Whether to search the writable folders at the end for git hooks and config that commands made.
    pub sweep: bool,
    /// Root works on files that another user owns, as in a container with a mounted checkout.
    pub foreign: bool,
    /// The ports of this machine's loopback that lead to the gate, besides its proxy.
    pub ports: Vec<u16>,
    pub processes: u64,
    pub memory: u64,
    /// Uses no more of Landlock than this version has, to test what older kernels get.
    pub landlock_abi: Option<i32>,
}

pub struct Command {
    pub argv: Vec<String>,
    pub timeout: Duration,
    /// Keeps standard error apart; otherwise it joins standard output in order.
    pub split: bool,
    /// Standard input, output and error for whoever talks to it. Then nothing is captured.
    pub streams: Option<[OwnedFd; 3]>,
    /// Variables for this command alone.
    pub env: Vec<(String, String)>,
}

impl Command {
    pub fn new(argv: Vec<String>, timeout: Duration) -> Self {
        Self { argv, timeout, split: false, streams: None, env: Vec::new() }
    }
}

/// Where a sandbox finds the gate's proxy. It lies above the ports that Linux hands out by itself.
pub const PROXY_PORT: u16 = 61_080;

/// A connection that a command has made to a port of loopback.
pub struct Visitor {
    pub port: u16,
    pub stream: tokio::net::TcpStream,
}

/// Takes each of them, and returns when there is room for another.
pub type Greeter = std::rc::Rc<dyn Fn(Visitor) -> futures_util::future::LocalBoxFuture<'static, ()>>;

#[derive(Default)]
pub struct Finished {
    /// `None` when the command was cut short.
    pub status: Option<ExitStatus>,
    pub stdout: Capture,
    pub stderr: Capture,
    /// What the sandbox itself did: a limit that it enforced, a path that it put back.
    pub notes: Vec<String>,
}

pub enum Sandbox {
    #[cfg(linux_sandbox)]
    Confined(linux::Client),
    Off(unconfined::Runner),
}

impl Sandbox {
    #[cfg_attr(not(linux_sandbox), expect(unused_variables))]
    pub async fn start(plan: Plan, greet: Greeter) -> io::Result<Self> {
        if plan.level == Level::Off {
            return Ok(Self::Off(unconfined::Runner::new(plan)));
        }
        #[cfg(linux_sandbox)]
        return linux::Client::start(plan, greet).await.map(Self::Confined);
        #[cfg(not(linux_sandbox))]
        Err(io::Error::other("eva has a sandbox only for Linux on x86-64 and ARM64"))
    }

    pub fn level(&self) -> Level {
        match self {
            #[cfg(linux_sandbox)]
            Self::Confined(client) => client.level,
            Self::Off(_) => Level::Off,
        }
    }

    /// Whether a process that a command left behind may still be running.
    pub fn has_background(&self) -> bool {
        match self {
            #[cfg(linux_sandbox)]
            Self::Confined(client) => client.background,
            Self::Off(_) => false,
        }
    }

    /// Whether the sandbox must be replaced before another command.
    pub fn is_spent(&self) -> bool {
        match self {
            #[cfg(linux_sandbox)]
            Self::Confined(client) => client.is_spent(),
            Self::Off(_) => false,
        }
    }

    /// Says that no other agent works here, so that what changed while nothing ran was a person's doing.
    pub fn accept_changes(&self) {
        #[cfg(linux_sandbox)]
        if let Self::Confined(client) = self {
            client.accept_changes();
        }
    }

    /// Returns when the command's own process ends, whatever else holds its output.
    pub async fn run(&mut self, mut command: Command) -> io::Result<Finished> {
        if let Some([stdin, stdout, stderr]) = command.streams.take() {
            return self.execute(&command, vec![stdout, stderr, stdin]).await;
        }
        let (stdout, stdout_end) = capture::pipe()?;
        let (stderr, stderr_end) = match command.split {
            true => capture::pipe().map(|(read, write)| (Some(read), write))?,
            false => (None, stdout_end.try_clone()?),
        };
        let (mut out, mut err) = (Capture::default(), Capture::default());
        let reading = async {
            tokio::join!(out.follow(Some(&stdout)), err.follow(stderr.as_ref()));
            std::future::pending().await
        };
        let finished = tokio::select! {
            finished = self.execute(&command, vec![stdout_end, stderr_end]) => finished?,
            never = reading => never,
        };
        Ok(Finished { stdout: out.close(Some(stdout)), stderr: err.close(stderr), ..finished })
    }

    /// `outputs` are standard output and error, and may be followed by standard input.
    async fn execute(&mut self, command: &Command, outputs: Vec<OwnedFd>) -> io::Result<Finished> {
        match self {
            #[cfg(linux_sandbox)]
            Self::Confined(client) => client.execute(command, outputs).await,
            Self::Off(runner) => runner.execute(command, outputs).await,
        }
    }

    /// Ends every process in the sandbox, and tells what it then had to put back.
    pub async fn end(self) -> Vec<String> {
        match self {
            #[cfg(linux_sandbox)]
            Self::Confined(client) => client.end().await,
            Self::Off(_) => Vec::new(),
        }
    }
}

/// Starts this very binary again with an empty environment, even if its file has been replaced since.
pub fn own_command() -> io::Result<std::process::Command> {
    use std::os::unix::process::CommandExt;
    let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
    let mut command = std::process::Command::new(program);
    command.arg0("eva").env_clear();
    Ok(command)
}

fn timed_out(command: &Command) -> String {
    format!("timed out after {} and was killed", crate::units::Span(command.timeout))
}

impl Finished {
    pub fn succeeded(&self) -> bool {
        self.status.is_some_and(|status| status.success())
    }

    /// All that there is to say beyond the output.
    pub fn ending(&self) -> Vec<String> {
        let status = self.status.filter(|status| !status.success()).map(|status| match status.signal() {
            Some(signal) => format!("killed by signal {signal}"),
            None => format!("exit code {}", status.code().unwrap_or_default()),
        });
        self.notes.iter().cloned().chain(status).collect()
    }
}
