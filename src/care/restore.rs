//! Unpacks a backup beside a home that has no data, checks it, and swaps the two.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use flate2::read::GzDecoder;

use super::backup::{LABEL, Label, is_left_out};
use crate::error::{At, Error, Result};
use crate::folder;
use crate::home::{Home, format};
use crate::journal::audit::{self, Audit};
use crate::reflect::book::{Memory, id_of};
use crate::store::sync_all_at;

fn archive(file: &Path) -> Result<tar::Archive<GzDecoder<File>>> {
    File::open(file).map(|file| tar::Archive::new(GzDecoder::new(file))).input_at(file)
}

pub(super) fn open(file: &Path) -> Result<Label> {
    let mut archive = archive(file)?;
    let first = archive.entries().ok().and_then(|mut entries| entries.next()?.ok());
    let label = first.filter(|entry| *entry.path_bytes() == *LABEL.as_bytes() && entry.size() < 1 << 20);
    label
        .and_then(|entry| serde_json::from_reader(entry).ok())
        .ok_or("is no backup of eva's, or is damaged")
        .input_at(file)
}

/// Reads all of it, so that its checksum counts, and writes the entries that are `wanted`.
pub(super) fn unpack(file: &Path, to: &Path, user: &Path, wanted: impl Fn(&Path) -> bool) -> Result<(Label, Audit)> {
    let (label, mut archive) = (open(file)?, archive(file)?);
    format::check(label.format, file)?;
    let mut read = || {
        for entry in archive.entries()?.skip(1) {
            let mut entry = entry?;
            let path = entry.path()?.into_owned();
            // A folder that came read-only would refuse what follows.
            if entry.header().entry_type().is_dir() && wanted(&path) && entry.unpack_in(to)? {
                let mode = std::os::unix::fs::PermissionsExt::from_mode(entry.header().mode()? & 0o777 | 0o700);
                fs::set_permissions(to.join(&path), mode)?;
            } else if wanted(&path) && !is_left_out(&path) {
                entry.unpack_in(to)?;
            }
        }
        io::Result::Ok(())
    };
    read()
        .and_then(|()| io::copy(&mut archive.into_inner(), &mut io::sink()))
        .map_err(|error| crate::error::with_sources(&error))
        .at(file)?;
    Ok((label, audit::verify(&Home::bare(to.into(), user.into()), None)?))
}

fn first_datum(home: &Home) -> Option<PathBuf> {
    let is_data = |entry: &walkdir::DirEntry| {
        let inner = entry.path().strip_prefix(&home.path).unwrap_or(entry.path());
        inner != Path::new(format::FILE)
            && (!is_left_out(inner) || inner.starts_with("backups") || inner.starts_with("undone"))
    };
    let entries = walkdir::WalkDir::new(&home.path).min_depth(1).into_iter().filter_entry(is_data).flatten();
    // A journal that has only its first line holds nothing.
    let is_blank = |path: &Path| {
        path.starts_with(home.path.join("journal")) && fs::metadata(path).is_ok_and(|found| found.len() < 100)
    };
    entries.filter(|entry| !entry.file_type().is_dir()).map(walkdir::DirEntry::into_path).find(|path| !is_blank(path))
}

pub fn restore(home: &Home, file: &Path) -> Result<(Label, Audit)> {
    let check_empty = || match first_datum(home) {
        Some(datum) => {
            Err(Error::usage(format!("this home has data, such as {}, so nothing was restored", datum.display()))
                .hint("move it away, or set EVA_HOME to a new folder"))
        }
        None => Ok(()),
    };
    check_empty()?;
    let beside = home.path.parent().ok_or("has no folder above it").input_at(&home.path)?;
    let cure = |error: Error| {
        error.hint(
            "a restore swaps the whole home, so EVA_HOME must be a folder in one that you can write, and no mount",
        )
    };
    let draft = folder::private(beside, ".eva-restore-").map_err(cure)?;
    let (label, audit) =
        unpack(file, draft.path(), &home.user, |_| true).map_err(|error| error.hint("nothing was restored"))?;
    follow_triggers(&Home::bare(draft.path().into(), home.user.clone()), &label.home, &home.path)?;
    for keys in folder::entries(&home.path)
        .filter(|path| path.file_name().is_some_and(|name| super::backup::holds_keys(&name.to_string_lossy())))
    {
        folder::copy(&keys, &draft.path().join(keys.file_name().unwrap_or_default())).at(&keys)?;
    }
    sync_all_at(draft.path()).at(beside)?;
    check_empty()?;
    folder::swap(draft.path(), &home.path)
        .and_then(|()| File::open(beside)?.sync_all())
        .at(&home.path)
        .map_err(cure)?;
    Ok((label, audit))
}

/// A trigger is known by its path, and must not start from nothing because its home has moved.
fn follow_triggers(draft: &Home, old: &Path, new: &Path) -> Result<()> {
    for book in folder::entries(&draft.path.join("triggers")).collect::<Vec<_>>() {
        let Some(id) = book.file_name().and_then(|name| name.to_str()?.strip_suffix(".jsonl")) else { continue };
        if let Some(inner) =
            Memory::read(draft, id).ok().and_then(|memory| Some(memory.file.strip_prefix(old).ok()?.to_owned()))
        {
            fs::rename(&book, draft.trigger_journal(&id_of(&new.join(inner)))).at(&book)?;
        }
    }
    Ok(())
}
