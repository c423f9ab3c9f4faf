//! `rules/NAME.md`: what the prompt of every task of a home has.

use std::path::Path;

use crate::folder::entries;
use crate::text;

pub const MOST_BYTES_EACH: usize = 600;
pub const MOST_BYTES: usize = 6000;

/// In the order of their names, for as long as there is room.
pub fn for_prompt(folder: &Path, complain: impl Fn(String)) -> Option<String> {
    let is_rule = |file: &std::path::PathBuf| {
        file.file_name()
            .and_then(|name| name.to_str())
            .is_some_and(|name| name.ends_with(".md") && !name.starts_with('.'))
    };
    let (mut files, mut lines, mut used) = (entries(folder).filter(is_rule).collect::<Vec<_>>(), String::new(), 0);
    files.sort();
    for file in files {
        match text::read_optional(&file).map(Option::unwrap_or_default) {
            Ok(rule) if rule.trim().is_empty() => {}
            Ok(rule) if used + rule.len() <= MOST_BYTES => {
                used += rule.len();
                lines += &format!("\n- {}", text::one_line(&rule, MOST_BYTES));
            }
            Ok(_) => {
                complain(format!("{} is left out, as all rules together may have {MOST_BYTES} bytes", file.display()))
            }
            Err(error) => complain(format!("{} is left out: {error}", file.display())),
        }
    }
    (!lines.is_empty()).then(|| format!("Rules for all tasks:{lines}"))
}
