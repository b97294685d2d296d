//! The server's state machine: it lends tasks to workers and records what becomes of them.
//!
//! Its memory follows the tasks in flight. Arrays are ranges, and commands, entries and finished
//! tasks are only in the store.
//!
//! The driver feeds it `handle_*` calls, and [`Server::handle_timeout`] at [`Server::poll_timeout`].
//! Everything that follows from them comes out of [`Server::poll_commit`]. The driver writes that
//! to disk, only then sends its messages, and calls [`Server::handle_committed`]. So no worker ever
//! hears of something that a restarted server would not know.

mod backfill;
mod calls;
mod chains;
mod changes;
mod choice;
mod classes;
pub mod demand;
mod edges;
mod gambles;
mod gangs;
mod health;
mod intake;
mod jobs;
mod learning;
mod loans;
mod next_commit;
mod peer;
mod predictions;
mod quotas;
mod ranking;
mod records;
mod reopening;
mod roster;
mod rounds;
mod scheduler;
mod steps;
mod timing;
mod why;
mod wide;
mod workers;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

pub use self::changes::{Change, History, Unchanged};
use self::gangs::Gangs;
use self::jobs::Jobs;
use self::next_commit::NextCommit;
use self::peer::Peer;
use self::quotas::Quotas;
pub use self::records::{
    AttemptRecord, Commit, GangId, GangRecord, LoanRecord, Marks, OpenJob, Outgoing, Output, Progress,
    Running, Saved, SavedLoan, Session, Verdict, WorkerEnd, WorkerRecord,
};
pub use self::reopening::{Past, Reopening};
use self::roster::Roster;
use self::rounds::Rounds;
pub use self::why::Obstacle;
pub use self::workers::WorkerStatus;
use crate::protocol::ToWorker;
use crate::time::Epoch;
use crate::{Counts, JobId, LoanId, State, WorkerId};

/// Each part owns its state. What joins them is here, and in the files named after what is handled.
pub struct Server {
    jobs: Jobs,
    peers: Roster,
    gangs: Gangs,
    quotas: Quotas,
    /// The unfinished jobs for which workers may keep interpreters.
    with_calls: BTreeSet<JobId>,
    allocations: BTreeMap<String, timing::Allocation>,
    learning: learning::Learning,
    health: health::Health,
    rounds: Rounds,
    next_commit: NextCommit,
    epoch: Epoch,
    is_paused: bool,
    vain_attempts: crate::continuing::VainAttempts,
}

impl Server {
    /// Every saved worker gets a whole lease from now, since the last server may have renewed it
    /// a moment ago.
    pub fn new(saved: Saved, epoch: Epoch) -> Self {
        let now = epoch.instant;
        let has_calls = |job: &&OpenJob| job.outline.terms().iter().any(|terms| terms.calls.is_some());
        let mut server = Self {
            jobs: Jobs::default(),
            peers: Roster::new(saved.last_worker),
            gangs: Gangs::default(),
            quotas: Quotas::default(),
            with_calls: saved.jobs.iter().filter(has_calls).map(|job| job.id).collect(),
            allocations: BTreeMap::new(),
            learning: learning::Learning::default(),
            health: health::Health::default(),
            rounds: Rounds::new(now),
            next_commit: NextCommit::new(now),
            epoch,
            is_paused: false,
            vain_attempts: Default::default(),
        };
        saved.jobs.iter().for_each(|job| server.jobs.add(job));
        saved
            .workers
            .into_iter()
            .for_each(|(worker, record, marks)| server.peers.restore(worker, Peer::new(record, marks, now)));
        for loan in saved.loans {
            let (worker, LoanRecord { step, tries, unstarted, .. }) = (loan.worker, loan.record.clone());
            server.jobs.note_lent(step, tries, unstarted.end - unstarted.start + loan.running.len() as u64);
            let class = server.jobs.class(step, tries);
            loan.running
                .iter()
                .for_each(|(index, start)| server.note_start(step, tries, *index, start.started_ms));
            server.hold(loan, 0, now);
            if let Some((throttle, limit)) = server.jobs.classes[class].key.throttle {
                server.quotas.raise(
                    throttle,
                    worker,
                    server.peers[&worker].held_under(throttle, &server.jobs.classes).min(limit),
                );
            }
        }
        for (id, record) in saved.gangs {
            server.jobs.note_lent(record.step, record.tries, 1);
            server.enrol_gang(id, record, None, now);
        }
        server.link(&Vec::from_iter(&saved.jobs));
        saved.jobs.iter().for_each(|job| server.recall_past(job));
        server
    }

    /// The job is in the store already, and no commit may be under way.
    pub fn add_job(&mut self, job: &OpenJob) {
        self.jobs.add(job);
        self.link(&[job]);
        self.recall_past(job);
    }

    /// Whether the store is yet to write the last commit. What it says of jobs cannot be relied on until then.
    pub fn is_committing(&self) -> bool {
        self.next_commit.due().is_none()
    }

    /// Says whether it was unfinished.
    pub fn cancel_job(&mut self, job: JobId) -> bool {
        let was_open = self.jobs.get(job).is_some();
        self.drop_cases(job);
        self.jobs.close_job(job, State::Cancelled);
        self.jobs.propagate();
        was_open
    }

    /// Over all unfinished jobs.
    pub fn counts(&self) -> Counts {
        self.jobs.counts()
    }

    /// Makes the next [`Self::poll_commit`] give one, because someone waits for it.
    pub fn hurry(&mut self) {
        self.next_commit.hurry();
    }

    fn send(&mut self, worker: WorkerId, message: Outgoing) {
        if let Some(session) = self.peers[&worker].session {
            self.next_commit.send(session, message);
        }
    }

    fn has_changes(&self) -> bool {
        self.jobs.has_changes() || self.peers.has_changes() || self.next_commit.has_ended_workers()
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let tick = (!self.peers.is_empty()).then(|| self.rounds.next_tick(self.peers.len()));
        let Some(commit) = self.next_commit.due() else { return tick };
        [
            self.has_changes().then_some(commit),
            tick,
            self.rounds.due(),
            self.learning.is_due().then_some(self.epoch.instant),
        ]
        .into_iter()
        .flatten()
        .min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if !self.rounds.tick(self.peers.len(), now) {
            return;
        }
        if !self.jobs.classes.is_empty() {
            self.rounds.ticking.renew(self.peers.len());
        }
        self.replace_silent_timekeepers();
        self.send_off_sick_workers();
        self.look_at_studies(now);
        let silent = self
            .peers
            .iter()
            .filter(|(_, peer)| !self.is_paused && peer.presumed_dead().is_some_and(|when| when <= now));
        for worker in silent.map(|(worker, _)| *worker).collect::<Vec<_>>() {
            self.end_worker(worker, WorkerEnd::LeaseEnded, now);
        }
    }

    fn send_cancellations(&mut self) {
        let closed = std::mem::take(&mut self.jobs.closed_on_loan);
        if closed.is_empty() {
            return;
        }
        self.cancel_gangs(&closed);
        for peer in self.peers.values() {
            let loans = peer.loans.iter().filter(|(_, loan)| closed.contains(&loan.record.step));
            let loans: Vec<LoanId> = loans.map(|(id, _)| *id).collect();
            if let Some(session) = peer.session.filter(|_| !loans.is_empty()) {
                self.next_commit.send(session, Outgoing::Message(ToWorker::Cancel(loans)));
            }
        }
    }

    /// Schedules, and gives what has changed if it is time to. Gives nothing while a commit is
    /// under way, so the slower the disk, the more each commit carries.
    pub fn poll_commit(&mut self, now: Instant) -> Option<Commit> {
        let due = self.next_commit.due()?;
        self.judge_workers(now);
        self.send_cancellations();
        self.send_revisions();
        self.learn(now);
        self.schedule(now);
        self.jobs.propagate();
        if !(self.next_commit.is_awaited() || self.jobs.has_ended_jobs() || self.has_changes() && now >= due)
        {
            return None;
        }
        let (Commit { jobs, ended, standings, additions, steps, verdicts, .. }, (events, starts, loans)) =
            (self.jobs.take_changes(), self.next_commit.take(now));
        let mut commit = Commit { jobs, ended, standings, additions, steps, verdicts, ..events };
        commit.attempts.extend(
            starts.into_iter().map(|((worker, ticket), start)| self.running_record(worker, ticket, start)),
        );
        for (worker, id) in loans {
            let loan = self.peers.get(&worker).and_then(|peer| peer.loans.get(&id));
            commit.loans.push((worker, id, loan.map(|loan| loan.record.clone())));
        }
        self.dismiss_interpreters(&mut commit);
        commit.ended.iter().for_each(|job| self.health.forget(*job));
        self.gangs.add_changes_to(&mut commit);
        self.peers.add_changes_to(&mut commit);
        let invited = self.invite_turned_away().into_iter();
        commit.messages.extend(invited.map(|session| (session, Outgoing::Message(ToWorker::Resend))));
        Some(commit)
    }

    pub fn handle_committed(&mut self) {
        self.next_commit.handle_committed();
        self.jobs.committed();
    }
}
