//! `scenario.toml`.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::{At, Error, Result};
use crate::gate::Budget;
use crate::home::cues::{self, Double, Reply, is_default};
use crate::task::spec::one_or_more;
use crate::task::status::Phase;
use crate::text;
use crate::units::Span;

pub const FILE: &str = "scenario.toml";
const MOST_BYTES: u64 = 256 << 20;
/// 2027-01-01T00:00:00Z.
const START: f64 = 1_798_761_600.0;

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pack {
    pub input: Option<String>,
    /// This and the next four are as the flags of a task. A second policy narrows the first.
    #[serde(deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    pub policy: Vec<String>,
    pub agent: Option<String>,
    #[serde(deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    pub done_when: Vec<String>,
    pub schema: Option<Value>,
    #[serde(skip_serializing_if = "is_default")]
    pub budget: Budget,
    pub start: Option<toml::value::Datetime>,
    pub timeout: Option<Span>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub facts: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub pinned: Vec<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub knowledge: Vec<PathBuf>,
    /// How the task may end.
    #[serde(deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    pub state: Vec<String>,
    /// Every event with one of these topics must be expected.
    #[serde(deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    pub complete: Vec<String>,
    /// No tool runs, and a call is expected with just the arguments given.
    #[serde(skip_serializing_if = "is_default")]
    pub recorded: bool,
    /// Nothing counts that a task does after the last that is expected of it.
    #[serde(skip_serializing_if = "is_default")]
    pub unfinished: bool,
    pub paths: Paths,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub step: Vec<Step>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub reply: Vec<Reply>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub double: Vec<Double>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub expect: Vec<Expectation>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub never: Vec<Expectation>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub files: BTreeMap<PathBuf, Content>,
    /// All the facts and notes at the end.
    pub memory: Option<Vec<Value>>,
}

/// Where things are, beneath the scratch root.
#[derive(Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Paths {
    pub workspace: PathBuf,
    pub task: PathBuf,
    pub home: PathBuf,
    pub user: PathBuf,
    /// The top of a git repository around the workspace, which a pack cannot hold.
    pub checkout: Option<PathBuf>,
    /// More that must exist.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub folders: Vec<PathBuf>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub links: BTreeMap<PathBuf, PathBuf>,
}

impl Default for Paths {
    fn default() -> Self {
        let [workspace, task, home, user] = ["/workspace", "/task", "/eva", "/user"].map(PathBuf::from);
        Self { workspace, task, home, user, checkout: None, folders: Vec::new(), links: BTreeMap::new() }
    }
}

impl Paths {
    /// Each folder of a pack, with the place that it is copied to.
    pub fn parts(&self) -> [(&'static str, &Path); 4] {
        [("root", "/".as_ref()), ("home", &self.home), ("workspace", &self.workspace), ("task", &self.task)]
    }
}

/// What a person or the world does. Its parts happen in this order.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Step {
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub write: BTreeMap<PathBuf, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub append: BTreeMap<PathBuf, String>,
    pub emit: Option<String>,
    pub payload: Option<Value>,
    pub reply: Option<String>,
    pub approve: Option<bool>,
    /// The child whose request is meant.
    pub task: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub rerun: bool,
    /// Further flags for that run.
    pub policy: Option<String>,
    #[serde(deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    pub done_when: Vec<String>,
    pub wait: Option<Span>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expectation {
    pub topic: String,
    pub task: Option<String>,
    /// Texts that occur somewhere in the payload.
    #[serde(default, deserialize_with = "one_or_more", skip_serializing_if = "Vec::is_empty")]
    pub has: Vec<String>,
    pub times: Option<NonZeroUsize>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub payload: Value,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "expected the file's text, true, false or { has = \"text\" }")]
pub enum Content {
    Exists(bool),
    Exactly(String),
    Has { has: String },
}

impl Pack {
    pub fn load(folder: &Path) -> Result<Self> {
        let file = folder.join(FILE);
        let text = text::open(&file).and_then(|file| text::read(file, MOST_BYTES)).input_at(&file)?;

        let pack: Self = toml::from_str(&text).input_at(&file)?;
        pack.check().input_at(&file).map(|()| pack)
    }

    /// Refuses what could never happen, and so never fail.
    fn check(&self) -> Result<(), String> {
        self.start()?;
        for topic in self.expect.iter().chain(&self.never).map(|expected| &expected.topic).chain(&self.complete) {
            super::timeline::pattern(topic)?;
        }
        for state in &self.state {
            serde_json::from_value::<Phase>(state.as_str().into()).map_err(|error| format!("state: {error}"))?;
        }
        for (number, reply) in (1..).zip(&self.reply) {
            if reply.error.is_some() != (reply.text.trim().is_empty() && reply.calls.is_empty()) {
                return Err(format!("reply {number} needs `text` or `calls`, or else `error`"));
            }
        }
        for (number, double) in (1..).zip(&self.double) {
            let outcomes = [double.answer.is_some(), double.error.is_some(), double.timeout];
            let problem = match (&*double.tool, double.adapter.is_empty()) {
                ("", true) => "needs `adapter` or `tool`".into(),
                (tool, true) if !cues::can_be_doubled(tool) => {
                    format!(
                        "can stand for one of: {}",
                        [cues::TOOLS.join(", "), cues::SCRIPT_VALUES.join(", ")].join(", ")
                    )
                }
                (_, true) if double.retry || double.timeout => {
                    "has `retry` or `timeout`, which are for adapters".into()
                }
                (tool, false) if !tool.is_empty() => "has both `adapter` and `tool`".into(),
                _ if outcomes.into_iter().filter(|given| *given).count() != 1 => {
                    "needs one of `answer`, `error` and `timeout`".into()
                }
                _ => continue,
            };
            return Err::<_, String>(problem).map_err(|problem| format!("double {number} {problem}"));
        }
        let stray = |step: &Step| {
            (step.payload.is_some() && step.emit.is_none())
                || (step.task.is_some() && step.approve.is_none())
                || ((step.policy.is_some() || !step.done_when.is_empty()) && !step.rerun)
        };
        let is_about_task = !self.state.is_empty() || self.step.iter().any(|step| step.rerun);
        let problems = [
            (self.policy.len() > 2, "`policy` takes one, or two of which the second narrows the first"),
            (
                self.step.iter().any(stray),
                "in a step, `payload` goes with `emit`, `task` with `approve`, and flags with `rerun`",
            ),
            (self.never.iter().any(|never| never.times.is_some()), "`never` takes no `times`"),
            (self.input.is_none() && is_about_task, "`state` and `rerun` are about a task, and there is no `input`"),
            (
                self.input.is_none() && self.expect.is_empty(),
                "it needs an `input`, or an `[[expect]]` on what its triggers do",
            ),
        ];
        problems.into_iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, problem)| Err(problem.into()))
    }

    /// Seconds since 1970.
    pub fn start(&self) -> Result<f64, String> {
        let Some(start) = &self.start else { return Ok(START) };
        let time = start.to_string().parse::<jiff::Timestamp>();
        time.map(|time| time.as_duration().as_secs_f64()).map_err(|_| "write `start` like 2027-03-01T09:00:00Z".into())
    }
}

/// The packs that these paths are or hold.
pub fn find(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut packs = Vec::new();
    for path in paths {
        let folder =
            path.parent().filter(|_| path.ends_with(FILE)).map_or(path.clone(), |folder| Path::new(".").join(folder));
        match all_in(&folder)? {
            found if found.is_empty() => {
                return Err(Error::usage(format!("{} has no pack", path.display()))
                    .hint(format!("a pack is a folder with a {FILE}")));
            }
            found => packs.extend(found),
        }
    }
    Ok(packs)
}

/// The folder need not exist.
pub fn all_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let (mut walk, mut packs) =
        (walkdir::WalkDir::new(folder).follow_links(true).sort_by_file_name().into_iter(), Vec::new());
    while let Some(entry) = walk.next().filter(|_| folder.exists()).transpose().input_at(folder)? {
        if entry.path().join(FILE).exists() {
            packs.push(entry.into_path());
            walk.skip_current_dir();
        }
    }
    Ok(packs)
}
