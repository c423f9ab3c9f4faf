//! eva runs LLM agents when nobody is watching. Each group of modules depends only on those below it.

pub mod cli;

pub mod care;
pub mod report;

pub mod evolve;

pub mod harness;

pub mod reflect;

pub mod agent;

pub mod adapter;
pub mod script;
pub mod tools;

pub mod cluster;

pub mod memory;

pub mod convert;
pub mod model;

pub mod task;

pub mod gate;

pub mod journal;
pub mod sandbox;
pub mod store;

pub mod home;

pub mod error;
pub mod folder;
#[cfg(test)]
mod fuzz;
pub mod pattern;
pub mod text;
pub mod units;
pub mod walk;
