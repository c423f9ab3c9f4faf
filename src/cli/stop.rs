//! `eva stop`.

use std::path::PathBuf;

use super::output::say;
use super::{Place, from_here};
use crate::agent::desk::{self, Errand};
use crate::error::Result;
use crate::task::{index, remote};

#[derive(clap::Args)]
pub struct Arguments {
    /// A task's directory or id
    task: PathBuf,
}

pub async fn run(place: &Place, Arguments { task }: Arguments) -> Result<u8> {
    let report = match place {
        Place::Outside(home) => remote::stop(home, &index::find(home, &task)?).await?.report(),
        Place::Inside(desk) => desk::send(desk, &Errand::Stop(from_here(&task)?))?,
    };
    say(format_args!("the task is {}", report.status.state));
    Ok(0)
}
