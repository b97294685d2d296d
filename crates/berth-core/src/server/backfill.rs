//! While a wide task waits for room on a worker, others may use what is free there: those that are expected to end in
//! time, and those that take only what will be left over.

use std::time::{Duration, Instant};

use berth_topo::Resources;

use super::Server;
use super::choice::{Purpose, Task};
use super::classes::ClassId;
use super::peer::{HeldSeat, Peer};
use super::records::Outgoing;
use super::scheduler::PATIENCE;
use crate::WorkerId;
use crate::protocol::{ToWorker, Window};
use crate::time::between;

/// A task of which nothing is known, or that is overdue, is expected to run on for this part of the
/// time that it has run. So backfilling never delays a wide task by more than a fraction of its wait.
const UNKNOWN_REST: f64 = 0.25;
/// Workers are told of a new expected start when it has moved by this part of the wait.
const NOTABLE_SHIFT: f64 = 0.2;
/// Room is made for a class only if it would else need so many times as long as that takes: on a worker that has none of
/// its tasks, and for one more beside those that run. About half of the room idles meanwhile.
const WORTH_DRAINING: [f64; 2] = [12.0, 24.0];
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
    /// What each task on a worker holds, by when it is expected to end, and with when it started.
    fn ends(&self, peer: &Peer, now: Instant) -> Vec<(u64, Resources, u64)> {
        let (classes, now_ms) = (&self.jobs.classes, self.epoch.unix_ms(now));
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
            let expected_ms = self
                .expected(peer, task, &held, ranks)
                .map(|time| started_ms.saturating_add(time.as_millis() as u64));
            let rest_ms = (now_ms.saturating_sub(started_ms) as f64 * UNKNOWN_REST) as u64;
            (expected_ms.filter(|end_ms| *end_ms > now_ms).unwrap_or(now_ms + rest_ms), held, started_ms)
        };
        let mut ends = Vec::from_iter(plain.chain(seats).map(end));
        ends.sort_unstable_by_key(|(end_ms, ..)| *end_ms);
        ends
    }

    /// When the tasks that run on a worker are expected to have left room for `need`. `None` if they have.
    pub(super) fn room_at_ms(&self, peer: &Peer, need: &Resources, now: Instant) -> Option<u64> {
        let mut free = peer.free_but_for(&self.jobs.classes, has_gone);
        free.lacks(need)?;
        let enough = self.ends(peer, now).into_iter().find(|(_, held, _)| {
            free.add(held);
            free.lacks(need).is_none()
        });
        Some(enough.map_or(self.epoch.unix_ms(now), |(end_ms, ..)| end_ms))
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

    /// How a worker comes to have room for one more task that needs so much, besides those like it that run.
    /// Tasks that have started after `since_ms` make no time for others, or they could keep it waiting for ever.
    fn drain(&self, peer: &Peer, need: &Resources, since_ms: u64, now: Instant) -> Window {
        let (mut spare, mut until_ms) =
            (peer.free_but_for(&self.jobs.classes, has_gone), self.epoch.unix_ms(now));
        for (end_ms, held, started_ms) in self.ends(peer, now).into_iter().filter(|(_, held, _)| held != need)
        {
            if spare.lacks(need).is_none() {
                break;
            }
            spare.add(&held);
            until_ms = if started_ms <= since_ms { end_ms } else { until_ms };
        }
        spare.subtract(need, 1);
        Window { until_ms, spare }
    }

    /// What may go past the first of the queued tasks for which a worker keeps room.
    fn window(&self, peer: &Peer, free: &Resources, ranked: &[ClassId], now: Instant) -> Option<Window> {
        let waiting =
            peer.holdings.iter().filter(|(_, holding)| holding.unstarted > 0).filter_map(|(&id, holding)| {
                let needs = self.jobs.classes[id].needs(peer.capacity());
                let keeps_room = free.clone().fill(&needs, 1) == 0
                    && holding.running_count() < peer.capacity().clone().fill(&needs, u64::MAX);
                Some((id, needs.into_iter().next().filter(|_| keeps_room)?, holding))
            });
        let (id, need, holding) = waiting.min_by_key(|(id, ..)| self.jobs.classes[*id].rank())?;
        // Where others of its class run, it gets the place of one of those in any case.
        if holding.running_count() > 0
            && self.is_drained_in_vain(peer, id, self.jobs.classes[id].running, ranked, now)
        {
            return Some(Window { until_ms: 0, spare: free.clone() });
        }
        Some(self.drain(peer, &need, self.epoch.unix_ms(holding.moved), now))
    }

    /// Making room for a wide task idles cores. So a worker is spared that if the class will soon be through with the
    /// `places` that it has, and a later class of its priority has narrower work.
    pub(super) fn is_drained_in_vain(
        &self,
        peer: &Peer,
        id: ClassId,
        places: u64,
        ranked: &[ClassId],
        now: Instant,
    ) -> bool {
        let (classes, class) = (&self.jobs.classes, &self.jobs.classes[id]);
        let wall = class.wall_us.0.map(Duration::from_micros).or(class.key.timing.request);
        let Some(wall) = wall.filter(|_| places > 0 && ranked.len() > 1) else { return false };
        let Some(need) = class.needs(peer.capacity()).into_iter().next() else { return false };
        let later = ranked
            .iter()
            .take(CLASSES_TRIED)
            .skip_while(|other| **other != id)
            .skip(1)
            .map(|other| &classes[*other]);
        let mut equals = later.take_while(|other| other.key.priority == class.key.priority);
        if !equals.any(|other| {
            !other.ready.is_empty()
                && other.needs(peer.capacity()).iter().any(|theirs| theirs.cores < need.cores)
        }) {
            return false;
        }
        let unstarted = class.ready_tasks + class.lent.values().sum::<u64>() - class.running;
        let wait = between(self.epoch.unix_ms(now), self.drain(peer, &need, u64::MAX, now).until_ms);
        wall.as_secs_f64() * unstarted as f64 / (places as f64)
            < WORTH_DRAINING[usize::from(peer.held(id) > 0)] * wait.as_secs_f64()
    }

    /// Lends plain tasks for the room that a worker keeps.
    pub(super) fn backfill(&mut self, worker: WorkerId, ranked: &[ClassId], now: Instant) {
        let peer = &self.peers[&worker];
        if ranked.len() < 2 && peer.seats.is_empty() {
            return;
        }
        let mut free = peer.free_but_for(&self.jobs.classes, has_gone);
        let listens = peer.record.profile.protocol >= Some(4) && free.cores.0 > 0;
        let seats_ms =
            peer.seats.values().any(|seat| !has_gone(seat)).then(|| peer.backfill_until_ms().unwrap_or(0));
        let window = (listens && seats_ms.is_none()).then(|| self.window(peer, &free, ranked, now)).flatten();
        let Some(until_ms) = seats_ms.or(window.as_ref().map(|window| window.until_ms)) else { return };
        let (mut spare, mut is_used) =
            (window.as_ref().map(|window| window.spare.clone()).unwrap_or_default(), false);
        for &id in ranked.iter().take(CLASSES_TRIED) {
            let (peer, class) = (&self.peers[&worker], &self.jobs.classes[id]);
            if !class.may_fit(&free) || class.key.throttle.is_some() {
                continue;
            }
            let queued = peer.loans.values().find(|loan| loan.class == id && loan.is_queued());
            let Some(task) = queued
                .map(|loan| loan.next_task())
                .or_else(|| Some(self.next_task(peer, id, Purpose::Later, now)?.0))
            else {
                continue;
            };
            let (queued, mut needs) = (peer.unstarted(id), class.needs(peer.capacity()));
            let mut most = queued + class.ready_tasks;
            if !needs.iter().all(|need| self.ends_by(peer, task, need, until_ms, now)) {
                needs.truncate(1);
                most = spare.fill(&needs, free.clone().fill(&needs, most));
            }
            let wanted = free.fill(&needs, most);
            is_used |= wanted > 0;
            self.lend(worker, id, wanted.saturating_sub(queued), false, Purpose::Later, now);
        }
        let (peer, now_ms) = (&mut self.peers[&worker], self.epoch.unix_ms(now));
        let is_news = |new: &Window| match &peer.window {
            Some(told) => told.spare != new.spare || is_notable_shift(told.until_ms, new.until_ms, now_ms),
            None => is_used,
        };
        if let Some(window) = window.filter(is_news) {
            peer.window = Some(window.clone());
            self.send(worker, Outgoing::Message(ToWorker::Window(Box::new(window))));
        }
    }
}
