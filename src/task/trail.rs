//! Reads the journals of a tree in step, also while they grow.

use std::collections::{BTreeMap, BTreeSet};

use super::event::{Event, Record};
use crate::error::Result;
use crate::home::Home;
use crate::journal::{Position, Reader};

/// Whose record it is.
#[derive(Default, Clone)]
pub struct Author {
    pub id: String,
    pub root: String,
    /// Beneath the root, whose own is empty.
    pub name: String,
}

#[derive(Default)]
struct Place {
    author: Author,
    position: Position,
    /// Its children that have not ended.
    open: BTreeSet<String>,
}

pub struct Trail<'a> {
    home: &'a Home,
    with_children: bool,
    places: BTreeMap<String, Place>,
}

impl<'a> Trail<'a> {
    pub fn new(home: &'a Home, with_children: bool) -> Self {
        Self { home, with_children, places: BTreeMap::new() }
    }

    /// Gives each record that is new since the last call. A child's come before its parent hears of its end.
    pub fn read(&mut self, id: &str, take: &mut dyn FnMut(&Author, Record)) -> Result<()> {
        let (mut place, mut reader) =
            (self.places.remove(id).unwrap_or_default(), Reader::open(&self.home.task_journal(id))?);
        reader.skip_to(place.position)?;
        while let Some(record) = reader.next::<Record>()? {
            match &record.event {
                Event::Created(origin) => {
                    place.author = Author { id: id.into(), root: origin.root().into(), name: origin.name() }
                }
                Event::ChildStarted { id, .. } if self.with_children => drop(place.open.insert(id.clone())),
                Event::ChildEnded { status, .. } if place.open.remove(&status.id) => self.read(&status.id, take)?,
                _ => {}
            }
            take(&place.author, record);
        }
        place.open.iter().try_for_each(|child| self.read(child, take))?;
        self.places.insert(id.into(), Place { position: reader.position, ..place });
        Ok(())
    }
}
