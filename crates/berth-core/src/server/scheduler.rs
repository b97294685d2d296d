//! Which worker is lent what, and what is taken back.
//!
//! The server only adds up resources. The worker picks the exact cores, orders what it holds by
//! priority, and keeps room for a wide task at the head of its queue. A round has three parts:
//!
//! 1. *Fill*: workers with free room get tasks that start at once, taken from other workers'
//!    queues if need be.
//! 2. *Stock*: workers get a queue, so that no task waits for a round trip or for a dead server.
//! 3. *Tick*, a few times a second: tasks that are stuck behind others get another chance.
//!
//! A round looks at a bounded number of workers; the others wait for the next, which follows at once.
//! Tasks that have ranks are not lent to one worker; see [`super::gangs`].

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::time::{Duration, Instant};

use berth_topo::Resources;

use super::Server;
use super::choice::Purpose;
use super::classes::ClassId;
use super::records::Outgoing;
use crate::protocol::{Ticket, ToWorker};
use crate::{JobId, WorkerId};

/// A worker's queue should last this long, so that a restart of the server idles no core.
const STOCK_US: u64 = 30_000_000;
/// The queue's length in tasks per slot: at the least, and while no task has shown its duration.
const MIN_WAVES: u64 = 2;
const UNTIMED_WAVES: u64 = 8;
/// Bounds on a queue, in tasks and in the bytes of their entries.
const MAX_STOCK: u64 = 16_384;
const MAX_STOCK_BYTES: u64 = 4 << 20;
/// A worker looks at each class in its queue for every start.
const MAX_CLASSES_HELD: usize = 48;
/// A queue that has not moved for this long is stuck, and a recall this old is not waited for.
pub(super) const PATIENCE: Duration = Duration::from_secs(1);
/// To find a queue to take from, so many are looked at, or until so many have tasks to spare.
const VICTIMS_EXAMINED: usize = 64;
const VICTIMS_COMPARED: usize = 8;

struct Round {
    now: Instant,
    ranked: Vec<ClassId>,
    /// Recalled tasks that no worker has counted on yet. `None` once a class has no more to recall.
    incoming: BTreeMap<ClassId, Option<u64>>,
}

impl Server {
    pub(super) fn schedule(&mut self, now: Instant) {
        if std::mem::take(&mut self.jobs.has_new_work) {
            self.rounds.offering.renew(self.peers.len());
        }
        if self.rounds.due().is_none() {
            return;
        }
        let (offered, mut ticked) =
            (self.rounds.offering.slice(&self.peers), self.rounds.ticking.slice(&self.peers));
        let changed = self.rounds.take_changed();
        let workers: BTreeSet<WorkerId> = changed.chain(offered).chain(ticked.iter().copied()).collect();
        let mut workers = Vec::from_iter(workers);
        workers.retain(|worker| self.peers.get(worker).is_some_and(|peer| peer.takes_work()));
        if workers.is_empty() && self.gangs.is_empty() {
            return;
        }
        let round = &mut Round { now, ranked: self.ranked_classes(), incoming: BTreeMap::new() };
        self.review_gangs(&round.ranked, now);
        let outranked = self.form_gangs(&round.ranked, now);
        workers.retain(|worker| self.fill(*worker, round));
        outranked.into_iter().for_each(|class| self.form_in_free_room(class, false, now));
        workers.iter().for_each(|worker| self.fill_on_a_chance(*worker, round));
        if self.jobs.classes.any_has_shape() && self.learning.has_deadline {
            let with_ranks =
                round.ranked.iter().filter(|class| self.jobs.classes[**class].key.shape.is_some());
            Vec::from_iter(with_ranks.copied())
                .into_iter()
                .for_each(|class| self.form_in_free_room(class, true, now));
        }
        workers.iter().for_each(|worker| self.backfill(*worker, &round.ranked, now));
        // Where a task has just started, the next one is likely to start soon.
        workers.sort_by_key(|worker| Reverse(self.peers[worker].last_start.map(|(when, _)| when)));
        workers.iter().for_each(|worker| self.keep_dedicated(*worker, now));
        workers.iter().for_each(|worker| self.stock(*worker, round));
        workers.iter().for_each(|worker| self.send_home_if_exhausted(*worker, &round.ranked, now));
        if !ticked.is_empty() {
            ticked.sort_unstable();
            workers.retain(|worker| ticked.binary_search(worker).is_ok() && self.peers[worker].takes_work());
            self.give_a_turn(&workers, round);
            self.dedicate(&workers, &round.ranked, now);
            let mut judged = BTreeSet::new();
            for worker in workers {
                self.fetch_more_urgent(worker, round);
                self.free_unused_quota(worker, round);
                self.update_guesses(worker);
                self.recall_outdated(worker, now);
                self.cut_hopeless(worker, &round.ranked, now);
                self.give_back_if_unpromising(worker, &mut judged, now);
            }
        }
        let is_spent = |id: &ClassId| {
            let class = &self.jobs.classes[*id];
            class.ready.is_empty() && (class.holders.is_empty() || round.incoming.get(id) == Some(&None))
        };
        if round.ranked.iter().all(is_spent) {
            self.rounds.offering.end();
        }
    }

    /// What is left of `free` once the worker has started those of its queued tasks that it can.
    pub(super) fn after_starts(&self, worker: WorkerId, mut free: Resources) -> Resources {
        let (peer, classes) = (&self.peers[&worker], &self.jobs.classes);
        let capacity = peer.capacity();
        for (&class, holding) in peer.holdings.iter().filter(|(_, holding)| holding.unstarted > 0) {
            let needs = classes[class].needs(capacity);
            let quota = classes[class]
                .key
                .throttle
                .map_or(u64::MAX, |(throttle, _)| self.quotas.of(throttle, worker));
            let startable = holding.unstarted.min(quota.saturating_sub(holding.running_count()));
            let started = free.fill(&needs, startable);
            // The same reservation as the worker makes.
            if started < startable
                && holding.running_count() + started < capacity.clone().fill(&needs, u64::MAX)
            {
                needs.first().into_iter().for_each(|need| free.subtract(need, 1));
            }
        }
        free
    }

    /// Tells whether the worker is settled, or keeps room for tasks that are being recalled.
    fn fill(&mut self, worker: WorkerId, round: &mut Round) -> bool {
        let mut free = self.after_starts(worker, self.peers[&worker].free(&self.jobs.classes));
        let mut settled = true;
        for position in 0..round.ranked.len() {
            if free.cores.0 == 0 {
                return settled;
            }
            settled &= self.fill_with(worker, round.ranked[position], Purpose::Now, &mut free, round);
        }
        settled
    }

    /// Lends gambles for the room that is left, the likeliest first. All workers must have had their sure tasks.
    fn fill_on_a_chance(&mut self, worker: WorkerId, round: &mut Round) {
        let peer = &self.peers[&worker];
        if peer.record.budget.end_ms.is_none() {
            return;
        }
        let mut free = self.after_starts(worker, peer.free(&self.jobs.classes));
        let possible = round
            .ranked
            .iter()
            .take_while(|_| free.cores.0 > 0)
            .filter(|class| self.jobs.classes[**class].may_fit(&free));
        let mut chances = Vec::from_iter(possible.filter_map(|&class| {
            Some((self.next_task(peer, class, Purpose::LastResort, round.now)?.1.chance(), class))
        }));
        chances.sort_by(|a, b| b.0.total_cmp(&a.0));
        chances
            .into_iter()
            .for_each(|(_, class)| _ = self.fill_with(worker, class, Purpose::LastResort, &mut free, round));
    }

    /// The same for one class, which takes its part of what is `free`.
    fn fill_with(
        &mut self,
        worker: WorkerId,
        class: ClassId,
        purpose: Purpose,
        free: &mut Resources,
        round: &mut Round,
    ) -> bool {
        if !self.jobs.classes[class].may_fit(free) {
            return true;
        }
        let needs = self.jobs.classes[class].needs(self.peers[&worker].capacity());
        let mut room = free.clone().fill(&needs, u64::MAX);
        if let Some(throttle) = self.jobs.classes[class].key.throttle {
            let held = self.peers[&worker].held_under(throttle.0, &self.jobs.classes);
            let ready = self.jobs.classes[class].ready_tasks;
            let (quota, available) =
                (self.quotas.of(throttle.0, worker), self.quotas.available(throttle, worker));
            room = room.min(available.saturating_sub(held.min(quota)));
            if room.min(ready) > 0 {
                self.quotas.raise(throttle.0, worker, held.min(quota) + room.min(ready));
            }
        }
        let lent = self.lend(worker, class, room, false, purpose, round.now);
        let awaited = if self.peers[&worker].unstarted(class) > lent || purpose == Purpose::LastResort {
            0
        } else {
            self.await_recalled(class, room - lent, worker, round)
        };
        free.fill(&needs, lent + awaited);
        awaited == 0
    }

    fn stock(&mut self, worker: WorkerId, round: &Round) {
        let peer = &self.peers[&worker];
        if peer.barred_until.is_some_and(|until| until > round.now) {
            return;
        }
        let capacity = peer.capacity().clone();
        // What the classes of higher rank leave, once the tasks of lower rank have ended.
        let mut left = capacity.clone();
        // The jobs whose next class may queue up behind those before, and how much of a full queue those make.
        let mut depths: BTreeMap<JobId, f64> = BTreeMap::new();
        for &id in &round.ranked {
            let (class, peer) = (&self.jobs.classes[id], &self.peers[&worker]);
            let job =
                class.ready.first().or(class.lent.keys().next()).map(|step| step.job).unwrap_or_default();
            let depth = depths.get(&job).copied().filter(|depth| {
                *depth < 0.5 && (peer.holdings.len() < MAX_CLASSES_HELD || peer.held(id) > 0)
            });
            if left.cores.0 == 0 && depth.is_none() {
                break;
            }
            let room = if depth.is_some() { &capacity } else { &left };
            if !class.may_fit(room) {
                continue;
            }
            let needs = class.needs(&capacity);
            let places = || class.holders.len() as u64 * capacity.clone().fill(&needs, u64::MAX);
            if peer.held(id) == 0
                && !class.ready.is_empty()
                && self.is_drained_in_vain(peer, id, places(), &round.ranked, round.now)
            {
                continue;
            }
            let quota =
                class.key.throttle.map_or(u64::MAX, |throttle| self.quotas.available(throttle, worker));
            let (slots, first_wave) = (room.clone().fill(&needs, quota), left.clone().fill(&needs, quota));
            let wall_us =
                class.wall_us.0.or_else(|| self.jobs.get(job)?.wall_us.0.filter(|_| depth.is_some()));
            let waves = wall_us.map_or(UNTIMED_WAVES, |wall_us| (STOCK_US / wall_us.max(1)).max(MIN_WAVES));
            // A queue would fix choices too early, but without one other classes could take the places.
            let is_near_the_end = self.is_near_the_end(peer, id, round.now);
            let has_no_rival =
                round.ranked.len() == 1 || (peer.holdings.len() == 1 && peer.held(id) >= slots);
            if is_near_the_end == Some(true) && has_no_rival {
                left.fill(&needs, slots);
            } else {
                self.top_up(
                    worker,
                    id,
                    slots,
                    first_wave,
                    is_near_the_end.map_or(waves, |is_near| if is_near { 1 } else { MIN_WAVES }),
                    round.now,
                );
            }

            let (class, peer) = (&self.jobs.classes[id], &self.peers[&worker]);
            let filled = peer.unstarted(id) as f64 / slots.saturating_mul(waves).clamp(1, MAX_STOCK) as f64;
            let has_more = slots > 0 && class.ready_tasks > 0;
            *depths.entry(job).or_default() += if has_more { 1.0 } else { filled };
            let quota = class.key.throttle.map_or(u64::MAX, |(throttle, _)| self.quotas.of(throttle, worker));
            left.fill(&needs, peer.held(id).min(quota));
        }
    }

    /// So many of the class's tasks run at once on the worker, and `first_wave` of them as soon as what outranks them has ended.
    fn top_up(
        &mut self,
        worker: WorkerId,
        id: ClassId,
        slots: u64,
        first_wave: u64,
        waves: u64,
        now: Instant,
    ) {
        let (class, peer) = (&self.jobs.classes[id], &self.peers[&worker]);
        // The workers that have not been offered new work yet may be idle.
        let is_spare = class.ready_tasks > slots.saturating_mul(self.rounds.offering.left());
        let Some(step) = class.ready.first().filter(|_| slots > 0 && is_spare) else { return };
        let most = self.jobs[*step]
            .terms
            .entry_bytes
            .map_or(MAX_STOCK, |bytes| MAX_STOCK.min(MAX_STOCK_BYTES / (bytes + 1)));
        let stock = slots.saturating_mul(waves).min(most.max(slots));
        let (unstarted, first_wave) = (peer.unstarted(id), first_wave.saturating_sub(peer.held(id)));
        // Topping up only at half keeps loans few and large.
        if unstarted <= stock / 2 || first_wave > 0 {
            let fair_share = class.ready_tasks.div_ceil(self.peers.connected().max(1) as u64);
            let count =
                stock.saturating_sub(unstarted).min(fair_share).max(first_wave).min(class.ready_tasks);
            if let Some((throttle, _)) = class.key.throttle {
                self.quotas.raise(throttle, worker, slots.min(peer.held(id) + count));
            }
            self.lend(worker, id, count, false, Purpose::Later, now);
        }
    }

    /// Sees to it that up to `wanted` of the class's tasks are on their way back from other
    /// workers' queues, and tells how many are.
    fn await_recalled(&mut self, class: ClassId, wanted: u64, taker: WorkerId, round: &mut Round) -> u64 {
        if wanted == 0 {
            return 0;
        }
        let now = round.now;
        let incoming = round.incoming.entry(class).or_insert_with(|| Some(self.count_recalled(class, now)));
        let Some(mut count) = *incoming else { return 0 };
        while count < wanted {
            let Some((victim, spare)) = self.find_victim(class, taker, now) else { break };
            count += self.recall(victim, class, (wanted - count).max(spare / 2).min(spare), now);
        }
        *incoming = count.checked_sub(wanted);
        count.min(wanted)
    }

    /// How many of the class's tasks have been recalled and are still expected.
    fn count_recalled(&mut self, class: ClassId, now: Instant) -> u64 {
        let mut sum = 0;
        self.jobs.classes[class].victims.retain(|victim| {
            let loans = self.peers.get(victim).into_iter().flat_map(|peer| peer.loans.values());
            let recalled = loans.filter(|loan| loan.class == class).filter_map(|loan| {
                let (_, from) = loan.recall.filter(|(when, _)| now < *when + PATIENCE)?;
                Some(loan.record.unstarted.end.saturating_sub(from.max(loan.record.unstarted.start)))
            });
            let count: u64 = recalled.sum();
            sum += count;
            count > 0
        });
        sum
    }

    /// The worker with the most tasks of the class that it cannot start now, and how many.
    fn find_victim(&mut self, class: ClassId, taker: WorkerId, now: Instant) -> Option<(WorkerId, u64)> {
        let classes = &self.jobs.classes;
        let (holders, from) = (&classes[class].holders, classes[class].last_examined);
        let others = holders.range((Excluded(from), Unbounded)).chain(holders.range(..=from));
        let examined: Vec<WorkerId> = others.take(VICTIMS_EXAMINED).copied().collect();
        self.jobs.classes[class].last_examined = examined.last().copied().unwrap_or(from);
        let classes = &self.jobs.classes;
        let spare = examined.iter().filter(|holder| **holder != taker).filter_map(|holder| {
            let peer = Some(&self.peers[holder]).filter(|peer| peer.session.is_some())?;
            let holding = &peer.holdings[&class];
            if peer
                .loans
                .values()
                .any(|loan| loan.class == class && loan.recall.is_some() && loan.is_queued())
            {
                return None;
            }
            let mut queued = peer.loans.values().filter(|loan| loan.class == class && loan.is_queued());
            if !queued.all(|loan| {
                self.odds(&self.peers[&taker], loan.next_task(), now)
                    .is_ok_and(|odds| Purpose::Now.accepts(odds))
            }) {
                return None;
            }
            let starting = match now < holding.moved + PATIENCE {
                true => peer.free(classes).fill(&classes[class].needs(peer.capacity()), holding.unstarted),
                false => 0,
            };
            Some((*holder, holding.unstarted - starting)).filter(|(_, spare)| *spare > 0)
        });
        spare.take(VICTIMS_COMPARED).max_by_key(|(_, spare)| *spare)
    }

    /// Asks for the last `count` tasks of the class that the worker would start.
    fn recall(&mut self, worker: WorkerId, class: ClassId, count: u64, now: Instant) -> u64 {
        self.jobs.classes[class].victims.insert(worker);
        let peer = &mut self.peers[&worker];
        peer.barred_until = Some(now + PATIENCE);
        let mut loans: Vec<_> =
            peer.loans.iter_mut().filter(|(_, loan)| loan.class == class && loan.is_queued()).collect();
        // Another worker can start a long task sooner than this one.
        loans.sort_by_key(|(_, loan)| {
            Reverse((loan.predicted, loan.record.step, loan.record.unstarted.start))
        });
        let (mut recalled, mut tickets) = (0, Vec::new());
        for (&id, loan) in loans {
            let unstarted = &loan.record.unstarted;
            let taken = (count - recalled).min(unstarted.end - unstarted.start);
            if taken > 0 {
                loan.recall = Some((now, unstarted.end - taken));
                tickets.push(Ticket { loan: id, index: unstarted.end - taken });
                recalled += taken;
            }
        }
        tickets.into_iter().for_each(|ticket| self.send(worker, Outgoing::Message(ToWorker::Recall(ticket))));
        recalled
    }

    /// Within a priority, older jobs go first. But a wide task behind a million narrow ones should
    /// not wait for all of them, so a class that has nothing in flight goes to the front, once.
    fn give_a_turn(&mut self, workers: &[WorkerId], round: &Round) {
        let classes = &self.jobs.classes;
        let top_priority = round.ranked.first().map(|class| classes[*class].key.priority);
        let peers_of_top =
            round.ranked.iter().take_while(|class| Some(classes[**class].key.priority) == top_priority);
        let mut left_out =
            peers_of_top.filter(|class| !classes[**class].had_turn && classes[**class].lent.is_empty());
        let chosen = left_out.find_map(|&class| {
            let able = workers.iter().find(|worker| {
                !classes[class].needs(self.peers[*worker].capacity()).is_empty()
                    && self.next_task(&self.peers[*worker], class, Purpose::Later, round.now).is_some()
            });
            Some((class, *able?))
        });
        let Some((class, worker)) = chosen else { return };
        if let Some(throttle) = classes[class].key.throttle {
            if self.quotas.available(throttle, worker) == 0 {
                return;
            }
            self.quotas.raise(throttle.0, worker, 1);
        }
        self.jobs.classes[class].had_turn = true;
        // So that it is known how long they take, in time for filling in while a wider task waits.
        let (classes, capacity) = (&self.jobs.classes, self.peers[&worker].capacity());
        let cores = |class: ClassId| {
            classes[class].rank_needs(capacity).first().map(|need| need.scaled(classes[class].ranks()).cores)
        };
        let may_fill_in = classes[class].key.throttle.is_none()
            && round
                .ranked
                .iter()
                .take_while(|other| **other != class)
                .any(|other| cores(*other) > cores(class));
        self.lend(
            worker,
            class,
            if may_fill_in { crate::learn::FEWEST } else { 1 },
            true,
            Purpose::Later,
            round.now,
        );
    }

    /// A worker that keeps starting tasks of low priority fetches those of higher priority that
    /// are stuck in another's queue. A wide task needs a worker to drain, so each move doubles the
    /// time for which it is left where it is.
    fn fetch_more_urgent(&mut self, worker: WorkerId, round: &mut Round) {
        let (peer, classes) = (&self.peers[&worker], &self.jobs.classes);
        let Some((_, priority)) = peer.last_start.filter(|(when, _)| round.now < *when + PATIENCE) else {
            return;
        };
        let mut more_urgent =
            round.ranked.iter().copied().take_while(|class| classes[*class].key.priority > priority);
        let stuck = more_urgent.find(|&class| {
            let patience = PATIENCE * (1 << classes[class].moves.min(20));
            let has_waited =
                |holder: &WorkerId| round.now >= self.peers[holder].holdings[&class].moved + patience;
            peer.unstarted(class) == 0
                && classes[class].key.throttle.is_none()
                && !classes[class].needs(peer.capacity()).is_empty()
                && classes[class].holders.iter().any(has_waited)
        });
        if let Some(class) = stuck
            && self.await_recalled(class, 1, worker, round) > 0
        {
            self.jobs.classes[class].moves += 1;
        }
    }

    /// For a worker that has room but no part of a `--max-running`: empties the queue of one that
    /// is too busy to use its part, which frees that.
    fn free_unused_quota(&mut self, worker: WorkerId, round: &Round) {
        let (peer, classes) = (&self.peers[&worker], &self.jobs.classes);
        let idle = round.ranked.iter().find_map(|&class| {
            let (throttle, _) = classes[class].key.throttle.filter(|_| peer.unstarted(class) == 0)?;
            let is_idle = |holder: &&WorkerId| {
                let holding = &self.peers[*holder].holdings[&class];
                holding.running_count() < self.quotas.of(throttle, **holder)
                    && round.now >= holding.moved + PATIENCE
            };
            let holder = classes[class]
                .holders
                .iter()
                .filter(|holder| self.peers[*holder].session.is_some())
                .find(is_idle)?;
            (peer.free(classes).fill(&classes[class].needs(peer.capacity()), 1) == 1)
                .then_some((*holder, class))
        });
        if let Some((holder, class)) = idle {
            self.recall(holder, class, u64::MAX, round.now);
        }
    }
}
