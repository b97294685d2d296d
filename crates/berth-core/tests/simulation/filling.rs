//! How much of an allocation ends as finished work, and what learning has to do with it.

use std::time::Duration;

use berth_core::job::Plan;
use berth_core::protocol::Leave;
use berth_core::time::Timing;
use berth_core::{JobId, Outcome, State};
use berth_topo::{Amount, Request, Want};
use fastrand::Rng;

use crate::natures::Nature;
use crate::world::{World, job, s, step};

const LEASE: Duration = Duration::from_secs(900);
const CORES: u64 = 64;

/// Gives a task's traits and its seconds, from its place in the table as a share.
type Law = fn(&mut Rng, f64) -> ([f32; 2], f64);

fn normal(random: &mut Rng) -> f64 {
    (0..12).map(|_| random.f64()).sum::<f64>() - 6.0
}

fn noisy(random: &mut Rng, size: f64, seconds: f64) -> ([f32; 2], f64) {
    ([size as f32, 0.0], seconds * (0.05 * normal(random)).exp())
}

const BLIND: [(&str, Law); 5] = [
    ("even", |random, _| ([0.0; 2], 6.5 * (0.7 + 0.6 * random.f64()))),
    ("log-normal", |random, _| ([0.0; 2], 4.5 * (0.8 * normal(random)).exp())),
    ("two kinds", |random, _| ([0.0; 2], if random.u8(0..10) == 0 { 20.0 } else { 1.5 })),
    ("equal", |random, _| ([0.0; 2], 7.0 + 0.05 * random.f64())),
    ("exponential", |random, _| ([random.f32(), 0.0], -4.0 * (1.0 - random.f64()).ln())),
];

const TELLING: [(&str, Law); 5] = [
    ("even", |random, _| {
        let size = 0.7 + 0.6 * random.f64();
        ([size as f32, 0.0], 6.5 * size * (0.02 * normal(random)).exp())
    }),
    ("log-normal", |random, _| {
        let size = (0.8 * normal(random)).exp();
        noisy(random, size, 4.5 * size)
    }),
    ("two kinds", |random, _| {
        let is_long = random.u8(0..10) == 0;
        ([0.0, f32::from(is_long)], noisy(random, 0.0, if is_long { 20.0 } else { 1.5 }).1)
    }),
    ("sorted", |random, place| noisy(random, 1.0 + 99.0 * place, 0.8 + 18.0 * place * place)),
    ("sorted kinds", |random, place| {
        ([0.0, (place * 3.0).floor() as f32], noisy(random, 0.0, [2.0, 13.0, 5.0][(place * 3.0) as usize]).1)
    }),
];

/// `SEEDS=N` takes more.
fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("SEEDS").map_or(4, |count| count.parse().unwrap())
}

fn world(seed: u64) -> World {
    let mut world = World::new(seed);
    world.spread = 0.0;
    world
}

fn submit(world: &mut World, count: u64, law: Law, plan: Plan) -> JobId {
    let random = &mut world.random.fork();
    let natures = (0..count).map(|index| law(random, index as f64 / count as f64));
    let natures = natures.map(|(traits, share)| Nature { traits, share, peak_bytes: 0 }).collect();
    world.natures.0.insert(JobId(world.disk.jobs.len() as u64 + 1), natures);
    let mut step = step(Plan { indexes: 0..count, ..plan }, s(1), 0);
    // Half of the simulated processes ignore TERM.
    step.program.grace = Duration::ZERO;
    world.submit(job(), vec![step])
}

fn with(timing: Timing) -> Plan {
    Plan { timing, ..Plan::new(0..0) }
}

fn given() -> Plan {
    with(Timing { keeps_order: true, ..Timing::default() })
}

/// Gives how long it was held.
fn run_allocation(world: &mut World, lifetime: Duration, nodes: u64) -> Duration {
    let start = world.now;
    world.allocate(world.allowance(lifetime), nodes, CORES / nodes, LEASE);
    assert!(
        world.run_until(lifetime + s(1), |world| world.tokens().is_empty()),
        "a worker outlived its allocation"
    );
    world.now - start
}

fn finished_seconds(world: &World) -> f64 {
    let succeeded = world.disk.attempts.values().filter(|record| record.state == State::Succeeded);
    succeeded.map(|record| record.usage.unwrap().wall_us as f64 / 1e6).sum()
}

/// In per cent of the core-time held, over a few seeds.
fn share(law: Law, knows_deadline: bool, nodes: u64) -> f64 {
    let of_seed = |seed| {
        let world = &mut world(seed);
        submit(world, 1_500, law, if knows_deadline { Plan::new(0..0) } else { given() });
        let held = if knows_deadline {
            run_allocation(world, s(40), nodes)
        } else {
            let worker = world.add_worker(CORES, 0, LEASE);
            world.run_for(s(40));
            world.signal_worker(worker, Leave::Kill);
            world.run_until(s(10), |world| world.tokens().is_empty());
            s(40)
        };
        100.0 * finished_seconds(world) / held.as_secs_f64() / CORES as f64
    };
    seeds().map(of_seed).sum::<f64>() / seeds().count() as f64
}

#[test]
fn knowing_the_deadline_is_never_worse_than_ignoring_it() {
    let shares = BLIND.map(|(name, law)| (name, share(law, true, 1), share(law, false, 1)));
    println!("{shares:.1?}");
    assert!(shares.iter().all(|(_, aware, blind)| *aware >= blind - 1.0));
}

#[test]
fn a_telling_parameter_fills_the_allocation() {
    let shares = TELLING.map(|(name, law)| (name, share(law, true, 1), share(law, true, 8)));
    println!("{shares:.1?}");
    assert!(shares.iter().all(|(_, one, many)| one.min(*many) >= 95.0));
}

#[test]
fn long_tasks_go_first_so_that_the_tail_is_short() {
    let shuffled: Law = |random, _| {
        let size = normal(random).exp();
        noisy(random, size, 3.0 * size)
    };
    let sorted: Law = |random, place| noisy(random, (1.003 - place).powf(-0.6), (1.003 - place).powf(-0.6));
    let ratio = |law, nodes, plan: Plan| {
        let of_seed = |seed| {
            let world = &mut world(seed);
            (0..nodes).for_each(|_| _ = world.add_worker(CORES / nodes, 0, LEASE));
            let (job, start) = (submit(world, 10 * CORES, law, plan.clone()), world.now);
            world.run_to_the_end();
            let longest = world.natures.0[&job].iter().map(|nature| nature.share).fold(0.0, f64::max);
            (world.now - start).as_secs_f64() / longest.max(finished_seconds(world) / CORES as f64)
        };
        seeds().map(of_seed).fold(0.0, f64::max)
    };
    let ratios = [shuffled, sorted]
        .map(|law| [ratio(law, 1, Plan::new(0..0)), ratio(law, 8, Plan::new(0..0)), ratio(law, 1, given())]);
    println!("{ratios:.2?}");
    assert!(ratios.iter().all(|[one, many, given]| one.max(*many) <= 1.1 && *given > 1.2));
}

fn count(world: &World, outcome: Outcome) -> usize {
    world.disk.attempts.values().filter(|record| record.outcome.as_ref() == Some(&outcome)).count()
}

#[test]
fn gambles_count_against_no_limit_and_a_strict_task_takes_none() {
    for is_strict in [false, true] {
        let world = &mut world(1);
        let job = submit(
            world,
            1_200,
            BLIND[0].1,
            Plan { max_requeues: 0, ..with(Timing { is_strict, ..Timing::default() }) },
        );
        while !world.disk.unfinished().is_empty() && world.disk.workers.len() < 9 {
            world.allocate(world.allowance(s(40)), 1, CORES, LEASE);
            world.run_until(s(41), |world| world.tokens().is_empty());
        }
        assert!(world.disk.jobs[&job].counts.all_succeeded());
        assert_eq!(count(world, Outcome::CutOff) == 0, is_strict);
    }
}

#[test]
fn the_last_tasks_are_not_cut_short_to_save_core_time() {
    let world = &mut world(1);
    let job = submit(world, 3 * CORES + 1, |random, _| ([0.0; 2], 9.5 + 0.1 * random.f64()), Plan::new(0..0));
    world.allocate(world.allowance(s(40)), 1, CORES, LEASE);
    world.run_for(s(40));
    assert!(world.disk.jobs[&job].counts.all_succeeded());
}

#[test]
fn a_later_job_and_a_restarted_server_start_with_the_longest() {
    for restarts in [false, true] {
        let world = &mut world(1);
        let worker = world.add_worker(4, 0, LEASE);
        submit(world, 200, TELLING[1].1, given());
        world.run_to_the_end();
        world.crash_worker(worker, true);
        let job = submit(world, 200, TELLING[1].1, Plan::new(0..0));
        if restarts {
            world.crash_server();
            world.restart_server();
        }
        world.add_worker(1, 0, LEASE);
        world.run_for(s(2));
        let first = world.disk.attempts.keys().find(|id| id.job == job).unwrap().index;
        let size = |nature: &Nature| nature.traits[0];
        assert_eq!(
            size(&world.natures.0[&job][first as usize]),
            world.natures.0[&job].iter().map(size).fold(0.0, f32::max)
        );
    }
}

#[test]
fn memory_is_learned_and_a_task_that_outgrows_it_gets_more_until_the_node_is_too_small() {
    const MIB: u64 = 1 << 20;
    let world = &mut world(1);
    // Two nodes of 1 GiB each.
    world.add_worker(16, 0, LEASE);
    let job = submit(
        world,
        300,
        |_, _| ([0.0; 2], 5.0),
        Plan { learns_memory_up_to: Some(u64::MAX), ..Plan::new(0..0) },
    );
    let natures = world.natures.0.get_mut(&job).unwrap();
    natures.iter_mut().for_each(|nature| nature.peak_bytes = 200 * MIB);
    (natures[150].peak_bytes, natures[280].peak_bytes) = (1_500 * MIB, 9_000 * MIB);
    world.run_until(s(1_000), |world| world.disk.unfinished().is_empty());
    let given = |index| {
        Vec::from_iter(world.disk.attempts_of(job, index).map(|record| record.learned_bytes.unwrap() / MIB))
    };
    assert!((200..300).contains(&given(100)[0]), "{:?}", given(100));
    assert_eq!((given(150).len(), given(280).last()), (2, Some(&2_048)));
    let counts = world.disk.jobs[&job].counts;
    assert_eq!((counts[State::Succeeded], counts[State::Failed]), (299, 1));
}

#[test]
fn learned_memory_stays_within_the_workers_that_can_run_the_task() {
    let world = &mut world(1);
    // The one with a GPU has 1 GiB, and the other 2 GiB.
    let _ = (world.add_worker(1, 1, LEASE), world.add_worker(2, 0, LEASE));
    let requests = vec![Request { gpus: Want::Exactly(Amount::ONE), ..Request::default() }];
    let plan = Plan { requests, learns_memory_up_to: Some(u64::MAX), ..Plan::new(0..0) };
    let job = submit(world, 30, |_, _| ([0.0; 2], 1.0), plan);
    world.natures.0.get_mut(&job).unwrap().iter_mut().for_each(|nature| nature.peak_bytes = 990 << 20);
    world.run_to_the_end();
    assert!(world.disk.jobs[&job].counts.all_succeeded());
}

#[test]
fn no_task_is_gambled_while_a_worker_with_time_is_idle() {
    let (world, law): (_, Law) = (&mut world(1), |_, _| ([0.0; 2], 5.0));
    world.add_worker_for(4, s(10), LEASE);
    world.add_worker(4, 0, LEASE);
    submit(world, 8, law, Plan::new(0..0));
    world.run_for(s(7));
    submit(world, 4, law, Plan::new(0..0));
    world.run_to_the_end();
    assert_eq!(count(world, Outcome::CutOff), 0);
}
