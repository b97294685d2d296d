//! Noticing a worker that fails what others finish.
//!
//! Failures in a row prove nothing, since neighbouring tasks often fail for the same reason of their own. So they only
//! open a *case*: the worker gets no tasks for a while, and the job cannot end. Once others show that the job works,
//! a few of the failed tasks run again there. If those succeed, the worker is sick and all of them run again.
//!
//! Tasks run again by the same way as for a user's retry, which needs the store: see [`Server::poll_rerun`]. Only the
//! verdict is stored. A server that restarts forgets open cases, and their tasks stay failed.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::Server;
use super::changes::{History, Unchanged};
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
}

/// How a job fares on the workers that can finish its tasks.
#[derive(Default)]
struct Tally {
    successes: u64,
    failures: u64,
}

#[derive(Default)]
struct Case {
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
    /// For the driver. The first is with it if `is_rerunning`.
    reruns: VecDeque<(JobId, IndexSet)>,
    is_rerunning: bool,
}

impl Health {
    pub fn forget(&mut self, job: JobId) {
        self.tallies.remove(&job);
        self.streaks.retain(|(other, _), _| *other != job);
        self.cases.retain(|(other, _), _| *other != job);
        self.reruns
            .iter_mut()
            .filter(|(other, _)| *other == job)
            .for_each(|(_, tasks)| *tasks = IndexSet::default());
    }
}

impl Server {
    /// Takes in an attempt that has just ended on one node.
    pub(super) fn note_health(&mut self, step: StepId, tries: Tries, record: &AttemptRecord) {
        let (key, index) = ((step.job, record.worker), record.id.index);
        let outcome = record.outcome.as_ref().expect("it has ended");
        let Some(sign) = Sign::of(outcome, self.jobs.terms(step, tries)).filter(|_| !record.is_excused)
        else {
            return;
        };
        let Health { streaks, tallies, cases, .. } = &mut self.health;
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
        let streak = streaks.entry(key).or_insert(Streak { count: 0, failed, all, last: last.clone() });
        (streak.count, streak.last) = (streak.count + 1, last);
        streak.all.insert(index..index + 1);
        if record.state == State::Failed {
            streak.failed.insert(index..index + 1);
        }
        let count = streak.count;
        if is_worth_a_look(count) && cases.len() < MOST_CASES && self.has_witness(key) {
            self.health.cases.entry(key).or_default();
            self.jobs.keep_open(step.job, true);
            let peer = &mut self.peers[&record.worker];
            peer.suspected_in.insert(step.job);
            peer.rests = Some((FIRST_REST.saturating_mul((count / LONG_STREAK).min(360) as u32), None));
            self.recall_all(record.worker);
        }
    }

    pub(super) fn recall_all(&mut self, worker: WorkerId) {
        let queued = self.peers[&worker].loans.iter().filter(|(_, loan)| !loan.record.unstarted.is_empty());
        for ticket in Vec::from_iter(queued.map(|(loan, _)| Ticket { loan: *loan, index: 0 })) {
            self.send(worker, Outgoing::Message(ToWorker::Recall(ticket)));
        }
    }

    /// Whether another worker could run the same tasks, and does not fail them all.
    fn has_witness(&self, key @ (job, _): (JobId, WorkerId)) -> bool {
        let (step, tries, _) = self.health.streaks[&key].last;
        let class = &self.jobs.classes[self.jobs.class(step, tries)];
        self.peers.iter().any(|(worker, peer)| {
            peer.takes_work()
                && self.health.streaks.get(&(job, *worker)).is_none_or(|streak| streak.count < LONG_STREAK)
                && peer.capacity().clone().fill(&class.rank_needs(peer.capacity()), u64::MAX)
                    >= class.ranks().into()
        })
    }

    fn close_case(&mut self, key @ (job, worker): (JobId, WorkerId)) {
        self.health.cases.remove(&key);
        self.end_suspicion(job, worker);
    }

    fn end_suspicion(&mut self, job: JobId, worker: WorkerId) {
        if let Some(peer) = self.peers.get_mut(&worker) {
            peer.suspected_in.remove(&job);
            peer.rests.take_if(|_| peer.suspected_in.is_empty());
            self.rounds.revisit(worker);
        }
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
            if let Some(peer) = self.peers.get_mut(&worker)
                && let Some((rest, since)) = &mut peer.rests
                && *since.get_or_insert(now) + *rest <= now
            {
                peer.rests = None;
                self.rounds.revisit(worker);
            }
            let Health { streaks, tallies, cases, reruns, .. } = &self.health;
            let (case, streak, state) = (&cases[&key], &streaks[&key], self.jobs.job(job));
            let is_over = state.counts.unfinished() == 0 && reruns.iter().all(|rerun| rerun.0 != job);
            let is_telling = tallies.get(&job).is_some_and(|Tally { successes, failures }| {
                let ended = (successes + failures) as f64;
                ((*failures as f64 + 1.0) / (ended + 2.0)).powf(streak.count as f64) * ended < BY_CHANCE
            });
            let is_proven =
                is_telling && case.successes > case.failures && (is_over || case.successes > TRIAL_TASKS / 2);
            if state.has_failed_out {
                self.close_case(key);
            } else if is_proven {
                self.find_sick(key);
            } else if case.failures > TRIAL_TASKS / 2 || !self.has_witness(key) {
                self.close_case(key);
            } else if is_telling && !case.is_on_trial {
                let chosen = streak.failed.ranges().flatten().take(TRIAL_TASKS);
                let chosen = IndexSet::from_iter(chosen.map(|index| index..index + 1));
                self.health
                    .streaks
                    .entry(key)
                    .and_modify(|streak| streak.failed = streak.failed.without(&chosen));
                self.health.cases.entry(key).and_modify(|case| case.is_on_trial = true);
                self.health.reruns.push_back((job, chosen));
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
        let is_of_a_case = |other: &(JobId, WorkerId)| self.health.cases.contains_key(other);
        for key in Vec::from_iter(
            self.health.streaks.keys().copied().filter(|other| other.1 == worker && is_of_a_case(other)),
        ) {
            let streak = self.health.streaks.remove(&key).expect("it was just found");
            self.health.reruns.push_back((key.0, streak.failed));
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
        let (job, _) = self.health.reruns.front().filter(|_| !self.health.is_rerunning)?;
        self.health.is_rerunning = true;
        Some(*job)
    }

    /// As [`Self::retry`]; without `histories`, the tasks stay failed. Gives them, unless it has to be called again after
    /// the next commit.
    pub fn rerun(&mut self, histories: Option<Vec<History>>) -> Option<IndexSet> {
        let (job, tasks) = self.health.reruns.front().cloned().expect("the driver was given one");
        let state = self.jobs.job(job);
        let tasks =
            if state.has_failed_out { IndexSet::default() } else { tasks.without(&state.standing.cancelled) };
        let retried = histories.map(|histories| self.retry(&tasks, &Amendment::default(), histories));
        if retried == Some(Err(Unchanged::Unsettled)) {
            return None;
        }
        self.health.reruns.pop_front();
        self.health.is_rerunning = false;
        self.keep_open_if_needed(job);
        self.next_commit.hurry();
        Some(tasks)
    }
}
