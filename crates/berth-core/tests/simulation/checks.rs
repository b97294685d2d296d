//! The invariants, judged from what really happened and what is on disk, never from what the
//! state machines believe.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use berth_core::job::{Launcher, Stage};
use berth_core::protocol::{Throttle, ToWorker};
use berth_core::server::{AttemptRecord, Commit};
use berth_core::worker::{Launch, Ranks};
use berth_core::*;
use berth_topo::{Amount, Want};

use crate::disk::Disk;
use crate::promises::Promises;
use crate::world::words;
use crate::{audit, processes, stages};

pub struct Run {
    pub node: u64,
    pub attempt: u32,
    pub stage: Stage,
    pub end: Option<(Instant, Outcome)>,
}

impl Run {
    pub fn has_succeeded(&self) -> bool {
        matches!(self.end, Some((_, Outcome::Exited(0))))
    }
}

/// A task's processes on one node.
struct Presence {
    /// Its gang's, if it has ranks.
    key: Option<u64>,
    /// The `--max-running` that it was lent under.
    throttle: Option<(Throttle, u64)>,
    is_paused: bool,
}

#[derive(Default)]
pub struct Checker {
    /// Every process that there ever was, by job and index.
    pub runs: BTreeMap<(JobId, u64), Vec<Run>>,
    /// By job, index and node.
    running: BTreeMap<(JobId, u64, u64), Presence>,
    pub promises: Promises,
    /// The parts in use of each node's cores and GPUs.
    load: BTreeMap<(u64, String), u64>,
    lost_nodes: BTreeSet<u64>,
    pub launchers: BTreeMap<AttemptId, processes::Launcher>,
    /// From when on results must reach the disk quickly.
    pub calm_since: Option<Instant>,
}

fn units(launch: &Launch) -> Vec<(String, u64)> {
    let parts = match launch.batch.step.plan.requests[0].cores {
        Want::Exactly(cores) if cores < Amount::ONE => cores.0,
        _ => Amount::PARTS,
    };
    let ranks =
        launch.ranks.as_ref().map_or(std::slice::from_ref(&launch.placement), |ranks| &ranks.placements);
    let cores = ranks.iter().flat_map(|rank| &rank.cores).map(|cpus| (cpus.to_string(), parts));
    cores
        .chain(ranks.iter().flat_map(|rank| &rank.gpus).map(|gpu| (format!("gpu {gpu}"), Amount::PARTS)))
        .collect()
}

/// All ranks have a place on disk before any starts, in one allocation, and these get theirs.
fn check_layout(disk: &Disk, id: AttemptId, Ranks { seat, placements, layout, .. }: &Ranks) {
    let recorded = disk.attempts[&id].layout.as_ref().unwrap();
    let places: Vec<_> = recorded.ranks().map(|(_, place)| place.clone()).collect();
    assert_eq!(places.len() as u32, layout.rank_count());
    assert_eq!(places[seat.first_rank as usize..][..seat.ranks as usize], placements[..]);
    let allocations = recorded.members.iter().map(|member| &disk.workers[&member.worker].profile.allocation);
    assert_eq!(allocations.collect::<BTreeSet<_>>().len(), 1);
}

/// What a task needs has succeeded on disk, or is a step that has just done so here. What it tolerates has ended.
fn check_order(disk: &Disk, launch: &Launch, has_just_succeeded: impl Fn(u64) -> bool) {
    let AttemptId { job, index, .. } = launch.invocation().id;
    let (stored, plan) = (&disk.jobs[&job], &launch.batch.step.plan);
    let jobs = stored
        .job
        .after
        .iter()
        .map(|earlier| (*earlier, disk.jobs[earlier].state(), stored.job.tolerates.contains(earlier)));
    let is_link = |need: u32| {
        launch.batch.loan.is_ahead
            && stored.steps[need as usize].0.plan.indexes.clone().all(&has_just_succeeded)
    };
    let steps = plan
        .needs
        .iter()
        .filter(|need| !is_link(**need))
        .map(|need| (job, stored.counts_of(*need).state(), plan.tolerates.contains(need)));
    for (earlier, state, is_tolerated) in jobs.chain(steps) {
        // A retry may come when the task is on its way already.
        let has_ended = state.is_final() || disk.revived.contains(&earlier);
        assert!(
            state == State::Succeeded || (is_tolerated && has_ended),
            "job {job} starts before what it needs"
        );
    }
    for follow in &plan.follows {
        let state = disk.state_of(follow.job.unwrap_or(job), follow.leaders(index..index + 1).start);
        assert!(
            state.is_none_or(|state| state == State::Succeeded),
            "task {job}.{index} starts before its leader has succeeded"
        );
    }
}

fn throttle_of(disk: &Disk, launch: &Launch) -> Option<(Throttle, u64)> {
    let (StepId { job, position }, amendment) = (launch.batch.loan.step, launch.batch.loan.tries.amendment);
    let stored = &disk.jobs[&job];
    let amended =
        stored.standing.amendments.get(amendment).and_then(|amendment| amendment.limits.max_running);
    let step = Some(stored.head_of(position));
    let own = launch.batch.step.plan.limits.max_running.map(|limit| (Throttle { job, step }, limit));
    own.or(amended.or(stored.job.limits.max_running).map(|limit| (Throttle { job, step: None }, limit)))
}

impl Checker {
    /// Where these tasks of a job run. A paused one on a worker that has been given up must never go on, so it does not count.
    fn presences(
        &self,
        disk: &Disk,
        job: JobId,
        indexes: Range<u64>,
    ) -> impl Iterator<Item = (u64, &Presence)> {
        let all = self.running.range((job, indexes.start, 0)..(job, indexes.end, 0));
        all.filter(|((.., node), presence)| !(presence.is_paused && disk.has_given_up(*node)))
            .map(|((_, index, _), presence)| (*index, presence))
    }

    pub fn paused(&mut self, disk: &Disk, node: u64, launch: &Launch, is_paused: bool) {
        let AttemptId { job, index, .. } = launch.invocation().id;
        assert!(is_paused || !disk.has_given_up(node), "task {job}.{index} goes on without a lease");
        self.running.get_mut(&(job, index, node)).unwrap().is_paused = is_paused;
    }

    pub fn launched(&mut self, disk: &Disk, node: u64, launch: &Launch) {
        let AttemptId { job, index, attempt } = launch.invocation().id;
        let (key, throttle) = (launch.batch.loan.seat.map(|seat| seat.key), throttle_of(disk, launch));
        let is_alone =
            self.presences(disk, job, index..index + 1).all(|(_, other)| key.is_some() && key == other.key);
        let earlier = self.running.insert((job, index, node), Presence { key, throttle, is_paused: false });
        assert!(is_alone && earlier.is_none(), "task {job}.{index} runs in two places");
        launch.ranks.iter().for_each(|ranks| check_layout(disk, launch.invocation().id, ranks));
        assert!(
            disk.state_of(job, index).is_some_and(|state| !state.is_final()),
            "task {job}.{index} runs after its end"
        );
        let runs = self.runs.entry((job, index)).or_default();
        stages::check_launch(disk, node, launch, runs);
        runs.push(Run { node, attempt, stage: launch.stage, end: None });
        for (unit, parts) in units(launch) {
            let load = self.load.entry((node, unit)).or_default();
            *load += parts;
            assert!(*load <= Amount::PARTS, "node {node} is overbooked");
        }
        check_order(disk, launch, |index| {
            let last = self.runs.get(&(job, index)).and_then(|runs| runs.last());
            last.is_some_and(|run| run.node == node && run.has_succeeded())
        });
        self.promises.check_launch(launch);
        if let Some((_, limit)) = throttle {
            let under_it =
                self.presences(disk, job, 0..u64::MAX).filter(|(_, other)| other.throttle == throttle);
            let running = BTreeSet::from_iter(under_it.map(|(index, _)| index)).len() as u64;
            assert!(running <= limit, "job {job} runs {running} tasks at once");
        }
    }

    pub fn ended(&mut self, node: u64, launch: &Launch, outcome: Option<&Outcome>, now: Instant) {
        let AttemptId { job, index, .. } = launch.invocation().id;
        self.running.remove(&(job, index, node)).unwrap();
        self.runs.get_mut(&(job, index)).unwrap().iter_mut().rfind(|run| run.node == node).unwrap().end =
            outcome.map(|outcome| (now, outcome.clone()));
        units(launch)
            .into_iter()
            .for_each(|(unit, parts)| *self.load.get_mut(&(node, unit)).unwrap() -= parts);
    }

    pub fn worker_lost(&mut self, node: u64) {
        self.lost_nodes.insert(node);
        self.launchers.values_mut().for_each(|launcher| _ = launcher.living_ranks.remove(&node));
    }

    /// A worker hears only of what is on disk.
    pub fn told(&self, disk: &Disk, node: u64, message: &ToWorker) {
        let record = || {
            let worker = disk.workers.iter().rfind(|(_, record)| record.profile.token == node);
            disk.marks[worker.expect("the worker is not on disk").0]
        };
        match message {
            ToWorker::Welcome(_) => _ = record(),
            ToWorker::Ack(report) => {
                assert!(*report <= record().last_report, "an acknowledged report is not on disk")
            }
            ToWorker::Lend(lend) => assert!(lend.loan.id <= record().last_loan, "a loan is not on disk"),
            _ => {}
        }
    }

    /// A recorded outcome is that of a real process on that worker, with all of its output, once.
    pub fn committed(&mut self, disk: &Disk, commit: &Commit, now: Instant) {
        self.promises.commit_written(disk);
        // Large jobs are counted only at the end.
        let small = commit.jobs.iter().filter(|(job, _)| disk.jobs[job].task_count() <= 30);
        small.for_each(|(job, _)| audit::check_counts(disk, *job));
        for record in commit.attempts.iter().filter(|record| record.usage.is_some()) {
            if record.layout.is_some() {
                self.check_gang(disk, record);
                continue;
            } else if record.start.is_none() && matches!(record.outcome, Some(Outcome::CouldNotStart(_))) {
                // A gang that could not be seated.
                continue;
            }
            let (id, node) = (record.id, disk.workers[&record.worker].profile.token);
            let runs = self.runs[&(id.job, id.index)].iter();
            let runs = Vec::from_iter(runs.filter(|run| (run.node, run.attempt) == (node, id.attempt)));
            let last = runs.last().expect("the recorded attempt never started");
            let (ended, outcome) = last.end.clone().expect("the recorded attempt never ended");
            let is_cut_short = outcome == Outcome::Exited(0) && !stages::is_last(disk, id, last.stage);
            let was_warned =
                disk.jobs[&id.job].steps.iter().any(|(step, _)| step.plan.timing.warning.is_some());
            assert!(
                (record.outcome == Some(outcome)) != is_cut_short
                    || (was_warned && record.outcome == Some(Outcome::CutOff)),
                "{record:?}"
            );
            assert_eq!(disk.output[&id], words(id).repeat(2 * runs.len()));
            if self.calm_since.is_some_and(|since| since <= ended) {
                assert!(
                    now - ended <= Duration::from_millis(100),
                    "a result took {:?} to reach the disk",
                    now - ended
                );
            }
        }
    }

    /// It ends after its last rank, and succeeds only if its launcher has, or without one every node.
    fn check_gang(&self, disk: &Disk, record: &AttemptRecord) {
        let (id, layout) = (record.id, record.layout.as_ref().unwrap());
        assert!(
            self.presences(disk, id.job, id.index..id.index + 1).next().is_none(),
            "{record:?} has ended but still runs"
        );
        let mut failed_on = self.launchers.get(&id).into_iter().flat_map(|launcher| &launcher.failed_on);
        if failed_on.any(|node| !self.lost_nodes.contains(node)) {
            assert!(
                ![0, processes::LAUNCHER_FAILURE]
                    .map(|code| Some(Outcome::Exited(code)))
                    .contains(&record.outcome),
                "a rank's own exit code is lost: {record:?}"
            );
        }
        let deciding = if layout.lead.launcher == Launcher::None { layout.members.len() } else { 1 };
        for member in layout.members[..deciding].iter().filter(|_| record.state == State::Succeeded) {
            let node = disk.workers[&member.worker].profile.token;
            let run = self.runs[&(id.job, id.index)]
                .iter()
                .rfind(|run| (run.node, run.attempt) == (node, id.attempt));
            let run = run.unwrap();
            assert!(run.has_succeeded(), "{record:?}");
            assert!(
                member.worker != record.worker || stages::is_last(disk, id, run.stage),
                "a stage is left out: {record:?}"
            );
        }
    }

    /// Once every job has finished.
    pub fn audit(&self, disk: &Disk) {
        assert!(disk.loans.is_empty() && disk.gangs.is_empty() && self.running.is_empty());
        disk.jobs.keys().for_each(|job| audit::check_finished(disk, *job));
        for (&(job, index), runs) in &self.runs {
            for run in runs.iter().filter(|run| !self.lost_nodes.contains(&run.node)) {
                let record = disk.attempts.get(&AttemptId { job, index, attempt: run.attempt });
                assert!(
                    record.is_some_and(|record| record.usage.is_some()),
                    "task {job}.{index} ran on a healthy worker and was forgotten"
                );
            }
        }
    }
}
