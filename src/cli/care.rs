//! `eva backup`, `restore`, `upgrade`, `gc` and `doctor`.

use std::path::Path;
use std::rc::Rc;

use super::output::{self, Format, say};
use crate::care::doctor::{self, Finding};
use crate::care::{backup, gc, migrate, restore, upgrade};
use crate::error::Result;
use crate::home::Home;
use crate::home::format::FORMAT;
use crate::journal::audit::Audit;
use crate::units::Span;

#[derive(clap::Args)]
pub struct Gc {
    /// Keep the tasks that were at work within this time [default: `keep` in the config, or 30d]
    #[arg(long, value_name = "DURATION")]
    keep: Option<Span>,
    /// Also remove old tasks that have files in a workspace of their own
    #[arg(long)]
    with_work: bool,
    /// Only count
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    format: Format,
}

/// Every command opens the home so.
pub fn open_home() -> Result<Rc<Home>> {
    let mut home = Home::open()?;
    if let Some(backup) = (home.format < FORMAT).then(|| migrate::run(&mut home)).transpose()?.flatten() {
        say(format_args!("the home now has format {FORMAT}; {} has it as it was", backup.display()));
    }
    Ok(home.into())
}

fn verdict(what: String, Audit { tasks, problems, .. }: &Audit) -> Result<u8> {
    problems.iter().for_each(say);
    say(format_args!(
        "{what}, with {tasks} tasks{}",
        if problems.is_empty() { "" } else { " and the damage named above" }
    ));
    Ok(u8::from(!problems.is_empty()))
}

pub fn backup(home: &Home, file: &Path) -> Result<u8> {
    verdict(format!("{} has the home, but for its `env` file", file.display()), &backup::write(home, file)?)
}

pub fn restore(home: &Home, file: &Path) -> Result<u8> {
    let (label, audit) = restore::restore(home, file)?;
    if label.home != home.path {
        say(format_args!(
            "tasks remember their directories, so those under {} cannot go on from here",
            label.home.display()
        ));
    }
    verdict(format!("{} is the home of {}", home.path.display(), label.time), &audit)
}

pub async fn upgrade(home: &Home, binary: &Path) -> Result<u8> {
    upgrade::run(home, binary, say).await.map(|()| 0)
}

pub fn gc(home: &Home, Gc { keep, with_work, dry_run, format }: Gc) -> Result<u8> {
    let swept = gc::run(home, gc::Options { keep: keep.unwrap_or(home.config.keep).0, with_work, dry_run })?;
    let line = |gc::Swept { tasks, spared, bytes }: &gc::Swept| {
        let (verb, bytes) =
            (if dry_run { "would remove" } else { "removed" }, bytesize::ByteSize(*bytes).display().si());
        format!("{verb} {tasks} tasks and {bytes}; {spared} old tasks are still needed")
    };
    output::rows(format.json, [swept], line).map(|()| 0)
}

pub async fn doctor(Format { json }: Format) -> Result<u8> {
    let mut code = 0;
    let mut tell = |finding: Finding| {
        code |= u8::from(!finding.ok);
        let Finding { check, ok, detail, cure } = &finding;
        let mark = if *ok { output::paint(output::GOOD, "ok     ") } else { output::paint(output::BAD, "PROBLEM") };
        let text = crate::text::printable(&format!(
            "{check}: {detail}{}",
            cure.as_ref().map_or(String::new(), |cure| format!("\ncure: {cure}"))
        ))
        .replace('\n', "\n         ");
        output::show(if json { format!("{}\n", serde_json::json!(finding)) } else { format!("{mark}  {text}\n") });
    };
    let home = open_home();
    tell(Finding::new(
        "home",
        home.as_ref().map(|home| home.path.display().to_string()).map_err(Clone::clone),
        "mend the file",
    ));
    if let Ok(home) = home {
        doctor::examine(&home, &mut tell).await;
    }
    Ok(code)
}
