//! Noticing a worker that fails what others finish.
//!
//! Failures in a row prove nothing, since neighbouring tasks often fail for the same reason of their own. So they only
//! open a *case*: the worker gets none of the job's tasks for a while, and the job cannot end. Once others show that the
//! job works, one failed task runs again on the same worker. That is the *control*: a task may pass a second time anywhere,
//! as by skipping an output that is there, so its success never counts. If it fails again, a few of the failed tasks run
//! on other workers. If those succeed, the worker is sick and all of them run again.
//!
//! Tasks run again by the same way as for a user's retry, which needs the store: see [`Server::poll_rerun`]. Only the
//! verdict is stored. A server that restarts forgets open cases, and their tasks stay failed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::Server;
use super::changes::{History, Unchanged};
use super::choice::Task;
use super::peer::Peer;
use super::records::{AttemptRecord, Outgoing};
use crate::health::{LONG_STREAK, Sickness, Sign, is_worth_a_look};
use crate::job::Amendment;
use crate::protocol::{Leave, Ticket, ToWorker};
use crate::{IndexSet, JobId, Outcome, State, StepId, Tries, WorkerId};

/// How long the first case keeps tasks from a worker. It doubles with the failures, so a sound worker that has met a
/// stretch of bad tasks does not idle through the others' long ones.
const FIRST_REST: Duration = Duration::from_secs(10);
/// So many tasks run again to test a suspicion, and the majority decides.
const TRIAL_TASKS: usize = 3;
/// A streak counts only if the job's scattered failures would bring it about less often than this.
const BY_CHANCE: f64 = 0.001;
/// With more at once, it is hardly the nodes.
const MOST_CASES: usize = 64;

/// The failures of one job on one worker since its last success there.
struct Streak {
    count: u64,
    /// Those that have ended their tasks, and have not been put to the test.
    failed: IndexSet,
    all: IndexSet,
    last: (StepId, Tries, Outcome),
    /// Whether one of its tasks has failed here a second time.
    has_repeat: bool,
}

/// How a job fares on the workers that can finish its tasks.
#[derive(Default)]
struct Tally {
    successes: u64,
    failures: u64,
}

#[derive(Default)]
struct Case {
    /// For how long and since when the worker gets none of the job's untried tasks.
    rest: Option<(Duration, Option<Instant>)>,
    has_control: bool,
    is_on_trial: bool,
    /// How the streak's tasks have ended elsewhere.
    successes: usize,
    failures: usize,
}

#[derive(Default)]
pub(super) struct Health {
    streaks: BTreeMap<(JobId, WorkerId), Streak>,
    tallies: BTreeMap<JobId, Tally>,
    cases: BTreeMap<(JobId, WorkerId), Case>,
    /// The tasks whose next attempt is a control, by job and index, with the worker that it tests.
    controls: BTreeMap<(JobId, u64), WorkerId>,
    /// For the driver, with that worker if it is a control. The first is with the driver if `is_rerunning`.
    reruns: VecDeque<(JobId, IndexSet, Option<WorkerId>)>,
    is_rerunning: bool,
}

impl Health {
    pub fn forget(&mut self, job: JobId) {
        self.tallies.remove(&job);
        self.streaks.retain(|(other, _), _| *other != job);
        self.cases.retain(|(other, _), _| *other != job);
        self.controls.retain(|(other, _), _| *other != job);
        self.reruns.iter_mut().filter(|rerun| rerun.0 == job).for_each(|rerun| rerun.1 = IndexSet::default());
    }

    pub fn has_cases(&self) -> bool {
        !self.cases.is_empty()
    }

    pub fn suspects(&self, worker: WorkerId) -> bool {
        self.cases.keys().any(|(_, suspect)| *suspect == worker)
    }

    pub fn is_control(&self, job: JobId, index: u64) -> bool {
        self.controls.contains_key(&(job, index))
    }

    /// For tasks that are retried in earnest.
    pub fn drop_controls(&mut self, job: JobId, tasks: &IndexSet) {
        self.controls.retain(|(other, index), _| *other != job || !tasks.contains(*index));
    }
}

impl Server {
    /// The suspect whose case keeps this task from this worker.
    pub(super) fn case_against(
        &self,
        peer: &Peer,
        Task { step, tries, index, .. }: Task,
    ) -> Option<WorkerId> {
        let Health { streaks, cases, controls, .. } = &self.health;
        let worker = self.health.has_cases().then(|| self.peers.with_token(peer.record.profile.token))??;
        let tested =
            controls.get(&(step.job, index)).filter(|tested| cases.contains_key(&(step.job, **tested)));
        if let Some(&tested) = tested {
            return (tested != worker).then_some(tested);
        }
        let (case, streak) = (cases.get(&(step.job, worker))?, &streaks[&(step.job, worker)]);
        let is_kept = match tries.attempts {
            0 => case.rest.is_some(),
            _ => streak.has_repeat || !streak.all.contains(index),
        };
        // The case lasts until the job's tasks have ended, so one that cannot do without the suspect must not wait for it.
        (is_kept && self.has_witness_for(step, tries)).then_some(worker)
    }

    /// A workflow's other steps may not need what the worker lacks. Where steps are single tasks, all have to count.
    fn ends_streak(&self, streak: &Streak, step: StepId, index: u64) -> bool {
        let job = self.jobs.job(step.job);
        let failing = job.head_of(streak.last.0.position);
        failing == job.head_of(step.position)
            || job.counts_of(failing).total() < LONG_STREAK
            || streak.all.contains(index)
    }

    /// Takes in an attempt that has just ended on one node.
    pub(super) fn note_health(&mut self, step: StepId, tries: Tries, record: &AttemptRecord) {
        let (key, index) = ((step.job, record.worker), record.id.index);
        let outcome = record.outcome.as_ref().expect("it has ended");
        let Some(sign) = Sign::of(outcome, self.jobs.terms(step, tries)).filter(|_| !record.is_excused)
        else {
            return;
        };
        let tested = self.health.controls.remove(&(step.job, index));
        if let Some(other) = tested.filter(|tested| *tested != record.worker) {
            return self.close_case((step.job, other));
        }
        let is_beside_the_point = |streak: &Streak| !self.ends_streak(streak, step, index);
        if sign == Sign::Success && self.health.streaks.get(&key).is_some_and(is_beside_the_point) {
            return;
        }
        let Health { streaks, tallies, cases, controls, .. } = &mut self.health;
        for (other, case) in cases.iter_mut().filter(|(other, _)| other.0 == step.job && **other != key) {
            if streaks[other].all.contains(index) {
                *(if sign == Sign::Success { &mut case.successes } else { &mut case.failures }) += 1;
            }
        }
        if sign == Sign::Success {
            let (tally, broken) = (tallies.entry(step.job).or_default(), streaks.remove(&key));
            let count = broken.map_or(0, |streak| streak.count);
            (tally.successes, tally.failures) = (tally.successes + 1, tally.failures + count);
            // The cause has passed by itself, so it may have passed for the others too.
            let suspects =
                cases.keys().filter(|other| other.0 == step.job && (count >= LONG_STREAK || **other == key));
            return Vec::from_iter(suspects.copied()).into_iter().for_each(|key| self.close_case(key));
        }
        let (last, (failed, all)) = ((step, tries, outcome.clone()), Default::default());
        let streak = streaks.entry(key).or_insert(Streak {
            count: 0,
            failed,
            all,
            last: last.clone(),
            has_repeat: false,
        });
        (streak.count, streak.last) = (streak.count + 1, last);
        if streak.all.contains(index) {
            streak.has_repeat = true;
            controls.retain(|(job, _), tested| (*job, *tested) != key);
        }
        streak.all.insert(index..index + 1);
        if record.state == State::Failed {
            streak.failed.insert(index..index + 1);
        }
        let count = streak.count;
        if is_worth_a_look(count) && cases.len() < MOST_CASES && self.has_witness(key) {
            let rest = FIRST_REST.saturating_mul((count / LONG_STREAK).min(360) as u32);
            self.health.cases.entry(key).or_default().rest = Some((rest, None));
            self.jobs.keep_open(step.job, true);
            self.recall_all(record.worker);
        }
    }

    pub(super) fn recall_all(&mut self, worker: WorkerId) {
        let queued = self.peers[&worker].loans.iter().filter(|(_, loan)| !loan.record.unstarted.is_empty());
        for ticket in Vec::from_iter(queued.map(|(loan, _)| Ticket { loan: *loan, index: 0 })) {
            self.send(worker, Outgoing::Message(ToWorker::Recall(ticket)));
        }
    }

    fn has_witness(&self, key: (JobId, WorkerId)) -> bool {
        let (step, tries, _) = self.health.streaks[&key].last;
        self.has_witness_for(step, tries)
    }

    /// Whether a worker that does not fail all the job's tasks could run such a one by itself.
    fn has_witness_for(&self, step @ StepId { job, .. }: StepId, tries: Tries) -> bool {
        let class = &self.jobs.classes[self.jobs.class(step, tries)];
        let spans_nodes = class.key.shape.is_some_and(|shape| {
            shape.nodes.is_some_and(|nodes| nodes > 1)
                || shape.per_node.is_some_and(|each| each < shape.ranks)
        });
        !spans_nodes
            && self.peers.iter().any(|(worker, peer)| {
                peer.takes_work()
                    && self
                        .health
                        .streaks
                        .get(&(job, *worker))
                        .is_none_or(|streak| streak.count < LONG_STREAK)
                    && peer.capacity().clone().fill(&class.rank_needs(peer.capacity()), u64::MAX)
                        >= class.ranks().into()
            })
    }

    fn close_case(&mut self, key @ (job, worker): (JobId, WorkerId)) {
        self.health.cases.remove(&key);
        self.rounds.revisit(worker);
        self.keep_open_if_needed(job);
    }

    fn keep_open_if_needed(&mut self, job: JobId) {
        let Health { cases, reruns, .. } = &self.health;
        let is_needed = cases.keys().any(|key| key.0 == job) || reruns.iter().any(|rerun| rerun.0 == job);
        self.jobs.keep_open(job, is_needed);
    }

    /// For a job that a user has cancelled.
    pub(super) fn drop_cases(&mut self, job: JobId) {
        let suspects = Vec::from_iter(self.health.cases.keys().filter(|key| key.0 == job).copied());
        suspects.into_iter().for_each(|key| self.close_case(key));
        self.health.forget(job);
    }

    /// Takes every open case as far as the evidence goes.
    pub(super) fn judge_workers(&mut self, now: Instant) {
        for key @ (job, worker) in Vec::from_iter(self.health.cases.keys().copied()) {
            // A verdict closes its worker's other cases too.
            let Some(Case { rest, .. }) = self.health.cases.get_mut(&key) else { continue };
            if rest.take_if(|(rest, since)| *since.get_or_insert(now) + *rest <= now).is_some() {
                self.rounds.revisit(worker);
            }
            let Health { streaks, tallies, cases, reruns, .. } = &self.health;
            let (case, streak, state) = (&cases[&key], &streaks[&key], self.jobs.job(job));
            let is_over = state.counts.unfinished() == 0 && reruns.iter().all(|rerun| rerun.0 != job);
            let is_telling = tallies.get(&job).is_some_and(|Tally { successes, failures }| {
                let ended = (successes + failures) as f64;
                ((*failures as f64 + 1.0) / (ended + 2.0)).powf(streak.count as f64) * ended < BY_CHANCE
            });
            let is_proven = is_telling
                && streak.has_repeat
                && case.successes > case.failures
                && (is_over || case.successes > TRIAL_TASKS / 2);
            let is_untestable = !streak.has_repeat && !self.peers.get(&worker).is_some_and(Peer::takes_work);
            let control =
                streak.failed.first().filter(|_| is_telling && !streak.has_repeat && !case.has_control);
            if state.has_failed_out {
                self.close_case(key);
            } else if is_proven {
                self.find_sick(key);
            } else if case.failures > TRIAL_TASKS / 2 || is_untestable || !self.has_witness(key) {
                self.close_case(key);
            } else if let Some(index) = control {
                self.health.cases.entry(key).and_modify(|case| case.has_control = true);
                self.health.reruns.push_back((job, (index..index + 1).into(), Some(worker)));
            } else if is_telling && streak.has_repeat && !case.is_on_trial {
                let chosen = streak.failed.ranges().flatten().take(TRIAL_TASKS);
                let chosen = IndexSet::from_iter(chosen.map(|index| index..index + 1));
                self.health
                    .streaks
                    .entry(key)
                    .and_modify(|streak| streak.failed = streak.failed.without(&chosen));
                self.health.cases.entry(key).and_modify(|case| case.is_on_trial = true);
                self.health.reruns.push_back((job, chosen, None));
            } else if is_over {
                self.close_case(key);
            }
        }
    }

    /// Its streaks in other jobs are its fault too.
    fn find_sick(&mut self, key @ (job, worker): (JobId, WorkerId)) {
        let Streak { count, last, .. } = &self.health.streaks[&key];
        let sickness = Sickness { job, failures: *count, last: last.2.clone() };
        if self.peers.contains_key(&worker) {
            self.peers.with_new_record(worker).record.sickness = Some(sickness);
            self.recall_all(worker);
        }
        let is_its_own = |(job, other): &(JobId, WorkerId)| *other == worker && self.jobs.get(*job).is_some();
        for key in Vec::from_iter(self.health.streaks.keys().copied().filter(is_its_own)) {
            let streak = self.health.streaks.remove(&key).expect("it was just found");
            self.health.reruns.push_back((key.0, streak.failed, None));
            self.close_case(key);
        }
        self.next_commit.hurry();
    }

    /// A run whose other workers have all ended would else wait for ever.
    pub(super) fn send_off_sick_workers(&mut self) {
        let is_idle = |peer: &Peer| peer.record.sickness.is_some() && peer.record.profile.of_run;
        if self.peers.values().all(is_idle) {
            let staying = self.peers.iter().filter(|(_, peer)| peer.record.leaving.is_none());
            let workers = BTreeSet::from_iter(staying.map(|(worker, _)| *worker));
            workers.into_iter().for_each(|worker| self.stop_worker(worker, Leave::Drain));
        }
    }

    /// Lends to it again.
    pub fn resume_worker(&mut self, worker: WorkerId) {
        if self.peers.contains_key(&worker) {
            self.peers.with_new_record(worker).record.sickness = None;
            self.rounds.revisit(worker);
        }
    }

    /// A job of which tasks are to run again. The driver answers with [`Self::rerun`].
    pub fn poll_rerun(&mut self) -> Option<JobId> {
        let (job, ..) = self.health.reruns.front().filter(|_| !self.health.is_rerunning)?;
        self.health.is_rerunning = true;
        Some(*job)
    }

    /// As [`Self::retry`]; without `histories`, the tasks stay failed. Gives them, unless it has to be called again after
    /// the next commit.
    pub fn rerun(&mut self, histories: Option<Vec<History>>) -> Option<IndexSet> {
        let (job, tasks, tested) = self.health.reruns.front().cloned().expect("the driver was given one");
        let state = self.jobs.job(job);
        let is_moot = tested.is_some_and(|tested| !self.health.cases.contains_key(&(job, tested)));
        let tasks = if state.has_failed_out || is_moot {
            IndexSet::default()
        } else {
            tasks.without(&state.standing.cancelled)
        };
        let retried = histories.map(|histories| self.retry(&tasks, &Amendment::default(), histories));
        if retried == Some(Err(Unchanged::Unsettled)) {
            return None;
        }
        let is_wanted = |tested: &WorkerId| {
            self.health.streaks.get(&(job, *tested)).is_none_or(|streak| !streak.has_repeat)
        };
        if let Some((tested, index)) = tested.filter(is_wanted).zip(tasks.first())
            && matches!(retried, Some(Ok(1..)))
        {
            self.health.controls.insert((job, index), tested);
        }
        self.health.reruns.pop_front();
        self.health.is_rerunning = false;
        self.keep_open_if_needed(job);
        self.next_commit.hurry();
        Some(tasks)
    }
}
