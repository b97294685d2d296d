//! What the dashboard can show.

use berth_core::protocol::Stream;
use berth_core::watch::Focus;
use berth_core::{JobId, State, WorkerId};

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, clap::ValueEnum)]
pub enum Class {
    /// Those that tasks hold
    #[default]
    Assigned,
    /// Also the worker's free ones
    Managed,
    /// The whole node
    All,
}

impl Class {
    pub const ALL: [Self; 3] = [Self::Assigned, Self::Managed, Self::All];

    pub fn name(self) -> &'static str {
        ["assigned", "managed", "all"][self as usize]
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Node {
    pub worker: WorkerId,
    pub class: Class,
    pub focus: Option<Focus>,
    /// Set while the past is shown.
    pub at_ms: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Page {
    Overview,
    Jobs,
    /// Some of them, from an index on.
    Tasks {
        job: JobId,
        state: Option<State>,
        from: u64,
    },
    Task {
        job: JobId,
        index: u64,
        stream: Stream,
    },
    Workers,
    Worker(Node),
    Affinity {
        worker: Option<WorkerId>,
        focus: Option<Focus>,
    },
    Help,
}

impl Page {
    /// Whether what was fetched for the other will do until there is better.
    pub fn is_like(self, other: Self) -> bool {
        match (self, other) {
            (Self::Worker(ours), Self::Worker(theirs)) => ours.worker == theirs.worker,
            // Every fetch has what these need.
            (Self::Jobs | Self::Workers | Self::Help, _) => true,
            _ => self == other,
        }
    }
}
