//! `eva dead-letters`.

use super::output::{self, say};
use crate::error::{Error, Result};
use crate::home::Home;
use crate::reflect::letters::{self, Row};
use crate::text::one_line;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// One JSON object a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Hand them to their triggers again
    Retry(Chosen),
    /// Forget them
    Drop(Chosen),
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
struct Chosen {
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Every dead letter
    #[arg(long)]
    all: bool,
}

pub fn run(home: &Home, Arguments { command, json }: Arguments) -> Result<u8> {
    let mut rows = letters::list(home)?;
    if let Some(Command::Retry(Chosen { ids, all }) | Command::Drop(Chosen { ids, all })) = &command {
        if let Some(id) = ids.iter().find(|id| !rows.iter().any(|row| row.id == **id)) {
            return Err(Error::usage(format!("there is no dead letter {id}")).hint("`eva dead-letters` lists them"));
        }
        rows.retain(|row| *all || ids.contains(&row.id));
        let retry = matches!(command, Some(Command::Retry(_)));
        let running = rows.iter().map(|row| row.send(home, retry)).collect::<Result<Vec<_>>>()?;
        if retry && running.contains(&false) {
            say("what belongs to a trigger that is not running is retried when `eva reflect` next starts it");
        }
    }
    let line = |Row { id, trigger, kind, error, event, .. }: &Row| {
        let about = event.as_ref().and_then(|event| event.get("path").or(event.get("topic"))?.as_str());
        let name = trigger.file_name().unwrap_or_default().display();
        format!("{id}  {name}  {kind} {}  {}", about.unwrap_or_default(), one_line(error, 300))
    };
    output::rows(json, rows, line).map(|()| 0)
}
