//! Patterns for file names, as `eva.glob` and `WATCH` take them.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};

/// As in a shell, a wildcard matches no name that starts with a dot. `**` crosses folders.
pub struct Pattern {
    /// The folders before the first wildcard, as written.
    pub base: PathBuf,
    /// How many names below the base a match can be.
    pub depth: usize,
    matcher: globset::GlobMatcher,
    dots: bool,
}

impl Pattern {
    pub fn new(pattern: &str) -> Result<Self, globset::Error> {
        let is_plain = |name: &&OsStr| !name.to_string_lossy().contains(['*', '?', '[', '{']);
        let names: Vec<_> = Path::new(pattern).iter().collect();
        let folders = &names[..names.len().saturating_sub(1)];
        let (base, rest) = names.split_at(folders.iter().copied().take_while(is_plain).count());
        let wild = PathBuf::from_iter(rest).to_string_lossy().into_owned();
        Ok(Self {
            base: PathBuf::from_iter(base),
            depth: if wild.contains("**") { usize::MAX } else { rest.len() },
            matcher: globset::GlobBuilder::new(&wild).literal_separator(true).build()?.compile_matcher(),
            dots: wild.starts_with('.') || wild.contains("/."),
        })
    }

    pub fn shows(&self, name: &OsStr) -> bool {
        self.dots || !name.as_encoded_bytes().starts_with(b".")
    }

    /// `inner` starts at the base.
    pub fn matches(&self, inner: &Path) -> bool {
        inner.iter().all(|name| self.shows(name)) && self.matcher.is_match(inner)
    }

    /// What follows the base.
    pub fn wild(&self) -> &str {
        self.matcher.glob().glob()
    }
}
