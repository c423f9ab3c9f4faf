//! `eva reflect` in a world, and a webhook that listens.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::path::PathBuf;
use std::process::Stdio;
use std::sync::{Arc, Mutex};

use super::*;

pub struct Reflect {
    pub process: Running,
    log: PathBuf,
}

impl Reflect {
    pub fn said(&self) -> String {
        read(&self.log)
    }

    #[track_caller]
    pub fn until_said(&self, part: &str, times: usize) {
        until(|| self.said().matches(part).count() >= times);
    }

    pub fn terminate(self) -> i32 {
        Command::new("kill").arg(self.process.0.id().to_string()).status().unwrap();
        let code = self.process.code();
        println!("{}", read(&self.log));
        code
    }
}

impl World {
    /// A script in the home.
    pub fn trigger(&self, name: &str, text: &str) -> PathBuf {
        put(self.home.join("reflect").join(name), text)
    }

    pub fn schedule(&self, name: &str, schedule: Value) -> PathBuf {
        put(self.home.join(format!("schedules/{name}.json")), schedule.to_string())
    }

    /// Returns once it is ready.
    #[track_caller]
    pub fn reflect(&self, arguments: &[&str]) -> Reflect {
        let log = self.root.join(format!("reflect-{}.log", fastrand::u64(..)));
        let mut command = self.command(EVA);
        command.arg("reflect").args(arguments).stdout(Stdio::null()).stderr(std::fs::File::create(&log).unwrap());
        let mut reflect = Reflect { process: Running(command.spawn().unwrap()), log };
        until(|| reflect.process.0.try_wait().unwrap().is_some() || reflect.said().contains("ready, with"));
        assert_has(&reflect.said(), &["ready, with"]);
        reflect
    }

    pub fn states(&self) -> Vec<String> {
        self.rows(&["ls"]).iter().map(|row| row["state"].as_str().unwrap().into()).collect()
    }
}

impl Model {
    /// The texts of the tasks that have asked, in order.
    pub fn tasks(&self) -> Vec<String> {
        self.requests().iter().map(|request| request.user()).collect()
    }

    #[track_caller]
    pub fn until_asked(&self, part: &str) {
        until(|| self.tasks().iter().any(|task| task.contains(part)));
    }
}

pub struct Webhook {
    pub url: String,
    heard: Arc<Mutex<Vec<Value>>>,
}

impl Webhook {
    /// Gives these statuses and bodies in order, and then 200.
    pub fn start(answers: &'static [(u16, &str)]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, heard) = (format!("http://{}", listener.local_addr().unwrap()), Arc::<Mutex<Vec<Value>>>::default());
        let kept = heard.clone();
        std::thread::spawn(move || {
            for (number, stream) in listener.incoming().enumerate() {
                let mut stream = BufReader::new(stream.unwrap());
                let head: Vec<_> =
                    stream.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
                let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
                kept.lock()
                    .unwrap()
                    .push(serde_json::from_reader(stream.by_ref().take(length.unwrap_or(0))).unwrap_or_default());
                let (status, body) = answers.get(number).unwrap_or(&(200, "ok"));
                let _ = write!(
                    stream.get_mut(),
                    "HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}",
                    body.len()
                );
            }
        });
        Self { url, heard }
    }

    pub fn heard(&self) -> Vec<Value> {
        self.heard.lock().unwrap().clone()
    }
}
