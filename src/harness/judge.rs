//! Finds the first thing in a run that is not as its pack expects.

use std::collections::{BTreeMap, VecDeque};

use serde_json::{Value, json};

use super::pack::{Content, Expectation, Pack};
use super::play::Play;
use super::timeline::{Happening, rewrite, unstaged, without_ids};
use crate::error::{At, Result};
use crate::home::cues::{NO_MORE_REPLIES, fits};
use crate::home::stage::Kind;
use crate::memory::facts::{Facts, PERSON};
use crate::task::topic::{self, TopicPattern};
use crate::{folder, memory, text};

/// How many events are shown on either side of a difference.
const AROUND: usize = 4;
/// These would crowd out the events that tell something.
const DULL: [&str; 5] =
    ["/model/requested", "/task/started", "/context/opened", "/sandbox/started", "/script/answered"];

/// `stuck` is why the run could not go on, which an earlier difference may explain.
pub fn first_difference(play: &Play, events: &[Happening], stuck: Option<String>) -> Result<Option<String>> {
    let (at, what) = match in_events(play.pack, events)? {
        Some((at, what)) if at < events.len() || stuck.is_none() => (at, what),
        _ => match stuck.map_or_else(|| at_the_end(play, events), |stuck| Ok(Some(stuck)))? {
            Some(what) => (events.len(), without_ids(&unstaged(play.stage, &what))),
            None => return Ok(None),
        },
    };
    let is_telling = |(place, event): &(usize, &Happening)| *place == at || !DULL.contains(&&*event.topic);
    let shown: Vec<_> = events.iter().enumerate().filter(is_telling).collect();
    let middle = shown.partition_point(|(place, _)| *place < at);
    let line = |(place, event): &(usize, &Happening)| match *place == at {
        true => format!("\n> {}", event.line(1500)),
        false => format!("\n  {}", event.line(160)),
    };
    Ok(Some(
        what + &shown
            .iter()
            .take(middle + 1 + AROUND)
            .skip(middle.saturating_sub(AROUND))
            .map(line)
            .collect::<String>(),
    ))
}

/// With whether a call's arguments must be just those given.
struct Wanted<'a>(&'a Expectation, TopicPattern, bool);

impl Wanted<'_> {
    fn is_met_by(&self, event: &Happening) -> bool {
        let Self(expected, topic, exact) = self;
        let has_no_more = || match expected.payload.get("arguments").filter(|_| *exact) {
            Some(arguments) => fits(&super::record::without_nulls(&event.payload["arguments"]), arguments),
            None => true,
        };
        topic.matches(&event.topic)
            && fits(&expected.payload, &event.payload)
            && has_no_more()
            && expected.has.iter().all(|part| has(&event.payload, part))
    }
}

impl std::fmt::Display for Wanted<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Expectation { topic, task, has, payload, .. } = self.0;
        f.write_str(topic)?;
        task.iter().try_for_each(|task| write!(f, " of {task}"))?;
        [payload]
            .iter()
            .filter(|payload| !payload.is_null())
            .try_for_each(|payload| write!(f, " {}", text::one_line(&payload.to_string(), 1500)))?;
        has.iter().try_for_each(|part| write!(f, " with {part:?}"))
    }
}

fn has(value: &Value, part: &str) -> bool {
    match value {
        Value::String(text) => text.contains(part),
        Value::Array(list) => list.iter().any(|value| has(value, part)),
        Value::Object(members) => members.values().any(|value| has(value, part)),
        _ => false,
    }
}

/// Each task has an order of its own, as children run side by side.
fn in_events(pack: &Pack, events: &[Happening]) -> Result<Option<(usize, String)>> {
    let pattern = |topic: &String| super::timeline::pattern(topic).input_at(topic);
    let wanted = |expected| Ok(Wanted(expected, pattern(&expected.topic)?, pack.recorded));
    let never = pack.never.iter().map(wanted).collect::<Result<Vec<_>>>()?;
    let complete = pack.complete.iter().map(pattern).collect::<Result<Vec<_>>>()?;
    // For each task: what is still expected with how often, and where the last match was.
    let mut ahead = BTreeMap::<&str, (VecDeque<(Wanted, usize)>, usize)>::new();
    for expected in &pack.expect {
        let queue = &mut ahead.entry(expected.task.as_deref().unwrap_or_default()).or_default().0;
        queue.push_back((wanted(expected)?, expected.times.map_or(1, Into::into)));
    }
    for (at, event) in events.iter().enumerate() {
        let forbids =
            |never: &&Wanted| never.0.task.as_ref().is_none_or(|task| *task == event.task) && never.is_met_by(event);
        if let Some(never) = never.iter().find(forbids) {
            return Ok(Some((at, format!("this must never happen: {never}"))));
        }
        let (queue, matched) = ahead.entry(&event.task).or_default();
        match queue.front_mut() {
            Some((next, times)) if next.is_met_by(event) => {
                (*times, *matched) = (*times - 1, at + 1);
                queue.pop_front_if(|(_, times)| *times == 0);
            }
            None if pack.unfinished => {}
            next if complete.iter().any(|topic| topic.matches(&event.topic)) => {
                let expected = next.map_or("nothing more".into(), |(next, _)| next.to_string());
                return Ok(Some((at, format!("expected {expected}\nbut got {}", event.line(300)))));
            }
            _ => {}
        }
    }
    let missing = ahead.iter().filter_map(|(task, (queue, matched))| {
        let (next, _) = queue.front()?;
        let alike = (*matched..events.len()).find(|at| events[*at].task == *task && next.1.matches(&events[*at].topic));
        let ending = if alike.is_some() { "; the next with its topic differs" } else { ", which did not happen" };
        Some((alike.unwrap_or(events.len()), format!("expected {next}{ending}")))
    });
    Ok(missing.min().or_else(|| never.iter().find_map(|never| idle(never, events)).map(|what| (events.len(), what))))
}

/// Why a `never` could not have failed, as when a name in it is misspelt.
fn idle(never: &Wanted, events: &[Happening]) -> Option<String> {
    if let Some(task) = never.0.task.as_ref().filter(|task| !events.iter().any(|event| event.task == **task)) {
        return Some(format!("there was no task {task}, so this checks nothing: never {never}"));
    }
    let alike: Vec<_> =
        events.iter().filter(|event| never.1.matches(&event.topic) && topic::check(&event.topic).is_err()).collect();
    let is_unknown = |key: &&String| !alike.is_empty() && alike.iter().all(|event| event.payload.get(key).is_none());
    let key = never.0.payload.as_object()?.keys().find(is_unknown)?;
    Some(format!("no such event has the field `{key}`, so this checks nothing: never {never}"))
}

fn at_the_end(play: &Play, events: &[Happening]) -> Result<Option<String>> {
    let (pack, done) = (play.pack, ["done".to_owned()]);
    let states = if pack.state.is_empty() { &done[..] } else { &pack.state };
    if let Some(task) = play.task()?.filter(|task| !pack.unfinished && !states.contains(&task.phase.to_string())) {
        let why = task.error.map_or(String::new(), |error| format!(": {error}"));
        return Ok(Some(format!("expected the task to be {}\nbut got /task/{}{why}", states.join(" or "), task.phase)));
    }
    if let Some((number, _)) =
        (1..).zip(&pack.reply).find(|(number, reply)| !play.stage.was_used(Kind::Reply, *number, reply.times()))
    {
        return Ok(Some(format!("expected /model/requested for reply {number}, which was not used up")));
    }
    if !pack.recorded {
        if let Some(number) = (1..=pack.double.len()).find(|number| !play.stage.was_used(Kind::Double, *number, 1)) {
            return Ok(Some(format!("expected /tool/requested for double {number}, which no call has reached")));
        } else if let Some(asked) =
            events.iter().find(|event| event.topic == "/model/failed" && has(&event.payload, NO_MORE_REPLIES))
        {
            return Ok(Some(format!("expected no further request\nbut got {}", asked.line(300))));
        }
    }
    for (path, expected) in &pack.files {
        let place = play.place(path);
        let found = folder::open_file(&place)
            .and_then(|file| text::read(file, text::INPUT_LIMIT))
            .map(|text| unstaged(play.stage, &text));
        let (is_met, wanted) = match expected {
            Content::Exists(exists) => {
                (place.symlink_metadata().is_ok() == *exists, (if *exists { "exist" } else { "be missing" }).into())
            }
            Content::Exactly(whole) => (found.as_ref().is_ok_and(|text| text == whole), format!("be {whole:?}")),
            Content::Has { has } => (found.as_ref().is_ok_and(|text| text.contains(has)), format!("have {has:?}")),
        };
        if !is_met {
            let found =
                found.map_or_else(|error| error.to_string(), |text| format!("{:?}", text::clip(&text, 1500, "cut")));
            return Ok(Some(format!("expected the file {} to {wanted}\nbut got {found}", path.display())));
        }
    }
    let Some(expected) = &pack.memory else { return Ok(None) };
    let (store, project) = (memory::index::Index::open(play.home)?, memory::project_of(&play.workspace, play.home));
    let facts = Facts::new(play.home, &store)?;
    let mut rows = json!(facts.on(&facts.shelves(&project, &play.workspace)?, false)?);
    rewrite(&mut rows, &|text| without_ids(&unstaged(play.stage, text)));
    let mut rows = rows.as_array().cloned().unwrap_or_default();
    rows.iter_mut().filter(|row| row["source"] != PERSON).for_each(|row| row["source"] = "task".into());
    for fact in expected {
        let Some(at) = rows.iter().position(|row| fits(fact, row)) else {
            return Ok(Some(format!("expected memory to have {fact}\nbut got {}", json!(rows))));
        };
        rows.remove(at);
    }
    Ok(rows.first().map(|row| format!("expected nothing more in memory\nbut got {row}")))
}
