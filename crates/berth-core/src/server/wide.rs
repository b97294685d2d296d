//! Tasks that need most of a worker. Emptying one for them idles its cores, so it is done to few workers, which then
//! stay with them. If they had to wait for their turn, all workers would be emptied at once.

use std::time::Instant;

use super::Server;
use super::choice::Purpose;
use super::classes::ClassId;
use crate::WorkerId;

/// Older jobs of their priority give up at most one worker in so many.
const WORKERS_FOR_ONE: usize = 10;
/// A worker is emptied only for so many tasks.
const TASKS_FOR_ONE: u64 = 8;
/// So many classes are looked at.
const CLASSES_TRIED: usize = 64;

impl Server {
    /// Gives the first such class behind the front some of these workers.
    pub(super) fn dedicate(&mut self, workers: &[WorkerId], ranked: &[ClassId], now: Instant) {
        let (classes, most) = (&self.jobs.classes, self.peers.len() / WORKERS_FOR_ONE);
        let Some((front, first)) = ranked.first().zip(workers.first()).filter(|_| most > 0) else { return };
        let is_wide = |class: ClassId, worker: &WorkerId| {
            let capacity = self.peers[worker].capacity();
            classes[class].needs(capacity).first().is_some_and(|need| 2 * need.cores.0 > capacity.cores.0)
        };
        let mut equals = ranked
            .iter()
            .take(CLASSES_TRIED)
            .skip(1)
            .take_while(|id| classes[**id].key.priority == classes[*front].key.priority);
        let wide = equals.find(|id| {
            classes[**id].key.throttle.is_none() && !classes[**id].ready.is_empty() && is_wide(**id, first)
        });
        let Some(&id) = wide.filter(|_| !is_wide(*front, first)) else { return };
        let class = &classes[id];
        let wanted =
            most.min((class.ready_tasks / TASKS_FOR_ONE) as usize).saturating_sub(class.dedicated.len());
        let able =
            workers.iter().filter(|worker| self.peers[*worker].dedicated_to.is_none() && is_wide(id, worker));
        for worker in Vec::from_iter(able.take(wanted).copied()) {
            self.jobs.classes[id].dedicated.insert(worker);
            self.peers[&worker].dedicated_to = Some(id);
            self.keep_dedicated(worker, now);
        }
    }

    /// Sees to it that the class's next task is at the front of the worker's queue, as long as it has one that fits.
    pub(super) fn keep_dedicated(&mut self, worker: WorkerId, now: Instant) {
        let peer = &self.peers[&worker];
        let Some(id) = peer.dedicated_to.filter(|id| peer.unstarted(*id) == 0) else { return };
        if self.jobs.classes.get(id).is_none() || self.lend(worker, id, 1, true, Purpose::Later, now) == 0 {
            self.end_dedication(worker);
        }
    }

    pub(super) fn end_dedication(&mut self, worker: WorkerId) {
        if let Some(id) =
            self.peers[&worker].dedicated_to.take().filter(|id| self.jobs.classes.get(*id).is_some())
        {
            self.jobs.classes[id].dedicated.remove(&worker);
        }
    }
}
