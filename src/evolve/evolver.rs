//! The evolver: an ordinary task without tools, which reads verified runs and answers with a reflection and a proposal.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::brief;
use super::draft::Draft;
use super::log::{Event, Log, Proposal, Standing};
use crate::agent::Agent;
use crate::error::{At, Result};
use crate::gate::Usage;
use crate::home::Home;
use crate::home::generation::{CAPABILITIES, RULES, SKILLS};
use crate::memory::links::{self, Links};
use crate::task::Progress;
use crate::task::settings::Launch;
use crate::task::status::Phase;
use crate::units;

#[derive(Default, Serialize)]
pub struct Outcome {
    /// `busy`, `idle`, `finished` or `failed`.
    pub state: &'static str,
    pub reason: Option<String>,
    pub task: Option<String>,
    pub usage: Usage,
    pub reflection: Value,
    pub proposal: Option<Proposal>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Answer {
    reflection: Value,
    reason: String,
    rules: BTreeMap<String, String>,
    skills: BTreeMap<String, Skill>,
    capabilities: BTreeMap<String, String>,
    links: Vec<Link>,
    retire: Vec<PathBuf>,
}

#[derive(Deserialize)]
struct Skill {
    description: String,
    instructions: String,
    #[serde(default)]
    files: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct Link {
    skill: String,
    kind: String,
    to: String,
    #[serde(default)]
    remove: bool,
}

fn schema() -> Value {
    let object = |members| {
        let mut schema = crate::tools::parameters(members);
        schema["additionalProperties"] = false.into();
        schema
    };
    let (text, named) =
        (json!({"type": "string"}), |each: &Value| json!({"type": "object", "additionalProperties": each}));
    let skill = object(json!({"description": "string", "instructions": "string", "files?": named(&text)}));
    let link = object(
        json!({"skill": "string", "kind": {"enum": ["needs", "goes_with", "replaces"]}, "to": "string", "remove?": "boolean"}),
    );
    object(json!({
        "reflection": object(json!({"repeated": "string", "worked": "string", "failed": "string"})),
        "reason?": "string", "rules?": named(&text), "skills?": named(&skill), "capabilities?": named(&text),
        "links?": {"type": "array", "items": link}, "retire?": {"type": "array", "items": text},
    }))
}

/// `launch` has the caller's flags. A run that was cut short goes on, whatever the caps say.
pub async fn run(home: &Rc<Home>, launch: Launch, progress: Progress) -> Result<Outcome> {
    let without_run = |state, reason: String| Ok(Outcome { state, reason: Some(reason), ..Outcome::default() });
    let lock = std::fs::File::create(home.path.join("evolve.lock")).at(&home.path)?;
    if lock.try_lock().is_err() {
        return without_run("busy", "another process is running the evolver".into());
    }
    let log = Log::open(home)?;
    let open = log.reflections.last().filter(|last| last.outcome.is_none() && last.dir.join("input.txt").exists());
    let (dir, new) = match (open, why_not(home, &log)) {
        (Some(open), _) => (open.dir.clone(), None),
        (_, Some(reason)) => return without_run("idle", reason),
        _ => match brief::write(home, &log)? {
            Some(brief) => (home.path.join(format!("tasks/evolve-{}", units::new_id())), Some(brief)),
            None => return without_run("idle", "no task has passed its checks since the last reflection".into()),
        },
    };
    drop(log);
    let (input, spec) =
        (new.as_ref().map(|brief| brief.text.clone()), json!({"output_schema": schema(), "policy": "no-tools"}));
    let launch =
        Launch { input, spec: spec.as_object().cloned(), workspace: Some(dir.clone()), dir: dir.clone(), ..launch };
    let agent = Agent::open(home.clone(), launch, progress)?;
    new.map(|brief| Log::open(home)?.record(Event::Reflecting { dir, until: brief.until })).transpose()?;
    let before = agent.task.state().total_usage();
    agent.run(agent.start()?, Duration::ZERO, None).await?;
    let report = agent.task.state().report();
    let outcome = Outcome {
        task: Some(report.status.id.clone()),
        usage: report.status.usage.beyond(before),
        ..Outcome::default()
    };
    let Some(answer) = report.result.filter(|_| report.status.state == Phase::Done) else {
        if report.status.state != Phase::Stopped {
            Log::open(home)?.record(Event::Reflected { reflection: Value::Null })?;
        }
        return Ok(Outcome { state: "failed", reason: report.status.error, ..outcome });
    };
    let mut answer: Answer = serde_json::from_str(&answer).at(&report.dir)?;
    let (reflection, source) = (answer.reflection.take(), format!("task {}", report.status.id));
    let draft = answer.into_draft(home)?;
    let made =
        Log::open(home)?.proposals.into_values().find(|made| made.source == source && made.state != Standing::Unjudged);
    let is_due = made.is_none() && !(draft.files.is_empty() && draft.retire.is_empty());
    let proposal = is_due.then(|| super::propose(home, &draft, &source)).transpose()?.or(made);
    Log::open(home)?.record(Event::Reflected { reflection: reflection.clone() })?;
    if let Some(proposal) = proposal.as_ref().filter(|proposal| proposal.state == Standing::Pending) {
        super::notify(
            home,
            "waiting",
            format!("the evolver proposes a change to {}; `eva approve` shows it", proposal.summary()),
        )
        .await;
    }
    Ok(Outcome { state: "finished", reflection, proposal, ..outcome })
}

fn why_not(home: &Home, log: &Log) -> Option<String> {
    let (limits, runs_within) =
        (&home.config.evolve, |span| log.reflections.iter().filter(|run| run.time > units::before(span)).count());
    if runs_within(Duration::from_secs(86_400)) >= limits.daily {
        return Some(format!(
            "it has run {} times in 24 hours, which `[evolve] daily` in config.toml allows",
            limits.daily
        ));
    }
    (runs_within(limits.interval.0) > 0)
        .then(|| format!("it has run within {}, which is `[evolve] interval` in config.toml", limits.interval))
}

impl Answer {
    /// Names are taken as they come: the first gate judges the paths.
    fn into_draft(self, home: &Home) -> Result<Draft> {
        let mut draft = Draft { reason: self.reason, retire: self.retire, ..Draft::default() };
        self.rules
            .iter()
            .for_each(|(name, text)| draft.add(format!("{RULES}/{}.md", name.trim_end_matches(".md")), text));
        self.capabilities.iter().for_each(|(name, text)| {
            draft.add(format!("{CAPABILITIES}/{}.luau", name.trim_end_matches(".luau")), text)
        });
        for (name, Skill { description, instructions, files }) in &self.skills {
            files.iter().for_each(|(path, text)| draft.add(format!("{SKILLS}/{name}/{path}"), text));
            let front = yaml_serde::to_string(&json!({"name": name, "description": description})).at(name)?;
            draft.add(format!("{SKILLS}/{name}/SKILL.md"), &format!("---\n{front}---\n{instructions}"));
        }
        let mut changed = BTreeMap::new();
        for Link { skill, kind, to, remove } in self.links {
            let live = || {
                Links::of(&home.live(SKILLS).join(Path::new(&skill).file_name().unwrap_or_default()))
                    .unwrap_or_default()
            };
            let links = changed.entry(skill.clone()).or_insert_with(live);
            for (_, names) in links.kinds().into_iter().filter(|(name, _)| *name == kind) {
                if remove {
                    names.remove(&to)
                } else {
                    names.insert(to.clone())
                };
            }
        }
        for (skill, links) in changed {
            draft.add(format!("{SKILLS}/{skill}/{}", links::FILE), &toml::to_string(&links).at(&skill)?);
        }
        Ok(draft)
    }
}
