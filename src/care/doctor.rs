//! Looks the set-up over, and gives each problem its cure.

use std::os::unix::fs::PermissionsExt;
use std::rc::Rc;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Serialize;
use serde_json::json;

use crate::adapter::manifest;
use crate::agent::hands;
use crate::error::{At, Error, Result};
use crate::gate::Policy;
use crate::home::Home;
use crate::home::generation::SKILLS;
use crate::journal::Writer;
use crate::model::{catalog, http};
use crate::reflect::book::{Memory, id_of};
use crate::reflect::schedule::{Schedule, is_schedule};
use crate::reflect::{letters, notice};
use crate::sandbox::Level;

const LEAST_FREE: ByteSize = ByteSize::mb(500);

#[derive(Serialize)]
pub struct Finding {
    pub check: String,
    pub ok: bool,
    pub detail: String,
    pub cure: Option<String>,
}

impl Finding {
    /// An error's own hint is a better cure than the general one.
    pub fn new(check: impl Into<String>, outcome: Result<String>, cure: &str) -> Self {
        let (ok, (detail, cure)) = (
            outcome.is_ok(),
            match outcome {
                Ok(detail) => (detail, None),
                Err(error) => (error.cause, Some(error.hint.unwrap_or(cure.into()))),
            },
        );
        Self { check: check.into(), ok, detail, cure }
    }
}

pub async fn examine(home: &Rc<Home>, mut tell: impl FnMut(Finding)) {
    let mut note = |check: &str, outcome, cure: &str| tell(Finding::new(check, outcome, cure));
    let cure = "use Linux 5.13 or later with Landlock on; `[sandbox] level = \"off\"` in the home's default.toml runs commands without one";
    note("sandbox", sandbox(home).await, cure);
    let chosen = catalog::choose(home, None, None);
    for id in [chosen].into_iter().chain(home.config.fallback.iter().cloned().map(Ok)) {
        note(
            "model",
            async { model(home, &id?).await }.await,
            "check its address and the network, or start its server",
        );
    }
    note("keys", keys(home), "");
    if let Some(to) = &home.config.notify {
        let target = notice::is_capability(home, to).map(|_| "it names a webhook or a capability".into());
        note(
            "notify",
            target.map_err(Error::usage),
            "mend `notify` in config.toml, or set its variable in the home's `env` file",
        );
    }
    for file in crate::folder::with_extension(&home.path.join("policies"), "toml") {
        if let Err(error) = Policy::load(&file.to_string_lossy(), &home.path, &home.user, home, &|_| true) {
            note("policy", Err(error), "mend the file");
        }
    }
    for error in crate::memory::skills::all_in(&home.live(SKILLS))
        .into_iter()
        .filter_map(|(dir, skill)| skill.and(crate::memory::links::Links::of(&dir)).err())
    {
        note("skill", Err(error), "mend the file");
    }
    for name in manifest::names_with(home, &home.live(crate::home::generation::CAPABILITIES)) {
        let answer =
            hands::use_once(home.clone(), home.user.clone(), &name, json!({"name": name, "check": true})).await;
        let cure =
            format!("mend adapters/{name}.toml, install its program, or set its variables in the home's `env` file");
        note(&format!("adapter {name}"), answer.map_err(Error::fault), &cure);
    }
    for file in crate::reflect::survey::list(&home.trigger_folders()) {
        let kind = if is_schedule(&file) { "schedule" } else { "trigger" };
        note(
            &format!("{kind} {}", file.file_name().unwrap_or_default().display()),
            trigger(home, &file),
            "mend the file",
        );
    }
    if let Ok(count @ 1..) = letters::list(home).map(|letters| letters.len()) {
        note(
            "dead letters",
            Err(Error::fault(format!("{count} wait"))),
            "`eva dead-letters` lists them, to retry or drop",
        );
    }
    for folder in [home.path.clone(), std::env::temp_dir()] {
        let free = fs2::available_space(&folder).at(&folder).and_then(|free| {
            let detail = format!("{} free for {}", ByteSize(free).display().si(), folder.display());
            if free < LEAST_FREE.0 { Err(Error::fault(format!("only {detail}"))) } else { Ok(detail) }
        });
        note("disk", free, "make room; `eva gc --keep 7d` removes older tasks");
    }
}

/// Runs a command as a task would.
async fn sandbox(home: &Rc<Home>) -> Result<String> {
    let (answer, level) =
        hands::call_once(home.clone(), home.user.clone(), None, "shell", json!({"command": "echo $((6 * 7))"})).await?;
    match (answer.map_err(Error::fault)?, level) {
        (_, Some(Level::Off)) => Err(Error::fault("it is off, so commands can do all that you can")
            .hint("remove `level = \"off\"` from the home's default.toml")),
        (_, Some(Level::Landlock)) => Ok("Landlock and seccomp, without namespaces; a command ran".into()),
        _ => Ok("namespaces, Landlock and seccomp; a command ran".into()),
    }
}

/// Asks for the list of models, which needs the key and costs nothing.
async fn model(home: &Home, id: &str) -> Result<String> {
    let model = catalog::find(home, id)?;
    let client = http::client_for(&model.models_url()).at(id)?.timeout(Duration::from_secs(10)).build().at(id)?;
    let answer = model.authorize(client.get(model.models_url())).send().await;
    let status = answer.map_err(|error| crate::error::with_sources(&error.without_url())).at(model.server())?.status();
    if matches!(status.as_u16(), 401 | 403) {
        let names = catalog::variables(home, id).join(", ");
        return Err(Error::fault(format!("{} refuses the key for {id} ({status})", model.server()))
            .hint(format!("check {names}")));
    }
    if !status.is_success() {
        return Err(Error::fault(format!("{} answers {status} when asked for its models", model.server()))
            .hint("check the address; all but Anthropic's end in /v1 or the like"));
    }
    let price = if model.price.is_some() { "" } else { "; it has no known price, so limits in dollars cannot hold it" };
    Ok(format!("{id}, and {} answers{price}", model.server()))
}

fn keys(home: &Home) -> Result<String> {
    let is_open = |path: &std::path::Path| path.metadata().is_ok_and(|found| found.permissions().mode() & 0o077 != 0);
    if is_open(&home.path) {
        return Err(Error::fault(format!("other users can enter {}", home.path.display()))
            .hint(format!("chmod 700 {}", home.path.display())));
    }
    let stored = crate::home::Env::stored(&home.path.join("env"))?;
    let names: std::collections::BTreeSet<_> =
        catalog::key_variables(home).into_iter().filter(|name| home.env.get(name).is_some()).collect();
    let place = |name: &String| {
        format!(
            "{name} {}",
            if stored.get(name).is_some() {
                "in the `env` file"
            } else {
                "only in this shell, so cron and services lack it"
            }
        )
    };
    Ok(if names.is_empty() { "none is set".into() } else { names.iter().map(place).collect::<Vec<_>>().join("; ") })
}

fn trigger(home: &Home, file: &std::path::Path) -> Result<String> {
    let is_enabled = match is_schedule(file) {
        true => Schedule::load(file)?.enabled,
        false => crate::script::source::load(&file.to_string_lossy(), file, &|_| true).map(|_| true)?,
    };
    match Memory::read(home, &id_of(file))?.health.pause {
        _ if !is_enabled => Ok("it is not enabled".into()),
        Some(_) => {
            Err(Error::fault("it is paused after failures")
                .hint("`eva dead-letters` has the reason; retry that letter"))
        }
        None if Writer::is_held(&home.trigger_journal(&id_of(file))) => Ok("`eva reflect` has it".into()),
        None => {
            Err(Error::fault("no `eva reflect` is running it")
                .hint("`eva service install`, or `eva reflect --background`"))
        }
    }
}
