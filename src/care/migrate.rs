//! Brings a home of an older format up to date, after a backup. Each step can be taken again after a crash.

use std::path::PathBuf;

use crate::error::{At, Error, Kind, Result};
use crate::folder::entries;
use crate::home::format::{self, FORMAT};
use crate::home::{Home, database};
use crate::journal::Writer;
use crate::task::bulletin::{Entry, HomeEvent};
use crate::task::index;
use crate::task::state::State;

/// The first leads from format 1 to 2.
const STEPS: [fn(&Home) -> Result<()>; FORMAT as usize - 1] = [add_feedback];

/// A journal that some process is writing.
pub fn in_use(home: &Home) -> Option<PathBuf> {
    ["journal", "triggers"]
        .iter()
        .flat_map(|folder| entries(&home.path.join(folder)))
        .find(|file| file.is_file() && Writer::is_held(file))
}

/// Gives the backup, unless another process has done it all meanwhile.
pub fn run(home: &mut Home) -> Result<Option<PathBuf>> {
    let _lock = database::lock(&home.path.join("format.lock"))?;
    home.format = format::read(&home.path)?.unwrap_or(FORMAT);
    if home.format == FORMAT {
        return Ok(None);
    } else if let Some(file) = in_use(home) {
        let cause = format!(
            "this home must go from format {} to {FORMAT}, but an older eva is using {}",
            home.format,
            file.display()
        );
        return Err(Error::new(Kind::Busy, cause).hint("let its tasks end, and stop its `eva reflect`"));
    }
    let backup = home.folder("backups")?.join(format!("format-{}-{}.tar.gz", home.format, crate::units::new_id()));
    super::backup::write(home, &backup)?;
    for step in STEPS.iter().skip((home.format as usize).saturating_sub(1)) {
        step(home)?;
    }
    home.format = FORMAT;
    format::write(&home.path, FORMAT)?.sync_all().at(&home.path).map(|()| Some(backup))
}

fn add_feedback(home: &Home) -> Result<()> {
    let ended = index::listed(
        home,
        "WHERE state != 'running' AND NOT backstage AND id NOT IN (SELECT task FROM feedback)",
        [],
    )?;
    let mut journal = Writer::open(&home.journal())?;
    // A damaged journal is the audit's to report, and must not keep the rest of the home shut.
    for (time, state) in ended.into_iter().filter_map(|task| Some((task.time, State::of(home, &task.id).ok()?))) {
        let entry = Entry { time, ..Entry::of(&state.origin, HomeEvent::Feedback(state.feedback().into())) };
        journal.append(serde_json::to_string(&entry).at(home.journal())?)?;
    }
    journal.sync()
}
