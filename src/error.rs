//! Errors meant for a person: a cause, and where there is one, the next step.

use std::fmt::{self, Display};
use std::path::Path;

use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    /// Bad usage or input. Nothing ran.
    Usage,
    /// Another process has the task directory.
    Busy,
    Fault,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Error {
    pub kind: Kind,
    pub cause: String,
    pub hint: Option<String>,
}

impl Error {
    pub fn new(kind: Kind, cause: impl Display) -> Self {
        Self { kind, cause: cause.to_string(), hint: None }
    }

    pub fn usage(cause: impl Display) -> Self {
        Self::new(Kind::Usage, cause)
    }

    pub fn fault(cause: impl Display) -> Self {
        Self::new(Kind::Fault, cause)
    }

    pub fn hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    pub fn exit_code(&self) -> u8 {
        match self.kind {
            Kind::Fault => 1,
            Kind::Usage => 2,
            Kind::Busy => 6,
        }
    }
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.cause)?;
        self.hint.iter().try_for_each(|hint| write!(f, "\nhint: {hint}"))
    }
}

impl std::error::Error for Error {}

/// Names the file that an error is about.
pub trait At<T> {
    /// The file is eva's own, so the error is a fault.
    fn at(self, path: impl AsRef<Path>) -> Result<T>;
    /// The file is the caller's, so the error is bad input.
    fn input_at(self, path: impl AsRef<Path>) -> Result<T>;
}

impl<T, E: Display> At<T> for Result<T, E> {
    fn at(self, path: impl AsRef<Path>) -> Result<T> {
        self.map_err(|error| Error::fault(format!("{}: {error}", path.as_ref().display())))
    }

    fn input_at(self, path: impl AsRef<Path>) -> Result<T> {
        self.at(path).map_err(|error| Error { kind: Kind::Usage, ..error })
    }
}

/// An error with its sources, for libraries that keep the telling part at the bottom.
pub fn with_sources(error: &(dyn std::error::Error + 'static)) -> String {
    let mut parts: Vec<_> = std::iter::successors(Some(error), |error| error.source()).map(|e| e.to_string()).collect();
    parts.dedup_by(|later, earlier| earlier.contains(&*later));
    parts.join(": ")
}
