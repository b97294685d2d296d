//! Telling the kernel's out-of-memory kills from any other SIGKILL.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use berth_topo::discover::OomCounter;
use parking_lot::Mutex;

/// A task that a kill has ended is seen to end within this. An older one hit something that was
/// not a task, or a process that its task could do without.
const RECENT: Duration = Duration::from_secs(30);
const MOST_REMEMBERED: u64 = 4096;

pub struct OomKills {
    counter: OomCounter,
    /// The last count, and when each kill was first seen that no task has been blamed for.
    seen: Mutex<(u64, VecDeque<Instant>)>,
}

impl OomKills {
    pub fn new() -> Self {
        let counter = OomCounter::find();
        Self { seen: Mutex::new((counter.read().unwrap_or(0), VecDeque::new())), counter }
    }

    /// Called now and then, so that kills get their time.
    pub fn look(&self, now: Instant) {
        self.counter.read().into_iter().for_each(|count| self.note(count, now));
    }

    fn note(&self, count: u64, now: Instant) {
        let (known, unclaimed) = &mut *self.seen.lock();
        unclaimed.extend((*known..count).take(MOST_REMEMBERED as usize).map(|_| now));
        *known = count.max(*known);
        unclaimed.retain(|seen| now < *seen + RECENT);
    }

    /// Whether the kernel has killed a process since a task started. It does not say which, so this
    /// is asked only for a task that has just died of SIGKILL.
    pub fn claim(&self, started: Instant) -> bool {
        self.look(Instant::now());
        let (_, unclaimed) = &mut *self.seen.lock();
        unclaimed
            .iter()
            .position(|seen| *seen >= started)
            .and_then(|position| unclaimed.remove(position))
            .is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kill_is_credited_once_and_never_to_a_later_task() {
        let (kills, start) = (OomKills::new(), Instant::now());
        let count = kills.seen.lock().0;
        kills.note(count + 1, start);
        assert!(!kills.claim(start + Duration::from_millis(1)));
        assert!(kills.claim(start));
        assert!(!kills.claim(start));
    }
}
