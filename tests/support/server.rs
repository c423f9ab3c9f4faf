//! A scripted model server on loopback. Like a provider, it refuses a conversation that is not well formed.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::wire;

#[derive(Clone, Default)]
pub struct Reply {
    pub text: String,
    /// Each call's tool, and its arguments as text.
    pub calls: Vec<(String, String)>,
    pub reasoning: String,
    /// The input tokens to report, and how many of them were cached. The default is a quarter of the bytes.
    pub tokens: Option<(u64, u64)>,
    pub at_output_limit: bool,
}

pub fn say(text: &str) -> Reply {
    Reply { text: text.into(), ..Reply::default() }
}

pub fn call(tool: &str, arguments: Value) -> Reply {
    Reply { calls: vec![(tool.into(), arguments.to_string())], ..Reply::default() }
}

pub fn shell(command: &str) -> Reply {
    call("shell", json!({"command": command}))
}

#[derive(Clone)]
pub enum Answer {
    Whole(Reply),
    /// The stream lacks its last events, and then the connection closes or stays silent.
    Cut(Reply),
    Stalled(Reply),
    Events(Vec<Value>),
    /// A status, header lines and a body.
    Http(u16, String, Vec<u8>),
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Self {
        Self::Whole(reply)
    }
}

impl Answer {
    pub fn error(status: u16, message: &str) -> Self {
        Self::Http(status, String::new(), json!({"error": {"message": message}}).to_string().into())
    }

    pub fn json(body: Value) -> Self {
        Self::Http(200, String::new(), body.to_string().into())
    }

    pub fn rate_limit(wait: &str) -> Self {
        Self::Http(429, format!("retry-after: {wait}\r\n"), b"slow down".into())
    }
}

#[derive(Clone)]
pub struct Request {
    /// Counts from 0.
    pub number: usize,
    pub received: Instant,
    pub path: String,
    pub headers: String,
    pub raw: String,
    /// The conversation as kind (`system`, `user`, `assistant`, `call` or `result`), id and text.
    pub items: Vec<(&'static str, String, String)>,
    pub tools: Vec<String>,
}

impl Request {
    pub fn body(&self) -> Value {
        serde_json::from_str(&self.raw).unwrap()
    }

    pub fn texts(&self, kind: &str) -> Vec<String> {
        self.items.iter().filter(|item| item.0 == kind).map(|item| item.2.clone()).collect()
    }

    pub fn results(&self) -> Vec<String> {
        self.texts("result")
    }

    pub fn user(&self) -> String {
        self.texts("user").join("\n")
    }

    fn objection(&self) -> Option<String> {
        let mut open = Vec::new();
        for (kind, id, text) in &self.items {
            match *kind {
                "call" if id.is_empty() || open.contains(&id) => return Some(format!("bad call id {id:?}")),
                "call" if !serde_json::from_str::<Value>(text).is_ok_and(|value| value.is_object()) => {
                    return Some("bad arguments".into());
                }
                "call" => open.push(id),
                "result" if open.first() == Some(&id) => drop(open.remove(0)),
                "result" => return Some(format!("the result {id} follows no call")),
                "user" if !open.is_empty() => break,
                _ if text.trim().is_empty() => return Some("an empty text".into()),
                _ => {}
            }
        }
        let ends_well = self.items.last().is_none_or(|item| item.0 != "assistant");
        (!open.is_empty() || !ends_well).then(|| "a call has no result, or the assistant has the last word".into())
    }
}

#[derive(Default)]
struct Shared {
    requests: Mutex<Vec<Arc<Request>>>,
    objections: Mutex<Vec<String>>,
    count: AtomicUsize,
    forgetful: AtomicBool,
    closed: AtomicBool,
}

pub struct Model {
    pub url: String,
    shared: Arc<Shared>,
}

impl Model {
    pub fn start(script: impl Fn(&Request) -> Answer + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        rustix::net::listen(&listener, 4096).unwrap();
        let model = Self { url: format!("http://{}", listener.local_addr().unwrap()), shared: Arc::default() };
        let (shared, script) = (model.shared.clone(), Arc::new(script));
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| !shared.closed.load(Ordering::SeqCst)) {
                let (shared, script) = (shared.clone(), script.clone());
                std::thread::spawn(move || serve(&stream, &shared, &*script));
            }
        });
        model
    }

    /// Keeps no requests, for runs that make very many.
    pub fn forgetful(self) -> Self {
        self.shared.forgetful.store(true, Ordering::SeqCst);
        self
    }

    pub fn address(&self) -> &str {
        self.url.trim_start_matches("http://")
    }

    pub fn count(&self) -> usize {
        self.shared.count.load(Ordering::SeqCst)
    }

    pub fn requests(&self) -> Vec<Arc<Request>> {
        self.shared.requests.lock().unwrap().clone()
    }

    pub fn last(&self) -> Arc<Request> {
        self.requests().pop().unwrap()
    }
}

/// No test may end with a request that a provider would have refused.
impl Drop for Model {
    fn drop(&mut self) {
        self.shared.closed.store(true, Ordering::SeqCst);
        let _ = TcpStream::connect(self.address());
        assert!(
            std::thread::panicking() || self.shared.objections.lock().unwrap().is_empty(),
            "{:?}",
            self.shared.objections
        );
    }
}

fn serve(mut stream: &TcpStream, shared: &Shared, script: &dyn Fn(&Request) -> Answer) -> Option<()> {
    stream.set_nodelay(true).ok()?;
    let mut reader = BufReader::new(stream);
    loop {
        let mut headers = String::new();
        while !headers.ends_with("\r\n\r\n") {
            reader.read_line(&mut headers).ok().filter(|length| *length > 0)?;
        }
        let received = Instant::now();
        let length = headers.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok()).unwrap_or(0);
        let mut raw = vec![0; length];
        reader.read_exact(&mut raw).ok()?;
        let (path, raw) = (headers.split(' ').nth(1)?.to_owned(), String::from_utf8(raw).unwrap());
        let (items, tools) = wire::read(&serde_json::from_str(&raw).unwrap_or_default());
        let request = {
            let mut requests = shared.requests.lock().unwrap();
            let request = Arc::new(Request {
                number: shared.count.fetch_add(1, Ordering::SeqCst),
                received,
                path,
                headers,
                raw,
                items,
                tools,
            });
            requests.extend(Some(request.clone()).filter(|_| !shared.forgetful.load(Ordering::SeqCst)));
            request
        };
        let objection =
            request.objection().inspect(|objection| shared.objections.lock().unwrap().push(objection.clone()));
        let answer = objection.map_or_else(|| script(&request), |objection| Answer::error(400, &objection));
        let sse = |events: &[Value]| {
            events
                .iter()
                .map(|event| format!("data: {}\n\n", event.as_str().map_or(event.to_string(), Into::into)))
                .collect::<String>()
        };
        let streamed = "content-type: text/event-stream\r\n";
        let (status, lines, body, missing) = match &answer {
            Answer::Whole(reply) => (200, streamed, sse(&wire::events(&request, reply)).into_bytes(), 0),
            Answer::Cut(reply) | Answer::Stalled(reply) => {
                (200, streamed, sse(wire::events(&request, reply).split_last_chunk::<2>()?.0).into(), 1)
            }
            Answer::Events(events) => (200, streamed, sse(events).into(), 0),
            Answer::Http(status, lines, body) => (*status, &**lines, body.clone(), 0),
        };
        let head = format!("HTTP/1.1 {status} X\r\n{lines}content-length: {}\r\n\r\n", body.len() + missing);
        stream.write_all(&[head.as_bytes(), &body].concat()).ok()?;
        match answer {
            Answer::Cut(_) => return None,
            Answer::Stalled(_) => stream.set_read_timeout(Some(Duration::from_secs(60))).ok()?,
            _ => {}
        }
    }
}
