//! `eva reply`.

use std::path::PathBuf;

use super::output::say;
use super::{Place, from_here};
use crate::agent::desk::{self, Errand};
use crate::error::{Error, Result};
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
    if text.trim().is_empty() {
        return Err(Error::usage("the reply is empty"));
    }
    match place {
        Place::Inside(desk) => desk::send(desk, &Errand::Reply(from_here(&task)?, text))?,
        Place::Outside(home) => {
            if let Some(remote::Untaken { state, letter }) =
                remote::reply(home, &index::find(home, &task)?, &text).await?
            {
                match state.status().approval {
                    Some(id) => {
                        say(format_args!("the task gets this once `eva approve {id}` or `eva deny {id}` lets it go on"))
                    }
                    // An error must mean that nothing was said, or a second try would say it twice.
                    None => say(super::run::resume(home, &state)
                        .await
                        .inspect_err(|_| drop(std::fs::remove_file(letter)))?),
                }
            }
        }
    }
    Ok(0)
}
