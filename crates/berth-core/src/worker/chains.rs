//! Loans that wait for the success of the one before them. See [`crate::protocol::Loan::is_ahead`].

use std::sync::Arc;
use std::time::Instant;

use super::{Backlog, Batch, Worker};
use crate::LoanId;
use crate::protocol::{Event, Ticket};

impl<B: Backlog> Worker<B> {
    /// If the loan before has ended or gone back already, only the server knows what follows.
    pub(super) fn borrow_ahead(&mut self, batch: Arc<Batch>, now: Instant) {
        let before = LoanId(batch.loan.id.0.saturating_sub(1));
        let of_that = Ticket { loan: before, index: 0 }..Ticket { loan: batch.loan.id, index: 0 };
        let is_here = self.ahead.contains_key(&before)
            || self.running.range(of_that).next().is_some()
            || self.queue.loans().contains(&before);
        match is_here {
            true => _ = self.ahead.insert(batch.loan.id, batch),
            false => self.report(Event::Returned(batch.first_ticket()), now),
        }
    }

    /// The loan's task has ended or gone back, and that has been reported.
    pub(super) fn go_on_after(&mut self, loan: LoanId, may_follow: bool, now: Instant) {
        let next = LoanId(loan.0 + 1);
        match may_follow {
            true => self.ahead.remove(&next).into_iter().for_each(|batch| self.queue.add(batch)),
            false => self.give_back_chain(next, now),
        }
    }

    /// This loan, if it waits, and those that wait behind it.
    pub(super) fn give_back_chain(&mut self, first: LoanId, now: Instant) {
        for loan in first.0.. {
            let Some(batch) = self.ahead.remove(&LoanId(loan)) else { return };
            self.report(Event::Returned(batch.first_ticket()), now);
        }
    }
}
