//! A schedule's file. What to do with its slots is up to `reflect/scheduler.luau`.

use std::path::{Path, PathBuf};

use jiff::Timestamp;
use jiff::tz::TimeZone;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::calendar::Calendar;
use crate::error::{At, Result};
use crate::folder::read_named;
use crate::task::spec::Spec;
use crate::text;
use crate::units::Span;

#[derive(Deserialize)]
#[serde(expecting = "an object such as {\"schedule\": \"09:00\", \"task\": \"Sum up yesterday\"}")]
struct Written {
    name: Option<String>,
    schedule: String,
    repeat: Option<String>,
    on: Option<Value>,
    timezone: Option<String>,
    enabled: Option<bool>,
    max_delay: Option<Span>,
    notify: Option<String>,
    workspace: Option<PathBuf>,
    policy: Option<String>,
    #[serde(default)]
    priority: i64,
    #[serde(alias = "input")]
    task: String,
    #[serde(flatten, deserialize_with = "each_once")]
    spec: Map<String, Value>,
}

/// A second `done_when` would otherwise take the first one's place.
fn each_once<'de, D: serde::Deserializer<'de>>(members: D) -> Result<Map<String, Value>, D::Error> {
    struct Members;
    impl<'de> serde::de::Visitor<'de> for Members {
        type Value = Map<String, Value>;
        fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            f.write_str("an object")
        }
        fn visit_map<A: serde::de::MapAccess<'de>>(self, mut members: A) -> Result<Self::Value, A::Error> {
            let mut all = Map::new();
            while let Some((key, value)) = members.next_entry::<String, Value>()? {
                all.insert(key.clone(), value)
                    .map_or(Ok(()), |_| Err(serde::de::Error::custom(format!("duplicate field `{key}`"))))?;
            }
            Ok(all)
        }
    }
    members.deserialize_map(Members)
}

pub struct Schedule {
    pub name: String,
    /// When it fires, as written.
    pub words: String,
    pub calendar: Calendar,
    pub enabled: bool,
    pub notify: Option<String>,
    pub workspace: Option<PathBuf>,
    pub policy: Option<String>,
    pub text: String,
    max_delay: Option<Span>,
    task: Map<String, Value>,
}

pub fn is_schedule(file: &Path) -> bool {
    file.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("json"))
}

impl Schedule {
    pub fn load(file: &Path) -> Result<Self> {
        let text = read_named(file, &|_| true)?.ok_or("does not exist").input_at(file)?;
        Self::parse(text, &file.file_stem().unwrap_or_default().to_string_lossy()).input_at(file)
    }

    fn parse(text: String, stem: &str) -> Result<Self, String> {
        let mut written: Written = text::parse_json(&text)?;
        written.spec.shift_remove("$schema");
        let own = "name, schedule, repeat, on, timezone, enabled, max_delay, notify, workspace, priority, task";
        Spec::check(&mut written.spec).map_err(|error| Spec::or_own(error, own))?;
        if written.task.trim().is_empty() {
            return Err("`task` is empty".into());
        }
        let zone = match written.timezone.as_deref().map(str::trim) {
            None => TimeZone::system(),
            Some(name) => TimeZone::get(name).map_err(|_| {
                format!("the system knows no time zone `{name}`; write it like Europe/Paris, or install tzdata")
            })?,
        };
        let word = |text: &str| text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
        let on = written.on.map(|on| word(&on.to_string().replace(['"', '[', ']'], "")));
        let (when, repeat) = (word(&written.schedule), written.repeat.as_deref().map(word));
        let calendar = Calendar::new(&when, repeat.as_deref(), on.as_deref(), zone)
            .map_err(|error| format!("the schedule {:?}: {error}", written.schedule))?;
        let words: Vec<_> = [Some(when), repeat, on, written.timezone].into_iter().flatten().collect();
        let Written {
            name, enabled, max_delay, notify, workspace, policy, priority, task: input, spec: mut task, ..
        } = written;
        task.extend([("input".into(), input.into()), ("priority".into(), priority.into())]);
        let (name, enabled) = (name.unwrap_or(stem.into()), enabled.unwrap_or(true));
        Ok(Self { name, words: words.join(" "), calendar, enabled, notify, workspace, policy, text, max_delay, task })
    }

    /// What the scheduler is told: the schedule, and the slots on either side of `now`.
    pub fn event(&self, now: f64) -> Value {
        let now = Timestamp::from_millisecond((now * 1000.0) as i64).unwrap_or_default();
        let slot = |at: Timestamp| json!({"at": at.as_duration().as_secs_f64(), "text": self.calendar.show(at)});
        json!({
            "name": self.name, "words": self.words, "enabled": self.enabled, "once": self.calendar.once,
            "max_delay": self.max_delay, "task": self.task,
            "now": slot(now), "last": self.calendar.until(now).map(slot), "next": self.calendar.after(now).map(slot),
        })
    }
}
