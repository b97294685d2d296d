//! What `berth report` reads: how long each worker was there, and what each attempt held.

use std::ops::Range;

use berth_core::job::Plan;
use berth_core::server::WorkerEnd;
use berth_core::{JobId, WorkerId};
use minicbor::{Decode, Encode};

/// The time for which a worker is known to have been there.
#[derive(Clone, Debug, Default, Encode, Decode)]
pub struct Stay {
    #[n(0)]
    pub worker: WorkerId,
    #[n(1)]
    pub host: String,
    #[n(2)]
    pub cores: f64,
    #[n(3)]
    pub gpus: f64,
    /// Until it left, or else until it was last seen. A lost worker is given up long after that.
    #[n(4)]
    pub unix_ms: Range<u64>,
    #[n(5)]
    pub end: Option<WorkerEnd>,
    #[n(6)]
    pub forgotten: Option<Forgotten>,
}

/// All that remains of the jobs that ran on a worker and have been forgotten.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Forgotten {
    #[n(0)]
    pub unix_ms: Range<u64>,
    #[n(1)]
    pub core_s: f64,
    #[n(2)]
    pub gpu_s: f64,
}

/// The attempts of these jobs, from a task's index and an attempt of the first job on.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Cursor {
    #[n(0)]
    pub jobs: Range<u64>,
    #[n(1)]
    pub from: (u64, u32),
}

impl From<Range<u64>> for Cursor {
    fn from(jobs: Range<u64>) -> Self {
        Self { jobs, from: (0, 0) }
    }
}

/// Consecutive attempts of one step, with what the step asked for.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Sheet {
    #[n(0)]
    pub job: JobId,
    #[n(1)]
    pub job_name: String,
    #[n(2)]
    pub step_name: Option<String>,
    /// Without its `needs`.
    #[n(3)]
    pub plan: Plan,
    #[n(4)]
    pub threads_per_core: u32,
    #[n(5)]
    pub entries: Vec<Entry>,
    /// Whether any of its tasks has since asked for other resources or times. No attempt records which it had.
    #[n(6)]
    #[cbor(default)]
    pub is_amended: bool,
}

/// One attempt that is known to have started.
#[derive(Clone, Debug, Encode, Decode)]
pub struct Entry {
    #[n(0)]
    pub ending: Ending,
    #[n(1)]
    pub started_ms: u64,
    /// Missing while it runs, and if its worker was lost.
    #[n(2)]
    pub wall_us: Option<u64>,
    #[n(3)]
    pub cpu_us: u64,
    #[n(4)]
    pub max_rss_bytes: u64,
    /// One for each of its nodes.
    #[n(5)]
    pub shares: Vec<Share>,
    /// How long its GPUs were busy, all added up, if that was measured.
    #[n(6)]
    pub gpu_busy_us: Option<u64>,
    /// It was cut off as a gamble, or ran out of the memory that was guessed for it.
    #[n(7)]
    #[cbor(default)]
    pub is_excused: bool,
    /// It is known to have stopped at a checkpoint, and its task has not failed since. Its ending is then
    /// [`Ending::Checkpointed`], which older clients can read.
    #[n(8)]
    #[cbor(default)]
    pub is_continued: bool,
}

impl Entry {
    /// For how long it held its share of a worker that was there until `seen_ms`.
    pub fn held_s(&self, seen_ms: u64) -> f64 {
        let at_most_us = seen_ms.saturating_sub(self.started_ms).saturating_mul(1000);
        let held_us = match self.wall_us {
            // The time of a task with ranks goes on until the lost one of its nodes is given up.
            Some(wall_us) if self.ending == Ending::Lost => wall_us.min(at_most_us),
            wall_us => wall_us.unwrap_or(at_most_us),
        };
        held_us as f64 / 1e6
    }
}

#[derive(Clone, Copy, Debug, Encode, Decode)]
pub struct Share {
    #[n(0)]
    pub worker: WorkerId,
    #[n(1)]
    pub cores: f64,
    #[n(2)]
    pub gpus: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Ending {
    #[n(0)]
    Running,
    #[n(1)]
    Succeeded,
    #[n(2)]
    Failed,
    #[n(3)]
    TimedOut,
    #[n(4)]
    OutOfMemory,
    #[n(5)]
    Cancelled,
    /// Its allocation ended, or its worker was stopped.
    #[n(6)]
    CutOff,
    /// As `CutOff`, but it had asked for a warning and is taken to have saved its work.
    #[n(7)]
    Checkpointed,
    #[n(8)]
    Lost,
}
