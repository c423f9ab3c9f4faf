//! What a trigger makes of each outcome: more work, another try, a notice, a dead letter or a pause.

use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};

use super::Aim;
use super::book::Change;
use super::guest::Returned;
use super::health::{self, Failure, Health, Pause};
use super::notice::{Message, Notice};
use super::runner::Outcome;
use super::trigger::Trigger;
use super::work::{Callback, DeadLetter, Item, Job, Work};
use crate::agent::UNAVAILABLE;
use crate::error::{At, Result};
use crate::task::bulletin::Emitted;
use crate::task::status::Phase;
use crate::text::{self, one_line};
use crate::units::new_id;

/// The waits before a callback's further tries.
const CALL_RETRIES: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(2)];
const TASK_TRIES: u32 = 3;
/// With the longest wait of an outage, these last for about a day.
const OUTAGE_TRIES: u32 = 100;

/// A task's ending, whether or not it ever ran.
struct Ending {
    message: Message,
    told: Value,
    phase: Option<Phase>,
    began: f64,
}

impl Trigger {
    pub(super) fn returned(&mut self, number: Option<u64>, item: &Item, returned: Returned) -> Result<()> {
        let Returned { tasks, emits, wake, state, acted } = returned;
        let mut changes: Vec<_> = number.map(Change::Close).into_iter().collect();
        let is_blank = |state: &Value| state.is_null() || *state == json!({});
        changes.extend(
            (state != self.book.state && !(is_blank(&state) && is_blank(&self.book.state)))
                .then_some(Change::State(state)),
        );
        self.wake = wake.unwrap_or(self.wake);
        for event in emits {
            changes.push(self.book.add(Item { hops: item.hops + 1, ..Work::Emit(event).into() }));
        }
        let (mut keys, is_tick) = (std::collections::HashSet::new(), number.is_none());
        changes.extend(
            (self.version.once && !tasks.is_empty()).then(|| Change::Retired(Some(self.version.digest.clone()))),
        );
        for mut asked in tasks {
            let is_open = || {
                self.book.items.values().filter_map(|item| item.work.job()).any(|job| job.asked.input == asked.input)
            };
            match asked.key_mark() {
                Some(key) if self.book.marks.contains(&key) || !keys.insert(key) => continue,
                Some(key) => changes.push(Change::Mark(key)),
                // A tick's task does not overlap itself.
                None if is_tick && self.shared.options.aim == Aim::Watch && is_open() => continue,
                None => {}
            }
            asked.priority.get_or_insert(self.version.priority);
            let lasting = !self.version.once && (!is_tick || asked.key.is_some());
            let (dir, event) =
                (self.shared.home.path.join("tasks").join(new_id()), item.work.event().cloned().unwrap_or_default());
            let work = Work::Task(Job { asked, dir, event, lasting, heard: None }.into());
            changes.push(self.book.add(Item { work, failures: 0, ..*item }));
        }
        let mut health = self.book.health.clone();
        matches!(item.work, Work::Call(Callback::Check, _)).then(|| health.succeed(false));
        self.commit_with(health, changes)?;
        if acted { self.book.sync() } else { Ok(()) }
    }

    pub(super) fn raised(&mut self, number: u64, mut item: Item, error: String) -> Result<()> {
        self.say(&error);
        match CALL_RETRIES.get(item.failures as usize).filter(|_| self.shared.options.aim != Aim::Trial) {
            Some(wait) => {
                item.failures += 1;
                self.agenda.insert(number, self.shared.clock.steady() + *wait);
                self.commit(vec![Change::Put(number, item.into())])
            }
            None => self.give_up(number, item, error, Vec::new()),
        }
    }

    pub(super) fn tick_raised(&mut self, error: String, began: f64) -> Result<()> {
        self.say(&error);
        self.shared.note_failure((self.shared.options.aim != Aim::Watch).into());
        // It is tried again after its rest, however long its interval is.
        self.wake = Some(0.0);
        let (mut health, mut changes) = (self.book.health.clone(), Vec::new());
        self.notice_once(&mut health, self.message("failed", format!("failed: {error}")), &mut changes);
        self.count(&mut health, Failure { of_task: false, outage: false, of_one: false, began }, &error, &mut changes);
        self.commit_with(health, changes)
    }

    pub(super) fn attended(&mut self, number: u64, outcome: Outcome) -> Result<()> {
        let Some(mut item) = self.book.items.get(&number).cloned() else { return Ok(()) };
        let (Work::Task(job), now) = (&mut item.work, self.shared.clock.wall()) else { return Ok(()) };
        let unbegun = |state: &str, error: String| {
            let message =
                Message { dir: Some(job.dir.clone()), ..self.message(state, format!("did not start: {error}")) };
            Ending { message, told: json!({"state": state, "error": error}), phase: None, began: now }
        };
        let Ending { message, mut told, phase, began } = match outcome {
            Outcome::Parked => return Ok(()),
            Outcome::Left => {
                self.agenda.insert(number, Duration::ZERO);
                return Ok(());
            }
            Outcome::Refused(error) => unbegun("failed", error.to_string()),
            Outcome::Missed => unbegun("missed", "its deadline came first".into()),
            Outcome::Ended { report, name, began } => {
                job.heard = Some(name);
                let mut told = json!(report.status);
                told["result"] = json!(report.result);
                Ending {
                    message: Message::of(&self.version.name, &report),
                    told,
                    phase: Some(report.status.state),
                    began,
                }
            }
        };
        let error = told["error"].as_str().unwrap_or_default().to_owned();
        let (outage, watching) = (error.starts_with(UNAVAILABLE), self.shared.options.aim == Aim::Watch);
        let wait = health::delay(item.failures + 1, outage);
        let in_time = job.asked.deadline.is_none_or(|deadline| now + wait.as_secs_f64() < deadline);
        let retry = phase == Some(Phase::Failed)
            && in_time
            && match outage {
                true => (job.lasting || job.asked.deadline.is_some()) && item.failures + 1 < OUTAGE_TRIES,
                false => job.lasting && item.failures + 1 < TASK_TRIES,
            };
        let last = !retry && phase != Some(Phase::Waiting);
        (told["dir"], told["key"], told["event"], told["final"]) =
            (json!(job.dir), json!(job.asked.key), job.event.clone(), json!(last));
        self.say(format_args!("{} is {}", job.dir.display(), summary(&message)));
        self.shared.show(told.clone());

        let (lasting, mut health, mut changes) = (job.lasting, self.book.health.clone(), Vec::new());
        if self.version.callbacks.contains(&Callback::OnDone) {
            changes.push(self.book.add(Item { work: Work::Call(Callback::OnDone, told), failures: 0, ..item }));
        }
        let own = self.version.schedule.as_ref().and_then(|schedule| schedule.notify.clone()).filter(|_| !retry);
        let told_already = own.is_some() && own == self.shared.home.config.notify;
        changes.extend(own.map(|to| self.book.add(Work::Notify(Notice { to, message: message.clone() }).into())));
        match phase {
            Some(Phase::Done) => health.succeed(true),
            Some(Phase::Waiting) if !told_already => changes.extend(self.notice(message)),
            Some(Phase::Waiting | Phase::Stopped) => {}
            _ if message.state == "missed" || item.failures > 0 => {}
            _ => {
                health.noticed |= told_already;
                self.notice_once(&mut health, message, &mut changes);
                self.count(
                    &mut health,
                    Failure { of_task: true, outage, of_one: lasting, began },
                    &error,
                    &mut changes,
                );
            }
        }
        if phase != Some(Phase::Done) && (last || !watching) && (self.version.once || self.is_one_off() || !watching) {
            self.shared.note_failure(phase.map_or(1, Phase::exit_code));
        }
        if retry {
            item.failures += 1;
            self.agenda.insert(number, self.shared.clock.steady() + wait);
        }
        // A task that was refused has not used up its script.
        if phase.is_none() && self.version.once && self.book.items.len() == 1 {
            changes.push(Change::Retired(None));
            self.spent = true;
        }
        changes.extend((health != self.book.health).then_some(Change::Health(health)));
        if last && lasting && phase != Some(Phase::Done) {
            return self.give_up(number, item, error, changes);
        }
        changes.push(if last { Change::Close(number) } else { Change::Put(number, item.into()) });
        self.commit(changes)
    }

    fn is_one_off(&self) -> bool {
        self.version.schedule.as_ref().is_some_and(|schedule| schedule.calendar.once)
    }

    pub(super) fn delivered(&mut self, number: u64, outcome: Result<(), String>) -> Result<()> {
        let (Err(error), Some(mut item)) = (outcome, self.book.items.get(&number).cloned()) else {
            return self.commit(vec![Change::Close(number)]);
        };
        // Whoever waits for this process to end should not wait for a day.
        let awaited = self.shared.options.aim != Aim::Watch || self.version.once;
        let error = format!("a notice was not delivered: {error}");
        item.failures += 1;
        self.say(&error);
        if item.failures >= if awaited { TASK_TRIES + 1 } else { OUTAGE_TRIES } {
            return self.give_up(number, item, error, Vec::new());
        }
        let wait = super::notice::wait_after(item.failures);
        self.agenda.insert(number, self.shared.clock.steady() + wait);
        self.commit(vec![Change::Put(number, item.into())])
    }

    /// Sets an item aside as a dead letter.
    pub(super) fn give_up(&mut self, number: u64, item: Item, error: String, mut changes: Vec<Change>) -> Result<()> {
        self.shared.note_failure(u8::from(self.shared.options.aim != Aim::Watch || self.version.once));
        changes.push(Change::Close(number));
        if self.shared.options.aim == Aim::Trial {
            return self.commit(changes);
        }
        let (id, error) = (new_id(), text::clip(&self.shared.secrets.mask(error), 4000, "cut").into_owned());
        let letter = DeadLetter { time: crate::units::now(), error, item };
        let (row, item) = (json!(super::letters::Row::new(&id, &self.book.file, &letter)), &letter.item);
        let about =
            item.work.event().and_then(|event| event.get("path").or(event.get("topic"))?.as_str()).unwrap_or("this");
        self.say(format_args!("{about} is set aside as the dead letter {id}: {}", one_line(&letter.error, 200)));
        changes.extend(item.content.map(Change::Unmark));
        // What fails on a dead letter must not beget another without end.
        let about_letter = matches!(item.work, Work::Call(Callback::OnDead, _))
            || item.work.event().is_some_and(|event| event["topic"] == "/trigger/dead_letter");
        if !about_letter {
            let event = Work::Emit(Emitted::own("/trigger/dead_letter", row.clone()));
            changes.extend(
                (item.hops + 1 < super::loops::MOST_HOPS)
                    .then(|| self.book.add(Item { hops: item.hops + 1, ..event.into() })),
            );
            if item.work.event().is_some() && self.version.callbacks.contains(&Callback::OnDead) {
                changes.push(self.book.add(Item { hops: item.hops, ..Work::Call(Callback::OnDead, row).into() }));
            }
        }
        // A task's failure has had its notice.
        let mut health = self.book.health.clone();
        if matches!(item.work, Work::Call(..)) {
            let text = format!("set something aside: {}\n`eva dead-letters` lists it", letter.error);
            self.notice_once(&mut health, self.message("failed", text), &mut changes);
        }
        changes.push(Change::Bury(id, letter.into()));
        self.commit_with(health, changes)
    }

    fn count(&mut self, health: &mut Health, failure: Failure, error: &str, changes: &mut Vec<Change>) {
        if self.shared.options.aim != Aim::Watch || !health.fail(failure, self.shared.clock.wall()) {
            return;
        }
        let (id, error) =
            (new_id(), format!("paused after {} failures in a row, of which the last was: {error}", health.failures()));
        let text = format!("{error}\nIt goes on when its file is changed, or after `eva dead-letters retry {id}`");
        self.say(&text);
        changes.extend(self.notice(self.message("paused", format!("is {text}"))));
        let event = Emitted::own("/trigger/paused", json!({"trigger": self.book.file, "error": error}));
        changes.push(self.book.add(Work::Emit(event).into()));
        changes.push(Change::Bury(
            id.clone(),
            DeadLetter { time: crate::units::now(), error, item: Work::Resume.into() }.into(),
        ));
        health.pause = Some(Pause { letter: id, digest: self.version.digest.clone() });
    }

    /// A new version starts with a clean record. So does any, with `--again`.
    pub(super) fn take_over(&mut self, first: bool) -> Result<()> {
        let (again, pause) = (first && self.shared.options.launch.again, self.book.health.pause.clone());
        let mut changes = Vec::from_iter((again && self.book.retired.is_some()).then_some(Change::Retired(None)));
        let changed = pause.as_ref().map_or(!first, |pause| pause.digest != self.version.digest);
        if again || changed {
            changes.extend(pause.map(|pause| Change::Unbury(pause.letter)));
            self.commit_with(Health::default(), changes)?;
        } else if let Some(pause) = pause {
            self.say(format_args!(
                "it is paused; `eva dead-letters` says why, and `eva dead-letters retry {}` ends that",
                pause.letter
            ));
        }
        match (first, self.is_retired()) {
            (false, _) => self.say("reloaded"),
            (_, true) => self.say("it has had its one task; a change to it, or --again, arms it anew"),
            _ => {}
        }
        Ok(())
    }

    /// Retries or drops the dead letter that a file in the mailbox names.
    pub(super) fn obey(&mut self, file: &Path) -> Result<()> {
        let (_, id, retry) = super::letters::order_in(file).unwrap_or_default();
        if let Some(DeadLetter { item, .. }) = self.book.dead.get(&id).cloned() {
            let mut changes = vec![Change::Unbury(id)];
            let is_pause = matches!(item.work, Work::Resume);
            if retry && !is_pause {
                changes.extend(item.content.map(Change::Mark));
                changes.push(self.book.add(Item { failures: 0, hops: 0, ..item }));
            }
            let pause = self.book.health.pause.clone().filter(|_| !is_pause);
            self.commit_with(if retry || is_pause { Health::with(pause) } else { self.book.health.clone() }, changes)?;
            self.book.sync()?;
        }
        text::optional(std::fs::remove_file(file)).at(file).map(drop)
    }

    fn message(&self, state: &str, text: String) -> Message {
        let name = self.version.name.clone();
        Message { text: format!("{name} {text}"), name, state: state.into(), dir: None }
    }

    fn notice(&mut self, message: Message) -> Option<Change> {
        let to = self.shared.home.config.notify.clone().filter(|_| self.shared.options.aim == Aim::Watch)?;
        Some(self.book.add(Work::Notify(Notice { to, message }).into()))
    }

    fn notice_once(&mut self, health: &mut Health, message: Message, changes: &mut Vec<Change>) {
        if !std::mem::replace(&mut health.noticed, true) {
            changes.extend(self.notice(message));
        }
    }

    fn commit_with(&mut self, health: Health, mut changes: Vec<Change>) -> Result<()> {
        changes.extend((health != self.book.health).then_some(Change::Health(health)));
        self.commit(changes)
    }
}

fn summary(Message { text, name, state, .. }: &Message) -> String {
    let detail = text.strip_prefix(name).map(|rest| rest.trim_start_matches(&format!(" is {state}:")).trim());
    match detail.filter(|_| state != "done") {
        Some(detail) => format!("{state}: {}", one_line(detail, 400)),
        None => state.clone(),
    }
}
