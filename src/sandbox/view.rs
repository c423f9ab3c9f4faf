//! What of the file system an agent may read and write. The file tools and both sandbox levels
//! enforce this one description.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::Bound;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Access {
    None,
    Read,
    Write,
}

/// Rules on link-free absolute paths. The deepest rule above a path decides; without one there is no access.
#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct View {
    /// By their bytes, which compare several times faster than paths do.
    #[serde(with = "as_paths")]
    rules: BTreeMap<OsString, Access>,
    /// Symbolic links through which granted paths are usually reached, with what each says.
    pub links: BTreeMap<PathBuf, PathBuf>,
}

impl View {
    pub fn access(&self, path: &Path) -> Access {
        self.rules_above(&plain(path)).next().unwrap_or(Access::None)
    }

    /// The rules at and above a plain path, the deepest first.
    fn rules_above(&self, path: &OsStr) -> impl Iterator<Item = Access> {
        let bytes = path.as_bytes();
        let ends = [bytes.len()].into_iter().chain(memchr::memrchr_iter(b'/', bytes).map(|slash| slash.max(1)));
        ends.filter_map(|end| self.rules.get(OsStr::from_bytes(&bytes[..end])).copied())
    }

    /// The access that a path would have without its own rule.
    pub fn inherited(&self, path: &Path) -> Access {
        path.parent().map_or(Access::None, |parent| self.access(parent))
    }

    /// Gives at least `access` to all at and beneath `path`.
    pub fn grant(&mut self, path: &Path, access: Access) {
        self.change(path, |had| had.max(access));
    }

    /// Leaves at most `access` to all at and beneath `path`.
    pub fn cap(&mut self, path: &Path, access: Access) {
        self.change(path, |had| had.min(access));
    }

    /// Sets the access of `path` itself, and leaves the rules beneath it alone.
    pub fn set(&mut self, path: &Path, access: Access) {
        self.rules.insert(plain(path).into(), access);
    }

    fn change(&mut self, path: &Path, change: impl Fn(Access) -> Access) {
        self.set(path, self.access(path));
        let start = plain(path);
        let from_here = self.rules.range_mut::<OsStr, _>((Bound::Included(&*start), Bound::Unbounded));
        let alike = from_here.take_while(|(rule, _)| rule.as_bytes().starts_with(start.as_bytes()));
        alike.filter(|(rule, _)| Path::new(rule).starts_with(path)).for_each(|(_, access)| *access = change(*access));
    }

    /// What both views allow.
    pub fn intersection(mut self, other: Self) -> Self {
        let paths = self.rules.keys().chain(other.rules.keys());
        self.rules =
            paths.map(|path| (path.clone(), self.access(path.as_ref()).min(other.access(path.as_ref())))).collect();
        self.links.extend(other.links);
        self
    }

    /// The places where access changes, each before those beneath it.
    pub fn boundaries(&self) -> impl Iterator<Item = (&Path, Access)> {
        let rules = self.rules.iter().map(|(path, access)| (Path::new(path), *access));
        rules.filter(|(path, access)| *access != self.inherited(path))
    }

    pub fn writable(&self) -> impl Iterator<Item = &Path> {
        self.boundaries().filter(|(_, access)| *access == Access::Write).map(|(path, _)| path)
    }

    /// Whether `path` lies strictly inside a writable folder, whatever its own access.
    pub fn is_exposed(&self, path: &Path) -> bool {
        path.parent().is_some_and(|parent| self.rules_above(&plain(parent)).any(|access| access == Access::Write))
    }
}

/// The one spelling of a path that has no `.` and no slash too many.
fn plain(path: &Path) -> Cow<'_, OsStr> {
    let mut names = path.as_os_str().as_bytes().split(|byte| *byte == b'/').skip(1);
    match names.any(|name| matches!(name, b"" | b".")) {
        true => path.components().collect::<PathBuf>().into_os_string().into(),
        false => path.as_os_str().into(),
    }
}

/// An `OsString` by itself would be written as a list of numbers.
mod as_paths {
    use super::*;

    pub fn serialize<S: serde::Serializer>(rules: &BTreeMap<OsString, Access>, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(rules.iter().map(|(path, access)| (Path::new(path), access)))
    }

    pub fn deserialize<'de, D: serde::Deserializer<'de>>(from: D) -> Result<BTreeMap<OsString, Access>, D::Error> {
        let rules = BTreeMap::<String, Access>::deserialize(from)?;
        Ok(rules.into_iter().map(|(path, access)| (path.into(), access)).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random_path(random: &mut fastrand::Rng) -> PathBuf {
        let names = (0..random.usize(0..4)).map(|_| ["a", "a-b", "b"][random.usize(0..3)]);
        Path::new("/").join(names.collect::<PathBuf>())
    }

    /// A view, and the same changes as a list to be applied to one path at a time.
    fn random_view(random: &mut fastrand::Rng) -> (View, impl Fn(&Path) -> Access + use<>) {
        let (mut view, mut changes) = (View::default(), Vec::new());
        for _ in 0..8 {
            let access = [Access::None, Access::Read, Access::Write][random.usize(0..3)];
            let (path, grant) = (random_path(random), random.bool());
            if grant {
                view.grant(&path, access)
            } else {
                view.cap(&path, access)
            }
            changes.push((path, grant, access));
        }
        (view, move |path: &Path| {
            let above = changes.iter().filter(|(root, ..)| path.starts_with(root));
            above.fold(Access::None, |had, &(_, grant, access)| if grant { had.max(access) } else { had.min(access) })
        })
    }

    #[test]
    fn an_intersection_allows_exactly_what_both_sides_do() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let ((one, first), (other, second)) = (random_view(&mut random), random_view(&mut random));
            let both = one.intersection(other);
            for path in std::iter::repeat_with(|| random_path(&mut random)).take(10) {
                assert_eq!(both.access(&path), first(&path).min(second(&path)), "{path:?} in {both:?}");
                let untidy = path.to_string_lossy().replace('/', "//./") + "/";
                assert_eq!(both.access(untidy.as_ref()), both.access(&path));
            }
        }
    }
}
