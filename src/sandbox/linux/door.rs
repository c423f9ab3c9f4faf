//! Brings a sandbox's connections to the agent, which alone has a network.
//!
//! With namespaces, the holder listens on the private loopback and hands the listeners out. Without,
//! a command never gets a socket that could go anywhere: the warden answers `socket` with one end of
//! a finished connection, and on `connect` hands the other end out.

use std::collections::VecDeque;
use std::io;
use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, TcpStream};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};

use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::{channel, checked};
use crate::sandbox::{Greeter, PROXY_PORT, Plan, Visitor};

/// A socket that is made and never connected is forgotten after so many others.
const MOST_UNCONNECTED: usize = 256;

/// Comes with a descriptor.
#[derive(Serialize, Deserialize)]
enum Handed {
    Listener(u16),
    Connection(u16),
}

fn ports(plan: &Plan) -> impl Iterator<Item = u16> {
    [PROXY_PORT].into_iter().chain(plan.ports.iter().copied().filter(|port| *port != PROXY_PORT))
}

/// The holder's side.
pub fn listen(door: &OwnedFd, plan: &Plan) -> io::Result<()> {
    ports(plan).try_for_each(|port| {
        channel::send(door, &Handed::Listener(port), &[TcpListener::bind((Ipv4Addr::LOCALHOST, port))?.as_fd()])
    })
}

/// The agent's side. It returns when the sandbox has ended.
pub async fn receive(door: AsyncFd<OwnedFd>, greet: Greeter) {
    let mut listeners = tokio::task::JoinSet::new();
    while let Ok(Some((handed, mut fds))) = door.async_io(Interest::READABLE, |door| channel::receive(door)).await {
        let Some(fd) = fds.pop().filter(|fd| rustix::io::ioctl_fionbio(fd, true).is_ok()) else { continue };
        match handed {
            Handed::Connection(port) => {
                if let Ok(stream) = tokio::net::TcpStream::from_std(fd.into()) {
                    greet(Visitor { port, stream }).await;
                }
            }
            Handed::Listener(port) => {
                let (Ok(listener), greet) = (tokio::net::TcpListener::from_std(fd.into()), greet.clone()) else {
                    continue;
                };
                listeners.spawn_local(async move {
                    loop {
                        match listener.accept().await {
                            Ok((stream, _)) => greet(Visitor { port, stream }).await,
                            Err(_) => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
                        }
                    }
                });
            }
        }
    }
}

/// The warden's side.
pub struct Switchboard {
    door: OwnedFd,
    /// The far ends, each after the inode of the command's.
    unconnected: VecDeque<(u64, TcpStream)>,
}

impl Switchboard {
    pub fn new(door: OwnedFd) -> Self {
        Self { door, unconnected: VecDeque::new() }
    }

    /// What a command gets for a new TCP socket.
    pub fn socket(&mut self) -> io::Result<TcpStream> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let near = TcpStream::connect(listener.local_addr()?)?;
        // Were it ever disconnected, it would still reach no other machine. Without a capability this cannot be undone.
        // SAFETY: the name outlives the call, which only reads it.
        checked(unsafe {
            libc::setsockopt(near.as_raw_fd(), libc::SOL_SOCKET, libc::SO_BINDTODEVICE, c"lo".as_ptr().cast(), 2)
        })?;
        let far = loop {
            // Any process of this machine could have come first.
            match listener.accept()? {
                (far, from) if from == near.local_addr()? => break far,
                _ => {}
            }
        };
        self.unconnected.truncate(MOST_UNCONNECTED);
        self.unconnected.push_front((rustix::fs::fstat(&near)?.st_ino, far));
        Ok(near)
    }

    pub fn connect(&mut self, inode: u64, to: SocketAddrV4, plan: &Plan) -> io::Result<()> {
        let at = self.unconnected.iter().position(|(known, _)| *known == inode).ok_or(rustix::io::Errno::ISCONN)?;
        match *to.ip() {
            Ipv4Addr::LOCALHOST if ports(plan).any(|port| port == to.port()) => {
                let far = self.unconnected.remove(at).ok_or(rustix::io::Errno::ISCONN)?.1;
                channel::send(&self.door, &Handed::Connection(to.port()), &[far.as_fd()])
            }
            address if address.is_loopback() => Err(rustix::io::Errno::CONNREFUSED.into()),
            _ => Err(rustix::io::Errno::NETUNREACH.into()),
        }
    }
}
