//! `eva wait`.

use std::path::PathBuf;

use super::{Place, from_here};
use crate::agent::desk::{self, Errand};
use crate::error::Result;
use crate::task::status::Phase;
use crate::task::{index, mail, remote};

#[derive(clap::Args)]
pub struct Arguments {
    /// Tasks' directories or ids
    #[arg(required = true, value_name = "TASK")]
    tasks: Vec<PathBuf>,
    #[command(flatten)]
    format: super::output::Format,
}

pub async fn run(place: &Place, Arguments { tasks, format: super::output::Format { json } }: Arguments) -> Result<u8> {
    // A misspelt name is refused before any wait.
    if let Place::Outside(home) = place {
        tasks.iter().try_for_each(|task| index::find(home, task).map(drop))?;
    }
    let mut first = 0;
    for task in &tasks {
        let report = match place {
            Place::Outside(home) => {
                let state = remote::wait(home, &index::find(home, task)?).await?;
                let mut report = state.report();
                // The stored answer is not the one that the caller is waiting for.
                if state.phase == Phase::Done && mail::is_pending(home, &state.origin) {
                    (report.status.state, report.result) = (Phase::Waiting, None);
                    report.status.error = Some("it has a reply that no process has taken up".into());
                }
                report
            }
            Place::Inside(desk) => desk::send(desk, &Errand::Wait(from_here(task)?))?,
        };
        let code = super::run::report(&report, json)?;
        first = if first == 0 { code } else { first };
    }
    Ok(first)
}
