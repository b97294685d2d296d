//! Warning a task that its end is near, and what its outcome means after that.

use std::time::{Duration, Instant};

use super::{Action, Backlog, Batch, Worker};
use crate::Outcome;
use crate::job::Stage;
use crate::protocol::{Leave, Ticket};
use crate::time::{Outlook, Timing};

/// The exit code of a child instance that has tasks left for lack of time.
pub const NEST_OUT_OF_TIME: u8 = 4;

/// Bounds of a [`last_stretch`]. Tasks are told their time in whole seconds, and GROMACS stops at 99 % of two days.
const LAST_STRETCH: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(30 * 60)];
/// Another node of a task may have sent its warning this much sooner.
const SKEW: Duration = Duration::from_secs(1);

/// The ends of a task that has `--warn` or `--resumable`.
pub(super) struct Warning {
    /// The signal, and how long before the end it is due.
    unsent: Option<(i32, Duration)>,
    pub time_limit: Option<Instant>,
    /// When the first of its other nodes stops.
    others_stop: Option<Instant>,
    /// The allocation's end as the task was told it, which holds for the task even if that is put off.
    told_stop: Option<Instant>,
}

/// How a running task stands to its deadline.
pub(super) struct Ending {
    warned_of: Option<End>,
    /// Whether its deadline is that of an allocation, and not its own time limit.
    ends_with_allocation: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum End {
    TimeLimit,
    Allocation,
}

/// The end of a span in which a program that watches the clock stops by itself, with no warning from us.
fn last_stretch(span: Duration) -> Duration {
    (span / 20).clamp(LAST_STRETCH[0], LAST_STRETCH[1]).min(span / 2)
}

impl<B: Backlog> Worker<B> {
    /// For a task that starts. `others_left` is the time until the first of its other nodes stops.
    pub(super) fn watch_end(
        &mut self,
        ticket: Ticket,
        timing: Timing,
        outlook: Outlook,
        others_left: Option<Duration>,
        now: Instant,
    ) -> Ending {
        if timing.checkpoints() {
            let [time_limit, others_stop] = [timing.limit, others_left].map(|left| now.checked_add(left?));
            let told_stop = self.clock.stop_at();
            self.warnings
                .insert(ticket, Warning { unsent: timing.warning, time_limit, others_stop, told_stop });
        }
        let ends_with_allocation = outlook.deadline.is_some_and(|(_, left)| {
            timing.limit.is_none_or(|limit| left + Duration::from_millis(1) < limit)
        });
        Ending { warned_of: None, ends_with_allocation }
    }

    /// When a warning that has not been sent is due.
    fn due(&self, warning: &Warning) -> Option<(Instant, End)> {
        let (_, ahead) = warning.unsent?;
        let ends = [
            (warning.time_limit.filter(|_| self.pause.is_none()), End::TimeLimit),
            (self.clock.stop_at(), End::Allocation),
            (warning.others_stop, End::Allocation),
        ];
        let (when, end) = ends.into_iter().filter_map(|(when, end)| Some((when?, end))).min()?;
        Some((when.checked_sub(ahead).unwrap_or(self.clock.epoch.instant), end))
    }

    /// The warning that is due first: when, for whom, and of what.
    pub(super) fn next_warning(&self) -> Option<(Instant, Ticket, End)> {
        let all = self.warnings.iter();
        all.filter_map(|(ticket, warning)| self.due(warning).map(|(when, end)| (when, *ticket, end))).min()
    }

    pub(super) fn warn(&mut self, now: Instant) -> Option<Action> {
        let (_, ticket, end) = self.next_warning().filter(|(due, ..)| *due <= now)?;
        self.running.get_mut(&ticket)?.ending.warned_of = Some(end);
        Some(Action::Warn { ticket, signal: self.warnings.get_mut(&ticket)?.unsent.take()?.0 })
    }

    /// Of the allocation, and not of the task's part in it: a task that keeps five minutes for its
    /// checkpoint and starts with four stops at once.
    fn is_in_last_stretch(&self, stop: Option<Instant>, now: Instant) -> bool {
        stop.is_some_and(|stop| {
            stop.max(now) - stop.min(now)
                <= last_stretch(stop.saturating_duration_since(self.clock.epoch.instant))
        })
    }

    /// Whether the task would only be continued once more.
    pub(super) fn is_too_late_to_continue(&self, Batch { loan, step, .. }: &Batch, now: Instant) -> bool {
        step.plan.timing.is_resumable
            && loan.tries.continues > 0
            && self.is_in_last_stretch(self.clock.stop_at(), now)
    }

    /// The end that a resumable task may have seen coming without a warning from this worker.
    fn foreseen_end(&self, ticket: Ticket, batch: &Batch, now: Instant) -> Option<End> {
        let (warning, timing) = (self.warnings.get(&ticket)?, batch.step.plan.timing);
        let stops = [self.clock.stop_at(), warning.told_stop, warning.others_stop];
        // The batch system's signal, or Ctrl-C, may have reached the task before it reached us.
        if self.leaving >= Some(Leave::Stop) {
            Some(End::Allocation)
        } else if self.stage_of(ticket) >= Some(Stage::Then) {
            None
        } else if stops.into_iter().any(|stop| self.is_in_last_stretch(stop, now)) {
            Some(End::Allocation)
        } else if warning
            .time_limit
            .zip(timing.limit)
            .is_some_and(|(end, span)| end <= now + last_stretch(span))
        {
            Some(End::TimeLimit)
        } else {
            let is_elsewhere = |(when, end): &(Instant, End)| {
                *end == End::Allocation && batch.loan.seat.is_some() && *when <= now + SKEW
            };
            self.due(warning).filter(is_elsewhere).map(|(_, end)| end)
        }
    }

    /// What the outcome of one of an attempt's stages counts as.
    ///
    /// The member of a gang says `Continued` only if its ranks have stopped in good order, so that the
    /// others may finish their checkpoint. What its other outcomes mean is for the server to say.
    pub(super) fn in_view_of_warning(&self, ticket: Ticket, outcome: Outcome, now: Instant) -> Outcome {
        let Some(running) = self.running.get(&ticket) else { return outcome };
        let (Ending { warned_of, ends_with_allocation }, batch) = (&running.ending, &running.batch);
        let (plan, is_resumable) = (&batch.step.plan, batch.step.plan.timing.is_resumable);
        let end = match is_resumable {
            true => warned_of.or_else(|| self.foreseen_end(ticket, batch, now)),
            false => warned_of.filter(|end| *end == End::Allocation),
        };
        let nest_lacked_time = *ends_with_allocation
            && batch.step.program.nests
            && outcome == Outcome::Exited(NEST_OUT_OF_TIME.into());
        let outcome = match (&outcome, end) {
            _ if plan.is_continue_code(&outcome) => outcome,
            _ if nest_lacked_time => Outcome::CutOff,
            (Outcome::Exited(0), Some(_)) if is_resumable => Outcome::Continued,
            (Outcome::Exited(1..) | Outcome::Signalled(_), Some(End::Allocation)) => Outcome::CutOff,
            (Outcome::Exited(1..) | Outcome::Signalled(_), Some(End::TimeLimit)) => Outcome::TimedOut,
            _ => outcome,
        };
        if batch.loan.seat.is_some() { outcome } else { plan.continued_or(outcome) }
    }
}
