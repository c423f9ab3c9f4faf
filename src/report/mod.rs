//! One HTML page about a task and its tree.

mod charts;
mod page;

use std::collections::BTreeMap;

use serde::Serialize;

pub use page::render;

use crate::error::Result;
use crate::gate::Usage;
use crate::home::Home;
use crate::task::event::{Ended, Event, Evidence, Record};
use crate::task::status::Phase;
use crate::task::trail::Trail;
use crate::task::{account, index};
use crate::text::{clip, one_line};

/// Of each list in one task, of which the latest are kept.
const MOST_KEPT: usize = 500;

/// One task of the tree.
#[derive(Default, Serialize)]
pub struct Member {
    pub id: String,
    pub name: String,
    pub about: String,
    pub state: Phase,
    pub steps: u64,
    /// Its own, without its children's.
    pub usage: Usage,
    pub checks: Vec<Evidence>,
    pub denials: Vec<String>,
    #[serde(skip)]
    ancestors: Vec<String>,
    #[serde(skip)]
    life: [f64; 2],
    #[serde(skip)]
    spans: Vec<Span>,
    #[serde(skip)]
    account: Vec<String>,
}

/// A request to a model, a call or a check.
struct Span {
    time: [f64; 2],
    kind: &'static str,
    label: String,
}

pub struct Tree {
    /// Each comes before its children.
    pub members: Vec<Member>,
    /// What was spent when.
    spending: Vec<(f64, Usage)>,
}

impl Tree {
    pub fn read(home: &Home, id: &str) -> Result<Self> {
        let (mut members, mut spending) = (BTreeMap::<String, (Member, Option<Usage>)>::new(), Vec::new());
        Trail::new(home, true).read(id, &mut |author, record| {
            let (member, reserved) = members.entry(author.id.clone()).or_default();
            let spent = match &record.event {
                Event::ModelRequested { reserved: more, .. } => reserved.replace(*more),
                Event::ModelReplied { usage, .. } | Event::ModelFailed { usage, .. } => {
                    reserved.take().and(Some(*usage))
                }
                // A request that was cut off was sent all the same.
                event => reserved.take_if(|_| phase_after(event).is_some()),
            };
            member.see(record);
            member.usage += spent.unwrap_or_default();
            spending.extend(spent.map(|usage| (member.life[1], usage)));
        })?;
        let mut members: Vec<_> = members.into_values().map(|(member, _)| member).collect();
        for member in members.iter_mut().filter(|member| member.state == Phase::Running) {
            member.state = index::observe(home, &member.id)?.phase;
        }
        members.sort_by_cached_key(|member| [&member.ancestors[..], std::slice::from_ref(&member.id)].concat());
        spending.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok(Self { members, spending })
    }
}

fn phase_after(event: &Event) -> Option<Phase> {
    Some(match event {
        Event::Started(_) => Phase::Running,
        Event::Done { .. } => Phase::Done,
        Event::Waiting(_) => Phase::Waiting,
        Event::Failed { .. } => Phase::Failed,
        Event::OverBudget { .. } => Phase::OverBudget,
        Event::Unverified { .. } => Phase::Unverified,
        Event::Stopped { .. } => Phase::Stopped,
        _ => return None,
    })
}

fn keep<T>(list: &mut Vec<T>, item: T) {
    if list.len() == 2 * MOST_KEPT {
        list.drain(..MOST_KEPT);
    }
    list.push(item);
}

impl Member {
    fn see(&mut self, Record { time, event, .. }: Record) {
        let now = crate::units::seconds_of(&time).unwrap_or(self.life[1]);
        (self.life[1], self.state) = (now, phase_after(&event).unwrap_or(self.state));
        account::lines(&event, false).into_iter().for_each(|lines| {
            keep(&mut self.account, clip(&lines.replace(account::ROUND_END, ""), 2000, "cut").into())
        });
        let mut open = |kind| keep(&mut self.spans, Span { time: [now; 2], kind, label: account::gist(&event) });
        match &event {
            Event::ModelRequested { .. } => open("model"),
            Event::ToolRequested(call) => open(if call.name == "spawn" { "children" } else { "tool" }),
            Event::CheckRequested { .. } => open("check"),
            _ => {}
        }
        let mut close = |went_well: bool| {
            if let Some(span) = self.spans.last_mut() {
                (span.time[1], span.kind) = (now, if went_well { span.kind } else { "fault" });
            }
        };
        match event {
            Event::Created(origin) => {
                (self.name, self.about, self.life[0]) = (origin.name(), origin.about(), now);
                (self.id, self.ancestors) = (origin.id, origin.lineage.ancestors);
            }
            Event::ModelReplied { purpose, .. } => {
                close(true);
                self.steps += u64::from(purpose != crate::task::event::Purpose::Summary);
            }
            Event::ModelFailed { .. } => close(false),
            Event::ToolFinished(outcome) => close(outcome.ended == Ended::Ok),
            Event::Verified { passed, evidence } => {
                if let Some(span) = self.spans.last_mut().filter(|span| span.kind == "check") {
                    (span.time[1], span.kind) = (now, if passed { "check" } else { "fault" });
                }
                evidence.into_iter().for_each(|one| keep(&mut self.checks, one));
            }
            Event::ToolDenied { call, reason } => keep(
                &mut self.denials,
                format!("{} {}: {reason}", call.name, one_line(&call.arguments.to_string(), 300)),
            ),
            Event::ConnectionDenied(to) => keep(&mut self.denials, format!("a connection to {}:{}", to.host, to.port)),
            _ => {}
        }
    }
}
