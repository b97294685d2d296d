//! `berth worker start`: this process becomes the worker's guardian.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use berth_client::Folder;
use berth_core::WorkerId;
use berth_core::protocol::Leave;
use berth_core::worker::Exit;
use berth_host::identity;
use berth_instance::attendance::{Attendance, GrantCheck, Holdings};
use berth_instance::{Nodes, handover, succession, worker_config};
use berth_topo::Machine;
use berth_wire::api::Role;
use berth_wire::{Access, Connection};
use berth_worker::signals::{FirstStop, Stops};
use berth_worker::surroundings::Surroundings;
use berth_worker::{Config, Guardian, News};
use clap::Args;
use serde_json::json;

use crate::detach::Detach;
use crate::error::{Error, Result, SUCCESS, stopped_by};
use crate::global::Global;
use crate::options::{LeavingOptions, MachineOptions, Selection, TimeOptions};
use crate::show;

/// How long a guardian tries to tell the server that its worker has died.
const OBITUARY_TIME: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Start {
    #[command(flatten)]
    detach: Detach,
    /// Start a worker on every node of this allocation, through the batch system's launcher
    #[arg(long)]
    all_nodes: bool,
    /// Set by a `berth run` that starts it on another node.
    #[arg(long, hide = true)]
    of_run: bool,
    /// Kill all tasks when standard input ends.
    #[arg(long, hide = true)]
    until_eof: bool,
    /// Start again with the variables in this file.
    #[arg(long, hide = true)]
    handover: Option<PathBuf>,
    #[command(flatten)]
    machine: MachineOptions,
    #[command(flatten)]
    time: TimeOptions,
    #[command(flatten)]
    leaving: LeavingOptions,
}

impl Start {
    pub fn execute(mut self, global: &Global) -> Result<u8> {
        if let Some(code) = self.detach.hand_over()? {
            return Ok(code);
        }
        self.handover.as_deref().map(handover::take).transpose()?;
        self.time.fix_end(None);
        let surroundings = Surroundings::detect();
        // A launcher starts one on every node of the allocation.
        let is_one_of_many =
            self.of_run || surroundings.allocations.first().is_some_and(|own| own.is_inside_step());
        if is_one_of_many && self.machine.leaves_out_this_host() {
            return Ok(SUCCESS);
        }
        let machine = self.machine.like_other_nodes()?;
        let path = global.path()?;
        // A short job can be over before its last worker has started.
        let is_late = || self.of_run && berth_server::Store::exists(&path) && !Access::path(&path).exists();
        let mut folder = match (!is_late()).then(|| Folder::connect(path.clone(), show::tell)) {
            Some(folder) if folder.is_ok() || !is_late() => folder?,
            _ => return Ok(SUCCESS),
        };
        if let Some(nodes) = self.all_nodes.then(|| Nodes::of_allocation(&surroundings, show::tell)).flatten()
        {
            return self.on_all_nodes(&nodes, &mut folder, &surroundings, global.json);
        }
        let machine = if self.machine.leaves_out_this_host() { self.machine.machine()? } else { machine };
        if !self.of_run {
            // A client may have got there by the local socket, which workers do not use.
            Connection::dial(&Access::read(&path)?, Role::Client).map_err(|error| {
                Error::System(format!("cannot reach the server over the network: {error}"))
            })?;
            warn_of_neighbour(&mut folder, &machine, &surroundings)?;
            self.check_grant(&machine, &surroundings);
        }
        drop(folder);
        self.guard(machine, surroundings, &path, global.json)
    }

    fn check_grant(&self, machine: &Machine, surroundings: &Surroundings) {
        let (capacity, threads) =
            (machine.capacity(), machine.cores().iter().map(|core| core.cpus.len() as u64).sum());
        let held = Holdings { cores: capacity.cores.whole(), threads, gpus: capacity.gpus.whole() };
        let allocation = surroundings.allocations.first();
        if let Some(warning) =
            GrantCheck::new(allocation, &self.machine, false).and_then(|check| check.compare(held))
        {
            show::warning(&warning);
        }
        let nodes = allocation
            .filter(|own| !own.is_inside_step() && !self.machine.is_narrowed())
            .and_then(|own| own.nodes().ok());
        if let Some(nodes) = nodes.filter(|nodes| nodes.len() > 1) {
            show::note(&format!(
                "this uses one of the allocation's {} nodes; --all-nodes uses all",
                nodes.len()
            ));
        }
    }

    fn on_all_nodes(
        &self,
        nodes: &Nodes,
        folder: &mut Folder,
        surroundings: &Surroundings,
        json: bool,
    ) -> Result<u8> {
        let launch = nodes
            .launch(&folder.path, [self.machine.flags(), self.time.flags(), self.leaving.flags()].concat())?;
        let first = WorkerId(folder.workers(&[Selection::All])?.last().map_or(0, |worker| worker.id.0 + 1));
        let check = GrantCheck::new(surroundings.allocations.first(), &self.machine, true);
        let mut attendance =
            Attendance::new(self.machine.count_used(nodes.names()), check, launch.where_errors_are());
        let (log, allocation, pid) =
            (handover::log_path(&folder.path), surroundings.name(), std::process::id());
        self.detach.log_to(&log)?;
        let mut announced = false;
        let all_succeeded = launch.start()?.wait(|| {
            if announced {
                return false;
            }
            let mut ours = folder.workers_from(first).unwrap_or_default();
            ours.retain(|worker| succession::is_one_job(&worker.record.profile.allocation, &allocation));
            for worker in &ours {
                attendance.enter(&worker.record.profile).inspect(|warning| self.detach.warn(warning));
            }
            announced = attendance.is_complete();
            if announced {
                let _ = self.detach.ready(&match json {
                    true => {
                        json!({"workers": Vec::from_iter(ours.iter().map(|worker| worker.id.0)), "pid": pid})
                            .to_string()
                    }
                    false => format!("{} started (pid {pid})", show::count(ours.len() as u64, "worker")),
                });
            } else if attendance.patience_left().is_some_and(|left| left.is_zero()) {
                attendance.missing().inspect(|warning| self.detach.warn(warning));
            } else {
                std::thread::sleep(Duration::from_millis(200));
            }
            false
        });
        if !announced {
            attendance.missing().inspect(|warning| self.detach.warn(warning));
            self.detach.failed(&format!("not all workers have started; see {}", log.display()));
        }
        if all_succeeded {
            Ok(SUCCESS)
        } else {
            Err(Error::System("a worker or its launcher has failed".into()))
        }
    }

    fn guard(&self, machine: Machine, surroundings: Surroundings, path: &Path, json: bool) -> Result<u8> {
        let (host, offer) = (identity::host(), show::capacity(&machine.capacity()));
        let log = handover::log_path(path);
        self.detach.log_to(&log)?;
        let signals = Stops::block()?;
        let config = Config {
            lease: Some(self.leaving.lease(self.of_run)),
            idle_timeout: self.leaving.idle_timeout,
            of_run: self.of_run,
            ..worker_config(machine, path, self.time.overrides().within(self.machine.end_ms()))?
        };
        let (guardian, remote) = Guardian::start(&config, None).map_err(berth_instance::Error::Worker)?;
        let remote = Arc::new(Mutex::new(remote));
        let send_off = move |leave| remote.lock().unwrap_or_else(PoisonError::into_inner).leave(leave);
        if self.until_eof {
            let send_off = send_off.clone();
            std::thread::Builder::new().name("input".into()).spawn(move || {
                let _ = std::io::copy(&mut std::io::stdin(), &mut std::io::sink());
                send_off(Leave::Kill);
            })?;
        }
        let first_signal = Arc::new(FirstStop::new());
        signals.relay(Arc::new(surroundings), first_signal.clone(), send_off)?;

        let mut joined = false;
        let end = guardian.watch(|News::Joined(id)| {
            let pid = std::process::id();
            if std::mem::replace(&mut joined, true) {
                return show::say(&format!("worker {id} has found the server again"));
            }
            // The worker is worth more than the message.
            let _ = match json {
                true => self.detach.ready(&json!({"worker": id.0, "host": host, "pid": pid}).to_string()),
                false => {
                    self.detach.ready(&format!("worker {id} started (pid {pid}) on {host} with {offer}"))
                }
            };
        })?;
        let why = match (end, first_signal.get()) {
            // The run says what became of the job. A launcher would only add noise about exit codes.
            (Ok(_), _) if self.of_run => return Ok(SUCCESS),
            (Ok(_), Some((signal, leave))) => return Ok(stopped_by(*signal, *leave)),
            (Ok(Exit::Left), None) => return Ok(SUCCESS),
            (Ok(Exit::OutOfTime), None) => {
                show::say(&format!(
                    "the worker on {host} has stopped: its time is up, or too short for the tasks that wait"
                ));
                return Ok(SUCCESS);
            }
            (Ok(Exit::Unreachable), None) => {
                "the worker could not reach the server, and has stopped its tasks".to_owned()
            }
            (Ok(Exit::Dismissed), None) => {
                "the server has given this worker up, so it has stopped its tasks".to_owned()
            }
            (Err(status), _) => {
                report_death(path, config.token, &first_signal);
                format!("the worker died ({status}); its tasks have been ended")
            }
        };
        if !joined {
            self.detach.failed(&format!("{why}; see {}", log.display()));
        }
        Err(Error::System(why))
    }
}

/// In an allocation, the batch system sees to that, and thousands of workers should not each list all others.
fn warn_of_neighbour(folder: &mut Folder, machine: &Machine, surroundings: &Surroundings) -> Result<()> {
    let workers = if machine.described || surroundings.name().is_some() {
        Vec::new()
    } else {
        folder.workers(&[Selection::All])?
    };
    let shares = |worker: &&berth_wire::api::WorkerSummary| {
        worker.connected
            && worker.record.profile.host == identity::host()
            && worker.record.profile.cpus.intersects(&machine.topology.allowed)
    };
    if let Some(other) = workers.iter().find(shares) {
        show::warning(&format!(
            "worker {} manages some of the same CPUs, so their tasks will share them; see --use-cpus",
            other.id
        ));
    }
    Ok(())
}

/// Spares the dead worker's tasks the wait for its lease.
fn report_death(path: &Path, token: u64, signal: &FirstStop) {
    let start = Instant::now();
    while Folder::connect(path.to_owned(), show::tell)
        .and_then(|mut folder| folder.report_death(token))
        .is_err()
    {
        if start.elapsed() > OBITUARY_TIME || signal.get().is_some() {
            return;
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}
