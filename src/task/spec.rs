//! `task.json`.

use std::num::NonZeroU64;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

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
    /// The keys whose value may be the name of a file.
    pub const FILE_KEYS: [&str; 2] = ["agent", "policy"];

    /// Checks the keys that a model or a script gives, and drops those that say nothing.
    pub fn check(keys: &mut Map<String, Value>) -> Result<(), String> {
        keys.retain(|_, value| !value.is_null() && value != "");
        // A Lua table cannot hold a schema's `null`, so a schema may come as its text.
        if let Some(text) = keys.get("output_schema").and_then(Value::as_str) {
            keys["output_schema"] = crate::text::parse_json(text)?;
        }
        // Nor can it tell an empty list from an empty object.
        keys.retain(|key, value| {
            !(matches!(&**key, "done_when" | "protect") && (*value == json!([]) || *value == json!({})))
        });
        serde_path_to_error::deserialize::<_, Self>(Value::from(keys.clone()))
            .map(drop)
            .map_err(|error| error.to_string())
    }

    /// Adds to an error about an unknown key those that the caller takes besides.
    pub fn or_own(error: String, own: &str) -> String {
        if error.contains("expected one of `agent`") { format!("{error}, or: {own}") } else { error }
    }

    /// The first of the folders that has the file, unless the name is that of a built-in or of a policy in the home.
    pub fn find_file<'a>(name: &str, folders: impl Iterator<Item = &'a Path>) -> Option<PathBuf> {
        let is_path = Path::new(name).extension().is_some() || name.contains('/');
        folders.filter(|_| is_path).map(|folder| folder.join(name)).find(|file| file.is_file())
    }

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
