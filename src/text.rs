//! Reading the files that people write, and making anybody's text safe to show.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use bytesize::ByteSize;
use serde::de::DeserializeOwned;

/// The largest task or message.
pub const INPUT_LIMIT: u64 = 16 << 20;
/// The largest config, policy, `task.json`, schema or script.
pub const SETTINGS_LIMIT: u64 = 1 << 20;

pub fn read_bytes(source: impl Read, limit: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::with_capacity(1024);
    source.take(limit + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > limit {
        return Err(io::Error::other(format!("larger than the limit of {}", ByteSize(limit))));
    }
    Ok(bytes)
}

/// Reads UTF-8, or what a byte-order mark names, with every line end as `\n`.
pub fn read(source: impl Read, limit: u64) -> io::Result<String> {
    let bytes = read_bytes(source, limit)?;
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let bad = if malformed { text.find(char::REPLACEMENT_CHARACTER) } else { text.find('\0') };
    if let Some(at) = bad {
        let line = text[..at].matches('\n').count() + 1;
        return Err(io::Error::other(format!("line {line} is not UTF-8 text; save the file as UTF-8")));
    }
    // Among newlines a lone `\r` is content, as in a progress bar's log.
    Ok(if text.contains('\n') { text.replace("\r\n", "\n") } else { text.replace('\r', "\n") })
}

/// The last bytes of a log, whatever they are.
pub fn read_end(mut file: File, bytes: u64) -> io::Result<String> {
    let start = file.metadata()?.len().saturating_sub(bytes);
    io::Seek::seek(&mut file, io::SeekFrom::Start(start))?;
    Ok(String::from_utf8_lossy(&read_bytes(file.take(bytes), bytes)?).into())
}

/// Reads a settings file that may be absent.
pub fn read_optional(path: &Path) -> io::Result<Option<String>> {
    optional(open(path))?.map(|file| read(file, SETTINGS_LIMIT)).transpose()
}

/// Follows links, and does not wait for a FIFO's writer.
pub fn open(path: &Path) -> io::Result<File> {
    let file =
        std::os::unix::fs::OpenOptionsExt::custom_flags(File::options().read(true), libc::O_NONBLOCK).open(path)?;
    file.metadata()?.is_file().then_some(file).ok_or_else(|| io::Error::other("is not a regular file"))
}

/// A JSON string as it is, and anything else as JSON.
pub fn of_value(value: &serde_json::Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), Into::into)
}

pub fn optional<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Parses JSON that may have comments and trailing commas. An error names the key and the line.
pub fn parse_json<T: DeserializeOwned>(text: &str) -> Result<T, String> {
    let mut bare = text.to_owned();
    json_strip_comments::strip(&mut bare).map_err(|_| "a comment is not closed, or a `/` stands alone")?;
    let mut json = serde_json::Deserializer::from_str(&bare);
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| error.to_string())?;
    json.end().map_err(|error| error.to_string())?;
    Ok(value)
}

/// Escapes the control characters with which text could drive a terminal or fake a line break.
pub fn printable(text: &str) -> Cow<'_, str> {
    let harmful = |c: char| {
        (c.is_control() && c != '\n' && c != '\t') || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
    };
    if !text.contains(harmful) {
        return text.into();
    }
    let mut shown = String::with_capacity(text.len());
    for c in text.replace("\r\n", "\n").chars() {
        if harmful(c) { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown.into()
}

pub fn head(text: &str, bytes: usize) -> &str {
    &text[..text.floor_char_boundary(bytes)]
}

pub fn tail(text: &str, bytes: usize) -> &str {
    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
}

/// Keeps `bytes` of the start and the end of a longer text, with `note` where the middle was.
pub fn clip<'a>(text: &'a str, bytes: usize, note: &str) -> Cow<'a, str> {
    if text.len() <= bytes {
        return text.into();
    }
    format!("{}\n[... {note} ...]\n{}", head(text, bytes / 2), tail(text, bytes / 2)).into()
}

/// The start of a text on one line.
pub fn one_line(text: &str, bytes: usize) -> String {
    let start = head(text, bytes);
    let more = if start.len() < text.len() { "..." } else { "" };
    start.split_whitespace().collect::<Vec<_>>().join(" ") + more
}

/// The inside of a Markdown code fence, or the text itself when it is not one.
pub fn unfenced(text: &str) -> &str {
    let text = text.trim();
    let inside = text.strip_prefix("```").and_then(|rest| rest.strip_suffix("```"));
    inside.map_or(text, |inside| inside.split_once('\n').map_or(inside, |(_language, body)| body).trim())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_marked_encoding_reads_like_clean_text() {
        let wide = |bytes: fn(u16) -> [u8; 2]| "\u{feff}总 é\r\nb".encode_utf16().flat_map(bytes).collect::<Vec<_>>();
        for saved in ["\u{feff}总 é\r\nb".into(), "总 é\rb".into(), wide(u16::to_le_bytes), wide(u16::to_be_bytes)]
        {
            assert_eq!(read(&saved[..], 100).unwrap(), "总 é\nb");
        }
    }

    #[test]
    fn other_bytes_are_refused_with_their_line() {
        assert!(read(&b"ok\ncaf\xe9"[..], 100).unwrap_err().to_string().contains("line 2"));
        assert!(read(&b"o\0k\0"[..], 100).is_err());
        assert!(read(io::repeat(b'x'), 1024).unwrap_err().to_string().contains("1.0 KiB"));
    }

    #[test]
    fn escapes_do_not_reach_a_terminal() {
        assert_eq!(printable("a\x1b[2J\rb\r\n\u{9b}\té"), "a\\u{1b}[2J\\rb\n\\u{9b}\té");
    }

    #[test]
    fn clipping_respects_characters() {
        assert_eq!(clip("ééééé", 6, "cut"), "é\n[... cut ...]\né");
    }
}
