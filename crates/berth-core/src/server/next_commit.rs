//! What has happened since the last commit, and when the next is due.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use super::records::{AttemptRecord, Commit, Marks, Outgoing, Output, Session, WorkerRecord};
use crate::protocol::{Start, Ticket};
use crate::watch::Findings;
use crate::{AttemptId, Bytes, LoanId, WorkerId};

/// Results that nothing waits for are gathered this long, so that many share one `fsync`.
const COMMIT_INTERVAL: Duration = Duration::from_millis(50);
/// This much is committed without waiting, before a worker's window fills.
const COMMIT_BYTES: usize = 512 << 10;
/// What a start takes in memory with its placement, roughly.
const START_BYTES: usize = 256;

pub(super) struct NextCommit {
    /// Its events. States are copied in when it is taken.
    events: Commit,
    bytes: usize,
    /// Of the tasks that still run. A short task is written only once, with its result.
    starts: BTreeMap<(WorkerId, Ticket), Start>,
    changed_loans: BTreeSet<(WorkerId, LoanId)>,
    /// Workers whose reports found no room, in the order in which they may send them again.
    pub turned_away: VecDeque<WorkerId>,
    last_taken: Instant,
    is_last_under_way: bool,
    is_hurried: bool,
}

/// A commit, and what the server still has to add to it.
pub(super) type Taken = (Commit, BTreeMap<(WorkerId, Ticket), Start>, BTreeSet<(WorkerId, LoanId)>);

impl NextCommit {
    pub fn new(now: Instant) -> Self {
        let (events, starts, changed_loans, turned_away) = Default::default();
        Self {
            events,
            bytes: 0,
            starts,
            changed_loans,
            turned_away,
            last_taken: now,
            is_last_under_way: false,
            is_hurried: false,
        }
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn send(&mut self, session: Session, message: Outgoing) {
        self.events.messages.push((session, message));
    }

    pub fn note_loan(&mut self, worker: WorkerId, loan: LoanId) {
        self.changed_loans.insert((worker, loan));
    }

    pub fn add_start(&mut self, worker: WorkerId, ticket: Ticket, start: Start) {
        self.bytes += START_BYTES;
        self.starts.insert((worker, ticket), start);
    }

    pub fn take_start(&mut self, worker: WorkerId, ticket: Ticket) -> Option<Start> {
        self.starts.remove(&(worker, ticket))
    }

    pub fn add_attempt(&mut self, record: AttemptRecord) {
        self.bytes += size_of::<AttemptRecord>();
        self.events.attempts.push(record);
    }

    pub fn attempts(&self) -> &[AttemptRecord] {
        &self.events.attempts
    }

    pub fn add_result(&mut self, id: AttemptId, bytes: Bytes, is_from_first_node: bool) {
        self.bytes += bytes.len();
        self.events.results.push((id, bytes, is_from_first_node));
    }

    /// Its caller waits for it.
    pub fn add_answer(&mut self, id: AttemptId, bytes: Bytes) {
        self.bytes += bytes.len();
        self.events.answers.push((id, bytes));
        self.hurry();
    }

    pub fn add_output(&mut self, output: Output) {
        self.bytes += output.bytes.len();
        self.events.output.push(output);
    }

    pub fn add_announcement(&mut self, output: Output) {
        self.events.announcements.push(output);
    }

    pub fn add_findings(&mut self, worker: WorkerId, findings: Findings) {
        self.bytes += size_of::<Findings>() + size_of_val(&findings.all[..]);
        self.events.findings.push((worker, findings));
    }

    pub fn add_ended_worker(&mut self, worker: WorkerId, record: WorkerRecord, marks: Marks) {
        self.events.marks.push((worker, marks));
        self.events.workers.push((worker, record));
    }

    pub fn has_ended_workers(&self) -> bool {
        !self.events.workers.is_empty()
    }

    pub fn hurry(&mut self) {
        self.is_hurried = true;
    }

    /// When changes that nothing waits for are to be written. None while the last commit is under way.
    pub fn due(&self) -> Option<Instant> {
        (!self.is_last_under_way).then_some(self.last_taken + COMMIT_INTERVAL)
    }

    pub fn is_awaited(&self) -> bool {
        self.is_hurried
            || !self.events.messages.is_empty()
            || !self.events.announcements.is_empty()
            || self.bytes >= COMMIT_BYTES
            || !self.turned_away.is_empty()
    }

    pub fn take(&mut self, now: Instant) -> Taken {
        assert!(!self.is_last_under_way, "commits are written one at a time");
        (self.is_last_under_way, self.is_hurried, self.last_taken, self.bytes) = (true, false, now, 0);
        (
            std::mem::take(&mut self.events),
            std::mem::take(&mut self.starts),
            std::mem::take(&mut self.changed_loans),
        )
    }

    pub fn handle_committed(&mut self) {
        self.is_last_under_way = false;
    }
}
