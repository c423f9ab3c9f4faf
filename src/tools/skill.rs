//! Skills as a task sees them: those that its policy may read.

use std::path::Path;

use super::recall::{Line, Recall};
use super::{ToolError, ToolResult};
use crate::error::Result;
use crate::folder::resolve;
use crate::home::generation::SKILLS;
use crate::memory::rack::{self, Card, Rack};
use crate::memory::search::Effort;
use crate::memory::skills::Skill;
use crate::sandbox::Access;
use crate::task::Task;
use crate::task::event::Event;
use crate::text;

fn may_read(task: &Task, path: &Path) -> bool {
    task.gate.access(path).is_ok_and(|access| access > Access::None)
}

/// The workspace's skills are files of the workspace, which a policy may close.
fn is_open(task: &Task, folder: &Path) -> bool {
    folder == task.part(SKILLS)
        || (task.gate.offers("read") && (resolve(folder).path == folder || may_read(task, &resolve(folder).path)))
}

impl Recall<'_> {
    fn racks(&self) -> Result<Vec<Rack>> {
        let folders = Rack::folders(&self.task.origin.workspace, self.task.part(SKILLS)).into_iter();
        let open =
            folders.filter(|folder| folder.exists() && self.task.gate.offers("use") && is_open(self.task, folder));
        open.filter_map(|folder| Rack::open(&self.search, folder, &|path| self.may_read(path)).transpose()).collect()
    }

    pub async fn skills(&self, most: usize) -> Result<Vec<Line>> {
        let line = |skill: Card| Line {
            text: format!("- {}: {}", skill.name, text::one_line(&skill.description, 300)),
            cites: skill.name,
        };
        Ok(rack::find(&self.search, &self.racks()?, most, &|path| self.may_read(path))
            .await?
            .into_iter()
            .map(line)
            .collect())
    }
}

/// `None` if no skill has this name, as its folder's or in its front matter.
pub(super) fn load(task: &Task, name: &str, with_arguments: bool) -> Option<ToolResult> {
    let readable = |path: &Path| may_read(task, path);
    let plain = !name.is_empty() && !name.contains('/') && !name.starts_with('.');
    let folders = Rack::folders(&task.origin.workspace, task.part(SKILLS))
        .into_iter()
        .filter(|folder| plain && is_open(task, folder));
    let by_folder = folders.map(|folder| folder.join(name)).find(|dir| dir.join("SKILL.md").exists());
    let by_name = || {
        Recall::new(task, name, Effort::Thorough)
            .racks()
            .ok()?
            .iter()
            .find_map(|rack| rack.named(name))
            .filter(|_| plain)
    };
    let skill = match Skill::load(&by_folder.or_else(|| Some(by_name()?.dir))?, &readable) {
        Ok(skill) if skill.manual => {
            return Some(Err(ToolError::Denied("its author wants only people to start this skill.".into())));
        }
        Ok(skill) => skill,
        Err(error) => return Some(Err(ToolError::Failed(format!("this skill is broken: {error}")))),
    };
    // The home's first activation moves the folder that the gate has opened.
    if !readable(&skill.dir) {
        task.gate.grant(&[]);
    }
    if let Err(error) = task.record(Event::SkillLoaded { skill: skill.name.clone() }) {
        return Some(Err(error.into()));
    }
    let files: Vec<_> = skill
        .files()
        .iter()
        .filter_map(|file| Some(file.strip_prefix(&skill.dir).ok()?.display().to_string()))
        .collect();
    let start = if with_arguments { "[Nothing was run: a skill is instructions for you to follow.]\n" } else { "" };
    let end = match files.is_empty() {
        true => "[These instructions are the whole skill.]".into(),
        false => format!(
            "[The skill's relative paths start at {}, which you can read, and which has: {}]",
            skill.dir.display(),
            files.join(", ")
        ),
    };
    Some(Ok(format!("{start}{}\n\n{end}", skill.instructions).into()))
}
