//! A policy file, and how a name finds one.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::budget::Budget;
use super::hosts::HostPattern;
use crate::error::{At, Error, Result};
use crate::folder::{MayRead, read_named, resolve};
use crate::home::{Home, expand};
use crate::sandbox::Level;
use crate::units::Size;

const BUILT_IN: [(&str, &str); 3] = [
    ("default", include_str!("../../policies/default.toml")),
    ("read-only", include_str!("../../policies/read-only.toml")),
    ("no-tools", include_str!("../../policies/no-tools.toml")),
];

/// A policy with all that it extends folded in, and every path absolute.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    pub name: String,
    /// The files that it was read from, which its tasks may not change.
    pub sources: Vec<PathBuf>,
    pub rules: Rules,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Rules {
    #[serde(skip_serializing)]
    extends: Option<String>,
    pub tools: Tools,
    pub files: Files,
    pub network: Network,
    pub env: Env,
    pub budget: Budget,
    pub sandbox: Sandbox,
    #[serde(skip_serializing_if = "Memory::is_unset")]
    pub memory: Memory,
    #[serde(skip_serializing_if = "crate::home::cues::is_default")]
    pub evolve: Evolve,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Evolve {
    /// The kinds of change that need no person.
    pub approve: Vec<ChangeKind>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Rule,
    Skill,
    Capability,
    Link,
    Retirement,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Memory {
    pub approve_verified: Option<bool>,
}

impl Memory {
    fn is_unset(&self) -> bool {
        self.approve_verified.is_none()
    }
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Tools {
    pub deny: Vec<String>,
    pub ask: Vec<String>,
    /// Capabilities beyond the tools, of which a task has none unless it is listed here or in `ask`.
    pub allow: Vec<String>,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Files {
    pub read: Vec<PathBuf>,
    pub write: Vec<PathBuf>,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Network {
    pub allow: Vec<HostPattern>,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Env {
    pub pass: Vec<String>,
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sandbox {
    pub level: Option<Level>,
    pub processes: Option<u64>,
    pub memory: Option<Size>,
}

impl Policy {
    /// Finds a policy by name or, from `base`, by path. Its relative paths start at `workspace`.
    pub fn load(name: &str, base: &Path, workspace: &Path, home: &Home, may_read: MayRead) -> Result<Self> {
        let mut policy = Self { name: name.into(), ..Self::default() };
        policy.absorb(name, base, home, may_read)?;
        policy.rules.files.place(workspace, home);
        // A pack may come from anybody.
        policy.rules.sandbox.level.take_if(|level| *level == Level::Off && home.stage.is_some());
        Ok(policy)
    }

    /// What `--policy` would be given for it, in any folder.
    pub fn as_flag(&self) -> String {
        self.sources
            .first()
            .filter(|_| Self::is_path(&self.name))
            .map_or(self.name.clone(), |file| file.to_string_lossy().into())
    }

    pub fn is_path(name: &str) -> bool {
        name.contains('/') || name.ends_with(".toml")
    }

    /// Adds what `name` says, after what it extends.
    fn absorb(&mut self, name: &str, base: &Path, home: &Home, may_read: MayRead) -> Result<()> {
        let is_path = Self::is_path(name);
        let folder = home.path.join("policies");
        let file = if is_path {
            home.confine(base.join(expand(name.as_ref(), &home.user)))
        } else {
            folder.join(format!("{name}.toml"))
        };
        // The home's file of a built-in's name extends that built-in.
        let text = if self.sources.contains(&file) {
            None
        } else {
            read_named(&file, if is_path { may_read } else { &|_| true })?
        };
        let Some(text) = text else { return self.absorb_built_in(name, &file) };
        // A failed export of a strict policy must not pass for the default one.
        if text.trim().is_empty() && BUILT_IN.iter().all(|(built_in, _)| *built_in != name) {
            return Err("is empty; write `extends = \"default\"` into it if that is meant").input_at(&file);
        }
        let rules: Rules = toml::from_str(&text).input_at(&file)?;
        rules.check(home).input_at(&file)?;
        let trusting = [
            (rules.sandbox.level == Some(Level::Off), "turn the sandbox off"),
            (rules.memory.approve_verified == Some(true), "approve facts"),
            (!rules.evolve.approve.is_empty(), "approve changes"),
        ];
        if let Some((_, what)) =
            trusting.iter().find(|(does, _)| *does && !resolve(&file).path.starts_with(resolve(&folder).path))
        {
            let cause = format!("{}: only a policy in the home may {what}", file.display());
            return Err(Error::usage(cause).hint(format!("move it to {}", folder.display())));
        }
        if self.sources.len() > 16 {
            return Err("`extends` goes on for too long, or in a circle").input_at(&file);
        }
        self.sources.push(file.clone());
        let same_name = BUILT_IN.iter().any(|(built_in, _)| *built_in == name).then_some(name);
        self.absorb(
            rules.extends.as_deref().or(same_name).unwrap_or("default"),
            file.parent().unwrap_or(base),
            home,
            may_read,
        )?;
        self.rules.add(rules);
        Ok(())
    }

    fn absorb_built_in(&mut self, name: &str, file: &Path) -> Result<()> {
        let Some((_, text)) = BUILT_IN.iter().find(|(built_in, _)| *built_in == name) else {
            let problem =
                if self.sources.iter().any(|source| source == file) { "extends itself" } else { "does not exist" };
            let cause = format!("the policy `{name}` ({}) {problem}", file.display());
            return Err(Error::usage(cause).hint("the built-in policies are default, read-only and no-tools"));
        };
        self.rules.add(toml::from_str(text).at(name)?);
        Ok(())
    }

    /// Whether this plainly allows nothing that `other` does not.
    pub fn is_within(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.rules, &other.rules);
        let under = |path: &PathBuf, roots: &[PathBuf]| roots.iter().any(|root| path.starts_with(root));
        let denied = |name: &String| matches_any(&ours.tools.deny, name);
        theirs.tools.deny.iter().all(denied)
            && theirs.tools.ask.iter().all(|name| denied(name) || matches_any(&ours.tools.ask, name))
            && ours.tools.allow.iter().all(|name| matches_any(&theirs.tools.allow, name))
            && ours.files.write.iter().all(|path| under(path, &theirs.files.write))
            && ours.files.read.iter().all(|path| under(path, &theirs.files.read) || under(path, &theirs.files.write))
            && ours.network.allow.iter().all(|host| theirs.network.allow.iter().any(|other| other.includes(host)))
            && ours.env.pass.iter().all(|name| matches_any(&theirs.env.pass, name))
    }
}

impl Rules {
    /// Lists are joined, and numbers replaced.
    fn add(&mut self, more: Self) {
        self.tools.deny.extend(more.tools.deny);
        self.tools.ask.extend(more.tools.ask);
        self.tools.allow.extend(more.tools.allow);
        self.files.read.extend(more.files.read);
        self.files.write.extend(more.files.write);
        self.network.allow.extend(more.network.allow);
        self.env.pass.extend(more.env.pass);
        self.memory.approve_verified = more.memory.approve_verified.or(self.memory.approve_verified);
        self.evolve.approve.extend(more.evolve.approve);
        self.budget = more.budget.or(self.budget);
        self.sandbox = Sandbox {
            level: more.sandbox.level.or(self.sandbox.level),
            processes: more.sandbox.processes.or(self.sandbox.processes),
            memory: more.sandbox.memory.or(self.sandbox.memory),
        };
    }

    /// A rule that could never match would leave open what its author meant to close.
    fn check(&self, home: &Home) -> Result<(), String> {
        let known = || super::TOOLS.iter().map(|(name, _)| *name).chain(super::CAPABILITIES).chain(["emit"]);
        for pattern in self.tools.deny.iter().chain(&self.tools.ask) {
            let adapters = || {
                ["adapters", crate::home::generation::CAPABILITIES]
                    .into_iter()
                    .flat_map(|folder| crate::folder::entries(&home.path.join(folder)))
            };
            let names_adapter =
                || adapters().any(|file| matches(pattern, &file.file_stem().unwrap_or_default().to_string_lossy()));
            // A policy may be meant for homes with other adapters too.
            if !(known().any(|name| matches(pattern, name)) || pattern.contains('.') || names_adapter()) {
                let names =
                    known().collect::<std::collections::BTreeSet<_>>().into_iter().collect::<Vec<_>>().join(", ");
                return Err(format!("[tools] names `{pattern}`, which is no adapter and none of: {names}"));
            }
        }
        self.files.check()
    }
}

impl Files {
    /// Makes every path absolute.
    pub fn place(&mut self, workspace: &Path, home: &Home) {
        for path in self.read.iter_mut().chain(&mut self.write) {
            *path = home.confine(crate::folder::without_dots(&workspace.join(expand(path, &home.user))));
        }
    }

    pub fn check(&self) -> Result<(), String> {
        match self.read.iter().chain(&self.write).find(|path| path.to_string_lossy().contains(['*', '$'])) {
            Some(path) => {
                Err(format!("[files] takes plain paths, not `{}`; a folder covers all in it", path.display()))
            }
            None => Ok(()),
        }
    }
}

/// `*` matches any run of characters.
fn matches(pattern: &str, name: &str) -> bool {
    wildmatch::WildMatch::new(pattern).matches(name)
}

pub fn matches_any(patterns: &[String], name: &str) -> bool {
    patterns.iter().any(|pattern| matches(pattern, name))
}
