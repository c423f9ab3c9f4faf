//! `eva skill`.

use serde_json::{Value, json};

use super::output;
use crate::error::{At, Result};
use crate::home::Home;
use crate::memory::skills::{self, Rack};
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

pub fn run(home: &Home, Arguments { command, json }: Arguments) -> Result<u8> {
    let workspace = crate::folder::absolute(".".as_ref()).input_at(".")?;
    let racks: Vec<_> = Rack::folders(home, &workspace).into_iter().filter_map(Rack::scan).collect();
    let rows: Vec<_> = match command.unwrap_or(Command::List) {
        Command::Search { text } => {
            skills::search(home, &racks, &text.join(" "), 10, &|_| true)?.0.iter().map(|skill| json!(skill)).collect()
        }
        Command::List => {
            let row = |(dir, skill): (std::path::PathBuf, Result<skills::Skill>)| match skill {
                Ok(skill) => json!(skill),
                Err(error) => {
                    json!({"name": dir.file_name().map(|name| name.to_string_lossy()), "dir": dir, "error": error.to_string()})
                }
            };
            racks.iter().flat_map(|rack| rack.all(&|_| true)).map(row).collect()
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
