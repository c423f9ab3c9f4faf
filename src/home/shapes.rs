//! What looks like a secret that eva does not know.

use std::borrow::Cow;

/// How the keys of well-known services start, and the fewest characters that follow.
const KEY_STARTS: [(&str, usize); 17] = [
    ("ghp_", 20),
    ("gho_", 20),
    ("ghs_", 20),
    ("ghu_", 20),
    ("github_pat_", 20),
    ("glpat-", 16),
    ("sk-", 16),
    ("sk_live_", 10),
    ("rk_live_", 10),
    ("xoxb-", 10),
    ("xoxp-", 10),
    ("AKIA", 16),
    ("ASIA", 16),
    ("AIza", 30),
    ("hf_", 30),
    ("npm_", 30),
    ("eyJ", 30),
];
const PASSWORD_NAMES: [&str; 6] = ["password", "passwd", "passphrase", "_pass", "_pwd", "密码"];
const KEY_NAMES: [&str; 5] = ["secret", "token", "key", "bearer", "密钥"];
const KEY_BLOCK: &str = "PRIVATE KEY-----";

/// Where a text has what looks like a secret that eva does not know: a key of a well-known form, a password in
/// an address, or a jumble that follows a word such as `token`. It takes no regex, which is slow to build.
pub fn secret_shape(text: &str) -> Option<std::ops::Range<usize>> {
    let place = |part: &str| {
        let start = part.as_ptr().addr() - text.as_ptr().addr();
        start..start + part.len()
    };
    if let Some(block) = key_block(text) {
        return Some(block);
    }
    let in_address = text.split("://").skip(1).find_map(|rest| {
        let (_, password) =
            rest.split(|c: char| c == '/' || c.is_whitespace()).next()?.rsplit_once('@')?.0.split_once(':')?;
        Some(password).filter(|password| password.len() >= 3 && !password.starts_with(['$', '<', '[', '{']))
    });
    let webhook = ["hooks.slack.com/services/", "/open-apis/bot/v2/hook/"]
        .iter()
        .find_map(|start| text.split_once(start)?.1.split_whitespace().next());
    let is_key = |word: &&str| {
        KEY_STARTS.iter().any(|(start, least)| {
            word.strip_prefix(start).is_some_and(|rest| {
                rest.len() >= *least && rest.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase())
            })
        })
    };
    // The parts of a signed token are joined by dots.
    let known = || text.split(|c: char| !c.is_ascii_alphanumeric() && !"_-.".contains(c)).find(is_key);
    in_address.or(webhook.filter(|rest| rest.len() >= 20)).or_else(known).or_else(|| named_jumble(text)).map(place)
}

/// A mix of letters and digits right after a word such as `token`, or after an "is" a little later.
fn named_jumble(text: &str) -> Option<&str> {
    let words =
        text.split(|c: char| c.is_whitespace() || "=:\"'`,;()：是为".contains(c)).filter(|word| !word.is_empty());
    let (mut named, mut gap, mut before) = (None, 0, "");
    words.map(|word| word.trim_end_matches(['.', '。'])).find(|word| {
        let is_jumble = word.is_ascii()
            && word.contains(char::is_numeric)
            && word.contains(char::is_alphabetic)
            && !word.starts_with(['/', '~', '.', '$', '<']);
        let is_value = gap == 0 || (gap <= 6 && ["is", "was", "to"].contains(&before));
        let found = is_jumble && is_value && named.is_some_and(|shortest| word.len() >= shortest);
        let lower = word.to_lowercase();
        let ends_in = |names: &[&str]| names.iter().any(|name| lower.ends_with(name));
        (named, gap) = match (ends_in(&PASSWORD_NAMES), ends_in(&KEY_NAMES)) {
            (true, _) => (Some(6), 0),
            (_, true) => (Some(16), 0),
            _ => (named, gap + 1),
        };
        before = word;
        found
    })
}

/// From the end of a private key's first line to the end of its last.
fn key_block(text: &str) -> Option<std::ops::Range<usize>> {
    let begins = |(at, _): &(usize, &str)| crate::text::tail(&text[..*at], 30).contains("-----BEGIN");
    let (start, _) = text.match_indices(KEY_BLOCK).find(begins)?;
    let rest = start + KEY_BLOCK.len();
    Some(start..text[rest..].find(KEY_BLOCK).map_or(text.len(), |end| rest + end + KEY_BLOCK.len()))
}

/// Every line keeps its number.
pub fn mask_private_keys(text: &str) -> Cow<'_, str> {
    let (mut masked, mut rest) = (String::new(), text);
    while let Some(block) = key_block(rest) {
        masked.extend([&rest[..block.start], "[masked]"].into_iter().chain(rest[block.clone()].matches('\n')));
        rest = &rest[block.end..];
    }
    if masked.is_empty() { text.into() } else { (masked + rest).into() }
}

pub fn mask_secret_shapes(text: &str) -> Cow<'_, str> {
    let mut masked = mask_private_keys(text);
    for _ in 0..20 {
        let Some(place) = secret_shape(&masked) else { return masked };
        masked.to_mut().replace_range(place, "[masked]");
    }
    // Each search reads the whole text, so where there are many, their lines go.
    masked.split_inclusive('\n').map(|line| if secret_shape(line).is_some() { "[masked]\n" } else { line }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_told_from_talk_of_them() {
        let key = |start: &str| format!("It is {start}{}.", "A1B2".repeat(9));
        let secrets = [
            key("ghp_"),
            key("sk-ant-"),
            key("AKIA"),
            key("API_TOKEN="),
            "The password is hunter22".into(),
            "postgres://app:s3cret@db/x".into(),
            "数据库密码是abc12345".into(),
            "数据库密码为abc12345".into(),
            "DB_PASS=Xk9mPq2vL8".into(),
            "The password for the staging database is Xk9mPq2vL8".into(),
            format!("Clone https://ghp_{}@example.com/o/r", "A1B2".repeat(9)),
            (key("ghp_") + "\n").repeat(300),
        ];
        for text in secrets.into_iter().chain([format!("-----BEGIN RSA {} KEY-----\nMIIE", "PRIVATE")]) {
            assert!(
                mask_secret_shapes(&text).contains("[masked]") && secret_shape(&mask_secret_shapes(&text)).is_none(),
                "{text}"
            );
        }
        let talk = [
            "The password is in 1Password.",
            "Get the password from 1Password.",
            "Each password uses argon2id",
            "The token is in $GH_TOKEN2 or ~/.token2",
            "Rotate the key every 90 days",
            "https://host:8080/a@b",
            "task-1234567890123456789",
        ];
        for text in talk {
            assert_eq!(secret_shape(text), None, "{text}");
        }
    }
}
