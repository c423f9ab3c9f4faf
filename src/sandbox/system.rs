//! What ordinary tools need besides the workspace: the system, toolchains, and a few variables.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, FileType, Mode, OFlags};

use super::git;
use crate::folder::{Folder, for_each_entry};
use crate::home::Home;

const SYSTEM: &str = "/usr /bin /sbin /lib /lib32 /lib64 /etc /opt /sys /nix/store /gnu/store /snap /run/current-system \
    /var/lib/dpkg /var/cache/fontconfig /home/linuxbrew";

/// Under the user's home. Folders that also hold credentials are named by their harmless parts.
const TOOLCHAINS: &str = ".rustup .pyenv .nvm .volta .fnm .asdf .rbenv .sdkman .bun/bin .deno/bin go/pkg/mod \
    .m2/repository .local/lib .local/pipx .local/share/pipx .local/share/uv/python .local/share/uv/tools \
    .local/share/mise .local/share/pnpm .local/share/fnm .local/share/virtualenvs .virtualenvs .conda/envs \
    .cache/pypoetry/virtualenvs .cache/node/corepack";
const CARGO: &str = "bin registry git config config.toml env";
/// Beside a `bin` folder on `PATH`.
const PREFIX: &str = "lib lib64 libexec include share pyvenv.cfg conda-meta";

/// Variables that name a toolchain's folder. They are passed on, and their folders are readable.
const TOOLCHAIN_VARIABLES: &str =
    "RUSTUP_HOME PYENV_ROOT NVM_DIR VOLTA_HOME ASDF_DATA_DIR VIRTUAL_ENV CONDA_PREFIX JAVA_HOME GOROOT";
const PLAIN_VARIABLES: &str = "PATH HOME USER LOGNAME LANG LANGUAGE TZ XDG_CONFIG_HOME CARGO_HOME RUSTUP_TOOLCHAIN PYENV_VERSION \
    GIT_AUTHOR_NAME GIT_AUTHOR_EMAIL GIT_COMMITTER_NAME GIT_COMMITTER_EMAIL";

/// Nothing may wait for a person. bash looks the user up at each start unless `SHELL` is set.
const UNATTENDED: &str = "TERM=dumb NO_COLOR=1 PAGER=cat GIT_PAGER=cat EDITOR=false VISUAL=false GIT_EDITOR=true \
    GIT_TERMINAL_PROMPT=0 DEBIAN_FRONTEND=noninteractive SHELL=/bin/bash npm_config_update_notifier=false \
    PIP_DISABLE_PIP_VERSION_CHECK=1 TAR_OPTIONS=--no-same-owner PATH=/usr/local/bin:/usr/bin:/bin";

/// Tells `eva` in a sandbox where to reach the agent around it.
pub const DESK_VARIABLE: &str = "EVA_DESK";
const DESK: &str = ".eva";

/// Makes the folder for those requests, which also puts `eva` on the sandbox's `PATH`.
pub fn open_desk(scratch: &Path) -> std::io::Result<Folder> {
    let desk = Folder::create(&scratch.join(DESK))?;
    rustix::fs::symlinkat(own_file().unwrap_or("eva".into()), &desk, "eva")?;
    Ok(desk)
}

/// After an upgrade, this is the new binary at the old path.
pub fn own_file() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.to_str()?.trim_end_matches(" (deleted)").into())
}

pub fn cargo_home(home: &Home) -> PathBuf {
    home.env.get("CARGO_HOME").map_or(home.user.join(".cargo"), PathBuf::from)
}

/// The paths that every policy may read. They need not exist.
pub fn readable(home: &Home, git: &git::Named) -> Vec<PathBuf> {
    let under = |base: &Path, names: &str| names.split_whitespace().map(|name| base.join(name)).collect::<Vec<_>>();
    let cargo = cargo_home(home);
    let mut paths = [under("/".as_ref(), SYSTEM), under(&home.user, TOOLCHAINS), under(&cargo, CARGO)].concat();
    paths.extend(TOOLCHAIN_VARIABLES.split_whitespace().filter_map(|name| home.env.get(name)).map(PathBuf::from));
    for entry in std::env::split_paths(home.env.get("PATH").unwrap_or_default()) {
        let personal = |prefix: &Path| prefix == home.user || prefix == home.user.join(".local");
        let prefix = entry.parent().filter(|prefix| entry.ends_with("bin") && !personal(prefix));
        paths.extend(prefix.map(|prefix| under(prefix, PREFIX)).unwrap_or_default());
        // The user's own folders on PATH are often just links to programs elsewhere.
        let programs =
            entry.starts_with(&home.user).then(|| entry.read_dir().ok()).flatten().into_iter().flatten().flatten();
        paths.extend(
            programs
                .filter(|program| program.file_type().is_ok_and(|kind| kind.is_symlink()))
                .map(|link| link.path())
                .filter(|link| link.is_file()),
        );
        paths.push(entry);
    }
    paths.extend([&git.configs, &git.data, &git.hooks].into_iter().flatten().cloned());
    paths.extend(own_file());
    paths.retain(|path| path.is_absolute());
    paths
}

/// Root owns the system's secrets, so dropping its capabilities does not keep it from reading them.
pub fn private() -> Vec<PathBuf> {
    // Most of /etc's entries are in these, and none is a secret.
    const PUBLIC: &str = "alternatives X11 fonts pam.d xml xdg sgml iproute2 dpkg terminfo ca-certificates ld.so.conf.d \
        init.d rc0.d rc1.d rc2.d rc3.d rc4.d rc5.d rc6.d rcS.d apt.conf.d trusted.gpg.d apparmor.d selinux";
    fn search(parent: BorrowedFd, name: &OsStr, path: &Path, public: &[&str], private: &mut Vec<PathBuf>) {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let Ok(folder) = rustix::fs::openat(parent, name, flags, Mode::empty()) else { return };
        for_each_entry(&folder, |name, kind| {
            let found =
                (kind != FileType::Symlink).then(|| rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW));
            let Some(Ok(found)) = found else { return };
            let is_public = |name: &str| {
                public.contains(&name)
                    || name.ends_with("-openjdk")
                    || name.ends_with(".wants")
                    || (name == "certs" && path == "/etc/ssl")
            };
            if found.st_mode & 0o004 == 0 {
                private.push(path.join(name));
            } else if FileType::from_raw_mode(found.st_mode).is_dir() && !name.to_str().is_some_and(is_public) {
                search(folder.as_fd(), name, &path.join(name), public, private);
            }
        });
    }
    let mut private = Vec::new();
    if rustix::process::geteuid().is_root() {
        search(CWD, "/etc".as_ref(), "/etc".as_ref(), &Vec::from_iter(PUBLIC.split(' ')), &mut private);
    }
    private
}

/// A command's environment: the usual variables, and those that `passed` accepts.
pub fn environment(home: &Home, scratch: &Path, passed: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
    let usual = |name: &str| {
        let mut names = PLAIN_VARIABLES.split_whitespace().chain(TOOLCHAIN_VARIABLES.split_whitespace());
        name.starts_with("LC_") || names.any(|usual| usual == name)
    };
    // The user's caches are out of reach, so tools get private ones.
    let private = [("TMPDIR", ""), ("XDG_CACHE_HOME", "/.cache"), ("npm_config_cache", "/.cache/npm")];
    let private = private.map(|(name, folder)| (name.to_owned(), format!("{}{folder}", scratch.display())));
    let fixed = UNATTENDED.split_whitespace().filter_map(|pair| pair.split_once('='));
    let given = home.env.iter().filter(|(name, _)| usual(name) || passed(name));
    let mut variables: BTreeMap<_, _> =
        fixed.chain(given).map(|(name, value)| (name.to_owned(), value.to_owned())).chain(private).collect();
    let desk = scratch.join(DESK).display().to_string();
    variables.entry("PATH".into()).and_modify(|path| *path += &format!(":{desk}"));
    variables.insert(DESK_VARIABLE.into(), desk);
    variables
}

/// The variables that send programs to the gate's proxy. Loopback is the sandbox's own unless all of the machine's is open.
pub fn proxy_variables(whole_loopback: bool) -> impl Iterator<Item = (String, String)> {
    let (proxy, own) =
        (format!("http://127.0.0.1:{}", super::PROXY_PORT), if whole_loopback { "" } else { "localhost,127.0.0.1" });
    let variables = [("http_proxy", proxy.clone()), ("https_proxy", proxy), ("no_proxy", own.into())];
    let both_cases =
        variables.into_iter().flat_map(|(name, value)| [(name.to_uppercase(), value.clone()), (name.into(), value)]);
    both_cases.chain([("NODE_USE_ENV_PROXY".into(), "1".into())])
}

/// glibc keeps what a burst of work has freed, and a process that runs for months should not.
pub fn return_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it touches only memory that is free.
    unsafe {
        libc::malloc_trim(0)
    };
}
