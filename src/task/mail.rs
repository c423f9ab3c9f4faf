//! Messages for a task: the files that callers write in its directory, and its mailbox in the home.
//!
//! A message is claimed by rename, journalled, and only then removed. Its receipt in the journal
//! tells a later run whether a claimed file that a crash left behind has been delivered.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use super::Task;
use super::dir::{RESULT, TaskDir};
use super::event::{Event, Message, MessageKind};
use super::settings::Origin;
use crate::error::{At, Result};
use crate::home::Home;
use crate::sandbox::notices::has_writer;
use crate::text::{self, INPUT_LIMIT};

const STEERS: &str = "-steers";
const REPLY: &str = "reply.txt";
const FILES: [(&str, &str, MessageKind); 3] = [
    ("inject_context.txt", ".inject_context.claimed", MessageKind::Context),
    ("inject_message.txt", ".inject_message.claimed", MessageKind::Instruction),
    (REPLY, ".reply.claimed", MessageKind::Reply),
];
/// How long a file must be unchanged when it is empty, or when nothing tells whether it is open.
const QUIET: Duration = Duration::from_millis(500);

/// The names that an agent must not be able to write.
pub fn reserved_names() -> impl Iterator<Item = &'static str> {
    FILES.into_iter().flat_map(|(name, claimed, _)| [name, claimed]).chain([RESULT])
}

enum Found {
    Nothing,
    Unfinished,
    Ready(File),
    Unreadable(std::io::Error),
}

fn look(dir: &TaskDir, name: &str) -> Found {
    let file = match text::optional(dir.folder.read(name)) {
        Ok(None) => return Found::Nothing,
        Ok(Some(file)) => file,
        Err(error) => return Found::Unreadable(error),
    };
    let Ok(metadata) = file.metadata() else { return Found::Unfinished };
    let quiet = metadata.modified().is_ok_and(|time| time.elapsed().map_or(true, |age| age > QUIET));
    // A file exists for a moment before the kernel counts its creator as a writer.
    match has_writer(&file) {
        Some(false) if metadata.len() > 0 || quiet => Found::Ready(file),
        None if quiet => Found::Ready(file),
        _ => Found::Unfinished,
    }
}

/// Refuses a finished message that cannot be read, before anything runs, and leaves it where it is.
pub fn check(dir: &TaskDir) -> Result<()> {
    for (name, _, kind) in FILES {
        let path = dir.path.join(name);
        match look(dir, name) {
            Found::Ready(file)
                if text::read(&file, INPUT_LIMIT).input_at(&path)?.trim().is_empty() && kind == MessageKind::Reply =>
            {
                return Err("is empty; write the reply into it, or remove it").input_at(path);
            }
            Found::Unreadable(error) => return Err(error).input_at(path),
            _ => {}
        }
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Arrival {
    None,
    Unfinished,
    Ready,
}

/// How far a reply has come. One that cannot be delivered does not wake a task, and stays for its writer to mend.
pub fn reply_arrival(dir: &TaskDir, home: &Home, id: &str) -> Arrival {
    let of_file = |name| match look(dir, name) {
        Found::Ready(file) if text::read(&file, INPUT_LIMIT).is_ok_and(|text| !text.trim().is_empty()) => {
            Arrival::Ready
        }
        Found::Unfinished => Arrival::Unfinished,
        _ => Arrival::None,
    };
    let [.., (name, claimed, _)] = FILES;
    if letters(home, id).is_empty() { of_file(name).max(of_file(claimed)) } else { Arrival::Ready }
}

/// What becomes of a reply that is there.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Replies {
    /// It stays for the end of the round.
    Wait,
    /// It answers the open question, or starts a round.
    Take,
    /// It joins the next request, as there is nothing that it could be the answer to.
    Steer,
}

/// Journals the messages that are ready. Says whether one is still being written.
pub fn collect(task: &Task, replies: Replies) -> Result<bool> {
    let mut unfinished = false;
    // The reply goes first, as it may begin the round that the others belong to.
    let mut answered = false;
    let files = FILES.into_iter().rev().filter(|(.., kind)| replies != Replies::Wait || *kind != MessageKind::Reply);
    for (name, claimed, kind) in files.filter(|_| !task.may_be_forged()) {
        let mut found = look(&task.dir.borrow(), claimed);
        if let Found::Nothing = found {
            let dir = task.dir.borrow();
            found = look(&dir, name);
            // Another writer may have opened it between the look and the claim.
            if matches!(found, Found::Ready(_) | Found::Unreadable(_)) && dir.folder.rename(name, claimed).is_ok() {
                found = look(&dir, claimed);
            }
        }
        let read = match found {
            Found::Nothing => continue,
            Found::Unfinished => {
                unfinished = true;
                continue;
            }
            Found::Ready(file) => text::read(&file, INPUT_LIMIT).and_then(|text| Ok((text, file.metadata()?))),
            Found::Unreadable(error) => Err(error),
        };
        match read {
            Ok((text, file)) => {
                let receipt = format!("{}-{}.{}", file.ino(), file.ctime(), file.ctime_nsec());
                let kind = if replies == Replies::Steer && name == REPLY { MessageKind::Instruction } else { kind };
                answered |= deliver(task, kind, text, receipt)? && kind == MessageKind::Reply;
                task.dir.borrow().remove(claimed)?;
            }
            Err(error) => {
                task.dir.borrow().folder.rename(claimed, format!("{name}.rejected")).at(name)?;
                task.notice(format!("{name} was not delivered, and is now {name}.rejected: {error}"))?;
            }
        }
    }
    for letter in letters(&task.home, &task.origin.id) {
        let receipt: String = letter.file_name().unwrap_or_default().to_string_lossy().into();
        let kind = if replies == Replies::Take && !answered { MessageKind::Reply } else { MessageKind::Instruction };
        // A script takes one text a round, so further replies wait for theirs.
        if kind != MessageKind::Reply && task.origin.script.is_some() && !receipt.ends_with(STEERS) {
            continue;
        }
        answered |= deliver(task, kind, std::fs::read_to_string(&letter).at(&letter)?, receipt)?;
        std::fs::remove_file(&letter).at(&letter)?;
    }
    Ok(unfinished)
}

/// Says whether there was anything new to deliver.
pub fn deliver(task: &Task, kind: MessageKind, text: String, receipt: String) -> Result<bool> {
    let new = !text.trim().is_empty() && !task.state().receipts.contains(&receipt);
    if new {
        task.record(Event::Message(Message { kind, text: text.trim_end().into(), receipt: Some(receipt) }))?;
        task.commit()?;
        if kind == MessageKind::Instruction {
            task.tell_children(text.trim_end());
        }
    }
    Ok(new)
}

fn mailbox(id: &str) -> PathBuf {
    ["mail", id].iter().collect()
}

pub fn letters(home: &Home, id: &str) -> Vec<PathBuf> {
    let entries = home.path.join(mailbox(id)).read_dir().into_iter().flatten().flatten();
    let mut letters: Vec<_> = entries.map(|entry| entry.path()).filter(|path| path.extension().is_none()).collect();
    letters.sort();
    letters
}

/// A letter's name, which sorts by time and says whether it was sent to a running task.
pub fn letter_name(steers: bool) -> String {
    let time = crate::units::since_epoch().as_nanos();
    format!("{time:020}-{}{}", std::process::id(), if steers { STEERS } else { "" })
}

/// Whether a reply is there that no process has taken.
pub fn is_pending(home: &Home, origin: &Origin) -> bool {
    !letters(home, &origin.id).is_empty() || origin.dir.join(REPLY).exists()
}

/// Leaves a message that no other writer can collide with and no agent can forge. Returns its file.
pub fn post(home: &Home, id: &str, name: &str, text: &str) -> Result<PathBuf> {
    let folder = home.folder(mailbox(id))?;
    crate::folder::save(&folder.join(name), text.as_bytes())?.sync_data().at(&folder)?;
    Ok(folder.join(name))
}
