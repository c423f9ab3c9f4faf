//! A trigger's Lua, and what it may ask of eva.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use super::loops::Spell;
use super::schedule::{Schedule, is_schedule};
use super::version::{Settings, Version};
use super::work::{Asked, Callback};
use super::{Aim, Shared};
use crate::agent::hands::Hands;
use crate::error::{At, Error, Result};
use crate::gate::Budget;
use crate::script::{Answer, Machine, Setup, source};
use crate::task::bulletin::Emitted;
use crate::task::index;
use crate::task::settings::{Launch, Script, Triggered};
use crate::units::Span;

const FUNCTIONS: [&str; 9] = ["call", "evolve", "emit", "glob", "idle", "log", "now", "wake", "saved"];
const SCHEDULER: &str = include_str!("../../reflect/scheduler.luau");
const LONGEST_CALLBACK: Duration = Duration::from_secs(600);
const MOST_STATE_BYTES: usize = 4 << 20;
const MOST_EMITS: usize = 1000;
/// After so many records, the trigger's calls get a new journal.
const MOST_RECORDS: u64 = 20_000;

/// A machine, with the state that it is known to hold. All schedules share one.
pub type Engine = Rc<Mutex<Option<(Machine, Option<Value>)>>>;

pub struct Guest {
    pub version: Rc<Version>,
    engine: Engine,
    /// As the last callback that returned has left it.
    state: Value,
    hands: Option<Hands>,
}

/// What a callback has brought about. None of it holds unless it is committed.
#[derive(Default)]
pub struct Returned {
    pub tasks: Vec<Asked>,
    pub emits: Vec<Emitted>,
    pub wake: Option<Option<f64>>,
    pub state: Value,
    /// Whether it has made a call that may have changed something.
    pub acted: bool,
}

#[derive(Deserialize)]
struct Declared {
    state: Value,
    settings: Value,
    callbacks: BTreeMap<Callback, bool>,
}

async fn boot(shared: &Shared, script: &Script, state: &Value) -> Result<(Machine, Declared), String> {
    let setup = Setup {
        seed: crate::script::fresh_seed(),
        memory: 64 << 20,
        patience: Duration::from_secs(5),
        preamble: include_str!("preamble.luau"),
        ..Setup::new(&FUNCTIONS)
    };
    let mut machine = Machine::start(script.clone(), setup).map_err(|error| error.to_string())?;
    let host = async |name: &str, arguments: Vec<Value>| match name {
        "saved" => Ok(Ok(state.clone())),
        "now" => Ok(Ok(json!(shared.clock.wall()))),
        "log" => Ok(Ok(json!(
            shared.say(script.name.rsplit('/').next().unwrap_or_default(), arguments[0].as_str().unwrap_or_default())
        ))),
        _ => Ok::<_, String>(Err(format!("eva.{name} works only inside check, on_done or on_dead"))),
    };
    let declared = tokio::time::timeout(setup.patience, machine.call("__declare", Value::Null, host)).await;
    let declared = declared.map_err(|_| format!("it did not load within {}", Span(setup.patience)))???;
    Ok((machine, serde_json::from_value(declared).map_err(|error| error.to_string())?))
}

impl Guest {
    /// `None` for a script that is no trigger at all, and so may be a module.
    pub async fn load(shared: &Shared, file: &Path, state: &Value) -> Result<Option<Self>> {
        if is_schedule(file) {
            let version = Version::of_schedule(shared, file, Schedule::load(file)?)?.into();
            let state = Some(state.clone()).filter(Value::is_object).unwrap_or(json!({}));
            return Ok(Some(Self { version, engine: shared.scheduler.clone(), state, hands: None }));
        }
        let script = source::load(&file.to_string_lossy(), file, &|_| true)?;
        let (machine, Declared { state, settings, callbacks }) = boot(shared, &script, state).await.input_at(file)?;
        let settings: Settings = serde_path_to_error::deserialize(settings).input_at(file)?;
        match (callbacks.contains_key(&Callback::Check), settings.listens()) {
            (false, false) => return Ok(None),
            _ if script.source == SCHEDULER => return Ok(None),
            (false, _) => return Err("it defines no global function `check`").input_at(file),
            (_, false) => return Err("it sets none of the globals INTERVAL, WATCH, TAIL and TOPICS").input_at(file),
            _ => {}
        }
        let digest = crate::task::digest("", Some(&script));
        let mut version = Version::new(shared, file, settings)?;
        (version.script, version.digest, version.callbacks) = (script, digest, callbacks.into_keys().collect());
        let engine = Rc::new(Some((machine, Some(state.clone()))).into());
        Ok(Some(Self { version: version.into(), engine, state, hands: None }))
    }

    /// If it fails, `eva.state` is as it was before.
    pub async fn call(
        &mut self,
        shared: &Shared,
        by: Triggered,
        callback: Callback,
        argument: &Value,
    ) -> Result<Returned, String> {
        let engine = self.engine.clone();
        let mut slot = engine.lock().await;
        let (mut machine, holds) = match slot.take() {
            Some(running) => running,
            None if self.version.schedule.is_some() => (
                boot(
                    shared,
                    &Script { name: "scheduler".into(), source: SCHEDULER.into(), ..Script::default() },
                    &Value::Null,
                )
                .await?
                .0,
                None,
            ),
            None => (boot(shared, &self.version.script, &self.state).await?.0, None),
        };
        let stale = Some(&self.state).filter(|state| holds.as_ref() != Some(state));
        let request = json!({"name": callback, "argument": argument, "state": stale});
        let mut host = Host {
            shared,
            version: &self.version,
            hands: &mut self.hands,
            by,
            returned: Returned::default(),
            spell: None,
        };
        let call = machine.call("__call", request, async |name, arguments| host.serve(name, arguments).await);
        let answer = tokio::time::timeout(LONGEST_CALLBACK, call).await;
        let Host { mut returned, spell, .. } = host;
        returned.acted = spell.inspect(|spell| spell.ended.set(Some(shared.clock.wall()))).is_some();
        let answer = match answer
            .unwrap_or_else(|_| Err(Error::fault(format!("it did not return within {}", Span(LONGEST_CALLBACK)))))
        {
            Ok(answer) => answer,
            Err(error) => return Err((self.hands.take(), error.to_string()).1),
        };
        // What has run out of memory may hold on to all of it.
        let broken = machine.is_spent() || answer.as_ref().is_err_and(|error| error.contains("memory"));
        *slot = (!broken).then(|| (machine, answer.as_ref().ok().map(|answer| answer["state"].clone())));
        let mut answer = answer?;
        returned.tasks = Asked::all(answer["value"].take())?;
        returned.tasks.iter_mut().try_for_each(|task| self.version.locate_files(&shared.home, &mut task.spec))?;
        returned.state = answer["state"].take();
        if returned.state != self.state {
            if returned.state.to_string().len() > MOST_STATE_BYTES {
                return Err(format!("eva.state is larger than the limit of {} MiB", MOST_STATE_BYTES >> 20));
            }
            self.state = returned.state.clone();
        }
        Ok(returned)
    }

    /// Ends the sandbox of its commands, and with `for_good` the task in which it makes its calls.
    pub async fn rest(&mut self, for_good: bool) -> Result<()> {
        self.engine
            .try_lock()
            .iter()
            .filter(|_| self.version.schedule.is_none())
            .flat_map(|slot| &**slot)
            .for_each(|(machine, _)| machine.tidy());
        match self.hands.take_if(|hands| for_good || hands.task.state().seq > MOST_RECORDS) {
            Some(hands) => hands.finish().await,
            None => match &self.hands {
                Some(hands) => hands.rest().await,
                None => Ok(()),
            },
        }
    }
}

struct Host<'a> {
    shared: &'a Shared,
    version: &'a Version,
    hands: &'a mut Option<Hands>,
    by: Triggered,
    returned: Returned,
    spell: Option<Rc<Spell>>,
}

impl Host<'_> {
    async fn serve(&mut self, name: &str, arguments: Vec<Value>) -> Result<Answer> {
        let shared = self.shared;
        Ok(Ok(match (name, &arguments[..]) {
            ("call", [Value::String(tool), ..]) if ["ask", "spawn", "emit"].contains(&&**tool) => {
                return Ok(Err(format!("denied: a trigger cannot call `{tool}`; it returns a task, or uses eva.emit")));
            }
            ("call", [_, arguments]) if arguments["action"] == "remember" && shared.options.aim == Aim::Trial => {
                "".into()
            }
            ("call", [Value::String(tool)]) => return self.call(tool, json!({})).await,
            ("call", [Value::String(tool), arguments @ Value::Object(_)]) => {
                return self.call(tool, arguments.clone()).await;
            }
            ("glob", [pattern @ Value::String(_)]) => {
                let paths = self.call("glob", json!({"pattern": pattern})).await?;
                return Ok(
                    paths.map(|text| serde_json::from_str(text.as_str().unwrap_or_default()).unwrap_or_default())
                );
            }
            ("emit", [Value::String(topic), payload @ ..]) => {
                return Ok(self.emit(topic, payload.first().cloned().unwrap_or_default()));
            }
            ("wake", [Value::Number(time)]) if time.as_f64() < Some(1e9) => {
                return Ok(Err("eva.wake takes a time, such as eva.now() + 60".into()));
            }
            ("wake", [] | [Value::Null | Value::Number(_)]) => {
                self.returned.wake = Some(arguments.first().and_then(Value::as_f64));
                Value::Null
            }
            ("log", [Value::String(text)]) => json!(shared.say(&self.version.name, text)),
            ("evolve", _) if self.version.trusted => return Ok(super::errands::evolve(shared).await),
            ("evolve", _) => return Ok(Err("denied: only a file in eva's home may run the evolver".into())),
            ("now", _) => json!(shared.clock.wall()),
            ("idle", _) => json!(index::idle(&shared.home, shared.clock.wall())?),
            _ => return Ok(Err(format!("eva.{name} was given the wrong arguments"))),
        }))
    }

    /// A person has put the trigger there, so it needs no `allow`. It is published once the callback has returned.
    fn emit(&mut self, topic: &str, mut payload: Value) -> Answer {
        self.shared.secrets.mask_value(&mut payload, &[]);
        let closed = self.version.chain.objects_to("emit");
        let event = match &self.version.schedule {
            Some(_) => Emitted::own(topic, payload),
            None if closed => return Err("denied: the policy closes `emit`".into()),
            None if self.returned.emits.len() >= MOST_EMITS => {
                return Err(format!("a callback may emit {MOST_EMITS} events"));
            }
            None => Emitted::new(topic, payload)?,
        };
        self.returned.emits.push(event);
        Ok(Value::Null)
    }

    async fn call(&mut self, tool: &str, arguments: Value) -> Result<Answer> {
        let shared = self.shared;
        if !["read", "glob", "fetch"].contains(&tool) {
            let spell = self.spell.get_or_insert_with(|| shared.activity.begin(self.by.hops, shared.clock.wall()));
            spell.note(shared.clock.wall(), Some((tool, &arguments)));
        }
        let hands = match self.hands {
            Some(hands) => hands,
            None => {
                let hands = Hands::open(shared.home.clone(), self.own_launch(), &self.version.script)?;
                self.hands.insert(hands)
            }
        };
        hands.task.hops.set(self.by.hops);
        let answer = hands.call(tool, arguments).await;
        self.spell.iter().for_each(|spell| spell.note(shared.clock.wall(), None));
        answer
    }

    fn own_launch(&self) -> Launch {
        let Launch { cwd, workspace, policy, narrowing, shared, .. } = self.version.launch(self.shared);
        // A trial must leave things as they are, and the directory to whoever runs the trigger.
        let trial = self.shared.options.aim == Aim::Trial;
        Launch {
            dir: self.shared.home.path.join("triggers").join(format!(
                "{}{}",
                self.by.id,
                if trial { "-trial" } else { "" }
            )),
            input: Some(format!("The calls of {}", self.version.script.name)),
            spec: json!({"policy": trial.then_some("read-only")}).as_object().cloned(),
            budget: Budget { time: Some(Span(super::clock::seconds(f64::INFINITY))), ..Budget::default() },
            trigger: Some(Triggered { own_calls: true, ..self.by.clone() }),
            cwd,
            workspace,
            policy,
            narrowing,
            shared,
            ..Launch::default()
        }
    }
}
