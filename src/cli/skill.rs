//! `eva skill`.

use serde_json::{Value, json};

use super::output;
use crate::error::{At, Result};
use crate::home::Home;
use crate::memory::rack::{self, Rack};
use crate::memory::search::{Effort, Search};
use crate::memory::skills;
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
    /// Show each skill of this workspace and of the home, or what is wrong with it
    List,
    /// Show those that bear on a text
    Search {
        #[arg(required = true)]
        text: Vec<String>,
    },
}

pub async fn run(home: &Home, Arguments { command, json }: Arguments) -> Result<u8> {
    let workspace = crate::folder::absolute(".".as_ref()).input_at(".")?;
    let folders = Rack::folders(home, &workspace);
    let rows: Vec<_> = match command.unwrap_or(Command::List) {
        Command::Search { text } => {
            let question = text.join(" ");
            let search = Search::new(home, &question, Effort::Thorough);
            let racks = folders
                .into_iter()
                .filter_map(|folder| Rack::open(&search, folder, &|_| true).transpose())
                .collect::<Result<Vec<_>>>()?;
            let found = rack::find(&search, &racks, 10, &|_| true).await?;
            search.problems.take().into_iter().for_each(output::say);
            found
                .iter()
                .map(|card| json!({"name": card.name, "description": card.description, "dir": card.dir}))
                .collect()
        }
        Command::List => {
            let row = |(dir, skill): (std::path::PathBuf, Result<skills::Skill>)| match skill {
                Ok(skill) => json!(skill),
                Err(error) => {
                    json!({"name": dir.file_name().map(|name| name.to_string_lossy()), "dir": dir, "error": error.to_string()})
                }
            };
            folders.iter().flat_map(|folder| skills::all_in(folder)).map(row).collect()
        }
    };
    let line = |row: &Value| {
        let about = row["error"].as_str().map_or_else(
            || one_line(row["description"].as_str().unwrap_or_default(), 120),
            |error| format!("broken: {error}"),
        );
        format!("{:24} {about}", row["name"].as_str().unwrap_or_default())
    };
    output::rows(json, rows, line).map(|()| 0)
}
