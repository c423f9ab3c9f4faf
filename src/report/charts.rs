//! The timeline and the cost, as SVG on one axis of time.

use maud::{Markup, html};

use super::{Member, Tree};
use crate::text::{head, printable};

const WIDTH: f64 = 960.0;
const LEFT: f64 = 130.0;
const ROW: usize = 20;
const MOST_ROWS: usize = 60;
const MOST_POINTS: usize = 600;

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..10.0 => format!("{seconds:.2} s"),
        ..120.0 => format!("{seconds:.0} s"),
        ..7200.0 => format!("{:.0} min", seconds / 60.0),
        _ => format!("{:.1} h", seconds / 3600.0),
    }
}

impl Tree {
    pub(super) fn life(&self) -> [f64; 2] {
        [self.members[0].life[0], self.members.iter().map(|member| member.life[1]).fold(0.0, f64::max)]
    }
}

fn place([start, end]: [f64; 2], time: f64) -> f64 {
    (10.0 * (LEFT + (WIDTH - LEFT - 30.0) * (time - start) / (end - start).max(1e-3))).round() / 10.0
}

fn chart(life: [f64; 2], height: usize, label: &str, content: Markup) -> Markup {
    html! {
        svg viewBox=(format!("0 0 {WIDTH} {}", height + ROW)) role="img" aria-label=(label) {
            @for quarter in 0..=4 {
                @let passed = (life[1] - life[0]) * f64::from(quarter) / 4.0;
                @let x = place(life, life[0] + passed);
                line.grid x1=(x) x2=(x) y1="0" y2=(height) {}
                text x=(x) y=(height + 15) text-anchor="middle" { (duration(passed)) }
            }
            (content)
        }
    }
}

pub fn timeline(tree: &Tree, shown: &[&Member]) -> Markup {
    let (life, rows) = (tree.life(), &shown[..shown.len().min(MOST_ROWS)]);
    let bar = |row: usize, time: [f64; 2], kind: &str, label: &str| {
        let [from, to] = time.map(|time| place(life, time));
        html! { rect class=(kind) x=(from) y=(row * ROW + 3) width=(format!("{:.1}", (to - from).max(1.0))) height="14" { title { (label) } } }
    };
    let content = html! {
        @for (row, member) in rows.iter().enumerate() {
            text x="0" y=(row * ROW + 14) { (printable(head(member.label(), 18))) }
            (bar(row, member.life, "life", &member.state.to_string()))
            @for span in &member.spans { (bar(row, span.time, span.kind, &span.label)) }
        }
    };
    html! {
        (chart(life, rows.len() * ROW, "What each task did when", content))
        p.key {
            @for kind in ["model", "tool", "children", "check", "fault"] { i class=(kind) {} (kind) }
            @if rows.len() < tree.members.len() { "; for " (rows.len()) " of " (tree.members.len()) " tasks" }
        }
    }
}

/// In tokens, where the model has no price.
pub fn cost(tree: &Tree) -> Markup {
    const HEIGHT: f64 = 130.0;
    let (life, is_priced) = (tree.life(), tree.spending.iter().any(|(_, usage)| usage.usd > 0.0));
    let amount = |(_, usage): &(f64, crate::gate::Usage)| if is_priced { usage.usd } else { usage.tokens() as f64 };
    let (total, mut sum): (f64, f64) = (tree.spending.iter().map(amount).sum(), 0.0);
    let mut path = format!("M{LEFT} {HEIGHT}");
    for part in tree.spending.chunks(tree.spending.len() / MOST_POINTS + 1) {
        sum += part.iter().map(amount).sum::<f64>();
        path += &format!(
            "H{}V{:.1}",
            place(life, part[part.len() - 1].0),
            HEIGHT - (HEIGHT - 8.0) * sum / total.max(1e-12)
        );
    }
    let content = html! {
        path.spend d=(format!("{path}H{}V{HEIGHT}Z", place(life, life[1]))) {}
        text x=(LEFT - 8.0) y="13" text-anchor="end" { @if is_priced { (format!("${total:.4}")) } @else { (total) " tokens" } }
        text x=(LEFT - 8.0) y=(HEIGHT) text-anchor="end" { "0" }
    };
    chart(life, HEIGHT as usize, "What had been spent when", content)
}
