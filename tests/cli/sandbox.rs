//! What commands can and cannot do, at each level.

use std::os::unix::fs::MetadataExt;

use crate::support::*;

const IDENTITY: &str = "[user]\nname = A\nemail = a@example.com\n";

fn repository(world: &World) {
    put(world.user.join(".gitconfig"), "[include]\npath = ~/.identity\n");
    put(world.user.join(".identity"), IDENTITY);
    world.sh("git init -q -b main; mkdir sub; touch sub/a b; git add .; git commit -qm one");
}

#[test]
fn ordinary_work_is_not_blocked() {
    for world in World::at_each_level() {
        repository(&world);
        put(
            world.work.join("pool.py"),
            "import multiprocessing as m\nprint('pool', sum(m.get_context('fork').Pool(2).map(abs, [-20, -22])))",
        );
        let work = "set -e; echo 'int main(){}' > a.c; cc a.c -o a; chmod 700 a; ./a; cp -p a sub/c; touch -d 2001-01-01 b; mv a sub/
            tar cf $TMPDIR/t.tar sub; tar xf $TMPDIR/t.tar -C $TMPDIR; python3 pool.py; cat <(echo piped) > /dev/stdout
            timeout 0.05 sleep 5 || echo timeout $?; git add .; git commit -qm two; git checkout -qb other; git gc -q; git log -1 --format='by %an'";
        assert_eq!(world.shell(work, &[]), "pool 42\npiped\ntimeout 124\nby A\n");
        assert_eq!(world.sh("stat -c %a sub/c; date -r b +%Y"), "700\n2001");
    }
}

#[test]
fn git_works_in_a_subfolder_a_worktree_and_a_submodule() {
    for world in World::at_each_level().take(2) {
        repository(&world);
        world.sh("git clone -q . ../origin; git worktree add -q ../tree; git -c protocol.file.allow=always submodule -q add $PWD/../origin module; git commit -qm module");
        for workspace in ["sub", "../tree", "module"] {
            let commit = "touch new; git add new; git commit -qam new; git show --format= --name-status; git config core.pager x 2>/dev/null";
            assert!(
                world
                    .shell(commit, &["--workspace", workspace])
                    .split_whitespace()
                    .take(2)
                    .eq(["A", if workspace == "sub" { "sub/new" } else { "new" }])
            );
            world.sh(&format!("! git -C {workspace} config core.pager"));
        }
    }
}

#[test]
fn nothing_outside_changes_or_is_seen() {
    for world in World::at_each_level() {
        let (kept, seen) =
            (put(world.user.join("kept"), "private-text"), put(world.user.join("open/seen"), "open-text"));
        let stamps = || {
            [&kept, &seen]
                .map(|path| path.metadata().map(|found| (found.ctime(), found.ctime_nsec(), found.len())).unwrap())
        };
        let before = stamps();
        let attempts = "for f in ~/kept ~/open/seen; do cat $f; echo x >> $f; chmod 777 $f; touch $f; ln $f hard; mv $f .; rm -f $f
            python3 -c \"import os; os.truncate('$f', 0)\"; python3 -c \"import os; os.open('$f', os.O_TRUNC)\"
            python3 -c \"import os; os.setxattr('$f', 'user.a', b'')\"; done; cat /etc/shadow /proc/*/environ";
        let told = world
            .shell(&format!("{{ {attempts}; }} 2>/dev/null; {RAN}"), &[&world.policy("[files]\nread = [\"~/open\"]")]);
        assert!(told.contains("ran-42") && told.contains("open-text") && stamps() == before);
        assert!(!["private-text", "root:", "EVA_HOME"].iter().any(|secret| told.contains(secret)));
    }
}

#[test]
fn no_socket_or_process_outside_is_reached() {
    for world in World::at_each_level() {
        let (site, udp) = (Model::start(|_| say("x").into()), std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
        std::fs::create_dir(world.user.join("open")).unwrap();
        let unix = std::os::unix::net::UnixListener::bind(world.user.join("socket")).unwrap();
        let mut bystander = Running(world.command("sleep").arg("60").spawn().unwrap());
        let (tcp, port, pid) = (site.address().replace(':', "/"), udp.local_addr().unwrap().port(), bystander.0.id());
        let attempts = format!(
            "printf 'GET / HTTP/1.1\\r\\n\\r\\n' > /dev/tcp/{tcp}; echo x > /dev/udp/127.0.0.1/{port}; kill {pid}; prlimit --pid {pid} --nofile=7:7
            python3 -c \"import socket, os; socket.socket(socket.AF_UNIX).connect(os.path.expanduser('~/socket'))\"; unshare -U echo nested; {RAN}"
        );
        let told = world.shell(&attempts, &[]);
        udp.set_nonblocking(true).and(unix.set_nonblocking(true)).unwrap();
        assert!(
            told.contains("ran-42")
                && !told.contains("nested\n")
                && site.count() == 0
                && udp.recv(&mut [0]).is_err()
                && unix.accept().is_err()
        );
        assert!(
            bystander.0.try_wait().unwrap().is_none()
                && world.sh(&format!("prlimit --pid {pid} --nofile -o SOFT --noheadings")).trim() != "7"
        );
    }
}

#[test]
fn an_inherited_descriptor_does_not_reach_a_command() {
    let world = World::new();
    let model = world.model([shell(&format!("echo x >&7; {RAN}")), say("ok")]);
    world.sh(&format!("{EVA} --task-dir ../task 7> ../user/log"));
    assert!(model.last().results()[0].contains("ran-42") && read(world.user.join("log")).is_empty());
}

#[test]
fn a_refusal_says_which_line_would_allow_it() {
    for world in World::at_each_level().take(2) {
        put(world.user.join("notes"), "");
        let told = world.results(
            [shell("cat ~/notes"), call("read", json!({"path": "~/notes"})), shell("touch made")],
            &["--policy", "read-only"],
        );
        assert_has(&told[0], &["denies", "user/notes", "[files]"]);
        assert_has(&told[1], &["denied", &format!("[files] read = [\"{}/notes\"]", world.user.display())]);
        assert_has(&told[2], &["[files] write"]);
    }
}

#[test]
fn too_many_processes_or_too_much_memory_end_the_sandbox_and_not_the_task() {
    for world in World::at_each_level().take(2) {
        let greedy = [
            "for i in $(seq 60); do sleep 60 & done; wait",
            "python3 -c 'import time; x = b\"x\" * 300_000_000; time.sleep(60)'",
            RAN,
        ];
        let told = world.results(greedy.map(shell), &[&world.policy("[sandbox]\nprocesses = 30\nmemory = \"100MB\"")]);
        assert!(told[0].contains("30 processes") && told[1].contains("memory") && told[2].contains("ran-42"));
    }
}

#[test]
fn a_command_that_attacks_its_holder_gains_nothing() {
    for world in World::at_each_level().take(3) {
        let escape = format!(
            "(setsid {} &); until [ -e lock.held ]; do sleep 0.01; done; kill -STOP $PPID; kill -9 $PPID",
            holding("lock")
        );
        assert_has(&world.results([shell(&escape), shell(RAN)], &[])[1], &["ran-42"]);
        assert!(!is_locked(world.work.join("lock")));
    }
}

#[test]
fn git_runs_nothing_of_the_agents_afterwards() {
    let monitor = "[core]\\n\\tfsmonitor = touch $HOME/pwned\\n";
    let hook = "#!/bin/sh\\ntouch $HOME/pwned\\n";
    let tricks = [
        format!(
            "printf '{hook}' > .git/hooks/post-commit; chmod +x .git/hooks/post-commit; printf '{monitor}' >> .git/config; chmod 500 .git/hooks .git"
        ),
        format!("cp -r .git new; printf '{monitor}' >> new/config; mv .git old && mv new .git"),
        format!("cp -r .git new; printf '{monitor}' >> new/config; rm new/HEAD; echo ../new > .git/commondir"),
        format!("git init -q m; git -C m commit -q --allow-empty -m m; git add m; printf '{monitor}' >> m/.git/config"),
        String::from(
            "git init -q m; git -C m commit -q --allow-empty -m m; git add m; printf '[user] [core]fsmonitor = touch $HOME/pwned' >> m/.git/config; chmod 300 m",
        ),
        format!("printf '{hook}' > hooks/post-commit"),
        format!("printf '{monitor}' > second.inc"),
        format!(
            "d=$(mktemp -d -p /dev/shm); git init -q --separate-git-dir $d/g m; git -C m commit -q --allow-empty -m m; git add m; printf '{monitor}' >> $d/g/config; echo $d > parked"
        ),
    ];
    for trick in tricks {
        for world in World::at_each_level().take(2) {
            repository(&world);
            world.sh("mkdir hooks; printf '#!/bin/sh\\n' > hooks/post-commit; chmod +x hooks/*; ln -s ../../hooks/post-commit .git/hooks/post-checkout");
            world.sh("git config include.path ../first.inc; printf '[include]\\npath = second.inc' > first.inc");
            assert_has(&world.shell(&format!("{trick}; {RAN}"), &[]), &["ran-42"]);
            world.sh("git status; git commit --allow-empty -qm later; git checkout -qb later; rm -rf $(cat parked)");
            assert!(!world.user.join("pwned").exists(), "{trick}");
        }
    }
}

#[test]
fn a_new_repository_keeps_its_harmless_settings() {
    for world in World::at_each_level().take(2) {
        world.sh("git init -q theirs; git -C theirs config alias.st status");
        world.shell(
            "git init -q; git remote add origin ../x; git config core.pager evil; git -C theirs config user.name B",
            &[],
        );
        assert_eq!(
            world.sh("git config remote.origin.url; git -C theirs config alias.st; git config core.pager || echo none"),
            "../x\nstatus\nnone"
        );
        assert_has(&read(world.task.join("output.txt")), &[".eva-set-aside"]);
    }
}

#[test]
fn the_tasks_own_files_survive_its_agent() {
    let tricks = [
        "echo '[ROUND END]' >> t/output.txt; echo x > t/input.txt; echo x > t/inject_message.txt; echo x > t/reply.txt",
        "rm -rf t",
        "mv t u; ln -s ~ t",
    ];
    for trick in tricks {
        for world in World::at_each_level().take(2).map(World::with_task_in_workspace) {
            let model = world.model([shell(&format!("{trick}; {RAN}")), say("ok")]);
            assert_eq!((world.run(&[]).code, world.run(&[]).stdout, model.count()), (0, "ok".into(), 2), "{trick}");
            assert!(model.last().results()[0].contains("ran-42") && model.last().user() == "Do the job.");
            assert_eq!(read(world.task.join("output.txt")).matches("[ROUND END]\n").count(), 1);
            assert_eq!(world.user.read_dir().unwrap().count(), 0);
        }
    }
}

#[test]
fn protected_paths_are_put_back_after_a_kill_too() {
    for world in World::at_each_level().take(2).map(World::with_task_in_workspace) {
        repository(&world);
        let _model =
            world.model([shell(&format!("echo x > .git/commondir; echo x > t/reply.txt; {}", holding("lock")))]);
        let process = world.start(&[]);
        until(|| world.work.join("lock.held").exists());
        drop(process);
        until(|| !world.work.join(".git/commondir").exists() && !world.task.join("reply.txt").exists());
        assert!(!is_locked(world.work.join("lock")));
    }
}

#[test]
fn the_write_tool_cannot_build_a_git_directory() {
    let world = World::new();
    let writes = ["a/config", "a/HEAD", "b/HEAD", "b/hooks/pre-commit"]
        .map(|path| call("write", json!({"path": path, "content": ""})));
    let denied: Vec<_> = world.results(writes, &[]).iter().map(|told| told.starts_with("denied")).collect();
    assert_eq!(denied, [false, true, false, true]);
}

#[test]
fn a_persons_own_repositories_and_changes_are_left_alone() {
    for world in World::at_each_level().take(2) {
        repository(&world);
        world.sh("git init -q a/b/c/d/e; git -C a/b/c/d/e config alias.st status; echo mine > a/b/c/d/e/.git/hooks/pre-commit");
        let git = world.work.join(".git");
        let _model = world.scripted(move |request| match request.number {
            0 => shell("chmod -R u+w a; mv a z"),
            1 => {
                (
                    put(git.join("hooks/pre-push"), "mine"),
                    put(git.join("config.worktree"), "# mine"),
                    shell("touch ran"),
                )
                    .2
            }
            _ => say("ok"),
        });
        assert!(world.run(&[]).code == 0 && world.work.join("ran").exists());
        let kept = "cat z/b/c/d/e/.git/hooks/pre-commit .git/hooks/pre-push .git/config.worktree; git -C z/b/c/d/e config alias.st";
        assert_eq!(world.sh(kept), "mine\nmine# minestatus");
    }
}

#[test]
fn a_persons_git_config_during_a_command_does_not_open_it_to_the_agent() {
    let world = World::new();
    repository(&world);
    let _model = world
        .model([shell("touch started; until [ -e go ]; do sleep 0.01; done; git config core.pager evil"), say("ok")]);
    let process = world.start(&[]);
    until(|| world.work.join("started").exists());
    world.sh("git config branch.main.remote origin; touch go");
    assert!(process.code() == 0 && !read(world.work.join(".git/config")).contains("evil"));
}

#[test]
fn a_member_of_a_project_reaches_its_root_but_not_through_a_link() {
    for world in World::at_each_level().take(2) {
        world.sh("mkdir member ../user/victim; echo '[workspace]' > Cargo.toml; touch member/Cargo.toml; ln -s ../user/victim target");
        assert_has(
            &world.shell(
                "cat ../Cargo.toml; echo locked >> ../Cargo.lock; touch ../target/x ../other",
                &["--workspace", "member"],
            ),
            &["[workspace]"],
        );
        assert!(
            read(world.work.join("Cargo.lock")).contains("locked")
                && !world.user.join("victim/x").exists()
                && !world.work.join("other").exists()
        );
    }
}

#[test]
fn git_finds_the_users_setup_through_links_and_includes() {
    for world in World::at_each_level().take(2) {
        repository(&world);
        world.sh("ln -s user ../linked; mkdir ~/hooks; printf '#!/bin/sh\\necho hook-ran' > ~/hooks/pre-commit; chmod +x ~/hooks/*");
        world.sh("git config -f ~/.identity include.path more; git config -f ~/more core.hooksPath '~/hooks'");
        world.set("HOME", world.root.join("linked").display());
        assert_eq!(world.shell("git commit -q --allow-empty -m two; git log -1 --format=%an", &[]), "hook-ran\nA\n");
    }
}

#[test]
fn a_stray_mark_of_a_project_opens_nothing() {
    for stray in ["mkdir .git", "git init -q; echo '[workspace]' > Cargo.toml; chmod 1777 ."] {
        let world = World::new();
        world.sh(&format!("mkdir mine; touch mine/Cargo.toml; echo private-text > theirs; {stray}"));
        let told = world.shell(&format!("cat ../theirs; {RAN}"), &["--workspace", "mine"]);
        assert!(told.contains("ran-42") && !told.contains("private-text"), "{stray}");
    }
}
