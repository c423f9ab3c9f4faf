//! Lines that a person types.

use std::path::PathBuf;

use rustix::termios::{self, OptionalActions, QueueSelector};
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};
use tokio::signal::unix::{SignalKind, signal};

use crate::error::{At, Result};

pub enum Typed {
    Line(String),
    /// Ctrl-C.
    Cancel,
    /// Ctrl-D, or SIGTERM.
    End,
}

/// Begins with the lines in `history`, and leaves adding to them to the caller.
pub async fn read(prompt: &'static str, history: Option<PathBuf>) -> Result<Typed> {
    let (modes, mut terminate) =
        (termios::tcgetattr(std::io::stdin()).at("the terminal")?, signal(SignalKind::terminate()).at("SIGTERM")?);
    let typed = tokio::task::spawn_blocking(move || {
        let mut editor = editor()?;

        let _ = history.map(|file| editor.load_history(&file));
        editor.readline(prompt)
    });
    tokio::select! {
        typed = typed => match typed.at("the terminal")? {
            Err(ReadlineError::Interrupted) => Ok(Typed::Cancel),
            Err(ReadlineError::Eof) => Ok(Typed::End),
            line => line.map(Typed::Line).at("the terminal"),
        },
        // The editor cannot be called off, so what it has done to the terminal is undone here.
        _ = terminate.recv() => {
            super::output::show("\x1b[?2004l\r\n");
            termios::tcsetattr(std::io::stdin(), OptionalActions::Now, &modes).at("the terminal").map(|()| Typed::End)
        }
    }
}

fn editor() -> rustyline::Result<DefaultEditor> {
    DefaultEditor::with_config(Config::builder().max_history_size(1000)?.build())
}

pub fn remember(history: &std::path::Path, line: &str) -> Result<()> {
    let mut editor = editor().at(history)?;
    editor.add_history_entry(line).and_then(|_| editor.append_history(history)).at(history)
}

/// What was typed before a question was there is no answer to it.
pub fn drop_typed_ahead() {
    let _ = termios::tcflush(std::io::stdin(), QueueSelector::IFlush);
}
