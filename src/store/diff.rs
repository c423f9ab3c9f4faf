//! Changes as a patch in git's format.

use std::time::Duration;

use serde::Serialize;

use super::{Change, Node, Store};

const MOST_SHOWN_BYTES: usize = 4 << 20;

#[derive(Serialize)]
pub struct Patch {
    pub path: String,
    /// `added`, `changed` or `deleted`.
    pub change: &'static str,
    pub added: usize,
    pub removed: usize,
    pub patch: String,
}

/// One for each file or link. As for git, a folder by itself is no change.
pub fn patches<'a>(store: &'a Store, changes: Vec<Change<'a>>) -> impl Iterator<Item = Patch> + 'a {
    changes.into_iter().filter_map(|Change { path, before, after }| {
        let [before, after] = [before, after].map(|node| node.filter(|node| !node.kind().is_dir()));
        (before != after).then(|| patch(store, path, before, after))
    })
}

fn patch(store: &Store, path: &std::path::Path, before: Option<Node>, after: Option<Node>) -> Patch {
    let name = |side: &str| match path.to_str() {
        Some(path) if !path.contains(|c: char| c.is_control() || c == '"' || c == '\\') => format!("{side}/{path}"),
        _ => {
            let quoted = |byte: &u8| {
                if byte.is_ascii_alphanumeric() || b"/._- ".contains(byte) {
                    char::from(*byte).into()
                } else {
                    format!("\\{byte:03o}")
                }
            };
            format!("\"{side}/{}\"", path.as_os_str().as_encoded_bytes().iter().map(quoted).collect::<String>())
        }
    };
    let (change, modes) = match (before, after) {
        (Some(old), Some(new)) if old.mode == new.mode => ("changed", String::new()),
        (Some(old), Some(new)) => ("changed", format!("old mode {:o}\nnew mode {:o}\n", old.mode, new.mode)),
        (Some(old), None) => ("deleted", format!("deleted file mode {:o}\n", old.mode)),
        (None, new) => ("added", format!("new file mode {:o}\n", new.map_or(0, |new| new.mode))),
    };
    let [old_name, new_name] =
        [(before, "a"), (after, "b")].map(|(node, side)| node.map_or("/dev/null".into(), |_| name(side)));
    let text = |node: Option<Node>| {
        let bytes = node.map_or(Some(Vec::new()), |node| store.get(node.digest).ok())?;
        String::from_utf8(bytes).ok().filter(|text| text.len() <= MOST_SHOWN_BYTES && !text.contains('\0'))
    };
    let hunks = text(before).zip(text(after)).map(|(old, new)| {
        // To git, a lone `\r` ends no line.
        let [old, new] = [&old, &new].map(|text| text.split_inclusive('\n').collect::<Vec<_>>());
        let diff = similar::TextDiff::configure()
            .timeout(Duration::from_secs(1))
            .newline_terminated(true)
            .diff_slices(&old, &new);
        diff.unified_diff().to_string()
    });
    let count = |mark| hunks.iter().flat_map(|hunks| hunks.lines()).filter(|line| line.starts_with(mark)).count();
    let body = match &hunks {
        Some(hunks) if hunks.is_empty() => String::new(),
        Some(hunks) => format!("--- {old_name}\n+++ {new_name}\n{hunks}"),
        None => format!("Binary files {old_name} and {new_name} differ\n"),
    };
    let patch = format!("diff --git {} {}\n{modes}{body}", name("a"), name("b"));
    Patch { change, added: count('+'), removed: count('-'), patch, path: path.to_string_lossy().into() }
}

/// What a line of a patch is, for whoever gives it a colour.
pub fn kind_of(line: &str) -> &'static str {
    let is_name = ["--- a/", "+++ b/", "--- /dev/null", "+++ /dev/null"].iter().any(|start| line.starts_with(start));
    match line.chars().next() {
        Some('+') if !is_name => "added",
        Some('-') if !is_name => "removed",
        Some(' ') | None => "same",
        _ => "head",
    }
}
