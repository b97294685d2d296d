//! How much a queue asks for, and when.

use std::time::Duration;

use berth_core::alloc::{Activity, Ending, Misfit, Spec};
use berth_core::job::{Limits, Plan};
use berth_core::time::Timing;

use super::site::{Site, spec};
use super::storm::{cores, requesting};
use crate::world::{job, s, step};

pub const TEN_MINUTES: Duration = Duration::from_secs(600);

fn timed(count: u64, seconds: u64) -> Plan {
    Plan { timing: requesting(seconds), ..Plan::new(0..count) }
}

pub fn sizes(site: &Site) -> Vec<u32> {
    site.batch.jobs.iter().map(|job| job.submission.nodes).collect()
}

/// One whose first queue knows its nodes, and whose batch system has no job open.
pub fn after_a_probe(spec: Spec) -> Site {
    let mut site = Site::with(spec);
    site.submit(Plan::new(0..1), s(1));
    site.run_for(s(60));
    assert_eq!((sizes(&site).len(), site.queue(1).open().count()), (1, 0));
    site
}

#[test]
fn a_task_longer_than_the_lifetime_causes_no_allocation() {
    let mut site = Site::with(spec(4, s(1_800)));
    site.submit(timed(100, 3_600), s(3_600));
    site.run_for(s(7_200));
    assert_eq!(site.batch.attempts, 0);
    assert_eq!(site.queue(1).activity, Activity::NothingFits(Misfit::TooLong(s(3_600), false)));
}

#[test]
fn a_task_that_turns_out_too_long_costs_one_allocation() {
    let mut site = Site::with(spec(4, TEN_MINUTES));
    site.submit(Plan::new(0..1), s(3_600));
    site.run_for(s(3_600));
    assert_eq!(sizes(&site), [1]);
    assert!(matches!(site.queue(1).activity, Activity::NothingFits(Misfit::CutOff(_))));
}

#[test]
fn an_array_that_turns_out_too_long_is_not_tried_task_by_task() {
    for timing in [Timing::default(), requesting(500)] {
        let mut site = Site::with(Spec { max_nodes: 2, ..spec(4, TEN_MINUTES) });
        site.submit(Plan { timing, ..Plan::new(0..1_000) }, s(3_600));
        site.run_for(s(7_200));
        let started = site.batch.jobs.iter().filter(|job| job.started.is_some()).count();
        assert!(started <= 4 && site.batch.open().count() == 0, "{started} allocations");
        assert!(matches!(site.queue(1).activity, Activity::NothingFits(Misfit::CutOff(_))));
    }
}

#[test]
fn a_task_that_fits_only_without_the_start_up_costs_one_allocation() {
    let mut site = Site::with(spec(4, TEN_MINUTES));
    site.batch.startup = s(50);
    site.submit(timed(1, 560), s(560));
    site.run_for(s(3_600));
    assert_eq!(sizes(&site), [1]);
}

#[test]
fn tasks_that_are_not_ready_cause_no_allocation() {
    let mut site = Site::with(spec(1, TEN_MINUTES));
    let later = Plan { needs: vec![0], ..Plan::new(1..100) };
    site.world.submit(job(), vec![step(Plan::new(0..1), s(300), 0), step(later, s(300), 0)]);
    site.run_for(s(290));
    assert_eq!(sizes(&site), [1]);
}

#[test]
fn one_probe_goes_first_and_a_task_too_large_for_it_gets_no_more() {
    let mut site = Site::with(spec(4, TEN_MINUTES));
    site.batch.wait_s = 100..=100;
    site.submit(Plan { requests: cores(5), ..Plan::new(0..1_000) }, s(1));
    site.run_for(s(3_600));
    assert_eq!((sizes(&site), &site.queue(1).failure), (vec![1], &None));
    assert_eq!(site.queue(1).activity, Activity::NothingFits(Misfit::TooLarge("5 cores".into(), "4".into())));
}

#[test]
fn it_asks_for_what_the_durations_call_for() {
    // Five waves of four fit into an allocation, or two into --max-wait.
    for (count, max_wait, allocations) in [(20, 600, 1), (21, 600, 2), (60, 600, 3), (20, 150, 3)] {
        let mut site = Site::with(Spec { max_wait: s(max_wait), ..spec(4, TEN_MINUTES) });
        site.submit(timed(count, 100), s(100));
        site.finish_within(s(550));
        assert_eq!(sizes(&site).len(), allocations, "{count} tasks");
    }
}

#[test]
fn learned_durations_cancel_what_they_show_to_be_too_much() {
    let mut site = Site::with(spec(4, TEN_MINUTES));
    site.submit(Plan::new(0..100), s(10));
    assert!(site.run_until(s(10), |site| site.batch.jobs.len() == 1));
    site.batch.wait_s = 100..=100;
    site.finish_within(s(300));
    let ends: Vec<_> =
        site.batch.jobs.iter().map(|job| (job.started.is_some(), job.ended.map(|(_, how)| how))).collect();
    assert_eq!(ends, [(true, None), (false, Some(Ending::Cancelled)), (false, Some(Ending::Cancelled))]);
}

#[test]
fn workers_started_by_hand_and_max_running_count() {
    let mut site = Site::with(spec(4, TEN_MINUTES));
    site.world.add_worker(4, 0, s(900));
    site.run_for(s(1));
    site.submit(timed(12, 100), s(100));
    site.finish_within(s(310));
    assert!(sizes(&site).is_empty());

    site.submit(
        Plan { limits: Limits { max_running: Some(10), max_fails: None }, ..Plan::new(0..1_000) },
        s(100),
    );
    site.run_for(s(450));
    assert_eq!(sizes(&site), [1, 1]);
}

#[test]
fn a_successor_is_in_line_before_the_deadline_and_only_if_work_remains() {
    let throttled = Limits { max_running: Some(4), max_fails: None };
    for (max_nodes, limits, count, jobs) in
        [(1, Limits::default(), 80, 2), (8, throttled, 80, 2), (1, Limits::default(), 44, 1)]
    {
        let mut site = Site::with(Spec { max_nodes, ..spec(4, TEN_MINUTES) });
        site.batch.wait_s = 100..=100;
        site.submit(Plan { limits, ..timed(count, 50) }, s(50));
        site.run_for(s(550));
        assert_eq!(sizes(&site).len(), 1);
        site.run_for(s(60));
        assert!(site.batch.jobs[0].is_running());
        assert_eq!(sizes(&site).len(), jobs, "--max-nodes {max_nodes}, {count} tasks");
    }
}

#[test]
fn a_task_that_checkpoints_gets_a_successor_while_it_runs() {
    let mut site = Site::with(spec(4, TEN_MINUTES));
    site.batch.wait_s = 100..=100;
    let timing = Timing { warning: Some((10, s(10))), ..Timing::default() };
    site.submit(Plan { timing, ..Plan::new(0..1) }, s(5_000));
    site.run_for(s(550));
    assert_eq!(sizes(&site).len(), 1);
    site.run_for(s(60));
    assert_eq!(sizes(&site).len(), 2);
}

#[test]
fn the_last_of_a_budget_buys_a_shorter_allocation() {
    let mut site = Site::with(Spec { budget: Some(s(1_500)), ..spec(1, TEN_MINUTES) });
    site.submit(timed(100, 50), s(50));
    site.run_for(s(3_600));
    let lifetimes: Vec<_> = site.batch.jobs.iter().map(|job| job.submission.lifetime.as_secs()).collect();
    assert_eq!((lifetimes, &site.queue(1).activity), (vec![600, 600, 360], &Activity::Budget));
}

#[test]
fn failures_back_off_to_a_bounded_rate_and_record_and_the_pause_lifts_by_itself() {
    let mut site = Site::with(Spec { poll: s(30), ..spec(4, TEN_MINUTES) });
    site.batch.broken_scripts = 1.0;
    site.submit(Plan::new(0..100), s(1));
    site.run_for(s(24 * 3_600));
    assert!((24..=31).contains(&site.batch.attempts), "{} in a day", site.batch.attempts);
    assert!(site.queue(1).allocations.len() <= 21);
    site.batch.broken_scripts = 0.0;
    site.finish_within(s(3_700));
    assert_eq!(site.queue(1).failure, None);
}

#[test]
fn the_end_of_a_working_allocation_ends_the_back_off() {
    let mut site = Site::with(Spec { poll: s(30), ..spec(1, s(7_200)) });
    site.batch.most_jobs = 1;
    site.submit(timed(14, 1_000), s(1_000));
    site.finish_within(s(14_200));
    assert!(site.batch.attempts > 8);
}

#[test]
fn an_allocation_whose_workers_never_come_is_cancelled() {
    let mut site = Site::with(spec(4, TEN_MINUTES));
    site.batch.startup = s(500);
    site.submit(Plan::new(0..1), s(1));
    site.run_for(s(80));
    assert_eq!(site.batch.jobs[0].ended.unwrap().1, Ending::Cancelled);
    assert!(site.queue(1).failure.as_ref().unwrap().what.contains("--start-timeout"));
}

#[test]
fn a_controller_error_ends_nothing_and_a_vanished_job_frees_its_tasks_at_once() {
    let mut site = Site::with(Spec { max_nodes: 1, ..spec(4, TEN_MINUTES) });
    site.submit(Plan::new(0..4), s(100));
    site.run_for(s(20));
    (site.batch.errors, site.batch.memory) = (1.0, Duration::ZERO);
    let token = site.world.tokens()[0];
    site.world.drop_connection(token);
    site.world.crash_worker(token, false);
    site.run_for(s(200));
    assert_eq!((site.queue(1).open().count(), site.batch.attempts), (1, 1));
    assert!(site.batch.listings <= 13, "{}", site.batch.listings);
    site.batch.errors = 0.0;
    // The worker's lease has ten minutes left.
    site.finish_within(s(150));
}

#[test]
fn preemption_is_no_failure() {
    let mut site = Site::with(Spec { max_nodes: 1, ..spec(4, TEN_MINUTES) });
    site.batch.startup = s(5);
    site.submit(Plan { max_requeues: 99, ..Plan::new(0..4) }, s(100));
    for id in 0..20 {
        assert!(site.run_until(s(15), |site| site.batch.jobs.get(id).is_some_and(|job| job.is_running())));
        site.run_for(s(id as u64 % 2 * 10));
        site.batch.end(id, Ending::Preempted, &mut site.world);
        assert_eq!(site.queue(1).failure, None);
    }
    site.finish_within(s(150));
}

#[test]
fn one_query_serves_all_allocations_and_none_is_made_without_any() {
    let mut site = Site::with(spec(1, TEN_MINUTES));
    site.add(spec(1, TEN_MINUTES));
    site.run_for(s(100));
    assert_eq!(site.batch.listings, 0);
    site.submit(Plan::new(0..100), s(500));
    site.run_for(s(100));
    assert_eq!(sizes(&site).len(), 16);
    assert!(site.batch.listings <= 20);
}

#[test]
fn a_second_queue_asks_only_once_the_first_is_stuck() {
    let mut site = after_a_probe(spec(4, TEN_MINUTES));
    site.add(spec(4, TEN_MINUTES));
    site.batch.wait_s = 9_000..=9_000;
    site.submit(Plan::new(0..4), s(10));
    site.run_for(s(90));
    assert_eq!(site.queue(2).last_number, 0);
    site.batch.wait_s = 0..=0;
    site.finish_within(s(40));
    assert!(site.run_until(s(40), |site| site.batch.open().count() == 0));
}
