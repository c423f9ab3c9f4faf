//! Seeded mutations for the tests of eva's own parsers. `EVA_TEST_ROUNDS` and `EVA_TEST_SEED` make them longer and different.

use fastrand::Rng;
use serde_json::{Value, json};

const TOKENS: &str = "0|-1|-|+|.|..|*|**|/|:|::|,| |\n|\r|\0|\"|'|[|]|${|}|=|#|@|%|é|总|\u{feff}|\u{202e}|1e308|nan|inf|60|9999|18446744073709551615";

/// A generator for each round.
pub fn rounds() -> impl Iterator<Item = Rng> {
    let [count, seed] = [("EVA_TEST_ROUNDS", 1000), ("EVA_TEST_SEED", 1)]
        .map(|(name, usual)| std::env::var(name).map_or(usual, |value| value.parse().unwrap()));
    (0..count).map(move |round: u64| Rng::with_seed(seed << 32 | round))
}

/// One of the samples, with pieces cut out, and tokens or pieces of the others put in.
pub fn text(random: &mut Rng, samples: &[&str]) -> String {
    let span = |random: &mut Rng, text: &str| {
        let start = text.floor_char_boundary(random.usize(..=text.len()));
        start..text.floor_char_boundary(start + random.usize(..6))
    };
    let mut text = random.choice(samples).unwrap().to_string();
    for _ in 0..random.u8(..4) {
        let (other, token) =
            (random.choice(samples).unwrap(), random.choice(Vec::from_iter(TOKENS.split('|'))).unwrap());
        let piece = ["", token, &other[span(random, other)]][random.usize(..3)];
        text.replace_range(span(random, &text), piece);
    }
    text
}

fn some_part<'a>(random: &mut Rng, value: &'a mut Value) -> &'a mut Value {
    let count = value.as_array().map(Vec::len).or(value.as_object().map(|members| members.len())).unwrap_or(0);
    match (count > 0 && random.u8(..8) > 0).then(|| random.usize(..count)) {
        Some(at) if value.is_array() => some_part(random, &mut value[at]),
        Some(at) => some_part(random, value.as_object_mut().unwrap().values_mut().nth(at).unwrap()),
        None => value,
    }
}

/// The sample with entries dropped, repeated and swapped, and parts of them changed.
pub fn values(random: &mut Rng, sample: &[Value]) -> Vec<Value> {
    let mut values = sample.to_vec();
    for _ in 0..random.u8(..6).min(values.len() as u8 - 1) {
        let [one, other] = [(); 2].map(|()| random.usize(..values.len()));
        let borrowed = some_part(random, &mut values[other]).clone();
        match random.u8(..8) {
            0 => drop(values.remove(one)),
            1 => values.insert(one, values[other].clone()),
            2 => values.swap(one, other),
            kind => {
                let part = some_part(random, &mut values[one]);
                *part = match (kind, &*part) {
                    (3, _) => borrowed,
                    (4.., Value::String(old)) if random.bool() => text(random, &[old]).into(),
                    _ => random
                        .choice([
                            json!(null),
                            json!(0),
                            json!(-1),
                            json!(u32::MAX),
                            json!(""),
                            json!([]),
                            json!({}),
                            json!(true),
                        ])
                        .unwrap(),
                };
            }
        }
    }
    values
}

#[test]
fn durations_come_back_as_they_are_shown() {
    let parsed = rounds().filter_map(|mut random| {
        text(&mut random, &["250ms", "1.5", "2h 30m", "100d", "1e9"]).parse::<crate::units::Span>().ok()
    });
    let checked = parsed.inspect(|span| {
        assert_eq!(span.to_string().parse::<crate::units::Span>().unwrap().0.as_millis(), span.0.as_millis())
    });
    assert!(checked.count() > 100);
}

#[test]
fn a_schedule_is_refused_or_goes_forward() {
    let samples = [
        "09:00",
        "9:30 pm",
        "2027-03-14 02:30",
        "every 10m",
        "*/5 1-3,22 * jan-mar mon-fri",
        "0 0 29 2 *",
        "30 2 * * 7",
        "@daily",
    ];
    let (zone, start) = (jiff::tz::TimeZone::get("America/New_York").unwrap(), "2027-03-13T00:00:00Z".parse().unwrap());
    let firings = rounds().filter_map(|mut random| {
        let (schedule, on) = (text(&mut random, &samples), text(&mut random, &["mon", "31"]));
        let repeat = random.choice([None, None, None, Some("weekly"), Some("monthly"), Some("once")]).unwrap();
        let calendar =
            crate::reflect::calendar::Calendar::new(&schedule, repeat, repeat.map(|_| &*on), zone.clone()).ok()?;
        let next = calendar.after(start)?;
        assert!(next > start && calendar.until(next) == Some(next), "{schedule:?} {repeat:?} {on:?}");
        Some(calendar.show(next))
    });
    assert!(firings.count() > 100);
}

#[test]
fn a_topic_that_may_be_emitted_matches_itself_and_is_not_evas() {
    use crate::task::topic::{TopicPattern, check};
    let topics = rounds().map(|mut random| text(&mut random, &["/deploy/eu/done", "/task/done", "/**/a*/**", "/a/b"]));
    let topics = topics
        .inspect(|pattern| _ = TopicPattern::new(pattern).map(|pattern| pattern.matches("/a/b")))
        .filter(|topic| check(topic).is_ok());
    assert!(
        topics
            .inspect(|topic| assert!(TopicPattern::new(topic).unwrap().matches(topic) && !topic.starts_with("/task/")))
            .count()
            > 100
    );
}

#[test]
fn a_host_pattern_survives_the_journal_and_a_chain_allows_only_what_each_link_does() {
    use crate::gate::{Chain, Network, Policy};
    let samples =
        ["example.com", "*.example.com", "127.0.0.1:8080", "[::1]:80", "localhost", "bücher.example:443", "*"];
    let mut allowed = 0;
    for mut random in rounds() {
        let link = |_| {
            let mut policy = Policy::default();
            policy.rules.network =
                serde_json::from_value::<Network>(json!({"allow": [text(&mut random, &samples)]})).ok()?;
            assert_eq!(serde_json::from_value::<Policy>(json!(policy)).unwrap(), policy);
            Some(policy)
        };
        let chain = Chain((0..2).filter_map(link).collect());
        for host in ["example.com", "a.example.com", "127.0.0.1", "localhost"] {
            assert_eq!(
                chain.allows_host(host, 8080),
                chain.0.iter().all(|link| Chain(vec![link.clone()]).allows_host(host, 8080))
            );
            allowed += usize::from(!chain.0.is_empty() && chain.allows_host(host, 8080));
        }
    }
    assert!(allowed > 50);
}

#[test]
fn masking_leaves_no_shape_of_a_secret() {
    use crate::home::shapes::{mask_secret_shapes, secret_shape};
    let samples = [
        "password = hunter2hunter2",
        "https://a:secret@b/",
        "密码是abc123456",
        "ghp_0123456789abcdefghijABCDEFGHIJ",
        "-----BEGIN PRIVATE KEY-----\nx\n-----END PRIVATE KEY-----",
    ];
    let texts = rounds().map(|mut random| text(&mut random, &samples)).filter(|text| secret_shape(text).is_some());
    assert!(texts.inspect(|text| assert_eq!(secret_shape(&mask_secret_shapes(text)), None, "{text:?}")).count() > 100);
}

/// The journals of the stored home.
fn journals() -> Vec<String> {
    let stored = std::fs::File::open(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/home-2.tar.gz")).unwrap();
    let mut archive = tar::Archive::new(flate2::read::GzDecoder::new(stored));
    let entries = archive
        .entries()
        .unwrap()
        .map(Result::unwrap)
        .filter(|entry| entry.path().unwrap().to_string_lossy().contains("journal/1"));
    entries.map(|entry| std::io::read_to_string(entry).unwrap()).collect()
}

#[test]
fn a_damaged_journal_gives_only_records_that_it_had() {
    let (journals, file) = (journals(), tempfile::NamedTempFile::new().unwrap());
    for mut random in rounds() {
        let whole = random.choice(&journals).unwrap();
        let damaged = text(&mut random, &[whole]);
        std::fs::write(&file, &damaged).unwrap();
        let mut reader = crate::journal::Reader::open(file.path()).unwrap();
        while let Ok(Some(_)) = reader.next::<crate::task::event::Record>() {}
        assert!(whole.starts_with(&damaged[..reader.position.offset as usize]));
        let _ = crate::journal::Writer::open(file.path());
    }
}

#[test]
fn any_records_fold_into_a_state_that_can_be_shown() {
    let records =
        |journal: &String| Vec::from_iter(journal.lines().skip(1).map(|line| serde_json::from_str(line).unwrap()));
    let journals: Vec<Vec<Value>> = journals().iter().map(records).collect();
    for mut random in rounds() {
        let (mut state, sample) = (crate::task::state::State::default(), random.choice(&journals).unwrap());
        for record in values(&mut random, sample)
            .into_iter()
            .filter_map(|value| serde_json::from_value::<crate::task::event::Record>(value).ok())
        {
            assert!(!crate::task::account::gist(&record.event).contains(char::is_control));
            state.apply(record);
        }
        let _ = (state.report(), state.feedback(), state.conversation.next());
    }
}
