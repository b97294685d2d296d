//! How much CPU time the sampler may spend.

use std::time::{Duration, Instant};

/// What is not spent can be saved up for this long. Tasks start in waves, and are read most when young.
const SAVED: Duration = Duration::from_secs(5);

/// For work that may take a small share of a core in the long run.
#[derive(Default)]
pub struct Budget {
    paid_at: Option<Instant>,
}

impl Budget {
    pub fn is_spent(&self, now: Instant) -> bool {
        self.paid_at.is_some_and(|paid_at| now < paid_at)
    }

    /// `debt` is the time in which that share pays for what was done.
    pub fn charge(&mut self, debt: Duration, now: Instant) {
        let saved_since = now.checked_sub(SAVED).unwrap_or(now);
        self.paid_at = Some(self.paid_at.into_iter().fold(saved_since, Instant::max) + debt);
    }
}
