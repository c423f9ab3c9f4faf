//! Runs Luau's type checker: `luau-check DEFINITIONS FILE...`.
//!
//! It is a crate of its own because it links a second copy of Luau.

use std::error::Error;
use std::fs::read_to_string;
use std::process::ExitCode;

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let mut files = std::env::args().skip(1);
    let mut checker = luau_analyze::Checker::new()?;
    checker.add_definitions(&read_to_string(files.next().ok_or("no definitions")?)?)?;
    let mut code = ExitCode::SUCCESS;
    for file in files {
        let mut problems = checker.check(&read_to_string(&file)?)?.diagnostics;
        // eva is the one that calls these.
        for name in ["run", "check", "on_done", "on_dead"] {
            problems.retain(|problem| !problem.message.starts_with(&format!("Function '{name}' is never used")));
        }
        // These are declared so that a trigger sets them.
        for name in ["INTERVAL", "SETTLE", "WATCH", "TAIL", "TOPICS", "ONCE", "PRIORITY", "WORKSPACE", "POLICY"] {
            problems.retain(|problem| !problem.message.starts_with(&format!("Built-in global '{name}' is over")));
        }
        for problem in problems {
            println!("{file}:{}: {}", problem.line + 1, problem.message);
            code = ExitCode::FAILURE;
        }
    }
    Ok(code)
}
