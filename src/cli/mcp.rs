//! `eva mcp serve`: other agents start, steer and read tasks. They get no way to approve anything.

use std::rc::Rc;
use std::time::Duration;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation, ListToolsResult,
};
use rmcp::model::{PaginatedRequestParams, ServerCapabilities, ServerConfig, Tool};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServiceExt};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::flags::TaskFlags;
use crate::error::{At, Error, Result};
use crate::gate::{Chain, Policy, Verdict};
use crate::home::Home;
use crate::task::launch::{self, Order, Process, Report};
use crate::task::settings::Launch;
use crate::task::spec::Spec;
use crate::task::state::State;
use crate::task::status::Phase;
use crate::task::{dir, index, remote};
use crate::text;
use crate::tools::parameters;
use crate::units::{Span, new_id};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Serve MCP on standard input and output; every task gets these flags
    Serve(Box<TaskFlags>),
}

struct Server {
    home: Rc<Home>,
    launch: Launch,
    wait: Span,
    /// Starts the names of its tasks' directories. It stands for the flags and the workspace, and so for their authority.
    prefix: String,
}

#[derive(Deserialize)]
#[serde(tag = "tool", content = "arguments", rename_all = "lowercase", deny_unknown_fields)]
enum Request {
    Run {
        input: String,
        background: Option<bool>,
        done_when: Option<Value>,
        output_schema: Option<Value>,
        policy: Option<String>,
    },
    Wait {
        id: String,
        timeout: Option<Span>,
    },
    Reply {
        id: String,
        text: String,
    },
    Stop {
        id: String,
    },
    Log {
        id: String,
    },
    List {},
}

pub async fn run(home: &Rc<Home>, Command::Serve(flags): Command) -> Result<u8> {
    let launch = flags.launch(None, None)?;
    if launch.background || launch.again || flags.json {
        return Err(Error::usage("`eva mcp serve` takes neither --background, --again nor --json"));
    }
    let prefix = format!(
        "mcp-{}-",
        &crate::task::digest(&json!([launch.cwd, launch.workspace, launch.policy]).to_string(), None)[..8]
    );
    let server = Server { home: home.clone(), launch: Launch { background: true, ..launch }, wait: flags.wait, prefix };
    server.chain()?;
    match server.serve(rmcp::transport::stdio()).await {
        Err(rmcp::service::ServerInitializeError::ConnectionClosed(_)) => Ok(0),
        served => served.at("MCP")?.waiting().await.at("MCP").map(|_| 0),
    }
}

impl rmcp::ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        let mut config = ServerConfig::new(ServerCapabilities::builder().enable_tools().build());
        config.server_info = Implementation::new("eva", env!("CARGO_PKG_VERSION"));
        config
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let checks = json!({"type": "array", "items": {"type": "string"}, "description": "Commands that must succeed before the task is done"});
        let policy = json!({"type": "string", "enum": ["read-only", "no-tools"]});
        let tools = [
            (
                "run",
                "Hand a task to a sandboxed agent, and get its answer. It knows only `input`. With `background`, get its id at once.",
                json!({"input": "string", "background?": "boolean", "done_when?": checks, "output_schema?": "object", "policy?": policy}),
            ),
            (
                "wait",
                "A task's state and answer, once it has ended or `timeout` seconds have passed (default 50).",
                json!({"id": "string", "timeout?": "number"}),
            ),
            (
                "reply",
                "Answer a task's question, steer it while it runs, or start another round. Then use `wait`.",
                json!({"id": "string", "text": "string"}),
            ),
            ("stop", "Stop a task.", json!({"id": "string"})),
            ("log", "The end of the account of what a task has done.", json!({"id": "string"})),
            ("list", "The last 100 tasks that were started here.", json!({})),
        ];
        let tool = |(name, about, arguments)| {
            Tool::new(name, about, parameters(arguments).as_object().cloned().unwrap_or_default())
        };
        Ok(ListToolsResult::with_all_items(tools.map(tool).into()))
    }

    async fn call_tool(
        &self,
        call: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let request =
            serde_json::from_value(json!({"tool": call.name, "arguments": call.arguments.unwrap_or_default()}));
        let answer = tokio::select! {
            answer = async { self.answer(request.map_err(Error::usage)?).await } => answer,
            () = context.ct.cancelled() => Err(Error::fault("cancelled")),
        };
        Ok(answer.unwrap_or_else(|error| CallToolResult::error(vec![ContentBlock::text(error.to_string())])).into())
    }
}

impl Server {
    fn chain(&self) -> Result<Chain> {
        let Launch { policy, cwd, .. } = &self.launch;
        Ok(Chain(vec![Policy::load(policy.as_deref().unwrap_or("default"), cwd, cwd, &self.home, &|_| true)?]))
    }

    async fn answer(&self, request: Request) -> Result<CallToolResult> {
        let (home, said) = (&self.home, |text: String| CallToolResult::success(vec![ContentBlock::text(text)]));
        Ok(match request {
            Request::Run { input, background, done_when, output_schema, policy } => {
                let keys = [
                    ("done_when", json!(done_when)),
                    ("output_schema", json!(output_schema)),
                    ("policy", json!(policy)),
                ];
                told(
                    &self
                        .start(
                            input,
                            keys.into_iter().map(|(key, value)| (key.into(), value)).collect(),
                            background == Some(true),
                        )
                        .await?,
                )
            }
            Request::Wait { id, timeout } => {
                let (id, timeout) =
                    (&self.own(&id)?.origin.id.clone(), timeout.map_or(Duration::from_secs(50), |span| span.0));
                let _ = tokio::time::timeout(timeout, remote::wait(home, id)).await;
                told(&self.own(id)?.report())
            }
            Request::Reply { id, text } => {
                if let Some(idle) = remote::reply(home, &self.own(&id)?.origin.id, &text)
                    .await?
                    .filter(|idle| idle.state.status().approval.is_none())
                {
                    launch::resume(&idle.state).await.inspect_err(|_| drop(std::fs::remove_file(&idle.letter)))?;
                }
                said(format!("The task has it, and is {}.", self.own(&id)?.phase))
            }
            Request::Stop { id } => {
                said(format!("The task is {}.", remote::stop(home, &self.own(&id)?.origin.id).await?.phase))
            }
            Request::Log { id } => {
                let file = self.own(&id)?.origin.dir.join(dir::OUTPUT);
                said(text::tail(&std::fs::read_to_string(&file).at(&file)?, crate::tools::MOST_RESULT_BYTES).into())
            }
            Request::List {} => {
                let rows: Vec<_> = index::tasks(home)?
                    .into_iter()
                    .filter(|row| self.owns(&row.dir))
                    .map(|row| json!(row).to_string())
                    .collect();
                said(if rows.is_empty() {
                    "There is none.".into()
                } else {
                    rows[rows.len().saturating_sub(100)..].join("\n")
                })
            }
        })
    }

    /// Unless it is in the background, the task stops when the call is cancelled or the client goes.
    async fn start(&self, input: String, mut spec: Map<String, Value>, background: bool) -> Result<Report> {
        Spec::check(&mut spec).map_err(Error::usage)?;
        if spec.get("policy").is_some_and(|name| name != "read-only" && name != "no-tools") {
            return Err(Error::usage("`policy` must be read-only or no-tools"));
        } else if spec.contains_key("done_when") && self.chain()?.judge("shell") != Verdict::Allow {
            return Err(Error::usage(
                "denied: `done_when` runs commands, which this server's policy does not freely allow",
            ));
        }
        let dir = self.home.path.join("tasks").join(self.prefix.clone() + &new_id());
        let launch = Launch { dir: dir.clone(), input: Some(input), spec: Some(spec), ..self.launch.clone() };
        let mut process = Process::spawn()?;
        let accepted = process.begin(&Order { launch, wait: self.wait, tethered: !background }).await;
        let accepted = accepted.inspect_err(|_| drop(std::fs::remove_dir(dir)))?;
        if background {
            return Ok(accepted);
        }
        process.report().await;
        Ok(self.own(&accepted.status.id)?.report())
    }

    fn owns(&self, dir: &std::path::Path) -> bool {
        dir.parent() == Some(&self.home.path.join("tasks"))
            && dir.file_name().is_some_and(|name| name.to_string_lossy().starts_with(&self.prefix))
    }

    /// Any other task may have more authority than this server.
    fn own(&self, id: &str) -> Result<State> {
        let state =
            index::find_id(&self.home, id.trim().as_ref()).map(|id| index::observe(&self.home, &id)).transpose()?;
        state
            .filter(|state| self.owns(&state.origin.dir))
            .ok_or_else(|| Error::usage(format!("denied: {id} is no task that was started here")))
    }
}

/// The first text is the answer alone, if there is one. Anything but a task that is done or still running is an error.
fn told(Report { status, result, .. }: &Report) -> CallToolResult {
    let id = &status.id;
    let summary = match (&status.approval, &status.question, status.state) {
        (Some(approval), ..) => format!("Task {id} waits for a person to run `eva approve {approval}`."),
        (_, Some(question), _) => format!("Task {id} asks: {question}\nAnswer with `reply`."),
        (.., state) => format!("Task {id} is {state}. {}", status.error.as_deref().unwrap_or_default()),
    };
    let content = result.iter().cloned().chain([summary.trim_end().into()]).map(ContentBlock::text).collect();
    let mut told = if matches!(status.state, Phase::Done | Phase::Running) {
        CallToolResult::success(content)
    } else {
        CallToolResult::error(content)
    };
    let mut whole = json!(status);
    whole["result"] = json!(result);
    told.structured_content = Some(whole);
    told
}
