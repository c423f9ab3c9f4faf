//! `edit`: changes one place in a file, and no other byte.

use std::path::PathBuf;

use memchr::memmem;
use serde::Deserialize;
use serde_json::json;

use super::read::WHOLE_FILE_LIMIT;
use super::{Invocation, ToolResult, failed_on, parameters};
use crate::gate::WriteFile;
use crate::model::ToolSpec;
use crate::text;

pub fn spec() -> ToolSpec {
    ToolSpec {
        name: "edit",
        description: "Replace old, which must occur exactly once in the file, with new.",
        parameters: parameters(json!({"path": "string", "old": "string", "new": "string"})),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    path: PathBuf,
    old: String,
    new: String,
}

pub(super) fn run(invocation: &Invocation) -> ToolResult {
    let Arguments { path, old, new } = invocation.arguments()?;
    super::write::refuse_masks(invocation, &new)?;
    let permit = invocation.admit(|| WriteFile(path.clone()))?;
    let edit = || {
        let file = permit.open()?;
        let (edited, line) =
            edit_file(&text::read_bytes(&file, WHOLE_FILE_LIMIT)?, &old, &new).map_err(std::io::Error::other)?;
        permit.replace(&edited, Some(&file.metadata()?)).map(|()| line)
    };
    let line = edit().map_err(failed_on(format!("{} is unchanged", path.display())))?;
    Ok(format!("Edited {} at line {line}.", path.display()).into())
}

/// The new bytes, and the line of the change.
fn edit_file(bytes: &[u8], old: &str, new: &str) -> Result<(Vec<u8>, usize), String> {
    let encode = match bytes {
        [0xff, 0xfe, ..] => u16::to_le_bytes,
        [0xfe, 0xff, ..] => u16::to_be_bytes,
        _ if str::from_utf8(bytes).is_ok() || (old.is_ascii() && new.is_ascii()) => {
            return replace_once(bytes, old, new);
        }
        _ => {
            return Err(
                "it is not UTF-8, so `old` and `new` must be ASCII. Use iconv through `shell` for other text.".into()
            );
        }
    };
    let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes);
    if malformed {
        return Err("it is damaged UTF-16.".into());
    }
    let (edited, line) = replace_once(text.as_bytes(), old, new)?;
    Ok(([0xfeff].into_iter().chain(String::from_utf8_lossy(&edited).encode_utf16()).flat_map(encode).collect(), line))
}

/// Either line end in `old` matches either in the file, and `new` gets those of the place.
fn replace_once(bytes: &[u8], old: &str, new: &str) -> Result<(Vec<u8>, usize), String> {
    let (old, new) = (old.replace("\r\n", "\n"), new.replace("\r\n", "\n"));
    if old.is_empty() {
        return Err("`old` is empty. Use `write` for a new file.".into());
    }
    // The places of the line ends that lose their `\r`, counted without it.
    let (mut plain, mut shortened) = (Vec::with_capacity(bytes.len()), Vec::new());
    for line in bytes.split_inclusive(|&byte| byte == b'\n') {
        match line.strip_suffix(b"\r\n") {
            Some(bare) => {
                plain.extend([bare, b"\n"].concat());
                shortened.push(plain.len() - 1);
            }
            None => plain.extend(line),
        }
    }
    let line_of = |at: usize| memchr::memchr_iter(b'\n', &plain[..at]).count() + 1;
    let start = memmem::find(&plain, old.as_bytes())
        .ok_or("`old` does not occur in it. Read it again and copy the text exactly.")?;
    if let Some(gap) = memmem::find(&plain[start + 1..], old.as_bytes()) {
        let (first, second) = (line_of(start), line_of(start + 1 + gap));
        return Err(format!(
            "`old` occurs more than once, first at lines {first} and {second}. Include more of the text around it."
        ));
    }
    let nearest_end = memchr::memchr(b'\n', &plain[start..]).map(|at| start + at).or(memchr::memrchr(b'\n', &plain));
    let new = if nearest_end.is_some_and(|at| shortened.binary_search(&at).is_ok()) {
        new.replace('\n', "\r\n")
    } else {
        new
    };
    let original = |at: usize| at + shortened.partition_point(|&end| end < at);
    Ok(([&bytes[..original(start)], new.as_bytes(), &bytes[original(start + old.len())..]].concat(), line_of(start)))
}

#[cfg(test)]
mod tests {
    use super::edit_file;

    #[test]
    fn every_other_byte_stays() {
        let wide = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
        let cases: [(&[u8], &str, &str, &[u8]); 6] = [
            (b"a\r\nb\r\nc\nd", "a\nb", "1\n2", b"1\r\n2\r\nc\nd"),
            (b"a\r\nb\r\nc\nd\n", "c", "1\n2", b"a\r\nb\r\n1\n2\nd\n"),
            (b"a\r\nb\r\nc", "\nb\n", "\n", b"a\r\nc"),
            (b"\xef\xbb\xbfa\r\nb", "b", "b\nc", b"\xef\xbb\xbfa\r\nb\r\nc"),
            (b"caf\xe9 = 1\n", "= 1", "= 2", b"caf\xe9 = 2\n"),
            (&wide("\u{feff}é\r\nx"), "é\nx", "总\ny", &wide("\u{feff}总\r\ny")),
        ];
        for (before, old, new, after) in cases {
            assert_eq!(edit_file(before, old, new).unwrap().0, after, "{old:?}");
        }
    }

    #[test]
    fn doubt_changes_nothing() {
        assert!(edit_file(b"aaa", "aa", "b").unwrap_err().contains("more than once"));
        assert!(edit_file(b"caf\xe9 x", "x", "é").unwrap_err().contains("not UTF-8"));
        assert!(edit_file(b"a", "", "b").is_err() && edit_file(b"a", "b", "c").is_err());
    }
}
