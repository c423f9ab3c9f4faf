//! Tells a loop through files from files that just keep coming.
//!
//! Nothing says who wrote a file. One that changed while a task was at work may be that task's
//! doing, so it counts one hop more. Late in such a chain, each file is held back until the task
//! has been over for as long as it worked. A file that comes meanwhile shows a writer outside, and
//! the count starts anew; only a loop reaches the limit.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;

pub const MOST_HOPS: u32 = 12;
pub const SUSPECT_HOPS: u32 = 8;
/// A file with no more hops than this has nothing to do with the chain that is held back.
pub const INNOCENT_HOPS: u32 = 3;
const SHORTEST_HOLD: f64 = 0.5;
/// The clock of file times runs a tick behind.
const LAG: f64 = 0.01;
const REMEMBERED: usize = 1000;

/// A time in which a task or a callback could write.
pub struct Spell {
    pub hops: u32,
    pub began: f64,
    pub ended: Cell<Option<f64>>,
}

impl Spell {
    /// Until when what it may have caused is held back, as far as can be said at `now`.
    pub fn holds_until(&self, now: f64) -> f64 {
        self.ended.get().map_or(now + SHORTEST_HOLD, |ended| ended + (ended - self.began).max(SHORTEST_HOLD))
    }
}

#[derive(Default)]
pub struct Activity(RefCell<VecDeque<Rc<Spell>>>);

impl Activity {
    pub fn begin(&self, hops: u32, now: f64) -> Rc<Spell> {
        let (spell, mut spells) = (Rc::new(Spell { hops, began: now, ended: None.into() }), self.0.borrow_mut());
        spells.push_back(spell.clone());
        if let Some(at) = spells.iter().position(|old| old.ended.get().is_some()).filter(|_| spells.len() > REMEMBERED)
        {
            spells.remove(at);
        }
        spell
    }

    /// The spell with the most hops that could have written at this time.
    pub fn cause(&self, written: f64) -> Option<Rc<Spell>> {
        let covers =
            |spell: &&Rc<Spell>| spell.began - LAG <= written && spell.ended.get().is_none_or(|ended| written <= ended);
        self.0.borrow().iter().filter(covers).max_by_key(|spell| spell.hops).cloned()
    }
}
