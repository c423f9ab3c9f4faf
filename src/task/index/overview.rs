//! The tasks that a person wants to see first, found without reading the others.

use std::collections::{BTreeMap, BTreeSet};

use rusqlite::params;

use super::fold::open;
use super::{OPEN, Row};
use crate::error::{At, Result};
use crate::home::Home;

const ROOTS: i64 = 100;
/// The latest children of a task that is open, and of one that is unfolded.
const CHILDREN: [i64; 2] = [8, 1000];

/// A task as it last changed state.
pub struct Known {
    pub row: Row,
    pub time: String,
    pub about: String,
    pub parent: Option<String>,
    pub trigger: Option<String>,
}

/// Every task that runs or waits, the latest roots, and the latest children of those that are open or `unfolded`.
pub fn overview(home: &Home, unfolded: &BTreeSet<String>) -> Result<BTreeMap<String, Known>> {
    let (database, mut found) = (open(home)?, BTreeMap::new());
    let mut add = |condition: &str, values: &[&dyn rusqlite::ToSql]| -> Result<Vec<String>> {
        let about = "coalesce((SELECT json ->> 'about' FROM feedback WHERE task = id), '')";
        let row = "(SELECT json FROM listing WHERE listing.id = tasks.id)";
        let mut query = database
            .connection
            .prepare_cached(&format!("SELECT id, {row}, time, {about}, parent, trigger FROM tasks {condition}"))?;
        let keep = |row: rusqlite::Result<(String, String, _, _, _, _)>| {
            let (id, json, time, about, parent, trigger) = row?;
            found.insert(
                id.clone(),
                Known { row: serde_json::from_str(&json).at("index.db")?, time, about, parent, trigger },
            );
            Ok(id)
        };
        query.query_map(values, |row| row.try_into())?.map(keep).collect()
    };
    let children = "WHERE parent IS ? AND backstage = 0 ORDER BY id DESC LIMIT ?";
    add(children, params![None::<String>, ROOTS])?;
    for id in add(&format!("{OPEN} AND NOT backstage"), params![])?.iter().chain(unfolded) {
        add(children, params![id, CHILDREN[usize::from(unfolded.contains(id))]])?;
    }
    Ok(found)
}
