//! Allocation queues: when to ask a batch system for nodes, and when to give them back.
//!
//! The driver goes round: [`Allocator::handle_demand`], [`Allocator::poll_orders`],
//! [`Allocator::poll_command`], then it writes [`Allocator::changes`] to disk, and only then runs
//! the command and gives its result to [`Allocator::handle_answer`]. So every job's name is on disk
//! before the job exists, and a restarted server finds it by that name.
//!
//! One command is under way at a time. That is gentle on the batch system, and no answer can be
//! older than a submission that it should have listed.

mod batch;
mod forecast;
mod life;
mod plan;
mod records;
mod spec;
mod talk;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub use self::batch::{Answer, Command, Sighting, Sought, Stage, Submission, job_number};
use self::life::Watch;
use self::plan::Wish;
pub use self::records::{
    Activity, Allocation, AllocationId, Cancel, End, Ending, Failure, Learned, Misfit, Mode, Queue, QueueId,
};
pub use self::spec::{Script, Spec, System};
use self::talk::UnderWay;
use crate::WorkerId;
use crate::protocol::Leave;
use crate::server::demand::Demand;
use crate::server::{Server, WorkerEnd};

/// The positions in [`Demand::workers`] of each open allocation's workers.
type Crews = BTreeMap<AllocationId, Vec<usize>>;

/// What is to be done about a worker.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    Stop(WorkerId, Leave),
    /// Its allocation has ended, so its tasks need not wait for its lease.
    GiveUp(WorkerId),
}

impl Order {
    pub fn apply(self, server: &mut Server, now: Instant) {
        match self {
            Self::Stop(worker, leave) => server.stop_worker(worker, leave),
            Self::GiveUp(worker) => server.end_worker(worker, WorkerEnd::Died, now),
        }
    }
}

#[derive(Default)]
pub struct Allocator {
    queues: BTreeMap<QueueId, Queue>,
    /// As they are on disk.
    saved: BTreeMap<QueueId, Queue>,
    watches: BTreeMap<AllocationId, Watch>,
    /// When each batch system last answered or failed to, and how often in a row it has failed.
    listings: BTreeMap<System, (u64, u32)>,
    under_way: Option<UnderWay>,
    /// From the last look at the demand. Any other input voids it.
    wish: Option<(QueueId, Wish)>,
    /// Workers whose allocation has ended.
    orphans: BTreeSet<WorkerId>,
    orders: Vec<Order>,
    is_closing: bool,
}

impl Allocator {
    pub fn new(saved: Vec<Queue>) -> Self {
        let saved: BTreeMap<_, _> = saved.into_iter().map(|queue| (queue.id, queue)).collect();
        let mut queues = saved.clone();
        // Only a listing would clear it, and there is none unless some allocation is still open.
        queues.values_mut().for_each(|queue| queue.status_error = None);
        Self { saved, queues, ..Self::default() }
    }

    pub fn queues(&self) -> impl Iterator<Item = &Queue> {
        self.queues.values()
    }

    /// Whether there is nothing to ask for or to watch, however much work there is.
    pub fn is_dormant(&self) -> bool {
        self.orphans.is_empty()
            && self.queues().all(|queue| queue.mode != Mode::Active && queue.open().next().is_none())
    }

    /// A queue with the next id. It takes effect with [`Self::add`], once it is on disk.
    pub fn draft(&self, spec: Spec) -> Queue {
        Queue::new(QueueId(self.queues.keys().last().map_or(1, |last| last.0 + 1)), spec)
    }

    pub fn add(&mut self, queue: Queue) {
        self.saved.insert(queue.id, queue.clone());
        self.queues.insert(queue.id, queue);
    }

    pub fn set_mode(&mut self, id: QueueId, mode: Mode) {
        self.queues.get_mut(&id).into_iter().for_each(|queue| queue.set_mode(mode));
        self.wish = None;
    }

    /// For a server that stops its workers: asks for nothing more, and cancels what has none yet.
    pub fn close(&mut self) {
        (self.is_closing, self.wish) = (true, None);
    }

    pub fn handle_demand(&mut self, demand: &Demand, now_ms: u64) {
        let crews = self.crews(demand);
        self.see_off_orphans(demand);
        self.observe(demand, &crews, now_ms);
        self.decide(demand, &crews, now_ms);
    }

    /// One that is still connected may still run tasks, whatever the batch system says.
    fn see_off_orphans(&mut self, demand: &Demand) {
        let orphans = std::mem::take(&mut self.orphans);
        for worker in demand.workers.iter().filter(|worker| orphans.contains(&worker.worker)) {
            if !worker.is_connected {
                self.orders.push(Order::GiveUp(worker.worker));
                continue;
            }
            self.orphans.insert(worker.worker);
            if worker.leaving < Some(Leave::CutOff) {
                self.orders.push(Order::Stop(worker.worker, Leave::CutOff));
            }
        }
    }

    fn observe(&mut self, demand: &Demand, crews: &Crews, now_ms: u64) {
        for queue in self.queues.values_mut() {
            for allocation in queue.open().map(|(allocation, _)| allocation).collect::<Vec<_>>() {
                let positions = crews.get(&allocation).into_iter().flatten();
                let members: Vec<_> = positions.map(|position| &demand.workers[*position]).collect();
                let watch = self.watches.entry(allocation).or_default();
                if queue.observe(allocation.number, &members, watch, now_ms) {
                    let staying = members.iter().filter(|worker| worker.leaving.is_none());
                    self.orders.extend(staying.map(|worker| Order::Stop(worker.worker, Leave::Drain)));
                }
            }
        }
    }

    fn decide(&mut self, demand: &Demand, crews: &Crews, now_ms: u64) {
        self.wish = None;
        for id in self.queues.keys().copied().collect::<Vec<_>>() {
            let is_active = self.queues[&id].mode == Mode::Active && !self.is_closing;
            let plan = is_active.then(|| plan::plan(&self.queues[&id], &self.queues, demand, crews, now_ms));
            let Some(queue) = self.queues.get_mut(&id) else { continue };
            for (allocation, is_pending) in
                Vec::from_iter(queue.open().map(|(id, one)| (id, one.is_pending())))
            {
                let is_unneeded =
                    plan.as_ref().is_some_and(|plan| plan.unneeded.contains(&allocation.number));
                // A pause lets be what has got its nodes.
                let is_stopped = !is_active && (is_pending || queue.mode == Mode::Removed || self.is_closing);
                let watch = self.watches.entry(allocation).or_default();
                queue.review(allocation.number, is_unneeded, is_stopped, watch, now_ms);
            }
            queue.activity = match plan.map_or(Err(Activity::Stopped), |plan| plan.next) {
                Ok(wish) => {
                    self.wish.get_or_insert((id, wish));
                    Activity::Asking
                }
                Err(why_not) => why_not,
            };
        }
    }

    fn crews(&self, demand: &Demand) -> Crews {
        let mut by_job = BTreeMap::new();
        for queue in self.queues() {
            for (id, allocation) in queue.open() {
                by_job.extend(
                    allocation.job.as_deref().map(|job| ((queue.spec.system.name(), job_number(job)), id)),
                );
            }
        }
        let mut crews = Crews::new();
        for (position, worker) in demand.workers.iter().enumerate() {
            // Where systems nest, the name is such as `slurm 4711 in mjf 12`.
            let mut jobs = worker
                .allocation
                .iter()
                .flat_map(|name| name.split(" in "))
                .filter_map(|job| job.split_once(' '));
            if let Some(id) = jobs.find_map(|(system, job)| by_job.get(&(system, job_number(job)))) {
                crews.entry(*id).or_default().push(position);
            }
        }
        crews
    }

    pub fn poll_orders(&mut self) -> Vec<Order> {
        std::mem::take(&mut self.orders)
    }

    /// The queues that differ from what is on disk.
    pub fn changes(&self) -> Vec<Queue> {
        self.queues().filter(|queue| self.saved.get(&queue.id) != Some(queue)).cloned().collect()
    }

    /// Gives back those in which an allocation has ended, since their logs are due for tidying.
    pub fn handle_saved(&mut self, mut queues: Vec<Queue>) -> Vec<Queue> {
        let ended = |queue: &Queue| queue.last_number - queue.open().count() as u64;
        queues.retain(|queue| {
            self.saved.insert(queue.id, queue.clone()).is_none_or(|old| ended(&old) < ended(queue))
        });
        queues
    }
}
