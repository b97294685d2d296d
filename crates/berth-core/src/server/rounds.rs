//! Which workers a round of scheduling looks at. All are gone through a slice at a time, so that no round takes long.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use crate::WorkerId;

/// Lending to so many workers takes a few milliseconds.
const SLICE: usize = 128;

/// How often leases and stuck queues are looked at. That is a look at every worker, so with thousands
/// it comes less often.
const TICK: Duration = Duration::from_millis(250);
const TICK_PER_WORKER: Duration = Duration::from_micros(200);

pub(super) struct Rounds {
    /// Workers whose holdings have changed since a round last looked at them.
    changed: BTreeSet<WorkerId>,
    /// For new work.
    pub offering: Sweep,
    pub ticking: Sweep,
    last_tick: Instant,
}

impl Rounds {
    pub fn new(now: Instant) -> Self {
        Self {
            changed: BTreeSet::new(),
            offering: Sweep::default(),
            ticking: Sweep::default(),
            last_tick: now,
        }
    }

    pub fn revisit(&mut self, worker: WorkerId) {
        self.changed.insert(worker);
    }

    pub fn take_changed(&mut self) -> impl Iterator<Item = WorkerId> {
        std::iter::from_fn(|| self.changed.pop_first()).take(SLICE)
    }

    /// A time in the past, if some worker is still to be looked at.
    pub fn due(&self) -> Option<Instant> {
        (!self.changed.is_empty() || !self.offering.is_done() || !self.ticking.is_done())
            .then_some(self.last_tick)
    }

    pub fn next_tick(&self, workers: usize) -> Instant {
        self.last_tick + TICK.max(TICK_PER_WORKER * workers as u32)
    }

    /// Says whether it was time to.
    pub fn tick(&mut self, workers: usize, now: Instant) -> bool {
        let is_due = self.next_tick(workers) <= now;
        if is_due {
            self.last_tick = now;
        }
        is_due
    }
}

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
