//! What the scheduler promises to tasks that have ranks.

use std::time::Duration;

use berth_core::job::Plan;
use berth_core::time::Timing;
use berth_core::{JobId, Outcome, State};
use berth_topo::Shape;

use crate::world::{World, job, ms, s, started, step};

const LEASE: Duration = Duration::from_secs(30);

fn cluster(cores: &[u64]) -> World {
    let mut world = World::new(1);
    world.spread = 0.0;
    cores.iter().for_each(|cores| _ = world.add_worker(*cores, 0, LEASE));
    world.run_for(s(1));
    world
}

/// So many tasks of one core for each rank, which say truly how long they take.
fn submit(world: &mut World, count: u64, ranks: Option<u32>, time: Duration) -> JobId {
    let timing = Timing { request: Some(time), ..Timing::default() };
    let plan = Plan { shape: Shape::new(ranks, None, None).unwrap(), timing, ..Plan::new(0..count) };
    world.submit(job(), vec![step(plan, time, 0)])
}

/// The ranks on each node, for each attempt of a job's first task.
fn splits(world: &World, job: JobId) -> Vec<Vec<u32>> {
    let layouts = world.disk.attempts_of(job, 0).flat_map(|attempt| &attempt.layout);
    layouts.map(|layout| layout.members.iter().map(|member| member.ranks).collect()).collect()
}

#[test]
fn they_share_nodes_with_each_other_and_with_plain_tasks() {
    let world = &mut cluster(&[4, 4]);
    let jobs = [Some(5), Some(2), None].map(|ranks| {
        let job = submit(world, 1, ranks, s(100));
        world.run_for(s(1));
        job
    });
    assert_eq!(jobs.map(|job| started(world, job)), [1, 1, 1]);
    assert_eq!(splits(world, jobs[0]), [[3, 2]]);
}

#[test]
fn a_stream_of_plain_tasks_does_not_starve_a_wide_one() {
    let world = &mut cluster(&[4, 4, 4]);
    world.spread = 0.3;
    submit(world, 1_000_000, None, s(10));
    world.run_for(s(25));
    let wide = submit(world, 1, Some(12), s(10));
    assert!(world.run_until(s(30), |world| started(world, wide) == 1));
}

#[test]
fn short_tasks_backfill_a_reservation_and_long_ones_do_not_delay_it() {
    let world = &mut cluster(&[4, 4]);
    submit(world, 1, None, s(100));
    world.run_for(s(1));
    let wide = submit(world, 1, Some(8), s(10));
    world.run_for(s(1));
    let (long, short) = (submit(world, 20, None, s(500)), submit(world, 1_000, None, s(10)));
    assert!(world.run_until(s(100), |world| started(world, wide) == 1));
    assert_eq!(started(world, long), 0);
    assert!(started(world, short) >= 7 * 8, "{}", started(world, short));
}

#[test]
fn ranks_stay_within_one_allocation() {
    let world = &mut cluster(&[]);
    (0..2).for_each(|_| _ = world.allocate(world.allowance(s(3_600)), 1, 4, LEASE));
    let wide = submit(world, 1, Some(8), s(10));
    world.run_for(s(5));
    assert_eq!(started(world, wide), 0);
    world.allocate(world.allowance(s(3_600)), 2, 4, LEASE);
    assert!(world.run_until(s(5), |world| started(world, wide) == 1));
}

#[test]
fn the_time_left_is_that_of_the_shortest_lived_node() {
    let world = &mut cluster(&[4]);
    world.add_worker_for(4, s(100), LEASE);
    world.run_for(s(1));
    let (long, short) = (submit(world, 1, Some(8), s(200)), submit(world, 1, Some(8), s(50)));
    world.run_for(s(20));
    assert_eq!((started(world, long), started(world, short)), (0, 1));
}

#[test]
fn losing_a_node_ends_the_other_ranks_and_requeues_the_task() {
    for lost in 0..2 {
        let world = &mut cluster(&[4, 4]);
        let wide = submit(world, 1, Some(8), s(1_000));
        world.run_for(s(5));
        world.crash_worker(world.tokens()[lost], true);
        world.run_for(s(10));
        let attempt = world.disk.attempts_of(wide, 0).next().unwrap();
        assert_eq!((attempt.state, &attempt.outcome), (State::Waiting, &Some(Outcome::Lost)));
        world.add_worker(4, 0, LEASE);
        world.run_to_the_end();
        assert_eq!(splits(world, wide), [[4, 4], [4, 4]]);
    }
}

#[test]
fn an_ensemble_keeps_its_nodes_busy() {
    let world = &mut cluster(&[4; 8]);
    submit(world, 400, Some(8), s(1));
    assert!(world.run_until(s(100) + ms(3_000), |world| world.disk.unfinished().is_empty()));
}
