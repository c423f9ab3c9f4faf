//! Why a request failed, and so what can be done about it.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;
use serde_json::Value;

use crate::gate::Usage;
use crate::text::one_line;

/// Marks of an account that is out of money. Gemini's words for a rate limit are OpenAI's for a
/// spent quota, so only codes can tell those two apart.
const SPENT: [&str; 8] = [
    "insufficient_quota",
    "credit balance is too low",
    "credit_balance_exhausted",
    "spend_limit",
    "usage_limit_exceeded",
    "api usage limits",
    "billing_error",
    "perday",
];
/// Each way of saying that a prompt is too long, up to the number that is the limit.
const OVERFLOW: [&str; 9] = [
    "maximum context length is",
    "tokens >",
    "maximum number of tokens allowed",
    "available context size",
    "context_length_exceeded",
    "exceeds the context window",
    "exceed context limit",
    "prompt too long",
    "prompt is too long",
];
const REASONING: [&str; 5] = ["signature", "encrypted_content", "encrypted content", "`thinking`", "'reasoning'"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FaultKind {
    /// The same request may work later.
    Passing,
    RateLimit,
    Empty,
    OutputLimit,
    /// The reply was cut off because the budget allowed no more.
    OutOfBudget,
    /// The prompt is too long. The provider may have said how long it can be.
    Overflow(Option<u64>),
    RefusedImage,
    RefusedReasoning,
    Final,
}

#[derive(Debug)]
pub struct Fault {
    pub kind: FaultKind,
    /// In the provider's words, where it had any.
    pub message: String,
    /// How long the provider asked to wait.
    pub wait: Option<Duration>,
    /// What the attempt cost all the same.
    pub usage: Usage,
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Fault {}

impl Fault {
    pub fn new(kind: FaultKind, message: impl ToString) -> Self {
        Self { kind, message: message.to_string(), wait: None, usage: Usage::default() }
    }

    /// An error that comes inside a stream which began well.
    pub(super) fn in_event(event: &Value) -> Option<Self> {
        let nested = [&event["error"], &event["response"]["error"]].into_iter().find(|error| !error.is_null());
        let error = nested.or(Some(event).filter(|_| event["type"] == "error"))?;
        let status = match error["type"].as_str().into_iter().chain(error["code"].as_str()).collect::<String>() {
            said if said.contains("rate_limit") => Some(429),
            said if said.contains("invalid_") || said.contains("authentication") => Some(400),
            _ => error["code"].as_u64().and_then(|code| code.try_into().ok()).filter(|code| (400..600).contains(code)),
        };
        Some(Self::from_response(status, &HeaderMap::new(), &error.to_string()))
    }

    pub(super) fn from_response(status: Option<u16>, headers: &HeaderMap, body: &str) -> Self {
        let json: Value = serde_json::from_str(body).unwrap_or_default();
        // Gemini wraps its error in a list.
        let json = json.get(0).unwrap_or(&json);
        let words =
            [&json["error"]["message"], &json["error"], &json["message"], json].into_iter().find_map(Value::as_str);
        let words = one_line(words.unwrap_or(body), 1000);
        let body = if json.is_null() { body.to_lowercase() } else { json.to_string().to_lowercase() };
        let mentions = |marks: &[&str]| marks.iter().any(|mark| body.contains(mark));
        let kind = match status {
            _ if mentions(&SPENT) => FaultKind::Final,
            Some(429) => FaultKind::RateLimit,
            _ if mentions(&OVERFLOW) => {
                FaultKind::Overflow(OVERFLOW[..4].iter().find_map(|mark| number_after(&body, mark)).map(|n| n as u64))
            }
            Some(413) => FaultKind::Overflow(None),
            // llama.cpp answers an image that it cannot take with a 500.
            Some(500) if body.contains("image input") => FaultKind::RefusedImage,
            Some(400 | 404 | 422) if body.contains("image") => FaultKind::RefusedImage,
            Some(400 | 404) if mentions(&REASONING) => FaultKind::RefusedReasoning,
            None | Some(408 | 409 | 425 | 500..) => FaultKind::Passing,
            Some(_) => FaultKind::Final,
        };
        let message = status.map_or(words.clone(), |status| format!("HTTP {status}: {words}"));
        Self { wait: asked_wait(headers, &body), ..Self::new(kind, message) }
    }
}

fn asked_wait(headers: &HeaderMap, body: &str) -> Option<Duration> {
    let header = |name: &str| headers.get(name)?.to_str().ok();
    let number = |name: &str| header(name)?.trim().parse::<f64>().ok();
    let until = || httpdate::parse_http_date(header("retry-after")?).ok()?.duration_since(SystemTime::now()).ok();
    let seconds = number("retry-after-ms")
        .map(|millis| millis / 1000.0)
        .or(number("retry-after"))
        .or(number_after(body, "\"retrydelay\":"));
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds.min(1e9)).ok()).or_else(until)
}

fn number_after(text: &str, mark: &str) -> Option<f64> {
    let rest = text.split_once(mark)?.1.trim_start_matches([' ', '(', '"']);
    let digits = rest.split(|c: char| !c.is_ascii_digit() && c != '.' && c != ',').next()?;
    digits.replace(',', "").trim_end_matches('.').parse().ok()
}

#[cfg(test)]
mod tests {
    use super::FaultKind::*;
    use super::*;

    #[test]
    fn providers_errors_are_told_apart() {
        let cases = [
            (
                400,
                r#"{"error":{"message":"prompt is too long: 210000 tokens \u003e 200000 maximum"}}"#,
                Overflow(Some(200_000)),
            ),
            (
                400,
                r#"{"error":{"message":"This model's maximum context length is 8,192 tokens."}}"#,
                Overflow(Some(8192)),
            ),
            (
                400,
                r#"[{"error":{"message":"The input token count (9) exceeds the maximum number of tokens allowed (8)"}}]"#,
                Overflow(Some(8)),
            ),
            (
                400,
                r#"{"error":{"message":"request (9031 tokens) exceeds the available context size (8192 tokens)"}}"#,
                Overflow(Some(8192)),
            ),
            (400, r#"{"error":{"code":"context_length_exceeded","message":"Too much."}}"#, Overflow(None)),
            (429, r#"{"error":{"type":"insufficient_quota","message":"You exceeded your current quota"}}"#, Final),
            (
                429,
                r#"[{"error":{"message":"You exceeded your current quota","details":[{"quotaId":"PerMinute"}]}}]"#,
                RateLimit,
            ),
            (429, r#"{"error":{"details":{"error_code":"enforced_spend_limit_reached"}}}"#, Final),
            (400, r#"{"error":{"message":"Invalid `signature` in `thinking` block."}}"#, RefusedReasoning),
            (500, r#"{"error":{"message":"image input is not supported"}}"#, RefusedImage),
            (529, "<html>Overloaded</html>", Passing),
            (401, "no", Final),
        ];
        for (status, body, kind) in cases {
            assert_eq!(Fault::from_response(Some(status), &HeaderMap::new(), body).kind, kind, "{body}");
        }
    }

    #[test]
    fn a_wait_is_read_from_a_header_or_the_body() {
        let wait = |name: &'static str, value: &str, body| {
            let headers = HeaderMap::from_iter([(name.parse().unwrap(), value.parse().unwrap())]);
            Fault::from_response(Some(429), &headers, body).wait.map(|wait| wait.as_millis())
        };
        assert_eq!(wait("retry-after", "1.5", ""), Some(1500));
        assert_eq!(wait("retry-after-ms", "20", ""), Some(20));
        assert_eq!(wait("retry-after", "-1", ""), None);
        assert_eq!(wait("other", "1", r#"{"error":{"details":[{"retryDelay": "45s"}]}}"#), Some(45_000));
        assert!(wait("retry-after", "Fri, 01 Jan 2100 00:00:00 GMT", "").is_some());
    }
}
