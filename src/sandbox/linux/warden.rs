//! The process that stays outside the sandbox, and outlives both it and the agent.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::process::ExitCode;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitOptions};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

use super::channel::{self, Report};
use super::door::Switchboard;
use super::guard::{Guard, Moment};
use super::sweep::Sweep;
use super::{checked, doing, holder, landlock, processes, supervisor};
use crate::sandbox::{Level, Plan};

/// The whole life of `eva __warden`, whose standard input is a socket to the agent.
pub fn warden_main() -> ExitCode {
    let stdin = io::stdin();
    let agent = stdin.as_fd();
    close_inherited();
    let Ok(Some((plan, mut fds))) = channel::receive::<Plan>(agent) else { return ExitCode::FAILURE };
    let Some(door) = fds.pop() else { return ExitCode::FAILURE };
    let last = keep(agent, door, &plan).map_or_else(|error| Report::Failed(error.to_string()), Report::Ended);
    channel::send(agent, &last, &[]).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn keep(agent: BorrowedFd, door: OwnedFd, plan: &Plan) -> io::Result<Vec<String>> {
    // A session of its own has no terminal, and hears no Ctrl-C meant for the agent.
    process::setsid()?;
    process::set_child_subreaper(Some(process::getpid()))?;
    if plan.level == Level::Namespaces {
        enter_namespaces(plan).map_err(doing("namespaces are refused"))?;
    }
    let (began, guard, sweep) = (Moment::now(), Guard::new(plan)?, Sweep::new(plan));
    let (from_holder, to_warden) = channel::pair()?;
    // SAFETY: this process has one thread, so the child may do whatever the parent could.
    let Some(holder) = Pid::from_raw(checked(unsafe { libc::fork() })? as i32) else {
        drop(from_holder);
        std::process::exit(holder::hold(agent, to_warden, door, plan, guard));
    };
    drop(to_warden);
    let listener = channel::receive::<()>(&from_holder).ok().flatten().and_then(|(_, mut fds)| fds.pop());
    let exit = drop_capabilities(plan)
        .and_then(|()| watch(agent, holder, listener, Switchboard::new(door), plan))
        .unwrap_or(None);
    processes::kill_descendants();
    if is_set(agent, PollFlags::HUP) {
        let _ = std::fs::remove_dir_all(&plan.scratch);
    }
    // What follows handles paths that commands controlled, so it gets no more reach than they had.
    let _ = landlock::restrict(plan);
    let mut notes = match exit {
        Some(holder::CONTENT) => Vec::new(),
        exit => guard.restore(plan, Some(began).filter(|_| exit != Some(holder::IDLE))),
    };
    notes.extend(sweep.map(|sweep| sweep.run(plan)).unwrap_or_default());
    notes.truncate(100);
    Ok(notes)
}

/// Serves the holder until it or the agent ends. Gives its exit code, unless it had to be killed.
fn watch(
    agent: BorrowedFd,
    holder: Pid,
    listener: Option<OwnedFd>,
    mut sockets: Switchboard,
    plan: &Plan,
) -> io::Result<Option<i32>> {
    let exit = process::pidfd_open(holder, PidfdFlags::empty())?;
    let mut fds = vec![PollFd::new(&agent, PollFlags::RDHUP), PollFd::new(&exit, PollFlags::IN)];
    fds.extend(listener.as_ref().map(|listener| PollFd::new(listener, PollFlags::IN)));
    // Without a pid namespace a command can stop the holder, and that raises no event here.
    let tick = Some(Timespec { tv_sec: 1, tv_nsec: 0 }).filter(|_| plan.level == Level::Landlock);
    while fds[..2].iter().all(|fd| fd.revents().is_empty()) {
        if rustix::io::retry_on_intr(|| poll(&mut fds, tick.as_ref()))? == 0 {
            process::pidfd_send_signal(&exit, Signal::CONT)?;
        }
        if let Some(listener) = listener.as_ref().filter(|_| fds[2].revents().contains(PollFlags::IN)) {
            supervisor::serve(listener.as_fd(), &mut sockets, plan);
        }
    }
    let grace = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
    if poll(&mut fds[1..2], Some(&grace))? == 0 {
        process::pidfd_send_signal(&exit, Signal::KILL)?;
    }
    let status = process::waitpid(Some(holder), WaitOptions::empty())?;
    Ok(status.and_then(|(_, status)| status.exit_status()))
}

fn is_set(socket: BorrowedFd, flag: PollFlags) -> bool {
    let mut fds = [PollFd::new(&socket, flag)];
    poll(&mut fds, Some(&Timespec::default())).is_ok() && fds[0].revents().contains(flag)
}

/// The user keeps their own ids, and the next child is the first process of a new pid namespace.
fn enter_namespaces(plan: &Plan) -> io::Result<()> {
    // In a user namespace, root would have no say over other users' files.
    let own_user = if plan.foreign { UnshareFlags::empty() } else { UnshareFlags::NEWUSER };
    let (user, group) = (process::geteuid().as_raw(), process::getegid().as_raw());
    // SAFETY: the descriptor table is not among what is unshared.
    unsafe { thread::unshare_unsafe(own_user | UnshareFlags::NEWPID) }?;
    if plan.foreign {
        return Ok(());
    }
    std::fs::write("/proc/self/setgroups", "deny")?;
    std::fs::write("/proc/self/uid_map", format!("{user} {user} 1"))?;
    std::fs::write("/proc/self/gid_map", format!("{group} {group} 1"))
}

/// Whoever started eva may have left descriptors open, and no rule applies to an open descriptor.
fn close_inherited() {
    // SAFETY: nothing in this process owns a descriptor above the standard three yet. Every kernel
    // that either level runs on has this call.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// With `no_new_privs`, not even root gets a capability back by running a program.
pub(super) fn drop_capabilities(plan: &Plan) -> io::Result<()> {
    let none = CapabilitySet::empty();
    // These two pass over the modes of files, and over none of the sandbox's rules.
    let over_files = CapabilitySet::DAC_OVERRIDE | CapabilitySet::FOWNER;
    let kept = if plan.foreign { over_files & thread::capabilities(None)?.permitted } else { none };
    thread::set_no_new_privs(true)?;
    Ok(thread::set_capabilities(None, CapabilitySets { effective: kept, permitted: kept, inheritable: none })?)
}
