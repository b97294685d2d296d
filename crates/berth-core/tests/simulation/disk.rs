//! What the store would hold.

use std::collections::{BTreeMap, BTreeSet};

use berth_core::job::{Addition, Job, Outline, Standing, Step};
use berth_core::protocol::{Lend, Loan};
use berth_core::server::*;
use berth_core::*;

use crate::world::words;

pub struct StoredJob {
    pub job: Job,
    pub steps: Vec<(Step, Progress)>,
    pub counts: Counts,
    pub standing: Standing,
    pub is_finished: bool,
    /// No task is in two of them.
    verdicts: Vec<Verdict>,
}

impl StoredJob {
    pub fn state(&self) -> State {
        self.standing.intake.state(&self.counts)
    }

    /// With those that have been dropped.
    pub fn task_count(&self) -> u64 {
        self.steps.last().map_or(0, |(step, _)| step.plan.indexes.end)
    }

    pub fn head_of(&self, position: u32) -> u32 {
        self.steps[position as usize].0.plan.head.unwrap_or(position)
    }

    /// Over all parts of the step with this head.
    pub fn counts_of(&self, head: u32) -> Counts {
        let parts = (0..).zip(&self.steps).filter(|(position, _)| self.head_of(*position) == head);
        parts.map(|(_, (_, progress))| progress.counts).sum()
    }

    fn comes_after(&self, earlier: JobId) -> bool {
        let mut follows = self.steps.iter().flat_map(|(step, _)| &step.plan.follows);
        self.job.after.contains(&earlier) || follows.any(|follow| follow.job == Some(earlier))
    }
}

fn at_first(step: &Step) -> Progress {
    Progress::at_first(&step.plan, step.plan.indexes.clone())
}

/// An answer is written with the exit that has ended its task, and is that attempt's own.
fn check_answers(commit: &Commit) {
    let has_exited =
        |record: &AttemptRecord| record.outcome.as_ref().is_some_and(|outcome| outcome.exit_code().is_some());
    let last = commit.attempts.iter().filter(|record| record.state.is_final() && has_exited(record));
    let plain = last.filter(|record| record.layout.is_none());
    let expected = Vec::from_iter(plain.map(|record| (record.id, Bytes::from(words(record.id)))));
    assert_eq!(commit.answers, expected);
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
    /// How many attempts each task had had when it was last retried.
    pub forgiven: BTreeMap<(JobId, u64), usize>,
    /// The jobs of which any task has come back from a final state.
    pub revived: BTreeSet<JobId>,
}

impl Disk {
    pub fn insert(&mut self, job: Job, steps: Vec<Step>) -> JobId {
        let id = JobId(self.jobs.len() as u64 + 1);
        let steps = Vec::from_iter(steps.into_iter().map(|step| (step.clone(), at_first(&step))));
        let (counts, standing) =
            (steps.iter().map(|(_, progress)| progress.counts).sum(), Standing::at_submission(&job));
        self.jobs
            .insert(id, StoredJob { job, steps, counts, standing, is_finished: false, verdicts: Vec::new() });
        id
    }

    pub fn open_job(&self, id: JobId) -> OpenJob {
        let StoredJob { job, steps, standing, counts, .. } = &self.jobs[&id];
        let mut open = OpenJob {
            after: job.after.iter().map(|earlier| (*earlier, self.jobs[earlier].state())).collect(),
            standing: standing.clone(),
            has_past: !self.attempts.is_empty(),
            progress: (0..)
                .zip(steps)
                .filter(|(_, (step, progress))| *progress != at_first(step))
                .map(|(position, (_, progress))| (position, progress.clone()))
                .collect(),
            ..OpenJob::new(id, job, Outline::of(steps.iter().map(|(step, _)| step)).unwrap())
        };
        let failed = |job| (job, self.setbacks(job).into_iter().map(|setback| setback.indexes).collect());
        open.failed_leaders = open.followed().into_iter().map(failed).collect();
        assert_eq!(open.counts(), *counts, "the steps of job {id} do not add up");
        open
    }

    fn setbacks(&self, job: JobId) -> Vec<Verdict> {
        let id = |index| AttemptId { job, index, attempt: 0 };
        let ended = self.attempts.range(id(0)..id(u64::MAX)).filter(|(_, record)| record.state.is_setback());
        let mut all = Vec::from_iter(ended.map(|(id, record)| Verdict {
            indexes: id.index..id.index + 1,
            state: record.state,
            attempts: id.attempt,
        }));
        let of_attempts = IndexSet::from_iter(all.iter().map(|setback| setback.indexes.clone()));
        for verdict in &self.jobs[&job].verdicts {
            all.extend(
                of_attempts
                    .gaps(verdict.indexes.clone())
                    .map(|indexes| Verdict { indexes, ..verdict.clone() }),
            );
        }
        all
    }

    /// The job's own, and those of all that come after it. None if the store refuses to retry it.
    pub fn histories(&self, id: JobId) -> Option<Vec<History>> {
        let Job { after, tolerates, .. } = &self.jobs[&id].job;
        if after.iter().any(|earlier| self.jobs[earlier].state().is_setback() && !tolerates.contains(earlier))
        {
            return None;
        }
        let mut jobs = vec![id];
        for (later, stored) in self.jobs.range(id..).skip(1) {
            jobs.extend(jobs.iter().any(|earlier| stored.comes_after(*earlier)).then_some(*later));
        }
        Some(
            jobs.into_iter()
                .map(|job| History { job: self.open_job(job), setbacks: self.setbacks(job) })
                .collect(),
        )
    }

    /// As its attempts and verdicts have it. None if it has been dropped.
    pub fn state_of(&self, job: JobId, index: u64) -> Option<State> {
        let stored = &self.jobs[&job];
        stored.steps.iter().find(|(step, _)| step.plan.indexes.contains(&index) && !step.plan.is_dropped)?;
        let own = self.attempts_of(job, index).next_back().map(|record| record.state);
        let ruled = || Some(stored.verdicts.iter().find(|verdict| verdict.indexes.contains(&index))?.state);
        Some(own.filter(|state| *state != State::Waiting).or_else(ruled).unwrap_or(State::Waiting))
    }

    pub fn has_given_up(&self, node: u64) -> bool {
        let record = self.workers.values().rfind(|record| record.profile.token == node);
        record.is_some_and(|record| record.end.is_some())
    }

    pub fn unfinished(&self) -> Vec<JobId> {
        self.jobs.iter().filter(|(_, job)| !job.is_finished).map(|(id, _)| *id).collect()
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

    fn write_addition(&mut self, Addition { job, position, steps, .. }: &Addition) {
        let stored = &mut self.jobs.get_mut(job).unwrap().steps;
        for (step, position) in steps.iter().zip(*position as usize..) {
            match stored.get_mut(position) {
                Some((grown, _)) => *grown = step.clone(),
                None => stored.push((step.clone(), at_first(step))),
            }
        }
    }

    fn write_verdict(&mut self, job: JobId, new: &Verdict) {
        let verdicts = &mut self.jobs.get_mut(&job).unwrap().verdicts;
        let overruled = IndexSet::from(new.indexes.clone());
        for old in std::mem::take(verdicts) {
            verdicts.extend(
                overruled.gaps(old.indexes.clone()).map(|indexes| Verdict { indexes, ..old.clone() }),
            );
        }
        if new.state != State::Waiting {
            return verdicts.push(new.clone());
        }
        self.revived.insert(job);
        for index in new.indexes.clone().filter(|_| new.attempts > 0) {
            self.attempts.get_mut(&AttemptId { job, index, attempt: new.attempts }).unwrap().state =
                State::Waiting;
            self.forgiven.insert((job, index), new.attempts as usize);
        }
    }

    /// In the store's order.
    pub fn apply(&mut self, commit: &Commit) {
        check_answers(commit);
        commit.additions.iter().for_each(|addition| self.write_addition(addition));
        for (id, standing) in &commit.standings {
            self.jobs.get_mut(id).unwrap().standing = standing.clone();
        }
        for (id, counts) in &commit.jobs {
            let stored = self.jobs.get_mut(id).unwrap();
            (stored.counts, stored.is_finished) = (*counts, commit.ended.contains(id));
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
        commit.verdicts.iter().for_each(|(job, verdict)| self.write_verdict(*job, verdict));
        for output in &commit.output {
            self.output.entry(output.id).or_default().extend(output.bytes.iter());
        }
    }

    pub fn lend(&self, loan: Loan) -> Lend {
        let stored = &self.jobs[&loan.step.job];
        let mut step = stored.steps[loan.step.position as usize].0.clone();
        if loan.tries.amendment > 0 {
            stored
                .standing
                .amendments
                .get(loan.tries.amendment)
                .expect("an amendment is not on disk")
                .apply(&mut step);
        }
        if step.plan.learns_memory() {
            step.plan.set_memory(loan.tries.memory_bytes);
        }
        assert!(loan.indexes.end <= step.plan.indexes.end, "tasks that are lent are not on disk");
        Lend { job: Some(stored.job.clone()), step, entries: None, loan }
    }

    /// The attempts of a task, oldest first.
    pub fn attempts_of(&self, job: JobId, index: u64) -> impl DoubleEndedIterator<Item = &AttemptRecord> {
        let id = |attempt| AttemptId { job, index, attempt };
        self.attempts.range(id(0)..=id(u32::MAX)).map(|(_, record)| record)
    }
}
