//! What the scheduler promises, on the simulated clock and with no faults.

use std::time::Duration;

use berth_core::job::{Job, Limits, Plan};
use berth_core::{JobId, State};
use berth_topo::{Amount, Request, Want};

use crate::world::{World, job, ms, s, started, step};

const LEASE: Duration = Duration::from_secs(900);

fn cluster(cores: &[u64]) -> World {
    let mut world = World::new(1);
    cores.iter().for_each(|cores| _ = world.add_worker(*cores, 0, LEASE));
    world.run_for(s(1));
    world
}

fn request(cores: u64, gpus: u64) -> Request {
    Request {
        cores: Want::Exactly(Amount::units(cores)),
        gpus: Want::Exactly(Amount::units(gpus)),
        ..Request::default()
    }
}

fn submit(world: &mut World, count: u64, cores: u64, priority: i32, time: Duration) -> JobId {
    world.submit(
        job(),
        vec![step(Plan { requests: vec![request(cores, 0)], priority, ..Plan::new(0..count) }, time, 0)],
    )
}

fn time_to_finish(world: &mut World) -> Duration {
    let start = world.now;
    world.run_to_the_end();
    world.now - start
}

#[test]
fn unlike_workers_are_kept_busy_to_the_end() {
    let world = &mut cluster(&[1, 2, 5, 8]);
    submit(world, 16_000, 1, 0, ms(20));
    assert!(time_to_finish(world) < s(20).mul_f64(1.02));
}

#[test]
fn a_late_worker_takes_tasks_from_the_queues_of_others() {
    let world = &mut cluster(&[2]);
    let job = submit(world, 8, 1, 0, s(100));
    world.run_for(s(5));
    world.add_worker(6, 0, LEASE);
    assert!(world.run_until(ms(100), |world| started(world, job) == 8));
}

#[test]
fn a_late_worker_prefers_queued_urgent_tasks_to_ready_idle_ones() {
    let world = &mut cluster(&[2]);
    let urgent = submit(world, 6, 1, 1, s(100));
    let idle = submit(world, 100, 1, 0, s(100));
    world.run_for(s(5));
    world.add_worker(4, 0, LEASE);
    world.run_for(s(5));
    assert_eq!((started(world, urgent), started(world, idle)), (6, 0));
}

#[test]
fn an_urgent_task_goes_where_cores_come_free() {
    let world = &mut cluster(&[1, 1, 1]);
    submit(world, 2, 1, 0, s(1_000));
    submit(world, 1_000, 1, 0, s(2));
    world.run_for(s(9));
    let urgent = submit(world, 3, 1, 1, ms(10));
    assert!(world.run_until(s(12), |world| started(world, urgent) == 3));
}

#[test]
fn narrow_tasks_do_not_starve_a_wide_one() {
    for priority in [0, 1] {
        let world = &mut cluster(&[4, 4]);
        submit(world, 1_000_000, 1, 0, s(1));
        world.run_for(s(5));
        let wide = submit(world, 1, 4, priority, s(1));
        assert!(world.run_until(s(2), |world| started(world, wide) == 1), "priority {priority}");
    }
}

#[test]
fn narrow_tasks_fill_what_wide_ones_leave() {
    let world = &mut cluster(&[8]);
    submit(world, 20, 3, 1, s(10));
    let narrow = submit(world, 1_000, 1, 0, s(1));
    world.run_for(s(50));
    assert!((90..=110).contains(&started(world, narrow)), "{}", started(world, narrow));
}

#[test]
fn a_task_that_fits_nowhere_holds_up_no_other() {
    let world = &mut cluster(&[2]);
    submit(world, 1, 64, 9, s(1));
    let narrow = submit(world, 10, 1, 0, s(1));
    assert!(world.run_until(s(7), |world| world.disk.jobs[&narrow].counts.all_succeeded()));
    let complaint = world.server.as_ref().unwrap().too_large(&[request(64, 0)], None);
    assert_eq!(complaint.as_deref(), Some("64 cores, but the largest worker has 2 (n1)"));
}

#[test]
fn alternatives_use_the_gpu_and_the_cores_beside_it() {
    let world = &mut cluster(&[]);
    world.add_worker(6, 1, LEASE);
    let job = world.submit(
        job(),
        vec![step(Plan { requests: vec![request(1, 1), request(4, 0)], ..Plan::new(0..9) }, s(10), 0)],
    );
    world.run_for(s(1));
    let got = |index| {
        world.disk.attempts_of(job, index).next().map(|record| record.start.as_ref().unwrap().request)
    };
    assert_eq!([0, 1, 2].map(got), [Some(0), Some(1), None]);
}

#[test]
fn max_running_is_used_in_full_across_workers() {
    let world = &mut cluster(&[2, 2, 2]);
    let limits = Limits { max_running: Some(5), max_fails: None };
    world.submit(Job { limits, ..job() }, vec![step(Plan::new(0..1_000), ms(100), 0)]);
    assert!(time_to_finish(world) < s(20).mul_f64(1.05));
}

#[test]
fn max_fails_stops_a_worker_without_a_round_trip() {
    let world = &mut cluster(&[1]);
    world.latency_ms = 100;
    let limits = Limits { max_running: None, max_fails: Some(2) };
    let job = world.submit(Job { limits, ..job() }, vec![step(Plan::new(0..1_000), ms(300), 100)]);
    world.run_to_the_end();
    assert_eq!(
        (world.disk.jobs[&job].counts[State::Failed], world.disk.jobs[&job].counts[State::Cancelled]),
        (3, 997)
    );
}

#[test]
fn workers_stay_busy_while_the_server_restarts() {
    let world = &mut cluster(&[4]);
    submit(world, 400, 1, 0, s(1));
    world.run_for(s(20));
    world.crash_server();
    world.run_for(s(10));
    world.restart_server();
    assert!(time_to_finish(world) < s(72));
}

#[test]
fn a_huge_array_stays_a_range() {
    let world = &mut cluster(&[4]);
    let job = submit(world, 1_000_000_000_000, 1, 0, ms(10));
    world.run_for(s(10));
    assert_eq!(world.disk.jobs[&job].steps[0].1.unlent.iter().flat_map(|(_, set)| set.ranges()).count(), 1);
    assert!(world.disk.loans.len() < 10);
}

#[test]
fn an_urgent_wide_task_finds_the_worker_that_can_drain() {
    for seed in 0..8 {
        let world = &mut cluster(&[2, 2]);
        world.random.seed(seed);
        submit(world, 1, 1, 0, s(1_000));
        submit(world, 10_000, 1, 0, s(2));
        world.run_for(s(9));
        let wide = submit(world, 1, 2, 1, s(1));
        assert!(world.run_until(s(30), |world| started(world, wide) == 1), "seed {seed}");
    }
}

#[test]
fn a_busy_worker_does_not_sit_on_a_max_running() {
    let world = &mut cluster(&[1]);
    submit(world, 1, 1, 0, s(1_000));
    world.run_for(s(1));
    let limits = Limits { max_running: Some(1), max_fails: None };
    let job =
        world.submit(Job { limits, ..job() }, vec![step(Plan { priority: 1, ..Plan::new(0..3) }, ms(10), 0)]);
    world.run_for(s(1));
    world.add_worker(4, 0, LEASE);
    assert!(world.run_until(s(3), |world| started(world, job) == 3));
}

fn submit_timed(world: &mut World, count: u64, cores: u64, stated: Duration, real: Duration) -> JobId {
    let timing = berth_core::time::Timing { request: Some(stated), ..Default::default() };
    world.submit(
        job(),
        vec![step(Plan { requests: vec![request(cores, 0)], timing, ..Plan::new(0..count) }, real, 0)],
    )
}

#[test]
fn brief_tasks_fill_in_while_a_wide_one_waits_and_long_ones_do_not_delay_it() {
    let world = &mut cluster(&[8]);
    world.spread = 0.0;
    submit_timed(world, 1, 1, s(100), s(100));
    world.run_for(s(1));
    let wide = submit_timed(world, 1, 8, s(10), s(10));
    world.run_for(s(1));
    let (long, brief) =
        (submit_timed(world, 20, 1, s(500), s(500)), submit_timed(world, 1_000, 1, s(10), s(10)));
    assert!(world.run_until(s(100), |world| started(world, wide) == 1));
    assert_eq!(started(world, long), 0);
    assert!(started(world, brief) >= 7 * 8, "{}", started(world, brief));
}

#[test]
fn tasks_that_outlast_their_word_delay_a_wide_one_only_once() {
    let world = &mut cluster(&[8]);
    submit_timed(world, 1, 1, s(20), s(20));
    world.run_for(s(1));
    let wide = submit_timed(world, 1, 8, s(10), s(10));
    world.run_for(s(1));
    let liars = submit_timed(world, 1_000, 1, s(1), s(60));
    assert!(world.run_until(s(100), |world| started(world, wide) == 1));
    assert!(started(world, liars) >= 7);
}

#[test]
fn a_job_of_whole_workers_gets_a_tenth_of_them_before_its_turn() {
    let world = &mut cluster(&[4; 20]);
    submit(world, 1_000_000, 1, 0, s(5));
    world.run_for(s(1));
    let wide = submit(world, 1_000, 4, 0, s(5));
    world.run_for(s(120));
    assert_eq!(world.disk.jobs[&wide].counts[State::Running], 2);
    assert!(started(world, wide) > 35, "{}", started(world, wide));
}
