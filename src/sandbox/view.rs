//! What of the file system an agent may read and write. The file tools and both sandbox levels
//! enforce this one description.

use std::collections::BTreeMap;
use std::ops::Bound;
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
    rules: BTreeMap<PathBuf, Access>,
    /// Symbolic links through which granted paths are usually reached, with what each says.
    pub links: BTreeMap<PathBuf, PathBuf>,
}

impl View {
    pub fn access(&self, path: &Path) -> Access {
        path.ancestors().find_map(|above| self.rules.get(above).copied()).unwrap_or(Access::None)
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
        self.rules.insert(path.into(), access);
    }

    fn change(&mut self, path: &Path, change: impl Fn(Access) -> Access) {
        self.set(path, self.access(path));
        let from_here = self.rules.range_mut::<Path, _>((Bound::Included(path), Bound::Unbounded));
        from_here.take_while(|(rule, _)| rule.starts_with(path)).for_each(|(_, access)| *access = change(*access));
    }

    /// What both views allow.
    pub fn intersection(mut self, other: Self) -> Self {
        let paths = self.rules.keys().chain(other.rules.keys());
        self.rules = paths.map(|path| (path.clone(), self.access(path).min(other.access(path)))).collect();
        self.links.extend(other.links);
        self
    }

    /// The places where access changes, each before those beneath it.
    pub fn boundaries(&self) -> impl Iterator<Item = (&Path, Access)> {
        let rules = self.rules.iter().map(|(path, access)| (path.as_path(), *access));
        rules.filter(|(path, access)| *access != self.inherited(path))
    }

    pub fn writable(&self) -> impl Iterator<Item = &Path> {
        self.boundaries().filter(|(_, access)| *access == Access::Write).map(|(path, _)| path)
    }

    /// Whether `path` lies strictly inside a writable folder, whatever its own access.
    pub fn is_exposed(&self, path: &Path) -> bool {
        path.ancestors().skip(1).any(|above| self.rules.get(above) == Some(&Access::Write))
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
            }
        }
    }
}
