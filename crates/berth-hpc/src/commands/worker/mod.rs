//! `berth worker`

mod start;

use std::time::{Duration, Instant};

use berth_core::WorkerId;
use berth_core::protocol::Leave;
use berth_core::server::WorkerEnd;
use berth_topo::{Resources, Size};
use berth_wire::api::{History, HistoryQuery, Query, Request, Response, WorkerSummary};
use clap::Subcommand;
use serde_json::{Value, json};

use super::topo::cpu_numbers;
use crate::cli::Global;
use crate::error::{Error, Result, SUCCESS, refuse};
use crate::folder::{Folder, answer};
use crate::options::{Selection, duration};
use crate::show::cpus::Classes;
use crate::show::{self, Listing};

const POLL: Duration = Duration::from_millis(25);

#[derive(Subcommand)]
pub enum Command {
    /// Offer this machine, or your part of it, to the server
    Start(Box<start::Start>),
    /// Stop workers. Their running tasks run again elsewhere, and spend no retry
    Stop {
        /// Ids, ranges, `last` or `all`
        #[arg(required = true)]
        workers: Vec<Selection>,
        /// Let running tasks finish first; returns at once
        #[arg(long)]
        drain: bool,
        /// Give up a silent worker now, and not when its lease ends. Be sure that its tasks are dead
        #[arg(long, conflicts_with = "drain")]
        lost: bool,
    },
    /// List workers
    List {
        /// Also those that have ended
        #[arg(long)]
        all: bool,
    },
    /// Show one worker
    Info {
        /// An id, or `last`
        worker: Selection,
    },
    /// Wait until N workers are connected
    Wait {
        #[arg(value_name = "N")]
        count: u64,
        /// Give up after this long
        #[arg(long, value_name = "D", value_parser = duration)]
        timeout: Option<Duration>,
    },
}

impl Command {
    pub fn execute(self, global: &Global) -> Result<u8> {
        match self {
            Self::Start(start) => return start.execute(global),
            Self::Stop { workers, drain, lost } => stop(global, &workers, drain, lost)?,
            Self::List { all } => {
                let mut workers = select(&mut Folder::open(global)?, &[Selection::All])?;
                workers.retain(|worker| all || worker.record.end.is_none());
                let mut listing = Listing::new(
                    global.json,
                    &["WORKER", "STATE", "HOST", "PID", "RUNNING", "QUEUED", "OFFERS"],
                );
                listing.page(&workers, row, object)?;
                listing.finish("no workers; start one with `berth worker start`")?;
            }
            Self::Info { worker } => {
                let folder = &mut Folder::open(global)?;
                select(folder, &[worker])?.iter().try_for_each(|worker| info(folder, worker, global.json))?
            }
            Self::Wait { count, timeout } => wait(global, count, timeout)?,
        }
        Ok(SUCCESS)
    }
}

pub fn from_id(folder: &mut Folder, first: WorkerId) -> Result<Vec<WorkerSummary>> {
    let mut workers: Vec<WorkerSummary> = Vec::new();
    loop {
        let next = workers.last().map_or(first, |last| WorkerId(last.id.0 + 1));
        match answer!(folder.read(Query::Workers(next))?, Response::Workers(page) => page) {
            page if page.is_empty() => return Ok(workers),
            page => workers.extend(page),
        }
    }
}

pub fn select(folder: &mut Folder, selections: &[Selection]) -> Result<Vec<WorkerSummary>> {
    let mut workers = from_id(folder, WorkerId(0))?;
    let last = workers.last().map(|last| last.id);
    let picks = |selection: &Selection, id: WorkerId| match selection {
        Selection::All => true,
        Selection::Last => Some(id) == last,
        Selection::Ids(ranges) => ranges.iter().any(|range| range.contains(&id.0)),
    };
    if let Some(missed) = selections.iter().find(|selection| {
        **selection != Selection::All && !workers.iter().any(|worker| picks(selection, worker.id))
    }) {
        refuse!("there is no worker {missed}");
    }
    workers.retain(|worker| selections.iter().any(|selection| picks(selection, worker.id)));
    Ok(workers)
}

pub fn history(folder: &mut Folder, query: HistoryQuery) -> Result<History> {
    Ok(answer!(folder.read(Query::History(query))?, Response::History(history) => *history))
}

fn stop(global: &Global, selections: &[Selection], drain: bool, lost: bool) -> Result<()> {
    let folder = &mut Folder::connect(global)?;
    let mut workers = select(folder, selections)?;
    // Sweeping up after a failure must not take the healthy ones along.
    workers.retain(|worker| {
        worker.record.end.is_none() && !(lost && worker.connected && selections.contains(&Selection::All))
    });
    let ids: Vec<WorkerId> = workers.iter().map(|worker| worker.id).collect();
    folder.call(&if lost {
        Request::GiveUpWorkers(ids.clone())
    } else {
        Request::StopWorkers(ids.clone(), if drain { Leave::Drain } else { Leave::Stop })
    })?;
    for worker in workers.iter().filter(|worker| !worker.connected && !lost) {
        show::warning(&format!(
            "worker {0} is silent and will hear of it if it comes back; `berth worker stop --lost {0}` gives it up",
            worker.id
        ));
    }
    while !drain
        && select(folder, &[Selection::All])?
            .iter()
            .any(|worker| worker.connected && ids.binary_search(&worker.id).is_ok())
    {
        std::thread::sleep(POLL);
    }
    if global.json {
        show::print(json!({"workers": Value::from_iter(ids.iter().map(|id| id.0))}))
    } else {
        Ok(())
    }
}

fn wait(global: &Global, count: u64, timeout: Option<Duration>) -> Result<()> {
    let (mut folder, start) = (Folder::connect(global)?, Instant::now());
    loop {
        let connected = answer!(folder.call(&Request::Status)?, Response::Status(status) => status.workers);
        if connected >= count {
            return if global.json { show::print(json!({"workers": connected})) } else { Ok(()) };
        }
        if timeout.is_some_and(|timeout| start.elapsed() >= timeout) {
            return Err(Error::System(format!(
                "only {connected} of {} connected in time",
                show::count(count, "worker")
            )));
        }
        std::thread::sleep((start.elapsed() / 20).clamp(POLL, Duration::from_secs(1)));
    }
}

pub fn state(worker: &WorkerSummary) -> &'static str {
    match (worker.record.end, worker.record.leaving) {
        (Some(WorkerEnd::Left), _) => "stopped",
        (Some(_), _) => "lost",
        (None, _) if !worker.connected => "disconnected",
        (None, Some(Leave::Drain | Leave::Exhausted)) => "draining",
        (None, Some(_)) => "stopping",
        (None, None) => "running",
    }
}

pub fn capacity(capacity: &Resources) -> String {
    let gpus = Some(capacity.gpus.whole()).filter(|gpus| *gpus > 0).map(|gpus| show::count(gpus, "GPU"));
    let custom = capacity.custom.iter().map(|(name, amount)| format!("{name}={amount}"));
    let parts = [show::count(capacity.cores.whole(), "core")]
        .into_iter()
        .chain(gpus)
        .chain([Size(capacity.memory_bytes).to_string()]);
    parts.chain(custom).collect::<Vec<_>>().join(", ")
}

fn pid(worker: &WorkerSummary) -> u32 {
    worker.record.profile.processes.first().map_or(0, |process| process.pid)
}

fn row(worker: &WorkerSummary) -> Vec<String> {
    let (profile, load) = (&worker.record.profile, [worker.running, worker.queued].map(show::number));
    let identity =
        [worker.id.to_string(), state(worker).into(), show::safe(&profile.host), pid(worker).to_string()];
    identity.into_iter().chain(load).chain([capacity(&profile.capacity)]).collect()
}

fn object(worker: &WorkerSummary) -> Value {
    let profile = &worker.record.profile;
    json!({
        "worker": worker.id.0,
        "host": profile.host,
        "pid": pid(worker),
        "state": state(worker),
        "running": worker.running,
        "queued": worker.queued,
        "cores": profile.capacity.cores.whole(),
        "cpus": cpu_numbers(&profile.cpus),
        "gpu_count": profile.capacity.gpus.whole(),
        "memory_bytes": profile.capacity.memory_bytes,
        "resources": Value::from_iter(profile.capacity.custom.iter().map(|(name, amount)| (name.as_str(), amount.as_f64()))),
        "allocation": profile.allocation,
        "deadline": worker.record.budget.end_ms.map(|end_ms| end_ms / 1000),
        "power": worker.record.budget.power.map(|power| power.0.as_f64()),
        "started_at": worker.started_ms as f64 / 1e3,
        "ended_at": worker.ended_ms.map(|ms| ms as f64 / 1e3),
    })
}

fn info(folder: &mut Folder, worker: &WorkerSummary, json: bool) -> Result<()> {
    let profile = &worker.record.profile;
    let query = HistoryQuery { worker: worker.id, focus: None, at_ms: None, is_fresh: true };
    let sample = history(folder, query)?.sample;
    let classes =
        sample.as_ref().filter(|_| worker.connected).map(|sample| Classes::new(sample, &profile.cpus, None));
    if json {
        let mut object = object(worker);
        object["use"] = classes.as_ref().map(Classes::object).into();
        return show::print(object);
    }
    let end = worker.record.end.map(|end| match end {
        WorkerEnd::Left if worker.record.leaving.is_some_and(Leave::is_for_time) => {
            "its time was up, or too short for the tasks that waited"
        }
        WorkerEnd::Left => "it stopped in good order",
        WorkerEnd::Died => "it died",
        WorkerEnd::LeaseEnded => "it was silent until its lease ended",
        WorkerEnd::GivenUp => "it was given up",
    });
    show::fields(&[
        ("worker", format!("{}, pid {} on {}", worker.id, pid(worker), show::safe(&profile.host))),
        ("state", state(worker).into()),
        ("offers", capacity(&profile.capacity)),
        ("CPUs", profile.cpus.to_string()),
        (
            "tasks",
            format!("{} running, {} queued", show::number(worker.running), show::number(worker.queued)),
        ),
        ("allocation", profile.allocation.as_ref().map(show::safe).unwrap_or_default()),
        ("deadline", worker.record.budget.end_ms.map(show::time).unwrap_or_default()),
        (
            "power",
            worker.record.budget.power.map(|power| format!("{:.1}", power.0.as_f64())).unwrap_or_default(),
        ),
        ("lease", profile.lease.map(show::duration).unwrap_or_default()),
        ("started", show::time(worker.started_ms)),
        (
            "ended",
            worker
                .ended_ms
                .zip(end)
                .map(|(when, why)| format!("{}: {why}", show::time(when)))
                .unwrap_or_default(),
        ),
    ])?;
    classes.map_or(Ok(()), |classes| classes.print())
}
