//! A chain of policies. Each link judges every call, and the strictest verdict wins.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::hosts::{HostPattern, is_private};
use super::policy::{Policy, Rules, matches_any};
use super::{Budget, CAPABILITIES, Refusal, TOOLS};

/// Ordered from the mildest. A verdict against a call names the policy that gave it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Verdict<'a> {
    Allow,
    Ask,
    /// A capability beyond the tools that this policy does not list.
    Unlisted(&'a str),
    Deny(&'a str),
}

/// What a person has added, for one task, to every link.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Grant {
    Read(PathBuf),
    Write(PathBuf),
    Host(HostPattern),
}

impl std::fmt::Display for Grant {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Read(path) => write!(f, "read {}", path.display()),
            Self::Write(path) => write!(f, "read and write {}", path.display()),
            Self::Host(host) => write!(f, "reach {}", String::from(host.clone())),
        }
    }
}

#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Chain(pub Vec<Policy>);

impl Chain {
    pub fn rules(&self) -> impl Iterator<Item = &Rules> {
        self.0.iter().map(|policy| &policy.rules)
    }

    /// Adds a link. A policy that is given again brings its present budget, as a flag would.
    pub fn join(&mut self, policy: Policy) {
        for link in self.0.iter_mut().filter(|link| link.name == policy.name) {
            link.rules.budget = policy.rules.budget;
        }
        if !self.0.contains(&policy) {
            self.0.push(policy);
        }
    }

    pub fn grant(&mut self, grant: &Grant) {
        for Policy { rules, .. } in &mut self.0 {
            match grant.clone() {
                Grant::Read(path) => rules.files.read.push(path),
                Grant::Write(path) => rules.files.write.push(path),
                Grant::Host(host) => rules.network.allow.push(host),
            }
        }
    }

    /// Judges one name of a tool or a capability.
    pub fn judge_name(&self, name: &str) -> Verdict<'_> {
        // The name of a server stands for all its tools.
        let matches_any = |patterns, name: &str| {
            matches_any(patterns, name) || name.split_once('.').is_some_and(|(server, _)| matches_any(patterns, server))
        };
        let verdicts = self.0.iter().map(|policy| match &policy.rules.tools {
            tools if matches_any(&tools.deny, name) => Verdict::Deny(&policy.name),
            tools if matches_any(&tools.ask, name) => Verdict::Ask,
            tools if !is_standard(name) && !matches_any(&tools.allow, name) => Verdict::Unlisted(&policy.name),
            _ => Verdict::Allow,
        });
        verdicts.max().unwrap_or(Verdict::Allow)
    }

    pub fn judge_use(&self, name: &str, needs: &[&str]) -> Verdict<'_> {
        needs.iter().map(|need| self.judge_name(need)).fold(self.judge_name(name), Verdict::max)
    }

    /// Whether every link lists this adapter, or may list some tool of it.
    pub fn mentions(&self, adapter: &str) -> bool {
        self.rules().all(|Rules { tools, .. }| {
            let servers =
                tools.allow.iter().chain(&tools.ask).map(|name| name.split('.').next().unwrap_or_default().to_owned());
            let closed = matches_any(&tools.deny, adapter) || matches_any(&tools.deny, &format!("{adapter}."));
            !closed && matches_any(&servers.collect::<Vec<_>>(), adapter)
        })
    }

    /// The ports of this machine's loopback that every link lists by their number.
    pub fn loopback_ports(&self) -> Vec<u16> {
        let ports = self.rules().flat_map(|rules| &rules.network.allow).filter_map(HostPattern::port);
        let open = ports.filter(|port| self.allows_address(std::net::Ipv4Addr::LOCALHOST.into(), *port));
        open.collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// Whether any link denies this name or asks about it, as opposed to just not listing it.
    pub fn objects_to(&self, name: &str) -> bool {
        self.rules().any(|rules| matches_any(&rules.tools.deny, name) || matches_any(&rules.tools.ask, name))
    }

    /// Judges a tool by its name and by each capability that it has.
    pub fn judge(&self, tool: &str) -> Verdict<'_> {
        let capabilities = TOOLS.iter().filter(|(name, _)| *name == tool).flat_map(|(_, capabilities)| *capabilities);
        // Commands still run where writing or the network is denied, without them. But eva cannot ask before each
        // of their writes or connections.
        let asks = |name| self.judge_name(name) == Verdict::Ask;
        let writes = (tool == "shell" && (asks("write") || (asks("network") && !self.listed_hosts().is_empty())))
            .then_some(Verdict::Ask);
        capabilities.map(|name| self.judge_name(name)).chain(writes).fold(self.judge_name(tool), Verdict::max)
    }

    /// Denies a tool outright, or says whether it needs a person's approval.
    pub fn consult(&self, tool: &str) -> Result<bool, Refusal> {
        match self.judge(tool) {
            Verdict::Deny(policy) => {
                let instead = "Do the task without it, or use `ask` to say that you cannot";
                Err(Refusal::Denied(format!(
                    "the policy `{policy}` closes `{tool}` (under `[tools] deny`). {instead}."
                )))
            }
            Verdict::Unlisted(policy) => Err(Refusal::Denied(format!(
                "the policy `{policy}` does not list `{tool}`. It would need `[tools] allow = [\"{tool}\"]`. Do the task without it, or use `ask` to say that you cannot."
            ))),
            verdict => Ok(verdict == Verdict::Ask),
        }
    }

    pub fn writes_anywhere(&self) -> bool {
        !matches!(self.judge_name("write"), Verdict::Deny(_)) && self.rules().all(|rules| !rules.files.write.is_empty())
    }

    pub fn allows_host(&self, host: &str, port: u16) -> bool {
        self.rules().all(|rules| rules.network.allow.iter().any(|pattern| pattern.covers(host, port)))
    }

    pub fn allows_address(&self, address: IpAddr, port: u16) -> bool {
        !is_private(address)
            || self.rules().all(|rules| rules.network.allow.iter().any(|host| host.lists(address, port)))
    }

    /// The paths outside the workspace that some link names and every link covers.
    pub fn listed_paths(&self, workspace: &Path) -> Vec<String> {
        let named = |rules: &Rules| [rules.files.read.clone(), rules.files.write.clone()].concat();
        let covered = |path: &PathBuf| self.rules().all(|rules| named(rules).iter().any(|root| path.starts_with(root)));
        let paths = self.rules().flat_map(named).filter(|path| !path.starts_with(workspace) && covered(path));
        paths.map(|path| path.display().to_string()).collect::<std::collections::BTreeSet<_>>().into_iter().collect()
    }

    /// The hosts that every link lists.
    pub fn listed_hosts(&self) -> Vec<String> {
        let hosts = self.rules().last().into_iter().flat_map(|rules| rules.network.allow.clone());
        hosts
            .filter(|host| {
                self.0[..self.0.len() - 1]
                    .iter()
                    .map(|policy| &policy.rules)
                    .all(|rules| rules.network.allow.iter().any(|other| other.includes(host)))
            })
            .map(Into::into)
            .collect()
    }

    /// Whether it plainly has every host, capability and variable that `other` has.
    pub fn reaches_all_of(&self, other: &Self) -> bool {
        let lists = |ours: &Rules, theirs: &Rules| {
            let listed = |name: &String| matches_any(&ours.tools.allow, name) || matches_any(&ours.tools.ask, name);
            theirs.tools.allow.iter().chain(&theirs.tools.ask).all(|name| is_standard(name) || listed(name))
                && theirs.env.pass.iter().all(|name| matches_any(&ours.env.pass, name))
                && theirs.network.allow.iter().all(|host| ours.network.allow.iter().any(|own| own.includes(host)))
        };
        self.rules().all(|ours| other.rules().any(|theirs| lists(ours, theirs)))
    }

    pub fn passes(&self, variable: &str) -> bool {
        self.rules().all(|rules| matches_any(&rules.env.pass, variable))
    }

    pub fn budget(&self) -> Budget {
        self.rules().fold(Budget::default(), |budget, rules| budget.min(rules.budget))
    }
}

pub fn is_standard(name: &str) -> bool {
    CAPABILITIES.contains(&name) || TOOLS.iter().any(|(tool, _)| *tool == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chain_never_allows_what_a_link_denies() {
        let mut random = fastrand::Rng::with_seed(2);
        let mut some =
            |names: &[&str]| names.iter().filter(|_| random.u8(..) < 50).map(|n| n.to_string()).collect::<Vec<_>>();
        let mut allowed = 0;
        for _ in 0..300 {
            let names = ["shell", "read", "write", "run", "network", "ed*"];
            let links = std::iter::repeat_with(|| {
                let mut policy = Policy::default();
                (policy.rules.tools.deny, policy.rules.tools.ask) = (some(&names), some(&names));
                policy
            });
            let chain = Chain(links.take(3).collect());
            for (tool, _) in TOOLS {
                let denied_by_one =
                    chain.0.iter().any(|link| matches!(Chain(vec![link.clone()]).judge(tool), Verdict::Deny(_)));
                assert_eq!(matches!(chain.judge(tool), Verdict::Deny(_)), denied_by_one);
                allowed += usize::from(!denied_by_one);
            }
        }
        assert!(allowed > 100);
    }
}
