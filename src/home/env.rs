//! The environment, filled up from the home's `env` file.

use std::collections::BTreeMap;
use std::path::Path;

use crate::error::{At, Result};
use crate::text;

/// The file's values stay in this table, so no child process inherits them by accident.
#[derive(Default)]
pub struct Env(BTreeMap<String, String>);

impl Env {
    /// The file's variables alone, which is what a service has.
    pub fn stored(file: &Path) -> Result<Self> {
        parse(&text::read_optional(file).input_at(file)?.unwrap_or_default()).input_at(file).map(Self)
    }

    pub fn load(file: &Path) -> Result<Self> {
        let Self(mut variables) = Self::stored(file)?;
        variables.append(&mut Self::of_process().0);
        Ok(Self(variables))
    }

    pub fn of_process() -> Self {
        let set = std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
        Self(set.filter(|(_, value)| !value.is_empty()).collect())
    }

    /// An empty variable counts as unset.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(|value| value.trim()).filter(|value| !value.is_empty())
    }

    /// Replaces each `${NAME}`.
    pub fn expand(&self, text: &str) -> Result<String, String> {
        self.expand_sparing(text, "")
    }

    /// The same, but for one name, whose value is not known yet.
    pub fn expand_sparing(&self, text: &str, spared: &str) -> Result<String, String> {
        let mut expanded = String::new();
        for (plain, name) in pieces(text) {
            if name == Some(spared) {
                expanded.extend([plain, "${", spared, "}"]);
                continue;
            }
            let value = name.map(|name| match name.split_once(":-") {
                Some((name, default)) => Ok(self.get(name).unwrap_or(default)),
                None => self.get(name).ok_or(format!("{name} is not set; the home's `env` file can set it")),
            });
            expanded.extend([plain, value.transpose()?.unwrap_or_default()]);
        }
        Ok(expanded)
    }

    /// The variables that `expand` would need.
    pub fn named_in(text: &str) -> impl Iterator<Item = &str> {
        pieces(text).filter_map(|(_, name)| name).map(|name| name.split(":-").next().unwrap_or(name))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }
}

/// Each run of plain text, with the name of the variable that follows it.
fn pieces(text: &str) -> impl Iterator<Item = (&str, Option<&str>)> {
    text.split_inclusive('}').map(|piece| match piece.strip_suffix('}').and_then(|open| open.rsplit_once("${")) {
        Some((plain, name)) => (plain, Some(name)),
        None => (piece, None),
    })
}

/// Values are literal, as a key may hold a `$`. An error never quotes the line, which may hold a key.
fn parse(text: &str) -> Result<BTreeMap<String, String>, String> {
    let lines = (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let variable = |line: &str| {
        let (name, value) = line.strip_prefix("export ").unwrap_or(line).split_once('=')?;
        let (name, bare, value) = (name.trim(), value, value.trim());
        let value = match value.chars().next() {
            Some(quote @ ('"' | '\'')) => {
                let is_end = |(at, _): &(usize, &str)| {
                    value[at + 2..].trim_start().chars().next().is_none_or(|next| next == '#')
                };
                &value[1..=value[1..].match_indices(quote).find(is_end)?.0]
            }
            _ => bare.split(" #").next()?.split("\t#").next()?.trim(),
        };
        let plain = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        plain.then(|| (name.to_owned(), value.to_owned()))
    };
    lines.map(|(number, line)| variable(line).ok_or(format!("line {number} is not of the form NAME=value"))).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn lines_read_as_people_write_them() {
        let read = super::parse(
            "# keys\nexport A=\"x y\" # note\n\n B = a$b#c # note\nC='='\nD='it's' # Bob's\nE= # none\nF=x\t# y\nG=''",
        )
        .unwrap();
        assert_eq!(read.values().collect::<Vec<_>>(), ["x y", "a$b#c", "=", "it's", "", "x", ""]);
        assert_eq!(super::parse("A=1\nsk-secret").unwrap_err(), "line 2 is not of the form NAME=value");
    }
}
