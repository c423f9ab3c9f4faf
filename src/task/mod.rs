//! A task: one directory, one process, one agent, one journal.

pub mod account;
pub mod bell;
pub mod bulletin;
pub mod changes;
pub mod conversation;
pub mod dir;
pub mod event;
pub mod family;
pub mod feedback;
pub mod index;
pub mod jobs;
pub mod launch;
pub mod launcher;
pub mod mail;
pub mod mirror;
mod prepare;
mod publish;
pub mod remote;
mod repeats;
mod role;
pub mod settings;
mod share;
pub mod spec;
pub mod state;
pub mod status;
pub mod topic;
pub mod trail;

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::error::{At, Error, Result};
use crate::gate::{Emit, Gate, Ledger, Permit, Place, Refusal};
use crate::home::Home;
use crate::home::secrets::Secrets;
use crate::journal::Writer;
use dir::TaskDir;
use event::{Event, Halt, Message, MessageKind, Record, Subject, Wait};
pub use prepare::{Prepared, Start, digest, is_safe_workspace};
use settings::{Origin, Settings};
use state::State;
use status::Phase;

/// Takes each event that has lines in the account, with them, as it happens.
pub type Progress = Box<dyn Fn(&Event, &str)>;

/// A task that this process has. Its parts are cells because the agent and its watcher share it.
pub struct Task {
    pub home: Rc<Home>,
    pub origin: Rc<Origin>,
    pub settings: Settings,
    pub gate: Gate,
    pub secrets: Secrets,
    pub dir: RefCell<TaskDir>,
    /// For a trigger's own calls, the hops of the callback that makes them.
    pub hops: Cell<u32>,
    family: family::Family,
    share: share::Share,
    presence: RefCell<Option<changes::Presence>>,
    journal: RefCell<Writer>,
    /// On a node: the way back to the parent, and how much of the journal has gone it.
    mirrored: RefCell<Option<(crate::journal::relay::Relay, u64)>>,
    state: RefCell<State>,
    progress: Progress,
    /// While the budget's clock runs: since when, and what it showed then.
    clock: Cell<Option<(Instant, Duration)>>,
    /// Whether a loss of power could no longer make this run look as if it had never begun.
    anchored: Cell<bool>,
    display: publish::Display,
}

impl Task {
    /// Takes the task on, and journals it if it is new. `keys` are the variables that hold providers' keys.
    pub fn accept(prepared: Prepared, keys: Vec<String>, progress: Progress) -> Result<Self> {
        let Prepared { home, dir, settings, start, new_input, new_spec, attached, notices } = prepared;
        let (origin, chain) = (start.origin(), settings.chain());
        let secrets = Secrets::new(&home.env, &keys, |name| chain.passes(name));
        if origin.workspace.starts_with(&dir.path) {
            crate::folder::Folder::create(&origin.workspace).input_at(&origin.workspace)?;
        }
        let ledger =
            Ledger::new(&home, settings.inherited.iter().flat_map(|inherited| inherited.accounts.clone()).collect());
        if let Start::New(_) = start {
            let full = |most| {
                Error::usage(format!(
                    "denied: the tree has as many tasks as the policy's `[budget] children = {most}` allows"
                ))
            };
            ledger.admit_children(1, true)?.map_err(full)?;
            // Whatever happens next, the last task's outcome must not pass for this one's.
            dir.remove(dir::RESULT)?;
            dir.remove(dir::STATUS)?;
            dir.remove(dir::OUTPUT)?;
            origin.lineage.ancestors.is_empty().then(|| home.add_neighbour(&dir.path)).transpose()?;
        }
        new_input.map(|input| dir.write(dir::INPUT, input.as_bytes())).transpose()?;
        match new_spec.as_deref() {
            Some("{}\n") => drop(dir.remove(dir::SPEC)?),
            Some(spec) => drop(dir.write(dir::SPEC, spec.as_bytes())?),
            None => {}
        }
        let place = Place { on_its_own: !attached || home.outpost.is_some(), ..place(origin, &settings, keys) };
        let gate = Gate::new(home.clone(), place, chain, settings.budget(), ledger);
        let journal = Writer::open(&home.task_journal(&origin.id))?.into();
        let (state, created) = match start {
            Start::New(origin) => (State::default(), Some(Event::Created(origin))),
            Start::Again(state) => (*state, None),
        };
        gate.grant(&state.grants);
        let (origin, hops, family, share, presence, mirrored, clock, anchored, display) = Default::default();
        let (dir, state) = (dir.into(), state.into());
        let mut task = Self {
            home,
            origin,
            settings,
            gate,
            secrets,
            dir,
            hops,
            family,
            share,
            presence,
            journal,
            mirrored,
            state,
            progress,
            clock,
            anchored,
            display,
        };
        if let Some(created) = created {
            task.record(created)?;
            task.announce(false)?;
        }
        task.origin = task.state.get_mut().origin.clone();
        if task.state().spawns > 0 || !task.state().children.is_empty() {
            task.open_account()?;
        }
        notices.into_iter().try_for_each(|text| task.notice(text))?;
        Ok(task)
    }

    /// The folder of skills, rules or capabilities of its generation.
    pub fn part(&self, part: &str) -> std::path::PathBuf {
        self.home.part(self.origin.lineage.generation.as_deref(), part)
    }

    pub fn state(&self) -> Ref<'_, State> {
        self.state.borrow()
    }

    /// Journals an event, tells of it, and folds it in. What a process knows is what a later one would read.
    pub fn record(&self, event: Event) -> Result<()> {
        let lines = self.append(event, &self.progress)?;
        lines.map_or(Ok(()), |lines| self.dir.borrow_mut().add_to_account(&lines))
    }

    fn append(&self, event: Event, progress: &dyn Fn(&Event, &str)) -> Result<Option<String>> {
        let (worked_ms, time) = (self.worked().as_millis() as u64, crate::units::now());
        let mut state = self.state.borrow_mut();
        let mut record = Record { seq: state.seq + 1, time, cause: state.cause_of(&event), worked_ms, event };
        let mut line = serde_json::to_string(&record).at("journal")?;
        if self.secrets.occur_in(&line) {
            // A mask in a place or a rule would change what a resumed task does.
            let spared = [
                "topic",
                "id",
                "dir",
                "workspace",
                "lineage",
                "files",
                "launcher",
                "own",
                "inherited",
                "shared",
                "protect",
            ];
            let mut masked = serde_json::json!(record);
            self.secrets.mask_value(&mut masked, &spared);
            (line, record) = (masked.to_string(), serde_json::from_value(masked).at("journal")?);
        }
        self.journal.borrow_mut().append(line)?;
        tracing::debug!(task = self.origin.id, seq = record.seq, event = %serde_json::json!(record.event)["topic"], "journalled");
        let lines = account::lines(&record.event, self.settings.verbose);
        lines.iter().for_each(|lines| progress(&record.event, lines));
        state.apply(record);
        self.display.fall_behind();
        Ok(lines)
    }

    pub fn notice(&self, text: impl Into<String>) -> Result<()> {
        self.record(Event::Notice { text: text.into() })
    }

    /// Tells the model something in eva's own name.
    pub fn correct(&self, text: impl Into<String>) -> Result<()> {
        self.record(Event::Message(Message { kind: MessageKind::Correction, text: text.into(), receipt: None }))
    }

    /// Returns once all that was recorded would survive a loss of power, and would be found again.
    pub fn commit(&self) -> Result<()> {
        self.sync_journal()?;
        if !self.anchored.replace(true) {
            self.dir.borrow().sync(dir::STATUS)?;
            self.announce(true)?.release_and_sync()?;
        }
        Ok(())
    }

    /// A new file's first sync is the slow one, so it is done while a request is on its way.
    pub async fn sync_meanwhile(&self) -> Result<()> {
        if self.journal.borrow().is_fresh() {
            // The request needs a few turns of the runtime to connect and be written.
            for _ in 0..3 {
                tokio::task::yield_now().await;
            }
            self.journal.borrow_mut().sync()?;
        }
        self.mirror()
    }

    fn sync_journal(&self) -> Result<()> {
        self.journal.borrow_mut().sync()?;
        self.mirror()
    }

    /// Tells the home's journal of the task's state. Only a synced journal may be vouched for.
    fn announce(&self, vouch: bool) -> Result<Writer> {
        let head = vouch.then(|| self.journal.borrow().end.hash.clone());
        bulletin::announce(&self.home, &self.state(), head)
    }

    /// Marks the task as running in this process.
    pub fn begin(&self) -> Result<()> {
        let is_first = self.state().settings.launcher.0.is_empty();
        self.dir.borrow().remove(dir::RESULT)?;
        self.record(Event::Started(self.settings.clone().into()))?;
        self.run_clock(true);
        self.record_orphans()?;
        if !is_first {
            self.announce(false)?;
        }
        self.publish_status()
    }

    /// Every task ends here, whatever started it and however it ended.
    pub async fn finish(&self, ending: Result<String, Halt>) -> Result<()> {
        let joined = self.join_children(true).await;
        if let Err(Halt::Stopped(_)) = ending {
            self.stop_parked_children().await;
        }
        self.end_sandbox().await.and(joined)?;
        self.after_changes()?;
        self.release_slot();
        let lines = self.append(ending.map_or_else(Event::from, |result| Event::Done { result }), &|_, _| {})?;
        self.run_clock(false);
        self.sync_journal()?;
        self.publish_ending()?;
        // A caller that sees the marker finds the result and the status already there.
        lines.map_or(Ok(()), |lines| self.dir.borrow_mut().add_to_account(&lines))
    }

    /// The calls that a Lua agent has made in this round. Only the journal keeps them all.
    pub fn answered_so_far(&self) -> Result<Vec<state::Answered>> {
        self.state.borrow_mut().answered.clear();
        Ok(State::of(&self.home, &self.origin.id)?.answered)
    }

    /// The call of a Lua agent that was answered last.
    pub fn take_answered(&self) -> Option<state::Answered> {
        self.state.borrow_mut().answered.pop()
    }

    /// Has a sandbox ready, and gives any notes from the one that it replaces.
    pub async fn prepare_sandbox(&self) -> Result<Vec<String>, Refusal> {
        let (level, notes) = self.gate.prepare_sandbox().await?;
        if self.state().sandbox != Some(level) {
            self.record(Event::SandboxStarted { level })?;
        }
        Ok(notes)
    }

    /// Whether a message in the task's directory could be from a command, its own or a descendant's.
    pub fn may_be_forged(&self) -> bool {
        self.gate.may_forge() || (self.has_running_children() && self.gate.exposes_task_dir())
    }

    /// Notes that the agent has been told how a child ended.
    pub fn heard_from(&self, dir: &std::path::Path) -> Result<()> {
        let news = self.state().children.get(dir).is_some_and(|child| !child.heard && child.phase != Phase::Done);
        if news { self.record(Event::ChildReported { dir: dir.into() }) } else { Ok(()) }
    }

    /// Ends every process of the task, and tells what had to be put back.
    pub async fn end_sandbox(&self) -> Result<()> {
        let notes = self.gate.end_sandbox().await;
        self.mend_dir(true)?;
        notes.into_iter().try_for_each(|note| self.notice(note))
    }

    /// Serves the connections of its sandboxes, for as long as it is awaited.
    pub async fn serve_proxy(&self) -> std::convert::Infallible {
        let journal =
            |to, allowed| self.record(if allowed { Event::Connected(to) } else { Event::ConnectionDenied(to) });
        self.gate.serve_proxy(&journal).await
    }

    pub fn emit(&self, _: Permit<Emit>, mut event: bulletin::Emitted) -> Result<()> {
        self.secrets.mask_value(&mut event.payload, &[]);
        let mut entry = bulletin::Entry::of(&self.origin, bulletin::HomeEvent::Emitted(event));
        entry.trigger.iter_mut().filter(|by| by.own_calls).for_each(|by| by.hops = self.hops.get());
        entry.publish(&self.home)
    }

    /// The time that counts against the budget.
    pub fn worked(&self) -> Duration {
        let running = self.clock.get().map(|(since, before)| before + since.elapsed());
        running.unwrap_or_else(|| Duration::from_millis(self.state().worked_ms))
    }

    fn run_clock(&self, running: bool) {
        self.clock.set(running.then(|| (Instant::now(), self.worked())));
    }

    /// A person's verdict on `subject`, or the wait for it.
    pub fn approval(&self, subject: Subject) -> Result<bool, Halt> {
        let asked = self.state().approval.clone().filter(|approval| approval.subject == subject);
        let Some(approval) = asked else {
            let id = crate::units::new_id();
            self.record(Event::ApprovalRequested { id: id.clone(), subject })?;
            return Err(Halt::Waiting(Wait::Approval(id)));
        };
        if let Some(approved) = approval.approved {
            return Ok(approved);
        }
        let approved =
            index::verdict(&self.home, &approval.id)?.ok_or(Halt::Waiting(Wait::Approval(approval.id.clone())))?;
        self.record(Event::ApprovalDecided { id: approval.id, approved })?;
        Ok(approved)
    }
}

/// A child leaves alone all that its ancestors must.
fn place(origin: &Origin, settings: &Settings, keys: Vec<String>) -> Place {
    let own = [dir::INPUT, dir::SPEC].map(|name| origin.dir.join(name));
    let checks = settings.spec.protect.iter().map(|path| origin.workspace.join(path));
    let scripts = origin.script.iter().flat_map(|script| &script.files).chain(&settings.shared);
    let inherited = settings.inherited.iter().flat_map(|inherited| &inherited.protected);
    let task_dirs = [&origin.lineage.dirs[..], std::slice::from_ref(&origin.dir)].concat();
    Place {
        workspace: if settings.inherited.is_some() { &origin.lineage.workspace } else { &origin.workspace }.clone(),
        cwd: origin.workspace.clone(),
        on_its_own: true,
        protected: own.into_iter().chain(checks).chain(scripts.chain(inherited).cloned()).collect(),
        reserved: task_dirs.iter().flat_map(|dir| mail::reserved_names().map(|name| dir.join(name))).collect(),
        task_dirs,
        keys,
        generation: origin.lineage.generation.clone(),
        adapter: None,
    }
}
