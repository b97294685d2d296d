//! A run from its first task to its last. This process is the server, and its main thread prints.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_core::job::Step;
use berth_core::protocol::Leave;
use berth_core::server::{Commit, Output};
use berth_core::{Counts, State};
use berth_instance::{Control, Event, Instance, Settings, Starting};
use berth_server::{Admission, Committed, Notice, Store};
use nix::sys::signal::Signal;

use super::checks;
use super::printer::Printer;
use crate::error::{Error, Result, stopped_by};
use crate::show::{self, Progress};

/// How long a stopped run waits for a reader that takes no output.
const READER_PATIENCE: Duration = Duration::from_secs(3);
/// How long a run that cannot go on waits for room on a full disk.
const DISK_PATIENCE: Duration = Duration::from_secs(10);
/// How many failed tasks are named at the end.
const FAILURES_NAMED: usize = 10;

#[derive(Default)]
pub struct Ending {
    pub signal: Option<(Signal, Leave)>,
    pub error: Option<Error>,
    /// Whether some worker left for lack of time.
    pub out_of_time: bool,
    /// The indexes of the first tasks that failed.
    pub failures: Vec<u64>,
}

/// When a signal has stopped the run, no task is left, and those whose output has not been printed will run again.
pub fn end_if_reader_stalls(control: Arc<Control>) -> Result<()> {
    std::thread::Builder::new().name("reader".into()).spawn(move || {
        let (signal, leave) = control.await_interruption();
        std::thread::sleep(READER_PATIENCE);
        std::process::exit(stopped_by(signal, leave).into());
    })?;
    Ok(())
}

/// Returns when the server has stopped and no process of any task is left.
pub fn run(
    starting: Starting,
    store: Store,
    counts: Counts,
    unchecked: Option<Vec<Step>>,
    keep_all_output: bool,
    printer: Printer,
) -> Result<(Instance, Ending)> {
    let settings = Settings { discard_output: !keep_all_output, admission: Admission::None, listen: None };
    let mut run = Running {
        instance: starting.serve(store, settings)?,
        progress: if counts.total() > 1 { Progress::new(&counts) } else { Progress::hidden() },
        printer: Some(printer),
        keep_all_output,
        unchecked,
        notes: BTreeSet::new(),
        stuck_since: None,
        ending: Ending::default(),
    };
    while let Some(event) = run.instance.next_event() {
        match event {
            Event::Server(Notice::Committed(commit)) => run.committed(&commit),
            Event::Server(Notice::Trouble { why, is_stalled }) => run.troubled(why, is_stalled),
            Event::Warning(warning) => run.progress.aside(|| show::warning(&warning)),
            Event::Stopping if !run.progress.is_hidden() => {
                run.progress.aside(|| show::say("\nstopping; press Ctrl-C again to kill tasks at once"))
            }
            Event::WorkersGone(Err(error)) => _ = run.ending.error.get_or_insert(error.into()),
            _ => {}
        }
        if run.ending.error.is_some() && run.instance.control.signal().is_none() {
            run.instance.control.send_off(Leave::Stop);
        }
    }
    let Running { instance, progress, printer, ending, .. } = run;
    drop(progress);
    let (error, signal) =
        (ending.error.or(printer.and_then(|printer| printer.finish().err())), instance.control.signal());
    Ok((instance, Ending { signal, error, ..ending }))
}

struct Running {
    instance: Instance,
    progress: Progress,
    /// Gone once it has failed.
    printer: Option<Printer>,
    keep_all_output: bool,
    /// The steps that must fit on remote workers, until all those have joined.
    unchecked: Option<Vec<Step>>,
    /// What has been said of launchers and of the disk.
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
                    .server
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

        if let Some(steps) = self.unchecked.take_if(|_| self.instance.attendance.is_complete()) {
            let misfit =
                checks::check_fit_on_nodes(&steps, &Vec::from_iter(self.instance.attendance.profiles()))
                    .err();
            self.ending.error = self.ending.error.take().or(misfit);
        }
        if let Some((_, counts)) = jobs.last() {
            self.progress.update(counts);
            if counts.unfinished() == 0 {
                self.instance.server.handle().stop(true);
            }
        }
    }

    /// Running tasks may have hours of work in them, so they are not ended for a full disk while they
    /// can go on. Their output is printed anyway, so the log's copy of it is given up first.
    fn troubled(&mut self, why: String, is_stalled: bool) {
        let since = *self.stuck_since.get_or_insert_with(Instant::now);
        if self.notes.insert(why.clone()) {
            self.progress
                .aside(|| show::warning(&format!("{why}; results wait in memory until there is room")));
        }
        if is_stalled && since.elapsed() > DISK_PATIENCE / 2 {
            self.instance.server.handle().let_output_go();
        }
        if is_stalled && since.elapsed() > DISK_PATIENCE {
            self.ending.error.get_or_insert(Error::System(why));
        }
    }
}
