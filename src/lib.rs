//! eva runs LLM agents when nobody is watching. Each group of modules depends only on those below it.

#![cfg_attr(not(linux_sandbox), allow(dead_code, reason = "some parts serve only the sandbox"))]

pub mod cli;

mod care;
mod report;

mod evolve;

mod harness;

mod reflect;

mod agent;

mod tools;

mod adapter;
mod cluster;

mod script;

mod memory;

mod convert;
mod model;

mod task;

mod gate;

pub mod journal;
mod sandbox;
mod store;

pub mod home;

mod error;
mod folder;
#[cfg(test)]
mod fuzz;
mod pattern;
mod text;
mod units;
mod walk;
