//! The Linux sandbox, at two levels: namespaces where the system allows them, else Landlock alone.

mod channel;
mod client;
mod door;
mod guard;
mod holder;
mod landlock;
mod mounts;
mod processes;
mod seccomp;
mod supervisor;
mod sweep;
mod warden;

use std::io;

pub use client::Client;
pub use warden::warden_main;

/// Says what was being done when a system call failed.
fn doing<E: Into<io::Error>>(what: impl std::fmt::Display) -> impl FnOnce(E) -> io::Error {
    move |error| io::Error::other(format!("{what}: {}", error.into()))
}

/// Turns the result of a raw system call into a `Result`.
fn checked(result: impl Into<i64>) -> io::Result<i64> {
    Some(result.into()).filter(|result| *result >= 0).ok_or_else(io::Error::last_os_error)
}
