//! The tools, and the one path that takes a call from an agent through the gate to its record.

mod ask;
pub mod capability;
mod edit;
mod emit;
mod fetch;
mod glob;
pub mod memory;
mod read;
pub mod recall;
pub mod shell;
mod skill;
mod spawn;
mod write;

use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::adapter::{Adapter, Adapters};
use crate::error::Error;
use crate::gate::{Chain, Effect, Gate, Permit, Refusal, Request, TOOLS};
use crate::model::ToolSpec;
use crate::task::Task;
use crate::task::conversation::{Call, Image};
use crate::task::event::{Ended, Event, Halt, Outcome, Subject};
use crate::text;

/// With its notes, a result of this size stays under 20,000 characters.
pub const MOST_RESULT_BYTES: usize = 19_000;
/// Doing these again after a crash changes nothing that the first attempt did not.
const IDEMPOTENT: [&str; 5] = ["read", "glob", "ask", "spawn", "memory"];
const INTERRUPTED: &str = "interrupted: eva was stopped during this call, which may or may not have taken effect, in whole or in part. \
    Check before you repeat it. Background processes and temporary files are gone.";

/// The tools that the policy does not rule out.
pub fn offered(task: &Task) -> Vec<ToolSpec> {
    let all = [
        shell::spec(),
        read::spec(),
        write::spec(),
        edit::spec(),
        fetch::spec(),
        ask::spec(),
        spawn::spec(&task.home),
        memory::spec(),
        capability::spec(),
    ];
    all.into_iter()
        .filter(|tool| task.gate.offers(tool.name) && (tool.name != "spawn" || task.may_have_children()))
        .collect()
}

/// The schema of an object, from each argument's type or own schema. A name that ends in `?` is optional.
pub fn parameters(arguments: Value) -> Value {
    let arguments = arguments.as_object().into_iter().flatten();
    let property = |(name, kind): (&String, &Value)| {
        (name.trim_end_matches('?').to_owned(), if kind.is_string() { json!({"type": kind}) } else { kind.clone() })
    };
    let required = arguments.clone().map(|(name, _)| name.as_str()).filter(|name| !name.ends_with('?'));
    json!({"type": "object", "properties": Value::from_iter(arguments.map(property)), "required": Value::from_iter(required)})
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    /// It gets at most this many bytes, with notes that help it on.
    Model { room: usize },
    /// It gets the bare, whole result.
    Script,
}

#[derive(Default)]
struct Output {
    text: String,
    image: Option<Image>,
}

impl From<String> for Output {
    fn from(text: String) -> Self {
        Self { text, image: None }
    }
}

pub enum ToolError {
    /// The agent is told, and can try something else.
    Failed(String),
    Denied(String),
    /// A scenario has answered in the tool's place.
    Doubled(String),
    /// The task cannot go on for now.
    Halt(Halt),
}

impl<T: Into<Halt>> From<T> for ToolError {
    fn from(halt: T) -> Self {
        Self::Halt(halt.into())
    }
}

impl From<Refusal> for ToolError {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Denied(reason) => Self::Denied(reason),
            Refusal::Ask => Self::Denied("this needs a person's approval.".into()),
            Refusal::Fault(error) => error.into(),
        }
    }
}

type ToolResult = Result<Output, ToolError>;

/// Names what an operation failed on.
fn failed_on<E: std::fmt::Display>(what: impl std::fmt::Display) -> impl FnOnce(E) -> ToolError {
    move |error| ToolError::Failed(format!("{what}: {error}"))
}

/// One call on its way through a tool.
#[derive(Clone, Copy)]
struct Invocation<'a> {
    task: &'a Task,
    adapters: &'a Adapters,
    /// The Lua adapter that makes this call, as a part of the task's open one.
    within: Option<&'a Adapter>,
    call: &'a Call,
    caller: Caller,
}

impl Invocation<'_> {
    fn arguments<T: DeserializeOwned>(&self) -> Result<T, ToolError> {
        let Call { name, arguments, .. } = self.call;
        if let Value::String(raw) = arguments {
            let raw = text::one_line(raw, 200);
            return Err(ToolError::Failed(format!("{name} was not run: its arguments are not a JSON object: {raw}")));
        }
        serde_path_to_error::deserialize(arguments).map_err(failed_on(format!("{name} was not run")))
    }

    fn gate(&self) -> &Gate {
        self.within.map_or(&self.task.gate, |adapter| &adapter.gate)
    }

    /// The name by which the policy judges this call.
    fn tool(&self) -> &str {
        if self.call.name == "glob" { "read" } else { &self.call.name }
    }

    /// A built-in agent has no effect but to start children and to ask, which is what the command that named it asked for.
    fn judges(&self) -> Chain {
        let built_in = self.task.origin.script.as_ref().is_some_and(|script| script.files.is_empty());
        if built_in && self.task.settings.agent_flag.is_some() && !self.task.origin.is_triggers_own() {
            Chain::default()
        } else {
            self.gate().chain().clone()
        }
    }

    /// A scenario's double answers only once the gate has admitted the call.
    fn admit<E: Effect>(&self, effect: impl Fn() -> E) -> Result<Permit<E>, ToolError> {
        let permit = self.pass_gate(effect)?;
        match self.task.double(&self.call.name, &self.call.arguments)? {
            Some(double) => Err(double.outcome().map_or_else(ToolError::Failed, ToolError::Doubled)),
            None => Ok(permit),
        }
    }

    /// Takes an effect through the gate, by way of a person where the policy says so.
    fn pass_gate<E: Effect>(&self, effect: impl Fn() -> E) -> Result<Permit<E>, ToolError> {
        let journal = |lasting| match lasting {
            true => self.task.before_change().and_then(|()| self.record_intent()).and_then(|()| self.task.commit()),
            false => self.record_intent(),
        };
        let admit = |approved| {
            self.gate().admit_by(&self.judges(), Request { tool: self.tool(), approved, journal: &journal }, effect())
        };
        // An intent is written only once it is approved.
        let approved = self.task.state().open_call.is_some();
        match admit(approved) {
            Err(Refusal::Ask) if self.task.origin.is_triggers_own() => Err(ToolError::Denied("the policy asks for a person's approval, and a trigger cannot wait for one. Return a task that makes this call.".into())),
            Err(Refusal::Ask) => match self
                .task
                .approval(Subject::Call { tool: self.call.name.clone(), arguments: self.call.arguments.clone() })?
            {
                true => Ok(admit(true)?),
                false => Err(ToolError::Denied(
                    "a person refused this call. Find another way, or use `ask` to say that you cannot.".into(),
                )),
            },
            admitted => Ok(admitted?),
        }
    }

    fn record_intent(&self) -> Result<(), Error> {
        if let Some(adapter) = self.within {
            let mut call = self.call.clone();
            adapter.secrets.mask_value(&mut call.arguments, &[]);
            return self.task.record(Event::AdapterCalled { adapter: adapter.manifest.name.clone(), call });
        }
        let recorded = self.task.state().open_call.is_some();
        if recorded { Ok(()) } else { self.task.record(Event::ToolRequested(self.call.clone())) }
    }

    async fn run(&self) -> ToolResult {
        let for_scripts = self.caller == Caller::Script && matches!(&*self.call.name, "glob" | "emit");
        if for_scripts || TOOLS.iter().any(|(name, _)| *name == self.call.name) {
            self.judges().consult(self.tool())?;
        }
        match &*self.call.name {
            "shell" => shell::run(self).await,
            "read" => read::run(self).await,
            "write" => write::run(self),
            "edit" => edit::run(self),
            "fetch" => fetch::run(self).await,
            "ask" => ask::run(self),
            "spawn" => spawn::run(self).await,
            "memory" => Box::pin(memory::run(self)).await,
            "use" => Box::pin(capability::run(self)).await,
            "glob" if for_scripts => glob::run(self).await,
            "emit" if for_scripts => emit::run(self),
            other => {
                let names: Vec<_> = offered(self.task).iter().map(|tool| tool.name).collect();
                Err(ToolError::Failed(format!("there is no tool `{other}`. The tools are: {}.", names.join(", "))))
            }
        }
    }

    fn finish(&self, ended: Ended, Output { text, image }: Output) -> Result<(), Error> {
        self.record_intent()?;
        // Masking comes before any cut, which could otherwise leave most of a key behind.
        let text = self.task.secrets.mask(text);
        let text = match self.caller {
            Caller::Model { room } if text.len() > room + 500 => {
                // Named by its content, so that the same output gives the same result.
                let copy = self.task.dir.borrow().keep_output(hex::encode(&Sha256::digest(&*text)[..6]), &text)?;
                text::clip(&text, room, &format!("{} bytes cut; read {} for more", text.len() - room, copy.display()))
                    .into()
            }
            Caller::Model { .. } if text.trim().is_empty() => "(no output)".into(),
            _ => text.into(),
        };
        self.task.record(Event::ToolFinished(Outcome { id: self.call.id.clone(), ended, text, image }))
    }
}

/// Carries out a call and records its outcome.
pub async fn answer(task: &Task, adapters: &Adapters, call: &Call, caller: Caller) -> Result<(), Halt> {
    let invocation = Invocation { task, adapters, within: None, call, caller };
    let is_idempotent =
        || IDEMPOTENT.contains(&&*call.name) || (call.name == "use" && capability::is_idempotent(&invocation));
    let interrupted = task.state().open_call.is_some();
    if interrupted && !is_idempotent() {
        return Ok(invocation.finish(Ended::Interrupted, INTERRUPTED.to_owned().into())?);
    }
    match invocation.run().await {
        Ok(output) => invocation.finish(Ended::Ok, output)?,
        Err(ToolError::Doubled(text)) => invocation.finish(Ended::Ok, text.into())?,
        Err(ToolError::Failed(text)) => invocation.finish(Ended::Failed, text.into())?,
        Err(ToolError::Denied(reason)) => {
            task.record(Event::ToolDenied { call: call.clone(), reason: text::head(&reason, 4000).into() })?
        }
        Err(ToolError::Halt(halt)) => return Err(halt),
    }
    Ok(())
}

/// Closes a call that is no longer wanted, or that may depend on an interrupted one.
pub fn skip(task: &Task, call: &Call) -> Result<(), Error> {
    let has_begun = task.state().open_call.is_some();
    let text = if has_begun { INTERRUPTED } else { "not run, because the work before it was interrupted." }.to_owned();
    Invocation { task, adapters: &Adapters::default(), within: None, call, caller: Caller::Script }
        .finish(Ended::Interrupted, text.into())
}

/// Reads a count that a model may have written as a string or with a fraction.
fn lenient_count<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    let value: Value = serde::Deserialize::deserialize(deserializer)?;
    let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok()).filter(|number| *number >= 0.0);
    if value.is_null() {
        Ok(None)
    } else {
        number.map(|number| Some(number as u64)).ok_or(serde::de::Error::custom("expected a number, 0 or more"))
    }
}
