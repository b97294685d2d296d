//! What must not be forgotten of a queue and its allocations. Times are Unix milliseconds.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use berth_topo::Resources;
use minicbor::{Decode, Encode};

use super::Spec;
use crate::time::{Power, between};

/// Counts from 1 and is never used twice in a state folder.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct QueueId(#[n(0)] pub u64);

impl fmt::Display for QueueId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct AllocationId {
    pub queue: QueueId,
    /// Counts from 1 in each queue.
    pub number: u64,
}

impl fmt::Display for AllocationId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.queue, self.number)
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Queue {
    #[n(0)]
    pub id: QueueId,
    #[n(1)]
    pub spec: Spec,
    #[n(2)]
    pub mode: Mode,
    #[n(3)]
    pub activity: Activity,
    /// By number: all that have not ended, and the last that have.
    #[n(4)]
    pub allocations: BTreeMap<u64, Allocation>,
    #[n(5)]
    pub last_number: u64,
    #[n(6)]
    pub learned: Learned,
    /// The node time of the allocations that have ended.
    #[n(7)]
    pub spent: Duration,
    /// Until a task runs in one of its allocations.
    #[n(8)]
    pub failure: Option<Failure>,
    /// Why the last question to the batch system got no answer.
    #[n(9)]
    pub status_error: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Mode {
    #[n(0)]
    Active,
    #[n(1)]
    Paused,
    /// Its allocations are still seen to their end.
    #[n(2)]
    Removed,
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Learned {
    /// That of the first worker of the latest allocation.
    #[n(0)]
    pub capacity: Option<Resources>,
    #[n(1)]
    pub power: Option<Power>,
    /// The least of an allocation's lifetime that has gone by before its first worker joined.
    #[n(2)]
    pub startup: Option<Duration>,
    /// How long the latest allocation waited for its nodes.
    #[n(3)]
    pub wait: Duration,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Failure {
    #[n(0)]
    pub in_a_row: u32,
    #[n(1)]
    pub retry_ms: u64,
    /// Of the allocation that failed last.
    #[n(2)]
    pub number: u64,
    /// Completes "The allocation …".
    #[n(3)]
    pub what: String,
}

/// That a queue is asking for nodes, or why it is not.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Activity {
    #[n(0)]
    Asking,
    #[n(1)]
    NoWork,
    /// The workers and allocations that there are will take all that fits, or may run at once.
    #[n(2)]
    Covered,
    /// No ready task fits; this is why the first does not.
    #[n(3)]
    NothingFits(#[n(0)] Misfit),
    #[n(4)]
    Probing,
    #[n(5)]
    Backlog,
    #[n(6)]
    MaxNodes,
    #[n(7)]
    Budget,
    #[n(8)]
    BackingOff,
    /// After a failure, one allocation has to run a task before there are more.
    #[n(9)]
    OnTrial,
    #[n(10)]
    NoStatus,
    /// It is paused or removed, or the server is stopping.
    #[n(11)]
    Stopped,
}

/// Why a task could not run in a new allocation.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Misfit {
    /// What it asks for and what a node has, in words.
    #[n(0)]
    TooLarge(#[n(0)] String, #[n(1)] String),
    /// The time that it needs, and whether that is CPU time and not wall time.
    #[n(1)]
    TooLong(#[n(0)] Duration, #[n(1)] bool),
    /// The nodes that it needs.
    #[n(2)]
    TooWide(#[n(0)] u32),
    /// It, or tasks like it, had run for so long when an allocation ended.
    #[n(3)]
    CutOff(#[n(0)] Duration),
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Allocation {
    #[n(0)]
    pub nodes: u32,
    /// The queue's, unless that was more than its budget had left.
    #[n(1)]
    pub lifetime: Duration,
    /// The number of the allocation whose place it takes, and before whose end it cannot start.
    #[n(2)]
    pub after: Option<u64>,
    /// The batch system's id. Until that is known, the job is looked for by its name.
    #[n(3)]
    pub job: Option<String>,
    #[n(4)]
    pub submitted_ms: u64,
    /// It is known to have held no nodes before this.
    #[n(5)]
    pub not_before_ms: u64,
    #[n(6)]
    pub started_ms: Option<u64>,
    #[n(7)]
    pub end: Option<End>,
    /// Why Berth wants it ended.
    #[n(8)]
    pub cancel: Option<Cancel>,
    /// Whether submitting it gave a clear refusal.
    #[n(9)]
    pub was_refused: bool,
    /// The batch system's last word on it: why it waits, how it ended, or an error.
    #[n(10)]
    pub note: String,
    /// The most workers that it has had at once.
    #[n(11)]
    pub workers: u32,
    #[n(12)]
    pub ran_tasks: bool,
    /// Whether it was requested before the nodes' shape was known.
    #[n(13)]
    pub is_probe: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct End {
    #[n(0)]
    pub at_ms: u64,
    #[n(1)]
    pub how: Ending,
    /// For how long it held its nodes; where the batch system does not say, the most that it can have.
    #[n(2)]
    pub held: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Ending {
    #[n(0)]
    Completed,
    #[n(1)]
    TimeLimit,
    #[n(2)]
    Preempted,
    #[n(3)]
    Cancelled,
    #[n(4)]
    Failed,
    /// The batch system lost touch with a node, on which tasks may still be running.
    #[n(5)]
    NodeLost,
    /// The batch system no longer knows it.
    #[n(6)]
    Vanished,
    #[n(7)]
    NotSubmitted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Cancel {
    #[n(0)]
    Unneeded,
    /// It has run for too long without a worker.
    #[n(1)]
    NoWorker,
    /// It was put back in line, and would get a whole lifetime a second time.
    #[n(2)]
    Requeued,
}

pub(super) fn later(unix_ms: u64, time: Duration) -> u64 {
    unix_ms.saturating_add(u64::try_from(time.as_millis()).unwrap_or(u64::MAX))
}

impl Allocation {
    pub fn is_pending(&self) -> bool {
        self.end.is_none() && self.started_ms.is_none()
    }

    pub fn is_running(&self) -> bool {
        self.end.is_none() && self.started_ms.is_some()
    }

    /// For how long it has held its nodes so far.
    pub fn held(&self, now_ms: u64) -> Duration {
        let so_far = || between(self.started_ms.unwrap_or(now_ms), now_ms).min(self.lifetime);
        self.end.map_or_else(so_far, |end| end.held)
    }
}

impl Queue {
    pub fn new(id: QueueId, spec: Spec) -> Self {
        Self {
            id,
            spec,
            mode: Mode::Active,
            activity: Activity::NoWork,
            allocations: BTreeMap::new(),
            last_number: 0,
            learned: Learned::default(),
            spent: Duration::ZERO,
            failure: None,
            status_error: None,
        }
    }

    /// The allocations that have not ended, oldest first.
    pub fn open(&self) -> impl Iterator<Item = (AllocationId, &Allocation)> + Clone {
        let open = self.allocations.iter().filter(|(_, allocation)| allocation.end.is_none());
        open.map(|(number, allocation)| (AllocationId { queue: self.id, number: *number }, allocation))
    }

    pub fn job_name(&self, number: u64) -> String {
        format!("berth-{}-{number}-{:08x}", self.id, self.spec.tag)
    }

    /// The most nodes that it could come to hold at once. A successor adds none to its predecessor's.
    pub fn nodes_claimed(&self) -> u32 {
        let is_open = |number| self.allocations.get(&number).is_some_and(|other| other.end.is_none());
        self.open().filter(|(_, one)| !one.after.is_some_and(is_open)).map(|(_, one)| one.nodes).sum()
    }

    /// What the budget has left if every open allocation lasts its whole lifetime.
    pub fn budget_left(&self) -> Option<Duration> {
        let reserved = self.open().map(|(_, one)| one.lifetime.saturating_mul(one.nodes));
        Some(reserved.fold(self.spec.budget?.saturating_sub(self.spent), Duration::saturating_sub))
    }

    /// Node time, with that of running allocations so far.
    pub fn used(&self, now_ms: u64) -> Duration {
        let running = self.open().map(|(_, one)| one.held(now_ms).saturating_mul(one.nodes));
        running.fold(self.spent, Duration::saturating_add)
    }
}
