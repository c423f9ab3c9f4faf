//! The one route out of a sandbox: an HTTP proxy, and relays to the listed ports of this machine.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use http_body_util::Either;
use hyper::body::Incoming;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::{Deserialize, Serialize};
use tokio::net::TcpStream;
use tokio::sync::{Mutex, mpsc};

use super::{Chain, Gate, Refusal};
use crate::error::Result;
use crate::sandbox::{PROXY_PORT, Visitor};

const MOST_CONNECTIONS: usize = 256;
const TIME_TO_CONNECT: Duration = Duration::from_secs(20);
/// These are about the way to the proxy, and not meant for the server.
const HOP_HEADERS: [&str; 5] = ["connection", "proxy-connection", "proxy-authorization", "keep-alive", "upgrade"];

/// Where a sandbox has asked to go.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Destination {
    pub host: String,
    pub port: u16,
    /// Whose sandbox it is, unless the task's own.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub adapter: Option<String>,
}

/// A sandbox as the proxy knows it.
pub(super) struct Client {
    pub chain: Chain,
    pub adapter: Option<String>,
    pub trouble: Rc<Trouble>,
}

/// What has gone wrong since anybody asked.
#[derive(Default)]
pub(super) struct Trouble {
    /// As a policy would list them.
    pub denied: RefCell<Vec<String>>,
    /// The listed ports of this machine on which nothing listens.
    pub silent: RefCell<BTreeSet<u16>>,
}

/// A task's proxy serves its adapters too, each under its own rules.
pub(super) struct Proxy {
    pub entrance: mpsc::Sender<(Rc<Client>, Visitor)>,
    arrivals: Mutex<mpsc::Receiver<(Rc<Client>, Visitor)>>,
}

impl Default for Proxy {
    fn default() -> Self {
        let (entrance, arrivals) = mpsc::channel(16);
        Self { entrance, arrivals: arrivals.into() }
    }
}

/// Records a destination, and whether it is allowed. No connection is made unless this succeeds.
type Journal<'a> = &'a dyn Fn(Destination, bool) -> Result<()>;
type Refused = (StatusCode, String);

impl Gate {
    /// Connections wait unless this is being awaited.
    pub async fn serve_proxy(&self, journal: Journal<'_>) -> Infallible {
        let (mut arrivals, mut open) = (self.proxy.arrivals.lock().await, FuturesUnordered::new());
        loop {
            tokio::select! {
                Some((client, visitor)) = arrivals.recv(), if open.len() < MOST_CONNECTIONS => {
                    open.push(Box::pin(async move { client.serve(visitor, journal).await }));
                }
                Some(()) = open.next() => {}
            }
        }
    }
}

impl Client {
    async fn serve(&self, Visitor { port, mut stream }: Visitor, journal: Journal<'_>) {
        let _ = stream.set_nodelay(true);
        if port != PROXY_PORT {
            let mut addresses = vec![SocketAddr::from((Ipv4Addr::LOCALHOST, port)), (Ipv6Addr::LOCALHOST, port).into()];
            addresses.retain(|address| self.chain.allows_address(address.ip(), port));
            match self.connect("127.0.0.1", port, Ok(Ok(addresses)), journal).await {
                Ok(mut server) => drop(tokio::io::copy_bidirectional(&mut stream, &mut server).await),
                // The command's connection has been accepted by now, and a reset is the nearest to a refusal.
                Err(_) => {
                    self.trouble.silent.borrow_mut().insert(port);
                    let _ = rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO));
                }
            }
            return;
        }
        let tunnel = std::cell::Cell::new(None);
        let service = hyper::service::service_fn(async |mut request: Request<Incoming>| {
            let answer = match self.reach(&request, journal).await {
                Ok(server) if request.method() == Method::CONNECT => {
                    tunnel.set(Some((hyper::upgrade::on(&mut request), server)));
                    Ok(Response::new(Either::Right(String::new())))
                }
                Ok(server) => {
                    forward(request, server).await.map_err(|error| (StatusCode::BAD_GATEWAY, error.to_string()))
                }
                Err(refused) => Err(refused),
            };
            Ok::<_, Infallible>(answer.unwrap_or_else(|(status, reason)| {
                let mut refusal = Response::new(Either::Right(format!("eva's proxy: {reason}\n")));
                *refusal.status_mut() = status;
                refusal
            }))
        });
        let mut server = hyper::server::conn::http1::Builder::new();
        // An idle connection must not keep its place for ever.
        server.half_close(true).timer(hyper_util::rt::TokioTimer::new()).header_read_timeout(TIME_TO_CONNECT);
        let _ = server.preserve_header_case(true).serve_connection(TokioIo::new(stream), service).with_upgrades().await;
        if let Some((upgrade, mut server)) = tunnel.take()
            && let Ok(stream) = upgrade.await
        {
            let _ =
                tokio::io::copy_bidirectional_with_sizes(&mut TokioIo::new(stream), &mut server, 64 << 10, 64 << 10)
                    .await;
        }
    }

    /// Each request is judged by itself, as the next on the same connection may name another host.
    async fn reach(&self, request: &Request<Incoming>, journal: Journal<'_>) -> Result<TcpStream, Refused> {
        let whole = if request.method() == Method::CONNECT {
            format!("https://{}", request.uri())
        } else {
            request.uri().to_string()
        };
        let url =
            url::Url::parse(&whole).ok().filter(|url| url.scheme() == "http" || request.method() == Method::CONNECT);
        let place = url.as_ref().and_then(|url| Some((url, url.host_str()?, url.port_or_known_default()?)));
        let (url, host, port) =
            place.ok_or((StatusCode::BAD_REQUEST, "it takes CONNECT, or a whole http address".into()))?;
        self.connect(host, port, self.chain.addresses(url).await, journal).await
    }

    async fn connect(
        &self,
        host: &str,
        port: u16,
        addresses: Result<std::io::Result<Vec<SocketAddr>>, Refusal>,
        journal: Journal<'_>,
    ) -> Result<TcpStream, Refused> {
        let failed = |error: &dyn std::fmt::Display| (StatusCode::BAD_GATEWAY, format!("{host}:{port}: {error}"));
        journal(Destination { host: host.into(), port, adapter: self.adapter.clone() }, addresses.is_ok())
            .map_err(|error| failed(&error))?;
        let addresses = addresses.map_err(|refusal| {
            let entry = if matches!(port, 80 | 443) { host.into() } else { format!("{host}:{port}") };
            let mut denied = self.trouble.denied.borrow_mut();
            if !denied.contains(&entry) && denied.len() < 10 {
                denied.push(entry);
            }
            (
                StatusCode::FORBIDDEN,
                format!("denied: {}", if let Refusal::Denied(reason) = refusal { reason } else { host.into() }),
            )
        })?;
        let connect = async { TcpStream::connect(&addresses?[..]).await };
        let server = tokio::time::timeout(TIME_TO_CONNECT, connect).await.map_err(|error| failed(&error))?;
        server.inspect(|server| drop(server.set_nodelay(true))).map_err(|error| failed(&error))
    }
}

async fn forward(
    mut request: Request<Incoming>,
    server: TcpStream,
) -> hyper::Result<Response<Either<Incoming, String>>> {
    // A server that hosts many names must be asked for the one that was allowed.
    let host = request.uri().authority().and_then(|authority| authority.as_str().rsplit('@').next()?.parse().ok());
    request.headers_mut().extend(host.map(|host| (hyper::header::HOST, host)));
    *request.uri_mut() = request.uri().path_and_query().cloned().map(Into::into).unwrap_or_default();
    HOP_HEADERS.iter().for_each(|name| drop(request.headers_mut().remove(*name)));
    let mut client = hyper::client::conn::http1::Builder::new();
    let (mut sender, connection) = client.preserve_header_case(true).handshake(TokioIo::new(server)).await?;
    tokio::spawn(connection);
    let mut response = sender.send_request(request).await?;
    HOP_HEADERS.iter().for_each(|name| drop(response.headers_mut().remove(*name)));
    Ok(response.map(Either::Left))
}
