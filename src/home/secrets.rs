//! Keeps the values of keys out of results and records.

use std::borrow::Cow;

use serde_json::Value;

use super::Env;

/// Shorter values are placeholders such as `ollama`, and masking them would mangle ordinary text.
const SHORTEST: usize = 12;
const SECRET_ENDINGS: [&str; 7] = ["API_KEY", "ACCESS_KEY", "SECRET_KEY", "PRIVATE_KEY", "TOKEN", "SECRET", "PASSWORD"];

/// Each secret's value, with the mask that stands for it. The longest comes first, as one may hold another.
#[derive(Default)]
pub struct Secrets(Vec<(String, String)>);

impl Secrets {
    /// Takes the variables in `keys`, and those that are named like a secret unless `shown` accepts them.
    pub fn new(env: &Env, keys: &[String], shown: impl Fn(&str) -> bool) -> Self {
        let secret = |name: &str, value: &str| {
            let named_so = SECRET_ENDINGS.iter().any(|ending| name.ends_with(ending)) && !value.starts_with('/');
            keys.iter().any(|key| key == name) || (named_so && !shown(name))
        };
        let found = env.iter().filter(|(name, value)| value.trim().len() >= SHORTEST && secret(name, value));
        Self::of(found)
    }

    /// What a manifest calls a secret is one, however short, also in the spellings that JSON and URLs give it.
    pub fn declared(env: &Env, names: &[String]) -> Self {
        let spellings = |value: &str| {
            let json = Value::from(value).to_string();
            // Servers quote the parts of an address by themselves.
            let parts = value
                .split(['/', '?', '&', '=', '#'])
                .skip(3)
                .filter(|part| value.contains("://") && part.len() >= 12)
                .map(String::from);
            let whole = [
                value.into(),
                json[1..json.len() - 1].to_owned(),
                url::form_urlencoded::byte_serialize(value.as_bytes()).collect(),
            ];
            whole.into_iter().chain(parts).collect::<Vec<_>>()
        };
        let found = names.iter().filter_map(|name| Some((&**name, env.get(name).filter(|value| value.len() >= 4)?)));
        Self::of(found.flat_map(|(name, value)| spellings(value).into_iter().map(move |spelling| (name, spelling))))
    }

    fn of<'a>(found: impl Iterator<Item = (&'a str, impl AsRef<str>)>) -> Self {
        let mut secrets: Vec<_> =
            found.map(|(name, value)| (value.as_ref().trim().to_owned(), format!("[masked {name}]"))).collect();
        secrets.dedup();
        secrets.sort_by_key(|(value, _)| std::cmp::Reverse(value.len()));
        Self(secrets)
    }

    pub fn mask<'a>(&self, text: impl Into<Cow<'a, str>>) -> Cow<'a, str> {
        let replace = |text: Cow<'a, str>, (value, mask): &(String, String)| match text.contains(value) {
            true => text.replace(value, mask).into(),
            false => text,
        };
        self.0.iter().fold(text.into(), replace)
    }

    /// The way back, which is right only for a text that had no mask of its own.
    pub fn unmask(&self, text: String) -> String {
        self.0.iter().fold(text, |text, (value, mask)| text.replace(mask, value))
    }

    pub fn occur_in_bytes(&self, bytes: &[u8]) -> bool {
        self.0.iter().any(|(value, _)| memchr::memmem::find(bytes, value.as_bytes()).is_some())
    }

    /// Whether a JSON text may have a secret in it.
    pub fn occur_in(&self, json: &str) -> bool {
        self.0.iter().any(|(value, _)| json.contains(Value::from(value.as_str()).to_string().trim_matches('"')))
    }

    /// Masks every string in a value, except under the keys in `spared`.
    pub fn mask_value(&self, value: &mut Value, spared: &[&str]) {
        match value {
            Value::String(text) => *text = self.mask(std::mem::take(text)).into(),
            Value::Array(list) => list.iter_mut().for_each(|value| self.mask_value(value, spared)),
            Value::Object(members) => {
                members
                    .iter_mut()
                    .filter(|(key, _)| !spared.contains(&key.as_str()))
                    .for_each(|(_, value)| self.mask_value(value, spared));
            }
            _ => {}
        }
    }

    /// A mask that is in the text, and so stands where a real value was.
    pub fn mask_in(&self, text: &str) -> Option<&str> {
        self.0.iter().map(|(_, mask)| mask.as_str()).find(|mask| text.contains(mask))
    }
}
