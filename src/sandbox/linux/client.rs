//! The agent's end of a sandbox.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::channel::{self, Order, Report};
use crate::sandbox::{Access, Command, Finished, Greeter, Level, Plan, own_command, timed_out};

pub struct Client {
    pub level: Level,
    pub background: bool,
    socket: AsyncFd<OwnedFd>,
    warden: Child,
    /// Replacing a file from outside removes the mount that protected it.
    mounted: Vec<(PathBuf, Option<u64>)>,
    notes: Vec<String>,
}

impl Client {
    /// The probe is the real thing: a level is available if it can be built.
    pub async fn start(plan: Plan, greet: Greeter) -> io::Result<Self> {
        if plan.level != Level::Auto {
            return Self::start_at(plan, greet).await;
        }
        let refusal = match Self::start_at(Plan { level: Level::Namespaces, ..plan.clone() }, greet.clone()).await {
            Ok(client) => return Ok(client),
            Err(refusal) => refusal,
        };
        tracing::debug!(%refusal, "no namespaces");
        let client = Self::start_at(Plan { level: Level::Landlock, ..plan }, greet).await;
        client.map_err(|error| io::Error::other(format!("{refusal}; {error}")))
    }

    async fn start_at(plan: Plan, greet: Greeter) -> io::Result<Self> {
        let (ours, theirs) = channel::pair()?;
        let mounted = plan
            .protected
            .iter()
            .filter(|path| plan.level == Level::Namespaces && plan.view.inherited(path) == Access::Write);
        let mounted = mounted.map(|path| (path.clone(), inode(path))).collect();
        let (our_door, their_door) = channel::pair()?;
        channel::send(&ours, &plan, &[their_door.as_fd()])?;
        drop(their_door);
        let warden =
            own_command()?.arg("__warden").stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let socket = awaitable(ours)?;
        tokio::task::spawn_local(super::door::receive(awaitable(our_door)?, greet));
        let client = Self { level: plan.level, background: false, socket, warden, mounted, notes: Vec::new() };
        let reason = match client.receive().await {
            Some(Report::Ready) => return Ok(client),
            Some(Report::Failed(reason)) => reason,
            _ => "the sandbox died at its start".into(),
        };
        client.end().await;
        Err(io::Error::other(reason))
    }

    async fn receive(&self) -> Option<Report> {
        let packet = self.socket.async_io(Interest::READABLE, |socket| channel::receive(socket)).await;
        packet.ok().flatten().map(|(report, _)| report)
    }

    pub fn is_spent(&self) -> bool {
        // Between commands the sandbox speaks only to say that it is ending.
        let spoke = poll(&mut [PollFd::new(&self.socket, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        spoke || self.mounted.iter().any(|(path, was)| was.is_some() && inode(path) != *was)
    }

    pub fn accept_changes(&self) {
        let _ = channel::send(&self.socket, &Order::Accept, &[]);
    }

    pub async fn execute(&mut self, command: &Command, outputs: Vec<OwnedFd>) -> io::Result<Finished> {
        channel::send(
            &self.socket,
            &Order::Run(command.argv.clone(), command.env.clone()),
            &Vec::from_iter(outputs.iter().map(AsFd::as_fd)),
        )?;
        drop(outputs);
        self.background = true;
        let mut finished = Finished::default();
        let mut report = tokio::time::timeout(command.timeout, self.receive()).await;
        if report.is_err() {
            finished.notes.push(timed_out(command));
            channel::send(&self.socket, &Order::Kill, &[])?;
            report = Ok(self.receive().await);
        }
        match report.ok().flatten() {
            Some(Report::Exited { status, background, notes }) => {
                finished.status = finished.notes.is_empty().then(|| ExitStatus::from_raw(status));
                finished.notes.extend(notes);
                self.background = background;
            }
            Some(Report::Failed(reason)) => return Err(io::Error::other(reason)),
            Some(Report::Aborted(reason)) => {
                finished.notes.push(reason);
                self.drain().await;
            }
            last => {
                finished.notes.push("the command ended the sandbox, and with it every process there".into());
                self.keep(last);
                self.drain().await;
            }
        }
        finished.notes.append(&mut self.notes);
        Ok(finished)
    }

    pub async fn end(mut self) -> Vec<String> {
        let _ = rustix::net::shutdown(&self.socket, rustix::net::Shutdown::Write);
        self.drain().await;
        let _ = self.warden.wait();
        self.notes
    }

    /// Listens until the warden has gone.
    async fn drain(&mut self) {
        while let Some(report) = self.receive().await {
            self.keep(Some(report));
        }
    }

    fn keep(&mut self, report: Option<Report>) {
        match report {
            Some(Report::Ended(notes) | Report::Exited { notes, .. }) => self.notes.extend(notes),
            Some(Report::Aborted(reason)) => self.notes.push(reason),
            _ => {}
        }
    }
}

fn awaitable(socket: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&socket, true)?;
    // SAFETY: the socket is owned, and stays open and the same for as long as it is registered.
    Ok(unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?)
}

fn inode(path: &Path) -> Option<u64> {
    path.symlink_metadata().ok().map(|metadata| metadata.ino())
}
