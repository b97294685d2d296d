//! Why an instance cannot start or go on.

use std::io;
use std::path::PathBuf;
use std::process::ExitStatus;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// What is wrong with the user's options. Nothing was started.
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Machine(String),
    #[error("{0}")]
    BatchSystem(String),
    #[error("cannot start the worker: {0}")]
    Worker(berth_wire::Error),
    #[error("the worker died ({0}); its tasks have been ended")]
    WorkerDied(ExitStatus),
    #[error("the nested worker on {0} has died or lost its server")]
    NestedWorker(String),
    #[error("not all nodes have joined; each must see {} and reach this one", .0.display())]
    NodesMissing(PathBuf),
    #[error("cannot run {program} to start the workers: {cause}")]
    Launcher { program: String, cause: io::Error },
    #[error("cannot use {}: {cause}", .path.display())]
    File { path: PathBuf, cause: io::Error },
    #[error("tasks of the last run may still be running under process {0}; end it first")]
    TasksLeft(u32),
    #[error(transparent)]
    Store(#[from] berth_server::Error),
    #[error(transparent)]
    System(#[from] io::Error),
}

/// Returns an [`Error::Refused`].
macro_rules! refuse {
    ($($words:tt)*) => {
        return Err($crate::error::Error::Refused(format!($($words)*)))
    };
}
pub(crate) use refuse;
