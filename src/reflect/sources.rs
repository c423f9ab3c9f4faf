//! All that one version of a trigger listens to.

use std::rc::Rc;
use std::time::Duration;

use tokio::sync::Notify;

use super::book::{Book, Change};
use super::files::Files;
use super::tail::Tail;
use super::topics::Feed;
use super::version::Version;
use super::{Aim, Arrival, Shared};
use crate::error::Result;

/// How much of a log a trial takes, if the trigger has never seen it.
const TRIAL_BYTES: u64 = 64 << 10;

pub enum Source {
    Files(Files),
    Tail(Tail),
    Topics(Feed, Rc<Version>),
}

/// A subscription starts when it is first armed, and ends with the last version that has it.
pub fn arm(shared: &Rc<Shared>, version: &Rc<Version>, book: &mut Book, bell: &Rc<Notify>) -> Result<Vec<Source>> {
    let trial = shared.options.aim == Aim::Trial;
    let tails = version.tails.iter().map(|log| Tail::new(shared.clone(), version.clone(), log.clone(), bell.clone()));
    let (tails, mut changes): (Vec<_>, _) = (tails.collect(), Vec::new());
    let dropped = book.tails.keys().filter(|path| !tails.iter().any(|tail| tail.path() == **path));
    changes.extend(dropped.map(|path| Change::Tail(path.clone(), None)));
    let new = tails.iter().filter(|tail| !book.tails.contains_key(&tail.path()));
    changes.extend(new.map(|tail| Change::Tail(tail.path(), Some(tail.start(if trial { TRIAL_BYTES } else { 0 })))));
    match (version.topics.is_empty(), &book.cursor) {
        (true, Some(_)) => changes.push(Change::Cursor(None)),
        (false, None) => {
            changes.push(Change::Cursor(Some(if trial { Default::default() } else { Feed::end(&shared.home)? })))
        }
        _ => {}
    }
    book.commit(changes)?;

    let mut sources: Vec<_> = tails.into_iter().map(Source::Tail).collect();
    if let Some(cursor) = book.cursor.clone() {
        sources.push(Source::Topics(Feed::new(shared.clone(), cursor, bell.clone())?, version.clone()));
    }
    if !version.watch.is_empty() {
        sources.push(Source::Files(Files::new(shared.clone(), version.clone(), bell.clone())));
    }
    Ok(sources)
}

impl Source {
    pub fn due(&self) -> Option<Duration> {
        match self {
            Self::Files(files) => files.due(),
            Self::Tail(tail) => tail.due(),
            Self::Topics(feed, _) => feed.due(),
        }
    }

    /// Whether its next event must wait while the check of an earlier one is retried.
    pub fn keeps_order(&self) -> bool {
        !matches!(self, Self::Files(_))
    }

    pub async fn take(&mut self, book: &Book) -> Result<Arrival> {
        Ok(match self {
            Self::Files(files) => files.take(book).await.unwrap_or_default(),
            Self::Tail(tail) => tail.take(book.tails.get(&tail.path()).map_or(&[], Vec::as_slice)),
            Self::Topics(feed, version) => feed.take(version, book)?,
        })
    }
}
