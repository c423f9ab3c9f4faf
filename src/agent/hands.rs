//! The task in which a trigger, or eva itself, makes its own calls, so that they pass the gate and the journal as an agent's do.

use std::path::PathBuf;
use std::rc::Rc;

use serde_json::Value;

use super::watch::Watcher;
use crate::adapter::Adapters;
use crate::error::{Error, Result};
use crate::home::Home;
use crate::sandbox::Level;
use crate::script::Answer;
use crate::task::conversation::Call;
use crate::task::event::Halt;
use crate::task::settings::{Launch, Script, Triggered};
use crate::task::{Prepared, Task};
use crate::tools::{self, Caller};

pub struct Hands {
    pub task: Task,
    adapters: Adapters,
    watcher: Watcher,
}

impl Hands {
    pub fn open(home: Rc<Home>, launch: Launch, script: &Script) -> Result<Self> {
        let launch = Launch { again: true, agent: Some(script.name.clone()), ..launch };
        let prepared = Prepared::new(home, &launch, |_, _, _| Ok(script.clone()))?;
        let keys = super::key_variables(&prepared);
        let task = Task::accept(prepared, keys, Box::new(|_, _| {}))?;
        task.begin()?;
        Ok(Self { task, adapters: Adapters::default(), watcher: Watcher::new()? })
    }

    /// Ends every process that its calls have started.
    pub async fn rest(&self) -> Result<()> {
        self.adapters.end().await.into_iter().try_for_each(|note| self.task.notice(note))?;
        self.task.end_sandbox().await
    }

    pub async fn finish(self) -> Result<()> {
        self.rest().await?;
        self.task.finish(Ok(String::new())).await
    }

    /// After an `Err`, or if this is not awaited to its end, the task can make no further call.
    pub async fn call(&self, tool: &str, arguments: Value) -> Result<Answer> {
        let task = &self.task;
        let call = Call { id: format!("lua_{}", task.state().seq + 1), name: tool.into(), arguments };
        let ended: Result<(), Halt> = tokio::select! {
            biased;
            ended = tools::answer(task, &self.adapters, &call, Caller::Script) => ended,
            halt = self.watcher.watch(task) => Err(halt),
        };
        ended.map_err(|halt| Error::fault(format!("the call of {tool} was cut short: {halt:?}")))?;
        task.take_answered().map(|answered| answered.result).ok_or_else(|| Error::fault("a call has no outcome"))
    }
}

/// One call under the home's default policy, which `allow` adds a capability to. Also gives the sandbox that it had.
pub async fn call_once(
    home: Rc<Home>,
    cwd: PathBuf,
    allow: Option<&str>,
    tool: &str,
    arguments: Value,
) -> Result<(Answer, Option<Level>)> {
    let dir = home.path.join("triggers").join(crate::units::new_id());
    let (input, trigger) = (
        Some(format!("A call of {}", allow.unwrap_or(tool))),
        Some(Triggered { own_calls: true, ..Triggered::default() }),
    );
    let launch = Launch { dir: dir.clone(), cwd, input, allow: allow.map(Into::into), trigger, ..Launch::default() };
    let call = async {
        let hands = Hands::open(home, launch, &Script::default())?;
        let answer = hands.call(tool, arguments).await.map(|answer| (answer, hands.task.state().sandbox));
        hands.finish().await.and(answer)
    };
    (call.await, std::fs::remove_dir_all(dir)).0
}

/// For a capability that the home's config or the command line has named.
pub async fn use_once(home: Rc<Home>, cwd: PathBuf, capability: &str, arguments: Value) -> Result<String, String> {
    let (answer, _) =
        call_once(home, cwd, Some(capability), "use", arguments).await.map_err(|error| error.to_string())?;
    Ok(answer?.as_str().unwrap_or_default().into())
}
