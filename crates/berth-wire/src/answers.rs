//! What answers are made of. The numbering rules of [`berth_core::protocol`] hold here too.

use std::time::Duration;

use berth_core::gang::Layout;
use berth_core::job::{Intake, Job, Step};
use berth_core::protocol::Leave;
use berth_core::server::{WorkerEnd, WorkerRecord};
use berth_core::watch::{Finding, Point, Sample, Totals};
use berth_core::{Bytes, Counts, JobId, Outcome, State, Usage, WorkerId};
use berth_topo::{CpuSet, GpuToken};
use minicbor::{Decode, Encode};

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
    #[n(5)]
    #[cbor(default)]
    pub intake: Intake,
    #[n(6)]
    #[cbor(default)]
    pub is_held: bool,
    /// If as many of its tasks run at once as now. Only a server can tell, and only of tasks that are not brief.
    #[n(7)]
    pub time_to_finish: Option<Duration>,
}

impl JobSummary {
    /// So many jobs of one answer get a [`Self::time_to_finish`], since the server stands still for each.
    pub const MOST_ESTIMATED: usize = 32;

    /// An open job is not, even if all its tasks are.
    pub fn is_finished(&self) -> bool {
        self.state().is_final()
    }

    pub fn has_succeeded(&self) -> bool {
        self.state() == State::Succeeded
    }

    pub fn state(&self) -> State {
        self.intake.state(&self.counts)
    }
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
    /// Its entry's fields, by name.
    #[n(5)]
    #[cbor(default)]
    pub parameters: Vec<(Bytes, Bytes)>,
    /// Only one that waits is.
    #[n(6)]
    #[cbor(default)]
    pub is_held: bool,
    /// What it has written to `BERTH_RESULT` in the attempt that ended it, or what was wrong with that.
    #[n(7)]
    pub result: Option<Result<Bytes, String>>,
    /// The end of its errors.
    #[n(8)]
    pub last_words: Option<Bytes>,
}

impl TaskSummary {
    pub fn untried(index: u64, number: u64) -> Self {
        let (name, last, parameters, result, last_words) = Default::default();
        Self {
            index,
            number,
            name,
            state: State::Waiting,
            last,
            parameters,
            is_held: false,
            result,
            last_words,
        }
    }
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
    /// It was a gamble that was cut off, or it outgrew its learned memory, and counts against no limit.
    #[n(9)]
    #[cbor(default)]
    pub is_excused: bool,
    /// What `--mem auto` set aside for it, if anything was known by then.
    #[n(10)]
    pub memory_given_bytes: Option<u64>,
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
            (None, None) if self.record.sickness.is_some() => "sick",
            (None, None) => "running",
        }
    }

    /// That of the process which the user started.
    pub fn pid(&self) -> u32 {
        self.record.profile.processes.first().map_or(0, |process| process.pid)
    }
}

impl TaskDetails {
    /// The lines that most likely say why it has failed.
    pub fn last_words(&self) -> &[u8] {
        self.summary.last_words.as_ref().filter(|words| !words.is_empty()).unwrap_or(&self.stderr_tail)
    }
}
