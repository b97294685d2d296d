//! What a user's change does to a job's tasks. What it means for those on loan is in [`crate::server::changes`].

use std::ops::Range;
use std::sync::Arc;

use super::order::News;
use super::{Jobs, step_ids};
use crate::job::{Addition, Amendment, Intake, Standing};
use crate::server::classes::ClassKey;
use crate::server::records::{OpenJob, Progress, Verdict};
use crate::server::steps::StepState;
use crate::{Counts, IndexSet, JobId, State, StepId, Tries};

impl Jobs {
    /// `tasks` are those that the change bears on.
    pub fn revise(&mut self, id: JobId, tasks: &IndexSet, change: impl FnOnce(&mut Standing)) {
        let job = self.job_mut(id);
        change(&mut job.standing);
        job.standing.revision += 1;
        job.has_failed_out = false;
        self.changed_standings.insert(id);
        self.revised.insert(id);
        tasks.ranges().for_each(|run| self.reconsider(id, run));
    }

    pub fn hold_job(&mut self, id: JobId, is_held: bool) {
        if self.open[&id].standing.is_held != is_held {
            self.revise(id, &IndexSet::default(), |standing| standing.is_held = is_held);
            for step in step_ids(id, self.open[&id].steps.len()) {
                self.set_blockers(
                    step,
                    if is_held { self[step].blockers + 1 } else { self[step].blockers - 1 },
                );
            }
        }
    }

    pub fn end_intake(&mut self, id: JobId, end: Intake) {
        if let Some(job) = self.open.get_mut(&id).filter(|job| job.standing.intake == Intake::Open) {
            job.standing.intake = end;
            self.changed_standings.insert(id);
            self.news.push(News::Job(id));
        }
    }

    pub fn grow(&mut self, addition: Addition) {
        for (step, position) in addition.steps.iter().zip(addition.position..) {
            let (id, terms) = (StepId { job: addition.job, position }, Arc::new(step.plan.terms()));
            let job = self.open.get_mut(&id.job).expect("only an open job grows");
            if position as usize == job.steps.len() {
                let (class, start) =
                    (self.classes.join(ClassKey::of(&terms, id, job.limits)), step.plan.indexes.start);
                let mut new = StepState::new(terms.clone(), start..start, class, Some(Progress::default()));
                new.blockers = job.after.len() as u32 + u32::from(job.standing.is_held);
                job.steps.push(new);
            }
            let known = &mut job.steps[position as usize];
            let (new, was_blocked) = (known.indexes.end..step.plan.indexes.end, known.is_blocked());
            let counts = Counts::waiting(new.end - new.start);
            known.progress_mut().counts += counts;
            (known.indexes.end, known.terms) = (new.end, terms);
            self.blocked_steps += usize::from(known.is_blocked() && !was_blocked);
            job.counts += counts;
            self.counts += counts;
            self.put_back(id, Tries::default(), new);
        }
        self.unwritten.additions.push(addition);
    }

    /// Whether the store's word on the job's ended tasks is out of date in a way that the next commit's
    /// attempts and verdicts do not simply add to.
    pub fn is_unsettled(&self, id: JobId) -> bool {
        self.ended.contains_key(&id) || self.unwritten_verdicts(id).any(|verdict| !verdict.state.is_final())
    }

    pub fn unwritten_verdicts(&self, id: JobId) -> impl Iterator<Item = &Verdict> {
        self.unwritten.verdicts.iter().filter(move |(job, _)| *job == id).map(|(_, verdict)| verdict)
    }

    /// The tasks of the steps that have been cancelled and still have some on loan.
    pub fn closing(&self, id: JobId) -> IndexSet {
        let steps = self.open.get(&id).into_iter().flat_map(|job| &job.steps);
        let closing = steps.filter(|step| step.closed().is_some() && step.counts().unfinished() > 0);
        closing.map(|step| step.indexes.clone()).collect()
    }

    /// Makes the `chosen` of a job's `setbacks` wait again, with their retries renewed. It must be linked anew.
    /// Those of them that the user has `named` are amended and released. The others stay held if they were.
    pub fn revive(
        &mut self,
        stored: &OpenJob,
        setbacks: &[Verdict],
        chosen: &[Verdict],
        named: Option<(&IndexSet, &Amendment)>,
    ) {
        let job = stored.id;
        if !self.open.contains_key(&job) {
            self.add(stored);
        }
        let tasks = IndexSet::from_iter(chosen.iter().map(|setback| setback.indexes.clone()));
        self.revise(job, &IndexSet::default(), |standing| {
            standing.cancelled = standing.cancelled.without(&tasks);
            if let Some((named, amendment)) = named {
                standing.held = standing.held.without(named);
                if !amendment.is_empty() {
                    standing.amendments.add(amendment, Some(named));
                }
            }
        });
        let mut reopened = Vec::new();
        for (position, _) in Vec::from_iter(tasks.ranges().flat_map(|run| self.open[&job].steps_with(run))) {
            let step = &mut self[StepId { job, position }];
            step.restore(stored.progress.get(&position));
            reopened.extend(step.progress_mut().closed.take().map(|_| step.indexes.clone()));
        }
        // In an older store, only their step's being closed has said what became of these.
        let reopened = IndexSet::from_iter(reopened);
        for setback in setbacks.iter().filter(|setback| setback.state != State::Failed) {
            reopened
                .within(setback.indexes.clone())
                .for_each(|indexes| self.record(job, Verdict { indexes, ..setback.clone() }));
        }
        for Verdict { indexes, state, attempts } in chosen.iter().cloned() {
            self.record(job, Verdict { indexes: indexes.clone(), state: State::Waiting, attempts });
            for (position, part) in self.open[&job].steps_with(indexes) {
                let id = StepId { job, position };
                self.shift(id, state, State::Waiting, part.clone());
                self[id].progress_mut().park(Tries { attempts, ..Tries::default() }, part);
            }
        }
    }

    /// Those of these tasks on loan that must not start as they were lent.
    pub fn barred(&self, id: StepId, tries: Tries, indexes: Range<u64>) -> IndexSet {
        let Standing { held, cancelled, amendments, .. } = &self.open[&id.job].standing;
        if self[id].blockers > 0 {
            return indexes.into();
        }
        let outdated =
            amendments.split(indexes.clone()).into_iter().filter(|(number, _)| *number != tries.amendment);
        outdated
            .map(|(_, run)| run)
            .chain(held.within(indexes.clone()))
            .chain(cancelled.within(indexes))
            .collect()
    }
}
