//! A run from its first task to its last: a server and a worker, joined by a socket pair.
//!
//! This process is the server and the worker's guardian. Its main thread prints, and may block on
//! that for as long as the reader likes; signals, the worker and the store have threads of their own.

use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::ExitStatus;
use std::sync::{Arc, Mutex, OnceLock, PoisonError, mpsc};
use std::time::{Duration, Instant};

use berth_core::protocol::Leave;
use berth_core::server::{Commit, Output};
use berth_core::worker::Exit;
use berth_core::{Counts, State};
use berth_server::{Committed, Instance, Notice, Store};
use berth_topo::Machine;
use berth_worker::signals::Stops;
use berth_worker::{Guardian, Remote};
use nix::sys::signal::Signal;

use super::printer::Printer;
use crate::error::{Error, Result, stopped_by};
use crate::show::{self, Progress};

/// How long a run with nothing running waits for room on a full disk.
const DISK_PATIENCE: Duration = Duration::from_secs(10);
/// How long a stopped run waits for a reader that takes no output.
const READER_PATIENCE: Duration = Duration::from_secs(3);
/// How many failed tasks are named at the end.
const FAILURES_NAMED: usize = 10;

enum Event {
    Server(Notice),
    Signalled,
    WorkerEnded(std::io::Result<std::result::Result<Exit, ExitStatus>>),
}

/// The worker, which gets ready while the store is opened.
pub struct Engine {
    link: UnixStream,
    token: u64,
    remote: Arc<Mutex<Remote>>,
    signal: Arc<OnceLock<Signal>>,
    events: (mpsc::Sender<Event>, mpsc::Receiver<Event>),
}

pub struct Ending {
    pub instance: Instance,
    pub signal: Option<Signal>,
    pub error: Option<Error>,
    /// The indexes of the first tasks that failed.
    pub failures: Vec<u64>,
}

fn tell(remote: &Mutex<Remote>, leave: Leave) {
    remote.lock().unwrap_or_else(PoisonError::into_inner).leave(leave);
}

impl Engine {
    pub fn start(machine: Machine, folder: &Path) -> Result<Self> {
        let signals = Stops::block()?;
        let (token, (link, theirs)) = (berth_wire::identity::token()?, UnixStream::pair()?);
        let config = berth_worker::Config {
            machine,
            folder: folder.as_os_str().as_bytes().to_vec().into(),
            token,
            lease: None,
            idle_timeout: None,
        };
        let (guardian, remote) = Guardian::start(&config, Some(theirs))
            .map_err(|error| Error::System(format!("cannot start the worker: {error}")))?;
        let engine = Self {
            link,
            token,
            remote: Arc::new(Mutex::new(remote)),
            signal: Arc::default(),
            events: mpsc::channel(),
        };

        let (remote, first, events) = (engine.remote.clone(), engine.signal.clone(), engine.events.0.clone());
        std::thread::Builder::new().name("signals".into()).spawn(move || {
            while let Ok(signal) = signals.wait() {
                tell(&remote, if first.set(signal).is_ok() { Leave::Stop } else { Leave::Kill });
                let _ = events.send(Event::Signalled);
            }
        })?;
        let (signal, events) = (engine.signal.clone(), engine.events.0.clone());
        std::thread::Builder::new().name("guardian".into()).spawn(move || {
            let _ = events.send(Event::WorkerEnded(guardian.watch(drop)));
            // No task is left and their results are stored, so nothing is lost by leaving abruptly.
            let signal = *signal.wait();
            std::thread::sleep(READER_PATIENCE);
            std::process::exit(stopped_by(signal).into());
        })?;
        Ok(engine)
    }

    /// Returns when the server has stopped and no process of any task is left.
    pub fn run(
        self,
        store: Store,
        counts: Counts,
        keep_all_output: bool,
        printer: Printer,
    ) -> Result<Ending> {
        let (notices, events) = self.events;
        let observer = Box::new(move |notice| _ = notices.send(Event::Server(notice)));
        let config = berth_server::Config {
            listen: None,
            worker: Some(self.link),
            discard_output: !keep_all_output,
            observer: Some(observer),
        };
        let instance = Instance::start(store, config)?;
        let progress = if counts.total() > 1 { Progress::new(&counts) } else { Progress::hidden() };
        let mut run = Running {
            instance,
            progress,
            printer: Some(printer),
            keep_all_output,
            error: None,
            failures: Vec::new(),
            stuck_since: None,
        };

        let (mut server_runs, mut worker_runs) = (true, true);
        while server_runs || worker_runs {
            match events.recv().map_err(|error| Error::System(error.to_string()))? {
                Event::Server(Notice::Committed(commit)) => run.committed(&commit),
                Event::Server(Notice::Trouble(why, running)) => run.troubled(why, running),
                Event::Server(Notice::Stopped) => {
                    server_runs = false;
                    tell(&self.remote, Leave::Kill);
                }
                Event::Signalled if run.progress.is_hidden() => {}
                Event::Signalled => {
                    run.progress.aside(|| show::say("\nstopping; press Ctrl-C again to kill tasks at once"))
                }
                Event::WorkerEnded(end) => {
                    worker_runs = false;
                    if let Err(status) = end? {
                        run.error.get_or_insert(Error::System(format!(
                            "the worker died ({status}); its tasks have been ended"
                        )));
                    }
                    run.instance.handle().worker_died(self.token);
                    run.instance.handle().stop(false);
                }
            }
            if run.error.is_some() {
                tell(&self.remote, Leave::Stop);
            }
        }
        let Running { instance, progress, printer, error, failures, .. } = run;
        drop(progress);
        let error = error.or(printer.and_then(|printer| printer.finish().err()));
        Ok(Ending { instance, signal: self.signal.get().copied(), error, failures })
    }
}

struct Running {
    instance: Instance,
    progress: Progress,
    /// Gone once it has failed.
    printer: Option<Printer>,
    keep_all_output: bool,
    error: Option<Error>,
    failures: Vec<u64>,
    /// Since when the store cannot be written.
    stuck_since: Option<Instant>,
}

impl Running {
    fn committed(&mut self, Committed { jobs, attempts, output, .. }: &Committed) {
        self.stuck_since = None;
        if let Some(printer) = &mut self.printer {
            let mut keep = |output: &[Output]| {
                Ok(self.instance.with_store(|store| store.commit(&Commit::default(), output))?)
            };
            let concerned = printer.is_concerned(output);
            let mut print =
                || printer.take(output, attempts, if self.keep_all_output { None } else { Some(&mut keep) });
            if let Err(error) = if concerned { self.progress.aside(print) } else { print() } {
                (self.printer, self.error) = (None, Some(error));
            }
        }
        let failed =
            attempts.iter().filter(|attempt| attempt.state == State::Failed).map(|attempt| attempt.id.index);
        self.failures.extend(failed.take(FAILURES_NAMED - self.failures.len()));
        if let Some((_, counts)) = jobs.last() {
            self.progress.update(counts);
            if counts.unfinished() == 0 {
                self.instance.handle().stop(true);
            }
        }
    }

    /// Running tasks may have hours of work in them, so they are never ended for a full disk.
    fn troubled(&mut self, why: String, running: u64) {
        let since = *self.stuck_since.get_or_insert_with(|| {
            self.progress
                .aside(|| show::warning(&format!("{why}; results wait in memory until there is room")));
            Instant::now()
        });
        if running == 0 && since.elapsed() > DISK_PATIENCE {
            self.error.get_or_insert(Error::System(why));
        }
    }
}
