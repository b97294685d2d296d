//! Answers in the shapes that `--json` prints. Programs rely on these fields, so none may go or change.

use std::path::Path;

use berth_core::job::Intake;
use berth_core::{Counts, JobId, Outcome, State, result};
use berth_topo::CpuSet;
use berth_wire::api;
use berth_wire::events::{self, News};
use bstr::ByteSlice;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

fn seconds(ms: u64) -> f64 {
    ms as f64 / 1e3
}

pub fn cpu_numbers(cpus: &CpuSet) -> Vec<u16> {
    cpus.iter().map(|cpu| cpu.0).collect()
}

pub struct CountsByState(pub Counts);

impl Serialize for CountsByState {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(State::ALL.map(|state| (state.name(), self.0[state])))
    }
}

#[derive(Serialize)]
pub struct Job {
    job: u64,
    name: String,
    state: &'static str,
    counts: CountsByState,
    submitted_at: f64,
    finished_at: Option<f64>,
    open: bool,
    held: bool,
    time_left_s: Option<f64>,
}

impl From<&api::JobSummary> for Job {
    fn from(job: &api::JobSummary) -> Self {
        Self {
            job: job.id.0,
            name: job.name.clone(),
            state: job.state().name(),
            counts: CountsByState(job.counts),
            submitted_at: seconds(job.submitted_ms),
            finished_at: job.finished_ms.map(seconds),
            open: job.intake == Intake::Open,
            held: job.is_held && !job.is_finished(),
            time_left_s: job.time_to_finish.map(|left| left.as_secs_f64()),
        }
    }
}

/// Every field is there, as null or empty, also for a task that has not been tried.
#[derive(Default, Serialize)]
pub struct Attempt {
    attempts: u32,
    outcome: Option<&'static str>,
    exit_code: Option<i32>,
    signal: Option<i32>,
    error: Option<String>,
    worker: Option<u64>,
    host: Option<String>,
    nodes: Option<u32>,
    cpus: Vec<u16>,
    gpus: Vec<String>,
    started_at: Option<f64>,
    wall_s: Option<f64>,
    cpu_s: Option<f64>,
    max_rss_bytes: Option<u64>,
    memory_given_bytes: Option<u64>,
    excused: bool,
}

impl From<&api::Attempt> for Attempt {
    fn from(attempt: &api::Attempt) -> Self {
        let (outcome, usage) = (attempt.outcome.as_ref(), attempt.usage);
        Self {
            attempts: attempt.number,
            outcome: outcome.map(Outcome::name),
            exit_code: outcome.and_then(Outcome::exit_code),
            signal: outcome.and_then(Outcome::signal),
            error: outcome.and_then(Outcome::error).map(String::from),
            worker: Some(attempt.worker.0),
            host: Some(attempt.host.clone()),
            nodes: Some(attempt.nodes),
            cpus: cpu_numbers(&attempt.cpus),
            gpus: attempt.gpus.iter().map(|gpu| gpu.0.clone()).collect(),
            started_at: attempt.started_ms.map(seconds),
            wall_s: usage.map(|usage| usage.wall_us as f64 / 1e6),
            cpu_s: usage.map(|usage| usage.cpu_us as f64 / 1e6),
            max_rss_bytes: usage.map(|usage| usage.max_rss_bytes),
            memory_given_bytes: attempt.memory_given_bytes,
            excused: attempt.is_excused,
        }
    }
}

#[derive(Serialize)]
pub struct Task {
    job: u64,
    task: u64,
    name: Option<String>,
    state: &'static str,
    #[serde(flatten)]
    last: Attempt,
    held: bool,
    params: Named<String>,
}

/// An object whose names keep their order.
#[derive(Default)]
pub struct Named<T>(pub Vec<(String, T)>);

impl<T: Serialize> Serialize for Named<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, value)| (name, value)))
    }
}

pub fn parameters(task: &api::TaskSummary) -> Named<String> {
    Named(
        task.parameters
            .iter()
            .map(|(name, value)| (name.to_str_lossy().into(), value.to_str_lossy().into()))
            .collect(),
    )
}

/// A row of `berth results`.
#[derive(Serialize)]
pub struct Row {
    job: u64,
    pub task: u64,
    pub name: Option<String>,
    pub state: &'static str,
    pub params: Named<String>,
    pub result: Named<Box<RawValue>>,
    /// What was wrong with the result that it has written.
    pub result_error: Option<String>,
    pub wall_s: Option<f64>,
    pub cpu_s: Option<f64>,
    pub started_at: Option<f64>,
}

impl Row {
    pub fn of(job: JobId, task: &api::TaskSummary) -> Self {
        let read = task
            .result
            .clone()
            .map_or(Ok(Vec::new()), |bytes| result::parse(&bytes?).map_err(|flaw| flaw.to_string()));
        // The times of an earlier attempt are not those of this row.
        let Attempt { wall_s, cpu_s, started_at, .. } = task
            .last
            .as_ref()
            .filter(|last| match task.state {
                State::Waiting | State::Skipped => false,
                State::Cancelled => last.outcome == Some(berth_core::Outcome::Cancelled),
                _ => true,
            })
            .map(Attempt::from)
            .unwrap_or_default();
        let (name, state, params, result_error) =
            (task.name.clone(), task.state.name(), parameters(task), read.as_ref().err().cloned());
        Self {
            job: job.0,
            task: task.number,
            name,
            state,
            params,
            result: Named(read.unwrap_or_default()),
            result_error,
            wall_s,
            cpu_s,
            started_at,
        }
    }
}

impl Task {
    pub fn of(job: JobId, task: &api::TaskSummary) -> Self {
        let last = task.last.as_ref().map(Attempt::from).unwrap_or_default();
        Self {
            job: job.0,
            task: task.number,
            name: task.name.clone(),
            state: task.state.name(),
            last,
            held: task.is_held,
            params: parameters(task),
        }
    }
}

#[derive(Serialize)]
pub struct Worker {
    worker: u64,
    host: String,
    pid: u32,
    state: &'static str,
    running: u64,
    queued: u64,
    cores: u64,
    cpus: Vec<u16>,
    gpu_count: u64,
    memory_bytes: u64,
    resources: std::collections::BTreeMap<String, f64>,
    allocation: Option<String>,
    deadline: Option<u64>,
    power: Option<f64>,
    started_at: f64,
    ended_at: Option<f64>,
    sickness: Option<String>,
    containment: &'static str,
}

impl From<&api::WorkerSummary> for Worker {
    fn from(worker: &api::WorkerSummary) -> Self {
        let (profile, budget) = (&worker.record.profile, &worker.record.budget);
        Self {
            worker: worker.id.0,
            host: profile.host.clone(),
            pid: worker.pid(),
            state: worker.state(),
            running: worker.running,
            queued: worker.queued,
            cores: profile.capacity.cores.whole(),
            cpus: cpu_numbers(&profile.cpus),
            gpu_count: profile.capacity.gpus.whole(),
            memory_bytes: profile.capacity.memory_bytes,
            resources: profile
                .capacity
                .custom
                .iter()
                .map(|(name, amount)| (name.clone(), amount.as_f64()))
                .collect(),
            allocation: profile.allocation.clone(),
            deadline: budget.end_ms.map(|end_ms| end_ms / 1000),
            power: budget.power.map(|power| power.0.as_f64()),
            started_at: seconds(worker.started_ms),
            ended_at: worker.ended_ms.map(seconds),
            sickness: worker.record.sickness.as_ref().map(ToString::to_string),
            containment: if profile.cgroup.is_some() { "cgroup" } else { "polling" },
        }
    }
}

#[derive(Serialize)]
pub struct Server {
    pid: u32,
    addresses: Vec<String>,
    host: String,
    dir: String,
    version: String,
    started_at: f64,
    workers: u64,
    counts: CountsByState,
    trouble: Option<String>,
}

impl Server {
    pub fn of(status: api::Status, folder: &Path) -> Self {
        let api::Status { host, pid, addresses, version, started_ms, workers, counts, trouble } = status;
        let (dir, started_at) = (folder.to_string_lossy().into(), seconds(started_ms));
        Self {
            pid,
            addresses,
            host,
            dir,
            version,
            started_at,
            workers,
            counts: CountsByState(counts),
            trouble,
        }
    }
}

#[derive(Serialize)]
pub struct Event {
    cursor: u64,
    time: f64,
    #[serde(flatten)]
    kind: Kind,
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<u64>,
}

#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
enum Kind {
    Submitted { counts: CountsByState },
    Tasks { state: &'static str, indexes: String },
    Output,
    Progress { counts: CountsByState },
    Finished { counts: CountsByState },
    Forgotten,
    WorkerJoined { worker: u64 },
    WorkerEnded { worker: u64 },
}

impl From<&events::Event> for Event {
    fn from(event: &events::Event) -> Self {
        let kind = match &event.news {
            News::Submitted(counts) => Kind::Submitted { counts: CountsByState(*counts) },
            News::Tasks(state, indexes) => Kind::Tasks { state: state.name(), indexes: indexes.to_string() },
            News::Output | News::Answers(_) => Kind::Output,
            News::Progress(counts) => Kind::Progress { counts: CountsByState(*counts) },
            News::Finished(counts) => Kind::Finished { counts: CountsByState(*counts) },
            News::Forgotten => Kind::Forgotten,
            News::WorkerJoined(worker) => Kind::WorkerJoined { worker: worker.0 },
            News::WorkerEnded(worker) => Kind::WorkerEnded { worker: worker.0 },
        };
        Self { cursor: event.cursor.0, time: seconds(event.unix_ms), kind, job: event.job.map(|job| job.0) }
    }
}
