//! `--max-running` across workers: each gets a part of the limit and keeps to it by itself, so
//! that the next task needs no round trip.

use std::collections::BTreeMap;

use crate::WorkerId;
use crate::protocol::Throttle;

#[derive(Default)]
pub(super) struct Quotas {
    parts: BTreeMap<(Throttle, WorkerId), u64>,
    /// The sums of the parts.
    given: BTreeMap<Throttle, u64>,
}

impl Quotas {
    pub fn of(&self, throttle: Throttle, worker: WorkerId) -> u64 {
        self.parts.get(&(throttle, worker)).copied().unwrap_or(0)
    }

    fn given(&self, throttle: Throttle) -> u64 {
        self.given.get(&throttle).copied().unwrap_or(0)
    }

    /// The largest quota that the worker could have. After a restart the parts are only known to
    /// be no more than what each holds, and while those add up to too much nobody gets more.
    pub fn available(&self, (throttle, limit): (Throttle, u64), worker: WorkerId) -> u64 {
        limit.checked_sub(self.given(throttle)).map_or(0, |spare| spare + self.of(throttle, worker))
    }

    pub fn raise(&mut self, throttle: Throttle, worker: WorkerId, quota: u64) {
        self.set(throttle, worker, quota.max(self.of(throttle, worker)));
    }

    /// A worker cannot run more than it holds, so the rest of its part is free. Tells if any was.
    pub fn shrink(&mut self, throttle: Throttle, worker: WorkerId, held: u64) -> bool {
        let part = self.of(throttle, worker);
        self.set(throttle, worker, part.min(held));
        held < part
    }

    fn set(&mut self, throttle: Throttle, worker: WorkerId, part: u64) {
        match self.given(throttle) - self.of(throttle, worker) + part {
            0 => self.given.remove(&throttle),
            given => self.given.insert(throttle, given),
        };
        match part {
            0 => self.parts.remove(&(throttle, worker)),
            _ => self.parts.insert((throttle, worker), part),
        };
    }
}
