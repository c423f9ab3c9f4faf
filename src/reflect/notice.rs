//! Tells a person, through a webhook.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use url::Url;

use crate::error::with_sources;
use crate::home::Home;
use crate::model::http;
use crate::task::launch::Report;
use crate::text;

/// Feishu takes 20 KB in a request, and JSON's escapes need room.
const MOST_CHAT_BYTES: usize = 12_000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Notice {
    /// As written, since a webhook's address is a secret.
    pub to: String,
    pub message: Message,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Message {
    pub text: String,
    pub name: String,
    pub state: String,
    pub dir: Option<PathBuf>,
}

impl Message {
    /// A done task's answer, or else what has happened and what a person can do.
    pub fn of(name: &str, Report { status, dir, result }: &Report) -> Self {
        let text = match (&status.approval, &status.question, result) {
            (Some(id), ..) => {
                format!("{name} needs a person: `eva approve` shows the request, and `eva approve {id}` grants it")
            }
            (_, Some(question), _) => format!("{name} asks: {question}\nAnswer with `eva reply {} TEXT`", status.id),
            (.., Some(result)) => result.clone(),
            _ => format!("{name} is {}: {}", status.state, status.error.as_deref().unwrap_or_default()),
        };
        Self { text, name: name.into(), state: status.state.to_string(), dir: Some(dir.clone()) }
    }
}

/// From a second up to a quarter of an hour.
pub fn wait_after(failures: u32) -> Duration {
    Duration::from_millis(450) * 2u32.pow(failures.min(11))
}

pub fn address(home: &Home, to: &str) -> Result<Url, String> {
    let url = Url::parse(home.env.expand(to)?.trim()).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    url.ok_or("it must start with http:// or https://".into())
}

impl Notice {
    /// For a notice that no trigger's book holds.
    pub async fn insist(self, home: std::rc::Rc<Home>, tries: u32) {
        for failures in 1..=tries {
            if self.deliver(&home).await.is_ok() {
                return;
            }
            tokio::time::sleep(wait_after(failures)).await;
        }
    }

    pub async fn deliver(&self, home: &Home) -> Result<(), String> {
        let url = address(home, &self.to)?;
        let (chat, host) = (Chat::at(&url), url.host_str().unwrap_or_default().to_owned());
        let body = chat.map_or(json!(self.message), |chat| chat.body(&self.message)).to_string();
        let send = async {
            let request = http::client_for(&url).timeout(Duration::from_secs(20)).build()?.post(url.clone());
            request.header("content-type", "application/json").body(body).send().await
        };
        let response = send.await.map_err(|error| format!("{host}: {}", with_sources(&error.without_url())))?;
        let status = response.status();
        let answer = http::read_body(response, text::SETTINGS_LIMIT).await.unwrap_or_default();
        // Feishu refuses a message with HTTP 200 and a code.
        let code = serde_json::from_slice::<Value>(&answer).unwrap_or_default()["code"].as_i64().unwrap_or(0);
        match status.is_success() && (code == 0 || chat != Some(Chat::Feishu)) {
            true => Ok(()),
            false => {
                Err(format!("{host} answered {status}: {}", text::one_line(&String::from_utf8_lossy(&answer), 200)))
            }
        }
    }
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
        (slack || url.path().starts_with("/services/T")).then_some(Self::Slack).or(feishu.then_some(Self::Feishu))
    }

    /// Both read `<...>` as markup, with which a model's words could call everybody in the channel.
    fn body(self, Message { text, name, state, .. }: &Message) -> Value {
        let text = if state == "done" { format!("{name}\n{text}") } else { text.clone() };
        let text = text::clip(&text, MOST_CHAT_BYTES, "cut");
        match self {
            Self::Slack => json!({"text": text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;")}),
            Self::Feishu => json!({"msg_type": "text", "content": {"text": text.replace("<at", "<\u{200b}at")}}),
        }
    }
}
