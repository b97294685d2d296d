//! Random work and random faults.

use std::time::Duration;

use berth_core::JobId;
use berth_core::job::{Job, Launcher, Limits, Plan};
use berth_core::protocol::Leave;
use berth_core::time::Timing;
use berth_topo::{Amount, Place, Request, Shape, Want};
use fastrand::Rng;

use crate::world::{World, job, ms, step};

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
        let pause = *world.random.choice(&[0, 3, 30, 300, 2_000]).unwrap();
        world.run_for(ms(pause));
    }

    world.restart_server();
    world.latency_ms = 2;
    world.run_for(LEASE * 3);
    world.checker.calm_since = Some(world.now);
    // Enough for every request.
    (0..3).for_each(|_| _ = world.add_worker(8, 2, LEASE));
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
    let (random, now) = (&mut world.random.fork(), world.now);
    let worker = random.choice(world.tokens());
    let leave = random.choice([Leave::Drain, Leave::Stop, Leave::CutOff, Leave::Kill]).unwrap();
    match (random.u8(0..33), worker) {
        (30.., _) => world.retry_some_job(),
        (0..=3, _) if !is_long => cancel(world, random),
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
    assert_eq!(world.now, now);
}

fn cancel(world: &mut World, random: &mut Rng) {
    let job = random.choice(world.disk.unfinished());
    job.zip(world.server.as_mut()).into_iter().for_each(|(job, server)| _ = server.cancel_job(job));
}

fn limits(random: &mut Rng) -> Limits {
    Limits {
        max_running: (random.u8(0..5) == 0).then(|| random.u64(1..6)),
        max_fails: (random.u8(0..8) == 0).then(|| random.u64(0..3)),
    }
}

fn request(cores: &str, gpus: u64) -> Request {
    Request {
        cores: Want::Exactly(cores.parse().unwrap()),
        gpus: Want::Exactly(Amount::units(gpus)),
        ..Request::default()
    }
}

fn shape(random: &mut Rng) -> Option<Shape> {
    let shapes =
        [(Some(2), None, None), (Some(5), None, None), (None, Some(2), Some(2)), (Some(3), None, Some(3))];
    let (ranks, per_node, nodes) = random.choice(shapes).filter(|_| random.u8(0..3) == 0)?;
    Shape::new(ranks, per_node, nodes).unwrap()
}

fn rank_requests(random: &mut Rng) -> Vec<Request> {
    let (cores, gpus) = random.choice([("1", 0), ("1", 0), ("0.5", 0), ("4", 0), ("1", 1)]).unwrap();
    vec![request(cores, gpus)]
}

fn requests(random: &mut Rng) -> Vec<Request> {
    match random.u8(0..10) {
        0 => vec![request("0.3", 0)],
        1 => vec![request("3", 0)],
        2 => vec![request("8", 0)],
        3 => vec![request("1", 1)],
        4 => vec![request("2", 1), request("4", 0)],
        5 => vec![Request { place: Place::Numa, ..request("2", 0) }],
        6 => vec![Request { cores: Want::All, ..Request::default() }],
        _ => vec![Request::default()],
    }
}

fn submit(world: &mut World, random: &mut Rng, is_long: bool) {
    let mut next = 0;
    let steps = (0..random.choice([1, 1, 2, 4]).unwrap()).map(|position| {
        let sizes = [(1, 30_000), (1, 5), (2, 3_000), (6, 3_000), (30, 200), (100, 5)];
        let (count, time_ms) = *random.choice(&sizes[..if is_long { 6 } else { 3 }]).unwrap();
        next += count;
        let shape = shape(random).filter(|_| count < 100);
        let plan = Plan {
            shape,
            needs: (0..position).filter(|_| random.bool()).collect(),
            requests: if shape.is_some() { rank_requests(random) } else { requests(random) },
            priority: random.choice([0, 0, 0, 1, -1]).unwrap(),
            retries: random.u32(0..3),
            max_requeues: random.choice([0, 1, 5, 5]).unwrap(),
            limits: limits(random),
            timing: Timing {
                request: (random.u8(0..4) == 0).then_some(ms(time_ms)),
                limit: (random.u8(0..5) == 0).then_some(ms(time_ms)),
                ..Timing::default()
            },
            ..Plan::new(next - count..next)
        };
        let mut step = step(plan, ms(time_ms), random.choice([0, 0, 0, 20]).unwrap());
        step.program.launcher.kind = random.choice([Launcher::None, Launcher::Hydra]);
        step.program.waits_for_leftovers = random.u8(0..4) == 0;
        step
    });
    let steps = steps.collect();
    let after = (1..=world.disk.jobs.len() as u64).filter(|_| random.u8(0..15) == 0).map(JobId).collect();
    world.submit(Job { after, limits: limits(random), ..job() }, steps);
}
