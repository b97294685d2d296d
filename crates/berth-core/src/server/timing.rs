//! The server's part in time: it has one worker of each allocation ask the
//! batch system, and sends home workers for which nothing fits any more.

use std::time::{Duration, Instant};

use super::Server;
use super::choice::Purpose;
use super::classes::ClassId;
use super::peer::Peer;
use super::records::{LoanRecord, Outgoing};
use crate::protocol::{Leave, ToWorker};
use crate::time::{Allowance, Budget};
use crate::{StepId, Tries, WorkerId};

/// A standing worker waits a tenth of its time left, up to this, for shorter tasks to be submitted.
const LONGEST_WAIT_FOR_WORK: Duration = Duration::from_secs(10);

/// What the workers of one allocation share.
#[derive(Default)]
pub(super) struct Allocation {
    timekeeper: Option<WorkerId>,
    allowance: Option<Allowance>,
}

impl Server {
    pub(super) fn handle_budget(&mut self, worker: WorkerId, budget: Budget) {
        let peer = self.peers.with_new_record(worker);
        let old = std::mem::replace(&mut peer.record.budget, budget);
        if budget.end_ms.unwrap_or(u64::MAX) > old.end_ms.unwrap_or(u64::MAX)
            || budget.cpu_left > old.cpu_left
        {
            peer.declined.clear();
        }
        budget.end_ms.inspect(|_| self.note_deadline());
        self.rounds.revisit(worker);
    }

    /// A task that has given up for lack of time, on a worker that stays, would do so again there and
    /// on any that ends no later.
    pub(super) fn keep_from_shorter_lived(&mut self, worker: WorkerId, step: StepId, tries: Tries) {
        let staying = self.peers.get(&worker).filter(|peer| peer.takes_work());
        let Some(end_ms) = staying.and_then(|peer| peer.record.budget.end_ms) else { return };
        let shorter_lived =
            self.peers.values_mut().filter(|peer| peer.record.budget.end_ms.is_some_and(|own| own <= end_ms));
        shorter_lived.for_each(|peer| peer.decline(step, tries, Duration::ZERO));
    }

    pub(super) fn of_allocation(&self, name: &str) -> Vec<WorkerId> {
        let belongs =
            |peer: &Peer| peer.session.is_some() && peer.record.profile.allocation.as_deref() == Some(name);
        self.peers.iter().filter(|(_, peer)| belongs(peer)).map(|(worker, _)| *worker).collect()
    }

    /// Passes on what a timekeeper has read.
    pub(super) fn handle_allowance(&mut self, keeper: WorkerId, allowance: Allowance) {
        let Some(name) = self.peers[&keeper].record.profile.allocation.clone() else { return };
        if self.allocations.entry(name.clone()).or_default().allowance.replace(allowance) != Some(allowance) {
            let others = self.of_allocation(&name).into_iter().filter(|worker| *worker != keeper);
            others.for_each(|worker| self.send(worker, Outgoing::Message(ToWorker::Allowance(allowance))));
        }
    }

    /// For a worker that has just connected.
    pub(super) fn join_allocation(&mut self, worker: WorkerId) {
        let Some(name) = self.peers[&worker].record.profile.allocation.clone() else { return };
        let allocation = self.allocations.entry(name).or_default();
        let message = match *allocation.timekeeper.get_or_insert(worker) == worker {
            true => Some(ToWorker::KeepTime),
            false => allocation.allowance.map(ToWorker::Allowance),
        };
        message.into_iter().for_each(|message| self.send(worker, Outgoing::Message(message)));
    }

    pub(super) fn replace_silent_timekeepers(&mut self) {
        let is_there = |keeper: WorkerId| self.peers.get(&keeper).is_some_and(|peer| peer.session.is_some());
        let orphaned =
            self.allocations.iter().filter(|(_, allocation)| !allocation.timekeeper.is_some_and(is_there));
        for name in orphaned.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            self.allocations.remove(&name);
            self.of_allocation(&name).first().into_iter().for_each(|worker| self.join_allocation(*worker));
        }
    }

    /// Keeps the guesses that go with queued loans up to date, where a deadline or a reservation
    /// makes them matter.
    pub(super) fn update_guesses(&mut self, worker: WorkerId) {
        let peer = &self.peers[&worker];
        if peer.record.budget.end_ms.is_none() && peer.seats.is_empty() && peer.holdings.len() < 2 {
            return;
        }
        let queued =
            peer.loans.iter().filter(|(_, loan)| !loan.record.unstarted.is_empty() && !loan.record.is_gamble);
        let news = queued.filter_map(|(id, loan)| {
            let LoanRecord { step, tries, unstarted, .. } = &loan.record;
            let guess = self
                .estimate(*step, *tries, (unstarted.end - unstarted.start == 1).then_some(unstarted.start))?
                .guess();
            // The margin covers a smaller change.
            let is_new = loan.guess.is_none_or(|told| {
                told.wall.abs_diff(guess.wall) > (told.wall / 20).max(Duration::from_millis(100))
            });
            is_new.then_some((*id, guess))
        });
        for (id, guess) in Vec::from_iter(news) {
            self.peers[&worker].loans.entry(id).and_modify(|loan| loan.guess = Some(guess));
            self.send(worker, Outgoing::Message(ToWorker::Guess(id, guess)));
        }
    }

    /// An idle worker that only lacks the time for the tasks that wait gives its node back.
    pub(super) fn send_home_if_exhausted(&mut self, worker: WorkerId, ranked: &[ClassId], now: Instant) {
        let peer = &self.peers[&worker];
        let is_exhausted = peer.record.budget.is_limited()
            && peer.holdings.is_empty()
            && peer.seats.is_empty()
            && !self.health.has_cases()
            && {
                let classes = &self.jobs.classes;
                let mut possible = ranked
                    .iter()
                    .filter(|class| {
                        !classes[**class].ready.is_empty()
                            && !classes[**class].rank_needs(peer.capacity()).is_empty()
                    })
                    .peekable();
                possible.peek().is_some()
                    && possible.all(|class| self.next_task(peer, *class, Purpose::LastResort, now).is_none())
                    && self.learning.held.is_empty()
                    && !self.jobs.may_unblock_soon()
            };
        let left_ms = peer.record.budget.end_ms.unwrap_or(u64::MAX).saturating_sub(self.epoch.unix_ms(now));
        let patience = if peer.record.profile.of_run {
            Duration::ZERO
        } else {
            LONGEST_WAIT_FOR_WORK.min(Duration::from_millis(left_ms / 10))
        };
        let since = &mut self.peers[&worker].exhausted_since;
        *since = is_exhausted.then(|| since.unwrap_or(now));
        if since.is_some_and(|since| since + patience <= now) {
            self.stop_worker(worker, Leave::Exhausted);
        }
    }
}
