//! Takes back a recent change if a job goes clearly worse with it than without.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use serde_json::json;

use super::generation;
use super::log::{Cause, Log, Snapshot, Standing};
use crate::error::Result;
use crate::home::Home;
use crate::home::generation::{CAPABILITIES, RULES, SKILLS};
use crate::store::Store;
use crate::task::Task;
use crate::task::bulletin::Emitted;
use crate::task::feedback::Feedback;
use crate::task::index::{self, Run};
use crate::task::state::State;
use crate::task::status::Phase;

const PROBATION: Duration = Duration::from_secs(14 * 86_400);
/// Of one job, on each side of the change.
const MOST_COMPARED: usize = 30;
/// Chance alone would give so many failures this rarely.
const RARELY: f64 = 0.01;
const LEAST_DROP: f64 = 0.3;
/// So many runs on each side, of which the cheapest after costs twice the dearest before.
const LEAST_FOR_COST: usize = 5;

/// Comes after each task. Gives what a person should be told.
pub async fn review(home: &Rc<Home>, task: &Task) -> Option<String> {
    let text = judge(home, &task.state())
        .unwrap_or_else(|error| Some(format!("the latest change could not be reviewed: {error}")))?;
    Box::pin(super::notify(home, "failed", text.clone())).await;
    Some(text)
}

fn judge(home: &Home, task: &State) -> Result<Option<String>> {
    let is_recent = |snapshot: &Snapshot| snapshot.time > crate::units::before(PROBATION);
    let Some(current) = task
        .origin
        .lineage
        .generation
        .as_ref()
        .and_then(|_| generation::current(home).transpose())
        .transpose()?
        .filter(is_recent)
    else {
        return Ok(None);
    };
    let all = crate::folder::entries(&home.path.join("generations")).filter(|folder| !folder.is_symlink());
    let mut recent: Vec<_> = all
        .filter_map(|folder| generation::made_as(&folder).ok()?)
        .filter(|made| is_recent(made) && made.id <= current.id)
        .collect();
    recent.sort_by(|a, b| b.id.cmp(&a.id));
    // What a person has restored stands, and the runs before a rollback may have failed for what that took back.
    let (feedback, mut since) = (task.feedback(), None);
    for made in recent.iter().take_while(|made| feedback.counts && !matches!(made.cause, Cause::Restore { .. })) {
        match &made.cause {
            Cause::Proposal { proposal, .. } => {
                if let Some(verdict) =
                    try_change(home, &feedback, proposal, [&made.id, since.unwrap_or(&made.id), &current.id])?
                {
                    return Ok(Some(verdict));
                }
            }
            _ => since = since.or(Some(&made.id)),
        }
    }
    Ok(None)
}

/// The generations are the change's own, the first whose runs count against it, and the one that must still be live.
fn try_change(
    home: &Home,
    feedback: &Feedback,
    proposal: &String,
    [name, since, live]: [&String; 3],
) -> Result<Option<String>> {
    let runs = |side: &str, generation| {
        let condition = format!(
            "WHERE job = ? AND counts AND coalesce(json ->> 'generation', '') {side} LIMIT {}",
            MOST_COMPARED + 1
        );
        index::runs(home, &condition, (&feedback.job, generation))
    };
    let (before, after, warned) = (
        runs("< ? ORDER BY time DESC", name)?,
        runs(">= ? ORDER BY time", since)?,
        home.generation_dir(name).join("regressed"),
    );
    let Some(reason) = decline(&before, &after).filter(|_| after.len() <= MOST_COMPARED) else { return Ok(None) };
    let (mut log, store) = (Log::open(home)?, Store::open(home)?);
    let is_touched =
        |change: &super::log::Change| before.iter().chain(&after).any(|run| bears_on(&change.places, &run.feedback));
    let change = Some(log.proposal(proposal)?)
        .filter(|made| made.state == Standing::Active)
        .and_then(|made| made.change.clone());
    let Some(change) =
        change.filter(|change| is_touched(change) && home.generation().as_ref() == Some(live) && !warned.exists())
    else {
        return Ok(None);
    };
    let (reason, base, next) = (
        format!("of the tasks like {:?}, {reason}", feedback.about),
        store.tree(change.base)?,
        store.tree(change.next)?,
    );
    let cause = Cause::Rollback { proposal: proposal.clone(), reason: reason.clone() };
    let (topic, text) = match generation::change(home, &mut log, &store, cause, |live| {
        generation::replace(live, &change.places, &next, &base)
    })? {
        Some(_) => (
            "/evolve/rolled_back",
            format!("the change {proposal} was rolled back: {reason}. `eva snapshot restore {live}` brings it back."),
        ),
        None => {
            crate::error::At::at(std::fs::write(&warned, ""), &warned)?;
            (
                "/evolve/regressed",
                format!(
                    "the change {proposal} seems harmful: {reason}. It stays, as its files have been edited since."
                ),
            )
        }
    };
    Emitted::publish(home, topic, json!({"id": proposal, "reason": reason})).map(|()| Some(text))
}

fn bears_on(places: &[PathBuf], Feedback { skills, capabilities, steps, .. }: &Feedback) -> bool {
    let used: BTreeMap<_, _> = [(SKILLS, skills), (CAPABILITIES, capabilities)].into();
    let was_used = |place: &Path| {
        used.iter().any(|(part, names)| {
            let name = place.strip_prefix(part).ok().and_then(Path::to_str);
            name.is_some_and(|name| names.contains(name.trim_end_matches(".luau")))
        })
    };
    places.iter().any(|place| (place.starts_with(RULES) && *steps > 0) || was_used(place))
}

fn decline(before: &[Run], after: &[Run]) -> Option<String> {
    let done = |runs: &[Run]| runs.iter().filter(|run| run.feedback.outcome == Phase::Done).count();
    let ([was, is], [then, now]) = ([before, after].map(done), [before.len(), after.len()]);
    let drop = was as f64 / then as f64 - is as f64 / now as f64;
    if drop >= LEAST_DROP && chance_of_so_few(was, then, is, now) <= RARELY {
        return Some(format!("{was} of {then} were done before it, and {is} of {now} since"));
    }
    let (dearest, cheapest) =
        (before.iter().map(|run| run.feedback.tokens).max()?, after.iter().map(|run| run.feedback.tokens).min()?);
    (drop >= 0.0 && then.min(now) >= LEAST_FOR_COST && dearest > 0 && cheapest > 2 * dearest)
        .then(|| format!("none took over {dearest} tokens before it, and none under {cheapest} since"))
}

/// Fisher's exact test, one-sided: that at most `is` of the successes fall among the `now` later runs.
fn chance_of_so_few(was: usize, then: usize, is: usize, now: usize) -> f64 {
    let choose = |n: usize, k: usize| {
        (0..k).map(|taken| (n as f64 - taken as f64).max(0.0) / (k - taken) as f64).product::<f64>()
    };
    (0..=is).map(|few| choose(now, few) * choose(then, was + is - few)).sum::<f64>() / choose(then + now, was + is)
}

#[cfg(test)]
mod tests {
    use super::chance_of_so_few;

    #[test]
    fn the_chance_is_that_of_fishers_test() {
        // The lady tasting tea: all four cups right, and three.
        assert!((chance_of_so_few(4, 4, 0, 4) - 1.0 / 70.0).abs() < 1e-12);
        assert!((chance_of_so_few(3, 4, 1, 4) - 17.0 / 70.0).abs() < 1e-12);
        assert!((chance_of_so_few(0, 4, 4, 4) - 1.0).abs() < 1e-12);
    }
}
