//! `eva log`.

use std::path::PathBuf;
use std::time::Duration;

use serde_json::{Value, json};

use super::output::{self, Format, paint};
use crate::error::Result;
use crate::home::Home;
use crate::journal::Writer;
use crate::task::event::{Ended, Event, Record};
use crate::task::trail::{Author, Trail};
use crate::task::{account, index};

const POLL: Duration = Duration::from_millis(50);

#[derive(clap::Args)]
pub struct Arguments {
    /// A task's directory or id
    task: PathBuf,
    /// Go on for as long as a process has the task
    #[arg(long, short)]
    follow: bool,
    /// Also show its descendants' events
    #[arg(long)]
    tree: bool,
    #[command(flatten)]
    format: Format,
}

pub fn run(home: &Home, Arguments { task, follow, tree, format }: Arguments) -> Result<u8> {
    let (id, mut trail, zone) =
        (index::find(home, &task)?, Trail::new(home, tree), std::cell::LazyCell::new(jiff::tz::TimeZone::system));
    let on_terminal = std::io::IsTerminal::is_terminal(&std::io::stdout());
    loop {
        let goes_on = follow && Writer::is_held(&home.task_journal(&id));
        output::stream(|print| {
            trail.read(&id, &mut |author, record| {
                let text = if format.json { row(author, record).to_string() } else { line(author, &record, &zone) };
                print(if format.json && on_terminal { crate::text::printable(&text) } else { text.into() }.as_bytes())
            })
        })?;
        if !goes_on || output::is_closed_within(POLL) {
            return Ok(0);
        }
    }
}

fn row(Author { id, root, .. }: &Author, Record { seq, time, cause, event, .. }: Record) -> Value {
    let cause = match &event {
        Event::Created(origin) => {
            origin.lineage.ancestors.last().map(|parent| format!("{parent}-{}", origin.lineage.cause))
        }
        _ => (cause > 0).then(|| format!("{id}-{cause}")),
    };
    let (source, mut event) = (event.source(), json!(event));
    json!({
        "id": format!("{id}-{seq}"), "time": time, "topic": event["topic"].take(), "task": id,
        "correlation_id": root, "causation_id": cause, "source": source, "payload": event["payload"].take(),
    })
}

fn line(author: &Author, Record { time, event, .. }: &Record, zone: &jiff::tz::TimeZone) -> String {
    let style = match event {
        Event::Done { .. } | Event::Verified { passed: true, .. } => output::GOOD,
        Event::ToolFinished(outcome) if outcome.ended != Ended::Ok => output::BAD,
        Event::Failed { .. }
        | Event::OverBudget { .. }
        | Event::Unverified { .. }
        | Event::Verified { .. }
        | Event::ModelFailed { .. }
        | Event::ToolDenied { .. }
        | Event::ConnectionDenied(_) => output::BAD,
        Event::Waiting(_) | Event::Stopped { .. } | Event::Notice { .. } | Event::Message(_) => output::NOTABLE,
        Event::Created(_) | Event::ToolRequested(_) | Event::ModelReplied { .. } => Default::default(),
        _ => output::FAINT,
    };
    let local = |time: jiff::Timestamp| zone.to_datetime(time).strftime("%m-%d %T").to_string();
    let name = if author.name.is_empty() { String::new() } else { format!("[{}] ", author.name) };
    let topic = json!(event)["topic"].take();
    let text = format!("{:19} {name}{}", topic.as_str().unwrap_or_default(), account::gist(event));
    format!("{} {}", paint(output::FAINT, &time.parse().map_or(time.clone(), local)), paint(style, &text))
}
