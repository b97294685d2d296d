//! Why there is no answer.

use std::path::{Path, PathBuf};

use berth_server::Store;

use crate::location;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request was wrong, and nothing has changed.
    #[error("{0}")]
    Refused(String),
    /// The server or its store failed.
    #[error("{0}")]
    Failed(String),
    #[error("{}", advice_without_server(.0))]
    NoServer(PathBuf),
    #[error("cannot reach {server}: {cause}")]
    Unreachable { server: String, cause: String },
    /// A change that was under way may or may not have been made.
    #[error("lost the server: {0}")]
    Lost(#[from] berth_wire::Error),
    /// The change is on disk, and these workers have yet to hear of it.
    #[error(
        "that is recorded, but worker {0} has fallen silent, and may still start tasks that it holds until it is back or its lease ends; if it is dead, `berth worker stop --lost {0}` settles that"
    )]
    Unheeded(berth_core::IndexSet),
    #[error("the server gave an answer of the wrong kind")]
    WrongAnswer,
    #[error(transparent)]
    Store(#[from] berth_server::Error),
    #[error(transparent)]
    Spec(#[from] berth_spec::Error),
}

/// Returns an [`Error::Refused`].
macro_rules! refuse {
    ($($words:tt)*) => {
        return Err($crate::error::Error::Refused(format!($($words)*)))
    };
}
pub(crate) use refuse;

/// Takes the expected kind of answer out of a response.
macro_rules! answer {
    ($response:expr, $pattern:pat => $value:expr) => {
        match $response {
            $pattern => $value,
            _ => return Err($crate::error::Error::WrongAnswer),
        }
    };
}
pub(crate) use answer;

fn advice_without_server(path: &Path) -> String {
    let (dir, shown) = (location::flag(path), path.display());
    if Store::open_to_read(path).is_ok_and(|store| matches!(store.job_of_run(), Ok(Some(_)))) {
        return format!(
            "{shown} belongs to a `berth run` that has ended; `berth run{dir}` runs what has not succeeded"
        );
    }
    let missing = match (path.exists(), dir.is_empty()) {
        (true, _) => ";",
        (false, true) => ", which does not exist;",
        (false, false) => ", which does not exist; check --dir, wait until your batch job has begun, or",
    };
    let has_runs = dir.is_empty() && path.join("runs").exists();
    let runs = if has_runs { ", or reach the newest `berth run` with --last-run" } else { "" };
    format!(
        "no server is running in {shown}{missing} start one with `berth server start --detach{dir}`{runs}"
    )
}
