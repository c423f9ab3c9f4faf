//! `adapters/NAME.toml`.

use std::collections::BTreeMap;
use std::num::NonZeroU64;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;

use crate::error::{At, Result};
use crate::gate::{Files, Network, Policy, is_standard};
use crate::home::{Env, Home, expand};
use crate::text;
use crate::units::Span;

/// Variables that a manifest may use without their counting as secrets.
const PUBLIC: [&str; 7] = ["EVA_WORKSPACE", "HOME", "PATH", "USER", "LANG", "TZ", "TMPDIR"];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Command,
    Http,
    Mcp,
    Lua,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a command, a URL, or a table of arguments")]
pub enum Health {
    Command(Vec<String>),
    Line(String),
    Call(serde_json::Map<String, Value>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Manifest {
    #[serde(skip)]
    pub name: String,
    #[serde(default)]
    pub description: String,
    pub transport: Transport,
    #[serde(default, deserialize_with = "words")]
    pub command: Vec<String>,
    pub url: Option<String>,
    pub method: Option<String>,
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    pub script: Option<PathBuf>,
    timeout: Option<Span>,
    #[serde(default)]
    pub secrets: Vec<String>,
    #[serde(default)]
    pub env: BTreeMap<String, String>,
    #[serde(default)]
    pub files: Files,
    #[serde(default)]
    pub network: Network,
    pub input_schema: Option<Value>,
    pub output_schema: Option<Value>,
    pub concurrency: Option<NonZeroU64>,
    #[serde(default)]
    pub idempotent: bool,
    pub health: Option<Health>,
}

/// A list of words, or a line for bash.
fn words<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Vec<String>, D::Error> {
    match Value::deserialize(from)? {
        Value::String(line) => Ok(vec!["bash".into(), "-c".into(), line]),
        list => serde_json::from_value(list).map_err(|_| serde::de::Error::custom("expected a list of strings")),
    }
}

pub fn folder(home: &Home) -> PathBuf {
    home.path.join("adapters")
}

/// The names of all that have a manifest, sorted.
/// Those that load.
pub fn all(home: &Home) -> impl Iterator<Item = Manifest> {
    names(home).into_iter().filter_map(|name| Manifest::load(home, &name).ok()?)
}

/// What must be masked in anything that may leave the home: the providers' keys, and the adapters' secrets.
pub fn all_secrets(home: &Home) -> crate::home::secrets::Secrets {
    let names =
        all(home).flat_map(|manifest| manifest.secret_names()).chain(crate::model::catalog::key_variables(home));
    crate::home::secrets::Secrets::new(&home.env, &names.collect::<Vec<_>>(), |_| false)
}

pub fn names(home: &Home) -> Vec<String> {
    let entries = folder(home).read_dir().into_iter().flatten().flatten();
    let name = |entry: std::fs::DirEntry| Some(entry.file_name().to_str()?.strip_suffix(".toml")?.to_owned());
    let mut names: Vec<_> = entries.filter_map(name).filter(|name| !name.starts_with('.')).collect();
    names.sort();
    names
}

/// The names of the manifests, and of the scripts in a generation's folder of capabilities.
pub fn names_with(home: &Home, scripts: &Path) -> Vec<String> {
    let name = |file: PathBuf| Some(file.file_name()?.to_str()?.strip_suffix(".luau")?.to_owned());
    let scripts = crate::folder::entries(scripts).filter_map(name).filter(|name| is_name(name));
    names(home).into_iter().chain(scripts).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
}

/// A manifest that does not load may still have secrets, so any variable that it has the name of counts as one.
pub fn variables_in_broken(home: &Home, name: &str) -> Vec<String> {
    let bytes = std::fs::read(folder(home).join(format!("{name}.toml"))).unwrap_or_default();
    let text = encoding_rs::UTF_8.decode(&bytes).0;
    let words = text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_');
    words.filter(|word| !PUBLIC.contains(word) && home.env.get(word).is_some()).map(String::from).collect()
}

pub fn opening_comment(source: &str) -> String {
    let lines = source.lines().filter(|line| !line.starts_with("--!")).map_while(|line| line.strip_prefix("--"));
    lines.map(str::trim).collect::<Vec<_>>().join(" ")
}

pub fn is_name(name: &str) -> bool {
    let plain = name.chars().all(|c| c.is_alphanumeric() || matches!(c, '-' | '_'));
    plain && !name.is_empty() && !is_standard(name) && !["emit", "glob"].contains(&name)
}

impl Manifest {
    pub fn load(home: &Home, name: &str) -> Result<Option<Self>> {
        let file = folder(home).join(format!("{name}.toml"));
        if name.contains(['/', '\0']) || name.len() > 200 {
            return Ok(None);
        }
        let Some(text) = text::read_optional(&file).input_at(&file)? else { return Ok(None) };
        // The error's own text would quote the line, which may hold a key.
        let place = |error: toml::de::Error| {
            let line = error
                .span()
                .filter(|span| span.end > 0)
                .map(|span| format!("line {}: ", text[..span.start].matches('\n').count() + 1));
            format!("{}{}", line.unwrap_or_default(), error.message())
        };
        let mut manifest = Self { name: name.into(), ..toml::from_str(&text).map_err(place).input_at(&file)? };
        manifest.check().input_at(&file)?;
        for (at, word) in manifest.command.iter_mut().enumerate() {
            let path = folder(home).join(expand(word.as_ref(), &home.user));
            if word.starts_with("~/") || (word.starts_with("./") && (at == 0 || path.exists())) {
                *word = path.components().collect::<PathBuf>().to_string_lossy().into();
            }
        }
        manifest.script = manifest.script.map(|script| folder(home).join(expand(&script, &home.user)));
        Ok(Some(manifest))
    }

    /// A manifest, or else a script in a generation's folder of capabilities. That has no files, hosts or secrets,
    /// and the comment that opens it is its description.
    pub fn find(home: &Home, scripts: &Path, name: &str) -> Result<Option<Self>> {
        let (found, file) = (Self::load(home, name)?, scripts.join(format!("{name}.luau")));
        if found.is_some() || !is_name(name) || name.len() > 200 {
            return Ok(found);
        }
        let Some(source) = text::read_optional(&file).input_at(&file)? else { return Ok(None) };
        let keys = serde_json::json!({"transport": "lua", "script": file, "description": opening_comment(&source)});
        Ok(Some(Self { name: name.into(), ..serde_json::from_value(keys).at(&file)? }))
    }

    fn check(&self) -> Result<(), String> {
        if !is_name(&self.name) {
            return Err("an adapter's name has letters, digits, - and _, and is not that of one of eva's tools".into());
        }
        let given = [
            ("command", !self.command.is_empty()),
            ("url", self.url.is_some()),
            ("script", self.script.is_some()),
            ("method", self.method.is_some()),
            ("headers", !self.headers.is_empty()),
            ("input_schema", self.input_schema.is_some()),
            ("output_schema", self.output_schema.is_some()),
            ("env", !self.env.is_empty()),
        ];
        let takes: &[&str] = match self.transport {
            Transport::Command => &["command", "env", "input_schema", "output_schema"],
            Transport::Http => &["url", "method", "headers", "input_schema", "output_schema"],
            Transport::Lua => &["script", "env", "input_schema", "output_schema"],
            Transport::Mcp if self.url.is_some() => &["url", "headers"],
            Transport::Mcp => &["command", "env"],
        };
        if !given.contains(&(takes[0], true)) {
            return Err(format!("this transport needs `{}`", takes[0]));
        } else if let Some((key, _)) = given.iter().find(|(key, given)| *given && !takes.contains(key)) {
            return Err(format!("`{key}` has no meaning for this transport, which takes: {}", takes.join(", ")));
        } else if self.timeout().is_zero() {
            return Err("`timeout` must be more than 0".into());
        } else if self.transport == Transport::Mcp && matches!(self.health, Some(Health::Call(_))) {
            return Err("`health` must be a command or a URL here".into());
        }
        self.method.iter().try_for_each(|method| {
            method.parse::<reqwest::Method>().map(drop).map_err(|_| format!("`{method}` is no HTTP method"))
        })?;
        self.files.check()
    }

    pub fn timeout(&self) -> Duration {
        self.timeout.map_or(Duration::from_secs(60), |span| span.0)
    }

    /// The variables whose values it gets, and must not show.
    pub fn secret_names(&self) -> Vec<String> {
        let health =
            self.health.iter().filter_map(|health| if let Health::Line(line) = health { Some(line) } else { None });
        let texts = self
            .url
            .iter()
            .chain(self.headers.values())
            .chain(self.env.values())
            .chain(health.filter(|line| line.starts_with("http")));
        let named = texts.flat_map(|text| Env::named_in(text)).filter(|name| !PUBLIC.contains(name));
        named.map(String::from).chain(self.secrets.clone()).collect()
    }

    pub fn has_default(&self, variable: &str) -> bool {
        self.url
            .iter()
            .chain(self.headers.values())
            .chain(self.env.values())
            .any(|text| text.contains(&format!("${{{variable}:-")))
    }

    /// Those that it has in common with the tools, by which a policy can close it too.
    pub fn capabilities(&self) -> Vec<&'static str> {
        let has = [
            ("run", !self.command.is_empty()),
            ("network", self.url.is_some() || !self.network.allow.is_empty()),
            ("write", !self.files.write.is_empty()),
        ];
        has.into_iter().filter_map(|(name, has)| has.then_some(name)).collect()
    }

    /// The rules of its own sandbox. Its relative paths start at the task's workspace.
    pub fn policy(&self, home: &Home, workspace: &Path) -> Policy {
        let mut policy = Policy { name: format!("adapters/{}.toml", self.name), ..Policy::default() };
        (policy.rules.files, policy.rules.network) = (self.files.clone(), self.network.clone());
        policy.rules.files.place(workspace, home);
        policy
    }

    /// What it may read in the home: a folder of its own name, and the files beside its manifest that it runs.
    pub fn own_files(&self, home: &Home) -> Vec<PathBuf> {
        let named = self.command.iter().map(PathBuf::from).chain(self.files.read.clone());
        let beside = named.map(|path| crate::folder::resolve(&path).path).filter(|path| {
            path.parent().is_some_and(|parent| parent.starts_with(folder(home)))
                && path.extension().is_none_or(|ending| ending != "toml")
        });
        beside.chain([folder(home).join(&self.name)]).collect()
    }
}
