//! The command line. Each command parses, calls and prints.

mod adapter;
mod approve;
mod audit;
mod care;
mod changes;
mod chat;
mod dead_letters;
mod emit;
mod evolve;
mod flags;
mod init;
mod keyboard;
mod knowledge;
mod log;
mod ls;
mod manual;
mod map;
mod mcp;
mod memory;
mod ordered;
mod output;
mod queue;
mod record;
mod reflect;
mod reply;
mod report;
mod run;
mod schedule;
mod service;
mod skill;
mod snapshot;
mod stop;
mod test;
mod top;
mod wait;

use std::io::IsTerminal;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::rc::Rc;

use clap::{Parser, Subcommand};

use crate::error::{At, Error, Result};
use crate::home::Home;
use flags::TaskFlags;

/// Runs LLM agents when nobody is watching: sandboxed, journalled and steered through plain files.
///
/// On a terminal, `eva` by itself starts a conversation.
#[derive(Parser)]
#[command(name = "eva", version, args_conflicts_with_subcommands = true)]
struct Cli {
    #[command(flatten)]
    direct: Direct,
    #[command(subcommand)]
    command: Option<Command>,
}

// By itself this is parsed first, as building the commands is a tenth of a start.
#[derive(clap::Args)]
struct Direct {
    /// Run the task in this directory, or go on with it
    #[arg(long, value_name = "DIR")]
    task_dir: Option<PathBuf>,
    /// Make the directory and its input.txt from this text
    #[arg(long, value_name = "TEXT", requires = "task_dir", allow_hyphen_values = true)]
    input: Option<String>,
    /// Pick up a conversation [default: the latest in this folder]
    #[arg(long, value_name = "TASK", conflicts_with = "task_dir")]
    resume: Option<Option<PathBuf>>,
    #[command(flatten)]
    flags: TaskFlags,
}

#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Run a task in a new directory under the home; piped input is added to the prompt
    Run(Box<run::Arguments>),
    /// Run a task for each item, side by side
    Map(Box<map::Arguments>),
    /// Run triggers and schedules, which turn time, files and events into tasks
    Reflect(Box<reflect::Arguments>),
    /// Publish an event
    Emit(emit::Arguments),
    /// List what triggers kept failing on, or retry it
    DeadLetters(dead_letters::Arguments),
    /// Show or run schedules
    #[command(subcommand)]
    Schedule(schedule::Command),
    /// Keep `eva reflect` running
    #[command(subcommand)]
    Service(service::Command),
    /// Watch tasks and triggers, and stop, answer or approve them
    Top(output::Format),
    /// List tasks, oldest first
    Ls(ls::Arguments),
    /// Show a task's events
    Log(log::Arguments),
    /// Show what a task has changed in its workspace
    Diff(changes::Diff),
    /// Take a task's changes to its workspace back
    Undo(changes::Undo),
    /// Write one HTML page about a task and its tree
    Report(report::Arguments),
    /// Wait for tasks to end, and exit with the first code that is not 0
    Wait(wait::Arguments),
    /// Stop a task
    Stop(stop::Arguments),
    /// Answer a task's question, steer it while it runs, or start another round
    Reply(reply::Arguments),
    /// Approve a request, or list those that wait
    Approve(approve::Arguments),
    /// Refuse a request, or list those that wait
    Deny(approve::Arguments),
    /// List, check or import adapters
    Adapter(adapter::Arguments),
    /// State, list, search or forget the facts of this project
    Memory(memory::Arguments),
    /// Index and search documents and code
    Knowledge(knowledge::Arguments),
    /// List or search skills
    Skill(skill::Arguments),
    /// Run scenario packs, with no model, key or network
    Test(test::Arguments),
    /// Write a task that has ended as a scenario pack
    Record(record::Record),
    /// Show a task's run again without a model or an effect, and where it would now go differently
    Replay(record::Replay),
    /// Let other agents hand tasks to eva
    #[command(subcommand)]
    Mcp(mcp::Command),
    /// Propose, list and compare changes to skills, rules and capabilities
    #[command(subcommand)]
    Evolve(evolve::Command),
    /// List the states of those, or go back to one
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Write the home to a file, without its keys
    Backup { file: PathBuf },
    /// Fill a home that has no data from a backup
    Restore { file: PathBuf },
    /// Try a new binary on a copy of the home, then install it and hand over to it
    Upgrade { binary: PathBuf },
    /// Remove old tasks, and what only they needed
    Gc(care::Gc),
    /// Check the set-up, and give each problem its cure
    Doctor(output::Format),
    /// Check the journals
    #[command(subcommand)]
    Audit(audit::Command),
    /// Write the examples out
    Init {
        /// Where
        #[arg(default_value = "eva-examples")]
        dir: PathBuf,
    },
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man {
        /// Write a page for each command into this folder instead
        #[arg(long, value_name = "DIR")]
        out: Option<PathBuf>,
    },
}

/// Where this process runs. In a sandbox it has no home, and is a client of the agent around it.
enum Place {
    Outside(Rc<Home>),
    Inside(PathBuf),
}

impl Place {
    fn find() -> Result<Self> {
        crate::agent::desk::around().map_or_else(|| care::open_home().map(Self::Outside), |desk| Ok(Self::Inside(desk)))
    }

    fn home(&self) -> Result<&Rc<Home>> {
        match self {
            Self::Outside(home) => Ok(home),
            Self::Inside(_) => {
                Err(Error::usage("denied: an agent's shell has only --task-dir, run, map, wait, stop, reply and emit"))
            }
        }
    }
}

pub fn main() -> ExitCode {
    // eva starts itself for these, and they need neither a parser nor a home.
    let mut words = std::env::args_os().skip(1).map(|word| word.into_string().unwrap_or_default());
    let outcome = match words.next().as_deref() {
        #[cfg(linux_sandbox)]
        Some("__warden") => return crate::sandbox::warden_main(),
        Some("__convert") => return crate::convert::convert_main(&words.next().unwrap_or_default()),
        Some("__task") => in_runtime(ordered::run),
        Some("__job") => in_runtime(|| crate::cluster::node::main(words.next().unwrap_or_default().into())),
        Some("__scenario") => in_runtime(async || {
            let verdict = crate::harness::play::main(
                words.next().as_deref() == Some("narrate"),
                words.next(),
                crate::evolve::decide_oldest,
            )
            .await;
            output::print([serde_json::json!(verdict)]).map(|()| 0)
        }),
        Some("--task-dir") if let Some(direct) = Direct::alone() => {
            in_runtime(async || direct.run(&Place::find()?).await)
        }
        _ => in_runtime(|| {
            dispatch(
                Cli::try_parse()
                    .unwrap_or_else(|error| manual::command().try_get_matches().err().unwrap_or(error).exit()),
            )
        }),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        output::say(format_args!("eva: {error}"));
        error.exit_code()
    }))
}

impl Direct {
    fn alone() -> Option<Self> {
        let matches = <Self as clap::Args>::augment_args(clap::Command::new("eva")).try_get_matches();
        <Self as clap::FromArgMatches>::from_arg_matches_mut(&mut matches.ok()?).ok()
    }

    async fn run(self, place: &Place) -> Result<u8> {
        match self.task_dir {
            Some(dir) => run::task_dir(place, Some(&dir), self.input, self.flags).await,
            None => Box::pin(chat::run(place.home()?, self.resume, self.flags)).await,
        }
    }
}

/// Kept apart, each command touches only the stack that it needs itself.
#[inline(never)]
fn in_runtime<F: Future<Output = Result<u8>>>(command: impl FnOnce() -> F) -> Result<u8> {
    run_pinned(std::pin::pin!(command()))
}

fn run_pinned(command: std::pin::Pin<&mut dyn Future<Output = Result<u8>>>) -> Result<u8> {
    if let Some(level) = std::env::var("EVA_LOG").ok().and_then(|level| level.parse::<tracing::Level>().ok()) {
        tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).init();
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().at("runtime")?;
    let outcome = tokio::task::LocalSet::new().block_on(&runtime, command);
    // A look-up of a name cannot be cancelled, and must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

async fn dispatch(cli: Cli) -> Result<u8> {
    let (desk, on_terminal) =
        (crate::agent::desk::around(), || std::io::stdin().is_terminal() && std::io::stdout().is_terminal());
    match cli.command {
        None if cli.direct.task_dir.is_none() && !on_terminal() => {
            return Err(Error::usage(format!(
                "no task was given, and a conversation needs a terminal\n\n{}",
                manual::command().render_help()
            )));
        }
        Some(Command::Doctor(format)) if desk.is_none() => return Box::pin(care::doctor(format)).await,
        Some(Command::Init { dir }) => return init::run(&dir),
        Some(Command::Completions { shell }) => return manual::completions(shell),
        Some(Command::Man { out }) => return manual::man(out),
        _ => {}
    }
    let place = &Place::find()?;
    match cli.command {
        None => cli.direct.run(place).await,
        Some(Command::Run(arguments)) => run::prompt(place, *arguments).await,
        Some(Command::Map(arguments)) => map::run(place, *arguments).await,
        Some(Command::Wait(arguments)) => wait::run(place, arguments).await,
        Some(Command::Stop(arguments)) => stop::run(place, arguments).await,
        Some(Command::Reply(arguments)) => reply::run(place, arguments).await,
        Some(Command::Emit(arguments)) => emit::run(place, arguments),
        Some(Command::Reflect(arguments)) => reflect::run(place.home()?, *arguments).await,
        Some(Command::DeadLetters(arguments)) => dead_letters::run(place.home()?, arguments),
        Some(Command::Schedule(command)) => schedule::run(place.home()?, command).await,
        Some(Command::Service(command)) => service::run(place.home()?, command),
        Some(Command::Adapter(arguments)) => adapter::run(place.home()?, arguments).await,
        Some(Command::Skill(arguments)) => skill::run(place.home()?, arguments).await,
        Some(Command::Mcp(command)) => Box::pin(mcp::run(place.home()?, command)).await,
        Some(Command::Memory(arguments)) => memory::run(place.home()?, arguments).await,
        Some(Command::Knowledge(arguments)) => knowledge::run(place.home()?, arguments).await,
        Some(Command::Test(arguments)) => test::run(place.home()?, arguments),
        Some(Command::Record(arguments)) => record::record(place.home()?, arguments),
        Some(Command::Replay(arguments)) => record::replay(place.home()?, arguments),
        Some(Command::Diff(arguments)) => changes::diff(place.home()?, arguments),
        Some(Command::Undo(arguments)) => changes::undo(place.home()?, arguments),
        Some(Command::Top(format)) => Box::pin(top::run(place.home()?, format)).await,
        Some(Command::Report(arguments)) => report::run(place.home()?, arguments),
        Some(Command::Ls(arguments)) => ls::run(place.home()?, arguments),
        Some(Command::Log(arguments)) => log::run(place.home()?, arguments),
        Some(Command::Approve(arguments)) => approve::run(place.home()?, arguments, true).await,
        Some(Command::Deny(arguments)) => approve::run(place.home()?, arguments, false).await,
        Some(Command::Evolve(command)) => Box::pin(evolve::run(place.home()?, command)).await,
        Some(Command::Snapshot(command)) => snapshot::run(place.home()?, command),
        Some(Command::Backup { file }) => care::backup(place.home()?, &file),
        Some(Command::Restore { file }) => care::restore(place.home()?, &file),
        Some(Command::Upgrade { binary }) => Box::pin(care::upgrade(place.home()?, &binary)).await,
        Some(Command::Gc(arguments)) => care::gc(place.home()?, arguments),

        Some(Command::Audit(command)) => audit::run(place.home()?, command),
        // What is left of these is `doctor` in an agent's shell.
        Some(Command::Doctor(_) | Command::Init { .. } | Command::Completions { .. } | Command::Man { .. }) => {
            place.home().map(|_| 0)
        }
    }
}

/// A task's name for the agent around this process, whose current directory is another.
fn from_here(task: &Path) -> Result<PathBuf> {
    std::path::absolute(task).input_at(task)
}
