//! `eva ls`.

use std::io::IsTerminal;

use super::output;
use crate::error::Result;
use crate::home::Home;
use crate::task::index::{self, Row};

/// A person at a terminal wants the latest.
const MOST_ON_TERMINAL: usize = 50;

#[derive(clap::Args)]
pub struct Arguments {
    /// On a terminal too, list every task and not just the last 50
    #[arg(long, short)]
    all: bool,
    #[command(flatten)]
    format: super::output::Format,
}

pub fn run(home: &Home, Arguments { all, format: super::output::Format { json } }: Arguments) -> Result<u8> {
    let last = (!all && !json && std::io::stdout().is_terminal()).then_some(MOST_ON_TERMINAL);
    let mut count = 0;
    output::stream(|print| {
        index::listing(home, json, last, |line| {
            (count == 0 && !json).then(|| print(Row::HEADING.as_bytes()));
            print(line);
            count += 1;
        })
    })?;
    (last == Some(count)).then(|| output::say("`eva ls --all` lists any earlier ones"));
    Ok(0)
}
