//! Random queues, work and faults. Then a calm, in which all that fits must finish and every node go back.

use berth_core::alloc::{Ending, Mode, QueueId, Spec, System};
use berth_core::job::{Job, Limits, Plan};
use berth_core::time::Timing;
use berth_topo::{Amount, Request, Shape, Want};
use fastrand::Rng;

use super::site::{Site, spec};
use crate::world::{job, s, step};

pub fn run(seed: u64) {
    let site = &mut Site::new(seed);
    let random = &mut site.world.random.fork();
    let queues = random.u64(1..=3);
    // The first can run every task, and has no budget that could end first.
    site.add(Spec { budget: None, ..any_queue(4, 4, random) });
    (1..queues).for_each(|_| site.add(any_queue(random.u32(1..=8), 1, random)));
    let too_long = site.submit(Plan { timing: requesting(3_600), ..Plan::new(0..3) }, s(3_600));
    let too_large = site.submit(Plan { requests: cores(64), ..Plan::new(0..3) }, s(1));

    site.world.spread = 0.2;
    (site.batch.startup, site.batch.memory) = (s(random.u64(0..10)), s(random.choice([0, 300]).unwrap()));
    for _ in 0..50 {
        disturb(site, queues, random);
        site.run_for(s(random.choice([1, 3, 10, 60]).unwrap()));
    }

    (site.batch.errors, site.batch.broken_scripts, site.crashes, site.delay_ms) = (0.0, 0.0, 0.0, 0);
    site.batch.is_deaf = false;
    site.restart();
    if site.allocator.as_ref().unwrap().queues().next().unwrap().mode == Mode::Paused {
        site.allocator.as_mut().unwrap().set_mode(QueueId(1), Mode::Active);
    }
    let finished = site.run_until(s(40_000), |site| site.world.disk.unfinished() == [too_long, too_large]);
    assert!(finished, "jobs {:?} never finish: {:#?}", site.world.disk.unfinished(), site.queue(1));

    // A queue that has not seen its nodes yet may still probe, after its longest back-off.
    site.run_for(s(1_500));
    let attempts = site.batch.attempts;
    site.run_for(s(700));
    assert_eq!((site.batch.open().count(), site.batch.attempts), (0, attempts), "it goes on without work");
    assert!((1..=queues).all(|id| site.queue(id).open().next().is_none()));

    [too_long, too_large].into_iter().for_each(|job| _ = site.world.server.as_mut().unwrap().cancel_job(job));
    site.world.run_to_the_end();
}

fn any_queue(cores: u32, fewest_nodes: u32, random: &mut Rng) -> Spec {
    let (nodes_per_alloc, lifetime) = (random.u32(1..=2), s(60 * random.u64(2..=5)));
    Spec {
        system: random.choice([System::Slurm, System::Pbs]).unwrap(),
        nodes_per_alloc,
        max_nodes: random.u32(nodes_per_alloc.max(fewest_nodes)..=5),
        backlog: random.u32(1..=3),
        budget: random.bool().then(|| s(random.u64(120..1_500))),
        max_wait: if random.bool() { lifetime } else { s(random.u64(0..60)) },
        ..spec(cores, lifetime)
    }
}

fn disturb(site: &mut Site, queues: u64, random: &mut Rng) {
    let job = random
        .choice(Vec::from_iter((0..site.batch.jobs.len()).filter(|id| site.batch.jobs[*id].ended.is_none())));
    let token = job.and_then(|id| {
        site.world.tokens().into_iter().find(|token| site.batch.jobs[id].tokens.contains(token))
    });
    match (random.u8(0..31), job, token) {
        (0..=5, ..) => submit(site, random),
        (6, ..) => site.crash(),
        (7, ..) => site.batch.errors = random.choice([0.0, 0.0, 0.3, 1.0]).unwrap(),
        (8, ..) => site.batch.broken_scripts = random.choice([0.0, 0.0, 0.5]).unwrap(),
        (9, ..) => site.batch.wait_s = 0..=random.choice([0, 20, 200]).unwrap(),
        (10, ..) => site.delay_ms = random.choice([0, 2_000, 30_000]).unwrap(),
        (11, ..) => site.crashes = random.choice([0.0, 0.2]).unwrap(),
        (12, ..) => {
            let (queue, mode) =
                (QueueId(random.u64(1..=queues)), random.choice([Mode::Active, Mode::Paused]).unwrap());
            site.allocator.iter_mut().for_each(|allocator| allocator.set_mode(queue, mode));
        }
        (13, ..) => {
            let job = random.choice(site.world.disk.unfinished().split_off(2));
            job.zip(site.world.server.as_mut())
                .into_iter()
                .for_each(|(job, server)| _ = server.cancel_job(job));
        }
        (14..=16, Some(id), _) => site.batch.end(id, Ending::Preempted, &mut site.world),
        (17, Some(id), _) => site.batch.end(id, Ending::Cancelled, &mut site.world),
        (18, _, Some(token)) => site.world.crash_worker(token, false),
        (19, _, Some(token)) => site.world.cut(token, s(random.u64(0..100))),
        (20, ..) if random.u8(0..4) == 0 => {
            site.allocator.iter_mut().for_each(|allocator| allocator.set_mode(QueueId(3), Mode::Removed))
        }
        (21..=22, ..) => site.batch.is_deaf = random.bool(),
        _ => site.restart(),
    }
}

pub fn cores(count: u64) -> Vec<Request> {
    vec![Request { cores: Want::Exactly(Amount::units(count)), ..Request::default() }]
}

pub fn requesting(seconds: u64) -> Timing {
    Timing { request: Some(s(seconds)), ..Timing::default() }
}

/// The first queue has room for each, even with four cores to a rank.
fn any_shape(random: &mut Rng) -> Shape {
    let ranks = random.u32(2..=4);
    Shape::new(Some(ranks), None, random.bool().then_some(ranks)).unwrap().unwrap()
}

fn submit(site: &mut Site, random: &mut Rng) {
    let mut next = 0;
    let steps = (0..random.choice([1, 1, 3]).unwrap()).map(|position| {
        let (count, time_s) = random.choice([(1, 70), (8, 40), (30, 10), (50, 1)]).unwrap();
        next += count;
        let plan = Plan {
            needs: (0..position).filter(|_| random.bool()).collect(),
            requests: cores(random.choice([1, 1, 2, 4]).unwrap()),
            shape: (count <= 8 && random.u8(0..3) == 0).then(|| any_shape(random)),
            priority: random.i32(0..2),
            max_requeues: u32::MAX,
            timing: if random.bool() { requesting(time_s * 5 / 4 + 1) } else { Timing::default() },
            ..Plan::new(next - count..next)
        };
        step(plan, s(time_s), 0)
    });
    let steps = steps.collect();
    let limits =
        Limits { max_running: (random.u8(0..4) == 0).then(|| random.u64(1..8)), ..Limits::default() };
    site.world.submit(Job { limits, ..job() }, steps);
}
