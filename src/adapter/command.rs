//! An adapter's processes: a command for each call, or a server that lives on.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;

use super::{Adapter, Failure, Reply, Retry};
use crate::gate::{Permit, Refusal, Run, Use};
use crate::sandbox::{Capture, Command};
use crate::text;

const KEPT_BYTES: usize = 2000;
/// `EX_TEMPFAIL` of sysexits.h.
const PASSING_FAULT: i32 = 75;

/// The end of what its processes have written to standard error. It is there even when they hang.
#[derive(Default)]
pub struct LastWords(Rc<RefCell<Vec<u8>>>, RefCell<Option<Rc<pipe::Receiver>>>);

impl LastWords {
    fn listen(&self) -> io::Result<OwnedFd> {
        let (theirs, ours) = pipe::pipe()?;
        let (ours, kept) = (Rc::new(ours), self.0.clone());
        self.0.take();
        self.1.replace(Some(ours.clone()));
        tokio::task::spawn_local(async move {
            while ours.readable().await.is_ok() && keep(&kept, |buffer| ours.try_read(buffer)) {
                tokio::task::coop::consume_budget().await;
            }
        });
        theirs.into_blocking_fd()
    }

    pub fn take(&self, secrets: &crate::home::secrets::Secrets) -> Option<String> {
        self.1.borrow().iter().for_each(|pipe| _ = keep(&self.0, |buffer| Ok(rustix::io::read(&**pipe, buffer)?)));
        // Masking comes before the cut, which could otherwise leave most of a key behind.
        let words = secrets.mask(String::from_utf8_lossy(&self.0.take()).into_owned());
        Some(text::tail(words.trim(), KEPT_BYTES).to_owned()).filter(|words| !words.is_empty())
    }
}

/// Says whether more may come.
fn keep(kept: &RefCell<Vec<u8>>, read: impl FnOnce(&mut [u8]) -> io::Result<usize>) -> bool {
    let (mut kept, mut buffer) = (kept.borrow_mut(), vec![0; 64 << 10]);
    let read = read(&mut buffer);
    kept.extend(&buffer[..*read.as_ref().unwrap_or(&0)]);
    let excess = kept.len().saturating_sub(8 * KEPT_BYTES);
    kept.drain(..excess);
    read.map_or_else(|error| error.kind() == io::ErrorKind::WouldBlock, |length| length > 0)
}

/// Has the adapter's sandbox ready, and gives the command with the ends of its standard input and output.
async fn prepare(
    adapter: &Adapter,
    permit: &Permit<Use>,
    argv: &[String],
    key: Option<&str>,
) -> Result<(Permit<Run>, pipe::Sender, pipe::Receiver), Failure> {
    adapter.gate.prepare_sandbox().await.map_err(|refusal| match refusal {
        Refusal::Denied(reason) => Failure::futile(format!("denied: {reason}")),
        Refusal::Fault(error) => Failure::futile(error),
        Refusal::Ask => Failure::futile("denied"),
    })?;
    let make = || {
        let ((input, stdin), (stdout, output)) = (pipe::pipe()?, pipe::pipe()?);
        let streams = Some([stdin.into_blocking_fd()?, stdout.into_blocking_fd()?, adapter.last_words.listen()?]);
        let env = key.map(|key| ("EVA_IDEMPOTENCY_KEY".into(), key.into())).into_iter().collect();
        let command = Command { streams, env, ..Command::new(argv.into(), Duration::MAX) };
        io::Result::Ok((permit.run(command), input, output))
    };
    make().map_err(|error| Failure::new(Retry::Worthwhile, error))
}

/// The arguments go in as JSON, and standard output is the answer.
pub async fn run(
    adapter: &Adapter,
    permit: &Permit<Use>,
    argv: &[String],
    arguments: &Value,
    key: &str,
) -> Result<Reply, Failure> {
    let (command, mut input, mut output) = prepare(adapter, permit, argv, Some(key)).await?;
    let mut answer = Vec::new();
    let talk = async {
        let write = async move { input.write_all(format!("{arguments}\n").as_bytes()).await };
        let read = async {
            while answer.len() <= Capture::LIMIT && output.read_buf(&mut answer).await.is_ok_and(|length| length > 0) {}
            if answer.len() > Capture::LIMIT { Err(()) } else { Ok(()) }
        };
        if tokio::try_join!(async { Ok(write.await) }, read).is_ok() {
            std::future::pending().await
        }
    };
    let finished = tokio::select! {
        finished = adapter.gate.run(command) => finished.map_err(|error| Failure::futile(format!("it did not start: {error}")))?,
        () = talk => return Err(Failure::new(Retry::Risky, format!("its output is over {}", bytesize::ByteSize(Capture::LIMIT as u64)))),
    };
    // A process that it has left behind may hold the pipe open.
    let mut buffer = vec![0; 1 << 20];
    let length = rustix::io::read(&output, &mut buffer[..]).unwrap_or(0);
    answer.extend(&buffer[..length]);
    let answer = String::from_utf8_lossy(&answer);
    let retry = match finished.status.map(|status| status.code()) {
        Some(Some(0)) => return Ok(answer.into_owned().into()),
        Some(Some(PASSING_FAULT)) => Retry::Worthwhile,
        Some(Some(_)) => Retry::Futile,
        _ => Retry::Risky,
    };
    Err(Failure::new(
        retry,
        format!("{}\n{}", finished.ending().join("; "), text::tail(adapter.secrets.mask(answer).trim(), KEPT_BYTES))
            .trim_end(),
    ))
}

/// A server's first process. Dropping this frees the sandbox to be ended.
pub struct Server(tokio::task::JoinHandle<()>, tokio::sync::watch::Receiver<Option<String>>);

impl Server {
    pub fn has_failed(&self) -> bool {
        self.1.borrow().as_ref().is_some_and(|ending| !ending.is_empty())
    }

    /// How it failed, which its pipes do not show while a child of its holds them. A wrapper may end well and leave the server running.
    pub async fn failure(&self) -> String {
        match self.ending().await {
            ending if ending.is_empty() => std::future::pending().await,
            ending => ending,
        }
    }

    pub async fn ending(&self) -> String {
        self.1.clone().wait_for(Option::is_some).await.ok().and_then(|ending| ending.clone()).unwrap_or_default()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub async fn serve(adapter: &Adapter, permit: &Permit<Use>) -> Result<(Server, pipe::Receiver, pipe::Sender), Failure> {
    let ((command, input, output), gate) =
        (prepare(adapter, permit, &adapter.manifest.command, None).await?, adapter.gate.clone());
    let (tell, ending) = tokio::sync::watch::channel(None);
    let run = async move {
        let finished = gate.run(command).await;
        tell.send_replace(Some(
            finished.map_or_else(|error| error.to_string(), |finished| finished.ending().join("; ")),
        ));
    };
    Ok((Server(tokio::task::spawn_local(run), ending), output, input))
}
