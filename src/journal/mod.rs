//! Journals: append-only JSON Lines files in which each line's hash covers all before it.
//!
//! A line is a JSON object whose last member is `"hash"`: the SHA-256, in hex, of the previous
//! line's hash followed by this line up to that member. The first line gives the format. Bytes after
//! the last newline are a write that a crash cut short; readers skip them and the next writer
//! removes them.

pub mod audit;
mod reader;
pub mod relay;
mod writer;

use sha2::{Digest, Sha256};

pub use reader::{Position, Reader};
pub use writer::Writer;

pub const FORMAT: u32 = 1;

const HASH_KEY: &[u8] = b",\"hash\":\"";
const HASH_LENGTH: usize = 64;
const LINE_END: &[u8] = b"\"}\n";
/// The length of what follows a line's own members.
const SEAL_LENGTH: usize = HASH_KEY.len() + HASH_LENGTH + LINE_END.len();

#[derive(serde::Serialize, serde::Deserialize)]
struct Header {
    format: u32,
}

fn link(previous: &str, members: &[u8]) -> String {
    hex::encode(Sha256::new().chain_update(previous).chain_update(members).finalize())
}

/// Splits a whole line into its members and the hash that it claims.
fn unseal(line: &[u8]) -> Option<(&[u8], &str)> {
    let (members, seal) = line.split_at(line.len().checked_sub(SEAL_LENGTH)?);
    let hash = seal.strip_prefix(HASH_KEY)?.strip_suffix(LINE_END)?;
    Some((members, str::from_utf8(hash).ok()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::{Value, json};
    use std::path::Path;

    fn numbers(path: &Path) -> crate::error::Result<Vec<u64>> {
        let mut reader = Reader::open(path)?;
        let records = std::iter::from_fn(|| reader.next::<Value>().transpose());
        records.map(|record| Ok(record?["n"].as_u64().unwrap())).collect()
    }

    fn write(path: &Path, numbers: std::ops::Range<u64>) {
        let mut writer = Writer::open(path).unwrap();
        numbers.for_each(|n| writer.append(json!({"n": n, "text": "é\n".repeat(n as usize)}).to_string()).unwrap());
    }

    #[test]
    fn any_prefix_loads_and_can_be_continued() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("journal");
        write(&path, 0..3);
        let whole = std::fs::read(&path).unwrap();
        for length in 0..=whole.len() {
            std::fs::write(&path, &whole[..length]).unwrap();
            let kept = whole[..length].iter().filter(|&&byte| byte == b'\n').count().saturating_sub(1) as u64;
            assert_eq!(numbers(&path).unwrap(), Vec::from_iter(0..kept));
            write(&path, kept..kept + 1);
            assert_eq!(numbers(&path).unwrap(), Vec::from_iter(0..=kept));
        }
    }

    #[test]
    fn any_changed_byte_is_noticed() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("journal");
        write(&path, 0..3);
        let whole = std::fs::read(&path).unwrap();
        for at in 0..whole.len() - 1 {
            let mut changed = whole.clone();
            changed[at] ^= 1;
            std::fs::write(&path, changed).unwrap();
            assert!(numbers(&path).is_err(), "byte {at}");
        }
    }

    #[test]
    fn a_newer_format_is_refused_untouched() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("journal");
        let line = format!("{{\"format\":2,\"hash\":\"{}\"}}\nhalf", link("", b"{\"format\":2"));
        std::fs::write(&path, &line).unwrap();
        assert!(numbers(&path).unwrap_err().to_string().contains("newer"));
        assert!(Writer::open(&path).is_err());
        assert_eq!(std::fs::read_to_string(&path).unwrap(), line);
    }
}
