//! The server's state machine: it lends tasks to workers and records what becomes of them.
//!
//! Its memory follows the tasks in flight. Arrays are ranges, and commands, entries and finished
//! tasks are only in the store.
//!
//! The driver feeds it `handle_*` calls, and [`Server::handle_timeout`] at [`Server::poll_timeout`].
//! Everything that follows from them comes out of [`Server::poll_commit`]. The driver writes that
//! to disk, only then sends its messages, and calls [`Server::handle_committed`]. So no worker ever
//! hears of something that a restarted server would not know.

mod classes;
pub mod demand;
mod gangs;
mod intake;
mod jobs;
mod loans;
mod peer;
mod quotas;
mod records;
mod scheduler;
mod steps;
mod sweep;
mod timing;
mod why;
mod workers;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use self::gangs::Gang;
use self::jobs::Jobs;
use self::peer::Peer;
use self::quotas::Quotas;
pub use self::records::{
    AttemptRecord, Commit, GangId, GangRecord, LoanRecord, Marks, OpenJob, Outgoing, Output, Progress,
    Running, Saved, SavedLoan, WorkerEnd, WorkerRecord,
};
use self::sweep::Sweep;
pub use self::why::Obstacle;
pub use self::workers::WorkerStatus;
use crate::protocol::{Start, Ticket, ToWorker};
use crate::time::Epoch;
use crate::{Counts, JobId, LoanId, State, WorkerId};

/// Results that nothing waits for are gathered this long, so that many share one `fsync`.
const COMMIT_INTERVAL: Duration = Duration::from_millis(50);
/// This much is committed without waiting, before a worker's window fills.
const COMMIT_BYTES: usize = 512 << 10;
/// How often leases and stuck queues are looked at. That is a look at every worker, so with thousands
/// it comes less often.
const TICK: Duration = Duration::from_millis(250);
const TICK_PER_WORKER: Duration = Duration::from_micros(200);

/// One connection from a worker. The driver numbers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Session(pub u64);

pub struct Server {
    jobs: Jobs,
    peers: BTreeMap<WorkerId, Peer>,
    sessions: BTreeMap<Session, WorkerId>,
    tokens: BTreeMap<u64, WorkerId>,
    last_worker: WorkerId,
    gangs: BTreeMap<GangId, Gang>,
    quotas: Quotas,
    allocations: BTreeMap<String, timing::Allocation>,
    epoch: Epoch,
    /// Workers whose holdings changed since scheduling last looked at them.
    stirred: BTreeSet<WorkerId>,
    /// Through all workers, for new work and for the tick.
    offering: Sweep,
    ticking: Sweep,
    last_tick: Instant,
    /// Workers whose reports found no room, in the order in which they may send them again.
    turned_away: VecDeque<WorkerId>,

    /// The parts of the next commit that are events. States are copied when it is taken.
    pending: Commit,
    pending_bytes: usize,
    /// Of the tasks that have started since the last commit, and still run.
    starts: BTreeMap<(WorkerId, Ticket), Start>,
    changed_workers: BTreeSet<WorkerId>,
    changed_marks: BTreeSet<WorkerId>,
    changed_loans: BTreeSet<(WorkerId, LoanId)>,
    changed_gangs: BTreeSet<GangId>,
    last_commit: Instant,
    committing: bool,
    hurried: bool,
}

impl Server {
    /// Every saved worker gets a whole lease from now, since the last server may have renewed it
    /// a moment ago.
    pub fn new(saved: Saved, epoch: Epoch) -> Self {
        let now = epoch.instant;
        let mut server = Self {
            jobs: Jobs::default(),
            peers: BTreeMap::new(),
            sessions: BTreeMap::new(),
            tokens: BTreeMap::new(),
            last_worker: saved.last_worker,
            gangs: BTreeMap::new(),
            quotas: Quotas::default(),
            allocations: BTreeMap::new(),
            epoch,
            stirred: BTreeSet::new(),
            last_tick: now,
            offering: Sweep::default(),
            ticking: Sweep::default(),
            turned_away: VecDeque::new(),
            pending: Commit::default(),
            pending_bytes: 0,
            starts: BTreeMap::new(),
            changed_marks: BTreeSet::new(),
            changed_workers: BTreeSet::new(),
            changed_loans: BTreeSet::new(),
            changed_gangs: BTreeSet::new(),
            last_commit: now,
            committing: false,
            hurried: false,
        };
        saved.jobs.into_iter().for_each(|job| server.jobs.add(job));
        saved
            .workers
            .into_iter()
            .for_each(|(worker, record, marks)| server.enrol(worker, record, marks, now));
        for loan in saved.loans {
            let (worker, LoanRecord { step, unstarted, .. }) = (loan.worker, loan.record.clone());
            server.jobs.note_lent(step, unstarted.end - unstarted.start + loan.running.len() as u64);
            let class = server.jobs[step].class;
            server.hold(loan, now);
            if let Some((throttle, limit)) = server.jobs.classes[class].key.throttle {
                server.quotas.raise(
                    throttle,
                    worker,
                    server.peers[&worker].held_under(throttle, &server.jobs.classes).min(limit),
                );
            }
        }
        for (id, record) in saved.gangs {
            server.jobs.note_lent(record.step, 1);
            server.enrol_gang(id, record, None, now);
        }
        server.jobs.propagate();
        server
    }

    /// The jobs are in the store already. Calls must come in the order of the store's own work,
    /// also relative to [`Self::handle_committed`].
    pub fn add_jobs(&mut self, jobs: Vec<OpenJob>) {
        jobs.into_iter().for_each(|job| self.jobs.add(job));
        self.jobs.propagate();
    }

    /// Says whether it was unfinished.
    pub fn cancel_job(&mut self, job: JobId) -> bool {
        let was_open = self.jobs.get(job).is_some();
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
        self.hurried = true;
    }

    fn send(&mut self, worker: WorkerId, message: Outgoing) {
        if let Some(session) = self.peers[&worker].session {
            self.pending.messages.push((session, message));
        }
    }

    fn has_changes(&self) -> bool {
        self.jobs.has_changes()
            || !self.changed_workers.is_empty()
            || !self.changed_marks.is_empty()
            || !self.pending.workers.is_empty()
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        let commit = (!self.committing && self.has_changes()).then_some(self.last_commit + COMMIT_INTERVAL);
        let tick = (!self.peers.is_empty()).then(|| self.next_tick());
        let at_once = (!self.committing && self.has_more_to_schedule()).then_some(self.last_tick);
        [commit, tick, at_once].into_iter().flatten().min()
    }

    fn next_tick(&self) -> Instant {
        self.last_tick + TICK.max(TICK_PER_WORKER * self.peers.len() as u32)
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if now < self.next_tick() {
            return;
        }
        self.last_tick = now;
        if !self.jobs.classes.is_empty() {
            self.ticking.renew(self.peers.len());
        }
        self.replace_silent_timekeepers();
        let silent =
            self.peers.iter().filter(|(_, peer)| peer.presumed_dead().is_some_and(|when| when <= now));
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
                self.pending.messages.push((session, Outgoing::Message(ToWorker::Cancel(loans))));
            }
        }
    }

    /// Schedules, and gives what has changed if it is time to. Gives nothing while a commit is
    /// under way, so the slower the disk, the more each commit carries.
    pub fn poll_commit(&mut self, now: Instant) -> Option<Commit> {
        if self.committing {
            return None;
        }
        self.send_cancellations();
        self.schedule(now);
        let awaited = self.hurried
            || self.jobs.has_ended_jobs()
            || !self.pending.messages.is_empty()
            || !self.pending.announcements.is_empty()
            || self.pending_bytes >= COMMIT_BYTES
            || !self.turned_away.is_empty();
        if !(awaited || self.has_changes() && now >= self.last_commit + COMMIT_INTERVAL) {
            return None;
        }
        (self.committing, self.hurried, self.last_commit, self.pending_bytes) = (true, false, now, 0);

        let Commit { jobs, steps, .. } = self.jobs.take_changes();
        let mut commit = Commit { jobs, steps, ..std::mem::take(&mut self.pending) };
        commit.attempts.extend(self.take_running_attempts());
        for (worker, id) in std::mem::take(&mut self.changed_loans) {
            let loan = self.peers.get(&worker).and_then(|peer| peer.loans.get(&id));
            commit.loans.push((worker, id, loan.map(|loan| loan.record.clone())));
        }
        for id in std::mem::take(&mut self.changed_gangs) {
            commit.gangs.push((id, self.gangs.get(&id).map(|gang| gang.record.clone())));
        }
        for worker in std::mem::take(&mut self.changed_workers) {
            commit.workers.extend(self.peers.get(&worker).map(|peer| (worker, peer.record.clone())));
        }
        let invited = self.invite_turned_away();
        for worker in std::mem::take(&mut self.changed_marks) {
            let Some(peer) = self.peers.get(&worker) else { continue };
            commit.marks.push((worker, peer.marks));
            let ack = Outgoing::Message(ToWorker::Ack(peer.marks.last_report));
            commit.messages.extend(peer.session.map(|session| (session, ack)));
        }
        commit
            .messages
            .extend(invited.into_iter().map(|session| (session, Outgoing::Message(ToWorker::Resend))));
        Some(commit)
    }

    pub fn handle_committed(&mut self) {
        self.committing = false;
        self.jobs.committed();
    }
}
