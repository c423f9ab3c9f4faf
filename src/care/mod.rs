//! Care of the home as a whole.

pub mod backup;
pub mod doctor;
pub mod gc;
pub mod migrate;
pub mod restore;
pub mod upgrade;
