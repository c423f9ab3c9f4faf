//! The agent loop. The journal says what comes next, so a resumed task needs no other path.

use std::time::Instant;

use super::request::Setback;
use super::{Agent, children, context, pack, prompt, verify, watch};
use crate::model::ToolSpec;
use crate::task::Task;
use crate::task::conversation::{Call, Next};
use crate::task::event::{Event, Halt};
use crate::tools::{self, Caller};

/// Counts of calls in a row that only repeat an earlier one and its result.
const REPEATS_TO_WARN: u64 = 3;
const REPEATS_TO_FAIL: u64 = 7;
const MOST_CALLS_AS_TEXT: u32 = 3;

pub async fn run(agent: &Agent) -> Result<String, Halt> {
    let (task, tools) = (&agent.task, tools::offered(&agent.task));
    if task.state().system.is_none() {
        let pack = Box::pin(pack::choose(task)).await?;
        let system = [vec![prompt::system(task, &tools)?], pack.lines].concat().join("\n");
        task.record(Event::ContextOpened { system, pack: pack.cites })?;
    }
    let (mut calls_as_text, mut warned) = (0, false);
    loop {
        task.take_slot().await?;
        watch::check(task)?;
        match next(task) {
            Next::Model => {
                check_repeats(task, &mut warned)?;
                take_turn(agent, &tools).await?;
            }
            Next::Call(call) => {
                calls_as_text = 0;
                carry_out(agent, &call).await?;
            }
            Next::Answer(text) if prompt::is_call_as_text(&text, &tools) => {
                task.correct("That tool call was written as text, so nothing ran. Make a real tool call, or give your final answer.")?;
                calls_as_text += 1;
                if calls_as_text > MOST_CALLS_AS_TEXT {
                    return Err(Halt::Failed(
                        "the model keeps writing tool calls as text; its server may not support tools".into(),
                    ));
                }
            }
            Next::Answer(text) => {
                if let Some(result) = conclude(agent, &text).await? {
                    return Ok(result);
                }
            }
        }
    }
}

fn next(task: &Task) -> Next {
    task.state().conversation.next()
}

async fn take_turn(agent: &Agent, tools: &[ToolSpec]) -> Result<(), Halt> {
    loop {
        context::fit(agent, tools).await?;
        match agent.models.take_turn(&agent.task, tools).await {
            Ok(()) => return Ok(()),
            // The window is smaller than was thought, and `fit` now knows.
            Err(Setback::Overflow) => {}
            Err(Setback::Halt(halt)) => return Err(halt),
        }
    }
}

async fn carry_out(agent: &Agent, call: &Call) -> Result<(), Halt> {
    let task = &agent.task;
    let (_, interrupted) = task.state().conversation.batch();
    // A person who stops a round and then speaks no longer wants its calls.
    if interrupted || (task.settings.attended && task.state().overtaken) {
        return Ok(tools::skip(task, call)?);
    }
    tools::answer(task, &agent.adapters, call, Caller::Model { room: context::room_for_result(agent)? }).await?;
    // A run of calls that never wait would keep the watcher from its signals.
    tokio::task::coop::consume_budget().await;
    Ok(())
}

fn check_repeats(task: &Task, warned: &mut bool) -> Result<(), Halt> {
    let repeats = task.state().repeats.count;
    if repeats >= REPEATS_TO_FAIL && *warned {
        return Err(Halt::Failed(format!("the model repeated the same calls {repeats} times, with the same results")));
    }
    if repeats >= REPEATS_TO_WARN && !*warned {
        task.correct("You are repeating the same call and getting the same result, which will end the task as failed. Try something else, or use `ask`. To wait for a change, loop inside one command.")?;
    }
    *warned = repeats >= REPEATS_TO_WARN;
    Ok(())
}

/// The result, unless the answer is refused or a late message needs another request.
async fn conclude(agent: &Agent, text: &str) -> Result<Option<String>, Halt> {
    let task = &agent.task;
    if let Some(undone) = children::settle(task).await? {
        task.correct(format!("{undone}\nSee to that work, or use `ask` if you cannot, before you answer again."))?;
        return Ok(None);
    }
    let result = match agent.checks.verify(task, text).await? {
        Ok(result) => result,
        Err(faults) => {
            task.correct(format!("Your answer is not accepted yet.\n{faults}\nPut this right, then answer again."))?;
            return verify::count_attempt(task, &faults).map(|()| None);
        }
    };
    let began = Instant::now();
    while watch::check(task)?.1 && began.elapsed() < watch::WRITERS_TIME {
        tokio::time::sleep(watch::WRITER_POLL).await;
    }
    Ok(matches!(next(task), Next::Answer(_)).then_some(result))
}
