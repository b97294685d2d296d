//! What has become true, in the order in which it reached the disk.
//!
//! A subscriber holds only a cursor, and asks for what comes after it. So the server keeps nothing for
//! a slow one, and a restart or a lost connection makes it miss nothing.

use berth_core::{Bytes, Counts, IndexSet, JobId, State, WorkerId};
use minicbor::{Decode, Encode};

/// The number of an event in its state folder. Numbers grow, with gaps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(transparent)]
pub struct Cursor(#[n(0)] pub u64);

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Event {
    #[n(0)]
    pub cursor: Cursor,
    #[n(1)]
    pub unix_ms: u64,
    /// None for the news of workers.
    #[n(2)]
    pub job: Option<JobId>,
    #[n(3)]
    pub news: News,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum News {
    #[n(0)]
    Submitted(#[n(0)] Counts),
    /// The tasks with these indexes have started, ended or gone back to waiting.
    #[n(1)]
    Tasks(#[n(0)] State, #[n(1)] IndexSet),
    /// More of it is stored.
    #[n(2)]
    Output,
    /// Of a job that is not finished.
    #[n(3)]
    Progress(#[n(0)] Counts),
    #[n(4)]
    Finished(#[n(0)] Counts),
    /// Its earlier events have gone with it.
    #[n(5)]
    Forgotten,
    #[n(6)]
    WorkerJoined(#[n(0)] WorkerId),
    #[n(7)]
    WorkerEnded(#[n(0)] WorkerId),
    /// Of calls, by their indexes. The `Tasks` in which these end follows in the same commit.
    #[n(8)]
    Answers(#[n(0)] Vec<(u64, Bytes)>),
}

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
#[cbor(index_only)]
pub enum Topic {
    /// A job has finished or been forgotten.
    #[n(0)]
    Ends,
    /// It has been submitted, or its counts have changed.
    #[n(1)]
    Progress,
    #[n(2)]
    Tasks,
    #[n(3)]
    Output,
    #[n(4)]
    Workers,
    /// Only for those who name it.
    #[n(5)]
    Answers,
}

impl News {
    pub fn topic(&self) -> Topic {
        match self {
            Self::Finished(_) | Self::Forgotten => Topic::Ends,
            Self::Submitted(_) | Self::Progress(_) => Topic::Progress,
            Self::Tasks(..) => Topic::Tasks,
            Self::Output => Topic::Output,
            Self::WorkerJoined(_) | Self::WorkerEnded(_) => Topic::Workers,
            Self::Answers(_) => Topic::Answers,
        }
    }

    /// Roughly the memory that it takes, if that can be much.
    pub fn size_bytes(&self) -> usize {
        match self {
            Self::Answers(answers) => answers.iter().map(|answer| size_of_val(answer) + answer.1.len()).sum(),
            _ => 0,
        }
    }
}

/// An empty list lets everything pass but answers.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Filter {
    /// In ascending order.
    #[n(0)]
    pub jobs: Vec<JobId>,
    #[n(1)]
    pub topics: Vec<Topic>,
}

impl Filter {
    pub fn admits(&self, event: &Event) -> bool {
        let topic = event.news.topic();
        ((self.topics.is_empty() && topic != Topic::Answers) || self.topics.contains(&topic))
            && (self.jobs.is_empty() || event.job.is_some_and(|job| self.jobs.binary_search(&job).is_ok()))
    }
}

#[derive(Clone, Debug, Encode, Decode)]
pub struct Query {
    /// Without one, only what happens from now on.
    #[n(0)]
    pub after: Option<Cursor>,
    #[n(1)]
    pub filter: Filter,
    /// How long a server holds its answer back while there is nothing to tell.
    #[n(2)]
    pub wait_ms: u64,
}

#[derive(Debug, Default, Encode, Decode)]
pub struct Page {
    #[n(0)]
    pub events: Vec<Event>,
    /// Up to here, all has been looked at.
    #[n(1)]
    pub cursor: Cursor,
    #[n(2)]
    pub has_more: bool,
}
