//! The flags that every way of starting a task takes.

use std::path::{Path, PathBuf};

use clap::Args;

use crate::error::{At, Result};
use crate::folder::absolute;
use crate::gate::{Budget, Dollars};
use crate::task::settings::Launch;
use crate::text;
use crate::units::Span;

#[derive(Args)]
pub struct TaskFlags {
    /// Where tools work [default: the current directory]
    #[arg(long, value_name = "DIR")]
    workspace: Option<PathBuf>,
    /// default, read-only, no-tools, a policy in the home, or a file
    #[arg(long, value_name = "NAME|FILE")]
    policy: Option<String>,
    /// A Lua agent, in place of the model's loop
    #[arg(long, value_name = "NAME|FILE")]
    agent: Option<String>,
    #[command(flatten)]
    limits: LimitFlags,
    /// A command that must succeed before the task is done; can be repeated
    #[arg(long, value_name = "COMMAND", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    done_when: Vec<String>,
    /// A JSON Schema that the answer must fit
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    /// After a round, stay this long for a reply or an approval
    #[arg(long, value_name = "DURATION", default_value = "0")]
    pub wait: Span,
    /// Return once the task is accepted
    #[arg(long)]
    background: bool,
    /// Start a new task, even if the directory has one
    #[arg(long)]
    again: bool,
    /// Add raw tool results to output.txt
    #[arg(long)]
    verbose: bool,
    /// Print the status and the result as one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct LimitFlags {
    /// The model to use
    #[arg(long, value_name = "PROVIDER/NAME")]
    model: Option<String>,
    /// Most replies of the model [default: 200]
    #[arg(long, value_name = "N")]
    max_steps: Option<u64>,
    /// Most tokens, in and out [default: 20000000]
    #[arg(long, value_name = "N")]
    max_tokens: Option<u64>,
    /// Most dollars; lifts the other defaults
    #[arg(long, value_name = "USD")]
    max_usd: Option<Dollars>,
    /// Most time at work, over all runs [default: 1h]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<Span>,
}

impl LimitFlags {
    pub fn launch(&self) -> Result<Launch> {
        let Self { max_steps: steps, timeout: time, max_tokens: tokens, max_usd: usd, .. } = *self;
        let (cwd, budget) = (crate::folder::here()?, Budget { steps, time, tokens, usd, ..Budget::default() });
        Ok(Launch { cwd, model: self.model.clone(), budget, ..Launch::default() })
    }
}

impl TaskFlags {
    pub fn launch(&self, dir: Option<&Path>, input: Option<String>) -> Result<Launch> {
        let absolute = |path: &Path| absolute(path).input_at(path);
        let schema = |file: &PathBuf| {
            let text =
                std::fs::File::open(file).and_then(|file| text::read(file, text::SETTINGS_LIMIT)).input_at(file)?;
            text::parse_json(&text).input_at(file)
        };
        Ok(Launch {
            dir: dir.map(absolute).transpose()?.unwrap_or_default(),
            input,
            workspace: self.workspace.as_deref().map(absolute).transpose()?,
            policy: self.policy.clone(),
            agent: self.agent.clone(),
            done_when: self.done_when.clone(),
            schema: self.schema.as_ref().map(schema).transpose()?,
            again: self.again,
            verbose: self.verbose,
            background: self.background,
            ..self.limits.launch()?
        })
    }
}
