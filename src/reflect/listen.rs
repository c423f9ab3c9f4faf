//! `--listen`: a request to `/some/topic` becomes an event on that topic.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::{Method, Request, Response, StatusCode};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::net::TcpListener;

use super::Shared;
use crate::error::{At, Error, Result};
use crate::task::bulletin::{Emitted, Entry, HomeEvent, PAYLOAD_LIMIT};

pub const TOKEN_VARIABLE: &str = "EVA_WEBHOOK_TOKEN";
const SHORTEST_TOKEN: usize = 16;
const MOST_CONNECTIONS: usize = 128;
/// For a whole connection, which has one request.
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// Gives the address that it has, which for port 0 is news. A port alone is on loopback.
pub(super) async fn start(shared: Rc<Shared>, address: &str) -> Result<SocketAddr> {
    let token = shared.home.env.get(TOKEN_VARIABLE).filter(|token| token.len() >= SHORTEST_TOKEN).ok_or_else(|| {
        Error::usage(format!("--listen needs a token of {SHORTEST_TOKEN} characters or more in {TOKEN_VARIABLE}")).hint(
            format!("echo {TOKEN_VARIABLE}=$(openssl rand -hex 16) >> {}", shared.home.path.join("env").display()),
        )
    })?;
    let whole =
        address.trim_start_matches(':').parse::<u16>().map_or(address.into(), |port| format!("127.0.0.1:{port}"));
    let listener = TcpListener::bind(whole).await.input_at(format!("--listen {address}"))?;
    let (token, bound): (Rc<str>, _) = (token.into(), listener.local_addr().at(address)?);
    let room = Arc::new(tokio::sync::Semaphore::new(MOST_CONNECTIONS));
    tokio::task::spawn_local(async move {
        while let Ok(place) = room.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (shared, token) = (shared.clone(), token.clone());
            tokio::task::spawn_local(async move {
                let service = hyper::service::service_fn(async |request| {
                    let (status, body) = match take(&shared, &token, request).await {
                        Ok(id) => (StatusCode::ACCEPTED, json!({"id": id})),
                        Err((status, error)) => (status, json!({"error": error})),
                    };
                    let mut response = Response::new(format!("{body}\n"));
                    *response.status_mut() = status;
                    response
                        .headers_mut()
                        .insert("content-type", hyper::header::HeaderValue::from_static("application/json"));
                    Ok::<_, Infallible>(response)
                });
                let connection = http1::Builder::new()
                    .keep_alive(false)
                    .serve_connection(hyper_util::rt::TokioIo::new(stream), service);
                drop((tokio::time::timeout(TIME_LIMIT, connection).await, place));
            });
        }
    });
    Ok(bound)
}

/// The event is on disk before the sender hears that it was taken.
async fn take(shared: &Shared, token: &str, request: Request<Incoming>) -> Result<String, (StatusCode, String)> {
    let (head, body) = request.into_parts();
    let bearer = head.headers.get("authorization").and_then(|value| value.to_str().ok()?.split_once(' '));
    let bearer =
        bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, token)| token.trim().into());
    let mut query = url::form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
    let given = bearer.or(query.find_map(|(name, value)| (name == "token").then_some(value)));
    if !given.is_some_and(|given| given.as_bytes().ct_eq(token.as_bytes()).into()) {
        return Err((
            StatusCode::UNAUTHORIZED,
            "send the token as `Authorization: Bearer TOKEN`, or as ?token=TOKEN".into(),
        ));
    } else if head.method != Method::POST {
        return Err((StatusCode::METHOD_NOT_ALLOWED, "an event takes a POST".into()));
    }
    let too_large = |_| {
        (StatusCode::PAYLOAD_TOO_LARGE, format!("the body is cut off, or over {}", bytesize::ByteSize(PAYLOAD_LIMIT)))
    };
    let body = Limited::new(body, PAYLOAD_LIMIT as usize).collect().await.map_err(too_large)?.to_bytes();
    let bad = |error: String| (StatusCode::BAD_REQUEST, error);
    let text = crate::text::read(&body[..], PAYLOAD_LIMIT).map_err(|error| bad(error.to_string()))?;
    let says_json =
        head.headers.get("content-type").is_some_and(|kind| kind.to_str().is_ok_and(|kind| kind.contains("json")));
    let mut payload = match serde_json::from_str(&text) {
        _ if text.trim().is_empty() => Value::Null,
        Err(error) if says_json => return Err(bad(format!("the body is not JSON: {error}"))),
        parsed => parsed.unwrap_or(json!({"text": text})),
    };
    shared.secrets.mask_value(&mut payload, &[]);
    let topic = percent_encoding::percent_decode_str(head.uri.path()).decode_utf8_lossy();
    let event = Emitted::new(topic.strip_suffix('/').unwrap_or(&topic), payload).map_err(bad)?;
    let id = event.id.clone();
    let published = Entry::new(HomeEvent::Emitted(event)).publish(&shared.home);
    published.map(|()| id).map_err(|error| {
        (StatusCode::SERVICE_UNAVAILABLE, (shared.say("--listen", error), "it could not be saved".into()).1)
    })
}
