//! `fetch`: a GET request to an allowed host.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use url::Url;

use super::{Invocation, Output, ToolError, ToolResult, failed_on, parameters};
use crate::convert;
use crate::error::with_sources;
use crate::gate::{Permit, Reach};
use crate::model::{ToolSpec, http};
use crate::text;

const TIME_LIMIT: Duration = Duration::from_secs(60);
const MOST_REDIRECTS: usize = 10;

pub fn spec() -> ToolSpec {
    ToolSpec {
        name: "fetch",
        description: "GET a URL on an allowed host. HTML comes back as Markdown.",
        parameters: parameters(json!({"url": "string"})),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    url: String,
}

pub(super) async fn run(invocation: &Invocation<'_>) -> ToolResult {
    let Arguments { url } = invocation.arguments()?;
    let whole = if url.contains("://") { url.clone() } else { format!("https://{url}") };
    let url = Url::parse(&whole).map_err(failed_on(&url))?;
    let permit = invocation.admit(|| Reach(url.clone()))?;
    let response = follow(invocation, &permit, url.clone()).await?;
    let (status, content_type) = (response.status(), http::content_type(&response));
    let body = http::read_body(response, text::INPUT_LIMIT).await.map_err(failed_on(&url))?;
    let output = render(body, &content_type, invocation).await;
    if !status.is_success() {
        return Err(ToolError::Failed(format!(
            "{url}: HTTP {status}\n{}",
            text::head(&output.unwrap_or_default().text, 2000)
        )));
    }
    output.map_err(failed_on(&url))
}

/// The gate checks each redirect, and each address before it is used.
async fn follow(
    invocation: &Invocation<'_>,
    permit: &Permit<Reach>,
    mut url: Url,
) -> Result<reqwest::Response, ToolError> {
    for _ in 0..=MOST_REDIRECTS {
        let addresses = permit.addresses(invocation.gate(), &url).await?.map_err(failed_on(&url))?;
        // A proxy would look the name up again, unchecked.
        let client = http::client_for(&url)
            .map_err(failed_on(&url))?
            .no_proxy()
            .resolve_to_addrs(url.host_str().unwrap_or_default(), &addresses);
        let response = async { client.timeout(TIME_LIMIT).build()?.get(url.clone()).send().await };
        let response = response.await.map_err(|error| failed_on(&url)(with_sources(&error.without_url())))?;
        match response.headers().get("location").filter(|_| response.status().is_redirection()) {
            Some(location) => {
                url = url.join(&String::from_utf8_lossy(location.as_bytes())).map_err(failed_on("a redirect"))?
            }
            None => return Ok(response),
        }
    }
    Err(ToolError::Failed(format!("{url}: more than {MOST_REDIRECTS} redirects")))
}

async fn render(body: Vec<u8>, content_type: &str, invocation: &Invocation<'_>) -> Result<Output, String> {
    if convert::is_document(&body) {
        return super::read::document(body, invocation.caller).await;
    }
    let charset = content_type.split_once("charset=").and_then(|(_, rest)| rest.split(';').next());
    let encoding = charset.and_then(|label| encoding_rs::Encoding::for_label(label.trim_matches('"').as_bytes()));
    let text = encoding.unwrap_or(encoding_rs::UTF_8).decode(&body).0.into_owned();
    if text.contains('\0') {
        return Err(format!("is not text ({content_type}, {} bytes)", body.len()));
    }
    Ok(if content_type.contains("html") { convert::apart("html", text.into()).await? } else { text }.into())
}
