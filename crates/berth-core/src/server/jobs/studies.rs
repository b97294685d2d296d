//! Each step's study, kept in step with its tasks: which of them wait in what order, and how much memory they get.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Instant;

use berth_topo::{Request, Want};

use super::{Job, Jobs};
use crate::learn::Study;
use crate::server::ranking::{Ranked, Ranking};
use crate::{Counts, IndexSet, StepId, Tries};

/// A study, and how the server stands with it.
#[derive(Default)]
pub(in crate::server) struct Course {
    pub study: Study,
    /// Set while its tasks start in another order than their own.
    pub ranking: Option<Ranking>,
    /// Those that have not started yet.
    pub probes: BTreeSet<u64>,
    /// The tasks before this one have been surveyed.
    pub surveyed_to: u64,
    pub is_being_surveyed: bool,
    /// Whether a survey has brought what no fit has used yet.
    pub has_new_traits: bool,
    pub wants_past: bool,
    /// Until then, its tasks wait for the store to tell of their past.
    pub held_until: Option<Instant>,
    pub last_fit: Option<Instant>,
    /// What its tasks were given when they were last all looked at.
    pub plain_memory: Option<u64>,
}

impl Job {
    pub fn subject_of(&self, position: u32) -> u32 {
        if self.is_workflow { self.head_of(position) } else { 0 }
    }

    pub fn parts_of(&self, subject: u32) -> Vec<u32> {
        match self.wholes.get(&subject) {
            _ if !self.is_workflow => (0..self.steps.len() as u32).collect(),
            whole => whole.map_or(vec![subject], |(parts, _)| parts.clone()),
        }
    }

    pub fn counts_of_subject(&self, subject: u32) -> Counts {
        if self.is_workflow { self.counts_of(subject) } else { self.counts }
    }
}

impl Jobs {
    /// The step under which this one is studied.
    pub fn subject(&self, id: StepId) -> StepId {
        StepId { position: self.open[&id.job].subject_of(id.position), ..id }
    }

    pub fn course(&self, id: StepId) -> Option<&Course> {
        let job = self.open.get(&id.job)?;
        job.courses.get(&job.subject_of(id.position)).map(|course| &**course)
    }

    pub fn course_mut(&mut self, id: StepId) -> Option<&mut Course> {
        let job = self.open.get_mut(&id.job)?;
        job.courses.get_mut(&job.subject_of(id.position)).map(|course| &mut **course)
    }

    pub fn study(&self, id: StepId) -> Option<&Study> {
        self.course(id).map(|course| &course.study)
    }

    /// None for a single task, which has nothing to teach, unless its memory is to be learned.
    pub fn begin_course(&mut self, id: StepId, tries: Tries) -> Option<&mut Course> {
        let (subject, learns_memory) = (self.subject(id), self.terms(id, tries).learns_memory());
        let job = self.open.get_mut(&id.job)?;
        if !job.courses.contains_key(&subject.position) {
            let may_grow = job.standing.intake == crate::job::Intake::Open;
            if job.counts_of_subject(subject.position).total() < 2 && !learns_memory && !may_grow {
                return None;
            }
            job.courses
                .insert(subject.position, Box::new(Course { wants_past: job.has_past, ..Course::default() }));
            self.studied.insert(subject);
        }
        let course = job.courses.get_mut(&subject.position)?;
        if learns_memory {
            course.study.learn_memory();
        }
        Some(course)
    }

    pub fn end_course(&mut self, subject: StepId) {
        self.studied.remove(&subject);
        self.open.get_mut(&subject.job).into_iter().for_each(|job| _ = job.courses.remove(&subject.position));
    }

    /// Enters tasks that can be lent into their step's ranking, if it has one.
    pub(super) fn rank(&mut self, step: StepId, tries: Tries, indexes: Range<u64>) {
        // Those that have failed before go last where time is short.
        if self.course(step).is_none_or(|course| course.ranking.is_none())
            || tries.is_reopened(self.terms(step, tries))
        {
            return;
        }
        let class = self.class(step, tries);
        let Some(Course { study, ranking: Some(ranking), probes, .. }) = self.course_mut(step) else {
            return;
        };
        for index in study.surveyed(indexes) {
            let length = if probes.contains(&index) {
                Some(Ranking::PROBE)
            } else {
                study.length(index, tries.at_least())
            };
            length
                .into_iter()
                .for_each(|length| ranking.insert(class, length, Ranked { step, tries, index }));
        }
    }

    pub(super) fn unrank(&mut self, step: StepId, indexes: Range<u64>) {
        if let Some(ranking) = self.course_mut(step).and_then(|course| course.ranking.as_mut()) {
            ranking.remove(indexes);
        }
    }

    /// The parts of a step that have tasks which were surveyed.
    fn surveyed_parts(&self, subject: StepId) -> Vec<StepId> {
        let (job, mut parts, mut from) = (&self.open[&subject.job], Vec::new(), 0);
        while let Some(index) = self.study(subject).and_then(|study| study.surveyed(from..u64::MAX).next()) {
            let position = job.steps.partition_point(|step| step.indexes.end <= index);
            let Some(step) = job.steps.get(position) else { break };
            parts.push(StepId { position: position as u32, ..subject });
            from = step.indexes.end;
        }
        parts
    }

    /// Makes the step's ranking anew.
    pub fn rerank(&mut self, subject: StepId) {
        self.course_mut(subject).into_iter().for_each(|course| course.ranking = Some(Ranking::default()));
        for step in self.surveyed_parts(subject) {
            for (tries, set) in self[step].progress().unlent.clone() {
                set.ranges().for_each(|run| self.rank(step, tries, run));
            }
        }
    }

    /// The tasks of a step that wait and are on no loan.
    pub fn at_rest_in(&self, subject: StepId) -> Vec<Range<u64>> {
        let job = &self.open[&subject.job];
        let steps = job.parts_of(subject.position).into_iter().map(|position| &job.steps[position as usize]);
        let waiting = steps.filter(|step| step.counts().unfinished() > 0);
        waiting
            .flat_map(|step| Vec::from_iter(step.progress().at_rest().flat_map(|(_, set)| set.ranges())))
            .collect()
    }

    /// With `--mem auto`: the most that a task can get, by its limit and on any worker that has all else that it needs.
    pub fn most_memory(&self, id: StepId, tries: Tries) -> Option<u64> {
        let terms = self.terms(id, tries);
        let limit_bytes = terms.learns_memory_up_to?;
        let bare = Vec::from_iter(
            terms
                .requests
                .iter()
                .map(|request| Request { memory_bytes: Want::Exactly(0), ..request.clone() }),
        );
        let able = self
            .capacities
            .iter()
            .filter(|capacity| bare.iter().any(|request| request.resolve(capacity).is_ok()));
        Some(able.map(|capacity| capacity.memory_bytes).max().unwrap_or(u64::MAX).min(limit_bytes))
    }

    /// The study, if it gives each task its own memory. Different amounts are different classes, which start out of order.
    pub fn sizes_singly(&self, id: StepId) -> Option<&Study> {
        self.study(id).filter(|study| study.tells_memory_apart() && !self.keeps_order(id))
    }

    pub fn keeps_order(&self, id: StepId) -> bool {
        let (job, terms) = (&self.open[&id.job], &self[id].terms);
        let amended = job.standing.amendments.general().and_then(|amendment| amendment.keeps_order);
        amended.unwrap_or(terms.timing.keeps_order)
            || terms.limits.max_running.or(job.limits().max_running) == Some(1)
    }

    /// What a task with `--mem auto` gets; without an index, one of which no traits are known.
    pub fn memory_for(&self, id: StepId, tries: Tries, index: Option<u64>) -> u64 {
        let Some(most_bytes) = self.most_memory(id, tries) else { return 0 };
        let index = index.filter(|_| self.sizes_singly(id).is_some());
        let learned = self.study(id).and_then(|study| study.memory_for(index)).unwrap_or(0);
        learned.max(tries.least_bytes).min(most_bytes)
    }

    /// These tasks in runs, each with its memory.
    pub(super) fn sized(
        &mut self,
        id: StepId,
        tries: Tries,
        indexes: Range<u64>,
    ) -> Vec<(Tries, Range<u64>)> {
        let bare = Tries { memory_bytes: 0, ..tries };
        self.enter_class(id, bare);
        if !self.terms(id, bare).learns_memory() {
            return vec![(bare, indexes)];
        }
        let study = self.sizes_singly(id);
        let known = IndexSet::from_iter(
            study.into_iter().flat_map(|study| study.surveyed(indexes.clone())).map(|index| index..index + 1),
        );
        let with = |index| Tries { memory_bytes: self.memory_for(id, bare, index), ..bare };
        let singly = known.ranges().flatten().map(|index| (with(Some(index)), index..index + 1));
        singly.chain(known.gaps(indexes).map(|run| (with(None), run))).collect()
    }

    /// After what [`Self::memory_for`] goes by has changed.
    pub fn resize(&mut self, subject: StepId) {
        let job = subject.job;
        for position in self.open[&job].parts_of(subject.position) {
            self.reconsider(job, self[StepId { job, position }].indexes.clone());
        }
    }
}
