//! The jobs that a task has on a cluster, as its journal leaves them.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::settings::Origin;
use crate::gate::{Amount, Budget, Usage};
use crate::store::Digest;

/// One job array.
#[derive(Debug, Serialize, Deserialize)]
pub struct Batch {
    pub name: String,
    /// The names of each job's children.
    pub jobs: Vec<Vec<String>>,
    /// What is prepaid for each child.
    pub share: Budget,
    /// Of the policies and the model that it runs under.
    pub terms: Digest,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct JobId {
    pub batch: String,
    pub index: usize,
}

#[derive(Clone)]
pub struct OpenJob {
    pub dirs: Vec<PathBuf>,
    pub share: Budget,
    pub terms: Digest,
    pub spent: Usage,
}

#[derive(Default)]
pub struct Jobs {
    pub open: BTreeMap<JobId, OpenJob>,
    /// The job of each child that is in one, and has no outcome there yet.
    pub placed: HashMap<PathBuf, JobId>,
}

impl OpenJob {
    pub fn prepaid(&self) -> Amount {
        Amount::of(self.share, self.dirs.len())
    }
}

impl Jobs {
    pub(super) fn submit(&mut self, origin: &Origin, Batch { name, jobs, share, terms }: Batch) {
        for (index, names) in jobs.into_iter().enumerate() {
            let (id, dirs) =
                (JobId { batch: name.clone(), index }, Vec::from_iter(names.iter().map(|name| origin.child_dir(name))));
            self.placed.extend(dirs.iter().map(|dir| (dir.clone(), id.clone())));
            self.open.insert(id, OpenJob { dirs, share, terms, spent: Usage::default() });
        }
    }

    pub(super) fn end_child(&mut self, dir: &PathBuf, spent: Usage) {
        if let Some(job) = self.placed.remove(dir).and_then(|id| self.open.get_mut(&id)) {
            job.spent += spent;
        }
    }

    pub(super) fn close(&mut self, id: &JobId) {
        for dir in self.open.remove(id).into_iter().flat_map(|job| job.dirs) {
            if self.placed.get(&dir) == Some(id) {
                self.placed.remove(&dir);
            }
        }
    }
}
