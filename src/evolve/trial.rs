//! The fifth gate. Each trial is a scenario, so it has the sandbox and neither keys nor network, whatever the home's policies allow.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::gates::{Candidate, Outcome};
use super::generation;
use crate::adapter::manifest;
use crate::error::{At, Error, Result};
use crate::harness::pack;
use crate::harness::play::Verdict;
use crate::harness::scratch::Runner;
use crate::home::generation::{CAPABILITIES, SKILLS};
use crate::memory::links::{self, Links};
use crate::memory::skills;
use crate::store::{Store, Tree};
use crate::text;

const CHECK: &str = "check.sh";

pub fn run(candidate: &Candidate) -> Outcome {
    let (home, store, places, next) = (candidate.home, candidate.store, candidate.places(), candidate.next()?);
    let scratch = crate::folder::private(&std::env::temp_dir(), "eva-trial-")?;
    let (files, mut runner, mut findings) = (scratch.path().join("files"), Runner::new(home, None)?, Vec::new());
    runner.narrates = true;
    generation::write(store, &next, &files)?;
    let after =
        generation::replace(&candidate.live, &places, &candidate.live.within(&places), &next).unwrap_or_default();
    if let Err(problem) = check_links(store, &after, &places) {
        return Ok(Err(problem));
    }
    for place in places.iter().filter(|place| files.join(place).exists()) {
        let (file, pack) = (files.join(place), scratch.path().join(findings.len().to_string()));
        let finding = match place.iter().next().and_then(|part| part.to_str()) {
            Some(SKILLS) => try_skill(&runner, &file, &pack),
            Some(CAPABILITIES) => try_capability(&runner, &file, &pack),
            _ => continue,
        };
        match finding.map_err(|error| error.to_string().replace(&format!("{}/", files.display()), "")) {
            Ok(finding) => findings.push(format!("{}: {finding}", place.display())),
            Err(problem) => return Ok(Err(format!("{}: {problem}", place.display()))),
        }
    }
    let packs = pack::all_in(&home.path.join("scenarios"))?;
    let overlay = |home: &Path| {
        places.iter().try_for_each(|place| crate::folder::remove_all(&home.join(place)))?;
        generation::write(store, &next, home)
    };
    for folder in &packs {
        if let Some(difference) = runner
            .run_changed(folder, &overlay)
            .verdict
            .map_or_else(|error| Some(error.to_string()), |verdict| verdict.difference)
        {
            let when = if runner.run(folder).verdict.is_ok_and(|verdict| verdict.difference.is_none()) {
                "with"
            } else {
                "with or without"
            };
            return Ok(Err(format!(
                "{when} this change, the pack {} fails: {}",
                folder.display(),
                text::clip(&difference, 2000, "cut")
            )));
        }
    }
    findings.push(format!("the home's {} scenario packs pass", packs.len()));
    Ok(Ok(findings.join("\n")))
}

/// No skill may need one that is missing, and a changed one may name none that is.
pub fn check_links(store: &Store, after: &Tree, places: &[std::path::PathBuf]) -> Result<(), String> {
    let exists = |place: &Path| after.iter().any(|(path, _)| path.starts_with(place));
    for (file, node) in after.iter().filter(|(path, _)| path.iter().count() == 3 && path.ends_with(links::FILE)) {
        let is_changed = places.iter().any(|place| file.starts_with(place));
        let text = store.get(node.digest).ok().and_then(|bytes| text::read(&bytes[..], text::SETTINGS_LIMIT).ok());
        let links = match toml::from_str::<Links>(&text.unwrap_or_default()) {
            Err(error) if is_changed => return Err(format!("{}: {error}", file.display())),
            links => links.unwrap_or_default(),
        };
        let named = links
            .needs
            .iter()
            .chain(links.goes_with.iter().filter(|_| is_changed))
            .map(|name| Path::new(SKILLS).join(name));
        if let Some(missing) = named.filter(|place| is_changed || places.contains(place)).find(|place| !exists(place)) {
            return Err(format!("{} names {}, which would not exist", file.display(), missing.display()));
        }
    }
    Ok(())
}

fn play(
    runner: &Runner,
    folder: &Path,
    keys: serde_json::Value,
    fill: impl FnOnce(&Path) -> std::io::Result<()>,
) -> Result<Verdict> {
    fs::create_dir_all(folder.join("task"))
        .and_then(|()| fs::write(folder.join("task/task.json"), r#"{"attempts": 1}"#))
        .and_then(|()| fs::write(folder.join(pack::FILE), toml::to_string(&keys).map_err(std::io::Error::other)?))
        .and_then(|()| fill(folder))
        .at(folder)?;
    runner.run(folder).verdict
}

/// Its check runs in a copy of its folder.
fn try_skill(runner: &Runner, dir: &Path, pack: &Path) -> Result<String> {
    let skill = skills::Skill::load(dir, &|_| false)?;
    if !dir.ends_with(&skill.name) {
        return Err(Error::usage(format!(
            "its front matter names it {}, and its folder must have that name",
            skill.name
        )));
    } else if !dir.join(CHECK).exists() {
        return Ok(format!("it loads, and has no {CHECK}"));
    }
    let keys = json!({"input": "A trial", "done_when": format!("bash {CHECK}"), "reply": [{"text": "ready"}]});
    let Verdict { difference, checks, .. } = play(runner, pack, keys, |pack| fs::rename(dir, pack.join("workspace")))?;
    let output = checks.first().map(|check| text::clip(check.output.trim_end(), 2000, "cut").into_owned());
    match difference {
        None => Ok(format!("{CHECK} passed\n{}", output.unwrap_or_default()).trim_end().into()),
        Some(difference) => {
            Err(Error::fault(format!("{CHECK} failed\n{}", output.unwrap_or(text::one_line(&difference, 300)))))
        }
    }
}

/// Loads it as an agent, which has no tool but may not need any to define its function.
fn try_capability(runner: &Runner, file: &Path, pack: &Path) -> Result<String> {
    let source = fs::read_to_string(file).at(file)?;
    if manifest::opening_comment(&source).is_empty() {
        return Err(Error::usage("it must start with a comment that says what it does, and names its arguments"));
    }
    let probe = "require('./candidate')\nassert(type(run) == 'function', 'it defines no global function `run`')\nfunction run() end";
    let fill = |pack: &Path| {
        fs::write(pack.join("probe.luau"), probe).and_then(|()| fs::write(pack.join("candidate.luau"), &source))
    };
    let verdict = play(runner, pack, json!({"input": "A trial", "agent": "probe.luau", "policy": "no-tools"}), fill)?;
    verdict
        .difference
        .map_or(Ok("it loads".into()), |difference| Err(Error::fault(difference.lines().nth(1).unwrap_or(&difference))))
}
