//! After `eva upgrade`: this process becomes the new binary, so that a service manager sees no restart.
//!
//! First the new one must load the triggers in a process of its own, while this one goes on. Running tasks are let go,
//! and the successor finds them as it would after any start.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::book::{Memory, id_of};
use super::guest::Guest;
use super::letters::MAILBOX;
use super::{News, Shared};
use crate::error::{At, Error, Result};
use crate::folder::Folder;
use crate::home::Home;
use crate::journal::Writer;

const VARIABLE: &str = "EVA_HANDOVER";
const FILE: &str = "upgrade.json";
const FIT: &str = "can take over";
const TIME_FOR_TRIAL: Duration = Duration::from_secs(60);

/// `upgrade.json`: the binary that a path should have, by its inode. It counts only once the path does have it.
#[derive(Serialize, Deserialize)]
pub struct Upgrade {
    pub path: PathBuf,
    pub binary: u64,
    pub previous: Option<PathBuf>,
    /// Why the one before was put back.
    pub error: Option<String>,
}

/// What a process writes into its lock once it is ready.
#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Holder {
    pub path: PathBuf,
    pub binary: u64,
}

/// What a successor is told.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Baton {
    pub holder: Holder,
    /// If it is only being tried, the triggers that it must be able to load.
    pub trial: Option<Vec<PathBuf>>,
    /// For each trigger, the time of its last tick and of the waking that it has asked for.
    pub times: BTreeMap<String, (Option<f64>, Option<f64>)>,
    /// The processes of the tasks that were let go.
    pub tasks: Vec<u32>,
}

impl Upgrade {
    pub fn read(home: &Home) -> Option<Self> {
        serde_json::from_slice(&fs::read(home.path.join(FILE)).ok()?).ok()
    }

    pub fn save(&self, home: &Home) -> Result<()> {
        crate::folder::save(&home.path.join(FILE), json!(self).to_string().as_bytes())?.sync_all().at(FILE)
    }

    /// Any process that has gone over already comes back the same way.
    pub fn go_back(&self, home: &Home, reason: &str) -> Result<()> {
        let Some(previous) = self.previous.as_ref().filter(|previous| previous.exists()) else { return Ok(()) };
        fs::rename(previous, &self.path).at(&self.path)?;
        let binary = self.path.metadata().at(&self.path)?.ino();
        Self { path: self.path.clone(), binary, previous: None, error: Some(reason.into()) }
            .save(home)
            .and_then(|()| ring(home))
    }
}

pub fn ring(home: &Home) -> Result<()> {
    Folder::open(&home.folder(MAILBOX)?).at(MAILBOX).map(|folder| crate::task::bell::ring(&folder))
}

pub fn holder(lock: &Path) -> Option<Holder> {
    serde_json::from_slice(&fs::read(lock).ok()?).ok()
}

/// The locks of the processes that run this binary's path.
pub fn running(home: &Home, path: &Path) -> Vec<PathBuf> {
    let locks = crate::folder::with_extension(&home.path.join("triggers"), "lock");
    locks.filter(|lock| Writer::is_held(lock) && holder(lock).is_some_and(|holder| holder.path == path)).collect()
}

impl Baton {
    /// That of the predecessor, or else of a first start.
    pub fn take() -> Self {
        let given = std::env::var(VARIABLE).ok().and_then(|text| serde_json::from_str::<Self>(&text).ok());
        for pid in
            given.iter().flat_map(|baton| &baton.tasks).filter_map(|pid| rustix::process::Pid::from_raw(*pid as i32))
        {
            std::thread::spawn(move || rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::empty()));
        }
        given.unwrap_or_else(|| {
            let path = crate::sandbox::system::own_file().unwrap_or_default();
            let binary = fs::metadata("/proc/self/exe").or_else(|_| path.metadata()).map_or(0, |found| found.ino());
            Self { holder: Holder { path, binary }, ..Self::default() }
        })
    }

    fn command(&self) -> Command {
        let mut command = Command::new(&self.holder.path);
        command.args(std::env::args_os().skip(1)).env(VARIABLE, json!(self).to_string());
        command
    }

    /// Returns only if neither the new binary nor the old one can be started.
    pub fn pass(mut self, home: &Home, upgrade: &Upgrade) -> Error {
        let own = std::mem::replace(&mut self.holder.binary, upgrade.binary);
        let _ = upgrade.go_back(home, &format!("the new one did not start: {}", self.command().exec()));
        self.holder.binary = own;
        Error::fault(format!("{}: {}", self.holder.path.display(), self.command().exec()))
    }
}

/// The upgrade that this process has yet to follow.
pub(super) fn due(shared: &Shared) -> Option<Upgrade> {
    let Holder { path, binary } = &shared.baton.borrow().holder;
    let is_installed = |upgrade: &Upgrade| path.metadata().is_ok_and(|found| found.ino() == upgrade.binary);
    Upgrade::read(&shared.home)
        .filter(|upgrade| upgrade.path == *path && upgrade.binary != *binary && is_installed(upgrade))
}

/// Says whether the new binary can take these triggers over. If not, the old one is put back.
pub(super) async fn try_successor(shared: &Shared, upgrade: &Upgrade, triggers: Vec<PathBuf>) -> bool {
    let baton = Baton { holder: shared.baton.borrow().holder.clone(), trial: Some(triggers), ..Baton::default() };
    let mut command = tokio::process::Command::from(baton.command());
    let output = tokio::time::timeout(TIME_FOR_TRIAL, command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
    let problem = match output
        .map_err(|_| "it did not answer".to_owned())
        .and_then(|output| output.map_err(|error| error.to_string()))
    {
        Ok(output) if output.status.success() && String::from_utf8_lossy(&output.stderr).contains(FIT) => return true,
        Ok(output) => {
            format!("{}: {}", output.status, crate::text::tail(&String::from_utf8_lossy(&output.stderr), 1000))
        }
        Err(error) => error,
    };
    let reason = format!("the new binary did not start as `eva reflect`: {}", problem.trim_end());
    let told =
        upgrade.go_back(&shared.home, &reason).map_or_else(|error| format!("{reason}; {error}"), |()| reason.clone());
    shared.say("eva", &told);
    shared.notify("failed", told);
    false
}

/// The other side of `try_successor`.
pub(super) async fn prove_fit(shared: &Shared, triggers: &[PathBuf]) -> Result<u8> {
    for file in triggers {
        Guest::load(shared, file, &Memory::read(&shared.home, &id_of(file))?.state).await?;
    }
    (shared.tell)(News::Line(FIT.into()));
    Ok(0)
}
