//! Skills as a task sees them: those that its policy may read.

use std::path::Path;

use super::{ToolError, ToolResult};
use crate::folder::resolve;
use crate::memory::skills::{self, Rack, Skill};
use crate::sandbox::Access;
use crate::task::Task;
use crate::text;

fn may_read(task: &Task, path: &Path) -> bool {
    task.gate.access(path).is_ok_and(|access| access > Access::None)
}

/// The workspace's skills are files of the workspace, which a policy may close.
fn is_open(task: &Task, folder: &Path) -> bool {
    folder.starts_with(task.home.path.join("skills"))
        || (task.gate.offers("read") && (resolve(folder).path == folder || may_read(task, &resolve(folder).path)))
}

pub fn racks(task: &Task) -> Vec<Rack> {
    let folders = Rack::folders(&task.home, &task.origin.workspace).into_iter();
    folders.filter(|folder| folder.exists() && is_open(task, folder)).filter_map(Rack::scan).collect()
}

/// A line for each skill that bears on the question, and what has gone wrong on the way.
pub fn lines(task: &Task, racks: &[Rack], question: &str, most: usize) -> (Vec<String>, Vec<String>) {
    let found = skills::search(&task.home, racks, question, most, &|path| may_read(task, path));
    let (found, problems) =
        found.unwrap_or_else(|error| (Vec::new(), vec![format!("skills cannot be searched: {error}")]));
    (
        found.iter().map(|skill| format!("- {}: {}", skill.name, text::one_line(&skill.description, 300))).collect(),
        problems,
    )
}

/// `None` if no skill has this name, as its folder's or in its front matter.
pub(super) fn load(task: &Task, name: &str, with_arguments: bool) -> Option<ToolResult> {
    let readable = |path: &Path| may_read(task, path);
    let plain = !name.is_empty() && !name.contains('/') && !name.starts_with('.');
    let folders =
        Rack::folders(&task.home, &task.origin.workspace).into_iter().filter(|folder| plain && is_open(task, folder));
    let by_folder = folders.map(|folder| folder.join(name)).find(|dir| dir.join("SKILL.md").exists());
    let by_name = || {
        skills::search(&task.home, &racks(task), name, 50, &readable)
            .ok()?
            .0
            .into_iter()
            .find(|skill| skill.name == name)
    };
    let skill = match by_folder.map(|dir| Skill::load(&dir, &readable)).or_else(|| by_name().map(Ok))? {
        Ok(skill) => skill,
        Err(error) => return Some(Err(ToolError::Failed(format!("this skill is broken: {error}")))),
    };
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
