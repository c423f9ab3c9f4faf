//! A home as one `.tar.gz`.
//!
//! Journals only grow. So the lengths that they have at one moment, while the home's journal is locked and no task can
//! start or end, are a state that the home has really been in.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use flate2::write::GzEncoder;
use serde::{Deserialize, Serialize};

use crate::error::{At, Error, Result};
use crate::evolve::log::Log;
use crate::folder::{self, Folder, absolute, entries, open_file, without_dots};
use crate::home::Home;
use crate::journal::Writer;
use crate::journal::audit::Audit;
use crate::store::Store;
use crate::task::dir;
use crate::text::optional;

/// The archive's first entry.
pub const LABEL: &str = "eva-backup.json";
/// Keys, and what can be built again or means something only to running processes.
const LEFT_OUT: &str = "catalogues backups undone reflect.log upgrade.json gc index.lock search.lock evolve.lock format.lock upgrade.lock cluster.lock";

#[derive(Serialize, Deserialize)]
pub struct Label {
    pub format: u32,
    pub version: String,
    pub time: String,
    pub home: PathBuf,
}

/// `env`, and the copies that people and editors make of it.
pub(super) fn holds_keys(name: &str) -> bool {
    name.trim_start_matches(['.', '#']).strip_prefix("env").is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
}

/// `inner` starts at the home.
pub(super) fn is_left_out(inner: &Path) -> bool {
    let name = inner.iter().next().unwrap_or_default().to_string_lossy();
    let is_cache = ["index.db", "search.db", ".eva-"].iter().any(|start| name.starts_with(start));
    is_cache || holds_keys(&name) || LEFT_OUT.split(' ').any(|own| own == name)
}

/// The file appears only once it is whole and has been read back. Gives the audit of what it has.
pub fn write(home: &Home, file: &Path) -> Result<Audit> {
    let file = absolute(file).input_at(file)?;
    let folder = file.parent().filter(|folder| !folder.starts_with(&home.path) || *folder == home.path.join("backups"));
    let folder = folder.ok_or("lies in the home that it would be a backup of").input_at(&file)?;
    if file.exists()
        && super::restore::open(&file).is_err()
        && file.metadata().is_ok_and(|found| found.len() > 0 || !found.is_file())
    {
        return Err(Error::usage(format!("{} exists, and is no backup", file.display())).hint("name another file"));
    }
    let draft = tempfile::Builder::new().prefix(".eva-backup-").tempfile_in(folder).input_at(folder)?;
    pack(home, draft.as_file()).map_err(|error| Error::fault(format!("no backup was made: {error}")))?;
    let check = folder::private(folder, ".eva-check-")?;
    let audit = super::restore::unpack(draft.path(), check.path(), &home.user, |path| {
        path.extension().is_some_and(|ending| ending == "jsonl")
    })?
    .1;
    draft.as_file().sync_all().at(&file)?;
    draft.persist(&file).at(&file)?;
    Ok(audit)
}

/// The length of each journal. A trigger's may be replaced, so it is opened now.
fn cut(home: &Home) -> Result<HashMap<PathBuf, (u64, Option<File>)>> {
    let _standstill = Writer::open(&home.journal())?;
    let tasks = entries(&home.path.join("journal"))
        .filter_map(|path| Some((path.clone(), (path.metadata().ok()?.len(), None))));
    let books = crate::folder::with_extension(&home.path.join("triggers"), "jsonl");
    let books: Vec<_> = books.collect();
    crate::task::launch::allow_open_files(books.len() as u64);
    let open = |path: PathBuf| {
        File::open(&path).and_then(|file| Ok((file.metadata()?.len(), Some(file)))).at(&path).map(|found| (path, found))
    };
    tasks.map(Ok).chain(books.into_iter().map(open)).collect()
}

fn pack(home: &Home, to: &File) -> Result<()> {
    // These keep activations and `eva gc` away.
    let _locks = (Log::open(home)?, Store::open(home)?);
    let mut lengths = cut(home)?;
    let mut archive = tar::Builder::new(GzEncoder::new(io::BufWriter::new(to), flate2::Compression::fast()));
    let label = Label {
        format: home.format,
        version: env!("CARGO_PKG_VERSION").into(),
        time: crate::units::now(),
        home: home.path.clone(),
    };
    let (label, mut header) = (serde_json::to_vec(&label).at(LABEL)?, tar::Header::new_gnu());
    header.set_size(label.len() as u64);
    header.set_mode(0o600);
    archive.append_data(&mut header, LABEL, &label[..]).at(LABEL)?;
    let known: std::collections::HashSet<_> = lengths.keys().cloned().collect();
    let is_wanted = |entry: &walkdir::DirEntry, inner: &Path| {
        let claimed = || dir::claimed_id(&Folder::open(entry.path()).ok()?).filter(|id| crate::units::is_id(id));
        let is_later =
            || claimed().is_some_and(|id| !known.contains(&home.task_journal(&id)) && home.task_journal(&id).exists());
        let is_new_journal = matches!(inner.parent().and_then(Path::to_str), Some("journal" | "triggers"))
            && entry.file_type().is_file()
            && !known.contains(&home.path.join(inner));
        !(is_new_journal || (inner.starts_with("tasks") && entry.file_type().is_dir() && is_later()))
    };
    for name in
        entries(&home.path).filter_map(|path| path.file_name().map(PathBuf::from)).filter(|name| !is_left_out(name))
    {
        // A part that its owner keeps elsewhere is still the home's.
        let top = home
            .path
            .join(&name)
            .canonicalize()
            .ok()
            .filter(|real| !real.starts_with(&home.path))
            .unwrap_or(home.path.join(&name));
        let inner = |path: &Path| name.iter().chain(path.strip_prefix(&top).unwrap_or(path)).collect::<PathBuf>();
        for entry in walkdir::WalkDir::new(&top)
            .follow_root_links(false)
            .into_iter()
            .filter_entry(|entry| is_wanted(entry, &inner(entry.path())))
        {
            let path = match entry {
                Err(error) if error.io_error().is_some_and(|cause| cause.kind() == io::ErrorKind::NotFound) => continue,
                entry => entry.at(&home.path)?.into_path(),
            };
            add(&mut archive, home, [&path, &inner(&path)], lengths.remove(&home.path.join(inner(&path)))).at(&path)?;
        }
    }
    archive.into_inner().and_then(GzEncoder::finish).and_then(|mut buffer| buffer.flush()).at("the backup")
}

/// What a running task removes meanwhile is passed over, and a file that it shortens is filled up with zeros.
fn add(
    archive: &mut tar::Builder<impl Write>,
    home: &Home,
    [path, inner]: [&Path; 2],
    cut: Option<(u64, Option<File>)>,
) -> io::Result<()> {
    let Some(found) = optional(path.symlink_metadata())? else { return Ok(()) };
    let mut header = tar::Header::new_gnu();
    header.set_metadata(&found);
    if found.is_dir() {
        return archive.append_data(&mut header, inner, io::empty());
    } else if found.is_symlink() {
        let Some(target) = optional(path.read_link())? else { return Ok(()) };
        return archive.append_link(
            &mut header,
            inner,
            if path.starts_with(&home.path) {
                portable(home, path, target)
            } else {
                without_dots(&path.with_file_name("").join(target))
            },
        );
    } else if !found.is_file() {
        return Ok(());
    }
    let (length, file) = cut.unzip();
    let Some(file) = file.flatten().map_or_else(|| optional(open_file(path)), |file| Ok(Some(file)))? else {
        return Ok(());
    };
    let length = length.unwrap_or(file.metadata()?.len());
    header.set_size(length);
    archive.append_data(&mut header, inner, file.chain(io::repeat(0)).take(length))
}

/// A link's target such that it means the same in a home at another path.
fn portable(home: &Home, link: &Path, target: PathBuf) -> PathBuf {
    let folder = link.parent().unwrap_or(link);
    let whole = without_dots(&folder.join(&target));
    match whole.strip_prefix(&home.path) {
        Ok(_) if target.is_relative() => target,
        Ok(inner) => folder.iter().skip(home.path.iter().count()).map(|_| Path::new("..")).chain([inner]).collect(),
        Err(_) => whole,
    }
}
