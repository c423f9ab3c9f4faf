//! Scenario packs: runs of the real runtime, with the model's replies and the outside world taken from a file.
//!
//! A pack is [set up](scratch) in a scratch folder, and one process there [plays](play) it and [judges](judge) it.

mod judge;
mod mask;
pub mod pack;
pub mod play;
pub mod record;
pub mod scratch;
mod timeline;
