//! The real binary in a scratch world of its own, with a scripted model.
#![allow(dead_code, unused_imports, clippy::unwrap_used, clippy::print_stdout, reason = "each test binary uses a part")]

mod adapter;
mod reflect;
mod server;
mod terminal;
mod wire;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

pub use adapter::{looking_up, using};
pub use reflect::{Reflect, Webhook};
pub use serde_json::{Value, json};
pub use server::{Answer, Model, Reply, Request, call, say, shell};

pub const EVA: &str = env!("CARGO_BIN_EXE_eva");
pub const PROVIDERS: [&str; 3] = ["openai-chat", "openai", "anthropic"];
pub const KEY: &str = "made-up-key-for-tests";
/// Shows that a command ran, by output that is not in its text.
pub const RAN: &str = "echo ran-$((6*7))";

pub fn put(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> PathBuf {
    let path = path.as_ref();
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, content).unwrap();
    path.into()
}

pub fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

#[track_caller]
pub fn until(condition: impl FnMut() -> bool) {
    within(30, condition);
}

#[track_caller]
pub fn within(seconds: u64, mut condition: impl FnMut() -> bool) {
    let began = Instant::now();
    while !condition() {
        assert!(began.elapsed() < Duration::from_secs(seconds), "still false after {seconds} s");
        std::thread::sleep(Duration::from_millis(2));
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// A command that holds a lock on `name` for as long as it, or anything that it starts, lives.
pub fn holding(name: &str) -> String {
    format!("flock {name} sh -c 'touch {name}.held; sleep 60'")
}

pub fn is_locked(path: impl AsRef<Path>) -> bool {
    std::fs::File::open(path).unwrap().try_lock().is_err()
}

pub struct Finished {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

/// Killed when the test ends, however it ends.
pub struct Running(pub Child);

impl Running {
    pub fn code(mut self) -> i32 {
        until(|| self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap().code().unwrap_or(-1)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct World {
    _scratch: tempfile::TempDir,
    pub root: PathBuf,
    pub work: PathBuf,
    /// The user's home, and eva's.
    pub user: PathBuf,
    pub home: PathBuf,
    /// The task directory that `run` and `start` use.
    pub task: PathBuf,
    env: RefCell<BTreeMap<String, String>>,
}

impl World {
    pub fn new() -> Self {
        Self::within(tempfile::tempdir().unwrap())
    }

    pub fn within(scratch: tempfile::TempDir) -> Self {
        let root = scratch.path().canonicalize().unwrap();
        let [work, user, home, task] = ["work", "user", "home", "task"].map(|name| root.join(name));
        for folder in [&work, &user] {
            std::fs::create_dir_all(folder).unwrap();
        }
        put(task.join("input.txt"), "Do the job.");
        let world = Self { _scratch: scratch, root, work, user, home, task, env: Default::default() };
        world.set("PATH", "/usr/local/bin:/usr/bin:/bin");
        world.set("LANG", "C.UTF-8");
        world.set("HOME", world.user.display());
        world.set("EVA_HOME", world.home.display());
        world
    }

    /// A world for the best sandbox that this system has, and for Landlock alone as three ages of kernel have it.
    pub fn at_each_level() -> impl Iterator<Item = Self> {
        [None, Some(9), Some(4), Some(2)].into_iter().map(|abi| {
            println!("--- Landlock alone: {abi:?}");
            let world = Self::new();
            if let Some(abi) = abi {
                world.set("EVA_TEST_LANDLOCK_ABI", abi);
                for name in ["default", "read-only"] {
                    put(world.home.join(format!("policies/{name}.toml")), "[sandbox]\nlevel = \"landlock\"\n");
                }
            }
            world
        })
    }

    /// Moves the task directory into the workspace, where commands come near it.
    pub fn with_task_in_workspace(mut self) -> Self {
        self.task = self.work.join("t");
        put(self.task.join("input.txt"), "Do the job.");
        self
    }

    pub fn set(&self, name: &str, value: impl ToString) {
        self.env.borrow_mut().insert(name.into(), value.to_string());
    }

    /// A model that gives these answers in order, and then repeats the last.
    pub fn model(&self, answers: impl IntoIterator<Item = impl Into<Answer>>) -> Model {
        let answers: Vec<Answer> = answers.into_iter().map(Into::into).collect();
        self.scripted(move |request| answers[request.number.min(answers.len() - 1)].clone())
    }

    pub fn scripted<A: Into<Answer>>(&self, script: impl Fn(&Request) -> A + Send + Sync + 'static) -> Model {
        let model = Model::start(move |request| script(request).into());
        self.env.borrow_mut().entry("EVA_MODEL".into()).or_insert("openai-chat/mock".into());
        self.set("OPENAI_BASE_URL", format!("{}/v1", model.url));
        self.set("ANTHROPIC_BASE_URL", &model.url);
        self.set("OPENAI_API_KEY", KEY);
        self.set("ANTHROPIC_API_KEY", KEY);
        model
    }

    pub fn with_provider(self, provider: &str) -> Self {
        self.set("EVA_MODEL", format!("{provider}/mock"));
        self
    }

    pub fn spec(&self, spec: Value) {
        put(self.task.join("task.json"), spec.to_string());
    }

    pub fn config(&self, text: &str) {
        put(self.home.join("config.toml"), text);
    }

    /// The flag for a policy with this text.
    pub fn policy(&self, text: &str) -> String {
        format!("--policy={}", put(self.root.join("policy.toml"), text).display())
    }

    pub fn lua(&self, body: &str) {
        put(self.task.join("job.lua"), format!("function run(task)\n{body}\nend"));
        self.spec(json!({"agent": "job.lua"}));
    }

    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&*self.env.borrow()).current_dir(&self.work).stdin(Stdio::null());
        command
    }

    pub fn finish(&self, command: &mut Command) -> Finished {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
        println!("$ {:?} -> {}\n{stderr}", command.get_args().collect::<Vec<_>>(), output.status);
        Finished { code: output.status.code().unwrap_or(-1), stdout: stdout.trim_end().into(), stderr }
    }

    pub fn eva(&self, arguments: &[&str]) -> Finished {
        self.finish(self.command(EVA).args(arguments))
    }

    /// A command of the user's own, outside any sandbox.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let finished = self.finish(self.command("bash").args(["-ec", script]));
        assert_eq!(finished.code, 0, "{}", finished.stderr);
        finished.stdout
    }

    /// Kills a command at each call by which it changes a file. `reset` comes before each run and `check` after it.
    pub fn kill_at_each_point(&self, command: &[&str], mut reset: impl FnMut(), mut check: impl FnMut()) {
        let mut kills = 0;
        for call in "write rename renameat renameat2 symlink symlinkat linkat mkdir mkdirat unlink unlinkat fsync fdatasync syncfs".split(' ') {
            for time in 1.. {
                reset();
                let trace = ["-o", "/dev/null", "-e", &format!("trace=?{call}"), "-e", &format!("inject=?{call}:signal=KILL:when={time}")];
                let code = self.finish(self.command("strace").args(trace).args(command)).code;
                check();
                if code == 0 {
                    break;
                }
                assert!(code == -1 || code == 137, "it failed by itself");
                kills += 1;
            }
        }
        assert!(kills >= 10, "only {kills} kills");
    }

    pub fn dir(&self) -> &str {
        self.task.to_str().unwrap()
    }

    pub fn run(&self, flags: &[&str]) -> Finished {
        self.eva(&[&["--task-dir", self.dir()], flags].concat())
    }

    pub fn start(&self, flags: &[&str]) -> Running {
        let mut command = self.command(EVA);
        Running(
            command
                .args(["--task-dir", self.dir()])
                .args(flags)
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()
                .unwrap(),
        )
    }

    /// Asserts that the directory's task, or else the oldest, goes the same way again.
    pub fn assert_replays(&self) {
        let oldest = || self.rows(&["ls"])[0]["id"].as_str().unwrap().to_owned();
        let task = if self.task.join("status.json").exists() { self.dir().into() } else { oldest() };
        assert_eq!(self.eva(&["replay", &task]).code, 0);
    }

    pub fn status(&self) -> Value {
        serde_json::from_str(&read(self.task.join("status.json"))).unwrap_or_default()
    }

    pub fn rows(&self, arguments: &[&str]) -> Vec<Value> {
        let finished = self.eva(&[arguments, &["--json"]].concat());
        assert_eq!(finished.code, 0);
        finished.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The payloads of the task's events on a topic.
    pub fn events(&self, topic: &str) -> Vec<Value> {
        let events = self.rows(&["log", self.dir()]).into_iter();
        events.filter(|event| event["topic"] == topic).map(|event| event["payload"].clone()).collect()
    }

    /// Has the model of a new task make these calls and finish. Gives what the tools told it.
    #[track_caller]
    pub fn results(&self, calls: impl IntoIterator<Item = Reply>, flags: &[&str]) -> Vec<String> {
        let model = self.model(calls.into_iter().chain([say("done")]));
        assert_eq!(self.run(&[flags, &["--again"]].concat()).code, 0);
        let results = model.last().results();
        println!("{}", results.join("\n---\n"));
        results
    }

    /// The first request of a new task, and what eva said.
    pub fn prompt(&self, input: &str, flags: &[&str]) -> (String, String) {
        let model = self.model([say("ok")]);
        let finished = self.run(&[&["--again", "--input", input], flags].concat());
        (model.last().raw.clone(), finished.stderr)
    }

    #[track_caller]
    pub fn shell(&self, command: &str, flags: &[&str]) -> String {
        self.results([shell(command)], flags).remove(0)
    }
}

/// A script that answers so many requests in any second, and the rest with 429.
pub fn rate_limited(allowed: usize) -> impl Fn(&Request) -> Answer {
    let recent = std::sync::Mutex::new(Vec::<Instant>::new());
    move |_| {
        let mut recent = recent.lock().unwrap();
        recent.retain(|answered| answered.elapsed() < Duration::from_secs(1));
        if recent.len() >= allowed {
            return Answer::error(429, "slow down");
        }
        recent.push(Instant::now());
        say("ok").into()
    }
}

/// A PDF of one page.
pub fn pdf(text: &str) -> String {
    let content = format!("BT /F1 12 Tf 20 100 Td ({text}) Tj ET");
    let objects = [
        "<< /Type /Catalog /Pages 2 0 R >>".to_owned(),
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>".into(),
        "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 200 200] /Contents 4 0 R /Resources << /Font << /F1 5 0 R >> >> >>".into(),
        format!("<< /Length {} >>\nstream\n{content}\nendstream", content.len()),
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>".into(),
    ];
    let (mut pdf, mut table) = (String::from("%PDF-1.4\n"), String::from("xref\n0 6\n0000000000 65535 f \n"));
    for (number, object) in (1..).zip(objects) {
        table += &format!("{:010} 00000 n \n", pdf.len());
        pdf += &format!("{number} 0 obj\n{object}\nendobj\n");
    }
    format!("{pdf}{table}trailer\n<< /Size 6 /Root 1 0 R >>\nstartxref\n{}\n%%EOF", pdf.len())
}
