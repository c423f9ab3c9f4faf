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

use super::door::Switchboard;
use super::seccomp::{SIGNALS, TUNING};
use super::{checked, processes};
use crate::sandbox::{Access, Plan};

/// Answers one waiting call.
pub fn serve(listener: BorrowedFd, sockets: &mut Switchboard, plan: &Plan) {
    // SAFETY: zeroes are a valid notice, and the kernel demands them.
    let mut notice: libc::seccomp_notif = unsafe { std::mem::zeroed() };
    // SAFETY: this request fills in a `seccomp_notif`.
    if checked(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut notice) }).is_err() {
        return;
    }
    let call =
        Call { number: notice.data.nr.into(), args: notice.data.args, process: format!("/proc/{}", notice.pid).into() };
    let mut response = libc::seccomp_notif_resp { id: notice.id, val: 0, error: 0, flags: 0 };
    let code = |error: io::Error| -error.raw_os_error().unwrap_or(libc::EPERM);
    if call.number == libc::SYS_socket {
        (response.val, response.error) =
            call.give_socket(listener, notice.id, sockets).map_or_else(|error| (0, code(error)), |fd| (fd, 0));
    } else if call.number == libc::SYS_connect {
        match call.connect(sockets, plan) {
            Ok(true) => {}
            Ok(false) => response.flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32,
            Err(error) => response.error = code(error),
        }
    } else if !SIGNALS.contains(&call.number) && !TUNING.contains(&call.number) {
        response.error = call.change_metadata(plan).map_or_else(code, |()| 0);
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
    /// Puts a TCP socket among the caller's descriptors, and gives its number there.
    fn give_socket(&self, listener: BorrowedFd, id: u64, sockets: &mut Switchboard) -> io::Result<i64> {
        let [_, kind, protocol, ..] = self.args.map(|argument| argument as libc::c_int);
        if kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) != libc::SOCK_STREAM
            || ![0, libc::IPPROTO_TCP].contains(&protocol)
        {
            return Err(Errno::PERM.into());
        }
        let socket = sockets.socket()?;
        socket.set_nonblocking(kind & libc::SOCK_NONBLOCK != 0)?;
        let (srcfd, newfd_flags) = (socket.as_raw_fd() as u32, (kind & libc::SOCK_CLOEXEC) as u32);
        let request = libc::seccomp_notif_addfd { id, flags: 0, srcfd, newfd: 0, newfd_flags };
        // SAFETY: this request reads a `seccomp_notif_addfd`.
        checked(unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request) })
    }

    /// Says whether it has dealt with the call. If not, that is for a Unix socket, and Landlock judges whatever
    /// the address has become by then.
    fn connect(&self, sockets: &mut Switchboard, plan: &Plan) -> io::Result<bool> {
        let mut address = [0; 8];
        File::open(self.process.join("mem"))?.read_at(&mut address, self.args[1])?;
        let [family @ .., high, low, a, b, c, d] = address;
        match u16::from_ne_bytes(family).into() {
            libc::AF_UNIX if super::landlock::version(plan) >= 9 => Ok(false),
            libc::AF_INET => {
                let inode = rustix::fs::stat(self.process.join(format!("fd/{}", self.args[0] as i32)))?.st_ino;
                let to = std::net::SocketAddrV4::new([a, b, c, d].into(), u16::from_be_bytes([high, low]));
                sockets.connect(inode, to, plan).map(|()| true)
            }
            _ => Err(Errno::PERM.into()),
        }
    }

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
