//! What there is to learn from a task that has ended.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::conversation::Call;
use super::event::Ended;
use super::state::State;
use super::status::Phase;
use crate::home::generation::TRIAL;
use crate::store::Digest;
use crate::text::one_line;

const MOST_CAUSES: usize = 8;
/// Inputs that start with so many words in common are one job.
const JOB_WORDS: usize = 6;

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Feedback {
    /// The start of its input.
    pub about: String,
    /// The same for the tasks that repeat one piece of work.
    pub job: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub generation: Option<String>,
    pub outcome: Phase,
    /// Whether the outcome says something of the agent's work, as a stop, a wait or a model's outage does not.
    pub counts: bool,
    /// How many checks its last answer met.
    pub checks: usize,
    pub steps: u64,
    pub tokens: u64,
    pub usd: f64,
    pub seconds: f64,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub failures: Vec<Failure>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub skills: BTreeSet<String>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub capabilities: BTreeSet<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Failure {
    pub tool: String,
    pub cause: String,
    pub times: u64,
}

/// What a task's state gathers for its feedback.
#[derive(Default)]
pub struct Experience {
    pub skills: BTreeSet<String>,
    capabilities: BTreeSet<String>,
    failures: BTreeMap<(String, String), u64>,
    pub checks: usize,
    pub model_failed: bool,
}

impl Experience {
    pub fn see(&mut self, call: &Call, ended: Ended, result: &str) {
        if call.name == "use" && call.arguments["arguments"].is_object() && self.capabilities.len() < 100 {
            self.capabilities.extend(call.arguments["name"].as_str().map(|name| one_line(name, 100)));
        }
        if ended == Ended::Failed {
            let key = (one_line(&call.name, 40), one_line(crate::text::tail(result, 160), 160));
            if self.failures.len() < MOST_CAUSES || self.failures.contains_key(&key) {
                *self.failures.entry(key).or_default() += 1;
            }
        }
    }
}

impl Feedback {
    pub fn is_verified(&self) -> bool {
        self.outcome == Phase::Done && self.checks > 0
    }
}

impl State {
    pub fn feedback(&self) -> Feedback {
        let (Experience { skills, capabilities, failures, checks, model_failed }, usage) =
            (&self.experience, self.total_usage());
        let generation = self.origin.lineage.generation.clone();
        let is_judged = match self.phase {
            Phase::Done | Phase::Unverified | Phase::OverBudget => true,
            phase => phase == Phase::Failed && !model_failed,
        };
        let failure = |((tool, cause), times): (&(String, String), &u64)| Failure {
            tool: tool.clone(),
            cause: cause.clone(),
            times: *times,
        };
        Feedback {
            about: self.origin.about(),
            job: job_of(&self.origin.input),
            outcome: self.phase,
            counts: is_judged && !generation.as_ref().is_some_and(|name| name.starts_with(TRIAL)),
            generation,
            checks: *checks,
            steps: self.steps,
            tokens: usage.tokens(),
            usd: usage.usd,
            seconds: self.worked_ms as f64 / 1000.0,
            failures: failures.iter().map(failure).collect(),
            skills: skills.clone(),
            capabilities: capabilities.clone(),
        }
    }
}

impl super::settings::Origin {
    pub fn about(&self) -> String {
        let start = self.input.split("\n\n[eva: ").next().unwrap_or_default();
        // A map's input is its job, as JSON that starts with the text for each item.
        let of_map = start.strip_prefix("{\"input\":").filter(|_| !self.takes_replies());
        let of_map =
            of_map.and_then(|rest| serde_json::Deserializer::from_str(rest).into_iter::<String>().next()?.ok());
        one_line(&of_map.map_or(crate::text::head(start, 200).into(), |text| format!("map: {text}")), 120)
    }
}

/// Numbers, paths and names of files are what differs from one run of a job to the next.
fn job_of(input: &str) -> String {
    let line = crate::text::head(input.trim_start(), 400).lines().next().unwrap_or_default().to_lowercase();
    let words = line.split_whitespace().map(|word| word.trim_matches(|c: char| !c.is_alphanumeric()));
    let plain = words.filter(|word| word.chars().all(char::is_alphabetic) && !word.is_empty()).take(JOB_WORDS);
    // Chinese and Japanese have no spaces to go by.
    let plain = plain.collect::<Vec<_>>().join(" ");
    let start =
        if plain.is_empty() { line.chars().filter(|c| c.is_alphabetic()).take(JOB_WORDS).collect() } else { plain };
    Digest::of(start).short()
}

#[cfg(test)]
mod tests {
    use super::job_of;

    #[test]
    fn runs_that_differ_in_numbers_and_paths_are_one_job() {
        assert_eq!(job_of("Book invoice 17 from inbox/a.pdf."), job_of("book invoice 204 from b.pdf\n\nIt is late."));
        assert_ne!(job_of("Book invoice 17"), job_of("Cancel invoice 17"));
        assert_ne!(job_of("整理第1季度的发票"), job_of("删除第1季度的发票"));
    }
}
