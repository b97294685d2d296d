//! The way back from a final state for a job of which no task is on loan: resuming a run, and salvage.

use super::records::{Progress, Verdict};
use crate::job::Plan;
use crate::{Counts, IndexSet, State, Tries};

/// What the attempts of one task come to.
#[derive(Clone, Copy, Default)]
pub struct Past {
    pub attempts: u32,
    /// Without those that were excused.
    pub cut_offs: u32,
    pub longest_cut_off_us: u64,
    pub continues: u32,
    pub excused: u32,
    /// The most that an attempt had been given or had used when it ran out of memory.
    pub outgrown_bytes: u64,
}

/// Makes every task of a step wait again that has neither succeeded nor been cancelled by itself, with its retries
/// renewed. It is told of the others that have been tried, one at a time, since there may be millions.
pub struct Reopening<'a> {
    plan: &'a Plan,
    cancelled: &'a IndexSet,
    progress: Progress,
    verdicts: Vec<Verdict>,
    /// Those that it has not been told of.
    rest: IndexSet,
}

impl<'a> Reopening<'a> {
    pub fn new(plan: &'a Plan, succeeded: &IndexSet, cancelled: &'a IndexSet) -> Self {
        let rest = IndexSet::from_iter(succeeded.gaps(plan.indexes.clone()));
        let mut progress = Progress { counts: Counts::waiting(plan.count()), ..Progress::default() };
        progress.counts.shift(State::Waiting, State::Succeeded, plan.count() - rest.len());
        Self { plan, cancelled, progress, verdicts: Vec::new(), rest }
    }

    /// A job script that is submitted again and again must not give a task that never fits every
    /// allocation, so its cut-offs still count.
    pub fn add(&mut self, index: u64, past: Past) {
        let Past { attempts, cut_offs: requeues, continues, excused, .. } = past;
        let mut tries = Tries { attempts, requeues, continues, excused, ..Tries::default() };
        if self.plan.learns_memory() {
            tries.note_outgrown(past.outgrown_bytes, 0);
        }
        tries.note_cut_off(past.longest_cut_off_us, self.plan);
        self.rest.take(index..index + 1).into_iter().for_each(|run| self.put_back(tries, run));
    }

    fn put_back(&mut self, tries: Tries, run: std::ops::Range<u64>) {
        self.cancelled.gaps(run.clone()).for_each(|part| self.progress.put_back(tries, part));
        for indexes in self.cancelled.within(run) {
            self.progress.counts.shift(State::Waiting, State::Cancelled, indexes.end - indexes.start);
            self.verdicts.push(Verdict { indexes, state: State::Cancelled, attempts: tries.attempts });
        }
    }

    pub fn finish(mut self) -> (Progress, Vec<Verdict>) {
        std::mem::take(&mut self.rest).ranges().for_each(|run| self.put_back(Tries::default(), run));
        (self.progress, self.verdicts)
    }
}
