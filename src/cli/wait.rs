//! `eva wait`.

use std::path::PathBuf;

use crate::error::Result;
use crate::home::Home;
use crate::task::{index, remote};

#[derive(clap::Args)]
pub struct Arguments {
    /// Tasks' directories or ids
    #[arg(required = true, value_name = "TASK")]
    tasks: Vec<PathBuf>,
    /// One JSON object a line
    #[arg(long)]
    json: bool,
}

pub async fn run(home: &Home, Arguments { tasks, json }: Arguments) -> Result<u8> {
    let mut first = 0;
    for id in tasks.iter().map(|task| index::find(home, task)).collect::<Result<Vec<_>>>()? {
        let code = super::run::report(&remote::wait(home, &id).await?, json)?;
        first = if first == 0 { code } else { first };
    }
    Ok(first)
}
