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

/// Counts the memory that no file backs. The quick count takes a page once for each process that
/// shares it, so it is confirmed by the exact one, which a process can withhold.
pub fn use_more_than(running: &[Pid], bytes: u64) -> bool {
    let count = |pid: &Pid, file: &str, keys: [&str; 2]| {
        let text = fs::read_to_string(format!("/proc/{}/{file}", pid.as_raw_nonzero())).ok()?;
        let amounts = text.lines().filter_map(|line| keys.iter().find_map(|key| line.strip_prefix(key)));
        Some(amounts.filter_map(|amount| amount.trim().trim_end_matches(" kB").parse::<u64>().ok()).sum::<u64>() * 1024)
    };
    let quick = |pid: &Pid| count(pid, "status", ["RssAnon:", "RssShmem:"]).unwrap_or(0);
    let exact = |pid: &Pid| count(pid, "smaps_rollup", ["Pss_Anon:", "Pss_Shmem:"]).unwrap_or_else(|| quick(pid));
    running.iter().map(quick).sum::<u64>() > bytes && running.iter().map(exact).sum::<u64>() > bytes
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
