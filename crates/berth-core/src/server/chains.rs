//! Lending a chain of brief tasks ahead of need, so that no link waits for a round trip and a commit.
//!
//! Such a loan has one task, and waits for the loan before it: see [`crate::protocol::Loan::is_ahead`]. It is cancelled,
//! recalled and lost like any other, but takes none of its worker's room until that one has succeeded.

use std::time::Instant;

use super::Server;
use super::choice::{Odds, Task};
use super::classes::ClassId;
use crate::protocol::BRIEF_LINK;
use crate::{StepId, Tries, WorkerId};

/// With so many links to a round trip, even a slow disk adds little to each.
const MOST_LINKS: usize = 256;
/// A class lends nothing ahead once so many of its steps are on loan, which keeps a round short.
const MOST_STEPS_LENT: usize = 4096;

impl Server {
    /// `first` is the worker's newest loan, and starts at once.
    pub(super) fn lend_ahead(&mut self, worker: WorkerId, first: Task, class: ClassId, now: Instant) {
        let (job, key) = (self.jobs.job(first.step.job), &self.jobs.classes[class].key);
        let is_brief = job.wall_us.0.is_some_and(|wall_us| u128::from(wall_us) < BRIEF_LINK.as_micros());
        // A worker counts for limits by itself, and a change waits until nothing blocked is on loan.
        let is_plain =
            key.throttle.is_none() && job.limits().max_fails.is_none() && job.standing.revision == 0;
        // After a lost worker, each task must run by itself to show whether it is to blame.
        let is_untried = first.tries == Tries::default();
        if !(is_brief && is_plain && is_untried) || self.peers[&worker].record.profile.protocol < Some(5) {
            return;
        }
        let mut last = first.step;
        for _ in 0..MOST_LINKS {
            let Some(step) = self.next_link(last, class) else { return };
            let task = Task { step, index: self.jobs[step].indexes.start, is_ranked: false, ..first };
            if self.jobs.classes[class].lent.len() >= MOST_STEPS_LENT
                || self.odds(&self.peers[&worker], task, now) != Ok(Odds::Safe)
                || self.lend_task(worker, task, Odds::Safe, super::loans::Manner::Ahead, now) == 0
            {
                return;
            }
            last = step;
        }
    }

    /// The only step that waits for this one, if it waits for nothing else and can take its place.
    fn next_link(&self, step: StepId, class: ClassId) -> Option<StepId> {
        let is_one_task = |step: StepId| {
            let state = &self.jobs[step];
            state.indexes.end - state.indexes.start == 1 && state.terms.head.is_none()
        };
        let &[position] = self.jobs.job(step.job).dependents.get(step.position) else { return None };
        let next = StepId { position, ..step };
        let state = &self.jobs[next];
        let can_follow = state.blockers == 1
            && state.class == class
            && !state.terms.is_dropped
            && !state.terms.learns_memory()
            && state.terms.follows.is_empty();
        (can_follow && is_one_task(step) && is_one_task(next)).then_some(next)
    }
}
