//! Users' changes to living jobs: how the server's driver makes them, and random ones for the storm.

use berth_core::job::{Addition, Amendment, Intake, Limits, Step};
use berth_core::server::{Change, Unchanged};
use berth_core::{Counts, IndexSet, JobId, State};
use berth_topo::{Amount, Want};
use fastrand::Rng;

use crate::work::free_step;
use crate::world::{World, s};

impl World {
    /// Like all of these, it does nothing while there is no server, or if that refuses.
    pub fn change(&mut self, job: JobId, change: Change) {
        let Some(server) = &mut self.server else { return };
        if server.change_job(job, &change).is_ok() {
            server.hurry();
            self.checker.promises.changed(&self.disk, job, &change);
        }
    }

    /// It cancels only what has had no attempt.
    fn withdraw(&mut self, job: JobId, tasks: &IndexSet) {
        let Some(server) = &mut self.server else { return };
        let (withdrawn, _) = server.withdraw(job, tasks);
        server.hurry();
        for index in withdrawn.ranges().flatten() {
            assert!(
                self.disk.attempts_of(job, index).next().is_none(),
                "task {job}.{index} has had an attempt"
            );
        }
        self.checker.promises.changed(&self.disk, job, &Change::Cancel(withdrawn));
    }

    /// Returns when all that the server has done so far is on disk.
    pub fn settle(&mut self) {
        self.finish_commit();
        let (Some(server), commits) = (&mut self.server, self.commits) else { return };
        server.hurry();
        assert!(self.run_until(s(1), |world| world.commits > commits), "a hurried commit does not come");
    }

    pub fn retry(&mut self, job: JobId, tasks: &IndexSet, amendment: &Amendment) {
        for _ in 0..10 {
            self.finish_commit();
            let (Some(server), Some(histories)) = (&mut self.server, self.disk.histories(job)) else {
                return;
            };
            match server.retry(tasks, amendment, histories) {
                Ok(_) => {
                    server.hurry();
                    return self.checker.promises.retried(&self.disk, job, tasks, amendment);
                }
                Err(Unchanged::Unsettled) => self.settle(),
                Err(_) => return,
            }
        }
        panic!("job {job} never settles");
    }

    /// The step's indexes start at 0.
    pub fn add_tasks(&mut self, job: JobId, step: Step) {
        self.finish_commit();
        let last = (0..)
            .zip(&self.disk.jobs[&job].steps)
            .last()
            .map(|(position, (step, _))| (position, step.clone()));
        let highest_id = last.as_ref().and_then(|(_, step)| step.array.last());
        let addition = Addition::new(job, last, highest_id, (vec![step], Vec::new(), false)).unwrap();
        if let Some(server) = &mut self.server
            && server.add_tasks(addition).is_ok()
        {
            server.hurry();
        }
    }

    pub fn pause(&mut self, is_paused: bool) {
        self.server.iter_mut().for_each(|server| _ = server.pause(is_paused, self.now));
    }
}

fn some_tasks(world: &World, random: &mut Rng, job: JobId) -> IndexSet {
    let count = world.disk.jobs[&job].task_count() + 1;
    if random.u8(0..3) == 0 {
        return (0..count).into();
    }
    let run = |random: &mut Rng| {
        let first = random.u64(0..count);
        first..first + random.u64(1..=count.div_ceil(3))
    };
    (0..random.u8(1..4)).map(|_| run(random)).collect()
}

fn amendment(random: &mut Rng) -> Amendment {
    Amendment {
        priority: random.bool().then(|| random.i32(-2..=2)),
        cores: random.bool().then(|| Want::Exactly(Amount::units(random.u64(1..=2)))),
        retries: (random.u8(0..4) == 0).then(|| random.u32(0..3)),
        limits: Limits {
            max_running: (random.u8(0..4) == 0).then(|| random.u64(1..6)),
            max_fails: (random.u8(0..6) == 0).then(|| random.u64(0..4)),
        },
        ..Amendment::default()
    }
}

pub fn retry_something(world: &mut World, random: &mut Rng) {
    // The server may know of setbacks that the disk does not, so now and then any job is tried.
    let is_any = random.u8(0..4) == 0;
    let has_setbacks = |counts: Counts| counts.total() > counts.unfinished() + counts[State::Succeeded];
    let jobs = world.disk.jobs.iter().filter(|(_, stored)| is_any || has_setbacks(stored.counts));
    if let Some(job) = random.choice(Vec::from_iter(jobs.map(|(id, _)| *id))) {
        let amendment = if random.bool() { amendment(random) } else { Amendment::default() };
        world.retry(job, &some_tasks(world, random, job), &amendment);
    }
}

pub fn change_something(world: &mut World, random: &mut Rng, is_long: bool) {
    let Some(job) = random.choice(world.disk.unfinished()) else { return retry_something(world, random) };
    let (tasks, stored) = (some_tasks(world, random, job), &world.disk.jobs[&job]);
    let is_open = stored.standing.intake == Intake::Open;
    match random.u8(0..25) {
        0..=7 if is_open => {
            // More of the same makes the last step grow.
            let same = stored.steps.last().filter(|_| random.bool()).map(|(last, _)| {
                let mut step = last.part(last.plan.indexes.start..last.plan.indexes.start + 1);
                step.plan.indexes = 0..1;
                step
            });
            world.add_tasks(job, same.unwrap_or_else(|| free_step(random, 0, is_long)))
        }
        8 if is_open => world.change(job, Change::Close(random.u8(0..4) > 0)),
        0..=2 | 9 => world.change(job, Change::Cancel(tasks)),
        3..=4 | 10 => world.change(job, Change::Hold(Some(tasks))),
        5 | 11 => world.change(job, Change::Release(Some(tasks))),
        12 => world.change(job, Change::Hold(None)),
        6 | 13 => world.change(job, Change::Release(None)),
        7 | 14..=15 => world.change(job, Change::Set(Box::new(amendment(random)))),
        16 => world.pause(true),
        17..=18 => world.pause(false),
        19 => world.withdraw(job, &tasks),
        _ => retry_something(world, random),
    }
}

/// Ends the pause, releases all holds and closes all jobs.
pub fn let_everything_finish(world: &mut World) {
    world.pause(false);
    for job in Vec::from_iter(world.disk.jobs.keys().copied()) {
        let changes =
            [Change::Release(None), Change::Release(Some((0..u64::MAX).into())), Change::Close(true)];
        changes.into_iter().for_each(|change| world.change(job, change));
    }
    world.settle();
}
