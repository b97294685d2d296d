//! The server's part in time: it lends only what may fit, has one worker of each allocation ask the
//! batch system, and sends home workers for which nothing fits any more.

use std::time::{Duration, Instant};

use berth_topo::Resources;

use super::Server;
use super::classes::ClassId;
use super::peer::Peer;
use super::records::Outgoing;
use crate::protocol::{Leave, ToWorker};
use crate::time::{Allowance, Budget, Short, TimeNeed};
use crate::{StepId, Tries, WorkerId};

/// How many of a class's ready steps are looked at for one that fits.
const STEPS_TRIED: usize = 256;
/// A standing worker waits a tenth of its time left, up to this, for shorter tasks to be submitted.
const LONGEST_WAIT_FOR_WORK: Duration = Duration::from_secs(10);

/// What the workers of one allocation share.
#[derive(Default)]
pub(super) struct Allocation {
    timekeeper: Option<WorkerId>,
    allowance: Option<Allowance>,
}

impl Server {
    /// Whether a step's tasks with this past can still finish on a worker, with any of their requests.
    pub(super) fn fits(&self, peer: &Peer, id: StepId, tries: Tries, now: Instant) -> Result<(), Short> {
        let (budget, step) = (&peer.record.budget, &self.jobs[id]);
        if step.terms.least_protocol > peer.record.profile.protocol {
            return Err(Short::Wall(Duration::ZERO));
        }
        if !budget.is_limited() {
            return Ok(());
        }
        let guess = None::<crate::time::Guess>.filter(|_| peer.has_finished_any);
        let class = &self.jobs.classes[self.jobs.class(id, tries)];
        let (needs, timing) =
            (class.rank_needs(peer.capacity()), class.key.timing.of_ranks(1, class.ranks()));
        let time_need = |cores| TimeNeed { timing, cores, at_least: tries.at_least(), guess };
        let verdicts =
            needs.iter().map(|need| budget.admit(&time_need(need.cores), self.epoch.unix_ms(now)).map(drop));
        let verdict = verdicts.reduce(|first, other| first.or(other)).unwrap_or(Ok(()));
        verdict.and(if peer.declined.contains(&(id, tries)) {
            Err(Short::Wall(tries.at_least()))
        } else {
            Ok(())
        })
    }

    /// How long a step's tasks run on a worker, if anything says so. `need` is that of so many ranks.
    pub(super) fn expected(
        &self,
        peer: &Peer,
        (id, tries): (StepId, Tries),
        need: &Resources,
        ranks: u32,
    ) -> Option<Duration> {
        let (step, class) = (&self.jobs[id], &self.jobs.classes[self.jobs.class(id, tries)]);
        let timing = class.key.timing.of_ranks(ranks, class.ranks());
        let time_need =
            TimeNeed { timing, cores: need.cores, guess: None::<crate::time::Guess>, ..TimeNeed::default() };
        time_need.expected(peer.record.budget.power)
    }

    /// The class's ready tasks by their past, in the order in which they should start. Where time
    /// `is_short`, those that have failed before go last, or they might eat every allocation.
    pub(super) fn ready_tasks(
        &self,
        class: ClassId,
        is_short: bool,
    ) -> impl Iterator<Item = (StepId, Tries)> + '_ {
        self.jobs.classes[class].ready.iter().take(STEPS_TRIED).flat_map(move |&step| {
            let progress = self.jobs[step].progress();
            // Lowest first, so that a retry does not wait for the rest of its array.
            let pasts =
                progress.unlent.iter().filter(|(tries, _)| self.jobs.class(step, *tries) == class).map(
                    |(tries, set)| {
                        (is_short && tries.is_reopened(self.jobs.terms(step, *tries)), set.first(), *tries)
                    },
                );
            let mut pasts = Vec::from_iter(pasts);
            pasts.sort_unstable();
            pasts.into_iter().map(move |(.., tries)| (step, tries))
        })
    }

    /// The class's first ready tasks that fit. Passing over the others lets short ones fill the end.
    pub(super) fn next_fitting(
        &self,
        worker: WorkerId,
        class: ClassId,
        now: Instant,
    ) -> Option<(StepId, Tries)> {
        self.ready_tasks(class, self.peers[&worker].record.budget.is_limited())
            .find(|(step, tries)| self.fits(&self.peers[&worker], *step, *tries, now).is_ok())
    }

    pub(super) fn handle_budget(&mut self, worker: WorkerId, budget: Budget) {
        let peer = self.peers.with_new_record(worker);
        let old = std::mem::replace(&mut peer.record.budget, budget);
        if budget.end_ms.unwrap_or(u64::MAX) > old.end_ms.unwrap_or(u64::MAX)
            || budget.cpu_left > old.cpu_left
        {
            peer.declined.clear();
        }
        self.rounds.revisit(worker);
    }

    /// A task that has given up for lack of time, on a worker that stays, would do so again there and
    /// on any that ends no later.
    pub(super) fn keep_from_shorter_lived(&mut self, worker: WorkerId, step: StepId, tries: Tries) {
        let staying = self.peers.get(&worker).filter(|peer| peer.takes_work());
        let Some(end_ms) = staying.and_then(|peer| peer.record.budget.end_ms) else { return };
        let shorter_lived =
            self.peers.values_mut().filter(|peer| peer.record.budget.end_ms.is_some_and(|own| own <= end_ms));
        shorter_lived.for_each(|peer| _ = peer.declined.insert((step, tries)));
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
        let matter = |peer: &&mut Peer| peer.record.budget.end_ms.is_some() || !peer.seats.is_empty();
        let Some(peer) = self.peers.get_mut(&worker).filter(matter) else {
            return;
        };
        let mut news = Vec::new();
        for (id, loan) in peer.loans.iter_mut().filter(|(_, loan)| !loan.record.unstarted.is_empty()) {
            let Some(guess) = None::<crate::time::Guess> else { continue };
            // The margin covers a smaller change.
            if loan.guess.is_none_or(|told| {
                told.wall.abs_diff(guess.wall) > (told.wall / 20).max(Duration::from_millis(100))
            }) {
                loan.guess = Some(guess);
                news.push(ToWorker::Guess(*id, guess));
            }
        }
        news.into_iter().for_each(|message| self.send(worker, Outgoing::Message(message)));
    }

    /// An idle worker that only lacks the time for the tasks that wait gives its node back.
    pub(super) fn send_home_if_exhausted(&mut self, worker: WorkerId, ranked: &[ClassId], now: Instant) {
        let peer = &self.peers[&worker];
        let is_exhausted =
            peer.record.budget.is_limited() && peer.holdings.is_empty() && peer.seats.is_empty() && {
                let classes = &self.jobs.classes;
                let mut possible = ranked
                    .iter()
                    .filter(|class| {
                        !classes[**class].ready.is_empty()
                            && !classes[**class].rank_needs(peer.capacity()).is_empty()
                    })
                    .peekable();
                possible.peek().is_some()
                    && possible.all(|class| self.next_fitting(worker, *class, now).is_none())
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
