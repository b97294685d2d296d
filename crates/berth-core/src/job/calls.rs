//! Tasks that are calls. Their command is an *interpreter*: a process that the worker keeps, and that serves one task
//! after another. It gets each task's entry, and gives an *answer*. Berth reads neither.

use minicbor::{Decode, Encode};

use super::step::Step;
use crate::stream::Stream;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Encode, Decode)]
pub struct Calls {
    /// After so many, an interpreter ends.
    #[n(0)]
    pub per_interpreter: Option<u32>,
}

impl Calls {
    /// The first that has calls.
    pub const PROTOCOL: u16 = 5;
    /// Of an entry, and of an answer. Either fits into a socket's buffer, and larger things go by reference.
    pub const MAX_BYTES: usize = 128 << 10;
}

impl Step {
    /// Whether its tasks ask for nothing that only a process of their own can give them.
    pub fn suits_calls(&self) -> bool {
        let Self { plan, program, .. } = self;
        plan.shape.is_none()
            && !plan.may_continue()
            && !program.nests
            && !program.waits_for_leftovers
            && program.before.is_none()
            && program.then.is_none()
            && program.stdin.is_none()
            && program.copies.is_empty()
            && program.container.is_none()
            && program.scratch.is_none()
            && Stream::BOTH.iter().all(|stream| program.sink(*stream).file().is_none())
    }
}
