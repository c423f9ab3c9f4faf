//! `eva audit`.

use super::output::{self, say};
use crate::error::Result;
use crate::home::Home;
use crate::journal::audit;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Check that every journal is whole, and print the home's head
    Verify {
        /// A head from an earlier audit, which must still be part of the home's journal
        #[arg(long, value_name = "HASH")]
        head: Option<String>,
        /// Print the head and the problems as one JSON object
        #[arg(long)]
        json: bool,
    },
}

pub fn run(home: &Home, Command::Verify { head, json }: Command) -> Result<u8> {
    let audit = audit::verify(home, head.as_deref().map(str::trim))?;
    audit.problems.iter().for_each(say);
    let whole = audit.problems.is_empty();
    if whole {
        say(format_args!("the journals of the home and of {} tasks are whole", audit.tasks));
    }
    output::rows(json, Some(audit).filter(|_| whole || json), |audit| audit.head.clone())?;
    Ok(u8::from(!whole))
}
