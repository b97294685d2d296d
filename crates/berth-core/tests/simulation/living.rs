//! What sweeps and changes to living jobs promise, on the simulated clock and with no faults.

use std::time::Duration;

use berth_core::job::{Addition, Amendment, Follow, Job, Limits, Plan, Step};
use berth_core::protocol::Leave;
use berth_core::server::{Change, Past, Reopening, Verdict};
use berth_core::{IndexSet, JobId, State};
use berth_topo::{Request, Want};

use crate::world::{World, job, ms, s, started, step};

fn cluster(cores: u64) -> World {
    let mut world = World::new(1);
    world.add_worker(cores, 0, s(10));
    world.run_for(s(1));
    world
}

fn follower(indexes: std::ops::Range<u64>, leaders: JobId, time: Duration) -> Step {
    let follows = vec![Follow { job: Some(leaders), shift: 0 }];
    step(Plan { follows, ..Plan::new(indexes) }, time, 0)
}

#[test]
fn many_different_requests_keep_a_worker_as_busy_as_equal_ones() {
    const EACH: u64 = 20;
    let time_with = |different: u64| {
        let world = &mut cluster(4);
        let part = |number: u64| {
            let request =
                Request { memory_bytes: Want::Exactly(1 + number % different), ..Request::default() };
            step(Plan { requests: vec![request], ..Plan::new(number * EACH..(number + 1) * EACH) }, ms(1), 0)
        };
        let start = world.now;
        world.submit(job(), (0..500).map(part).collect());
        world.run_to_the_end();
        world.now - start
    };
    let (equal, different) = (time_with(1), time_with(500));
    assert!(different < equal.mul_f64(1.1), "{different:?} against {equal:?}");
}

#[test]
fn the_followers_of_a_huge_array_stay_a_few_ranges() {
    let world = &mut cluster(4);
    let leaders = world.submit(job(), vec![step(Plan::new(0..10_000_000), ms(100), 5)]);
    let followers = world.submit(job(), vec![follower(0..10_000_000, leaders, ms(100))]);
    for _ in 0..60 {
        world.run_for(s(1));
        let progress = &world.disk.jobs[&followers].steps[0].1;
        assert!(progress.at_rest().flat_map(|(_, set)| set.ranges()).count() <= 10);
    }
    // Each pipeline is seen through, and does not wait for the other leaders.
    assert!(started(world, followers) > started(world, leaders) * 9 / 10);
}

#[test]
fn a_hold_outlasts_being_skipped_and_the_retry_of_the_cause() {
    let world = &mut cluster(2);
    let leader = world.submit(job(), vec![step(Plan::new(0..1), s(1), 0)]);
    let held = world.submit(job(), vec![follower(0..1, leader, s(1))]);
    world.change(held, Change::Hold(Some((0..1).into())));
    world.settle();
    world.change(leader, Change::Cancel((0..1).into()));
    world.run_for(s(10));
    assert_eq!(world.disk.state_of(held, 0), Some(State::Skipped));
    world.retry(leader, &(0..1).into(), &Amendment::default());
    world.run_for(s(10));
    assert_eq!(world.disk.state_of(held, 0), Some(State::Waiting));
}

#[test]
fn limits_that_come_with_a_retry_are_those_of_the_whole_job() {
    let world = &mut cluster(4);
    let limits = |most| Limits { max_running: None, max_fails: Some(most) };
    let id = world.submit(Job { limits: limits(0), ..job() }, vec![step(Plan::new(0..20), s(1), 100)]);
    world.run_to_the_end();
    world.retry(id, &(0..20).into(), &Amendment { limits: limits(20), ..Amendment::default() });
    world.settle();
    world.run_to_the_end();
    assert_eq!(world.disk.jobs[&id].counts[State::Failed], 20);
}

#[test]
fn a_retry_reaches_skipped_tasks_next_to_a_step_that_is_being_cancelled() {
    let world = &mut cluster(4);
    let leaders = world.submit(job(), vec![step(Plan::new(0..4), ms(10), 0)]);
    world.change(leaders, Change::Cancel((2..4).into()));
    let mut doomed = follower(0..3, leaders, s(1));
    doomed.plan.limits.max_fails = Some(0);
    let doomed = Step { program: step(Plan::new(0..1), s(1), 100).program, ..doomed };
    let id = world.submit(job(), vec![doomed, follower(3..4, leaders, s(1))]);
    assert!(world.run_until(s(5), |world| world.disk.jobs[&id].steps[0].1.closed.is_some()));
    assert_eq!(world.disk.jobs[&id].counts[State::Running], 1);
    world.retry(leaders, &(0..4).into(), &Amendment::default());
    world.settle();
    world.run_to_the_end();
    assert_eq!(world.disk.state_of(id, 3), Some(State::Succeeded));
}

#[test]
fn a_pause_outlasts_leases_and_time_limits() {
    for is_draining in [false, true] {
        let world = &mut cluster(1);
        let mut plan = Plan::new(0..1);
        plan.timing.limit = Some(s(8));
        let (id, token) = (world.submit(job(), vec![step(plan, s(5), 0)]), world.tokens()[0]);
        world.run_for(s(1));
        is_draining.then(|| world.signal_worker(token, Leave::Drain));
        world.pause(true);
        world.run_for(s(1));
        world.cut(token, s(100));
        world.run_for(s(100));
        assert_eq!(world.disk.state_of(id, 0), Some(State::Running));
        world.pause(false);
        world.run_for(s(10));
        assert_eq!(world.disk.state_of(id, 0), Some(State::Succeeded));
        assert_eq!(world.disk.attempts.len(), 1);
    }
}

#[test]
fn paused_tasks_that_may_run_elsewhere_never_go_on() {
    for leave in [Leave::Drain, Leave::Stop] {
        let world = &mut cluster(1);
        let (id, token) = (world.submit(job(), vec![step(Plan::new(0..1), s(60), 0)]), world.tokens()[0]);
        world.run_for(s(1));
        world.pause(true);
        world.run_for(s(1));
        world.cut(token, s(100));
        world.pause(false);
        world.add_worker(1, 0, s(10));
        world.run_for(s(20));
        assert_eq!(world.checker.runs[&(id, 0)].len(), 2);
        world.signal_worker(token, leave);
        world.run_for(s(100));
        world.run_to_the_end();
    }
}

#[test]
fn parts_of_a_workflow_cannot_be_added_to_an_open_job() {
    let add = |plan| Addition::new(JobId(1), None, None, (vec![step(plan, s(1), 0)], Vec::new(), false));
    assert!(add(Plan::new(0..1)).is_ok());
    assert!(add(Plan { head: Some(7), ..Plan::new(0..1) }).is_err());
    assert!(add(Plan { is_dropped: true, ..Plan::new(0..1) }).is_err());
}

#[test]
fn a_resume_leaves_out_what_has_succeeded_or_was_cancelled_by_itself() {
    let (plan, succeeded, cancelled) = (Plan::new(0..10), IndexSet::from(0..3), IndexSet::from(2..6));
    let mut reopening = Reopening::new(&plan, &succeeded, &cancelled);
    [3, 7].into_iter().for_each(|index| reopening.add(index, Past { attempts: 2, ..Past::default() }));
    let (progress, verdicts) = reopening.finish();
    assert_eq!(State::ALL.map(|state| progress.counts[state]), [4, 0, 3, 0, 3, 0]);
    let unlent = progress.unlent.iter().map(|(tries, set)| format!("{set} after {}", tries.attempts));
    assert_eq!(Vec::from_iter(unlent), ["7 after 2", "6,8-9 after 0"]);
    let verdict = |indexes, attempts| Verdict { indexes, state: State::Cancelled, attempts };
    assert_eq!(verdicts, [verdict(3..4, 2), verdict(4..6, 0)]);
}

fn links(times: impl IntoIterator<Item = Duration>) -> Vec<Step> {
    let link = |(index, time): (u64, Duration)| {
        let needs = Vec::from_iter((index as u32).checked_sub(1));
        step(Plan { needs, ..Plan::new(index..index + 1) }, time, 0)
    };
    (0..).zip(times).map(link).collect()
}

#[test]
fn a_chain_of_brief_tasks_pays_no_commit_for_each_link() {
    let world = &mut cluster(2);
    world.latency_ms = 20;
    let (job, before) = (world.submit(job(), links([ms(1); 1000])), world.now);
    world.run_to_the_end();
    assert_eq!(world.disk.jobs[&job].state(), State::Succeeded);
    // Link by link, the messages and commits would take 30 s.
    assert!(world.now - before < s(3), "{:?}", world.now - before);
}

#[test]
fn a_hold_stops_a_chain_that_was_lent_ahead() {
    let world = &mut cluster(2);
    let job = world.submit(job(), links([ms(100); 50]));
    world.run_for(s(1));
    world.change(job, Change::Hold(None));
    world.settle();
    let count = started(world, job);
    world.run_for(s(10));
    assert!(count < 50 && started(world, job) == count);
    world.change(job, Change::Release(None));
    world.run_to_the_end();
    assert_eq!((world.disk.jobs[&job].state(), started(world, job)), (State::Succeeded, 50));
}
