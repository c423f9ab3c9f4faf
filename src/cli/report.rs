//! `eva report`.

use std::path::PathBuf;

use super::output::{self, Format};
use crate::error::Result;
use crate::home::Home;
use crate::report::{self, Tree};
use crate::task::index;

#[derive(clap::Args)]
pub struct Arguments {
    /// A task's directory or id
    task: PathBuf,
    /// The HTML file to write
    #[arg(long, value_name = "FILE", required_unless_present = "json")]
    out: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

pub fn run(home: &Home, Arguments { task, out, format }: Arguments) -> Result<u8> {
    let mut tree = Tree::read(home, &index::find(home, &task)?)?;
    output::print(tree.members.iter().filter(|_| format.json).map(|member| serde_json::json!(member)))?;
    if let Some(file) = out {
        crate::folder::write_named(&file, &report::render(home, &mut tree)?)?;
    }
    Ok(0)
}
