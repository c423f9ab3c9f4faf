//! Slurm's commands.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;

use crate::error::{At, Error, Result};
use crate::home::Home;
use crate::task::jobs::JobId;

/// `sbatch` itself tries again for two minutes when the controller's queue is full.
const TIME_TO_SUBMIT: Duration = Duration::from_secs(180);
const TIME_TO_ANSWER: Duration = Duration::from_secs(30);
/// Slurm's defaults.
pub const SCRIPT_BYTES: usize = 4 << 20;
const ARRAY_SIZE: usize = 1001;
const FINAL: &str = "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED REVOKED TIMEOUT";
const QUEUED: &str = "PENDING REQUEUED REQUEUE_FED REQUEUE_HOLD RESV_DEL_HOLD SPECIAL_EXIT";

/// A line of `squeue`.
pub struct Queued {
    /// As `scancel` takes it.
    pub id: String,
    pub state: String,
    /// Its node, or why it waits.
    pub place: String,
}

impl Queued {
    pub fn has_ended(&self) -> bool {
        FINAL.split(' ').any(|state| state == self.state)
    }

    pub fn waits(&self) -> bool {
        QUEUED.split(' ').any(|state| state == self.state)
    }
}

/// Each gets the home's variables, which is how keys reach a job.
fn command(home: &Home, program: &str, arguments: &[String]) -> std::process::Command {
    let is_filter = |name: &str| name.starts_with("SQUEUE_") || name.starts_with("SCANCEL_");
    let mut command = std::process::Command::new(program);
    command.args(arguments).env_clear().envs(home.env.iter().filter(|(name, _)| !is_filter(name))).current_dir("/");
    command
}

async fn call(home: &Home, program: &str, arguments: &[String], input: &str) -> Result<String> {
    let mut command = tokio::process::Command::from(command(home, program, arguments));
    let child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn();
    let cure = "run eva on a machine that can submit jobs, with Slurm's commands on PATH";
    let mut child = child.map_err(|error| Error::usage(format!("{program} cannot be run: {error}")).hint(cure))?;
    let mut stdin = child.stdin.take().ok_or("no pipe").at(program)?;
    let talk =
        async { tokio::join!(async move { stdin.write_all(input.as_bytes()).await }, child.wait_with_output()).1 };
    let output = tokio::time::timeout(if input.is_empty() { TIME_TO_ANSWER } else { TIME_TO_SUBMIT }, talk).await;
    let output = output.map_err(|_| "it does not answer").at(program)?.at(program)?;
    let [said, complaint] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned());
    output.status.success().then_some(said).ok_or(crate::text::one_line(&complaint, 1000)).at(program)
}

pub fn check(home: &Home) -> Result<()> {
    let found =
        std::env::split_paths(home.env.get("PATH").unwrap_or_default()).any(|folder| folder.join("sbatch").is_file());
    found
        .then_some(())
        .ok_or(Error::usage("sbatch is not on PATH").hint("run eva on a machine that can submit jobs to Slurm"))
}

pub async fn array_size(home: &Home) -> usize {
    let config = call(home, "scontrol", &["show".into(), "config".into()], "").await.unwrap_or_default();
    let number = |key: &str| {
        config.split(key).nth(1)?.split(|c: char| !c.is_ascii_digit()).find(|part| !part.is_empty())?.parse().ok()
    };
    number("MaxArraySize").unwrap_or(ARRAY_SIZE).min(number("max_array_tasks=").unwrap_or(usize::MAX)).max(1)
}

pub async fn submit(home: &Home, batch: &str, jobs: usize, script: &str) -> Result<()> {
    let config = &home.config.slurm;
    let sized = [
        config.partition.as_ref().map(|name| format!("--partition={name}")),
        config.time.map(|time| format!("--time={}", time.0.as_secs().div_ceil(60).max(1))),
        config.memory.map(|size| format!("--mem={}M", size.0.div_ceil(1 << 20).max(1))),
        config.cpus.map(|count| format!("--cpus-per-task={count}")),
    ];
    // The last of two options wins, and eva relies on these.
    let own = [
        format!("--job-name=eva-{batch}"),
        format!("--array=0-{}", jobs - 1),
        "--export=ALL".into(),
        "--chdir=/".into(),
        "--output=/dev/null".into(),
    ];
    let arguments: Vec<_> = sized.into_iter().flatten().chain(config.options.clone()).chain(own).collect();
    call(home, "sbatch", &arguments, script).await.map(drop)
}

/// Whether a refusal is for having too many jobs in the queue.
pub fn is_submit_limit(refusal: &Error) -> bool {
    refusal.cause.contains("MaxSubmitJob") || refusal.cause.contains("GrpSubmitJob")
}

/// Slurm forgets a job some minutes after its end.
pub async fn queue(home: &Home, batches: impl Iterator<Item = &str>) -> Result<BTreeMap<JobId, Queued>> {
    let names = batches.map(|batch| format!("eva-{batch}")).collect::<std::collections::BTreeSet<_>>();
    let fixed = ["--noheader", "--all", "--array", "--me", "--states=all", "--format=%j %K %i %T %R"].map(String::from);
    let arguments = [&fixed[..], &[format!("--name={}", Vec::from_iter(names).join(","))]].concat();
    let row = |line: &str| {
        let [name, index, id, state, place] = line.trim().splitn(5, ' ').chain([""]).take(5).collect::<Vec<_>>()[..]
        else {
            return None;
        };
        let job = JobId { batch: name.strip_prefix("eva-")?.into(), index: index.parse().ok()? };
        Some((job, Queued { id: id.into(), state: state.into(), place: place.into() }))
    };
    Ok(call(home, "squeue", &arguments, "").await?.lines().filter_map(row).collect())
}

/// `which` is a job's id or `--name=NAME`. One that is missed finds its fence when it starts.
pub async fn cancel(home: &Home, which: String) {
    let _ = call(home, "scancel", &[which], "").await;
}

pub fn cancel_blocking(home: &Home, batch: &str) {
    let _ = command(home, "scancel", &[format!("--name=eva-{batch}")]).output();
}
