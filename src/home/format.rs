//! The version of all that a home stores.

use std::path::Path;

use crate::error::{At, Error, Result};
use crate::text;

pub const FORMAT: u32 = 2;
pub const FILE: &str = "format";

/// `None` for a home that has stored nothing yet. One of format 1 has no file that says so.
pub fn read(home: &Path) -> Result<Option<u32>> {
    let file = home.join(FILE);
    let stated = text::read_optional(&file).at(&file)?.filter(|text| !text.trim().is_empty());
    match stated.map(|text| text.trim().parse()).transpose().input_at(&file)? {
        Some(format) => check(format, home).map(|()| Some(format)),
        None => Ok(home.join("journal/home.jsonl").exists().then_some(1)),
    }
}

pub fn check(format: u32, place: &Path) -> Result<()> {
    let cause = format!("{} has format {format}, from a newer eva; this one reads up to {FORMAT}", place.display());
    if format > FORMAT { Err(Error::usage(cause).hint("use the newer eva; nothing was changed")) } else { Ok(()) }
}

pub fn write(home: &Path, format: u32) -> Result<std::fs::File> {
    crate::folder::save(&home.join(FILE), format!("{format}\n").as_bytes())
}
