//! The real binary, from outside.
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod budget;
mod children;
mod context;
mod crash;
mod examples;
mod journal;
mod lua;
mod map;
mod model;
mod people;
mod policy;
mod reflect;
mod sandbox;
mod schedule;
mod steering;
mod task;
mod tools;
mod verify;
mod watch;
