//! A Lua agent. To resume one, its script runs again and gets each earlier result from the journal.

use std::collections::VecDeque;

use serde_json::{Value, json};

use super::request::Setback;
use super::{Agent, children, verify, watch};
use crate::error::At;
use crate::script::{Answer, Machine, Setup};
use crate::task::conversation::Call;
use crate::task::event::{Event, Halt, Purpose};
use crate::task::index;
use crate::task::settings::Script;
use crate::task::state::Answered;
use crate::tools::{self, Caller};

const FUNCTIONS: [&str; 9] = ["call", "model", "spawn", "emit", "glob", "idle", "log", "now", "window"];

/// What a script is told of a model whose window is not known.
const MODEST_WINDOW: u64 = 32_000;

pub async fn run(agent: &Agent, script: &Script) -> Result<String, Halt> {
    let task = &agent.task;
    let mut host = Host { agent, earlier: task.answered_so_far()?.into() };
    let staged = task.double("eva.seed", &Value::Null)?.and_then(|double| double.answer?.as_i64());
    let seed = if task.home.stage.is_some() { staged.unwrap_or_default() as i32 } else { task.origin.seed() };
    let mut machine = Machine::start(script.clone(), Setup { seed, ..Setup::new(&FUNCTIONS) }).at("Lua")?;
    let argument =
        json!({"input": task.state().script_input.trim_end_matches('\n'), "round": task.state().script_round});
    let answer = match machine.call("run", argument, async |name, arguments| host.serve(name, arguments).await).await? {
        Ok(_) if !host.earlier.is_empty() => return Err(strayed()),
        Ok(Value::Null) => String::new(),
        Ok(Value::String(text)) => text,
        Ok(other) => other.to_string(),
        Err(error) => {
            task.record(Event::ScriptRaised { error: error.clone() })?;
            let cure = if error.contains("interrupted:") {
                "\nA script can catch this with pcall; otherwise --again starts it anew."
            } else {
                ""
            };
            return Err(Halt::Failed(error + cure));
        }
    };
    if let Some(undone) = children::settle(task).await? {
        return Err(Halt::Failed(undone));
    }
    agent.checks.verify(task, &answer).await?.map_err(|faults| {
        verify::unverified(&format!("{faults}\nAnother run checks the same answer; --again makes a new one."))
    })
}

fn strayed() -> Halt {
    Halt::Failed(
        "the script made other calls than in its last run, so it cannot be resumed; --again starts it anew".into(),
    )
}

struct Host<'a> {
    agent: &'a Agent,
    /// The calls of earlier runs that this one has not reached yet.
    earlier: VecDeque<Answered>,
}

impl Host<'_> {
    async fn serve(&mut self, name: &str, arguments: Vec<Value>) -> Result<Answer, Halt> {
        let task = &self.agent.task;
        let gives_json = matches!(name, "glob" | "spawn");
        let (name, arguments) = match (name, &arguments[..]) {
            ("call", [Value::String(tool)]) => (&**tool, json!({})),
            ("call", [Value::String(tool), arguments @ Value::Object(_)]) => (&**tool, arguments.clone()),
            ("glob", [pattern @ Value::String(_)]) => ("glob", json!({"pattern": pattern})),
            ("spawn", [tasks @ Value::Array(_)]) => ("spawn", json!({"tasks": tasks})),
            ("spawn", [Value::Object(none)]) if none.is_empty() => return Ok(Ok(json!([]))),
            ("window", _) => ("eva.window", Value::Null),
            ("model", [Value::String(text)]) if !text.trim().is_empty() => ("eva.model", json!(text)),
            ("log", [text]) => ("eva.log", text.clone()),
            ("now", _) => ("eva.now", Value::Null),
            ("idle", _) => ("eva.idle", Value::Null),
            ("emit", [topic, payload @ ..]) => ("emit", json!({"topic": topic, "payload": payload.first()})),
            _ => return Ok(Err(format!("eva.{name} was given the wrong arguments"))),
        };
        let call = Call { id: format!("lua_{}", task.state().seq + 1), name: name.into(), arguments };
        // The journal knows a call only as it is once masked.
        let mut masked = call.clone();
        task.secrets.mask_value(&mut masked.arguments, &[]);
        let open = task.state().open_call.as_ref().map(|(_, open)| open.fingerprint());
        let answered = match self.earlier.pop_front() {
            Some(earlier) => earlier,
            None if open.is_some_and(|open| open != masked.fingerprint()) => return Err(strayed()),
            None => {
                task.take_slot().await?;
                watch::check(task)?;
                self.perform(&call).await?;
                task.take_answered().ok_or_else(strayed)?
            }
        };
        if answered.call != masked.fingerprint() {
            return Err(strayed());
        }
        let parsed = |text: Value| serde_json::from_str(text.as_str().unwrap_or_default()).unwrap_or_default();
        Ok(if gives_json { answered.result.map(parsed) } else { answered.result })
    }

    /// Leaves the result in the journal, so that the script sees the same now as in a later run.
    async fn perform(&self, call: &Call) -> Result<(), Halt> {
        let task = &self.agent.task;
        let staged =
            call.name.starts_with("eva.").then(|| task.double(&call.name, &Value::Null)).transpose()?.flatten();
        let value = match &*call.name {
            _ if let Some(value) = staged.and_then(|double| double.answer) => value,
            "eva.log" => Value::Null,
            "eva.now" if let Some(stage) = &task.home.stage => json!(stage.now()?),
            "eva.now" => json!(crate::units::since_epoch().as_millis() as f64 / 1000.0),
            "eva.idle" => json!(index::idle(&task.home, crate::units::seconds())?),
            "eva.window" => json!(self.agent.models.window(task)?.unwrap_or(MODEST_WINDOW)),
            "eva.model" => return self.ask_model(call).await,
            _ => return tools::answer(task, &self.agent.adapters, call, Caller::Script).await,
        };
        Ok(task.record(Event::ScriptAnswered { call: call.clone(), value })?)
    }

    async fn ask_model(&self, call: &Call) -> Result<(), Halt> {
        let task = &self.agent.task;
        task.record(Event::ScriptPrompted(call.clone()))?;
        let mut prompt = call.arguments.as_str().unwrap_or_default().to_owned();
        prompt.extend(task.state().unheard.iter().map(|message| format!("\n\n{}", message.text)));
        match self.agent.models.answer(task, Purpose::Script, &task.secrets.mask(prompt)).await {
            Ok(_) => Ok(()),
            Err(Setback::Overflow) => {
                Err(Halt::Failed("a prompt of the script is longer than the model's context window".into()))
            }
            Err(Setback::Halt(halt)) => Err(halt),
        }
    }
}
