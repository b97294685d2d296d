//! The ways in which a worker ends: told to, idle, out of time, or without its server.

use std::time::{Duration, Instant};

use super::{Action, Backlog, Worker};
use crate::protocol::{Event, Leave, Profile, Ticket};
use crate::{LoanId, Outcome};

/// How long a worker that was told to stop still tries to hand in its last results. Batch systems
/// follow TERM with KILL after ten to thirty seconds.
const LAST_WORDS: Duration = Duration::from_secs(5);

/// The most grace that tasks get once their allocation is ending: their results must be in before
/// the batch system's KILL, which some send five seconds after their warning.
const CUT_OFF_GRACE: Duration = Duration::from_secs(3);
/// How long after their KILL tasks may take to be reported as gone. Beyond it, the thread that
/// watches them must be stuck, as on a file system that hangs.
const STUCK: Duration = Duration::from_secs(1);

/// Why a worker is done. The driver kills whatever still runs, which as a rule is nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// As it was told to, and the server has all its results.
    Left,
    /// The same, because its time is up or too short for any task that waits.
    OutOfTime,
    /// Its lease ended, or it was stopped while it could not reach the server.
    Unreachable,
    /// The server had given it up.
    Dismissed,
}

impl<B: Backlog> Worker<B> {
    pub(super) fn end_running(
        &mut self,
        is_meant: impl Fn(Ticket) -> bool,
        outcome: &Outcome,
        most_grace: Duration,
        now: Instant,
    ) {
        let meant = self.running.iter().filter(|(ticket, _)| is_meant(**ticket));
        for (ticket, grace) in
            Vec::from_iter(meant.map(|(ticket, running)| (*ticket, running.batch.step.program.grace)))
        {
            if self.stop_stages(ticket, outcome, now) {
                self.actions.push_back(Action::End {
                    ticket,
                    outcome: outcome.clone(),
                    grace: grace.min(most_grace),
                });
            }
        }
    }

    pub(super) fn cut_off(&mut self, hopeless: Ticket, now: Instant) {
        self.end_running(|ticket| ticket == hopeless, &Outcome::CutOff, self.cut_off_grace(now), now);
    }

    /// When we stop by our own clock, there is the reserve to do it in. No grace lasts beyond half of that.
    fn cut_off_grace(&self, now: Instant) -> Duration {
        let half_reserve = self.clock.budget().reserve / 2;
        match self.clock.stop_at().map(|stop| stop.saturating_duration_since(now)) {
            Some(Duration::ZERO) => half_reserve,
            left => left.map_or(CUT_OFF_GRACE, |left| CUT_OFF_GRACE.min(left + half_reserve)),
        }
    }

    /// The server or a signal tells the worker to go.
    pub fn handle_leave(&mut self, leave: Leave, now: Instant) {
        if self.leaving >= Some(leave) {
            return;
        }
        self.leaving = Some(leave);
        if leave >= Leave::Stop {
            self.end_pause_to_stop(now);
        }
        if !self.said_left {
            self.report(Event::Leaving(leave), now);
        }
        let seats: Vec<LoanId> = self.seats.iter().map(|held| held.ticket().loan).collect();
        let loans =
            self.queue.loans().into_iter().chain(seats).chain(Vec::from_iter(self.ahead.keys().copied()));
        loans.for_each(|loan| self.give_back(Ticket { loan, index: 0 }, now));
        match leave {
            Leave::Drain | Leave::Exhausted => {}
            Leave::CutOff => self.end_running(|_| true, &Outcome::CutOff, self.cut_off_grace(now), now),
            Leave::Stop => self.end_running(|_| true, &Outcome::Interrupted, Duration::MAX, now),
            Leave::Kill => {
                self.end_running(|_| true, &Outcome::Interrupted, Duration::ZERO, now);
                self.last_call.get_or_insert(now + LAST_WORDS);
            }
        }
        self.note_if_idle(now);
    }

    /// Ends every task without a word to the server.
    pub fn abandon(&mut self, exit: Exit, most_grace: Duration, now: Instant) {
        self.abandoned.get_or_insert(exit);
        self.last_call = self.last_call.into_iter().chain([now + most_grace + STUCK]).min();
        self.handle_leave(Leave::Drain, now);
        self.end_running(|_| true, &Outcome::Lost, most_grace, now);
    }

    pub(super) fn note_if_idle(&mut self, now: Instant) {
        if self.running.is_empty() {
            self.idle_since = now;
            if self.leaving.is_some() && !std::mem::replace(&mut self.said_left, true) {
                self.report(Event::Left, now);
            }
        }
    }

    fn idle_end(&self) -> Option<Instant> {
        let wait = match self.leaving {
            None => self.idle_timeout.filter(|_| !self.queue.has_unstarted() && self.seats.is_empty()),
            Some(Leave::Drain | Leave::Exhausted) => None,
            Some(Leave::Stop | Leave::CutOff | Leave::Kill) => Some(LAST_WORDS),
        };
        wait.filter(|_| self.running.is_empty()).map(|wait| self.idle_since + wait)
    }

    fn cut_off_at(&self) -> Option<Instant> {
        self.clock.stop_at().filter(|_| self.leaving < Some(Leave::CutOff))
    }

    /// [`Self::poll_action`] must be called then too.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let warning = self.next_warning().map(|(due, ..)| due);
        let timers = [
            self.lease_end(),
            self.idle_end(),
            self.cut_off_at(),
            warning,
            self.next_overdue_seat().map(|(when, _)| when),
            self.clock.held_until,
            self.clock.reading_due(),
        ];
        timers.into_iter().flatten().filter(|_| self.abandoned.is_none()).chain(self.last_call).min()
    }

    pub fn handle_timeout(&mut self, now: Instant) {
        let is_due = |timer: Option<Instant>| timer.is_some_and(|due| due <= now);
        self.overdue |= is_due(self.last_call);
        if self.abandoned.is_some() {
            return;
        }
        self.go_on_if_due(now);
        self.give_up_overdue_seats(now);
        if is_due(self.lease_end()) || (is_due(self.idle_end()) && self.leaving.is_some()) {
            self.abandon(Exit::Unreachable, Profile::LEASE_GRACE, now);
        } else if is_due(self.cut_off_at()) {
            self.handle_leave(Leave::CutOff, now);
        } else if is_due(self.idle_end()) {
            self.handle_leave(Leave::Drain, now);
        }
    }

    pub fn poll_exit(&self) -> Option<Exit> {
        if self.overdue {
            return Some(self.abandoned.unwrap_or(Exit::Unreachable));
        }
        let exit = if self.link.is_settled() { Some(Exit::Left) } else { self.abandoned };
        let for_time = |exit| exit == Exit::Left && self.leaving.is_some_and(Leave::is_for_time);
        exit.filter(|_| self.said_left).map(|exit| if for_time(exit) { Exit::OutOfTime } else { exit })
    }
}
