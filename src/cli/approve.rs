//! `eva approve` and `eva deny`.

use super::output;
use crate::error::Result;
use crate::home::Home;
use crate::task::index::{self, Pending};
use crate::task::remote;

#[derive(clap::Args)]
pub struct Arguments {
    /// The request's id, as in status.json
    id: Option<String>,
    /// One JSON object a line
    #[arg(long)]
    json: bool,
}

pub async fn run(home: &Home, Arguments { id, json }: Arguments, approved: bool) -> Result<u8> {
    let line = |request: &Pending| format!("{}  {}  {}", request.id, request.dir.display(), request.subject);
    let Some(id) = id else { return output::rows(json, index::pending(home)?, line).map(|()| 0) };
    let request = index::decide(home, &id, approved)?;
    let idle = remote::wake(home, &request.task, &id).await?;
    output::rows(json, [request], |request| {
        format!("{}: {}", if approved { "approved" } else { "denied" }, request.subject)
    })?;
    if let Some(idle) = idle {
        super::run::resume(home, &idle).await?;
    }
    Ok(0)
}
