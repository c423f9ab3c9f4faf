//! `eva knowledge`.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::output::{self, say};
use crate::error::{At, Error, Result};
use crate::folder::absolute;
use crate::home::Home;
use crate::memory::index::Hit;
use crate::memory::knowledge;
use crate::memory::search::{Effort, Search};
use crate::text::one_line;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// One JSON object a line
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Index files and folders, for the tasks that may read them
    Add {
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<PathBuf>,
    },
    /// Show the passages that best answer a question
    Search {
        #[arg(required = true)]
        text: Vec<String>,
        /// How many
        #[arg(long, value_name = "N", default_value = "10", value_parser = clap::value_parser!(u16).range(1..=1000))]
        count: u16,
    },
    /// Show what was added
    List,
    /// Take what was added out of the index
    Remove {
        #[arg(required = true, value_name = "PATH")]
        paths: Vec<PathBuf>,
    },
    /// Index all of it anew
    Rebuild,
}

pub async fn run(home: &Home, Arguments { command, json }: Arguments) -> Result<u8> {
    let question = if let Command::Search { text, .. } = &command { text.join(" ") } else { String::new() };
    let search = Search::new(home, &question, Effort::Thorough);
    let whole = |paths: &[PathBuf]| paths.iter().map(|path| absolute(path).input_at(path)).collect::<Result<Vec<_>>>();
    let all = || knowledge::roots(&search).map(|roots| Vec::from_iter(roots.into_iter().map(|(_, root)| root)));
    let outcome = match command {
        Command::Add { paths } => {
            let paths = whole(&paths)?;
            for path in &paths {
                path.metadata().input_at(path)?;
                (!path.starts_with(&home.path))
                    .then_some(())
                    .ok_or("lies in eva's home, which no task may read")
                    .input_at(path)?;
            }
            paths.iter().try_for_each(|path| knowledge::set(&search, path, true).map(drop))?;
            show(&search, &paths, json).await
        }
        Command::List => show(&search, &all()?, json).await,
        Command::Rebuild => {
            crate::memory::index::Index::discard(home)?;
            show(&search, &(all())?, json).await
        }
        Command::Remove { paths } => {
            let (paths, all) = (whole(&paths)?, all()?);
            if let Some(path) = paths.iter().find(|path| !all.contains(path)) {
                return Err(Error::usage(format!("{} was not added", path.display()))
                    .hint("`eva knowledge list` shows what was"));
            }
            paths.iter().try_for_each(|path| knowledge::set(&search, path, false).map(drop))
        }
        Command::Search { count, .. } => {
            let (hits, here) = (
                knowledge::find(&search, count.into(), |_| true, &|_| true).await?,
                crate::folder::here().unwrap_or_default(),
            );
            all()?.is_empty().then(|| say("nothing is indexed yet; `eva knowledge add PATH` does that"));
            let row = |Hit { entry, score, .. }| json!({"path": entry.source, "line": entry.line, "title": entry.title, "text": entry.text, "score": score});
            let line = |row: &Value| {
                let path = Path::new(row["path"].as_str().unwrap_or_default());
                format!(
                    "{}:{}: {}",
                    path.strip_prefix(&here).unwrap_or(path).display(),
                    row["line"],
                    one_line(row["text"].as_str().unwrap_or_default(), 800)
                )
            };
            output::rows(json, hits.into_iter().map(row), line)
        }
    };
    search.problems.take().into_iter().for_each(say);
    outcome.map(|()| 0)
}

/// Brings these up to date, and says what each has.
async fn show(search: &Search<'_>, paths: &[PathBuf], json: bool) -> Result<()> {
    for (shelf, root) in knowledge::roots(search)?.into_iter().filter(|(_, root)| paths.contains(root)) {
        knowledge::refresh(search, shelf, &root).await?;
        search.add_vectors(shelf).await?;
        let (files, passages) = search.index()?.size(shelf)?;
        output::rows(json, [json!({"path": root, "files": files, "passages": passages})], |_| {
            format!("{}: {passages} passages from {files} files", root.display())
        })?;
    }
    Ok(())
}
