//! The transport `http`, which also carries notices to webhooks.

use reqwest::Method;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde_json::{Value, json};
use url::Url;

use super::{Adapter, Failure, Reply, Retry};
use crate::error::with_sources;
use crate::gate::{Permit, Use};
use crate::home::Home;
use crate::model::http;
use crate::text;

/// Feishu takes 20 KB in a request, and JSON's escapes need room.
const MOST_CHAT_BYTES: usize = 12_000;

pub fn address(home: &Home, written: &str) -> Result<Url, String> {
    let url = Url::parse(home.env.expand(written)?.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("its address must start with http:// or https://".into())
}

/// The manifest's address and headers, with their variables filled in.
pub(super) fn target(adapter: &Adapter) -> Result<(Url, HeaderMap), Failure> {
    let url = address(&adapter.home, adapter.manifest.url.as_deref().unwrap_or_default()).map_err(Failure::futile)?;
    let header = |(name, value): (&String, &String)| {
        let value = HeaderValue::try_from(adapter.home.env.expand(value).map_err(Failure::futile)?).ok();
        HeaderName::try_from(name)
            .ok()
            .zip(value)
            .ok_or(Failure::futile(format!("the header {name} has a character that none may have")))
    };
    Ok((url, adapter.manifest.headers.iter().map(header).collect::<Result<_, _>>()?))
}

pub(super) async fn call(adapter: &Adapter, _: &Permit<Use>, arguments: &Value, key: &str) -> Result<Reply, Failure> {
    let (mut url, mut headers) = target(adapter)?;
    headers.extend(key.parse().map(|key| (HeaderName::from_static("idempotency-key"), key)));
    let method =
        adapter.manifest.method.as_ref().and_then(|method| method.to_uppercase().parse().ok()).unwrap_or(Method::POST);
    let has_body = ![Method::GET, Method::HEAD, Method::DELETE].contains(&method);
    let fixed: Vec<_> = url.query_pairs().map(|(name, _)| name.into_owned()).collect();
    for (name, value) in arguments.as_object().into_iter().flatten().filter(|_| !has_body) {
        if fixed.contains(name) {
            return Err(Failure::futile(format!("it was not run, as its manifest sets `{name}`")));
        }
        for value in
            value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter(|value| !value.is_null())
        {
            url.query_pairs_mut().append_pair(name, &crate::text::of_value(value));
        }
    }
    send(method, url, headers, has_body.then_some(arguments)).await.map(Into::into)
}

pub(super) async fn get(adapter: &Adapter, _: &Permit<Use>, written: &str) -> Result<Reply, Failure> {
    let url = address(&adapter.home, written).map_err(Failure::futile)?;
    let own = target(adapter).ok().filter(|(own, _)| own.origin() == url.origin());
    send(Method::GET, url, own.map(|(_, headers)| headers).unwrap_or_default(), None).await.map(Into::into)
}

/// It follows no redirect, and an error names only the host, as the rest may be a secret.
pub async fn send(method: Method, url: Url, mut headers: HeaderMap, body: Option<&Value>) -> Result<String, Failure> {
    let (chat, host) = (Chat::at(&url), url.host_str().unwrap_or_default().to_owned());
    let body = body.map(|body| chat.and_then(|chat| chat.body(body)).unwrap_or(body.clone()).to_string());
    if body.is_some() {
        headers.entry("content-type").or_insert(HeaderValue::from_static("application/json"));
    }
    let client = http::client_for(&url).map_err(Failure::futile)?;
    let request = async {
        let request = client.build()?.request(method, url.clone()).headers(headers);
        body.into_iter().fold(request, |request, body| request.body(body)).send().await
    };
    let response = request.await.map_err(|error: reqwest::Error| {
        let retry = if error.is_connect() { Retry::Worthwhile } else { Retry::Risky };
        Failure::new(retry, format!("{host}: {}", with_sources(&error.without_url())))
    })?;
    let status = response.status();
    let answer =
        http::read_body(response, text::INPUT_LIMIT).await.map_err(|error| Failure::new(Retry::Risky, error))?;
    let answer = String::from_utf8_lossy(&answer).into_owned();
    // Feishu refuses a message with HTTP 200 and a code.
    let refused = chat == Some(Chat::Feishu)
        && serde_json::from_str::<Value>(&answer).unwrap_or_default()["code"].as_i64().is_some_and(|code| code != 0);
    let retry = match status.as_u16() {
        200..300 if refused => Retry::Unknown,
        200..300 => return Ok(answer),
        408 | 425 | 429 | 503 => Retry::Worthwhile,
        500 | 502 | 504.. => Retry::Risky,
        _ => Retry::Futile,
    };
    // Servers quote the address that they do not know.
    let parts = url.path_segments().into_iter().flatten().chain(url.query()).filter(|part| part.len() >= 8);
    let answer = parts.fold(answer, |answer, part| answer.replace(part, "..."));
    Err(Failure::new(retry, format!("{host} answered HTTP {status}: {answer}")))
}

#[derive(Clone, Copy, PartialEq)]
enum Chat {
    Slack,
    Feishu,
}

impl Chat {
    /// By the path too, which a relay or a private installation keeps.
    fn at(url: &Url) -> Option<Self> {
        let slack = matches!(url.host_str(), Some("hooks.slack.com" | "hooks.slack-gov.com"));
        let feishu = url.path().contains("/open-apis/bot/");
        (slack
            || (url.path().starts_with("/services/T")
                && url.path().contains("/B")
                && url.path().matches('/').count() == 4))
            .then_some(Self::Slack)
            .or(feishu.then_some(Self::Feishu))
    }

    /// For a plain message. Both read `<...>` as markup, with which a model's words could call everybody in the channel.
    fn body(self, message: &Value) -> Option<Value> {
        let is_plain = message.as_object()?.keys().all(|key| ["text", "name", "state", "dir"].contains(&&**key));
        let text = message["text"].as_str().filter(|_| is_plain)?;
        let text = match message["name"].as_str().filter(|_| message["state"] == "done") {
            Some(name) => format!("{name}\n{text}"),
            None => text.into(),
        };
        let text = text::clip(&text, MOST_CHAT_BYTES, "cut");
        Some(match self {
            Self::Slack => json!({"text": text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")}),
            Self::Feishu => json!({"msg_type": "text", "content": {"text": text.replace("<at", "<\u{200b}at")}}),
        })
    }
}
