//! A worker's parts of tasks that have ranks, from their loan until their gang goes.

use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_topo::{Demand, Grant, Placement, Resources};

use super::clock::Verdict;
use super::queue::Reserved;
use super::{Action, Backlog, Batch, Ranks, Worker};
use crate::gang::{Go, Readiness, Seat};
use crate::protocol::{Event, Ticket};
use crate::time::TimeNeed;
use crate::{LoanId, Outcome, Usage};

/// Enough for several launchers to say what they are, from a busy file system. All members hold their
/// cores meanwhile.
const SEATING_TIME: Duration = Duration::from_secs(120);

pub(super) struct HeldSeat {
    batch: Arc<Batch>,
    seat: Seat,
    demand: Demand,
    /// Of all its ranks here.
    need: Resources,
    /// With the CPU time to reserve.
    taken: Option<(Grant, Vec<Placement>, Duration)>,
    /// While the driver gets ready for it.
    overdue_at: Option<Instant>,
}

impl HeldSeat {
    pub fn ticket(&self) -> Ticket {
        self.batch.first_ticket()
    }

    /// What it will take of the worker's ceiling.
    fn load(&self) -> usize {
        1 + self.seat.ranks as usize
    }

    fn time_need(&self) -> TimeNeed {
        let Batch { loan, step, .. } = &*self.batch;
        let all = step.plan.shape.map_or(1, |shape| shape.ranks);
        let timing = step.plan.timing.of_ranks(self.seat.ranks, all);
        // The server has judged by the guess, for all members alike.
        TimeNeed { timing, cores: self.need.cores, at_least: loan.tries.at_least(), guess: None }
    }
}

impl<B: Backlog> Worker<B> {
    pub(super) fn borrow_seat(&mut self, batch: Arc<Batch>, seat: Seat, now: Instant) {
        let request = batch.step.plan.requests.get(usize::from(seat.request));
        match request.and_then(|request| self.queue.pool.demand_for_ranks(request, seat.ranks)) {
            Some(demand) => {
                let need = demand.need.scaled(seat.ranks);
                self.seats.push(HeldSeat { batch, seat, demand, need, taken: None, overdue_at: None });
            }
            None => {
                let why =
                    format!("{} of its ranks cannot be laid out on {}", seat.ranks, self.link.profile.host);
                self.report(
                    Event::Finished(batch.first_ticket(), Outcome::CouldNotStart(why), Usage::default()),
                    now,
                );
            }
        }
    }

    pub(super) fn set_backfill(&mut self, loan: LoanId, until_ms: Option<u64>) {
        let seats = self.seats.iter_mut().filter(|held| held.batch.loan.id == loan);
        seats.for_each(|held| held.seat.backfill_until_ms = until_ms);
    }

    /// Seats go before all other tasks, and are taken in the order of their loans. That order is the
    /// same on all workers, so no two gangs can each hold what the other waits for.
    pub(super) fn take_seat(&mut self, now: Instant) -> Option<Action> {
        // Only earlier seats count against the ceiling, or that order would be broken.
        let (mut is_first, mut load) = (true, self.running.len());
        for position in 0..self.seats.len() {
            let held = &mut self.seats[position];
            if held.taken.is_some() {
                load += held.load();
                continue;
            }
            let has_turn = std::mem::take(&mut is_first) || held.seat.is_backfill;
            if !has_turn || held.seat.backfill_until_ms.is_some() {
                continue;
            }
            match self.clock.judge(&held.time_need(), now) {
                Verdict::Fits(_) if !self.ceiling.admits(load, held.load()) => {
                    if self.queue.pool.free().lacks(&held.need).is_none()
                        && let Some(complaint) = self.ceiling.complaint()
                    {
                        return Some(complaint);
                    }
                }
                Verdict::Fits(cpu) => {
                    if let Some((grant, ranks)) = self.queue.pool.place_ranks(&held.demand, held.seat.ranks) {
                        (held.taken, held.overdue_at) = (Some((grant, ranks, cpu)), Some(now + SEATING_TIME));
                        return Some(Action::Seat(held.batch.clone()));
                    }
                }
                Verdict::Later => {}
                Verdict::Never => {
                    let loan = held.batch.loan.id;
                    self.drop_seat(loan, Event::Declined, now);
                    return self.take_seat(now);
                }
            }
        }
        None
    }

    /// Those that wait count too, or other tasks would keep the ceiling reached for ever.
    pub(super) fn load_of_seats(&self) -> usize {
        self.seats.iter().filter(|held| held.seat.backfill_until_ms.is_none()).map(HeldSeat::load).sum()
    }

    /// What waiting seats keep from other tasks.
    pub(super) fn reserved(&self, now: Instant) -> Option<Reserved> {
        let waiting = || self.seats.iter().filter(|held| held.taken.is_none());
        let until_ms = waiting().map(|held| held.seat.backfill_until_ms.unwrap_or(0)).min()?;
        let (free, mut left) = (self.queue.pool.free(), self.queue.pool.free().clone());
        for held in waiting() {
            // Enough in sum but in the wrong places: only draining the machine is sure to help.
            let is_misplaced = held.seat.backfill_until_ms.is_none() && free.lacks(&held.need).is_none();
            left.subtract(&held.need, if is_misplaced { u64::MAX } else { 1 });
        }
        let window = Duration::from_millis(until_ms.saturating_sub(self.clock.epoch.unix_ms(now)));
        Some(Reserved { left, window })
    }

    /// Answers [`Action::Seat`], and tells whether the seat is still wanted.
    pub fn handle_seated(&mut self, ticket: Ticket, ready: Result<Readiness, String>, now: Instant) -> bool {
        let Some(held) = self.seats.iter_mut().find(|held| held.ticket() == ticket) else { return false };
        let Some((_, ranks, _)) = held.overdue_at.take().and(held.taken.as_ref()) else { return false };
        match ready
            .map(|Readiness { lead, addresses }| Event::Seated(ticket, ranks.clone(), lead, Some(addresses)))
        {
            Ok(seated) => self.report(seated, now),
            Err(why) => {
                let failure = |ticket| Event::Finished(ticket, Outcome::CouldNotStart(why), Usage::default());
                self.drop_seat(ticket.loan, failure, now);
            }
        }
        true
    }

    pub(super) fn next_overdue_seat(&self) -> Option<(Instant, Ticket)> {
        self.seats.iter().filter_map(|held| Some((held.overdue_at?, held.ticket()))).min()
    }

    pub(super) fn give_up_overdue_seats(&mut self, now: Instant) {
        while let Some((_, ticket)) = self.next_overdue_seat().filter(|(when, _)| *when <= now) {
            let host = &self.link.profile.host;
            let why = format!(
                "{host} was not ready for its ranks within {} s; does a file system or its --setup hang there?",
                SEATING_TIME.as_secs()
            );
            self.handle_seated(ticket, Err(why), now);
        }
    }

    fn remove_seat(&mut self, loan: LoanId) -> Option<HeldSeat> {
        Some(self.seats.remove(self.seats.iter().position(|held| held.batch.loan.id == loan)?))
    }

    pub(super) fn drop_seat(&mut self, loan: LoanId, word: impl FnOnce(Ticket) -> Event, now: Instant) {
        let Some(held) = self.remove_seat(loan) else { return };
        let ticket = held.ticket();
        if let Some((grant, ..)) = held.taken {
            self.queue.pool.release(grant);
            self.actions.push_back(Action::Unseat(ticket));
        }
        self.idle_since = now;
        self.report(word(ticket), now);
    }

    /// A second `Go`, after a new connection, finds no seat.
    pub(super) fn go(&mut self, loan: LoanId, Go { layout, stop_ms, parent }: Go, now: Instant) {
        self.handle_timeout(now);
        let Some(HeldSeat { batch, seat, taken: Some((grant, placements, cpu)), .. }) =
            self.remove_seat(loan)
        else {
            return;
        };
        self.ceiling.note_ranks(batch.first_ticket(), seat.ranks);
        let mut launch = self.begin(batch.first_ticket(), batch, grant, cpu, stop_ms, now);
        // A child instance has all that its ranks hold on a node as one.
        let placements =
            if launch.batch.step.program.nests { vec![launch.placement.clone()] } else { placements };
        launch.ranks = Some(Box::new(Ranks { seat, placements, layout, parent }));
        let (ticket, launch) = (launch.ticket, self.first_stage(launch));
        self.actions.push_back(Action::Launch(launch));
        self.actions.extend(self.pause.is_some().then_some(Action::Pause(ticket, true)));
    }
}
