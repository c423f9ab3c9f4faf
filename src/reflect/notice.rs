//! Tells a person, through a webhook or a capability.

use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::adapter::http;
use crate::adapter::manifest::{self, Manifest};
use crate::agent::hands;
use crate::home::Home;
use crate::task::launch::Report;
use crate::text;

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

/// Whether it names a capability, and no webhook. Refuses what is neither.
pub fn is_capability(home: &Home, to: &str) -> Result<bool, String> {
    let adapter = to.split('.').next().unwrap_or_default();
    match Manifest::load(home, adapter).map_err(|error| error.to_string())? {
        Some(_) => Ok(true),
        None if manifest::is_name(adapter) => {
            Err(format!("there is no adapter {adapter}, and a webhook starts with http:// or https://"))
        }
        None if home.stage.is_some() => Ok(false),
        None => http::address(home, to).map(|_| false),
    }
}

impl Notice {
    /// For a notice that no trigger's book holds.
    pub async fn insist(self, home: Rc<Home>, tries: u32) {
        for failures in 1..=tries {
            if self.deliver(&home).await.is_ok() {
                return;
            }
            tokio::time::sleep(wait_after(failures)).await;
        }
    }

    pub async fn deliver(&self, home: &Rc<Home>) -> Result<(), String> {
        let message = json!(self.message);
        if is_capability(home, &self.to)? {
            let call = json!({"name": self.to, "arguments": message});
            return hands::use_once(home.clone(), home.user.clone(), &self.to, call).await.map(drop);
        }
        if home.stage.is_some() {
            return home.note_on_stage("/trigger/notified", message).map_err(|error| error.to_string());
        }
        let send =
            http::send(reqwest::Method::POST, http::address(home, &self.to)?, Default::default(), Some(&message));
        let sent =
            tokio::time::timeout(Duration::from_secs(20), send).await.map_err(|_| "the webhook did not answer")?;
        sent.map(drop).map_err(|failure| text::one_line(&failure.cause, 300))
    }
}
