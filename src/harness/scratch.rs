//! Sets a pack up in a scratch folder, and has a process play it there with nothing of this one's environment.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use super::pack::{FILE, Pack};
use super::play::{PACK, Verdict};
use crate::error::{At, Error, Result};
use crate::folder::absolute;
use crate::gate::Policy;
use crate::home::Home;
use crate::home::cues::Cues;
use crate::home::stage::{self, Stage};

const PASSED_ON: [&str; 3] = ["PATH", "EVA_TEST_LANDLOCK_ABI", "TZDIR"];
/// The parts of a home that hold no key.
const SHAREABLE: [&str; 8] =
    ["policies", "adapters", "reflect", "schedules", "skills", "rules", "capabilities", "generations"];

/// What all packs of one command have in common.
pub struct Runner {
    real: [PathBuf; 2],
    /// Where a link in a pack may lead, besides the pack itself.
    shareable: Vec<PathBuf>,
    /// In place of each pack's own, with the files that it is read from.
    policy: Option<(String, Vec<PathBuf>)>,
    /// Whether verdicts tell the whole run, and no folder is kept.
    pub narrates: bool,
}

pub struct Outcome {
    pub verdict: Result<Verdict>,
    pub took: Duration,
    /// The scratch home of a pack that has failed.
    pub kept: Option<PathBuf>,
}

impl Runner {
    pub fn new(home: &Home, policy: Option<String>) -> Result<Self> {
        let here = crate::folder::here()?;
        let sources = |name: String| match Policy::load(&name, &here, &here, home, &|_| true) {
            Ok(policy) if Policy::is_path(&name) => Ok((policy.sources[0].to_string_lossy().into(), policy.sources)),
            Err(error) if Policy::is_path(&name) || home.path.join(format!("policies/{name}.toml")).exists() => {
                Err(error)
            }
            // A pack may have one of that name.
            loaded => Ok((name, loaded.map(|policy| policy.sources).unwrap_or_default())),
        };
        let policy = policy.map(sources).transpose()?;
        let shareable = SHAREABLE.iter().map(|name| home.path.join(name));
        let shareable = shareable.chain(crate::task::is_safe_workspace(&here, home).then_some(here)).collect();
        Ok(Self { real: [home.path.clone(), home.user.clone()], shareable, policy, narrates: false })
    }

    pub fn run(&self, folder: &Path) -> Outcome {
        self.run_changed(folder, &|_| Ok(()))
    }

    /// `change` is given the scratch home before the pack is played.
    pub fn run_changed(&self, folder: &Path, change: &dyn Fn(&Path) -> Result<()>) -> Outcome {
        let (began, mut kept) = (Instant::now(), None);
        let verdict = Pack::load(folder).and_then(|pack| {
            let scratch = crate::folder::private(&std::env::temp_dir(), "eva-test-")?;
            let stage = Stage::create(scratch.path(), self.real.clone(), pack.recorded)?;
            self.set_up(&stage, folder, &pack)?;
            change(&stage.confine(&pack.paths.home))?;
            let verdict = self.play(&stage, scratch.path(), &pack)?;
            if verdict.difference.is_some() && !self.narrates {
                kept = Some((scratch.keep(), stage.confine(&pack.paths.home)).1);
            }
            Ok(verdict)
        });
        Outcome { verdict, took: began.elapsed(), kept }
    }

    fn set_up(&self, stage: &Stage, folder: &Path, pack: &Pack) -> Result<()> {
        let (paths, folder) = (&pack.paths, absolute(folder).input_at(folder)?);
        let git = paths.checkout.iter().flat_map(|top| ["objects", "refs"].map(|name| top.join(".git").join(name)));
        let folders =
            [&paths.workspace, &paths.task, &paths.user, &paths.home.join("skills"), &PACK.into()].map(PathBuf::clone);
        for path in folders.into_iter().chain(git).chain(paths.folders.clone()) {
            fs::create_dir_all(stage.confine(&path)).input_at(path)?;
        }
        if let Some(top) = &paths.checkout {
            fs::write(stage.confine(top).join(".git/HEAD"), "ref: refs/heads/main\n").input_at(top)?;
        }
        let mut entries =
            folder.read_dir().and_then(|entries| entries.collect::<Result<Vec<_>, _>>()).input_at(&folder)?;
        entries.sort_by_key(|entry| entry.file_name() != "root");
        for entry in entries {
            let part = paths.parts().into_iter().find(|(name, _)| entry.file_name() == *name);
            let place = part.map_or(Path::new(PACK).join(entry.file_name()), |(_, place)| place.into());
            self.copy(&folder, &entry.path(), &stage.confine(&place))?;
        }
        for source in self.policy.iter().flat_map(|(_, sources)| sources) {
            let place = stage
                .confine(&source.strip_prefix(&self.real[0]).map_or(source.clone(), |inner| paths.home.join(inner)));
            copy_file(source, &place)?;
        }
        for (link, target) in &paths.links {
            let (place, target) = (stage.confine(link), stage.confine(&link.with_file_name("").join(target)));
            let folder = place.parent().filter(|_| place != stage.root).ok_or("cannot be a link").input_at(link)?;
            // Where the pack has a file or a folder, that stays.
            if fs::create_dir_all(folder).is_ok() && place.symlink_metadata().is_err() {
                std::os::unix::fs::symlink(target, &place).input_at(link)?;
            }
        }
        let mut cues = BTreeMap::<&str, Cues>::new();
        for (number, reply) in (1..).zip(&pack.reply) {
            cues.entry(&reply.task).or_default().replies.push((number, reply.clone()));
        }
        for (number, double) in (1..).zip(&pack.double) {
            cues.entry(&double.task).or_default().doubles.push((number, double.clone()));
        }
        cues.iter().try_for_each(|(task, cues)| stage.set_cues(task, cues))?;
        stage.set_now(pack.start().input_at(FILE)?)
    }

    /// A link is copied as what it leads to, so that a pack can test the real files.
    fn copy(&self, pack: &Path, from: &Path, to: &Path) -> Result<()> {
        for entry in walkdir::WalkDir::new(from).follow_links(true) {
            let entry = entry.input_at(from)?;
            let real = absolute(entry.path()).input_at(entry.path())?;
            if !real.starts_with(pack) && !self.shareable.iter().any(|root| real.starts_with(root)) {
                let cause = format!("{} leads to {}, which may hold a secret", entry.path().display(), real.display());
                let places =
                    format!("a link may lead into the current directory, or to the home's {}", SHAREABLE.join(", "));
                return Err(Error::usage(cause).hint(places));
            }
            let place: PathBuf = to.iter().chain(entry.path().iter().skip(from.iter().count())).collect();
            match entry.file_type() {
                kind if kind.is_dir() => fs::create_dir_all(&place).at(&place)?,
                kind if kind.is_file() => copy_file(&real, &place)?,
                _ => return Err("is neither a file nor a folder").input_at(entry.path()),
            }
        }
        Ok(())
    }

    fn play(&self, stage: &Stage, scratch: &Path, pack: &Pack) -> Result<Verdict> {
        let (mut command, private) = (crate::sandbox::own_command().at("eva")?, scratch.join("tmp"));
        fs::create_dir(&private).at(&private)?;
        command
            .args(["__scenario", if self.narrates { "narrate" } else { "judge" }])
            .args(self.policy.iter().map(|(name, _)| name))
            .envs(PASSED_ON.into_iter().filter_map(|name| Some((name, std::env::var_os(name)?))))
            .envs([("LANG", "C.UTF-8"), ("TZ", "UTC")])
            .envs(
                [("HOME", &pack.paths.user), ("EVA_HOME", &pack.paths.home)]
                    .map(|(name, path)| (name, stage.confine(path))),
            )
            .envs([(stage::VARIABLE, scratch), ("TMPDIR", &private)]);
        let output = command.current_dir(&stage.root).stdin(Stdio::null()).output().at("eva")?;
        let died = |_| {
            Error::fault(format!(
                "its process ended with {}: {}",
                output.status,
                String::from_utf8_lossy(&output.stderr)
            ))
        };
        serde_json::from_slice(&output.stdout).map_err(died)?
    }
}

fn copy_file(from: &Path, to: &Path) -> Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all).at(to)?;
    fs::copy(from, to).input_at(from).map(drop)
}
