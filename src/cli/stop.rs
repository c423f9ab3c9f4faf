//! `eva stop`.

use std::path::PathBuf;

use super::output::say;
use crate::error::Result;
use crate::home::Home;
use crate::task::{index, remote};

#[derive(clap::Args)]
pub struct Arguments {
    /// A task's directory or id
    task: PathBuf,
}

pub async fn run(home: &Home, Arguments { task }: Arguments) -> Result<u8> {
    let state = remote::stop(home, &index::find(home, &task)?).await?;
    say(format_args!("the task is {}", state.phase));
    Ok(0)
}
