//! The home: the one place, besides the command line, that gives authority.

pub mod config;
pub mod cues;
pub mod database;
mod env;
pub mod format;
pub mod generation;
mod neighbours;
pub mod outpost;
pub mod secrets;
pub mod shapes;
pub mod stage;

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::error::{At, Error, Result};
use crate::folder::absolute;
pub use config::Config;
pub use env::Env;

pub struct Home {
    pub path: PathBuf,
    /// The home of the user, as opposed to eva's.
    pub user: PathBuf,
    pub env: Env,
    pub config: Config,
    /// Of what it stores, which may be older than this eva's.
    pub format: u32,
    /// Only in a scenario.
    pub stage: Option<stage::Stage>,
    /// Only on a node of a cluster.
    pub outpost: Option<outpost::Outpost>,
}

impl Home {
    /// Opens `$EVA_HOME` or `~/.eva`, making it on first use.
    pub fn open() -> Result<Self> {
        let user = std::env::home_dir().ok_or_else(|| Error::usage("this user has no home").hint("set HOME"))?;
        let named = std::env::var_os("EVA_HOME").filter(|path| !path.is_empty());
        let path = named.map_or_else(|| user.join(".eva"), |path| expand(path.as_ref(), &user));
        Self::at(&path, &user)
    }

    pub fn at(path: &Path, user: &Path) -> Result<Self> {
        let (path, user) = (absolute(path).input_at(path)?, absolute(user).input_at(user)?);
        let stored = format::read(&path)?;
        let (env, config) = (Env::load(&path.join("env"))?, Config::load(&path.join("config.toml"))?);
        let (stage, outpost) = (stage::Stage::current()?, outpost::Outpost::read(&path)?);
        let home = Self { user, path, env, config, format: stored.unwrap_or(format::FORMAT), stage, outpost };
        home.folder("journal")?;
        stored.is_none().then(|| format::write(&home.path, home.format)).transpose()?;
        Ok(home)
    }

    /// Only its paths, without reading or making anything.
    pub fn bare(path: PathBuf, user: PathBuf) -> Self {
        Self {
            path,
            user,
            env: Env::of_process(),
            config: Config::default(),
            format: format::FORMAT,
            stage: None,
            outpost: None,
        }
    }

    /// A private folder in the home, made if it is missing.
    pub fn folder(&self, name: impl AsRef<Path>) -> Result<PathBuf> {
        let path = self.path.join(name);
        DirBuilder::new().recursive(true).mode(0o700).create(&path).at(&path)?;
        Ok(path)
    }

    /// On a stage, the place that stands for an absolute path.
    pub fn confine(&self, path: PathBuf) -> PathBuf {
        self.stage.as_ref().filter(|_| path.is_absolute()).map(|stage| stage.confine(&path)).unwrap_or(path)
    }

    pub fn set_stage_clock(&self, now: f64) -> Result<()> {
        self.stage.iter().try_for_each(|stage| stage.set_now(now).map(|()| crate::units::set_clock(now)))
    }

    pub fn note_on_stage(&self, topic: &str, payload: serde_json::Value) -> Result<()> {
        let note =
            stage::Note { at: self.journal().metadata().map_or(0, |found| found.len()), topic: topic.into(), payload };
        self.stage.iter().try_for_each(|stage| stage.note(&note))
    }

    pub fn journal(&self) -> PathBuf {
        self.path.join("journal/home.jsonl")
    }

    pub fn memory_journal(&self) -> PathBuf {
        self.path.join("journal/memory.jsonl")
    }

    pub fn evolve_journal(&self) -> PathBuf {
        self.path.join("journal/evolve.jsonl")
    }

    pub fn trigger_folders(&self) -> [PathBuf; 2] {
        ["reflect", "schedules"].map(|folder| self.path.join(folder))
    }

    /// What a trigger remembers.
    pub fn trigger_journal(&self, id: &str) -> PathBuf {
        self.path.join(format!("triggers/{id}.jsonl"))
    }

    pub fn task_journal(&self, id: &str) -> PathBuf {
        self.path.join(format!("journal/{id}.jsonl"))
    }
}

/// Replaces a leading `~` with the user's home.
pub fn expand(path: &Path, user: &Path) -> PathBuf {
    path.strip_prefix("~").map_or_else(|_| path.into(), |rest| user.join(rest))
}
