//! `eva log`.

use std::path::PathBuf;

use serde_json::{Value, json};

use super::output;
use crate::error::Result;
use crate::home::Home;
use crate::journal::Reader;
use crate::task::event::{Event, Record};
use crate::task::index;
use crate::text::one_line;

#[derive(clap::Args)]
pub struct Arguments {
    /// A task's directory or id
    task: PathBuf,
    /// One JSON object a line
    #[arg(long)]
    json: bool,
}

pub fn run(home: &Home, Arguments { task, json }: Arguments) -> Result<u8> {
    let id = index::find(home, &task)?;
    let (mut reader, mut outcome) = (Reader::open(&home.task_journal(&id))?, Ok(0));
    let records = std::iter::from_fn(|| reader.next::<Record>().map_err(|error| outcome = Err(error)).ok()?);
    let mut root = String::new();
    let events = records.map(|Record { seq, time, cause, event, .. }| {
        let mut cause = (cause > 0).then(|| format!("{id}-{cause}"));
        if let Event::Created(origin) = &event {
            root = origin.root().into();
            cause = origin.lineage.ancestors.last().map(|parent| format!("{parent}-{}", origin.lineage.cause));
        }
        let (source, mut event) = (event.source(), json!(event));
        json!({
            "id": format!("{id}-{seq}"), "time": time, "topic": event["topic"].take(), "task": id, "correlation_id": root,
            "causation_id": cause, "source": source, "payload": event["payload"].take(),
        })
    });
    let line = |event: &Value| {
        let [time, topic] = ["time", "topic"].map(|key| event[key].as_str().unwrap_or_default());
        format!("{time} {topic:20} {}", one_line(&event["payload"].to_string(), 160))
    };
    output::rows(json, events, line)?;
    outcome
}
