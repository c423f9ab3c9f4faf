//! `eva skill`.

use serde_json::{Value, json};

use super::output;
use crate::error::Result;
use crate::home::Home;
use crate::home::generation::SKILLS;
use crate::memory::links::Links;
use crate::memory::rack::{self, Rack};
use crate::memory::search::{Effort, Search};
use crate::memory::skills;
use crate::task::index::{self, TrackRecord};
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
    /// Show each skill of this workspace and of the home with its track record, or what is wrong with it
    List,
    /// Show those that bear on a text
    Search {
        #[arg(required = true)]
        text: Vec<String>,
    },
}

pub async fn run(home: &Home, Arguments { command, json }: Arguments) -> Result<u8> {
    let workspace = crate::folder::here()?;
    let folders = Rack::folders(&workspace, home.live(SKILLS));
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
            let records = index::track_records(home)?;
            let row = |(dir, skill): (std::path::PathBuf, Result<skills::Skill>)| match skill
                .and_then(|skill| Ok((Links::of(&dir)?, skill)))
            {
                Ok((links, skill)) => {
                    let TrackRecord { uses, done, tokens, usd } = records.get(&skill.name).copied().unwrap_or_default();
                    let (mut row, each) = (json!(skill), |sum: f64| (uses > 0).then(|| sum / uses as f64));
                    (row["uses"], row["success_rate"]) = (uses.into(), json!(each(done as f64)));
                    (row["mean_tokens"], row["mean_usd"], row["links"]) =
                        (json!(each(tokens as f64)), json!(each(usd)), json!(links));
                    row
                }
                Err(error) => {
                    json!({"name": dir.file_name().map(|name| name.to_string_lossy()), "dir": dir, "error": error.to_string()})
                }
            };
            folders.iter().flat_map(|folder| skills::all_in(folder)).map(row).collect()
        }
    };
    output::rows(json, rows, line).map(|()| 0)
}

fn line(row: &Value) -> String {
    let about = row["error"].as_str().map_or_else(
        || one_line(row["description"].as_str().unwrap_or_default(), 120),
        |error| format!("broken: {error}"),
    );
    let [rate, tokens, usd] =
        ["success_rate", "mean_tokens", "mean_usd"].map(|key| row[key].as_f64().unwrap_or_default());
    let record = row["uses"].as_u64().filter(|uses| *uses > 0);
    let record =
        record.map(|uses| format!("{uses} uses, {:.0}% done, {tokens:.0} tokens and ${usd:.4} each", 100.0 * rate));
    let links = row["links"].as_object().into_iter().flatten().filter_map(|(kind, names)| {
        let names: Vec<_> = names.as_array()?.iter().filter_map(Value::as_str).collect();
        (!names.is_empty()).then(|| format!("{} {}", kind.replace('_', " "), names.join(", ")))
    });
    let notes: String = record.into_iter().chain(links).map(|note| format!(" [{note}]")).collect();
    format!("{:24} {about}{notes}", row["name"].as_str().unwrap_or_default())
}
