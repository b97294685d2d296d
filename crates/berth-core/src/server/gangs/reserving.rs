//! A gang for which there is no room reserves it on the workers that are expected to have it first.
//! Until then, tasks that are expected to end in time may use what is free there.

use std::time::Instant;

use super::Gang;
use super::forming::{Candidates, Choice, Offer};
use crate::protocol::ToWorker;
use crate::server::backfill::{has_gone, is_notable_shift};
use crate::server::choice::Task;
use crate::server::classes::ClassId;
use crate::server::peer::Peer;
use crate::server::records::GangId;
use crate::server::scheduler::PATIENCE;
use crate::server::{Obstacle, Server};
use crate::{StepId, WorkerId};

impl Server {
    /// A worker reserves for one gang at a time, and only if that can still finish by then.
    pub(super) fn choose_reservation(
        &self,
        task: Task,
        by_allocation: &[Candidates],
        now: Instant,
    ) -> Option<Choice> {
        let of_site = |candidates: &Candidates| {
            let mut open: Vec<&Offer> =
                candidates.offers.iter().filter(|offer| offer.peer.seats.values().all(has_gone)).collect();
            let (mut parts, mut start_ms) = (Vec::new(), self.epoch.unix_ms(now));
            for alike in candidates.ideal_split()?.chunk_by(|a, b| a == b) {
                let ranks = alike[0];
                let able = open.iter().filter(|offer| offer.peer.capacity().room_for(&offer.need) >= ranks);
                let mut timed: Vec<(u64, WorkerId)> = able
                    .map(|offer| {
                        (
                            self.room_at_ms(offer.peer, &offer.need.scaled(ranks), now).unwrap_or(0),
                            offer.worker,
                        )
                    })
                    .collect();
                timed.sort_unstable();
                let chosen = timed.get(..alike.len())?;
                start_ms = start_ms.max(chosen.last()?.0);
                parts.extend(chosen.iter().map(|(_, worker)| (*worker, ranks)));
                open.retain(|offer| chosen.iter().all(|(_, worker)| *worker != offer.worker));
            }
            let then = self.epoch.instant(start_ms);
            let has_time = parts.iter().all(|(worker, _)| {
                self.odds(&self.peers[worker], task, then).is_ok_and(|odds| !odds.is_gamble())
            });
            has_time.then_some(Choice {
                request: candidates.request,
                parts,
                backfill_until_ms: Some(start_ms),
                is_backfill: false,
            })
        };
        by_allocation.iter().filter_map(of_site).min_by_key(|choice| choice.backfill_until_ms)
    }

    /// Only a gang of one may go past another: it holds nothing while it waits.
    pub(super) fn choose_backfill(
        &self,
        task: Task,
        by_allocation: &[Candidates],
        now: Instant,
    ) -> Option<Choice> {
        by_allocation
            .iter()
            .filter(|candidates| candidates.shape.nodes.is_none_or(|nodes| nodes == 1))
            .find_map(|candidates| {
                let offer = candidates.offers.iter().find(|Offer { peer, need, .. }| {
                    self.ends_by(peer, task, need, peer.backfill_until_ms().unwrap_or(0), now)
                        && peer.free_but_for(&self.jobs.classes, has_gone).room_for(need)
                            >= candidates.shape.ranks
                })?;
                let parts = vec![(offer.worker, candidates.shape.ranks)];
                Some(Choice {
                    request: candidates.request,
                    parts,
                    backfill_until_ms: None,
                    is_backfill: true,
                })
            })
    }

    /// Disbands the forming gangs that should not go on waiting where they are, and tells the
    /// members of the others when they are expected to start.
    pub(in crate::server) fn review_gangs(&mut self, ranked: &[ClassId], now: Instant) {
        let forming: Vec<GangId> =
            self.gangs.iter().filter(|(_, gang)| gang.is_forming()).map(|(id, _)| *id).collect();
        if forming.is_empty() {
            return;
        }
        let with_ranks = ranked.iter().find(|id| {
            let class = &self.jobs.classes[**id];
            !class.ready.is_empty() && class.key.throttle.is_none() && self.has_site(**id, Peer::takes_work)
        });
        let urgent =
            with_ranks.map(|id| self.jobs.classes[*id].key.priority).max(self.first_waiting_priority(ranked));
        for id in forming {
            let gang = &self.gangs[&id];
            let is_outranked = urgent > Some(self.jobs.terms(gang.record.step, gang.record.tries).priority);
            let is_slow = now >= gang.formed + PATIENCE;
            let waits = gang.backfill_until_ms.is_some();
            let should_yield =
                (waits && is_outranked) || (waits && is_slow && self.has_room_elsewhere(id, now));
            if should_yield || !self.can_still_go(&gang.record, now) {
                self.disband(id);
            } else if waits {
                self.update_backfill(id, now);
            }
        }
        self.jobs.propagate();
    }

    /// For `why`: the reservation of this task, or else of any of its step.
    pub(in crate::server) fn reservation(
        &self,
        step: StepId,
        index: Option<u64>,
        now: Instant,
    ) -> Option<Obstacle> {
        self.gangs.values().find_map(|Gang { record, backfill_until_ms, .. }| {
            let is_it = record.step == step && index.is_none_or(|index| index == record.index);
            let wait_ms = backfill_until_ms
                .filter(|_| is_it && record.started_ms.is_none())?
                .saturating_sub(self.epoch.unix_ms(now));
            Some(Obstacle::Reserved(record.loans.len() as u32, wait_ms / 1000))
        })
    }

    fn has_room_elsewhere(&self, id: GangId, now: Instant) -> bool {
        let gang = &self.gangs[&id];
        let free = |offer: &Offer| offer.peer.free_but_for(&self.jobs.classes, |seat| seat.gang != id);
        self.expected_start_ms(gang, now).is_some()
            && self
                .sites_with_time(gang.record.task(), gang.record.is_gamble, now)
                .iter()
                .any(|candidates| candidates.choose(free).is_some())
    }

    /// `None` once all members have room.
    fn expected_start_ms(&self, gang: &Gang, now: Instant) -> Option<u64> {
        let of_member = |(_, worker, loan)| {
            let peer = &self.peers[&worker];
            self.room_at_ms(peer, &peer.seats.get(&loan)?.need, now)
        };
        gang.record.seats().filter_map(of_member).max()
    }

    fn update_backfill(&mut self, id: GangId, now: Instant) {
        let until_ms = self.expected_start_ms(&self.gangs[&id], now);
        let gang = &mut self.gangs[&id];
        if until_ms
            .zip(gang.backfill_until_ms)
            .is_some_and(|(new_ms, told_ms)| !is_notable_shift(told_ms, new_ms, self.epoch.unix_ms(now)))
        {
            return;
        }
        gang.backfill_until_ms = until_ms;
        for (_, worker, loan) in gang.record.seats() {
            self.peers[&worker].seat_mut(loan).backfill_until_ms = until_ms;
        }
        self.tell_members(id, |_, loan| ToWorker::Backfill(loan, until_ms));
    }
}
