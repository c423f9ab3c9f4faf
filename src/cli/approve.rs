//! `eva approve` and `eva deny`.

use super::output::{self, say};
use super::queue::{self, Request};
use crate::error::Result;
use crate::home::Home;
use crate::text::printable;

#[derive(clap::Args)]
pub struct Arguments {
    /// The request's id, as in status.json
    id: Option<String>,
    #[command(flatten)]
    format: output::Format,
}

pub async fn run(home: &Home, Arguments { id, format }: Arguments, approved: bool) -> Result<u8> {
    let show = |verdict: &str, Request { id, place, summary, details, row, .. }: &Request| {
        let details: String = printable(details).lines().map(|line| format!("\n    {line}")).collect();
        let line = printable(&format!("{verdict}{id}  {place}  {summary}")).replace('\n', " ");
        if format.json { row.to_string() } else { line + &details }
    };
    let Some(id) = id else {
        return output::print(queue::waiting(home)?.iter().map(|request| show("", request))).map(|()| 0);
    };
    let (request, idle) = queue::decide(home, &id, approved).await?;
    output::print([show(if approved { "approved: " } else { "denied: " }, &request)])?;
    if let Some(idle) = idle {
        say(super::run::resume(home, &idle, false).await?);
    }
    Ok(0)
}
