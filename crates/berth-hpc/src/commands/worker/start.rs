//! `berth worker start`: this process becomes the worker's guardian.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use berth_core::protocol::Leave;
use berth_core::worker::Exit;
use berth_wire::api::{Request, Role};
use berth_wire::{Access, Connection, identity};
use berth_worker::signals::Stops;
use berth_worker::{Config, Guardian, News};
use clap::Args;
use serde_json::json;

use super::capacity;
use crate::cli::Global;
use crate::detach::Detach;
use crate::error::{Error, Result, SUCCESS, stopped_by};
use crate::folder::Folder;
use crate::options::{MachineOptions, duration};
use crate::show;

/// How long a guardian tries to tell the server that its worker has died.
const OBITUARY_TIME: Duration = Duration::from_secs(30);

#[derive(Args)]
pub struct Start {
    #[command(flatten)]
    detach: Detach,
    /// Exit after this long with no task [default: never]
    #[arg(long, value_name = "D", value_parser = duration)]
    idle_timeout: Option<Duration>,
    /// How long to go on without the server; its tasks are not run elsewhere before that
    #[arg(long, value_name = "D", value_parser = lease, default_value = "15m")]
    reconnect: Duration,
    #[command(flatten)]
    machine: MachineOptions,
}

fn lease(text: &str) -> std::result::Result<Duration, String> {
    Some(duration(text)?).filter(|lease| lease.as_secs() >= 1).ok_or("it must be at least 1s".into())
}

impl Start {
    pub fn execute(self, global: &Global) -> Result<u8> {
        if let Some(code) = self.detach.hand_over()? {
            return Ok(code);
        }
        let (machine, path) = (self.machine.machine()?, Folder::connect(global)?.path);
        // A client may have got there by the local socket, which workers do not use.
        Connection::dial(&Access::read(&path)?, Role::Client)
            .map_err(|error| Error::System(format!("cannot reach the server over the network: {error}")))?;
        let (host, offer) = (identity::host(), capacity(&machine.capacity()));
        let log = path.join(format!("worker-{host}.log"));
        self.detach.log_to(&log)?;

        let (signals, token) = (Stops::block()?, identity::token()?);
        let folder = path.as_os_str().as_bytes().to_vec().into();
        let config =
            Config { machine, folder, token, lease: Some(self.reconnect), idle_timeout: self.idle_timeout };
        let (guardian, mut remote) = Guardian::start(&config, None)?;
        let first_signal = Arc::new(OnceLock::new());
        let first = first_signal.clone();
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            while let Ok(signal) = signals.wait() {
                remote.leave(if first.set(signal).is_ok() { Leave::Stop } else { Leave::Kill });
            }
        })?;

        let mut joined = false;
        let end = guardian.watch(|News::Joined(id)| {
            let pid = std::process::id();
            if std::mem::replace(&mut joined, true) {
                return show::say(&format!("worker {id} has found the server again"));
            }
            // The worker is worth more than the message.
            let _ = match global.json {
                true => self.detach.ready(&json!({"worker": id.0, "host": host, "pid": pid}).to_string()),
                false => {
                    self.detach.ready(&format!("worker {id} started (pid {pid}) on {host} with {offer}"))
                }
            };
        })?;
        let why = match (end, first_signal.get()) {
            (Ok(_), Some(signal)) => return Ok(stopped_by(*signal)),
            (Ok(Exit::Left), None) => return Ok(SUCCESS),
            (Ok(Exit::CutOff), None) => {
                "the worker could not reach the server, and has stopped its tasks".to_owned()
            }
            (Ok(Exit::Dismissed), None) => {
                "the server has given this worker up, so it has stopped its tasks".to_owned()
            }
            (Err(status), _) => {
                report_death(&path, token, &first_signal);
                format!("the worker died ({status}); its tasks have been ended")
            }
        };
        if !joined {
            self.detach.failed(&format!("{why}; see {}", log.display()));
        }
        Err(Error::System(why))
    }
}

/// Spares the dead worker's tasks the wait for its lease.
fn report_death<T>(path: &Path, token: u64, signal: &OnceLock<T>) {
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
