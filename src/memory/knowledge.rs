//! Documents and code that a person has had indexed. Each file or folder that was named is a shelf.

use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, mpsc};
use std::time::{Duration, Instant};

use super::index::{Entry, Hit, Shelf};
use super::log::{self, Change};
use super::search::{Effort, Search};
use super::split;
use crate::error::Result;
use crate::folder::{MayRead, open_file};
use crate::home::shapes::mask_private_keys;
use crate::walk::{self, IGNORE_FILE};
use crate::{convert, text};

const PREFIX: &str = "knowledge ";
const MOST_FILE_BYTES: u64 = 16 << 20;
/// In a hurry, larger shelves are not looked over; only the files of their hits are.
const MOST_LOOKED_OVER: usize = 1500;
const MOST_HURRIED_BYTES: u64 = 256 << 10;
const HURRY: Duration = Duration::from_millis(100);
/// Other writers get their turn after each so many bytes.
const TRANSACTION_BYTES: usize = 8 << 20;
/// What tools make, which not every project ignores.
const MADE: [&str; 3] = ["node_modules", "__pycache__", "site-packages"];
const MARKS_OF_MADE: [&str; 3] = ["pyvenv.cfg", "CACHEDIR.TAG", "status.json"];

pub(super) fn shelf_name(root: &Path) -> String {
    format!("{PREFIX}{}", root.display())
}

/// What would show a change to a file, or to the entries of a folder.
fn stamp(path: &Path) -> Option<String> {
    let found = rustix::fs::lstat(path).ok()?;
    Some(format!("{} {} {}.{}", found.st_ino, found.st_size, found.st_ctime, found.st_ctime_nsec))
}

/// Says whether that was news.
pub fn set(search: &Search, root: &Path, indexed: bool) -> Result<bool> {
    log::write(search.home, search.index()?, |pen| match pen.index.shelf(&shelf_name(root))?.is_some() == indexed {
        true => Ok(false),
        false => pen.record(Change::Knowledge { path: root.into(), indexed }).map(|()| true),
    })
}

pub fn roots(search: &Search) -> Result<Vec<(Shelf, PathBuf)>> {
    log::follow(search.home, search.index()?)?;
    Ok(search
        .index()?
        .shelves_from(PREFIX)?
        .into_iter()
        .map(|(shelf, name)| (shelf, name[PREFIX.len()..].into()))
        .collect())
}

/// The passages that best answer the question, from files that `may_read` accepts, as those are now.
pub async fn find(
    search: &Search<'_>,
    most: usize,
    wanted: impl Fn(&Path) -> bool,
    may_read: MayRead<'_>,
) -> Result<Vec<Hit>> {
    let mut roots = roots(search)?;
    roots.retain(|(_, root)| wanted(root));
    for (shelf, root) in &roots {
        refresh(search, *shelf, root).await?;
    }
    let (shelves, index): (Vec<_>, _) = (roots.iter().map(|(shelf, _)| *shelf).collect(), search.index()?);
    let is_fresh =
        |hit: &Hit| Result::<_>::Ok(index.stamp(hit.shelf, &hit.entry.source)? == stamp(hit.entry.source.as_ref()));
    // In a hurry a shelf may not have been looked over, and a new rule may have ruled a file out.
    let may_be_ignored = |hit: &Hit| {
        let Some((_, root)) = roots.iter().find(|(shelf, _)| *shelf == hit.shelf && search.effort == Effort::Quick)
        else {
            return false;
        };
        let inner = Path::new(&hit.entry.source).ancestors().skip(1).take_while(|folder| folder.starts_with(root));
        inner.map(|folder| folder.join(IGNORE_FILE)).chain(walk::outer_rules(root)).any(|rules| {
            let known = index.stamp(hit.shelf, &rules.to_string_lossy()).unwrap_or_default();
            root.is_dir() && stamp(&rules).is_some_and(|now| known != Some(now))
        })
    };
    let (mut found, mut asked) = (Vec::<Hit>::new(), 8 * most);
    for is_last in [false, false, true] {
        // Some may be closed to this reader, or be on two shelves.
        let hits = search.find(&shelves, asked).await?;
        let (there_are_more, mut stale) = (hits.len() == asked, Vec::new());
        found.clear();
        for hit in hits.into_iter().filter(|hit| may_read(hit.entry.source.as_ref())) {
            match found.iter().any(|had| (&had.entry.source, &had.entry.text) == (&hit.entry.source, &hit.entry.text)) {
                _ if found.len() == most => break,
                true => {}
                false if may_be_ignored(&hit) => {}
                false if is_fresh(&hit)? => found.push(hit),
                false => stale.push((hit.shelf, hit.entry.source)),
            }
        }
        let is_short = found.len() < most && there_are_more;
        if (stale.is_empty() && !is_short) || is_last {
            break;
        }
        asked *= if is_short { 8 } else { 1 };
        for (shelf, path) in stale.into_iter().take(2 * most) {
            update(search, shelf, vec![path]).await?;
        }
    }
    Ok(found)
}

/// Brings a shelf in line with the disk, by what has changed.
pub async fn refresh(search: &Search<'_>, shelf: Shelf, root: &Path) -> Result<()> {
    let index = search.index()?;
    if search.effort == Effort::Quick && (index.has_more_sources(shelf, MOST_LOOKED_OVER)? || index.is_busy()) {
        return Ok(());
    }
    let (mut changed, mut empty) = (Vec::new(), true);
    index.each_stamp(shelf, |path, had| {
        empty = false;
        changed.extend((stamp(path.as_ref()).unwrap_or_default() != had).then(|| path.to_owned()));
    })?;
    // A folder's stamp is saved after its files, so an update that was cut short leaves it changed.
    if empty || !is_listed(search, shelf, root)? || changed.iter().any(|path| shapes_the_list(path)) {
        let (mut known, mut folders): (HashMap<_, _>, _) = (index.stamps(shelf)?, Vec::new());
        changed.clear();
        for path in sources(search, root) {
            let now = stamp(path.as_ref()).unwrap_or_default();
            match known.remove(&path).as_ref() == Some(&now) {
                true => {}
                false if shapes_the_list(&path) => folders.push((path, now)),
                false => changed.push(path),
            }
        }
        if !known.is_empty() {
            index.write(|index| known.keys().try_for_each(|gone| index.remove(shelf, gone)))?;
        }
        if update(search, shelf, changed).await? && !folders.is_empty() {
            index.write(|index| folders.iter().try_for_each(|(folder, stamp)| index.put(shelf, folder, stamp, &[])))?;
        }
        return Ok(());
    }
    update(search, shelf, changed).await.map(drop)
}

fn shapes_the_list(path: &str) -> bool {
    path.ends_with('/') || walk::holds_rules(path)
}

fn is_listed(search: &Search, shelf: Shelf, root: &Path) -> Result<bool> {
    Ok(!root.is_dir() || search.index()?.stamp(shelf, &format!("{}/", root.display()))?.is_some())
}

/// The files to index, and those whose change may bring others: the ignore files, and the folders with a `/` at the end.
fn sources<'a>(search: &'a Search, root: &'a Path) -> impl Iterator<Item = String> + 'a {
    let wanted = |entry: &walkdir::DirEntry| match (entry.file_name().to_str(), entry.file_type()) {
        (Some(name), kind) if kind.is_file() => {
            name == IGNORE_FILE || (!name.starts_with('.') && split::is_known(name))
        }
        (Some(name), kind) if kind.is_dir() && !name.starts_with('.') && !MADE.contains(&name) => {
            let is_made = |mark: &&str| {
                entry.path().join(mark).exists() && (*mark != "status.json" || entry.path().join("input.txt").exists())
            };
            entry.path() != search.home.path && !MARKS_OF_MADE.iter().any(is_made)
        }
        (None, _) => {
            search.problems.borrow_mut().push(format!("{} is left out: its name is not UTF-8", entry.path().display()));
            false
        }
        _ => false,
    };
    let outer = walk::outer_rules(root).into_iter().filter(|_| root.is_dir());
    walk::unignored(root, wanted)
        .map(|entry| format!("{}{}", entry.path().display(), if entry.file_type().is_dir() { "/" } else { "" }))
        .chain(outer.map(|file| file.display().to_string()))
}

fn read(path: &str) -> io::Result<Vec<u8>> {
    text::read_bytes(open_file(path.as_ref())?, if is_pdf(path) { convert::LIMIT } else { MOST_FILE_BYTES })
}

fn is_pdf(path: &str) -> bool {
    Path::new(path).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("pdf"))
}

/// A file with its stamp from before it was read, and its passages.
type Split = (String, Option<String>, Result<Vec<Entry>, String>);

fn split(path: String, stamp: Option<String>, text: Result<String, String>) -> Split {
    let passages =
        text.map(|text| split::passages(path.rsplit('/').next().unwrap_or_default(), &mask_private_keys(&text)));
    (path, stamp, passages)
}

/// Indexes these files anew, and says whether there was time for all.
async fn update(search: &Search<'_>, shelf: Shelf, mut paths: Vec<String>) -> Result<bool> {
    let (began, hurried, count) = (Instant::now(), search.effort == Effort::Quick, paths.len());
    if hurried && count > 0 {
        let is_free = !search.index()?.is_busy();
        let is_large = |path: &String| Path::new(path).metadata().is_ok_and(|found| found.len() > MOST_HURRIED_BYTES);
        paths.retain(|path| is_free && !is_pdf(path) && !is_large(path));
    }
    let mut whole = paths.len() == count;
    let (pdfs, texts): (Vec<_>, Vec<_>) = paths.into_iter().partition(|path| is_pdf(path));
    let in_time = || !hurried || began.elapsed() < HURRY;
    // Threads read and parse while this one writes.
    let threads = texts.len().min(std::thread::available_parallelism().map_or(1, Into::into));
    let (waiting, (sender, ready)) = (Mutex::new(texts.into_iter()), mpsc::sync_channel(64));
    std::thread::scope(|scope| {
        for sender in std::iter::repeat_n(sender, threads) {
            let next = || waiting.lock().ok()?.next();
            scope.spawn(move || {
                while let Some(path) = in_time().then(next).flatten() {
                    let (stamp, text) =
                        (stamp(path.as_ref()), read(&path).and_then(|bytes| text::read(&bytes[..], MOST_FILE_BYTES)));
                    if sender.send(split(path, stamp, text.map_err(|error| error.to_string()))).is_err() {
                        return;
                    }
                }
            });
        }
        save(search, shelf, ready.into_iter())
    })?;
    whole &= waiting.into_inner().is_ok_and(|left| left.len() == 0);
    for path in pdfs {
        let stamp = stamp(path.as_ref());
        let text = async { convert::apart("pdf-pages", read(&path).map_err(|error| error.to_string())?).await }.await;
        let text = text.and_then(|text| {
            if text.trim().is_empty() { Err("it has no text; it may be a scan".into()) } else { Ok(text) }
        });
        save(search, shelf, [split(path, stamp, text)].into_iter())?;
    }
    Ok(whole)
}

fn save(search: &Search, shelf: Shelf, files: impl Iterator<Item = Split>) -> Result<()> {
    let mut files = files.peekable();
    while files.peek().is_some() {
        search.index()?.write(|index| {
            let mut bytes = 0;
            while let Some((path, stamp, passages)) = files.next_if(|_| bytes < TRANSACTION_BYTES) {
                let Some(stamp) = stamp else {
                    index.remove(shelf, &path)?;
                    continue;
                };
                let passages = passages
                    .map_err(|error| search.problems.borrow_mut().push(format!("{path} is left out: {error}")))
                    .unwrap_or_default();
                bytes += passages.iter().map(|passage| passage.text.len()).sum::<usize>();
                index.put(shelf, &path, &stamp, &passages)?;
            }
            Ok(())
        })?;
    }
    Ok(())
}
