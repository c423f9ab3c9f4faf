//! Turns images, PDFs and web pages into what a model can take in.
//!
//! The parsers get strangers' bytes, so they run in a process of their own, with no keys and with
//! limits: a file that crashes or stalls one fails a call and not the task.

use std::io::{self, Write};
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use base64::Engine;
use rustix::process::{Resource, Rlimit, setrlimit};
use tokio::io::AsyncWriteExt;

use super::{Caller, Output};
use crate::task::conversation::Image;

const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
/// As base64 this is 5 MB, which every provider takes.
const MOST_IMAGE_BYTES: usize = 3_750_000;
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// Text can begin like an image, but never has a zero byte.
fn image_type(start: &[u8]) -> Option<&'static str> {
    infer::get(start).map(|kind| kind.mime_type()).filter(|kind| IMAGE_TYPES.contains(kind) && start.contains(&0))
}

/// `None` for what a provider would not take as an image.
pub(super) fn image(bytes: &[u8]) -> Option<Image> {
    let media_type = image_type(bytes).filter(|_| bytes.len() <= MOST_IMAGE_BYTES)?.into();
    Some(Image { media_type, base64: base64::engine::general_purpose::STANDARD.encode(bytes) })
}

pub fn is_document(start: &[u8]) -> bool {
    start.starts_with(b"%PDF-") || image_type(start).is_some()
}

/// An image, a PDF's text, or text as its byte-order mark says.
pub(super) async fn document(bytes: Vec<u8>, caller: Caller) -> Result<Output, String> {
    match image_type(&bytes) {
        Some(_) if caller == Caller::Script => Err("is an image, which only a model can read".into()),
        Some(media_type) => {
            let image = image(&bytes).ok_or("is an image of over 3.75 MB. Make a smaller copy with `shell`")?;
            Ok(Output { text: format!("An image ({media_type}, {} bytes).", bytes.len()), image: Some(image) })
        }
        None if bytes.starts_with(b"%PDF-") => match apart("pdf", bytes).await? {
            text if text.trim().is_empty() => Err("is a PDF without text; it may be a scan".into()),
            text => Ok(text.into()),
        },
        None => Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned().into()),
    }
}

pub(super) async fn apart(kind: &str, bytes: Vec<u8>) -> Result<String, String> {
    let convert = async {
        let mut command = tokio::process::Command::from(crate::sandbox::own_command()?);
        command.args(["__convert", kind]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.kill_on_drop(true).spawn()?;
        child.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?.write_all(&bytes).await?;
        child.wait_with_output().await
    };
    let output = tokio::time::timeout(TIME_LIMIT, convert)
        .await
        .ok()
        .and_then(Result::ok)
        .filter(|output| output.status.success());
    let text = output.and_then(|output| {
        serde_json::Deserializer::from_slice(output.stdout.rsplit(|&byte| byte == 0).next()?).into_iter().next()?.ok()
    });
    text.ok_or(format!("could not be read as {}; it is damaged, encrypted or too complex", kind.to_uppercase()))
}

/// The whole life of `eva __convert KIND`.
pub fn convert_main(kind: &str) -> ExitCode {
    for (resource, most) in [(Resource::Data, 2 << 30), (Resource::Cpu, TIME_LIMIT.as_secs()), (Resource::Core, 0)] {
        let _ = setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) });
    }
    let Ok(bytes) = crate::text::read_bytes(io::stdin(), super::read::WHOLE_FILE_LIMIT) else {
        return ExitCode::FAILURE;
    };
    let text = if kind == "pdf" {
        pdf_extract::extract_text_from_mem(&bytes).ok()
    } else {
        let converter = htmd::HtmlToMarkdown::builder().skip_tags(vec!["script", "style", "svg", "template"]).build();
        converter.convert(&*String::from_utf8_lossy(&bytes)).ok()
    };
    // The zero byte sets the text apart from anything that a parser has printed.
    let written = text.and_then(|text| write!(io::stdout(), "\0{}", serde_json::Value::from(text.trim())).ok());
    written.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
