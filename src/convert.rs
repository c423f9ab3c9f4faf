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

use crate::task::conversation::Image;

const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];
/// As base64 this is 5 MB, which every provider takes.
const MOST_IMAGE_BYTES: usize = 3_750_000;
pub const LIMIT: u64 = 64 << 20;
const TIME_LIMIT: Duration = Duration::from_secs(30);

/// Text can begin like an image, but never has a zero byte.
pub fn image_type(start: &[u8]) -> Option<&'static str> {
    infer::get(start).map(|kind| kind.mime_type()).filter(|kind| IMAGE_TYPES.contains(kind) && start.contains(&0))
}

/// `None` for what a provider would not take as an image.
pub fn image(bytes: &[u8]) -> Option<Image> {
    let media_type = image_type(bytes).filter(|_| bytes.len() <= MOST_IMAGE_BYTES)?.into();
    Some(Image { media_type, base64: base64::engine::general_purpose::STANDARD.encode(bytes) })
}

pub fn is_document(start: &[u8]) -> bool {
    start.starts_with(b"%PDF-") || image_type(start).is_some()
}

pub async fn apart(kind: &str, bytes: Vec<u8>) -> Result<String, String> {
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
    text.ok_or(format!(
        "could not be read as {}; it is damaged, encrypted or too complex",
        kind.trim_end_matches("-pages").to_uppercase()
    ))
}

/// The whole life of `eva __convert KIND`.
pub fn convert_main(kind: &str) -> ExitCode {
    for (resource, most) in [(Resource::Data, 2 << 30), (Resource::Cpu, TIME_LIMIT.as_secs()), (Resource::Core, 0)] {
        let _ = setrlimit(resource, Rlimit { current: Some(most), maximum: Some(most) });
    }
    let Ok(bytes) = crate::text::read_bytes(io::stdin(), LIMIT) else {
        return ExitCode::FAILURE;
    };
    let text = if kind == "pdf" {
        pdf_extract::extract_text_from_mem(&bytes).ok()
    } else if kind == "pdf-pages" {
        pdf_extract::extract_text_from_mem_by_pages(&bytes).ok().map(|pages| pages.join("\n\u{c}\n"))
    } else {
        let converter = htmd::HtmlToMarkdown::builder().skip_tags(vec!["script", "style", "svg", "template"]).build();
        converter.convert(&*String::from_utf8_lossy(&bytes)).ok()
    };
    // The zero byte sets the text apart from anything that a parser has printed.
    let written = text
        .and_then(|text| write!(io::stdout(), "\0{}", serde_json::Value::from(text.trim_matches([' ', '\n']))).ok());
    written.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
