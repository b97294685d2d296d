//! While a wide task waits for room on a worker, tasks that are expected to end in time may use what is free there.

use std::time::{Duration, Instant};

use berth_topo::Resources;

use super::Server;
use super::choice::{Purpose, Task};
use super::classes::ClassId;
use super::peer::{HeldSeat, Peer};
use super::records::Outgoing;
use super::scheduler::PATIENCE;
use crate::WorkerId;
use crate::protocol::ToWorker;

/// A task of which nothing is known, or that is overdue, is expected to run on for this part of the
/// time that it has run. So backfilling never delays a wide task by more than a fraction of its wait.
const UNKNOWN_REST: f64 = 0.25;
/// Workers are told of a new expected start when it has moved by this part of the wait.
const NOTABLE_SHIFT: f64 = 0.2;
/// So many classes are looked at for tasks to fill in.
const CLASSES_TRIED: usize = 64;

pub(super) fn has_gone(seat: &HeldSeat) -> bool {
    seat.started_ms.is_some()
}

pub(super) fn is_notable_shift(told_ms: u64, new_ms: u64, now_ms: u64) -> bool {
    let wait_ms = new_ms.max(told_ms).saturating_sub(now_ms);
    new_ms.abs_diff(told_ms) > ((wait_ms as f64 * NOTABLE_SHIFT) as u64).max(PATIENCE.as_millis() as u64 / 10)
}

impl Server {
    /// When the tasks that run on a worker are expected to have left room for `need`. `None` if they have.
    /// Those that have started after `since_ms` are taken to be gone by then.
    pub(super) fn room_at_ms(
        &self,
        peer: &Peer,
        need: &Resources,
        since_ms: u64,
        now: Instant,
    ) -> Option<u64> {
        let (classes, now_ms) = (&self.jobs.classes, self.epoch.unix_ms(now));
        let mut free = peer.free_but_for(classes, has_gone);
        free.lacks(need)?;
        let plain = peer.loans.values().flat_map(|loan| {
            loan.running.iter().map(|(&index, start)| {
                let task = Task { step: loan.record.step, tries: loan.record.tries, index, is_ranked: false };
                (task, classes[loan.class].need_of(start.request, 1, peer.capacity()), 1, start.started_ms)
            })
        });
        let seats = peer.seats.values().filter_map(|seat| {
            let gang = &self.gangs.get(&seat.gang)?.record;
            Some((gang.task(), seat.need.clone(), gang.layout.members[seat.position].ranks, seat.started_ms?))
        });
        let end = |(task, held, ranks, started_ms): (Task, Resources, u32, u64)| {
            if started_ms > since_ms {
                return (now_ms, held);
            }
            let expected_ms = self
                .expected(peer, task, &held, ranks)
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

    pub(super) fn ends_by(
        &self,
        peer: &Peer,
        task: Task,
        need: &Resources,
        until_ms: u64,
        now: Instant,
    ) -> bool {
        let window = Duration::from_millis(until_ms.saturating_sub(self.epoch.unix_ms(now)));
        !window.is_zero() && self.expected(peer, task, need, 1).is_some_and(|time| time < window)
    }

    /// When the first of the queued tasks for which a worker keeps room is expected to have it. Only the tasks that ran
    /// when its wait began count, so those that fill in cannot keep it waiting for ever.
    fn plain_window_ms(&self, peer: &Peer, free: &Resources, now: Instant) -> Option<u64> {
        let waiting = peer.holdings.iter().filter(|(_, holding)| holding.unstarted > 0).filter_map(
            |(class, holding)| {
                let class = &self.jobs.classes[*class];
                let needs = class.needs(peer.capacity());
                let keeps_room = free.clone().fill(&needs, 1) == 0
                    && holding.running_count() < peer.capacity().clone().fill(&needs, u64::MAX);
                let need = needs.first().filter(|_| keeps_room)?;
                Some((class.rank(), need.clone(), holding.moved))
            },
        );
        let (_, need, since) = waiting.min_by_key(|(rank, ..)| *rank)?;
        self.room_at_ms(peer, &need, self.epoch.unix_ms(since + crate::learn::SLOW), now)
    }

    /// Lends plain tasks for the room that a worker keeps.
    pub(super) fn backfill(&mut self, worker: WorkerId, ranked: &[ClassId], now: Instant) {
        let peer = &self.peers[&worker];
        if ranked.len() < 2 && peer.seats.is_empty() {
            return;
        }
        let mut free = peer.free_but_for(&self.jobs.classes, has_gone);
        let listens = peer.record.profile.protocol >= Some(4) && free.cores.0 > 0;
        let plain_ms = listens.then(|| self.plain_window_ms(peer, &free, now)).flatten();
        let seats_ms =
            peer.seats.values().any(|seat| !has_gone(seat)).then(|| peer.backfill_until_ms().unwrap_or(0));
        let Some(until_ms) = plain_ms.into_iter().chain(seats_ms).min() else { return };
        let (mut is_used, now_ms) = (false, self.epoch.unix_ms(now));
        for &id in ranked.iter().take(CLASSES_TRIED) {
            let (peer, class) = (&self.peers[&worker], &self.jobs.classes[id]);
            if !class.may_fit(&free) || class.key.throttle.is_some() {
                continue;
            }
            let queued =
                peer.loans.values().find(|loan| loan.class == id && !loan.record.unstarted.is_empty());
            let Some(task) = queued
                .map(|loan| loan.next_task())
                .or_else(|| Some(self.next_task(peer, id, Purpose::Later, now)?.0))
            else {
                continue;
            };
            let mut needs = class.needs(peer.capacity());
            needs.retain(|need| self.ends_by(peer, task, need, until_ms, now));
            let queued = peer.unstarted(id);
            let wanted = free.fill(&needs, queued + class.ready_tasks);
            is_used |= wanted > 0;
            self.lend(worker, id, wanted.saturating_sub(queued), false, Purpose::Later, now);
        }
        let told_ms = self.peers[&worker].window_ms;
        if let Some(new_ms) = plain_ms.filter(|new_ms| {
            (is_used || told_ms > *new_ms) && is_notable_shift(told_ms.max(now_ms), *new_ms, now_ms)
        }) {
            self.peers[&worker].window_ms = new_ms;
            self.send(worker, Outgoing::Message(ToWorker::Window(new_ms)));
        }
    }
}
