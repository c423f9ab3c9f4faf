//! The tasks of a project that are done, as something to search. They are indexed when somebody looks.

use std::path::Path;

use super::index::Entry;
use super::search::Search;
use crate::error::Result;
use crate::journal::{Position, Reader};
use crate::task::bulletin::{self, HomeEvent};
use crate::task::state::State;
use crate::task::status::Phase;
use crate::text;

/// The shelf whose stamp says how far the home's journal has been read.
const CURSOR: &str = "home.jsonl";

fn shelf_name(project: &Path) -> String {
    format!("tasks {}", project.display())
}

/// The best first, each as its journal has it now.
pub async fn find(search: &Search<'_>, project: &Path, most: usize) -> Result<Vec<State>> {
    if !search.home.journal().exists() {
        return Ok(Vec::new());
    }
    while catch_up(search)? {}
    let hits = search.find_on(&[shelf_name(project)], most).await?;
    Ok(hits
        .iter()
        .filter_map(|hit| State::of(search.home, &hit.entry.source).ok())
        .filter(|task| task.result.is_some())
        .collect())
}

/// Indexes some more of the root tasks, and says whether others may be left.
fn catch_up(search: &Search) -> Result<bool> {
    let (home, mut projects) = (search.home, std::collections::HashMap::new());
    search.index()?.write(|index| {
        let known: Position =
            index.shelf(CURSOR)?.and_then(|(_, stamp)| serde_json::from_str(&stamp).ok()).unwrap_or_default();
        let (mut reader, mut count) = (Reader::open(&home.journal())?, 0);
        reader.skip_to(known)?;
        while let Some(entry) = (count < 500).then(|| reader.next::<bulletin::Entry>()).transpose()?.flatten() {
            let is_done = matches!(&entry.event, HomeEvent::State { status, .. } if status.state == Phase::Done);
            let id = entry.task.as_ref().filter(|_| is_done && entry.parent.is_none() && !entry.is_backstage());
            let Some(State { origin, result: Some(result), .. }) = id.and_then(|id| State::of(home, id).ok()) else {
                continue;
            };
            let project =
                projects.entry(origin.workspace.clone()).or_insert_with(|| super::project_of(&origin.workspace, home));
            let entry = Entry {
                title: text::one_line(&origin.input, 1000),
                text: text::head(&result, 4000).into(),
                ..Entry::default()
            };
            index.put(index.shelf_or_new(&shelf_name(project))?, &origin.id, "", &[entry])?;
            count += 1;
        }
        index.stamp_shelf(CURSOR, &serde_json::json!(reader.position).to_string())?;
        Ok(count == 500)
    })
}
