//! Refuses the system calls that would lead out of the sandbox, and those that Landlock leaves open.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd};

use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::checked;
use crate::sandbox::Level;

/// The last call that this file has weighed (`mseal`). Later ones, and all of x32, do not exist here.
const LAST_KNOWN: u32 = 462;
const SYS_FCHMODAT2: c_long = 452;
const FS_IOC_FSSETXATTR: u64 = 0x401c_5820;
const FIOSETOWN: u64 = 0x8901;
const SIOCSPGRP: u64 = 0x8902;
const F_SETOWN_EX: u64 = 15;
const SOCKET_TYPE_MASK: u64 = 0xf;

/// Calls that take a process id first. The supervisor lets them through to the sandbox's own processes.
pub const SIGNALS: [c_long; 5] = [SYS_kill, SYS_tkill, SYS_tgkill, SYS_rt_sigqueueinfo, SYS_rt_tgsigqueueinfo];
pub const TUNING: [c_long; 5] =
    [SYS_prlimit64, SYS_sched_setaffinity, SYS_sched_setscheduler, SYS_sched_setparam, SYS_sched_setattr];

/// An argument's position, and how it compares with a value.
type Condition = (u8, SeccompCmpOp, u64);

/// Each call with its alternatives, of which any one matches when all its conditions hold.
#[derive(Default)]
struct Calls(BTreeMap<c_long, Vec<Vec<Condition>>>);

/// Returns the descriptor on which the supervisor hears the calls that it must judge.
pub fn install(level: Level, landlock_abi: i32) -> io::Result<Option<OwnedFd>> {
    use SeccompCmpOp::{Eq, MaskedEq, Ne};
    let (mut denied, mut absent) = (Calls::default(), Calls::default());
    denied.always(&[
        SYS_mount,
        SYS_umount2,
        SYS_pivot_root,
        SYS_open_tree,
        SYS_move_mount,
        SYS_mount_setattr,
        SYS_fsopen,
    ]);
    denied.always(&[SYS_setns, SYS_bpf, SYS_perf_event_open, SYS_userfaultfd, SYS_open_by_handle_at, SYS_syslog]);
    denied.always(&[SYS_keyctl, SYS_add_key, SYS_request_key]);
    for call in [SYS_clone, SYS_unshare] {
        denied.when(call, [(0, MaskedEq(CLONE_NEWUSER as u64), CLONE_NEWUSER as u64)]);
    }
    denied.when(SYS_ioctl, [(1, Eq, TIOCSTI as _)]);
    // A filter cannot see the arguments of these, and programs fall back to the older calls.
    absent.always(&[SYS_clone3, SYS_io_uring_setup]);
    let families: &[c_int] = match (level, landlock_abi) {
        (Level::Namespaces, _) => &[AF_UNIX, AF_INET, AF_INET6, AF_NETLINK],
        (_, 9..) => &[AF_UNIX, AF_INET],
        _ => &[AF_INET],
    };
    denied.when(SYS_socket, families.iter().map(|&family| (0, Ne, family as u64)));
    let mut listener = None;
    if level == Level::Landlock {
        let supervised = close_what_landlock_leaves_open(landlock_abi, &mut denied, &mut absent);
        let mut attributes = Calls::default();
        attributes.always(&[
            SYS_setxattr,
            SYS_lsetxattr,
            SYS_fsetxattr,
            SYS_removexattr,
            SYS_lremovexattr,
            SYS_fremovexattr,
        ]);
        load(&attributes.compile(SECCOMP_RET_ERRNO | EOPNOTSUPP as u32)?, 0)?;
        match load(&supervised.compile(SECCOMP_RET_USER_NOTIF)?, SECCOMP_FILTER_FLAG_NEW_LISTENER) {
            // SAFETY: with this flag the call returns a new descriptor that nothing else owns.
            Ok(fd) => listener = Some(unsafe { OwnedFd::from_raw_fd(fd as c_int) }),
            // A process can have only one supervisor, and an outer sandbox may be it.
            Err(_) => supervised.0.into_iter().for_each(|(call, any)| denied.0.entry(call).or_default().extend(any)),
        }
    }
    load(&denied.compile(SECCOMP_RET_ERRNO | EPERM as u32)?, 0)?;
    let no_such_call = SECCOMP_RET_ERRNO | ENOSYS as u32;
    let step = |code: u32, k, jf| seccompiler::sock_filter { code: code as u16, jt: 0, jf, k };
    let unknown =
        [step(BPF_LD | BPF_W | BPF_ABS, 0, 0), step(BPF_JMP | BPF_JGT, LAST_KNOWN, 1), step(BPF_RET, no_such_call, 0)];
    load(&[unknown.to_vec(), absent.compile(no_such_call)?].concat(), 0)?;
    Ok(listener)
}

/// Returns the calls that are harmless or not depending on their target.
fn close_what_landlock_leaves_open(abi: i32, denied: &mut Calls, absent: &mut Calls) -> Calls {
    use SeccompCmpOp::{Eq, MaskedEq, Ne};
    let mut supervised = Calls::default();
    supervised.always(&[SYS_fchmod, SYS_fchmodat, SYS_fchown, SYS_fchownat, SYS_utimensat]);
    absent.always(&[SYS_FCHMODAT2]);
    supervised.when(SYS_socket, [(0, Eq, AF_INET as u64)]);
    supervised.always(&[SYS_connect]);
    // This would connect without the call for it.
    for (call, flags) in [(SYS_sendto, 3), (SYS_sendmsg, 2), (SYS_sendmmsg, 3)] {
        denied.when(call, [(flags, MaskedEq(MSG_FASTOPEN as u64), MSG_FASTOPEN as u64)]);
    }
    #[cfg(target_arch = "x86_64")]
    {
        supervised.always(&[SYS_chmod, SYS_chown, SYS_lchown]);
        absent.always(&[SYS_utime, SYS_utimes, SYS_futimesat]);
    }
    TUNING.into_iter().for_each(|call| supervised.when(call, [(0, Ne, 0)]));
    denied.always(&[SYS_shmget, SYS_shmat, SYS_shmctl, SYS_msgget, SYS_msgsnd, SYS_msgrcv, SYS_msgctl, SYS_mq_open]);
    denied.always(&[SYS_semget, SYS_semop, SYS_semtimedop, SYS_semctl, SYS_mq_unlink, SYS_ioprio_set]);
    denied.when(SYS_setpriority, [(0, Ne, PRIO_PROCESS as _)]);
    denied.when(SYS_setpriority, [(1, Ne, 0)]);
    denied.when(SYS_ioctl, [(1, Eq, FS_IOC_SETFLAGS as _)]);
    denied.when(SYS_ioctl, [(1, Eq, FS_IOC_FSSETXATTR)]);
    denied.when(SYS_socketpair, [(0, Ne, AF_UNIX as u64)]);
    if abi < 9 {
        // One end of a datagram pair can still send to any socket by its path.
        for kind in [SOCK_DGRAM, SOCK_RAW] {
            denied.when(SYS_socketpair, [(1, MaskedEq(SOCKET_TYPE_MASK), kind as u64)]);
        }
    }
    if abi < 6 {
        supervised.always(&SIGNALS);
        absent.always(&[SYS_pidfd_send_signal]);
        for (call, command) in
            [(SYS_fcntl, F_SETOWN as u64), (SYS_fcntl, F_SETOWN_EX), (SYS_ioctl, FIOSETOWN), (SYS_ioctl, SIOCSPGRP)]
        {
            denied.when(call, [(1, Eq, command)]);
        }
    }
    if abi < 3 {
        denied.always(&[SYS_truncate]);
        absent.always(&[SYS_openat2]);
        for unwritable in [O_RDONLY, O_ACCMODE] {
            let truncating = |at| [(at, MaskedEq((O_ACCMODE | O_TRUNC) as u64), (unwritable | O_TRUNC) as u64)];
            denied.when(SYS_openat, truncating(2));
            #[cfg(target_arch = "x86_64")]
            denied.when(SYS_open, truncating(1));
        }
    }
    supervised
}

impl Calls {
    fn always(&mut self, calls: &[c_long]) {
        calls.iter().for_each(|&call| self.when(call, []));
    }

    fn when(&mut self, call: c_long, conditions: impl IntoIterator<Item = Condition>) {
        self.0.entry(call).or_default().push(conditions.into_iter().collect());
    }

    /// A filter that gives `verdict` for these calls. The crate has no name for a notification, so it
    /// compiles a stand-in that is then replaced.
    fn compile(&self, verdict: u32) -> io::Result<BpfProgram> {
        let condition =
            |(at, op, value): &Condition| SeccompCondition::new(*at, SeccompCmpArgLen::Dword, op.clone(), *value);
        let rule = |all: &Vec<Condition>| SeccompRule::new(all.iter().map(condition).collect::<Result<_, _>>()?);
        let compile = || {
            let mut rules = BTreeMap::new();
            for (&call, any) in &self.0 {
                let conditional = any.iter().filter(|_| !any.contains(&Vec::new()));
                rules.insert(call, conditional.map(rule).collect::<Result<_, _>>()?);
            }
            SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Trap, std::env::consts::ARCH.try_into()?)?
                .try_into()
        };
        let mut program: BpfProgram = compile().map_err(|error: seccompiler::BackendError| io::Error::other(error))?;
        let stand_ins = program.iter_mut().filter(|step| step.code == BPF_RET as u16 && step.k == SECCOMP_RET_TRAP);
        stand_ins.for_each(|step| step.k = verdict);
        Ok(program)
    }
}

fn load(program: &BpfProgram, flags: c_ulong) -> io::Result<i64> {
    let program = sock_fprog { len: program.len() as u16, filter: program.as_ptr().cast_mut().cast() };
    // SAFETY: both `sock_filter` types have the kernel's layout, and the kernel copies the program.
    checked(unsafe { syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &raw const program) })
}
