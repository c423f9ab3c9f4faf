//! The setting of a scenario: a scratch root, a clock, and what stands in for the model and the outside world.
//!
//! A stage only takes away and answers. Whatever it answers, the gate has admitted first.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::cues::{Cues, Double, Reply, fits};
use crate::error::{At, Result};
use crate::folder::without_dots;
use crate::text;

/// Names the scratch folder, for each process of a scenario.
pub const VARIABLE: &str = "EVA_STAGE";

#[derive(Serialize, Deserialize)]
pub struct Stage {
    /// Stands for `/`.
    pub root: PathBuf,
    /// The homes of whoever runs the test, eva's and their own.
    pub real: [PathBuf; 2],
    #[serde(skip)]
    cues: RefCell<HashMap<String, Rc<Cues>>>,
    /// Whether a call that has no double fails, as one does that a recorded run never made.
    pub recorded: bool,
    /// How often this process knows each reply and each double to have been used.
    #[serde(skip)]
    used: [RefCell<Vec<u64>>; 2],
}

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Reply,
    Double,
}

/// A task as cues know it.
#[derive(Clone, Copy)]
pub struct Role<'a> {
    /// Empty for a root, and like `review/tests` for a descendant.
    pub name: &'a str,
    pub input: &'a str,
}

/// Something that no journal has, with the length of the home's at the time.
#[derive(Serialize, Deserialize)]
pub struct Note {
    pub at: u64,
    pub topic: String,
    pub payload: Value,
}

pub fn is_on() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// Comes before every connection.
pub fn online() -> io::Result<()> {
    match is_on() {
        true => Err(io::Error::other("a scenario has no network; a `[[double]]` can answer in its place")),
        false => Ok(()),
    }
}

impl Stage {
    pub fn create(scratch: &Path, real: [PathBuf; 2], recorded: bool) -> Result<Self> {
        let stage =
            Self { root: scratch.join("root"), real, recorded, cues: Default::default(), used: Default::default() };
        std::fs::create_dir(stage.own("")).at(scratch)?;
        stage.save("stage.json", &stage).map(|()| stage)
    }

    /// The one that this process is on, whose clock it then keeps.
    pub(super) fn current() -> Result<Option<Self>> {
        let Some(scratch) = std::env::var_os(VARIABLE) else { return Ok(None) };
        let file = Path::new(&scratch).join("stage/stage.json");
        let stage: Self = serde_json::from_slice(&std::fs::read(&file).input_at(&file)?).at(&file)?;
        crate::units::set_clock(stage.now()?);
        Ok(Some(stage))
    }

    /// Outside the root, where no task can reach.
    fn own(&self, name: &str) -> PathBuf {
        self.root.with_file_name("stage").join(name)
    }

    fn save(&self, name: &str, value: &impl Serialize) -> Result<()> {
        std::fs::write(self.own(name), serde_json::to_vec(value).at(name)?).at(self.own(name))
    }

    fn load<T: serde::de::DeserializeOwned + Default>(&self, name: &str) -> Result<T> {
        let bytes = text::optional(std::fs::read(self.own(name))).at(self.own(name))?;
        bytes.map_or(Ok(T::default()), |bytes| serde_json::from_slice(&bytes).at(self.own(name)))
    }

    /// The place that stands for an absolute path.
    pub fn confine(&self, path: &Path) -> PathBuf {
        let path = without_dots(path);
        if path.starts_with(&self.root) { path } else { self.root.join(path.strip_prefix("/").unwrap_or(&path)) }
    }

    /// Seconds since 1970. They stand still while a task runs.
    pub fn now(&self) -> Result<f64> {
        self.load("clock")
    }

    pub fn set_now(&self, now: f64) -> Result<()> {
        self.save("clock", &now)
    }

    pub fn note(&self, note: &Note) -> Result<()> {
        let file = std::fs::File::options().append(true).create(true).open(self.own("notes"));
        file.and_then(|mut file| file.write_all(&serde_json::to_vec(note)?)).at(self.own("notes"))
    }

    pub fn notes(&self) -> Result<Vec<Note>> {
        let bytes = text::optional(std::fs::read(self.own("notes"))).at("notes")?.unwrap_or_default();
        serde_json::Deserializer::from_slice(&bytes).into_iter().collect::<Result<_, _>>().at("notes")
    }

    /// Each task has a file of its own, so that none of a thousand reads the cues of all.
    fn cue_file(task: &str) -> String {
        let mut hasher = std::hash::DefaultHasher::new();
        task.hash(&mut hasher);
        format!("cues-{:x}", hasher.finish())
    }

    pub fn set_cues(&self, task: &str, cues: &Cues) -> Result<()> {
        self.save(&Self::cue_file(task), cues)
    }

    fn cues(&self, task: &str) -> Result<Rc<Cues>> {
        if let Some(known) = self.cues.borrow().get(task) {
            return Ok(known.clone());
        }
        let cues: Rc<Cues> = Rc::new(self.load(&Self::cue_file(task))?);
        self.cues.borrow_mut().insert(task.into(), cues.clone());
        Ok(cues)
    }

    /// Takes one of a cue's uses, if any of the processes has left one.
    fn claim(&self, kind: Kind, number: usize, times: u64, fits: impl FnOnce() -> bool) -> bool {
        let mut used = self.used[kind as usize].borrow_mut();
        let length = used.len().max(number + 1);
        used.resize(length, 0);
        used[number] < times
            && fits()
            && (used[number] + 1..=times).any(|time| {
                used[number] = time;
                std::fs::File::create_new(self.own(&format!("{kind:?}-{number}-{time}"))).is_ok()
            })
    }

    pub fn was_used(&self, kind: Kind, number: usize, times: u64) -> bool {
        self.own(&format!("{kind:?}-{number}-{times}")).exists()
    }

    /// Takes the model's next reply to this task.
    pub fn reply(&self, role: Role) -> Result<Option<Reply>> {
        for task in [role.name].into_iter().chain((!role.name.is_empty()).then_some("*")) {
            let is_free = |(number, reply): &&(usize, Reply)| {
                self.claim(Kind::Reply, *number, reply.times(), || role.input.contains(&reply.input))
            };
            if let Some((_, reply)) = self.cues(task)?.replies.iter().find(is_free) {
                return Ok(Some(reply.clone()));
            }
        }
        Ok(None)
    }

    fn doubled(&self, role: Role) -> Result<Vec<Rc<Cues>>> {
        let wider: &[&str] = if role.name.is_empty() { &[] } else { &["*", ""] };
        [role.name].iter().chain(wider).map(|task| self.cues(task)).collect()
    }

    /// The first that fits and has not answered yet, or else the last that fits.
    pub fn double(&self, role: Role, is_for: impl Fn(&Double) -> bool, arguments: &Value) -> Result<Option<Double>> {
        let is_fitting = |double: &Double| {
            is_for(double) && role.input.contains(&double.input) && fits(&double.arguments, arguments)
        };
        for cues in self.doubled(role)? {
            let fresh = cues
                .doubles
                .iter()
                .find(|(number, double)| self.claim(Kind::Double, *number, 1, || is_fitting(double)));
            if let Some((_, double)) = fresh.or_else(|| cues.doubles.iter().rfind(|(_, double)| is_fitting(double))) {
                return Ok(Some(double.clone()));
            }
        }
        Ok(None)
    }

    /// The capabilities of an adapter that have doubles, each by the part after its name.
    pub fn doubled_tools(&self, role: Role, adapter: &str) -> Result<std::collections::BTreeSet<String>> {
        let tool = |(_, double): &(usize, Double)| {
            let (name, tool) = double.adapter.split_once('.').unwrap_or((&double.adapter, ""));
            (name == adapter).then(|| tool.to_owned())
        };
        Ok(self.doubled(role)?.iter().flat_map(|cues| cues.doubles.iter().filter_map(tool)).collect())
    }
}
