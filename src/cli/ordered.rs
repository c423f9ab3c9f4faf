//! `eva __task`: the other end of [`launch::Process`].

use std::io::{self};
use std::os::fd::AsFd;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::unix::pipe;

use super::output::{self};
use crate::agent::Agent;
use crate::error::{At, Result};
use crate::evolve::probation;
use crate::home::Home;
use crate::reflect::notice::{Message, Notice};
use crate::task::launch::Order;
use crate::task::status::Phase;

pub async fn run() -> Result<u8> {
    let _ = rustix::process::setsid();
    let stdin =
        io::stdin().as_fd().try_clone_to_owned().and_then(pipe::Receiver::from_owned_fd).at("standard input")?;
    let mut lines = BufReader::new(stdin).lines();
    let order = lines.next_line().await.at("standard input")?.unwrap_or_default();
    let Order { launch, wait, tethered } = serde_json::from_str(&order).at("standard input")?;
    let parent = (tethered || launch.parent.is_some()).then_some(lines);
    let tell = |outcome: Result<&Agent, &_>| output::print([json!(outcome.map(|agent| agent.task.state().report()))]);

    let opened = Home::open().and_then(|home| Agent::open(home.into(), launch, Box::new(|_, _| {})));
    let started = opened.and_then(|agent| Ok((agent.start()?, agent)));
    tell(started.as_ref().map(|(_, agent)| agent))?;
    let (working, agent) = started?;
    let ran = agent.run(working, wait.0, parent).await;
    probation::review(&agent.task.home, &agent.task).await;
    tell(ran.as_ref().map(|()| &agent))?;
    let state = agent.task.state().report();
    // A trigger tells of its own tasks, and a parent of its children.
    let unheard = working
        && !tethered
        && agent.task.origin.lineage.ancestors.is_empty()
        && !matches!(state.status.state, Phase::Done | Phase::Stopped);
    let (home, code) = (agent.task.home.clone(), ran.map(|()| state.status.state.exit_code()));
    drop(agent);
    if let Some(to) = home.config.notify.clone().filter(|_| unheard) {
        Box::pin(Notice { to, message: Message::of(&state.dir.to_string_lossy(), &state) }.insist(home, 6)).await;
    }
    code
}
