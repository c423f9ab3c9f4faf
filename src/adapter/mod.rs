//! Capabilities from outside. Each is a manifest in the home, and starts on first use in a sandbox of its own.

mod command;
mod double;
pub mod http;
pub mod import;
pub mod manifest;
mod mcp;

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use serde_json::Value;

use crate::error::Result;
use crate::gate::{Chain, Gate, Permit, Use};
use crate::home::Home;
use crate::home::generation::CAPABILITIES;
use crate::home::secrets::Secrets;
use crate::task::Task;
use crate::units::Span;
use manifest::{Health, Manifest, Transport};

/// What a capability is, as a model is told.
#[derive(Clone, Default)]
pub struct Offer {
    /// For an MCP server's tool, the part after the adapter's name.
    pub tool: String,
    pub description: String,
    pub input: Rc<Schema>,
    output: Rc<Schema>,
}

/// It is compiled when it is first needed.
#[derive(Default)]
pub struct Schema(pub Option<Value>, OnceCell<Result<jsonschema::Validator, String>>);

#[derive(Default)]
pub struct Reply {
    pub text: String,
    /// What an MCP server gives besides text, each with its media type.
    pub files: Vec<(String, Vec<u8>)>,
    /// What an output schema is about, where that is not the text.
    value: Option<Value>,
}

pub struct Failure {
    pub cause: String,
    retry: Retry,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Retry {
    Futile,
    /// The tool itself has refused, and only it knows why.
    Unknown,
    Worthwhile,
    /// It may help, but the call may have taken effect.
    Risky,
}

impl Failure {
    pub fn new(retry: Retry, cause: impl std::fmt::Display) -> Self {
        Self { cause: cause.to_string(), retry }
    }

    fn futile(cause: impl std::fmt::Display) -> Self {
        Self::new(Retry::Futile, cause)
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let advice = match self.retry {
            Retry::Futile => "a retry of the same call will not help",
            Retry::Unknown => "in its own words, which tell whether a retry can help",
            Retry::Worthwhile => "a retry may help",
            Retry::Risky => "a retry may help, but check first, as it may have taken effect",
        };
        write!(f, "failed ({advice}): {}", self.cause.trim_end())
    }
}

impl From<String> for Reply {
    fn from(text: String) -> Self {
        Self { text, ..Self::default() }
    }
}

impl Schema {
    fn new(schema: Option<Value>) -> Rc<Self> {
        Rc::new(Self(schema, OnceCell::new()))
    }

    fn validator(&self) -> Option<&Result<jsonschema::Validator, String>> {
        let compile = |schema| jsonschema::validator_for(schema).map_err(|error| error.to_string());
        self.0.as_ref().map(|schema| self.1.get_or_init(|| compile(schema)))
    }

    /// What is wrong with a value, if anything. A server's schema that does not compile is left to the server.
    fn faults(&self, value: &Value) -> Option<String> {
        let place = |error: jsonschema::ValidationError| {
            format!("{} {}", error.instance_path(), crate::text::one_line(&error.to_string(), 300))
        };
        let faults: Vec<_> = self.validator()?.as_ref().ok()?.iter_errors(value).take(5).map(place).collect();
        (!faults.is_empty()).then(|| faults.join(";").trim().into())
    }
}

/// Those that a task has used.
#[derive(Default)]
pub struct Adapters(RefCell<BTreeMap<String, Rc<Adapter>>>);

pub struct Adapter {
    pub manifest: Manifest,
    /// Holds it to its manifest's files and hosts.
    pub gate: Rc<Gate>,
    pub secrets: Secrets,
    /// What it gets besides the usual variables.
    pub variables: BTreeMap<String, String>,
    home: Rc<Home>,
    offer: Offer,
    /// In a scenario: the tools that doubles answer for, in place of its transport.
    doubled: std::collections::BTreeSet<String>,
    last_words: command::LastWords,
    session: RefCell<Option<Rc<mcp::Session>>>,
}

/// The variables that a policy's wildcard must not hand to commands.
pub fn secret_names(home: &Home, chain: &Chain) -> Vec<String> {
    let passes = || chain.rules().flat_map(|rules| &rules.env.pass);
    let adapters = if passes().any(|name| name.contains(['*', '?'])) { manifest::names(home) } else { Vec::new() };
    let names = adapters.iter().flat_map(|name| match Manifest::load(home, name) {
        Ok(manifest) => manifest.iter().flat_map(Manifest::secret_names).collect(),
        Err(_) => manifest::variables_in_broken(home, name),
    });
    names.filter(|name| !passes().any(|exact| exact == name)).collect()
}

impl Adapters {
    /// Starts nothing. A task keeps the manifest that it first read.
    pub fn find(&self, task: &Task, name: &str) -> Result<Option<Rc<Adapter>>> {
        if let Some(known) = self.0.borrow().get(name) {
            return Ok(Some(known.clone()));
        }
        let Some(manifest) = Manifest::find(&task.home, &task.part(CAPABILITIES), name)? else { return Ok(None) };
        let adapter = Rc::new(Adapter { doubled: double::tools(task, name)?, ..Adapter::new(task, manifest) });
        self.0.borrow_mut().insert(name.into(), adapter.clone());
        Ok(Some(adapter))
    }

    /// Ends every process of theirs, and tells what had to be put back.
    pub async fn end(&self) -> Vec<String> {
        let all = self.0.take();
        futures_util::future::join_all(all.values().map(|adapter| adapter.end(true))).await.concat()
    }
}

impl Adapter {
    fn new(task: &Task, manifest: Manifest) -> Self {
        let (home, env) = (task.home.clone(), &task.home.env);
        let workspace = task.origin.workspace.to_string_lossy();
        let given = manifest.secrets.iter().filter_map(|name| Some((name.clone(), env.get(name)?.into())));
        let set = manifest.env.iter().filter_map(|(name, text)| {
            Some((name.clone(), env.expand_sparing(&text.replace("${EVA_WORKSPACE}", &workspace), "TMPDIR").ok()?))
        });
        let variables: BTreeMap<_, _> = given.chain(set).collect();
        let policy = manifest.policy(&home, &task.origin.workspace);
        let gate = task.gate.apart(&manifest.name, policy, manifest.own_files(&home), variables.clone()).into();
        let (input, output) = (Schema::new(manifest.input_schema.clone()), Schema::new(manifest.output_schema.clone()));
        let offer = Offer { tool: String::new(), description: manifest.description.clone(), input, output };
        Self {
            secrets: Secrets::declared(env, &manifest.secret_names()),
            manifest,
            gate,
            variables,
            home,
            offer,
            doubled: Default::default(),
            last_words: Default::default(),
            session: None.into(),
        }
    }

    pub fn is_server(&self) -> bool {
        self.manifest.transport == Transport::Mcp
    }

    /// What it is by its manifest alone.
    pub fn offer(&self) -> &Offer {
        &self.offer
    }

    /// For a server, this starts it.
    pub async fn offers(&self, permit: &Permit<Use>) -> Result<Vec<Offer>, Failure> {
        match self.is_server() {
            true if self.is_doubled() => {
                Ok(self.doubled.iter().map(|tool| Offer { tool: tool.clone(), ..Offer::default() }).collect())
            }
            true => self.guarded(async { self.session(permit).await?.offers().await }).await,
            false => Ok(vec![self.offer.clone()]),
        }
    }

    /// `key` is the same for as long as the same call has not succeeded. `script` is the transport for Lua and for doubles.
    pub async fn call(
        &self,
        permit: &Permit<Use>,
        (tool, arguments, key): (&str, &Value, &str),
        script: impl AsyncFn(&Value) -> Result<Reply, Failure>,
    ) -> Result<Reply, Failure> {
        let offers = self.offers(permit).await?;
        let offer = offers.iter().find(|offer| offer.tool == tool).ok_or_else(|| {
            Failure::futile(format!(
                "it has no such tool. `use` with the name {} alone lists those that it has.",
                self.manifest.name
            ))
        })?;
        if let Some(faults) = offer.input.faults(arguments) {
            let schema = offer.input.0.as_ref().unwrap_or(&Value::Null);
            return Err(Failure::futile(format!(
                "it was not run, as the arguments do not fit: {faults}\nThe schema is {schema}"
            )));
        }
        let _slot = self.slot().await?;
        let mut reply = self
            .guarded(async {
                match self.manifest.transport {
                    _ if self.is_doubled() => script(arguments).await,
                    Transport::Command => command::run(self, permit, &self.manifest.command, arguments, key).await,
                    Transport::Http => http::call(self, permit, arguments, key).await,
                    Transport::Mcp => self.session(permit).await?.call(tool, arguments, key).await,
                    Transport::Lua => script(arguments).await,
                }
            })
            .await?;
        if offer.output.0.is_some() {
            let value = reply.value.take().or_else(|| serde_json::from_str(&reply.text).ok());
            let faults = offer.output.faults(&value.unwrap_or(reply.text.trim_end().into()));
            if let Some(faults) = faults.map(|faults| self.secrets.mask(faults)) {
                return Err(Failure::futile(format!("it ran, but its answer breaks its output schema: {faults}")));
            }
        }
        for (_, bytes) in &mut reply.files {
            *bytes = String::from_utf8(std::mem::take(bytes))
                .map_or_else(|binary| binary.into_bytes(), |text| self.secrets.mask(text).into_owned().into());
        }
        Ok(Reply { text: self.secrets.mask(reply.text).into(), ..reply })
    }

    /// Shows that it can work, as far as that can be done without an effect.
    pub async fn check(
        &self,
        permit: &Permit<Use>,
        script: impl AsyncFn(&Value) -> Result<Reply, Failure>,
    ) -> Result<String, Failure> {
        let (offers, key) = (self.offers(permit).await?, crate::units::new_id());
        let run = async |argv: &[String]| {
            self.end(true).await;
            self.guarded(command::run(self, permit, argv, &serde_json::json!({}), &key)).await
        };
        match (&self.manifest.health, self.manifest.transport) {
            (Some(Health::Call(arguments)), _) => {
                self.call(permit, ("", &arguments.clone().into(), &key), script).await
            }
            (Some(Health::Line(url)), _) if url.contains("://") && !url.contains(' ') || url.starts_with("${") => {
                self.guarded(http::get(self, permit, url)).await
            }
            (Some(Health::Line(line)), _) => run(&["bash".into(), "-c".into(), line.clone()]).await,
            (Some(Health::Command(argv)), _) => run(argv).await,
            (None, Transport::Command) => {
                let is_there =
                    "command -v \"$0\" >/dev/null || { echo \"$0 is not to be found in its sandbox\" >&2; exit 1; }";
                run(&["bash".into(), "-c".into(), is_there.into(), self.manifest.command[0].clone()]).await
            }
            (None, Transport::Http) => self.guarded(async { http::target(self).map(|_| Reply::default()) }).await,
            (None, Transport::Lua) => self.guarded(async { self.script().map(|_| Reply::default()) }).await,
            (None, Transport::Mcp) => Ok(Reply::default()),
        }?;
        Ok(match (self.is_server(), &self.manifest.health) {
            (true, _) => format!(
                "it has {} tools: {}",
                offers.len(),
                offers.iter().map(|offer| &*offer.tool).collect::<Vec<_>>().join(", ")
            ),
            (_, Some(_)) => "its health check passed".into(),
            (_, None) => "it has no health check, and was not run".into(),
        })
    }

    pub fn script(&self) -> Result<crate::task::settings::Script, Failure> {
        let file = self.manifest.script.clone().unwrap_or_default();
        crate::script::source::load(&file.to_string_lossy(), &file, &|_| true).map_err(Failure::futile)
    }

    /// Holds work to the deadline, past which all its processes end, and says in a failure what the sandbox knows.
    async fn guarded<T>(&self, work: impl Future<Output = Result<T, Failure>>) -> Result<T, Failure> {
        if let Some(name) = self
            .manifest
            .secret_names()
            .iter()
            .find(|name| self.home.env.get(name).is_none() && !self.manifest.has_default(name))
        {
            return Err(Failure::futile(format!(
                "it needs the variable {name}, which is not set. The home's `env` file can set it."
            )));
        }
        for (key, schema) in [("input_schema", &self.offer.input), ("output_schema", &self.offer.output)] {
            if let Some(Err(error)) = schema.validator() {
                return Err(Failure::futile(format!(
                    "the `{key}` of its manifest is not a valid JSON Schema: {error}"
                )));
            }
        }
        let mut failure =
            match tokio::time::timeout(self.manifest.timeout(), work).await.map_err(|_| self.late()).flatten() {
                Ok(value) => return Ok(value),
                Err(failure) => failure,
            };
        let is_dead = self.session.borrow().as_ref().is_some_and(|session| session.is_dead());
        if failure.retry == Retry::Risky || is_dead {
            self.end(false).await;
        }
        failure
            .cause
            .extend(self.last_words.take(&self.secrets).map(|words| format!("\nIts last error lines:\n{words}")));
        failure.cause.extend(self.gate.denied_hosts().map(|note| format!("\n{note}")));
        let retry =
            if failure.retry == Retry::Risky && self.manifest.idempotent { Retry::Worthwhile } else { failure.retry };
        Err(Failure::new(retry, self.secrets.mask(failure.cause)))
    }

    fn late(&self) -> Failure {
        Failure::new(Retry::Risky, format!("it timed out after {}, and was stopped", Span(self.manifest.timeout())))
    }

    /// One of `concurrency` places among all the tasks of this home.
    async fn slot(&self) -> Result<Option<std::fs::File>, Failure> {
        let Some(most) = self.manifest.concurrency else { return Ok(None) };
        self.home.folder("ledgers").map_err(Failure::futile)?;
        loop {
            match self.gate.ledger.borrow().try_slot(&format!("adapter-{}", self.manifest.name), most.get()) {
                Ok(None) => {}
                slot => return slot.map_err(Failure::futile),
            }
            tokio::time::sleep(Duration::from_millis(fastrand::u64(5..15))).await;
        }
    }

    /// A server that has died is started again.
    async fn session(&self, permit: &Permit<Use>) -> Result<Rc<mcp::Session>, Failure> {
        if let Some(session) = self.session.borrow().clone().filter(|session| !session.is_dead()) {
            return Ok(session);
        }
        self.end(false).await;
        let session = Rc::new(mcp::Session::start(self, permit).await?);
        Ok(self.session.borrow_mut().insert(session).clone())
    }

    async fn end(&self, gently: bool) -> Vec<String> {
        if let Some(session) = self.session.take().and_then(Rc::into_inner).filter(|_| gently) {
            session.close().await;
        }
        self.gate.end_sandbox().await
    }
}
