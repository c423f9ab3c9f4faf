//! `eva diff` and `eva undo`.

use crate::support::*;

const LISTING: &str = "find . -path ./.git -prune -o -printf '%p %m %y %l\\n' | sort; find . -path ./.git -prune -o -type f -print0 | sort -z | xargs -0 sha256sum";

impl World {
    fn changed(&self) -> Vec<String> {
        self.rows(&["diff", self.dir()])
            .iter()
            .map(|row| format!("{} {}", row["change"], row["path"]).replace('"', ""))
            .collect()
    }
}

#[test]
fn undo_puts_back_every_kind_of_change_and_keeps_what_it_undid() {
    for (world, setup) in World::at_each_level().zip(["git init -q", "true"]) {
        world.sh(&format!("{setup}; mkdir -p gone/deep; seq 9 > a; printf 'x\\ry\\r\\n' > crlf; echo x > gone/deep/b; printf 'a\\rb\\n' > mode; echo x > was-file; ln -s a link; printf '\\0\\377' > 'bin ary'"));
        let before = world.sh(LISTING);
        world.shell("sed -i s/5/five/ a; echo y >> crlf; rm -r gone was-file; printf x >> mode; chmod +x mode; mkdir was-file new; echo made > new/c; touch was-file/d; chmod 555 new; rm crlf; mkfifo crlf; ln -sf mode link; printf '\\0' >> bin*", &[]);
        let expected = "changed a,changed bin ary,changed crlf,deleted gone/deep/b,changed link,changed mode,added new/c,deleted was-file,added was-file/d";
        assert_eq!(world.changed().join(","), expected);
        world.sh(&format!("{EVA} diff ../task a gone new mode | git apply --reverse --check"));
        assert_eq!(world.eva(&["undo", world.dir()]).code, 0);
        assert_eq!((world.sh(LISTING), world.sh("cat ../home/undone/*/*/new/c")), (before, "made".into()));
        assert_has(&world.eva(&["undo", world.dir()]).stderr, &["nothing to undo"]);
    }
}

#[test]
fn undo_refuses_a_file_that_has_changed_since_and_follows_no_link() {
    let world = World::new();
    world.sh("mkdir dir ../elsewhere; echo old | tee a b dir/c");
    world.shell("echo task | tee a b dir/c", &[]);
    world.sh("echo mine > a; mv dir/c ../elsewhere; rmdir dir; ln -s ../elsewhere dir");
    let refused = world.eva(&["undo", world.dir()]);
    assert_has(&refused.stderr, &["a has changed since", "dir/c has changed since"]);
    assert_eq!((refused.code, world.sh("cat a b dir/c | xargs")), (1, "mine task task".into()));
    assert_eq!(world.eva(&["undo", world.dir(), "b"]).code, 0);
    assert_eq!(world.sh("cat a b dir/c | xargs"), "mine old task");
}

#[test]
fn the_record_leaves_out_what_is_ignored_and_what_a_person_did_between_rounds() {
    let world = World::new();
    world.sh("printf 'build/\\r\\nsecret\\r\\n' > .gitignore; mkdir build; echo private > secret; echo x > kept");
    let _model =
        world.model([shell("touch build/out; echo kept > .gitignore"), say("ok"), shell("touch second"), say("ok")]);
    world.run(&[]);
    put(world.work.join("by-hand"), "");
    put(world.task.join("reply.txt"), "More.");
    world.run(&[]);
    assert_eq!(world.changed(), ["changed .gitignore", "added second"]);
    world.eva(&["undo", world.dir()]);
    assert_eq!(world.sh("ls . build | xargs"), ".: build by-hand kept secret build: out");
}

#[test]
fn past_the_limit_there_is_no_record_and_eva_says_so() {
    let world = World::new();
    world.config("record_limit = '1KB'");
    put(world.work.join("large"), "x".repeat(2000));
    assert_eq!(world.shell(&format!("rm large; {RAN}"), &[]), "ran-42\n");
    assert_has(&read(world.task.join("output.txt")), &["no record", "record_limit"]);
    for command in ["diff", "undo"] {
        let finished = world.eva(&[command, world.dir()]);
        assert!(finished.code == 1 && finished.stderr.contains("no record"));
    }
}

#[test]
fn a_killed_tasks_changes_show_and_are_undone_after_a_stop() {
    let world = World::new();
    put(world.work.join("a"), "old");
    let _model = world.scripted(|request| match request.user().as_str() {
        "child" => shell(&format!("echo new > a; {}", holding("lock"))),
        _ => call("spawn", json!({"tasks": ["child"]})),
    });
    let running = world.start(&[]);
    until(|| world.work.join("lock.held").exists());
    assert_eq!((&*world.changed()[0], world.eva(&["undo", world.dir()]).code), ("changed a", 6));
    drop(running);
    until(|| !is_locked(world.work.join("lock")));
    assert_has(&world.eva(&["undo", world.dir()]).stderr, &["interrupted", "eva stop"]);
    assert_eq!((world.eva(&["stop", world.dir()]).code, world.eva(&["undo", world.dir()]).code), (0, 1));
    assert_eq!(world.eva(&["undo", world.dir(), "."]).code, 0);
    assert_eq!(world.sh("ls; cat a"), "a\nold");
}

#[test]
fn changed_rules_and_moves_neither_hide_a_new_file_nor_cost_an_old_one() {
    let world = World::new();
    put(world.user.join(".config/git/ignore"), "global");
    world.sh("git init -q; git init -q lib; mkdir sub; printf '.env\\n*.txt\\n' > .gitignore; echo 1 > .env; echo 2 > sub/.env; echo 3 > lib/a.txt; echo 4 > global; echo 5 > plain; sleep 0.05");
    world.shell("mv .env moved; mv plain renamed; echo '!.env' > sub/.gitignore; echo x | tee new.sh global lib/a.txt; echo new.sh >> .gitignore", &[]);
    assert_has(
        &world.changed().join(","),
        &["changed .gitignore,changed lib/a.txt,added moved,added new.sh,deleted plain"],
    );
    assert_has(&world.eva(&["undo", world.dir()]).stderr, &["never removed by an undo: moved"]);
    assert_eq!(world.sh("ls | xargs; cat moved sub/.env lib/a.txt | xargs"), "global lib moved plain sub\n1 2 3");
}

#[test]
fn what_a_record_lacks_is_said_and_the_rest_stays() {
    let world = World::new();
    world.config("record_limit = '1KB'");
    let _model = world.scripted(|request| if request.number % 2 == 0 { shell("echo task >> f") } else { say("ok") });
    for by_hand in ["true", "echo mine >> f", "truncate -s 2000 large"] {
        world.sh(by_hand);
        world.run(&[]);
        put(world.task.join("reply.txt"), "More.");
    }
    assert_has(&world.eva(&["diff", world.dir()]).stderr, &["one of its runs has no record", "not in the record: f"]);
    assert_eq!(world.changed(), ["changed f"]);
}

#[test]
fn a_task_in_a_folder_beneath_makes_undo_ask_for_paths() {
    let world = World::new();
    world.lua("eva.call('shell', { command = 'mkdir sub; until [ -e sub/theirs ]; do sleep 0.01; done' })");
    let running = world.start(&[]);
    until(|| world.work.join("sub").exists());
    let _model = world.model([shell("touch theirs"), say("ok")]);
    world.eva(&["run", "Go", "--workspace", "sub"]);
    assert_eq!((running.code(), world.eva(&["undo", world.dir()]).code), (0, 1));
}

#[test]
fn a_key_in_a_file_stays_out_of_the_home_and_comes_back() {
    let world = World::new();
    put(world.work.join("settings"), [b"\xff ", KEY.as_bytes()].concat());
    world.shell("rm settings", &[]);
    world.sh(&format!("! grep -r {KEY} ../home; {EVA} undo ../task; grep {KEY} settings"));
}
