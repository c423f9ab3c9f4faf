//! Ways to hear from other processes for which no portable safe wrapper exists.

use std::fs::File;

/// Asks for a `SIGIO` whenever an entry appears in the directory, for as long as it is open.
///
/// This is dnotify. inotify allows a user 128 instances, fewer than a large tree has agents.
pub fn signal_on_new_entries(directory: &File) -> bool {
    #[cfg(target_os = "linux")]
    {
        const DN_CREATE: libc::c_int = 0x4;
        const DN_MULTISHOT: libc::c_int = 0x8000_0000_u32 as libc::c_int;
        fcntl(directory, libc::F_NOTIFY, DN_CREATE | DN_MULTISHOT).is_ok()
    }
    #[cfg(not(target_os = "linux"))]
    false
}

/// Whether any process has the file open for writing, where the system can tell.
///
/// The caller must handle `SIGIO`, which a writer that arrives during the question raises.
pub fn has_writer(file: &File) -> Option<bool> {
    #[cfg(target_os = "linux")]
    {
        // NFS refuses a lease for other reasons too, with the same error.
        match fcntl(file, libc::F_SETLEASE, libc::F_RDLCK) {
            Ok(()) => fcntl(file, libc::F_SETLEASE, libc::F_UNLCK).ok().map(|()| false),
            Err(error) if error.raw_os_error() != Some(libc::EAGAIN) => None,
            Err(_) => rustix::fs::fstatfs(file)
                .is_ok_and(|system| system.f_type != rustix::fs::NFS_SUPER_MAGIC)
                .then_some(true),
        }
    }
    #[cfg(not(target_os = "linux"))]
    None
}

pub fn make_fifo(path: &std::path::Path) -> std::io::Result<()> {
    let path = std::ffi::CString::new(path.as_os_str().as_encoded_bytes())?;
    // SAFETY: the string outlives the call, which only reads it.
    if unsafe { libc::mkfifo(path.as_ptr(), 0o600) } == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}

#[cfg(target_os = "linux")]
fn fcntl(file: &File, command: libc::c_int, argument: libc::c_int) -> std::io::Result<()> {
    use std::os::fd::AsRawFd;
    // SAFETY: the descriptor is open, and these commands take an integer and touch no memory.
    let result = unsafe { libc::fcntl(file.as_raw_fd(), command, argument) };
    if result == 0 { Ok(()) } else { Err(std::io::Error::last_os_error()) }
}
