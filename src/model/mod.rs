//! Models: one streamed request in any of three wire formats.

pub mod catalog;
mod chat;
pub mod embed;
mod fault;
#[cfg(test)]
mod fuzz;
pub mod http;
mod messages;
mod request;
mod responses;

use std::cell::{OnceCell, RefCell};
use std::time::Duration;

use futures_util::{StreamExt, TryStreamExt};
use serde_json::{Map, Value};
use url::Url;

use crate::error::with_sources;
use crate::gate::{ModelCall, Permit, Usage};
use crate::home::config::{Price, Wire};
use crate::task::conversation::{Call, Reply, Turn};
use crate::units::Span;
pub use fault::{Fault, FaultKind};
pub use request::{Prompt, Request, ToolSpec};

pub const BYTES_PER_TOKEN: u64 = 4;
/// Far more than the longest reply that any model streams.
const STREAM_LIMIT: u64 = 256 << 20;
/// Output limits for a model that the table does not know: safe to ask of any, and above what any would write.
const MODEST_OUTPUT: u64 = 8192;
const VAST_OUTPUT: u64 = 200_000;

pub struct Model {
    /// `PROVIDER/NAME`.
    pub id: String,
    provider: String,
    name: String,
    wire: Wire,
    url: Url,
    key: Option<String>,
    pub context_tokens: Option<u64>,
    max_output_tokens: Option<u64>,
    always_limit_output: bool,
    pub price: Option<Price>,
    extra: Map<String, Value>,
    stall_timeout: Span,
    client: OnceCell<reqwest::Client>,
    transcript: RefCell<request::Transcript>,
}

/// What differs between the wire formats.
trait Format {
    /// The request's members apart from the conversation.
    fn head(&self, model: &Model, prompt: &Prompt) -> Value;
    /// The member that holds the conversation, and what it has before the first turn.
    fn list(&self, prompt: &Prompt) -> (&'static str, Option<Value>);
    /// The entries for the last of `turns`. `newest` says that nothing follows it.
    fn turn(&self, model: &Model, turns: &[Turn], newest: bool) -> Vec<Value>;
    fn output_limit_key(&self, model: &Model) -> &'static str;
    /// What an event adds to the answer's text.
    fn new_text<'a>(&self, event: &'a Value) -> &'a Value;
    fn decoder(&self) -> Box<dyn Decoder>;
}

trait Decoder {
    /// Takes an event's data, or a whole reply from a server that does not stream.
    fn feed(&mut self, event: Value, progress: &mut Progress);
    /// The reply, and its form for the provider.
    fn finish(self: Box<Self>) -> (Reply, Value);
}

/// What a stream has said about itself so far.
#[derive(Default)]
struct Progress {
    usage: Usage,
    /// How the model ended its reply.
    stop: Option<Stop>,
    /// No more events will follow.
    closed: bool,
}

enum Stop {
    Whole,
    /// Whole, and said to end in tool calls.
    Calls,
    OutputLimit,
    Refused(String),
    Broken(String),
}

pub struct Completion {
    pub reply: Reply,
    pub usage: Usage,
    /// The count of input tokens that the server gave, if it is far below what was sent.
    pub trimmed_to: Option<u64>,
}

impl Model {
    fn format(&self) -> &'static dyn Format {
        match self.wire {
            Wire::Chat => &chat::Chat,
            Wire::Responses => &responses::Responses,
            Wire::Messages => &messages::Messages,
        }
    }

    pub fn server(&self) -> String {
        self.url.origin().ascii_serialization()
    }

    /// A reply's own form, if this model's provider wrote it.
    fn native<'a>(&self, reply: &'a Reply) -> Option<&'a crate::task::conversation::Native> {
        reply.native.as_ref().filter(|native| native.provider == self.provider)
    }

    /// Sends one request. `input` is its estimated size, for a server that does not say. `hear` gets the text as it comes.
    pub async fn complete(
        &self,
        permit: &Permit<ModelCall<'_>>,
        request: Request,
        input: Usage,
        window: Option<u64>,
        hear: &dyn Fn(&str),
    ) -> Result<Completion, Fault> {
        let allowed = permit.allowance.as_ref().map_or(u64::MAX, |allowance| allowance.output_tokens);
        let room = window.map_or(u64::MAX, |window| window.saturating_sub(input.input_tokens * 5 / 4).max(1024));
        let limited = self.always_limit_output || allowed < self.max_output_tokens.unwrap_or(VAST_OUTPUT);
        let limit = limited.then(|| self.max_output_tokens.unwrap_or(MODEST_OUTPUT).min(room).min(allowed));
        let plain_tokens = request.plain_bytes / BYTES_PER_TOKEN;
        let response =
            self.post(request.finish(limit.map(|limit| (self.format().output_limit_key(self), limit)))).await?;

        let (mut decoder, mut progress) = (self.format().decoder(), Progress::default());
        let streamed = self.stream(response, &mut *decoder, &mut progress, hear).await;
        let (mut reply, native) = decoder.finish();
        let mut usage = progress.usage;
        let at_limit = limit == Some(usage.output_tokens);
        // Hosted models refuse a long prompt; only a local server trims it without a word.
        let far_below = usage.input_tokens * 3 < plain_tokens && plain_tokens - usage.input_tokens > 2000;
        let trimmed_to =
            Some(usage.input_tokens).filter(|counted| *counted > 0 && far_below && self.url.scheme() == "http");
        if usage.input_tokens == 0 || trimmed_to.is_some() {
            usage.input_tokens = input.input_tokens;
        }
        if usage.output_tokens == 0 {
            usage.output_tokens = serde_json::json!([reply, native]).to_string().len() as u64 / BYTES_PER_TOKEN;
        }
        let usage = usage.priced(self.price);
        let fault = match (progress.stop, streamed) {
            (Some(Stop::Refused(reason)), _) => {
                Fault::new(FaultKind::Final, format!("the model declined to answer ({reason})"))
            }
            (Some(Stop::Broken(reason)), _) => {
                Fault::new(FaultKind::Passing, format!("the reply broke off ({reason})"))
            }
            (None, Err(fault)) => fault,
            (None, Ok(())) => Fault::new(FaultKind::Passing, "the stream ended before the reply did"),
            (Some(Stop::Calls), _) if reply.calls.is_empty() => {
                Fault::new(FaultKind::Empty, "the reply announced a tool call, but had none")
            }
            (Some(stop), _) if at_limit || matches!(stop, Stop::OutputLimit) => {
                let kind = if limit == Some(allowed) { FaultKind::OutOfBudget } else { FaultKind::OutputLimit };
                Fault::new(kind, "the reply was cut off at the model's output limit")
            }
            _ if reply.text.trim().is_empty() && reply.calls.is_empty() => {
                Fault::new(FaultKind::Empty, "the reply was empty")
            }
            _ => {
                let native = Some(native).filter(|native| !native.is_null());
                reply.native = native.map(|content| crate::task::conversation::Native {
                    provider: self.provider.clone(),
                    content,
                    moved: false,
                });
                return Ok(Completion { reply, usage, trimmed_to });
            }
        };
        Err(Fault { usage, ..fault })
    }

    pub fn authorize(&self, mut request: reqwest::RequestBuilder) -> reqwest::RequestBuilder {
        if self.wire == Wire::Messages {
            request = request.header("anthropic-version", "2023-06-01");
        }
        match &self.key {
            Some(key) if self.wire == Wire::Messages => request.header("x-api-key", key),
            Some(key) => request.bearer_auth(key),
            None => request,
        }
    }

    /// Where its provider lists its models.
    pub fn models_url(&self) -> Url {
        self.url.join(if self.wire == Wire::Chat { "../models" } else { "models" }).unwrap_or(self.url.clone())
    }

    async fn post(&self, body: Vec<u8>) -> Result<reqwest::Response, Fault> {
        if self.client.get().is_none() {
            let builder = http::client_for(&self.url)
                .map_err(|error| Fault::new(FaultKind::Final, error))?
                .read_timeout(self.stall_timeout.0);
            let _ =
                self.client.set(builder.build().map_err(|error| Fault::new(FaultKind::Final, with_sources(&error)))?);
        }
        let client = self.client.get().ok_or_else(|| Fault::new(FaultKind::Final, "no HTTP client"))?;
        let request =
            self.authorize(client.post(self.url.clone())).header("content-type", "application/json").body(body);
        let response = request.send().await.map_err(|error| self.transport_fault(error))?;
        if response.status().is_success() {
            return Ok(response);
        }
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        let body = http::read_body(response, 1 << 20).await.unwrap_or_default();
        Err(Fault::from_response(Some(status), &headers, &String::from_utf8_lossy(&body)))
    }

    async fn stream(
        &self,
        response: reqwest::Response,
        decoder: &mut dyn Decoder,
        progress: &mut Progress,
        hear: &dyn Fn(&str),
    ) -> Result<(), Fault> {
        let mut feed = |data: &str, progress: &mut Progress| {
            if data.trim() == "[DONE]" {
                progress.stop.get_or_insert(Stop::Whole);
                progress.closed = true;
            } else if !data.trim().is_empty() {
                let unreadable = |_| {
                    Fault::new(
                        FaultKind::Passing,
                        format!("the server sent no JSON: {}", crate::text::one_line(data, 200)),
                    )
                };
                let event: Value = serde_json::from_str(data).map_err(unreadable)?;
                if let Some(fault) = Fault::in_event(&event) {
                    progress.stop = None;
                    return Err(fault);
                }
                hear(text_of(self.format().new_text(&event)));
                decoder.feed(event, progress);
            }
            Ok(())
        };
        let media_type = http::media_type(&response);
        if matches!(&*media_type, "application/json" | "text/html") {
            let body =
                http::read_body(response, STREAM_LIMIT).await.map_err(|error| Fault::new(FaultKind::Passing, error))?;
            return feed(&String::from_utf8_lossy(&body), progress);
        }
        let mut received = 0;
        let bytes = response.bytes_stream().map_err(|error| self.transport_fault(error)).and_then(|chunk| {
            received += chunk.len() as u64;
            std::future::ready(if received > STREAM_LIMIT {
                Err(Fault::new(FaultKind::Passing, "the reply has no end"))
            } else {
                Ok(chunk)
            })
        });
        let mut events = std::pin::pin!(sse_stream::SseByteStream::new(bytes));
        while !progress.closed {
            // Comments keep a connection alive through a long think, but not for ever.
            let next = tokio::time::timeout(self.stall_timeout.0 * 10, events.next()).await;
            let Some(event) =
                next.map_err(|_| Fault::new(FaultKind::Passing, "the stream sends nothing but comments"))?
            else {
                return Ok(());
            };
            let event = event.map_err(|error| match error {
                sse_stream::Error::Body(cause) => Fault::new(FaultKind::Passing, cause),
                other => Fault::new(FaultKind::Passing, other),
            })?;
            feed(&event.data.unwrap_or_default(), progress)?;
        }
        // Reaching the end of the body frees the connection for the next request.
        let _ = tokio::time::timeout(Duration::from_millis(50), events.next()).await;
        Ok(())
    }

    fn transport_fault(&self, error: reqwest::Error) -> Fault {
        let server = self.server();
        Fault::new(
            FaultKind::Passing,
            match error.is_timeout() && !error.is_connect() {
                true => format!("{server} sent nothing for {}", self.stall_timeout),
                false => format!("{server}: {}", with_sources(&error.without_url())),
            },
        )
    }
}

fn text_of(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn count_of(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0).min(u32::MAX.into())
}

/// Adds a streamed piece to a string member.
fn append(target: &mut Value, piece: &str) {
    match target {
        Value::String(text) => text.push_str(piece),
        other => *other = piece.into(),
    }
}

impl Reply {
    /// Adds a call as the model wrote it. It gets an id of its own if it lacks one.
    fn add_call(&mut self, id: &str, name: &str, arguments: &str) -> &Call {
        let taken = id.is_empty() || self.calls.iter().any(|call| call.id == id);
        let id = if taken { format!("call_{}", crate::units::new_id()) } else { id.into() };
        let arguments = match serde_json::from_str(if arguments.trim().is_empty() { "{}" } else { arguments }) {
            Ok(object @ Value::Object(_)) => object,
            // Some models encode the object twice.
            Ok(Value::String(inner)) => serde_json::from_str(&inner).map_or(inner.into(), Value::Object),
            _ => arguments.into(),
        };
        self.calls.push(Call { id, name: if name.is_empty() { "unnamed".into() } else { name.into() }, arguments });
        &self.calls[self.calls.len() - 1]
    }
}

impl Call {
    /// The arguments to send back. Unreadable ones would make a provider refuse the conversation.
    fn valid_arguments(&self) -> Value {
        if self.arguments.is_object() { self.arguments.clone() } else { Map::new().into() }
    }
}
