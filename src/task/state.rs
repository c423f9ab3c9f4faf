//! A task as its journal leaves it.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::PathBuf;
use std::rc::Rc;

use serde_json::Value;

use super::conversation::{Call, Conversation, Text, ToolResult, Turn};
use super::event::{Ended, Event, Message, MessageKind, Outcome, Purpose, Record, Subject, Wait};
use super::feedback::Experience;
use super::repeats::Repeats;
use super::settings::{Origin, Settings};
use super::status::{Phase, Status};
use crate::error::{At, Result};
use crate::gate::{Grant, Usage};
use crate::journal::Reader;
use crate::sandbox::Level;

#[derive(Debug, Clone)]
pub struct Approval {
    pub id: String,
    pub subject: Subject,
    pub approved: Option<bool>,
}

/// One call of a Lua agent with its result, for the next run of the script to be given again.
#[derive(Debug)]
pub struct Answered {
    pub call: u64,
    pub result: Result<Value, String>,
    /// Whether it is tried again if the script fails right after it. A look at the clock or a line in the log says nothing.
    retry: Option<bool>,
    is_spawn: bool,
}

/// The task that is, or last was, in one directory of a child.
#[derive(Debug, Default)]
pub struct ChildState {
    pub id: String,
    pub phase: Phase,
    usage: Usage,
    /// Its error or its question.
    pub detail: Option<String>,
    pub approval: Option<String>,
    /// Whether the agent knows how it ended.
    pub heard: bool,
    /// Whether it was started in this run of the parent.
    pub recent: bool,
}

impl ChildState {
    pub fn describe(&self) -> String {
        self.detail.as_ref().map_or(self.phase.to_string(), |detail| format!("{}: {detail}", self.phase))
    }
}

#[derive(Default)]
pub struct State {
    pub origin: Rc<Origin>,
    pub settings: Rc<Settings>,
    pub created: String,
    pub seq: u64,
    pub worked_ms: u64,
    pub phase: Phase,
    /// How often a process has taken it up.
    pub runs: u64,
    pub round: u64,
    pub steps: u64,
    pub usage: Usage,
    pub sandbox: Option<Level>,
    pub error: Option<String>,
    pub result: Option<String>,

    /// The request to a model that has no outcome yet, with what it reserved.
    request: Option<(u64, Usage)>,
    /// The last reply, which is the cause of its calls.
    reply_seq: u64,
    /// The call whose intent has no outcome yet.
    pub open_call: Option<(u64, Call)>,
    pub wait: Option<Wait>,
    /// The caller's answer to the question that the open call asked.
    pub answer: Option<String>,
    pub approval: Option<Approval>,
    pub grants: Vec<Grant>,
    pub receipts: HashSet<String>,
    /// The answers of this round that failed verification.
    pub rejected: u64,
    pub repeats: Repeats,
    pub experience: Experience,
    /// Whether a round has begun since the model's last reply.
    pub overtaken: bool,

    pub children: BTreeMap<PathBuf, ChildState>,
    children_usage: Usage,
    pub jobs: super::jobs::Jobs,
    /// The `spawn` calls that have finished, and the children of the open one.
    pub spawns: u64,
    spawned: Vec<PathBuf>,

    /// How often each call of `use` has succeeded.
    uses: HashMap<u64, u64>,
    pub system: Option<String>,
    pub conversation: Conversation,
    /// Messages that came while the model was replying, or that a Lua agent's next prompt gets.
    pub unheard: Vec<Text>,
    pub notes: Vec<String>,
    /// The facts that it has stated, each with whether it was only proposed.
    pub remembered: Vec<(String, bool)>,
    /// What the caller has answered to questions.
    answers: Vec<String>,
    /// The tokens and the bytes of the last turn's request, from which the next one is estimated.
    pub measured: Option<(u64, u64)>,
    pub window: Option<(String, u64)>,

    /// The text that a Lua agent works on in this round, and the calls that it has made.
    pub script_input: String,
    /// Unlike `round`, this stays the same when a question is answered.
    pub script_round: u64,
    pub answered: Vec<Answered>,
    prompted: u64,
}

impl State {
    pub fn of(home: &crate::home::Home, id: &str) -> Result<Self> {
        let (mut state, journal) = (Self::default(), home.task_journal(id));
        state.catch_up(&mut Reader::open(&journal)?)?;
        (state.seq > 0).then_some(state).ok_or("has no records").at(journal)
    }

    pub fn catch_up(&mut self, reader: &mut Reader) -> Result<()> {
        while let Some(record) = reader.next()? {
            self.apply(record);
        }
        Ok(())
    }

    pub fn status(&self) -> Status {
        let waiting = self.wait.clone().filter(|_| self.phase == Phase::Waiting);
        let (question, approval) = match waiting {
            Some(Wait::Question(question)) => (Some(question), None),
            Some(Wait::Approval(id)) => match self.approval.as_ref().map(|approval| &approval.subject) {
                Some(Subject::Grant { question, .. }) => (Some(question.clone()), Some(id)),
                _ => (None, Some(id)),
            },
            None => (None, None),
        };
        Status {
            id: self.origin.id.clone(),
            state: self.phase,
            round: self.round,
            steps: self.steps,
            usage: self.total_usage(),
            sandbox: self.sandbox.map_or("unused".into(), |level| format!("{level:?}").to_lowercase()),
            error: self.error.clone(),
            question,
            approval,
        }
    }

    /// With that of its descendants. Dollars are rounded, so that sums do not show the noise of binary fractions.
    pub fn total_usage(&self) -> Usage {
        let mut usage = self.usage;
        usage += self.children_usage;
        Usage { usd: (usage.usd * 1e9).round() / 1e9, ..usage }
    }

    /// The approvals, its own or its children's, of which any one would let a parked task go on.
    pub fn approvals(&self) -> impl Iterator<Item = &String> {
        let own = match &self.wait {
            Some(Wait::Approval(id)) if self.phase == Phase::Waiting => Some(id),
            _ => None,
        };
        let for_children = own.is_some_and(|id| self.approval.as_ref().is_none_or(|approval| approval.id != *id));
        let children = self.children.values().filter(move |child| for_children && child.recent);
        own.into_iter().chain(children.filter_map(|child| child.approval.as_ref()))
    }

    /// The record that an event would follow from.
    pub fn cause_of(&self, event: &Event) -> u64 {
        let cause = match event {
            Event::ModelReplied { .. } | Event::ModelFailed { .. } => self.request.map(|(seq, _)| seq),
            Event::ToolFinished(_) | Event::Connected(_) | Event::ConnectionDenied(_) | Event::AdapterCalled { .. } => {
                self.open_call.as_ref().map(|(seq, _)| *seq)
            }
            Event::ToolRequested(_) | Event::ToolDenied { .. } if !self.is_scripted() => Some(self.reply_seq),
            _ => None,
        };
        cause.unwrap_or(self.seq)
    }

    /// For the open call. It stays the same until that call has succeeded, so a server can tell a retry from a repeat.
    pub fn idempotency_key(&self) -> String {
        let call = self.open_call.as_ref().map_or(0, |(_, call)| call.fingerprint());
        format!("{}-{call:016x}-{}", self.origin.id, self.uses.get(&call).unwrap_or(&0))
    }

    fn is_scripted(&self) -> bool {
        self.origin.script.is_some()
    }

    pub fn apply(&mut self, Record { seq, time, worked_ms, event, .. }: Record) {
        (self.seq, self.worked_ms) = (seq, worked_ms);
        match event {
            Event::Created(origin) => {
                (self.origin, self.created) = (origin.into(), time);
                self.begin_round(self.origin.input.clone());
            }
            Event::Started(settings) => {
                self.runs += 1;
                self.abandon_request();
                for child in self.children.values_mut() {
                    child.recent = false;
                    child.phase = if child.phase == Phase::Running { Phase::Interrupted } else { child.phase };
                }
                self.rejected *= u64::from(self.phase != Phase::Unverified);
                self.repeats.reset_if(self.phase == Phase::Failed);
                // The caller may have mended what failed, or changed their mind.
                self.window.take_if(|_| self.phase == Phase::Failed);
                self.approval.take_if(|_| self.phase == Phase::Unverified);
                (self.settings, self.phase, self.error, self.result) = (settings.into(), Phase::Running, None, None);
            }
            Event::Configured(settings) => self.settings = settings.into(),
            Event::Message(message) => self.hear(message),
            Event::Verified { passed, evidence } => {
                self.experience.checks = if passed { evidence.len() } else { 0 };
                self.rejected += u64::from(!passed);
                self.approval.take_if(|approval| matches!(approval.subject, Subject::Checks { .. }));
            }
            Event::SandboxStarted { level } => self.sandbox = Some(level),
            Event::ModelRequested { reserved, .. } => self.request = Some((seq, reserved)),
            Event::ModelFailed { usage, .. } => {
                self.experience.model_failed = true;
                self.settle(usage);
            }
            Event::ModelReplied { purpose, reply, usage, request_bytes } => {
                self.experience.model_failed = false;
                self.steps += u64::from(purpose != Purpose::Summary);
                match purpose {
                    Purpose::Turn => {
                        (self.reply_seq, self.measured) = (seq, Some((usage.input_tokens, request_bytes)));
                        self.overtaken = false;
                        self.conversation.turns.push(Turn::Assistant(reply));
                    }
                    Purpose::Script => self.remember(self.prompted, Ok(reply.text.into()), Some(false)),
                    Purpose::Summary => {}
                }
                self.settle(usage);
            }
            Event::ToolRequested(call) => (self.open_call, self.spawned) = (Some((seq, call)), Vec::new()),
            Event::ToolDenied { call, reason } => {
                let outcome = Outcome {
                    id: call.id.clone(),
                    ended: Ended::Failed,
                    text: format!("denied: {reason}"),
                    image: None,
                };
                self.close_call(seq, Some(call), outcome);
            }
            Event::ToolFinished(outcome) => {
                let call = self.open_call.take().map(|(_, call)| call);
                self.close_call(seq, call, outcome);
            }
            Event::ApprovalRequested { id, subject } => self.approval = Some(Approval { id, subject, approved: None }),
            Event::ApprovalDecided { id, approved } => self.decide(&id, approved),
            Event::ContextOpened { system, .. } => self.system = Some(system),
            Event::Remembered { id, proposed } => self.remembered.push((id, proposed)),
            Event::SkillLoaded { skill } => drop(self.experience.skills.insert(skill)),
            Event::Noted { text } => self.notes.push(text),
            Event::ContextRewritten(rewrite) => {
                self.conversation.rewrite(rewrite, &self.origin.dir, &[&self.notes[..], &self.answers].concat())
            }
            Event::WindowMeasured { model, tokens } => self.window = Some((model, tokens)),
            Event::ScriptAnswered { call, value } => self.remember(call.fingerprint(), Ok(value), None),
            Event::ScriptPrompted(call) => self.prompted = call.fingerprint(),
            // The call that ended the script is tried again in the next run, unless it may have happened.
            Event::ScriptRaised { .. } => {
                let last = self.answered.iter().rposition(|answered| answered.retry.is_some());
                if let Some(at) = last.filter(|&at| self.answered[at].retry == Some(true)) {
                    self.spawns -= u64::from(self.answered[at].is_spawn);
                    self.answered.truncate(at);
                }
            }
            Event::ChildStarted { dir, id } => {
                let earlier = self.children.remove(&dir).filter(|child| child.id == id).unwrap_or_default();
                self.spawned.push(dir.clone());
                self.children
                    .insert(dir, ChildState { id, usage: earlier.usage, recent: true, ..ChildState::default() });
            }
            Event::ChildEnded { dir, status } => {
                let Status { id, state: phase, usage, error, question, approval, .. } = *status;
                let recent = self.children.get(&dir).is_some_and(|child| child.recent);
                let child = ChildState { id, phase, usage, detail: error.or(question), approval, heard: false, recent };
                let counted = self.children.insert(dir.clone(), child).unwrap_or_default().usage;
                self.jobs.end_child(&dir, usage.beyond(counted));
                self.children_usage += usage.beyond(counted);
            }
            Event::JobsSubmitted(batch) => self.jobs.submit(&self.origin, batch),
            Event::JobClosed(id) => self.jobs.close(&id),
            Event::ChildRefused { dir, error } => {
                self.jobs.end_child(&dir, Usage::default());
                self.spawned.push(dir.clone());
                let child = self.children.entry(dir).or_default();
                if child.phase != Phase::Done {
                    (child.phase, child.detail, child.approval) = (Phase::Failed, Some(error), None);
                    child.heard |= child.id.is_empty();
                }
            }
            Event::ChildReported { dir } => self.children.entry(dir).or_default().heard = true,
            Event::Done { result } => (self.phase, self.result, self.wait) = (Phase::Done, Some(result), None),
            Event::Waiting(wait) => (self.phase, self.wait) = (Phase::Waiting, Some(wait)),
            Event::Failed { error } => self.halt(Phase::Failed, error),
            Event::OverBudget { error } => self.halt(Phase::OverBudget, error),
            Event::Unverified { error } => self.halt(Phase::Unverified, error),
            Event::Stopped { error } => self.halt(Phase::Stopped, error),
            Event::Notice { .. }
            | Event::CheckRequested { .. }
            | Event::EmbeddingRequested { .. }
            | Event::Connected(_)
            | Event::ConnectionDenied(_)
            | Event::AdapterCalled { .. } => {}
        }
    }

    fn halt(&mut self, phase: Phase, error: String) {
        self.abandon_request();
        (self.phase, self.error, self.result) = (phase, Some(error), None);
    }

    fn begin_round(&mut self, text: String) {
        self.round += 1;
        (self.rejected, self.wait, self.overtaken) = (0, None, true);
        if self.is_scripted() {
            (self.script_input, self.open_call) = (text, None);
            self.script_round += 1;
            self.answered.clear();
        } else {
            self.say(Text { text, lasting: true });
        }
    }

    fn hear(&mut self, Message { kind, text, receipt }: Message) {
        self.receipts.extend(receipt);
        self.repeats.reset_if(kind != MessageKind::Correction);
        // A verdict on a result does not carry over to the next one.
        self.approval.take_if(|approval| matches!(approval.subject, Subject::Result { .. }));
        match kind {
            MessageKind::Reply if self.wait.take_if(|wait| matches!(wait, Wait::Question(_))).is_some() => {
                self.round += 1;
                self.answer = Some(text);
            }
            MessageKind::Reply => self.begin_round(text),
            MessageKind::Instruction => self.say(Text { text, lasting: true }),
            MessageKind::Context => self.say(Text { text: format!("[Working note] {text}"), lasting: true }),
            MessageKind::Correction => self.say(Text { text: format!("[eva: {text}]"), lasting: false }),
        }
    }

    fn say(&mut self, text: Text) {
        if self.request.is_some() || self.is_scripted() { self.unheard.push(text) } else { self.conversation.say(text) }
    }

    fn settle(&mut self, usage: Usage) {
        self.usage += usage;
        self.request = None;
        if !self.is_scripted() {
            self.unheard.drain(..).for_each(|text| self.conversation.say(text));
        }
    }

    /// A request that was cut off by a stop or a crash was sent all the same.
    fn abandon_request(&mut self) {
        self.settle(self.request.map(|(_, reserved)| reserved).unwrap_or_default());
    }

    fn decide(&mut self, id: &str, approved: bool) {
        if let Some(approval) = self.approval.as_mut().filter(|approval| approval.id == id) {
            (approval.approved, self.wait) = (Some(approved), None);
            if let (Subject::Grant { grants, .. }, true) = (&approval.subject, approved) {
                self.grants.extend(grants.clone());
            }
        }
    }

    fn close_call(&mut self, seq: u64, call: Option<Call>, Outcome { id, ended, text, image }: Outcome) {
        (self.open_call, self.wait, self.approval) = (None, None, None);
        // A caller's answer must outlive the result that carries it.
        self.answers.extend(
            self.answer
                .take()
                .zip(call.as_ref())
                .map(|(answer, call)| format!("Asked {}, the caller answered: {answer}", call.arguments["question"])),
        );
        let is_spawn = call.as_ref().is_some_and(|call| call.name == "spawn");
        self.spawns += u64::from(is_spawn);
        for dir in std::mem::take(&mut self.spawned).into_iter().filter(|_| is_spawn) {
            self.children.entry(dir).or_default().heard = true;
        }
        if let Some(call) = call.as_ref().filter(|call| call.name == "use" && ended == Ended::Ok) {
            *self.uses.entry(call.fingerprint()).or_default() += 1;
        }
        call.iter().for_each(|call| self.experience.see(call, ended, &text));
        let call = call.map_or(0, |call| call.fingerprint());
        if self.is_scripted() {
            let retry = Some(ended == Ended::Failed || (is_spawn && tells_of_undone(&text)));
            let result = if ended == Ended::Ok { Ok(text.into()) } else { Err(text) };
            self.answered.push(Answered { call, result, retry, is_spawn });
        } else {
            self.repeats.see(call, &text, ended);
            self.conversation.add_result(ToolResult { id, seq, text, image, ended });
        }
    }

    fn remember(&mut self, call: u64, result: Result<Value, String>, retry: Option<bool>) {
        self.answered.push(Answered { call, result, retry, is_spawn: false });
    }
}

/// What a script was told counts, as a child that is done by its own journal may have failed to start and say so.
fn tells_of_undone(outcomes: &str) -> bool {
    #[derive(serde::Deserialize)]
    struct Told {
        state: String,
    }
    serde_json::from_str::<Vec<Told>>(outcomes).is_ok_and(|all| all.iter().any(|child| child.state != "done"))
}
