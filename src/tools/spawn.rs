//! `spawn`: runs children side by side, in the order that `after` gives, and waits for them all.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::recall::Recall;
use super::{Caller, Invocation, ToolError, ToolResult, failed_on, parameters};
use crate::cluster::{self, Cluster};
use crate::error::Error;
use crate::gate::{Permit, Spawn};
use crate::home::Home;
use crate::memory::search::Effort;
use crate::model::ToolSpec;
use crate::task::event::{Halt, Wait};
use crate::task::family::answer_of;
use crate::task::launcher::{Launcher, Local, On};
use crate::task::settings::Launch;
use crate::task::spec::{Spec, one_or_more};
use crate::task::status::Phase;
use crate::task::{Task, dir};
use crate::text;

pub fn spec(home: &Home) -> ToolSpec {
    let text = json!({"type": "string"});
    let list = json!({"type": "array", "items": text});
    let mut task = json!({"type": "object", "properties": {"input": text, "name": text, "after": list, "done_when": list, "policy": text, "reply": text}});
    if home.config.slurm.spawn && home.outpost.is_none() {
        task["properties"]["on"] = json!({"enum": ["local", "slurm"], "description": "slurm queues it on the cluster: slow to start, for heavy commands"});
    }
    ToolSpec {
        name: "spawn",
        description: "Run subagents in parallel in this workspace and wait for their answers. Each sees only its input, plus the answers of the names in after. done_when: commands that must pass. policy: read-only or no-tools. Reuse a name with reply to continue one. To work meanwhile, use shell: eva run --background TEXT, then eva wait ID.",
        parameters: parameters(json!({"tasks": {"type": "array", "items": task}})),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    tasks: Vec<Value>,
    /// For a script with very many children: leaves their answers out, and gives only their sizes.
    #[serde(default)]
    brief: bool,
    #[serde(default)]
    each: Each,
}

/// What such children have in common, so that it is passed and kept only once.
#[derive(Default, Deserialize)]
struct Each {
    /// Each task's own input takes the place of `{}` in it, or else follows it.
    input: Option<String>,
    #[serde(flatten)]
    spec: Map<String, Value>,
}

/// What a `spawn` task has besides the keys of `task.json`.
#[derive(Deserialize)]
struct Job {
    name: Option<String>,
    input: Option<String>,
    reply: Option<String>,
    on: Option<On>,
    #[serde(default, deserialize_with = "one_or_more")]
    after: Vec<String>,
    #[serde(flatten)]
    spec: Map<String, Value>,
}

#[derive(Default, Clone, Serialize)]
struct Outcome {
    name: String,
    state: String,
    dir: PathBuf,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<String>,
    size: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    question: Option<String>,
    #[serde(skip)]
    approval: Option<String>,
}

/// Tasks that are known to be well formed and to have an order.
struct Plan {
    each: Each,
    jobs: Vec<(String, Job)>,
    /// For each job, the ones that come after it.
    followers: Vec<Vec<usize>>,
    /// For each job, how many it still waits for.
    blockers: Vec<usize>,
}

pub(super) async fn run(invocation: &Invocation<'_>) -> ToolResult {
    let (Arguments { tasks, brief, each }, task) = (invocation.arguments()?, invocation.task);
    let plan = Plan::new(task, tasks, each).map_err(failed_on("nothing was started"))?;
    let is_new =
        |dir: PathBuf| !task.state().children.contains_key(&dir) && !task.state().jobs.placed.contains_key(&dir);
    let new = plan.jobs.iter().filter(|(name, _)| is_new(task.origin.child_dir(name))).count();
    if plan.leaves_machine() {
        may_use_cluster(task)?;
    }
    task.prepare_for_children().await?;
    let permit = invocation.admit(|| Spawn { more: new as u64, deep_enough: !task.may_have_children() })?;
    let outcomes = plan.carry_out(task, &permit, brief && invocation.caller == Caller::Script).await?;
    if let Some(approval) = outcomes.iter().find_map(|outcome| outcome.approval.clone()) {
        return Err(Halt::Waiting(Wait::Approval(approval)).into());
    }
    let Caller::Model { room } = invocation.caller else { return Ok(json!(outcomes).to_string().into()) };
    let share = (room / outcomes.len().max(1)).max(300);
    let describe = |Outcome { name, state, dir, result, error, question, .. }: &Outcome| {
        let asked =
            question.as_ref().map(|question| format!("It asks: {question}\n(Answer with its name and `reply`.)"));
        let said = result.as_ref().or(error.as_ref()).or(asked.as_ref()).map_or("", String::as_str);
        let rest = format!("cut; the whole is in {}", dir.join(dir::RESULT).display());
        format!("## {name}: {state}\n{}", text::clip(said.trim_end(), share, &rest))
    };
    Ok(outcomes.iter().map(describe).collect::<Vec<_>>().join("\n\n").into())
}

/// A root's `--on` has the command line's authority.
fn may_use_cluster(task: &Task) -> Result<(), ToolError> {
    let is_ordered = task.settings.on == Some(On::Slurm) && task.origin.lineage.ancestors.is_empty();
    let reason = match task.home.outpost {
        Some(_) => "this task is on a cluster's node already",
        None if is_ordered || task.home.config.slurm.spawn => return Ok(()),
        None => "agents may send tasks to Slurm only with `[slurm] spawn = true` in config.toml",
    };
    Err(ToolError::Denied(format!("{reason}. Leave `on` out to run them here.")))
}

impl Plan {
    fn leaves_machine(&self) -> bool {
        self.jobs.iter().any(|(_, job)| job.on == Some(On::Slurm))
    }

    fn new(task: &Task, tasks: Vec<Value>, mut each: Each) -> Result<Self, String> {
        Spec::check(&mut each.spec)?;
        let (mut jobs, mut places) = (Vec::new(), BTreeMap::new());
        let is_child = |name: &str| task.state().children.contains_key(&task.origin.child_dir(name));
        for (at, given) in tasks.into_iter().enumerate() {
            let given = if given.is_string() { json!({"input": given}) } else { given };
            let fault = |error| format!("task {}: {error}", at + 1);
            let mut job: Job = serde_path_to_error::deserialize(given).map_err(|error| fault(error.to_string()))?;
            job.reply.take_if(|reply| reply.trim().is_empty());
            // A scenario has no cluster, and its children go the same way here.
            job.on = job.on.or(task.settings.on).filter(|_| task.home.stage.is_none());
            Spec::check(&mut job.spec).map_err(fault)?;
            // The number is the same when the call is made again after a crash.
            let name = job.name.take().unwrap_or_else(|| format!("{}.{}", task.state().spawns + 1, at + 1));
            if name.is_empty()
                || name.len() > 100
                || name.starts_with('.')
                || name.contains(|c: char| c == '/' || c.is_control())
            {
                return Err(fault(format!("the name {name:?} cannot be that of a folder")));
            }
            if job.input.as_ref().is_none_or(|input| input.trim().is_empty()) && !is_child(&name) {
                return Err(fault(format!("it needs an input, as no earlier child is named {name:?}")));
            }
            if places.insert(name.clone(), at).is_some() {
                return Err(fault(format!("the name {name:?} is used twice")));
            }
            jobs.push((name, job));
        }
        let (mut followers, mut blockers) = (vec![Vec::new(); jobs.len()], vec![0; jobs.len()]);
        for (at, (name, job)) in jobs.iter().enumerate() {
            for earlier in &job.after {
                match places.get(earlier) {
                    Some(&earlier) => (blockers[at], ()) = (blockers[at] + 1, followers[earlier].push(at)),
                    None if is_child(earlier) => {}
                    None => return Err(format!("{name:?} is after {earlier:?}, an unknown name")),
                }
            }
        }
        let plan = Self { each, jobs, followers, blockers };
        let (mut ready, mut blockers) = (plan.first(), plan.blockers.clone());
        while let Some(at) = ready.pop_front() {
            plan.release(at, &mut blockers, &mut ready);
        }
        match blockers.iter().position(|blockers| *blockers > 0) {
            Some(at) => Err(format!("{:?} can never start, as `after` forms a cycle", plan.jobs[at].0)),
            None => Ok(plan),
        }
    }

    fn first(&self) -> VecDeque<usize> {
        (0..self.jobs.len()).filter(|&at| self.blockers[at] == 0).collect()
    }

    fn release(&self, ended: usize, blockers: &mut [usize], ready: &mut VecDeque<usize>) {
        for &follower in &self.followers[ended] {
            blockers[follower] -= 1;
            ready.extend(Some(follower).filter(|_| blockers[follower] == 0));
        }
    }

    async fn carry_out(&self, task: &Task, permit: &Permit<Spawn>, brief: bool) -> Result<Vec<Outcome>, ToolError> {
        let (_waiting, local) = (task.waiting(), Local::new(task, permit));
        if !self.leaves_machine() {
            Box::pin(cluster::recall(task)).await?;
            return Ok(self.run_all(task, (&local, None), brief).await);
        }
        let pinned =
            Recall::new(task, "", Effort::Quick).pinned()?.into_iter().map(|line| (line.cites, line.text)).collect();
        let cluster = Box::pin(Cluster::open(task, &local, pinned)).await?;
        let outcomes = tokio::select! {
          biased;
          outcomes = self.run_all(task, (&local, Some(&cluster)), brief) => outcomes,
          Err(error) = Box::pin(cluster.serve()) => return Err(error.into()),
        };
        Ok(Box::pin(cluster.finish()).await.map(|()| outcomes)?)
    }

    async fn run_all(
        &self,
        task: &Task,
        (local, cluster): (&Local<'_>, Option<&Cluster<'_>>),
        brief: bool,
    ) -> Vec<Outcome> {
        let most = local.room().saturating_add(cluster.map_or(0, Launcher::room));
        let (mut ready, mut blockers, mut running) = (self.first(), self.blockers.clone(), FuturesUnordered::new());
        let (mut outcomes, mut undone) = (vec![Outcome::default(); self.jobs.len()], BTreeMap::<&str, String>::new());
        for ended in 0.. {
            cluster.inspect(|cluster| cluster.unended.set(self.jobs.len() - ended));
            while let Some(at) = (running.len() < most).then(|| ready.pop_front()).flatten() {
                let (name, job) = &self.jobs[at];
                let missing = job.after.iter().find_map(|earlier| {
                    Some(format!("it comes after {earlier}, which is {}", undone.get(&**earlier)?))
                });
                running.push(async move {
                    match cluster.filter(|_| job.on == Some(On::Slurm)) {
                        Some(cluster) => (at, run_job(task, cluster, name, (job, &self.each), missing).await),
                        None => (at, run_job(task, local, name, (job, &self.each), missing).await),
                    }
                });
            }
            let Some((at, mut outcome)) = running.next().await else { break };
            if outcome.state != "done" {
                undone.insert(&self.jobs[at].0, outcome.state.clone());
            }
            outcome.result.take_if(|_| brief);
            outcomes[at] = outcome;
            self.release(at, &mut blockers, &mut ready);
        }
        outcomes
    }
}

/// `missing` says why the job must be skipped.
async fn run_job(
    task: &Task,
    launcher: &impl Launcher,
    name: &str,
    job: (&Job, &Each),
    missing: Option<String>,
) -> Outcome {
    let dir = task.origin.child_dir(name);
    let blank = Outcome { name: name.into(), dir: dir.clone(), ..Outcome::default() };
    let launch = match missing.map_or_else(|| launch_for(task, dir, job), Err) {
        Ok(launch) => launch,
        Err(reason) => return Outcome { state: "skipped".into(), error: Some(reason), ..blank },
    };
    match launcher.run(launch).await {
        Ok(report) => {
            let (status, size) = (report.status, report.result.as_ref().map_or(0, String::len));
            Outcome {
                state: status.state.to_string(),
                result: report.result,
                size,
                error: status.error,
                question: status.question,
                approval: status.approval,
                ..blank
            }
        }
        Err(error) => Outcome { state: Phase::Failed.to_string(), error: Some(Error::to_string(&error)), ..blank },
    }
}

fn launch_for(task: &Task, dir: PathBuf, (job, each): (&Job, &Each)) -> Result<Launch, String> {
    let state = task.state();
    let known = state.children.contains_key(&dir);
    let mut input = job.input.clone().filter(|input| !input.trim().is_empty());
    if let Some((text, own)) = each.input.as_ref().zip(input.as_mut()) {
        *own = if text.contains("{}") { text.replace("{}", own) } else { format!("{text}\n\n{own}") };
    }
    // A reply continues a child, which another input would replace.
    input.take_if(|_| known && job.reply.is_some());
    let mut reply = job.reply.clone();
    for earlier in &job.after {
        let child = state.children.get(&task.origin.child_dir(earlier)).filter(|child| child.phase == Phase::Done);
        let answer = child.and_then(|child| answer_of(&task.home, &child.id).ok().flatten());
        let answer = answer.ok_or_else(|| format!("it comes after {earlier}, which is not done"))?;
        input
            .iter_mut()
            .chain(&mut reply)
            .for_each(|text| *text += &format!("\n\n<answer from=\"{earlier}\">\n{}\n</answer>", answer.trim_end()));
    }
    let mut spec: Map<_, _> = each.spec.clone().into_iter().chain(job.spec.clone()).collect();
    for key in Spec::FILE_KEYS {
        if let Some(file) = spec.get(key).and_then(Value::as_str).and_then(|name| find_file(task, name)) {
            spec[key] = json!(file);
        }
    }
    let receipt = format!("{}-{}", task.origin.id, state.spawns);
    Ok(Launch {
        cwd: task.origin.workspace.clone(),
        spec: Some(spec),
        reply: reply.map(|text| (receipt, text)),
        verbose: task.settings.verbose,
        dir,
        input,
        ..Launch::default()
    })
}

/// A file that a parent names is beside its script or in its workspace, not in the child's new directory.
fn find_file(task: &Task, name: &str) -> Option<PathBuf> {
    let script = task.origin.script.as_ref().and_then(|script| script.files.first()?.parent());
    Spec::find_file(name, script.into_iter().chain([&*task.origin.workspace]))
}
