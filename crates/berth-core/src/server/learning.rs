//! The server's part in learning: it feeds each step's study, has its driver find out what only that can, and
//! takes back the loans that a new fit has overtaken.

use std::collections::{BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::Server;
use super::peer::HeldLoan;
use super::records::{AttemptRecord, OpenJob, Outgoing};
use crate::learn::{Observation, SLOW, Survey, Surveyed};
use crate::protocol::{Ticket, ToWorker};
use crate::{IndexSet, Outcome, State, StepId, Tries, WorkerId};

/// The tasks whose traits are in memory: so many, and three for each that runs, within a bound. Their ready ones are
/// as many ranges at worst, which every commit writes.
const WINDOW: u64 = 4_096;
const MOST_WINDOW: u64 = 60_000;
const MOST_PER_SURVEY: u64 = 20_000;
/// Tasks that end at a higher rate, in a second, are not worth a loan each.
const MOST_RATE: f64 = 2_000.0;
/// So many steps are studied before any of their tasks starts.
const STUDIED_AHEAD: usize = 256;
/// The longest that tasks wait for their past, which a slow file system may hold up.
const PATIENCE_FOR_PAST: Duration = Duration::from_secs(1);
/// A round fits at most so many studies anew, and a tick looks at so many.
const FITS_PER_ROUND: usize = 8;
const STUDIES_PER_TICK: usize = 512;
/// A queued task is taken back if its prediction has moved by this factor, or one that is by this factor longer waits.
const OUTDATED: f64 = 1.5;

#[derive(Default)]
pub(super) struct Learning {
    /// The steps to fit anew.
    due: BTreeSet<StepId>,
    /// The next tick goes on after this one.
    last_looked_at: Option<StepId>,
    surveys: VecDeque<Survey>,
    /// The steps whose tasks wait for their past.
    pub held: BTreeSet<StepId>,
    /// The workers that have joined so far, and those that are there, when they were last added up.
    counted: (WorkerId, usize),
    /// Of all workers.
    pub cores: f64,
    /// Whether any has had a deadline.
    pub has_deadline: bool,
}

impl Learning {
    pub fn is_due(&self) -> bool {
        !self.due.is_empty()
    }
}

impl Server {
    /// To be called after [`Self::poll_commit`], until it gives nothing.
    pub fn poll_survey(&mut self) -> Option<Survey> {
        self.learning.surveys.pop_front()
    }

    pub fn handle_survey(&mut self, subject: StepId, surveyed: Surveyed, _now: Instant) {
        self.learning.held.remove(&subject);
        self.jobs.has_new_work = true;
        if self.jobs.course(subject).is_none() {
            return;
        }
        let unfinished = self.unfinished_in(subject);
        let course = self.jobs.course_mut(subject).expect("it was just found");
        // After a question for the past alone, its tasks are still to be surveyed.
        if std::mem::take(&mut course.wants_past) && surveyed.traits.is_empty() {
            course.surveyed_to = 0;
        }
        (course.is_being_surveyed, course.has_new_traits, course.held_until) = (false, true, None);
        course.study.take_in(surveyed, &unfinished);
        self.learning.due.insert(subject);
    }

    /// Has the steps of a job that has just been added or restored look for their past before anything starts.
    pub(super) fn recall_past(&mut self, job: &OpenJob) {
        for position in (0..job.outline.step_count().min(STUDIED_AHEAD) as u32).filter(|_| job.has_past) {
            let id = StepId { job: job.id, position };
            if self.jobs.studied.len() >= STUDIED_AHEAD || self.jobs.get(job.id).is_none() {
                return;
            }
            let Some((tries, _)) =
                self.jobs[id].unlent_counts().pop().filter(|_| self.jobs.course(id).is_none())
            else {
                continue;
            };
            if self.jobs.begin_course(id, tries).is_some() {
                self.learning.held.insert(self.jobs.subject(id));
                self.survey(self.jobs.subject(id), 0);
            }
        }
    }

    /// The running tasks and the queued ones of a step, as far as the loans go.
    pub(super) fn loans_of(&self, subject: StepId) -> impl Iterator<Item = &HeldLoan> {
        let loans = self.peers.values().flat_map(|peer| peer.loans.values());
        loans.filter(move |loan| {
            loan.record.step.job == subject.job && self.jobs.subject(loan.record.step) == subject
        })
    }

    fn unfinished_in(&self, subject: StepId) -> IndexSet {
        let lent = self.loans_of(subject).flat_map(|loan| {
            loan.running.keys().map(|index| *index..index + 1).chain([loan.record.unstarted.clone()])
        });
        let gangs = self
            .gangs
            .values()
            .map(|gang| &gang.record)
            .filter(|gang| self.jobs.subject(gang.step) == subject);
        self.jobs
            .at_rest_in(subject)
            .into_iter()
            .chain(lent)
            .chain(gangs.map(|gang| gang.index..gang.index + 1))
            .collect()
    }

    /// Asks for the traits of more tasks, if the window has room for many.
    fn survey(&mut self, subject: StepId, running: u64) {
        let (job, window) = (self.jobs.job(subject.job), (WINDOW + 3 * running).min(MOST_WINDOW));
        let Some(course) = self.jobs.course(subject).filter(|course| !course.is_being_surveyed) else {
            return;
        };
        let (known, from) = (course.study.surveyed_count() as u64, course.surveyed_to);
        let end = job.steps.last().map_or(0, |step| step.indexes.end);
        if !course.wants_past && (known > window / 2 || from >= end) {
            return;
        }
        let (mut unknown, mut tasks) =
            (IndexSet::from_iter(self.unfinished_in(subject).within(from..end)), IndexSet::default());
        let mut room = window.saturating_sub(known).min(MOST_PER_SURVEY);
        while let Some(run) = unknown.take_first(room).filter(|run| !run.is_empty()) {
            room -= run.end - run.start;
            tasks.insert(run);
        }
        let course = self.jobs.course_mut(subject).expect("it was just found");
        course.surveyed_to = unknown.first().unwrap_or(end);
        if course.wants_past || !tasks.is_empty() {
            course.is_being_surveyed = true;
            let tasks = tasks.union(&course.study.unexplained());
            self.learning.surveys.push_back(Survey { subject, tasks, wants_past: course.wants_past });
        }
    }

    pub(super) fn note_start(&mut self, step: StepId, tries: Tries, index: u64, unix_ms: u64) {
        let Some(course) = self.jobs.begin_course(step, tries) else { return };
        if unix_ms > 0 && tries.continues == 0 {
            course.study.note_start(index, unix_ms);
        }
        course.probes.remove(&index);
    }

    /// Before the attempt's task gets its next state.
    pub(super) fn learn_from(&mut self, step: StepId, tries: Tries, record: &AttemptRecord) {
        let power = self.peers.get(&record.worker).and_then(|peer| peer.record.budget.power);
        // One that was cut off before may have gone on from a checkpoint.
        let is_from_start = tries.continues == 0 && (tries.requeues == 0 || tries.at_least_s > 0);
        let observation = record.usage.filter(|_| is_from_start).and_then(|usage| {
            let is_cut_short = match record.outcome.as_ref()? {
                Outcome::Exited(0) => false,
                Outcome::CutOff | Outcome::TimedOut => true,
                _ => return None,
            };
            let (wall, peak_bytes) = (Duration::from_micros(usage.wall_us), usage.max_rss_bytes);
            Some(Observation { wall, power, peak_bytes, is_cut_short, ..Observation::default() })
        });
        let Some(course) = self.jobs.course_mut(step) else { return };
        course.study.note_end(record.id.index, observation);
        let outgrown = record
            .usage
            .filter(|_| record.learned_bytes.is_some() && record.outcome == Some(Outcome::OutOfMemory));
        outgrown.iter().for_each(|usage| course.study.note_outgrown(record.id.index, usage.max_rss_bytes));
        if course.study.has_much_news() || outgrown.is_some() {
            self.learning.due.insert(self.jobs.subject(step));
        }
    }

    /// At each tick: finds the studies that have news, or whose running tasks have aged.
    pub(super) fn look_at_studies(&mut self, now: Instant) {
        for subject in self.learning.held.clone() {
            let course = self.jobs.course_mut(subject);
            if course.is_none_or(|course| *course.held_until.get_or_insert(now + PATIENCE_FOR_PAST) <= now) {
                self.learning.held.remove(&subject);
                self.jobs.has_new_work = true;
            }
        }
        let (studied, now_ms) = (&self.jobs.studied, self.epoch.unix_ms(now));
        let later = self.learning.last_looked_at.into_iter().flat_map(|last| studied.range(last..).skip(1));
        let subjects =
            Vec::from_iter(later.chain(studied).take(STUDIES_PER_TICK.min(studied.len())).copied());
        self.learning.last_looked_at = subjects.last().copied();
        for subject in subjects {
            let Some(course) = self.jobs.course(subject) else { continue };
            let runs = self.jobs.job(subject.job).counts_of_subject(subject.position)[State::Running] > 0;
            // Of long tasks, a second more or less says nothing new.
            let wait = course.study.mean(now_ms) / if course.study.has_news() { 64 } else { 16 };
            if (runs || course.study.has_news()) && course.last_fit.is_none_or(|last| now >= last + wait) {
                self.learning.due.insert(subject);
            }
        }
        self.learning.counted = Default::default();
    }

    fn add_up_workers(&mut self) {
        let counted = (self.peers.keys().next_back().copied().unwrap_or_default(), self.peers.len());
        if std::mem::replace(&mut self.learning.counted, counted) == counted {
            return;
        }
        let staying = || self.peers.values().filter(|peer| peer.record.leaving.is_none());
        self.learning.cores = staying().map(|peer| peer.capacity().cores.as_f64()).sum();
        self.learning.has_deadline |= staying().any(|peer| peer.record.budget.end_ms.is_some());
        let mut capacities = Vec::new();
        for capacity in staying().map(|peer| peer.capacity()) {
            capacities.extend((!capacities.contains(capacity)).then(|| capacity.clone()));
        }
        if !capacities.is_empty() && capacities != self.jobs.capacities {
            self.jobs.capacities = capacities;
            let sized = self
                .jobs
                .studied
                .iter()
                .filter(|subject| self.jobs.study(**subject).is_some_and(|study| study.learns_memory()));
            Vec::from_iter(sized.copied()).into_iter().for_each(|subject| self.jobs.resize(subject));
        }
    }

    /// Once a worker has a deadline, rankings need their tables for it.
    pub(super) fn note_deadline(&mut self) {
        if !std::mem::replace(&mut self.learning.has_deadline, true) {
            self.learning.due.extend(&self.jobs.studied);
        }
    }

    /// Before each round.
    pub(super) fn learn(&mut self, now: Instant) {
        if !self.jobs.studied.is_empty() {
            self.add_up_workers();
        }
        for _ in 0..FITS_PER_ROUND {
            let Some(subject) = self.learning.due.pop_first() else { return };
            self.refit(subject, now);
        }
    }

    fn refit(&mut self, subject: StepId, now: Instant) {
        let (Some(job), now_ms) = (self.jobs.get(subject.job), self.epoch.unix_ms(now)) else { return };
        let (running, keeps_order) =
            (job.counts_of_subject(subject.position)[State::Running], self.jobs.keeps_order(subject));
        let Some(course) = self.jobs.course_mut(subject) else { return };
        course.study.refit(running, now_ms);
        course.last_fit = Some(now);
        let (mean, learns_memory) = (course.study.mean(now_ms), course.study.learns_memory());
        let is_slow = mean >= SLOW && (running as f64) < MOST_RATE * mean.as_secs_f64();
        let (has_new_traits, was_ranked) =
            (std::mem::take(&mut course.has_new_traits), course.ranking.take().is_some());
        let plain_memory = course.study.memory_for(None);
        let is_resized = std::mem::replace(&mut course.plain_memory, plain_memory) != plain_memory
            || course.study.tells_memory_apart();
        if course.wants_past || is_slow || learns_memory {
            self.survey(subject, running);
        }
        if is_resized {
            self.jobs.resize(subject);
        }
        if is_slow && !keeps_order {
            self.order(subject, running, has_new_traits);
        }
        let is_ranked = self.jobs.course(subject).is_some_and(|course| course.ranking.is_some());
        if is_resized || (is_ranked && !was_ranked) {
            let holders = self
                .peers
                .iter()
                .filter(|(_, peer)| peer.loans.values().any(|loan| loan.record.step.job == subject.job));
            Vec::from_iter(holders.map(|(worker, _)| *worker))
                .into_iter()
                .for_each(|worker| self.recall_outdated(worker, now));
        }
        self.jobs.has_new_work |= has_new_traits;
    }

    /// Ranks a step's tasks, if there is anything to rank them by.
    fn order(&mut self, subject: StepId, running: u64, has_new_traits: bool) {
        let Some(course) = self.jobs.course(subject) else { return };
        if has_new_traits && !course.study.tells_apart() {
            let queued = self.loans_of(subject).map(|loan| loan.record.unstarted.clone());
            let waiting = IndexSet::from_iter(self.jobs.at_rest_in(subject).into_iter().chain(queued));
            // With only one more wave to come, all start at once anyway.
            if let Some(course) =
                self.jobs.course_mut(subject).filter(|_| running > 1 && waiting.len() > 2 * running)
            {
                course
                    .probes
                    .append(&mut course.study.choose_probes(|index| waiting.contains(index), running));
            }
        }
        if self
            .jobs
            .course(subject)
            .is_none_or(|course| course.probes.is_empty() && !course.study.tells_apart())
        {
            return;
        }
        self.jobs.rerank(subject);
        let Some(course) = self.jobs.course_mut(subject).filter(|_| self.learning.has_deadline) else {
            return;
        };
        if let Some(ranking) = &mut course.ranking {
            ranking.endgame = course.study.endgame(&ranking.lengths(), running as usize);
        }
    }

    /// From which task on a queued loan would be lent otherwise now, if at all.
    fn outdated_from(&self, worker: WorkerId, loan: &HeldLoan) -> Option<u64> {
        let (step, tries, unstarted) = (loan.record.step, loan.record.tries, loan.record.unstarted.clone());
        let (course, first) =
            (self.jobs.course(step)?, unstarted.clone().next().filter(|_| loan.recall.is_none())?);
        if course.study.learns_memory() {
            let is_misfit = |index| {
                let due_bytes = self.jobs.memory_for(step, tries, index);
                due_bytes > tries.memory_bytes || due_bytes as f64 * OUTDATED < tries.memory_bytes as f64
            };
            let mut known =
                course.study.surveyed(unstarted.clone()).filter(|_| self.jobs.sizes_singly(step).is_some());
            if is_misfit(Some(first)) || known.any(|index| is_misfit(Some(index))) {
                return Some(first);
            }
        }
        let ranking = course.ranking.as_ref().filter(|_| !tries.is_reopened(self.jobs.terms(step, tries)))?;
        if !course.study.tells_apart() {
            return course.probes.range(unstarted).next().copied().filter(|_| loan.predicted.is_none());
        }
        let length =
            course.study.length(first, tries.at_least()).filter(|_| !course.probes.contains(&first))?;
        let Some(told) = loan.predicted.map(|told| told.as_secs_f64()) else { return Some(first) };
        let has_longer =
            || ranking.longest(loan.class, f64::MAX).is_some_and(|(longest, _)| longest > OUTDATED * length);
        // Near a deadline a brief task may be the right one.
        let is_passed = self.peers[&worker].record.budget.end_ms.is_none() && has_longer();
        (length.max(told) > OUTDATED * length.min(told) || is_passed).then_some(first)
    }

    pub(super) fn recall_outdated(&mut self, worker: WorkerId, now: Instant) {
        let loans = self.peers[&worker].loans.iter();
        let outdated = loans.filter_map(|(id, loan)| {
            Some((Ticket { loan: *id, index: self.outdated_from(worker, loan)? }, loan.class))
        });
        for (ticket, class) in Vec::from_iter(outdated) {
            self.jobs.classes[class].victims.insert(worker);
            self.peers[&worker]
                .loans
                .entry(ticket.loan)
                .and_modify(|loan| loan.recall = Some((now, ticket.index)));
            self.send(worker, Outgoing::Message(ToWorker::Recall(ticket)));
        }
    }
}
