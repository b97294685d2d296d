//! A gang for which there is no room reserves it on the workers that are expected to have it first.
//! Until then, tasks that are expected to end in time may use what is free there.

use std::time::{Duration, Instant};

use berth_topo::Resources;

use super::Gang;
use super::forming::{Candidates, Choice, Offer};
use crate::protocol::ToWorker;
use crate::server::classes::ClassId;
use crate::server::peer::{HeldSeat, Peer};
use crate::server::records::GangId;
use crate::server::scheduler::PATIENCE;
use crate::server::{Obstacle, Server};
use crate::{StepId, Tries, WorkerId};

/// A task of which nothing is known, or that is overdue, is expected to run on for this part of the
/// time that it has run. So backfilling never delays a gang by more than a fraction of its wait.
const UNKNOWN_REST: f64 = 0.25;
/// Members are told of a new expected start when it has moved by this part of the wait.
const NOTABLE_SHIFT: f64 = 0.2;

fn has_gone(seat: &HeldSeat) -> bool {
    seat.started_ms.is_some()
}

impl Server {
    /// When the tasks that run on a worker are expected to have left room for `need`. `None` if they have.
    fn room_at_ms(&self, peer: &Peer, need: &Resources, now: Instant) -> Option<u64> {
        let (classes, now_ms) = (&self.jobs.classes, self.epoch.unix_ms(now));
        let mut free = peer.free_but_for(classes, has_gone);
        free.lacks(need)?;
        let plain = peer.loans.values().flat_map(|loan| {
            loan.running.values().map(|start| {
                (
                    (loan.record.step, loan.record.tries),
                    classes[loan.class].need_of(start.request, 1, peer.capacity()),
                    1,
                    start.started_ms,
                )
            })
        });
        let seats = peer.seats.values().filter_map(|seat| {
            let ranks = self.gangs.get(&seat.gang)?.record.layout.members[seat.position].ranks;
            Some(((seat.step, seat.tries), seat.need.clone(), ranks, seat.started_ms?))
        });
        let end = |(step, held, ranks, started_ms): ((StepId, Tries), Resources, u32, u64)| {
            let expected_ms = self
                .expected(peer, step, &held, ranks)
                .map(|time| started_ms.saturating_add(time.as_millis() as u64));
            let rest_ms = (now_ms.saturating_sub(started_ms) as f64 * UNKNOWN_REST) as u64;
            (expected_ms.filter(|end_ms| *end_ms > now_ms).unwrap_or(now_ms + rest_ms), held)
        };
        let mut ends: Vec<(u64, Resources)> = plain.chain(seats).map(end).collect();
        ends.sort_unstable_by_key(|(end_ms, _)| *end_ms);
        let enough = ends.into_iter().find(|(_, held)| {
            free.add(held);
            free.lacks(need).is_none()
        });
        Some(enough.map_or(now_ms, |(end_ms, _)| end_ms))
    }

    /// A worker reserves for one gang at a time, and only if that can still finish by then.
    pub(super) fn choose_reservation(
        &self,
        step: StepId,
        tries: Tries,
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
            let has_time =
                parts.iter().all(|(worker, _)| self.fits(&self.peers[worker], step, tries, then).is_ok());
            has_time.then_some(Choice {
                request: candidates.request,
                parts,
                backfill_until_ms: Some(start_ms),
                is_backfill: false,
            })
        };
        by_allocation.iter().filter_map(of_site).min_by_key(|choice| choice.backfill_until_ms)
    }

    fn ends_in_time(&self, peer: &Peer, task: (StepId, Tries), need: &Resources, now: Instant) -> bool {
        let window_ms = peer.backfill_until_ms().unwrap_or(0).saturating_sub(self.epoch.unix_ms(now));
        window_ms > 0
            && self.expected(peer, task, need, 1).is_some_and(|time| time < Duration::from_millis(window_ms))
    }

    /// Only a gang of one may go past another: it holds nothing while it waits.
    pub(super) fn choose_backfill(
        &self,
        task: (StepId, Tries),
        by_allocation: &[Candidates],
        now: Instant,
    ) -> Option<Choice> {
        by_allocation
            .iter()
            .filter(|candidates| candidates.shape.nodes.is_none_or(|nodes| nodes == 1))
            .find_map(|candidates| {
                let offer = candidates.offers.iter().find(|Offer { peer, need, .. }| {
                    self.ends_in_time(peer, task, need, now)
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

    /// Lends plain tasks for the reserved room of a worker.
    pub(in crate::server) fn backfill(&mut self, worker: WorkerId, ranked: &[ClassId], now: Instant) {
        let peer = &self.peers[&worker];
        if peer.backfill_until_ms().is_none() {
            return;
        }
        let mut free = peer.free_but_for(&self.jobs.classes, has_gone);
        for &id in ranked {
            let (peer, class) = (&self.peers[&worker], &self.jobs.classes[id]);
            let Some(task) = self.next_fitting(worker, id, now).filter(|_| class.key.throttle.is_none())
            else {
                continue;
            };
            let mut needs = class.needs(peer.capacity());
            needs.retain(|need| self.ends_in_time(peer, task, need, now));
            let queued = peer.unstarted(id);
            let wanted = free.fill(&needs, queued + class.ready_tasks).saturating_sub(queued);
            self.lend(worker, id, wanted, false, now);
        }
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
                .sites_with_time(gang.record.step, gang.record.tries, now)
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
        if let Some((new_ms, told_ms)) = until_ms.zip(gang.backfill_until_ms) {
            let wait_ms = new_ms.max(told_ms).saturating_sub(self.epoch.unix_ms(now));
            if new_ms.abs_diff(told_ms)
                <= ((wait_ms as f64 * NOTABLE_SHIFT) as u64).max(PATIENCE.as_millis() as u64 / 10)
            {
                return;
            }
        }
        gang.backfill_until_ms = until_ms;
        for (_, worker, loan) in gang.record.seats() {
            self.peers[&worker].seat_mut(loan).backfill_until_ms = until_ms;
        }
        self.tell_members(id, |_, loan| ToWorker::Backfill(loan, until_ms));
    }
}
