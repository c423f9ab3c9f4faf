//! `eva ls`.

use super::output;
use crate::error::Result;
use crate::home::Home;
use crate::task::index::{self, Row};

#[derive(clap::Args)]
pub struct Arguments {
    /// One JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, Arguments { json }: Arguments) -> Result<u8> {
    let rows = index::tasks(home)?;
    if !json && !rows.is_empty() {
        output::print([format!("{:19}  {:11} {:>5} {:>9} {:>8}  DIR", "ID", "STATE", "STEPS", "TOKENS", "USD")])?;
    }
    let line = |Row { status, dir }: &Row| {
        format!(
            "{}  {:11} {:5} {:9} {:8.4}  {}",
            status.id,
            status.state,
            status.steps,
            status.usage.tokens(),
            status.usage.usd,
            dir.display()
        )
    };
    output::rows(json, rows, line).map(|()| 0)
}
