//! What users have been told of their changes, and that no later launch belies it.

use berth_core::job::Amendment;
use berth_core::server::{Change, Server};
use berth_core::worker::Launch;
use berth_core::{AttemptId, IndexSet, JobId, State};

use crate::disk::Disk;

#[derive(Debug)]
enum Kind {
    Cancel,
    HoldTasks,
    HoldJob,
    Terms(Box<Amendment>),
}

#[derive(Debug, PartialEq)]
enum Phase {
    Made,
    Committing,
    OnDisk,
    /// With the gangs that had gone by then, whose processes may yet start.
    Acknowledged(Vec<AttemptId>),
}

#[derive(Debug)]
struct Promise {
    job: JobId,
    tasks: IndexSet,
    kind: Kind,
    phase: Phase,
}

#[derive(Default)]
pub struct Promises(Vec<Promise>);

fn all_tasks() -> IndexSet {
    (0..u64::MAX).into()
}

impl Promises {
    fn make(&mut self, job: JobId, tasks: IndexSet, kind: Kind) {
        self.0.push(Promise { job, tasks, kind, phase: Phase::Made });
    }

    fn withdraw(&mut self, job: JobId, tasks: &IndexSet, is_meant: fn(&Kind) -> bool) {
        for promise in self.0.iter_mut().filter(|promise| promise.job == job && is_meant(&promise.kind)) {
            promise.tasks = promise.tasks.without(tasks);
        }
        self.0.retain(|promise| !promise.tasks.is_empty());
    }

    /// The server has taken it.
    pub fn changed(&mut self, disk: &Disk, job: JobId, change: &Change) {
        // An open job may get the others later.
        let present = |tasks: &IndexSet| tasks.within(0..disk.jobs[&job].task_count()).collect();
        match change {
            Change::Cancel(tasks) => self.make(job, present(tasks), Kind::Cancel),
            Change::Hold(Some(tasks)) => self.make(job, present(tasks), Kind::HoldTasks),
            Change::Hold(None) => self.make(job, all_tasks(), Kind::HoldJob),
            Change::Release(Some(tasks)) => self.withdraw(job, tasks, |kind| matches!(kind, Kind::HoldTasks)),
            Change::Release(None) => self.withdraw(job, &all_tasks(), |kind| matches!(kind, Kind::HoldJob)),
            Change::Set(amendment) => {
                self.withdraw(job, &all_tasks(), |kind| matches!(kind, Kind::Terms(_)));
                self.make(job, all_tasks(), Kind::Terms(amendment.clone()));
            }
            Change::Close(_) => {}
        }
    }

    /// The server has taken it. No commit was under way.
    pub fn retried(&mut self, disk: &Disk, job: JobId, tasks: &IndexSet, amendment: &Amendment) {
        // The disk will not show which of their tasks were skipped when they were made, and so were not meant.
        self.0.retain(|promise| {
            promise.phase != Phase::Made || !matches!(promise.kind, Kind::Cancel | Kind::HoldTasks)
        });
        self.withdraw(job, tasks, |kind| matches!(kind, Kind::Cancel | Kind::HoldTasks));
        if !amendment.is_empty() {
            self.withdraw(job, tasks, |kind| matches!(kind, Kind::Terms(_)));
            let failed =
                tasks.ranges().flatten().filter(|index| disk.state_of(job, *index) == Some(State::Failed));
            self.make(
                job,
                failed.map(|index| index..index + 1).collect(),
                Kind::Terms(Box::new(amendment.clone())),
            );
        }
    }

    pub fn commit_begun(&mut self) {
        let made = self.0.iter_mut().filter(|promise| promise.phase == Phase::Made);
        made.for_each(|promise| promise.phase = Phase::Committing);
    }

    pub fn commit_written(&mut self, disk: &Disk) {
        for Promise { job, tasks, kind, phase } in
            self.0.iter_mut().filter(|promise| promise.phase == Phase::Committing)
        {
            *phase = Phase::OnDisk;
            // Only unfinished tasks are meant, and a skipped one may come back without being named.
            if let Kind::Cancel | Kind::HoldTasks = kind {
                let meant = tasks
                    .ranges()
                    .flatten()
                    .filter(|index| disk.state_of(*job, *index) != Some(State::Skipped));
                *tasks = meant.map(|index| index..index + 1).collect();
            }
        }
    }

    /// As the driver answers its clients.
    pub fn acknowledge(&mut self, disk: &Disk, server: &Server) {
        for promise in &mut self.0 {
            if promise.phase == Phase::OnDisk && server.unheeded_by(promise.job).is_empty() {
                let gone = disk.gangs.values().filter(|gang| gang.started_ms.is_some());
                let ids = gone.map(|gang| AttemptId {
                    job: gang.step.job,
                    index: gang.index,
                    attempt: gang.tries.attempt(),
                });
                promise.phase = Phase::Acknowledged(ids.collect());
            }
        }
    }

    /// Those who still waited for an answer get none.
    pub fn server_crashed(&mut self) {
        self.0.retain(|promise| matches!(promise.phase, Phase::Acknowledged(_)));
    }

    /// Later stages belong to an attempt that had started.
    pub fn check_launch(&self, launch: &Launch) {
        let (id, plan) = (launch.invocation().id, &launch.batch.step.plan);
        let applies = |promise: &&Promise| {
            promise.job == id.job
                && promise.tasks.contains(id.index)
                && matches!(&promise.phase, Phase::Acknowledged(gone) if !gone.contains(&id))
        };
        for promise in self.0.iter().filter(|_| launch.is_first()).filter(applies) {
            let Kind::Terms(amendment) = &promise.kind else {
                panic!("{id:?} starts in spite of {promise:?}")
            };
            assert!(
                amendment.priority.is_none_or(|priority| plan.priority == priority)
                    && amendment.retries.is_none_or(|retries| plan.retries == retries)
                    && amendment
                        .cores
                        .is_none_or(|cores| plan.requests.iter().all(|request| request.cores == cores)),
                "{id:?} starts on its old terms in spite of {promise:?}"
            );
        }
    }
}
