//! Allocations that end.

use std::time::Duration;

use berth_core::job::Plan;
use berth_core::time::{Allowance, Timing};
use berth_core::{JobId, Outcome, State};

use crate::world::{World, job, s, started, step};

const LEASE: Duration = Duration::from_secs(900);
const HOUR: Duration = Duration::from_secs(3600);

fn world() -> World {
    let mut world = World::new(1);
    world.spread = 0.0;
    world
}

fn submit(world: &mut World, count: u64, timing: Timing, time: Duration) -> JobId {
    world.submit(job(), vec![step(Plan { timing, ..Plan::new(0..count) }, time, 0)])
}

fn requesting(time: Duration) -> Timing {
    Timing { request: Some(time), ..Timing::default() }
}

fn outcomes(world: &World, job: JobId) -> Vec<Outcome> {
    world
        .disk
        .attempts
        .values()
        .filter(|record| record.id.job == job)
        .filter_map(|record| record.outcome.clone())
        .collect()
}

fn run_allocation(world: &mut World, lifetime: Duration, cores: u64) {
    world.allocate(world.allowance(lifetime), 1, cores, LEASE);
    assert!(world.run_until(lifetime, |world| world.tokens().is_empty()), "a worker outlived its allocation");
}

#[test]
fn a_cpu_budget_counts_what_running_tasks_have_reserved_and_gets_back_what_they_leave() {
    for (count, request_s, at_once) in [(4, 2_500, 4), (2, 8_000, 1)] {
        let world = &mut world();
        let job = submit(world, count, requesting(s(request_s)), s(100));
        world.allocate(Allowance { cpu_limit: Some(s(10_000)), ..world.allowance(s(10_000)) }, 1, 4, LEASE);
        world.run_for(s(50));
        assert_eq!(started(world, job), at_once);
        world.run_for(s(100));
        assert_eq!(started(world, job) as u64, count);
    }
}

#[test]
fn short_tasks_fill_the_end_and_then_the_worker_leaves_early() {
    let world = &mut world();
    let long = submit(world, 9, requesting(s(1_500)), s(1_500));
    let short = submit(world, 3, requesting(s(100)), s(100));
    let start = world.now;
    run_allocation(world, HOUR, 1);
    assert_eq!(
        (outcomes(world, long), outcomes(world, short)),
        (vec![Outcome::Exited(0); 2], vec![Outcome::Exited(0); 3])
    );
    assert!(world.now - start < s(3_320));
}

#[test]
fn a_task_that_was_cut_off_waits_for_a_longer_allocation() {
    let world = &mut world();
    let job = submit(world, 1, Timing::default(), s(5_000));
    run_allocation(world, HOUR, 1);
    run_allocation(world, s(3_000), 1);
    assert_eq!(outcomes(world, job), [Outcome::CutOff]);
    run_allocation(world, 2 * HOUR, 1);
    assert_eq!(outcomes(world, job), [Outcome::CutOff, Outcome::Exited(0)]);
}

#[test]
fn a_task_that_checkpoints_gets_every_allocation_until_max_requeues() {
    let world = &mut world();
    let timing = Timing { warning: Some((10, s(60))), ..Timing::default() };
    let job = world.submit(
        job(),
        vec![step(Plan { timing, max_requeues: 2, retries: 9, ..Plan::new(0..1) }, s(5_000), 0)],
    );
    (0..3).for_each(|_| run_allocation(world, s(600), 1));
    assert_eq!(
        (outcomes(world, job), world.disk.jobs[&job].counts.state()),
        (vec![Outcome::CutOff; 3], State::Failed)
    );
}

#[test]
fn a_guess_does_not_hold_back_a_worker_that_has_run_nothing() {
    let world = &mut world();
    let job = submit(world, 100, Timing::default(), s(500));
    run_allocation(world, s(2_000), 2);
    let before = started(world, job);
    run_allocation(world, s(600), 2);
    assert_eq!(outcomes(world, job), vec![Outcome::Exited(0); before + 2]);
}

#[test]
fn one_worker_asks_for_all_and_a_failed_query_keeps_the_deadline() {
    let world = &mut world();
    let job = submit(world, 8, Timing::default(), 9 * HOUR);
    let name = world.allocate(world.allowance(HOUR), 8, 1, LEASE);
    world.run_for(s(600));
    assert!((10..=12).contains(&world.allocations[&name].1));

    // The timekeeper dies, the limit is cut, and then the batch system falls silent.
    for token in world.tokens().into_iter().take(6) {
        world.crash_worker(token, true);
    }
    world.allocations.insert(name.clone(), (Some(world.allowance(s(300))), 0));
    world.run_for(s(100));
    world.allocations.insert(name, (None, 0));
    assert!(!world.run_until(s(190), |world| world.tokens().len() < 2));
    assert!(world.run_until(s(10), |world| world.tokens().is_empty()));
    assert_eq!(outcomes(world, job).iter().filter(|outcome| **outcome == Outcome::CutOff).count(), 2);
}
