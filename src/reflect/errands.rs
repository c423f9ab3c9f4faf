//! The commands of eva's that `eva reflect` runs, each in a process of its own.

use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;

use super::Shared;
use crate::script::Answer;

const SWEEP_STAMP: &str = "gc";

/// Its one line of JSON, or else what it said.
async fn run(arguments: &[&str]) -> Answer {
    let mut command = tokio::process::Command::from(crate::sandbox::own_command().map_err(|error| error.to_string())?);
    command.args(arguments).arg("--json").envs(std::env::vars_os()).stdin(Stdio::null()).kill_on_drop(true);
    let output = command.output().await.map_err(|error| error.to_string())?;
    serde_json::from_slice(&output.stdout).map_err(|_| String::from_utf8_lossy(&output.stderr).trim().into())
}

/// `eva.evolve()`. Its cost counts against the day's cap.
pub async fn evolve(shared: &Shared) -> Answer {
    if shared.queue.closed.get() || shared.options.aim != super::Aim::Watch {
        return Ok(serde_json::json!({"state": "idle", "reason": "no task may start now"}));
    }
    let model = shared.options.launch.model.iter().flat_map(|model| ["--model", model]);
    let outcome: Value =
        run(&["evolve", "run", "--timeout", "8m"].into_iter().chain(model).collect::<Vec<_>>()).await?;
    shared.spend(serde_json::from_value(outcome["usage"].clone()).unwrap_or_default());
    Ok(outcome)
}

/// Once a day, or as often as a shorter `keep` calls for, whichever process gets there first.
pub fn sweep_if_due(shared: &Rc<Shared>) {
    let (stamp, every) =
        (shared.home.path.join(SWEEP_STAMP), shared.home.config.keep.0.min(Duration::from_secs(86_400)));
    let age = stamp.metadata().and_then(|found| found.modified()).ok().and_then(|time| time.elapsed().ok());
    if age.is_none_or(|age| age > every) && std::fs::write(&stamp, crate::units::now()).is_ok() {
        let shared = shared.clone();
        tokio::task::spawn_local(async move { run(&["gc"]).await.map_err(|error| shared.say("eva gc", error)) });
    }
}
