//! Tries a new binary on a copy of the home, puts it in this one's place, and sees `eva reflect` over to it.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::error::{At, Error, Kind, Result};
use crate::folder;
use crate::home::{Home, database, format};
use crate::journal::audit;
use crate::reflect::handover::{self, Upgrade};

const TIME_FOR_TRIAL: Duration = Duration::from_secs(1800);
/// A script's callback may take ten minutes, and is not cut short.
const TIME_TO_HAND_OVER: Duration = Duration::from_secs(660);
const TIME_TO_START: Duration = Duration::from_secs(10);

pub async fn run(home: &Home, binary: &Path, tell: impl Fn(String)) -> Result<()> {
    let _lock = database::lock(&home.path.join("upgrade.lock"))?;
    let path = crate::sandbox::system::own_file().ok_or("its path is not known").at("eva")?;
    // What is tried is the copy that will be installed.
    let (candidate, previous) = (path.with_file_name(".eva-candidate"), path.with_added_extension("previous"));
    fs::metadata(binary)
        .and_then(|found| found.is_file().then_some(()).ok_or(std::io::ErrorKind::IsADirectory.into()))
        .input_at(binary)?;
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path)).at(&path)?;
    fs::File::open(binary).and_then(|mut from| std::io::copy(&mut from, &mut draft)).input_at(binary)?;
    fs::metadata(&path)
        .and_then(|own| draft.as_file().set_permissions(own.permissions()))
        .and_then(|()| draft.as_file().sync_all())
        .at(&path)?;
    draft.persist(&candidate).at(&candidate)?;
    let refuse = |error: Error| {
        let _ = fs::remove_file(&candidate);
        Error::new(
            if error.kind == Kind::Busy { Kind::Busy } else { Kind::Fault },
            format!("{} was not installed: {error}", binary.display()),
        )
    };
    tell(try_out(home, &candidate).await.map_err(refuse)?);
    let upgrade = Upgrade {
        binary: fs::metadata(&candidate).at(&candidate)?.ino(),
        previous: Some(previous.clone()),
        path: path.clone(),
        error: None,
    };
    let running = handover::running(home, &path);
    folder::remove_all(&previous)?;
    fs::hard_link(&path, &previous).at(&previous)?;
    upgrade.save(home)?;
    fs::rename(&candidate, &path)
        .and_then(|()| fs::File::open(path.parent().unwrap_or(&path))?.sync_all())
        .at(&path)?;
    handover::ring(home)?;
    for lock in &running {
        await_handover(home, &upgrade, lock).await?;
    }
    let taken_over = if running.is_empty() { "" } else { ", and `eva reflect` runs it" };
    tell(format!("{} is the new binary{taken_over}; the old one is {}", path.display(), previous.display()));
    Ok(())
}

/// An exit code alone would let any program pass, so each answer is compared with what this eva finds.
async fn try_out(home: &Home, candidate: &Path) -> Result<String> {
    let scratch = folder::private(&home.folder("backups")?, "upgrade-")?;
    let (backup, copy) = (home.path.join("backups/before-upgrade.tar.gz"), scratch.path().join("home"));
    let known = super::backup::write(home, &backup)?;
    super::restore::restore(&Home::at(&copy, &home.user)?, &backup)?;
    let ask = async |arguments: &[&str]| {
        let mut command = tokio::process::Command::new(candidate);
        command.args(arguments).env("EVA_HOME", &copy).stdin(Stdio::null()).kill_on_drop(true);
        let output =
            tokio::time::timeout(TIME_FOR_TRIAL, command.output()).await.at("its trial")?.at("it does not start")?;
        let [said, complaint] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        let failure = format!(
            "`eva {}` on a copy of the home ended with {}\n{}",
            arguments.join(" "),
            output.status,
            crate::text::tail(&(said.clone() + &complaint), 3000)
        );
        output.status.success().then_some(said).ok_or(Error::fault(failure))
    };
    let found: serde_json::Value =
        serde_json::from_str(&ask(&["audit", "verify", "--json", "--head", &known.head]).await?).unwrap_or_default();
    if found["tasks"] != known.tasks {
        return Err(Error::fault("it is no eva, or does not find this home's tasks"));
    }
    for command in [["ls", "--json"], ["approve", "--json"], ["skill", "list"], ["snapshot", "list"]] {
        ask(&command).await?;
    }
    let packs = crate::harness::pack::all_in(&copy.join("scenarios"))?.len();
    if packs > 0 && !ask(&["test"]).await?.contains(&format!(" {packs} passed")) {
        return Err(Error::fault(format!("it did not run the home's {packs} packs")));
    }
    // The old binary could not go on with its tasks in a home that has been migrated.
    let migrates = !format::read(&copy).is_ok_and(|format| format == Some(home.format));
    if migrates && super::migrate::in_use(home).is_some() {
        return Err(Error::new(
            Kind::Busy,
            "it changes the home's format, so `eva reflect` and all tasks must end first",
        ));
    } else if let Some(problem) = (!migrates)
        .then(|| audit::verify(&Home::bare(copy.clone(), home.user.clone()), Some(&known.head)))
        .transpose()?
        .and_then(|audit| audit.problems.into_iter().next())
    {
        return Err(Error::fault(format!("it damaged the copy of the home: {problem}")));
    }
    Ok(format!("it opened a copy of the home, with {} tasks, and passed its {packs} packs", known.tasks))
}

async fn await_handover(home: &Home, upgrade: &Upgrade, lock: &Path) -> Result<()> {
    let (began, mut alive) = (Instant::now(), Instant::now());
    loop {
        let holder = handover::holder(lock);
        alive = if crate::journal::Writer::is_held(lock) { Instant::now() } else { alive };
        let went_back = |reason: &str| Err(Error::fault(format!("the old binary is back in its place: {reason}")));
        match Upgrade::read(home).and_then(|now| now.error) {
            Some(reason) => return went_back(&reason),
            None if holder.is_some_and(|holder| holder.binary == upgrade.binary) => return Ok(()),
            None if alive.elapsed() > TIME_TO_START => {
                let reason = "`eva reflect` ended during the handover, and must be started again";
                return upgrade.go_back(home, reason).and_then(|()| went_back(reason));
            }
            None if began.elapsed() > TIME_TO_HAND_OVER => {
                return Err(Error::fault("the new binary is installed, but `eva reflect` has not gone over to it yet"));
            }
            None => tokio::time::sleep(Duration::from_millis(10)).await,
        }
    }
}
