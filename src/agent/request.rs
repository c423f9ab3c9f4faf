//! Gets one reply from a model: through the budget, past passing faults, and on to a fallback.

use std::cell::Cell;
use std::time::Duration;

use crate::error::Result;
use crate::gate::Usage;
use crate::model::{BYTES_PER_TOKEN, Completion, Fault, FaultKind, Model, Prompt, Request, ToolSpec, catalog};
use crate::task::conversation::{Inputs, Text, Turn};
use crate::task::event::{Event, Halt, MessageKind, Purpose, Rewrite};
use crate::task::{Prepared, Task, mail};

const FIRST_DELAY: Duration = Duration::from_millis(500);
const LONGEST_DELAY: Duration = Duration::from_secs(30);

/// Starts the error of a task that may well work later.
pub const UNAVAILABLE: &str = "the model stays unavailable: ";

pub enum Setback {
    /// The prompt was too long. After a turn, the journal has a smaller window.
    Overflow,
    Halt(Halt),
}

impl<T: Into<Halt>> From<T> for Setback {
    fn from(halt: T) -> Self {
        Self::Halt(halt.into())
    }
}

pub type Listener = Box<dyn Fn(&str)>;

/// The task's model and then its fallbacks, or why there is none.
pub struct Models {
    all: Result<Vec<Model>>,
    current: Cell<usize>,
    trimming_named: Cell<bool>,
    /// Hears the text of each turn as it comes.
    pub listener: Option<Listener>,
}

/// What is asked: the task's own conversation, or a text by itself.
#[derive(Clone, Copy)]
enum Question<'a> {
    Turn(&'a [ToolSpec]),
    Alone(Purpose, &'a str),
}

impl Models {
    pub fn new(Prepared { home, settings, .. }: &Prepared) -> Self {
        let find = |id: &String| {
            let model = catalog::find(home, id)?;
            settings.budget().usd.map(|_| model.need_price()).transpose().map(|_| model)
        };
        let inherited = settings.inherited.as_ref().and_then(|inherited| inherited.model.as_deref());
        let named = settings.model_flag.as_deref().or(settings.spec.model.as_deref()).or(inherited);
        let all = catalog::choose(home, named, settings.model.as_deref()).and_then(|first| {
            [&first]
                .into_iter()
                .chain(home.config.fallback.iter().filter(|id| **id != first && home.stage.is_none()))
                .map(find)
                .collect()
        });
        Self { all, current: Cell::new(0), trimming_named: Cell::new(false), listener: None }
    }

    pub fn current(&self) -> Result<&Model> {
        self.all.as_ref().map(|all| &all[self.current.get()]).map_err(Clone::clone)
    }

    /// The tokens that the current model takes, if that is known.
    pub fn window(&self, task: &Task) -> Result<Option<u64>> {
        let model = self.current()?;
        let learnt = task.state().window.as_ref().filter(|(id, _)| *id == model.id).map(|(_, tokens)| *tokens);
        Ok(learnt.into_iter().chain(model.context_tokens).min())
    }

    /// The estimated tokens of the next turn's request.
    pub fn turn_tokens(&self, task: &Task, tools: &[ToolSpec]) -> Result<u64> {
        Ok(self.build(task, Question::Turn(tools))?.1)
    }

    /// Adds the model's next reply to the conversation.
    pub async fn take_turn(&self, task: &Task, tools: &[ToolSpec]) -> Result<(), Setback> {
        self.ask(task, Question::Turn(tools)).await.map(drop)
    }

    pub async fn answer(&self, task: &Task, purpose: Purpose, text: &str) -> Result<String, Setback> {
        self.ask(task, Question::Alone(purpose, text)).await
    }

    async fn ask(&self, task: &Task, question: Question<'_>) -> Result<String, Setback> {
        let (mut retries, mut parts) = (Retries::default(), task.max_agents());
        loop {
            let (fault, tokens) = match self.attempt(task, question, parts).await? {
                Ok(text) => return Ok(text),
                Err(failed) => failed,
            };
            let (model, in_turn) = (self.current()?, matches!(question, Question::Turn(_)));
            let has_fallback = self.all.as_ref().is_ok_and(|all| self.current.get() + 1 < all.len());
            if fault.kind == FaultKind::RateLimit {
                // While the rest of the tree gets answers, this task's turn will come.
                let answered = task.gate.ledger.borrow().slow_down(fault.wait.unwrap_or_default())?;
                retries.made *= u32::from(std::mem::replace(&mut retries.answered, answered) == answered);
            }
            match fault.kind {
                // The reply outgrew its share of the tree's budget, so it gets all of it.
                FaultKind::OutOfBudget => parts = 1,
                FaultKind::Overflow(_) if !in_turn => return Err(Setback::Overflow),
                // A server that counts bytes, not tokens, has stumbled over the images.
                FaultKind::Overflow(None) | FaultKind::RefusedImage
                    if in_turn && task.state().conversation.has_images() =>
                {
                    task.record(Event::ContextRewritten(Rewrite::Images))?;
                }
                FaultKind::Overflow(stated) => {
                    // If the stated limit is no news, the estimate of the prompt was too low.
                    let known = self.window(task)?.unwrap_or(u64::MAX);
                    let tokens = stated.filter(|stated| *stated < known).unwrap_or(tokens.min(known) * 9 / 10);
                    task.record(Event::WindowMeasured { model: model.id.clone(), tokens })?;
                    return Err(Setback::Overflow);
                }
                FaultKind::RefusedReasoning if in_turn && task.state().conversation.has_reasoning() => {
                    task.record(Event::ContextRewritten(Rewrite::Reasoning))?;
                }
                kind => match retries.next(&fault, has_fallback) {
                    Some(delay) => {
                        if in_turn && !std::mem::replace(&mut retries.advised, advice(kind).is_some()) {
                            advice(kind).map(|advice| task.correct(advice)).transpose()?;
                        }
                        if delay > LONGEST_DELAY {
                            task.notice(format!("trying again in {} s", delay.as_secs()))?;
                        }
                        tokio::time::sleep(delay).await;
                    }
                    None if has_fallback && matches!(kind, FaultKind::Passing | FaultKind::RateLimit) => {
                        self.current.set(self.current.get() + 1);
                        task.notice(format!("{} stays unavailable, so {} takes over", model.id, self.current()?.id))?;
                        retries = Retries::default();
                    }
                    None => {
                        let passing =
                            if matches!(kind, FaultKind::Passing | FaultKind::RateLimit) { UNAVAILABLE } else { "" };
                        return Err(Halt::Failed(format!("{passing}{}: {fault}", model.id)).into());
                    }
                },
            }
        }
    }

    /// One request with its records. A fault comes with the request's estimated tokens.
    async fn attempt(
        &self,
        task: &Task,
        question: Question<'_>,
        parts: u64,
    ) -> Result<Result<String, (Fault, u64)>, Halt> {
        let turn = task.gate.ledger.borrow().take_turn()?;
        if !turn.is_zero() {
            tokio::time::sleep(turn).await;
        }
        let model = self.current()?;
        let (permit, request, reserved) = loop {
            // It is built anew after a wait, in which a message may have come.
            let (request, tokens) = self.build(task, question)?;
            let reserved = Usage { input_tokens: tokens, ..Usage::default() }.priced(model.price);
            let spent = (task.state().steps, task.state().total_usage());
            let journal = || task.record(Event::ModelRequested { model: model.id.clone(), reserved });
            match task.gate.admit_model::<Halt>(spent, (reserved, model.price, parts), journal)? {
                Some(permit) => break (permit, request, reserved),
                None => tokio::time::sleep(Duration::from_millis(20)).await,
            }
        };
        let (tokens, request_bytes) = (reserved.input_tokens, request.bytes());
        let purpose = if let Question::Alone(purpose, _) = question { purpose } else { Purpose::Turn };
        let hear =
            |text: &str| self.listener.iter().filter(|_| purpose == Purpose::Turn).for_each(|listener| listener(text));
        let (completion, late) = match super::scripted::complete(task, purpose, reserved)? {
            Some(scripted) => scripted,
            None => {
                let (completion, synced) = tokio::join!(
                    model.complete(&permit, request, reserved, self.window(task)?, &hear),
                    task.sync_meanwhile()
                );
                synced.map(|()| (completion, None))?
            }
        };
        permit.used.set(completion.as_ref().map_or_else(|fault| fault.usage, |whole| whole.usage));
        match completion {
            Ok(Completion { reply, usage, trimmed_to }) => {
                let text = task.secrets.mask(&reply.text).into_owned();
                task.record(Event::ModelReplied { purpose, reply, usage, request_bytes })?;
                late.map(|text| mail::deliver(task, MessageKind::Instruction, text, crate::units::new_id()))
                    .transpose()?;
                if let Some(counted) = trimmed_to.filter(|_| !self.trimming_named.replace(true)) {
                    let cure = "Give the server a larger context, and set context_tokens in config.toml";
                    task.notice(format!("the server counted {counted} of about {tokens} tokens: it seems to trim (truncate) the prompt. {cure}"))?;
                }
                Ok(Ok(text))
            }
            Err(fault) => {
                task.record(Event::ModelFailed { error: format!("{}: {fault}", model.id), usage: fault.usage })?;
                match permit
                    .allowance
                    .as_ref()
                    .filter(|allowance| fault.kind == FaultKind::OutOfBudget && !allowance.is_share)
                {
                    Some(allowance) => Err(allowance.limit.clone().into()),
                    None => Ok(Err((fault, tokens))),
                }
            }
        }
    }

    /// The request, and an estimate of its tokens that builds on the provider's last count.
    fn build(&self, task: &Task, question: Question) -> Result<(Request, u64)> {
        let (model, state) = (self.current()?, task.state());
        let (request, measured) = match question {
            Question::Turn(tools) => {
                let (system, conversation) = (state.system.as_deref().unwrap_or_default(), &state.conversation);
                (
                    model.request(&Prompt {
                        system,
                        tools,
                        turns: &conversation.turns,
                        rewrites: Some(conversation.rewrites),
                    }),
                    state.measured,
                )
            }
            Question::Alone(_, text) => {
                let turn =
                    Turn::User(Inputs { texts: vec![Text { text: text.into(), lasting: false }], ..Inputs::default() });
                (model.request(&Prompt { turns: &[turn], ..Prompt::default() }), None)
            }
        };
        let bytes = request.bytes();
        let calibrated = measured.map_or(0, |(tokens, then)| match bytes.checked_sub(then) {
            Some(added) => tokens + added / 3,
            None => tokens * bytes / then,
        });
        Ok((request, calibrated.max(bytes / BYTES_PER_TOKEN)))
    }
}

/// The same request would get the same reply again.
fn advice(kind: FaultKind) -> Option<&'static str> {
    match kind {
        FaultKind::OutputLimit => Some(
            "Your reply hit the output limit and was discarded. Be briefer, or write long text to a file in several calls.",
        ),
        FaultKind::Empty => Some("Your reply was empty. Make a tool call, or give your final answer."),
        _ => None,
    }
}

#[derive(Default)]
struct Retries {
    made: u32,
    advised: bool,
    /// The requests of the tree that had been answered at the last 429.
    answered: u64,
}

impl Retries {
    /// How long to wait before trying again, if that is worth it.
    fn next(&mut self, fault: &Fault, has_fallback: bool) -> Option<Duration> {
        let most = match fault.kind {
            FaultKind::Empty | FaultKind::OutputLimit => 3,
            FaultKind::Passing | FaultKind::RateLimit if has_fallback => 3,
            FaultKind::Passing => 5,
            FaultKind::RateLimit => 12,
            _ => 0,
        };
        let backoff = (FIRST_DELAY * 2u32.pow(self.made.min(10))).min(LONGEST_DELAY);
        self.made += 1;
        // The jitter keeps many agents from coming back at the same moment.
        let jitter = fastrand::f64() / 4.0;
        (self.made <= most)
            .then(|| fault.wait.map_or(backoff.mul_f64(1.0 - jitter), |asked| asked + FIRST_DELAY.mul_f64(jitter)))
    }
}
