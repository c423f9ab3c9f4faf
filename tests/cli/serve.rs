//! `eva mcp serve`.

use std::io::{BufRead, BufReader, Write};
use std::process::{ChildStdout, Stdio};

use crate::support::*;

struct Client(Running, BufReader<ChildStdout>);

impl Client {
    fn start(world: &World, flags: &[&str]) -> Self {
        let mut command = world.command(EVA);
        let mut process =
            command.args(["mcp", "serve"]).args(flags).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let output = BufReader::new(process.stdout.take().unwrap());
        let mut client = Self(Running(process), output);
        let hello = json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}});
        client.send(json!({"id": 0, "method": "initialize", "params": hello}));
        client.receive();
        client.send(json!({"method": "notifications/initialized"}));
        client
    }

    fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        writeln!(self.0.0.stdin.as_mut().unwrap(), "{message}").unwrap();
    }

    fn receive(&mut self) -> Value {
        serde_json::from_str::<Value>(&(&mut self.1).lines().next().unwrap().unwrap()).unwrap()["result"].take()
    }

    fn begin(&mut self, tool: &str, arguments: Value) {
        self.send(json!({"id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}));
    }

    fn call(&mut self, tool: &str, arguments: Value) -> Value {
        self.begin(tool, arguments);
        self.receive()
    }
}

#[test]
fn another_agent_starts_steers_and_reads_tasks_under_the_servers_policy() {
    let world = World::new();
    let model = world.model([
        shell(&format!("{RAN}; touch made")),
        call("ask", json!({"question": "Which?"})),
        say("the-answer"),
    ]);
    let mut client = Client::start(&world, &["--policy", "read-only"]);
    let asked = client.call("run", json!({"input": "Go."}));
    let id = &asked["structuredContent"]["id"];
    assert!(asked["isError"] == true && asked["content"][0]["text"].as_str().unwrap().contains("Which?"));
    client.call("reply", json!({"id": id, "text": "That."}));
    let done = client.call("wait", json!({"id": id}));
    assert!(done["isError"] == false && done["content"][0]["text"] == "the-answer");
    assert_has(&client.call("log", json!({"id": id})).to_string(), &["touch made"]);
    assert!(model.last().results()[0].contains("ran-42") && !world.work.join("made").exists());

    let mut wider = Client::start(&world, &[]);
    assert_has(&wider.call("reply", json!({"id": id, "text": "More."})).to_string(), &["denied"]);
    assert_has(
        &Client::start(&world, &["--policy", "read-only"]).call("list", json!({})).to_string(),
        &[id.as_str().unwrap()],
    );
    for widening in [json!({"policy": "../wide.toml"}), json!({"workspace": "/"}), json!({"agent": "x.lua"})] {
        let arguments =
            Value::from_iter(widening.as_object().unwrap().clone().into_iter().chain([("input".into(), "Go.".into())]));
        assert_eq!(client.call("run", arguments)["isError"], true);
    }
    let mut no_shell = Client::start(&world, &[&world.policy("[tools]\ndeny = ['shell']")]);
    assert_has(&no_shell.call("run", json!({"input": "Go.", "done_when": ["touch made"]})).to_string(), &["denied"]);
    assert_eq!(model.count(), 3);
}

#[test]
fn a_task_stops_with_its_call_unless_it_is_in_the_background() {
    let world = World::new();
    let model = world.model([Answer::Stalled(say("never"))]);
    let mut client = Client::start(&world, &[]);
    let id = client.call("run", json!({"input": "Stay.", "background": true}))["structuredContent"]["id"].clone();
    assert_eq!(client.call("wait", json!({"id": id, "timeout": 0.05}))["structuredContent"]["state"], "running");
    client.begin("run", json!({"input": "Go."}));
    until(|| model.count() == 2);
    client.send(json!({"method": "notifications/cancelled", "params": {"requestId": 1}}));
    until(|| world.states() == ["running", "stopped"]);
    drop(client);
    assert_has(&Client::start(&world, &[]).call("stop", json!({"id": id})).to_string(), &["stopped"]);
}
