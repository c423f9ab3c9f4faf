//! The page has no script and loads nothing, and maud escapes all that goes into it.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{Member, Tree, charts};
use crate::error::Result;
use crate::gate::Usage;
use crate::home::Home;
use crate::home::shapes::mask_secret_shapes;
use crate::store::{Store, diff};
use crate::task::changes::Changes;
use crate::task::index;
use crate::task::state::State;
use crate::task::status::Phase;
use crate::text::{clip, printable};

const MOST_TASKS: usize = 200;
const MOST_FILES: usize = 500;
const MOST_PATCH_BYTES: usize = 1 << 20;

impl Member {
    pub(super) fn label(&self) -> &str {
        if self.name.is_empty() { "root" } else { &self.name }
    }
}

/// Pages get passed around, so what only looks like a secret is masked too.
fn text(anybodys: &str) -> String {
    printable(&mask_secret_shapes(anybodys)).into()
}

pub fn render(home: &Home, tree: &mut Tree) -> Result<String> {
    tree.members.iter_mut().flat_map(|member| &mut member.spans).for_each(|span| span.label = text(&span.label));
    let (task, members) = (index::observe(home, &tree.members[0].id)?, &tree.members);
    // In a large tree, those that went wrong get the room.
    let mut ranked: Vec<_> = members.iter().enumerate().collect();
    ranked.sort_by_key(|(at, member)| *at > 0 && member.state == Phase::Done && member.denials.is_empty());
    ranked.truncate(MOST_TASKS);
    ranked.sort_by_key(|(at, _)| *at);
    let shown: Vec<_> = ranked.into_iter().map(|(_, member)| member).collect();
    let title = text(&members[0].about);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { "eva: " (title) }
                style { (PreEscaped(include_str!("style.css"))) }
            }
            body {
                h1 { (state(task.phase)) " " (title) }
                (outcome(&task, tree))
                h2 { "Tasks" } (tasks(&shown, members.len()))
                h2 { "Timeline" } (charts::timeline(tree, &shown))
                h2 { "Cost" } (charts::cost(tree))
                (checks_and_denials(&shown))
                h2 { "Changes" } (changes(home, &task)?)
            }
        }
    };
    Ok(page.into_string())
}

fn state(phase: Phase) -> Markup {
    html! { span class={ "state " (phase) } { (phase) } }
}

fn outcome(task: &State, tree: &Tree) -> Markup {
    let (status, [start, end], mut usage) = (task.status(), tree.life(), Usage::default());
    tree.members.iter().for_each(|member| usage += member.usage);
    let steps: u64 = tree.members.iter().map(|member| member.steps).sum();
    let asked = task
        .approval
        .as_ref()
        .filter(|asked| Some(&asked.id) == status.approval.as_ref())
        .map(|asked| asked.subject.to_string());
    html! {
        p.faint { (status.id) " · " (task.created[..19].replace('T', " ")) " UTC · " (text(&task.origin.workspace.to_string_lossy())) }
        dl {
            div { dd { (format!("${:.4}", usage.usd)) } dt { "cost" } }
            div { dd { (usage.tokens()) } dt { "tokens" } }
            div { dd { (steps) } dt { "steps" } }
            div { dd { (tree.members.len()) } dt { "tasks" } }
            div { dd { (charts::duration(end - start)) } dt { "start to end" } }
        }
        @if let Some(id) = &status.approval { p { "It waits for " code { "eva approve " (id) } } }
        @if let Some(said) = task.result.clone().or(asked).or(status.question).or(status.error) { pre { (text(&clip(&said, 50_000, "cut"))) } }
    }
}

fn tasks(shown: &[&Member], all: usize) -> Markup {
    html! {
        table {
            tr { th { "task" } th { "state" } th.figure { "steps" } th.figure { "tokens" } th.figure { "own cost" } }
            @for member in shown {
                tr {
                    td style={ "padding-left:" (member.ancestors.len() - shown[0].ancestors.len()) "em" } {
                        details { summary { b { (text(member.label())) } " " (text(&member.about)) } pre { (text(&clip(&member.account.concat(), 20_000, "cut"))) } }
                    }
                    td { (state(member.state)) }
                    td.figure { (member.steps) }
                    td.figure { (member.usage.tokens()) }
                    td.figure { (format!("${:.4}", member.usage.usd)) }
                }
            }
        }
        @if shown.len() < all { p.faint { (all - shown.len()) " more are left out here and below; --json lists them all." } }
    }
}

fn checks_and_denials(shown: &[&Member]) -> Markup {
    html! {
        h2 { "Checks" }
        @if shown.iter().all(|member| member.checks.is_empty()) { p.faint { "None ran." } }
        @for member in shown { @for check in &member.checks {
            details {
                summary {
                    @if check.passed { span.state.done { "passed" } } @else { span.state { "failed" } }
                    " " b { (text(member.label())) } " " code { (text(&check.check)) }
                }
                pre { (text(&check.output)) }
            }
        } }
        h2 { "Denials" }
        @if shown.iter().all(|member| member.denials.is_empty()) { p.faint { "There were none." } }
        ul { @for member in shown { @for denial in &member.denials { li { b { (text(member.label())) } " " (text(denial)) } } } }
    }
}

fn changes(home: &Home, task: &State) -> Result<Markup> {
    let (store, secrets) = (Store::open(home)?, crate::adapter::manifest::all_secrets(home));
    let Changes { before, after, doubts } = match Changes::of(home, &store, task) {
        Ok(changes) => changes,
        Err(error) => return Ok(html! { p.faint { (text(&error.cause)) } }),
    };
    let (mut patches, mut room) = (diff::patches(&store, before.changes(&after)).peekable(), MOST_PATCH_BYTES);
    let mut fitting = |patch: &str| {
        let kept = text(&clip(&secrets.mask(patch), room.clamp(500, 100_000), "cut; `eva diff` has the rest"));
        room = room.saturating_sub(kept.len());
        kept
    };
    Ok(html! {
        @if patches.peek().is_none() { p.faint { "No recorded file has changed." } }
        @for note in doubts.notes() { p { "Note: " (text(&note)) } }
        @for (at, patch) in patches.by_ref().take(MOST_FILES).enumerate() {
            details open[at < 10] {
                summary { code { (text(&patch.path)) } span.faint { " " (patch.change) ", +" (patch.added) " −" (patch.removed) } }
                pre.patch { @for line in fitting(&patch.patch).lines().skip(1) { span class=(diff::kind_of(line)) { (line) } } }
            }
        }
        @if patches.peek().is_some() { p.faint { "More files have changed; " code { "eva diff" } " has them all." } }
    })
}
