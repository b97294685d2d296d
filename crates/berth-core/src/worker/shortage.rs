//! Running fewer tasks at once than would fit, because the worker itself lacks something.

use std::time::{Duration, Instant};

use super::{Action, Backlog, Worker};

/// What was short may have been taken by others. After so long without trouble, more tasks are tried.
const CALM: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shortage {
    Descriptors,
    Processes,
    Memory,
}

#[derive(Default)]
pub(super) struct Ceiling {
    /// What follows from the worker's limits.
    known: Option<(usize, Shortage)>,
    /// What follows from the last failure, and when that was.
    met: Option<((usize, Shortage), Instant)>,
    pub is_told: bool,
}

impl Ceiling {
    fn lowest(&self) -> Option<(usize, Shortage)> {
        self.known.into_iter().chain(self.met.map(|(met, _)| met)).min_by_key(|(most, _)| *most)
    }

    pub fn is_reached(&self, running: usize) -> bool {
        self.lowest().is_some_and(|(most, _)| running >= most)
    }

    pub fn complaint(&self) -> Option<Action> {
        self.lowest().filter(|_| !self.is_told).map(|(most, shortage)| Action::TellOfShortage(shortage, most))
    }

    /// When a task has ended.
    pub fn relax(&mut self, now: Instant) {
        self.met.iter_mut().filter(|(_, when)| now > *when + CALM).for_each(|((most, _), _)| *most += 1);
    }
}

impl<B: Backlog> Worker<B> {
    /// The worker's limits allow only so many tasks.
    pub fn handle_limit(&mut self, most: usize, shortage: Shortage) {
        self.ceiling.known = Some((most.max(1), shortage));
    }

    /// A start has failed while so many tasks had processes. They must keep some room for their own.
    pub fn handle_shortage(&mut self, shortage: Shortage, started: usize, now: Instant) {
        self.ceiling.met = Some((((started * 3 / 4).max(1), shortage), now));
        self.orders.extend(self.ceiling.complaint());
        self.ceiling.is_told = true;
    }
}
