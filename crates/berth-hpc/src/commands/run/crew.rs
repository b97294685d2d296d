//! A run's workers, and the signals that stop them. Each has a thread of its own, since the main
//! thread prints and may block on that for as long as the reader likes.

use std::os::unix::net::UnixStream;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use berth_core::protocol::Leave;
use berth_server::Handle;
use berth_worker::signals::{FirstStop, Stops};
use berth_worker::surroundings::Surroundings;
use berth_worker::{Config, Guardian, Remote};
use nix::sys::signal::Signal;

use super::supervise::Event;
use crate::error::{Error, Result, stopped_by};
use crate::spread::Launchers;

/// How long a stopped run waits for a reader that takes no output.
const READER_PATIENCE: Duration = Duration::from_secs(3);

pub enum Workers {
    /// One, on this machine, joined by a socket pair. This process is its guardian.
    Local(Box<Config>),
    /// So many, started by these commands, which connect over the network.
    Remote(usize, Vec<Command>),
}

#[derive(Default)]
pub struct Crew {
    local: Option<(u64, Mutex<Remote>)>,
    server: OnceLock<Handle>,
    signal: Arc<FirstStop>,
    server_has_stopped: AtomicBool,
}

/// What remains to be done once the store is open.
pub enum Pending {
    Link(UnixStream),
    Launch(usize, Vec<Command>),
}

impl Crew {
    /// A local worker gets ready while the store is opened.
    pub fn gather(
        workers: Workers,
        surroundings: Arc<Surroundings>,
        events: &Sender<Event>,
    ) -> Result<(Arc<Self>, Pending)> {
        let signals = Stops::block()?;
        let (crew, pending) = match workers {
            Workers::Remote(count, commands) => (Arc::<Self>::default(), Pending::Launch(count, commands)),
            Workers::Local(config) => {
                let (link, theirs) = UnixStream::pair()?;
                let (guardian, remote) = Guardian::start(&config, Some(theirs))
                    .map_err(|error| Error::System(format!("cannot start the worker: {error}")))?;
                let crew =
                    Arc::new(Self { local: Some((config.token, Mutex::new(remote))), ..Self::default() });
                crew.watch(events, |_| match guardian.watch(drop) {
                    Ok(Ok(_)) => None,
                    Ok(Err(status)) => Some(format!("the worker died ({status}); its tasks have been ended")),
                    Err(error) => Some(error.to_string()),
                })?;
                (crew, Pending::Link(link))
            }
        };
        let (ours, events) = (crew.clone(), events.clone());
        signals.relay(surroundings, crew.signal.clone(), move |leave| {
            ours.send_off(leave);
            let _ = events.send(Event::Signalled);
        })?;
        Ok((crew, pending))
    }

    /// `until_gone` returns when no worker is left, with what went wrong.
    fn watch(
        self: &Arc<Self>,
        events: &Sender<Event>,
        until_gone: impl FnOnce(&Self) -> Option<String> + Send + 'static,
    ) -> Result<()> {
        let (ours, events) = (self.clone(), events.clone());
        std::thread::Builder::new().name("guardian".into()).spawn(move || {
            let _ = events.send(Event::WorkersGone(until_gone(&ours)));
            // No task is left, and those whose output has not been printed will run again.
            let (signal, leave) = *ours.signal.wait();
            std::thread::sleep(READER_PATIENCE);
            std::process::exit(stopped_by(signal, leave).into());
        })?;
        Ok(())
    }

    pub fn join(
        self: &Arc<Self>,
        server: Handle,
        launchers: Vec<Command>,
        events: &Sender<Event>,
    ) -> Result<()> {
        self.server.get_or_init(|| server);
        if self.local.is_some() {
            return Ok(());
        }
        let launchers = Launchers::start(launchers)?;
        self.watch(events, |crew| {
            launchers.wait(|| crew.server_has_stopped.load(Ordering::Relaxed));
            None
        })
    }

    pub fn signal(&self) -> Option<(Signal, Leave)> {
        self.signal.get().copied()
    }

    /// A local worker is told directly, which works also when the store does not.
    pub fn send_off(&self, leave: Leave) {
        match (&self.local, self.server.get()) {
            (Some((_, remote)), _) => remote.lock().unwrap_or_else(PoisonError::into_inner).leave(leave),
            (None, server) => server.into_iter().for_each(|server| server.send_off(leave)),
        }
    }

    pub fn server_stopped(&self) {
        self.server_has_stopped.store(true, Ordering::Relaxed);
        self.send_off(Leave::Kill);
    }

    /// Of a local worker, we know that nothing runs any more.
    pub fn workers_gone(&self) {
        if let Some(server) = self.server.get() {
            self.local.iter().for_each(|(token, _)| server.worker_died(*token));
            server.stop(false);
        }
    }
}
