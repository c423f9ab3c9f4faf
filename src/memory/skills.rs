//! Skills in the Agent Skills format: a folder with a `SKILL.md`, whose front matter says what it is for.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::error::{At, Result};
use crate::folder::{Folder, MayRead, resolve};
use crate::text;

pub const FILE: &str = "SKILL.md";
/// The format's own limit.
/// Reading nested YAML takes time that grows with the square.
const MOST_FRONT_MATTER: usize = 16_000;
const MOST_DESCRIPTION: usize = 1024;

#[derive(Serialize)]
pub struct Skill {
    pub name: String,
    pub description: String,
    pub dir: PathBuf,
    /// Its author wants only people to start it.
    pub manual: bool,
    #[serde(skip)]
    pub instructions: String,
}

#[derive(Deserialize)]
struct FrontMatter {
    name: Option<String>,
    description: String,
    #[serde(default, rename = "disable-model-invocation")]
    manual: bool,
}

impl Skill {
    pub fn load(dir: &Path, may_read: MayRead) -> Result<Self> {
        let (file, real) = (dir.join(FILE), resolve(&dir.join(FILE)).path);
        if real != file && !may_read(&real) {
            return Err("is a link to what this task may not read").input_at(file);
        }
        let text = crate::folder::read_text(&real).input_at(&file)?;
        let (FrontMatter { name, description, manual }, instructions) = parse(&text).input_at(&file)?;
        let name = name
            .filter(|name| !name.trim().is_empty())
            .unwrap_or(dir.file_name().unwrap_or_default().to_string_lossy().into());
        let (name, description) = (text::one_line(&name, 64), text::one_line(&description, MOST_DESCRIPTION));
        Ok(Self { name, description, manual, dir: resolve(dir).path, instructions: instructions.trim().into() })
    }

    /// The other files in its folder.
    pub fn files(&self) -> Vec<PathBuf> {
        let shown = |entry: &walkdir::DirEntry| {
            let name = entry.file_name().to_string_lossy();
            entry.depth() == 0
                || !(name.starts_with('.')
                    || ["node_modules", "__pycache__", FILE, super::links::FILE].contains(&&*name))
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
    // Many skills have a `: ` or a ` #` in a plain description, which other agents take as text although YAML does not.
    let value = |key: &str| {
        let mut lines = head.lines().skip_while(|line| !line.starts_with(key));
        let first = lines.next()?[key.len()..].trim();
        let whole = [first]
            .into_iter()
            .chain(lines.take_while(|line| line.starts_with([' ', '\t'])))
            .collect::<Vec<_>>()
            .join(" ");
        Some(whole.trim().trim_start_matches(['>', '|', '-']).trim().to_owned())
    };
    let is_no = |text: &str| {
        ["false", "no", "off", ""]
            .contains(&text.split('#').next().unwrap_or_default().trim().trim_matches(['"', '\'']))
    };
    let manual = value("disable-model-invocation:").is_some_and(|text| !is_no(&text.to_lowercase()));
    if head.len() > MOST_FRONT_MATTER {
        return Err(format!("its front matter has more than {MOST_FRONT_MATTER} bytes"));
    }
    let mut front: FrontMatter = yaml_serde::from_str(head).or_else(|error| {
        let description = value("description:")
            .filter(|text| !text.starts_with(['[', '{']))
            .ok_or(format!("its front matter: {error}"))?;
        let name = value("name:").map(|name| name.trim_matches(['"', '\'']).into());
        Ok::<_, String>(FrontMatter { name, description, manual })
    })?;
    front.description = value("description:")
        .filter(|whole| whole.starts_with(&format!("{} #", front.description)))
        .unwrap_or(front.description);
    match front.description.trim().is_empty() {
        true => Err("its description is empty".into()),
        false => Ok((front, rest.split_once('\n').map_or("", |(_, instructions)| instructions))),
    }
}

/// Every skill in a folder, or what is wrong with it.
pub fn all_in(folder: &Path) -> Vec<(PathBuf, Result<Skill>)> {
    let mut found = Folder::open(&resolve(folder).path).map(|handle| super::rack::scan(&handle).0).unwrap_or_default();
    found.sort();
    let misnamed = crate::folder::entries(folder)
        .filter_map(|dir| Some((dir.clone(), Err(crate::folder::refuse_misnamed(&dir, &[FILE]).err()?))));
    found
        .into_iter()
        .map(|(name, _)| (folder.join(&name), Skill::load(&folder.join(name), &|_| true)))
        .chain(misnamed)
        .collect()
}
