//! Triggers on a simulated clock. No task starts here: each test says how its tasks end.

use std::rc::Rc;

use serde_json::json;

use super::book::Book;
use super::clock::Clock;
use super::runner::Outcome;
use super::trigger::{Signal, Trigger};
use super::work::{Job, Work};
use super::*;
use crate::task::launch::Report;

const HOUR: f64 = 3600.0;
const DAY: f64 = 24.0 * HOUR;
/// 2027-01-01T00:00:00Z.
const NEW_YEAR: f64 = 1_798_761_600.0;

struct Bench {
    scratch: tempfile::TempDir,
    file: PathBuf,
    trigger: Option<Trigger>,
    lines: Rc<std::cell::RefCell<Vec<String>>>,
    /// The tasks that have ended, each with the time of its start.
    ran: Vec<(f64, Job)>,
}

impl Bench {
    async fn new(name: &str, text: &str) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        ["home/triggers", "home/journal", "work"]
            .iter()
            .for_each(|name| std::fs::create_dir_all(scratch.path().join(name)).unwrap());
        let file = scratch.path().join("home").join(name);
        std::fs::write(&file, text).unwrap();
        let mut bench = Self { scratch, file, trigger: None, lines: Rc::default(), ran: Vec::new() };
        bench.restart(NEW_YEAR).await;
        bench
    }

    async fn restart(&mut self, now: f64) {
        self.trigger = None;
        let [path, user, cwd] = ["home", "user", "work"].map(|name| self.scratch.path().join(name));
        let home = Rc::new(Home { env: Default::default(), ..Home::bare(path, user) });
        let lines = self.lines.clone();
        let tell = move |news| lines.borrow_mut().extend(if let News::Line(line) = news { Some(line) } else { None });
        let options = Options { launch: Launch { cwd, ..Launch::default() }, ..Options::default() };
        let shared = Shared::new(home.clone(), options, Clock::Simulated(now.into()), Box::new(tell));
        shared.queue.closed.set(true);
        self.trigger.insert(Trigger::new(shared, Book::open(&home, &self.file).unwrap())).reload().await.unwrap();
    }

    /// Lets time pass. `ending` gives the length, the state and the error of a task that starts at a time.
    async fn run_until(&mut self, end: f64, ending: impl Fn(f64) -> (f64, &'static str, String)) {
        let trigger = self.trigger.as_mut().unwrap();
        let shared = trigger.shared.clone();
        let Clock::Simulated(clock) = &shared.clock else { unreachable!() };
        let mut running = None;
        while clock.get() < end {
            // What would attend a task is dropped with this set.
            let next = tokio::task::LocalSet::new().run_until(trigger.advance()).await.unwrap().as_secs_f64();
            let now = clock.get();
            let mut started = trigger.book.items.iter().filter(|(number, _)| !trigger.agenda.contains_key(number));
            let job = started.find_map(|(number, item)| Some((*number, item.work.job()?.clone())));
            match running.take().or(job.filter(|_| trigger.line.open.get()).map(|job| (now, job))) {
                Some((began, (number, job))) if now >= began + ending(began).0 => {
                    let (_, state, error) = ending(began);
                    let status = json!({"id": "t", "state": state, "round": 1, "steps": 1, "usage": {}, "sandbox": "", "error": error});
                    let result = (state == "done").then(|| format!("answer-{}", self.ran.len()));
                    let report =
                        Report { status: serde_json::from_value(status).unwrap(), dir: job.dir.clone(), result }.into();
                    trigger
                        .handle
                        .send(Signal::Attended(number, Outcome::Ended { report, name: now.to_string(), began }));
                    self.ran.push((began, job));
                }
                unfinished => {
                    let done = unfinished.as_ref().map_or(end, |(began, _)| began + ending(*began).0);
                    clock.set((next + 1e-4).min(done).min(end));
                    running = unfinished;
                }
            }
        }
    }

    fn starts(&self, unit: f64) -> Vec<f64> {
        self.ran.iter().map(|(began, _)| ((began - NEW_YEAR) / unit * 10.0).round() / 10.0).collect()
    }

    fn said(&self, part: &str) -> usize {
        self.lines.borrow().iter().filter(|line| line.contains(part)).count()
    }
}

fn done(_: f64) -> (f64, &'static str, String) {
    (0.0, "done", String::new())
}

fn simulate(test: impl Future<Output = ()>) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, test);
}

#[test]
fn a_year_of_slots_fires_once_each_across_clock_changes_and_restarts() {
    simulate(async {
        for time in ["02:30", "01:30"] {
            let schedule = json!({"schedule": time, "timezone": "America/New_York", "task": "Go."});
            let (mut bench, mut random) =
                (Bench::new("s.json", &schedule.to_string()).await, fastrand::Rng::with_seed(3));
            let (mut now, end) = (NEW_YEAR, NEW_YEAR + 365.0 * DAY);
            while now < end {
                now = (now + random.f64() * 20.0 * DAY).min(end);
                bench.run_until(now, done).await;
                bench.restart(now).await;
            }
            let meant = |(_, job): &(f64, Job)| job.asked.input.split(" for ").nth(1).unwrap()[..25].to_owned();
            let slots: Vec<_> = bench.ran.iter().map(meant).collect();
            let days: std::collections::BTreeSet<_> = slots.iter().map(|slot| &slot[..10]).collect();
            assert_eq!((slots.len(), days.len(), bench.said("missed")), (365, 365, 0));
            let moved: Vec<_> = slots.iter().filter(|slot| !slot.contains(time)).collect();
            assert_eq!(moved, if time == "02:30" { vec!["2027-03-14T03:00:00-04:00"] } else { vec![] });
            assert!(bench.ran[364].1.asked.input.ends_with(&format!("for {}, answered:]\nanswer-363", slots[363])));
        }
    });
}

#[test]
fn after_a_sleep_there_is_one_catch_up_within_max_delay_or_else_a_miss() {
    simulate(async {
        let mut bench =
            Bench::new("s.json", r#"{"schedule": "0 * * * *", "timezone": "UTC", "max_delay": "20m", "task": "Go."}"#)
                .await;
        bench.run_until(NEW_YEAR + 1.5 * HOUR, done).await;
        for (wakes, until) in [(5.2, 5.5), (8.5, 9.5)] {
            bench.restart(NEW_YEAR + wakes * HOUR).await;
            bench.run_until(NEW_YEAR + until * HOUR, done).await;
        }
        assert_eq!(bench.starts(HOUR), [1.0, 5.2, 9.0]);
        assert_eq!(
            ["02:00", "06:00", "08:00"].map(|time| bench.said(&format!("missed its run for 2027-01-01T{time}"))),
            [1; 3]
        );
    });
}

#[test]
fn a_slow_job_is_followed_by_one_run_and_no_burst() {
    simulate(async {
        let mut bench = Bench::new("s.json", r#"{"schedule": "every 1h", "task": "Go."}"#).await;
        let slow_at_first =
            |began| (if began < NEW_YEAR + 2.0 * HOUR { 3.5 * HOUR } else { 0.0 }, "done", String::new());
        bench.run_until(NEW_YEAR + 6.5 * HOUR, slow_at_first).await;
        assert_eq!(bench.starts(HOUR), [1.0, 4.5, 5.0, 6.0]);
    });
}

#[test]
fn a_run_waits_for_the_network_within_max_delay_and_an_outage_pauses_nothing() {
    simulate(async {
        let mut bench =
            Bench::new("s.json", r#"{"schedule": "12:00", "timezone": "UTC", "max_delay": "1h", "task": "Go."}"#).await;
        let up = NEW_YEAR + 20.5 * DAY + 30.0;
        let offline = |began| {
            if began < up { (0.0, "failed", format!("{}no route", crate::agent::UNAVAILABLE)) } else { done(began) }
        };
        bench.run_until(NEW_YEAR + 21.0 * DAY, offline).await;
        let (last, job) = bench.ran.last().unwrap();
        assert!(*last > up && bench.ran.iter().filter(|(_, other)| other.dir == job.dir).count() > 1);
        assert!(bench.ran.iter().all(|(began, job)| *began <= job.asked.deadline.unwrap()));
        assert_eq!((bench.said("is done"), bench.said("paused")), (1, 0));
    });
}

#[test]
fn a_job_that_keeps_failing_slows_down_and_is_paused_until_its_file_changes() {
    simulate(async {
        let script = "INTERVAL = '1s'\nfunction check() return 'Go.' end";
        let mut bench = Bench::new("t.lua", script).await;
        bench.run_until(NEW_YEAR + 7.0 * DAY, |_| (0.0, "failed", "the key is refused".into())).await;
        assert_eq!(bench.starts(1.0), [0.0, 2.0, 12.0, 62.0, 312.0, 1562.0, 7812.0]);
        bench.restart(NEW_YEAR + 7.0 * DAY).await;
        bench.run_until(NEW_YEAR + 8.0 * DAY, done).await;
        let letters: Vec<_> = bench.trigger.as_ref().unwrap().book.dead.values().collect();
        assert!(
            matches!(letters[..], [letter] if matches!(letter.item.work, Work::Resume) && letter.error.contains("key is refused"))
        );
        assert_eq!(bench.ran.len(), 7);

        std::fs::write(&bench.file, format!("{script} ")).unwrap();
        bench.restart(NEW_YEAR + 8.0 * DAY).await;
        bench.run_until(NEW_YEAR + 8.0 * DAY + 2.5, done).await;
        assert_eq!((bench.ran.len(), bench.trigger.unwrap().book.dead.len()), (10, 0));
    });
}

#[test]
fn a_book_stays_as_small_as_what_it_holds() {
    simulate(async {
        let script = "INTERVAL = '1s'\nfunction check() eva.state.n = (eva.state.n or 0) + 1; eva.state.pad = string.rep('x', 20000) end";
        let mut bench = Bench::new("t.lua", script).await;
        bench.run_until(NEW_YEAR + 299.5, done).await;
        bench.restart(NEW_YEAR + 300.0).await;
        let trigger = bench.trigger.as_ref().unwrap();
        assert_eq!(trigger.book.state["n"], 300);
        assert!(trigger.shared.home.trigger_journal(&trigger.book.id).metadata().unwrap().len() < 1_200_000);
    });
}
