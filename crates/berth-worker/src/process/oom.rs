//! Telling the kernel's out-of-memory kills from any other SIGKILL.

use std::sync::atomic::{AtomicU64, Ordering};

use berth_topo::discover::OomCounter;

pub struct OomKills {
    counter: OomCounter,
    claimed: AtomicU64,
}

impl OomKills {
    pub fn new() -> Self {
        let counter = OomCounter::find();
        Self { claimed: counter.read().unwrap_or(0).into(), counter }
    }

    /// Whether the kernel has killed a process that no task has been blamed for yet. It does not
    /// say which, so this is asked only for a task that has just died of SIGKILL.
    pub fn claim(&self) -> bool {
        let kills = self.counter.read().unwrap_or(0);
        self.claimed
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, |claimed| {
                (claimed < kills).then_some(claimed + 1)
            })
            .is_ok()
    }
}
