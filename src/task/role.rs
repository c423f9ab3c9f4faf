//! A task as a scenario knows it.

use serde_json::Value;

use super::Task;
use crate::error::Result;
use crate::home::cues::{self, Double};
use crate::home::stage::Role;

impl Task {
    pub fn in_role<T>(&self, ask: impl FnOnce(Role) -> T) -> T {
        ask(Role { name: &self.origin.name(), input: &self.origin.input })
    }

    /// What answers this call in a tool's place, if the task is on a stage.
    pub fn double(&self, tool: &str, arguments: &Value) -> Result<Option<Double>> {
        let Some(stage) = &self.home.stage else { return Ok(None) };
        let found = self.in_role(|role| stage.double(role, |double| double.tool == tool, arguments))?;
        let unrecorded = || Double { error: Some("the recording has no such call".into()), ..Double::default() };
        Ok(found.or_else(|| (stage.recorded && cues::TOOLS.contains(&tool)).then(unrecorded)))
    }
}
