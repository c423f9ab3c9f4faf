//! Skills in the Agent Skills format: a folder with a `SKILL.md`, whose front matter says what it is for.

use std::hash::{Hash, Hasher};
use std::path::{Path, PathBuf};

use rustix::fs::AtFlags;
use serde::{Deserialize, Serialize};

use super::index::{Entry, Hit, Index};
use crate::error::{At, Result};
use crate::folder::{Folder, MayRead, open_file, resolve};
use crate::home::Home;
use crate::text;

const FILE: &str = "SKILL.md";
/// The format's own limit.
const MOST_DESCRIPTION: usize = 1024;

#[derive(Serialize)]
pub struct Skill {
    pub name: String,
    pub description: String,
    pub dir: PathBuf,
    #[serde(skip)]
    pub instructions: String,
}

#[derive(Deserialize)]
struct FrontMatter {
    name: Option<String>,
    description: String,
}

impl Skill {
    pub fn load(dir: &Path, may_read: MayRead) -> Result<Self> {
        let (file, real) = (dir.join(FILE), resolve(&dir.join(FILE)).path);
        if real != file && !may_read(&real) {
            return Err("is a link to what this task may not read").input_at(file);
        }
        let text = open_file(&real).and_then(|opened| text::read(opened, text::SETTINGS_LIMIT)).input_at(&file)?;
        let (FrontMatter { name, description }, instructions) = parse(&text).input_at(&file)?;
        let name = name
            .filter(|name| !name.trim().is_empty())
            .unwrap_or(dir.file_name().unwrap_or_default().to_string_lossy().into());
        let (name, description) = (text::one_line(&name, 64), text::one_line(&description, MOST_DESCRIPTION));
        Ok(Self { name, description, dir: resolve(dir).path, instructions: instructions.trim().into() })
    }

    /// The other files in its folder.
    pub fn files(&self) -> Vec<PathBuf> {
        let shown = |entry: &walkdir::DirEntry| {
            let name = entry.file_name().to_string_lossy();
            entry.depth() == 0 || !(name.starts_with('.') || ["node_modules", "__pycache__", FILE].contains(&&*name))
        };
        let entries =
            walkdir::WalkDir::new(&self.dir).max_depth(4).sort_by_file_name().into_iter().filter_entry(shown).flatten();
        entries.filter(|entry| !entry.file_type().is_dir()).map(|entry| entry.into_path()).take(40).collect()
    }
}

fn parse(text: &str) -> Result<(FrontMatter, &str), String> {
    let missing = "it must start with front matter between lines of ---, with a name and a description";
    let (head, rest) =
        text.trim_start().strip_prefix("---").and_then(|rest| rest.split_once("\n---")).ok_or(missing)?;
    // Many skills have a colon in a plain description, which other agents take although YAML does not.
    let quoted = |line: &str| match line.strip_prefix("description:").map(str::trim) {
        Some(plain) if !plain.starts_with(['>', '|', '"', '\'']) => {
            format!("description: {}", serde_json::Value::from(plain))
        }
        _ => line.into(),
    };
    let lenient = || {
        yaml_serde::from_str(
            &head.lines().filter(|line| !line.starts_with("argument-hint:")).map(quoted).collect::<Vec<_>>().join("\n"),
        )
    };
    let front: FrontMatter =
        yaml_serde::from_str(head).or_else(|error| lenient().map_err(|_| format!("its front matter: {error}")))?;
    match front.description.trim().is_empty() {
        true => Err("its description is empty".into()),
        false => Ok((front, rest.split_once('\n').map_or("", |(_, instructions)| instructions))),
    }
}

/// The skills in one folder, as the disk has them now.
pub struct Rack {
    folder: PathBuf,
    /// Each one's folder name, and a hash of what would show a change to its `SKILL.md`.
    found: Vec<(String, u64)>,
}

impl Rack {
    /// The workspace's comes first, and wins where a name is in both.
    pub fn folders(home: &Home, workspace: &Path) -> [PathBuf; 2] {
        [workspace.join(".agents/skills"), home.path.join("skills")]
    }

    /// `None` if the folder has no skill.
    pub fn scan(folder: PathBuf) -> Option<Self> {
        let handle = folder.is_dir().then(|| Folder::open(&resolve(&folder).path).ok())??;
        let (mut found, mut file) = (Vec::new(), String::new());
        crate::folder::for_each_entry(&handle, |name, _| {
            let Some(name) = name.to_str().filter(|name| !name.starts_with('.')) else { return };
            file.clear();
            file.extend([name, "/", FILE]);
            if let Ok(stat) = rustix::fs::statat(&handle, &*file, AtFlags::empty()) {
                let mut hasher = std::hash::DefaultHasher::new();
                (name, stat.st_ino, stat.st_size, stat.st_ctime, stat.st_ctime_nsec).hash(&mut hasher);
                found.push((name.to_owned(), hasher.finish()));
            }
        });
        (!found.is_empty()).then_some(Self { folder, found })
    }

    pub fn all(&self, may_read: MayRead) -> Vec<(PathBuf, Result<Skill>)> {
        let mut dirs: Vec<_> = self.found.iter().map(|(name, _)| self.folder.join(name)).collect();
        dirs.sort();
        dirs.into_iter().map(|dir| (dir.clone(), Skill::load(&dir, may_read))).collect()
    }

    /// Brings the index in line first, and adds to `problems` what is wrong with the skills that have changed.
    fn search(
        &self,
        index: &Index,
        question: &str,
        most: usize,
        may_read: MayRead,
        problems: &mut Vec<String>,
    ) -> Result<Vec<Hit>> {
        let name = format!("skills {}", self.folder.display());
        let stamp = self.found.iter().fold(0u64, |all, (_, stamp)| all.wrapping_add(*stamp)).to_string();
        let shelf = match index.shelf(&name)? {
            Some((shelf, had)) if had == stamp => shelf,
            _ => index.write(|index| {
                let shelf = index.stamp_shelf(&name, &stamp)?;
                let mut stamps = index.stamps(shelf)?;
                for (dir, stamp) in
                    self.found.iter().filter(|(dir, stamp)| stamps.remove(dir) != Some(stamp.to_string()))
                {
                    let skill = Skill::load(&self.folder.join(dir), may_read)
                        .map_err(|error| problems.push(format!("a skill is skipped: {error}")));
                    let entry = skill.map(|Skill { name, description, .. }| Entry {
                        title: name,
                        text: description,
                        ..Entry::default()
                    });
                    index.put(shelf, dir, &stamp.to_string(), entry.ok().as_slice())?;
                }
                stamps.keys().try_for_each(|gone| index.remove(shelf, gone)).map(|()| shelf)
            })?,
        };
        index.search(shelf, question, most)
    }
}

/// The skills that bear on a question, the best first, and what is wrong with any that are new.
pub fn search(
    home: &Home,
    racks: &[Rack],
    question: &str,
    most: usize,
    may_read: MayRead,
) -> Result<(Vec<Skill>, Vec<String>)> {
    let Some(index) = racks.first().map(|_| Index::open(home)).transpose()? else { return Ok(Default::default()) };
    let (mut hits, mut problems) = (Vec::<(&Rack, Hit)>::new(), Vec::new());
    for rack in racks {
        let mut found = rack.search(&index, question, most, may_read, &mut problems)?;
        found.retain(|hit| !hits.iter().any(|(_, earlier)| earlier.entry.title == hit.entry.title));
        hits.extend(found.into_iter().map(|hit| (rack, hit)));
    }
    hits.sort_by(|(_, a), (_, b)| b.score.total_cmp(&a.score));
    let enough = hits.first().map_or(0.0, |(_, best)| best.score / 4.0);
    let good = hits.iter().filter(|(_, hit)| hit.score >= enough).take(most);
    // The index may be from a task that could read more than this one.
    Ok((
        good.filter_map(|(rack, hit)| Skill::load(&rack.folder.join(&hit.entry.source), may_read).ok()).collect(),
        problems,
    ))
}
