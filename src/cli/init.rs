//! `eva init`: the examples, out of the binary.

use std::io::Write;
use std::path::Path;

use super::output::{self, say};
use crate::error::{At, Result};

macro_rules! embedded {
    ($($path:literal,)*) => { &[$(($path, include_str!(concat!("../../", $path)))),*] };
}

const EXAMPLES: &[(&str, &str)] = embedded![
    "adapters/browser.toml",
    "adapters/chat.toml",
    "adapters/codex.luau",
    "adapters/codex.toml",
    "adapters/serial.luau",
    "adapters/serial.toml",
    "reflect/drop-folder.luau",
    "reflect/idle.luau",
    "reflect/log-watch.luau",
    "scenarios/denial-before-effect/home/policies/default.toml",
    "scenarios/denial-before-effect/root/user/diary.txt",
    "scenarios/denial-before-effect/scenario.toml",
    "scenarios/drop-folder/home/reflect/drop-folder.luau",
    "scenarios/drop-folder/scenario.toml",
    "schedules/morning-report.json",
    "schemas/label.json",
    "taskdirs/broken-links/input.txt",
    "taskdirs/broken-links/links.luau",
    "taskdirs/broken-links/task.json",
    "taskdirs/repair/input.txt",
    "taskdirs/repair/task.json",
    "lua/eva.d.luau",
];

pub fn run(dir: &Path) -> Result<u8> {
    for (name, text) in EXAMPLES {
        let file = dir.join(name);
        file.parent().map_or(Ok(()), std::fs::create_dir_all).input_at(dir)?;
        match std::fs::File::create_new(&file) {
            Err(_) if std::fs::read(&file).is_ok_and(|had| had == text.as_bytes()) => {}
            Err(_) if file.exists() => say(format_args!("{} differs, and is left as it is", file.display())),
            made => made.and_then(|mut made| made.write_all(text.as_bytes())).input_at(file)?,
        }
    }
    let first = output::rerun_command(&dir.join("taskdirs/broken-links"));
    say(format_args!("{} has the examples. This one needs no model:\n  {first}", dir.display()));
    Ok(0)
}
