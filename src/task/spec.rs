//! `task.json`.

use std::num::NonZeroU64;
use std::path::PathBuf;

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

use crate::gate::Budget;

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an object such as {\"done_when\": [\"make test\"]}")]
pub struct Spec {
    pub agent: Option<String>,
    pub model: Option<String>,
    pub policy: Option<String>,
    pub budget: Budget,
    #[serde(deserialize_with = "one_or_more")]
    pub done_when: Vec<String>,
    #[serde(deserialize_with = "one_or_more")]
    pub protect: Vec<PathBuf>,
    pub output_schema: Option<Value>,
    pub confirm: bool,
    pub attempts: Option<NonZeroU64>,
}

impl Spec {
    /// The first key whose edit would weaken or alter a task that has begun.
    pub fn forbidden_edit(&self, before: &Self) -> Option<&'static str> {
        let edits = [
            ("done_when", !before.done_when.iter().all(|check| self.done_when.contains(check))),
            ("protect", !before.protect.iter().all(|path| self.protect.contains(path))),
            ("output_schema", before.output_schema.is_some() && self.output_schema != before.output_schema),
            ("confirm", before.confirm && !self.confirm),
            ("policy", before.policy.is_some() && self.policy.is_none()),
            ("attempts", self.attempts != before.attempts),
        ];
        edits.into_iter().find_map(|(key, forbidden)| forbidden.then_some(key))
    }
}

/// A list of strings, or one string for a list of one.
pub fn one_or_more<'de, D: Deserializer<'de>, T: From<String>>(deserializer: D) -> Result<Vec<T>, D::Error> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Given {
        One(String),
        More(Vec<String>),
    }
    let strings = match Option::deserialize(deserializer)? {
        Some(Given::One(one)) => vec![one],
        Some(Given::More(more)) => more,
        None => Vec::new(),
    };
    match strings.iter().any(|string| string.trim().is_empty()) {
        true => Err(serde::de::Error::custom("an entry is empty")),
        false => Ok(strings.into_iter().map(T::from).collect()),
    }
}
