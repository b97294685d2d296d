//! `--max-running` across workers: each gets a part of the limit and keeps to it by itself, so
//! that the next task needs no round trip.

use std::collections::BTreeMap;

use crate::WorkerId;
use crate::protocol::Throttle;

#[derive(Default)]
pub(super) struct Quotas(BTreeMap<Throttle, BTreeMap<WorkerId, u64>>);

impl Quotas {
    pub fn of(&self, throttle: Throttle, worker: WorkerId) -> u64 {
        self.0.get(&throttle).and_then(|parts| parts.get(&worker)).copied().unwrap_or(0)
    }

    /// The largest quota that the worker could have. After a restart the parts are only known to
    /// be no more than what each holds, and while those add up to too much nobody gets more.
    pub fn available(&self, (throttle, limit): (Throttle, u64), worker: WorkerId) -> u64 {
        let given: u64 = self.0.get(&throttle).map_or(0, |parts| parts.values().sum());
        limit.checked_sub(given).map_or(0, |spare| spare + self.of(throttle, worker))
    }

    pub fn raise(&mut self, throttle: Throttle, worker: WorkerId, quota: u64) {
        let part = self.0.entry(throttle).or_default().entry(worker).or_default();
        *part = quota.max(*part);
    }

    /// A worker cannot run more than it holds, so the rest of its part is free. Tells if any was.
    pub fn shrink(&mut self, throttle: Throttle, worker: WorkerId, held: u64) -> bool {
        if self.of(throttle, worker) <= held {
            return false;
        }
        let parts = self.0.entry(throttle).or_default();
        parts.insert(worker, held);
        parts.retain(|_, part| *part > 0);
        if parts.is_empty() {
            self.0.remove(&throttle);
        }
        true
    }
}
