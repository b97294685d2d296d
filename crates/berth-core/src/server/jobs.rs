//! Unfinished jobs: which steps are ready, and what follows when one ends.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

use super::classes::{ClassKey, Classes};
use super::records::{Commit, OpenJob};
use super::steps::{Dependents, StepState};
use crate::job::{Limits, Plan};
use crate::protocol::Throttle;
use crate::{Counts, JobId, Outcome, State, StepId, Tries, Usage};

pub(super) struct Job {
    pub limits: Limits,
    pub counts: Counts,
    pub steps: Vec<StepState>,
    pub dependents: Dependents,
    /// The jobs that it still waits for.
    pub after: BTreeSet<JobId>,
}

#[derive(Default)]
pub(super) struct Jobs {
    open: BTreeMap<JobId, Job>,
    pub classes: Classes,
    /// Of all open jobs together.
    counts: Counts,
    blocked_steps: usize,
    /// For each job, those that wait for it.
    dependents: BTreeMap<JobId, Vec<JobId>>,
    /// Jobs that have ended but that the store may still call unfinished: their states, and
    /// whether a commit with their end is under way.
    ended: BTreeMap<JobId, (State, bool)>,
    /// Steps whose last task has ended, and whose dependents have not been told.
    finished_steps: Vec<StepId>,
    /// Steps that were closed while tasks of theirs were on loan.
    pub closed_on_loan: BTreeSet<StepId>,
    /// Set when a step gets tasks to lend, which any worker may want.
    pub has_new_work: bool,
    changed: BTreeSet<StepId>,
    /// The last word on jobs that have left `open` since the last commit.
    last_words: Commit,
}

impl Index<StepId> for Jobs {
    type Output = StepState;

    fn index(&self, id: StepId) -> &StepState {
        &self.open[&id.job].steps[id.position as usize]
    }
}

impl IndexMut<StepId> for Jobs {
    fn index_mut(&mut self, id: StepId) -> &mut StepState {
        &mut self.job_mut(id.job).steps[id.position as usize]
    }
}

fn step_ids(job: JobId, count: usize) -> impl Iterator<Item = StepId> {
    (0..count as u32).map(move |position| StepId { job, position })
}

impl Jobs {
    pub fn get(&self, id: JobId) -> Option<&Job> {
        self.open.get(&id)
    }

    fn job_mut(&mut self, id: JobId) -> &mut Job {
        self.open.get_mut(&id).expect("a job stays open while any of its tasks is on loan")
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Whether tasks are in flight while steps wait for others.
    pub fn may_unblock_soon(&self) -> bool {
        self.counts[State::Running] > 0 && self.blocked_steps > 0
    }

    pub fn add(&mut self, job: OpenJob) {
        let (counts, OpenJob { id, limits, after, outline, mut progress }) = (job.counts(), job);
        self.ended.remove(&id);
        let state_now =
            |(job, stored): &(JobId, State)| self.ended.get(job).map_or(*stored, |(state, _)| *state);
        let doomed = after.iter().map(state_now).any(|state| state.is_final() && state != State::Succeeded);
        let after: BTreeSet<JobId> =
            after.iter().filter(|job| state_now(job) != State::Succeeded).map(|(job, _)| *job).collect();
        after.iter().filter(|_| !doomed).for_each(|job| self.dependents.entry(*job).or_default().push(id));

        let terms: Vec<Arc<Plan>> = outline.terms().iter().cloned().map(Arc::new).collect();
        let mut steps = Vec::with_capacity(outline.step_count());
        for StepId { position, .. } in step_ids(id, outline.step_count()) {
            let (plan, indexes) =
                (&terms[outline.terms_of(position as usize)], outline.indexes(position as usize));
            let own =
                plan.limits.max_running.map(|limit| (Throttle { job: id, step: Some(position) }, limit));
            let throttle = own.or(limits.max_running.map(|limit| (Throttle { job: id, step: None }, limit)));
            let (priority, shape, timing, requests) =
                (plan.priority, plan.shape, plan.timing, plan.requests.clone());
            let class = self.classes.join(ClassKey { priority, shape, timing, requests, throttle });
            steps.push(StepState::new(plan.clone(), indexes, class, progress.remove(&position)));
        }
        for position in 0..steps.len() {
            let unmet = outline
                .needs(position)
                .iter()
                .filter(|need| !steps[**need as usize].counts().all_succeeded());
            steps[position].blockers = (after.len() + unmet.count()) as u32;
        }
        self.blocked_steps += steps.iter().filter(|step| step.is_blocked()).count();
        self.counts += counts;
        self.open.insert(id, Job { limits, counts, steps, dependents: Dependents::of(&outline), after });
        step_ids(id, outline.step_count()).for_each(|step| self.offer(step, self[step].unlent_count()));
        if doomed {
            self.close_job(id, State::Skipped);
        }
    }

    /// Tells the step's class of tasks to lend, unless the step has to wait.
    fn offer(&mut self, id: StepId, count: u64) {
        let StepState { class, blockers, .. } = self[id];
        if blockers == 0 && count > 0 {
            self.has_new_work |= self.classes[class].ready.insert(id);
            self.classes[class].ready_tasks += count;
        }
    }

    /// Takes up to `most` tasks of a ready step for a loan.
    pub fn lend(&mut self, id: StepId, tries: Tries, most: u64) -> Option<Range<u64>> {
        let step = &mut self[id];
        let indexes = step.progress_mut().take(tries, most)?;
        let (class, drained, count) =
            (step.class, step.progress().unlent.is_empty(), indexes.end - indexes.start);
        self.classes[class].ready_tasks -= count;
        if drained {
            self.classes[class].ready.remove(&id);
        }
        self.note_lent(id, count);
        self.changed.insert(id);
        Some(indexes)
    }

    pub fn note_lent(&mut self, id: StepId, count: u64) {
        let class = self[id].class;
        *self.classes[class].lent.entry(id).or_default() += count;
    }

    fn note_unlent(&mut self, id: StepId, count: u64) {
        let class = self[id].class;
        let lent = &mut self.classes[class].lent;
        lent.entry(id).and_modify(|lent| *lent -= count);
        if lent.get(&id) == Some(&0) {
            lent.remove(&id);
        }
    }

    /// Takes back tasks that were lent but not started.
    pub fn take_back(&mut self, id: StepId, tries: Tries, indexes: Range<u64>) {
        let count = indexes.end - indexes.start;
        self.note_unlent(id, count);
        self.changed.insert(id);
        match self[id].closed() {
            Some(state) => self.shift(id, State::Waiting, state, count),
            None => {
                self[id].progress_mut().put_back(tries, indexes);
                self.offer(id, count);
            }
        }
    }

    pub fn start(&mut self, id: StepId) {
        self.shift(id, State::Waiting, State::Running, 1);
    }

    /// Ends a running task's attempt, and tells the state that this leaves it in.
    pub fn finish(&mut self, id: StepId, index: u64, tries: Tries, outcome: &Outcome, usage: Usage) -> State {
        let (state, tries) = tries.after(outcome, usage, &self[id].terms);
        if state == State::Waiting {
            let state = self[id].closed().unwrap_or(state);
            self.shift(id, State::Running, State::Waiting, 1);
            self.take_back(id, tries, index..index + 1);
            return state;
        }
        self.note_unlent(id, 1);
        self.shift(id, State::Running, state, 1);
        if state == State::Failed {
            let (job, step) = (&self.open[&id.job], &self[id]);
            let just_passed =
                |limits: Limits, counts: Counts| limits.max_fails == Some(counts[State::Failed] - 1);
            if just_passed(job.limits, job.counts) {
                self.close_job(id.job, State::Cancelled);
            } else if just_passed(step.terms.limits, step.counts()) {
                self.close(id, State::Cancelled);
            }
        }
        state
    }

    fn shift(&mut self, id: StepId, from: State, to: State, count: u64) {
        self.counts.shift(from, to, count);
        let job = self.job_mut(id.job);
        job.counts.shift(from, to, count);
        let counts = &mut job.steps[id.position as usize].progress_mut().counts;
        counts.shift(from, to, count);
        if count > 0 && counts.unfinished() == 0 {
            self.finished_steps.push(id);
        }
        self.changed.insert(id);
    }

    pub fn close_job(&mut self, id: JobId, state: State) {
        step_ids(id, self.open.get(&id).map_or(0, |job| job.steps.len()))
            .for_each(|step| self.close(step, state));
    }

    /// Gives a final state to the step's waiting tasks. Those on loan get it as they come back.
    fn close(&mut self, id: StepId, state: State) {
        let step = &mut self[id];
        if step.closed().is_some() || step.counts().unfinished() == 0 {
            return;
        }
        let (class, count, was_blocked) = (step.class, step.unlent_count(), step.is_blocked());
        let progress = step.progress_mut();
        (progress.closed, progress.unlent) = (Some(state), Vec::new());
        self.blocked_steps -= usize::from(was_blocked);
        let class = &mut self.classes[class];
        if class.ready.remove(&id) {
            class.ready_tasks -= count;
        }
        if class.lent.contains_key(&id) {
            self.closed_on_loan.insert(id);
        }
        self.shift(id, State::Waiting, state, count);
    }

    fn unblock(&mut self, id: StepId) {
        self.blocked_steps -= usize::from(self[id].is_blocked() && self[id].blockers == 1);
        self[id].blockers -= 1;
        self.offer(id, self[id].unlent_count());
    }

    /// Passes the ends of steps on to the steps and jobs that come after them. A loop and not
    /// recursion, since a failure may run down a chain of a million.
    pub fn propagate(&mut self) {
        while let Some(id) = self.finished_steps.pop() {
            if !self.open.contains_key(&id.job) {
                continue;
            }
            let succeeded = self[id].counts().all_succeeded();
            for position in self.open[&id.job].dependents.get(id.position).to_vec() {
                let dependent = StepId { position, ..id };
                if succeeded { self.unblock(dependent) } else { self.close(dependent, State::Skipped) }
            }
            if self.open[&id.job].counts.unfinished() == 0 {
                self.end(id.job);
            }
        }
    }

    fn end(&mut self, id: JobId) {
        let Some(job) = self.open.remove(&id) else { return };
        self.ended.insert(id, (job.counts.state(), false));
        self.counts -= job.counts;
        self.last_words.jobs.push((id, job.counts));
        for (step_id, step) in step_ids(id, job.steps.len()).zip(job.steps) {
            self.classes.leave(step.class);
            self.closed_on_loan.remove(&step_id);
            if self.changed.remove(&step_id) {
                self.last_words.steps.push((step_id, step.progress().into_owned()));
            }
        }
        for earlier in job.after {
            self.dependents.entry(earlier).and_modify(|waiting| waiting.retain(|other| *other != id));
        }
        for dependent in self.dependents.remove(&id).unwrap_or_default() {
            if job.counts.all_succeeded() {
                self.job_mut(dependent).after.remove(&id);
                step_ids(dependent, self.open[&dependent].steps.len()).for_each(|step| self.unblock(step));
            } else {
                self.close_job(dependent, State::Skipped);
            }
        }
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty() || self.has_ended_jobs()
    }

    pub fn has_ended_jobs(&self) -> bool {
        !self.last_words.jobs.is_empty()
    }

    /// Starts a commit with everything that changed about jobs and steps.
    pub fn take_changes(&mut self) -> Commit {
        let mut commit = std::mem::take(&mut self.last_words);
        for id in std::mem::take(&mut self.changed) {
            commit.steps.push((id, self[id].progress().into_owned()));
            self[id].shrink_if_over();
            if commit.jobs.last().is_none_or(|(job, _)| *job != id.job) {
                commit.jobs.push((id.job, self.open[&id.job].counts));
            }
        }
        self.ended.values_mut().for_each(|(_, committing)| *committing = true);
        commit
    }

    pub fn committed(&mut self) {
        self.ended.retain(|_, (_, committing)| !*committing);
    }
}
