//! Whether two facts say the same, or seem to contradict each other. Only their wording is compared.

use super::words;

const NEGATIONS: [&str; 13] =
    ["not", "no", "never", "t", "cannot", "without", "不", "没", "别", "勿", "未", "无", "禁"];
/// These leave a statement the same but for what a negation beside them says.
const HELPERS: [&str; 12] =
    ["always", "don", "doesn", "isn", "aren", "must", "mustn", "shouldn", "won", "longer", "now", "要"];

/// The same for two texts that differ only in case, spacing or a last full stop.
pub fn normal(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").trim_end_matches(['.', '!', '。', '！']).to_lowercase()
}

/// The words that carry a statement, and whether it is negated.
pub struct Gist {
    words: Vec<String>,
    negated: bool,
}

impl Gist {
    pub fn of(text: &str) -> Self {
        let spaced: String = text
            .to_lowercase()
            .chars()
            .flat_map(|c| if words::is_unspaced(c) { [' ', c, ' '] } else { [c, '\0', '\0'] })
            .filter(|c| *c != '\0')
            .collect();
        let all = || {
            spaced
                .split(|c: char| !c.is_alphanumeric() && c != '.')
                .map(|word| word.trim_matches('.'))
                .filter(|word| !word.is_empty())
        };
        let carries = |word: &&str| {
            !(NEGATIONS.contains(word) || HELPERS.contains(word) || (words::is_common(word) && *word != "on"))
        };
        let singular = |word: &str| match word.strip_suffix('s').filter(|stem| stem.len() > 2) {
            Some(stem) => stem.strip_suffix("ie").map_or(stem.into(), |stem| format!("{stem}y")),
            None => word.to_owned(),
        };
        Self {
            words: all().filter(carries).map(singular).collect(),
            negated: all().filter(|word| NEGATIONS.contains(word)).count() % 2 == 1,
        }
    }

    /// Facts that conflict have this in common.
    pub fn subject(&self) -> String {
        self.words[..self.words.len().saturating_sub(1).clamp(self.words.len().min(1), 2)].join(" ")
    }

    /// They say opposite things of the same, or begin alike and then differ in one short part.
    pub fn conflicts(&self, other: &Self) -> bool {
        let (ours, theirs) = (&self.words, &other.words);
        if ours == theirs || self.negated != other.negated {
            return ours == theirs && self.negated != other.negated;
        }
        let shorter = ours.len().min(theirs.len());
        let start = ours.iter().zip(theirs).take_while(|(a, b)| a == b).count();
        let end = ours.iter().rev().zip(theirs.iter().rev()).take(shorter - start).take_while(|(a, b)| a == b).count();
        let differing = ours.len().max(theirs.len()) - start - end;
        !self.negated
            && start + end < shorter
            && start >= (shorter / 2).clamp(1, 2)
            && start + end >= differing
            && differing <= 3
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_conflict_is_another_value_or_the_opposite_for_the_same_subject() {
        let cases = [
            ("The staging database listens on port 6543.", "The staging database listens on port 5432", true),
            ("Deploys go out on Fridays.", "Deploys never go out on Fridays.", true),
            ("Debug logging is on", "Debug logging is off", true),
            ("Python version is 3.11", "Python version is 3.11.4", true),
            ("The API doesn’t retry", "The API retries", true),
            ("Always use tabs.", "Don't use tabs.", true),
            ("The timeout is 30s", "The timeout is 60s", true),
            ("数据库端口是5432", "数据库端口是6543", true),
            ("The staging database listens on port 6543.", "The production database listens on port 6543.", false),
            ("Shelf 1 holds crate 7.", "Shelf 2 holds crate 14.", false),
            ("Shelf 1 holds crate 7.", "Shelf 2 holds crate 7.", false),
            ("Tests need Docker.", "Tests need Docker running locally.", false),
            ("Never touch the production bucket.", "Never touch the production database.", false),
        ];
        for (one, other, expected) in cases {
            let [a, b] = [one, other].map(Gist::of);
            assert_eq!(a.conflicts(&b) && b.conflicts(&a) && a.subject() == b.subject(), expected, "{one} / {other}");
        }
    }
}
