//! Checks every journal against the heads that the home's journal records.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::de::{DeserializeOwned, IgnoredAny};
use serde::{Deserialize, Serialize};

use super::Reader;
use crate::error::{At, Result};
use crate::home::Home;
use crate::units::is_id;

#[derive(Debug, Default, Serialize)]
pub struct Audit {
    /// The hash of the home journal's last record.
    pub head: String,
    pub tasks: usize,
    pub problems: Vec<String>,
}

/// The part of a home record that vouches for a task's journal.
#[derive(Deserialize)]
struct Anchor {
    task: Option<String>,
    head: Option<String>,
    event: Pruning,
}

#[derive(Deserialize)]
struct Pruning {
    topic: String,
    payload: Box<serde_json::value::RawValue>,
}

#[derive(Deserialize)]
struct Pruned {
    tasks: Vec<String>,
}

/// `earlier_head`, from an audit before, must still be part of the home's journal.
pub fn verify(home: &Home, mut earlier_head: Option<&str>) -> Result<Audit> {
    let (mut audit, mut heads) = (Audit::default(), BTreeMap::<String, Option<String>>::new());
    let mut read_home = || -> Result<()> {
        let mut reader = Reader::open(&home.journal())?;
        while let Some(anchor) = reader.next::<Anchor>()? {
            if let Some(task) = anchor.task {
                let head = heads.entry(task).or_default();
                *head = anchor.head.or(head.take());
            }
            if anchor.event.topic == "/task/pruned" {
                let Pruned { tasks } = serde_json::from_str(anchor.event.payload.get()).at(home.journal())?;
                tasks.iter().for_each(|task| drop(heads.remove(task)));
            }
            earlier_head.take_if(|head| head.eq_ignore_ascii_case(&reader.position.hash));
        }
        earlier_head.take_if(|head| head.eq_ignore_ascii_case(&reader.position.hash));
        audit.head = reader.position.hash;
        Ok(())
    };
    if let Some(Err(error)) = home.journal().exists().then(&mut read_home) {
        audit.problems.push(error.to_string());
    }
    audit.problems.extend(earlier_head.map(|head| format!("the home's journal has no record with the hash {head}")));
    let folder = home.folder("journal")?;
    for entry in folder.read_dir().at(&folder)? {
        let path = entry.at(&folder)?.path();
        let id = path.file_stem().and_then(|stem| stem.to_str()).filter(|id| is_id(id) && !heads.contains_key(*id));
        if let Some(id) = id.filter(|id| is_unannounced(home, id)) {
            audit.problems.push(format!("task {id} is missing from the home's journal"));
        }
    }
    let books = crate::folder::with_extension(&home.path.join("triggers"), "jsonl");
    let books =
        books.chain([home.memory_journal(), home.evolve_journal()].into_iter().filter(|journal| journal.exists()));
    audit.problems.extend(books.filter_map(|path| Some(verify_task(&path, None).err()?.to_string())));
    audit.tasks = heads.len();
    let failures = heads.into_iter().filter_map(|(id, head)| verify_task(&home.task_journal(&id), head).err());
    audit.problems.extend(failures.map(|error| error.to_string()));
    Ok(audit)
}

fn verify_task(path: &Path, mut head: Option<String>) -> Result<()> {
    let mut reader = Reader::open(path)?;
    while reader.next::<IgnoredAny>()?.is_some() {
        head.take_if(|head| *head == reader.position.hash);
    }
    head.map_or(Ok(()), |_| Err("ends before the head that the home's journal records for it").at(path))
}

/// A task is announced before its second record. The home's journal is read again, because the
/// task may have started during this audit.
fn is_unannounced(home: &Home, id: &str) -> bool {
    fn records<T: DeserializeOwned>(path: PathBuf) -> impl Iterator<Item = T> {
        let mut reader = Reader::open(&path).ok();
        std::iter::from_fn(move || reader.as_mut()?.next().ok()?)
    }
    records::<IgnoredAny>(home.task_journal(id)).nth(1).is_some()
        && !records::<Anchor>(home.journal()).any(|anchor| anchor.task.as_deref() == Some(id))
}
