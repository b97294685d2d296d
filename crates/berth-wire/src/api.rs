//! What clients ask and what the server answers. The numbering rules of
//! [`berth_core::protocol`] hold here too.
//!
//! Every answer has a bounded size. A long list comes in pages, each with the cursor of the next.

use std::ops::Range;

use berth_core::job::{Amendment, Array, Entries, Job, Step};
use berth_core::learn::Prediction;
use berth_core::protocol::{Leave, Stream};
use berth_core::server::{Change, Obstacle};
use berth_core::watch::Focus;
use berth_core::{Bytes, Counts, IndexSet, JobId, State, WorkerId};
use berth_topo::affinity;
use minicbor::{Decode, Encode};

pub use crate::answers::*;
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
    Submit(#[n(0)] Box<Job>, #[n(1)] Vec<Step>),
    #[n(4)]
    Cancel(#[n(0)] Vec<JobId>),
    /// Of protocols 1 and 2: `RetryTasks` for all.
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
    #[n(15)]
    Change(#[n(0)] JobId, #[n(1)] Change),
    #[n(16)]
    RetryTasks(#[n(0)] JobId, #[n(1)] IndexSet, #[n(2)] Box<Amendment>),
    /// Tasks for an open job, whose indexes start at 0, with whether they have ids of their own.
    #[n(17)]
    Add(#[n(0)] JobId, #[n(1)] Vec<Step>, #[n(2)] Vec<Entries>, #[n(3)] bool),
    /// Of the task with this index, or else of the job's next.
    #[n(18)]
    Prediction(#[n(0)] JobId, #[n(1)] Option<u64>),
    /// Cancels those of these tasks that have never started, and tells which they are. The others go on.
    #[n(19)]
    Withdraw(#[n(0)] JobId, #[n(1)] IndexSet),
    /// Lends to workers again that were found sick.
    #[n(20)]
    ResumeWorkers(#[n(0)] Vec<WorkerId>),
}

impl Request {
    /// The first protocol that has it.
    pub fn protocol(&self) -> u16 {
        match self {
            Self::Withdraw(..) | Self::ResumeWorkers(_) => 5,
            Self::Prediction(..) => 4,
            Self::Change(..) | Self::RetryTasks(..) | Self::Add(..) => 3,
            Self::Read(
                Query::Select(..) | Query::Stored(..) | Query::Named(_) | Query::Tasks(.., Some(_)),
            ) => 3,
            Self::Read(Query::Events(_)) => 2,
            _ => 1,
        }
    }
}

/// A request for a log, without the commands and variables that may hold secrets.
pub struct Brief<'a>(pub &'a Request);

impl std::fmt::Display for Brief<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.0 {
            Request::Stage(..) => f.write_str("Stage"),
            Request::Add(job, ..) => write!(f, "Add({job})"),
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
    Tasks(#[n(0)] JobId, #[n(1)] u64, #[n(2)] Vec<State>, #[n(3)] Option<Extra>),
    #[n(4)]
    Task(#[n(0)] JobId, #[n(1)] u64),
    /// Of protocols 1 and 2: the first run of `Select`.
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
    /// The indexes of the tasks that numbers such as `1-10,20`, `NAME` or `NAME[IDS]` stand for; no text stands for all.
    #[n(24)]
    Select(#[n(0)] JobId, #[n(1)] String),
    /// A chunk of a job's stored entries that has the one with this index.
    #[n(25)]
    Stored(#[n(0)] JobId, #[n(1)] u64),
    /// A page of the jobs of this name, newest first.
    #[n(26)]
    Named(#[n(0)] String),
}

/// What a page of tasks has only if it is asked for.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
#[cbor(index_only)]
pub enum Extra {
    #[n(0)]
    Results,
    #[n(1)]
    LastWords,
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
    #[n(24)]
    Selected(#[n(0)] IndexSet),
    #[n(25)]
    Stored(#[n(0)] Entries),
    /// To how many tasks it has applied, and the workers that have not heard of it, so that they may yet start some.
    /// Last, what is short if they now ask for more than any worker has.
    #[n(26)]
    Changed(#[n(0)] u64, #[n(1)] Vec<WorkerId>, #[n(2)] Option<String>),
    /// The new tasks' numbers, the job's counts, and what is short if no worker could hold some of them.
    #[n(27)]
    Added(#[n(0)] Array, #[n(1)] Counts, #[n(2)] Option<String>),
    #[n(28)]
    Prediction(#[n(0)] Option<Prediction>),
}
