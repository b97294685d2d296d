//! Taking turns with the batch systems: which command is next, and what its answer means.

use std::collections::BTreeMap;

use super::plan::Wish;
use super::records::later;
use super::{
    Allocation, AllocationId, Allocator, Answer, Command, Ending, QueueId, Sighting, Sought, Submission,
    System,
};

/// A batch system that fails to answer is asked less and less often, down to once in so many polls.
const SLOWEST_POLLS: u32 = 8;

pub(super) enum UnderWay {
    Submit(AllocationId),
    /// With when it was asked.
    List(System, u64),
    Cancel(Vec<AllocationId>),
}

impl Allocator {
    /// Gives nothing until the last command has been answered.
    pub fn poll_command(&mut self, now_ms: u64) -> Option<Command> {
        if self.under_way.is_some() {
            return None;
        }
        let systems = [System::Slurm, System::Pbs];
        let (under_way, command) = (systems.iter().find_map(|system| self.cancellation(*system, now_ms)))
            .or_else(|| systems.iter().find_map(|system| self.listing(*system, now_ms)))
            .or_else(|| self.wish.take().and_then(|(queue, wish)| self.submission(queue, wish, now_ms)))?;
        self.under_way = Some(under_way);
        Some(command)
    }

    fn cancellation(&mut self, system: System, now_ms: u64) -> Option<(UnderWay, Command)> {
        let (mut ids, mut jobs) = (Vec::new(), Vec::new());
        for queue in self.queues.values().filter(|queue| queue.spec.system == system) {
            for (id, allocation) in queue.open().filter(|(_, allocation)| allocation.cancel.is_some()) {
                let due_ms = &mut self.watches.entry(id).or_default().cancel_due_ms;
                if let Some(job) = allocation.job.as_ref().filter(|_| *due_ms <= now_ms) {
                    // Only a listing tells that it has worked. Until then it is repeated now and then.
                    *due_ms = later(now_ms, queue.spec.poll * SLOWEST_POLLS);
                    ids.push(id);
                    jobs.push(job.clone());
                }
            }
        }
        (!ids.is_empty()).then_some((UnderWay::Cancel(ids), Command::Cancel(system, jobs)))
    }

    fn listing(&self, system: System, now_ms: u64) -> Option<(UnderWay, Command)> {
        let queues =
            self.queues().filter(|queue| queue.spec.system == system && queue.open().next().is_some());
        let queues: Vec<_> = queues.collect();
        let poll = queues.iter().map(|queue| queue.spec.poll).min()?;
        let (last_ms, failures) = self.listings.get(&system).copied().unwrap_or_default();
        if now_ms < later(last_ms, poll * 2u32.saturating_pow(failures).min(SLOWEST_POLLS)) {
            return None;
        }
        let sought = queues.iter().flat_map(|queue| {
            queue.open().map(|(id, one)| Sought { name: queue.job_name(id.number), job: one.job.clone() })
        });
        Some((UnderWay::List(system, now_ms), Command::List(system, sought.collect())))
    }

    fn submission(&mut self, queue: QueueId, wish: Wish, now_ms: u64) -> Option<(UnderWay, Command)> {
        let (queue, Wish { nodes, lifetime, after }) = (self.queues.get_mut(&queue)?, wish);
        queue.last_number += 1;
        let id = AllocationId { queue: queue.id, number: queue.last_number };
        let allocation = Allocation {
            nodes,
            lifetime,
            after,
            submitted_ms: now_ms,
            not_before_ms: now_ms,
            is_probe: queue.learned.capacity.is_none(),
            ..Allocation::default()
        };
        queue.allocations.insert(id.number, allocation);
        self.watches.entry(id).or_default().was_pending = true;
        let after = after.and_then(|number| queue.allocations.get(&number)?.job.clone());
        let (spec, name) = (queue.spec.clone(), queue.job_name(id.number));
        Some((
            UnderWay::Submit(id),
            Command::Submit(Box::new(Submission { id, spec, name, nodes, lifetime, after })),
        ))
    }

    pub fn handle_answer(&mut self, answer: Answer, now_ms: u64) {
        self.wish = None;
        match (self.under_way.take(), answer) {
            (Some(UnderWay::Submit(id)), answer) => self.handle_submitted(id, answer, now_ms),
            (Some(UnderWay::List(system, asked_ms)), answer) => {
                let (sightings, error) = match answer {
                    Answer::Listed(sightings) => (Some(sightings), None),
                    Answer::Failed(why) => (None, Some(why)),
                    _ => (None, None),
                };
                let (last_ms, failures) = self.listings.entry(system).or_default();
                (*last_ms, *failures) =
                    (now_ms, if error.is_some() { failures.saturating_add(1) } else { 0 });
                let queues = self.queues.values_mut().filter(|queue| queue.spec.system == system);
                queues.for_each(|queue| queue.status_error.clone_from(&error));
                sightings
                    .into_iter()
                    .for_each(|sightings| self.handle_listing(system, sightings, asked_ms, now_ms));
            }
            (Some(UnderWay::Cancel(ids)), Answer::Failed(why)) => {
                for id in ids {
                    let allocation = self
                        .queues
                        .get_mut(&id.queue)
                        .and_then(|queue| queue.allocations.get_mut(&id.number));
                    allocation.into_iter().for_each(|allocation| allocation.note.clone_from(&why));
                }
            }
            (Some(UnderWay::Cancel(_)) | None, _) => {}
        }
    }

    /// Even after a refusal the allocation stays open, until a listing has shown that it is not there.
    fn handle_submitted(&mut self, id: AllocationId, answer: Answer, now_ms: u64) {
        let queue = self.queues.get_mut(&id.queue).expect("a queue is kept after its removal");
        let Some(allocation) = queue.allocations.get_mut(&id.number) else { return };
        allocation.was_refused = matches!(answer, Answer::Refused(_));
        match answer {
            Answer::Submitted(job) => allocation.job = Some(job),
            Answer::Refused(why) | Answer::Failed(why) => {
                allocation.note.clone_from(&why);
                queue.fail(id.number, format!("could not be submitted: {why}"), now_ms);
            }
            Answer::Listed(_) | Answer::Cancelled => {}
        }
    }

    fn handle_listing(&mut self, system: System, sightings: Vec<Sighting>, asked_ms: u64, now_ms: u64) {
        let mut by_name: BTreeMap<String, Sighting> =
            sightings.into_iter().map(|sighting| (sighting.name.clone(), sighting)).collect();
        for queue in self.queues.values_mut().filter(|queue| queue.spec.system == system) {
            for id in queue.open().map(|(id, _)| id).collect::<Vec<_>>() {
                let (sighting, watch) =
                    (by_name.remove(&queue.job_name(id.number)), self.watches.entry(id).or_default());
                let Some(ending) = queue.hear(id.number, sighting, watch, asked_ms, now_ms) else { continue };
                let members = self
                    .watches
                    .remove(&id)
                    .filter(|_| ending != Ending::NodeLost)
                    .map(|watch| watch.members);
                self.orphans.extend(members.into_iter().flatten());
            }
        }
    }
}
