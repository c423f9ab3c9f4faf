//! The one way to an effect: policy and budget, then the journal, then the sandbox.
//!
//! Every effect takes a [`Permit`], and only this module can make one.

mod budget;
mod chain;
mod commands;
mod effects;
mod hosts;
mod ledger;
mod policy;
mod proxy;
mod reach;

use std::cell::{Cell, OnceCell, Ref, RefCell};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::path::PathBuf;
use std::rc::Rc;

use tempfile::TempDir;

use crate::error::{Error, Result};
use crate::home::Home;
use crate::home::config::Price;
use crate::sandbox::{Access, Plan, View};
pub use budget::{Allowance, Budget, Dollars, Exceeded, Usage};
pub use chain::{Chain, Grant, Verdict, is_standard};
pub use effects::{Effect, Emit, Internal, Reach, ReadFile, Remember, Run, Spawn, Use, WriteFile};
pub use ledger::{Amount, Ledger};
pub use policy::{ChangeKind, Files, Network, Policy};
pub use proxy::Destination;
pub use reach::{Place, level, view_from};

pub const CAPABILITIES: [&str; 4] = ["read", "write", "run", "network"];
/// Each tool with its capabilities. Denying a capability closes every tool that has it.
pub const TOOLS: [(&str, &[&str]); 9] = [
    ("shell", &["run", "read"]),
    ("read", &["read"]),
    ("write", &["write"]),
    ("edit", &["read", "write"]),
    ("fetch", &["network"]),
    ("ask", &[]),
    ("spawn", &[]),
    ("memory", &[]),
    ("use", &[]),
];

/// Proof that an effect was allowed, and that its intent is in the journal.
pub struct Permit<T>(T);

impl<T> Deref for Permit<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

/// A request to a model. However it ends, it settles with the ledger.
pub struct ModelCall<'a> {
    pub allowance: Option<Allowance>,
    /// What it cost, which is its input until more is known.
    pub used: Cell<Usage>,
    gate: &'a Gate,
    input: Usage,
    held: Usage,
}

impl Drop for ModelCall<'_> {
    fn drop(&mut self) {
        // A ledger that cannot be written fails the next reservation.
        let _ = self.gate.ledger.borrow().settle(self.input, self.held, self.used.get());
    }
}

pub enum Refusal {
    /// The reason, and what would allow the call.
    Denied(String),
    /// A person must approve the call first.
    Ask,
    Fault(Error),
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self::Fault(error)
    }
}

/// A call as the gate sees it.
pub struct Request<'a> {
    /// The tool or capability by which the policy judges it.
    pub tool: &'a str,
    pub approved: bool,
    /// Writes the intent to the journal, and to the disk if given `true`.
    pub journal: &'a dyn Fn(bool) -> Result<()>,
}

pub struct Gate {
    home: Rc<Home>,
    place: Place,
    chain: RefCell<Chain>,
    pub budget: Budget,
    pub ledger: RefCell<Ledger>,
    /// Made at the first effect, which keeps them off the path to the first request.
    plan: RefCell<Option<Rc<Plan>>>,
    scratch: OnceCell<TempDir>,
    commands: commands::Commands,
    proxy: Rc<proxy::Proxy>,
}

impl Gate {
    pub fn new(home: Rc<Home>, place: Place, chain: Chain, budget: Budget, ledger: Ledger) -> Self {
        let (plan, scratch, commands, proxy) = Default::default();
        Self { home, place, chain: chain.into(), budget, ledger: ledger.into(), plan, scratch, commands, proxy }
    }

    /// The gate of an adapter of this task. It has the rules of its manifest alone, and leaves alone all that the task must.
    /// `own` are the files that it may read in the home.
    pub fn apart(
        &self,
        name: &str,
        mut policy: Policy,
        own: Vec<PathBuf>,
        variables: BTreeMap<String, String>,
    ) -> Self {
        let read_only = !self.access(&self.place.cwd).is_ok_and(|access| access == Access::Write);
        policy.rules.sandbox.level = Some(reach::level(&self.chain()));
        let place = Place {
            adapter: Some(reach::Apart { name: name.into(), own, variables, read_only }),
            ..self.place.clone()
        };
        let ledger = Ledger::new(&self.home, self.ledger.borrow().accounts.clone());
        Self {
            proxy: self.proxy.clone(),
            ..Self::new(self.home.clone(), place, Chain(vec![policy]), self.budget, ledger)
        }
    }

    pub fn chain(&self) -> Ref<'_, Chain> {
        self.chain.borrow()
    }

    /// Whether a call of this tool could be allowed at all.
    pub fn offers(&self, tool: &str) -> bool {
        let futile = matches!(tool, "write" | "edit") && !self.chain().writes_anywhere();
        !futile && self.chain().judge(tool) <= Verdict::Ask
    }

    pub fn admit<E: Effect>(&self, request: Request, effect: E) -> Result<Permit<E>, Refusal> {
        self.admit_by(&self.chain(), request, effect)
    }

    /// Admits what somebody other than the agent has asked for, such as a check. `judges` are the policies that bind them.
    pub fn admit_by<E: Effect>(&self, judges: &Chain, request: Request, effect: E) -> Result<Permit<E>, Refusal> {
        let asks = judges.consult(request.tool)? | effect.consult(judges)?;
        let effect = effect.check(self)?;
        if asks && !request.approved {
            return Err(Refusal::Ask);
        }
        (request.journal)(E::LASTING)?;
        Ok(Permit(effect))
    }

    /// Admits a request to a model, whose input is reserved on top of what is spent. Its reply gets one
    /// of `parts` of the tree's room. `None` means that it must wait for other requests to end.
    pub fn admit_model<E: From<Exceeded> + From<Error>>(
        &self,
        (steps, spent): (u64, Usage),
        (input, price, parts): (Usage, Option<Price>, u64),
        journal: impl FnOnce() -> Result<()>,
    ) -> Result<Option<Permit<ModelCall<'_>>>, E> {
        let own = self.budget.allow(steps, spent, input, price)?;
        let Some(shared) = self.ledger.borrow().reserve(input, price, parts)?? else { return Ok(None) };
        let allowance = own.into_iter().chain(shared.allowance).min_by_key(|allowance| allowance.output_tokens);
        let call = ModelCall { allowance, used: input.into(), gate: self, input, held: shared.held };
        journal()?;
        Ok(Some(Permit(call)))
    }

    /// Adds what a person has approved. It holds for commands from their next sandbox on.
    pub fn grant(&self, grants: &[Grant]) {
        grants.iter().for_each(|grant| self.chain.borrow_mut().grant(grant));
        self.plan.take();
    }

    pub fn view(&self) -> Result<View> {
        Ok(self.plan()?.view.clone())
    }

    pub fn access(&self, path: &std::path::Path) -> Result<Access> {
        Ok(self.plan()?.view.access(path))
    }

    fn plan(&self) -> Result<Rc<Plan>> {
        if let Some(plan) = self.plan.borrow().clone() {
            return Ok(plan);
        }
        let scratch = match self.scratch.get() {
            Some(scratch) => scratch,
            None => {
                let made = crate::folder::private(&std::env::temp_dir(), "eva-")?;
                self.scratch.get_or_init(|| made)
            }
        };
        let plan = Rc::new(reach::plan(&self.chain(), &self.place, scratch.path(), &self.home));
        Ok(self.plan.borrow_mut().insert(plan).clone())
    }
}
