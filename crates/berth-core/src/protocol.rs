//! What a server and a worker say to each other.
//!
//! Fields and variants are numbered, and a number is never used for anything else. A receiver skips
//! fields that it does not know, so new ones must be optional.

use std::ops::Range;
use std::time::Duration;

use berth_topo::ids::Inventory;
use berth_topo::{CpuSet, Placement, Resources, affinity};
use minicbor::{Decode, Encode};

use crate::gang::{Go, Lead, Seat};
use crate::job::{Entries, Job, Step};
pub use crate::stream::Stream;
use crate::time::{Allowance, Budget, Guess};
use crate::watch::{Findings, Sample};
use crate::{AttemptId, Bytes, IndexSet, JobId, LoanId, Outcome, StepId, Tries, Usage, WorkerId};

/// Raised when a message or variant is added. The lower of the two sides' versions is spoken.
pub const VERSION: u16 = 5;

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum ToServer {
    /// The first message on every connection.
    #[n(0)]
    Hello(#[n(0)] Box<Hello>),
    /// Reports are numbered from 1 and sent again until they are acknowledged.
    #[n(1)]
    Report(#[n(0)] u64, #[n(1)] Vec<Event>),
    #[n(2)]
    Ping(#[n(0)] u64),
    /// The answer to a [`ToWorker::BindingQuery`]. Neither is stored or sent again.
    #[n(3)]
    Bindings(#[n(0)] Box<Bindings>),
    /// The answer to a [`ToWorker::Pause`]. It is not sent again.
    #[n(4)]
    Paused,
    /// With the [`ToWorker::Pace`] that it keeps. It is not sent again either.
    #[n(20)]
    Sample(#[n(0)] Box<Sample>, #[n(1)] Duration),
}

impl ToServer {
    /// The number of an encoded report, read without its events.
    pub fn report_number(frame: &[u8]) -> Option<u64> {
        let mut decoder = minicbor::Decoder::new(frame);
        let variant = decoder.array().and_then(|_| decoder.u32()).ok()?;
        decoder.array().and_then(|_| decoder.u64()).ok().filter(|_| variant == 1)
    }
}

/// A question about the tasks that run at this moment.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct BindingQuery {
    #[n(0)]
    pub serial: u64,
    /// Without these, it is about all.
    #[n(1)]
    pub tasks: Option<(JobId, Range<u64>)>,
}

impl BindingQuery {
    pub fn includes(&self, id: AttemptId) -> bool {
        self.tasks.as_ref().is_none_or(|(job, indexes)| id.job == *job && indexes.contains(&id.index))
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Bindings {
    #[n(0)]
    pub serial: u64,
    #[n(1)]
    pub host: affinity::Host,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Hello {
    #[n(0)]
    pub profile: Profile,
    /// Set once it has been welcomed.
    #[n(1)]
    pub worker: Option<WorkerId>,
    /// Counts its connections, so that a hello that was held up cannot undo a later one.
    #[n(2)]
    pub connection: u64,
    /// Any later loan was lost on the way.
    #[n(3)]
    pub last_loan: LoanId,
    /// The seats that it holds and has not started. The server may have given up their gangs.
    #[n(4)]
    #[cbor(default)]
    pub seats: Vec<LoanId>,
}

/// What never changes about a worker.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Profile {
    /// Random. It names the worker before it has an id.
    #[n(0)]
    pub token: u64,
    #[n(1)]
    pub host: String,
    /// Its two processes: the one that the user started, then the one that starts tasks.
    #[n(2)]
    pub processes: Vec<Process>,
    #[n(3)]
    pub capacity: Resources,
    #[n(4)]
    pub cpus: CpuSet,
    /// How long it goes on without its server. One at the end of a socket pair has none.
    #[n(5)]
    pub lease: Option<Duration>,
    /// The same for all workers of one allocation, such as `slurm 4711`.
    #[n(6)]
    pub allocation: Option<String>,
    /// Whether a `berth run` started it, and it ends with that.
    #[n(7)]
    #[cbor(default)]
    pub of_run: bool,
    /// Its node's position and name in a Slurm allocation. The name need not be the host's.
    #[n(8)]
    pub slurm_node: Option<(u32, String)>,
    #[n(9)]
    #[cbor(default)]
    pub inventory: Inventory,
    /// The newest protocol that it speaks. Those of protocol 1 do not say.
    #[n(10)]
    pub protocol: Option<u16>,
    /// The cgroup that it may divide among tasks, if it has one.
    #[n(11)]
    pub cgroup: Option<String>,
}

impl Profile {
    /// From TERM to KILL when a lease has ended. The server waits this long and more.
    pub const LEASE_GRACE: Duration = Duration::from_secs(2);

    /// Several pings fit into any lease, and 10,000 workers cost a server 2,000 pings a second.
    pub fn ping_interval(&self) -> Option<Duration> {
        self.lease.map(|lease| (lease / 10).min(Duration::from_secs(5)))
    }

    /// After this long without a word, either side takes the connection for dead.
    pub fn silence_limit(&self) -> Option<Duration> {
        self.ping_interval().map(|interval| interval * 4)
    }
}

/// Names one process for all time, although pids are used again.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Process {
    /// The boot and the pid namespace in which the pid has its meaning.
    #[n(0)]
    pub space: String,
    #[n(1)]
    pub pid: u32,
    #[n(2)]
    pub start_ticks: u64,
}

/// An attempt, as a worker names it. Once the loan is void, nothing said of it counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct Ticket {
    #[n(0)]
    pub loan: LoanId,
    #[n(1)]
    pub index: u64,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Event {
    /// A loan's tasks start in order.
    #[n(0)]
    Started(#[n(0)] Ticket, #[n(1)] Start),
    #[n(1)]
    Output(#[n(0)] Ticket, #[n(1)] Stream, #[n(2)] Bytes),
    /// Its last process is gone, and all its output has been reported.
    #[n(2)]
    Finished(#[n(0)] Ticket, #[n(1)] Outcome, #[n(2)] Usage),
    /// This task and the rest of its loan have not started, and will not.
    #[n(3)]
    Returned(#[n(0)] Ticket),
    /// It will start no more tasks.
    #[n(4)]
    Leaving(#[n(0)] Leave),
    /// Nothing runs there any more.
    #[n(5)]
    Left,
    /// As `Returned`, because they cannot finish in its time.
    #[n(6)]
    Declined(#[n(0)] Ticket),
    /// Sent whenever it changes.
    #[n(7)]
    Budget(#[n(0)] Budget),
    /// What it has read as its allocation's timekeeper.
    #[n(8)]
    Allowance(#[n(0)] Allowance),
    /// It holds a place for each of its ranks, and is ready for them. Last are its addresses.
    #[n(9)]
    Seated(#[n(0)] Ticket, #[n(1)] Vec<Placement>, #[n(2)] Option<Lead>, #[n(3)] Option<Vec<String>>),
    /// The masks with which the task's processes on this node have started, to be shown so wide.
    #[n(10)]
    Bound(#[n(0)] Ticket, #[n(1)] Box<affinity::Host>, #[n(2)] u16),
    /// From the leader of a gang that has gone first: the task's output files are emptied.
    #[n(11)]
    Opened(#[n(0)] Ticket),
    /// The task is ending, and its ranks on this node have. Their launcher does not know yet.
    #[n(12)]
    RanksGone(#[n(0)] Ticket),
    /// What the task has written to `BERTH_RESULT` on this node. Its end follows.
    #[n(13)]
    Result(#[n(0)] Ticket, #[n(1)] Bytes),
    /// Its ranks have succeeded, and its next stage waits for those of the other members.
    #[n(14)]
    AwaitsOthers(#[n(0)] Ticket),
    /// As `Finished`, for a call that has got its answer.
    #[n(15)]
    Answered(#[n(0)] Ticket, #[n(1)] Outcome, #[n(2)] Usage, #[n(3)] Bytes),
    #[n(20)]
    Findings(#[n(0)] Findings),
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Start {
    /// Which of the step's requests it got.
    #[n(0)]
    pub request: u8,
    #[n(1)]
    pub unix_ms: u64,
    #[n(2)]
    pub placement: Placement,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum ToWorker {
    #[n(0)]
    Welcome(#[n(0)] WorkerId),
    /// The server has given this worker up. Its tasks may be running elsewhere.
    #[n(1)]
    Dismissed,
    #[n(2)]
    Lend(#[n(0)] Box<Lend>),
    /// Give back this task and the rest of its loan, as far as they have not started.
    #[n(3)]
    Recall(#[n(0)] Ticket),
    /// End these loans' running tasks and give back the others. They come in one message, or the
    /// cores freed from one would go to the next.
    #[n(4)]
    Cancel(#[n(0)] Vec<LoanId>),
    /// The reports up to this one are on disk.
    #[n(5)]
    Ack(#[n(0)] u64),
    /// The server had no room for some reports; send all that are not acknowledged again.
    #[n(6)]
    Resend,
    #[n(7)]
    Pong(#[n(0)] u64),
    #[n(8)]
    Leave(#[n(0)] Leave),
    /// Until the next welcome, ask the batch system on behalf of your allocation.
    #[n(9)]
    KeepTime,
    /// What the allocation's timekeeper has read.
    #[n(10)]
    Allowance(#[n(0)] Allowance),
    #[n(11)]
    Guess(#[n(0)] LoanId, #[n(1)] Guess),
    /// A new [`Seat::backfill_until_ms`].
    #[n(12)]
    Backfill(#[n(0)] LoanId, #[n(1)] Option<u64>),
    #[n(13)]
    Go(#[n(0)] LoanId, #[n(1)] Box<Go>),
    #[n(14)]
    BindingQuery(#[n(0)] BindingQuery),
    /// Every member has said [`Event::RanksGone`], or has ended.
    #[n(15)]
    AllRanksGone(#[n(0)] LoanId),
    /// End these tasks of a loan as cancelled, if they run.
    #[n(16)]
    CancelTasks(#[n(0)] LoanId, #[n(1)] IndexSet),
    /// The answer to [`Event::AwaitsOthers`]: they have succeeded.
    #[n(17)]
    Then(#[n(0)] LoanId),
    /// Whether all tasks are to be stopped, as by Ctrl-Z. The lease does not run meanwhile.
    #[n(18)]
    Pause(#[n(0)] bool),
    /// End this task as cut off, if it runs: it was a gamble, and cannot finish any more.
    #[n(19)]
    CutOff(#[n(0)] Ticket),
    /// Let this much time pass between samples.
    #[n(20)]
    Pace(#[n(0)] Duration),
    #[n(21)]
    SampleNow,
    /// It holds until the task that it is about starts.
    #[n(22)]
    Window(#[n(0)] Box<Window>),
    /// The interpreters that have last served this job can end. It is not sent again.
    #[n(23)]
    JobOver(#[n(0)] JobId),
}

/// What may go past the wide task for which a worker keeps room.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Window {
    /// Any task that is expected to end by then.
    #[n(0)]
    pub until_ms: u64,
    /// And others, as long as they take no more than this together.
    #[n(1)]
    pub spare: Resources,
}

/// From gentle to harsh. A harsher one overrides a gentler one, never the reverse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum Leave {
    /// Let running tasks finish.
    #[n(0)]
    Drain,
    /// As `Drain`, because nothing fits into its time any more.
    #[n(3)]
    Exhausted,
    /// TERM, then KILL after each task's grace.
    #[n(1)]
    Stop,
    /// As `Stop` with little grace, because the allocation is ending.
    #[n(4)]
    CutOff,
    #[n(2)]
    Kill,
}

impl Leave {
    pub fn is_for_time(self) -> bool {
        matches!(self, Self::Exhausted | Self::CutOff)
    }
}

/// A loan with what it takes to run it.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Lend {
    #[n(0)]
    pub loan: Loan,
    /// Left out when it is the job of the last loan on this connection: an environment is large.
    #[n(1)]
    pub job: Option<Job>,
    #[n(2)]
    pub step: Step,
    #[n(3)]
    pub entries: Option<Entries>,
}

/// Consecutive tasks of one step, which only this worker may start until it gives them back.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Loan {
    #[n(0)]
    pub id: LoanId,
    #[n(1)]
    pub step: StepId,
    #[n(2)]
    pub indexes: Range<u64>,
    #[n(3)]
    pub tries: Tries,
    /// This worker's part of a `--max-running`.
    #[n(4)]
    pub quota: Option<(Throttle, u64)>,
    /// How many more tasks of the job may fail. Knowing it, a worker stops without a round trip.
    #[n(5)]
    pub fails_left: Option<u64>,
    /// Whether it goes before the other loans of its priority.
    #[n(6)]
    pub has_turn: bool,
    #[n(7)]
    pub guess: Option<Guess>,
    /// Set if the loan is a part of one task that has ranks.
    #[n(8)]
    pub seat: Option<Seat>,
    /// Its job's [`crate::job::Standing::revision`]. A later one voids what earlier loans said of failures.
    #[n(9)]
    #[cbor(default)]
    pub revision: u32,
    /// Set where a job's longest tasks go first: how long this one is predicted to take.
    #[n(10)]
    pub predicted: Option<Duration>,
    /// Whether its one task may start only once that of the loan before has succeeded within [`BRIEF_LINK`]. If that
    /// ends otherwise, the worker gives this one back.
    #[n(11)]
    #[cbor(default)]
    pub is_ahead: bool,
}

/// Beside a longer task a round trip does not matter, so the next waits until its success is on disk.
pub const BRIEF_LINK: Duration = Duration::from_secs(1);

/// The tasks that one `--max-running` applies to: those of a job, or of one of its steps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Throttle {
    #[n(0)]
    pub job: JobId,
    #[n(1)]
    pub step: Option<u32>,
}
