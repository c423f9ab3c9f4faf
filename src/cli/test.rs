//! `eva test`.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Instant;

use super::output;
use crate::error::Result;
use crate::harness::pack;
use crate::harness::scratch::{Outcome, Runner};
use crate::home::Home;
use crate::text::printable;

#[derive(clap::Args)]
pub struct Arguments {
    /// Packs, and folders of them [default: scenarios/ in the home]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Run them under this policy in place of their own
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<String>,
    /// Also write the results here, as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// How many run at once [default: two for each core]
    #[arg(long, short, value_name = "N")]
    jobs: Option<std::num::NonZeroUsize>,
}

pub fn run(home: &Home, Arguments { paths, policy, junit, jobs }: Arguments) -> Result<u8> {
    let packs = pack::find(&if paths.is_empty() { vec![home.folder("scenarios")?] } else { paths })?;
    let (runner, began, next) = (Runner::new(home, policy)?, Instant::now(), AtomicUsize::new(0));
    let jobs = jobs.map_or(2 * std::thread::available_parallelism().map_or(1, usize::from), usize::from);
    output::print([format!("running {} pack{}", packs.len(), if packs.len() == 1 { "" } else { "s" })])?;
    let run_one = |folder: &Path| {
        let outcome = runner.run(folder);
        let word = problem(&outcome).map_or("ok", |(kind, _)| if kind == "error" { "ERROR" } else { "FAILED" });
        let _ = output::print([printable(&format!("test {} ... {word}", folder.display()))]);
        outcome
    };
    let work = || {
        Vec::from_iter(
            std::iter::from_fn(|| packs.get(next.fetch_add(1, Ordering::Relaxed)))
                .map(|folder| (folder, run_one(folder))),
        )
    };
    let mut outcomes: Vec<_> = std::thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs.min(packs.len())).map(|_| scope.spawn(work)).collect();
        workers
            .into_iter()
            .flat_map(|worker| worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    });
    outcomes.sort_by_key(|(folder, _)| *folder);

    let report = |(folder, outcome): &(&PathBuf, Outcome)| {
        let kept = |home: &PathBuf| {
            format!(
                "\nIts journals are kept: EVA_HOME={} eva ls",
                shlex::try_quote(&home.to_string_lossy()).unwrap_or_default()
            )
        };
        let (_, text) = problem(outcome)?;
        Some(
            printable(&format!(
                "\n---- {} ----\n{text}{}",
                folder.display(),
                outcome.kept.as_ref().map(kept).unwrap_or_default()
            ))
            .into_owned(),
        )
    };
    let reports: Vec<_> = outcomes.iter().filter_map(report).collect();
    let (failed, word) = (reports.len(), if reports.is_empty() { "ok" } else { "FAILED" });
    let summary =
        format!("\ntest result: {word}. {} passed; {failed} failed; in {:.2?}", packs.len() - failed, began.elapsed());
    output::print(reports.into_iter().chain([summary]))?;
    junit.iter().try_for_each(|file| crate::folder::write_named(file, &as_junit(&outcomes)))?;
    let errors = outcomes.iter().filter_map(|(_, outcome)| outcome.verdict.as_ref().err());
    Ok(errors.map(|error| error.exit_code()).max().unwrap_or((failed > 0).into()))
}

/// JUnit's name for it, and its text.
fn problem(outcome: &Outcome) -> Option<(&'static str, String)> {
    match &outcome.verdict {
        Ok(verdict) => verdict.difference.clone().map(|difference| ("failure", difference)),
        Err(error) => Some(("error", error.to_string())),
    }
}

fn as_junit(outcomes: &[(&PathBuf, Outcome)]) -> String {
    // XML 1.0 has no way to write most control characters.
    let escape = |text: &str| {
        let text = printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
        text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
    };
    let case = |(folder, outcome): &(&PathBuf, Outcome)| {
        let inner = problem(outcome).map_or(String::new(), |(kind, text)| {
            format!(
                "<{kind} message=\"{}\">{}</{kind}>",
                escape(text.lines().next().unwrap_or_default()),
                escape(&text)
            )
        });
        let (name, seconds) = (escape(&folder.to_string_lossy()), outcome.took.as_secs_f64());
        format!("  <testcase classname=\"eva\" name=\"{name}\" time=\"{seconds:.3}\">{inner}</testcase>\n")
    };
    let count = |wanted| {
        outcomes.iter().filter(|(_, outcome)| problem(outcome).is_some_and(|(kind, _)| kind == wanted)).count()
    };
    format!(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites><testsuite name=\"eva\" tests=\"{}\" failures=\"{}\" errors=\"{}\">\n{}</testsuite></testsuites>\n",
        outcomes.len(),
        count("failure"),
        count("error"),
        outcomes.iter().map(case).collect::<String>()
    )
}
