//! Running fewer tasks at once than would fit, because the worker itself lacks something.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::{Action, Backlog, Shortage, Worker};
use crate::protocol::Ticket;

/// What was short may have been taken by others. After so long without trouble, more tasks are tried.
const CALM: Duration = Duration::from_secs(10);

/// Each rank takes as much as a task does, so it counts as one more.
#[derive(Default)]
pub(super) struct Ceiling {
    /// What follows from the worker's limits.
    known: Option<(usize, Shortage)>,
    /// What follows from the last failure, and when that was.
    met: Option<((usize, Shortage), Instant)>,
    /// How many each running task has here, if it has any.
    ranks: BTreeMap<Ticket, usize>,
    is_told: bool,
}

impl Ceiling {
    fn lowest(&self) -> Option<(usize, Shortage)> {
        self.known.into_iter().chain(self.met.map(|(met, _)| met)).min_by_key(|(most, _)| *most)
    }

    /// Whether there is room for `more` beside so many tasks. One alone is always tried.
    pub fn admits(&self, tasks: usize, more: usize) -> bool {
        let load = tasks + self.ranks.values().sum::<usize>();
        load == 0 || self.lowest().is_none_or(|(most, _)| load + more <= most)
    }

    /// It is given once.
    pub fn complaint(&mut self) -> Option<Action> {
        let (most, shortage) = self.lowest().filter(|_| !std::mem::replace(&mut self.is_told, true))?;
        Some(Action::TellOfShortage(shortage, most))
    }

    pub fn note_ranks(&mut self, ticket: Ticket, ranks: u32) {
        self.ranks.insert(ticket, ranks as usize);
    }

    pub fn note_end(&mut self, ticket: Ticket, now: Instant) {
        self.ranks.remove(&ticket);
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
        self.actions.extend(self.ceiling.complaint());
    }
}
