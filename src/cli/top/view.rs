//! Draws the board.

use ratatui::Frame;
use ratatui::layout::{Constraint, Layout};
use ratatui::style::{Color, Style, Stylize};
use ratatui::text::{Line as Text, Span};
use ratatui::widgets::{Block, Borders, Cell, Paragraph, Row, Table, Wrap};

use super::board::Line;
use super::{Mode, Top};
use crate::cli::output::has_colour;
use crate::text::{one_line, printable};

const KEYS: &str = "↑↓ choose   enter children   a decide   r reply   s stop   q quit";

fn coloured(state: &str) -> Style {
    let colour = match state {
        "done" | "armed" => Color::Green,
        "running" => Color::Cyan,
        "waiting" | "paused" => Color::Yellow,
        "stopped" | "off" => return Style::new().dim(),
        _ => Color::Red,
    };
    if has_colour() { Style::new().fg(colour) } else { Style::new() }
}

fn plain(text: &str) -> String {
    printable(&one_line(text, 300)).into()
}

fn age(time: &str) -> Option<String> {
    let seconds = (jiff::Timestamp::now().as_second() - time.parse::<jiff::Timestamp>().ok()?.as_second()).max(0);
    let (length, unit) =
        [(86_400, 'd'), (3600, 'h'), (60, 'm')].into_iter().find(|(length, _)| seconds >= *length).unwrap_or((1, 's'));
    Some(format!("{}{unit}", seconds / length))
}

/// The texts of its columns.
pub fn columns(line: &Line) -> [String; 7] {
    let figure = |is_known: bool, text: String| if is_known { text } else { String::new() };
    let tokens = match line.tokens {
        few @ ..10_000 => few.to_string(),
        some @ ..10_000_000 => format!("{}k", some / 1000),
        many => format!("{}M", many / 1_000_000),
    };
    [
        line.twigs.clone() + &plain(&line.name),
        line.state.clone(),
        figure(line.steps > 0, line.steps.to_string()),
        figure(line.tokens > 0, tokens),
        figure(line.usd > 0.0, format!("{:.3}", line.usd)),
        age(&line.time).unwrap_or_default(),
        plain(&line.now),
    ]
}

fn row<'a>(texts: [String; 7], style: Style) -> Row<'a> {
    Row::new(texts.into_iter().enumerate().map(|(at, text)| match at {
        1 => Cell::from(text).style(style),
        2..=5 => Cell::from(Text::from(text).right_aligned()),
        _ => Cell::from(text),
    }))
}

fn summary(lines: &[Line]) -> Text<'_> {
    let mut parts = vec![" eva ".reversed().bold()];
    for state in ["waiting", "running", "failed", "unverified", "over_budget", "interrupted", "done"] {
        let count = lines.iter().filter(|line| line.state == state).count();
        parts.extend((count > 0).then(|| Span::styled(format!("  {count} {state}"), coloured(state))));
    }
    let usd: f64 = lines.iter().filter(|line| line.depth == 0).map(|line| line.usd).sum();
    parts.extend((usd > 0.0).then(|| format!("  ${usd:.2} in this list").into()));
    parts.extend(lines.is_empty().then(|| "  nothing has run yet; try `eva run PROMPT`".into()));
    parts.into()
}

pub fn draw(frame: &mut Frame, top: &mut Top) {
    let shares = [Constraint::Length(1), Constraint::Fill(2), Constraint::Fill(1), Constraint::Length(1)];
    let [head, list, pane, foot] = Layout::vertical(shares).areas(frame.area());
    frame.render_widget(summary(&top.board.lines), head);
    let rule = |title: &str| {
        Block::new().borders(Borders::TOP).border_style(Style::new().dim()).title(format!("{} ", plain(title)))
    };
    if let Mode::Decide { id, text, scroll } = &top.mode {
        let whole =
            Paragraph::new(printable(text).replace('\t', "    ")).wrap(Wrap { trim: false }).scroll((*scroll, 0));
        frame.render_widget(whole.block(rule(&format!("request {id}"))), list.union(pane));
    } else {
        let heading =
            row(["TASK", "STATE", "STEPS", "TOKENS", "USD", "AGE", "NOW"].map(Into::into), Style::new()).dim();
        let rows = top.board.lines.iter().map(|line| row(columns(line), coloured(&line.state)));
        let widths = [Constraint::Fill(1)]
            .into_iter()
            .chain([11, 5, 6, 7, 3].map(Constraint::Length))
            .chain([Constraint::Fill(1)]);
        let table =
            Table::new(rows, widths).header(heading).column_spacing(2).row_highlight_style(Style::new().reversed());
        frame.render_stateful_widget(table, list, &mut top.table);
        let (title, text) = top.details();
        let lines: Vec<_> = text.lines().map(|line| Text::from(printable(line).replace('\t', "    "))).collect();
        let last = &lines[lines.len().saturating_sub(pane.height.saturating_sub(1).into())..];
        frame.render_widget(Paragraph::new(last.to_vec()).block(rule(&title)), pane);
    }
    let footer = match &top.mode {
        Mode::Browse if top.news.is_empty() => KEYS.dim(),
        Mode::Browse => plain(&top.news).bold(),
        Mode::Decide { .. } => "y approve   n deny   ↑↓ scroll   esc leave it".bold(),
        Mode::Stop { name, .. } => format!("y stops {}", plain(name)).bold(),
        Mode::Reply { text, .. } => {
            let room = usize::from(foot.width).saturating_sub(9);
            format!("reply: {}▏", printable(crate::text::tail(text, room)).replace('\n', "↵")).into()
        }
    };
    frame.render_widget(footer, foot);
}
