//! `eva reply`.

use std::path::PathBuf;

use super::output::say;
use super::{Place, from_here};
use crate::agent::desk::{self, Errand};
use crate::error::Result;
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

pub async fn run(place: &Place, Arguments { task, text }: Arguments) -> Result<u8> {
    match place {
        Place::Inside(desk) => desk::send(desk, &Errand::Reply(from_here(&task)?, text))?,
        Place::Outside(home) => send(home, &index::find(home, &task)?, &text, false).await?.into_iter().for_each(say),
    }
    Ok(0)
}

/// Gives what a person should be told, unless a process has taken it.
pub async fn send(home: &Home, id: &str, text: &str, any_root: bool) -> Result<Option<String>> {
    let Some(remote::Untaken { state, letter }) = remote::reply(home, id, text).await? else { return Ok(None) };
    match state.status().approval {
        Some(id) => Ok(Some(format!("the task gets this once `eva approve {id}` or `eva deny {id}` lets it go on"))),
        // An error must mean that nothing was said, or a second try would say it twice.
        None => super::run::resume(home, &state, any_root)
            .await
            .map(Some)
            .inspect_err(|_| drop(std::fs::remove_file(letter))),
    }
}
