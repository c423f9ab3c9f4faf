//! `eva --task-dir` and `eva run`.

use std::io::{self, IsTerminal};
use std::path::Path;
use std::rc::Rc;

use serde_json::json;

use super::flags::TaskFlags;
use super::output::{self, say};
use crate::agent::Agent;
use crate::error::{At, Result};
use crate::home::Home;
use crate::task::launch::{self, Acceptance, Order};
use crate::task::state::State;
use crate::task::status::Phase;
use crate::text;

#[derive(clap::Args)]
pub struct Arguments {
    /// What is to be done
    prompt: Vec<String>,
    #[command(flatten)]
    flags: TaskFlags,
}

pub async fn prompt(home: Rc<Home>, Arguments { prompt, flags }: Arguments) -> Result<u8> {
    let mut input = prompt.join(" ");
    if !io::stdin().is_terminal() {
        let piped = text::read(io::stdin(), text::INPUT_LIMIT).input_at("standard input")?;
        input = [input, piped].into_iter().filter(|part| !part.trim().is_empty()).collect::<Vec<_>>().join("\n\n");
    }
    let dir = home.folder("tasks")?.join(crate::units::new_id());
    // Only a directory that nothing was written to can be removed so.
    task_dir(home, &dir, Some(input), flags).await.inspect_err(|_| drop(std::fs::remove_dir(&dir)))
}

pub async fn task_dir(home: Rc<Home>, dir: &Path, input: Option<String>, flags: TaskFlags) -> Result<u8> {
    let launch = flags.launch(dir, input)?;
    if launch.background {
        let status = launch::detach(&Order { launch, wait: flags.wait })?;
        say(format_args!("task {} is {} in the background; `eva wait {0}` waits for it", status.id, status.state));
        return output::print(flags.json.then(|| json!(status))).map(|()| 0);
    }
    let agent = Agent::open(home, &launch, Box::new(|lines| say(lines)))?;
    let working = agent.start()?;
    if !working && agent.task.state().phase == Phase::Done {
        say("this task is done, so this is its stored answer; a reply.txt continues it, and --again starts anew");
    }
    agent.run(working, flags.wait.0).await?;
    report(&agent.task.state(), flags.json)
}

/// Prints how a task ended, and gives its exit code.
pub fn report(state: &State, json: bool) -> Result<u8> {
    let (status, rerun) = (state.status(), output::rerun_command(&state.origin.dir));
    let id = &status.id;
    match (&status.approval, &status.question, &status.error) {
        (Some(approval), ..) => say(format_args!(
            "waiting: `eva approve` shows what for; decide with `eva approve {approval}` or `eva deny {approval}`"
        )),
        (_, Some(question), _) => say(format_args!("waiting: {question}\nanswer with `eva reply {id} TEXT`")),
        (.., Some(error)) => say(format_args!("{}: {error}\nto go on: {rerun}", status.state)),
        _ if status.state != Phase::Done => say(format_args!("{}: its process died\nto go on: {rerun}", status.state)),
        _ => {}
    }
    let mut object = json!(status);
    object["result"] = json!(state.result);
    output::print(if json {
        Some(object.to_string())
    } else {
        state.result.clone().filter(|result| !result.is_empty())
    })?;
    Ok(status.state.exit_code())
}

/// `eva __task`: the other end of [`launch::detach`].
pub async fn detached() -> Result<u8> {
    let _ = rustix::process::setsid();
    let mut line = String::new();
    io::stdin().read_line(&mut line).at("standard input")?;
    let Order { launch, wait } = serde_json::from_str(&line).at("standard input")?;
    let started = Home::open()
        .and_then(|home| Agent::open(home.into(), &launch, Box::new(|_| {})))
        .and_then(|agent| Ok((agent.start()?, agent)));
    let acceptance: Acceptance = started.as_ref().map(|(_, agent)| agent.task.state().status()).map_err(Clone::clone);
    output::print([json!(acceptance)])?;
    let (working, agent) = started?;
    agent.run(working, wait.0).await?;
    Ok(agent.task.state().phase.exit_code())
}

/// After a reply or an approval: makes a background task go on, or says how to.
pub fn resume(state: &State) -> Result<()> {
    if state.settings.background {
        return launch::resume(state).map(|()| say("the task goes on in the background"));
    }
    say(format_args!("to go on: {}", output::rerun_command(&state.origin.dir)));
    Ok(())
}
