//! The one way to make an HTTP client.

use std::time::Duration;

use url::{Host, Url};

/// A client for one server. It follows no redirect, which could carry a key or a request elsewhere.
pub fn client_for(url: &Url) -> std::io::Result<reqwest::ClientBuilder> {
    crate::home::stage::online()?;
    let mut builder = reqwest::Client::builder()
        .user_agent(concat!("eva/", env!("CARGO_PKG_VERSION")))
        .connect_timeout(Duration::from_secs(15))
        .redirect(reqwest::redirect::Policy::none());
    if url.scheme() == "http" {
        // Loading the system's roots takes longer than the rest of a start.
        builder = builder.tls_certs_only([]);
    }
    let local = match url.host() {
        Some(Host::Ipv4(address)) => address.is_loopback(),
        Some(Host::Ipv6(address)) => address.is_loopback(),
        other => other == Some(Host::Domain("localhost")),
    };
    Ok(if local { builder.no_proxy() } else { builder })
}

pub fn content_type(response: &reqwest::Response) -> String {
    response.headers().get("content-type").and_then(|value| value.to_str().ok()).unwrap_or_default().to_lowercase()
}

/// The content type without its parameters.
pub fn media_type(response: &reqwest::Response) -> String {
    content_type(response).split(';').next().unwrap_or_default().trim().into()
}

pub async fn read_body(mut response: reqwest::Response, limit: u64) -> Result<Vec<u8>, String> {
    let mut body = Vec::new();
    while let Some(chunk) = response.chunk().await.map_err(|error| crate::error::with_sources(&error.without_url()))? {
        body.extend_from_slice(&chunk);
        if body.len() as u64 > limit {
            return Err(format!("the response is larger than the limit of {}", bytesize::ByteSize(limit)));
        }
    }
    Ok(body)
}
