//! `berth server`

use berth_client::json;
use berth_instance::{OnSignal, Settings, Starting, Workers};
use berth_server::{Claim, Kind, Listen, Owner, Store};
use clap::Subcommand;
use serde_json::json;

use crate::detach::Detach;
use crate::error::{Error, Result, SUCCESS};
use crate::global::Global;
use crate::show;

#[derive(Subcommand)]
pub enum Command {
    /// Start the server. Workers and jobs of an earlier one carry on
    Start {
        #[command(flatten)]
        detach: Detach,
        /// Listen only here [default: every address, and a free port]
        #[arg(long, value_name = "ADDR[:PORT]", env = "BERTH_LISTEN")]
        listen: Option<Listen>,
        /// Replace a server that may still be running, such as one on a host that has gone
        #[arg(long)]
        take_over: bool,
    },
    /// Stop the server and its workers. Running tasks will run again after the next start
    Stop {
        /// Leave the workers and their tasks running, for a restart
        #[arg(long)]
        keep_workers: bool,
    },
    /// Show whether the server runs, and where
    Status,
    /// Keep what can be read of a damaged state folder, and set the damaged files aside
    Salvage,
}

impl Command {
    pub fn execute(self, global: &Global) -> Result<u8> {
        match self {
            Self::Start { detach, listen, take_over } => match detach.hand_over()? {
                Some(code) => return Ok(code),
                None => start(
                    global,
                    &detach,
                    listen.unwrap_or_default(),
                    if take_over { Claim::TakeOver } else { Claim::IfFree },
                )?,
            },
            Self::Stop { keep_workers } => stop(global, keep_workers)?,
            Self::Status => status(global)?,
            Self::Salvage => salvage(global)?,
        }
        Ok(SUCCESS)
    }
}

fn start(global: &Global, detach: &Detach, listen: Listen, claim: Claim) -> Result<()> {
    let (path, starting) = (global.path()?, Starting::begin(Workers::None, OnSignal::StopServer)?);
    let owner = Owner::claim(&path, Kind::Server, claim).map_err(|error| match &error {
        berth_server::Error::Owned { holder, .. } if holder.is_alive().is_none() => Error::System(format!(
            "{error}, last heard {} ago; if it has gone, wait {} or use --take-over",
            show::duration(holder.silent_for),
            show::duration(Owner::LEASE.saturating_sub(holder.silent_for)),
        )),
        _ => error.into(),
    })?;
    crate::logging::start();
    let instance =
        starting.serve(Store::open(owner)?, Settings { listen: Some(listen), ..Settings::default() })?;
    detach.log_to(&path.join("server.log"))?;
    let (pid, addresses) = (std::process::id(), instance.server.addresses());
    detach.ready(&match global.json {
        true => json!({"pid": pid, "addresses": addresses}).to_string(),
        false => {
            format!("server started (pid {pid}) in {}, listening on {}", path.display(), addresses.join(", "))
        }
    })?;

    Ok(instance.server.finish(|_| Ok(()))?)
}

fn stop(global: &Global, keep_workers: bool) -> Result<()> {
    let pid = global.connect()?.stop_server(!keep_workers)?;
    if global.json { show::print(json!({"pid": pid})) } else { Ok(()) }
}

fn status(global: &Global) -> Result<()> {
    let mut folder = global.connect()?;
    let status = folder.status()?;
    if global.json {
        return show::json(json::Server::of(status, &folder.path));
    }
    show::fields(&[
        (
            "server",
            format!(
                "version {}, pid {} on {}, up for {}",
                status.version,
                status.pid,
                show::safe(&status.host),
                show::since(status.started_ms, None)
            ),
        ),
        ("folder", show::safe(folder.path.as_os_str().as_encoded_bytes())),
        ("addresses", status.addresses.join(", ")),
        ("workers", show::number(status.workers)),
        ("open jobs", show::counts(&status.counts)),
        ("trouble", status.trouble.unwrap_or_default()),
    ])
}

fn salvage(global: &Global) -> Result<()> {
    let path = global.path()?;
    if !path.is_dir() {
        return Err(berth_server::Error::NoStore(path).into());
    }
    let salvaged = Store::salvage(Owner::claim(&path, Kind::Server, Claim::IfFree)?)?;
    let ids = |jobs: &[berth_core::JobId]| jobs.iter().map(|job| job.0).collect::<Vec<_>>();
    let (lost, reopened) = (ids(&salvaged.jobs_lost), ids(&salvaged.jobs_reopened));
    let [results_lost, held, cut_short] =
        [&salvaged.results_lost, &salvaged.jobs_held, &salvaged.jobs_cut_short].map(|jobs| ids(jobs));
    let paused: Vec<u64> = salvaged.queues_paused.iter().map(|queue| queue.0).collect();
    if global.json {
        return show::print(
            json!({"kept": salvaged.jobs_kept, "lost": lost, "reopened": reopened, "results_lost": results_lost, "held": held, "cut_short": cut_short, "paused_queues": paused, "set_aside": salvaged.set_aside.to_string_lossy()}),
        );
    }
    let list = |ids: &[u64]| ids.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
    show::fields(&[
        ("jobs kept", show::number(salvaged.jobs_kept)),
        ("jobs lost", list(&lost)),
        ("jobs whose tasks run again, unless known to have succeeded", list(&reopened)),
        ("jobs that may have lost values of `berth results`", list(&results_lost)),
        ("jobs whose holds and changes may be lost, held until `berth job release`", list(&held)),
        ("jobs that were submitted open, and now count as cut short", list(&cut_short)),
        ("allocation queues paused until `berth alloc resume`", list(&paused)),
        ("the damaged files are in", salvaged.set_aside.display().to_string()),
    ])
}
