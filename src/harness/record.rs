//! Writes a task and its children out as a pack. Each outcome becomes a double, so the pack needs none of their world.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde_json::{Value, json};

use super::mask::{mask_quoted, mask_value};
use super::pack::{Expectation, FILE, Pack, Paths, Step};
use super::timeline::{rewrite, without_ids};
use crate::adapter::manifest::{self, Manifest};
use crate::error::{At, Error, Result};
use crate::gate::Policy;
use crate::home::Home;
use crate::home::cues::{self, Double, Reply};
use crate::home::shapes::mask_secret_shapes;
use crate::journal::Reader;
use crate::sandbox::git::Repository;
use crate::task::conversation::Call;
use crate::task::event::{Ended, Event, Message, MessageKind, Purpose, Record, Wait};
use crate::task::settings::{Script, Settings};
use crate::task::state::State;
use crate::task::status::Phase;
use crate::units::Span;
use crate::{script, text};

/// The steps of a run. What else a journal has may differ without the run being another.
const COMPLETE: [&str; 7] = [
    "/tool/requested",
    "/tool/denied",
    "/approval/requested",
    "/script/prompted",
    "/script/raised",
    "/task/waiting",
    "/task/done",
];
/// These have no effect outside eva, and so run again.
const RUN_AGAIN: [&str; 3] = ["ask", "spawn", "emit"];

struct Recorder<'a> {
    home: &'a Home,
    pack: Pack,
    /// By their real paths, as they are today.
    files: BTreeMap<PathBuf, String>,
    /// With their times, as each task has some.
    steps: Vec<(String, Step)>,
}

/// With `masked` it is fit to be kept, and the result names the variables that could not be masked.
pub fn write(home: &Home, id: &str, folder: &Path, masked: bool) -> Result<Vec<String>> {
    let state = crate::task::index::observe(home, id)?;
    let State { origin, settings, phase, .. } = &state;
    if *phase == Phase::Running {
        return Err(Error::usage("this task is still running").hint(format!("`eva wait {id}` waits for it")));
    } else if origin.root() != id {
        return Err(Error::usage("this task is a child").hint(format!("name the root of its tree, {}", origin.root())));
    } else if origin.is_triggers_own() {
        return Err(Error::usage("these are a trigger's own calls, and no task"));
    }
    // Flags that came with a later run become steps.
    let first = first_settings(home, id)?.unwrap_or_else(|| Settings::clone(settings));
    let (policy, unfinished) =
        (policy_flags(&first), matches!(phase, Phase::OverBudget | Phase::Stopped | Phase::Interrupted));
    let pack = Pack {
        input: Some(origin.input.clone()),
        policy: policy[policy.len().saturating_sub(2)..].into(),
        agent: settings.agent_flag.clone(),
        done_when: first.done_when_flags.clone(),
        schema: settings.schema_flags.last().map(plain_or_text),
        // A map's limits grow with its items.
        budget: if settings.scale > 0 { settings.budget() } else { settings.budget_flags },
        start: state.created.parse().ok(),
        state: Vec::from_iter((!unfinished).then(|| phase.to_string())),
        recorded: true,
        unfinished,
        complete: COMPLETE.map(String::from).into(),
        paths: Paths {
            workspace: origin.workspace.clone(),
            task: origin.dir.clone(),
            home: home.path.clone(),
            user: home.user.clone(),
            checkout: Repository::around(&origin.workspace, &home.user).map(|repository| repository.top),
            ..Paths::default()
        },
        ..Pack::default()
    };
    let mut recorder = Recorder { home, pack, files: BTreeMap::new(), steps: Vec::new() };
    let mut spec = json!(settings.spec);
    spec.as_object_mut().into_iter().for_each(|keys| {
        keys.retain(|key, value| key != "model" && !value.is_null() && *value != json!([]) && *value != false)
    });
    if let Some(budget) = spec.get_mut("budget") {
        *budget = without_nulls(budget);
    }
    if spec != json!({"budget": {}}) {
        recorder.files.insert(origin.dir.join(crate::task::dir::SPEC), format!("{spec:#}\n"));
    }
    recorder.add(&state)?;
    recorder.save(folder, masked)?;
    let passed: BTreeSet<_> = settings.chain().rules().flat_map(|rules| rules.env.pass.clone()).collect();
    Ok(passed.into_iter().filter(|name| home.env.get(name).is_none()).collect())
}

fn first_settings(home: &Home, id: &str) -> Result<Option<Settings>> {
    let mut reader = Reader::open(&home.task_journal(id))?;
    while let Some(Record { event, .. }) = reader.next()? {
        if let Event::Started(settings) = event {
            return Ok(Some(*settings));
        }
    }
    Ok(None)
}

/// The policies that did not come from `task.json`.
fn policy_flags(settings: &Settings) -> Vec<String> {
    let own = settings.own.0.iter().filter(|policy| Some(&policy.name) != settings.spec.policy.as_ref());
    settings.launcher.0.iter().chain(own).map(Policy::as_flag).collect()
}

impl Recorder<'_> {
    fn add(&mut self, state: &State) -> Result<()> {
        let (name, mut reader) = (state.origin.name(), Reader::open(&self.home.task_journal(&state.origin.id))?);
        state.settings.chain().0.iter().flat_map(|policy| &policy.sources).try_for_each(|file| self.keep(file))?;
        if let Some(script) = &state.origin.script {
            self.keep_script(script)?;
            self.double(&name, "eva.seed", &Value::Null, Ok(state.origin.seed().into()));
        }
        let (mut open, mut children, mut resting) = (None::<Call>, Vec::new(), false);
        // The reply that would have been the answer, had no message come.
        let (mut answer, mut failure) = (None, None);
        let mut flags = (self.pack.policy.clone(), self.pack.done_when.clone());
        while let Some(Record { event, time, .. }) = reader.next()? {
            let step = |step| (time.clone(), step);
            match event {
                Event::ModelReplied { purpose: Purpose::Summary, .. } => {}
                Event::ModelReplied { purpose, reply, usage, .. } => {
                    answer = (purpose == Purpose::Turn && reply.calls.is_empty()).then_some(self.pack.reply.len());
                    (resting, failure) = (false, None);
                    let call = |call: Call| cues::Call { arguments: plain_or_text(&call.arguments), name: call.name };
                    let (calls, tokens) =
                        (reply.calls.into_iter().map(call).collect(), Some([usage.input_tokens, usage.output_tokens]));
                    self.pack.reply.push(Reply {
                        task: name.clone(),
                        text: reply.text,
                        calls,
                        tokens,
                        usd: usage.usd,
                        ..Reply::default()
                    });
                }
                Event::ModelFailed { error, .. } => failure = Some(error),
                Event::Message(Message { kind: MessageKind::Correction, .. }) => answer = None,
                Event::Message(Message { kind: MessageKind::Reply, text, .. }) if resting && name.is_empty() => {
                    self.steps.push(step(Step { reply: Some(text), ..Step::default() }))
                }
                Event::Message(Message { text, .. }) => {
                    answer.take().into_iter().for_each(|at| self.pack.reply[at].then = Some(text.clone()))
                }
                Event::ToolRequested(call) => {
                    self.expect(&name, "/tool/requested", json!({"name": call.name, "arguments": call.arguments}));
                    self.prepare_for(&call)?;
                    (open, resting) = (Some(call), false);
                }
                Event::ToolFinished(outcome) => {
                    let text = outcome.text;
                    let outcome = if outcome.ended == Ended::Ok { Ok(text.into()) } else { Err(text) };
                    open.take().inspect(|call| self.double(&name, &call.name, &call.arguments, outcome));
                }
                // What is refused past the gate, such as a redirect, depends on the world.
                Event::ToolDenied { call, reason } => {
                    match open.take().is_some() && !RUN_AGAIN.contains(&&*call.name) {
                        true => self.double(&name, &call.name, &call.arguments, Err(format!("denied: {reason}"))),
                        false => {
                            self.expect(
                                &name,
                                "/tool/denied",
                                json!({"call": {"name": call.name, "arguments": call.arguments}}),
                            );
                            self.prepare_for(&call)?;
                        }
                    }
                }
                Event::ScriptAnswered { call, value } if !value.is_null() => {
                    self.double(&name, &call.name, &Value::Null, Ok(value))
                }
                Event::ScriptPrompted(call) => {
                    self.expect(&name, "/script/prompted", json!({"arguments": call.arguments}))
                }
                Event::Verified { evidence, .. } => {
                    for check in evidence
                        .into_iter()
                        .filter(|check| state.settings.commands().any(|command| *command == check.check))
                    {
                        let outcome = if check.passed { Ok(check.output.into()) } else { Err(check.output) };
                        self.double(&name, "check", &json!({"command": check.check}), outcome);
                    }
                }
                Event::ApprovalRequested { subject, .. } => {
                    self.expect(&name, "/approval/requested", json!({"subject": {"kind": json!(subject)["kind"]}}))
                }
                Event::ApprovalDecided { approved, .. } => self.steps.push(step(Step {
                    approve: Some(approved),
                    task: Some(name.clone()).filter(|name| !name.is_empty()),
                    ..Step::default()
                })),
                // One that a command has started is a part of that command's outcome.
                Event::ChildStarted { id, .. } if open.as_ref().is_some_and(|call| call.name == "spawn") => {
                    children.push(id)
                }
                Event::Done { result } => {
                    self.expect(&name, "/task/done", json!({"result": result}));
                    (answer, resting) = (None, true);
                }
                Event::Waiting(wait) => {
                    self.expect(
                        &name,
                        "/task/waiting",
                        if matches!(wait, Wait::Question(_)) { json!(wait) } else { json!({}) },
                    );
                    (answer, resting) = (None, true);
                }
                Event::ScriptRaised { error } => {
                    self.expect(&name, "/script/raised", json!({}));
                    // Its line may have moved.
                    let cause =
                        without_ids(error.lines().next().unwrap_or_default().rsplit(": ").next().unwrap_or_default());
                    self.pack
                        .expect
                        .last_mut()
                        .filter(|_| !cause.trim().is_empty())
                        .into_iter()
                        .for_each(|raised| raised.has.push(cause.clone()));
                }
                Event::Failed { .. } | Event::Unverified { .. } => {
                    self.pack.reply.extend(failure.take().map(|error| Reply {
                        task: name.clone(),
                        error: Some(error),
                        ..Reply::default()
                    }));
                    if name.is_empty() && reader.position.offset < self.length(state)? {
                        self.steps.push(step(Step { rerun: true, ..Step::default() }));
                    }
                }
                Event::Started(now) | Event::Configured(now) if name.is_empty() => {
                    let policy = policy_flags(&now).pop().filter(|policy| !flags.0.contains(policy));
                    let done_when: Vec<_> =
                        now.done_when_flags.iter().filter(|check| !flags.1.contains(check)).cloned().collect();
                    if policy.is_some() || !done_when.is_empty() {
                        flags = (policy_flags(&now), now.done_when_flags);
                        // It is the same run as the one that a failure has called for.
                        self.steps.pop_if(|(_, last)| last.rerun && last.policy.is_none() && last.done_when.is_empty());
                        self.steps.push(step(Step { rerun: true, policy, done_when, ..Step::default() }));
                    }
                }
                _ => {}
            }
        }
        children.sort();
        children.dedup();
        children.iter().try_for_each(|id| self.add(&State::of(self.home, id)?))
    }

    fn length(&self, state: &State) -> Result<u64> {
        let journal = self.home.task_journal(&state.origin.id);
        Ok(journal.metadata().at(&journal)?.len())
    }

    fn expect(&mut self, task: &str, topic: &str, payload: Value) {
        let (task, mut payload) = ((!task.is_empty()).then(|| task.into()), without_nulls(&payload));
        rewrite(&mut payload, &without_ids);
        self.pack.expect.push(Expectation { topic: topic.into(), task, has: Vec::new(), times: None, payload });
    }

    fn double(&mut self, task: &str, tool: &str, arguments: &Value, outcome: Result<Value, String>) {
        if cues::can_be_doubled(tool) {
            let arguments = if arguments.is_null() { Value::Null } else { without_nulls(arguments) };
            let (answer, error) = (outcome.clone().ok(), outcome.err());
            self.pack.double.push(Double {
                task: task.into(),
                tool: tool.into(),
                arguments,
                answer,
                error,
                ..Double::default()
            });
        }
    }

    /// Adds what the gate needs to judge a call as it did: an adapter's manifest, or the folder of a toolchain.
    fn prepare_for(&mut self, Call { name, arguments, .. }: &Call) -> Result<()> {
        let path = crate::home::expand(arguments["path"].as_str().unwrap_or_default().as_ref(), &self.home.user);
        let Paths { workspace, user, folders, links, .. } = &mut self.pack.paths;
        links.extend(
            crate::folder::resolve(&workspace.join(&path))
                .links
                .into_iter()
                .filter(|(link, _)| link.starts_with(&*workspace)),
        );
        let folder = path
            .parent()
            .filter(|folder| name == "read" && folder.starts_with(&*user) && !folder.starts_with(&*workspace));
        folders.extend(folder.map(Path::to_owned).filter(|folder| folder.is_dir() && !folders.contains(folder)));
        let adapter = arguments["name"].as_str().unwrap_or_default().trim().split('.').next().unwrap_or_default();
        if name == "use" && manifest::is_name(adapter) {
            self.keep(&self.home.path.join(format!("{}/{adapter}.luau", crate::home::generation::CAPABILITIES)))?;
        }
        if let Some(manifest) = (name == "use").then(|| Manifest::load(self.home, adapter).ok()?).flatten() {
            self.keep(&manifest::folder(self.home).join(format!("{adapter}.toml")))?;
            manifest.script.iter().try_for_each(|file| self.keep(file))?;
        }
        Ok(())
    }

    fn keep(&mut self, file: &Path) -> Result<()> {
        if !self.files.contains_key(file) {
            let text = text::read_optional(file).input_at(file)?;
            self.files.extend(text.map(|text| (file.to_owned(), text)));
        }
        Ok(())
    }

    /// Today's, with the modules that it now needs. Where it is gone, the journal has it.
    fn keep_script(&mut self, pinned: &Script) -> Result<()> {
        let Some(file) = pinned.files.first().filter(|file| !self.files.contains_key(*file)) else { return Ok(()) };
        if file.exists() {
            return script::source::load(&pinned.name, file, &|_| true)?
                .files
                .iter()
                .try_for_each(|file| self.keep(file));
        }
        let module = |(name, source): (&String, &String)| {
            (file.with_file_name(format!("{}.lua", name.trim_start_matches("./"))), source.clone())
        };
        self.files.extend(pinned.modules.iter().map(module).chain([(file.clone(), pinned.source.clone())]));
        Ok(())
    }

    fn save(mut self, folder: &Path, masked: bool) -> Result<()> {
        self.pack.timeout =
            (self.pack.expect.len() > 500).then(|| Span(Duration::from_millis(120) * self.pack.expect.len() as u32));
        self.steps.sort_by(|(one, _), (other, _)| one.cmp(other));
        self.pack.step = self.steps.into_iter().map(|(_, step)| step).collect();
        let secrets = manifest::all_secrets(self.home);
        let mask = |text: &str| mask_secret_shapes(&secrets.mask(text)).into_owned();
        let start = self.pack.start.take();
        let mut whole = json!(self.pack);
        masked.then(|| mask_value(&mut whole, &mask));
        let pack = Pack { start, ..serde_json::from_value(whole).at(FILE)? };
        let mask_file = |file: &Path, text: &String| match file
            .extension()
            .is_some_and(|ending| ending == "lua" || ending == "luau")
        {
            _ if !masked => text.clone(),
            true => mask_quoted(&secrets.mask(text)),
            false => mask(text),
        };
        let place = |file: &Path| {
            let within =
                pack.paths.parts().into_iter().filter_map(|(name, place)| Some((name, file.strip_prefix(place).ok()?)));
            within
                .min_by_key(|(_, inner)| inner.iter().count())
                .map_or(FILE.into(), |(name, inner)| Path::new(name).join(inner))
        };
        let files =
            self.files.iter().map(|(file, text)| (place(&crate::folder::without_dots(file)), mask_file(file, text)));
        for (name, text) in files.chain([(FILE.into(), toml::to_string(&pack).at(FILE)?)]) {
            let file = folder.join(name);
            file.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&file, text)).input_at(&file)?;
        }
        Ok(())
    }
}

/// A pattern that the value fits, with nothing in it that TOML lacks.
pub(super) fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Null => json!({}),
        Value::Number(number) if !number.is_i64() => json!(number.as_f64()),
        Value::Array(list) => list.iter().map(without_nulls).collect(),
        Value::Object(members) => members
            .iter()
            .filter(|(_, value)| !value.is_null())
            .map(|(key, value)| (key.clone(), without_nulls(value)))
            .collect(),
        other => other.clone(),
    }
}

/// The value itself if TOML can hold it, or else its JSON.
fn plain_or_text(value: &Value) -> Value {
    if without_nulls(value) == *value { value.clone() } else { value.to_string().into() }
}
