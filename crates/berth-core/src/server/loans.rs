//! The life of a loan: lent, started task by task, and finished, returned or lost.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use berth_topo::affinity;

use super::Server;
use super::choice::{Odds, Purpose, Task};
use super::classes::ClassId;
use super::peer::{HeldLoan, Holding};
use super::records::{AttemptRecord, LoanRecord, Outgoing, Output, Running, SavedLoan};
use crate::health::Sign;
use crate::protocol::{Loan, Start, Stream, Ticket};
use crate::time::seconds;
use crate::{AttemptId, Bytes, LoanId, Outcome, State, StepId, Tries, Usage, WorkerId};

/// The entries of one loan travel in one frame.
const LOAN_ENTRY_BYTES: u64 = 1 << 20;

pub(super) enum Manner {
    /// Up to so many tasks in all.
    Ready { most: u64, has_turn: bool },
    /// See [`super::chains`].
    Ahead,
}

impl HeldLoan {
    /// Whether it has tasks that need only room to start.
    pub fn is_queued(&self) -> bool {
        !self.record.unstarted.is_empty() && !self.record.is_ahead
    }

    pub fn attempt(&self, index: u64) -> AttemptId {
        AttemptId { job: self.record.step.job, index, attempt: self.record.tries.attempt() }
    }

    pub fn next_task(&self) -> Task {
        let LoanRecord { step, tries, unstarted, .. } = &self.record;
        Task { step: *step, tries: *tries, index: unstarted.start, is_ranked: self.predicted.is_some() }
    }
}

impl Server {
    pub(super) fn next_loan(&mut self, worker: WorkerId) -> LoanId {
        let last_loan = &mut self.peers.with_new_marks(worker).marks.last_loan;
        last_loan.0 += 1;
        *last_loan
    }

    /// Lends up to `most` of the class's ready tasks, and tells how many.
    pub(super) fn lend(
        &mut self,
        worker: WorkerId,
        class: ClassId,
        most: u64,
        has_turn: bool,
        purpose: Purpose,
        now: Instant,
    ) -> u64 {
        let (mut lent, has_turn) = (0, has_turn || self.jobs.classes[class].key.follows);
        while lent < most {
            let Some((task, odds)) = self.next_task(&self.peers[&worker], class, purpose, now) else { break };
            match self.lend_task(worker, task, odds, Manner::Ready { most: most - lent, has_turn }, now) {
                0 => break,
                count => lent += count,
            }
            if purpose == Purpose::Now {
                self.lend_ahead(worker, task, class, now);
            }
        }
        // Its quota may have been raised for tasks that turned out not to fit.
        if let Some((throttle, _)) = self.jobs.classes[class].key.throttle {
            self.quotas.shrink(
                throttle,
                worker,
                self.peers[&worker].held_under(throttle, &self.jobs.classes),
            );
        }
        lent
    }

    /// Makes one loan, which begins with this task. Tells how many it has.
    pub(super) fn lend_task(
        &mut self,
        worker: WorkerId,
        task @ Task { step, tries, .. }: Task,
        odds: Odds,
        manner: Manner,
        now: Instant,
    ) -> u64 {
        let (most, has_turn, is_ahead) = match manner {
            Manner::Ready { most, has_turn } => (most, has_turn, false),
            Manner::Ahead => (1, false, true),
        };
        let job = self.jobs.job(step.job);
        let fails_left = job.limits().max_fails.map(|most| most.saturating_sub(job.counts[State::Failed]));
        let revision = job.standing.revision;
        let per_loan = self.jobs[step]
            .terms
            .entry_bytes
            .map_or(u64::MAX, |bytes| (LOAN_ENTRY_BYTES / (bytes + 4)).max(1));
        // A guess that is the task's own does not hold for the next.
        let length = self.jobs.study(step).and_then(|study| study.length(task.index, tries.at_least()));
        let is_single =
            task.is_ranked || (length.is_some() && self.peers[&worker].record.budget.end_ms.is_some());
        let estimate = self.estimate(step, tries, is_single.then_some(task.index));
        // Probes go before all others, and in the ranking's order.
        let as_probe = Duration::from_secs(u64::MAX / 2 + task.index);
        let predicted = task.is_ranked.then(|| length.map_or(as_probe, seconds));
        // The worker would refuse a gamble for its guess.
        let guess = estimate.filter(|_| !odds.is_gamble()).map(|estimate| estimate.guess());
        let count =
            if is_single || self.health.is_control(step.job, task.index) { 1 } else { most.min(per_loan) };
        let Some(indexes) = self.jobs.lend(step, tries, task.index, count) else { return 0 };
        let (lent, id) = (indexes.end - indexes.start, self.next_loan(worker));

        let (unstarted, is_gamble) = (indexes.clone(), odds.is_gamble());
        let record = LoanRecord { step, tries, unstarted, first: indexes.start, is_gamble, is_ahead };
        self.hold(SavedLoan { worker, id, record, running: BTreeMap::new() }, revision, now);
        self.peers[&worker]
            .loans
            .entry(id)
            .and_modify(|loan| (loan.guess, loan.predicted) = (guess, predicted));
        self.next_commit.note_loan(worker, id);
        let throttle = self.jobs.classes[self.jobs.class(step, tries)].key.throttle;
        let quota = throttle.map(|(throttle, _)| (throttle, self.quotas.of(throttle, worker)));
        let seat = None;
        let loan = Loan {
            id,
            step,
            indexes,
            tries,
            quota,
            fails_left,
            has_turn,
            guess,
            seat,
            predicted,
            revision,
            is_ahead,
        };
        self.send(worker, Outgoing::Loan(loan));
        lent
    }

    /// Enters a loan, new or restored, into the worker's sums.
    pub(super) fn hold(
        &mut self,
        SavedLoan { worker, id, record, running }: SavedLoan,
        revision: u32,
        now: Instant,
    ) {
        let class = self.jobs.class(record.step, record.tries);
        if self.jobs[record.step].terms.calls.is_some() {
            self.with_calls.insert(record.step.job);
        }
        let none = vec![0; self.jobs.classes[class].key.requests.len()];
        let peer = &mut self.peers[&worker];
        let holding = peer.holdings.entry(class).or_insert(Holding {
            unstarted: 0,
            ahead: 0,
            running: none,
            moved: now,
        });
        if holding.unstarted == 0 {
            holding.moved = now;
        }
        *holding.waiting_like(&record) += record.unstarted.end - record.unstarted.start;
        running.values().for_each(|start| holding.running[usize::from(start.request)] += 1);
        self.jobs.classes[class].running += running.len() as u64;
        if holding.unstarted > 0 {
            self.jobs.classes[class].holders.insert(worker);
        }
        self.peers[&worker].loans.insert(
            id,
            HeldLoan {
                record,
                running,
                class,
                recall: None,
                guess: None,
                predicted: None,
                cut: Vec::new(),
                revision,
            },
        );
    }

    /// Changes a loan and its class's holding, then tidies up after whatever has become empty. None if the
    /// worker does not hold the loan, or `change` finds that the event does not apply.
    fn update<T>(
        &mut self,
        worker: WorkerId,
        id: LoanId,
        change: impl FnOnce(&mut HeldLoan, &mut Holding) -> Option<T>,
    ) -> Option<T> {
        let peer = &mut self.peers[&worker];
        let loan = peer.loans.get_mut(&id)?;
        let (class, holding) =
            (loan.class, peer.holdings.get_mut(&loan.class).expect("every loan is counted"));
        let result = change(loan, holding)?;
        loan.record.first = loan.running.keys().next().copied().unwrap_or(loan.record.unstarted.start);
        match holding.unstarted {
            0 => self.jobs.classes[class].holders.remove(&worker),
            _ => self.jobs.classes[class].holders.insert(worker),
        };
        if holding.count() + holding.ahead == 0 {
            peer.holdings.remove(&class);
        }
        if loan.record.unstarted.is_empty() && loan.running.is_empty() {
            peer.loans.remove(&id);
        }
        if let Some((throttle, _)) = self.jobs.classes[class].key.throttle {
            self.jobs.has_new_work |=
                self.quotas.shrink(throttle, worker, peer.held_under(throttle, &self.jobs.classes));
        }
        self.next_commit.note_loan(worker, id);
        self.rounds.revisit(worker);
        Some(result)
    }

    pub(super) fn handle_started(&mut self, worker: WorkerId, ticket: Ticket, start: Start, now: Instant) {
        let request = usize::from(start.request);
        let changed = self.update(worker, ticket.loan, |loan, holding| {
            if !loan.is_queued() || loan.record.unstarted.start != ticket.index {
                return None;
            }
            *holding.running.get_mut(request)? += 1;
            (holding.unstarted, holding.moved) = (holding.unstarted - 1, now);
            loan.record.unstarted.start += 1;
            loan.running.insert(ticket.index, Running { request: start.request, started_ms: start.unix_ms });
            Some((loan.record.step, loan.record.tries, loan.class))
        });
        let Some((step, tries, class)) = changed else { return };
        self.jobs.start(step, ticket.index);
        self.note_start(step, tries, ticket.index, start.unix_ms);
        self.jobs.classes[class].moves = 0;
        self.jobs.classes[class].running += 1;
        self.next_commit.add_start(worker, ticket, start);
        let peer = &mut self.peers[&worker];
        peer.last_start = Some((now, self.jobs.classes[class].key.priority));
        peer.first_start.get_or_insert(now);
        peer.window = None;
    }

    pub(super) fn handle_output(&mut self, worker: WorkerId, ticket: Ticket, stream: Stream, bytes: Bytes) {
        let Some(id) = self.running_attempt(worker, ticket) else { return };
        self.next_commit.add_output(Output { id, stream, bytes });
    }

    pub(super) fn handle_result(&mut self, worker: WorkerId, ticket: Ticket, bytes: Bytes) {
        let Some(id) = self.running_attempt(worker, ticket) else { return };
        self.next_commit.add_result(
            id,
            bytes,
            self.peers[&worker].seats.get(&ticket.loan).is_none_or(|seat| seat.position == 0),
        );
    }

    fn running_attempt(&self, worker: WorkerId, ticket: Ticket) -> Option<AttemptId> {
        let peer = &self.peers[&worker];
        match peer.loans.get(&ticket.loan) {
            Some(loan) => loan.running.contains_key(&ticket.index).then(|| loan.attempt(ticket.index)),
            None => Some(self.gangs[&peer.seats.get(&ticket.loan)?.gang].attempt()),
        }
    }

    /// Draws a task's affinity map once all its nodes have reported their masks.
    pub(super) fn handle_bound(
        &mut self,
        worker: WorkerId,
        ticket: Ticket,
        host: affinity::Host,
        columns: u16,
    ) {
        let Some(id) = self.running_attempt(worker, ticket) else { return };
        let hosts = match self.peers[&worker].seats.get(&ticket.loan) {
            Some(seat) => self.gangs[&seat.gang].gather(seat.position, host),
            None => Some(vec![host]),
        };
        let Some(hosts) = hosts else { return };
        let bytes = affinity::render(&hosts, columns.into()).into_bytes().into();
        self.next_commit.add_announcement(Output { id, stream: Stream::Stderr, bytes });
    }

    pub(super) fn handle_finished(
        &mut self,
        worker: WorkerId,
        ticket: Ticket,
        outcome: Outcome,
        usage: Option<Usage>,
    ) {
        let changed = self.update(worker, ticket.loan, |loan, holding| {
            let running = loan.running.remove(&ticket.index)?;
            holding.running[usize::from(running.request)] -= 1;
            Some((loan.attempt(ticket.index), running, loan.record.clone(), loan.class))
        });
        let Some((id, running, LoanRecord { step, tries, is_gamble, .. }, class)) = changed else { return };
        self.jobs.classes[class].running -= 1;
        if outcome == Outcome::Exited(0) {
            self.update(worker, LoanId(ticket.loan.0 + 1), |next, holding| {
                std::mem::take(&mut next.record.is_ahead).then(|| {
                    holding.ahead -= 1;
                    holding.unstarted += 1;
                })
            });
        }
        let held = self.jobs.classes[class].need_of(running.request, 1, self.peers[&worker].capacity());
        let (start, outcome) =
            (self.next_commit.take_start(worker, ticket).filter(|start| start.unix_ms > 0), Some(outcome));
        let record = AttemptRecord {
            id,
            worker,
            start,
            state: State::Running,
            outcome,
            usage,
            held,
            layout: None,
            is_excused: false,
            learned_bytes: None,
        };
        self.peers[&worker].has_finished_any = true;
        self.conclude(step, tries, is_gamble, record)
    }

    fn learned_bytes(&self, step: StepId, tries: Tries) -> Option<u64> {
        self.jobs.terms(step, tries).learns_memory().then_some(tries.memory_bytes)
    }

    /// Learns from an attempt that has its outcome, and records it with the state that follows.
    pub(super) fn conclude(
        &mut self,
        step: StepId,
        tries: Tries,
        is_gamble: bool,
        mut record: AttemptRecord,
    ) {
        record.learned_bytes = self.learned_bytes(step, tries);
        record.usage.iter().for_each(|usage| self.jobs.observe(step, tries, usage.wall_us));
        self.learn_from(step, tries, &record);
        let (outcome, usage) =
            (record.outcome.as_ref().expect("it has ended"), record.usage.unwrap_or_default());
        let terms = self.jobs.terms(step, tries);
        let is_on_one_node = record.layout.as_ref().is_none_or(|layout| layout.members.len() == 1);
        let is_sick = self.peers.get(&record.worker).is_some_and(|peer| peer.record.sickness.is_some());
        record.is_excused = match outcome {
            _ if is_sick && Sign::of(outcome, terms) == Some(Sign::Failure) => true,
            Outcome::CutOff => is_gamble,
            Outcome::OutOfMemory => terms.learns_memory_up_to.is_some_and(|limit_bytes| {
                usage.max_rss_bytes < limit_bytes
                    && tries.memory_bytes < self.jobs.most_memory(step, tries).unwrap_or(0)
            }),
            _ => false,
        };
        let mut next = tries.after(outcome, usage, terms, record.is_excused);
        let is_control = self.health.is_control(step.job, record.id.index) && !record.is_excused;
        if is_control && is_on_one_node && Sign::of(outcome, terms).is_some() {
            next.0 = State::Failed;
        }
        let (budget, wall) = (
            self.peers.get(&record.worker).map(|peer| &peer.record.budget),
            Duration::from_micros(usage.wall_us),
        );
        if self.vain_attempts.lacks_time(record.id, terms, outcome, wall, budget)
            || (*outcome == Outcome::CutOff && !is_gamble)
        {
            self.keep_from_shorter_lived(record.worker, step, next.1);
        }
        record.state = self.jobs.finish(step, record.id.index, next);
        if is_on_one_node && self.peers.contains_key(&record.worker) {
            self.note_health(step, tries, &record);
        }
        self.next_commit.add_attempt(record);
    }

    pub(super) fn handle_returned(&mut self, worker: WorkerId, ticket: Ticket) {
        let changed = self.update(worker, ticket.loan, |loan, holding| {
            let unstarted = &mut loan.record.unstarted;
            let returned = ticket.index.clamp(unstarted.start, unstarted.end)..unstarted.end;
            unstarted.end = returned.start;
            *holding.waiting_like(&loan.record) -= returned.end - returned.start;
            loan.recall = None;
            Some((loan.record.step, loan.record.tries, returned))
        });
        let Some((step, tries, indexes)) = changed else { return };
        self.jobs.take_back(step, tries, indexes);
        // Some worker may have been keeping room for these.
        self.jobs.has_new_work = true;
    }

    pub(super) fn handle_declined(&mut self, worker: WorkerId, ticket: Ticket) {
        let Some(held @ HeldLoan { record: loan, .. }) = self.peers[&worker].loans.get(&ticket.loan) else {
            return;
        };
        let (step, tries) = (loan.step, loan.tries);
        // What a loan was lent with is not known after a restart.
        let is_guessed = self.jobs.terms(step, tries).timing.is_guessed() && !loan.is_gamble;
        let unknown = || Some(self.estimate_of(held.next_task())?.guess());
        let guess = held.guess.or_else(unknown).filter(|_| is_guessed);
        // Guesses waver, and one that is a little shorter would be declined too.
        self.peers[&worker].decline(
            step,
            tries,
            guess.map(|guess| guess.wall.mul_f64(0.9)).unwrap_or_default(),
        );
        self.handle_returned(worker, ticket)
    }

    /// Ends every loan of a worker on which nothing runs any more.
    ///
    /// If it went without a word, the tasks that it had room for count as started. One of them may
    /// be what killed it, faster than it could report, and must not go round for ever.
    pub(super) fn void_loans(&mut self, worker: WorkerId, without_a_word: bool, now: Instant) {
        let peer = &self.peers[&worker];
        let mut free = peer.free(&self.jobs.classes);
        let mut doubtful = Vec::new();
        for (&loan, held) in peer.loans.iter().filter(|(_, held)| without_a_word && held.is_queued()) {
            let class = &self.jobs.classes[held.class];
            let unstarted = held.record.unstarted.clone();
            let mut most = unstarted.end - unstarted.start;
            if let Some((throttle, _)) = class.key.throttle {
                let in_use = peer.holdings[&held.class].running_count() + doubtful.len() as u64;
                most = most.min(self.quotas.of(throttle, worker).saturating_sub(in_use));
            }
            let count = free.fill(&class.needs(peer.capacity()), most);
            doubtful.extend(unstarted.take(count as usize).map(|index| Ticket { loan, index }));
        }
        for ticket in doubtful {
            self.handle_started(
                worker,
                ticket,
                Start { request: 0, unix_ms: 0, placement: Default::default() },
                now,
            );
        }
        let loans =
            self.peers[&worker].loans.iter().map(|(id, loan)| (*id, loan.running.keys().copied().collect()));
        for (loan, running) in loans.collect::<Vec<(LoanId, Vec<u64>)>>() {
            self.handle_returned(worker, Ticket { loan, index: 0 });
            for index in running {
                self.handle_finished(worker, Ticket { loan, index }, Outcome::Lost, None);
            }
        }
    }

    /// For a task that still runs.
    pub(super) fn running_record(&self, worker: WorkerId, ticket: Ticket, start: Start) -> AttemptRecord {
        let peer = &self.peers[&worker];
        let loan = &peer.loans[&ticket.loan];
        AttemptRecord {
            id: loan.attempt(ticket.index),
            worker,
            held: self.jobs.classes[loan.class].need_of(start.request, 1, peer.capacity()),
            layout: None,
            is_excused: false,
            learned_bytes: self.learned_bytes(loan.record.step, loan.record.tries),
            start: Some(start),
            state: State::Running,
            outcome: None,
            usage: None,
        }
    }
}
