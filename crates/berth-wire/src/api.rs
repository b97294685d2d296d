//! What clients ask and what the server answers. The numbering rules of
//! [`berth_core::protocol`] hold here too.
//!
//! Every answer has a bounded size. A long list comes in pages, each with the cursor of the next.

use std::ops::Range;

use berth_core::gang::Layout;
use berth_core::job::{Entries, Job, Step};
use berth_core::protocol::{Leave, Stream};
use berth_core::server::{Obstacle, WorkerEnd, WorkerRecord};
use berth_core::watch::{Finding, Focus, Point, Sample, Totals};
use berth_core::{Bytes, Counts, JobId, Outcome, State, Usage, WorkerId};
use berth_topo::{CpuSet, GpuToken, affinity};
use minicbor::{Decode, Encode};

use crate::{events, ledger};

/// The first frame of a connection.
#[derive(Clone, Copy, Debug, Encode, Decode)]
#[cbor(index_only)]
pub enum Role {
    #[n(0)]
    Client,
    #[n(1)]
    Worker,
}

#[derive(Debug, Encode, Decode)]
pub enum Request {
    #[n(0)]
    Status,
    /// With whether the workers are to stop too.
    #[n(1)]
    Stop(#[n(0)] bool),
    /// A part of the job that the next `Submit` on this connection completes.
    #[n(2)]
    Stage(#[n(0)] Vec<Step>, #[n(1)] Vec<Entries>),
    #[n(3)]
    Submit(#[n(0)] Job, #[n(1)] Vec<Step>),
    #[n(4)]
    Cancel(#[n(0)] Vec<JobId>),
    #[n(5)]
    Retry(#[n(0)] JobId),
    #[n(6)]
    Forget(#[n(0)] Vec<JobId>),
    /// Of protocol 1, which has no events. Gives the job's summary as soon as it has finished, or after
    /// so many milliseconds.
    #[n(7)]
    Wait(#[n(0)] JobId, #[n(1)] u64),
    /// With the index of one task, or else for the job.
    #[n(8)]
    Why(#[n(0)] JobId, #[n(1)] Option<u64>),
    #[n(9)]
    StopWorkers(#[n(0)] Vec<WorkerId>, #[n(1)] Leave),
    /// The user vouches that nothing runs on them any more.
    #[n(10)]
    GiveUpWorkers(#[n(0)] Vec<WorkerId>),
    /// From a worker's guardian, which has ended all that the worker with this token left behind.
    #[n(11)]
    WorkerDied(#[n(0)] u64),
    #[n(12)]
    Read(#[n(0)] Query),
    #[n(13)]
    Alloc(#[n(0)] crate::alloc::Request),
    /// Where running tasks are bound now: these, or else all. A page of their workers, from an id on.
    #[n(14)]
    BindingQuery(#[n(0)] Option<(JobId, Range<u64>)>, #[n(1)] WorkerId),
}

/// A request for a log, without the commands and variables that may hold secrets.
pub struct Brief<'a>(pub &'a Request);

impl std::fmt::Display for Brief<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            Request::Stage(..) => f.write_str("Stage"),
            Request::Submit(..) => f.write_str("Submit"),
            Request::Alloc(crate::alloc::Request::Add(_)) => f.write_str("Alloc(Add)"),
            Request::WorkerDied(_) => f.write_str("WorkerDied"),
            other => write!(f, "{other:?}"),
        }
    }
}

/// What the store alone can answer, so also when no server runs.
#[derive(Debug, Encode, Decode)]
pub enum Query {
    /// A page of the jobs with these ids; an empty one is the last.
    #[n(0)]
    Jobs(#[n(0)] Range<u64>),
    #[n(1)]
    LastJob,
    /// A page of a job's steps from a position on; an empty one is the last.
    #[n(2)]
    Steps(#[n(0)] JobId, #[n(1)] u32),
    /// A page of a job's tasks from an index on, in any of these states or else in all.
    #[n(3)]
    Tasks(#[n(0)] JobId, #[n(1)] u64, #[n(2)] Vec<State>),
    #[n(4)]
    Task(#[n(0)] JobId, #[n(1)] u64),
    /// The indexes of the tasks that a number, `NAME` or `NAME[ID]` stands for.
    #[n(5)]
    Find(#[n(0)] JobId, #[n(1)] String),
    #[n(6)]
    Output(#[n(0)] OutputQuery),
    /// A page of the workers' stays from an id on; an empty one is the last.
    #[n(30)]
    Stays(#[n(0)] WorkerId),
    #[n(31)]
    Ledger(#[n(0)] ledger::Cursor),
    /// A page of the workers from an id on; an empty one is the last.
    #[n(7)]
    Workers(#[n(0)] WorkerId),
    #[n(8)]
    Alloc(#[n(0)] crate::alloc::Query),
    #[n(20)]
    History(#[n(0)] HistoryQuery),
    /// What was found in the tasks of a few jobs.
    #[n(21)]
    Findings(#[n(0)] Vec<JobId>),
    /// The last screens of what an attempt has written: by job, index and attempt.
    #[n(22)]
    Tail(#[n(0)] JobId, #[n(1)] u64, #[n(2)] u32, #[n(3)] Stream),
    #[n(23)]
    Events(#[n(0)] events::Query),
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct HistoryQuery {
    #[n(0)]
    pub worker: WorkerId,
    #[n(1)]
    pub focus: Option<Focus>,
    /// The time of the one sample that is wanted whole; by default the last.
    #[n(2)]
    pub at_ms: Option<u64>,
    /// Whether to have a running worker take a sample first.
    #[n(3)]
    pub is_fresh: bool,
}

impl HistoryQuery {
    /// Stands for the sum over all workers, which knows jobs but neither tasks nor CPUs.
    pub const ALL_WORKERS: WorkerId = WorkerId(0);
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct OutputQuery {
    #[n(0)]
    pub job: JobId,
    #[n(1)]
    pub indexes: Range<u64>,
    #[n(2)]
    pub stream: Stream,
    #[n(3)]
    pub order: OutputOrder,
    /// The index and the place in the log from which to go on.
    #[n(4)]
    pub cursor: (u64, u64),
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub enum OutputOrder {
    /// Task by task: this attempt of each, or else its last.
    #[n(0)]
    ByTask(#[n(0)] Option<u32>),
    /// Every attempt's, as it arrived.
    #[n(1)]
    ByArrival,
}

#[derive(Debug, Encode, Decode)]
pub enum Response {
    #[n(0)]
    Done,
    /// The request was wrong.
    #[n(1)]
    Refused(#[n(0)] String),
    /// The server or its store failed.
    #[n(2)]
    Failed(#[n(0)] String),
    #[n(3)]
    Status(#[n(0)] Status),
    /// With a warning if no worker could hold some of its tasks.
    #[n(4)]
    Submitted(#[n(0)] JobId, #[n(1)] Option<String>),
    #[n(5)]
    Jobs(#[n(0)] Vec<JobSummary>),
    #[n(6)]
    Steps(#[n(0)] Box<Job>, #[n(1)] Vec<(Step, Counts)>),
    /// With the index from which to go on.
    #[n(7)]
    Tasks(#[n(0)] Vec<TaskSummary>, #[n(1)] Option<u64>),
    #[n(8)]
    Task(#[n(0)] Box<TaskDetails>),
    #[n(9)]
    Indexes(#[n(0)] Range<u64>),
    #[n(10)]
    Output(#[n(0)] OutputPage),
    #[n(30)]
    Stays(#[n(0)] Vec<ledger::Stay>),
    /// With the cursor from which to go on.
    #[n(31)]
    Ledger(#[n(0)] Vec<ledger::Sheet>, #[n(1)] Option<ledger::Cursor>),
    #[n(11)]
    Workers(#[n(0)] Vec<WorkerSummary>),
    #[n(12)]
    Why(#[n(0)] Option<Obstacle>),
    #[n(13)]
    Alloc(#[n(0)] crate::alloc::Response),
    /// With nothing for a worker that did not answer. An empty page is the last.
    #[n(14)]
    Bindings(#[n(0)] Vec<(WorkerId, Option<affinity::Host>)>),
    #[n(20)]
    History(#[n(0)] Box<History>),
    #[n(21)]
    Findings(#[n(0)] Vec<Tally>),
    #[n(22)]
    Tail(#[n(0)] Bytes),
    #[n(23)]
    Events(#[n(0)] events::Page),
}

#[derive(Debug, Default, Encode, Decode)]
pub struct History {
    /// Oldest first.
    #[n(0)]
    pub points: Vec<Point>,
    #[n(1)]
    pub sample: Option<Sample>,
}

/// A finding, and where it was made.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Found {
    #[n(0)]
    pub index: u64,
    #[n(1)]
    pub attempt: u32,
    #[n(2)]
    pub worker: WorkerId,
    #[n(3)]
    pub host: String,
    #[n(4)]
    pub finding: Finding,
}

/// The tasks of one job that have one kind of finding.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Tally {
    #[n(0)]
    pub job: JobId,
    #[n(1)]
    pub tasks: u64,
    /// That of the example's task.
    #[n(2)]
    pub number: u64,
    #[n(3)]
    pub example: Found,
}

impl Tally {
    /// Counting stops here, so that asking every second is cheap also for a million tasks.
    pub const MOST_COUNTED: u64 = 1000;
    /// The jobs of one query.
    pub const MOST_JOBS: usize = 32;
}

#[derive(Debug, Encode, Decode)]
pub struct Status {
    #[n(0)]
    pub host: String,
    #[n(1)]
    pub pid: u32,
    #[n(2)]
    pub addresses: Vec<String>,
    #[n(3)]
    pub version: String,
    #[n(4)]
    pub started_ms: u64,
    /// Those that are connected and take work.
    #[n(5)]
    pub workers: u64,
    /// Over the unfinished jobs.
    #[n(6)]
    pub counts: Counts,
    /// Why the store cannot be written just now.
    #[n(7)]
    pub trouble: Option<String>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct JobSummary {
    #[n(0)]
    pub id: JobId,
    #[n(1)]
    pub name: String,
    #[n(2)]
    pub counts: Counts,
    #[n(3)]
    pub submitted_ms: u64,
    #[n(4)]
    pub finished_ms: Option<u64>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct TaskSummary {
    #[n(0)]
    pub index: u64,
    #[n(1)]
    pub number: u64,
    /// In a workflow: `NAME`, or `NAME[ID]`.
    #[n(2)]
    pub name: Option<String>,
    #[n(3)]
    pub state: State,
    #[n(4)]
    pub last: Option<Attempt>,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Attempt {
    #[n(0)]
    pub number: u32,
    #[n(1)]
    pub worker: WorkerId,
    #[n(2)]
    pub host: String,
    #[n(3)]
    pub started_ms: Option<u64>,
    #[n(4)]
    pub cpus: CpuSet,
    #[n(5)]
    pub gpus: Vec<GpuToken>,
    #[n(6)]
    pub outcome: Option<Outcome>,
    #[n(7)]
    pub usage: Option<Usage>,
    /// With several, `worker`, `host`, `cpus` and `gpus` are those of the first.
    #[n(8)]
    #[cbor(default)]
    pub nodes: u32,
}

#[derive(Debug, Encode, Decode)]
pub struct TaskDetails {
    #[n(0)]
    pub summary: TaskSummary,
    #[n(1)]
    pub job: Job,
    #[n(2)]
    pub step: Step,
    #[n(3)]
    pub entry: Option<Bytes>,
    /// Oldest first; only the newest if there are very many.
    #[n(4)]
    pub attempts: Vec<Attempt>,
    /// The end of what its last attempt wrote there.
    #[n(5)]
    pub stderr_tail: Bytes,
    /// Of its last attempt, if it has ranks.
    #[n(6)]
    pub layout: Option<Layout>,
    /// Of its last attempt.
    #[n(20)]
    #[cbor(default)]
    pub findings: Vec<Found>,
}

#[derive(Debug, Encode, Decode)]
pub struct OutputPage {
    /// Each with its task's index.
    #[n(0)]
    pub chunks: Vec<(u64, Bytes)>,
    #[n(1)]
    pub cursor: (u64, u64),
    #[n(2)]
    pub has_more: bool,
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct WorkerSummary {
    #[n(0)]
    pub id: WorkerId,
    #[n(1)]
    pub record: WorkerRecord,
    #[n(2)]
    pub started_ms: u64,
    #[n(3)]
    pub ended_ms: Option<u64>,
    /// This and the counts come from the running server.
    #[n(4)]
    pub connected: bool,
    #[n(5)]
    pub running: u64,
    #[n(6)]
    pub queued: u64,
    #[n(20)]
    pub totals: Option<Totals>,
}

impl WorkerSummary {
    pub fn state(&self) -> &'static str {
        match (self.record.end, self.record.leaving) {
            (Some(WorkerEnd::Left), _) => "stopped",
            (Some(_), _) => "lost",
            (None, _) if !self.connected => "disconnected",
            (None, Some(Leave::Drain | Leave::Exhausted)) => "draining",
            (None, Some(_)) => "stopping",
            (None, None) => "running",
        }
    }

    /// That of the process which the user started.
    pub fn pid(&self) -> u32 {
        self.record.profile.processes.first().map_or(0, |process| process.pid)
    }
}
