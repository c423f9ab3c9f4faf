//! The skills of one folder, through a catalogue in the home that spares a task from opening each.
//!
//! Opening the index takes longer than the rest of a start. So the skills for a prompt are chosen
//! from the catalogue itself, unless there are vectors to go by.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};

use rustix::fs::AtFlags;

use super::index::{Entry, Shelf};
use super::search::{Effort, Search};
use super::skills::{FILE, Skill};
use super::words;
use crate::error::{At, Result};
use crate::folder::{Folder, MayRead, for_each_entry, resolve};

/// In a hurry, more skills than this are checked for edits beside the task, for the next one's sake.
const MOST_CHECKED: usize = 256;

pub struct Rack {
    pub folder: PathBuf,
    /// A line with the stamps of the folder and of all its skills; a line of words for each skill; a zero byte;
    /// and a line for each with its stamp, folder, name and description. A broken one has no name.
    catalogue: String,
}

/// A skill as the catalogue has it.
#[derive(Clone)]
pub struct Card {
    pub dir: PathBuf,
    pub name: String,
    pub description: String,
}

fn stamp(folder: &Folder, path: &str) -> Option<u64> {
    let (found, mut hasher) =
        (rustix::fs::statat(folder, path, AtFlags::empty()).ok()?, std::hash::DefaultHasher::new());
    (path, found.st_ino, found.st_size, found.st_ctime, found.st_ctime_nsec).hash(&mut hasher);
    Some(hasher.finish())
}

/// The folder of each skill with its stamp, and the catalogue's first line.
pub fn scan(folder: &Folder) -> (Vec<(String, u64)>, String) {
    let (mut found, own) = (Vec::new(), stamp(folder, ".").unwrap_or_default());
    for_each_entry(folder, |name, _| {
        let name = name.to_str().filter(|name| !name.starts_with('.') && !name.contains(char::is_control));
        found.extend(name.and_then(|name| Some((name.to_owned(), stamp(folder, &format!("{name}/{FILE}"))?))));
    });
    let all = found.iter().fold(0u64, |all, (_, stamp)| all.wrapping_add(*stamp));
    let head = format!("{own} {} {all}\n", found.len());
    (found, head)
}

impl Rack {
    /// The workspace's comes first, and wins where a name is in both.
    pub fn folders(workspace: &Path, of_home: PathBuf) -> [PathBuf; 2] {
        [workspace.join(".agents/skills"), of_home]
    }

    /// Tells the search what is wrong with the skills that have changed.
    pub fn open(search: &Search, folder: PathBuf, may_read: MayRead) -> Result<Option<Self>> {
        let Ok(handle) = Folder::open(&resolve(&folder).path) else { return Ok(None) };
        let mut hasher = std::hash::DefaultHasher::new();
        folder.hash(&mut hasher);
        let file = search.home.path.join(format!("catalogues/{:016x}", hasher.finish()));
        let mut rack = Self { catalogue: std::fs::read_to_string(&file).unwrap_or_default(), folder };
        let had = rack.catalogue.split_inclusive('\n').next().unwrap_or_default().to_owned();
        let mut numbers = had.split(' ').map(str::parse::<u64>);
        let is_large = numbers.next().and_then(Result::ok) == stamp(&handle, ".")
            && numbers.next().and_then(Result::ok) > Some(MOST_CHECKED as u64);
        if is_large && search.effort == Effort::Quick {
            drop(
                std::thread::Builder::new().spawn(move || (scan(&handle).1 != had).then(|| std::fs::remove_file(file))),
            );
            return Ok(Some(rack));
        }
        let (found, head) = scan(&handle);
        if head != had && !found.is_empty() {
            rack.catalogue = head + &rack.compile(search, &found, may_read);
            let catalogues = Folder::open(&search.home.folder("catalogues")?).at(&file)?;
            catalogues.replace(file.file_name().unwrap_or_default(), rack.catalogue.as_bytes(), None).at(&file)?;
        }
        Ok((!found.is_empty()).then_some(rack))
    }

    fn rows(&self) -> impl Iterator<Item = &str> {
        self.catalogue.split_once('\0').unwrap_or_default().1.lines()
    }

    fn compile(&self, search: &Search, found: &[(String, u64)], may_read: MayRead) -> String {
        let known: HashMap<u64, &str> =
            self.rows().filter_map(|row| Some((row.split_once('\t')?.0.parse().ok()?, row))).collect();
        let read = |dir: &str, stamp: &u64| {
            let skill = Skill::load(&self.folder.join(dir), may_read);
            let skill =
                skill.map_err(|error| search.problems.borrow_mut().push(format!("a skill is skipped: {error}")));
            let (name, description) = skill
                .ok()
                .filter(|skill| !skill.manual)
                .map(|skill| (skill.name, skill.description))
                .unwrap_or_default();
            format!("{stamp}\t{dir}\t{name}\t{description}")
        };
        let rows: Vec<_> = found
            .iter()
            .map(|(dir, stamp)| known.get(stamp).map_or_else(|| read(dir, stamp), |row| row.to_string()))
            .collect();
        let words = |row: &String| {
            format!(
                " {} \n",
                row.splitn(3, '\t')
                    .last()
                    .unwrap_or_default()
                    .to_lowercase()
                    .replace(|c: char| !c.is_alphanumeric(), " ")
            )
        };
        format!("{}\0{}", rows.iter().map(words).collect::<String>(), rows.join("\n"))
    }

    fn card(&self, row: &str) -> Option<Card> {
        let [_, dir, name, description] = row.splitn(4, '\t').collect::<Vec<_>>()[..] else { return None };
        (!name.is_empty()).then(|| Card {
            dir: self.folder.join(dir),
            name: name.into(),
            description: description.into(),
        })
    }

    pub fn named(&self, name: &str) -> Option<Card> {
        self.rows().filter(|row| row.split('\t').nth(2) == Some(name)).find_map(|row| self.card(row))
    }

    /// Each term counts by how few skills have it.
    fn by_words(&self, terms: &[String], most: usize) -> Vec<(f64, Card)> {
        let words = self
            .catalogue
            .split_once('\0')
            .and_then(|(words, _)| words.split_once('\n'))
            .unwrap_or_default()
            .1
            .as_bytes();
        let ends: Vec<_> = memchr::memchr_iter(b'\n', words).collect();
        let mut scores = vec![0.0; ends.len()];
        for term in terms {
            let mut having: Vec<_> = memchr::memmem::find_iter(words, &words::rough_stem(term))
                .map(|at| ends.partition_point(|end| *end < at))
                .collect();
            having.dedup();
            let weight = if having.len() > (ends.len() / 2).max(10) {
                0.0
            } else {
                (1.0 + ends.len() as f64 / having.len() as f64).ln()
            };
            having.into_iter().for_each(|skill| scores[skill] += weight);
        }
        let mut best: Vec<_> = scores.into_iter().zip(self.rows()).filter(|(score, _)| *score > 0.0).collect();
        best.sort_by(|a, b| b.0.total_cmp(&a.0));
        best.into_iter().filter_map(|(score, row)| Some((score, self.card(row)?))).take(most).collect()
    }

    /// Brings the index in line with the catalogue.
    fn shelf(&self, search: &Search) -> Result<Shelf> {
        let (index, name) = (search.index()?, format!("skills {}", self.folder.display()));
        let stamp = self.catalogue.lines().next().unwrap_or_default();
        if let Some((shelf, _)) = index.shelf(&name)?.filter(|(_, had)| had == stamp) {
            return Ok(shelf);
        }
        index.write(|index| {
            let shelf = index.stamp_shelf(&name, stamp)?;
            let mut gone = index.stamps(shelf)?;
            for (row, Card { name, description, .. }) in self.rows().filter_map(|row| Some((row, self.card(row)?))) {
                let stamp = row.split('\t').next().unwrap_or_default();
                if gone.remove(&name).as_deref() != Some(stamp) {
                    index.put(
                        shelf,
                        &name.clone(),
                        stamp,
                        &[Entry { title: name, text: description, ..Entry::default() }],
                    )?;
                }
            }
            gone.keys().try_for_each(|name| index.remove(shelf, name)).map(|()| shelf)
        })
    }
}

/// The skills that bear on the question, the best first.
pub async fn find(search: &Search<'_>, racks: &[Rack], most: usize, may_read: MayRead<'_>) -> Result<Vec<Card>> {
    let mut found: Vec<(f64, Card)> =
        if racks.is_empty() || (search.effort == Effort::Quick && search.home.config.embedding_model.is_none()) {
            racks.iter().flat_map(|rack| rack.by_words(&words::terms(search.question), 2 * most)).collect()
        } else {
            let shelves = racks.iter().map(|rack| rack.shelf(search)).collect::<Result<Vec<_>>>()?;
            let card = |hit: super::index::Hit| {
                Some((hit.score, racks[shelves.iter().position(|shelf| *shelf == hit.shelf)?].named(&hit.entry.title)?))
            };
            search.find(&shelves, 2 * most).await?.into_iter().filter_map(card).collect()
        };
    found.sort_by(|a, b| b.0.total_cmp(&a.0));
    let enough = found.first().map_or(0.0, |(best, _)| best / 4.0);
    let is_hidden = |card: &Card| {
        racks.iter().take_while(|rack| !card.dir.starts_with(&rack.folder)).any(|rack| rack.named(&card.name).is_some())
    };
    // The catalogue may be from a task that could read more than this one.
    let is_open = |card: &Card| {
        let file = card.dir.join(FILE);
        card.dir.starts_with(&search.home.path)
            || Some(resolve(&file).path).is_some_and(|real| real == file || may_read(&real))
    };
    found.retain(|(score, card)| *score >= enough && !is_hidden(card) && is_open(card));
    let named = |name: &str| racks.iter().find_map(|rack| rack.named(name)).filter(is_open);
    Ok(super::links::rank(search.home, found, named).into_iter().take(most).collect())
}
