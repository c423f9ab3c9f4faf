//! Turns the `mcpServers` JSON of other programs into manifests.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::manifest::{self, Manifest};
use crate::error::{At, Result};
use crate::home::shapes::secret_shape;
use crate::home::{Env, Home};
use crate::text;

/// A variable or a header with one of these in its name is kept out of the manifest.
const SECRET_WORDS: [&str; 11] =
    ["HEADER", "_PWD", "KEY", "TOKEN", "SECRET", "PASS", "AUTH", "COOKIE", "CREDENTIAL", "DSN", "_PAT"];
const DOWNLOADERS: [&str; 5] = ["npx", "uvx", "pipx", "bunx", "pnpx"];

#[derive(Default, Deserialize)]
#[serde(default)]
struct Server {
    #[serde(rename = "type")]
    kind: String,
    description: Option<String>,
    command: Option<String>,
    args: Vec<Value>,
    env: Map<String, Value>,
    cwd: Option<String>,
    #[serde(alias = "serverUrl", alias = "httpUrl")]
    url: Option<String>,
    headers: Map<String, Value>,
    disabled: bool,
}

#[derive(serde::Serialize)]
pub struct Imported {
    pub name: String,
    /// The manifest, unless there is an error.
    pub file: Option<PathBuf>,
    pub error: Option<String>,
    /// What its owner must still see to.
    pub notes: Vec<String>,
}

pub fn import(home: &Home, file: &Path) -> Result<Vec<Imported>> {
    let text = std::fs::File::open(file).and_then(|opened| text::read(opened, text::INPUT_LIMIT)).input_at(file)?;
    let all: Value = text::parse_json(&text).input_at(file)?;
    let servers =
        ["mcpServers", "servers"].iter().find_map(|key| all[key].as_object().filter(|servers| !servers.is_empty()));
    let import = |(name, server): (&String, &Value)| {
        let server: Value = server
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.clone(), value.clone()))
            .collect();
        let name = name.replace(|c: char| !c.is_alphanumeric() && c != '_', "-").trim_matches('-').to_owned();
        let name = if manifest::is_name(&name) { name } else { format!("{name}-mcp") };
        let mut draft = Draft { home, name: &name, notes: Vec::new(), secrets: BTreeMap::new() };
        let written = serde_path_to_error::deserialize(server)
            .map_err(|error| error.to_string())
            .and_then(|server| draft.write(server));
        Imported { notes: draft.notes, error: written.clone().err(), file: written.ok().flatten(), name }
    };
    Ok(servers.ok_or("has no servers under `mcpServers`").input_at(file)?.iter().map(import).collect())
}

struct Draft<'a> {
    home: &'a Home,
    name: &'a str,
    notes: Vec<String>,
    /// What goes into the home's `env` file.
    secrets: BTreeMap<String, String>,
}

fn plain(value: &Value) -> String {
    value
        .as_str()
        .map_or_else(|| value.to_string(), Into::into)
        .replace("${env:", "${")
        .replace("${input:", "${")
        .replace("${workspaceFolder}", "${EVA_WORKSPACE}")
}

impl Draft<'_> {
    fn write(&mut self, server: Server) -> Result<Option<PathBuf>, String> {
        let file = self.home.folder("adapters").map_err(|error| error.to_string())?.join(format!("{}.toml", self.name));
        if server.disabled {
            self.notes.push("it is disabled, and was left out".into());
            return Ok(None);
        } else if file.exists() {
            return Err(format!("{} exists, and was left as it is", file.display()));
        } else if server.kind == "sse" {
            return Err("it uses the older SSE transport; give the address of its streamable HTTP one".into());
        }
        let description = server.description.clone().unwrap_or(format!("The MCP server {}", self.name));
        let mut text = format!("description = {}\ntransport = \"mcp\"\n", json!(description));
        match (&server.url, &server.command) {
            (Some(url), _) => {
                let holds_key = url.contains(['?', '@']) || url.split('/').skip(3).any(|part| part.len() >= 20);
                text += &format!("url = {}\n", json!(self.value("URL", &url.clone().into(), holds_key)?));
                text += &self.table("headers", &server.headers)?;
            }
            (_, Some(program)) if !program.trim().is_empty() => text += &self.command(program, &server)?,
            _ => return Err("it has neither a command nor a url".into()),
        }
        self.save(&file, &text).map_err(|error| error.to_string())?;
        let manifest = Manifest::load(self.home, self.name)
            .inspect_err(|_| drop(std::fs::remove_file(&file)))
            .map_err(|error| error.to_string())?;
        let unset = manifest
            .iter()
            .flat_map(Manifest::secret_names)
            .filter(|name| self.home.env.get(name).is_none() && !self.secrets.contains_key(name));
        self.notes.extend(unset.map(|name| format!("it needs {name} in the home's `env` file")).collect::<Vec<_>>());
        Ok(Some(file))
    }

    fn command(&mut self, program: &str, server: &Server) -> Result<String, String> {
        let words: Vec<_> = [program.to_owned()].into_iter().chain(server.args.iter().map(plain)).collect();
        if words.iter().any(|word| Env::named_in(word).next().is_some()) {
            self.notes.push(
                "variables are not filled in in `command`; write their values there, or pass them in `env`".into(),
            );
        }
        if secret_shape(&words.join(" ")).is_some() {
            self.notes.push("its `command` seems to hold a secret, which is not masked there; pass it in `env` if the server allows".into());
        }
        if DOWNLOADERS.iter().any(|name| Path::new(program).ends_with(name)) {
            self.notes.push(format!("{program} would download it for every task; install it and name its program, or allow the registry's hosts"));
        }
        // A program needs what is installed beside it, and a script its own project.
        let needed = |word: &String| {
            let path = &Some(crate::home::expand(word.as_ref(), &self.home.user))
                .filter(|path| path.is_absolute() && path.exists())?;
            let is_project = |folder: &&Path| {
                ["pyvenv.cfg", "package.json", "pyproject.toml", "requirements.txt"]
                    .iter()
                    .any(|mark| folder.join(mark).exists())
            };
            let project =
                path.ancestors().skip(1).take_while(|folder| !self.home.user.starts_with(folder)).find(is_project);
            let is_script =
                path.extension().is_some_and(|ending| ["py", "js", "mjs", "ts"].iter().any(|known| ending == *known));
            let beside = path
                .parent()
                .filter(|folder| is_script && !self.home.user.starts_with(folder) && *folder != Path::new("/tmp"));
            Some(project.or(beside).filter(|_| path.is_file()).unwrap_or(path).to_owned())
        };
        let base = |venv: &PathBuf| {
            let config = std::fs::read_to_string(venv.join("pyvenv.cfg")).ok()?;
            Some(Path::new(config.lines().find_map(|line| line.strip_prefix("home = "))?).parent()?.to_owned())
        };
        let mut read: Vec<_> = words.iter().chain(&server.cwd).filter_map(needed).collect();
        read.extend(read.iter().filter_map(base).filter(|base| !self.home.user.starts_with(base)).collect::<Vec<_>>());
        read.dedup();
        let enter = server.cwd.iter().flat_map(|cwd| ["sh", "-c", "cd \"$0\" && exec \"$@\"", cwd]).map(String::from);
        let (command, env) = (json!(enter.chain(words).collect::<Vec<_>>()), self.table("env", &server.env)?);
        self.notes.push(
            "its sandbox has no network and writes nowhere, until [network] and [files] in its manifest say so".into(),
        );
        Ok(format!(
            "command = {command}\n{env}\n[files]\nread = {}\nwrite = []\n\n[network]\nallow = []\n",
            json!(read)
        ))
    }

    fn table(&mut self, key: &str, entries: &Map<String, Value>) -> Result<String, String> {
        let line = |(name, value): (&String, &Value)| {
            let text = plain(value);
            let is_setting = text.parse::<bool>().is_ok()
                || (text.len() < 6 && text.parse::<f64>().is_ok())
                || (text.starts_with('/') && Path::new(&text).exists());
            let secret = !is_setting
                && (SECRET_WORDS.iter().any(|word| name.to_uppercase().contains(word))
                    || secret_shape(&text).is_some());
            Ok(format!("{} = {}\n", json!(name), json!(self.value(name, value, secret)?)))
        };
        let lines = entries.iter().map(line).collect::<Result<String, String>>()?;
        Ok(if lines.is_empty() { lines } else { format!("\n[{key}]\n{lines}") })
    }

    /// A secret becomes a variable, so that it is masked in what the server returns.
    fn value(&mut self, name: &str, value: &Value, secret: bool) -> Result<String, String> {
        let value = plain(value);
        if secret && value.contains('\n') {
            self.notes.push(format!(
                "{name} has several lines, so it stays in the manifest and is not masked; a file would be safer"
            ));
        }
        if !secret || value.is_empty() || value.contains('\n') || Env::named_in(&value).next().is_some() {
            return Ok(value);
        }
        let (scheme, value) = value.split_at(if value.starts_with("Bearer ") { "Bearer ".len() } else { 0 });
        let variable =
            format!("{}_{name}", self.name).to_uppercase().replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        match self.home.env.get(&variable) {
            Some(had) if had != value => return Err(format!("the variable {variable} already has another value")),
            _ => self.secrets.insert(variable.clone(), value.into()),
        };
        Ok(format!("{scheme}${{{variable}}}"))
    }

    fn save(&mut self, file: &Path, manifest: &str) -> Result<()> {
        let env = self.home.path.join("env");
        let stored = Env::stored(&env)?;
        let lines: String = self
            .secrets
            .iter()
            .filter(|(name, _)| stored.get(name).is_none())
            .map(|(name, value)| format!("{name}='{value}'\n"))
            .collect();
        if !lines.is_empty() {
            // The file may be in another encoding, or lack its last line end.
            let whole = format!("{}\n{lines}", text::read_optional(&env).at(&env)?.unwrap_or_default().trim_end());
            let draft = env.with_extension("new");
            let write = std::fs::File::options().write(true).create(true).truncate(true).mode(0o600).open(&draft);
            write
                .and_then(|mut new| new.write_all(whole.trim_start().as_bytes()).and_then(|()| new.sync_data()))
                .at(&draft)?;
            std::fs::rename(&draft, crate::folder::resolve(&env).path).at(&env)?;
            self.notes.push(format!("its secrets are now in {}", env.display()));
        }
        std::fs::write(file, manifest).at(file)
    }
}
