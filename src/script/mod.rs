//! The Luau machine. A script has no authority: it can only ask its host, which is passed in.
//!
//! It runs on a thread of its own. So a stop, a wait or a spent budget never reaches it as an error
//! that `pcall` could catch; the host just does not answer. And a library call that cannot be
//! interrupted holds up nothing but that thread.

pub mod source;
mod values;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use mlua::{Function, Lua, LuaOptions, LuaSerdeExt, StdLib, Variadic, VmState};
use serde_json::Value;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::task::settings::Script;

#[derive(Clone, Copy)]
pub struct Setup {
    /// The members of `eva` that the host serves.
    pub functions: &'static [&'static str],
    /// Starts `math.random`.
    pub seed: i32,
    pub memory: usize,
    /// How long the script may compute without calling its host.
    pub patience: Duration,
    /// Runs before the script, and is given its globals.
    pub preamble: &'static str,
}

/// In a scenario, it is always the same.
pub fn fresh_seed() -> i32 {
    if crate::home::stage::is_on() { 0 } else { fastrand::i32(..) }
}

impl Setup {
    pub const fn new(functions: &'static [&'static str]) -> Self {
        Self { functions, seed: 0, memory: 256 << 20, patience: Duration::from_secs(20), preamble: "" }
    }
}

/// A value, or the message of an error.
pub type Answer = Result<Value, String>;

enum Step {
    Asks(String, Vec<Value>),
    Returns(Answer),
}

pub struct Machine {
    calls: mpsc::Sender<(String, Value)>,
    answers: mpsc::Sender<Answer>,
    steps: UnboundedReceiver<Step>,
    patience: Duration,
    abandoned: Arc<AtomicBool>,
}

impl Drop for Machine {
    fn drop(&mut self) {
        self.abandoned.store(true, Ordering::Relaxed);
    }
}

impl Machine {
    pub fn start(script: Script, setup: Setup) -> std::io::Result<Self> {
        let ((calls, called), (answers, answered), (step, steps)) =
            (mpsc::channel(), mpsc::channel(), unbounded_channel());
        let abandoned = Arc::new(AtomicBool::new(false));
        let guest = Guest { step: step.clone(), answered, abandoned: abandoned.clone() };
        std::thread::Builder::new().name("lua".into()).stack_size(16 << 20).spawn(move || {
            let lua = guest.boot(&script, setup);
            for (function, argument) in called {
                let function: String = function;
                if function.is_empty() {
                    lua.iter().for_each(|lua| drop(lua.gc_collect()));
                    continue;
                }
                let returned = lua.as_ref().map_err(Clone::clone).and_then(|lua| invoke(lua, &function, &argument));
                let _ = step.send(Step::Returns(returned.map_err(|error| describe(error, setup.memory))));
            }
        })?;
        Ok(Self { calls, answers, steps, abandoned, patience: setup.patience })
    }

    /// Whether it ran out of time, after which it can answer no call.
    pub fn is_spent(&self) -> bool {
        self.abandoned.load(Ordering::Relaxed) || self.steps.is_closed()
    }

    /// Frees its garbage, which otherwise waits for further calls.
    pub fn tidy(&self) {
        let _ = self.calls.send(Default::default());
    }

    /// Calls a global function, serving what it asks for. An `Err` from the host ends the call for good.
    pub async fn call<E>(
        &mut self,
        function: &str,
        argument: Value,
        mut host: impl AsyncFnMut(&str, Vec<Value>) -> Result<Answer, E>,
    ) -> Result<Answer, E> {
        let _ = self.calls.send((function.into(), argument));
        loop {
            match tokio::time::timeout(self.patience, self.steps.recv()).await {
                Ok(Some(Step::Asks(name, arguments))) => drop(self.answers.send(host(&name, arguments).await?)),
                Ok(Some(Step::Returns(answer))) => return Ok(answer),
                Ok(None) => return Ok(Err("the Lua machine died".into())),
                Err(_) => {
                    self.abandoned.store(true, Ordering::Relaxed);
                    return Ok(Err(format!(
                        "the script computed for {} s without calling eva",
                        self.patience.as_secs()
                    )));
                }
            }
        }
    }
}

/// The script's side of the channels.
struct Guest {
    step: UnboundedSender<Step>,
    answered: mpsc::Receiver<Answer>,
    abandoned: Arc<AtomicBool>,
}

impl Guest {
    fn boot(self, script: &Script, Setup { functions, seed, memory, preamble, .. }: Setup) -> mlua::Result<Lua> {
        let lua = Lua::new_with(StdLib::ALL_SAFE ^ StdLib::DEBUG, LuaOptions::new())?;
        lua.set_memory_limit(memory)?;
        // A protected metatable would keep `table.clone` from copying a list that came from JSON.
        lua.array_metatable().raw_set("__metatable", mlua::Nil)?;
        let abandoned = self.abandoned.clone();
        lua.set_interrupt(move |_| {
            if abandoned.load(Ordering::Relaxed) { Err(mlua::Error::runtime("stopped")) } else { Ok(VmState::Continue) }
        });
        let host = lua.create_function(move |lua, (name, arguments): (String, Variadic<mlua::Value>)| {
            Ok(match self.serve(lua, name, &arguments) {
                Ok(value) => (true, values::to_lua(lua, &value)?),
                Err(message) => (false, values::to_lua(lua, &message.into())?),
            })
        })?;
        let compile = |name: &str, source: &str| {
            let name = name.rsplit('/').next().unwrap_or(name);
            lua.load(source).set_name(format!("={name}")).set_mode(mlua::chunk::ChunkMode::Text).into_function()
        };
        let modules = script.modules.iter().map(|(name, source)| Ok((name.as_str(), compile(name, source)?)));
        let modules = lua.create_table_from(modules.collect::<mlua::Result<Vec<_>>>()?)?;
        compile("eva", include_str!("prelude.luau"))?.call::<()>((host, functions, modules, lua.globals()))?;
        lua.load(format!("math.randomseed({seed})")).exec()?;
        compile("eva", preamble)?.call::<()>(lua.globals())?;
        compile(&script.name, &script.source)?.call::<()>(())?;
        Ok(lua)
    }

    fn serve(&self, lua: &Lua, name: String, arguments: &[mlua::Value]) -> Answer {
        let arguments = arguments
            .iter()
            .map(|value| values::from_lua(lua, value))
            .collect::<mlua::Result<Vec<_>>>()
            .map_err(|error| describe(error, lua.used_memory()))?;
        let first = arguments.first().unwrap_or(&Value::Null);
        match &*name {
            "encode" => Ok(first.to_string().into()),
            "decode" => serde_json::from_str(first.as_str().ok_or("decode takes a string")?)
                .map_err(|error| format!("not JSON: {error}")),
            _ => self
                .step
                .send(Step::Asks(name, arguments))
                .ok()
                .and_then(|()| self.answered.recv().ok())
                .unwrap_or(Err("stopped".into())),
        }
    }
}

fn invoke(lua: &Lua, name: &str, argument: &Value) -> mlua::Result<Value> {
    let function: Option<Function> = lua.globals().get(name).ok().flatten();
    let function =
        function.ok_or_else(|| mlua::Error::runtime(format!("the script defines no global function `{name}`")))?;
    match function.call(values::to_lua(lua, argument)?)? {
        // Lua's own way to report a failure.
        (mlua::Value::Nil | mlua::Value::Boolean(false), mlua::Value::String(error)) => {
            Err(mlua::Error::runtime(error.display()))
        }
        (value, _) => values::from_lua(lua, &value),
    }
}

fn describe(error: mlua::Error, memory: usize) -> String {
    match error {
        mlua::Error::MemoryError(_) => format!("the script needs more than {} MiB of memory", memory >> 20),
        mlua::Error::RuntimeError(message) => message.split("\nstack traceback:").next().unwrap_or_default().into(),
        other => other.to_string(),
    }
}
