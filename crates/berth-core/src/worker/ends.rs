//! The end of an attempt.

use std::time::{Duration, Instant};

use super::{Action, Backlog, Batch, Running, Worker};
use crate::health::{Sign, is_worth_a_look};
use crate::protocol::{BRIEF_LINK, Event, Ticket};
use crate::{JobId, Outcome, State, Usage};

/// A sick node fails tasks faster than its server hears of it. So after many failures in a row, no task starts until
/// the server has had its say.
#[derive(Default)]
pub(super) struct Brake {
    /// Of the last few jobs whose last tasks have failed.
    failures: Vec<(JobId, u64)>,
    pub until_report: u64,
}

impl Brake {
    const MOST_JOBS: usize = 16;

    /// Tells whether it is time to wait.
    fn note(&mut self, batch: &Batch, outcome: &Outcome) -> bool {
        let (job, Some(sign)) = (batch.loan.step.job, Sign::of(outcome, &batch.step.plan)) else {
            return false;
        };
        let known = self.failures.iter().position(|(other, _)| *other == job);
        let count = known.map_or(0, |position| self.failures.remove(position).1) + 1;
        if sign == Sign::Failure {
            self.failures.truncate(Self::MOST_JOBS - 1);
            self.failures.insert(0, (job, count));
        }
        sign == Sign::Failure && is_worth_a_look(count)
    }
}

impl<B: Backlog> Worker<B> {
    /// The last process of a launch is gone, or it never started.
    pub fn handle_end(&mut self, ticket: Ticket, outcome: Outcome, usage: Usage, now: Instant) {
        let outcome = self.in_view_of_warning(ticket, outcome, now);
        let Some((outcome, usage)) = self.end_stage(ticket, outcome, usage, now) else { return };
        let running = self.running.get_mut(&ticket).expect("it had a stage");
        if running.batch.step.program.scratch.is_none() {
            return self.conclude(ticket, outcome, usage, now);
        }
        (running.stages, running.uncleared) = (None, Some(Box::new((outcome, usage))));
        let id = running.batch.invocation(ticket.index, &Default::default()).id;
        self.actions.push_back(Action::Clear(ticket, id));
    }

    /// Its scratch folder is gone, so the next task has the room.
    pub fn handle_cleared(&mut self, ticket: Ticket, now: Instant) {
        if let Some(end) = self.running.get_mut(&ticket).and_then(|running| running.uncleared.take()) {
            self.conclude(ticket, end.0, end.1, now);
        }
    }

    fn conclude(&mut self, ticket: Ticket, outcome: Outcome, usage: Usage, now: Instant) {
        let running = self.running.remove(&ticket).expect("it has not ended before");
        let usage = self.note_memory_ended(&running, &outcome, usage, now);
        let Running { batch, grant, answer, .. } = running;
        self.warnings.remove(&ticket);
        self.clock.finish(ticket, Duration::from_micros(usage.cpu_us));
        self.has_finished_any = true;
        self.ceiling.note_end(ticket, now);
        self.actions
            .retain(|action| !matches!(action, Action::End { ticket: other, .. } if *other == ticket));
        let may_get_more = outcome == Outcome::OutOfMemory && batch.step.plan.learns_memory();
        let (state, _) = batch.loan.tries.after(&outcome, usage, &batch.step.plan, may_get_more);
        self.queue.finish(&batch, grant, state == State::Failed);
        let may_follow = state == State::Succeeded && Duration::from_micros(usage.wall_us) < BRIEF_LINK;
        let is_suspect = self.brake.note(&batch, &outcome);
        let event = match answer.filter(|_| outcome.exit_code().is_some()) {
            Some(answer) => Event::Answered(ticket, outcome, usage, answer.into()),
            None => Event::Finished(ticket, outcome, usage),
        };
        self.link.record(event, now);
        if is_suspect && self.link.profile.lease.is_some() {
            self.brake.until_report = self.link.newest_report();
            self.link.hurry();
        }
        // The server may have work that waited for this. And a task that lost a worker before must
        // not be blamed again if the next one to start is what kills workers.
        let others_wait = batch.loan.seat.is_some() || !self.seats.is_empty() || !self.queue.has_unstarted();
        // And the server should know of a task's success by the time that the next link starts.
        if others_wait || batch.loan.tries.requeues > 0 || !self.ahead.is_empty() {
            self.link.hurry();
        }
        self.go_on_after(ticket.loan, may_follow, now);
        self.note_if_idle(now);
    }
}
