//! The way back from a final state: `job retry`, and resuming a run.

use std::ops::Range;

use super::records::Progress;
use crate::job::Plan;
use crate::{Counts, State, Tries};

/// What the attempts of one task come to.
#[derive(Clone, Copy, Default)]
pub struct Past {
    pub attempts: u32,
    pub has_succeeded: bool,
    pub cut_offs: u32,
    pub longest_cut_off_us: u64,
}

/// Makes every task of a step wait again that has not succeeded, with its retries renewed. None may
/// be on loan. It is told of the tasks that have been tried, one at a time, since there may be millions.
pub struct Reopening<'a> {
    plan: &'a Plan,
    progress: Progress,
    /// The indexes that it has not been told of.
    rest: Range<u64>,
    remembers_cut_offs: bool,
}

impl<'a> Reopening<'a> {
    /// A job script that is submitted again and again must not give a task that never fits every
    /// allocation, so if it `remembers_cut_offs`, those still count.
    pub fn new(plan: &'a Plan, old: Progress, remembers_cut_offs: bool) -> Self {
        let progress = Progress {
            counts: Counts::waiting(plan.count()),
            durations: old.durations,
            ..Progress::default()
        };
        Self { plan, progress, rest: plan.indexes.clone(), remembers_cut_offs }
    }

    pub fn add(&mut self, index: u64, past: Past) {
        assert!(self.rest.contains(&index), "tasks come in the order of their indexes");
        let mut tries = Tries { attempts: past.attempts, ..Tries::default() };
        if self.remembers_cut_offs {
            tries.requeues = past.cut_offs;
            tries.note_cut_off(past.longest_cut_off_us, self.plan);
        }
        self.progress.put_back(Tries::default(), self.rest.start..index);
        self.rest.start = index + 1;
        match past.has_succeeded {
            true => self.progress.counts.shift(State::Waiting, State::Succeeded, 1),
            false => self.progress.put_back(tries, index..index + 1),
        }
    }

    pub fn finish(mut self) -> Progress {
        self.progress.put_back(Tries::default(), self.rest);
        self.progress
    }
}
