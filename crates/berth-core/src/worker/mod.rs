//! The worker's state machine: it holds loans, places their tasks, and reports.
//!
//! After any `handle_*` call, the driver takes every [`Worker::poll_action`], and sends every
//! [`Worker::poll_transmit`] once [`Worker::transmit_due`] has come. It calls
//! [`Worker::handle_timeout`] at [`Worker::poll_timeout`], and exits on [`Worker::poll_exit`].

mod actions;
mod chains;
mod clock;
mod ends;
mod leaving;
mod link;
mod memory;
mod pause;
mod queue;
mod seats;
mod shortage;
mod stages;
mod warnings;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_topo::{Amount, Grant, Machine, Pool, Resources, affinity};

pub use self::actions::{Action, Batch, Launch, Ranks, Room, Shortage};
use self::clock::Clock;
pub use self::leaving::Exit;
pub use self::link::Backlog;
use self::link::Link;
pub use self::memory::MemoryReading;
use self::queue::{Moment, Queue, Started, TooLong};
use self::seats::HeldSeat;
use self::shortage::Ceiling;
pub use self::warnings::NEST_OUT_OF_TIME;
use crate::job::{Job, Stage};
use crate::protocol::{Event, Leave, Lend, Profile, Start, Stream, Ticket, ToServer, ToWorker};
use crate::time::{Allowance, Budget, Epoch, FIRST_WAVE, Overrides, Power, TimeNeed};
use crate::watch::{Fault, Finding, Findings};
use crate::{LoanId, Outcome, Usage};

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

struct Running {
    batch: Arc<Batch>,
    grant: Grant,
    ending: warnings::Ending,
    findings: Vec<Finding>,
    memory: memory::Use,
    stages: Option<Box<stages::Stages>>,
    answer: Option<Vec<u8>>,
    /// How it has ended, while its scratch folder is being removed.
    uncleared: Option<Box<(Outcome, Usage)>>,
}

pub struct Worker<B> {
    link: Link<B>,
    queue: Queue,
    /// The loans that wait for the one before.
    ahead: BTreeMap<LoanId, Arc<Batch>>,
    /// In the order of their loans.
    seats: Vec<HeldSeat>,
    clock: Clock,
    ceiling: Ceiling,
    brake: ends::Brake,
    memory: memory::Memory,
    server_protocol: u16,
    /// The last that the server was told.
    reported_budget: Budget,
    first_launch: Option<Instant>,
    has_finished_any: bool,
    running: BTreeMap<Ticket, Running>,
    warnings: BTreeMap<Ticket, warnings::Warning>,
    /// Actions that are decided already.
    actions: VecDeque<Action>,
    /// The job of the last loan, which the next one need not repeat.
    last_job: Option<Arc<Job>>,
    pause: Option<pause::Pause>,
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
            ahead: BTreeMap::new(),
            seats: Vec::new(),
            clock: Clock::new(epoch, overrides, first_guess),
            ceiling: Ceiling::default(),
            brake: ends::Brake::default(),
            memory: memory::Memory::default(),
            server_protocol: crate::protocol::VERSION,
            reported_budget: Budget::default(),
            first_launch: None,
            has_finished_any: false,
            running: BTreeMap::new(),
            warnings: BTreeMap::new(),
            actions: VecDeque::new(),
            last_job: None,
            pause: None,
            idle_timeout,
            idle_since: now,
            leaving: None,
            said_left: false,
            abandoned: None,
            last_call: None,
            overdue: false,
        }
    }

    /// From then on, the server may be gone at any moment.
    pub fn has_said_left(&self) -> bool {
        self.said_left
    }

    pub fn allowance(&self) -> Allowance {
        self.clock.allowance()
    }

    /// While this holds, the driver must stop reading output, which in time blocks the tasks.
    pub fn is_congested(&self) -> bool {
        self.abandoned.is_none() && self.link.backlog.is_full()
    }

    /// Nothing from an earlier connection may be handled after this.
    pub fn handle_connected(&mut self, protocol: u16) {
        self.server_protocol = protocol;
        // This may be a new server, which knows of no pause. One that does says so again.
        self.pause.iter_mut().for_each(|pause| pause.is_over = true);
        self.link.seats = self.seats.iter().map(|held| held.ticket().loan).collect();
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
            // Only the driver sees processes.
            ToWorker::BindingQuery(_) | ToWorker::Pace(_) | ToWorker::SampleNow | ToWorker::JobOver(_) => {}
            ToWorker::Backfill(loan, until_ms) => self.set_backfill(loan, until_ms),
            ToWorker::AllRanksGone(loan) => {
                let tickets = self.running.keys().filter(|ticket| ticket.loan == loan);
                self.actions.extend(tickets.map(|ticket| Action::AllRanksGone(*ticket)));
            }
            ToWorker::Go(loan, go) => self.go(loan, *go, now),
            // The server has our last report, and only its acknowledgement was lost.
            ToWorker::Dismissed if self.said_left => self.abandon(Exit::Left, Duration::ZERO, now),
            ToWorker::Dismissed => self.abandon(Exit::Dismissed, Duration::ZERO, now),
            ToWorker::Lend(lend) => self.borrow(*lend, now),
            ToWorker::Recall(ticket) => self.give_back(ticket, now),
            ToWorker::Cancel(loans) => {
                for loan in loans {
                    self.give_back(Ticket { loan, index: 0 }, now);
                    self.end_running(|ticket| ticket.loan == loan, &Outcome::Cancelled, Duration::MAX, now);
                }
            }
            ToWorker::CancelTasks(loan, tasks) => self.end_running(
                |ticket| ticket.loan == loan && tasks.contains(ticket.index),
                &Outcome::Cancelled,
                Duration::MAX,
                now,
            ),
            ToWorker::CutOff(ticket) => self.cut_off(ticket, now),
            ToWorker::Window(window) => {
                self.queue.window = Some((self.clock.epoch.instant(window.until_ms), window.spare))
            }
            ToWorker::Then(loan) => self.handle_then(loan, now),
            ToWorker::Pause(is_paused) => self.handle_pause(is_paused, now),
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
                let batch = Arc::new(Batch { loan, job, step, entries });
                self.note_memory_borrowed(&batch, now);
                match batch.loan.seat {
                    _ if self.is_too_late_to_continue(&batch, now) => {
                        self.report(Event::Declined(batch.first_ticket()), now)
                    }
                    Some(seat) => self.borrow_seat(batch, seat, now),
                    None if batch.loan.is_ahead => self.borrow_ahead(batch, now),
                    None => self.queue.add(batch),
                }
            }
            // The server takes back all loans of a worker that has left.
            _ if self.said_left => {}
            _ => self.report(Event::Returned(Ticket { loan: loan.id, index: loan.indexes.start }), now),
        }
    }

    fn give_back(&mut self, ticket: Ticket, now: Instant) {
        self.drop_seat(ticket.loan, Event::Returned, now);
        self.give_back_chain(ticket.loan, now);
        self.give_back_queued(ticket, Event::Returned, now);
    }

    fn give_back_queued(&mut self, ticket: Ticket, event: fn(Ticket) -> Event, now: Instant) {
        if let Some(first) = self.queue.give_back(ticket) {
            self.report(event(first), now);
            self.go_on_after(ticket.loan, false, now);
        }
    }

    pub fn handle_output(&mut self, ticket: Ticket, stream: Stream, bytes: Vec<u8>, now: Instant) {
        if self.abandoned.is_none() {
            self.link.record(Event::Output(ticket, stream, bytes.into()), now);
        }
    }

    /// What the task has written to `BERTH_RESULT`, before its end.
    pub fn handle_result(&mut self, ticket: Ticket, bytes: Vec<u8>, now: Instant) {
        if self.speaks_protocol(3) && self.abandoned.is_none() {
            self.link.record(Event::Result(ticket, bytes.into()), now);
        }
    }

    /// Of a call, before its end. The two are reported as one, so an answer is never taken for another attempt's.
    pub fn handle_answer(&mut self, ticket: Ticket, answer: Vec<u8>) {
        if let Some(task) = self.running.get_mut(&ticket) {
            task.answer = Some(answer);
        }
    }

    /// Has it sent ahead of any report, or never if the connection ends first.
    pub fn handle_aside(&mut self, message: &ToServer) {
        self.link.send_aside(message);
    }

    /// For a task that is to have its affinity map shown.
    pub fn handle_bound(&mut self, ticket: Ticket, host: affinity::Host, now: Instant) {
        if let Some(columns) = self.running.get(&ticket).and_then(|task| task.batch.step.program.map_columns)
        {
            self.report(Event::Bound(ticket, Box::new(host), columns), now);
        }
    }

    /// What a running task holds on this node.
    pub fn held_by(&self, ticket: Ticket) -> Option<&Resources> {
        self.running.get(&ticket).map(|task| &task.grant.need)
    }

    /// All that samples show of a task at present.
    pub fn handle_findings(&mut self, ticket: Ticket, sampled: Vec<Finding>, now: Instant) {
        self.revise_findings(ticket, now, |all| {
            all.retain(|finding| !finding.kind().is_sampled());
            all.extend(sampled);
        });
    }

    /// Something that has happened to a task, and stays true.
    pub fn handle_fault(&mut self, ticket: Ticket, fault: Fault, now: Instant) {
        let finding = Finding::from(fault);
        if self.speaks_protocol(finding.kind().protocol()) {
            self.revise_findings(ticket, now, |all| all.push(finding));
        }
    }

    /// They go before the task's result or not at all, so they are on disk when that is.
    fn revise_findings(&mut self, ticket: Ticket, now: Instant, revise: impl FnOnce(&mut Vec<Finding>)) {
        if let Some(Running { batch, findings, .. }) = self.running.get_mut(&ticket) {
            revise(findings);
            let (job, attempt) = (batch.loan.step.job, batch.loan.tries.attempt());
            self.link.record(
                Event::Findings(Findings { job, index: ticket.index, attempt, all: findings.clone() }),
                now,
            );
        }
    }

    pub fn speaks_protocol(&self, version: u16) -> bool {
        self.server_protocol >= version
    }

    /// For a leader that has gone first.
    pub fn handle_opened(&mut self, ticket: Ticket, now: Instant) {
        self.report(Event::Opened(ticket), now);
    }

    pub fn handle_ranks_gone(&mut self, ticket: Ticket, now: Instant) {
        match self.speaks_protocol(2) && self.abandoned.is_none() {
            true => self.report(Event::RanksGone(ticket), now),
            false => self.actions.push_back(Action::AllRanksGone(ticket)),
        }
    }

    fn report(&mut self, event: Event, now: Instant) {
        self.link.record(event, now);
        self.link.hurry();
    }

    pub fn poll_action(&mut self, now: Instant) -> Option<Action> {
        // A process that was frozen must find its lease ended before it starts anything.
        self.handle_timeout(now);
        self.actions
            .pop_front()
            .or_else(|| self.warn(now))
            .or_else(|| self.launch(now))
            .or_else(|| self.clock.poll_action(now))
    }

    fn launch(&mut self, now: Instant) -> Option<Action> {
        self.clock.held_until.take_if(|until| *until <= now);
        if self.is_congested() || self.pause.is_some() || !self.link.is_acknowledged(self.brake.until_report)
        {
            return None;
        }
        let holds_unsized = self.withhold_memory();
        if let Some(action) = self.take_seat(now) {
            return Some(action);
        }
        if !self.ceiling.admits(self.running.len() + self.load_of_seats(), 1) {
            let has_more = self.queue.has_unstarted() && self.queue.pool.free().cores > Amount::ZERO;
            return has_more.then(|| self.ceiling.complaint()).flatten();
        }
        let is_fresh =
            !self.has_finished_any && self.first_launch.is_none_or(|first| now < first + FIRST_WAVE);
        let Started { ticket, batch, request, grant, reserved_cpu } = loop {
            let (reserved, has_deadline) = (self.reserved(now), self.reported_budget.is_limited());
            let power = self.reported_budget.power;
            let judge = |time_need: TimeNeed| {
                self.clock.judge(&TimeNeed { guess: time_need.guess.filter(|_| !is_fresh), ..time_need }, now)
            };
            match self
                .queue
                .start_next(Moment { now, reserved, has_deadline, power, holds_unsized }, judge)?
            {
                Ok(started) => break started,
                Err(TooLong(ticket)) => self.give_back_queued(ticket, Event::Declined, now),
            }
        };
        let launch = self.begin(ticket, batch, grant, reserved_cpu, None, now);
        let start =
            Start { request, unix_ms: self.clock.epoch.unix_ms(now), placement: launch.placement.clone() };
        self.link.record(Event::Started(ticket, start), now);
        Some(Action::Launch(self.first_stage(launch)))
    }

    /// Enters a task as running. `others_stop_ms` is when the first of its other nodes stops.
    fn begin(
        &mut self,
        ticket: Ticket,
        batch: Arc<Batch>,
        mut grant: Grant,
        reserved_cpu: Duration,
        others_stop_ms: Option<u64>,
        now: Instant,
    ) -> Launch {
        let (unix_ms, timing) = (self.clock.epoch.unix_ms(now), batch.step.plan.timing);
        let others_left =
            others_stop_ms.map(|stop_ms| Duration::from_millis(stop_ms.saturating_sub(unix_ms)));
        let most_time = timing.limit.into_iter().chain(others_left).min();
        let mut budget = self.clock.unreserved(now);
        // Tasks that size themselves side by side must not each count on all of the CPU budget.
        if self.queue.has_unstarted() || !self.running.is_empty() {
            let share = grant.need.cores.as_f64() / self.queue.pool.capacity().cores.as_f64();
            budget.cpu_left = budget.cpu_left.map(|left| left.mul_f64(share.min(1.0)));
        }
        let outlook = budget.outlook(most_time, grant.need.cores, unix_ms);
        self.clock.start(ticket, grant.need.cores, reserved_cpu, now);
        self.first_launch.get_or_insert(now);
        let placement = std::mem::take(&mut grant.placement);
        let ending = self.watch_end(ticket, timing, outlook, others_left, now);
        let (findings, memory) = (Vec::new(), memory::Use::new(now));
        let room = Room {
            own_gpu_share: grant.need.gpus.min(Amount(Amount::PARTS)),
            spare_gpu_share: self.queue.pool.spare_gpu_share(&grant),
            spare_memory_bytes: self.where_memory_is_known(self.queue.pool.free().memory_bytes),
        };
        let running = Running {
            batch: batch.clone(),
            grant,
            ending,
            findings,
            memory,
            stages: None,
            answer: None,
            uncleared: None,
        };
        self.running.insert(ticket, running);
        self.note_memory_begun(&batch, now);
        Launch {
            ticket,
            batch,
            placement,
            outlook,
            ranks: None,
            stage: Stage::Command,
            time_limit: timing.limit,
            room,
        }
    }

    pub fn transmit_due(&self) -> Option<Instant> {
        self.link.transmit_due().filter(|_| self.abandoned.is_none())
    }

    /// An encoded [`crate::protocol::ToServer`].
    pub fn poll_transmit(&mut self, now: Instant) -> Option<Vec<u8>> {
        self.transmit_due().and_then(|_| self.link.poll_transmit(now))
    }
}
