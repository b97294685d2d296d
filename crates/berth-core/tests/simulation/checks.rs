//! The invariants, judged from what really happened and what is on disk, never from what the
//! state machines believe.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use berth_core::job::Launcher;
use berth_core::protocol::ToWorker;
use berth_core::server::{AttemptRecord, Commit};
use berth_core::worker::{Launch, Ranks};
use berth_core::*;
use berth_topo::{Amount, Want};

use crate::disk::Disk;
use crate::processes;
use crate::world::words;

pub struct Run {
    pub node: u64,
    pub attempt: u32,
    pub end: Option<(Instant, Outcome)>,
}

#[derive(Default)]
pub struct Checker {
    /// Every process that there ever was, by job and index.
    pub runs: BTreeMap<(JobId, u64), Vec<Run>>,
    /// Each running task's step, its gang's key if it has ranks, and on how many nodes it is.
    running: BTreeMap<(JobId, u64), (u32, Option<u64>, u32)>,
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
fn check_layout(disk: &Disk, id: AttemptId, Ranks { seat, placements, layout }: &Ranks) {
    let recorded = disk.attempts[&id].layout.as_ref().unwrap();
    let places: Vec<_> = recorded.ranks().map(|(_, place)| place.clone()).collect();
    assert_eq!(places.len() as u32, layout.rank_count());
    assert_eq!(places[seat.first_rank as usize..][..seat.ranks as usize], placements[..]);
    let allocations = recorded.members.iter().map(|member| &disk.workers[&member.worker].profile.allocation);
    assert_eq!(allocations.collect::<BTreeSet<_>>().len(), 1);
}

impl Checker {
    pub fn launched(&mut self, disk: &Disk, node: u64, launch: &Launch) {
        let (AttemptId { job, index, attempt }, position) =
            (launch.invocation().id, launch.batch.loan.step.position);
        let key = launch.batch.loan.seat.map(|seat| seat.key);
        let (_, running_key, nodes) = self.running.entry((job, index)).or_insert((position, key, 0));
        *nodes += 1;
        assert!(
            *nodes == 1 || (key.is_some() && key == *running_key),
            "task {job}.{index} runs in two places"
        );
        launch.ranks.iter().for_each(|ranks| check_layout(disk, launch.invocation().id, ranks));
        assert!(
            disk.attempts_of(job, index).all(|record| !record.state.is_final()),
            "task {job}.{index} runs after its end"
        );
        self.runs.entry((job, index)).or_default().push(Run { node, attempt, end: None });
        for (unit, parts) in units(launch) {
            let load = self.load.entry((node, unit)).or_default();
            *load += parts;
            assert!(*load <= Amount::PARTS, "node {node} is overbooked");
        }
        self.check_order(disk, job, position);
        self.check_max_running(disk, job, position);
    }

    fn check_order(&self, disk: &Disk, job: JobId, position: u32) {
        let stored = &disk.jobs[&job];
        let jobs = stored.job.after.iter().map(|earlier| disk.jobs[earlier].counts);
        let steps = stored.steps[position as usize]
            .0
            .plan
            .needs
            .iter()
            .map(|need| stored.steps[*need as usize].1.counts);
        assert!(
            jobs.chain(steps).all(|counts| counts.all_succeeded()),
            "job {job} starts before what it needs"
        );
    }

    fn check_max_running(&self, disk: &Disk, job: JobId, position: u32) {
        let stored = &disk.jobs[&job];
        let own_limit = |position: u32| stored.steps[position as usize].0.plan.limits.max_running;
        let counts_too = |other: u32| {
            if own_limit(position).is_some() { other == position } else { own_limit(other).is_none() }
        };
        let running = self
            .running
            .range((job, 0)..(job, u64::MAX))
            .filter(|(_, (other, ..))| counts_too(*other))
            .count() as u64;
        let limit = own_limit(position).or(stored.job.limits.max_running);
        assert!(limit.is_none_or(|limit| running <= limit), "job {job} runs {running} tasks at once");
    }

    pub fn ended(&mut self, node: u64, launch: &Launch, outcome: Option<&Outcome>, now: Instant) {
        let AttemptId { job, index, .. } = launch.invocation().id;
        self.running.get_mut(&(job, index)).unwrap().2 -= 1;
        self.running.retain(|_, (.., nodes)| *nodes > 0);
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
    pub fn committed(&self, disk: &Disk, commit: &Commit, now: Instant) {
        for record in commit.attempts.iter().filter(|record| record.usage.is_some()) {
            if record.layout.is_some() {
                self.check_gang(disk, record);
                continue;
            } else if record.start.is_none() && matches!(record.outcome, Some(Outcome::CouldNotStart(_))) {
                // A gang that could not be seated.
                continue;
            }
            let (id, node) = (record.id, disk.workers[&record.worker].profile.token);
            let run = self.runs[&(id.job, id.index)]
                .iter()
                .rfind(|run| (run.node, run.attempt) == (node, id.attempt));
            let (ended, outcome) =
                run.and_then(|run| run.end.clone()).expect("the recorded attempt never ended");
            let was_warned =
                disk.jobs[&id.job].steps.iter().any(|(step, _)| step.plan.timing.warning.is_some());
            assert!(
                record.outcome == Some(outcome) || (was_warned && record.outcome == Some(Outcome::CutOff)),
                "{record:?}"
            );
            assert_eq!(disk.output[&id], words(id).repeat(2));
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
        assert!(!self.running.contains_key(&(id.job, id.index)), "{record:?} has ended but still runs");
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
            assert!(matches!(run.unwrap().end, Some((_, Outcome::Exited(0)))), "{record:?}");
        }
    }

    /// Once every job has finished.
    pub fn audit(&self, disk: &Disk) {
        assert!(disk.loans.is_empty() && disk.gangs.is_empty() && self.running.is_empty());
        for (&job, stored) in &disk.jobs {
            let mut counts = Counts::default();
            for (step, progress) in &stored.steps {
                for index in step.plan.indexes.clone() {
                    let attempts: Vec<_> = disk.attempts_of(job, index).collect();
                    assert!(attempts.iter().map(|record| record.id.attempt).eq(1..=attempts.len() as u32));
                    assert!(attempts.iter().rev().skip(1).all(|record| record.state == State::Waiting));
                    let own = attempts.last().map(|record| record.state).filter(|state| state.is_final());
                    counts[own.or(progress.closed).expect("a task has no final state")] += 1;

                    let count = |test: fn(&Outcome) -> bool| {
                        let counted = &attempts[disk.forgiven.get(&(job, index)).copied().unwrap_or(0)..];
                        counted.iter().filter(|record| test(record.outcome.as_ref().unwrap())).count() as u32
                    };
                    let (failures, losses) = (
                        count(|o| {
                            matches!(o, Outcome::Exited(1..) | Outcome::TimedOut | Outcome::CouldNotStart(_))
                        }),
                        count(|o| matches!(o, Outcome::Lost | Outcome::Interrupted | Outcome::CutOff)),
                    );
                    assert_eq!(
                        own == Some(State::Failed),
                        failures > step.plan.retries || losses > step.plan.max_requeues
                    );

                    let runs = self.runs.get(&(job, index)).into_iter().flatten();
                    for run in runs.filter(|run| !self.lost_nodes.contains(&run.node)) {
                        let recorded = attempts
                            .iter()
                            .any(|record| record.id.attempt == run.attempt && record.usage.is_some());
                        assert!(recorded, "task {job}.{index} ran on a healthy worker and was forgotten");
                    }
                }
            }
            assert_eq!(counts, stored.counts);
        }
    }
}
