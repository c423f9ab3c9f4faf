//! The only place that prints.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::sync::LazyLock;

use clap::builder::styling::{AnsiColor, Style};
use serde::Serialize;

use crate::error::{At, Result};
use crate::text::printable;

pub const GOOD: Style = AnsiColor::Green.on_default();
pub const BAD: Style = AnsiColor::Red.on_default();
pub const NOTABLE: Style = AnsiColor::Yellow.on_default();
pub const FAINT: Style = Style::new().dimmed();

#[derive(clap::Args)]
pub struct Format {
    /// One JSON object a line
    #[arg(long)]
    pub json: bool,
}

pub fn has_colour() -> bool {
    static HAS: LazyLock<bool> = LazyLock::new(|| {
        let is = |name, test: fn(&str) -> bool| std::env::var(name).is_ok_and(|value| test(&value));
        io::stdout().is_terminal() && !is("NO_COLOR", |value| !value.is_empty()) && !is("TERM", |value| value == "dumb")
    });
    *HAS
}

/// Anybody's text made harmless, and then given a style of eva's own.
pub fn paint(style: Style, text: &str) -> String {
    if has_colour() { format!("{style}{}{style:#}", printable(text)) } else { printable(text).into() }
}

/// Writes to standard output at once. The text must be harmless already.
pub fn show(text: impl AsRef<[u8]>) -> bool {
    io::stdout().write_all(text.as_ref()).and_then(|()| io::stdout().flush()).is_ok()
}

/// A line for a person, on standard error.
pub fn say(line: impl Display) {
    let _ = io::stderr().write_all(format!("{}\n", printable(line.to_string().trim_end())).as_bytes());
}

/// Lines on standard output: exact for a program, harmless for a terminal.
pub fn print(lines: impl IntoIterator<Item = impl Display>) -> Result<()> {
    let terminal = io::stdout().is_terminal();
    let mut out = io::BufWriter::new(io::stdout().lock());
    let write = |line: String| {
        let line = line.strip_suffix('\n').unwrap_or(&line);
        writeln!(out, "{}", if terminal { printable(line) } else { line.into() })
    };
    unless_closed(lines.into_iter().map(|line| line.to_string()).try_for_each(write).and_then(|()| out.flush()))
}

/// Very many lines that are known to be harmless.
pub fn stream(produce: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<()>) -> Result<()> {
    let (mut out, mut written) = (io::BufWriter::with_capacity(64 << 10, io::stdout().lock()), Ok(()));
    produce(&mut |line| {
        if written.is_ok() {
            written = out.write_all(line).and_then(|()| out.write_all(b"\n"));
        }
    })?;
    unless_closed(written.and_then(|()| out.flush()))
}

/// Sleeps, unless the reader of standard output goes.
pub fn is_closed_within(time: std::time::Duration) -> bool {
    use rustix::event::{PollFd, PollFlags, poll};
    poll(&mut [PollFd::new(&io::stdout(), PollFlags::empty())], time.try_into().ok().as_ref()) == Ok(1)
}

/// A reader that has gone wants no more, and no complaint.
fn unless_closed(written: io::Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.at("standard output"),
    }
}

/// Rows as JSON, one object a line, or each as `line` shows it.
pub fn rows<T: Serialize>(json: bool, rows: impl IntoIterator<Item = T>, line: impl Fn(&T) -> String) -> Result<()> {
    let shown = |row: T| {
        if json { serde_json::to_string(&row).unwrap_or_default() } else { printable(&line(&row)).replace('\n', " ") }
    };
    print(rows.into_iter().map(shown))
}

/// The command that makes a task go on, ready to paste.
pub fn rerun_command(dir: &Path) -> String {
    format!("eva --task-dir {}", shlex::try_quote(&dir.to_string_lossy()).unwrap_or_default())
}
