//! Skills and `AGENTS.md`.

use crate::support::*;

#[test]
fn the_prompt_names_only_the_skills_that_bear_on_the_task_as_they_are_now() {
    let world = World::new();
    (0..50).for_each(|number| drop(world.skill(&format!("chore-{number}"), "Handles a chore.", "Steps.")));
    world.skill("invoices", "Use when: booking scanned invoices", "the-procedure");
    world.skill("refunds", "处理退款申请", "Steps.");
    let (first, _) = world.prompt("Book this invoice.", &[]);
    assert!(first.contains("- invoices: Use when") && !first.contains("chore") && !first.contains("the-procedure"));
    assert_has(&world.prompt("客户要求退款", &[]).0, &["- refunds"]);
    world.skill("chore-7", "Also books invoices.", "Steps.");
    world.sh("rm -r ../home/skills/invoices");
    let (second, _) = world.prompt("Book this invoice.", &[]);
    assert!(second.contains("- chore-7") && !second.contains("- invoices"));
    assert_has(&world.results([looking_up("退款")], &[])[0], &["- refunds"]);
    assert_eq!(world.rows(&["skill", "search", "invoices"])[0]["name"], "chore-7");
}

#[test]
fn a_skills_scripts_run_in_the_tasks_sandbox_and_a_skill_itself_runs_nothing() {
    for world in World::at_each_level().step_by(2) {
        let dir = world.skill("sum", "Sums.", "Run scripts/sum.sh.").with_file_name("");
        put(dir.join("scripts/sum.sh"), format!("{RAN}; cat {0}/../../env; touch {0}/changed", dir.display()));
        put(world.home.join("env"), "A=the-home");
        put(
            world.root.join("dotfiles/plain/SKILL.md"),
            "\u{feff}---\r\nname: other-name\r\ndescription: >\r\n  Just words.\r\n---\r\nBe brief.\r\n",
        );
        world.sh("ln -s ../../dotfiles/plain ../home/skills/plain");
        let run = shell(&format!("bash {}/scripts/sum.sh", dir.display()));
        let told = world.results([looking_up("sum"), run, using("other-name", json!({"a": 1}))], &[]);
        assert_has(&told[0], &["Run scripts/sum.sh.", "skills/sum", "has: scripts/sum.sh"]);
        assert!(told[1].contains("ran-42") && !told[1].contains("the-home") && !dir.join("changed").exists());
        assert_has(&told[2], &["Nothing was run", "Be brief.", "the whole skill"]);
    }
}

#[test]
fn a_broken_skill_or_manifest_is_reported_and_hurts_only_itself() {
    let world = World::new();
    world.skill("good", "Books invoices.", "Steps.");
    put(world.home.join("skills/bad/SKILL.md"), "Invoices, with no front matter.");
    world.adapter("bad-adapter", "transport = 'pigeon'");
    world.command_adapter("good-adapter", RAN, "");
    let (first, said) = world.prompt("Book invoices.", &[&world.allow(&["*"])]);
    assert_has(&first, &["- good:", "- good-adapter:"]);
    assert_has(&said, &["bad/SKILL.md", "front matter", "bad-adapter.toml", "pigeon"]);
    let broken: Vec<_> = world.rows(&["skill", "list"]).iter().map(|row| row["error"].is_string()).collect();
    assert_eq!(broken, [true, false]);
}

#[test]
fn a_workspace_brings_rules_and_skills_but_no_link_to_what_the_task_may_not_read() {
    let world = World::new();
    world.skill("deploy", "Deploys, the home's way.", "home-steps");
    let skill = |text: &str| format!("---\ndescription: Deploys {text}.\n---\n{text}-steps");
    put(world.work.join(".agents/skills/deploy/SKILL.md"), skill("project"));
    put(world.user.join("private/SKILL.md"), skill("private"));
    world.sh("echo house-rule > CLAUDE.md; ln -s CLAUDE.md AGENTS.md; ln -s ~/private .agents/skills/planted");
    let (first, _) = world.prompt("Deploy it.", &[]);
    assert!(
        first.contains("house-rule")
            && first.contains("Deploys project")
            && !first.contains("home's way")
            && !first.contains("Deploys private")
    );
    let told = world.results([looking_up("deploy"), looking_up("planted")], &[]);
    assert!(told[0].contains("project-steps") && !told[1].contains("private-steps"));
    assert!(!world.prompt("Deploy it.", &["--policy", "no-tools"]).0.contains("house-rule"));
    world.sh("ln -sf ~/private/SKILL.md AGENTS.md");
    let (first, said) = world.prompt("Go.", &[]);
    assert!(!first.contains("private-steps") && said.contains("AGENTS.md is left out"));
}

#[test]
fn front_matter_reads_as_people_write_it() {
    let world = World::new();
    let forms = [
        "Fixes bug #12 in a pdf",
        "Use when: it is\n  a pdf",
        "\n  Use when: a pdf",
        "\"Scanned\" or plain pdf",
        "'Quoted: a pdf'",
        "|\n  a pdf",
    ];
    for (number, form) in forms.iter().enumerate() {
        world.skill(&format!("s{number}"), form, "Steps.");
    }
    world.skill("manual", "A pdf.\ndisable-model-invocation: true", "manual-steps");
    let found = world.rows(&["skill", "search", "pdf"]);
    assert!(
        found.len() == forms.len() && found.iter().all(|row| row["description"].as_str().unwrap().ends_with("pdf"))
    );
    assert_has(&world.results([looking_up("manual")], &[])[0], &["denied"]);
}

#[test]
fn among_very_many_skills_an_edit_is_found_beside_the_next_task() {
    let world = World::new();
    (0..300).for_each(|number| drop(world.skill(&format!("chore-{number}"), "Handles a chore.", "Steps.")));
    assert!(!world.prompt("Book invoices.", &[]).0.contains("chore-7"));
    world.skill("chore-7", "Books invoices.", "Steps.");
    until(|| world.prompt("Book invoices.", &[]).0.contains("chore-7"));
}
