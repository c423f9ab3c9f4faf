//! Finds, weighs and ends the processes beneath this one.
//!
//! Resource limits would not do: they bind each process alone, and the one on processes spares root.

use std::fs;

use rustix::process::{self, Pid, Signal, WaitOptions};

fn children(parent: &str) -> Vec<Pid> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists: String = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect()
}

/// Stops looking once it has found `enough`.
pub fn descendants(enough: usize) -> Vec<Pid> {
    let (mut found, mut searched) = (children("self"), 0);
    while searched < found.len() && found.len() < enough {
        found.extend(children(&found[searched].as_raw_nonzero().to_string()));
        searched += 1;
    }
    found
}

/// Resident memory that no file backs.
pub fn private_memory(pid: Pid) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", pid.as_raw_nonzero())).unwrap_or_default();
    let private = status.lines().filter_map(|line| line.strip_prefix("RssAnon:").or(line.strip_prefix("RssShmem:")));
    private.filter_map(|amount| amount.trim().trim_end_matches(" kB").parse::<u64>().ok()).sum::<u64>() * 1024
}

/// Returns once this process, a subreaper, has no descendant.
pub fn kill_descendants() {
    while process::wait(WaitOptions::NOHANG).is_ok() {
        // Orphans come to this process, so killing each generation as it arrives reaches them all. Only
        // a parent can free a child's id, so no stranger is hit. Groups stop a flood of forks at once.
        let generation = children("self");
        for &child in &generation {
            if let Some(group) = process::getpgid(Some(child)).ok().filter(|group| *group != process::getpgrp()) {
                let _ = process::kill_process_group(group, Signal::KILL);
            }
            let _ = process::kill_process(child, Signal::KILL);
        }
        for child in generation {
            let _ = process::waitpid(Some(child), WaitOptions::empty());
        }
    }
}
