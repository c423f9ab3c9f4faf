//! The real binary, from outside.
#![allow(clippy::unwrap_used)]

#[path = "../support/mod.rs"]
mod support;

mod adapters;
mod budget;
mod care;
mod changes;
mod children;
mod cluster;
mod context;
mod crash;
mod evolve;
mod examples;
mod formats;
mod harness;
mod journal;
mod knowledge;
mod lua;
mod map;
mod memory;
mod model;
mod network;
mod people;
mod policy;
mod reflect;
mod review;
mod sandbox;
mod schedule;
mod serve;
mod skills;
mod steering;
mod task;
mod terminal;
mod tools;
mod verify;
mod watch;
