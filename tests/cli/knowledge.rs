//! Indexed documents, and the search by words and by vectors.

use crate::support::*;

fn found(world: &World, question: &str) -> Vec<String> {
    let place =
        |row: &Value| format!("{}:{}", row["path"].as_str().unwrap().rsplit("/work/").next().unwrap(), row["line"]);
    let mut places: Vec<_> = world.rows(&["knowledge", "search", question]).iter().map(place).collect();
    places.sort();
    places
}

#[test]
fn the_index_follows_the_files_and_their_ignore_rules() {
    let world = World::new();
    world.sh("git init -q; mkdir -p docs/deep docs/built docs/.hidden; cd docs; printf '\\xef\\xbb\\xbfbuilt/\\r\\n*.gen.md\\r\\n' > ../.gitignore; echo '!kept.gen.md' > deep/.gitignore
        for file in a.md built/b.md c.gen.md deep/kept.gen.md .hidden/d.md e.bin ../../outside.md; do echo walrus > $file; done
        ln -s ../../outside.md link.md; mkfifo pipe.md; printf 'caf\\xe9 walrus' > old.txt; printf '\\xff\\xfew\\0a\\0l\\0r\\0u\\0s\\0' > wide.txt");
    assert_has(&world.eva(&["knowledge", "add", "docs"]).stderr, &["old.txt is left out", "UTF-8"]);
    assert_eq!(found(&world, "Walrus?"), ["docs/a.md:1", "docs/deep/kept.gen.md:1", "docs/wide.txt:1"]);
    world.sh("cd docs; rm wide.txt; printf '# A\\n\\n# B\\nwalrus' > a.md; mkdir new; echo walrus > new/f.md; echo > deep/.gitignore");
    assert_eq!(found(&world, "walrus"), ["docs/a.md:3", "docs/new/f.md:1"]);
    world.sh("rm ../home/search.db*");
    assert_eq!(found(&world, "walrus").len(), 2);
    assert_eq!(world.rows(&["knowledge", "rebuild"])[0]["files"], 2);
    assert_eq!((world.eva(&["knowledge", "remove", "docs"]).code, found(&world, "walrus").len()), (0, 0));
}

#[test]
fn any_question_is_plain_text_in_english_or_chinese() {
    let world = World::new();
    put(world.work.join("a.md"), "退款申请需要经理批准");
    put(world.work.join("b.ts"), format!("// {}\n\nexport function parseInvoice() {{}}", "filler ".repeat(30)));
    put(world.work.join("c.pdf"), pdf("Rotate the signing key"));
    world.eva(&["knowledge", "add", "."]);
    for (question, place) in [("谁来批准退款？", "a.md:1"), ("准", "a.md:1"), ("where are invoices parsed", "b.ts:3")]
    {
        assert_eq!(found(&world, question), [place]);
    }
    let hit = world.rows(&["knowledge", "search", "\"key* AND NEAR(rotating: ^-"]).remove(0);
    assert_eq!(hit["title"], "c > page 1");
    assert!(found(&world, "the ???").is_empty());
}

#[test]
fn a_task_gets_cited_passages_as_they_are_now_and_none_that_it_may_not_read() {
    let world = World::new();
    put(
        world.work.join("ops.md"),
        "# Keys\nRotate the signing key every 90 days. Token: ghp_A1B2C3D4E5F6G7H8I9J0K1L2\n# Cats\nThe key to cats.",
    );
    put(world.root.join("private/keys.md"), "The signing key is in the-private-vault.");
    world.eva(&["knowledge", "add", ".", "../private"]);
    world.sh("sed -i s/90/30/ ops.md");
    let question = "When is the signing key rotated?";
    let (prompt, _) = world.prompt(question, &[]);
    assert_has(&prompt, &["ops.md:1", "30 days"]);
    assert!(!prompt.contains("private-vault") && !prompt.contains("ghp_") && !prompt.contains("cats"));
    assert!(
        !world.results([call("memory", json!({"action": "recall", "text": question}))], &[])[0].contains("private")
    );
    assert_has(
        &world.prompt("Which vault has the signing key?", &[&world.policy("[files]\nread = ['../private']")]).0,
        &["private-vault"],
    );
    assert!(!world.prompt(question, &[&world.policy("[tools]\ndeny = ['read']")]).0.contains("30 days"));
    world.sh("ln -sf ../private/keys.md ops.md");
    assert!(!world.prompt(question, &[]).0.contains("ops.md"));
}

#[test]
fn vectors_find_what_has_other_words_and_their_absence_leaves_the_words() {
    let world = World::new();
    let embedder = Model::start(|request| {
        let vector = |text: &Value| {
            [["car", "automobile"], ["cake", "pastry"], ["rain", "drizzle"]]
                .map(|kin| u8::from(kin.iter().any(|word| text.as_str().unwrap().contains(word))))
        };
        let data: Vec<_> =
            request.body()["input"].as_array().unwrap().iter().map(|text| json!({"embedding": vector(text)})).collect();
        Answer::json(json!({"data": data}))
    });
    world.config(&format!("embedding_model = 'own/e'\n[providers.own]\nbase_url = '{}/v1'", embedder.url));
    world.sh("echo An automobile has wheels. > a.md; echo A pastry has butter. > b.md");
    world.eva(&["knowledge", "add", "."]);
    world.eva(&["memory", "add", "The automobile is red."]);
    world.skill("garage", "Mends an automobile.", "Steps.");
    assert_eq!((found(&world, "my car"), found(&world, "rain").len()), (vec!["a.md:1".into()], 0));
    let (prompt, _) = world.prompt("Wash the car.", &[]);
    assert_has(&prompt, &["has wheels", "is red", "- garage"]);
    assert!(
        !prompt.contains("butter")
            && embedder.last().path == "/v1/embeddings"
            && !world.events("/memory/embedding").is_empty()
    );
    drop(embedder);
    let (prompt, said) = world.prompt("Is the automobile red?", &[]);
    assert!(prompt.contains("is red") && said.contains("words alone"));
}

#[test]
fn a_later_rule_above_the_folder_takes_a_file_out_and_no_part_of_a_private_key_goes_in() {
    let world = World::new();
    let key = format!("-----BEGIN {0} KEY-----\n{1}-----END {0} KEY-----", "PRIVATE", "MIIE walrus\n".repeat(200));
    put(world.work.join("docs/a.md"), format!("{key}\n\n# Zoo\nwalrus"));
    world.sh("git init -q; echo walrus tusks > docs/b.md");
    world.eva(&["knowledge", "add", "docs"]);
    assert_eq!(found(&world, "walrus"), ["docs/a.md:204", "docs/b.md:1"]);
    world.sh("echo docs/b.md > .gitignore");
    assert_eq!(found(&world, "walrus"), ["docs/a.md:204"]);
}

#[test]
fn passages_that_a_task_may_not_read_do_not_crowd_out_those_that_it_may() {
    let world = World::new();
    world.sh("mkdir ../all ../all/closed ../all/open; cd ../all; for n in $(seq 60); do echo Refund policy. > closed/$n.md; done
        echo The refund policy allows thirty days for most goods. > open/a.md");
    world.eva(&["knowledge", "add", "../all"]);
    let (prompt, _) = world.prompt("What is the refund policy?", &["--workspace", "../all/open"]);
    assert!(prompt.contains("thirty days") && !prompt.contains("closed/"));
}
