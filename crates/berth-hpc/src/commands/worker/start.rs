//! `berth worker start`: this process becomes the worker's guardian.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use berth_core::protocol::Leave;
use berth_core::worker::Exit;
use berth_host::identity;
use berth_topo::Machine;
use berth_wire::api::{Request, Role};
use berth_wire::{Access, Connection};
use berth_worker::signals::{FirstStop, Stops};
use berth_worker::surroundings::Surroundings;
use berth_worker::{Config, Guardian, News};
use clap::Args;
use serde_json::json;

use super::{capacity, select};
use crate::cli::Global;
use crate::detach::Detach;
use crate::error::{Error, Result, SUCCESS, stopped_by};
use crate::folder::Folder;
use crate::options::{MachineOptions, Selection, StayOptions, TimeOptions};
use crate::show;
use crate::spread::{Launchers, Nodes};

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
    #[command(flatten)]
    machine: MachineOptions,
    #[command(flatten)]
    time: TimeOptions,
    #[command(flatten)]
    stay: StayOptions,
}

impl Start {
    pub fn execute(mut self, global: &Global) -> Result<u8> {
        if let Some(code) = self.detach.hand_over()? {
            return Ok(code);
        }
        self.time.fix_end(None);
        let surroundings = Surroundings::detect();
        // A launcher starts one on every node of the allocation.
        let is_one_of_many =
            self.of_run || surroundings.allocations.first().is_some_and(|own| own.is_inside_step());
        if is_one_of_many && self.machine.leaves_out_this_host() {
            return Ok(SUCCESS);
        }
        let machine = self.machine.like_other_nodes()?;
        let path = crate::folder::path(global)?;
        let mut folder = match Folder::connect_to(path.clone()) {
            // A short job can be over before its last worker has started.
            Err(_)
                if self.of_run
                    && berth_server::Store::exists(&path)
                    && berth_server::Owner::last(&path)?.is_none() =>
            {
                return Ok(SUCCESS);
            }
            folder => folder?,
        };
        if let Some(nodes) = self.all_nodes.then(|| Nodes::of_allocation(&surroundings)).flatten() {
            return self.on_all_nodes(&nodes, &mut folder, surroundings.name(), global.json);
        }
        let machine = if self.machine.leaves_out_this_host() { self.machine.machine()? } else { machine };
        if !self.of_run {
            // A client may have got there by the local socket, which workers do not use.
            Connection::dial(&Access::read(&path)?, Role::Client).map_err(|error| {
                Error::System(format!("cannot reach the server over the network: {error}"))
            })?;
            warn_of_neighbour(&mut folder, &machine, &surroundings)?;
        }
        drop(folder);
        self.guard(machine, surroundings, &path, global.json)
    }

    fn on_all_nodes(
        &self,
        nodes: &Nodes,
        folder: &mut Folder,
        allocation: Option<String>,
        json: bool,
    ) -> Result<u8> {
        let commands = nodes
            .launchers(&folder.path, [self.machine.flags(), self.time.flags(), self.stay.flags()].concat())?;
        let last_before = select(folder, &[Selection::All])?.last().map(|worker| worker.id);
        let log = folder.path.join(format!("worker-{}.log", identity::host()));
        self.detach.log_to(&log)?;
        let mut announced = false;
        let all_succeeded = Launchers::start(commands)?.wait(|| {
            let workers =
                if announced { Vec::new() } else { select(folder, &[Selection::All]).unwrap_or_default() };
            let ours = workers.iter().filter(|worker| {
                Some(worker.id) > last_before && worker.record.profile.allocation == allocation
            });
            let ids: Vec<u64> = ours.map(|worker| worker.id.0).collect();
            if ids.len() >= self.machine.count_used(nodes.names()) {
                let words = format!(
                    "{} started (pid {})",
                    show::count(ids.len() as u64, "worker"),
                    std::process::id()
                );
                announced = true;
                let _ = self.detach.ready(&if json {
                    json!({"workers": ids, "pid": std::process::id()}).to_string()
                } else {
                    words
                });
            } else if !announced {
                std::thread::sleep(Duration::from_millis(200));
            }
            false
        });
        if !announced {
            self.detach.failed(&format!("not all workers have started; see {}", log.display()));
        }
        if all_succeeded {
            Ok(SUCCESS)
        } else {
            Err(Error::System("a worker or its launcher has failed".into()))
        }
    }

    fn guard(&self, machine: Machine, surroundings: Surroundings, path: &Path, json: bool) -> Result<u8> {
        let (host, offer) = (identity::host(), capacity(&machine.capacity()));
        let log = path.join(format!("worker-{host}.log"));
        self.detach.log_to(&log)?;
        let (signals, token) = (Stops::block()?, identity::token()?);
        let config = Config {
            machine,
            folder: path.as_os_str().as_bytes().to_vec().into(),
            token,
            lease: Some(self.stay.lease(self.of_run)),
            idle_timeout: self.stay.idle_timeout,
            overrides: self.time.overrides().within(self.machine.end_ms()),
            of_run: self.of_run,
            passed_on: Vec::new(),
        };
        let (guardian, remote) = Guardian::start(&config, None)?;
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
                report_death(path, token, &first_signal);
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
        select(folder, &[Selection::All])?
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
    while Folder::connect_to(path.to_owned())
        .and_then(|mut folder| folder.call(&Request::WorkerDied(token)))
        .is_err()
    {
        if start.elapsed() > OBITUARY_TIME || signal.get().is_some() {
            return;
        }
        std::thread::sleep(Duration::from_millis(500));
    }
}
