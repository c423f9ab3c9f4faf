//! Text as the search sees it. Chinese and Japanese have no spaces, so they are split into pairs of characters.

use std::borrow::Cow;

/// Only the start of a long text says what it is about.
const MOST_QUERY_BYTES: usize = 2000;
const MOST_TERMS: usize = 32;
const COMMON: &str = " a about all also am an and any are as at be been but by can could did do does for from get had has \
    have he her his how i if in into is it its just me my no not of on or our please s she should so some t than that the \
    their them then there these they this those to us was we were what when where which who why will with would you your ";

pub fn is_common(word: &str) -> bool {
    word.len() <= 6
        && COMMON
            .match_indices(word)
            .any(|(at, _)| COMMON[..at].ends_with(' ') && COMMON[at + word.len()..].starts_with(' '))
}

pub fn is_unspaced(c: char) -> bool {
    matches!(c, '\u{3040}'..='\u{30ff}' | '\u{3400}'..='\u{9fff}' | '\u{ac00}'..='\u{d7af}' | '\u{f900}'..='\u{faff}' | '\u{20000}'..='\u{2fa1f}')
}

/// What is indexed for a text. A run's last character also stands alone, so that each starts some word.
pub fn spaced(text: &str) -> Cow<'_, str> {
    if text.is_ascii() || !text.contains(is_unspaced) {
        return text.into();
    }
    let (mut spaced, mut characters) = (String::with_capacity(text.len() * 3), text.chars().peekable());
    while let Some(c) = characters.next() {
        match is_unspaced(c) {
            true => spaced.extend(
                [Some(' '), Some(c), characters.peek().copied().filter(|next| is_unspaced(*next)), Some(' ')]
                    .into_iter()
                    .flatten(),
            ),
            false => spaced.push(c),
        }
    }
    spaced.into()
}

/// The words of a plain question that can tell texts apart, each as a phrase of FTS5. Nothing in them is syntax.
pub fn terms(question: &str) -> Vec<String> {
    let (question, mut terms) = (crate::text::head(question, MOST_QUERY_BYTES).to_lowercase(), Vec::new());
    for word in question.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()) {
        let spaced = spaced(word);
        let mut after_pair = false;
        for part in spaced.split_whitespace() {
            let (unspaced, alone) = (part.starts_with(is_unspaced), part.chars().count() == 1);
            let term = format!("\"{part}\"{}", if unspaced && alone { "*" } else { "" });
            if !((unspaced && alone && after_pair) || is_common(part) || terms.contains(&term)) {
                terms.push(term);
            }
            after_pair = unspaced && !alone;
        }
    }
    terms.truncate(MOST_TERMS);
    terms
}

/// What to look for in lower-case words that have a space on either side, where there is no index to stem them.
pub fn rough_stem(term: &str) -> String {
    let word = term.trim_matches(['"', '*']);
    let stem = ["ing", "ies", "es", "ed", "s", "e", "y"]
        .iter()
        .find_map(|ending| word.strip_suffix(ending).filter(|stem| stem.len() >= 3));
    match stem.unwrap_or(word) {
        stem if stem.starts_with(is_unspaced) => stem.into(),
        stem if word.len() < 3 || stem.ends_with(|c: char| c.is_ascii_digit()) => format!(" {stem} "),
        stem => format!(" {stem}"),
    }
}

/// About how many of a question's terms a text has.
pub fn shared(terms: &[String], text: &str) -> usize {
    let words = format!(" {} ", text.to_lowercase().replace(|c: char| !c.is_alphanumeric(), " "));
    terms.iter().filter(|term| words.contains(&rough_stem(term))).count()
}

/// A title with the words of its names too, as `parseInvoice` has two.
pub fn unfolded(title: &str) -> Cow<'_, str> {
    let humps = title
        .as_bytes()
        .windows(2)
        .enumerate()
        .filter(|(_, pair)| pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase());
    let mut apart = title.to_owned();
    humps.rev().for_each(|(at, _)| apart.insert(at + 1, ' '));
    if apart == title { title.into() } else { format!("{title} {apart}").into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_question_becomes_plain_terms() {
        assert_eq!(terms("What's the \"DB_URL\" NEAR(x*)?"), ["\"db\"", "\"url\"", "\"near\"", "\"x\""]);
        assert_eq!(terms("退款流程ok 猫"), ["\"退款\"", "\"款流\"", "\"流程\"", "\"ok\"", "\"猫\"*"]);
    }
}
