//! Gambles: tasks that were started on a chance, so that no core idles. They are cut off early where that pays.
//! An attempt that has passed the strict test never is.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use berth_topo::Resources;

use super::Server;
use super::choice::{Purpose, REAL_CHANCE};
use super::classes::ClassId;
use super::peer::Peer;
use super::records::Outgoing;
use crate::learn::{Estimate, SLOW};
use crate::protocol::{Leave, Ticket, ToWorker};
use crate::time::between;
use crate::{State, StepId, Tries, WorkerId};

/// A gamble makes way if it promises less than this part of what its place could do in the time left, and a task with
/// at least the second chance is there to take the place.
const HOPELESS: f64 = 0.2;
const BETTER_CHANCE: f64 = 0.5;
/// Nodes are given back when their gambles promise less than this part of what they have done at their best. It is well
/// below 1, since the next allocation has to be waited for.
const WORTH_HOLDING: f64 = 0.5;
/// The parts of the time left for which nodes might be kept.
const STAYS: [f64; 4] = [0.1, 0.25, 0.5, 1.0];
/// So many classes are looked at for a task that could take a place.
const CLASSES_TRIED: usize = 16;

struct Gamble<'a> {
    estimate: Estimate<'a>,
    age: Duration,
    need: Resources,
}

impl Gamble<'_> {
    fn chance_within(&self, time: Duration) -> f64 {
        self.estimate.chance_within(self.age + time)
    }

    /// The seconds of finished work that its place is expected to give in this time. Half of what is left after it counts too.
    fn promise(&self, time: Duration) -> f64 {
        let chance = self.chance_within(time);
        let (whole, most) = (self.estimate.quantile(chance / 2.0), self.age + time);
        chance * (whole.min(most) + most).as_secs_f64() / 2.0
    }
}

impl Server {
    fn gamble(
        &self,
        peer: &Peer,
        (step, tries, index): (StepId, Tries, u64),
        started_ms: u64,
        need: Resources,
        now: Instant,
    ) -> Option<Gamble<'_>> {
        let estimate = self.estimate(step, tries, Some(index)).filter(|estimate| !estimate.is_borrowed)?;
        let age = between(started_ms, self.epoch.unix_ms(now));
        // It may have ended a moment ago, or be just a little slower than any before it.
        let estimate = estimate.at(peer.record.budget.power).beyond(age.mul_f64(0.95).saturating_sub(SLOW));
        Some(Gamble { estimate, age, need })
    }

    fn gambles_only(&self, peer: &Peer) -> bool {
        peer.loans.values().all(|loan| loan.record.is_gamble)
            && peer
                .seats
                .values()
                .all(|seat| self.gangs.get(&seat.gang).is_some_and(|gang| gang.record.is_gamble))
    }

    /// All that such a worker runs or is about to, if each has an estimate of its own job's.
    fn gambles_of<'a>(&'a self, peer: &Peer, now: Instant) -> Option<Vec<Gamble<'a>>> {
        let (mut all, now_ms) = (Vec::new(), self.epoch.unix_ms(now));
        for loan in peer.loans.values() {
            let (record, class) = (&loan.record, &self.jobs.classes[loan.class]);
            let running = loan.running.iter().map(|(index, start)| (*index, start.request, start.started_ms));
            for (index, request, started_ms) in
                running.chain(record.unstarted.clone().map(|index| (index, 0, now_ms)))
            {
                all.push(self.gamble(
                    peer,
                    (record.step, record.tries, index),
                    started_ms,
                    class.need_of(request, 1, peer.capacity()),
                    now,
                )?);
            }
        }
        for seat in peer.seats.values() {
            let gang = &self.gangs.get(&seat.gang)?.record;
            all.push(self.gamble(
                peer,
                (gang.step, gang.tries, gang.index),
                gang.started_ms.unwrap_or(now_ms),
                seat.need.clone(),
                now,
            )?);
        }
        Some(all)
    }

    /// Frees the places of a worker's hopeless gambles for tasks that have a better chance.
    pub(super) fn cut_hopeless(&mut self, worker: WorkerId, ranked: &[ClassId], now: Instant) {
        let (peer, mut tickets) = (&self.peers[&worker], Vec::new());
        let left = peer.record.budget.time_left(self.epoch.unix_ms(now));
        let Some(left) = left.filter(|_| peer.record.profile.protocol >= Some(4)) else { return };
        // The places that those free may be all that is wanted.
        if peer.loans.values().any(|loan| loan.cut.iter().any(|index| loan.running.contains_key(index))) {
            return;
        }
        // How many tasks of each class could take a place.
        let mut takers = BTreeMap::new();
        for (id, loan) in peer.loans.iter().filter(|(_, loan)| loan.record.is_gamble) {
            for (&index, start) in loan.running.iter() {
                let need = self.jobs.classes[loan.class].need_of(start.request, 1, peer.capacity());
                let gamble = self.gamble(
                    peer,
                    (loan.record.step, loan.record.tries, index),
                    start.started_ms,
                    need,
                    now,
                );
                let Some(gamble) =
                    gamble.filter(|gamble| gamble.promise(left) < HOPELESS * left.as_secs_f64())
                else {
                    continue;
                };
                let is_wanted = ranked
                    .iter()
                    .take(CLASSES_TRIED)
                    .filter(|class| self.jobs.classes[**class].may_fit(&gamble.need))
                    .any(|&class| {
                        let count = takers.entry(class).or_insert_with(|| {
                            let next = self
                                .next_task(peer, class, Purpose::LastResort, now)
                                .filter(|(_, odds)| odds.chance() >= BETTER_CHANCE);
                            // Where one of them waits although there is room, room is not what it lacks.
                            let lacks_room = !self.jobs.classes[class]
                                .may_fit(&peer.free(&self.jobs.classes))
                                || class == loan.class;
                            let most = self.jobs.classes[class]
                                .key
                                .throttle
                                .filter(|_| class != loan.class)
                                .map_or(u64::MAX, |throttle| {
                                    self.quotas
                                        .available(throttle, worker)
                                        .saturating_sub(peer.held_under(throttle.0, &self.jobs.classes))
                                });
                            next.filter(|_| lacks_room).map_or(0, |(task, _)| self.count_like(task).min(most))
                        });
                        count.checked_sub(1).map(|fewer| *count = fewer).is_some()
                    });
                tickets.extend(is_wanted.then_some(Ticket { loan: *id, index }));
            }
        }
        for ticket in tickets {
            self.peers[&worker].loans.entry(ticket.loan).and_modify(|loan| loan.cut.push(ticket.index));
            self.send(worker, Outgoing::Message(ToWorker::CutOff(ticket)));
        }
    }

    /// How many ready tasks have the same past as this one.
    fn count_like(&self, task: super::choice::Task) -> u64 {
        self.jobs[task.step]
            .progress()
            .unlent
            .iter()
            .filter(|(tries, _)| *tries == task.tries)
            .map(|(_, set)| set.len())
            .sum()
    }

    /// Sends home the workers of an allocation that runs nothing but gambles, if those promise too little. A batch system
    /// takes nodes back only all together, so each allocation is `judged` once in a round.
    pub(super) fn give_back_if_unpromising(
        &mut self,
        worker: WorkerId,
        judged: &mut BTreeSet<Option<String>>,
        now: Instant,
    ) {
        let peer = &self.peers[&worker];
        let Some(left) = peer.record.budget.time_left(self.epoch.unix_ms(now)) else { return };
        let busy_cores = peer.capacity().cores.as_f64() - peer.free(&self.jobs.classes).cores.as_f64();
        let peer = &mut self.peers[&worker];
        peer.most_busy_cores = peer.most_busy_cores.max(busy_cores);
        let peer = &self.peers[&worker];
        let name = peer.record.profile.allocation.clone();
        if (peer.loans.is_empty() && peer.seats.is_empty())
            || !self.gambles_only(peer)
            || (name.is_some() && !judged.insert(name.clone()))
        {
            return;
        }
        let is_colleague = |other: &WorkerId, peer: &Peer| {
            *other == worker || (name.is_some() && peer.record.profile.allocation == name)
        };
        let crew = Vec::from_iter(self.peers.iter().filter(|(other, peer)| is_colleague(other, peer)));
        if !crew.iter().all(|(_, peer)| self.gambles_only(peer)) {
            return;
        }
        let gambles: Option<Vec<_>> = crew.iter().map(|(_, peer)| self.gambles_of(peer, now)).collect();
        let Some(gambles) = gambles.map(|all| Vec::from_iter(all.into_iter().flatten())) else { return };
        let cores: f64 = crew.iter().map(|(_, peer)| peer.most_busy_cores).sum();
        let pays = STAYS.map(|share| left.mul_f64(share)).into_iter().any(|stay| {
            let promise: f64 =
                gambles.iter().map(|gamble| gamble.promise(stay) * gamble.need.cores.as_f64()).sum();
            promise >= WORTH_HOLDING * cores * stay.as_secs_f64()
        });
        // The last tasks are worth more than their core-time: if they finish, no other allocation is needed.
        let counts = self.jobs.counts();
        let may_be_last = !self.jobs.classes.has_ready()
            && gambles.iter().all(|gamble| gamble.chance_within(left) >= REAL_CHANCE);
        let others_may_bring_work =
            self.jobs.may_unblock_soon() && counts[State::Running] > gambles.len() as u64;
        if !(pays || may_be_last || others_may_bring_work || !self.learning.held.is_empty()) {
            Vec::from_iter(crew.iter().map(|(worker, _)| **worker))
                .into_iter()
                .for_each(|worker| self.stop_worker(worker, Leave::CutOff));
        }
    }
}
