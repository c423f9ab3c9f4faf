//! Builds a root that holds only what the view grants, and a network that holds only loopback.
//!
//! Mounting the whole system read-only would leave its sockets within reach.

use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode, OFlags, ResolveFlags};
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use super::{checked, doing};
use crate::sandbox::{Access, Plan, View};

/// The new root is put together over this folder, which every system has.
const STAGE: &str = "/sys";
pub const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];
const DEVICE_LINKS: [(&str, &str); 5] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
    ("/dev/ptmx", "pts/ptmx"),
];
const PLAIN: MountFlags = MountFlags::NOSUID.union(MountFlags::NODEV);

pub fn enter(plan: &Plan) -> io::Result<()> {
    let namespaces = UnshareFlags::NEWNS | UnshareFlags::NEWNET | UnshareFlags::NEWIPC;
    // SAFETY: the descriptor table is not among what is unshared.
    unsafe { rustix::thread::unshare_unsafe(namespaces) }?;
    mount::mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)?;
    let mut layers = vec![(PathBuf::from("/tmp"), Layer::copy_of(&plan.scratch, Access::Write)?)];
    layers.extend(view_layers(plan)?);
    for device in DEVICES {
        layers.push((device.into(), Layer::copy_of(device.as_ref(), Access::Read)?));
    }
    mount::mount("tmpfs", STAGE, "tmpfs", PLAIN, c"mode=755")?;
    let mut sealed = vec![open_exactly(STAGE.as_ref())?];
    mount_new("tmpfs", "/dev/shm", PLAIN, &std::ffi::CString::new(format!("size={}", plan.memory))?)?;
    for (path, layer) in layers {
        layer.mount(&staged(&path), &mut sealed).map_err(doing(path.display()))?;
    }
    // Private terminals would hide one that is granted, such as an emulated serial port.
    if !plan.view.boundaries().any(|(path, _)| path.starts_with("/dev/pts")) {
        mount_new("devpts", "/dev/pts", MountFlags::NOSUID, c"ptmxmode=666")?;
    }
    mount_new("proc", "/proc", PLAIN | MountFlags::NOEXEC | MountFlags::RDONLY, c"")?;
    let links = plan.view.links.iter().map(|(link, target)| (link.as_path(), target.as_path()));
    for (link, target) in links.chain(DEVICE_LINKS.map(|(link, target)| (Path::new(link), Path::new(target)))) {
        // A link inside a mounted folder is there already.
        let link = staged(link);
        let _ = in_new_folders(&link, || symlink(target, &link));
    }
    for folder in sealed {
        set_read_only(&folder, 0)?;
    }
    rustix::process::chdir(STAGE)?;
    rustix::process::pivot_root(".", ".")?;
    mount::unmount(".", UnmountFlags::DETACH)?;
    raise_loopback()
}

enum Layer {
    Copy { tree: OwnedFd, folder: bool },
    EmptyFolder,
}

fn view_layers(plan: &Plan) -> io::Result<Vec<(PathBuf, Layer)>> {
    let mut places: std::collections::BTreeMap<_, _> = plan.view.boundaries().collect();
    for (path, _) in plan.view.boundaries().filter(|(path, _)| path.exists()) {
        places.extend(movable_above(&plan.view, path).map(|above| (above, Access::Write)));
    }
    let mut layers = Vec::new();
    for (path, access) in places {
        let Ok(metadata) = path.symlink_metadata() else { continue };
        let layer = match access {
            Access::None if metadata.is_dir() => Ok(Layer::EmptyFolder),
            Access::None => Layer::copy_of("/dev/null".as_ref(), Access::Read),
            _ => Layer::copy_of(path, access),
        };
        layers.push((path.into(), layer.map_err(doing(path.display()))?));
    }
    Ok(layers)
}

/// Renaming one of these folders would move a protected path out of the way. A mount point cannot be renamed.
fn movable_above<'a>(view: &'a View, path: &'a Path) -> impl Iterator<Item = &'a Path> {
    path.ancestors().skip(1).take_while(|above| view.access(above) == Access::Write)
}

impl Layer {
    fn copy_of(path: &Path, access: Access) -> io::Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
        let tree = mount::open_tree(open_exactly(path)?, "", flags | OpenTreeFlags::AT_EMPTY_PATH)?;
        if access != Access::Write {
            set_read_only(&tree, libc::AT_RECURSIVE)?;
        }
        Ok(Self::Copy { folder: FileType::from_raw_mode(rustix::fs::fstat(&tree)?.st_mode).is_dir(), tree })
    }

    fn mount(self, target: &Path, sealed: &mut Vec<OwnedFd>) -> io::Result<()> {
        match self {
            Self::Copy { tree, folder } => {
                if folder {
                    fs::create_dir_all(target)?;
                } else if !target.exists() {
                    in_new_folders(target, || fs::File::create(target).map(drop))?;
                }
                let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
                mount::move_mount(tree, "", open_exactly(target)?, "", flags)?;
            }
            Self::EmptyFolder => {
                mount::mount("tmpfs", target, "tmpfs", PLAIN, c"mode=755")?;
                sealed.push(open_exactly(target)?);
            }
        }
        Ok(())
    }
}

/// Makes the folders above `path` only if `make` finds them missing.
fn in_new_folders(path: &Path, make: impl Fn() -> io::Result<()>) -> io::Result<()> {
    match make() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| make())
        }
        made => made,
    }
}

fn staged(path: &Path) -> PathBuf {
    Path::new(STAGE).join(path.strip_prefix("/").unwrap_or(path))
}

/// Another agent in the same workspace could swap a folder for a link at any moment.
pub fn open_exactly(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    Ok(rustix::fs::openat2(CWD, path, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)?)
}

fn mount_new(kind: &str, path: &str, flags: MountFlags, options: &std::ffi::CStr) -> io::Result<()> {
    let target = staged(path.as_ref());
    fs::create_dir_all(&target)?;
    mount::mount(kind, &target, kind, flags, options).map_err(doing(path))
}

fn set_read_only(tree: &OwnedFd, flags: libc::c_int) -> io::Result<()> {
    let change = libc::mount_attr { attr_set: libc::MOUNT_ATTR_RDONLY, attr_clr: 0, propagation: 0, userns_fd: 0 };
    let (fd, flags, size) = (tree.as_raw_fd(), flags | libc::AT_EMPTY_PATH, size_of_val(&change));
    // SAFETY: the path and the structure outlive the call, which only reads them.
    checked(unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), flags, &raw const change, size) })
        .map(drop)
}

fn raise_loopback() -> io::Result<()> {
    let socket = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::DGRAM, None)?;
    let mut request = libc::ifreq {
        ifr_name: std::array::from_fn(|at| b"lo".get(at).map_or(0, |&byte| byte as libc::c_char)),
        ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: (libc::IFF_UP | libc::IFF_RUNNING) as libc::c_short },
    };
    // SAFETY: this request takes an `ifreq`, which outlives the call.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw mut request) }).map(drop)
}
