//! The shipped examples.

use crate::support::*;

#[test]
fn the_link_checker_finds_what_is_broken_and_nothing_else() {
    let world = World::new();
    world
        .sh(&format!("cp {}/taskdirs/broken-links/{{input.txt,task.json,*.luau}} ../task", env!("CARGO_MANIFEST_DIR")));
    put(
        world.work.join("docs/a b.md"),
        "# The `top` part!\r\n[up](../README.md) [self](#the-top-part) [bad](#nowhere)\r\n",
    );
    put(
        world.work.join("README.md"),
        "[ok](docs/a%20b.md#the-top-part \"title\") [folder](docs/) [web](https://example.com/x) `[code](no.md)`\n```\n[fenced](no.md)\n```\n![gone](img/x.png)\n[ref]: </docs/gone.md>\n",
    );
    let expected = "README.md:5: img/x.png: no such file\nREADME.md:6: /docs/gone.md: no such file\ndocs/a b.md:2: #nowhere: no such heading\n3 of 7 links in 2 files are broken";
    assert_eq!(world.run(&[]).stdout, expected);
}
