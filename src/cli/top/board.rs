//! What `eva top` shows: requests, triggers and trees of tasks, the most pressing first.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Serialize;

use crate::cli::queue::{self, Request};
use crate::error::Result;
use crate::home::Home;
use crate::journal::{Position, Reader, Writer};
use crate::reflect::book::Memory;
use crate::task::account;
use crate::task::event::{Event, Record};
use crate::task::index::{self, Known};
use crate::task::state::State;
use crate::task::status::Status;

#[derive(Default, Clone, Serialize)]
pub struct Line {
    /// `task`, `trigger` or `request`.
    pub kind: &'static str,
    pub id: String,
    pub depth: usize,
    /// The lines of the tree before its name.
    #[serde(skip)]
    pub twigs: String,
    pub name: String,
    pub state: String,
    pub steps: u64,
    pub tokens: u64,
    pub usd: f64,
    pub time: String,
    /// What it is doing, waits for, or has failed of.
    pub now: String,
    pub approval: Option<String>,
    pub dir: Option<PathBuf>,
}

/// A running task's own journal is ahead of the home's.
#[derive(Default)]
struct Followed {
    state: State,
    position: Position,
    doing: String,
}

#[derive(Default)]
pub struct Board {
    pub lines: Vec<Line>,
    pub requests: Vec<Request>,
    pub unfolded: BTreeSet<String>,
    known: BTreeMap<String, Known>,
    followed: BTreeMap<String, Followed>,
    /// Each is read again only when what it comes from has changed.
    stamp: Option<([u64; 3], BTreeSet<String>)>,
    triggers: BTreeMap<PathBuf, (u64, Line)>,
}

/// A line with those beneath it, after what it is sorted by.
type Branch = ((u8, String), Vec<Line>);

impl Board {
    pub fn refresh(&mut self, home: &Home) -> Result<()> {
        let lengths = [home.journal(), home.memory_journal(), home.evolve_journal()].map(|file| length(&file));
        let stamp = Some((lengths, self.unfolded.clone()));
        if stamp != self.stamp {
            (self.known, self.requests, self.stamp) =
                (index::overview(home, &self.unfolded)?, queue::waiting(home)?, stamp);
        }
        let mut beneath = BTreeMap::<Option<String>, Vec<Line>>::new();
        let (mut followed, triggers) = (std::mem::take(&mut self.followed), self.read_triggers(home));
        for (id, known) in &self.known {
            let live = (known.row.status.state == Default::default()).then(|| followed.remove(id).unwrap_or_default());
            let live = live.and_then(|live| live.catch_up(home, id).ok());
            let above = known.parent.clone().filter(|parent| self.known.contains_key(parent));
            let above = above.or(known.trigger.clone().filter(|id| triggers.iter().any(|trigger| trigger.id == *id)));
            beneath.entry(above).or_default().push(self.line_of(home, known, live.as_ref()));
            self.followed.extend(live.map(|live| (id.clone(), live)));
        }
        let requests =
            self.requests.iter().filter(|request| request.task.is_none()).map(|Request { id, summary, .. }| Line {
                kind: "request",
                id: id.clone(),
                name: summary.clone(),
                state: "waiting".into(),
                approval: Some(id.clone()),
                now: "for approval".into(),
                ..Line::default()
            });
        beneath.entry(None).or_default().extend(requests.chain(triggers));
        self.lines = branches(None, &mut beneath).into_iter().flat_map(|(_, lines)| lines).collect();
        Ok(())
    }

    fn line_of(&self, home: &Home, known: &Known, live: Option<&Followed>) -> Line {
        let status = live.map_or_else(|| known.row.status.clone(), |live| live.state.status());
        let Status { id, state, steps, usage, error, question, approval, .. } = status;
        let is_dead = state == Default::default() && !Writer::is_held(&home.task_journal(&id));
        let asked = self.requests.iter().find(|request| Some(&request.id) == approval.as_ref());
        let doing = live.map(|live| if is_dead { "its process died".into() } else { live.doing.clone() });
        let about = live.map_or_else(|| known.about.clone(), |live| live.state.origin.about());
        let own_name = known.parent.as_ref().and(known.row.dir.file_name()).map(|name| format!("{}: ", name.display()));
        Line {
            kind: "task",
            name: own_name.unwrap_or_default() + &about,
            state: if is_dead { "interrupted".into() } else { state.to_string() },
            tokens: usage.tokens(),
            usd: usage.usd,
            time: known.time.clone(),
            now: asked
                .map(|asked| format!("to {}", asked.summary))
                .or(question)
                .or(error)
                .or(doing)
                .unwrap_or_default(),
            approval: asked.map(|asked| asked.id.clone()),
            dir: Some(known.row.dir.clone()),
            depth: 0,
            twigs: String::new(),
            id,
            steps,
        }
    }

    /// Those whose files are still there.
    fn read_triggers(&mut self, home: &Home) -> Vec<Line> {
        let line = |journal: PathBuf| {
            let id = journal.file_name()?.to_str()?.strip_suffix(".jsonl")?;
            let (read, line) = self.triggers.entry(journal.clone()).or_default();
            if std::mem::replace(read, length(&journal)) != *read {
                *line = of_trigger(id, Memory::read(home, id).ok()?);
            }
            let state = if Writer::is_held(&journal) { line.state.clone() } else { "off".into() };
            line.dir.as_ref()?.exists().then(|| Line { state, ..line.clone() })
        };
        crate::folder::entries(&home.path.join("triggers")).filter_map(line).collect()
    }
}

fn length(file: &std::path::Path) -> u64 {
    file.metadata().map_or(0, |found| found.len())
}

fn of_trigger(id: &str, Memory { file, items, dead, health, .. }: Memory) -> Line {
    let counts =
        [(items.len(), "open"), (dead.len(), "in `eva dead-letters`"), (health.failures() as usize, "failed in a row")];
    let counts: Vec<_> =
        counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")).collect();
    let (name, state) = (
        file.file_name().unwrap_or_default().to_string_lossy().into(),
        if health.pause.is_some() { "paused" } else { "armed" },
    );
    Line {
        kind: "trigger",
        id: id.into(),
        name,
        state: state.into(),
        now: counts.join(", "),
        dir: Some(file),
        ..Line::default()
    }
}

impl Followed {
    fn catch_up(mut self, home: &Home, id: &str) -> Result<Self> {
        let mut reader = Reader::open(&home.task_journal(id))?;
        reader.skip_to(self.position)?;
        while let Some(record) = reader.next::<Record>()? {
            match &record.event {
                Event::ModelRequested { model, .. } => self.doing = format!("asks {model}"),
                event @ (Event::ToolRequested(_) | Event::CheckRequested { .. } | Event::ModelFailed { .. }) => {
                    self.doing = account::gist(event)
                }
                _ => {}
            }
            self.state.apply(record);
        }
        Ok(Self { position: reader.position, ..self })
    }
}

/// A task's own figures have its children that have ended, and gain those that run. A trigger's gain all.
fn branches(above: Option<String>, beneath: &mut BTreeMap<Option<String>, Vec<Line>>) -> Vec<Branch> {
    let lines = beneath.remove(&above).unwrap_or_default();
    let branch = |mut line: Line| {
        let urgency = match &*line.state {
            "waiting" | "paused" => 2,
            state => u8::from(state == "running"),
        };
        let (mut key, mut lower) = ((urgency, line.time.clone()), Vec::new());
        let mut inner = branches(Some(line.id.clone()), beneath).into_iter();
        while let Some((their_key, mut theirs)) = inner.next() {
            if line.kind == "trigger" || theirs[0].state == "running" {
                (line.tokens, line.usd) = (line.tokens + theirs[0].tokens, line.usd + theirs[0].usd);
            }
            key = key.max(their_key);
            let [first, further] = if inner.len() == 0 { ["└ ", "  "] } else { ["├ ", "│ "] };
            for (at, line) in theirs.iter_mut().enumerate() {
                line.depth += 1;
                line.twigs.insert_str(0, if at == 0 { first } else { further });
            }
            lower.extend(theirs);
        }
        (key, [line].into_iter().chain(lower).collect())
    };
    let mut all: Vec<Branch> = lines.into_iter().map(branch).collect();
    all.sort_by(|a, b| b.0.cmp(&a.0));
    all
}
