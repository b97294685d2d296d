//! Tasks that go on from a checkpoint: which ends count as that, and when going on at once is in vain.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::job::Plan;
use crate::time::Budget;
use crate::{AttemptId, JobId, Outcome};

/// Enough for a launcher and a program to start and look at the clock, and too little for real work.
const AT_ONCE: Duration = Duration::from_secs(10);
/// So many such attempts in a row are no chance, and cost little of `--max-continues`.
const MOST_IN_VAIN: u8 = 3;

fn was_stopped(outcome: &Outcome) -> bool {
    matches!(outcome, Outcome::CutOff | Outcome::TimedOut | Outcome::Interrupted)
}

impl Plan {
    pub fn most_continues(&self) -> u32 {
        self.max_continues.unwrap_or(Self::DEFAULT_MAX_CONTINUES)
    }

    pub fn is_continue_code(&self, outcome: &Outcome) -> bool {
        self.continue_code.is_some_and(|code| *outcome == Outcome::Exited(code))
    }

    /// The continue code counts also as the answer to TERM, unless the task was cancelled.
    pub fn heeding(&self, exit: Option<&Outcome>, outcome: Outcome) -> Outcome {
        exit.filter(|exit| was_stopped(&outcome) && self.is_continue_code(exit)).cloned().unwrap_or(outcome)
    }

    /// For the outcome of a whole attempt. A resumable task takes TERM for its warning.
    pub fn continued_or(&self, outcome: Outcome) -> Outcome {
        if (was_stopped(&outcome) && self.timing.is_resumable) || self.is_continue_code(&outcome) {
            Outcome::Continued
        } else {
            outcome
        }
    }
}

/// For each task, how many attempts in a row have asked to be continued as soon as they started.
#[derive(Default)]
pub(crate) struct VainAttempts(BTreeMap<(JobId, u64), u8>);

impl VainAttempts {
    /// Takes in an attempt that has ended, and says whether its task finds the worker's time too short.
    pub fn lacks_time(
        &mut self,
        id: AttemptId,
        plan: &Plan,
        outcome: &Outcome,
        wall: Duration,
        budget: Option<&Budget>,
    ) -> bool {
        if !plan.may_continue() {
            return false;
        }
        let count = self.0.remove(&(id.job, id.index)).unwrap_or(0) + 1;
        // The reserve grows with the allocation, and is zero without a deadline.
        let is_vain = *outcome == Outcome::Continued
            && budget.is_some_and(|budget| wall < AT_ONCE.min(budget.reserve))
            && plan.timing.limit.is_none_or(|limit| wall < limit / 2);
        if is_vain && count < MOST_IN_VAIN {
            self.0.insert((id.job, id.index), count);
        }
        is_vain && count >= MOST_IN_VAIN
    }
}
