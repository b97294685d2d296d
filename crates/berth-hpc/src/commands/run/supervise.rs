//! A run from its first task to its last. This process is the server, and its main thread prints.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use berth_core::job::Step;
use berth_core::protocol::Leave;
use berth_core::server::{Commit, Output};
use berth_core::{Counts, State, WorkerId};
use berth_server::{Admission, Committed, Config, Instance, Listen, Notice, Store};
use berth_topo::Resources;
use berth_worker::surroundings::Surroundings;
use nix::sys::signal::Signal;

use super::checks;
use super::crew::{Crew, Pending, Workers};
use super::printer::Printer;
use crate::error::{Error, Result};
use crate::show::{self, Progress};

/// How long a run that cannot go on waits for room on a full disk.
const DISK_PATIENCE: Duration = Duration::from_secs(10);
/// How many failed tasks are named at the end.
const FAILURES_NAMED: usize = 10;

pub enum Event {
    Server(Notice),
    Signalled,
    /// With what went wrong.
    WorkersGone(Option<String>),
}

pub struct Engine {
    crew: Arc<Crew>,
    pending: Pending,
    events: (mpsc::Sender<Event>, mpsc::Receiver<Event>),
}

#[derive(Default)]
pub struct Ending {
    pub signal: Option<(Signal, Leave)>,
    pub error: Option<Error>,
    /// Whether some worker left for lack of time.
    pub out_of_time: bool,
    /// The indexes of the first tasks that failed.
    pub failures: Vec<u64>,
}

impl Engine {
    pub fn start(workers: Workers, surroundings: Arc<Surroundings>) -> Result<Self> {
        let events = mpsc::channel();
        let (crew, pending) = Crew::gather(workers, surroundings, &events.0)?;
        Ok(Self { crew, pending, events })
    }

    /// Returns when the server has stopped and no process of any task is left.
    pub fn run(
        self,
        store: Store,
        counts: Counts,
        steps: Vec<Step>,
        keep_all_output: bool,
        printer: Printer,
    ) -> Result<(Instance, Ending)> {
        let Self { crew, pending, events: (sender, events) } = self;
        let notices = sender.clone();
        let mut config = Config {
            discard_output: !keep_all_output,
            admission: Admission::None,
            observer: Some(Box::new(move |notice| _ = notices.send(Event::Server(notice)))),
            ..Config::default()
        };
        let (expected, launchers) = match pending {
            Pending::Link(link) => {
                config.worker = Some(link);
                (None, Vec::new())
            }
            Pending::Launch(count, launchers) => {
                config.listen = Some(listen()?);
                (Some((count, steps)), launchers)
            }
        };
        let instance = Instance::start(store, config)?;
        crew.join(instance.handle(), launchers, &sender)?;
        let progress = if counts.total() > 1 { Progress::new(&counts) } else { Progress::hidden() };
        let mut run = Running {
            instance,
            progress,
            printer: Some(printer),
            keep_all_output,
            expected,
            capacities: BTreeMap::new(),
            notes: BTreeSet::new(),
            stuck_since: None,
            ending: Ending::default(),
        };

        let (mut server_runs, mut workers_run) = (true, true);
        while server_runs || workers_run {
            match events.recv().map_err(|error| Error::System(error.to_string()))? {
                Event::Server(Notice::Committed(commit)) => run.committed(&commit),
                Event::Server(Notice::Trouble { why, is_stalled }) => run.troubled(why, is_stalled),
                Event::Server(Notice::Stopped) => {
                    server_runs = false;
                    crew.server_stopped();
                }
                Event::Signalled if run.progress.is_hidden() => {}
                Event::Signalled => {
                    run.progress.aside(|| show::say("\nstopping; press Ctrl-C again to kill tasks at once"))
                }
                Event::WorkersGone(trouble) => {
                    workers_run = false;
                    run.ending.error = run.ending.error.or(trouble.map(Error::System));
                    crew.workers_gone();
                }
            }
            // Again and again, for workers that join late.
            crew.signal()
                .map(|(_, leave)| leave)
                .or(run.ending.error.as_ref().map(|_| Leave::Stop))
                .into_iter()
                .for_each(|leave| crew.send_off(leave));
        }
        let Running { instance, progress, printer, ending, .. } = run;
        drop(progress);
        let error = ending.error.or(printer.and_then(|printer| printer.finish().err()));
        Ok((instance, Ending { signal: crew.signal(), error, ..ending }))
    }
}

/// Where workers on other nodes reach us.
pub fn listen() -> Result<Listen> {
    let listen = std::env::var("BERTH_LISTEN").unwrap_or_default().parse();
    listen.map_err(|why| Error::Usage(format!("BERTH_LISTEN: {why}")))
}

struct Running {
    instance: Instance,
    progress: Progress,
    /// Gone once it has failed.
    printer: Option<Printer>,
    keep_all_output: bool,
    /// Until all remote workers have joined: their number, and the steps that must fit on them.
    expected: Option<(usize, Vec<Step>)>,
    capacities: BTreeMap<WorkerId, Resources>,
    /// What has been said of launchers.
    notes: BTreeSet<String>,
    /// Since when the store cannot be written.
    stuck_since: Option<Instant>,
    ending: Ending,
}

impl Running {
    fn committed(&mut self, Committed { jobs, workers, attempts, output, announcements, .. }: &Committed) {
        self.stuck_since = None;
        for note in attempts.iter().flat_map(|attempt| &attempt.layout).flat_map(|layout| &layout.lead.notes)
        {
            if self.notes.insert(note.clone()) {
                self.progress.aside(|| show::note(note));
            }
        }
        for Output { bytes, .. } in announcements {
            self.progress.aside(|| show::say(String::from_utf8_lossy(bytes).trim_end()));
        }
        if let Some(printer) = &mut self.printer {
            let mut keep = |output: &[Output]| {
                if let Err(error) = self
                    .instance
                    .with_store(|store| store.commit(&Commit::default(), &Vec::from_iter(output)))
                {
                    show::warning(&format!("the output of a failed task is printed but not kept: {error}"));
                }
            };
            let concerned = printer.is_concerned(output);
            let mut print =
                || printer.take(output, attempts, if self.keep_all_output { None } else { Some(&mut keep) });
            if let Err(error) = if concerned { self.progress.aside(print) } else { print() } {
                (self.printer, self.ending.error) = (None, Some(error));
            }
        }
        let failed =
            attempts.iter().filter(|attempt| attempt.state == State::Failed).map(|attempt| attempt.id.index);
        self.ending.failures.extend(failed.take(FAILURES_NAMED - self.ending.failures.len()));
        self.ending.out_of_time |=
            workers.iter().any(|(_, worker)| worker.leaving.is_some_and(Leave::is_for_time));

        self.capacities.extend(workers.iter().map(|(id, worker)| (*id, worker.profile.capacity.clone())));
        if let Some((_, steps)) = self.expected.take_if(|(count, _)| self.capacities.len() >= *count) {
            self.ending.error =
                self.ending
                    .error
                    .take()
                    .or(checks::check_fit_on_nodes(&steps, self.capacities.values()).err());
        }
        if let Some((_, counts)) = jobs.last() {
            self.progress.update(counts);
            if counts.unfinished() == 0 {
                self.instance.handle().stop(true);
            }
        }
    }

    /// Running tasks may have hours of work in them, so they are not ended for a full disk while they
    /// can go on. Their output is printed anyway, so the log's copy of it is given up first.
    fn troubled(&mut self, why: String, is_stalled: bool) {
        let since = *self.stuck_since.get_or_insert_with(|| {
            self.progress
                .aside(|| show::warning(&format!("{why}; results wait in memory until there is room")));
            Instant::now()
        });
        if is_stalled && since.elapsed() > DISK_PATIENCE / 2 {
            self.instance.handle().let_output_go();
        }
        if is_stalled && since.elapsed() > DISK_PATIENCE {
            self.ending.error.get_or_insert(Error::System(why));
        }
    }
}
