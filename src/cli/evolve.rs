//! `eva evolve`.

use std::path::PathBuf;
use std::rc::Rc;

use serde_json::json;

use super::flags::{LimitFlags, TaskFlags};
use super::output::{self, say};
use crate::error::{At, Error, Result};
use crate::evolve::compare::{self, Score};
use crate::evolve::draft::Draft;
use crate::evolve::log::{Log, Proposal, Standing};
use crate::evolve::{self, evolver};
use crate::home::Home;
use crate::store::Store;
use crate::task::index::{self, Run};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Take a change through the five gates; exits with 1 if one refuses
    Propose {
        /// Mirrors the home: skills/NAME/SKILL.md, rules/NAME.md, capabilities/NAME.luau
        dir: PathBuf,
        #[command(flatten)]
        format: output::Format,
    },
    /// List the proposals, or show one with its evidence and its diff
    List {
        id: Option<String>,
        #[command(flatten)]
        format: output::Format,
    },
    /// Have a model read the latest verified runs and propose a change
    Run {
        #[command(flatten)]
        limits: LimitFlags,
        #[command(flatten)]
        format: output::Format,
    },
    /// Put the trigger that does so each hour into the home
    Enable,
    /// Show what each task has left to learn from, oldest first
    Feedback {
        #[command(flatten)]
        format: output::Format,
    },
    /// Run the same tasks under two generations, in copies of their workspace
    Compare {
        /// A snapshot, a pending proposal, or `current`
        old: String,
        /// The same
        new: String,
        /// Task directories, or the ids of past tasks
        #[arg(required = true, value_name = "TASK")]
        tasks: Vec<PathBuf>,
        /// How often each task runs on each side
        #[arg(long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u64).range(1..))]
        runs: u64,
        #[command(flatten)]
        flags: Box<TaskFlags>,
    },
}

pub async fn run(home: &Rc<Home>, command: Command) -> Result<u8> {
    match command {
        Command::Propose { dir, format } => {
            let proposal =
                evolve::propose(home, &Draft::read(&dir)?, &std::path::absolute(&dir).at(&dir)?.to_string_lossy())?;
            output::rows(format.json, [&proposal], |proposal| line(proposal))?;
            advise(&proposal);
            Ok(u8::from(proposal.state == Standing::Refused))
        }
        Command::List { id: None, format } => {
            let proposals = Log::open_if_any(home)?.into_iter().flat_map(|log| log.proposals.into_values());
            output::rows(format.json, proposals, line).map(|()| 0)
        }
        Command::List { id: Some(id), format } => {
            let (proposal, store) = (Log::open(home)?.proposal(&id)?.clone(), Store::open(home)?);
            let mut row = json!(proposal);
            row["diff"] = proposal.diff(&store)?.into();
            output::print([if format.json {
                row.to_string()
            } else {
                format!("{}\n{}", line(&proposal), proposal.evidence(&store)?)
            }])
            .map(|()| 0)
        }
        Command::Run { limits, format } => {
            let outcome = evolver::run(home, limits.launch()?, Box::new(|_, _| {})).await?;
            output::rows(format.json, [&outcome], |outcome| {
                let made = || outcome.proposal.as_ref().map_or("it proposes nothing".into(), line);
                format!("{}: {}", outcome.state, outcome.reason.clone().unwrap_or_else(made))
            })?;
            outcome.task.iter().for_each(|task| say(format_args!("`eva wait {task}` shows its whole answer")));
            outcome.proposal.iter().for_each(advise);
            Ok(match outcome.state {
                "busy" => 6,
                state => u8::from(state == "failed"),
            })
        }
        Command::Enable => {
            let file = home.folder("reflect")?.join("evolver.luau");
            if !file.exists() {
                std::fs::write(&file, include_str!("../../reflect/evolver.luau")).at(&file)?;
            }
            say("`eva reflect` runs this trigger; remove it to turn the evolver off");
            output::print([file.display()]).map(|()| 0)
        }
        Command::Feedback { format } => {
            let line = |Run { task, feedback: seen, .. }: &Run| {
                let failures = seen.failures.iter().map(|failure| failure.times).sum::<u64>();
                let skills: String = seen.skills.iter().map(|name| format!(" [{name}]")).collect();
                format!(
                    "{task}  {:11} {} checks, {} steps, {failures} failed calls, ${:.4}  {}{skills}",
                    seen.outcome, seen.checks, seen.steps, seen.usd, seen.about
                )
            };
            output::rows(format.json, index::runs(home, "ORDER BY time", [])?, line).map(|()| 0)
        }
        Command::Compare { old, new, tasks, runs, flags } => {
            let launch = flags.launch(None, None)?;
            if launch.background || launch.again || !flags.wait.0.is_zero() {
                return Err(Error::usage("a comparison takes neither --background, --again nor --wait"));
            }
            let line = |Score { generation, runs, done, verified, steps, tokens, usd, .. }: &Score| {
                format!(
                    "{generation:19}  {verified} of {runs} verified, {done} done; {steps} steps, {tokens} tokens, ${usd:.4}"
                )
            };
            output::rows(flags.json, compare::run(home, [old, new], &tasks, runs, launch, say).await?, line).map(|()| 0)
        }
    }
}

fn line(proposal: &Proposal) -> String {
    format!("{}  {:11} {}", proposal.id, proposal.state, proposal.summary())
}

fn advise(Proposal { id, state, .. }: &Proposal) {
    if *state == Standing::Pending {
        say(format_args!("`eva evolve list {id}` shows it, and `eva approve {id}` activates it"));
    }
}
