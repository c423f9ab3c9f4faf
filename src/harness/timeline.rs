//! All the events of a scenario in one order, with nothing in them that differs from run to run.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::error::Result;
use crate::home::Home;
use crate::home::stage::{Note, Stage};
use crate::journal::{Position, Reader};
use crate::task::bulletin::{Entry, HomeEvent};
use crate::task::event::{Event, Record};
use crate::task::topic::TopicPattern;
use crate::text::one_line;

/// Those under eva's own names that a timeline can have.
const OWN_TOPICS: &str = "/task/created /task/started /task/configured /task/message /task/notice /task/verified /task/done \
    /task/waiting /task/failed /task/over_budget /task/unverified /task/stopped /check/requested /sandbox/started \
    /model/requested /model/replied /model/failed /tool/requested /tool/denied /tool/finished /network/connected \
    /network/denied /adapter/called /child/started /child/ended /child/refused /child/reported /approval/requested \
    /approval/decided /context/opened /context/noted /context/rewritten /context/measured /memory/remembered \
    /memory/embedding /script/answered /script/prompted /script/raised /trigger/dead_letter /trigger/paused /trigger/said \
    /trigger/notified /schedule/missed /child/submitted /child/job_closed /context/loaded /evolve/proposed /evolve/denied /evolve/activated \
    /evolve/rolled_back /evolve/regressed";

pub struct Happening {
    /// The name of a child, or empty.
    pub task: String,
    pub topic: String,
    pub payload: Value,
}

pub fn pattern(topic: &str) -> Result<TopicPattern, String> {
    TopicPattern::among(topic, OWN_TOPICS)
}

/// Paths as the pack has them.
pub fn unstaged(stage: &Stage, text: &str) -> String {
    text.replace(&*stage.root.to_string_lossy(), "")
}

/// Changes each string in a value.
pub fn rewrite(value: &mut Value, change: &impl Fn(&str) -> String) {
    match value {
        Value::String(text) => *text = change(text),
        Value::Array(list) => list.iter_mut().for_each(|value| rewrite(value, change)),
        Value::Object(members) => members.values_mut().for_each(|value| rewrite(value, change)),
        _ => {}
    }
}

/// Puts `ID` for each id of a task, a fact or a request.
pub fn without_ids(text: &str) -> String {
    let is_digit = |c: char| c.is_ascii_alphanumeric();
    let plain = |piece: &'_ str| match piece.trim_end_matches(|c| !is_digit(c)) {
        word if crate::units::is_id(word) => format!("ID{}", &piece[word.len()..]),
        _ => piece.to_owned(),
    };
    text.split_inclusive(|c| !is_digit(c)).map(plain).collect()
}

impl Happening {
    pub fn line(&self, bytes: usize) -> String {
        let whose = if self.task.is_empty() { String::new() } else { format!("[{}] ", self.task) };
        format!("{whose}{} {}", self.topic, one_line(&self.payload.to_string(), bytes))
    }

    /// Its line in the story of a run, if it is a step.
    pub fn told(&self) -> Option<String> {
        let (payload, text) = (&self.payload, |value: &Value| one_line(value.as_str().unwrap_or_default(), 200));
        let line = match &*self.topic {
            "/task/created" => format!("task: {}", text(&payload["input"])),
            "/task/message" => format!("message: {}", text(&payload["text"])),
            "/model/replied" if payload["reply"]["text"] != "" => format!("model: {}", text(&payload["reply"]["text"])),
            "/tool/requested" => {
                format!("- {} {}", text(&payload["name"]), one_line(&payload["arguments"].to_string(), 200))
            }
            "/tool/finished" => format!("  {}: {}", text(&payload["ended"]), text(&payload["text"])),
            "/tool/denied" => format!("- {} is denied: {}", text(&payload["call"]["name"]), text(&payload["reason"])),
            "/approval/decided" => {
                (if payload["approved"] == true { "a person approves" } else { "a person refuses" }).into()
            }
            "/task/done" => "done".into(),
            "/task/waiting" => format!("waiting {}", text(&payload["question"])),
            topic => format!("{}: {}", topic.strip_prefix("/task/")?, text(payload.get("error")?)),
        };
        Some(if self.task.is_empty() { line } else { format!("[{}] {line}", self.task) })
    }
}

#[derive(Default)]
struct Followed {
    name: String,
    /// The task of a trigger's own calls has no life worth expecting.
    backstage: bool,
    position: Position,
    seq: u64,
}

struct Timeline<'a> {
    home: &'a Home,
    tasks: BTreeMap<String, Followed>,
    events: Vec<Happening>,
}

/// The home's journal gives the order. A task's events stand where it next changes state, or starts a child.
pub fn read(home: &Home, stage: &Stage) -> Result<Vec<Happening>> {
    let mut timeline = Timeline { home, tasks: BTreeMap::new(), events: Vec::new() };
    let (mut notes, mut reader) = (
        stage.notes()?.into_iter().peekable(),
        home.journal().exists().then(|| Reader::open(&home.journal())).transpose()?,
    );
    loop {
        let before = reader.as_ref().map_or(0, |reader| reader.position.offset);
        let entry = reader.as_mut().map_or(Ok(None), Reader::next::<Entry>)?;
        while let Some(Note { topic, payload, .. }) = notes.next_if(|note| note.at <= before || entry.is_none()) {
            timeline.events.push(Happening { task: String::new(), topic, payload });
        }
        match entry {
            Some(Entry { event: HomeEvent::Emitted(event), .. }) => {
                timeline.events.push(Happening { task: String::new(), topic: event.topic, payload: event.payload })
            }
            Some(Entry { task: Some(id), head: Some(head), .. }) => {
                timeline.follow(&id, &|task| task.position.hash == head)?
            }
            Some(_) => {}
            None => break,
        }
    }
    timeline.tasks.keys().cloned().collect::<Vec<_>>().iter().try_for_each(|id| timeline.follow(id, &|_| false))?;
    timeline
        .events
        .iter_mut()
        .for_each(|event| rewrite(&mut event.payload, &|text| without_ids(&unstaged(stage, text))));
    Ok(timeline.events)
}

impl Timeline<'_> {
    fn follow(&mut self, id: &str, is_far_enough: &dyn Fn(&Followed) -> bool) -> Result<()> {
        let (mut task, mut reader) =
            (self.tasks.remove(id).unwrap_or_default(), Reader::open(&self.home.task_journal(id))?);
        reader.skip_to(task.position.clone())?;
        while let Some(Record { event, seq, .. }) = if is_far_enough(&task) { None } else { reader.next()? } {
            if let Event::Created(origin) = &event {
                (task.name, task.backstage) = (origin.name(), origin.is_triggers_own());
                if let Some(parent) = origin.lineage.ancestors.last() {
                    self.follow(parent, &|parent| parent.seq >= origin.lineage.cause)?;
                }
            }
            (task.position, task.seq) = (reader.position.clone(), seq);
            let mut event = json!(event);
            let topic = event["topic"].as_str().unwrap_or_default().to_owned();
            if !(task.backstage && topic.starts_with("/task/")) {
                self.events.push(Happening { task: task.name.clone(), topic, payload: event["payload"].take() });
            }
        }
        self.tasks.insert(id.into(), task);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_topic_of_a_tasks_journal_can_be_expected() {
        let refusal = serde_json::from_str::<super::Event>(r#"{"topic": "?"}"#).unwrap_err().to_string();
        let topics: Vec<_> = refusal.split('`').filter(|word| word.starts_with('/')).collect();
        assert!(
            topics.len() > 30
                && topics.iter().all(|topic| super::OWN_TOPICS.split_whitespace().any(|own| own == *topic))
        );
    }
}
