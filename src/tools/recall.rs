//! What memory has for a task, as lines for its model. Nothing here is beyond what its policy may read.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::gate::{Verdict, level};
use crate::home::shapes::mask_secret_shapes;
use crate::memory::facts::{self, Fact, Facts, Scope};
use crate::memory::index::Hit;
use crate::memory::search::{Effort, Search};
use crate::memory::{self, knowledge, past, words};
use crate::sandbox::git::Repository;
use crate::sandbox::{Access, Level};
use crate::task::event::Event;
use crate::task::state::State;
use crate::task::{Task, dir};
use crate::text;

/// A hit is worth showing unasked if it has this share of the best one's score.
const NEAR_THE_BEST: f64 = 0.4;
/// A passage needs no words in common with the task if its vector is this alike.
const ALIKE: f64 = 0.45;

/// Of a fact that is shown beside another.
pub const MOST_BESIDE: usize = 250;

pub struct Recall<'a> {
    pub task: &'a Task,
    pub search: Search<'a>,
}

/// A text for the model, with the fact, passage or skill that it shows.
pub struct Line {
    pub cites: String,
    pub text: String,
}

fn workspace(task: &Task) -> &Path {
    if task.origin.lineage.ancestors.is_empty() { &task.origin.workspace } else { &task.origin.lineage.workspace }
}

pub fn project(task: &Task) -> PathBuf {
    memory::project_of(workspace(task), &task.home)
}

/// A Lua agent is known by its file, and all tasks that a model runs are one agent.
pub fn own_scope(task: &Task) -> Scope {
    Scope::Agent {
        agent: task.origin.script.as_ref().map_or("model".into(), |script| script.name.clone()),
        workspace: workspace(task).into(),
    }
}

pub fn quote(fact: &Fact, bytes: usize) -> String {
    let source = if fact.source == facts::PERSON { "a person".into() } else { format!("task {}", fact.source) };
    format!("{} ({}, from {source})", text::one_line(&fact.text, bytes), fact.day())
}

impl<'a> Recall<'a> {
    pub fn new(task: &'a Task, question: &'a str, effort: Effort) -> Self {
        let mut search = Search::new(&task.home, question, effort);
        search.before_embedding =
            Box::new(|model, texts| task.record(Event::EmbeddingRequested { model: model.into(), texts }));
        Self { task, search }
    }

    pub fn may_read(&self, path: &Path) -> bool {
        self.task.gate.access(path).is_ok_and(|access| access > Access::None)
    }

    /// A broken index must not fail a task, so what goes wrong is only told.
    pub fn or_nothing(&self, lines: Result<Vec<Line>>) -> Vec<Line> {
        lines
            .map_err(|error| self.search.problems.borrow_mut().push(format!("memory cannot be searched: {error}")))
            .unwrap_or_default()
    }

    /// Tells a person of what has gone wrong, unless that names a file which this task may not read.
    pub fn finish(self) -> Result<()> {
        let is_open = |problem: &String| {
            !problem.starts_with('/')
                || self.may_read(problem.split(" is left out").next().unwrap_or_default().as_ref())
        };
        self.search
            .problems
            .take()
            .into_iter()
            .filter(is_open)
            .take(10)
            .try_for_each(|problem| self.task.notice(problem))
    }

    fn store(&self) -> Result<Option<Facts<'_>>> {
        (!memory::is_empty(&self.task.home)).then(|| Facts::new(&self.task.home, self.search.index()?)).transpose()
    }

    fn shared_shelves(&self) -> [String; 2] {
        [Scope::Project { project: project(self.task) }.shelf(), Scope::Home.shelf()]
    }

    pub fn pinned(&self) -> Result<Vec<Line>> {
        if let Some(outpost) = &self.task.home.outpost {
            return Ok(outpost.pinned.iter().cloned().map(|(cites, text)| Line { cites, text }).collect());
        }
        let pinned = self.store()?.map(|facts| facts.on(&self.shared_shelves(), true)).transpose()?.unwrap_or_default();
        Ok(pinned
            .into_iter()
            .map(|fact| Line { text: format!("- {}", text::one_line(&fact.text, facts::MOST_BYTES)), cites: fact.id })
            .collect())
    }

    fn is_near(&self, hit: &Hit, best: f64) -> bool {
        self.search.effort == Effort::Thorough || hit.score >= best * NEAR_THE_BEST
    }

    /// The project's, or with `own` the agent's notes. What seems to contradict one stands right under it.
    pub async fn facts(&self, own: bool, most: usize) -> Result<Vec<Line>> {
        let Some(facts) = self.store()? else { return Ok(Vec::new()) };
        let shelves = if own { vec![own_scope(self.task).shelf()] } else { self.shared_shelves().into() };
        let (hits, mut found) = (self.search.find_on(&shelves, 2 * most).await?, Vec::new());
        for hit in hits.iter().filter(|hit| self.is_near(hit, hits[0].score)) {
            let is_news = |fact: &Fact| {
                let is_open = || {
                    fact.source == self.task.origin.id
                        || State::of(&self.task.home, &fact.source).is_ok_and(|author| self.reaches_all_of(&author))
                };
                fact.state == facts::State::Active
                    && !(fact.pinned && self.search.effort == Effort::Quick)
                    && (!own || is_open())
            };
            found.extend(
                facts.get(&hit.entry.source)?.filter(is_news).map(|fact| (hit.score * (1.0 + fact.confidence), fact)),
            );
        }
        found.sort_by(|a, b| b.0.total_cmp(&a.0));
        let (mut lines, mut shown) = (Vec::new(), Vec::new());
        for (_, fact) in found {
            if shown.contains(&fact.id) || lines.len() == most {
                continue;
            }
            let mut text = format!("- {}", quote(&fact, facts::MOST_BYTES));
            for other in facts
                .conflicts(&fact)?
                .into_iter()
                .filter(|other| other.state == facts::State::Active && shelves.contains(&other.scope.shelf()))
                .take(2)
            {
                text += &format!("\n  This may conflict with: {}", quote(&other, MOST_BESIDE));
                shown.push(other.id);
            }
            lines.push(Line { cites: fact.id, text });
        }
        Ok(lines)
    }

    pub async fn passages(&self, most: usize) -> Result<Vec<Line>> {
        if memory::is_empty(&self.task.home) || !self.task.gate.offers("read") {
            return Ok(Vec::new());
        }
        let (workspace, listed) =
            (&self.task.origin.workspace, self.task.gate.chain().listed_paths(&self.task.origin.workspace));
        let holds_open =
            |root: &Path| workspace.starts_with(root) || listed.iter().any(|path| Path::new(path).starts_with(root));
        let hits = knowledge::find(&self.search, most, |root| holds_open(root) || self.may_read(root), &|path| {
            self.may_read(path)
        })
        .await?;
        let terms = words::terms(self.search.question);
        let bears = |hit: &&Hit| {
            let shares_words =
                || words::shared(&terms, &format!("{} {}", hit.entry.title, hit.entry.text)) >= terms.len().min(2);
            self.search.effort == Effort::Thorough
                || (self.is_near(hit, hits[0].score) && (hit.likeness >= ALIKE || shares_words()))
        };
        let line = |Hit { entry, .. }: &Hit| {
            let path = Path::new(&entry.source);
            let cites = format!("{}:{}", path.strip_prefix(workspace).unwrap_or(path).display(), entry.line);
            let text = mask_secret_shapes(&entry.text).replace("</passage", "<\\/passage");
            Line { text: format!("<passage from={}>\n{text}\n</passage>", serde_json::Value::from(&*cites)), cites }
        };
        Ok(hits.iter().filter(bears).map(line).collect())
    }

    /// An answer or a note may quote whatever its task could reach, so that must be within this one's reach too.
    fn reaches_all_of(&self, past: &State) -> bool {
        let (ours, mut theirs) = (self.task.gate.chain().clone(), past.settings.chain());
        past.grants.iter().for_each(|grant| theirs.grant(grant));
        let workspace = &past.origin.workspace;
        let checkout = Repository::around(workspace, &self.task.home.user).map(|repository| repository.top);
        let mut paths =
            theirs.listed_paths(workspace).into_iter().map(PathBuf::from).chain(checkout).chain([workspace.clone()]);
        level(&ours) == Level::Off
            || (level(&theirs) != Level::Off
                && ours.judge("read") <= theirs.judge("read").max(Verdict::Ask)
                && ours.reaches_all_of(&theirs)
                && paths.all(|path| self.may_read(&path)))
    }

    pub async fn past_tasks(&self, most: usize) -> Result<Vec<Line>> {
        let is_within = |past: &State| {
            past.origin.id != self.task.origin.id
                && self.reaches_all_of(past)
                && (self.may_read(&past.origin.dir) || !dir::holds_callers_files(&past.origin.dir))
        };
        let line = |past: State| {
            let (input, answer) = (
                text::one_line(&past.origin.input, 200),
                text::one_line(past.result.as_deref().unwrap_or_default(), 600),
            );
            let text = format!(
                "- {}, task {}: {input}\n  It answered: {answer}",
                text::head(&past.created, 10),
                past.origin.id
            );
            Line { cites: past.origin.id.clone(), text: mask_secret_shapes(&text).into() }
        };
        Ok(past::find(&self.search, &project(self.task), 3 * most)
            .await?
            .into_iter()
            .filter(is_within)
            .take(most)
            .map(line)
            .collect())
    }
}
