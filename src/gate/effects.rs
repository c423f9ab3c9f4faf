//! The kinds of effect: how each is checked, and what its permit can do.

use std::fs::{File, Metadata};
use std::io;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use url::Url;

use super::{Chain, Gate, Permit, Refusal};
use crate::folder::{Folder, open_file, resolve};
use crate::home::expand;
use crate::sandbox::{Access, Command, git};

pub trait Effect: Sized {
    /// Whether it can change anything, so that its intent must be on the disk first.
    const LASTING: bool = true;

    /// Judges what the name of the tool does not cover, and says whether that needs a person's approval.
    fn consult(&self, _: &Chain) -> Result<bool, Refusal> {
        Ok(false)
    }

    /// Gives the effect as it will really happen, or the reason why it may not.
    fn check(self, _: &Gate) -> Result<Self, Refusal> {
        Ok(self)
    }
}

/// A call that touches only the task's own journal.
pub struct Internal;

impl Effect for Internal {
    const LASTING: bool = false;
}

/// An event in the home's journal.
pub struct Emit;

impl Effect for Emit {
    fn check(self, gate: &Gate) -> Result<Self, Refusal> {
        outlives_task(gate).map(|()| self)
    }
}

/// A fact or a note that outlives the task.
pub struct Remember;

impl Effect for Remember {
    fn check(self, gate: &Gate) -> Result<Self, Refusal> {
        outlives_task(gate).map(|()| self)
    }
}

fn outlives_task(gate: &Gate) -> Result<(), Refusal> {
    let reason = "on a cluster's node, no memory or event outlives the task. Put it in your answer.";
    if gate.home.outpost.is_some() { Err(Refusal::Denied(reason.into())) } else { Ok(()) }
}

/// A call of an adapter's capability, or the start of its server so as to describe it.
pub struct Use {
    pub name: String,
    pub runs: bool,
    /// The capabilities that the adapter has in common with the tools.
    pub needs: Vec<&'static str>,
}

impl Effect for Use {
    fn consult(&self, judges: &Chain) -> Result<bool, Refusal> {
        let adapter = self.name.split('.').next().unwrap_or_default();
        let needs = self.needs.iter().try_fold(false, |asks, name| Ok::<_, Refusal>(judges.consult(name)? || asks))?;
        if !self.runs && judges.objects_to(&format!("{adapter}.")) && !judges.mentions(adapter) {
            judges.consult(&format!("{adapter}.*"))?;
        }
        Ok(if !self.runs && judges.mentions(adapter) { false } else { judges.consult(&self.name)? || needs })
    }
}

impl Permit<Use> {
    /// What the manifest names needs no verdict of its own.
    pub fn run(&self, command: Command) -> Permit<Run> {
        Permit(Run(command))
    }
}

/// What a command may reach is the sandbox's to enforce.
pub struct Run(pub Command);

impl Effect for Run {}

pub struct Spawn {
    /// The number of new tasks.
    pub more: u64,
    /// Whether the task is as deep in its tree as tasks may be.
    pub deep_enough: bool,
}

impl Effect for Spawn {
    fn check(self, gate: &Gate) -> Result<Self, Refusal> {
        let limit = match gate.ledger.borrow().admit_children(self.more, false)? {
            _ if self.deep_enough => format!("depth = {}", gate.budget.depth.unwrap_or_default()),
            Err(most) => format!("children = {most}"),
            Ok(()) => return Ok(self),
        };
        Err(Refusal::Denied(format!("that would pass the policy's `[budget] {limit}`. Do the work yourself.")))
    }
}

pub struct ReadFile(pub PathBuf);

impl Effect for ReadFile {
    const LASTING: bool = false;

    fn check(self, gate: &Gate) -> Result<Self, Refusal> {
        let path = gate.locate(&self.0)?;
        match gate.access(&path)? {
            Access::None => Err(gate.out_of_reach(&path, "read")),
            _ => Ok(Self(path)),
        }
    }
}

impl Permit<ReadFile> {
    pub fn path(&self) -> &Path {
        &self.0.0
    }

    pub fn open(&self) -> io::Result<File> {
        open_file(self.path())
    }

    /// The names in a folder, with `/` after those of folders.
    pub fn list(&self) -> io::Result<Vec<String>> {
        let entries = rustix::fs::Dir::read_from(Folder::open(&self.0.0)?)?.flatten();
        let slash = |entry: &rustix::fs::DirEntry| if entry.file_type().is_dir() { "/" } else { "" };
        let mut names: Vec<_> =
            entries.map(|entry| entry.file_name().to_string_lossy().into_owned() + slash(&entry)).collect();
        names.retain(|name| !matches!(name.trim_end_matches('/'), "." | ".."));
        names.sort();
        Ok(names)
    }
}

pub struct WriteFile(pub PathBuf);

impl Effect for WriteFile {
    fn check(self, gate: &Gate) -> Result<Self, Refusal> {
        let path = gate.locate(&self.0)?;
        let plan = gate.plan()?;
        match plan.view.access(&path) {
            Access::Write if !git::is_obeyed(&path) => Ok(Self(path)),
            _ if plan.view.is_exposed(&path) || gate.place.task_dirs.iter().any(|dir| path.starts_with(dir)) => {
                let what = "the task's own files and checks, its policy, and git's hooks and config";
                Err(Refusal::Denied(format!("{} is protected, as are {what}. Leave it as it is.", path.display())))
            }
            _ => Err(gate.out_of_reach(&path, "write")),
        }
    }
}

impl Permit<WriteFile> {
    pub fn path(&self) -> &Path {
        &self.0.0
    }

    pub fn open(&self) -> io::Result<File> {
        open_file(self.path())
    }

    /// Replaces the whole file at once. `like` gives its mode and owner.
    pub fn replace(&self, bytes: &[u8], like: Option<&Metadata>) -> io::Result<()> {
        let (folder, name) = self.path().parent().zip(self.path().file_name()).ok_or(io::ErrorKind::IsADirectory)?;
        Folder::create(folder)?.replace(name, bytes, like).map(drop)
    }
}

pub struct Reach(pub Url);

impl Effect for Reach {
    fn check(self, gate: &Gate) -> Result<Self, Refusal> {
        gate.chain().check_host(&self.0)?;
        Ok(self)
    }
}

impl Permit<Reach> {
    /// The checked addresses of the permitted URL or of one that it redirects to. A connection must
    /// use these, as a second look-up could answer otherwise.
    pub async fn addresses(&self, gate: &Gate, url: &Url) -> Result<io::Result<Vec<SocketAddr>>, Refusal> {
        let chain = gate.chain().clone();
        chain.addresses(url).await
    }
}

fn needs_line(reason: String, section: &str, key: &str, value: impl std::fmt::Display) -> Refusal {
    let line = format!("`[{section}] {key} = [{}]`", serde_json::Value::from(value.to_string()));
    Refusal::Denied(format!("{reason}. The policy would need {line}. Do without it, or use `ask` with `grant`."))
}

impl Gate {
    /// Where a tool's path really leads.
    pub fn locate(&self, path: &Path) -> Result<PathBuf, Refusal> {
        let plan = self.plan()?;
        let given =
            path.strip_prefix("$TMPDIR").map_or_else(|_| expand(path, &self.home.user), |rest| plan.scratch.join(rest));
        let given = plan.workspace.join(given);
        let staged =
            self.home.stage.iter().find(|stage| !given.starts_with(&stage.root)).map(|stage| stage.confine(&given));
        let path = resolve(&staged.filter(|staged| plan.view.access(staged) > Access::None).unwrap_or(given)).path;
        // Commands know the private folder as /tmp. Where something real stands under the same first
        // name, the path means that instead, and a write must not seem to have reached it.
        let private = path.strip_prefix("/tmp").ok().filter(|rest| {
            let real = rest.iter().next().is_some_and(|first| Path::new("/tmp").join(first).is_dir());
            plan.view.access(&path) == Access::None && (plan.scratch.join(rest).is_file() || !(real || path.is_file()))
        });
        Ok(private.map(|rest| resolve(&plan.scratch.join(rest)).path).unwrap_or(path))
    }

    /// The real path that a grant would open, unless no task may have it.
    pub fn grantable(&self, path: &Path) -> Result<PathBuf, Refusal> {
        match resolve(&self.home.confine(self.place.cwd.join(expand(path, &self.home.user)))).path {
            path if path.starts_with(&self.home.path) || path.starts_with("/proc") => {
                Err(Refusal::Denied(format!("{} is closed to every task. Do without it.", path.display())))
            }
            path => Ok(path),
        }
    }

    /// Why a command could not use a path, if the sandbox is the reason. It found the path `missing`, or was refused.
    pub fn explain(&self, named: &Path, missing: bool) -> Option<String> {
        let path = resolve(&self.place.cwd.join(named)).path;
        let plan =
            self.plan().ok().filter(|_| !["/proc", "/dev", "/sys"].iter().any(|special| path.starts_with(special)))?;
        let (shown, private) = (path.display(), path.starts_with("/tmp") && missing && !path.exists());
        Some(match plan.view.access(&path) {
            Access::Write => return None,
            _ if private || (missing && plan.view.access(&path) == Access::Read) => return None,
            _ if self.grantable(&path).is_err() => {
                format!("the sandbox denies access to {shown}, as it does to every task")
            }
            Access::Read if plan.view.is_exposed(&path) => {
                format!("{shown} is protected, so the sandbox denies changing it")
            }
            _ if path.starts_with("/tmp") && path.parent() == Some("/tmp".as_ref()) => {
                format!("the sandbox denies access to {shown}. Use $TMPDIR")
            }
            Access::Read => {
                format!(
                    "the sandbox denies writing {shown}. It would need `[files] write` in the policy, or `ask` with `grant`"
                )
            }
            Access::None => format!(
                "the sandbox denies access to {shown}. It would need `[files] read` or `write` in the policy, or `ask` with `grant`"
            ),
        })
    }

    fn out_of_reach(&self, path: &Path, verb: &str) -> Refusal {
        let reason = format!("{} is outside what this task may {verb}", path.display());
        self.grantable(path).map_or_else(|closed| closed, |path| needs_line(reason, "files", verb, path.display()))
    }
}

impl Chain {
    pub(super) async fn addresses(&self, url: &Url) -> Result<io::Result<Vec<SocketAddr>>, Refusal> {
        let (host, port) = self.check_host(url)?;
        let look_up = async {
            crate::home::stage::online()?;
            tokio::net::lookup_host(format!("{host}:{port}")).await
        };
        let found: Vec<_> = match look_up.await {
            Ok(found) => found.collect(),
            Err(error) => return Ok(Err(error)),
        };
        let (allowed, private): (Vec<_>, Vec<SocketAddr>) =
            found.iter().partition(|at| self.allows_address(at.ip(), port));
        match private.first().filter(|_| allowed.is_empty()) {
            Some(address) => {
                Err(needs_line(format!("{host} is at the private address {address}"), "network", "allow", address))
            }
            None => Ok(Ok(allowed)),
        }
    }

    fn check_host<'a>(&self, url: &'a Url) -> Result<(&'a str, u16), Refusal> {
        let place =
            url.host_str().zip(url.port_or_known_default()).filter(|_| matches!(url.scheme(), "http" | "https"));
        let (host, port) = place
            .ok_or_else(|| Refusal::Denied(format!("{url} is not an http or https address. Use `read` for files.")))?;
        let entry = url.port().map_or(host.into(), |port| format!("{host}:{port}"));
        match self.allows_host(host, port) {
            true => Ok((host, port)),
            false => Err(needs_line(format!("{entry} is not an allowed host"), "network", "allow", &entry)),
        }
    }
}
