//! The worker's state machine: it holds loans, places their tasks, and reports.
//!
//! After any `handle_*` call, the driver takes every [`Worker::poll_action`], and sends every
//! [`Worker::poll_transmit`] once [`Worker::transmit_due`] has come. It calls
//! [`Worker::handle_timeout`] at [`Worker::poll_timeout`], and exits on [`Worker::poll_exit`].

mod link;
mod queue;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_topo::{Grant, Machine, Placement, Pool};

pub use self::link::Backlog;
use self::link::Link;
use self::queue::{Queue, Started};
use crate::job::{Entries, Invocation, Job, Step};
use crate::protocol::{Event, Leave, Lend, Loan, Profile, Start, Stream, Throttle, Ticket, ToWorker};
use crate::{AttemptId, LoanId, Outcome, State, Usage, WorkerId};

/// How long a worker that was told to stop still tries to hand in its last results. Batch systems
/// follow TERM with KILL after ten to thirty seconds.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// A loan with everything that its tasks share.
#[derive(Debug)]
pub struct Batch {
    pub loan: Loan,
    pub job: Arc<Job>,
    pub step: Step,
    entries: Option<Entries>,
}

impl Batch {
    fn throttle(&self) -> Option<Throttle> {
        self.loan.quota.map(|(throttle, _)| throttle)
    }
}

#[derive(Debug)]
pub struct Launch {
    pub ticket: Ticket,
    pub batch: Arc<Batch>,
    pub placement: Placement,
}

impl Launch {
    pub fn invocation(&self) -> Invocation<'_> {
        let Batch { loan, job, step, entries } = &*self.batch;
        let id = AttemptId { job: loan.step.job, index: self.ticket.index, attempt: loan.tries.attempt() };
        let entry = entries.as_ref().and_then(|entries| entries.get(id.index));
        Invocation { id, job, step, entry, placement: &self.placement }
    }
}

#[derive(Debug)]
pub enum Action {
    /// Start it, and answer with [`Worker::handle_end`] whatever happens.
    Launch(Launch),
    /// Send TERM, then KILL after `grace`, and report `outcome`. It may come again with less grace.
    End { ticket: Ticket, outcome: Outcome, grace: Duration },
}

/// Why a worker is done. Nothing runs on it by then.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// As it was told to, and the server has all its results.
    Left,
    /// Its lease ended, or it was stopped while it could not reach the server.
    CutOff,
    /// The server had given it up.
    Dismissed,
}

struct Running {
    batch: Arc<Batch>,
    grant: Grant,
}

pub struct Worker<B> {
    link: Link<B>,
    queue: Queue,
    running: BTreeMap<Ticket, Running>,
    ends: VecDeque<Action>,
    /// The job of the last loan, which the next one need not repeat.
    last_job: Option<Arc<Job>>,
    idle_timeout: Option<Duration>,
    idle_since: Instant,
    leaving: Option<Leave>,
    said_left: bool,
    /// Set once there is no server to report to any more.
    abandoned: Option<Exit>,
}

impl<B: Backlog> Worker<B> {
    pub fn new(
        machine: &Machine,
        profile: Profile,
        idle_timeout: Option<Duration>,
        backlog: B,
        now: Instant,
    ) -> Self {
        Self {
            link: Link::new(profile, backlog, now),
            queue: Queue::new(Pool::new(machine)),
            running: BTreeMap::new(),
            ends: VecDeque::new(),
            last_job: None,
            idle_timeout,
            idle_since: now,
            leaving: None,
            said_left: false,
            abandoned: None,
        }
    }

    pub fn id(&self) -> Option<WorkerId> {
        self.link.worker
    }

    /// While this holds, the driver must stop reading output, which in time blocks the tasks.
    pub fn is_congested(&self) -> bool {
        self.abandoned.is_none() && self.link.backlog.is_full()
    }

    /// Nothing from an earlier connection may be handled after this.
    pub fn handle_connected(&mut self) {
        self.link.set_connected(true);
    }

    pub fn handle_disconnected(&mut self) {
        self.link.set_connected(false);
    }

    pub fn handle_message(&mut self, message: ToWorker, now: Instant) {
        match message {
            ToWorker::Welcome(worker) => self.link.welcomed(worker),
            // The server has our last report, and only its acknowledgement was lost.
            ToWorker::Dismissed if self.said_left => self.abandon(Exit::Left, Duration::ZERO, now),
            ToWorker::Dismissed => self.abandon(Exit::Dismissed, Duration::ZERO, now),
            ToWorker::Lend(lend) => self.borrow(*lend, now),
            ToWorker::Recall(ticket) => self.give_back(ticket, now),
            ToWorker::Cancel(loan) => {
                self.give_back(Ticket { loan, index: 0 }, now);
                self.end_running(Some(loan), &Outcome::Cancelled, Duration::MAX);
            }
            ToWorker::Ack(report) => self.link.acknowledge(report),
            ToWorker::Resend => self.link.rewind(),
            ToWorker::Pong(sent_us) => self.link.pong(sent_us),
            ToWorker::Leave(leave) => self.handle_leave(leave, now),
        }
    }

    fn borrow(&mut self, Lend { loan, job, step, entries }: Lend, now: Instant) {
        self.last_job = job.map(Arc::new).or(self.last_job.take());
        self.link.last_loan = loan.id;
        match self.last_job.clone() {
            Some(job) if self.leaving.is_none() => {
                self.queue.add(Arc::new(Batch { loan, job, step, entries }))
            }
            _ => self.report(Event::Returned(Ticket { loan: loan.id, index: loan.indexes.start }), now),
        }
    }

    fn give_back(&mut self, ticket: Ticket, now: Instant) {
        if let Some(first) = self.queue.give_back(ticket) {
            self.report(Event::Returned(first), now);
        }
    }

    fn end_running(&mut self, loan: Option<LoanId>, outcome: &Outcome, most_grace: Duration) {
        for (&ticket, running) in
            self.running.iter().filter(|(ticket, _)| loan.is_none_or(|loan| ticket.loan == loan))
        {
            let grace = running.batch.step.program.grace.min(most_grace);
            self.ends.push_back(Action::End { ticket, outcome: outcome.clone(), grace });
        }
    }

    /// The server or a signal tells the worker to go.
    pub fn handle_leave(&mut self, leave: Leave, now: Instant) {
        if self.leaving >= Some(leave) {
            return;
        }
        if self.leaving.replace(leave).is_none() {
            self.report(Event::Leaving, now);
            self.queue.loans().into_iter().for_each(|loan| self.give_back(Ticket { loan, index: 0 }, now));
        }
        match leave {
            Leave::Drain => {}
            Leave::Stop => self.end_running(None, &Outcome::Interrupted, Duration::MAX),
            Leave::Kill => self.end_running(None, &Outcome::Interrupted, Duration::ZERO),
        }
        self.note_if_idle(now);
    }

    /// Ends every task without a word to the server.
    pub fn abandon(&mut self, exit: Exit, most_grace: Duration, now: Instant) {
        self.abandoned.get_or_insert(exit);
        self.handle_leave(Leave::Drain, now);
        self.end_running(None, &Outcome::Lost, most_grace);
    }

    pub fn handle_output(&mut self, ticket: Ticket, stream: Stream, bytes: Vec<u8>, now: Instant) {
        if self.abandoned.is_none() {
            self.link.record(Event::Output(ticket, stream, bytes.into()), now);
        }
    }

    /// The attempt's last process is gone, or it never started.
    pub fn handle_end(&mut self, ticket: Ticket, outcome: Outcome, usage: Usage, now: Instant) {
        let Some(Running { batch, grant }) = self.running.remove(&ticket) else { return };
        self.ends.retain(|action| !matches!(action, Action::End { ticket: other, .. } if *other == ticket));
        let (state, _) =
            batch.loan.tries.after(&outcome, batch.step.plan.retries, batch.step.plan.max_requeues);
        self.queue.finish(&batch, grant, state == State::Failed);
        self.link.record(Event::Finished(ticket, outcome, usage), now);
        // The server may have work that waited for this. And a task that lost a worker before must
        // not be blamed again if the next one to start is what kills workers.
        if !self.queue.has_unstarted() || batch.loan.tries.requeues > 0 {
            self.link.hurry();
        }
        self.note_if_idle(now);
    }

    fn note_if_idle(&mut self, now: Instant) {
        if self.running.is_empty() {
            self.idle_since = now;
            if self.leaving.is_some() && !std::mem::replace(&mut self.said_left, true) {
                self.report(Event::Left, now);
            }
        }
    }

    fn report(&mut self, event: Event, now: Instant) {
        self.link.record(event, now);
        self.link.hurry();
    }

    fn idle_end(&self) -> Option<Instant> {
        let wait = match self.leaving {
            None => self.idle_timeout.filter(|_| !self.queue.has_unstarted()),
            Some(Leave::Drain) => None,
            Some(Leave::Stop | Leave::Kill) => Some(LAST_WORDS),
        };
        wait.filter(|_| self.running.is_empty()).map(|wait| self.idle_since + wait)
    }

    pub fn poll_timeout(&self) -> Option<Instant> {
        self.link.lease_end().into_iter().chain(self.idle_end()).min().filter(|_| self.abandoned.is_none())
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        if self.poll_timeout().is_none_or(|due| due > now) {
            return;
        }
        if self.leaving.is_some() || self.link.lease_end().is_some_and(|end| end <= now) {
            self.abandon(Exit::CutOff, Profile::LEASE_GRACE, now);
        } else {
            self.handle_leave(Leave::Drain, now);
        }
    }

    pub fn poll_action(&mut self, now: Instant, unix_ms: u64) -> Option<Action> {
        // A process that was frozen must find its lease ended before it starts anything.
        self.handle_timeout(now);
        if let Some(end) = self.ends.pop_front() {
            return Some(end);
        }
        if self.is_congested() {
            return None;
        }
        let Started { ticket, batch, request, mut grant } = self.queue.start_next()?;
        let placement = std::mem::take(&mut grant.placement);
        self.link
            .record(Event::Started(ticket, Start { request, unix_ms, placement: placement.clone() }), now);
        self.running.insert(ticket, Running { batch: batch.clone(), grant });
        Some(Action::Launch(Launch { ticket, batch, placement }))
    }

    pub fn transmit_due(&self) -> Option<Instant> {
        self.link.transmit_due().filter(|_| self.abandoned.is_none())
    }

    /// An encoded [`crate::protocol::ToServer`].
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Vec<u8>> {
        self.transmit_due().and_then(|_| self.link.poll_transmit(now))
    }

    pub fn poll_exit(&self) -> Option<Exit> {
        let exit = if self.link.is_settled() { Some(Exit::Left) } else { self.abandoned };
        exit.filter(|_| self.said_left)
    }
}
