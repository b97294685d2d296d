//! What names what.
//!
//! Inside Berth a task is its *index*: its position in its job, from 0. Indexes have no gaps, so
//! any array is one range. The *number* that users see comes from [`crate::job::Step::number`].

use std::fmt;

use minicbor::{Decode, Encode};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
        #[cbor(transparent)]
        pub struct $name(#[n(0)] pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

id! {
    /// Counts from 1 and is never used twice in a state folder.
    JobId
}
id! {
    /// Counts from 1 and is never used twice in a state folder.
    WorkerId
}
id! {
    /// Counts from 1 for each worker, in the order in which its loans are sent.
    LoanId
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct StepId {
    #[n(0)]
    pub job: JobId,
    /// The step's position in its job.
    #[n(1)]
    pub position: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttemptId {
    pub job: JobId,
    pub index: u64,
    /// Counts from 1.
    pub attempt: u32,
}

impl WorkerId {
    /// Id maps and resource sets number an outermost instance's nodes from 0.
    pub fn rank(self) -> u32 {
        self.0.saturating_sub(1) as u32
    }
}
