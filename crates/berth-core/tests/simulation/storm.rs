//! Random faults, between which users submit jobs and change them.

use std::time::Duration;

use berth_core::protocol::Leave;
use fastrand::Rng;

use crate::users::{change_something, let_everything_finish, retry_something};
use crate::work::submit;
use crate::world::{World, ms};

const LEASE: Duration = Duration::from_secs(10);

pub fn run(seed: u64) {
    let world = &mut World::new(seed);
    // Most runs are a few tasks with their faults close together, which is where processes are tried hardest.
    let is_long = seed.is_multiple_of(20);
    world.has_quirks = true;
    for _ in 0..world.random.u8(1..4) {
        add_worker(world);
    }
    let random = &mut world.random.fork();
    submit(world, random, is_long);
    for _ in 0..if is_long { 60 } else { 6 } {
        disturb(world, is_long);
        for _ in 0..random.choice([0, 0, 1, 1, 3]).unwrap() {
            world.run_for(ms(random.choice([0, 0, 1, 3, 30]).unwrap()));
            change_something(world, random, is_long);
        }
        let pause = *world.random.choice(&[0, 3, 30, 300, 2_000]).unwrap();
        world.run_for(ms(pause));
    }

    world.restart_server();
    world.latency_ms = 2;
    let_everything_finish(world);
    world.run_for(LEASE * 3);
    world.checker.calm_since = Some(world.now);
    // Enough for every request.
    (0..3).for_each(|_| _ = world.add_worker(8, 2, LEASE));
    // Many jobs end only now, and so can be retried as a whole.
    if random.u8(0..3) == 0 {
        world.run_until(LEASE * 6, |world| world.disk.unfinished().is_empty());
        (0..2).for_each(|_| retry_something(world, random));
        let_everything_finish(world);
    }
    world.run_to_the_end();
    assert_eq!(world.server.as_ref().unwrap().counts().total(), 0, "finished jobs are still in memory");
}

fn add_worker(world: &mut World) {
    let (cores, gpus) = (world.random.u64(1..=8), world.random.u64(0..=2));
    if world.random.u8(0..3) > 0 {
        world.add_worker(cores, gpus, LEASE);
    } else {
        let lifetime = ms(world.random.u64(500..25_000));
        world.allocate(world.allowance(lifetime), 1 + gpus / 2, cores, LEASE);
    }
}

fn disturb(world: &mut World, is_long: bool) {
    let random = &mut world.random.fork();
    let worker = random.choice(world.tokens());
    let leave = random.choice([Leave::Drain, Leave::Stop, Leave::CutOff, Leave::Kill]).unwrap();
    match (random.u8(0..33), worker) {
        (30.., _) => retry_something(world, random),
        (0..=1, _) if !is_long => cancel(world, random),
        (0..=6, _) => submit(world, random, is_long),
        (7..=9, _) | (_, None) => add_worker(world),
        (10..=12, _) => world.crash_server(),
        (13..=18, _) => world.restart_server(),
        (19, _) => world.latency_ms = random.choice([2, 20, 400]).unwrap(),
        (20, _) => cancel(world, random),
        (21..=22, Some(token)) => world.crash_worker(token, random.bool()),
        (23..=24, Some(token)) => world.cut(token, LEASE.mul_f64(random.f64() * 2.0)),
        (25, Some(token)) => world.signal_worker(token, leave),
        (26, Some(token)) => {
            if let Some(server) = &mut world.server {
                server
                    .worker_with_token(token)
                    .into_iter()
                    .for_each(|worker| server.stop_worker(worker, leave));
            }
        }
        (_, Some(token)) => world.drop_connection(token),
    }
}

fn cancel(world: &mut World, random: &mut Rng) {
    let job = random.choice(world.disk.unfinished());
    job.zip(world.server.as_mut()).into_iter().for_each(|(job, server)| _ = server.cancel_job(job));
}
