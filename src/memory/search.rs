//! The one search: by words, and joined with vectors where the config names a model for them.

use std::cell::{OnceCell, RefCell};
use std::time::Duration;

use super::index::{Hit, Index, Limits, Shelf};
use super::words;
use crate::error::{Error, Result};
use crate::home::Home;
use crate::home::shapes::mask_secret_shapes;
use crate::model::embed::{Embedder, Vector};
use crate::text;

const BATCH: usize = 32;
/// Small models take no more.
const MOST_EMBEDDED_BYTES: usize = 1200;
/// How many each of the two ways puts forward.
const CANDIDATES: usize = 30;
/// Every text has nearest neighbours. Less alike than this, they have nothing to do with it.
const LEAST_LIKENESS: f64 = 0.3;
/// How much the words count beside the vectors.
const WEIGHT_OF_WORDS: f64 = 0.3;

/// How much a search may do to bring things up to date first.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Effort {
    /// A task is waiting to start.
    Quick,
    Thorough,
}

/// Hears of each request for vectors before it is sent, with its model and the number of its texts.
type Listener<'a> = Box<dyn Fn(&str, usize) -> Result<()> + 'a>;

pub struct Search<'a> {
    pub home: &'a Home,
    pub effort: Effort,
    pub question: &'a str,
    index: OnceCell<Index>,
    /// Taken away after a failure, so that the words alone go on.
    embedder: RefCell<Option<std::rc::Rc<Embedder>>>,
    vector: OnceCell<Vector>,
    pub before_embedding: Listener<'a>,
    /// What has gone wrong without ending the search.
    pub problems: RefCell<Vec<String>>,
}

impl<'a> Search<'a> {
    /// It opens nothing yet.
    pub fn new(home: &'a Home, question: &'a str, effort: Effort) -> Self {
        let (index, embedder, vector, problems) = Default::default();
        Self { home, effort, question, index, embedder, vector, before_embedding: Box::new(|_, _| Ok(())), problems }
    }

    pub fn index(&self) -> Result<&Index> {
        if let Some(index) = self.index.get() {
            return Ok(index);
        }
        let index = Index::open(self.home)?;
        self.embedder.replace(
            Embedder::configured(self.home).map_err(|error| self.without_vectors(error)).ok().flatten().map(Into::into),
        );
        Ok(self.index.get_or_init(|| index))
    }

    fn without_vectors(&self, error: Error) {
        self.embedder.take();
        self.problems.borrow_mut().push(format!("the search goes by words alone, as there are no vectors: {error}"));
    }

    async fn embed(&self, embedder: &Embedder, texts: impl Iterator<Item = &str>) -> Result<Vec<Vector>> {
        let keys = crate::model::catalog::secrets(self.home);
        let masked = |whole| text::head(&mask_secret_shapes(&keys.mask(whole)), MOST_EMBEDDED_BYTES).to_owned();
        let texts: Vec<_> = texts.map(masked).collect();
        (self.before_embedding)(embedder.id(), texts.len())?;
        embedder.embed(&texts, Duration::from_secs(if self.effort == Effort::Quick { 5 } else { 120 })).await
    }

    /// Gives the entries of a shelf the vectors that they lack, or in a hurry the newest of them.
    pub async fn add_vectors(&self, shelf: Shelf) -> Result<()> {
        let (index, mut before) = (self.index()?, i64::MAX);
        let Some(embedder) = self.embedder.borrow().clone() else { return Ok(()) };
        loop {
            let missing = index.without_vector(shelf, embedder.id(), before, BATCH)?;
            let Some((oldest, _)) = missing.last() else { return Ok(()) };
            match self.embed(&embedder, missing.iter().map(|(_, text)| &**text)).await {
                Ok(vectors) => index.write(|index| {
                    missing
                        .iter()
                        .zip(&vectors)
                        .try_for_each(|(entry, vector)| index.put_vector(entry, embedder.id(), vector))
                })?,
                Err(error) => {
                    self.without_vectors(error);
                    break;
                }
            }
            before = *oldest;
            if self.effort == Effort::Quick {
                break;
            }
        }
        Ok(())
    }

    /// The best entries of these shelves, the best first. Scores run up to 1.
    pub async fn find(&self, shelves: &[Shelf], most: usize) -> Result<Vec<Hit>> {
        let (index, terms) = (self.index()?, words::terms(self.question));
        let (mut by_words, mut by_vector) = (Vec::new(), Vec::new());
        for &shelf in shelves {
            self.add_vectors(shelf).await?;
            let embedder = self.embedder.borrow().clone();
            by_words.extend(index.by_words(
                shelf,
                &terms,
                if embedder.is_some() { most.max(CANDIDATES) } else { most },
                match self.effort {
                    Effort::Quick => Limits { scored: 400, terms: 8 },
                    Effort::Thorough => Limits { scored: 1500, terms: 12 },
                },
            )?);
            let Some(embedder) = embedder.filter(|_| !terms.is_empty() && index.has_entries(shelf)) else { continue };
            if self.vector.get().is_none() {
                match self.embed(&embedder, [self.question].into_iter()).await {
                    Ok(mut vectors) => drop(self.vector.set(vectors.remove(0))),
                    Err(error) => self.without_vectors(error),
                }
            }
            by_vector.extend(
                self.vector
                    .get()
                    .map(|vector| index.by_vector(shelf, embedder.id(), vector))
                    .transpose()?
                    .unwrap_or_default(),
            );
        }
        let best = |scores: &[(i64, f64)]| scores.iter().fold(f64::MIN_POSITIVE, |best, (_, score)| score.max(best));
        let (best_words, best_vector) = (best(&by_words), best(&by_vector));
        let weight = if by_vector.is_empty() { 1.0 } else { WEIGHT_OF_WORDS };
        let by_words: std::collections::BTreeMap<_, _> = by_words.into_iter().collect();
        let mut scores: std::collections::BTreeMap<_, _> =
            by_words.iter().map(|(id, score)| (*id, (weight * score / best_words, 0.0))).collect();
        for (id, likeness) in
            by_vector.into_iter().filter(|(id, likeness)| *likeness >= LEAST_LIKENESS || by_words.contains_key(id))
        {
            let (score, _) = scores.get(&id).copied().unwrap_or_default();
            scores.insert(id, (score + (1.0 - weight) * likeness.max(0.0) / best_vector, likeness));
        }
        let mut scores: Vec<_> = scores.into_iter().rev().collect();
        scores.sort_by(|(_, a), (_, b)| b.0.total_cmp(&a.0));
        let hit = |(id, (score, likeness))| {
            Ok(index.entry(id)?.map(|entry| Hit { shelf: Shelf::of(id), entry, score, likeness }))
        };
        scores.into_iter().take(most).filter_map(|scored| hit(scored).transpose()).collect()
    }

    /// The same for shelves by their names, which need not exist.
    pub async fn find_on(&self, names: &[String], most: usize) -> Result<Vec<Hit>> {
        let shelves = names.iter().map(|name| self.index()?.shelf(name)).collect::<Result<Vec<_>>>()?;
        self.find(&Vec::from_iter(shelves.into_iter().flatten().map(|(shelf, _)| shelf)), most).await
    }
}
