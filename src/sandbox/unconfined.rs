//! Commands with no sandbox, for a home whose policy turns it off by name.

use std::io;
use std::os::fd::OwnedFd;
use std::process::Stdio;

use rustix::process::{Pid, Signal, kill_process_group};

use super::{Command, Finished, Plan, timed_out};

pub struct Runner(Box<Plan>);

/// With nothing to hold them, processes are ended with their command.
struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        self.0.map(|group| kill_process_group(group, Signal::KILL));
    }
}

impl Runner {
    pub fn new(plan: Plan) -> Self {
        Self(Box::new(plan))
    }

    pub async fn execute(&self, command: &Command, outputs: Vec<OwnedFd>) -> io::Result<Finished> {
        let (program, arguments) = command.argv.split_first().ok_or(io::ErrorKind::InvalidInput)?;
        let mut process = tokio::process::Command::new(program);
        process
            .args(arguments)
            .env_clear()
            .envs(&self.0.env)
            .envs(command.env.clone())
            .current_dir(&self.0.workspace)
            .process_group(0);
        let mut streams = outputs.into_iter();
        let [stdout, stderr, stdin] = [(); 3].map(|()| streams.next().map_or(Stdio::null(), Stdio::from));
        let mut child = process.stdin(stdin).stdout(stdout).stderr(stderr).spawn()?;
        drop(process);
        let _group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
        Ok(match tokio::time::timeout(command.timeout, child.wait()).await {
            Ok(status) => Finished { status: Some(status?), ..Finished::default() },
            Err(_) => Finished { notes: vec![timed_out(command)], ..Finished::default() },
        })
    }
}
