//! Jobs, tasks, and the two state machines that run them: [`server::Server`] and [`worker::Worker`].
//!
//! Nothing here holds a socket, a thread, a file or a clock. Inputs are `handle_*` methods that
//! take the current time, and outputs are `poll_*` methods. So the code that ships is also the code
//! that the seeded simulation in `tests/` drives through crashes and partitions.

pub mod alloc;
mod continuing;
pub mod exchange;
pub mod gang;
pub mod health;
mod ids;
mod index_set;
pub mod job;
mod launcher;
pub mod learn;
mod outcome;
pub mod protocol;
pub mod result;
pub mod server;
mod state;
mod stream;
pub mod supervisor;
pub mod time;
pub mod watch;
pub mod worker;

pub use ids::{AttemptId, JobId, LoanId, StepId, WorkerId};
pub use index_set::IndexSet;
pub use outcome::{Outcome, Usage};
pub use state::{Counts, State, Tries};

/// Users' text. Arguments, paths, entries and output need not be UTF-8.
pub type Bytes = minicbor::bytes::ByteVec;

/// Encodes a message or a stored record.
pub fn encode<T: minicbor::Encode<()>>(value: &T) -> Vec<u8> {
    minicbor::to_vec(value).expect("writing to memory cannot fail")
}
