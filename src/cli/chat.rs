//! `eva` on a terminal: a task with a round for each thing that a person says.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use tokio::signal::unix::{SignalKind, signal};

use super::flags::TaskFlags;
use super::keyboard::{self, Typed};
use super::output::{self, BAD, FAINT, NOTABLE, paint, show};
use crate::agent::Agent;
use crate::error::{At, Error, Result};
use crate::gate::Usage;
use crate::home::Home;
use crate::model::catalog;
use crate::store::Digest;
use crate::task::event::{Event, MessageKind};
use crate::task::launch::{Report, is_interruption};
use crate::task::settings::Launch;
use crate::task::status::{Phase, Status};
use crate::task::{account, dir, index, mail};
use crate::text::printable;

const LINES_RECALLED: usize = 20;

struct Conversation<'a> {
    home: &'a Rc<Home>,
    launch: Launch,
    last: Option<Report>,
    /// What had been spent when the person last spoke.
    spent: Usage,
}

/// `resume` is the task to pick up, or with none, the latest conversation in this folder.
pub async fn run(home: &Rc<Home>, resume: Option<Option<PathBuf>>, flags: TaskFlags) -> Result<u8> {
    let launch = Launch { attended: true, ..flags.launch(None, None)? };
    if launch.background || launch.again || flags.json || !flags.wait.0.is_zero() {
        return Err(Error::usage("a conversation takes none of --background, --again, --wait and --json")
            .hint("`eva run PROMPT` does"));
    }
    let here = format!("chat-{}-", Digest::of(launch.cwd.as_os_str().as_encoded_bytes()).short());
    let mut conversation = Conversation { home, launch, last: None, spent: Usage::default() };
    match resume {
        Some(task) => conversation.pick_up(&task.map_or_else(|| latest(home, &here), Ok)?)?,
        None => conversation.begin(&here)?,
    }
    // A terminal that closes stops the round, as SIGTERM does.
    let mut hangup = signal(SignalKind::hangup()).at("SIGHUP")?;
    tokio::task::spawn_local(async move {
        hangup.recv().await;
        rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::TERM)
    });
    conversation.hold().await?;
    if let Some(Report { status: Status { id, .. }, .. }) = conversation.last {
        show(paint(FAINT, &format!("`eva --resume {id}` picks this up, and `eva diff {id}` shows its changes")) + "\n");
    }
    Ok(0)
}

fn latest(home: &Home, here: &str) -> Result<PathBuf> {
    let dirs = crate::folder::entries(&home.path.join("tasks"))
        .filter(|dir| dir.file_name().is_some_and(|name| name.to_string_lossy().starts_with(here)));
    let latest = dirs.filter_map(|dir| Some((dir.join(dir::OUTPUT).metadata().ok()?.modified().ok()?, dir))).max();
    let none =
        || Error::usage("there has been no conversation in this folder").hint("`eva --resume TASK` picks up any task");
    latest.map(|(_, dir)| dir).ok_or_else(none)
}

impl Conversation<'_> {
    fn begin(&mut self, here: &str) -> Result<()> {
        let Launch { agent, model, policy, dir, .. } = &mut self.launch;
        let of_model = || Ok(catalog::find(self.home, &catalog::choose(self.home, model.as_deref(), None)?)?.id);
        let (who, policy) =
            (agent.clone().map_or_else(of_model, Ok::<_, Error>)?, policy.as_deref().unwrap_or("default"));
        *dir = self.home.path.join("tasks").join(format!("{here}{}", crate::units::new_id()));
        show(
            paint(FAINT, &format!("{who}, under the policy {policy}. Ctrl-C stops a round, and Ctrl-D leaves.")) + "\n",
        );
        Ok(())
    }

    fn pick_up(&mut self, task: &Path) -> Result<()> {
        let state = index::observe(self.home, &index::find(self.home, task)?)?;
        if !state.origin.takes_replies() || !state.origin.lineage.ancestors.is_empty() {
            return Err(
                Error::usage("neither a map nor a child can be a conversation").hint("`eva reply` speaks to a child")
            );
        }
        let account = account::rebuild(&self.home.task_journal(&state.origin.id))?.replace(account::ROUND_END, "");
        let lines: Vec<_> = account.lines().collect();
        show(paint(FAINT, &lines[lines.len().saturating_sub(LINES_RECALLED)..].join("\n")) + "\n");
        (self.launch.dir, self.last) = (state.origin.dir.clone(), Some(state.report()));
        Ok(())
    }

    async fn hold(&mut self) -> Result<()> {
        let (history, secrets) = (self.home.path.join("history"), catalog::secrets(self.home));
        loop {
            let said = match self.ask_approval().await? {
                Some(Typed::Line(_)) => None,
                Some(Typed::End) => return Ok(()),
                Some(Typed::Cancel) | None => match keyboard::read("\n> ", Some(history.clone())).await? {
                    Typed::Line(line) if !line.trim().is_empty() => Some(line),
                    Typed::End => return Ok(()),
                    _ => continue,
                },
            };
            if let Some(line) = &said {
                keyboard::remember(&history, &secrets.mask(line))?;
                self.spent = self.last.as_ref().map(|last| last.status.usage).unwrap_or_default();
            }
            match self.round(said).await {
                Ok(report) if report.status.error.as_deref().is_some_and(is_interruption) => return Ok(()),
                Ok(report) => self.last = Some(report),
                Err(error) if self.last.is_none() => return Err(error),
                Err(error) => drop(show(paint(BAD, &error.to_string()) + "\n")),
            }
        }
    }

    /// Ctrl-C refuses, and leaves the next word to the person. `None` if nothing is asked.
    async fn ask_approval(&mut self) -> Result<Option<Typed>> {
        let Some(id) = self.last.as_mut().and_then(|last| last.status.approval.take()) else { return Ok(None) };
        let Some(request) = index::pending(self.home)?.into_iter().find(|request| request.id == id) else {
            return Ok(None);
        };
        let child = request.dir.strip_prefix(self.launch.dir.join("tasks")).map_or("eva".into(), Path::to_string_lossy);
        show(paint(NOTABLE, &format!("{child} asks to {}", request.subject)) + "\n");
        keyboard::drop_typed_ahead();
        let typed = keyboard::read("allow? [y/N] ", None).await?;
        let approved = matches!(&typed, Typed::Line(line) if ["y", "yes"].contains(&&*line.trim().to_lowercase()));
        if let Some(Err(error)) = (!matches!(typed, Typed::End)).then(|| index::decide(self.home, &id, approved)) {
            // Somebody else has been quicker.
            show(paint(NOTABLE, &error.cause) + "\n");
        }
        Ok(Some(typed))
    }

    /// No process has the task between rounds, so each one opens it anew.
    async fn round(&self, said: Option<String>) -> Result<Report> {
        let launch = match &self.last {
            None => Launch { input: said, ..self.launch.clone() },
            Some(last) => Launch {
                only: Some(last.status.id.clone()),
                reply: said.map(|text| (mail::letter_name(false), text)),
                ..self.launch.clone()
            },
        };
        let screen = Rc::new(Screen::default());
        let (for_events, for_text) = (screen.clone(), screen.clone());
        let mut agent =
            Agent::open(self.home.clone(), launch, Box::new(move |event, lines| for_events.tell(event, lines)))?;
        agent.stream_to(Box::new(move |text| for_text.stream(text)));
        agent.run(agent.start()?, Default::default(), None).await?;
        let report = agent.task.state().report();
        screen.conclude(&report, self.spent);
        crate::evolve::probation::review(self.home, &agent.task).await.inspect(|notice| output::say(notice));
        Ok(report)
    }
}

/// The text that has been streamed since anything else was shown.
#[derive(Default)]
struct Screen(RefCell<String>);

impl Screen {
    fn stream(&self, text: &str) {
        show(&*printable(text));
        self.0.borrow_mut().push_str(text);
    }

    fn end_line(&self) -> String {
        let streamed = self.0.take();
        (!streamed.is_empty() && !streamed.ends_with('\n')).then(|| show("\n"));
        streamed
    }

    fn tell(&self, event: &Event, lines: &str) {
        let style = match event {
            Event::Message(message) if message.kind == MessageKind::Correction => NOTABLE,
            Event::Created(_) | Event::Message(_) | Event::ModelReplied { .. } => return,
            Event::ApprovalRequested { .. } | Event::ApprovalDecided { .. } => return,
            Event::ToolDenied { .. } | Event::ModelFailed { .. } | Event::Notice { .. } => NOTABLE,
            _ => FAINT,
        };
        self.end_line();
        show(paint(style, lines.trim_end()) + "\n");
    }

    fn conclude(&self, Report { status, result, .. }: &Report, before: Usage) {
        let streamed = self.end_line();
        let ending = match (status.state, status.error.as_deref().unwrap_or_default()) {
            _ if status.approval.is_some() => return,
            (Phase::Done, _) => result
                .as_ref()
                .filter(|result| !streamed.contains(result.trim()))
                .map(|result| printable(result.trim_end()).into()),
            (Phase::Waiting, _) => status.question.as_ref().map(|question| paint(NOTABLE, question)),
            (Phase::Stopped, _) => Some(paint(NOTABLE, "\nstopped")),
            (state, error) => Some(paint(BAD, &format!("{state}: {error}"))),
        };
        let spent = status.usage.beyond(before);
        let cost = if status.usage.usd > 0.0 {
            format!(", ${:.4} (${:.4} in all)", spent.usd, status.usage.usd)
        } else {
            String::new()
        };
        for line in ending.into_iter().chain([paint(FAINT, &format!("{} tokens{cost}", spent.tokens()))]) {
            show(line + "\n");
        }
    }
}
