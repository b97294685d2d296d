//! What the store would hold.

use std::collections::BTreeMap;

use berth_core::job::{Job, Outline, Step};
use berth_core::protocol::{Lend, Loan};
use berth_core::server::*;
use berth_core::*;

pub struct StoredJob {
    pub job: Job,
    pub steps: Vec<(Step, Progress)>,
    pub counts: Counts,
}

#[derive(Default)]
pub struct Disk {
    pub jobs: BTreeMap<JobId, StoredJob>,
    pub workers: BTreeMap<WorkerId, WorkerRecord>,
    pub marks: BTreeMap<WorkerId, Marks>,
    pub loans: BTreeMap<(WorkerId, LoanId), LoanRecord>,
    pub gangs: BTreeMap<GangId, GangRecord>,
    pub attempts: BTreeMap<AttemptId, AttemptRecord>,
    pub output: BTreeMap<AttemptId, Vec<u8>>,
    /// How many attempts each task had had when its job was last retried.
    pub forgiven: BTreeMap<(JobId, u64), usize>,
}

impl Disk {
    pub fn insert(&mut self, job: Job, steps: Vec<Step>) -> JobId {
        let id = JobId(self.jobs.len() as u64 + 1);
        let steps: Vec<_> =
            steps.into_iter().map(|step| (step.clone(), Progress::new(step.plan.indexes.clone()))).collect();
        let counts = steps.iter().map(|(_, progress)| progress.counts).sum();
        self.jobs.insert(id, StoredJob { job, steps, counts });
        id
    }

    pub fn open_job(&self, id: JobId) -> OpenJob {
        let StoredJob { job, steps, .. } = &self.jobs[&id];
        OpenJob {
            id,
            limits: job.limits,
            after: job.after.iter().map(|earlier| (*earlier, self.jobs[earlier].counts.state())).collect(),
            outline: Outline::of(steps.iter().map(|(step, _)| step)).unwrap(),
            progress: (0..)
                .zip(steps)
                .filter(|(_, (step, progress))| *progress != Progress::new(step.plan.indexes.clone()))
                .map(|(position, (_, progress))| (position, progress.clone()))
                .collect(),
        }
    }

    /// Those that have finished without success, and come after none that has.
    pub fn retriable(&self) -> Vec<JobId> {
        let is_free =
            |stored: &StoredJob| stored.job.after.iter().all(|job| self.jobs[job].counts.all_succeeded());
        let is_over = |stored: &StoredJob| stored.counts.unfinished() == 0 && !stored.counts.all_succeeded();
        self.jobs.iter().filter(|(_, stored)| is_over(stored) && is_free(stored)).map(|(id, _)| *id).collect()
    }

    pub fn reopen(&mut self, job: JobId) {
        let mut steps = std::mem::take(&mut self.jobs.get_mut(&job).unwrap().steps);
        for (step, progress) in &mut steps {
            let mut reopening = Reopening::new(&step.plan, progress.clone(), false);
            for index in step.plan.indexes.clone() {
                let Some(AttemptRecord { id, state, .. }) = self.attempts_of(job, index).last().cloned()
                else {
                    continue;
                };
                let has_succeeded = state == State::Succeeded;
                reopening.add(index, Past { attempts: id.attempt, has_succeeded, ..Past::default() });
                if !has_succeeded {
                    self.attempts.get_mut(&id).unwrap().state = State::Waiting;
                    self.forgiven.insert((job, index), id.attempt as usize);
                }
            }
            *progress = reopening.finish();
        }
        let stored = self.jobs.get_mut(&job).unwrap();
        (stored.counts, stored.steps) = (steps.iter().map(|(_, progress)| progress.counts).sum(), steps);
    }

    pub fn unfinished(&self) -> Vec<JobId> {
        self.jobs.iter().filter(|(_, job)| job.counts.unfinished() > 0).map(|(id, _)| *id).collect()
    }

    pub fn load(&self) -> Saved {
        Saved {
            jobs: self.unfinished().into_iter().map(|id| self.open_job(id)).collect(),
            workers: self
                .workers
                .iter()
                .filter(|(_, record)| record.end.is_none())
                .map(|(id, record)| (*id, record.clone(), self.marks[id]))
                .collect(),
            loans: self
                .loans
                .iter()
                .map(|(&(worker, id), loan)| SavedLoan {
                    worker,
                    id,
                    record: loan.clone(),
                    running: self.running(loan),
                })
                .collect(),
            gangs: self.gangs.clone().into_iter().collect(),
            last_worker: self.workers.keys().last().copied().unwrap_or_default(),
        }
    }

    fn running(&self, loan: &LoanRecord) -> BTreeMap<u64, Running> {
        let attempts = loan.started().map(|index| {
            &self.attempts[&AttemptId { job: loan.step.job, index, attempt: loan.tries.attempt() }]
        });
        let running = attempts.filter(|record| record.outcome.is_none()).map(|record| {
            let start = record.start.as_ref().unwrap();
            (record.id.index, Running { request: start.request, started_ms: start.unix_ms })
        });
        running.collect()
    }

    pub fn apply(&mut self, commit: &Commit) {
        for (id, counts) in &commit.jobs {
            self.jobs.get_mut(id).unwrap().counts = *counts;
        }
        for (id, progress) in &commit.steps {
            self.jobs.get_mut(&id.job).unwrap().steps[id.position as usize].1 = progress.clone();
        }
        self.workers.extend(commit.workers.iter().cloned());
        self.marks.extend(commit.marks.iter().copied());
        for (worker, id, loan) in &commit.loans {
            match loan {
                Some(loan) => self.loans.insert((*worker, *id), loan.clone()),
                None => self.loans.remove(&(*worker, *id)),
            };
        }
        for (id, gang) in &commit.gangs {
            match gang {
                Some(gang) => self.gangs.insert(*id, gang.clone()),
                None => self.gangs.remove(id),
            };
        }
        for attempt in &commit.attempts {
            let start = self.attempts.get(&attempt.id).unwrap_or(attempt).start.clone();
            let earlier = self.attempts.insert(attempt.id, AttemptRecord { start, ..attempt.clone() });
            assert!(
                earlier.is_none_or(|earlier| earlier.outcome.is_none()),
                "{attempt:?} has a second outcome"
            );
        }
        for output in &commit.output {
            self.output.entry(output.id).or_default().extend(output.bytes.iter());
        }
    }

    pub fn lend(&self, loan: Loan) -> Lend {
        let stored = &self.jobs[&loan.step.job];
        Lend {
            job: Some(stored.job.clone()),
            step: stored.steps[loan.step.position as usize].0.clone(),
            entries: None,
            loan,
        }
    }

    /// The attempts of a task, oldest first.
    pub fn attempts_of(&self, job: JobId, index: u64) -> impl DoubleEndedIterator<Item = &AttemptRecord> {
        let id = |attempt| AttemptId { job, index, attempt };
        self.attempts.range(id(0)..=id(u32::MAX)).map(|(_, record)| record)
    }
}
