//! Why there is no job.

use std::io;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// What is wrong with the user's words or files, where, and what to do.
    #[error("{0}")]
    Refused(String),
    #[error("cannot keep the input in {}: {}", std::env::temp_dir().display(), .0)]
    Spool(io::Error),
    /// In reading an earlier job.
    #[error("{0}")]
    Earlier(String),
}

/// Returns an [`Error::Refused`].
macro_rules! refuse {
    ($($words:tt)*) => {
        return Err($crate::error::Error::Refused(format!($($words)*)))
    };
}
pub(crate) use refuse;

impl Error {
    /// Says where bad input stands, as in `flow.toml line 7`.
    pub fn at(self, place: impl std::fmt::Display) -> Self {
        match self {
            Self::Refused(what) => Self::Refused(format!("{place}: {what}")),
            other => other,
        }
    }
}
