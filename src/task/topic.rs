//! The names of events, and the patterns by which scripts subscribe to them.

use wildmatch::WildMatch;

const MOST_BYTES: usize = 200;
/// The first names of eva's own topics.
const RESERVED: &str =
    "eva task tool model child check sandbox context script approval adapter network memory evolve trigger schedule";
/// Those of eva's own that scripts can hear. The others stay in each task's journal.
const PUBLISHED: &str = "/task/created /task/done /task/failed /task/waiting /task/over_budget /task/unverified \
    /task/stopped /approval/decided /trigger/dead_letter /trigger/paused /schedule/missed \
    /task/undone /evolve/proposed /evolve/denied /evolve/activated /evolve/rolled_back /evolve/regressed";

fn names(text: &str) -> Result<Vec<&str>, String> {
    let names: Vec<_> = text.strip_prefix('/').unwrap_or_default().split('/').collect();
    let plain = |name: &&str| !name.is_empty() && !name.contains(|c: char| c.is_whitespace() || c.is_control());
    match names.iter().all(plain) && text.len() <= MOST_BYTES {
        true => Ok(names),
        false => Err(format!(
            "{:?} is not a topic; write it like /deploy/done, in {MOST_BYTES} bytes at most",
            crate::text::head(text, MOST_BYTES)
        )),
    }
}

fn is_reserved(name: &str) -> bool {
    RESERVED.split(' ').any(|reserved| reserved.eq_ignore_ascii_case(name))
}

/// Refuses what scripts and people may not emit.
pub fn check(topic: &str) -> Result<(), String> {
    match names(topic)?[0] {
        first if is_reserved(first) => Err(format!("the topics under /{first} are reserved for eva")),
        _ if topic.contains(['*', '?']) => Err(format!("{topic} is a pattern, and an event needs one topic")),
        _ => Ok(()),
    }
}

/// `*` matches within one name, and `**` (here `None`) any number of names.
pub struct TopicPattern(Vec<Option<WildMatch>>);

impl TopicPattern {
    pub fn new(text: &str) -> Result<Self, String> {
        Self::among(text, PUBLISHED)
    }

    /// Refuses one under eva's names that matches none of `own`, as it would never match.
    pub fn among(text: &str, own: &str) -> Result<Self, String> {
        let names = names(text)?;
        let pattern = Self(names.iter().map(|name| (*name != "**").then(|| WildMatch::new(name))).collect());
        if is_reserved(names[0]) && !own.split(' ').any(|topic| pattern.matches(topic)) {
            return Err(format!("{text} matches none of the topics that eva publishes: {own}"));
        }
        Ok(pattern)
    }

    pub fn matches(&self, topic: &str) -> bool {
        let names: Vec<_> = topic.split('/').skip(1).collect();
        // Whether the pattern so far can match the first so many names.
        let mut reached: Vec<_> = (0..=names.len()).map(|count| count == 0).collect();
        for part in &self.0 {
            let step = |count: usize| match part {
                Some(part) => count > 0 && reached[count - 1] && part.matches(names[count - 1]),
                None => reached[..=count].contains(&true),
            };
            reached = (0..=names.len()).map(step).collect();
        }
        reached[names.len()]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_star_stays_in_a_name_and_two_cross_any_number() {
        let cases = [
            ("/deploy/*", "/deploy/eu", true),
            ("/deploy/*", "/deploy/eu/done", false),
            ("/deploy/*", "/deploy", false),
            ("/deploy/**", "/deploy", true),
            ("/deploy/**", "/deployed", false),
            ("/**/done", "/a/b/done", true),
            ("/**/done", "/a/done/b", false),
            ("/eu-*/up", "/eu-west/up", true),
        ];
        for (pattern, topic, expected) in cases {
            assert_eq!(TopicPattern::new(pattern).unwrap().matches(topic), expected, "{pattern} {topic}");
        }
    }

    #[test]
    fn what_could_never_be_heard_is_refused() {
        for text in ["deploy", "/", "/a//b", "/a b", "/tool/denied", "/task/faild"] {
            assert!(TopicPattern::new(text).is_err() && check(text).is_err(), "{text}");
        }
        assert!(check("/Task/done").is_err() && check("/a/*").is_err() && check("/tasks/done").is_ok());
    }
}
