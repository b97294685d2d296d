//! `berth worker`

mod start;

use std::time::{Duration, Instant};

use berth_client::json;
use berth_core::WorkerId;
use berth_core::protocol::Leave;
use berth_core::server::WorkerEnd;
use berth_wire::api::{HistoryQuery, WorkerSummary};
use clap::Subcommand;
use serde_json::{Value, json};

use crate::error::{Error, Result, SUCCESS};
use crate::global::Global;
use crate::options::{Selection, duration};
use crate::show::cpus::Classes;
use crate::show::{self, Listing};
use berth_client::Folder;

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
    /// Give tasks again to workers that were found sick
    Resume {
        /// Ids, ranges, `last` or `all`
        #[arg(required = true)]
        workers: Vec<Selection>,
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
            Self::Resume { workers } => resume(global, &workers)?,
            Self::List { all } => {
                let mut workers = global.open()?.workers(&[Selection::All])?;
                workers.retain(|worker| all || worker.record.end.is_none());
                let mut listing = Listing::new(
                    global.json,
                    &["WORKER", "STATE", "HOST", "PID", "RUNNING", "QUEUED", "OFFERS"],
                );
                listing.page(&workers, row, json::Worker::from)?;
                listing.finish("no workers; start one with `berth worker start`")?;
                (!global.json).then(|| show::workers::warn_of_sick(&workers));
            }
            Self::Info { worker } => {
                let folder = &mut global.open()?;
                folder.workers(&[worker])?.iter().try_for_each(|worker| info(folder, worker, global.json))?
            }
            Self::Wait { count, timeout } => wait(global, count, timeout)?,
        }
        Ok(SUCCESS)
    }
}

fn stop(global: &Global, selections: &[Selection], drain: bool, lost: bool) -> Result<()> {
    let folder = &mut global.connect()?;
    let mut workers = folder.workers(selections)?;
    // Sweeping up after a failure must not take the healthy ones along.
    workers.retain(|worker| {
        worker.record.end.is_none() && !(lost && worker.connected && selections.contains(&Selection::All))
    });
    let ids: Vec<WorkerId> = workers.iter().map(|worker| worker.id).collect();
    match lost {
        true => folder.give_up_workers(ids.clone())?,
        false => folder.stop_workers(ids.clone(), if drain { Leave::Drain } else { Leave::Stop })?,
    }
    for worker in workers.iter().filter(|worker| !worker.connected && !lost) {
        show::warning(&format!(
            "worker {0} is silent and will hear of it if it comes back; `berth worker stop --lost {0}` gives it up",
            worker.id
        ));
    }
    while !drain
        && folder
            .workers(&[Selection::All])?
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

fn resume(global: &Global, selections: &[Selection]) -> Result<()> {
    let folder = &mut global.connect()?;
    let mut workers = folder.workers(selections)?;
    workers.retain(|worker| worker.record.end.is_none() && worker.record.sickness.is_some());
    folder.resume_workers(workers.iter().map(|worker| worker.id).collect())?;
    if global.json {
        return show::print(json!({"workers": Value::from_iter(workers.iter().map(|worker| worker.id.0))}));
    }
    workers.iter().for_each(|worker| show::say(&format!("worker {} takes tasks again", worker.id)));
    workers.is_empty().then(|| show::say("none of these workers is sick"));
    Ok(())
}

fn wait(global: &Global, count: u64, timeout: Option<Duration>) -> Result<()> {
    let (mut folder, start) = (global.connect()?, Instant::now());
    loop {
        let connected = folder.status()?.workers;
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

fn row(worker: &WorkerSummary) -> Vec<String> {
    let (profile, load) = (&worker.record.profile, [worker.running, worker.queued].map(show::number));
    let identity =
        [worker.id.to_string(), worker.state().into(), show::safe(&profile.host), worker.pid().to_string()];
    identity.into_iter().chain(load).chain([show::capacity(&profile.capacity)]).collect()
}

fn info(folder: &mut Folder, worker: &WorkerSummary, json: bool) -> Result<()> {
    let profile = &worker.record.profile;
    let query = HistoryQuery { worker: worker.id, focus: None, at_ms: None, is_fresh: true };
    let sample = folder.history(query)?.sample;
    let classes =
        sample.as_ref().filter(|_| worker.connected).map(|sample| Classes::new(sample, &profile.cpus, None));
    if json {
        let mut object = json!(json::Worker::from(worker));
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
        ("worker", format!("{}, pid {} on {}", worker.id, worker.pid(), show::safe(&profile.host))),
        ("state", worker.state().into()),
        (
            "sick",
            worker
                .record
                .sickness
                .as_ref()
                .map(|sickness| show::safe(format!("it {sickness}")))
                .unwrap_or_default(),
        ),
        ("offers", show::capacity(&profile.capacity)),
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
        (
            "limits",
            profile
                .cgroup
                .as_ref()
                .map_or("by polling".into(), |folder| format!("by the cgroup {}", show::safe(folder))),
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
