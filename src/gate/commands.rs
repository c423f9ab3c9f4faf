//! The gate's sandbox: started for the first command, and replaced when it is spent.

use std::cell::{Cell, OnceCell};
use std::io;
use std::rc::Rc;

use tokio::sync::Mutex;

use super::{Gate, Permit, Refusal, Run};
use crate::folder::Folder;
use crate::sandbox::{Finished, Greeter, Level, Plan, Sandbox, notices, project, system};

#[derive(Default)]
pub(super) struct Commands {
    sandbox: Mutex<Option<(Sandbox, Rc<Plan>)>>,
    desk: OnceCell<Folder>,
    level: Cell<Option<Level>>,
    /// Whether a command could be writing the caller's files just now.
    may_forge: Cell<bool>,
    trouble: Rc<super::proxy::Trouble>,
}

impl Gate {
    /// Has a sandbox ready, and gives its level with any notes from the one that it replaces.
    pub async fn prepare_sandbox(&self) -> Result<(Level, Vec<String>), Refusal> {
        let plan = self.plan()?;
        let mut slot = self.commands.sandbox.lock().await;
        let mut notes = Vec::new();
        if let Some((spent, _)) = slot.take_if(|(sandbox, built)| sandbox.is_spent() || !Rc::ptr_eq(built, &plan)) {
            notes.extend(
                spent
                    .has_background()
                    .then(|| "the sandbox was restarted, which ended its background processes".into()),
            );
            self.trust_idle_changes(&spent);
            notes.extend(spent.end().await);
        }
        if let Some((sandbox, _)) = &*slot {
            return Ok((sandbox.level(), notes));
        }
        for missing in plan.view.writable().filter(|path| path.symlink_metadata().is_err()) {
            let _ = project::make(missing);
        }
        if self.commands.desk.get().is_none() && self.place.adapter.is_none() {
            let _ = system::open_desk(&plan.scratch).map(|desk| self.commands.desk.set(desk));
            self.commands.desk.get().inspect(|desk| _ = notices::signal_on_new_entries(desk.handle()));
        }
        let sandbox = Sandbox::start(Plan::clone(&plan), self.greeter()).await.map_err(|error| {
            let cure = "`[sandbox] level = \"off\"` in a policy in eva's home runs them without one";
            Refusal::Denied(format!("commands need a sandbox, and none could be made here ({error}). {cure}."))
        })?;
        let level = slot.insert((sandbox, plan)).0.level();
        self.commands.level.set(Some(level));
        Ok((level, notes))
    }

    /// Sends a sandbox's connections to the proxy.
    fn greeter(&self) -> Greeter {
        let open = self.chain().judge_name("network") <= super::Verdict::Ask;
        let chain = if open { self.chain().clone() } else { super::Chain(vec![Default::default()]) };
        let adapter = self.place.adapter.as_ref().map(|adapter| adapter.name.clone());
        let client = Rc::new(super::proxy::Client { chain, adapter, trouble: self.commands.trouble.clone() });
        let entrance = self.proxy.entrance.clone();
        Rc::new(move |visitor| {
            let (client, entrance) = (client.clone(), entrance.clone());
            Box::pin(async move { drop(entrance.send((client, visitor)).await) })
        })
    }

    /// Names the hosts that the proxy has denied since the last time, or else a port that did not answer.
    pub fn denied_hosts(&self) -> Option<String> {
        let (hosts, silent) = (self.commands.trouble.denied.take(), self.commands.trouble.silent.take());
        if hosts.is_empty() {
            return silent.first().map(|port| {
                format!("nothing listened on this machine's 127.0.0.1:{port}, though a connection to it seems to open")
            });
        }
        let line = format!("`[network] allow = {}`", serde_json::Value::from(hosts.clone()));
        let cure = match &self.place.adapter {
            Some(_) => format!("Its manifest would need {line}"),
            None if self.chain().judge_name("network") > super::Verdict::Ask => "The policy closes `network`".into(),
            None => format!("The policy would need {line}. Do without, or use `ask` with `grant`"),
        };
        Some(format!("the sandbox denied the network to {}. {cure}", hosts.join(", ")))
    }

    /// Where `eva` in the sandbox leaves its requests, once there has been a sandbox.
    pub fn desk(&self) -> Option<&Folder> {
        self.commands.desk.get()
    }

    /// Whether a command is running just now.
    pub fn is_running(&self) -> bool {
        self.commands.sandbox.try_lock().is_err()
    }

    /// Runs a command in the prepared sandbox.
    pub async fn run(&self, permit: Permit<Run>) -> io::Result<Finished> {
        let mut slot = self.commands.sandbox.lock().await;
        let (sandbox, _) = slot.as_mut().ok_or_else(|| io::Error::other("the sandbox has ended"))?;
        self.commands.may_forge.set(self.exposes_task_dir());
        self.trust_idle_changes(sandbox);
        let finished = sandbox.run(permit.0.0).await;
        self.commands.may_forge.set(self.exposes_task_dir() && sandbox.has_background());
        // Slurm signals each process of a job in turn. A command that dies first is interrupted with its task, and has not failed.
        let status = finished.as_ref().ok().and_then(|finished| finished.status);
        if self.home.outpost.is_some() && !status.is_some_and(|status| status.success()) {
            let is_plain_failure = status.and_then(|status| status.code()).is_some_and(|code| code < 128);
            tokio::time::sleep(std::time::Duration::from_millis(if is_plain_failure { 50 } else { 1000 })).await;
        }
        finished
    }

    /// Ends every process of the task. The next command gets a fresh sandbox.
    pub async fn end_sandbox(&self) -> Vec<String> {
        let Some((sandbox, _)) = self.commands.sandbox.lock().await.take() else { return Vec::new() };
        self.trust_idle_changes(&sandbox);
        let notes = sandbox.end().await;
        self.commands.may_forge.set(false);
        notes
    }

    /// In a tree, what changed while this sandbox was idle may be the doing of another agent's command.
    fn trust_idle_changes(&self, sandbox: &Sandbox) {
        if self.ledger.borrow().accounts.is_empty() {
            sandbox.accept_changes();
        }
    }

    /// Whether commands can write the task's directory: it lies in a writable folder, and no mount protects it.
    pub fn exposes_task_dir(&self) -> bool {
        self.commands.level.get() == Some(Level::Landlock) && self.plan().is_ok_and(|plan| !plan.reserved.is_empty())
    }

    /// While this holds, a message in the task's directory may be the agent's own.
    pub fn may_forge(&self) -> bool {
        self.commands.may_forge.get()
    }
}
