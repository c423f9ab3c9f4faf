//! A conversation with a model, in no provider's format.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::event::{Ended, Rewrite};

/// A shorter result would gain nothing by becoming a pointer.
const WORTH_SHRINKING: usize = 400;
/// What an image counts for, as providers price it by its area and cap that.
const IMAGE_BYTES: usize = 6000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Call {
    pub id: String,
    pub name: String,
    /// An object, or as a string whatever the model wrote that is not one.
    pub arguments: Value,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Reply {
    pub text: String,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub calls: Vec<Call>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub native: Option<Native>,
}

/// The reply as its provider wants it back, with reasoning and signatures untouched.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Native {
    pub provider: String,
    pub content: Value,
    /// What came before it has been rewritten since, which voids a signature that covers the prefix.
    #[serde(skip)]
    pub moved: bool,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Image {
    pub media_type: String,
    pub base64: String,
}

#[derive(Debug, Clone)]
pub struct ToolResult {
    pub id: String,
    /// Of its record, which also names the file that keeps it once it has shrunk.
    pub seq: u64,
    pub text: String,
    pub image: Option<Image>,
    pub ended: Ended,
}

impl ToolResult {
    pub fn can_shrink(&self) -> bool {
        self.text.len() > WORTH_SHRINKING || self.image.is_some()
    }

    pub fn bytes(&self) -> usize {
        self.text.len() + self.image.as_ref().map_or(0, |_| IMAGE_BYTES)
    }
}

#[derive(Debug, Clone)]
pub struct Text {
    pub text: String,
    /// It is the caller's, so it outlives every summary.
    pub lasting: bool,
}

/// All that the model is told between two of its replies. Providers want the results first.
#[derive(Debug, Default, Clone)]
pub struct Inputs {
    pub results: Vec<ToolResult>,
    pub texts: Vec<Text>,
}

#[derive(Debug, Clone)]
pub enum Turn {
    User(Inputs),
    Assistant(Reply),
}

impl Turn {
    pub fn results(&self) -> &[ToolResult] {
        match self {
            Self::User(inputs) => &inputs.results,
            Self::Assistant(_) => &[],
        }
    }
}

/// What the conversation needs next.
pub enum Next {
    Model,
    Call(Call),
    Answer(String),
}

/// Turns alternate, beginning with the user's. Only the last one changes, except by a rewrite.
#[derive(Debug, Default)]
pub struct Conversation {
    pub turns: Vec<Turn>,
    /// The number of rewrites so far, by which a cache of encoded turns knows that it is stale.
    pub rewrites: u64,
    /// The bytes in results that could shrink.
    pub shrinkable: usize,
}

impl Conversation {
    pub fn next(&self) -> Next {
        let (reply, answered) = match &self.turns[..] {
            [.., Turn::Assistant(reply)] if reply.calls.is_empty() => return Next::Answer(reply.text.clone()),
            [.., Turn::Assistant(reply)] => (reply, 0),
            [.., Turn::Assistant(reply), Turn::User(inputs)] => (reply, inputs.results.len()),
            _ => return Next::Model,
        };
        reply.calls.get(answered).cloned().map_or(Next::Model, Next::Call)
    }

    /// The number of calls in the last reply, and whether one of them was interrupted.
    pub fn batch(&self) -> (usize, bool) {
        let calls = self
            .turns
            .iter()
            .rev()
            .find_map(|turn| if let Turn::Assistant(reply) = turn { Some(reply.calls.len()) } else { None });
        (
            calls.unwrap_or(0),
            self.turns.last().into_iter().flat_map(Turn::results).any(|result| result.ended == Ended::Interrupted),
        )
    }

    fn inputs(&mut self) -> &mut Inputs {
        if !matches!(self.turns.last(), Some(Turn::User(_))) {
            self.turns.push(Turn::User(Inputs::default()));
        }
        match self.turns.last_mut() {
            Some(Turn::User(inputs)) => inputs,
            _ => unreachable!("a user's turn was just made the last"),
        }
    }

    pub fn say(&mut self, text: Text) {
        self.inputs().texts.push(text);
    }

    pub fn add_result(&mut self, result: ToolResult) {
        self.shrinkable += if result.can_shrink() { result.bytes() } else { 0 };
        self.inputs().results.push(result);
    }

    pub fn has_images(&self) -> bool {
        self.turns.iter().flat_map(Turn::results).any(|result| result.image.is_some())
    }

    pub fn has_reasoning(&self) -> bool {
        self.turns.iter().any(|turn| matches!(turn, Turn::Assistant(Reply { native: Some(_), .. })))
    }

    /// `dir` is the task's, and `notes` are the agent's own, which a summary must repeat.
    pub fn rewrite(&mut self, rewrite: Rewrite, dir: &Path, notes: &[String]) {
        match rewrite {
            Rewrite::Results { before } => {
                self.results(before).filter(|result| result.can_shrink()).for_each(|result| {
                    result.text = match result.image.take() {
                        Some(_) => "[An image, dropped to save space. Read its file again to see it.]".into(),
                        None => format!(
                            "[Moved to {} to save space.]",
                            dir.join(super::dir::output_name(result.seq)).display()
                        ),
                    };
                })
            }
            Rewrite::Images => self.results(usize::MAX).filter(|result| result.image.is_some()).for_each(|result| {
                result.image = None;
                result.text =
                    "[The model's provider refused this image. Use `shell` to learn what you need about it.]".into();
            }),
            Rewrite::Reasoning => self.replies().for_each(|reply| reply.native = None),
            Rewrite::Summary { before, text } => self.summarize(before, &text, notes),
        }
        self.replies().filter_map(|reply| reply.native.as_mut()).for_each(|native| native.moved = true);
        self.shrinkable =
            self.results(usize::MAX).filter(|result| result.can_shrink()).map(|result| result.bytes()).sum();
        self.rewrites += 1;
    }

    /// `before` is the place of an assistant's turn, or the end.
    fn summarize(&mut self, before: usize, summary: &str, notes: &[String]) {
        let mut opening = Inputs::default();
        for turn in self.turns.drain(..before.min(self.turns.len())) {
            if let Turn::User(inputs) = turn {
                opening.texts.extend(inputs.texts.into_iter().filter(|text| text.lasting));
            }
        }
        let mut text = format!(
            "[eva: your earlier steps were replaced by this summary. They are done; go on from there.]\n{summary}"
        );
        if !notes.is_empty() {
            text += &format!("\n\nYour working notes:\n- {}", notes.join("\n- "));
        }
        opening.texts.push(Text { text, lasting: false });
        self.turns.insert(0, Turn::User(opening));
    }

    fn results(&mut self, before: usize) -> impl Iterator<Item = &mut ToolResult> {
        self.turns.iter_mut().take(before).flat_map(|turn| match turn {
            Turn::User(inputs) => inputs.results.iter_mut(),
            Turn::Assistant(_) => [].iter_mut(),
        })
    }

    fn replies(&mut self) -> impl Iterator<Item = &mut Reply> {
        self.turns.iter_mut().filter_map(|turn| if let Turn::Assistant(reply) = turn { Some(reply) } else { None })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_compaction_is_a_valid_conversation_with_all_that_the_caller_said() {
        for mut random in crate::fuzz::rounds() {
            let (mut talk, mut said) = (Conversation::default(), Vec::new());
            for seq in 0..random.u64(1..40) {
                let replies = talk
                    .turns
                    .iter()
                    .enumerate()
                    .filter(|(_, turn)| matches!(turn, Turn::Assistant(_)))
                    .map(|(at, _)| at);
                let before = random.choice(Vec::from_iter(replies.chain([talk.turns.len()]))).unwrap();
                let call = |at| Call { id: format!("{seq}-{at}"), name: "shell".into(), arguments: Value::Null };
                match (talk.next(), random.u8(..6)) {
                    (next, kind) if seq == 0 || kind == 0 || matches!(next, Next::Answer(_)) => {
                        said.push(seq.to_string());
                        talk.say(Text { text: seq.to_string(), lasting: true });
                    }
                    (Next::Call(Call { id, .. }), _) => talk.add_result(ToolResult {
                        id,
                        seq,
                        text: "x".repeat(random.usize(..800)),
                        image: None,
                        ended: Ended::Ok,
                    }),
                    (_, 1) => talk.rewrite(Rewrite::Results { before }, "/task".as_ref(), &[]),
                    (_, 2) => talk.rewrite(Rewrite::Summary { before, text: "So far.".into() }, "/task".as_ref(), &[]),
                    _ => talk.turns.push(Turn::Assistant(Reply {
                        calls: (0..random.u8(..3)).map(call).collect(),
                        ..Reply::default()
                    })),
                }
            }
            let mut heard = Vec::new();
            for (at, turn) in talk.turns.iter().enumerate() {
                let Turn::User(inputs) = turn else {
                    assert_eq!(at % 2, 1);
                    continue;
                };
                let calls = if let Some(Turn::Assistant(reply)) = at.checked_sub(1).map(|at| &talk.turns[at]) {
                    &reply.calls[..]
                } else {
                    &[]
                };
                assert!(
                    at % 2 == 0
                        && inputs
                            .results
                            .iter()
                            .map(|result| &result.id)
                            .eq(calls.iter().map(|call| &call.id).take(inputs.results.len()))
                );
                assert!(inputs.results.len() == calls.len() || at + 1 == talk.turns.len());
                heard.extend(inputs.texts.iter().filter(|text| text.lasting).map(|text| text.text.clone()));
            }
            assert_eq!(heard, said);
        }
    }
}
