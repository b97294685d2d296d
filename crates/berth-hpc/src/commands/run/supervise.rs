//! A run from its first task to its last. This process is the server, and its main thread prints.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use berth_client::{Feed, Folder};
use berth_core::job::{Intake, Step};
use berth_core::protocol::Leave;
use berth_core::server::{Commit, Output};
use berth_core::{JobId, Outcome};
use berth_instance::{Control, Event, Instance, Settings, Starting};
use berth_server::{Admission, Committed, Handle, Notice, Store};
use berth_wire::api::JobSummary;
use nix::sys::signal::Signal;

use super::checks;
use super::printer::Printer;
use super::setup::IsWanted;
use crate::error::{Error, Result, stopped_by};
use crate::show::{self, Progress};

/// How long a stopped run waits for a reader that takes no output.
const READER_PATIENCE: Duration = Duration::from_secs(3);
/// How long a run that cannot go on waits for room on a full disk.
const DISK_PATIENCE: Duration = Duration::from_secs(10);
/// How long a run that is over waits to hear how its --stream has ended.
const FEED_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Ending {
    pub signal: Option<(Signal, Leave)>,
    pub error: Option<Error>,
    /// Whether some worker left for lack of time.
    pub out_of_time: bool,
    /// Whether some task has stopped at a checkpoint.
    pub has_continued: bool,
}

/// What a run is to do.
pub struct Course {
    pub job: JobSummary,
    /// The steps that must fit on remote workers, until all those have joined.
    pub unchecked: Option<Vec<Step>>,
    pub keep_all_output: bool,
    pub is_tagged: bool,
    pub feed: Option<(Feed, IsWanted)>,
}

/// As any client would. It closes the job in the end, also if the input fails.
fn start_feeding(
    folder: PathBuf,
    job: JobId,
    (feed, mut is_wanted): (Feed, IsWanted),
    server: Handle,
) -> Result<Receiver<berth_client::Result<()>>> {
    let (sender, outcome) = mpsc::channel();
    std::thread::Builder::new().name("feed".into()).spawn(move || {
        let fed = Folder::glance(folder).and_then(|folder| folder.telling(show::tell).feed(job, feed, &mut is_wanted));
        let is_left_open = matches!(&fed, Err(error) if !matches!(error, berth_client::Error::Refused(_) | berth_client::Error::Spec(_)));
        let _ = sender.send(fed);
        is_left_open.then(|| server.stop(true));
    })?;
    Ok(outcome)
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
    mut course: Course,
    printer: Printer,
) -> Result<(Instance, Ending)> {
    let settings =
        Settings { discard_output: !course.keep_all_output, admission: Admission::None, listen: None };
    let (folder, JobSummary { id, counts, intake, .. }) = (store.folder().to_owned(), course.job.clone());
    let instance = starting.serve(store, settings)?;
    let fed = course
        .feed
        .take()
        .map(|feed| start_feeding(folder, id, feed, instance.server.handle()))
        .transpose()?;
    let server = instance.server.handle();
    let mut run = Running {
        instance,
        progress: if counts.total() > 1 || intake == Intake::Open {
            Progress::new(&counts).estimated_by(move || server.time_to_finish(id))
        } else {
            Progress::hidden()
        },
        printer: Some(printer),
        course,
        notes: BTreeSet::new(),
        stuck_since: None,
        ending: Ending::default(),
    };
    while let Some(event) = run.instance.next_event() {
        match event {
            Event::Server(Notice::Committed(commit)) => run.committed(&commit),
            Event::Server(Notice::Trouble { why, is_stalled }) => run.troubled(why, is_stalled),
            Event::Warning(warning) | Event::Server(Notice::Warning(warning)) => {
                run.progress.aside(|| show::warning(&warning))
            }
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
    // It says at once why it has closed the job. If something else has ended that, it may wait for its input for ever.
    let of_input = fed
        .filter(|_| signal.is_none() && !ending.out_of_time)
        .and_then(|fed| fed.recv_timeout(FEED_PATIENCE).ok()?.err());
    let of_input = of_input.filter(|error| !matches!(error, berth_client::Error::Lost(_)));
    Ok((instance, Ending { signal, error: error.or(of_input.map(Error::from)), ..ending }))
}

struct Running {
    instance: Instance,
    progress: Progress,
    /// Gone once it has failed.
    printer: Option<Printer>,
    course: Course,
    /// What has been said of launchers and of the disk.
    notes: BTreeSet<String>,
    /// Since when the store cannot be written.
    stuck_since: Option<Instant>,
    ending: Ending,
}

impl Running {
    fn committed(
        &mut self,
        commit @ Committed { jobs, ended, workers, attempts, output, announcements, .. }: &Committed,
    ) {
        self.stuck_since = None;
        for note in attempts.iter().flat_map(|attempt| &attempt.layout).flat_map(|layout| &layout.lead.notes)
        {
            if self.notes.insert(note.clone()) {
                self.progress.aside(|| show::note(note));
            }
        }
        for warning in workers.iter().filter_map(|(id, record)| show::workers::sickness(*id, record)) {
            if self.notes.insert(warning.clone()) {
                self.progress.aside(|| show::warning(&warning));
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
            let speakers = BTreeSet::from_iter(
                output.iter().take_while(|_| self.course.is_tagged).map(|piece| piece.id.index),
            );
            let tag = |store: &Store, index| {
                Ok((index, show::task::tag(&store.task_in_brief(self.course.job.id, index)?.1)))
            };
            let tags = |store: &mut Store| {
                speakers.iter().map(|index| tag(store, *index)).collect::<Result<Vec<_>>>()
            };
            let tags =
                if speakers.is_empty() { Ok(Vec::new()) } else { self.instance.server.with_store(tags) };
            let print = || {
                printer.take(commit, tags?, if self.course.keep_all_output { None } else { Some(&mut keep) })
            };
            if let Err(error) = if concerned { self.progress.aside(print) } else { print() } {
                (self.printer, self.ending.error) = (None, Some(error));
            }
        }
        self.ending.has_continued |=
            attempts.iter().any(|attempt| attempt.outcome == Some(Outcome::Continued));
        self.ending.out_of_time |=
            workers.iter().any(|(_, worker)| worker.leaving.is_some_and(Leave::is_for_time));

        if let Some(steps) = self.course.unchecked.take_if(|_| self.instance.attendance.is_complete()) {
            let misfit =
                checks::check_fit_on_nodes(&steps, &Vec::from_iter(self.instance.attendance.profiles()))
                    .err();
            self.ending.error = self.ending.error.take().or(misfit);
        }
        jobs.last().into_iter().for_each(|(_, counts)| self.progress.update(counts));
        if !ended.is_empty() {
            self.instance.server.handle().stop(true);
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
