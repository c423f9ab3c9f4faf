//! The transport of a scenario. The manifest's schemas, secrets and limits hold as for any other.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Adapter, Failure, Reply, Retry};
use crate::error::Result;
use crate::task::Task;

pub fn tools(task: &Task, adapter: &str) -> Result<BTreeSet<String>> {
    task.home
        .stage
        .as_ref()
        .map_or(Ok(BTreeSet::new()), |stage| task.in_role(|role| stage.doubled_tools(role, adapter)))
}

impl Adapter {
    pub fn is_doubled(&self) -> bool {
        !self.doubled.is_empty()
    }

    pub fn ask_double(&self, task: &Task, name: &str, arguments: &Value) -> Result<Reply, Failure> {
        let found = task
            .home
            .stage
            .as_ref()
            .map(|stage| task.in_role(|role| stage.double(role, |double| double.adapter == name, arguments)));
        let double = found.transpose().map_err(Failure::futile)?.flatten();
        let double = double.ok_or_else(|| Failure::futile("no double of the pack fits these arguments"))?;
        let retry = if double.retry { Retry::Worthwhile } else { Retry::Futile };
        if double.timeout {
            Err(self.late())
        } else {
            double.outcome().map(Reply::from).map_err(|error| Failure::new(retry, error))
        }
    }
}
