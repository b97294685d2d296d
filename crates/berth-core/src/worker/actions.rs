//! What a worker's driver is told to do.

use std::sync::Arc;
use std::time::Duration;

use berth_topo::{Amount, Placement};

use crate::gang::{Layout, Seat};
use crate::job::{Entries, Invocation, Job, Stage, Step};
use crate::protocol::{Loan, Throttle, Ticket};
use crate::time::Outlook;
use crate::{AttemptId, Outcome};

/// A loan with everything that its tasks share.
#[derive(Debug)]
pub struct Batch {
    pub loan: Loan,
    pub job: Arc<Job>,
    pub step: Step,
    pub(super) entries: Option<Entries>,
}

impl Batch {
    pub fn first_ticket(&self) -> Ticket {
        Ticket { loan: self.loan.id, index: self.loan.indexes.start }
    }

    pub fn invocation<'a>(&'a self, index: u64, placement: &'a Placement) -> Invocation<'a> {
        let Self { loan, job, step, entries } = self;
        let id = AttemptId { job: loan.step.job, index, attempt: loan.tries.attempt() };
        Invocation {
            id,
            job,
            step,
            entry: entries
                .as_ref()
                .filter(|_| step.plan.calls.is_none())
                .and_then(|entries| entries.get(index)),
            placement,
            continues: loan.tries.continues,
        }
    }

    /// Whether its tasks have `--mem auto`, and nothing is known of their memory yet.
    pub(super) fn is_unsized(&self) -> bool {
        self.step.plan.learns_memory() && self.loan.tries.memory_bytes == 0
    }

    pub(super) fn throttle(&self) -> Option<Throttle> {
        self.loan.quota.map(|(throttle, _)| throttle)
    }
}

#[derive(Debug)]
pub struct Launch {
    pub ticket: Ticket,
    pub batch: Arc<Batch>,
    /// All that the task holds on this node.
    pub placement: Placement,
    pub outlook: Outlook,
    /// Only in the stage of its command.
    pub ranks: Option<Box<Ranks>>,
    pub stage: Stage,
    /// What the stages before have left of its time limit.
    pub time_limit: Option<Duration>,
    pub room: Room,
}

/// What a launch leaves for idle interpreters, which hold nothing but still take up memory and GPUs.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    /// The part of each of its GPUs that the task has.
    pub own_gpu_share: Amount,
    /// And that no task has.
    pub spare_gpu_share: Amount,
    pub spare_memory_bytes: u64,
}

/// The ranks of a task that are on this node.
#[derive(Debug)]
pub struct Ranks {
    pub seat: Seat,
    pub placements: Vec<Placement>,
    pub layout: Layout,
    /// See [`crate::gang::Go::parent`].
    pub parent: Vec<String>,
}

impl Launch {
    pub fn invocation(&self) -> Invocation<'_> {
        self.batch.invocation(self.ticket.index, &self.placement)
    }

    /// What its interpreter is to be given, if it is a call.
    pub fn call(&self) -> Option<&[u8]> {
        let Batch { step, entries, .. } = &*self.batch;
        step.plan
            .calls
            .map(|_| entries.as_ref().and_then(|entries| entries.get(self.ticket.index)).unwrap_or_default())
    }

    pub fn is_on_first_node(&self) -> bool {
        self.batch.loan.seat.is_none_or(|seat| seat.leads())
    }

    /// Whether nothing of the user's has run before it in this attempt, on any node.
    pub fn is_first(&self) -> bool {
        self.is_on_first_node()
            && self.stage == self.batch.step.program.before.as_ref().map_or(Stage::Command, |_| Stage::Before)
    }

    /// Whether nothing of the attempt comes after it on this node, even if it succeeds.
    pub fn is_last(&self) -> bool {
        self.batch.step.program.stages(self.is_on_first_node()).last() == Some(self.stage)
    }
}

#[derive(Debug)]
#[expect(clippy::large_enum_variant, reason = "nearly all are launches")]
pub enum Action {
    /// Start it, and answer with [`Worker::handle_end`] whatever happens.
    Launch(Launch),
    /// Send TERM, then KILL after `grace`, and report `outcome`. It may come again with less grace.
    End { ticket: Ticket, outcome: Outcome, grace: Duration },
    /// Send this signal, by which the task has asked to be told that its end is near.
    Warn { ticket: Ticket, signal: i32 },
    /// Stop its processes, or let them go on.
    Pause(Ticket, bool),
    /// For its supervisor: no node has a rank of it any more.
    AllRanksGone(Ticket),
    /// Tell the user that only so many tasks run at once for lack of this.
    TellOfShortage(Shortage, usize),
    /// Ask the batch system, and answer with [`Worker::handle_allowance`].
    ReadAllowance,
    /// Answer with [`Worker::handle_power`].
    MeasurePower,
    /// Get ready for this node's ranks of a task, and answer with [`Worker::handle_seated`].
    Seat(Arc<Batch>),
    /// They will not come after all.
    Unseat(Ticket),
    /// Remove the attempt's scratch folder, and answer with [`Worker::handle_cleared`].
    Clear(Ticket, AttemptId),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Shortage {
    Descriptors,
    Processes,
    Memory,
}
