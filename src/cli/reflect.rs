//! `eva reflect`.

use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::rc::Rc;

use super::flags::TaskFlags;
use super::output::{self, say};
use crate::error::{At, Result};
use crate::folder::absolute;
use crate::home::Home;
use crate::reflect::{Aim, News, Options, hub};

/// Marks the process that `--background` has started.
const DETACHED: &str = "EVA_REFLECT_DETACHED";

#[derive(clap::Args)]
pub struct Arguments {
    /// Scripts (.lua), schedules (.json) and folders of them [default: reflect/ and schedules/ in the home]
    #[arg(value_name = "PATH")]
    pub paths: Vec<PathBuf>,
    /// Call each `check` for what there is now and print its tasks; start, change and remember nothing
    #[arg(long, conflicts_with_all = ["listen", "stay", "background"])]
    pub dry_run: bool,
    /// Take webhooks here, as events; needs EVA_WEBHOOK_TOKEN
    #[arg(long, value_name = "[HOST:]PORT")]
    pub listen: Option<String>,
    /// Go on when no trigger is left, as more may be added
    #[arg(long)]
    stay: bool,
    #[command(flatten)]
    pub flags: TaskFlags,
}

/// A trigger is known by its path. That of a link stays the link's, which may be pointed elsewhere.
pub fn trigger_path(path: &Path) -> Result<PathBuf> {
    let whole = std::path::absolute(path).input_at(path)?;
    match whole.parent().zip(whole.file_name()).filter(|_| !whole.is_dir()) {
        Some((folder, name)) => Ok(absolute(folder).input_at(path)?.join(name)),
        None => absolute(&whole).input_at(path),
    }
}

pub fn options(paths: &[PathBuf], flags: &TaskFlags, aim: Aim) -> Result<Options> {
    let mut paths = paths.iter().map(|path| trigger_path(path)).collect::<Result<Vec<_>>>()?;
    paths.sort();
    Ok(Options { paths, launch: flags.launch(None, None)?, wait: flags.wait, aim, ..Options::default() })
}

pub async fn run(home: &Rc<Home>, Arguments { paths, dry_run, listen, stay, flags }: Arguments) -> Result<u8> {
    let options = Options { listen, stay, ..options(&paths, &flags, if dry_run { Aim::Trial } else { Aim::Watch })? };
    let detached = std::env::var_os(DETACHED).is_some();
    if detached {
        let _ = rustix::process::setsid();
    } else if options.launch.background {
        return detach(home);
    }
    let tell = move |news| match news {
        News::Line(line) => say(line),
        News::Ready(line) => {
            say(&line);
            let _ = output::print(detached.then_some(line));
        }
        News::Row(row) if dry_run || flags.json => {
            let line =
                |row: &serde_json::Value| format!("{}: {}", row["trigger"].as_str().unwrap_or_default(), row["task"]);
            let _ = output::rows(flags.json, [row], line);
        }
        News::Row(_) => {}
    };
    hub::run(home.clone(), options, Box::new(tell)).await
}

/// Returns once a process that outlives this one is ready.
fn detach(home: &Home) -> Result<u8> {
    let path = home.path.join("reflect.log");
    let log = std::fs::File::options().append(true).create(true).open(&path).at(&path)?;
    let start = log.metadata().at(&path)?.len() as usize;
    let mut command = crate::sandbox::own_command().at("eva")?;
    command.args(std::env::args_os().skip(1)).envs(std::env::vars_os()).env(DETACHED, "1");
    let mut process = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log).spawn().at("eva")?;
    let ready = process.stdout.take().and_then(|said| std::io::BufReader::new(said).lines().next());
    say(String::from_utf8_lossy(std::fs::read(&path).at(&path)?.get(start..).unwrap_or_default()));
    if ready.is_none() {
        return Ok(process.wait().at("eva")?.code().unwrap_or(1) as u8);
    }
    say(format_args!("it writes to {}, and `kill {}` ends it", path.display(), process.id()));
    Ok(0)
}
