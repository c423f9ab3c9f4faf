//! The first process inside the sandbox. It confines itself, and every command inherits that.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use bytesize::ByteSize;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, DumpableBehavior, Pid, PidfdFlags, Signal, WaitOptions};

use super::channel::{self, Order, Report};
use super::guard::{Guard, Moment, STUCK};
use super::{doing, landlock, mounts, processes, seccomp, warden};
use crate::sandbox::{Level, Plan};

/// The exit code of a holder that had no process left and had checked the protected paths.
pub const IDLE: i32 = 0;
/// The same, and it was told last to take them as they are.
pub const CONTENT: i32 = 2;
/// How often the limits on processes and memory are checked while anything runs.
const TICK: Duration = Duration::from_millis(50);

pub fn hold(agent: BorrowedFd, warden: OwnedFd, door: OwnedFd, plan: &Plan, guard: Guard) -> i32 {
    let mut holder = Holder { agent, plan, guard, command: None, busy_since: None, content: false };
    match confine(plan, warden, door).and_then(|()| holder.serve()) {
        Ok(()) if holder.content => CONTENT,
        Ok(()) if holder.busy_since.is_none() => IDLE,
        Ok(()) => 1,
        Err(error) => channel::send(agent, &Report::Failed(error.to_string()), &[]).map_or(1, |()| 1),
    }
}

fn confine(plan: &Plan, warden: OwnedFd, door: OwnedFd) -> io::Result<()> {
    process::setsid()?;
    process::set_parent_process_death_signal(Some(Signal::KILL))?;
    process::set_child_subreaper(Some(process::getpid()))?;
    // When the machine runs out of memory, the kernel should take commands first.
    let _ = std::fs::write("/proc/self/oom_score_adj", "500");
    if plan.level == Level::Namespaces {
        mounts::enter(plan).map_err(doing("namespaces cannot be set up"))?;
        super::door::listen(&door, plan).map_err(doing("the proxy"))?;
    }
    drop(door);
    process::chdir(&plan.workspace).map_err(doing(plan.workspace.display()))?;
    warden::drop_capabilities(plan)?;
    let abi = landlock::restrict(plan)?;
    if abi == 0 && plan.level == Level::Landlock {
        return Err(io::Error::other("this kernel has no Landlock"));
    }
    let listener = seccomp::install(plan.level, abi).map_err(doing("seccomp"))?;
    channel::send(warden, &(), &Vec::from_iter(listener.as_ref().map(AsFd::as_fd)))?;
    // Commands share this user, and must not reach the agent's socket through /proc or ptrace.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    for (name, value) in
        plan.env.iter().map(|(name, value)| (&**name, value.as_ref())).chain([("PWD", plan.workspace.as_os_str())])
    {
        // SAFETY: this process has one thread.
        unsafe { std::env::set_var(name, value) };
    }
    Ok(())
}

/// The words of a bash command that has nothing for bash to do, whose start would double its cost.
/// If no program has the first word for its name, bash gets the command after all.
fn plain_words<'a>(argv: &[&'a str]) -> Option<Vec<&'a str>> {
    // bash's own versions of these differ from the programs.
    const BUILT_IN: [&str; 9] = ["echo", "printf", "test", "kill", "pwd", "time", "cd", "command", "read"];
    let ["bash", "-c", script] = argv else { return None };
    let words: Vec<_> = script.split(' ').filter(|word| !word.is_empty()).collect();
    let plain = script.bytes().all(|byte| byte.is_ascii_alphanumeric() || b" -_./,:+@".contains(&byte));
    (plain && !BUILT_IN.contains(words.first()?)).then_some(words)
}

struct Holder<'a> {
    agent: BorrowedFd<'a>,
    plan: &'a Plan,
    guard: Guard,
    /// The running command, with a descriptor that is readable once it has ended.
    command: Option<(Pid, OwnedFd)>,
    /// Since when there has been a process in the sandbox without a break.
    busy_since: Option<Moment>,
    content: bool,
}

impl Holder<'_> {
    fn serve(&mut self) -> io::Result<()> {
        channel::send(self.agent, &Report::Ready, &[])?;
        let mut checked = Instant::now();
        loop {
            let mut fds = vec![PollFd::new(&self.agent, PollFlags::IN)];
            fds.extend(self.command.as_ref().map(|(_, exit)| PollFd::new(exit, PollFlags::IN)));
            let tick = self.busy_since.and_then(|_| Timespec::try_from(TICK).ok());
            rustix::io::retry_on_intr(|| poll(&mut fds, tick.as_ref()))?;
            if !fds[0].revents().is_empty() {
                let Some((order, outputs)) = channel::receive(self.agent)? else { return Ok(()) };
                checked = if self.busy_since.is_none() { Instant::now() } else { checked };
                self.obey(order, outputs)?;
            }
            if let Err(reason) = self.reap() {
                return channel::send(self.agent, &Report::Aborted(reason.to_string()), &[]);
            }
            if self.busy_since.is_some() && checked.elapsed() >= TICK {
                if let Some(excess) = self.excess() {
                    let reason = format!("{excess}, so every process in the sandbox was killed");
                    return channel::send(self.agent, &Report::Aborted(reason), &[]);
                }
                checked = Instant::now();
            }
        }
    }

    fn obey(&mut self, order: Order, outputs: Vec<OwnedFd>) -> io::Result<()> {
        self.content = matches!(order, Order::Accept) && self.busy_since.is_none();
        match (order, &outputs[..]) {
            (Order::Accept, _) if self.content => self.guard.accept(),
            (Order::Accept, _) => {}
            (Order::Run(argv, env), [stdout, stderr, stdin @ ..]) if !argv.is_empty() => {
                self.busy_since.get_or_insert_with(Moment::now);
                let spawn = |words: &[&str]| {
                    let mut command = Command::new(words[0]);
                    command.args(&words[1..]).current_dir(&self.plan.workspace).process_group(0);
                    let stdin = stdin.first().map(OwnedFd::try_clone).transpose()?.map_or(Stdio::null(), Stdio::from);
                    command
                        .envs(env.clone())
                        .stdin(stdin)
                        .stdout(stdout.try_clone()?)
                        .stderr(stderr.try_clone()?)
                        .spawn()
                };
                let argv: Vec<_> = argv.iter().map(String::as_str).collect();
                match plain_words(&argv).and_then(|words| spawn(&words).ok()).map_or_else(|| spawn(&argv), Ok) {
                    Ok(child) => {
                        let pid = Pid::from_child(&child);
                        self.command = Some((pid, process::pidfd_open(pid, PidfdFlags::empty())?));
                    }
                    Err(error) => channel::send(self.agent, &Report::Failed(format!("{}: {error}", argv[0])), &[])?,
                }
            }
            _ => {
                if let Some((pid, exit)) = &self.command {
                    let _ = process::kill_process_group(*pid, Signal::KILL);
                    let _ = process::pidfd_send_signal(exit, Signal::KILL);
                }
            }
        }
        Ok(())
    }

    /// Collects ended processes, and reports the command's own end.
    fn reap(&mut self) -> io::Result<()> {
        let mut exited = None;
        let background = loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if self.command.take_if(|(command, _)| *command == pid).is_some() => {
                    exited = Some(status.as_raw());
                }
                Ok(Some(_)) => {}
                Ok(None) => break true,
                Err(_) => break false,
            }
        };
        if let Some(status) = exited {
            let notes = self.guard.restore(self.plan, self.busy_since);
            // The warden can undo more than this process, once nothing runs.
            if notes.iter().any(|note| note.contains(STUCK)) {
                return Err(io::Error::other(
                    "the command locked a protected path, so every process in the sandbox was killed",
                ));
            }
            self.busy_since.take_if(|_| !background);
            channel::send(self.agent, &Report::Exited { status, background, notes }, &[])?;
        }
        Ok(())
    }

    fn excess(&self) -> Option<String> {
        let Plan { processes: most, memory, .. } = *self.plan;
        let running = processes::descendants(most as usize + 1);
        if running.len() as u64 > most {
            return Some(format!("more than {most} processes were running (the policy's `[sandbox] processes`)"));
        }
        processes::use_more_than(&running, memory)
            .then(|| format!("more than {} of memory was in use (the policy's `[sandbox] memory`)", ByteSize(memory)))
    }
}
