//! `config.toml`. The shipped table of models has the same form.

use std::collections::BTreeMap;
use std::num::{NonZeroU64, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::error::{At, Result};
use crate::text;
use crate::units::{Size, Span};

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub model: Option<String>,
    /// Joins the search by words with one by vectors.
    pub embedding_model: Option<String>,
    pub fallback: Vec<String>,
    pub stall_timeout: Span,
    pub max_agents: NonZeroU64,
    /// Hears when an unattended task fails, waits or is paused.
    pub notify: Option<String>,
    /// What the tasks of all triggers may spend in a day.
    pub daily_usd: f64,
    pub daily_tokens: u64,
    /// How long `eva gc` keeps a task that has ended.
    pub keep: Span,
    /// The largest workspace whose changes are recorded.
    pub record_limit: Size,
    pub evolve: Evolve,
    pub slurm: Slurm,
    pub providers: BTreeMap<String, ProviderConfig>,
    pub models: BTreeMap<String, ModelConfig>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            model: None,
            embedding_model: None,
            fallback: Vec::new(),
            stall_timeout: Span(Duration::from_secs(120)),
            max_agents: const { NonZeroU64::new(16).unwrap() },
            notify: None,
            daily_usd: 20.0,
            daily_tokens: 100_000_000,
            keep: Span(Duration::from_secs(30 * 86_400)),
            record_limit: Size(256_000_000),
            evolve: Evolve::default(),
            slurm: Slurm::default(),
            providers: BTreeMap::new(),
            models: BTreeMap::new(),
        }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Evolve {
    /// The most that one proposal may touch. A capability counts as a skill.
    pub rules: usize,
    pub skills: usize,
    /// The evolver's most runs in 24 hours, and the least time between two.
    pub daily: usize,
    pub interval: Span,
}

impl Default for Evolve {
    fn default() -> Self {
        Self { rules: 5, skills: 2, daily: 3, interval: Span(Duration::from_secs(3600)) }
    }
}

#[derive(Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Slurm {
    /// Whether agents may send children there, as a person may with `eva map`.
    pub spawn: bool,
    /// These five are for `sbatch`.
    pub partition: Option<String>,
    pub time: Option<Span>,
    pub memory: Option<Size>,
    pub cpus: Option<NonZeroU64>,
    pub options: Vec<String>,
    /// The children in one job, and how many of them work at once.
    pub items: NonZeroUsize,
    pub agents: NonZeroUsize,
    /// The most jobs of one parent in the queue.
    pub jobs: NonZeroUsize,
    /// How long a job goes on without a sign of life from its parent.
    pub lease: Span,
    /// On the nodes: the binary, and the folder in which each job makes its home.
    pub eva: Option<PathBuf>,
    pub scratch: Option<PathBuf>,
}

impl Default for Slurm {
    fn default() -> Self {
        let (spawn, partition, time, memory, cpus, options, eva, scratch) = Default::default();
        let [items, agents, jobs] = [32, 4, 1000].map(|count| NonZeroUsize::new(count).unwrap_or(NonZeroUsize::MIN));
        let lease = Span(Duration::from_secs(90));
        Self { spawn, partition, time, memory, cpus, options, items, agents, jobs, lease, eva, scratch }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wire {
    Chat,
    Responses,
    Messages,
}

#[derive(Debug, Default, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProviderConfig {
    pub wire: Option<Wire>,
    pub base_url: Option<String>,
    /// The variable that holds the key.
    pub key: Option<String>,
}

#[derive(Debug, Default, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ModelConfig {
    pub context_tokens: Option<u64>,
    pub max_output_tokens: Option<u64>,
    pub usd_per_million: Option<Price>,
    /// Fields that join every request, such as a reasoning effort.
    #[serde(default)]
    pub extra: Map<String, Value>,
}

#[derive(Debug, Default, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Price {
    pub input: f64,
    pub output: f64,
    pub cache_read: Option<f64>,
    pub cache_write: Option<f64>,
    pub long: Option<LongPrompt>,
}

/// What the prices are multiplied by once a prompt is longer than `above` tokens.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LongPrompt {
    pub above: u64,
    pub input: f64,
    pub output: f64,
}

impl Config {
    pub fn load(file: &Path) -> Result<Self> {
        let Some(text) = text::read_optional(file).input_at(file)? else { return Ok(Self::default()) };
        let config: Self = toml::from_str(&text).input_at(file)?;
        config.check().input_at(file)?;
        Ok(config)
    }

    fn check(&self) -> Result<(), String> {
        if self.stall_timeout.0.is_zero() {
            return Err("stall_timeout must be more than 0".into());
        }
        if self.slurm.lease.0 < Duration::from_secs(2) {
            return Err("slurm.lease must be 2s or more".into());
        }
        if self.daily_usd.is_nan() || self.daily_usd < 0.0 {
            return Err("daily_usd must be 0 or more".into());
        }
        for (name, model) in &self.models {
            let prices =
                model.usd_per_million.iter().flat_map(|p| [Some(p.input), Some(p.output), p.cache_read, p.cache_write]);
            if prices.flatten().any(|price| !(0.0..f64::INFINITY).contains(&price)) {
                return Err(format!("models.\"{name}\": a price must be 0 or more"));
            }
            if !name.contains('/') {
                return Err(format!("models.\"{name}\": write the name as PROVIDER/NAME"));
            }
        }
        Ok(())
    }
}
