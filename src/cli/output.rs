//! The only place that prints.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::path::Path;

use serde::Serialize;

use crate::error::{At, Result};
use crate::text::printable;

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
    match lines.into_iter().map(|line| line.to_string()).try_for_each(write).and_then(|()| out.flush()) {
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
