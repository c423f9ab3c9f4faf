//! `eva record` and `eva replay`.

use std::path::{Path, PathBuf};

use super::output::{self, say};
use crate::error::{Error, Result};
use crate::harness::play::Verdict;
use crate::harness::record;
use crate::harness::scratch::Runner;
use crate::home::Home;
use crate::task::index;

#[derive(clap::Args)]
pub struct Record {
    /// A task's directory or id
    task: PathBuf,
    /// The pack's folder, which must be new or empty
    dir: PathBuf,
}

#[derive(clap::Args)]
pub struct Replay {
    /// A task's directory or id
    task: PathBuf,
    /// See what this policy would have done, in place of the task's
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<String>,
}

pub fn record(home: &Home, Record { task, dir }: Record) -> Result<u8> {
    if dir.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::usage(format!("{} is not empty", dir.display())).hint("name a new folder"));
    }
    let unknown = record::write(home, &index::find(home, &task)?, &dir, true)?;
    say(format_args!("{} has the run. Read it before you share it.", dir.display()));
    if !unknown.is_empty() {
        say(format_args!(
            "Its commands had {}, which is not set here, so no value of it could be masked.",
            unknown.join(", ")
        ));
    }
    let Some(difference) = try_out(home, &dir, None)?.difference else { return Ok(0) };
    say(format_args!("It does not pass with today's policy and script:\n{difference}"));
    Ok(1)
}

pub fn replay(home: &Home, Replay { task, policy }: Replay) -> Result<u8> {
    let folder = crate::folder::private(&std::env::temp_dir(), "eva-replay-")?;
    record::write(home, &index::find(home, &task)?, folder.path(), false)?;
    let is_other = policy.is_some();
    let Verdict { difference, story, answer, .. } = try_out(home, folder.path(), policy)?;
    let ran_commands = story.iter().any(|line| line.contains("- shell "));
    story.into_iter().for_each(say);
    if is_other && ran_commands {
        say("Commands are not run again, so what this policy's sandbox would refuse them does not show.");
    }
    match difference {
        Some(difference) => output::print([format!("Today this run would go differently.\n{difference}")]).map(|()| 1),
        None => output::print(answer).map(|()| 0),
    }
}

fn try_out(home: &Home, pack: &Path, policy: Option<String>) -> Result<Verdict> {
    let mut runner = Runner::new(home, policy)?;
    runner.narrates = true;
    runner.run(pack).verdict
}
