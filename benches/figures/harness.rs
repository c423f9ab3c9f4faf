//! Scenario packs.

use crate::support::*;
use crate::{report, timed};

pub fn packs() {
    let files = |step: usize| match step % 2 {
        0 => format!("{{ name = 'write', arguments = {{ path = '{step}.txt', content = 'text' }} }}"),
        _ => format!("{{ name = 'read', arguments = {{ path = '{}.txt' }} }}", step - 1),
    };
    let commands = |step: usize| format!("{{ name = 'shell', arguments = {{ command = 'echo text > {step}.txt' }} }}");
    for (what, step) in [("file tools", &files as &dyn Fn(usize) -> String), ("commands", &commands)] {
        let world = World::new();
        let replies: String = (0..10).map(|number| format!("[[reply]]\ncalls = [{}]\n", step(number))).collect();
        let pack = format!("input = 'Go.'\n{replies}[[reply]]\ntext = 'Done.'\n[files]\n'8.txt'.has = 'text'");
        (0..100).for_each(|number| drop(put(world.work.join(format!("{number}/scenario.toml")), &pack)));
        report(&format!("100 packs of ten steps with {what}"), (0..5).map(|_| timed(&world, &["test", "."], 0)));
    }
    for steps in [10, 1000] {
        let world = World::new();
        let replies = (0..steps).map(|step| shell(&format!("seq {step} {}", step + 400)));
        let _model = world.model(replies.chain([say("ok")])).forgetful();
        timed(&world, &[&["--task-dir", world.dir()], &crate::UNLIMITED[..]].concat(), 0);
        report(&format!("`eva replay` of {steps} steps"), (0..5).map(|_| timed(&world, &["replay", world.dir()], 0)));
    }
}
