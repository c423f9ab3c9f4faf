//! The task in which a trigger makes its own calls, so that they pass the gate and the journal as an agent's do.

use std::rc::Rc;

use serde_json::Value;

use super::watch::Watcher;
use crate::error::{Error, Result};
use crate::home::Home;
use crate::model::catalog;
use crate::script::Answer;
use crate::task::conversation::Call;
use crate::task::event::Halt;
use crate::task::settings::{Launch, Script};
use crate::task::{Prepared, Task};
use crate::tools::{self, Caller};

pub struct Hands {
    pub task: Task,
    watcher: Watcher,
}

impl Hands {
    pub fn open(home: Rc<Home>, launch: Launch, script: &Script) -> Result<Self> {
        let launch = Launch { again: true, agent: Some(script.name.clone()), ..launch };
        let prepared = Prepared::new(home.clone(), &launch, |_, _, _| Ok(script.clone()))?;
        let task = Task::accept(prepared, catalog::key_variables(&home), Box::new(|_, _| {}))?;
        task.begin()?;
        Ok(Self { task, watcher: Watcher::new()? })
    }

    /// After an `Err`, or if this is not awaited to its end, the task can make no further call.
    pub async fn call(&self, tool: &str, arguments: Value) -> Result<Answer> {
        let task = &self.task;
        let call = Call { id: format!("lua_{}", task.state().seq + 1), name: tool.into(), arguments };
        let ended: Result<(), Halt> = tokio::select! {
            biased;
            ended = tools::answer(task, &call, Caller::Script) => ended,
            halt = self.watcher.watch(task) => Err(halt),
        };
        ended.map_err(|halt| Error::fault(format!("the call of {tool} was cut short: {halt:?}")))?;
        task.take_answered().map(|answered| answered.result).ok_or_else(|| Error::fault("a call has no outcome"))
    }
}
