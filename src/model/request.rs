//! Builds a request's body without encoding the conversation again at each step.

use serde_json::Value;

use super::Model;
use crate::task::conversation::Turn;

pub struct ToolSpec {
    pub name: &'static str,
    pub description: &'static str,
    pub parameters: Value,
}

#[derive(Default)]
pub struct Prompt<'a> {
    pub system: &'a str,
    pub tools: &'a [ToolSpec],
    pub turns: &'a [Turn],
    /// For the task's own conversation: how often it has been rewritten. While that stays the same,
    /// it has only grown.
    pub rewrites: Option<u64>,
}

/// A body that lacks only its end.
#[derive(Default, Clone)]
pub struct Request {
    body: Vec<u8>,
    /// How much more the images take on the wire than they count for.
    image_excess: u64,
    /// The bytes of text in it that every model reads, so without reasoning and syntax.
    pub(super) plain_bytes: u64,
}

/// The encoded start of the task's conversation.
#[derive(Default)]
pub(super) struct Transcript {
    rewrites: Option<u64>,
    turns: usize,
    start: Request,
}

impl Request {
    /// The size from which its tokens are estimated.
    pub fn bytes(&self) -> u64 {
        const END: u64 = 40;
        (self.body.len() as u64 + END).saturating_sub(self.image_excess)
    }

    fn push(&mut self, entry: &Value) {
        if self.body.last() != Some(&b'[') {
            self.body.push(b',');
        }
        let _ = serde_json::to_writer(&mut self.body, entry);
    }

    pub(super) fn finish(mut self, output_limit: Option<(&str, u64)>) -> Vec<u8> {
        let limit = output_limit.map(|(key, tokens)| format!(",\"{key}\":{tokens}")).unwrap_or_default();
        self.body.extend(format!("]{limit}}}").bytes());
        self.body
    }
}

impl Model {
    pub fn request(&self, prompt: &Prompt) -> Request {
        let (mut own, mut alone) = (self.transcript.borrow_mut(), Transcript::default());
        let transcript = if prompt.rewrites.is_some() { &mut *own } else { &mut alone };
        if transcript.rewrites != prompt.rewrites || transcript.start.body.is_empty() {
            *transcript = Transcript { rewrites: prompt.rewrites, turns: 0, start: self.opening(prompt) };
        }
        // The last turn can still grow, and carries the mark for the provider's cache.
        while transcript.turns + 1 < prompt.turns.len() {
            transcript.turns += 1;
            self.add_turn(&mut transcript.start, &prompt.turns[..transcript.turns], false);
        }
        let last = prompt.turns.last().map_or(0, |turn| turn.results().iter().map(|result| result.text.len()).sum());
        let mut request =
            Request { body: Vec::with_capacity(transcript.start.body.len() + 2 * last + 1024), ..transcript.start };
        request.body.extend_from_slice(&transcript.start.body);
        self.add_turn(&mut request, prompt.turns, true);
        request
    }

    fn opening(&self, prompt: &Prompt) -> Request {
        let mut head = self.format().head(self, prompt);
        if let Some(members) = head.as_object_mut() {
            members.retain(|_, value| !(value.is_null() || value.as_array().is_some_and(Vec::is_empty)));
            members.extend(self.extra.clone());
        }
        let (key, first) = self.format().list(prompt);
        let mut body = head.to_string();
        body.pop();
        let mut request = Request {
            body: format!("{body},\"{key}\":[").into(),
            image_excess: 0,
            plain_bytes: prompt.system.len() as u64,
        };
        first.inspect(|first| request.push(first));
        request
    }

    fn add_turn(&self, request: &mut Request, turns: &[Turn], newest: bool) {
        self.format().turn(self, turns, newest).iter().for_each(|entry| request.push(entry));
        match turns.last() {
            Some(Turn::User(inputs)) => {
                request.plain_bytes += inputs.texts.iter().map(|text| text.text.len() as u64).sum::<u64>();
                for result in &inputs.results {
                    request.plain_bytes += result.text.len() as u64;
                    let image = result.image.as_ref().map_or(0, |image| image.base64.len());
                    request.image_excess += image.saturating_sub(result.bytes()) as u64;
                }
            }
            Some(Turn::Assistant(reply)) => request.plain_bytes += reply.text.len() as u64,
            None => {}
        }
    }
}

impl crate::task::conversation::Image {
    pub(super) fn data_url(&self) -> String {
        format!("data:{};base64,{}", self.media_type, self.base64)
    }
}

impl crate::task::conversation::Inputs {
    /// The texts as one, since some chat templates refuse two messages of the user in a row.
    pub(super) fn joined_text(&self) -> Option<String> {
        let texts: Vec<_> = self.texts.iter().map(|text| text.text.as_str()).collect();
        (!texts.is_empty()).then(|| texts.join("\n\n"))
    }
}
