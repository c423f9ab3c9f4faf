//! `eva adapter`.

use std::path::PathBuf;
use std::rc::Rc;

use serde_json::{Value, json};

use super::output::{self, say};
use crate::adapter::import::{self, Imported};
use crate::adapter::manifest::{self, Manifest};
use crate::agent::hands;
use crate::error::{Error, Result};
use crate::home::Home;
use crate::home::generation::CAPABILITIES;
use crate::text::one_line;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Option<Command>,
    /// One JSON object a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show each manifest, or what is wrong with it
    List,
    /// Start adapters in their sandboxes and run their health checks
    Check {
        /// [default: all]
        #[arg(value_name = "NAME")]
        names: Vec<String>,
    },
    /// Write a manifest for each server in a JSON file with `mcpServers`
    Import { file: PathBuf },
}

pub async fn run(home: &Rc<Home>, Arguments { command, json }: Arguments) -> Result<u8> {
    match command.unwrap_or(Command::List) {
        Command::List => list(home, json),
        Command::Check { names } => check(home, names, json).await,
        Command::Import { file } => {
            let imported = import::import(home, &file)?;
            imported
                .iter()
                .flat_map(|one| one.notes.iter().map(move |note| format!("{}: {note}", one.name)))
                .for_each(say);
            let line = |Imported { name, file, error, .. }: &Imported| {
                format!(
                    "{name}: {}",
                    error.clone().or(file.as_ref().map(|file| file.display().to_string())).unwrap_or("skipped".into())
                )
            };
            output::rows(json, &imported, |one| line(one))?;
            say("`eva adapter check` starts them. A task needs `[tools] allow = [\"NAME.*\"]` in its policy.");
            Ok(imported.iter().any(|one| one.error.is_some()).into())
        }
    }
}

fn list(home: &Home, json: bool) -> Result<u8> {
    let row = |name: String| match Manifest::find(home, &home.live(CAPABILITIES), &name) {
        Ok(manifest) => {
            let (transport, description) = manifest.map(|manifest| (manifest.transport, manifest.description)).unzip();
            json!({"name": name, "transport": transport, "description": description})
        }
        Err(error) => json!({"name": name, "error": error.to_string()}),
    };
    let line = |row: &Value| {
        let [name, transport, description, error] =
            ["name", "transport", "description", "error"].map(|key| row[key].as_str());
        format!(
            "{:20} {:8} {}",
            name.unwrap_or_default(),
            transport.unwrap_or("broken"),
            one_line(error.or(description).unwrap_or_default(), 300)
        )
    };
    output::rows(json, manifest::names_with(home, &home.live(CAPABILITIES)).into_iter().map(row), line).map(|()| 0)
}

async fn check(home: &Rc<Home>, names: Vec<String>, json: bool) -> Result<u8> {
    let (all, cwd, mut code) = (manifest::names_with(home, &home.live(CAPABILITIES)), crate::folder::here()?, 0);
    if let Some(name) = names.iter().find(|name| !all.contains(name)) {
        return Err(Error::usage(format!("there is no {name}.toml in {}", manifest::folder(home).display())));
    }
    for name in if names.is_empty() { all } else { names } {
        let answer = hands::use_once(home.clone(), cwd.clone(), &name, json!({"name": name, "check": true})).await;
        code |= u8::from(answer.is_err());
        match &answer {
            _ if json => output::print([
                json!({"name": name, "ok": answer.is_ok(), "detail": answer.as_ref().ok(), "error": answer.as_ref().err()}),
            ]),
            Ok(detail) => output::print([format!("{name} is ok: {detail}")]),
            Err(error) if error.starts_with(&name) => output::print([error]),
            Err(error) => output::print([format!("{name} failed: {error}")]),
        }?;
    }
    Ok(code)
}
