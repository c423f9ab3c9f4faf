//! `eva reply`.

use std::path::PathBuf;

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
            if let Some(idle) = remote::reply(home, &index::find(home, &task)?, &text).await? {
                super::run::resume(&idle).await?;
            }
        }
    }
    Ok(0)
}
