//! Choosing the members of a gang: workers of one allocation that have room for all its ranks.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant};

use berth_topo::{Place, Resources, Shape};

use super::ALL_GANGS;
use crate::gang::{Layout, Member, Seat};
use crate::protocol::Loan;
use crate::server::Server;
use crate::server::choice::{Odds, Task};
use crate::server::classes::ClassId;
use crate::server::peer::Peer;
use crate::server::records::{GangRecord, Outgoing};
use crate::{Usage, WorkerId};

/// Each choice looks at all workers. The answers to these bring the next round.
const MOST_PER_ROUND: usize = 64;
/// A class that has had no task in flight for this long goes before older jobs of its priority.
const TURN_INTERVAL: Duration = Duration::from_secs(60);

/// A worker that could take some of a task's ranks.
pub(super) struct Offer<'a> {
    pub worker: WorkerId,
    pub peer: &'a Peer,
    /// Of one rank.
    pub need: Resources,
}

/// The offers of one allocation for one of a task's requests.
pub(super) struct Candidates<'a> {
    pub request: u8,
    pub shape: Shape,
    /// Whether the task waits for the fewest nodes that are ever possible.
    insists: bool,
    pub offers: Vec<Offer<'a>>,
}

/// A task's workers, each with its number of ranks.
pub(super) struct Choice {
    pub request: u8,
    pub parts: Vec<(WorkerId, u32)>,
    pub backfill_until_ms: Option<u64>,
    pub is_backfill: bool,
}

impl Candidates<'_> {
    /// The ranks on each node, most first, once all are idle.
    pub fn ideal_split(&self) -> Option<Vec<u32>> {
        self.shape.split(&self.idle_rooms())
    }

    fn idle_rooms(&self) -> Vec<u32> {
        let mut rooms: Vec<u32> =
            self.offers.iter().map(|offer| offer.peer.capacity().room_for(&offer.need)).collect();
        rooms.sort_unstable_by_key(|room| Reverse(*room));
        rooms
    }

    /// Takes the fewest nodes that will do now, and of those the fullest, so that idle ones stay whole.
    pub fn choose(&self, free: impl Fn(&Offer) -> Resources) -> Option<Choice> {
        let mut rooms: Vec<(u32, Reverse<WorkerId>)> = self
            .offers
            .iter()
            .map(|offer| (free(offer).room_for(&offer.need), Reverse(offer.worker)))
            .collect();
        rooms.sort_unstable_by_key(|room| Reverse(*room));
        let sizes: Vec<u32> = rooms.iter().map(|(room, _)| *room).collect();
        let split = self.shape.split_evenly(&sizes).or_else(|| {
            self.shape.split(&sizes).filter(|_| self.shape.split_evenly(&self.idle_rooms()).is_none())
        })?;
        if self.insists && split.len() > self.ideal_split()?.len() {
            return None;
        }
        let mut take = |ranks: u32| {
            let (least, _) = rooms[rooms.partition_point(|(room, _)| *room >= ranks).checked_sub(1)?];
            let (_, Reverse(worker)) = rooms.remove(rooms.partition_point(|(room, _)| *room > least));
            Some((worker, ranks))
        };
        let parts = split.into_iter().map(&mut take).collect::<Option<_>>()?;
        Some(Choice { request: self.request, parts, backfill_until_ms: None, is_backfill: false })
    }
}

impl Server {
    /// Where tasks of a class could run on the `usable` workers: by request, then by allocation.
    /// Workers that are in no allocation count as being in the same.
    pub(super) fn by_allocation(
        &self,
        class: ClassId,
        usable: impl Fn(&Peer) -> bool,
    ) -> Vec<Candidates<'_>> {
        let (key, mut by_allocation) = (&self.jobs.classes[class].key, BTreeMap::new());
        let Some(shape) = key.shape else { return Vec::new() };
        for (&worker, peer) in self.peers.iter().filter(|(_, peer)| usable(peer)) {
            for (wish, request) in key.requests.iter().zip(0..) {
                let Ok(need) = wish.resolve(peer.capacity()) else { continue };
                let new =
                    || Candidates { request, shape, insists: wish.place == Place::Numa, offers: Vec::new() };
                let candidates =
                    by_allocation.entry((request, &peer.record.profile.allocation)).or_insert_with(new);
                candidates.offers.push(Offer { worker, peer, need });
            }
        }
        by_allocation.into_values().collect()
    }

    pub(super) fn sites_with_time(&self, task: Task, may_gamble: bool, now: Instant) -> Vec<Candidates<'_>> {
        self.by_allocation(self.jobs.class(task.step, task.tries), |peer| {
            peer.takes_work() && self.odds(peer, task, now).is_ok_and(|odds| may_gamble || !odds.is_gamble())
        })
    }

    /// Whether some allocation would hold the class's tasks once it is idle.
    pub(in crate::server) fn has_site(&self, class: ClassId, usable: impl Fn(&Peer) -> bool) -> bool {
        self.by_allocation(class, usable).iter().any(|candidates| candidates.ideal_split().is_some())
    }

    /// The class's first ready task that some allocation has the time and the nodes for.
    fn next_gang(
        &self,
        class: ClassId,
        may_gamble: bool,
        now: Instant,
    ) -> Option<(Task, Vec<Candidates<'_>>)> {
        let has_quota = self.jobs.classes[class].key.throttle.is_none_or(|throttle| {
            self.quotas.available(throttle, ALL_GANGS) > self.quotas.of(throttle.0, ALL_GANGS)
        });
        if !has_quota || self.jobs.classes[class].ready.is_empty() || !self.has_site(class, Peer::takes_work)
        {
            return None;
        }
        let able = self.peers.iter().filter(|(_, peer)| {
            peer.takes_work() && !self.jobs.classes[class].rank_needs(peer.capacity()).is_empty()
        });
        // A suspect is kept from tasks that others may take, so it cannot stand for them.
        let (_, longest_lived) = able.max_by_key(|(worker, peer)| {
            (!self.health.suspects(**worker), peer.record.budget.end_ms.unwrap_or(u64::MAX))
        })?;
        self.ready_tasks(longest_lived, class, now).find_map(|task| {
            let by_allocation = self.sites_with_time(task, may_gamble, now);
            by_allocation
                .iter()
                .any(|candidates| candidates.ideal_split().is_some())
                .then_some((task, by_allocation))
        })
    }

    /// Forms gangs of the classes whose turn it is, reserving room where there is none. Gives the
    /// other classes that have ranks: those may have only what all tasks ahead of them leave.
    pub(in crate::server) fn form_gangs(&mut self, ranked: &[ClassId], now: Instant) -> Vec<ClassId> {
        let mut outranked = Vec::new();
        let ranked = if self.jobs.classes.any_has_shape() { ranked } else { &[] };
        for (position, &id) in ranked.iter().enumerate() {
            let class = &self.jobs.classes[id];
            if class.key.shape.is_none() || class.ready.is_empty() {
                continue;
            }
            let mut most = MOST_PER_ROUND;
            if let Some(priority) = self.first_waiting_priority(&ranked[..position]) {
                outranked.push(id);
                let has_waited = class.last_gang.is_none_or(|last| now >= last + TURN_INTERVAL);
                most = usize::from(priority == class.key.priority && class.lent.is_empty() && has_waited);
            }
            for _ in 0..most {
                let Some((task, by_allocation)) = self.next_gang(id, false, now) else { break };
                let free = |offer: &Offer| offer.peer.free(&self.jobs.classes);
                let at_once = best(by_allocation.iter().filter_map(|candidates| candidates.choose(free)));
                let Some(choice) = at_once
                    .or_else(|| self.choose_backfill(task, &by_allocation, now))
                    .or_else(|| self.choose_reservation(task, &by_allocation, now))
                else {
                    break;
                };
                self.form(task, choice, now);
            }
        }
        outranked
    }

    pub(in crate::server) fn form_in_free_room(&mut self, class: ClassId, may_gamble: bool, now: Instant) {
        for _ in 0..MOST_PER_ROUND {
            let Some((task, by_allocation)) = self.next_gang(class, may_gamble, now) else { return };
            let free = |offer: &Offer| self.after_starts(offer.worker, offer.peer.free(&self.jobs.classes));
            let Some(choice) = best(by_allocation.iter().filter_map(|candidates| candidates.choose(free)))
            else {
                return;
            };
            self.form(task, choice, now);
        }
    }

    /// The priority of the first of these classes that has plain tasks which only lack room.
    pub(super) fn first_waiting_priority(&self, classes: &[ClassId]) -> Option<i32> {
        let waiting = classes.iter().find(|id| {
            let class = &self.jobs.classes[**id];
            let could_take = |(worker, peer): (&WorkerId, &Peer)| {
                peer.takes_work()
                    && !class.needs(peer.capacity()).is_empty()
                    && (class.holders.contains(worker) || !class.ready.is_empty())
            };
            let has_tasks = !class.ready.is_empty() || !class.holders.is_empty();
            has_tasks
                && class.key.shape.is_none()
                && class.key.throttle.is_none()
                && self.peers.iter().any(could_take)
        });
        waiting.map(|id| self.jobs.classes[*id].key.priority)
    }

    fn form(&mut self, task @ Task { step, tries, index, .. }: Task, mut choice: Choice, now: Instant) {
        let is_gamble = choice
            .parts
            .iter()
            .any(|(worker, _)| self.odds(&self.peers[worker], task, now).is_ok_and(Odds::is_gamble));
        self.jobs.lend(step, tries, index, 1).expect("it was chosen among the ready tasks");
        // Under Slurm, launchers give ranks to nodes in Slurm's order, whatever they are told.
        choice.parts.sort_by_key(|(worker, ranks)| {
            let profile = &self.peers[worker].record.profile;
            (
                profile.slurm_node.as_ref().map(|(position, _)| *position),
                Reverse(*ranks),
                &profile.host,
                *worker,
            )
        });
        let Choice { request, parts, backfill_until_ms, is_backfill } = choice;
        let loans: Vec<_> = parts.iter().map(|(worker, _)| self.next_loan(*worker)).collect();
        let id = (parts[0].0, loans[0]);
        // Other users of a node see keys on command lines, and must not foresee the next.
        let mut key = DefaultHasher::new();
        (self.peers[&id.0].record.profile.token, id.1).hash(&mut key);
        let protocols = parts.iter().map(|(worker, _)| self.peers[worker].record.profile.protocol);
        let allows_builtin = protocols.min().flatten() >= Some(crate::job::Launcher::BUILTIN_PROTOCOL);
        let (mut first_rank, mut members) = (0, Vec::new());
        for (&(worker, ranks), &id) in parts.iter().zip(&loans) {
            let seat = Some(Seat {
                key: key.finish(),
                request,
                first_rank,
                ranks,
                backfill_until_ms,
                is_backfill,
                allows_builtin,
            });
            let indexes = index..index + 1;
            let loan = Loan {
                id,
                step,
                indexes,
                tries,
                quota: None,
                fails_left: None,
                has_turn: false,
                guess: None,
                seat,
                revision: 0,
                predicted: None,
                is_ahead: false,
            };
            self.send(worker, Outgoing::Loan(loan));
            let profile = &self.peers[&worker].record.profile;
            let host = profile.slurm_node.as_ref().map_or(&profile.host, |(_, name)| name).clone();
            members.push(Member { worker, host, ranks, placements: Vec::new(), addresses: Vec::new() });
            first_rank += ranks;
        }
        let record = GangRecord {
            step,
            tries,
            index,
            request,
            layout: Layout { members, ..Layout::default() },
            loans: loans.into_iter().map(Some).collect(),
            started_ms: None,
            verdict: None,
            awaits_leader: false,
            rank_failure: None,
            leader_waits: false,
            waiting: Default::default(),
            is_gamble,
            usage: Usage::default(),
        };
        self.enrol_gang(id, record, backfill_until_ms, now);
        self.gangs.with_new_record(id);
        let class = self.jobs.class(step, tries);
        self.jobs.classes[class].last_gang = Some(now);
    }
}

/// The first request that fits, on the fewest nodes.
fn best(choices: impl Iterator<Item = Choice>) -> Option<Choice> {
    choices.min_by_key(|choice| (choice.request, choice.parts.len()))
}
