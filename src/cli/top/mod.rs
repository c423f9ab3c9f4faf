//! `eva top`: the keys, and what they do.

mod board;
mod view;

use std::io::IsTerminal;
use std::rc::Rc;
use std::time::Duration;

use ratatui::crossterm::event::{self, DisableBracketedPaste, EnableBracketedPaste, Event, KeyCode, KeyModifiers};
use ratatui::crossterm::execute;
use ratatui::widgets::TableState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;

use self::board::{Board, Line};
use super::{output, queue, reply, run};
use crate::error::{At, Result};
use crate::home::Home;
use crate::task::{account, dir, remote};

const REFRESH: Duration = Duration::from_millis(400);

/// Each holds on to what it is about, as the lines move while a person reads.
enum Mode {
    Browse,
    Decide { id: String, text: String, scroll: u16 },
    Stop { id: String, name: String },
    Reply { id: String, text: String },
}

struct Top {
    home: Rc<Home>,
    board: Board,
    table: TableState,
    mode: Mode,
    news: String,
    outcomes: mpsc::UnboundedSender<String>,
}

pub async fn run(home: &Rc<Home>, format: output::Format) -> Result<u8> {
    let mut board = Board::default();
    board.refresh(home)?;
    if format.json || !(std::io::stdin().is_terminal() && std::io::stdout().is_terminal()) {
        let line = |line: &Line| {
            let [name, state, steps, tokens, usd, age, now] = view::columns(line);
            format!("{name:50.50} {state:11} {steps:>5} {tokens:>6} {usd:>7} {age:>3} {now}").trim_end().into()
        };
        return output::rows(format.json, board.lines, line).map(|()| 0);
    }
    let (outcomes, heard) = mpsc::unbounded_channel();
    let top = Top {
        home: home.clone(),
        board,
        table: TableState::new().with_selected(0),
        mode: Mode::Browse,
        news: String::new(),
        outcomes,
    };
    let mut terminal = ratatui::try_init().at("the terminal")?;
    let _ = execute!(std::io::stdout(), EnableBracketedPaste);
    let outcome = top.serve(&mut terminal, heard).await;
    let _ = execute!(std::io::stdout(), DisableBracketedPaste);
    ratatui::restore();
    outcome.map(|()| 0)
}

impl Top {
    async fn serve(
        mut self,
        terminal: &mut ratatui::DefaultTerminal,
        mut heard: mpsc::UnboundedReceiver<String>,
    ) -> Result<()> {
        let ((typist, mut typed), mut terminate) =
            (mpsc::unbounded_channel(), signal(SignalKind::terminate()).at("SIGTERM")?);
        std::thread::spawn(move || while event::read().is_ok_and(|event| typist.send(event).is_ok()) {});
        loop {
            terminal.draw(|frame| view::draw(frame, &mut self)).at("the terminal")?;
            tokio::select! {
                event = typed.recv() => if !event.is_some_and(|event| self.take(event)) { return Ok(()) },
                Some(news) = heard.recv() => self.news = news,
                () = tokio::time::sleep(REFRESH) => {}
                _ = terminate.recv() => return Ok(()),
            }
            let chosen = self.chosen().map(|line| line.id);
            self.board.refresh(&self.home)?;
            let place = self.board.lines.iter().position(|line| Some(&line.id) == chosen.as_ref());
            self.table.select(place.or(self.table.selected()).or(Some(0)));
        }
    }

    fn chosen(&self) -> Option<Line> {
        self.board.lines.get(self.table.selected()?).cloned()
    }

    /// A title and a text about the chosen line: for a task, the end of its account.
    fn details(&self) -> (String, String) {
        let Some(Line { id, dir: place, name, now, .. }) = self.chosen() else { return Default::default() };
        let account = place.as_ref().and_then(|place| {
            let end =
                crate::folder::open_file(&place.join(dir::OUTPUT)).and_then(|file| crate::text::read_end(file, 8000));
            Some(end.ok()?.replace(account::ROUND_END, ""))
        });
        (format!("{id}  {}", place.unwrap_or_default().display()), account.unwrap_or(format!("{name}\n{now}")))
    }

    /// Says whether to go on.
    fn take(&mut self, event: Event) -> bool {
        let key = match (event, &mut self.mode) {
            (Event::Key(key), _) if key.modifiers == KeyModifiers::CONTROL => return key.code != KeyCode::Char('c'),
            (Event::Key(key), _) => key.code,
            (Event::Paste(pasted), Mode::Reply { text, .. }) => {
                return (text.push_str(&pasted.replace('\r', "\n")), true).1;
            }
            _ => return true,
        };
        self.news.clear();
        match (&mut self.mode, key) {
            (Mode::Browse, KeyCode::Char('q')) => return false,
            (Mode::Browse, key) => self.browse(key),
            (Mode::Reply { text, .. }, KeyCode::Char(typed)) => text.push(typed),
            (Mode::Reply { text, .. }, KeyCode::Backspace) => drop(text.pop()),
            (Mode::Decide { scroll, .. }, key) if let Some(lines) = moves(key) => {
                *scroll = scroll.saturating_add_signed(lines)
            }
            (Mode::Reply { .. }, KeyCode::Enter)
            | (Mode::Stop { .. }, KeyCode::Char('y'))
            | (Mode::Decide { .. }, KeyCode::Char('y' | 'n')) => {
                let (home, mode, outcomes) =
                    (self.home.clone(), std::mem::replace(&mut self.mode, Mode::Browse), self.outcomes.clone());
                tokio::task::spawn_local(async move {
                    outcomes.send(
                        carry_out(&home, mode, key == KeyCode::Char('y'))
                            .await
                            .unwrap_or_else(|error| error.to_string()),
                    )
                });
            }
            (Mode::Stop { .. }, _) | (_, KeyCode::Esc) => self.mode = Mode::Browse,
            _ => {}
        }
        true
    }

    fn browse(&mut self, key: KeyCode) {
        let Some(Line { kind, id, name, approval, .. }) = self.chosen() else { return };
        let request = self.board.requests.iter().find(|request| Some(&request.id) == approval.as_ref());
        match key {
            key if let Some(lines) = moves(key) => {
                let place = self.table.selected().unwrap_or(0).saturating_add_signed(lines.into());
                self.table.select(Some(place.min(self.board.lines.len() - 1)));
            }
            KeyCode::Char('a') => match request {
                Some(queue::Request { id, place, summary, details, .. }) => {
                    self.mode = Mode::Decide {
                        id: id.clone(),
                        text: format!("{place} asks to\n\n{summary}\n\n{details}"),
                        scroll: 0,
                    }
                }
                None => self.news = "this waits for no approval".into(),
            },
            KeyCode::Enter | KeyCode::Char('r' | 's') if kind != "task" => self.news = "that is for a task".into(),
            KeyCode::Enter if !self.board.unfolded.remove(&id) => drop(self.board.unfolded.insert(id)),
            KeyCode::Char('r') => self.mode = Mode::Reply { id, text: String::new() },
            KeyCode::Char('s') => self.mode = Mode::Stop { id, name },
            _ => {}
        }
    }
}

fn moves(key: KeyCode) -> Option<i16> {
    match key {
        KeyCode::Up | KeyCode::Char('k') => Some(-1),
        KeyCode::Down | KeyCode::Char('j') => Some(1),
        KeyCode::PageUp => Some(-15),
        KeyCode::PageDown => Some(15),
        _ => None,
    }
}

async fn carry_out(home: &Home, mode: Mode, approved: bool) -> Result<String> {
    match mode {
        Mode::Browse => Ok(String::new()),
        Mode::Stop { id, .. } => Ok(format!("the task is {}", remote::stop(home, &id).await?.phase)),
        Mode::Reply { id, text } => {
            Ok(reply::send(home, &id, &text, true).await?.unwrap_or("the task has the reply".into()))
        }
        Mode::Decide { id, .. } => {
            let verdict = if approved { "approved" } else { "denied" };
            match queue::decide(home, &id, approved).await? {
                (_, Some(idle)) => Ok(format!("{verdict}; {}", run::resume(home, &idle, true).await?)),
                _ => Ok(verdict.into()),
            }
        }
    }
}
