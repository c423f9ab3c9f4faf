//! `eva reply`.

use std::path::PathBuf;

use crate::error::{Error, Result};
use crate::home::Home;
use crate::task::{index, remote};

#[derive(clap::Args)]
pub struct Arguments {
    /// A task's directory or id
    task: PathBuf,
    /// What to tell it
    #[arg(allow_hyphen_values = true)]
    text: String,
}

pub async fn run(home: &Home, Arguments { task, text }: Arguments) -> Result<u8> {
    if text.trim().is_empty() {
        return Err(Error::usage("the reply is empty"));
    }
    let idle = remote::reply(home, &index::find(home, &task)?, &text).await?;
    idle.map_or(Ok(()), |state| super::run::resume(&state)).map(|()| 0)
}
