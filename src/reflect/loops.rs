//! Tells a loop through files from files that just keep coming.
//!
//! A file that a task has written counts one hop more than that task. For `write` and `edit` its
//! journal says so. For a command it is a guess, from the time of the file's change. So late in a
//! chain, each file is held back until its task has been over for as long as it worked. A file that
//! comes meanwhile shows a writer outside, and the count starts anew; only a loop reaches the limit.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use crate::error::Result;
use crate::journal::{Position, Reader};
use crate::task::event::{Event, Record};

pub const MOST_HOPS: u32 = 12;
pub const SUSPECT_HOPS: u32 = 8;
/// A file with no more hops than this has nothing to do with the chain that is held back.
pub const INNOCENT_HOPS: u32 = 3;
const SHORTEST_HOLD: f64 = 0.5;
/// The clock of file times runs a tick behind, and a journal has whole milliseconds.
const LAG: f64 = 0.005;
/// A command under which files go on arriving for longer than this is only a bystander.
const BURST: f64 = 1.0;
const REMEMBERED: usize = 1000;

/// A run of a task, or a callback that makes calls.
pub struct Spell {
    pub hops: u32,
    pub began: f64,
    pub ended: Cell<Option<f64>>,
    /// The task's journal, and how far it has been read.
    journal: RefCell<Option<(PathBuf, Position)>>,
    calls: RefCell<Vec<Window>>,
}

/// A call that could write.
struct Window {
    began: f64,
    ended: Option<f64>,
    /// The one file that it writes, if that is known.
    name: Option<PathBuf>,
    first_arrival: Option<f64>,
}

impl Spell {
    pub fn follow(&self, journal: PathBuf) {
        self.journal.replace(Some((journal, Position::default())));
    }

    /// Notes the start of a call, and with `None` the end of the last.
    pub fn note(&self, time: f64, call: Option<(&str, &serde_json::Value)>) {
        let mut calls = self.calls.borrow_mut();
        match call {
            Some(("read" | "glob" | "fetch" | "ask" | "memory" | "emit", _)) => {}
            Some((_, arguments)) => {
                let name = arguments["path"].as_str().and_then(|path| Path::new(path).file_name()).map(Into::into);
                calls.push(Window { began: time, ended: None, name, first_arrival: None });
            }
            None => calls.last_mut().into_iter().for_each(|call| call.ended = call.ended.or(Some(time))),
        }
    }

    fn catch_up(&self) -> Result<()> {
        let Some((journal, position)) = &mut *self.journal.borrow_mut() else { return Ok(()) };
        let mut reader = Reader::open(journal)?;
        reader.skip_to(position.clone())?;
        while let Some(Record { time, event, .. }) = reader.next()? {
            let time = crate::units::seconds_of(&time).unwrap_or(0.0);
            match event {
                Event::ToolRequested(call) if time >= self.began - LAG => {
                    self.note(time, Some((&call.name, &call.arguments)))
                }
                Event::ToolFinished(_) => self.note(time, None),
                _ => {}
            }
        }
        *position = reader.position;
        Ok(())
    }

    fn may_have_written(&self, file: &Path, time: f64) -> bool {
        let during =
            |began: f64, ended: Option<f64>| began - LAG <= time && ended.is_none_or(|ended| time <= ended + LAG);
        if !during(self.began, self.ended.get()) || self.catch_up().is_err() {
            return false;
        }
        self.calls.borrow_mut().iter_mut().filter(|call| during(call.began, call.ended)).any(|call| match &call.name {
            Some(name) => file.ends_with(name),
            None => time - *call.first_arrival.get_or_insert(time) < BURST,
        })
    }

    /// Until when what it may have caused is held back, as far as can be said at `now`.
    pub fn holds_until(&self, now: f64) -> f64 {
        self.ended.get().map_or(now + SHORTEST_HOLD, |ended| ended + (ended - self.began).max(SHORTEST_HOLD))
    }
}

#[derive(Default)]
pub struct Activity(RefCell<VecDeque<Rc<Spell>>>);

impl Activity {
    pub fn begin(&self, hops: u32, now: f64) -> Rc<Spell> {
        let spell =
            Rc::new(Spell { hops, began: now, ended: None.into(), journal: None.into(), calls: RefCell::default() });
        let mut spells = self.0.borrow_mut();
        spells.push_back(spell.clone());
        if let Some(at) = spells.iter().position(|old| old.ended.get().is_some()).filter(|_| spells.len() > REMEMBERED)
        {
            spells.remove(at);
        }
        spell
    }

    /// The spell with the most hops that could have changed this file at this time.
    pub fn cause(&self, file: &Path, time: f64) -> Option<Rc<Spell>> {
        self.0
            .borrow()
            .iter()
            .filter(|spell| spell.may_have_written(file, time))
            .max_by_key(|spell| spell.hops)
            .cloned()
    }
}
