//! Whose task starts next, within `max_agents` and the day's cap.

use std::cell::{Cell, RefCell};
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use tokio::sync::oneshot;

/// By priority, and then by arrival.
type Place = (Reverse<i64>, u64);

/// The tasks of one trigger.
#[derive(Default)]
pub struct Line {
    /// While a trigger rests, is paused or is gone, none of them starts.
    pub open: Cell<bool>,
    running: Cell<u64>,
    waiting: RefCell<BTreeMap<Place, oneshot::Sender<Turn>>>,
}

impl Line {
    pub fn has_waiting(&self) -> bool {
        self.waiting.borrow().values().any(|waiter| !waiter.is_closed())
    }

    /// Sends those that wait away without a turn.
    pub fn dismiss(&self) {
        self.open.set(false);
        self.waiting.take();
    }
}

pub struct Queue {
    most: u64,
    pub running: Cell<u64>,
    /// Set while the day's cap is reached, and for good at the end.
    pub closed: Cell<bool>,
    arrivals: Cell<u64>,
    /// Those with tasks that wait.
    lines: RefCell<Vec<Weak<Line>>>,
}

/// The right to run one task, until it is dropped.
pub struct Turn(Rc<Queue>, Rc<Line>);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.running.set(self.0.running.get() - 1);
        self.1.running.set(self.1.running.get() - 1);
        self.0.admit();
    }
}

impl Queue {
    pub fn new(most: u64) -> Rc<Self> {
        let (running, closed, arrivals, lines) = Default::default();
        Rc::new(Self { most, running, closed, arrivals, lines })
    }

    /// `None` if the line is dismissed first.
    pub async fn turn(self: &Rc<Self>, line: &Rc<Line>, priority: f64) -> Option<Turn> {
        let (waiter, turn) = oneshot::channel();
        let place = (Reverse((priority * 1000.0) as i64), self.arrivals.replace(self.arrivals.get() + 1));
        line.waiting.borrow_mut().insert(place, waiter);
        let line = Rc::downgrade(line);
        if !self.lines.borrow().iter().any(|known| known.ptr_eq(&line)) {
            self.lines.borrow_mut().push(line);
        }
        self.admit();
        turn.await.ok()
    }

    /// The highest priority goes first, then the trigger with the fewest tasks at work, then the longest wait.
    pub fn admit(self: &Rc<Self>) {
        while self.running.get() < self.most && !self.closed.get() {
            self.lines.borrow_mut().retain(|line| line.upgrade().is_some_and(|line| !line.waiting.borrow().is_empty()));
            let rank = |line: &Rc<Line>| {
                line.waiting.borrow().keys().next().map(|&(priority, arrival)| (priority, line.running.get(), arrival))
            };
            let next =
                self.lines.borrow().iter().filter_map(Weak::upgrade).filter(|line| line.open.get()).min_by_key(rank);
            let Some(line) = next else { return };
            let waiter = line.waiting.borrow_mut().pop_first().map(|(_, waiter)| waiter);
            if let Some(waiter) = waiter.filter(|waiter| !waiter.is_closed()) {
                self.running.set(self.running.get() + 1);
                line.running.set(line.running.get() + 1);
                drop(waiter.send(Turn(self.clone(), line)));
            }
        }
    }
}
