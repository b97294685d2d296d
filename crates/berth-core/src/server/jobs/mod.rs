//! Unfinished jobs, and where each of their tasks is: ready, parked, on loan or at its end.
//!
//! [`order`] has what follows from an end, [`standing`] what follows from a user's change, and [`studies`] what from
//! learning.

mod order;
mod standing;
mod studies;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Index, IndexMut, Range};
use std::sync::Arc;

pub(super) use self::order::Leaders;
use super::classes::{ClassId, ClassKey, Classes, RunningMean};
use super::edges::Edges;
use super::records::{Commit, OpenJob, Verdict, take_within};
use super::steps::{Dependents, StepState};
use crate::job::{Intake, Limits, Plan, Standing};
use crate::{Counts, IndexSet, JobId, State, StepId, Tries};

pub(super) struct Job {
    /// As it was submitted with.
    limits: Limits,
    pub standing: Standing,
    pub counts: Counts,
    pub steps: Vec<StepState>,
    pub dependents: Dependents,
    /// The jobs that it still waits for.
    pub after: BTreeSet<JobId>,
    tolerates: Vec<JobId>,
    /// Of the steps that are in several parts, by their head: the parts, and their counts together.
    wholes: BTreeMap<u32, (Vec<u32>, Counts)>,
    /// By a step's position, an amendment's number and the memory that the server has chosen.
    amended: BTreeMap<(u32, u32, u64), (Arc<Plan>, ClassId)>,
    is_workflow: bool,
    has_past: bool,
    /// By [`Job::subject_of`].
    courses: BTreeMap<u32, Box<studies::Course>>,
    /// Whether its `--max-fails` has closed it since it was last revised.
    pub has_failed_out: bool,
    /// Whether it must not end, since tasks that have failed may run again.
    is_kept_open: bool,
    pub wall_us: RunningMean,
}

impl Job {
    pub fn limits(&self) -> Limits {
        self.standing.limits(self.limits)
    }

    pub fn head_of(&self, position: u32) -> u32 {
        self.steps[position as usize].terms.head.unwrap_or(position)
    }

    /// Of the step with this head, over all its parts.
    pub fn counts_of(&self, head: u32) -> Counts {
        self.wholes.get(&head).map_or_else(|| self.steps[head as usize].counts(), |(_, counts)| *counts)
    }

    /// The steps that have some of these tasks, each with those.
    fn steps_with(&self, indexes: Range<u64>) -> Vec<(u32, Range<u64>)> {
        let first = self.steps.partition_point(|step| step.indexes.end <= indexes.start);
        let parts = self.steps[first..]
            .iter()
            .map(|step| step.indexes.start.max(indexes.start)..step.indexes.end.min(indexes.end));
        (first as u32..).zip(parts).take_while(|(_, part)| !part.is_empty()).collect()
    }
}

#[derive(Default)]
pub(super) struct Jobs {
    open: BTreeMap<JobId, Job>,
    pub classes: Classes,
    edges: Edges,
    /// Of all open jobs together.
    counts: Counts,
    blocked_steps: usize,
    /// For each job, those that wait for it.
    dependents: BTreeMap<JobId, Vec<JobId>>,
    /// Jobs that have ended but that the store may still call unfinished: their states, and
    /// whether a commit with their end is under way.
    ended: BTreeMap<JobId, (State, bool)>,
    /// What has ended, and whose dependents have not been told.
    news: Vec<order::News>,
    /// Steps that were closed while tasks of theirs were on loan.
    pub closed_on_loan: BTreeSet<StepId>,
    /// Jobs whose loans may hold tasks that must no longer start as they were lent.
    pub revised: BTreeSet<JobId>,
    /// Set when a step gets tasks to lend, which any worker may want.
    pub has_new_work: bool,
    /// The steps that have a course.
    pub studied: BTreeSet<StepId>,
    /// The different ones of the workers that are there, or were last.
    pub capacities: Vec<berth_topo::Resources>,
    changed: BTreeSet<StepId>,
    changed_standings: BTreeSet<JobId>,
    /// What has happened since the last commit, and cannot be read off the open jobs.
    unwritten: Commit,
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

    /// For a job that has tasks on loan.
    pub fn job(&self, id: JobId) -> &Job {
        &self.open[&id]
    }

    fn job_mut(&mut self, id: JobId) -> &mut Job {
        self.open.get_mut(&id).expect("a job stays open while any of its tasks is on loan")
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    /// Whether tasks are in flight while others wait for some.
    pub fn may_unblock_soon(&self) -> bool {
        self.counts[State::Running] > 0 && (self.blocked_steps > 0 || !self.edges.is_empty())
    }

    /// Of the step's tasks with this past.
    pub fn terms(&self, id: StepId, tries: Tries) -> &Plan {
        if tries.has_plain_terms() {
            &self[id].terms
        } else {
            &self.open[&id.job].amended[&(id.position, tries.amendment, tries.memory_bytes)].0
        }
    }

    pub fn class(&self, id: StepId, tries: Tries) -> ClassId {
        if tries.has_plain_terms() {
            self[id].class
        } else {
            self.open[&id.job].amended[&(id.position, tries.amendment, tries.memory_bytes)].1
        }
    }

    /// As [`Self::class`], for tasks that may be the step's first with their amendment.
    fn enter_class(&mut self, id: StepId, tries: Tries) -> ClassId {
        let (job, key) = (&self.open[&id.job], (id.position, tries.amendment, tries.memory_bytes));
        if !tries.has_plain_terms() && !job.amended.contains_key(&key) {
            let (mut plan, amendment) = (
                Plan::clone(&self[id].terms),
                job.standing.amendments.get(tries.amendment).cloned().unwrap_or_default(),
            );
            amendment.apply_to_plan(&mut plan);
            if plan.learns_memory() {
                plan.set_memory(tries.memory_bytes);
            }
            let class = self.classes.join(ClassKey::of(&plan, id, amendment.limits_over(job.limits)));
            self.job_mut(id.job).amended.insert(key, (Arc::new(plan), class));
        }
        self.class(id, tries)
    }

    /// Its tasks count as ready until [`Self::link`] has been called.
    pub fn add(&mut self, job: &OpenJob) {
        let (counts, OpenJob { id, limits, outline, standing, .. }) = (job.counts(), job);
        self.ended.remove(id);
        let terms: Vec<Arc<Plan>> = outline.terms().iter().cloned().map(Arc::new).collect();
        let (mut steps, mut wholes) =
            (Vec::with_capacity(outline.step_count()), BTreeMap::<_, (Vec<_>, Counts)>::new());
        for (step_id, position) in step_ids(*id, outline.step_count()).zip(0..) {
            let plan = &terms[outline.terms_of(position)];
            let class = self.classes.join(ClassKey::of(plan, step_id, *limits));
            let mut step = StepState::new(
                plan.clone(),
                outline.indexes(position),
                class,
                job.progress.get(&step_id.position).cloned(),
            );
            if let Some((parts, counts)) = plan.head.map(|head| wholes.entry(head).or_default()) {
                parts.push(step_id.position);
                *counts += step.counts();
            }
            // The last step of an open job may yet grow.
            if standing.intake != Intake::Open || position + 1 < outline.step_count() {
                step.shrink_if_over();
            }
            steps.push(step);
        }
        self.counts += counts;
        let (dependents, tolerates, standing) =
            (Dependents::of(outline), job.tolerates.clone(), standing.clone());
        let (after, amended, has_failed_out, wall_us) = Default::default();
        self.open.insert(
            *id,
            Job {
                limits: *limits,
                standing,
                counts,
                steps,
                dependents,
                after,
                tolerates,
                wholes,
                amended,
                is_workflow: outline.is_workflow,
                has_past: job.has_past,
                courses: BTreeMap::new(),
                has_failed_out,
                is_kept_open: false,
                wall_us,
            },
        );
        step_ids(*id, outline.step_count()).for_each(|step| self.offer_all(step));
    }

    /// Tells the tasks' class that they can be lent, unless their step has to wait.
    fn offer(&mut self, id: StepId, tries: Tries, count: u64) {
        let class = self.enter_class(id, tries);
        if self[id].blockers == 0 && count > 0 {
            self.has_new_work |= self.classes.change(class, |class| class.ready.insert(id));
            self.classes[class].ready_tasks += count;
        }
    }

    fn offer_all(&mut self, id: StepId) {
        self[id].unlent_counts().into_iter().for_each(|(tries, count)| self.offer(id, tries, count));
    }

    /// Undoes an offer, for tasks that have just left the step's unlent ones.
    fn withdraw(&mut self, id: StepId, tries: Tries, count: u64) {
        if self[id].blockers == 0 {
            let class = self.class(id, tries);
            self.classes[class].ready_tasks -= count;
            if self[id].progress().unlent.iter().all(|(other, _)| self.class(id, *other) != class) {
                self.classes.change(class, |class| class.ready.remove(&id));
            }
        }
    }

    fn set_blockers(&mut self, id: StepId, blockers: u32) {
        let (was_free, was_blocked) = (self[id].blockers == 0, self[id].is_blocked());
        self[id].blockers = blockers;
        self.blocked_steps =
            self.blocked_steps + usize::from(self[id].is_blocked()) - usize::from(was_blocked);
        if was_free && blockers > 0 {
            for (tries, count) in self[id].unlent_counts() {
                let class = self.class(id, tries);
                self.classes.change(class, |class| class.ready.remove(&id));
                self.classes[class].ready_tasks -= count;
            }
        } else if !was_free {
            self.offer_all(id);
        }
    }

    /// Takes a ready task for a loan, and up to `most` in all with those that follow it.
    pub fn lend(&mut self, id: StepId, tries: Tries, first: u64, most: u64) -> Option<Range<u64>> {
        let indexes = self[id].progress_mut().take(tries, first, most)?;
        self.unrank(id, indexes.clone());
        self.withdraw(id, tries, indexes.end - indexes.start);
        self.note_lent(id, tries, indexes.end - indexes.start);
        self.changed.insert(id);
        Some(indexes)
    }

    pub fn note_lent(&mut self, id: StepId, tries: Tries, count: u64) {
        let class = self.enter_class(id, tries);
        self.classes.change(class, |class| *class.lent.entry(id).or_default() += count);
    }

    fn note_unlent(&mut self, id: StepId, tries: Tries, count: u64) {
        let class = self.class(id, tries);
        self.classes.change(class, |class| {
            class.lent.entry(id).and_modify(|lent| *lent -= count);
            if class.lent.get(&id) == Some(&0) {
                class.lent.remove(&id);
            }
        });
    }

    /// Takes back tasks that were lent but not started.
    pub fn take_back(&mut self, id: StepId, tries: Tries, indexes: Range<u64>) {
        self.note_unlent(id, tries, indexes.end - indexes.start);
        self.put_back(id, tries, indexes);
    }

    /// The one place that decides what becomes of tasks that wait and are on no loan.
    fn put_back(&mut self, id: StepId, tries: Tries, indexes: Range<u64>) {
        self.changed.insert(id);
        if let Some(state) = self[id].closed() {
            return self.rule(id, tries, indexes, state);
        }
        let Standing { held, cancelled, amendments, .. } = &self.open[&id.job].standing;
        let awaiting = self[id].terms.follows.iter().flat_map(|follow| {
            self.edges
                .pending(follow.job.unwrap_or(id.job), follow.leaders(indexes.clone()))
                .map(|leaders| follow.followers(leaders))
        });
        let kept = IndexSet::from_iter(held.within(indexes.clone()).chain(awaiting));
        let runs = Vec::from_iter(cancelled.gaps(indexes.clone()).flat_map(|run| amendments.split(run)));
        for run in Vec::from_iter(cancelled.within(indexes)) {
            self.rule(id, tries, run, State::Cancelled);
        }
        let runs = Vec::from_iter(
            runs.into_iter().flat_map(|(amendment, run)| self.sized(id, Tries { amendment, ..tries }, run)),
        );
        for (tries, run) in runs {
            kept.within(run.clone()).for_each(|part| self[id].progress_mut().park(tries, part));
            for part in kept.gaps(run) {
                self.offer(id, tries, part.end - part.start);
                self[id].progress_mut().put_back(tries, part.clone());
                self.rank(id, tries, part);
            }
        }
    }

    /// Takes out those of these tasks that wait and are on no loan.
    fn take_out(&mut self, id: StepId, indexes: Range<u64>) -> Vec<(Tries, Range<u64>)> {
        if self[id].counts()[State::Waiting] == 0 {
            return Vec::new();
        }
        let mut taken = take_within(&mut self[id].progress_mut().unlent, indexes.clone());
        taken.iter().for_each(|(tries, run)| self.withdraw(id, *tries, run.end - run.start));
        self.unrank(id, indexes.clone());
        taken.append(&mut take_within(&mut self[id].progress_mut().parked, indexes));
        taken
    }

    /// After something has changed that [`Self::put_back`] goes by.
    fn reconsider(&mut self, job: JobId, indexes: Range<u64>) {
        for (position, part) in self.open[&job].steps_with(indexes) {
            let id = StepId { job, position };
            self.take_out(id, part).into_iter().for_each(|(tries, run)| self.put_back(id, tries, run));
        }
    }

    /// Gives waiting tasks a final state.
    fn rule(&mut self, id: StepId, tries: Tries, indexes: Range<u64>, state: State) {
        self.shift(id, State::Waiting, state, indexes.clone());
        self.record(id.job, Verdict { indexes, state, attempts: tries.attempts });
    }

    fn record(&mut self, job: JobId, verdict: Verdict) {
        match self.unwritten.verdicts.last_mut() {
            _ if verdict.indexes.is_empty() => {}
            Some((other, last))
                if (*other, last.state, last.attempts, last.indexes.end)
                    == (job, verdict.state, verdict.attempts, verdict.indexes.start) =>
            {
                last.indexes.end = verdict.indexes.end
            }
            _ => self.unwritten.verdicts.push((job, verdict)),
        }
    }

    pub fn start(&mut self, id: StepId, index: u64) {
        self.shift(id, State::Waiting, State::Running, index..index + 1);
    }

    /// Ends a running task's attempt with what [`Tries::after`] gives, and tells the state that this leaves it in.
    pub fn finish(&mut self, id: StepId, index: u64, (state, tries): (State, Tries)) -> State {
        let is_cancelled =
            || self.open[&id.job].standing.cancelled.contains(index).then_some(State::Cancelled);
        let state = if state == State::Waiting {
            self[id].closed().or_else(is_cancelled).unwrap_or(state)
        } else {
            state
        };
        self.note_unlent(id, tries, 1);
        self.shift(id, State::Running, state, index..index + 1);
        if state == State::Waiting {
            self.put_back(id, tries, index..index + 1);
        } else if state == State::Failed {
            self.enforce_max_fails(id);
        }
        state
    }

    /// A job or step that is closed already is passed over quickly, since a million more may fail.
    fn enforce_max_fails(&mut self, id: StepId) {
        let job = &self.open[&id.job];
        let (head, is_closed) = (job.head_of(id.position), self[id].closed().is_some());
        let excess = |limits: Limits, counts: Counts| {
            limits.max_fails.map_or(0, |most| counts[State::Failed].saturating_sub(most))
        };
        let of_step = excess(self[id].terms.limits, job.counts_of(head));
        // Workers stop by themselves at such a failure, so it must close the job even if its own step is closed.
        if excess(job.limits(), job.counts) > 0 && !job.has_failed_out {
            self.job_mut(id.job).has_failed_out = true;
            self.close_job(id.job, State::Cancelled);
        } else if of_step == 1 || (of_step > 1 && !is_closed) {
            let parts = job.wholes.get(&head).map_or(vec![head], |(parts, _)| parts.clone());
            parts.into_iter().for_each(|position| self.close(StepId { position, ..id }, State::Cancelled));
        }
    }

    pub fn observe(&mut self, id: StepId, tries: Tries, wall_us: u64) {
        let class = self.class(id, tries);
        self.classes[class].wall_us.observe(wall_us);
        self.job_mut(id.job).wall_us.observe(wall_us);
    }

    fn shift(&mut self, id: StepId, from: State, to: State, indexes: Range<u64>) {
        let count = indexes.end - indexes.start;
        self.counts.shift(from, to, count);
        let job = self.open.get_mut(&id.job).expect("only an open job's tasks change");
        job.counts.shift(from, to, count);
        let (head, step) = (job.head_of(id.position), &mut job.steps[id.position as usize]);
        let was_blocked = step.is_blocked();
        step.progress_mut().counts.shift(from, to, count);
        self.blocked_steps = self.blocked_steps + usize::from(step.is_blocked()) - usize::from(was_blocked);
        job.wholes.entry(head).and_modify(|(_, counts)| counts.shift(from, to, count));
        if count > 0 && to.is_final() {
            if let Some(course) = job.courses.get_mut(&job.subject_of(id.position)) {
                course.study.forget(indexes.clone());
                course.probes.retain(|probe| !indexes.contains(probe));
            }
            self.news.extend(
                (job.counts_of(head).unfinished() == 0)
                    .then_some(order::News::Step(StepId { position: head, ..id })),
            );
            self.news.extend((!self.edges.is_empty()).then_some(order::News::Tasks(id.job, indexes, to)));
        }
        self.changed.insert(id);
    }

    pub fn close_job(&mut self, id: JobId, state: State) {
        self.end_intake(id, Intake::CutShort);
        step_ids(id, self.open.get(&id).map_or(0, |job| job.steps.len()))
            .for_each(|step| self.close(step, state));
    }

    /// Gives a final state to the step's waiting tasks. Those on loan get it as they come back.
    fn close(&mut self, id: StepId, state: State) {
        if self[id].closed().is_some() || self[id].counts().unfinished() == 0 {
            return;
        }
        self[id].progress_mut().closed = Some(state);
        self.changed.insert(id);
        let taken = self.take_out(id, self[id].indexes.clone());
        taken.into_iter().for_each(|(tries, run)| self.rule(id, tries, run, state));
        if self[id].counts().unfinished() > 0 {
            self.closed_on_loan.insert(id);
        }
    }

    pub fn has_changes(&self) -> bool {
        !self.changed.is_empty() || !self.changed_standings.is_empty() || self.has_ended_jobs()
    }

    pub fn has_ended_jobs(&self) -> bool {
        !self.unwritten.ended.is_empty()
    }

    /// Starts a commit with everything that changed about jobs and steps.
    pub fn take_changes(&mut self) -> Commit {
        let (mut commit, mut jobs) =
            (std::mem::take(&mut self.unwritten), std::mem::take(&mut self.changed_standings));
        commit.standings.extend(jobs.iter().map(|id| (*id, self.open[id].standing.clone())));
        for id in std::mem::take(&mut self.changed) {
            commit.steps.push((id, self[id].progress().into_owned()));
            let job = self.job_mut(id.job);
            if job.standing.intake != Intake::Open || id.position as usize + 1 < job.steps.len() {
                self[id].shrink_if_over();
            }
            jobs.insert(id.job);
        }
        commit.jobs.extend(jobs.into_iter().map(|id| (id, self.open[&id].counts)));
        self.ended.values_mut().for_each(|(_, committing)| *committing = true);
        commit
    }

    pub fn committed(&mut self) {
        self.ended.retain(|_, (_, committing)| !*committing);
    }
}
