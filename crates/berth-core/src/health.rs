//! What an attempt says of its node, as servers and workers both count it.

use minicbor::{Decode, Encode};

use crate::job::Plan;
use crate::{JobId, Outcome};

/// So many failures of one job in a row make a worker suspect.
pub const LONG_STREAK: u64 = 8;

/// At each doubling, so that a job which fails everywhere is hardly slowed.
pub fn is_worth_a_look(failures: u64) -> bool {
    failures >= LONG_STREAK && failures.is_power_of_two()
}

#[derive(Clone, Copy, PartialEq)]
pub enum Sign {
    Success,
    Failure,
}

impl Sign {
    /// A call's failure has reached its caller at once, so it could not be made good.
    pub fn of(outcome: &Outcome, plan: &Plan) -> Option<Self> {
        match outcome {
            _ if plan.calls.is_some() => None,
            Outcome::Exited(0) | Outcome::Continued => Some(Self::Success),
            Outcome::Exited(_) | Outcome::Signalled(_) | Outcome::TimedOut | Outcome::CouldNotStart(_) => {
                Some(Self::Failure)
            }
            _ => None,
        }
    }
}

/// Why a worker gets no more tasks.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Sickness {
    #[n(0)]
    pub job: JobId,
    /// In a row. Some of these tasks have then succeeded elsewhere.
    #[n(1)]
    pub failures: u64,
    #[n(2)]
    pub last: Outcome,
}

/// Completes "The worker …".
impl std::fmt::Display for Sickness {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let last = match &self.last {
            Outcome::Exited(code) => format!("exit code {code}"),
            Outcome::Signalled(signal) => format!("signal {signal}"),
            Outcome::CouldNotStart(cause) => cause.clone(),
            _ => "out of time".into(),
        };
        let Self { job, failures, .. } = self;
        write!(
            f,
            "gets no more tasks, since it has failed {failures} of job {job} in a row that others can finish (the last: {last})"
        )
    }
}
