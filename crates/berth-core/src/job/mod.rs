//! What a user submitted. None of it changes while a job runs.
//!
//! A job is a list of *steps*: runs of tasks that share their options. A plain job has one step, and
//! a workflow has one for each `[[task]]` table.

mod array;
mod entries;
mod invocation;
mod outline;
mod submitter;
mod template;
mod variables;

use std::ops::Range;
use std::time::Duration;

use berth_topo::{Request, Shape};
use minicbor::{Decode, Encode};

pub use self::array::{Array, MAX_TASKS};
pub use self::entries::{Entries, FIELD_SEPARATOR};
pub use self::invocation::{
    Invocation, MAX_COMMAND_BYTES, Unfillable, WorkerContext, nests_of, rank_variables,
};
pub use self::outline::{MAX_STEPS, Outline, find_cycle};
pub use self::submitter::{Rlimit, Script, Ulimit};
pub use self::template::{Piece, Template, Value};
pub use self::variables::{CONFINED, Environment, describes_a_place, leave_confinement, overrides_binding};
pub use crate::launcher::{Launcher, LauncherWishes};
use crate::stream::Stream;
use crate::time::Timing;
use crate::{Bytes, JobId};

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Job {
    #[n(0)]
    pub name: String,
    /// The submitter's variables.
    #[n(1)]
    pub environment: Vec<(Bytes, Bytes)>,
    /// Where it was submitted.
    #[n(2)]
    pub folder: Bytes,
    #[n(3)]
    pub after: Vec<JobId>,
    #[n(4)]
    pub limits: Limits,
    #[n(5)]
    pub script: Option<Script>,
    #[n(6)]
    pub umask: Option<u32>,
    #[n(7)]
    #[cbor(default)]
    pub ulimits: Vec<Ulimit>,
}

impl Job {
    pub fn new(name: &str, folder: &[u8]) -> Self {
        Self {
            name: name.into(),
            environment: Vec::new(),
            folder: folder.to_vec().into(),
            after: Vec::new(),
            limits: Limits::default(),
            script: None,
            umask: None,
            ulimits: Vec::new(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Encode, Decode)]
pub struct Limits {
    #[n(0)]
    pub max_running: Option<u64>,
    /// So many tasks may fail; one more cancels the rest.
    #[n(1)]
    pub max_fails: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Step {
    /// Only the steps of a workflow have names.
    #[n(0)]
    pub name: Option<String>,
    /// The values of `{task}`.
    #[n(1)]
    pub array: Array,
    #[n(2)]
    pub plan: Plan,
    #[n(3)]
    pub program: Program,
}

impl Step {
    /// The value of `{task}`.
    pub fn array_id(&self, index: u64) -> u64 {
        self.array.id(index - self.plan.indexes.start)
    }

    /// The TASK of `JOB.TASK`. In a workflow two arrays may have the same ids, so there the tasks
    /// are numbered through.
    pub fn number(&self, index: u64) -> u64 {
        if self.name.is_some() { index + 1 } else { self.array_id(index) }
    }

    /// Keeps it from workers of protocol 1 if they would misread it, or pass over a wish in silence.
    pub fn note_protocol(&mut self, job: &Job) {
        let is_new =
            |piece: &Piece| matches!(piece, Piece::Export(_) | Piece::Value(Value::Gpus | Value::Items(_)));
        let needs_2 = self.program.waits_for_leftovers
            || self.program.shows_task_gpus
            || self.program.appends
            || job.script.as_ref().is_some_and(|script| script.text.is_some())
            || self.program.templates().flat_map(|template| &template.0).any(is_new);
        self.plan.least_protocol = needs_2.then_some(2);
    }
}

/// The part of a step that the server needs in memory to schedule it.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Plan {
    #[n(0)]
    pub indexes: Range<u64>,
    /// The positions of the steps that must succeed first.
    #[n(1)]
    pub needs: Vec<u32>,
    /// Alternatives: a task gets the first that a worker has room for.
    #[n(2)]
    pub requests: Vec<Request>,
    #[n(3)]
    pub priority: i32,
    #[n(4)]
    pub retries: u32,
    #[n(5)]
    pub max_requeues: u32,
    /// A step's own `max_running` takes the place of the job's; its `max_fails` comes on top.
    #[n(6)]
    pub limits: Limits,
    /// The length of its longest entry, if its tasks have entries.
    #[n(7)]
    pub entry_bytes: Option<u64>,
    #[n(8)]
    #[cbor(default)]
    pub timing: Timing,
    /// Set for tasks that have ranks. The requests are then those of each rank.
    #[n(9)]
    pub shape: Option<Shape>,
    /// Set if only a worker that speaks this protocol can run it as it is meant.
    #[n(10)]
    pub least_protocol: Option<u16>,
}

impl Plan {
    pub const DEFAULT_MAX_REQUEUES: u32 = 5;

    pub fn new(indexes: Range<u64>) -> Self {
        Self {
            indexes,
            needs: Vec::new(),
            requests: vec![Request::default()],
            priority: 0,
            retries: 0,
            max_requeues: Self::DEFAULT_MAX_REQUEUES,
            limits: Limits::default(),
            entry_bytes: None,
            timing: Timing::default(),
            shape: None,
            least_protocol: None,
        }
    }

    pub fn count(&self) -> u64 {
        self.indexes.end - self.indexes.start
    }
}

/// The part of a step that a worker needs to run it.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Program {
    #[n(0)]
    pub argv: Vec<Template>,
    #[n(1)]
    pub environment: Vec<(Bytes, Template)>,
    #[n(2)]
    pub cwd: Option<Template>,
    #[n(3)]
    pub stdout: Sink,
    #[n(4)]
    pub stderr: Sink,
    #[n(5)]
    pub bind: Bind,
    #[n(6)]
    pub threads_per_core: u32,
    /// From TERM to KILL.
    #[n(8)]
    pub grace: Duration,
    #[n(9)]
    pub memory_limit_bytes: Option<u64>,
    /// What stands between the fields of a table's row when the row is used as one entry.
    #[n(10)]
    pub delimiter: u8,
    #[n(11)]
    #[cbor(default)]
    pub launcher: LauncherWishes,
    /// Set to have the affinity map shown at launch, so wide.
    #[n(12)]
    pub map_columns: Option<u16>,
    /// Whether the command runs in a child instance that is made of the task's placement.
    #[n(13)]
    #[cbor(default)]
    pub nests: bool,
    /// Whether bash, where there is one, takes the place of the `/bin/sh` that the command starts with.
    #[n(14)]
    #[cbor(default)]
    pub prefers_bash: bool,
    /// Whether the task lasts until its last process has ended by itself.
    #[n(15)]
    #[cbor(default)]
    pub waits_for_leftovers: bool,
    /// The names of its table's columns.
    #[n(16)]
    #[cbor(default)]
    pub columns: Vec<Bytes>,
    /// Shell code as the user wrote it, and which word it is, if its placeholders have become variables.
    #[n(17)]
    pub written_code: Option<(u32, Bytes)>,
    /// Whether each rank sees all GPUs that the task has on its node.
    #[n(18)]
    #[cbor(default)]
    pub shows_task_gpus: bool,
    /// Whether output files are added to, and not emptied first.
    #[n(19)]
    #[cbor(default)]
    pub appends: bool,
}

impl Program {
    pub const DEFAULT_GRACE: Duration = Duration::from_secs(10);

    pub fn new(argv: Vec<Template>) -> Self {
        Self {
            argv,
            environment: Vec::new(),
            cwd: None,
            stdout: Sink::Capture,
            stderr: Sink::Capture,
            bind: Bind::Cores,
            threads_per_core: 1,
            grace: Self::DEFAULT_GRACE,
            memory_limit_bytes: None,
            delimiter: b',',
            launcher: LauncherWishes::default(),
            map_columns: None,
            nests: false,
            prefers_bash: false,
            waits_for_leftovers: false,
            columns: Vec::new(),
            written_code: None,
            shows_task_gpus: false,
            appends: false,
        }
    }

    pub fn sink(&self, stream: Stream) -> &Sink {
        [&self.stdout, &self.stderr][stream as usize]
    }

    /// Every text in which a placeholder may stand.
    pub fn templates(&self) -> impl Iterator<Item = &Template> {
        let files = [&self.stdout, &self.stderr].into_iter().filter_map(Sink::file);
        self.argv.iter().chain(self.environment.iter().map(|(_, value)| value)).chain(&self.cwd).chain(files)
    }
}

/// Where one of a task's output streams goes.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Sink {
    #[n(0)]
    Capture,
    #[n(1)]
    Discard,
    #[n(2)]
    File(#[n(0)] Template),
}

impl Sink {
    pub fn file(&self) -> Option<&Template> {
        if let Self::File(path) = self { Some(path) } else { None }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Bind {
    #[n(0)]
    Cores,
    /// As `Cores`, and OpenMP threads are pinned too.
    #[n(1)]
    Threads,
    #[n(2)]
    None,
}
