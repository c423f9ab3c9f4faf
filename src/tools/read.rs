//! `read`: text by lines, an image as an image, a PDF as its text, a folder as its names.

use std::borrow::Cow;
use std::io::{self, BufRead, BufReader, Read};
use std::path::PathBuf;

use serde::Deserialize;
use serde_json::json;

use super::{Caller, Invocation, Output, ToolError, ToolResult, failed_on, lenient_count, parameters};
use crate::convert;
use crate::gate::ReadFile;
use crate::model::ToolSpec;
use crate::text;

/// The largest file that is read whole: to be edited, converted or decoded.
pub const WHOLE_FILE_LIMIT: u64 = convert::LIMIT;

pub fn spec() -> ToolSpec {
    ToolSpec {
        name: "read",
        description: "Read a text file, image, PDF or folder. offset: first line, from 1. limit: lines.",
        parameters: parameters(json!({"path": "string", "offset?": "integer", "limit?": "integer"})),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Arguments {
    path: PathBuf,
    #[serde(default, deserialize_with = "lenient_count")]
    offset: Option<u64>,
    #[serde(default, deserialize_with = "lenient_count")]
    limit: Option<u64>,
}

pub(super) async fn run(invocation: &Invocation<'_>) -> ToolResult {
    let arguments: Arguments = invocation.arguments()?;
    let permit = invocation.admit(|| ReadFile(arguments.path.clone()))?;
    let failed = |error: io::Error| failed_on(arguments.path.display())(error);
    let page = |source: &mut dyn BufRead| page(source, &arguments, invocation).map(Into::into).map_err(failed);
    let mut file = match permit.open() {
        Err(error) if error.kind() == io::ErrorKind::IsADirectory => {
            return page(&mut permit.list().map_err(failed)?.join("\n").as_bytes());
        }
        opened => BufReader::with_capacity(64 << 10, opened.map_err(failed)?),
    };
    let start = file.fill_buf().map_err(failed)?;
    let marked = encoding_rs::Encoding::for_bom(start).map(|(encoding, _)| encoding);
    if convert::is_document(start) || marked.is_some_and(|encoding| encoding != encoding_rs::UTF_8) {
        let bytes = text::read_bytes(file, WHOLE_FILE_LIMIT).map_err(failed)?;
        let output = document(bytes, invocation.caller).await.map_err(failed_on(arguments.path.display()))?;
        return if output.image.is_some() { Ok(output) } else { page(&mut output.text.as_bytes()) };
    }
    if start.contains(&0) {
        return Err(ToolError::Failed(format!("{} is not text. Use `shell` to inspect it.", arguments.path.display())));
    }
    file.consume(if marked.is_some() { 3 } else { 0 });
    page(&mut file)
}

/// Memory stays bounded however long the file or a line of it is.
fn page(source: &mut dyn BufRead, arguments: &Arguments, invocation: &Invocation) -> io::Result<String> {
    let first = arguments.offset.unwrap_or(1).max(1);
    for line in 1..first {
        if source.skip_until(b'\n')? == 0 {
            return Err(io::Error::other(format!("has only {} lines", line - 1)));
        }
    }
    let room = match invocation.caller {
        Caller::Model { room } => room,
        Caller::Script => text::INPUT_LIMIT as usize,
    };
    let (mut text, mut line, mut lines, mut foreign) = (String::new(), Vec::new(), 0, false);
    // The margin lets a key that crosses the limit be masked before the cut.
    let mut source = source.take(room as u64 + 1000);
    while lines < arguments.limit.filter(|limit| *limit > 0).unwrap_or(u64::MAX)
        && source.read_until(b'\n', &mut line)? > 0
    {
        let decoded = String::from_utf8_lossy(&line);
        if text.len() + decoded.len() > room {
            break;
        }
        (lines, foreign) = (lines + 1, foreign || matches!(decoded, Cow::Owned(_)));
        text += &decoded;
        line.clear();
    }
    if invocation.caller == Caller::Script {
        return match (line.is_empty(), foreign) {
            (false, _) => Err(io::Error::other(format!(
                "is over {}; read it in parts with offset and limit",
                bytesize::ByteSize(room as u64)
            ))),
            (_, true) => Err(io::Error::other("is not UTF-8; convert it with iconv through `shell`")),
            _ => Ok(text),
        };
    }
    if lines == 0 && !line.is_empty() {
        let start = invocation.task.secrets.mask(String::from_utf8_lossy(&line));
        text = format!(
            "{}\n[Line {first} is cut here. Use `shell` to see more of it, or offset={} for the next.]",
            text::head(&start, room),
            first + 1
        );
    } else if !line.is_empty() || !source.fill_buf()?.is_empty() {
        text += &format!("[Lines {first} to {}. Go on with offset={}.]", first + lines - 1, first + lines);
    }
    if foreign {
        text += "\n[This file is not UTF-8; its other bytes show as \u{fffd}. `edit` keeps them, `write` would not.]";
    }
    Ok(if text.is_empty() { "(empty)".into() } else { text })
}

/// An image, a PDF's text, or text as its byte-order mark says.
pub(super) async fn document(bytes: Vec<u8>, caller: Caller) -> Result<Output, String> {
    match convert::image_type(&bytes) {
        Some(_) if caller == Caller::Script => Err("is an image, which only a model can read".into()),
        Some(media_type) => {
            let image =
                convert::image(&bytes).ok_or("is an image of over 3.75 MB. Make a smaller copy with `shell`")?;
            Ok(Output { text: format!("An image ({media_type}, {} bytes).", bytes.len()), image: Some(image) })
        }
        None if bytes.starts_with(b"%PDF-") => match convert::apart("pdf", bytes).await? {
            text if text.trim().is_empty() => Err("is a PDF without text; it may be a scan".into()),
            text => Ok(text.into()),
        },
        None => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned().into()),
    }
}
