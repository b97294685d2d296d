//! What clients ask about allocation queues.

use berth_core::JobId;
use berth_core::alloc::{Activity, Mode, Queue, QueueId, Spec};
use minicbor::{Decode, Encode};

#[derive(Debug, Encode, Decode)]
pub enum Request {
    /// The server first has the batch system check it.
    #[n(0)]
    Add(#[n(0)] Box<Spec>),
    #[n(1)]
    SetMode(#[n(0)] Vec<QueueId>, #[n(1)] Mode),
    /// What each queue does for a waiting task; without an index, for the job's first.
    #[n(2)]
    Why(#[n(0)] JobId, #[n(1)] Option<u64>),
}

#[derive(Debug, Encode, Decode)]
pub enum Query {
    /// The first queue from an id on, if there is one. A queue's allocations fill a page.
    #[n(0)]
    Next(#[n(0)] QueueId),
}

#[derive(Debug, Encode, Decode)]
pub enum Response {
    #[n(0)]
    Done,
    /// With a warning, if its allocations may never start.
    #[n(1)]
    Added(#[n(0)] QueueId, #[n(1)] Option<String>),
    #[n(2)]
    Queue(#[n(0)] Option<Box<Queue>>),
    #[n(3)]
    Why(#[n(0)] Vec<(QueueId, Activity)>),
}
