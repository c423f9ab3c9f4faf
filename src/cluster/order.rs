//! What a job is given. Whatever may hold a key goes in its script, which Slurm keeps from others, and the rest in
//! sealed files in the parent's directory.

use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use crate::error::{At, Result};
use crate::gate::Budget;
use crate::home::generation::PARTS;
use crate::home::{Home, database};
use crate::journal::relay::{Relay, derive_key};
use crate::task::jobs::JobId;
use crate::task::settings::{Launch, Parent};
use crate::task::state::State;
use crate::task::{Task, index, mail};

pub const ORDER: &str = "order";
pub const SPOOL: &str = ".slurm";
pub const LEASE: &str = "lease";
pub const LOG: &str = "log";
/// Like `env`, it is left out of backups.
const KEY_FILE: &str = "env.cluster";

/// On the job's standard input.
#[derive(Serialize, Deserialize)]
pub struct Ticket {
    pub version: String,
    pub spool: PathBuf,
    pub batch: String,
    /// The file with the skills, rules, capabilities and policies.
    pub kit: String,
    pub key: String,
    pub origin: PathBuf,
    pub scratch: Option<PathBuf>,
    /// The config and the adapters.
    pub private: String,
    pub pinned: Vec<(String, String)>,
}

#[derive(Serialize, Deserialize)]
pub struct Order {
    pub parent: Parent,
    pub share: Budget,
    pub items: Vec<Item>,
}

/// A child, with what the parent's home has of it and its descendants, each after a task's id.
#[derive(Default, Serialize, Deserialize)]
pub struct Item {
    pub launch: Launch,
    pub journals: Vec<(String, String)>,
    pub letters: Vec<(String, String, String)>,
    /// These come after an approval's id.
    pub verdicts: Vec<(String, bool)>,
}

#[derive(Default, Clone, Serialize, Deserialize)]
pub struct Lease {
    /// Seconds since 1970.
    pub until: f64,
    pub told: Vec<(String, String)>,
}

/// `.slurm/` in the parent's directory. It has the lease, and a folder for each array with one for each job.
pub struct Spool {
    pub path: PathBuf,
    pub key: String,
}

impl Spool {
    pub fn open(task: &Task) -> Result<Self> {
        let (file, _lock) = (task.home.path.join(KEY_FILE), database::lock(&task.home.path.join("cluster.lock"))?);
        if !file.exists() {
            let random = std::fs::File::open("/dev/urandom").and_then(|mut source| {
                let mut bytes = [0; 32];
                std::io::Read::read_exact(&mut source, &mut bytes).map(|()| hex::encode(bytes))
            });
            let mut draft = tempfile::NamedTempFile::new_in(&task.home.path).at(&file)?;
            random
                .and_then(|key| draft.write_all(key.as_bytes()))
                .and_then(|()| draft.as_file().sync_all())
                .at(&file)?;
            draft.persist(&file).at(&file)?;
        }
        let (path, key) =
            (task.origin.dir.join(SPOOL), derive_key(&std::fs::read_to_string(&file).at(&file)?, &task.origin.id));
        std::fs::DirBuilder::new().recursive(true).mode(0o700).create(&path).at(&path).map(|()| Self { path, key })
    }

    pub fn at(&self, inner: impl AsRef<Path>) -> Relay {
        Relay::new(self.path.join(inner).components().collect(), &self.key)
    }

    pub fn job(&self, JobId { batch, index }: &JobId) -> Relay {
        self.at(format!("{batch}/{index}"))
    }

    /// Leaves only the folders of jobs that were lost.
    pub fn tidy(&self) {
        crate::folder::entries(&self.path)
            .for_each(|entry| drop(std::fs::remove_dir(&entry).or_else(|_| std::fs::remove_file(&entry))));
        let _ = std::fs::remove_dir(&self.path);
    }

    /// Gives its name.
    pub fn write_kit(&self, task: &Task) -> Result<String> {
        let public = PARTS
            .map(|part| (part, task.part(part)))
            .into_iter()
            .chain([("policies", task.home.path.join("policies"))]);
        let name = format!("kit-{}", crate::units::new_id());
        self.at("").put(&name, &pack(public).at(&task.home.path)?).map(|()| name)
    }

    /// Writes an array's files, and gives its script.
    pub fn write(
        &self,
        task: &Task,
        batch: &str,
        orders: impl Iterator<Item = Result<Order>>,
        (kit, pinned): (&str, &[(String, String)]),
    ) -> Result<String> {
        let (home, make) =
            (&task.home, |relay: Relay| crate::folder::Folder::create(&relay.folder).at(&relay.folder).map(|_| relay));
        for (index, order) in orders.enumerate() {
            make(self.job(&JobId { batch: batch.into(), index }))?.put(ORDER, &order?)?;
        }
        let ticket = Ticket {
            version: version(),
            spool: self.path.clone(),
            batch: batch.into(),
            kit: kit.into(),
            key: self.key.clone(),
            origin: home.path.clone(),
            scratch: home.config.slurm.scratch.clone(),
            private: pack(["config.toml", "adapters"].map(|name| (name, home.path.join(name))).into_iter())
                .at(&home.path)?,
            pinned: pinned.into(),
        };
        let eva = home.config.slurm.eva.clone().or_else(crate::sandbox::system::own_file).unwrap_or("eva".into());
        let [eva, folder] = [eva, self.path.join(batch)]
            .map(|path| shlex::try_quote(&path.to_string_lossy()).unwrap_or_default().into_owned());
        let ticket = serde_json::json!(ticket);
        Ok(format!(
            "#!/bin/sh\nexec >>{folder}/\"$SLURM_ARRAY_TASK_ID\"/{LOG} 2>&1\nexec {eva} __job \"$0\" <<'END'\n{ticket}\nEND\n"
        ))
    }
}

pub fn version() -> String {
    format!("{} with format {}", env!("CARGO_PKG_VERSION"), crate::home::format::FORMAT)
}

/// Links within a folder stay links, so that nothing but the home's own files travels.
fn pack<'a>(parts: impl Iterator<Item = (&'a str, PathBuf)>) -> std::io::Result<String> {
    let mut archive = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), Default::default()));
    archive.follow_symlinks(false);
    for (name, path) in parts.filter_map(|(name, path)| Some((name, path.canonicalize().ok()?))) {
        if path.is_dir() { archive.append_dir_all(name, path) } else { archive.append_path_with_name(path, name) }?;
    }
    Ok(BASE64_STANDARD.encode(archive.into_inner()?.finish()?))
}

pub fn unpack(packed: &str, home: &Path) -> Result<()> {
    tar::Archive::new(flate2::read::GzDecoder::new(&BASE64_STANDARD.decode(packed).at(home)?[..])).unpack(home).at(home)
}

impl Item {
    pub fn new(task: &Task, launch: Launch) -> Result<Self> {
        let earlier = task.state().children.get(&launch.dir).map(|child| child.id.clone());
        let mut item = Self { launch, ..Self::default() };
        earlier.iter().try_for_each(|id| item.add(&task.home, id)).map(|()| item)
    }

    fn add(&mut self, home: &Home, id: &str) -> Result<()> {
        // A child that never began has no journal.
        let Ok(state) = State::of(home, id) else { return Ok(()) };
        self.journals.push((id.into(), std::fs::read_to_string(home.task_journal(id)).at(id)?));
        for file in mail::letters(home, id) {
            let name = file.file_name().unwrap_or_default().to_string_lossy().into();
            self.letters.push((
                id.into(),
                name,
                crate::model::catalog::secrets(home).mask(std::fs::read_to_string(&file).at(&file)?).into(),
            ));
        }
        if let Some(approval) = &state.approval {
            self.verdicts.extend(index::verdict(home, &approval.id)?.map(|approved| (approval.id.clone(), approved)));
        }
        state.children.values().try_for_each(|child| self.add(home, &child.id))
    }
}
