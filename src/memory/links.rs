//! How skills bear on each other, and how that and their track records rank them.

use std::collections::BTreeSet;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::rack::Card;
use crate::error::{At, Result};
use crate::folder::resolve;
use crate::home::Home;
use crate::task::index::{self, TrackRecord};
use crate::text;

pub const FILE: &str = "links.toml";

#[derive(Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Links {
    pub needs: BTreeSet<String>,
    pub goes_with: BTreeSet<String>,
    pub replaces: BTreeSet<String>,
}

impl Links {
    /// The file itself may be no link.
    pub fn of(skill: &Path) -> Result<Self> {
        let file = resolve(skill).path.join(FILE);
        let text = text::optional(crate::folder::read_text(&file)).input_at(&file)?;
        toml::from_str(&text.unwrap_or_default()).input_at(&file)
    }

    pub fn kinds(&mut self) -> [(&'static str, &mut BTreeSet<String>); 3] {
        [("needs", &mut self.needs), ("goes_with", &mut self.goes_with), ("replaces", &mut self.replaces)]
    }
}

/// Orders the skills that fit a text, by their scores. `named` finds one that did not fit.
pub fn rank(home: &Home, mut found: Vec<(f64, Card)>, named: impl Fn(&str) -> Option<Card>) -> Vec<Card> {
    if found.len() > 1 {
        let records = index::noted_track_records(home);
        let record = |card: &Card| records.get(&card.name).copied().unwrap_or_default();
        let (tokens, uses) =
            found.iter().map(|(_, card)| record(card)).fold((0, 0), |sum, one| (sum.0 + one.tokens, sum.1 + one.uses));
        found.iter_mut().for_each(|(score, card)| *score *= weight(record(card), tokens as f64 / uses as f64));
        found.sort_by(|a, b| b.0.total_cmp(&a.0));
    }
    let found: Vec<_> = found.into_iter().map(|(_, card)| (Links::of(&card.dir).unwrap_or_default(), card)).collect();
    let (mut ranked, mut companions) = (Vec::new(), Vec::new());
    for (links, card) in &found {
        let replaces = |(theirs, other): &&(Links, Card)| {
            theirs.replaces.contains(&card.name) && !links.replaces.contains(&other.name)
        };
        let (links, card) = found.iter().find(replaces).map_or((links, card), |(links, card)| (links, card));
        ranked.extend([card.clone()].into_iter().chain(links.needs.iter().filter_map(|name| named(name))));
        companions.extend(links.goes_with.iter().filter_map(|name| named(name)));
    }
    let mut seen = BTreeSet::new();
    ranked.into_iter().chain(companions).filter(|card| seen.insert(card.name.clone())).collect()
}

/// 1 for a skill that has never been used. Success counts far more than cost.
fn weight(TrackRecord { uses, done, tokens, .. }: TrackRecord, usual_tokens: f64) -> f64 {
    let thrift =
        if tokens == 0 { 1.0 } else { (usual_tokens * uses as f64 / tokens as f64).powf(0.2).clamp(0.8, 1.25) };
    2.0 * (done + 1) as f64 / (uses + 2) as f64 * thrift
}
