//! `eva snapshot`.

use serde::Serialize;

use super::output::{self, say};
use crate::error::Result;
use crate::evolve::generation;
use crate::evolve::log::{Cause, Log, Snapshot};
use crate::home::Home;
use crate::store::Store;

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the states that changes have left the skills, rules and capabilities in, oldest first
    List(output::Format),
    /// Go back to one; the present state gets a snapshot first
    Restore { id: String },
}

#[derive(Serialize)]
struct Row {
    #[serde(flatten)]
    snapshot: Snapshot,
    restorable: bool,
}

pub fn run(home: &Home, command: Command) -> Result<u8> {
    match command {
        Command::Restore { id } => {
            say(format_args!("restored, as the snapshot {}", generation::restore(home, &id)?.id))
        }
        Command::List(format) => {
            let (snapshots, store) =
                (Log::open_if_any(home)?.map(|log| log.snapshots).unwrap_or_default(), Store::open(home)?);
            let row = |snapshot| Row { restorable: generation::restorable(home, &store, &snapshot).is_ok(), snapshot };
            output::rows(format.json, snapshots.into_iter().map(row), line)?;
        }
    }
    Ok(0)
}

fn line(Row { snapshot, restorable }: &Row) -> String {
    let cause = match &snapshot.cause {
        Cause::Found => "the files as they were found".into(),
        Cause::Proposal { proposal, by } => format!("the proposal {proposal}, approved by {by}"),
        Cause::Restore { of } => format!("back to {of}"),
        Cause::Rollback { proposal, reason } => format!("the rollback of {proposal}: {reason}"),
    };
    format!("{}  {}  {cause}{}", snapshot.id, snapshot.time, if *restorable { "" } else { " (cannot be restored)" })
}
