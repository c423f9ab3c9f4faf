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

/// A world in which the programs that the script has installed from npm are on `PATH`.
fn with_npm_programs(level: &str) -> World {
    let (world, prefix) = (with_toolchains(), std::env::var("NPM_PREFIX").unwrap());
    world.set("PATH", format!("{prefix}/bin:{}", std::env::var("PATH").unwrap()));
    put(world.home.join("policies/default.toml"), format!("[sandbox]\nlevel = \"{level}\"\n[tools]\nallow = ['*']"));
    world
}

/// Runs a server of the user's own on a free port, which it is told as `$PORT`. Gives its address.
fn serve(world: &World, command: &str) -> (Running, String) {
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let mut server = world.command("bash");
    server.args(["-c", &format!("exec {command} >/dev/null 2>&1")]).env("PORT", address.port().to_string());
    let server = Running(server.spawn().unwrap());
    until(|| std::net::TcpStream::connect(address).is_ok());
    (server, address.to_string())
}

#[test]
#[ignore = "needs the protocol's reference server"]
fn the_reference_server_gives_each_kind_of_result_over_both_transports() {
    for (level, over_http) in [("auto", false), ("landlock", false), ("auto", true)] {
        let world = with_npm_programs(level);
        let server = over_http.then(|| serve(&world, "mcp-server-everything streamableHttp"));
        let place = server.as_ref().map_or("command = ['mcp-server-everything', 'stdio']".into(), |(_, at)| {
            format!("url = 'http://{at}/mcp'")
        });
        world.adapter("all", &format!("transport = 'mcp'\n{place}"));
        let cases: [(_, _, &[_]); 10] = [
            ("echo", json!({"message": "héllo"}), &["héllo"]),
            ("get-sum", json!({"a": 20, "b": 22}), &["42"]),
            ("get-tiny-image", json!({}), &["image/png", "shown here"]),
            ("get-annotated-message", json!({"messageType": "error"}), &["Operation failed"]),
            (
                "get-resource-links",
                json!({"count": 2}),
                &["demo://resource/dynamic/blob/1", "demo://resource/dynamic/text/2"],
            ),
            ("get-resource-reference", json!({"resourceType": "Text", "resourceId": 1}), &["plaintext resource"]),
            ("get-resource-reference", json!({"resourceType": "Blob", "resourceId": 1}), &["bytes, saved as"]),
            ("get-structured-content", json!({"location": "Chicago"}), &["\"temperature\""]),
            ("trigger-long-running-operation", json!({"duration": 1, "steps": 2}), &["completed"]),
            (
                "get-resource-reference",
                json!({"resourceType": "Text", "resourceId": -1}),
                &["Invalid resourceId", "in its own words"],
            ),
        ];
        let told =
            world.results(cases.clone().map(|(tool, arguments, _)| using(&format!("all.{tool}"), arguments)), &[]);
        cases.iter().zip(&told).for_each(|((.., parts), told)| assert_has(told, parts));
    }
}

#[test]
#[ignore = "needs Chromium and Playwright's MCP server"]
fn an_agent_fills_in_a_form_in_chromium() {
    let world = with_npm_programs("auto");
    put(
        world.work.join("index.html"),
        "<form action=thanks.html><input name=city aria-label=City><button>Send</button></form>",
    );
    put(
        world.work.join("thanks.html"),
        "<body><script>document.body.append('Booked for ' + location.search.slice(6))</script>",
    );
    let (_server, address) = serve(&world, "python3 -m http.server $PORT --bind 127.0.0.1");
    world.example_adapter("browser", &[("example.com", &address)]);
    let model = world.scripted(move |request| match &request.results()[..] {
        [] => using("browser.browser_navigate", json!({"url": format!("http://{address}/")})),
        [_] | [_, _, _] => using("browser.browser_snapshot", json!({})),
        [_, page] => {
            let field =
                page.split("textbox \"City\"").nth(1).and_then(|rest| rest.split("ref=").nth(1)?.split(']').next());
            using("browser.browser_type", json!({"target": field, "text": "Lisbon", "submit": true}))
        }
        [_, _, _, _] => using("browser.browser_take_screenshot", json!({"scale": "css"})),
        [_, _, _, _, _] => using("browser.browser_navigate", json!({"url": "http://denied.invalid/"})),
        all => say(&all.join("\n---\n")),
    });
    assert_has(&world.run(&[]).stdout, &["Booked for Lisbon", "shown here", "denied.invalid"]);
    assert!(model.last().raw.contains("data:image/png;base64,iVBOR"));
    assert!(world.events("/network/denied").iter().any(|event| event["host"] == "denied.invalid"));
}

#[test]
#[ignore = "needs Codex"]
fn codex_does_a_job_in_the_workspace() {
    let world = with_npm_programs("auto");
    let its_model = Model::start(|request| match request.results().len() {
        0 => call("exec_command", json!({"cmd": "echo by-codex > made; echo x > ../outside"})).into(),
        _ => say("codex-report").into(),
    });
    let provider =
        format!("model_providers.own={{ name='own', base_url='{}/v1', env_key='CODEX_API_KEY' }}", its_model.url);
    let flags = format!("\"exec\", \"-m\", \"mock\", \"-c\", \"model_provider=own\", \"-c\", \"{provider}\",");
    world.example_adapter("codex", &[("api.openai.com", its_model.address()), ("\"exec\",", &flags)]);
    world.set("CODEX_API_KEY", "made-up-key-for-codex");
    assert_has(&world.results([using("codex", json!({"job": "--Make it."}))], &[])[0], &["codex-report"]);
    assert!(read(world.work.join("made")) == "by-codex\n" && !world.root.join("outside").exists());
}

#[test]
#[ignore = "needs pip, npm and cargo"]
fn package_managers_install_from_an_allowed_index_and_are_refused_another() {
    let index = r#"mkdir -p ../index/simple/dep ../index/3/d ../made/package && cd ../made
        mkdir dep-1.0.dist-info && echo 'ANSWER = 42' > dep.py && touch dep-1.0.dist-info/RECORD
        printf 'Metadata-Version: 2.1\nName: dep\nVersion: 1.0\n' > dep-1.0.dist-info/METADATA
        printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > dep-1.0.dist-info/WHEEL
        python3 -m zipfile -c ../index/simple/dep/dep-1.0-py3-none-any.whl dep.py dep-1.0.dist-info
        echo '{"name": "dep", "version": "1.0.0"}' > package/package.json && echo 'module.exports = 42' > package/index.js && tar czf ../index/dep.tgz package
        mkdir -p dep-1.0.0/src && echo 'pub const ANSWER: u8 = 42;' > dep-1.0.0/src/lib.rs
        printf '[package]\nname = "dep"\nversion = "1.0.0"\n' > dep-1.0.0/Cargo.toml && tar czf ../index/dep.crate dep-1.0.0
        echo "{\"name\":\"dep\",\"vers\":\"1.0.0\",\"deps\":[],\"features\":{},\"cksum\":\"$(sha256sum ../index/dep.crate | cut -c-64)\"}" > ../index/3/d/dep"#;
    for level in ["auto", "landlock"] {
        let world = with_toolchains();
        world.sh(index);
        let [(_open, open), (_closed, closed)] =
            [(); 2].map(|()| serve(&world, "python3 -m http.server $PORT --bind 127.0.0.1 --directory ../index"));
        put(
            world.root.join("index/config.json"),
            json!({"dl": format!("http://{open}/dep.crate?{{crate}}")}).to_string(),
        );
        put(world.work.join(".cargo/config.toml"), format!("[registries.own]\nindex = 'sparse+http://{open}/'"));
        put(
            world.work.join("Cargo.toml"),
            "[package]\nname = 'a'\nedition = '2021'\n[dependencies]\ndep = { version = '1', registry = 'own' }",
        );
        put(world.work.join("src/main.rs"), "fn main() { println!(\"cargo {}\", dep::ANSWER) }");
        put(
            world.home.join("policies/default.toml"),
            format!("[sandbox]\nlevel = '{level}'\n[network]\nallow = ['{open}']"),
        );
        // Without `no_proxy`, even loopback goes by way of the proxy.
        let pip = |at: &str| {
            format!(
                "no_proxy= NO_PROXY= .venv/bin/pip install -q --disable-pip-version-check --retries 0 -i http://{at}/simple dep"
            )
        };
        assert_has(
            &run_long(&world, &format!("python3 -m venv .venv && {}", pip(&closed)), "."),
            &["exit code 1", &format!("allow = [\"{closed}\"]")],
        );
        let npm = format!(
            "npm install -s --no-audit --prefix . http://{open}/dep.tgz && node -p '\"npm \" + require(\"dep\")'"
        );
        let all = format!(
            "{} && .venv/bin/python -c 'import dep; print(\"pip\", dep.ANSWER)' && {npm} && cargo run -q",
            pip(&open)
        );
        assert_eq!(run_long(&world, &all, "."), "pip 42\nnpm 42\ncargo 42\n");
        assert!(world.events("/network/connected").len() >= 4);
    }
}

#[test]
#[ignore = "needs Debian's python3-doc, and all-MiniLM-L6-v2 on loopback"]
fn the_search_finds_answers_in_the_python_manual() {
    let world = World::new();
    world.sh("cp -rL /usr/share/doc/python3/html/_sources/. .; rm -r whatsnew");
    let questions: Vec<Vec<_>> = include_str!("data/python-questions.tsv")
        .lines()
        .filter(|line| !line.starts_with('#'))
        .map(|line| line.split('\t').collect())
        .collect();
    let recall = |how: &str| {
        println!("{}", world.eva(&["knowledge", "add", "."]).stdout);
        let is_answered = |question: &&Vec<&str>| {
            let hits = world.rows(&["knowledge", "search", "--count", "5", question[0]]);
            let found =
                hits.iter().any(|hit| question[1..].iter().any(|label| hit["text"].as_str().unwrap().contains(label)));
            (!found).then(|| println!("missed by {how}: {}", question[0])).is_none()
        };
        let recall = questions.iter().filter(is_answered).count() as f64 / questions.len() as f64;
        // The harness keeps what `println!` prints.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("recall in the top five by {how}: {recall}\n").as_bytes(),
        )
        .unwrap();
        recall
    };
    let by_words = recall("words");
    world.config(&format!(
        "embedding_model = 'own/minilm'\n[providers.own]\nbase_url = '{}/v1'",
        std::env::var("EMBEDDER_URL").unwrap()
    ));
    assert!(questions.len() == 50 && recall("words and vectors") > by_words && by_words > 0.5);
}
