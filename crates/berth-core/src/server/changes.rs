//! What users do to a job while it lives. Each change is one transition, and reaches the disk in one commit.
//!
//! Tasks that are on loan are recalled, so a change has taken effect only when [`Server::unheeded_by`] names no worker.

use std::collections::{BTreeMap, BTreeSet};

use minicbor::{Decode, Encode};

use super::Server;
use super::jobs::Leaders;
use super::peer::Peer;
use super::records::{OpenJob, Outgoing, Verdict};
use crate::job::{Addition, Amendment, Intake, MAX_TASKS};
use crate::protocol::{Ticket, ToWorker};
use crate::{Counts, IndexSet, JobId, State, WorkerId};

/// Where there are no tasks, it is of the whole job.
#[derive(Clone, Debug, Encode, Decode)]
pub enum Change {
    #[n(0)]
    Cancel(#[n(0)] IndexSet),
    #[n(1)]
    Hold(#[n(0)] Option<IndexSet>),
    #[n(2)]
    Release(#[n(0)] Option<IndexSet>),
    #[n(3)]
    Set(#[n(0)] Box<Amendment>),
    /// With whether it has got all its tasks.
    #[n(4)]
    Close(#[n(0)] bool),
}

/// What the store knows of a job.
pub struct History {
    pub job: OpenJob,
    /// The tasks that have ended without success.
    pub setbacks: Vec<Verdict>,
}

/// Why nothing was changed. Each completes "job 3 …".
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unchanged {
    #[error("has finished")]
    Finished,
    #[error("is not open; only one that was submitted with --open takes more tasks, until it is closed")]
    NotOpen,
    #[error("is being cancelled; wait until its tasks have ended")]
    Closing,
    #[error(
        "has tasks on worker {0}, an older Berth that cannot follow such a change; restart that, or if it is gone, use `berth worker stop --lost {0}`"
    )]
    OldWorker(WorkerId),
    /// The driver asks the store again after the next commit.
    #[error("has changed meanwhile")]
    Unsettled,
}

impl Server {
    fn has_tasks_on(peer: &Peer, job: JobId) -> bool {
        peer.loans
            .values()
            .map(|loan| loan.record.step)
            .chain(peer.seats.values().map(|seat| seat.step))
            .any(|step| step.job == job)
    }

    fn check_workers(&self, job: JobId) -> Result<(), Unchanged> {
        let old = self
            .peers
            .iter()
            .find(|(_, peer)| peer.record.profile.protocol < Some(3) && Self::has_tasks_on(peer, job));
        old.map_or(Ok(()), |(worker, _)| Err(Unchanged::OldWorker(*worker)))
    }

    fn unfinished(&self, job: JobId) -> IndexSet {
        let loans = self
            .peers
            .values()
            .flat_map(|peer| peer.loans.values())
            .filter(|loan| loan.record.step.job == job);
        let lent = loans.flat_map(|loan| {
            loan.running.keys().map(|index| *index..index + 1).chain([loan.record.unstarted.clone()])
        });
        let gangs = self.gangs.values().map(|gang| &gang.record).filter(|gang| gang.step.job == job);
        self.jobs
            .at_rest(job)
            .into_iter()
            .chain(lent)
            .chain(gangs.map(|gang| gang.index..gang.index + 1))
            .collect()
    }

    /// Tells how many tasks it has applied to.
    pub fn change_job(&mut self, id: JobId, change: &Change) -> Result<u64, Unchanged> {
        let job = self.jobs.get(id).ok_or(Unchanged::Finished)?;
        let (all, intake) = (job.counts.unfinished(), job.standing.intake);
        let chosen = |tasks: &IndexSet| self.unfinished(id).intersection(tasks);
        if !matches!(change, Change::Close(_) | Change::Release(_)) {
            self.check_workers(id)?;
        }
        let count = match change {
            Change::Cancel(tasks) => {
                let tasks = chosen(tasks);
                self.jobs
                    .revise(id, &tasks, |standing| standing.cancelled = standing.cancelled.union(&tasks));
                tasks.len()
            }
            Change::Hold(Some(tasks)) => {
                let tasks = chosen(tasks);
                self.jobs.revise(id, &tasks, |standing| standing.held = standing.held.union(&tasks));
                tasks.len()
            }
            Change::Release(Some(tasks)) => {
                let held = chosen(tasks).intersection(&job.standing.held);
                self.jobs.revise(id, &held, |standing| standing.held = standing.held.without(tasks));
                held.len()
            }
            Change::Hold(None) | Change::Release(None) => {
                self.jobs.hold_job(id, matches!(change, Change::Hold(_)));
                all
            }
            Change::Set(amendment) => {
                self.jobs
                    .revise(id, &(0..MAX_TASKS).into(), |standing| standing.amendments.add(amendment, None));
                all
            }
            Change::Close(_) if intake != Intake::Open => return Err(Unchanged::NotOpen),
            Change::Close(is_whole) => {
                self.jobs.end_intake(id, if *is_whole { Intake::Closed } else { Intake::CutShort });
                all
            }
        };
        self.jobs.propagate();
        Ok(count)
    }

    /// Cancels those of these tasks that have had no attempt and that no worker holds. Gives them, and the
    /// unfinished others.
    pub fn withdraw(&mut self, id: JobId, tasks: &IndexSet) -> (IndexSet, IndexSet) {
        let steps = self.jobs.get(id).into_iter().flat_map(|job| &job.steps);
        let mut untried = IndexSet::default();
        for progress in steps.filter(|step| step.counts()[State::Waiting] > 0).map(|step| step.progress()) {
            let sets = progress.at_rest().filter(|(tries, _)| tries.attempts == 0);
            sets.for_each(|(_, set)| untried = untried.union(&set.intersection(tasks)));
        }
        if !untried.is_empty() {
            self.jobs
                .revise(id, &untried, |standing| standing.cancelled = standing.cancelled.union(&untried));
            self.jobs.propagate();
        }
        (untried, self.unfinished(id).intersection(tasks))
    }

    pub fn has_job(&self, id: JobId) -> bool {
        self.jobs.get(id).is_some()
    }

    /// It must have been made from the job as it is now. Gives the job's counts.
    pub fn add_tasks(&mut self, addition: Addition) -> Result<Counts, Unchanged> {
        let job = self
            .jobs
            .get(addition.job)
            .filter(|job| job.standing.intake == Intake::Open)
            .ok_or(Unchanged::NotOpen)?;
        if job.steps.last().map_or(0, |last| last.indexes.end) != addition.indexes.start {
            return Err(Unchanged::Unsettled);
        }
        let id = addition.job;
        self.jobs.grow(addition);
        Ok(self.jobs.job(id).counts)
    }

    /// The setbacks that are not in the store yet.
    fn unwritten_setbacks(&self, job: JobId) -> impl Iterator<Item = Verdict> {
        let attempts = self.next_commit.attempts().iter().filter(move |attempt| attempt.id.job == job);
        let of_attempts = attempts.map(|attempt| Verdict {
            indexes: attempt.id.index..attempt.id.index + 1,
            state: attempt.state,
            attempts: attempt.id.attempt,
        });
        of_attempts
            .chain(self.jobs.unwritten_verdicts(job).cloned())
            .filter(|verdict| verdict.state.is_setback())
    }

    /// For jobs that have just been added or revived. No commit may be under way.
    pub(super) fn link(&mut self, jobs: &[&OpenJob]) {
        let mut leaders = BTreeMap::new();
        for (job, followed) in
            jobs.iter().flat_map(|job| job.followed().into_iter().map(move |followed| (job, followed)))
        {
            leaders.entry(followed).or_insert_with(|| {
                let stored = job.failed_leaders.get(&followed).into_iter().flat_map(IndexSet::ranges);
                let failed =
                    stored.chain(self.unwritten_setbacks(followed).map(|setback| setback.indexes)).collect();
                Leaders { unfinished: self.unfinished(followed), failed }
            });
        }
        self.jobs.link(jobs, &leaders);
    }

    /// Runs those of these tasks again that have ended without success, and whatever was skipped for them. The
    /// first history is their job's, and the others are of all that come after it, by id. No commit may be under way.
    /// Tells how many tasks of their job wait again.
    pub fn retry(
        &mut self,
        tasks: &IndexSet,
        amendment: &Amendment,
        mut histories: Vec<History>,
    ) -> Result<u64, Unchanged> {
        self.jobs.propagate();
        let (mut choices, id) = (Vec::new(), histories[0].job.id);
        for History { job, setbacks } in &mut histories {
            if self.jobs.is_unsettled(job.id) {
                return Err(Unchanged::Unsettled);
            }
            self.check_workers(job.id)?;
            setbacks.extend(self.unwritten_setbacks(job.id));
            // Every skipped task gets another look. Where its cause remains, it is skipped again.
            let parts = |setback: &Verdict| match setback.state {
                State::Skipped => vec![setback.clone()],
                _ if job.id == id => tasks
                    .within(setback.indexes.clone())
                    .map(|indexes| Verdict { indexes, ..setback.clone() })
                    .collect(),
                _ => Vec::new(),
            };
            let (closing, mut chosen) = (self.jobs.closing(job.id), Vec::new());
            for setback in setbacks.iter().flat_map(parts) {
                if setback.state != State::Skipped && closing.within(setback.indexes.clone()).next().is_some()
                {
                    return Err(Unchanged::Closing);
                }
                chosen.extend(
                    closing
                        .gaps(setback.indexes.clone())
                        .map(|indexes| Verdict { indexes, ..setback.clone() }),
                );
            }
            choices.push(chosen);
        }
        let own =
            IndexSet::from_iter(choices[0].iter().map(|setback| setback.indexes.clone())).intersection(tasks);
        if own.is_empty() {
            return Ok(0);
        }
        self.health.drop_controls(id, &own);
        let unfinished = |server: &Self| server.jobs.get(id).map_or(0, |job| job.counts.unfinished());
        let before = unfinished(self);
        for (History { job, setbacks }, chosen) in
            histories.iter().zip(&choices).filter(|(_, chosen)| !chosen.is_empty())
        {
            self.jobs.revive(job, setbacks, chosen, (job.id == id).then_some((&own, amendment)));
        }
        let open = Vec::from_iter(
            histories.iter().map(|history| &history.job).filter(|job| self.jobs.get(job.id).is_some()),
        );
        self.link(&open);
        self.jobs.revised.extend(
            open.iter().map(|job| job.id).filter(|job| self.jobs.get(*job).is_some()).collect::<Vec<_>>(),
        );
        Ok(unfinished(self).saturating_sub(before))
    }

    /// Has workers give back and end what changes have overtaken.
    pub(super) fn send_revisions(&mut self) {
        let revised = std::mem::take(&mut self.jobs.revised);
        if revised.is_empty() {
            return;
        }
        self.revise_gangs(&revised);
        let (mut recalls, mut cancels) = (Vec::new(), Vec::new());
        for (worker, peer) in self.peers.iter() {
            for (id, loan) in peer.loans.iter().filter(|(_, loan)| revised.contains(&loan.record.step.job)) {
                let (record, job) = (&loan.record, self.jobs.job(loan.record.step.job));
                // The worker counts failures by itself, from a figure that no longer holds.
                let miscounts = job.limits().max_fails.is_some() && loan.revision != job.standing.revision;
                let barred = self.jobs.barred(record.step, record.tries, record.unstarted.clone()).first();
                let from = if miscounts { record.unstarted.clone().next() } else { barred };
                recalls.extend(from.map(|index| (*worker, ToWorker::Recall(Ticket { loan: *id, index }))));
                let cancelled =
                    IndexSet::from_iter(job.standing.cancelled.within(record.first..record.unstarted.end));
                cancels.extend(
                    (!cancelled.is_empty()).then_some((*worker, ToWorker::CancelTasks(*id, cancelled))),
                );
            }
        }
        // In this order, or the cores of one cancelled task would go to the next.
        for (worker, message) in recalls.into_iter().chain(cancels) {
            self.send(worker, Outgoing::Message(message));
        }
    }

    /// The workers that may still start a task of the job as they no longer should.
    pub fn unheeded_by(&self, job: JobId) -> BTreeSet<WorkerId> {
        let may_start = |peer: &Peer| {
            let mut loans = peer.loans.values().map(|loan| &loan.record).filter(|loan| loan.step.job == job);
            loans.any(|loan| {
                !self.jobs.barred(loan.step, loan.tries, loan.unstarted.clone()).is_empty()
                    && !loan.unstarted.is_empty()
            })
        };
        self.peers.iter().filter(|(_, peer)| may_start(peer)).map(|(worker, _)| *worker).collect()
    }
}
