//! Stopping an instance, which works from any thread: the main one may be blocked, for as long as the
//! reader of its output likes.

use std::process::ExitStatus;
use std::sync::mpsc::Sender;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use berth_core::protocol::Leave;
use berth_core::worker::Exit;
use berth_server::{Handle, Notice};
use berth_worker::Remote;
use berth_worker::signals::{FirstStop, Stops};
use berth_worker::surroundings::Surroundings;
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use crate::error::Result;

/// A server that is about to start has done so after this.
const STARTING_TIME: Duration = Duration::from_secs(1);

pub enum Event {
    Server(Notice),
    /// With [`OnSignal::Report`].
    Signal(Signal),
    /// With [`OnSignal::StopWorkers`]: a signal has been passed on.
    Stopping,
    /// With how a local one has left, or why it has not left in good order.
    WorkersGone(Result<Option<Exit>>),
    /// Of a nested instance's command.
    CommandEnded(std::io::Result<ExitStatus>),
    Warning(String),
}

/// What the signals that ask a process to stop are to do.
pub enum OnSignal {
    /// Workers leave as their allocation's signals say, and a second signal kills tasks.
    StopWorkers(Arc<Surroundings>),
    /// A login node that shuts down sends TERM. That must not cost the allocations their work.
    StopServer,
    Report,
}

#[derive(Default)]
pub struct Control {
    /// A local worker's token, and the line to it.
    pub(crate) local: Option<(u64, Mutex<Remote>)>,
    pub(crate) server: OnceLock<Handle>,
    pub(crate) server_has_stopped: OnceLock<()>,
    pub(crate) workers_are_gone: OnceLock<()>,
    first_signal: Arc<FirstStop>,
}

impl Control {
    pub(crate) fn with_local(token: u64, remote: Remote) -> Self {
        Self { local: Some((token, Mutex::new(remote))), ..Self::default() }
    }

    pub(crate) fn relay(
        self: Arc<Self>,
        signals: Stops,
        on_signal: OnSignal,
        events: Sender<Event>,
    ) -> Result<()> {
        let thread = std::thread::Builder::new().name("signals".into());
        match on_signal {
            OnSignal::StopWorkers(surroundings) => {
                signals.relay(surroundings, self.first_signal.clone(), move |leave| {
                    self.send_off(leave);
                    let _ = events.send(Event::Stopping);
                })?
            }
            OnSignal::StopServer => {
                _ = thread.spawn(move || signals.wait().map(|_| self.server.wait().stop(false)))?
            }
            OnSignal::Report => {
                _ = thread.spawn(move || {
                    while signals.wait().is_ok_and(|signal| events.send(Event::Signal(signal)).is_ok()) {}
                })?
            }
        }
        Ok(())
    }

    /// The first signal that has stopped the workers, and what it meant.
    pub fn signal(&self) -> Option<(Signal, Leave)> {
        self.first_signal.get().copied()
    }

    /// Returns when such a signal has come, and no task is left.
    pub fn await_interruption(&self) -> (Signal, Leave) {
        let first = *self.first_signal.wait();
        // Until there is a server, as while a resumed run waits out a lease, no remote worker has been started.
        if self.local.is_none() && self.server.get().is_none() {
            std::thread::sleep(STARTING_TIME);
        }
        if self.local.is_some() || self.server.get().is_some() {
            self.workers_are_gone.wait();
        }
        first
    }

    /// A local worker is told directly, which works also when the store does not.
    pub fn send_off(&self, leave: Leave) {
        match (&self.local, self.server.get()) {
            (Some((_, remote)), _) => remote.lock().leave(leave),
            (None, server) => server.into_iter().for_each(|server| server.send_off(leave)),
        }
    }
}
