//! Errors, and the exit codes of the interface.

use std::io;

use berth_core::protocol::Leave;
use nix::sys::signal::Signal;

pub const SUCCESS: u8 = 0;
/// A task failed or was cancelled.
pub const TASK_FAILED: u8 = 1;
const USAGE: u8 = 2;
const SYSTEM: u8 = 3;
/// Tasks are left for lack of time.
pub const OUT_OF_TIME: u8 = 4;

/// As a shell has it for a command that could not be run.
pub const NOT_STARTED: u8 = 127;

/// `leave` is what the signal meant.
pub fn stopped_by(signal: Signal, leave: Leave) -> u8 {
    if leave.is_for_time() { OUT_OF_TIME } else { 128 + signal as u8 }
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub enum Error {
    /// Bad usage or input. Nothing was started.
    Usage(String),
    /// The server, the store or the machine failed.
    System(String),
    /// Whoever read our output has gone, as `head` does. That needs no message.
    ClosedPipe,
}

/// Returns an [`Error::Usage`].
macro_rules! refuse {
    ($($words:tt)*) => {
        return Err($crate::error::Error::Usage(format!($($words)*)))
    };
}
pub(crate) use refuse;

impl Error {
    /// Says where bad input stands, as in `flow.toml line 7`.
    pub fn at(self, place: impl std::fmt::Display) -> Self {
        match self {
            Self::Usage(what) => Self::Usage(format!("{place}: {what}")),
            other => other,
        }
    }

    pub fn exit_code(&self) -> u8 {
        match self {
            Self::Usage(_) => USAGE,
            Self::System(_) => SYSTEM,
            Self::ClosedPipe => stopped_by(Signal::SIGPIPE, Leave::Stop),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if error.kind() == io::ErrorKind::BrokenPipe {
            Self::ClosedPipe
        } else {
            Self::System(error.to_string())
        }
    }
}

impl From<berth_server::Error> for Error {
    fn from(error: berth_server::Error) -> Self {
        match error {
            berth_server::Error::Refused(_) | berth_server::Error::NoStore(_) => {
                Self::Usage(error.to_string())
            }
            _ => Self::System(error.to_string()),
        }
    }
}

impl From<berth_client::Error> for Error {
    fn from(error: berth_client::Error) -> Self {
        match error {
            berth_client::Error::Refused(why) => Self::Usage(why),
            berth_client::Error::Lost(error @ berth_wire::Error::TooLarge { .. }) => {
                Self::Usage(error.to_string())
            }
            berth_client::Error::Store(error) => error.into(),
            berth_client::Error::Spec(error) => error.into(),
            _ => Self::System(error.to_string()),
        }
    }
}

impl From<berth_instance::Error> for Error {
    fn from(error: berth_instance::Error) -> Self {
        match error {
            berth_instance::Error::Refused(why) => Self::Usage(why),
            berth_instance::Error::Store(error) => error.into(),
            _ => Self::System(error.to_string()),
        }
    }
}

impl From<berth_spec::Error> for Error {
    fn from(error: berth_spec::Error) -> Self {
        match error {
            berth_spec::Error::Refused(why) => Self::Usage(why),
            _ => Self::System(error.to_string()),
        }
    }
}

impl From<berth_core::job::Unfillable> for Error {
    fn from(error: berth_core::job::Unfillable) -> Self {
        Self::Usage(error.to_string())
    }
}

impl From<berth_host::NoProgram> for Error {
    fn from(error: berth_host::NoProgram) -> Self {
        Self::Usage(error.to_string())
    }
}

/// Found before anything has started.
impl From<berth_worker::Failure> for Error {
    fn from(error: berth_worker::Failure) -> Self {
        Self::Usage(error.to_string())
    }
}
