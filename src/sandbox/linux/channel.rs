//! Messages between the agent, the warden and the holder: one JSON value a packet, with descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Comes with the descriptors for standard output and standard error, and maybe standard input.
    Run(Vec<String>, Vec<(String, String)>),
    Kill,
    /// Takes the protected paths as they are now, if nothing is running.
    Accept,
}

#[derive(Serialize, Deserialize)]
pub enum Report {
    Ready,
    /// The sandbox could not be built, or the command could not be started.
    Failed(String),
    Exited {
        status: i32,
        background: bool,
        notes: Vec<String>,
    },
    /// The sandbox is about to end, for this reason.
    Aborted(String),
    /// The warden's last word: what it put back.
    Ended(Vec<String>),
}

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(net::AddressFamily::UNIX, net::SocketType::SEQPACKET, net::SocketFlags::CLOEXEC, None)?)
}

pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(fds));
    let bytes = serde_json::to_vec(message)?;
    net::sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, net::SendFlags::NOSIGNAL)?;
    Ok(())
}

/// `None` when the other side has closed.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
    let (_, length) =
        rustix::io::retry_on_intr(|| net::recv(&socket, &mut [0; 0], RecvFlags::PEEK | RecvFlags::TRUNC))?;
    if length == 0 {
        return Ok(None);
    }
    let (mut bytes, mut space) = (vec![0; length], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(3))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(&socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let fds = control.drain().flat_map(|message| match message {
        RecvAncillaryMessage::ScmRights(fds) => fds.collect(),
        _ => Vec::new(),
    });
    Ok(Some((serde_json::from_slice(&bytes)?, fds.collect())))
}
