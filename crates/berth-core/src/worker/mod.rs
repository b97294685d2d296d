//! The worker's state machine: it holds loans, places their tasks, and reports.
//!
//! After any `handle_*` call, the driver takes every [`Worker::poll_action`], and sends every
//! [`Worker::poll_transmit`] once [`Worker::transmit_due`] has come. It calls
//! [`Worker::handle_timeout`] at [`Worker::poll_timeout`], and exits on [`Worker::poll_exit`].

mod clock;
mod leaving;
mod link;
mod queue;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_topo::{Grant, Machine, Placement, Pool};

use self::clock::Clock;
pub use self::leaving::Exit;
pub use self::link::Backlog;
use self::link::Link;
use self::queue::{Queue, Started, TooLong};
use crate::job::{Entries, Invocation, Job, Step};
use crate::protocol::{Event, Leave, Lend, Loan, Profile, Start, Stream, Throttle, Ticket, ToWorker};
use crate::time::{Allowance, Budget, Claim, Epoch, Outlook, Overrides, Power};
use crate::{AttemptId, Outcome, State, Usage};

/// Tasks that start this soon after a worker's first count as first too, and no guess holds them back.
const FIRST_WAVE: Duration = Duration::from_secs(2);

/// What a worker is told as it starts.
pub struct Setup<'a> {
    pub machine: &'a Machine,
    pub profile: Profile,
    pub idle_timeout: Option<Duration>,
    pub epoch: Epoch,
    pub overrides: Overrides,
    /// In an allocation: what is known of it before the batch system has been asked.
    pub first_guess: Option<Allowance>,
}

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
    pub outlook: Outlook,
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
    /// Send this signal, by which the task has asked to be told that its end is near.
    Warn { ticket: Ticket, signal: i32 },
    /// Ask the batch system, and answer with [`Worker::handle_allowance`].
    ReadAllowance,
    /// Answer with [`Worker::handle_power`].
    MeasurePower,
}

struct Running {
    batch: Arc<Batch>,
    grant: Grant,
    /// Whether it has been told that the allocation is ending.
    warned_of_end: bool,
}

/// A `--warn` that has not been sent.
struct Warning {
    signal: i32,
    ahead: Duration,
    time_limit: Option<Instant>,
}

pub struct Worker<B> {
    link: Link<B>,
    queue: Queue,
    clock: Clock,
    /// The last that the server was told.
    reported_budget: Budget,
    first_launch: Option<Instant>,
    has_finished_any: bool,
    running: BTreeMap<Ticket, Running>,
    warnings: BTreeMap<Ticket, Warning>,
    ends: VecDeque<Action>,
    /// The job of the last loan, which the next one need not repeat.
    last_job: Option<Arc<Job>>,
    idle_timeout: Option<Duration>,
    idle_since: Instant,
    leaving: Option<Leave>,
    said_left: bool,
    /// Set once there is no server to report to any more.
    abandoned: Option<Exit>,
    /// When the driver must kill what is left by itself, and whether that time has come.
    last_call: Option<Instant>,
    overdue: bool,
}

impl<B: Backlog> Worker<B> {
    pub fn new(
        Setup { machine, profile, idle_timeout, epoch, overrides, first_guess }: Setup,
        backlog: B,
    ) -> Self {
        let now = epoch.instant;
        Self {
            link: Link::new(profile, backlog, now),
            queue: Queue::new(Pool::new(machine)),
            clock: Clock::new(epoch, overrides, first_guess),
            reported_budget: Budget::default(),
            first_launch: None,
            has_finished_any: false,
            running: BTreeMap::new(),
            warnings: BTreeMap::new(),
            ends: VecDeque::new(),
            last_job: None,
            idle_timeout,
            idle_since: now,
            leaving: None,
            said_left: false,
            abandoned: None,
            last_call: None,
            overdue: false,
        }
    }

    pub fn allowance(&self) -> Allowance {
        self.clock.allowance()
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
            ToWorker::Welcome(worker) => {
                self.link.welcomed(worker);
                self.clock.keeps_time = false;
                self.report_budget(now);
            }
            ToWorker::KeepTime => self.clock.keeps_time = true,
            ToWorker::Allowance(allowance) => {
                self.clock.hear(Some(allowance), now);
                self.report_budget(now);
            }
            ToWorker::Guess(loan, guess) => self.queue.set_guess(loan, guess),
            // The server has our last report, and only its acknowledgement was lost.
            ToWorker::Dismissed if self.said_left => self.abandon(Exit::Left, Duration::ZERO, now),
            ToWorker::Dismissed => self.abandon(Exit::Dismissed, Duration::ZERO, now),
            ToWorker::Lend(lend) => self.borrow(*lend, now),
            ToWorker::Recall(ticket) => self.give_back(ticket, now),
            ToWorker::Cancel(loans) => {
                for loan in loans {
                    self.give_back(Ticket { loan, index: 0 }, now);
                    self.end_running(Some(loan), &Outcome::Cancelled, Duration::MAX);
                }
            }
            ToWorker::Ack(report) => self.link.acknowledge(report),
            ToWorker::Resend => self.link.rewind(),
            ToWorker::Pong(sent_us) => self.link.pong(sent_us),
            ToWorker::Leave(leave) => self.handle_leave(leave, now),
        }
    }

    /// `None` if the batch system gave no answer.
    pub fn handle_allowance(&mut self, allowance: Option<Allowance>, now: Instant) {
        self.clock.hear(allowance, now);
        if let Some(allowance) = allowance.filter(|_| !self.said_left) {
            self.report(Event::Allowance(allowance), now);
        }
        self.report_budget(now);
    }

    pub fn handle_power(&mut self, power: Power, now: Instant) {
        self.clock.hear_power(power);
        self.report_budget(now);
    }

    fn report_budget(&mut self, now: Instant) {
        let budget = self.clock.budget();
        if std::mem::replace(&mut self.reported_budget, budget) != budget && !self.said_left {
            self.report(Event::Budget(budget), now);
        }
    }

    fn borrow(&mut self, Lend { loan, job, step, entries }: Lend, now: Instant) {
        self.last_job = job.map(Arc::new).or(self.last_job.take());
        self.link.last_loan = loan.id;
        match self.last_job.clone() {
            Some(job) if self.leaving.is_none() => {
                self.queue.add(Arc::new(Batch { loan, job, step, entries }))
            }
            // The server takes back all loans of a worker that has left.
            _ if self.said_left => {}
            _ => self.report(Event::Returned(Ticket { loan: loan.id, index: loan.indexes.start }), now),
        }
    }

    fn give_back(&mut self, ticket: Ticket, now: Instant) {
        if let Some(first) = self.queue.give_back(ticket) {
            self.report(Event::Returned(first), now);
        }
    }

    pub fn handle_output(&mut self, ticket: Ticket, stream: Stream, bytes: Vec<u8>, now: Instant) {
        if self.abandoned.is_none() {
            self.link.record(Event::Output(ticket, stream, bytes.into()), now);
        }
    }

    /// The attempt's last process is gone, or it never started.
    pub fn handle_end(&mut self, ticket: Ticket, mut outcome: Outcome, usage: Usage, now: Instant) {
        let Some(Running { batch, grant, warned_of_end }) = self.running.remove(&ticket) else { return };
        if warned_of_end && matches!(outcome, Outcome::Exited(1..) | Outcome::Signalled(_)) {
            outcome = Outcome::CutOff;
        }
        self.warnings.remove(&ticket);
        self.clock.finish(ticket, Duration::from_micros(usage.cpu_us));
        self.has_finished_any = true;
        self.ends.retain(|action| !matches!(action, Action::End { ticket: other, .. } if *other == ticket));
        let (state, _) = batch.loan.tries.after(&outcome, usage, &batch.step.plan);
        self.queue.finish(&batch, grant, state == State::Failed);
        self.link.record(Event::Finished(ticket, outcome, usage), now);
        // The server may have work that waited for this. And a task that lost a worker before must
        // not be blamed again if the next one to start is what kills workers.
        if !self.queue.has_unstarted() || batch.loan.tries.requeues > 0 {
            self.link.hurry();
        }
        self.note_if_idle(now);
    }

    fn report(&mut self, event: Event, now: Instant) {
        self.link.record(event, now);
        self.link.hurry();
    }

    /// The warning that is due first: when, for whom, and whether of the allocation's end.
    fn next_warning(&self) -> Option<(Instant, Ticket, bool)> {
        let due = self.warnings.iter().filter_map(|(ticket, warning)| {
            let ends = [(warning.time_limit, false), (self.clock.stop_at(), true)];
            let (end, of_allocation) =
                ends.into_iter().filter_map(|(end, which)| Some((end?, which))).min()?;
            Some((end.checked_sub(warning.ahead).unwrap_or(self.clock.epoch.instant), *ticket, of_allocation))
        });
        due.min()
    }

    pub fn poll_action(&mut self, now: Instant) -> Option<Action> {
        // A process that was frozen must find its lease ended before it starts anything.
        self.handle_timeout(now);
        self.ends
            .pop_front()
            .or_else(|| self.warn(now))
            .or_else(|| self.launch(now))
            .or_else(|| self.clock.poll_action(now))
    }

    fn warn(&mut self, now: Instant) -> Option<Action> {
        let (_, ticket, of_allocation) = self.next_warning().filter(|(due, ..)| *due <= now)?;
        self.running.get_mut(&ticket)?.warned_of_end = of_allocation;
        Some(Action::Warn { ticket, signal: self.warnings.remove(&ticket)?.signal })
    }

    fn launch(&mut self, now: Instant) -> Option<Action> {
        self.clock.held_until.take_if(|until| *until <= now);
        if self.is_congested() {
            return None;
        }
        let is_fresh =
            !self.has_finished_any && self.first_launch.is_none_or(|first| now < first + FIRST_WAVE);
        let Started { ticket, batch, request, mut grant, reserved_cpu } = loop {
            let judge = |claim: Claim| {
                self.clock.judge(&Claim { guess: claim.guess.filter(|_| !is_fresh), ..claim }, now)
            };
            match self.queue.start_next(judge)? {
                Ok(started) => break started,
                Err(TooLong(ticket)) => self
                    .queue
                    .give_back(ticket)
                    .into_iter()
                    .for_each(|first| self.report(Event::Declined(first), now)),
            }
        };
        let (unix_ms, time_limit) = (self.clock.epoch.unix_ms(now), batch.step.program.time_limit);
        let outlook = self.clock.unreserved(now).outlook(time_limit, grant.need.cores, unix_ms);
        self.clock.start(ticket, grant.need.cores, reserved_cpu, now);
        self.first_launch.get_or_insert(now);
        if let Some((signal, ahead)) = batch.step.plan.timing.warning {
            self.warnings.insert(
                ticket,
                Warning { signal, ahead, time_limit: time_limit.and_then(|limit| now.checked_add(limit)) },
            );
        }
        let placement = std::mem::take(&mut grant.placement);
        self.link
            .record(Event::Started(ticket, Start { request, unix_ms, placement: placement.clone() }), now);
        self.running.insert(ticket, Running { batch: batch.clone(), grant, warned_of_end: false });
        Some(Action::Launch(Launch { ticket, batch, placement, outlook }))
    }

    pub fn transmit_due(&self) -> Option<Instant> {
        self.link.transmit_due().filter(|_| self.abandoned.is_none())
    }

    /// An encoded [`crate::protocol::ToServer`].
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Vec<u8>> {
        self.transmit_due().and_then(|_| self.link.poll_transmit(now))
    }
}
