//! `eva schedule`.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::flags::TaskFlags;
use super::output::{self, say};
use super::reflect::{options, trigger_path};
use crate::error::{At, Error, Result};
use crate::home::Home;
use crate::reflect::book::{Memory, id_of};
use crate::reflect::schedule::Schedule;
use crate::reflect::{Aim, News, calendar, hub};
use crate::task::index;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the times at which a schedule fires
    Next {
        /// A schedule's file, or its name in the home
        file: PathBuf,
        /// Such as 2027-03-01T09:00:00Z, or 2027-03-01 in the schedule's zone [default: now]
        #[arg(long, value_name = "TIME")]
        from: Option<String>,
        /// How many
        #[arg(long, value_name = "N", default_value = "5")]
        count: usize,
        /// One JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Show each schedule's last and next run
    List {
        /// Files and folders [default: those in the home]
        #[arg(value_name = "PATH")]
        paths: Vec<PathBuf>,
        /// One JSON object a line
        #[arg(long)]
        json: bool,
    },
    /// Run a schedule's task now, and deliver its answer
    Run {
        /// A schedule's file, or its name in the home
        file: PathBuf,
        #[command(flatten)]
        flags: Box<TaskFlags>,
    },
}

pub async fn run(home: &Rc<Home>, command: Command) -> Result<u8> {
    let find = |file: &Path| {
        let named = home.path.join("schedules").join(file).with_extension("json");
        let is_named = |path: &PathBuf| Schedule::load(path).is_ok_and(|schedule| Path::new(&schedule.name) == file);
        let by_name = || crate::reflect::survey::list(&[home.path.join("schedules")]).into_iter().find(is_named);
        trigger_path(
            &[file.into(), named]
                .into_iter()
                .find(|path: &PathBuf| path.exists())
                .or_else(by_name)
                .unwrap_or(file.into()),
        )
    };
    match command {
        Command::Next { file, from, count, json } => next(&find(&file)?, from, count, json),
        Command::List { paths, json } => list(home, &paths, json),
        Command::Run { file, flags } => run_now(home, find(&file)?, &flags).await,
    }
}

fn next(file: &Path, from: Option<String>, count: usize, json: bool) -> Result<u8> {
    let Schedule { calendar, enabled, words, .. } = Schedule::load(file)?;
    let start = match &from {
        Some(text) => calendar::moment(text.trim(), &calendar.zone)
            .ok_or_else(|| Error::usage(format!("--from {text} is no time; write it like 2027-03-01T09:00:00Z")))?,
        None => Timestamp::now(),
    };
    let first = calendar.after(start);
    if first.is_none() && from.is_none() {
        return Err(format!("the schedule {words:?} is past, so it can never fire")).input_at(file);
    }
    (!enabled).then(|| say("it is not enabled; these are the times that it would have"));
    let times = std::iter::successors(first, |time| calendar.after(*time).filter(|_| !calendar.once)).take(count);
    let rows = times.map(|time| json!({"time": calendar.show(time)}));
    output::rows(json, rows, |row| row["time"].as_str().unwrap_or_default().into()).map(|()| 0)
}

fn list(home: &Home, paths: &[PathBuf], json: bool) -> Result<u8> {
    let mut paths = paths.iter().map(|path| trigger_path(path)).collect::<Result<Vec<_>>>()?;
    paths.iter().try_for_each(|path| path.metadata().input_at(path).map(drop))?;
    if paths.is_empty() {
        paths = home.trigger_folders().into();
    }
    let row = |file: PathBuf| {
        let found = Schedule::load(&file).and_then(|schedule| Ok((schedule, Memory::read(home, &id_of(&file))?)));
        let (Schedule { name, words, calendar, enabled, .. }, memory) = match found {
            Ok(found) => found,
            Err(error) => return json!({"file": file, "error": error.to_string()}),
        };
        let (state, paused) = (&memory.state, memory.health.pause.is_some());
        let is_over = calendar.once && state["words"] == words && state["due"].is_null();
        let next =
            calendar.after(Timestamp::now()).filter(|_| enabled && !paused && !is_over).map(|time| calendar.show(time));
        let (mut last, open) = (state["last"].clone(), memory.items.values().find_map(|item| item.work.job()));
        let dir = open.map(|job| job.dir.clone()).or(last["dir"].as_str().map(Into::into));
        // A task can go on without its schedule hearing of it.
        match dir.as_ref().map(|dir| index::find(home, dir).and_then(|id| index::observe(home, &id))) {
            Some(Ok(task)) => (last["state"], last["dir"]) = (json!(task.phase), json!(dir)),
            _ if open.is_some() => last["state"] = "queued".into(),
            _ => {}
        }
        json!({"name": name, "file": file, "schedule": words, "enabled": enabled, "paused": paused,
            "last": last["time"], "state": last["state"], "dir": last["dir"], "next": next})
    };
    let line = |row: &Value| {
        let text = |key: &str| row[key].as_str().unwrap_or("-").to_owned();
        let idle = if row["paused"] == true {
            "  (paused)"
        } else if row["enabled"] == false {
            "  (not enabled)"
        } else {
            ""
        };
        let whole =
            || format!("{:24} last {:25} {:11} next {}{idle}", text("name"), text("last"), text("state"), text("next"));
        row["error"].as_str().map_or_else(whole, Into::into)
    };
    let files =
        crate::reflect::survey::list(&paths).into_iter().filter(|file| crate::reflect::schedule::is_schedule(file));
    output::rows(json, files.map(row), line).map(|()| 0)
}

async fn run_now(home: &Rc<Home>, file: PathBuf, flags: &TaskFlags) -> Result<u8> {
    Schedule::load(&file)?;
    let (options, json) = (options(&[file], flags, Aim::RunNow)?, flags.json);
    if options.launch.background {
        return Err(Error::usage("`eva schedule run` waits in order to deliver, so it takes no --background"));
    }
    let tell = move |news| match news {
        News::Line(line) | News::Ready(line) => say(line),
        News::Row(mut row) if json => {
            row.as_object_mut().and_then(|row| row.shift_remove("event"));
            drop(output::print([row]))
        }
        News::Row(row) => drop(output::print(row["result"].as_str())),
    };
    hub::run(home.clone(), options, Box::new(tell)).await
}
