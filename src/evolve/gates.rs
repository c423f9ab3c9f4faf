//! The five gates. Each gives what it found, or why it refuses, and may rely on those before it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use super::draft::{Draft, File};
use super::log::Change;
use super::patterns;
use crate::adapter::manifest;
use crate::error::Result;
use crate::gate::ChangeKind;
use crate::home::Home;
use crate::home::generation::{CAPABILITIES, RULES, SKILLS};
use crate::memory::{links, rules, skills};
use crate::store::{Digest, Node, Store, Tree};
use crate::text;

const MOST_FILES: usize = 40;
const MOST_BYTES: usize = 200_000;

/// The outer error is eva's own.
pub type Outcome = Result<Result<String, String>>;
type Gate = fn(&Candidate) -> Outcome;

pub const ALL: [(&str, Gate); 5] = [
    ("L1", |candidate| Ok(paths(candidate))),
    ("L2", |candidate| Ok(size(candidate))),
    ("L3", |candidate| Ok(private_data(candidate))),
    ("L4", |candidate| Ok(danger(candidate))),
    ("L5", super::trial::run),
];

/// A draft beside the live files.
pub struct Candidate<'a> {
    pub home: &'a Home,
    pub store: &'a Store,
    pub draft: &'a Draft,
    pub live: Tree,
    /// The files that differ from the live ones: each one's text and whether it is a program, or why it has none.
    changed: BTreeMap<&'a Path, Result<(String, bool), String>>,
}

impl<'a> Candidate<'a> {
    pub fn new(home: &'a Home, store: &'a Store, draft: &'a Draft, live: Tree) -> Self {
        let read = |(path, file): (&'a PathBuf, &File)| {
            let File::Plain { bytes, executable } = file else {
                return Some((&**path, Err("is a link or a special file, which could lead anywhere".into())));
            };
            let is_live = |bytes: &[u8]| {
                live.get(path)
                    .is_some_and(|had| had.digest == Digest::of(bytes) && (had.mode & 0o100 != 0 || !executable))
            };
            let text = text::read(&bytes[..], u64::MAX - 1).map_err(|error| format!("cannot be reviewed: {error}"));
            let is_new = !is_live(bytes) && !text.as_ref().is_ok_and(|text| is_live(text.as_bytes()));
            is_new.then(|| (&**path, text.map(|text| (text, *executable))))
        };
        Self { changed: draft.files.iter().filter_map(read).collect(), home, store, draft, live }
    }

    pub fn texts(&self) -> impl Iterator<Item = (&Path, &str)> {
        self.changed.iter().filter_map(|(path, file)| Some((*path, &*file.as_ref().ok()?.0)))
    }

    fn touched(&self) -> impl Iterator<Item = &Path> {
        self.changed.keys().copied().chain(self.draft.retire.iter().map(PathBuf::as_path))
    }

    pub fn places(&self) -> Vec<PathBuf> {
        self.touched().map(place_of).collect::<BTreeSet<_>>().into_iter().collect()
    }

    /// What its places would hold. Its files are in the store afterwards.
    pub fn next(&self) -> Result<Tree> {
        let mut next = self.live.within(&self.places());
        next.0.retain(|path, _| !self.draft.retire.iter().any(|gone| Path::new(path).starts_with(gone)));
        for (path, (text, executable)) in
            self.changed.iter().filter_map(|(path, file)| Some((path, file.as_ref().ok()?)))
        {
            let was_executable = next.get(path).is_some_and(|had| had.mode & 0o100 != 0);
            next.set(path, Some(Node::file(self.store.put(text.as_bytes())?, *executable || was_executable)));
        }
        Ok(next)
    }

    pub fn keep(&self) -> Result<Change> {
        let (places, store) = (self.places(), self.store);
        let (base, next) = (store.put_tree(&self.live.within(&places))?, store.put_tree(&self.next()?)?);
        let retirement = self.draft.retire.first().map(|_| ChangeKind::Retirement);
        let kinds = self.changed.keys().filter_map(|path| kind_of(path)).chain(retirement).collect();
        store.sync().map(|()| Change { kinds, places, base, next })
    }
}

/// The skill, rule or capability that a file belongs to.
fn place_of(path: &Path) -> PathBuf {
    path.iter().take(2).collect()
}

/// `None` for what does not evolve.
fn kind_of(path: &Path) -> Option<ChangeKind> {
    let is_plain = |name: &&str| {
        !name.starts_with(['.', '-'])
            && name.len() <= 100
            && name.chars().all(|c| c.is_alphanumeric() || "-_. ".contains(c))
    };
    let name = |part| if let Component::Normal(name) = part { name.to_str().filter(is_plain) } else { None };
    match path.components().map(name).collect::<Option<Vec<_>>>()?[..] {
        [RULES, file] if file.ends_with(".md") => Some(ChangeKind::Rule),
        [CAPABILITIES, file] if file.strip_suffix(".luau").is_some_and(manifest::is_name) => {
            Some(ChangeKind::Capability)
        }
        [SKILLS, _, links::FILE] => Some(ChangeKind::Link),
        [SKILLS, _, _, ..] => Some(ChangeKind::Skill),
        _ => None,
    }
}

fn paths(candidate: &Candidate) -> Result<String, String> {
    let Candidate { home, live, draft, changed, .. } = candidate;
    for path in candidate.touched() {
        let refuse = |problem: &str| Err(format!("{} {problem}", path.display()));
        let is_retired = !changed.contains_key(path);
        let kind = kind_of(path).or_else(|| kind_of(&path.join(skills::FILE)).filter(|_| is_retired));
        let part = path.iter().next().and_then(|part| part.to_str()).unwrap_or_default();
        let is_link = |path: &Path| live.get(path).is_some_and(|node| node.kind().is_symlink());
        let is_file =
            |path: &Path| live.get(path).is_some_and(|node| node.kind().is_file()) || changed.contains_key(path);
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        match (kind, changed.get(path)) {
            (None, _) => {
                return refuse(
                    "does not evolve; only skills/NAME/FILE, rules/NAME.md and capabilities/NAME.luau do, with plain names",
                );
            }
            (_, Some(Err(problem))) => return refuse(problem),
            _ if home.is_foreign(part) || path.ancestors().skip(is_retired.into()).any(is_link) => {
                return refuse("is reached through a link, which leads out of what evolves");
            }
            _ if path.ancestors().skip(1).any(is_file)
                || (!is_retired && live.get(path).is_some_and(|node| node.kind().is_dir())) =>
            {
                return refuse("would be both a file and a folder");
            }
            (Some(ChangeKind::Capability), Some(_)) if manifest::folder(home).join(format!("{name}.toml")).exists() => {
                return refuse("has the name of an adapter, and so would get what policies allow that");
            }
            (_, None) if live.get(path).is_none() => return refuse("cannot be retired, as the home has no such thing"),
            _ => {}
        }
    }
    Ok(format!("{} files written and {} retired, all in what evolves", changed.len(), draft.retire.len()))
}

fn size(candidate: &Candidate) -> Result<String, String> {
    let (limits, places) = (&candidate.home.config.evolve, candidate.places());
    let rules = places.iter().filter(|place| place.starts_with(RULES)).count();
    let (skills, bytes) = (places.len() - rules, candidate.texts().map(|(_, text)| text.len()).sum::<usize>());
    let new_rules = || candidate.texts().filter(|(path, _)| path.starts_with(RULES)).map(|(_, text)| text.len());
    let kept =
        candidate.live.iter().filter(|(path, _)| path.starts_with(RULES) && !places.iter().any(|place| place == path));
    let all_rules =
        kept.filter_map(|(_, node)| candidate.store.get(node.digest).ok()).map(|bytes| bytes.len()).chain(new_rules());
    let measures = [
        (rules, limits.rules, "rules (`[evolve] rules` in config.toml)"),
        (skills, limits.skills, "skills and capabilities (`[evolve] skills` in config.toml)"),
        (candidate.changed.len(), MOST_FILES, "files"),
        (bytes, MOST_BYTES, "bytes"),
        (new_rules().max().unwrap_or(0), rules::MOST_BYTES_EACH, "bytes in one rule"),
        (
            new_rules().next().map_or(0, |_| all_rules.sum()),
            rules::MOST_BYTES,
            "bytes of rules, with those that the home has",
        ),
    ];
    match measures.iter().find(|(count, most, _)| count > most) {
        _ if candidate.draft.is_vast => {
            Err(format!("it is far larger than {MOST_FILES} files of {MOST_BYTES} bytes in all"))
        }
        Some((count, most, what)) => Err(format!("it has {count} {what}, and may have {most}")),
        None if places.is_empty() => Err("it changes nothing".into()),
        None => Ok(format!("{rules} rules, {skills} skills or capabilities, {bytes} bytes")),
    }
}

pub fn rules_fit(store: &Store, live: &Tree, next: &Tree) -> bool {
    let bytes = |tree: &Tree| {
        tree.within(&[RULES.into()])
            .iter()
            .filter_map(|(_, node)| store.get(node.digest).ok())
            .map(|rule| rule.len())
            .sum::<usize>()
    };
    bytes(next) <= bytes(live).max(rules::MOST_BYTES)
}

/// Names the place and the kind of a finding, and never its text.
fn search(candidate: &Candidate, find: impl Fn(&str) -> Option<(usize, &'static str)>) -> Result<(), String> {
    candidate.texts().try_for_each(|(path, text)| match find(text) {
        _ if let Some((_, what)) = find(&path.to_string_lossy()) => Err(format!("the name of a file has {what}")),
        Some((at, what)) => {
            Err(format!("{}, line {}, has {what}", path.display(), text[..at].matches('\n').count() + 1))
        }
        None => Ok(()),
    })
}

fn private_data(candidate: &Candidate) -> Result<String, String> {
    let secrets = manifest::all_secrets(candidate.home);
    let known = |text: &str| {
        text.char_indices()
            .zip(secrets.mask(text).chars())
            .find(|((_, ours), masked)| ours != masked)
            .map(|((at, _), _)| at)
    };
    search(candidate, |text| {
        known(text).map(|at| (at, "the value of one of this home's secrets")).or_else(|| patterns::private(text))
    })?;
    Ok("no secret or personal data was found".into())
}

fn danger(candidate: &Candidate) -> Result<String, String> {
    search(candidate, patterns::dangerous).map(|()| "no dangerous pattern was found".into())
}
