//! `eva map`.

use std::cell::Cell;
use std::io::{self, IsTerminal};
use std::num::NonZeroU64;
use std::path::PathBuf;

use indicatif::{ProgressBar, ProgressStyle};
use serde_json::{Map, Value, json};

use super::flags::TaskFlags;
use super::output::{self, say};
use super::{Place, run};
use crate::agent::desk::{self, Errand};
use crate::agent::map::{self, Job, Row};
use crate::error::{Error, Result};
use crate::task::Progress;
use crate::task::event::Event;
use crate::task::launch::Report;
use crate::task::launcher::On;
use crate::task::settings::Launch;
use crate::task::state::State;
use crate::task::status::Phase;
use crate::text;

const MOST_ITEMS: usize = 100_000;

#[derive(clap::Args)]
pub struct Arguments {
    /// Each item's task; `{}` stands for the item
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    input: String,
    /// The map's directory; with the same one, a second run does only what is left
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// A task that gets all the answers, and whose own is printed
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    reduce: Option<String>,
    /// Most items at work at once [default: max_agents in the config]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroU64>,
    /// Where the items run; a reduce always runs here
    #[arg(long, value_name = "local|slurm", value_parser = |word: &str| serde_json::from_value::<On>(json!(word)), conflicts_with = "jobs")]
    on: Option<On>,
    /// The items [default: the lines of standard input]
    #[arg(value_name = "ITEM")]
    items: Vec<String>,
    #[command(flatten)]
    flags: TaskFlags,
}

pub async fn run(place: &Place, Arguments { input, out, reduce, jobs, on, mut items, flags }: Arguments) -> Result<u8> {
    if items.is_empty() {
        if io::stdin().is_terminal() {
            return Err(
                Error::usage("no items were given").hint("pass them as arguments, or as lines on standard input")
            );
        }
        let lines = run::read_piped(text::INPUT_LIMIT / 2)?;
        items = lines.lines().filter(|line| !line.trim().is_empty()).map(String::from).collect();
    }
    if [&input].into_iter().chain(&reduce).chain(&items).any(|text| text.trim().is_empty()) {
        return Err(Error::usage("--input, --reduce or one of the items is empty"));
    }
    if items.len() > MOST_ITEMS {
        return Err(Error::usage(format!("a map may have {MOST_ITEMS} items, and this has {}", items.len()))
            .hint("`split -l` makes several lists of one"));
    }
    let mut launch = flags.launch(out.as_deref(), None)?;
    let (count, reduces) = (items.len() as u64, reduce.is_some());
    let (each, digest) = for_each_item(&mut launch)?;
    let input = Some(json!(Job { input, items, reduce, each, digest }).to_string());
    let launch =
        Launch { input, agent: Some(map::AGENT.into()), scale: count, jobs: jobs.map(Into::into), on, ..launch };

    let (background, bar) = (launch.background, ProgressBar::new(count));
    let report = run::start(place, launch, flags.wait, progress(bar.clone())).await;
    bar.finish_and_clear();
    let report = report?;
    if background {
        return run::accepted(&report, flags.json);
    }
    let done = report.status.state == Phase::Done;
    if flags.json || !reduces {
        let all_done = match place {
            Place::Outside(home) => print_rows(map::rows(home, &State::of(home, &report.status.id)?)?, flags.json)?,
            Place::Inside(desk) => {
                print_rows(desk::send::<Vec<Row>>(desk, &Errand::Rows(report.dir.clone()))?.into_iter(), flags.json)?
            }
        };
        if done && !all_done {
            return Err(Error::fault("an item's task was continued after the map, and is not done")
                .hint("run that task again, or pass --again"));
        }
    }
    if done && reduces && flags.json {
        say(format_args!("the reduced answer is in {}", report.dir.join("result.txt").display()));
    }
    if !done && out.is_none() {
        say(format_args!("with --out {}, the same command does only what is left", report.dir.display()));
    }
    run::report(&Report { result: report.result.filter(|_| reduces && !flags.json), ..report }, false)
}

/// The agent and the checks are those of each item, not of the map.
fn for_each_item(launch: &mut Launch) -> Result<(Map<String, Value>, String)> {
    let agent =
        launch.agent.take().map(|name| crate::script::source::load(&name, &launch.cwd, &|_| true)).transpose()?;
    launch.schema.iter().try_for_each(|schema| crate::agent::compile_schema(schema).map(drop))?;
    launch.shared = agent.iter().flat_map(|script| script.files.clone()).collect();
    let checks = Some(std::mem::take(&mut launch.done_when)).filter(|checks| !checks.is_empty());
    let digest = crate::task::digest("", agent.as_ref());
    let keys = [
        ("agent", json!(agent.map(|script| script.name))),
        ("output_schema", json!(launch.schema.take().map(|schema| schema.to_string()))),
        ("done_when", json!(checks)),
    ];
    Ok((
        keys.into_iter().filter(|(_, value)| !value.is_null()).map(|(key, value)| (key.into(), value)).collect(),
        digest,
    ))
}

/// On a terminal a bar, and everywhere a line for each item that goes wrong.
fn progress(bar: ProgressBar) -> Progress {
    bar.set_style(
        ProgressStyle::with_template("{bar:30} {pos}/{len}  {msg}  {eta} left").unwrap_or(ProgressStyle::default_bar()),
    );
    let usd = Cell::new(0.0);
    Box::new(move |event, lines| match event {
        Event::ChildStarted { .. } | Event::Created(_) | Event::ToolRequested(_) => {}
        Event::ChildEnded { status, .. } if status.state == Phase::Done => {
            usd.set(usd.get() + status.usage.usd);
            bar.set_message(format!("${:.2}", usd.get()));
            bar.set_position((bar.position() + 1).min(bar.length().unwrap_or(0)));
        }
        other => {
            bar.inc(matches!(other, Event::ChildEnded { .. } | Event::ChildRefused { .. }).into());
            bar.suspend(|| say(lines));
        }
    })
}

/// Says whether all are done.
fn print_rows(rows: impl Iterator<Item = Row>, json: bool) -> Result<bool> {
    let mut all_done = true;
    let line = |row: Row| match &row.result {
        _ if json => Some(json!(row).to_string()),
        Value::String(answer) => Some(answer.clone()),
        value => (row.state == "done").then(|| value.to_string()),
    };
    output::print(rows.inspect(|row| all_done &= row.state == "done").filter_map(line))?;
    Ok(all_done)
}
