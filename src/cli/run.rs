//! `eva --task-dir` and `eva run`.

use std::io::{self, IsTerminal};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde_json::json;

use super::Place;
use super::flags::TaskFlags;
use super::output::{self, say};
use crate::agent::Agent;
use crate::agent::desk::{self, Errand};
use crate::error::{At, Error, Result};
use crate::evolve::probation;
use crate::home::Home;
use crate::task::launch::{self, Order, Report};
use crate::task::settings::Launch;
use crate::task::state::State;
use crate::task::status::Phase;
use crate::task::{Progress, remote};
use crate::text;
use crate::units::Span;

#[derive(clap::Args)]
pub struct Arguments {
    /// What is to be done
    prompt: Vec<String>,
    #[command(flatten)]
    flags: TaskFlags,
}

pub async fn prompt(place: &Place, Arguments { prompt, flags }: Arguments) -> Result<u8> {
    let mut input = prompt.join(" ");
    if !io::stdin().is_terminal() {
        let piped = read_piped(text::INPUT_LIMIT)?;
        input = [input, piped].into_iter().filter(|part| !part.trim().is_empty()).collect::<Vec<_>>().join("\n\n");
    }
    task_dir(place, None, Some(input), flags).await
}

/// A pipe that was only inherited would look like a hang.
pub fn read_piped(limit: u64) -> Result<String> {
    let (stdin, second) = (io::stdin(), Timespec { tv_sec: 1, tv_nsec: 0 });
    if poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&second)) == Ok(0) {
        say("waiting for standard input; add </dev/null if there is none");
    }
    text::read(stdin, limit).input_at("standard input")
}

pub async fn task_dir(place: &Place, dir: Option<&Path>, input: Option<String>, flags: TaskFlags) -> Result<u8> {
    let launch = flags.launch(dir, input)?;
    let tell = if launch.background { accepted } else { report };
    tell(&start(place, launch, flags.wait, Box::new(|_, lines| say(lines))).await?, flags.json)
}

/// Runs a task here, in the background, or through the agent around this process. An empty `dir` means a new one.
pub async fn start(place: &Place, mut launch: Launch, wait: Span, progress: Progress) -> Result<Report> {
    let home = match place {
        Place::Inside(_) if !wait.0.is_zero() => {
            return Err(Error::usage("--wait is not served in an agent's shell")
                .hint("leave it out; `eva reply` makes an ended child go on"));
        }
        Place::Inside(desk) => return desk::send(desk, &Errand::Run(launch.into())),
        Place::Outside(home) => home,
    };
    let fresh = launch.dir.as_os_str().is_empty().then(|| home.path.join("tasks").join(crate::units::new_id()));
    launch.dir = fresh.clone().unwrap_or(launch.dir);
    // Only a directory that nothing was written to can be removed so.
    let tidy = |_: &_| drop(fresh.as_ref().map(std::fs::remove_dir));
    if launch.background {
        return launch::detach(&Order { launch, wait, tethered: false }).await.inspect_err(tidy);
    }
    let agent = Agent::open(home.clone(), launch, progress).inspect_err(tidy)?;
    let working = agent.start()?;
    if !working && agent.task.state().phase == Phase::Done {
        say("this task is done, so this is its stored answer; --again starts anew");
    }
    agent.run(working, wait.0, None).await?;
    probation::review(home, &agent.task).await.inspect(|notice| say(notice));
    Ok(agent.task.state().report())
}

pub fn accepted(Report { status, .. }: &Report, json: bool) -> Result<u8> {
    match status.state {
        Phase::Done => {
            say(format_args!("task {} is done already, so nothing was started; --again starts anew", status.id))
        }
        state => say(format_args!("task {} is {state} in the background; `eva wait {0}` waits for it", status.id)),
    }
    output::print(json.then(|| json!(status))).map(|()| 0)
}

/// Prints how a task ended, and gives its exit code.
pub fn report(Report { status, dir, result }: &Report, json: bool) -> Result<u8> {
    let (id, rerun) = (&status.id, output::rerun_command(dir));
    match (&status.approval, &status.question, &status.error) {
        (Some(approval), ..) => {
            say(format_args!("waiting for a person: `eva approve {approval}` or `eva deny {approval}`"))
        }
        (_, Some(question), _) => say(format_args!("waiting: {question}\nanswer with `eva reply {id} TEXT`")),
        (.., Some(error)) => say(format_args!("{}: {error}\nto go on: {rerun}", status.state)),
        _ if status.state != Phase::Done => say(format_args!("{}: its process died\nto go on: {rerun}", status.state)),
        _ => {}
    }
    let mut object = json!(status);
    object["result"] = json!(result);
    output::print(if json { Some(object.to_string()) } else { result.clone().filter(|result| !result.is_empty()) })?;
    Ok(status.state.exit_code())
}

/// After a reply or an approval: makes a background task go on, or `any_root`. Gives what a person should be told.
pub async fn resume(home: &Home, state: &State, any_root: bool) -> Result<String> {
    if remote::hand_to_trigger(home, state).await? {
        return Ok("`eva reflect` goes on with the task".into());
    } else if state.settings.attended {
        return Ok(format!("to go on: eva --resume {}", state.origin.id));
    } else if state.settings.background || (any_root && state.origin.lineage.ancestors.is_empty()) {
        return launch::resume(state).await.map(|()| "the task goes on in the background".into());
    }
    Ok(format!("to go on: {}", output::rerun_command(&state.origin.dir)))
}
