//! What agents can look up: skills, facts, documents and past tasks, all through one search.

pub mod index;
pub mod skills;
pub mod words;
