//! The examples in `--help`, the man pages and the completions. No other run pays for them.

use std::path::PathBuf;

use clap::{Command, CommandFactory};

use super::{Cli, output};
use crate::error::{At, Result};

/// Each is shown for the command that it uses.
const EXAMPLES: &str = "\
eva --task-dir jobs/report --input 'Sum up yesterday' --max-usd 1
eva --policy read-only
eva --resume
eva run 'Fix the failing test' --done-when 'cargo test'
tail -n 200 app.log | eva run 'What went wrong?' --policy read-only
ls docs/*.md | eva map --input 'Proofread {}' --reduce 'List the three worst problems'
eva map --input 'Label this: {}' --schema label.json --out runs/labels --json first second
eva map --input 'Build and test {}' --on slurm --out runs/builds < packages.txt
eva reflect drop-folder.luau --dry-run
eva reflect --background
eva emit /deploy/done '{\"app\": \"shop\"}'
eva dead-letters retry --all
eva schedule next morning-report --count 3
eva service install --policy read-only
eva top
eva ls --json | jq 'select(.state == \"failed\")'
eva log jobs/report --follow --tree
eva diff jobs/repair --stat
eva undo jobs/repair src/main.rs
eva report jobs/repair --out repair.html
eva wait jobs/report jobs/repair
eva stop jobs/repair
eva reply jobs/report 'Shorter, please'
eva approve
eva deny ID
eva adapter import mcp.json
eva memory add 'Releases are cut on Tuesdays'
eva knowledge add docs
eva knowledge search 'How are refunds booked?'
eva skill search invoices
eva test scenarios --junit results.xml
eva record jobs/report scenarios/report
eva replay jobs/report --policy read-only
eva mcp serve --policy read-only
eva evolve propose ./change
eva snapshot list
eva backup ~/eva.tar.gz
eva restore ~/eva.tar.gz
eva upgrade target/release/eva
eva gc --keep 7d --dry-run
eva doctor
eva audit verify
eva init ~/eva-examples
eva completions zsh > _eva
eva man | man -l -
eva man --out ~/.local/share/man/man1";

const EXIT_CODES: &str =
    "Exit codes: 0 done, 1 failed, 2 bad usage or input, 3 waiting, 4 over budget, 5 unverified, 6 busy, 130 stopped";

fn examples(starts: &[&str]) -> String {
    let uses = |line: &&str| starts.iter().any(|start| format!("{line} ").contains(&format!("eva {start}")));
    EXAMPLES.lines().filter(uses).fold("Examples:".into(), |all, line| all + "\n  " + line)
}

pub(super) fn command() -> Command {
    let with_examples = |command: Command| {
        let examples = examples(&[&format!("{} ", command.get_name())]);
        command.after_help(examples)
    };
    Cli::command().mut_subcommands(with_examples).after_help(format!("{}\n\n{EXIT_CODES}", examples(&["--", "run "])))
}

pub fn completions(shell: clap_complete::Shell) -> Result<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command(), "eva", &mut script);
    output::print([String::from_utf8_lossy(&script)]).map(|()| 0)
}

pub fn man(out: Option<PathBuf>) -> Result<u8> {
    let (mut command, mut page) = (command().disable_help_subcommand(true), Vec::new());
    command.build();
    match out {
        Some(dir) => {
            std::fs::create_dir_all(&dir).and_then(|()| clap_mangen::generate_to(command, &dir)).input_at(dir)?
        }
        None => clap_mangen::Man::new(command)
            .render(&mut page)
            .at("man")
            .and_then(|()| output::print([String::from_utf8_lossy(&page)]))?,
    }
    Ok(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_and_every_example_parses() {
        for line in EXAMPLES.lines() {
            let words = shlex::split(&line[line.find("eva ").unwrap()..]).unwrap();
            command()
                .try_get_matches_from(words.iter().take_while(|word| !["|", ">", "<"].contains(&word.as_str())))
                .unwrap();
        }
        for command in command().get_subcommands() {
            assert!(command.get_after_help().unwrap().to_string().contains("eva "), "{}", command.get_name());
        }
    }
}
