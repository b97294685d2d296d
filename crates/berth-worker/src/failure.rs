//! Why a task has not started, or the worker cannot go on.

use std::io;

use berth_core::job::{Rlimit, Unfillable};
use berth_core::worker::Shortage;
use berth_host::NoProgram;
use nix::errno::Errno;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// The worker lacks something. That is not the task's fault, and it is tried again.
    #[error("the worker lacks {}", explain(*.0))]
    Short(Shortage),
    /// That is not its time either.
    #[error("its --setup still runs")]
    NotYet,
    /// In the words that its outcome keeps.
    #[error("{0}")]
    Cause(String),
    #[error(transparent)]
    Unfillable(#[from] Unfillable),
    #[error(transparent)]
    NoProgram(#[from] NoProgram),
}

impl Failure {
    /// `action` completes "cannot …".
    pub(crate) fn of(action: impl std::fmt::Display, error: impl Into<io::Error>) -> Self {
        let error = error.into();
        match error.raw_os_error().map(Errno::from_raw) {
            Some(Errno::EMFILE | Errno::ENFILE) => Self::Short(Shortage::Descriptors),
            Some(Errno::EAGAIN) => Self::Short(Shortage::Processes),
            Some(Errno::ENOMEM) => Self::Short(Shortage::Memory),
            Some(errno) => Self::Cause(format!("cannot {action}: {}", errno.desc())),
            None => Self::Cause(format!("cannot {action}: {error}")),
        }
    }
}

/// Ends the worker when it cannot go on. The guardian cleans up and tells the server.
pub(crate) fn fatal(what: &str, error: &dyn std::fmt::Display) -> ! {
    tracing::error!("{what}: {error}");
    std::process::exit(3)
}

/// Completes "… for lack of".
pub(crate) fn explain(shortage: Shortage) -> String {
    let limit = |kind: Rlimit| kind.as_option(berth_host::limits::own(kind).0);
    match shortage {
        Shortage::Descriptors => {
            format!("file descriptors; raise the worker's hard `ulimit {}`", limit(Rlimit::OpenFiles))
        }
        Shortage::Processes => format!(
            "processes; raise the worker's `ulimit {}`, or its cgroup's pids.max",
            limit(Rlimit::Processes)
        ),
        Shortage::Memory => "memory for new processes; have tasks say what they need with --mem".into(),
    }
}
