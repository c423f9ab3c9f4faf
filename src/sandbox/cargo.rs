//! A private home for cargo, which downloads into the folder where the user's own crates are.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

/// Each folder with how deep its entries lie. What the user already has is linked, so that it needs no download.
const CACHES: [(&str, usize); 5] =
    [("registry/cache", 2), ("registry/src", 2), ("registry/index", usize::MAX), ("git/db", 1), ("git/checkouts", 2)];

/// `with_crates` costs a link for each of the user's crates.
pub fn private_home(real: &Path, scratch: &Path, with_crates: bool) -> PathBuf {
    let private = scratch.join(".cache/cargo");
    if private.exists() || std::fs::create_dir_all(&private).is_err() {
        return private;
    }
    let link = |path: &Path| path.strip_prefix(real).map(|inner| symlink(path, private.join(inner)));
    ["config", "config.toml"]
        .iter()
        .map(|name| real.join(name))
        .filter(|file| file.exists())
        .for_each(|file| drop(link(&file)));
    for (folder, depth) in CACHES.into_iter().filter(|_| with_crates) {
        for entry in walkdir::WalkDir::new(real.join(folder)).max_depth(depth).into_iter().flatten() {
            match entry.path().strip_prefix(real) {
                Ok(inner) if entry.file_type().is_dir() && entry.depth() < depth => {
                    drop(std::fs::create_dir_all(private.join(inner)))
                }
                // cargo writes this one again.
                Ok(inner) if entry.file_name() == "config.json" => {
                    drop(std::fs::copy(entry.path(), private.join(inner)))
                }
                _ => drop(link(entry.path())),
            }
        }
    }
    private
}
