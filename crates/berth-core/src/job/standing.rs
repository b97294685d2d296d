//! What users have changed about a job since they submitted it.

use minicbor::{Decode, Encode};

use super::amendment::Amendments;
use super::step::Limits;
use super::submission::Job;
use crate::IndexSet;

/// Whether more tasks may come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Intake {
    #[default]
    #[n(0)]
    Closed,
    #[n(1)]
    Open,
    /// It was cancelled while it was open, or its input failed. So it has not succeeded, even if all its tasks have.
    #[n(2)]
    CutShort,
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Standing {
    #[n(0)]
    pub intake: Intake,
    #[n(1)]
    pub is_held: bool,
    /// The tasks that are held one by one, whether or not the job is.
    #[n(2)]
    pub held: IndexSet,
    /// The tasks that were cancelled one by one. Only a retry starts them again, and no resume does.
    #[n(3)]
    pub cancelled: IndexSet,
    #[n(4)]
    pub amendments: Amendments,
    /// Counts the changes that bear on tasks.
    #[n(5)]
    pub revision: u32,
}

impl Standing {
    pub fn at_submission(job: &Job) -> Self {
        Self { intake: if job.pattern.is_some() { Intake::Open } else { Intake::Closed }, ..Self::default() }
    }

    pub fn holds(&self, index: u64) -> bool {
        self.is_held || self.held.contains(index)
    }

    pub fn limits(&self, submitted: Limits) -> Limits {
        self.amendments.general().map_or(submitted, |amendment| amendment.limits_over(submitted))
    }
}
