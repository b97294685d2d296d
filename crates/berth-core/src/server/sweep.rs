//! Going through all workers a slice at a time, so that no round of scheduling takes long.

use std::collections::BTreeMap;

use crate::WorkerId;

/// Lending to so many workers takes a few milliseconds.
pub(super) const SLICE: usize = 128;

#[derive(Default)]
pub(super) struct Sweep {
    next: WorkerId,
    left: usize,
}

impl Sweep {
    /// One that is under way goes on from where it is and once round, or the last workers might
    /// never be reached. A new one starts with the oldest, which leaves the others free to time out.
    pub fn renew(&mut self, workers: usize) {
        if self.is_done() {
            self.next = WorkerId(0);
        }
        self.left = workers;
    }

    pub fn is_done(&self) -> bool {
        self.left == 0
    }

    pub fn left(&self) -> u64 {
        self.left as u64
    }

    pub fn end(&mut self) {
        self.left = 0;
    }

    pub fn slice<T>(&mut self, workers: &BTreeMap<WorkerId, T>) -> Vec<WorkerId> {
        let count = self.left.min(SLICE);
        self.left -= count;
        let round = workers.range(self.next..).chain(workers.range(..self.next));
        let slice: Vec<WorkerId> = round.take(count).map(|(worker, _)| *worker).collect();
        self.next = slice.last().map_or(self.next, |last| WorkerId(last.0 + 1));
        slice
    }
}
