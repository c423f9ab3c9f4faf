//! A client of an MCP server, on its standard streams or over streamable HTTP.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use base64::Engine;
use rmcp::model::{CallToolRequestParams, ClientConfig, Implementation, ProtocolVersion};
use rmcp::service::{
    ClientInitializeError, ClientLifecycleMode, NotificationContext, RunningService, serve_client_with_lifecycle,
};
use rmcp::transport::StreamableHttpClientTransport;
use rmcp::transport::async_rw::AsyncRwTransport;
use rmcp::transport::streamable_http_client::StreamableHttpClientTransportConfig;
use rmcp::{RoleClient, ServiceError};
use serde_json::{Value, json};

use super::command::{self, Server};
use super::{Adapter, Failure, Offer, Reply, Retry, Schema, http};
use crate::gate::{Permit, Use};

const MOST_MESSAGE_BYTES: usize = 32 << 20;
/// How long a server may take to end by itself, once its input is closed.
const TIME_TO_END: Duration = Duration::from_millis(500);

/// Holds the server's tools, for as long as it does not say that they have changed.
#[derive(Default, Clone)]
struct Listener(Rc<RefCell<Option<Vec<Offer>>>>);

impl rmcp::ClientHandler for Listener {
    fn get_info(&self) -> ClientConfig {
        let mut config = ClientConfig::default();
        config.client_info = Implementation::new("eva", env!("CARGO_PKG_VERSION"));
        config
    }

    async fn on_tool_list_changed(&self, _: NotificationContext<RoleClient>) {
        self.0.take();
    }
}

pub struct Session {
    service: RunningService<RoleClient, Listener>,
    server: Option<Server>,
    broken: Cell<bool>,
}

impl Session {
    /// The handshake goes first, as an older server may not survive a request that it does not know.
    pub async fn start(adapter: &Adapter, permit: &Permit<Use>) -> Result<Self, Failure> {
        let newest = ClientLifecycleMode::Discover { preferred_versions: vec![ProtocolVersion::LATEST] };
        match Self::connect(adapter, permit, ClientLifecycleMode::Initialize).await {
            Err((failure, true)) => {
                adapter.gate.end_sandbox().await;
                Self::connect(adapter, permit, newest).await.map_err(|_| failure)
            }
            started => started.map_err(|(failure, _)| failure),
        }
    }

    /// A failure also says whether the server was there to refuse.
    async fn connect(
        adapter: &Adapter,
        permit: &Permit<Use>,
        mode: ClientLifecycleMode,
    ) -> Result<Self, (Failure, bool)> {
        let (service, server) = if adapter.manifest.url.is_some() {
            let (url, headers) = http::target(adapter).map_err(|failure| (failure, false))?;
            let client = crate::model::http::client_for(&url)
                .map_err(|error| (Failure::futile(error), false))?
                .default_headers(headers)
                .build()
                .map_err(|error| (Failure::futile(error), false))?;
            let transport = StreamableHttpClientTransport::with_client(
                client,
                StreamableHttpClientTransportConfig::with_uri(url.as_str()),
            );
            (serve_client_with_lifecycle(Listener::default(), transport, mode).await, None)
        } else {
            let (server, output, input) = command::serve(adapter, permit).await.map_err(|failure| (failure, false))?;
            let transport =
                AsyncRwTransport::new_client(mended(output), input).with_max_line_length(MOST_MESSAGE_BYTES);
            let service = tokio::select! {
                service = serve_client_with_lifecycle(Listener::default(), transport, mode) => service,
                _ = server.failure() => Err(ClientInitializeError::Cancelled),
            };
            (service, Some(server))
        };
        let error = match service {
            Ok(service) => return Ok(Self { service, server, broken: false.into() }),
            Err(error) => error,
        };
        let is_final = ["400", "401", "403", "404", "405"]
            .iter()
            .any(|status| plainly(&error).contains(&format!("HTTP {status}")));
        let refused = matches!(error, ClientInitializeError::JsonRpcError(_));
        let ending = async { tokio::time::timeout(TIME_TO_END, server.as_ref()?.ending()).await.ok() };
        let failure = match ending.await.filter(|_| !refused) {
            Some(ending) => Failure::futile(format!("the server ended before it answered. {ending}")),
            None if error.is_authorization_required() => {
                Failure::futile("the server wants other credentials (HTTP 401); they go in `headers`")
            }
            None => Failure::new(
                if refused || is_final { Retry::Futile } else { Retry::Worthwhile },
                format!("the server did not start: {}", plainly(&error)),
            ),
        };
        Err((failure, refused || server.is_none()))
    }

    pub fn is_dead(&self) -> bool {
        self.broken.get() || self.server.as_ref().is_some_and(Server::has_failed) || self.service.is_transport_closed()
    }

    pub async fn offers(&self) -> Result<Vec<Offer>, Failure> {
        let known = &self.service.service().0;
        if let Some(offers) = known.borrow().clone() {
            return Ok(offers);
        }
        let tools = self.ask(self.service.list_all_tools(), Retry::Worthwhile).await?;
        let offer = |tool: rmcp::model::Tool| Offer {
            input: Schema::new(Some(json!(tool.input_schema))),
            output: Schema::new(tool.output_schema.map(|schema| json!(schema))),
            description: tool.description.unwrap_or_default().into(),
            tool: tool.name.into(),
        };
        Ok(known.borrow_mut().insert(tools.into_iter().map(offer).collect()).clone())
    }

    pub async fn call(&self, tool: &str, arguments: &Value, key: &str) -> Result<Reply, Failure> {
        let request = json!({"name": tool, "arguments": arguments, "_meta": {"eva/idempotencyKey": key}});
        let request: CallToolRequestParams = serde_json::from_value(request).map_err(Failure::futile)?;
        let result = self.ask(self.service.call_tool(request), Retry::Risky).await?;
        let mut reply = Reply { value: result.structured_content, ..Reply::default() };
        let mut texts: Vec<_> =
            result.content.iter().filter_map(|block| take_block(&json!(block), &mut reply.files)).collect();
        texts.extend(reply.value.as_ref().filter(|_| texts.is_empty()).map(Value::to_string));
        reply.text = texts.join("\n");
        if result.is_error == Some(true) { Err(Failure::new(Retry::Unknown, reply.text)) } else { Ok(reply) }
    }

    /// `retry` is for when the server has gone.
    async fn ask<T>(&self, request: impl Future<Output = Result<T, ServiceError>>, retry: Retry) -> Result<T, Failure> {
        let died = async {
            match &self.server {
                // What it wrote last may still be on its way.
                Some(server) => (server.failure().await, tokio::time::sleep(Duration::from_millis(50)).await).0,
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            answer = request => answer.map_err(|error| self.failure(error, retry)),
            ending = died => Err(Failure::new(retry, format!("the server has died: {ending}"))),
        }
    }

    fn failure(&self, error: ServiceError, retry: Retry) -> Failure {
        match error {
            ServiceError::McpError(error) => {
                Failure::new(Retry::Unknown, format!("{} (error {})", error.message, error.code.0))
            }
            ServiceError::TransportClosed | ServiceError::TransportSend(_) => {
                self.broken.set(true);
                Failure::new(retry, format!("the server has died, or was lost: {}", plainly(&error)))
            }
            other => Failure::futile(format!("the server has had the request, but its answer cannot be read: {other}")),
        }
    }

    pub async fn close(mut self) {
        let end = async {
            let _ = self.service.close().await;
            if let Some(server) = &self.server {
                server.ending().await;
            }
        };
        let _ = tokio::time::timeout(TIME_TO_END, end).await;
    }
}

/// The server's lines, with what servers often get wrong put right, as the library would drop the whole message.
fn mended(output: tokio::net::unix::pipe::Receiver) -> tokio::io::DuplexStream {
    use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
    let (mut lines, (mut ours, theirs)) = (tokio::io::BufReader::new(output), tokio::io::duplex(64 << 10));
    tokio::task::spawn_local(async move {
        let mut line = Vec::new();
        while (&mut lines)
            .take(MOST_MESSAGE_BYTES as u64)
            .read_until(b'\n', &mut line)
            .await
            .is_ok_and(|length| length > 0)
        {
            if ours.write_all(mend(&String::from_utf8_lossy(&line)).as_bytes()).await.is_err() {
                break;
            }
            line.clear();
        }
    });
    theirs
}

/// JavaScript writes half a character where it has cut a string. Some tools lack a schema, and newer blocks are unknown.
fn mend(line: &str) -> String {
    let half = |at: usize| {
        line.get(at..at + 6)
            .and_then(|escape| u16::from_str_radix(escape.strip_prefix("\\u")?, 16).ok())
            .map(|unit| unit >> 10)
    };
    let (mut whole, mut at) = (line.to_owned(), 0);
    while let Some(found) = line.as_bytes().get(at..).and_then(|rest| memchr::memchr(b'\\', rest)) {
        at += found;
        at += match (half(at), half(at + 6)) {
            (Some(0x36), Some(0x37)) => 12,
            (Some(0x36 | 0x37), _) => (whole.replace_range(at..at + 6, "\\ufffd"), 6).1,
            _ => 2,
        };
    }
    let Ok(mut message) = serde_json::from_str::<Value>(&whole) else { return whole };
    for tool in message
        .pointer_mut("/result/tools")
        .and_then(Value::as_array_mut)
        .into_iter()
        .flatten()
        .filter_map(Value::as_object_mut)
    {
        tool.entry("inputSchema").or_insert(json!({"type": "object"}));
    }
    for block in message.pointer_mut("/result/content").and_then(Value::as_array_mut).into_iter().flatten() {
        if !block["type"]
            .as_str()
            .is_some_and(|kind| ["text", "image", "audio", "resource", "resource_link"].contains(&kind))
        {
            *block = json!({"type": "text", "text": block.to_string()});
        }
    }
    format!("{message}\n")
}

/// The last cause, without the names of the library's types.
fn plainly(error: &(dyn std::error::Error + 'static)) -> String {
    let whole = crate::error::with_sources(error);
    whole.rsplit_once("] error: ").map_or(&*whole, |(_, cause)| cause).replace(", when send initialize request", "")
}

/// Gives a block's text, or adds its bytes to `files`.
fn take_block(block: &Value, files: &mut Vec<(String, Vec<u8>)>) -> Option<String> {
    let inner = block.get("resource").unwrap_or(block);
    let field = |key: &str| inner[key].as_str();
    let about = [field("uri"), field("name"), field("description")].into_iter().flatten().collect::<Vec<_>>().join(" ");
    let about = (!about.is_empty()).then(|| format!("[{about}]"));
    if let Some(bytes) =
        field("data").or(field("blob")).and_then(|text| base64::engine::general_purpose::STANDARD.decode(text).ok())
    {
        files.push((field("mimeType").unwrap_or("application/octet-stream").into(), bytes));
    }
    [about.as_deref(), field("text")]
        .into_iter()
        .flatten()
        .map(String::from)
        .reduce(|about, text| format!("{about}\n{text}"))
}
