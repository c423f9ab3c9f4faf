//! Durations, sizes and times as people write and read them.

use std::fmt;
use std::str::FromStr;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A duration written `250ms`, `30s`, `10m`, `2h` or `1d`. A bare number is seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

/// Longer spans would overflow a clock, and mean the same: never.
const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);

impl FromStr for Span {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let duration = match text.trim().parse::<f64>() {
            Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
            // humantime alone would read `10M` as months.
            Err(_) => humantime::parse_duration(&text.trim().to_lowercase()).ok(),
        };
        let span = duration.map(|duration| Self(duration.min(LONGEST)));
        span.ok_or_else(|| format!("`{text}` is not a duration; write it like 250ms, 30s, 10m, 2h or 1d"))
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        humantime::format_duration(Duration::from_millis(self.0.as_millis() as u64)).fmt(f)
    }
}

impl Serialize for Span {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_f64(self.0.as_secs_f64())
    }
}

impl<'de> Deserialize<'de> for Span {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_text_or_number(deserializer)
    }
}

/// A number of bytes, written `512MB` or `8GiB`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Size(pub u64);

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        parse_text_or_number(deserializer).map(|size: bytesize::ByteSize| Self(size.0))
    }
}

fn parse_text_or_number<'de, D: Deserializer<'de>, T: FromStr<Err = String>>(deserializer: D) -> Result<T, D::Error> {
    let value = serde_json::Value::deserialize(deserializer)?;
    value.as_str().map_or_else(|| value.to_string().parse(), str::parse).map_err(de::Error::custom)
}

/// The present as RFC 3339, in UTC.
pub fn now() -> String {
    after(Duration::ZERO)
}

pub fn after(span: Duration) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + since_epoch() + span).to_string()
}

pub fn before(span: Duration) -> String {
    humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + since_epoch().saturating_sub(span)).to_string()
}

/// How far a scenario's clock is ahead of the machine's.
static AHEAD_MICROS: AtomicI64 = AtomicI64::new(0);

pub fn set_clock(seconds: f64) {
    let real = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64();
    AHEAD_MICROS.store(((seconds - real) * 1e6) as i64, Ordering::Relaxed);
}

pub fn since_epoch() -> Duration {
    let real = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64;
    Duration::from_micros(real.saturating_add_signed(AHEAD_MICROS.load(Ordering::Relaxed)))
}

pub fn seconds() -> f64 {
    since_epoch().as_secs_f64()
}

/// The same for a time in RFC 3339.
pub fn seconds_of(time: &str) -> Option<f64> {
    Some(time.parse::<jiff::Timestamp>().ok()?.as_duration().as_secs_f64())
}

/// A name that sorts by age: the time in milliseconds, then 32 random bits.
pub fn new_id() -> String {
    let millis = since_epoch().as_millis();
    format!("{millis:011x}{:08x}", fastrand::u32(..) ^ std::process::id())
}

pub fn is_id(text: &str) -> bool {
    text.len() == 19 && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_documented() {
        let cases = [("250ms", 250), ("30s", 30_000), ("10M", 600_000), ("1d", 86_400_000), ("1.5", 1500), ("0", 0)];
        for (text, millis) in cases {
            assert_eq!(text.parse::<Span>().unwrap().0.as_millis(), millis, "{text}");
        }
        for text in ["", "-1", "soon", "NaN", "1e400"] {
            assert!(text.parse::<Span>().is_err(), "{text}");
        }
    }
}
