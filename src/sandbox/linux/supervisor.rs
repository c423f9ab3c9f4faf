//! Judges, in the warden, the calls that Landlock does not cover but ordinary work needs.
//!
//! A command could change a path after it was checked, so the warden opens the file, checks what it
//! opened, and makes the change itself. Process ids are passed by value, so those calls just go on.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;
use rustix::process::{Pid, getpgid};

use super::seccomp::{SIGNALS, TUNING};
use super::{checked, processes};
use crate::sandbox::{Access, Plan};

/// Answers one waiting call.
pub fn serve(listener: BorrowedFd, plan: &Plan) {
    // SAFETY: zeroes are a valid notice, and the kernel demands them.
    let mut notice: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    // SAFETY: this request fills in a `seccomp_notif`.
    if checked(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notice) }).is_err() {
        return;
    }
    let call =
        Call { number: notice.data.nr.into(), args: notice.data.args, process: format!("/proc/{}", notice.pid).into() };
    let mut response = libc::seccomp_notif_resp { id: notice.id, val: 0, error: 0, flags: 0 };
    if !SIGNALS.contains(&call.number) && !TUNING.contains(&call.number) {
        response.error =
            call.change_metadata(plan).map_or_else(|error| -error.raw_os_error().unwrap_or(libc::EPERM), |()| 0);
    } else if is_inside(call.args[0] as i32) {
        response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
    } else {
        response.error =
            if Path::new(&format!("/proc/{}", call.args[0] as i32)).exists() { -libc::EPERM } else { -libc::ESRCH };
    }
    // SAFETY: this request reads a `seccomp_notif_resp`. It fails only if the caller has gone.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw mut response) };
}

/// Whether a process, a thread or (when negative) a group belongs to the sandbox.
fn is_inside(target: i32) -> bool {
    let is_target = |pid: Pid| match target {
        ..-1 => getpgid(Some(pid)).is_ok_and(|group| -group.as_raw_nonzero().get() == target),
        _ => Path::new(&format!("/proc/{}/task/{target}", pid.as_raw_nonzero())).exists(),
    };
    target == 0 || processes::descendants(usize::MAX).into_iter().any(is_target)
}

struct Call {
    number: libc::c_long,
    args: [u64; 6],
    process: PathBuf,
}

enum Change {
    Mode(u64),
    Owner(u64, u64),
    /// The address of the two times.
    Times(u64),
}

impl Call {
    fn change_metadata(&self, plan: &Plan) -> io::Result<()> {
        let [a, b, c, d, e, _] = self.args;
        let (file, change) = match self.number {
            libc::SYS_fchmod => (self.open(a, 0, 0)?, Change::Mode(b)),
            libc::SYS_fchmodat => (self.open(a, b, 0)?, Change::Mode(c)),
            libc::SYS_fchown => (self.open(a, 0, 0)?, Change::Owner(b, c)),
            libc::SYS_fchownat => (self.open(a, b, e)?, Change::Owner(c, d)),
            libc::SYS_utimensat => (self.open(a, b, d)?, Change::Times(c)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chmod => (self.open(libc::AT_FDCWD as u64, a, 0)?, Change::Mode(b)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_chown => (self.open(libc::AT_FDCWD as u64, a, 0)?, Change::Owner(b, c)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_lchown => {
                (self.open(libc::AT_FDCWD as u64, a, libc::AT_SYMLINK_NOFOLLOW as u64)?, Change::Owner(b, c))
            }
            _ => return Err(Errno::PERM.into()),
        };
        let handle = format!("/proc/self/fd/{}", file.as_raw_fd());
        if plan.view.access(&fs::read_link(&handle)?) != Access::Write {
            return Err(Errno::PERM.into());
        }
        let given = |id: u64| Some(id as u32).filter(|id| *id != u32::MAX);
        Ok(match change {
            Change::Mode(mode) => rustix::fs::chmod(&handle, Mode::from_raw_mode(mode as u32)),
            Change::Owner(user, group) => {
                rustix::fs::chown(&handle, given(user).map(Uid::from_raw), given(group).map(Gid::from_raw))
            }
            Change::Times(address) => rustix::fs::utimensat(CWD, &handle, &self.times(address)?, AtFlags::empty()),
        }?)
    }

    /// Opens what the caller means by a directory descriptor and the address of a path.
    fn open(&self, directory: u64, path: u64, flags: u64) -> io::Result<OwnedFd> {
        let mut bytes = [0; libc::PATH_MAX as usize];
        if path != 0 {
            File::open(self.process.join("mem"))?.read_at(&mut bytes, path)?;
        }
        let path = Path::new(std::ffi::OsStr::from_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or_default()));
        let base = self.process.join(match directory as i32 {
            libc::AT_FDCWD => "cwd".into(),
            fd => format!("fd/{fd}"),
        });
        let open =
            |path: PathBuf, more| Ok(rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC | more, Mode::empty())?);
        let follow = if flags & libc::AT_SYMLINK_NOFOLLOW as u64 == 0 { OFlags::empty() } else { OFlags::NOFOLLOW };
        match path.strip_prefix("/proc/self") {
            Ok(own) => open(self.process.join(own), follow),
            Err(_) if path.as_os_str().is_empty() => open(base, OFlags::empty()),
            Err(_) => open(base.join(path), follow),
        }
    }

    fn times(&self, address: u64) -> io::Result<Timestamps> {
        let mut words = [0, rustix::fs::UTIME_NOW, 0, rustix::fs::UTIME_NOW].map(i64::to_ne_bytes);
        if address != 0 {
            File::open(self.process.join("mem"))?.read_exact_at(words.as_flattened_mut(), address)?;
        }
        let [access, access_nanos, change, change_nanos] = words.map(i64::from_ne_bytes);
        let time = |tv_sec, tv_nsec| Timespec { tv_sec, tv_nsec };
        Ok(Timestamps { last_access: time(access, access_nanos), last_modification: time(change, change_nanos) })
    }
}
