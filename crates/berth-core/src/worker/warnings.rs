//! Warning a task that its end is near, and what its outcome means after that.

use std::time::{Duration, Instant};

use super::{Action, Backlog, Worker};
use crate::Outcome;
use crate::protocol::Ticket;
use crate::time::{Outlook, Timing};

/// The exit code of a child instance that has tasks left for lack of time.
pub const NEST_OUT_OF_TIME: u8 = 4;

/// A `--warn` that has not been sent.
pub(super) struct Warning {
    signal: i32,
    ahead: Duration,
    pub time_limit: Option<Instant>,
    /// When the first of its other nodes stops.
    others_stop: Option<Instant>,
}

/// How a running task stands to its deadline.
pub(super) struct Ending {
    /// Whether it has been told that the allocation is ending.
    warned_of_end: bool,
    /// Whether its deadline is that of an allocation, and not its own time limit.
    ends_with_allocation: bool,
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
        if let Some((signal, ahead)) = timing.warning {
            let [time_limit, others_stop] = [timing.limit, others_left].map(|left| now.checked_add(left?));
            self.warnings.insert(ticket, Warning { signal, ahead, time_limit, others_stop });
        }
        let ends_with_allocation = outlook.deadline.is_some_and(|(_, left)| {
            timing.limit.is_none_or(|limit| left + Duration::from_millis(1) < limit)
        });
        Ending { warned_of_end: false, ends_with_allocation }
    }

    /// The warning that is due first: when, for whom, and whether of the allocation's end.
    pub(super) fn next_warning(&self) -> Option<(Instant, Ticket, bool)> {
        let due = self.warnings.iter().filter_map(|(ticket, warning)| {
            let ends = [
                (warning.time_limit.filter(|_| self.pause.is_none()), false),
                (self.clock.stop_at(), true),
                (warning.others_stop, true),
            ];
            let (end, of_allocation) =
                ends.into_iter().filter_map(|(end, which)| Some((end?, which))).min()?;
            Some((end.checked_sub(warning.ahead).unwrap_or(self.clock.epoch.instant), *ticket, of_allocation))
        });
        due.min()
    }

    pub(super) fn warn(&mut self, now: Instant) -> Option<Action> {
        let (_, ticket, of_allocation) = self.next_warning().filter(|(due, ..)| *due <= now)?;
        self.running.get_mut(&ticket)?.ending.warned_of_end = of_allocation;
        Some(Action::Warn { ticket, signal: self.warnings.remove(&ticket)?.signal })
    }

    /// What the outcome of one of an attempt's stages counts as.
    pub(super) fn in_view_of_warning(&self, ticket: Ticket, outcome: Outcome) -> Outcome {
        let Some(running) = self.running.get(&ticket) else { return outcome };
        let Ending { warned_of_end, ends_with_allocation } = running.ending;
        let lacked_time = ends_with_allocation
            && running.batch.step.program.nests
            && outcome == Outcome::Exited(NEST_OUT_OF_TIME.into());
        let has_failed = matches!(outcome, Outcome::Exited(1..) | Outcome::Signalled(_));
        if lacked_time || (warned_of_end && has_failed) { Outcome::CutOff } else { outcome }
    }
}
