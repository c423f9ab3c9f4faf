//! `use`: runs or describes an adapter's capability, loads a skill, or searches for either.

use serde::Deserialize;
use serde_json::{Value, json};

use super::recall::Recall;
use super::{Caller, Invocation, Output, ToolError, ToolResult, parameters, skill};
use crate::adapter::manifest::{self, Manifest};
use crate::adapter::{Adapter, Failure, Offer, Reply, Retry};
use crate::convert;
use crate::gate::{Chain, Internal, Use, Verdict};
use crate::memory::search::Effort;
use crate::memory::words;
use crate::model::ToolSpec;
use crate::script::{Machine, Setup};
use crate::task::Task;
use crate::task::conversation::Call;
use crate::text;

/// How many capabilities a prompt or a search names.
const MOST_NAMED: usize = 8;

pub fn spec() -> ToolSpec {
    ToolSpec {
        name: "use",
        description: "Load a skill, or run a capability with arguments ({} for none). Without arguments, describes it. Other words as name: search for both.",
        parameters: parameters(json!({"name": "string", "arguments?": "object"})),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    name: String,
    arguments: Option<Value>,
    /// For scripts: runs the adapter's health check.
    #[serde(default)]
    check: bool,
}

/// An MCP server's tool may have dots of its own.
fn split(name: &str) -> (&str, &str) {
    name.split_once('.').unwrap_or((name, ""))
}

/// Whether a call that was interrupted may be made again.
pub(super) fn is_idempotent(invocation: &Invocation) -> bool {
    let Ok(Arguments { name, arguments, .. }) = invocation.arguments() else { return true };
    let adapter = invocation.adapters.find(invocation.task, split(name.trim()).0);
    arguments.is_none() || adapter.is_ok_and(|adapter| adapter.is_some_and(|adapter| adapter.manifest.idempotent))
}

pub(super) async fn run(invocation: &Invocation<'_>) -> ToolResult {
    let (Arguments { name, arguments, check }, task) = (invocation.arguments()?, invocation.task);
    let (name, check) = (name.trim(), check && invocation.caller == Caller::Script);
    let adapter = invocation.adapters.find(task, split(name).0);
    let Some(adapter) = adapter.map_err(|error| ToolError::Failed(format!("this adapter is broken: {error}")))? else {
        invocation.admit(|| Internal)?;
        return match skill::load(task, name, arguments.is_some()) {
            Some(loaded) => loaded,
            None => search(invocation, name, arguments.is_some()).await,
        };
    };
    // A skill may be named after the adapter that it teaches.
    let lesson = arguments
        .is_none()
        .then(|| skill::load(task, name, false))
        .flatten()
        .and_then(Result::ok)
        .map_or(String::new(), |skill| format!("\n\n{}", skill.text));
    if adapter.is_server() && !name.contains('.') && arguments.as_ref().is_some_and(|arguments| *arguments != json!({}))
    {
        return Err(ToolError::Failed(format!(
            "nothing was run: {name} has many tools. Name one as {name}.TOOL, or leave `arguments` out to list them."
        )));
    }
    let (tool, failed) = (split(name).1, |failure: Failure| ToolError::Failed(format!("{name} {failure}")));
    let needs = adapter.manifest.capabilities();
    let admit = |runs| invocation.admit(|| Use { name: name.into(), runs, needs: needs.clone() });
    let arguments = match arguments.filter(|_| !(adapter.is_server() && tool.is_empty())) {
        _ if check => {
            let script = async |arguments: &Value| run_script(invocation, &adapter, arguments, "").await;
            return Ok(adapter.check(&admit(true)?, script).await.map_err(failed)?.into());
        }
        None if !adapter.is_server() => {
            invocation.admit(|| Internal)?;
            return Ok((describe(&task.gate.chain(), &adapter, "", &[adapter.offer().clone()]) + &lesson).into());
        }
        None => {
            let offers = adapter.offers(&admit(false)?).await.map_err(failed)?;
            return Ok(adapter
                .secrets
                .mask(describe(&task.gate.chain(), &adapter, tool, &offers) + &lesson)
                .into_owned()
                .into());
        }
        // Some models write an object inside an object as its text.
        Some(Value::String(text)) => serde_json::from_str(&text).unwrap_or(Value::String(text)),
        Some(arguments) => arguments,
    };
    if !arguments.is_object() {
        return Err(ToolError::Failed(format!("{name} was not run: `arguments` must be a JSON object")));
    }
    let (permit, key) = (admit(true)?, task.state().idempotency_key());
    let script = async |arguments: &Value| match adapter.is_doubled() {
        true => adapter.ask_double(task, name, arguments),
        false => run_script(invocation, &adapter, arguments, &key).await,
    };
    let reply = adapter.call(&permit, (tool, &arguments, &key), script).await;
    task.mend_dir(false)?;
    show(invocation, reply.map_err(failed)?)
}

/// The first image goes to a model as an image. All else that is not text is saved where the task can read it.
fn show(invocation: &Invocation, Reply { mut text, files, .. }: Reply) -> ToolResult {
    let mut image = None;
    for (kind, bytes) in files {
        let path = invocation.task.dir.borrow().keep_file(&bytes)?;
        let shown = image.is_none() && invocation.caller != Caller::Script && {
            image = convert::image(&bytes);
            image.is_some()
        };
        let line = format!(
            "[{kind}, {} bytes, {}saved as {}]",
            bytes.len(),
            if shown { "shown here and " } else { "" },
            path.display()
        );
        text = if text.is_empty() { line } else { format!("{text}\n{line}") };
    }
    Ok(Output { text, image })
}

fn standing(chain: &Chain, name: &str, needs: &[&str]) -> Option<&'static str> {
    match chain.judge_use(name, needs) {
        Verdict::Allow => Some(""),
        Verdict::Ask => Some(" (each call waits for a person)"),
        Verdict::Unlisted(_) | Verdict::Deny(_) => None,
    }
}

const CLOSED: &str = " (denied by the policy)";

/// One capability with its schema, or else a server's tools with a line each.
fn describe(chain: &Chain, adapter: &Adapter, tool: &str, offers: &[Offer]) -> String {
    let name = |offer: &Offer| format!("{}.{}", adapter.manifest.name, offer.tool).trim_end_matches('.').to_owned();
    let standing = |offer: &Offer| standing(chain, &name(offer), &adapter.manifest.capabilities()).unwrap_or(CLOSED);
    if let Some(offer) = offers.iter().find(|offer| offer.tool == tool) {
        let schema = offer.input.0.as_ref().map_or("any object".into(), Value::to_string);
        return format!(
            "{}{}: {}\nIt was not run. To run it, give `arguments`: {schema}",
            name(offer),
            standing(offer),
            offer.description.trim()
        );
    }
    let line = |offer: &Offer| {
        let schema = offer.input.0.as_ref().unwrap_or(&Value::Null);
        let required =
            |key: &str| schema["required"].as_array().is_some_and(|keys| keys.iter().any(|name| name == key));
        let keys = schema["properties"]
            .as_object()
            .into_iter()
            .flatten()
            .map(|(key, _)| format!("{key}{}", if required(key) { "" } else { "?" }));
        format!(
            "- {}({}){}: {}",
            name(offer),
            keys.collect::<Vec<_>>().join(", "),
            standing(offer),
            text::one_line(&offer.description, 160)
        )
    };
    let start = if tool.is_empty() { adapter.manifest.description.clone() } else { "There is no such tool.".into() };
    format!(
        "{start}\nIts tools follow. Give one's name alone for its whole schema.\n{}",
        offers.iter().map(line).collect::<Vec<_>>().join("\n")
    )
}

/// Adapters with a line each, the most fitting first, with the number of the question's words that each has.
fn ranked(task: &Task, question: &str, open_only: bool, problems: &mut Vec<String>) -> Vec<(usize, String)> {
    let (chain, terms, scripts) =
        (task.gate.chain(), words::terms(question), task.part(crate::home::generation::CAPABILITIES));
    let row = |name: String| {
        let is_open = chain.mentions(&name);
        let manifest = (is_open || !open_only).then(|| Manifest::find(&task.home, &scripts, &name))?;
        let manifest = manifest.map_err(|error| problems.push(format!("an adapter is skipped: {error}"))).ok()??;
        let is_server = manifest.transport == manifest::Transport::Mcp;
        let standing = match is_server
            && is_open
            && manifest.capabilities().iter().all(|need| chain.judge_name(need) <= Verdict::Ask)
        {
            true => Some(" (many tools; `use` it to list them)"),
            false => standing(&chain, &name, &manifest.capabilities()),
        };
        let fits = words::shared(&terms, &format!("{name} {}", manifest.description));
        Some((
            fits,
            format!(
                "- {name}{}: {}",
                standing.or((!open_only).then_some(CLOSED))?,
                text::one_line(&manifest.description, 200)
            ),
        ))
    };
    let mut rows: Vec<_> = manifest::names_with(&task.home, &scripts).into_iter().filter_map(row).collect();
    rows.sort_by_key(|(fits, _)| std::cmp::Reverse(*fits));
    rows
}

/// The lines of a prompt on the capabilities that the policy lists, and what is wrong with any of them.
pub fn introduce(task: &Task) -> (Vec<String>, Vec<String>) {
    if task.gate.chain().rules().any(|rules| rules.tools.allow.is_empty() && rules.tools.ask.is_empty()) {
        return Default::default();
    }
    let mut problems = Vec::new();
    let rows = ranked(task, &task.origin.input, true, &mut problems);
    let more =
        rows.len().checked_sub(MOST_NAMED + 1).map(|more| format!("- {} more, which `use` can search for", more + 1));
    let lines = rows.into_iter().take(MOST_NAMED).map(|(_, line)| line).chain(more);
    (lines.collect(), problems)
}

async fn search(invocation: &Invocation<'_>, question: &str, meant_to_run: bool) -> ToolResult {
    let (task, all) = (invocation.task, words::terms(question).is_empty());
    let fitting = ranked(task, question, false, &mut Vec::new()).into_iter().filter(|(fits, _)| all || *fits > 0);
    let adapters: Vec<_> = fitting.take(if all { 50 } else { MOST_NAMED }).map(|(_, line)| line).collect();
    let recall = Recall::new(task, question, Effort::Thorough);
    let skills: Vec<_> = recall.or_nothing(recall.skills(MOST_NAMED).await).into_iter().map(|line| line.text).collect();
    recall.finish()?;
    let sections = [("Capabilities", adapters), ("Skills", skills)].into_iter().filter(|(_, lines)| !lines.is_empty());
    let found: Vec<_> = sections.map(|(title, lines)| format!("{title}:\n{}", lines.join("\n"))).collect();
    let text = match found.is_empty() {
        true => format!(
            "No skill or capability is named {question:?}, or has such words. An empty name lists the capabilities."
        ),
        false => format!("Nothing is named {question:?}. These come closest.\n{}", found.join("\n")),
    };
    // A script has named something in particular.
    if meant_to_run || invocation.caller == Caller::Script { Err(ToolError::Failed(text)) } else { Ok(text.into()) }
}

/// The transport `lua`. The script's calls are held to its manifest, and not to the task's policy.
async fn run_script(
    invocation: &Invocation<'_>,
    adapter: &Adapter,
    arguments: &Value,
    key: &str,
) -> Result<Reply, Failure> {
    let futile = |error| Failure::new(Retry::Futile, error);
    let preamble =
        "local globals = ...\nfunction globals.__run(all) return globals.run(all.arguments, all.context) end";
    let setup = Setup { seed: crate::script::fresh_seed(), preamble, ..Setup::new(&["call", "glob", "log", "now"]) };
    let mut machine = Machine::start(adapter.script()?, setup).map_err(|error| futile(error.to_string()))?;
    let host = async |name: &str, arguments: Vec<Value>| {
        let (tool, arguments) = match (name, &arguments[..]) {
            ("now", _) => return Ok(Ok(json!(crate::units::seconds()))),
            ("log", [Value::String(line)]) => {
                let noted =
                    invocation.task.notice(format!("{}: {}", adapter.manifest.name, adapter.secrets.mask(line)));
                return noted.map(|()| Ok(Value::Null)).map_err(|error| error.to_string());
            }
            ("glob", [pattern]) => ("glob", json!({"pattern": pattern})),
            ("call", [Value::String(tool), arguments])
                if ["shell", "read", "write", "edit", "fetch"].contains(&&**tool) =>
            {
                (&**tool, arguments.clone())
            }
            _ => {
                return Ok(Err(
                    "an adapter can call shell, read, write, edit and fetch, each with a table of arguments".into(),
                ));
            }
        };
        if tool == "shell" && invocation.task.gate.chain().judge_name("run") > Verdict::Ask {
            return Ok(Err("denied: the task's policy closes `run`".into()));
        }
        let call = Call { id: String::new(), name: tool.into(), arguments };
        let inner = Invocation { call: &call, caller: Caller::Script, within: Some(adapter), ..*invocation };
        match Box::pin(inner.run()).await {
            Ok(Output { text, .. }) if tool == "glob" => {
                Ok(serde_json::from_str(&text).map_err(|error| error.to_string()))
            }
            Ok(Output { text, .. }) => Ok(Ok(text.into())),
            Err(ToolError::Failed(error)) => Ok(Err(error)),
            Err(ToolError::Denied(reason)) => Ok(Err(format!("denied: {reason}"))),
            Err(ToolError::Doubled(text)) => Ok(Ok(text.into())),
            Err(ToolError::Halt(halt)) => Err(format!("{halt:?}")),
        }
    };
    let all = json!({"arguments": arguments, "context": {"key": key, "env": adapter.variables, "workspace": invocation.task.origin.workspace}});
    match machine
        .call("__run", all, host)
        .await
        .map_err(futile)?
        .map_err(|error| Failure::new(Retry::Unknown, error))?
    {
        Value::Null => Ok(Reply::default()),
        Value::String(text) => Ok(text.into()),
        value => Ok(value.to_string().into()),
    }
}
