//! Confines this process and its descendants to the view, with whatever Landlock the kernel has.

use std::io;
use std::path::{Path, PathBuf};

use landlock::{ABI, Access as _, AccessFs, BitFlags, PathBeneath, Ruleset, RulesetAttr, RulesetCreatedAttr, Scope};

use super::mounts::{DEVICES, open_exactly};
use crate::sandbox::{Access, Level, Plan, View};

/// The newest version that these rules were written against.
const NEWEST: i32 = 9;

pub fn version(plan: &Plan) -> i32 {
    const ASK_VERSION: u32 = 1;
    // SAFETY: with this flag the call takes no structure.
    let kernel = unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, 0usize, 0usize, ASK_VERSION) };
    (kernel as i32).min(plan.landlock_abi.unwrap_or(NEWEST)).clamp(0, NEWEST)
}

/// Gives the version of Landlock now in force, or 0.
pub fn restrict(plan: &Plan) -> io::Result<i32> {
    let version = version(plan);
    // The first version forbids moving a file between folders, and mounts already do its job.
    if version == 0 || (version == 1 && plan.level == Level::Namespaces) {
        return Ok(0);
    }
    apply(plan, ABI::from(version)).map_err(|error| io::Error::other(format!("Landlock: {error}")))?;
    Ok(version)
}

fn apply(plan: &Plan, abi: ABI) -> Result<(), landlock::RulesetError> {
    let (read, write) = (AccessFs::from_read(abi), AccessFs::from_all(abi));
    let mut rules: Vec<(PathBuf, BitFlags<AccessFs>)> = vec![("/proc".into(), read), ("/dev/shm".into(), write)];
    rules.extend(DEVICES.map(|device| (device.into(), write)));
    if plan.level == Level::Namespaces {
        // All that is mounted may be read.
        rules.extend([("/".into(), read), ("/dev/pts".into(), write)]);
        rules.extend(plan.view.writable().map(|path| (path.into(), write)));
    } else {
        for (path, access) in plan.view.boundaries().filter(|(path, access)| *access > plan.view.inherited(path)) {
            around_hidden(&plan.view, path, if access == Access::Write { write } else { read }, &mut rules);
        }
    }
    let mut ruleset = Ruleset::default().handle_access(write)?;
    // A command's TCP sockets come from the warden, connected.
    if abi >= ABI::V4 && plan.level == Level::Landlock {
        ruleset = ruleset.handle_access(landlock::AccessNet::from_all(ABI::V4))?;
    }
    if abi >= ABI::V6 {
        ruleset = ruleset.scope(Scope::from_all(abi))?;
    }
    let mut ruleset = ruleset.create()?;
    for (path, rights) in rules {
        // The crate narrows a folder's rights to a file's.
        if let Ok(place) = open_exactly(&path) {
            ruleset = ruleset.add_rule(PathBeneath::new(place, rights))?;
        }
    }
    ruleset.restrict_self().map(drop)
}

/// Landlock cannot take back a part of what it grants, so a folder with something hidden in it is
/// granted entry by entry. Read-only paths in a writable folder are left to the guard, because this
/// method would forbid new files beside them.
fn around_hidden(view: &View, path: &Path, rights: BitFlags<AccessFs>, rules: &mut Vec<(PathBuf, BitFlags<AccessFs>)>) {
    let hidden: Vec<_> =
        view.boundaries().filter(|(_, access)| *access == Access::None).map(|(path, _)| path).collect();
    let mut ahead = vec![path.to_owned()];
    while let Some(path) = ahead.pop() {
        if !hidden.iter().any(|hidden| hidden.starts_with(&path)) {
            rules.push((path, rights));
        } else if !hidden.contains(&&*path) {
            let entries = path.read_dir().into_iter().flatten().flatten();
            ahead.extend(
                entries.filter(|entry| entry.file_type().is_ok_and(|kind| !kind.is_symlink())).map(|e| e.path()),
            );
            rules.push((path, AccessFs::ReadDir.into()));
        }
    }
}
