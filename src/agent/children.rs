//! Keeps a parent from ending while work that it started is undone.

use std::path::PathBuf;

use crate::task::Task;
use crate::task::event::{Halt, Wait};
use crate::task::settings::Launch;
use crate::task::state::State;
use crate::task::status::Phase;

/// Waits for the children in the background. Describes those that did not end well, unless the agent knows.
pub async fn settle(task: &Task) -> Result<Option<String>, Halt> {
    task.join_children(false).await?;
    // A child that parked for an approval goes on once that is decided. A script cannot be told of
    // a child that an earlier run left undone, so that one goes on too.
    let scripted = task.origin.script.is_some();
    let left_over = |dir: &PathBuf| scripted && task.state().children.get(dir).is_some_and(|child| !child.recent);
    for (_, id, _) in unheard(task).into_iter().filter(|(dir, _, approval)| approval.is_some() || left_over(dir)) {
        let launch = Launch::resuming(&State::of(&task.home, &id)?);
        task.start_child(&super::desk::admit(task).await?, launch)?;
    }
    task.join_children(false).await?;
    let mut lines = Vec::new();
    for (dir, _, approval) in unheard(task) {
        if let Some(approval) = approval {
            return Err(Halt::Waiting(Wait::Approval(approval)));
        }
        lines.extend(task.state().children.get(&dir).map(|child| format!("{} is {}", dir.display(), child.describe())));
    }
    unheard(task).iter().filter(|_| !scripted).try_for_each(|(dir, ..)| task.heard_from(dir))?;
    Ok((!lines.is_empty()).then(|| format!("Children that you started are not done:\n{}", lines.join("\n"))))
}

/// Each one's directory, its id, and the approval that it waits for.
fn unheard(task: &Task) -> Vec<(PathBuf, String, Option<String>)> {
    let state = task.state();
    let open = state
        .children
        .iter()
        .filter(|(_, child)| child.phase != Phase::Done && (!child.heard || child.approval.is_some()));
    open.map(|(dir, child)| (dir.clone(), child.id.clone(), child.approval.clone())).collect()
}
