//! eva with real programs, which `scripts/real-programs` installs and starts.
#![allow(clippy::unwrap_used)]

mod support;

use support::*;

#[test]
#[ignore = "needs llama.cpp"]
fn llama_cpp_answers_on_every_wire_format() {
    let url = std::env::var("LLAMA_URL").unwrap();
    for provider in PROVIDERS {
        let world = World::new().with_provider(provider);
        world.set("OPENAI_BASE_URL", format!("{url}/v1"));
        world.set("ANTHROPIC_BASE_URL", &url);
        let settled = "max_output_tokens = 400\nextra = { temperature = 0 }";
        world.config(&format!("[models.\"{provider}/mock\"]\n{settled}"));
        assert_has(&world.run(&["--input", "What is the capital of France?"]).stdout, &["Paris"]);
        put(world.task.join("reply.txt"), "What is the capital of Italy?");
        assert_has(&world.run(&[]).stdout, &["Rome"]);
        assert!(world.status()["usage"]["cache_read_tokens"].as_u64() > Some(100), "the second round hits the cache");

        let finished = world.run(&["--input", &"word ".repeat(10_000)]);
        assert!(finished.code == 1 && finished.stderr.contains("context window has 8192"));
    }
}

/// A world with the user's real toolchains.
fn with_toolchains() -> World {
    let world = World::new();
    for name in ["HOME", "PATH", "CARGO_HOME", "RUSTUP_HOME"] {
        std::env::var(name).into_iter().for_each(|value| world.set(name, value));
    }
    world
}

fn run_long(world: &World, command: &str, workspace: &str) -> String {
    world.results([call("shell", json!({"command": command, "timeout": 1800}))], &["--workspace", workspace]).remove(0)
}

#[test]
#[ignore = "needs Node, Python and cargo"]
fn toolchains_work_under_the_default_policy() {
    let node = "npm init -y >/dev/null && mkdir -p dep && echo 'module.exports = 42' > dep/index.js && (cd dep && npm init -y >/dev/null) \
        && npm install --offline --no-audit ./dep >/dev/null && npm pkg set scripts.go='node go.js' \
        && echo 'console.log(\"node\", require(\"dep\"))' > go.js && npm run -s go";
    let python = "python3 -m venv .venv && . .venv/bin/activate && pip list 2>/dev/null | grep -c ^pip";
    let cargo = "git init -q && cargo new -q --lib member \
        && printf '[workspace]\\nmembers = [\"member\"]\\nresolver = \"3\"\\n' > Cargo.toml && cargo generate-lockfile -q --offline";
    for level in ["auto", "landlock"] {
        let world = with_toolchains();
        put(world.home.join("policies/default.toml"), format!("[sandbox]\nlevel = \"{level}\""));
        assert_eq!(run_long(&world, &format!("{node} && {python} && {cargo}"), "."), "node 42\n1\n");
        assert_has(&run_long(&world, "cargo test --offline", "member"), &["1 passed"]);
    }
}

#[test]
#[ignore = "builds eva once more"]
fn evas_own_tests_pass_inside_its_sandbox() {
    let world = with_toolchains();
    world.sh(&format!("git -c safe.directory='*' -C {} archive HEAD | tar x", env!("CARGO_MANIFEST_DIR")));
    let told = run_long(&world, "cargo test --offline > log 2>&1; echo exit $?; tail -n 80 log", ".");
    assert!(told.starts_with("exit 0"));
}

#[test]
#[ignore = "does something only as root"]
fn root_works_in_another_users_checkout() {
    for world in World::at_each_level().take(2).filter(|world| world.sh("id -u") == "0") {
        world.sh("touch theirs ../user/kept; chown -R 54321 . ../user");
        assert_eq!(world.shell("echo x >> theirs; chmod 600 theirs; touch new; cat theirs; (echo x > ~/kept; cat /etc/shadow) 2>/dev/null; true", &[]), "x\n");
        assert!(world.work.join("new").exists() && read(world.user.join("kept")).is_empty());
    }
}
