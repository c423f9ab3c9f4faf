//! One version of a trigger's file: what it listens to, and the authority that it has.

use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Deserialize;

use super::Shared;
use super::schedule::Schedule;
use super::work::Callback;
use crate::error::{At, Result};
use crate::folder::resolve;
use crate::gate::{Chain, Policy, view_from};
use crate::home::{Env, Home, expand};
use crate::pattern::Pattern;
use crate::sandbox::{Access, View};
use crate::task::settings::{Launch, Script};
use crate::task::spec::{Spec, one_or_more};
use crate::task::topic::TopicPattern;
use crate::units::Span;

pub const SHORTEST_INTERVAL: Duration = Duration::from_millis(10);

/// A script's globals, once it has run.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "UPPERCASE")]
pub struct Settings {
    interval: Option<Span>,
    #[serde(deserialize_with = "one_or_more")]
    watch: Vec<String>,
    #[serde(deserialize_with = "one_or_more")]
    tail: Vec<PathBuf>,
    #[serde(deserialize_with = "one_or_more")]
    topics: Vec<String>,
    settle: Option<Span>,
    once: bool,
    priority: f64,
    workspace: Option<PathBuf>,
    policy: Option<String>,
}

impl Settings {
    pub fn listens(&self) -> bool {
        self.interval.is_some() || !(self.watch.is_empty() && self.tail.is_empty() && self.topics.is_empty())
    }
}

#[derive(Default)]
pub struct Version {
    pub name: String,
    pub digest: String,
    pub script: Script,
    pub schedule: Option<Schedule>,
    pub callbacks: std::collections::BTreeSet<Callback>,
    pub interval: Option<Duration>,
    pub watch: Vec<Pattern>,
    pub tails: Vec<PathBuf>,
    pub topics: Vec<TopicPattern>,
    pub settle: Duration,
    pub once: bool,
    pub priority: f64,
    /// Without one, each task works in a folder of its own.
    workspace: Option<PathBuf>,
    /// The policy of the launcher, and the one by which the file narrows it.
    policies: (Option<String>, Option<String>),
    pub chain: Chain,
    /// What it may read. It is made only for a script that listens to files.
    pub view: View,
    folder: PathBuf,
    user: PathBuf,
    pub trusted: bool,
}

/// Only such a file may widen anything. A task can write its own `work` folder there.
fn is_in_home(real: &Path, home: &Home) -> bool {
    real.starts_with(&home.path) && !["tasks", "triggers"].iter().any(|folder| real.starts_with(home.path.join(folder)))
}

impl Version {
    pub fn of_schedule(shared: &Shared, file: &Path, schedule: Schedule) -> Result<Self> {
        let settings =
            Settings { workspace: schedule.workspace.clone(), policy: schedule.policy.clone(), ..Settings::default() };
        let version = Self::new(shared, file, settings)?;
        if let Some(to) = &schedule.notify {
            version.check_notify(shared, to).map_err(|error| format!("`notify`: {error}")).input_at(file)?;
        }
        let callbacks = [Callback::Check, Callback::OnDone].into();
        let (name, digest) = (schedule.name.clone(), crate::task::digest(&schedule.text, None));
        Ok(Self { name, digest, callbacks, schedule: Some(schedule), ..version })
    }

    pub fn new(shared: &Shared, file: &Path, settings: Settings) -> Result<Self> {
        let (home, real) = (&shared.home, resolve(file).path);
        let mut version = Self {
            name: file.file_name().unwrap_or_default().to_string_lossy().into(),
            folder: real.parent().unwrap_or(&real).into(),
            user: home.user.clone(),
            trusted: is_in_home(&real, home),
            ..Self::default()
        };
        version
            .settle_in(shared, &settings)
            .map_err(|error| crate::error::Error::usage(format!("{}: {error}", file.display())))?;
        version.listen(home, settings).input_at(file)?;
        Ok(version)
    }

    fn settle_in(&mut self, shared: &Shared, settings: &Settings) -> Result<(), String> {
        let (home, flags) = (&shared.home, &shared.options.launch);
        let named = settings.workspace.as_ref().map(|named| {
            resolve(&home.confine(shared.workspace.as_ref().unwrap_or(&flags.cwd).join(expand(named, &home.user)))).path
        });
        match &named {
            Some(named) if !self.trusted && !shared.workspace.as_ref().is_some_and(|own| named.starts_with(own)) => {
                return Err(format!(
                    "only a file in eva's home may name a workspace outside that of `eva reflect`, as {} is",
                    named.display()
                ));
            }
            Some(named) if !named.is_dir() || named.starts_with(&home.path) => {
                return Err(format!("the workspace {} must be a folder outside eva's home", named.display()));
            }
            _ => self.workspace = named.or(shared.workspace.clone()),
        }
        let own = settings
            .policy
            .as_ref()
            .map(|name| self.locate(name).map_or(name.clone(), |file| file.to_string_lossy().into()));
        self.policies = match &flags.policy {
            None if self.trusted => (own, None),
            given => (given.clone(), own),
        };
        let names = [self.policies.0.as_deref().or(Some("default")), self.policies.1.as_deref()].into_iter().flatten();
        let load = |name| Policy::load(name, &flags.cwd, &self.place("".as_ref()), home, &|_| true);
        self.chain = Chain(names.map(load).collect::<Result<_>>().map_err(|error| error.to_string())?);
        // A folder inside may belong to another repository or project, which a task there could reach.
        if let Some((own, outer)) =
            self.workspace.as_ref().zip(shared.workspace.as_ref()).filter(|(own, outer)| !self.trusted && own != outer)
        {
            let given = Policy::load(flags.policy.as_deref().unwrap_or("default"), &flags.cwd, outer, home, &|_| true);
            let allowed = view_from(&Chain(given.into_iter().collect()), outer, home);
            if let Some((path, _)) =
                view_from(&self.chain, own, home).boundaries().find(|(path, access)| *access > allowed.access(path))
            {
                return Err(format!(
                    "denied: its workspace would open {}, as only a file in eva's home may",
                    path.display()
                ));
            }
        }
        Ok(())
    }

    fn listen(&mut self, home: &Home, settings: Settings) -> Result<(), String> {
        let Settings { interval, watch, tail, topics, settle, once, priority, .. } = settings;
        (self.interval, self.tails, self.once, self.priority) = (interval.map(|span| span.0), tail, once, priority);
        self.settle = settle.map_or(Duration::from_millis(100), |span| span.0);
        if self.interval.is_some_and(|interval| interval < SHORTEST_INTERVAL) {
            return Err(format!("INTERVAL must be {} or more", Span(SHORTEST_INTERVAL)));
        }
        self.topics = topics.iter().map(|text| TopicPattern::new(text)).collect::<Result<_, _>>()?;
        for text in &watch {
            let pattern = Pattern::new(text).map_err(|error| format!("WATCH: {error}"))?;
            if text.contains('\\') && !text.contains('/') {
                return Err(format!("WATCH has {text}; write folders with /"));
            } else if self.place(text.as_ref()).is_dir() || text.ends_with('/') {
                return Err(format!(
                    "WATCH takes files, and {text} is a folder; write {}/*",
                    text.trim_end_matches('/')
                ));
            }
            self.watch.push(pattern);
        }
        if let Some(log) = self.tails.iter().find(|log| log.to_string_lossy().contains('*') || self.place(log).is_dir())
        {
            return Err(format!("TAIL takes the path of a file, or a list of them, and not {}", log.display()));
        }
        let named: Vec<_> = self.watch.iter().map(|pattern| pattern.base.clone()).chain(self.tails.clone()).collect();
        if !named.is_empty() {
            self.view = view_from(&self.chain, &self.place("".as_ref()), home);
        }
        for path in named {
            let real = resolve(&self.place(&path)).path;
            if self.workspace.is_none() && expand(&path, &self.user).is_relative() {
                return Err("it watches files, and has no workspace here; set WORKSPACE, or pass --workspace".into());
            } else if self.view.access(&real) == Access::None || self.chain.consult("read").is_err() {
                return Err(format!(
                    "denied: its policy may not read {0}. It would need `[files] read = [\"{0}\"]`",
                    real.display()
                ));
            }
        }
        Ok(())
    }

    /// Where a path of the script's leads, but for links.
    pub fn place(&self, path: &Path) -> PathBuf {
        self.workspace.as_deref().unwrap_or("/nonexistent".as_ref()).join(expand(path, &self.user))
    }

    /// A policy or an agent that is named as a file is beside the trigger's, or in its workspace.
    fn locate(&self, name: &str) -> Option<PathBuf> {
        Spec::find_file(name, [&*self.folder].into_iter().chain(self.workspace.as_deref()))
    }

    /// eva reads these files outside the sandbox, and may quote them in an error.
    pub fn locate_files(
        &self,
        home: &Home,
        spec: &mut serde_json::Map<String, serde_json::Value>,
    ) -> Result<(), String> {
        for key in Spec::FILE_KEYS {
            let Some(file) = spec.get(key).and_then(|name| self.locate(name.as_str()?)) else { continue };
            let real = resolve(&file).path;
            let readable = || view_from(&self.chain, &self.place("".as_ref()), home).access(&real) > Access::None;
            if !(self.trusted || real.starts_with(&self.folder) || readable()) {
                return Err(format!("denied: its policy may not read {}", file.display()));
            }
            spec[key] = real.to_string_lossy().into();
        }
        Ok(())
    }

    /// A webhook is a way out for answers and, through `${NAME}`, for keys.
    fn check_notify(&self, shared: &Shared, to: &str) -> Result<(), String> {
        if !self.trusted && Env::named_in(to).next().is_some() {
            return Err("only a file in eva's home may use variables".into());
        }
        if super::notice::is_capability(&shared.home, to)? {
            let allowed = self.trusted || self.chain.judge_name(to) == crate::gate::Verdict::Allow;
            return allowed.then_some(()).ok_or(format!("denied: outside eva's home, the policy must allow {to}"));
        }
        let url = crate::adapter::http::address(&shared.home, to)?;
        let (host, port) = (url.host_str().unwrap_or_default(), url.port_or_known_default().unwrap_or_default());
        let in_workspace = shared.workspace.as_ref().is_some_and(|workspace| self.folder.starts_with(workspace));
        match self.trusted || !in_workspace || self.chain.allows_host(host, port) {
            true => Ok(()),
            false => Err(format!(
                "denied: a file in the workspace may notify only hosts that the policy allows, and not {host}"
            )),
        }
    }

    /// How its tasks are started, but for what each has of its own.
    pub fn launch(&self, shared: &Shared) -> Launch {
        let files = shared.loaded_from.iter().chain(&self.script.files);
        let protected = files.filter(|path| !path.starts_with(&shared.home.path)).cloned().collect();
        let ((policy, narrowing), workspace) = (self.policies.clone(), self.workspace.clone());
        Launch { policy, narrowing, workspace, shared: protected, again: false, ..shared.options.launch.clone() }
    }
}
