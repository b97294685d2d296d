//! What the threads that listen tell the one that decides.

use berth_core::exchange::Message;
use berth_core::exchange::wire::{Request, Rubbish};

use super::pmix::Fence;

/// Ranks go by their positions on this node, and nodes by theirs in the task.
pub enum Event {
    /// A child has ended, or we have been told to.
    Signal(nix::sys::signal::Signal),
    Request(usize, Result<Request, Rubbish>),
    /// No further request of it follows.
    HungUp(usize),
    Message(usize, Message),
    Lost(usize, String),
    // From PMIx, which names ranks by their numbers.
    Connected(u32),
    Finalized(u32),
    Aborted(u32, i32),
    Unserved(Option<u32>, &'static str),
    /// With whether all ranks of the task take part.
    Fence(Fence, Vec<u8>, bool),
}
