//! Where a task finds the parts of the home that evolve.
//!
//! Once a change has been activated, each part is a link to `generations/current/PART`, and `current` is a link to
//! one generation. So one rename changes all the files, and a task that has noted its generation keeps it.

use std::path::PathBuf;

use super::Home;

pub const SKILLS: &str = "skills";
pub const RULES: &str = "rules";
pub const CAPABILITIES: &str = "capabilities";
pub const PARTS: [&str; 3] = [SKILLS, RULES, CAPABILITIES];
pub const CURRENT: &str = "current";
/// What the home had before any change.
pub const FIRST: &str = "0";
/// Starts the name of one that is only being tried, and never was the home's.
pub const TRIAL: &str = "trial-";

pub fn link_of(part: &str) -> PathBuf {
    ["generations", CURRENT, part].iter().collect()
}

impl Home {
    pub fn generation_dir(&self, name: &str) -> PathBuf {
        self.path.join("generations").join(name)
    }

    pub fn generation(&self) -> Option<String> {
        self.generation_dir(CURRENT).read_link().ok()?.into_os_string().into_string().ok()
    }

    pub fn is_linked(&self, part: &str) -> bool {
        self.path.join(part).read_link().is_ok_and(|target| target == link_of(part))
    }

    /// A part that its owner has made a link to somewhere else is theirs alone to change.
    pub fn is_foreign(&self, part: &str) -> bool {
        self.path.join(part).is_symlink() && !self.is_linked(part)
    }

    /// The folder that a task of this generation reads.
    pub fn part(&self, generation: Option<&str>, part: &str) -> PathBuf {
        let name = generation.unwrap_or(FIRST);
        match self.generation_dir(name) {
            dir if name.starts_with(TRIAL) && !self.is_foreign(part) => dir.join(part),
            _ if !self.is_linked(part) => self.path.join(part),
            dir if dir.exists() => dir.join(part),
            _ => self.generation_dir(&self.generation().unwrap_or_default()).join(part),
        }
    }

    pub fn live(&self, part: &str) -> PathBuf {
        self.part(self.generation().as_deref(), part)
    }
}
