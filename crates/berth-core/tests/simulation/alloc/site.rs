//! The allocator's driver, and the limits, judged from what the batch system really has.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_core::JobId;
use berth_core::alloc::*;
use berth_core::job::Plan;
use berth_core::time::Overrides;

use super::batch::{Batch, BatchJob};
use crate::world::{World, job, ms, s, step};

/// Every time in a queue's rules is a multiple of it, so the batch system ends jobs on the dot.
const TICK: Duration = Duration::from_millis(500);

/// A queue of nodes with so many cores.
pub fn spec(cores: u32, lifetime: Duration) -> Spec {
    Spec {
        system: System::Slurm,
        tag: cores,
        lifetime,
        max_nodes: 8,
        nodes_per_alloc: 1,
        backlog: 2,
        budget: None,
        max_wait: lifetime,
        idle_timeout: s(20),
        start_timeout: s(60),
        poll: s(5),
        overrides: Overrides::default(),
        provides: Vec::new(),
        script: Script::default(),
    }
}

pub struct Site {
    pub world: World,
    pub batch: Batch,
    pub allocator: Option<Allocator>,
    /// The most that a command takes.
    pub delay_ms: u64,
    /// The chance that the server dies between deciding on a command and running it.
    pub crashes: f64,
    disk: BTreeMap<QueueId, Queue>,
    /// When each takes effect, and whether the server that ran it is still there to hear of it.
    commands: Vec<(Instant, Command, bool)>,
}

impl Site {
    pub fn new(seed: u64) -> Self {
        let (mut world, allocator) = (World::new(seed), Some(Allocator::new(Vec::new())));
        world.spread = 0.0;
        let (batch, disk, commands) = Default::default();
        Self { world, batch, allocator, delay_ms: 0, crashes: 0.0, disk, commands }
    }

    pub fn with(spec: Spec) -> Self {
        let mut site = Self::new(1);
        site.add(spec);
        site
    }

    pub fn add(&mut self, spec: Spec) {
        spec.check().unwrap();
        let allocator = self.allocator.as_mut().unwrap();
        let queue = allocator.draft(spec);
        self.disk.insert(queue.id, queue.clone());
        allocator.add(queue);
    }

    pub fn queue(&self, id: u64) -> &Queue {
        &self.disk[&QueueId(id)]
    }

    pub fn submit(&mut self, plan: Plan, time: Duration) -> JobId {
        self.world.submit(job(), vec![step(plan, time, 0)])
    }

    pub fn crash(&mut self) {
        self.world.crash_server();
        self.allocator = None;
        for (due, command, is_awaited) in &mut self.commands {
            // `sbatch` outlives the server, and tries a busy controller for up to two minutes.
            if std::mem::take(is_awaited) && matches!(command, Command::Submit(_)) && self.world.random.bool()
            {
                *due += s(self.world.random.u64(0..120));
            }
        }
    }

    pub fn restart(&mut self) {
        self.world.restart_server();
        self.allocator.get_or_insert_with(|| Allocator::new(self.disk.values().cloned().collect()));
    }

    /// Runs until `done` holds or `most` has passed, and tells which.
    pub fn run_until(&mut self, most: Duration, done: impl Fn(&Self) -> bool) -> bool {
        let end = self.world.now + most;
        while self.world.now < end && !done(self) {
            self.world.run_for(TICK);
            self.batch.advance(&mut self.world);
            self.drive();
            self.check();
        }
        done(self)
    }

    pub fn run_for(&mut self, time: Duration) {
        self.run_until(time, |_| false);
    }

    #[track_caller]
    pub fn finish_within(&mut self, most: Duration) {
        let finished = self.run_until(most, |site| site.world.disk.unfinished().is_empty());
        assert!(finished, "jobs {:?} never finish: {:#?}", self.world.disk.unfinished(), self.disk);
    }

    fn drive(&mut self) {
        let (now, now_ms) = (self.world.now, self.world.allowance(Duration::ZERO).end_ms.unwrap());
        for (_, command, is_awaited) in self.commands.extract_if(.., |(due, ..)| *due <= now) {
            let answer = self.batch.execute(command, &mut self.world);
            self.allocator
                .iter_mut()
                .zip(is_awaited.then_some(answer))
                .for_each(|(to, answer)| to.handle_answer(answer, now_ms));
        }
        let (Some(allocator), Some(server)) = (&mut self.allocator, &mut self.world.server) else { return };
        let mut demand = server.demand(now);
        for worker in &mut demand.workers {
            // The world has names of its own for allocations.
            let mut jobs = self.batch.jobs.iter().enumerate().filter(|(_, job)| job.allocation.is_some());
            let found = jobs.find(|(_, job)| job.allocation == worker.allocation);
            worker.allocation = found.map(|(id, job)| format!("{} {id}", job.submission.spec.system.name()));
        }
        allocator.handle_demand(&demand, now_ms);
        allocator.poll_orders().into_iter().for_each(|order| order.apply(server, now));
        let command = allocator.poll_command(now_ms);

        let random = &mut self.world.random;
        let steps_done = if command.is_some() && random.f64() < self.crashes { random.u8(0..3) } else { 3 };
        if steps_done > 0 {
            let changes = allocator.changes();
            self.disk.extend(changes.iter().map(|queue| (queue.id, queue.clone())));
            allocator.handle_saved(changes);
        }
        let due = now + ms(random.u64(0..=self.delay_ms));
        self.commands.extend(command.filter(|_| steps_done > 1).map(|command| (due, command, true)));
        if steps_done < 3 {
            self.crash();
        }
    }

    fn check(&self) {
        for queue in self.disk.values() {
            let jobs = || self.batch.jobs.iter().filter(|job| job.submission.id.queue == queue.id);
            let open = || jobs().filter(|job| job.ended.is_none());
            let nodes: u32 =
                open().filter(|job| !self.batch.waits_for_another(job)).map(|job| job.submission.nodes).sum();
            assert!(nodes <= queue.spec.max_nodes, "{nodes} nodes: {queue:?}");
            assert!(open().filter(|job| job.started.is_none()).count() <= queue.spec.backlog as usize);
            let used: Duration = jobs().map(|job| job.held(self.world.now) * job.submission.nodes).sum();
            // Whether or not they do, the open jobs could all run to their limits.
            let rest =
                |job: &BatchJob| (job.submission.lifetime - job.held(self.world.now)) * job.submission.nodes;
            let at_stake = used + open().map(rest).sum::<Duration>();
            assert!(
                queue.spec.budget.is_none_or(|budget| at_stake <= budget),
                "queue {} has used {used:?}, and could use {at_stake:?}",
                queue.id
            );
            assert!(
                open().all(|job| queue.open().any(|(id, _)| id == job.submission.id)),
                "a job is forgotten"
            );
            if queue.open().next().is_none() {
                assert!(
                    used <= queue.spent,
                    "queue {} has used {used:?}, and counts {:?}",
                    queue.id,
                    queue.spent
                );
            }
        }
    }
}
