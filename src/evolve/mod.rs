//! Self-improvement: anybody proposes, five gates judge, a person approves, and every change can be taken back.

mod brief;
pub mod compare;
pub mod draft;
pub mod evolver;
mod gates;
pub mod generation;
pub mod log;
mod patterns;
pub mod probation;
mod trial;

use std::rc::Rc;

use serde_json::json;

use crate::error::{Error, Result};
use crate::gate::Policy;
use crate::home::Home;
use crate::reflect::notice::{Message, Notice};
use crate::store::Store;
use crate::task::bulletin::Emitted;
use draft::Draft;
use gates::Candidate;
use log::{Cause, Event, Log, Proposal, Standing, Verdict};

/// Takes a draft through the gates, up to the first that refuses. Nothing of a refused one's files is kept.
pub fn propose(home: &Home, draft: &Draft, source: &str) -> Result<Proposal> {
    let (id, store, secrets) = (crate::units::new_id(), Store::open(home)?, crate::model::catalog::secrets(home));
    let mask = |text: &str| patterns::mask(&secrets.mask(text));
    let reason = mask(crate::text::head(draft.reason.trim(), 2000));
    let live = {
        let mut log = Log::open(home)?;
        log.record(Event::Proposed { id: id.clone(), source: source.into(), reason })?;
        generation::scan(home, &store)?
    };
    let candidate = Candidate::new(home, &store, draft, live);
    let mut passed = true;
    for (gate, judge) in gates::ALL {
        let outcome = judge(&candidate)?;
        passed = outcome.is_ok();
        let verdict = Verdict { gate: gate.into(), passed, detail: mask(&outcome.unwrap_or_else(|reason| reason)) };
        Log::open(home)?.record(Event::Judged { id: id.clone(), verdict })?;
        if !passed {
            break;
        }
    }
    if passed {
        let change = candidate.keep()?;
        Log::open(home)?.record(Event::Passed { id: id.clone(), change })?;
    }
    let proposal = Log::open(home)?.proposal(&id)?.clone();
    Emitted::publish(home, "/evolve/proposed", json!(proposal))?;
    let trusted = Policy::load("default", &home.path, &home.path, home, &|_| true)?.rules.evolve.approve;
    match proposal.change.as_ref().is_some_and(|change| change.kinds.iter().all(|kind| trusted.contains(kind))) {
        true => decide(home, &id, "policy", true),
        false => Ok(proposal),
    }
}

/// An approval activates the change, unless what it was made against has changed since.
pub fn decide(home: &Home, id: &str, by: &str, approved: bool) -> Result<Proposal> {
    let (mut log, store) = (Log::open(home)?, Store::open(home)?);
    let proposal = log.proposal(id)?.clone();
    let Some(change) = proposal.change.as_ref().filter(|_| proposal.state == Standing::Pending) else {
        return Err(Error::fault(format!("the proposal {id} is {}, and waits for nobody", proposal.state)));
    };
    if !approved {
        log.record(Event::Closed { id: id.into(), state: Standing::Denied })?;
        Emitted::publish(home, "/evolve/denied", json!({"id": id}))?;
        return log.proposal(id).cloned();
    }
    let (base, next) = (store.tree(change.base)?, store.tree(change.next)?);
    let cause = Cause::Proposal { proposal: id.into(), by: by.into() };
    match generation::change(home, &mut log, &store, cause, |live| {
        // Other changes may have come since the gates saw this one.
        generation::replace(live, &change.places, &base, &next).filter(|tree| {
            trial::check_links(&store, tree, &change.places).is_ok() && gates::rules_fit(&store, live, tree)
        })
    })? {
        Some(snapshot) => {
            Emitted::publish(home, "/evolve/activated", json!({"id": id, "snapshot": snapshot.id, "by": by}))?
        }
        None => {
            log.record(Event::Closed { id: id.into(), state: Standing::Stale })?;
            let cause =
                format!("the proposal {id} was made against files that have changed since, so nothing was activated");
            return Err(Error::fault(cause).hint("propose it again"));
        }
    }
    log.proposal(id).cloned()
}

/// Tells whoever the config names.
async fn notify(home: &Rc<Home>, state: &str, text: String) {
    if let Some(to) = home.config.notify.clone() {
        Notice { to, message: Message { text, name: "evolve".into(), state: state.into(), dir: None } }
            .insist(home.clone(), 3)
            .await;
    }
}

/// For a scenario's step.
pub fn decide_oldest(home: &Home, approved: bool) -> Result<bool> {
    let oldest = Log::open(home)?.pending().next().map(|proposal| proposal.id.clone());
    oldest.map_or(Ok(false), |id| decide(home, &id, crate::memory::facts::PERSON, approved).map(|_| true))
}
