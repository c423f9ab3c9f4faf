//! Collects a command's output in bounded memory.

use std::io;
use std::os::fd::OwnedFd;

use tokio::net::unix::pipe::Receiver;

const HEAD: usize = 8 << 20;
const TAIL: usize = 64 << 10;
/// What a pipe can hold at most, and so the most that a finished command can have left in it.
const PIPE_CAPACITY: usize = 1 << 20;

/// The start and the end of an output.
#[derive(Default)]
pub struct Capture {
    head: Vec<u8>,
    tail: Vec<u8>,
    /// The number of bytes between the two that were not kept.
    pub lost: u64,
}

pub(super) fn pipe() -> io::Result<(Receiver, OwnedFd)> {
    let (read, write) = io::pipe()?;
    rustix::io::ioctl_fionbio(&read, true)?;
    Ok((Receiver::from_owned_fd_unchecked(read.into())?, write.into()))
}

impl Capture {
    pub const LIMIT: usize = HEAD;

    fn push(&mut self, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min(HEAD - self.head.len()));
        self.head.extend(first);
        self.tail.extend(rest);
        if self.tail.len() > 4 * TAIL {
            self.lost += self.tail.drain(..self.tail.len() - TAIL).len() as u64;
        }
    }

    /// Reads until every writer has gone.
    pub(super) async fn follow(&mut self, pipe: Option<&Receiver>) {
        if let Some(pipe) = pipe {
            read_all(pipe, |bytes| self.push(bytes)).await;
        }
    }

    /// Takes what is in the pipe now. A background process that still holds it may go on writing, unheard.
    pub(super) fn close(mut self, pipe: Option<Receiver>) -> Self {
        let Some(pipe) = pipe else { return self };
        let mut buffer = [0; 16 << 10];
        for _ in 0..PIPE_CAPACITY / buffer.len() {
            match rustix::io::read(&pipe, &mut buffer) {
                Ok(0) => return self,
                Ok(length) => self.push(&buffer[..length]),
                Err(_) => break,
            }
        }
        tokio::spawn(async move { read_all(&pipe, |_| {}).await });
        self
    }

    pub fn into_bytes(mut self) -> Vec<u8> {
        if self.lost > 0 {
            self.head.extend(format!("\n[... {} bytes were not kept ...]\n", self.lost).bytes());
        }
        self.head.extend(self.tail);
        self.head
    }
}

async fn read_all(pipe: &Receiver, mut take: impl FnMut(&[u8])) {
    let mut buffer = Vec::with_capacity(64 << 10);
    while pipe.readable().await.is_ok() {
        buffer.clear();
        match pipe.try_read_buf(&mut buffer) {
            Ok(1..) => take(&buffer),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            _ => return,
        }
        // A flood is always readable, and must not starve the timeout or a stop.
        tokio::task::coop::consume_budget().await;
    }
}
