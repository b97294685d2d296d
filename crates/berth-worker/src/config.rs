//! What a worker's two processes tell each other.

use std::os::fd::RawFd;
use std::time::Duration;

use berth_core::time::Overrides;
use berth_core::worker::Exit;
use berth_core::{Bytes, WorkerId};
use berth_topo::Machine;
use minicbor::{Decode, Encode};

/// The hidden command that calls [`crate::serve`].
pub const SERVE_COMMAND: &str = "__worker";

#[derive(Debug, Encode, Decode)]
pub struct Config {
    #[n(0)]
    pub machine: Machine,
    /// The state folder, or one with a copy of its access file.
    #[n(1)]
    pub folder: Bytes,
    #[n(2)]
    pub token: u64,
    /// Without one, the server is at the other end of a socket pair and the worker ends with it.
    #[n(3)]
    pub lease: Option<Duration>,
    #[n(4)]
    pub idle_timeout: Option<Duration>,
    #[n(5)]
    pub overrides: Overrides,
    /// Whether a `berth run` has started it.
    #[n(6)]
    pub of_run: bool,
    /// Inherited descriptors that tasks get too, since their command names them.
    #[n(7)]
    pub passed_on: Vec<RawFd>,
}

/// What the guardian hears from the worker.
#[derive(Debug, Encode, Decode)]
pub enum News {
    #[n(0)]
    Joined(#[n(0)] WorkerId),
}

/// The worker's exit codes. After any other end, the guardian has to clean up.
pub(crate) const EXIT_CODES: [(Exit, i32); 4] =
    [(Exit::Left, 0), (Exit::Unreachable, 10), (Exit::Dismissed, 11), (Exit::OutOfTime, 12)];
