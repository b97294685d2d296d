//! `--stream`: lines become tasks of an open job as they arrive, and no faster than tasks start.

use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

use berth_core::job::{Intake, Job};
use berth_core::server::Change;
use berth_core::{Counts, JobId, State};
use berth_spec::options::{Inputs, Source};
use berth_spec::{Draft, Extension, Lines, Remark, Submitter};
use berth_wire::api::Request;
use berth_wire::events::{Filter, Topic};

use crate::error::{Error, Result, refuse};
use crate::folder::Folder;

/// Lines that are read ahead, and that go to the server at once.
const AHEAD: usize = 2_048;
/// No more lines are taken while so many tasks wait, and this many more for each that runs. That fills workers' queues.
const MOST_WAITING: u64 = 10_000;
const WAITING_PER_RUNNING: u64 = 8;
/// At a server that cannot write, and so has no events to wait for.
const BETWEEN_LOOKS: Duration = Duration::from_millis(200);

pub struct Feed {
    job: Job,
    inputs: Inputs,
    lines: Lines,
}

fn is_full(counts: &Counts) -> bool {
    counts[State::Waiting] >= MOST_WAITING + WAITING_PER_RUNNING * counts[State::Running]
}

fn is_outage(error: &Error) -> bool {
    matches!(error, Error::Lost(berth_wire::Error::Io(_) | berth_wire::Error::Closed))
}

impl Feed {
    /// Opens the input of a draft that has a stream, so that one which cannot be read is refused before there is a job.
    pub fn of(draft: &Draft, submitter: &Submitter) -> Result<Option<Self>> {
        draft.stream.as_ref().map(|inputs| Self::open(&draft.job, inputs, submitter)).transpose()
    }

    pub fn open(job: &Job, inputs: &Inputs, submitter: &Submitter) -> Result<Self> {
        let batch = job.pattern.as_ref().and_then(|pattern| pattern.step.program.batch);
        let Some(lines) = Lines::open(inputs, batch, true, submitter)? else {
            refuse!("--stream is for the lines of --each-line and --commands")
        };
        Ok(Self { job: job.clone(), inputs: inputs.clone(), lines })
    }
}

impl Folder {
    /// Adds the tasks whose entries `is_wanted` picks until the input ends, and closes the job. If the input fails, the job
    /// is closed as one that has not got all its tasks.
    pub fn feed(
        &mut self,
        id: JobId,
        Feed { job, inputs, mut lines }: Feed,
        is_wanted: &mut dyn FnMut(&[u8]) -> bool,
    ) -> Result<()> {
        let ((sender, entries), tell, name) = (mpsc::sync_channel(AHEAD), self.tell, lines.name.clone());
        let read = move || {
            let submitter = &Submitter::this_process(tell);
            while lines
                .next(submitter)
                .transpose()
                .is_some_and(|entry| entry.is_ok() & sender.send(entry).is_ok())
            {}
        };
        std::thread::Builder::new()
            .name("stream".into())
            .spawn(read)
            .map_err(|error| Error::Failed(format!("cannot read {name}: {error}")))?;
        let fed =
            self.add_as_they_come(id, &job, inputs, &entries, is_wanted).and_then(|has_any| match has_any {
                true => Ok(()),
                false => Err(berth_spec::Error::Refused(format!(
                    "{name} has no entries, so there is nothing to run"
                ))
                .into()),
            });
        let closed = self.close_once(id, fed.is_ok());
        match (fed, closed) {
            // It has been cancelled, which its own state tells.
            (Err(Error::Refused(_)), Ok(false)) => {
                (self.tell)(&Remark::Note(format!(
                    "job {id} has been cancelled, so the rest of {name} is not read"
                )));
                Ok(())
            }
            (fed, closed) => fed.and(closed).map(drop),
        }
    }

    /// Says whether there were any.
    fn add_as_they_come(
        &mut self,
        id: JobId,
        job: &Job,
        mut inputs: Inputs,
        entries: &Receiver<berth_spec::Result<Vec<u8>>>,
        is_wanted: &mut dyn FnMut(&[u8]) -> bool,
    ) -> Result<bool> {
        let (submitter, mut counts, mut has_any) =
            (&Submitter::this_process(self.tell), self.job(id)?.counts, false);
        while let Ok(first) = entries.recv() {
            let (mut listed, mut failure) = (Vec::new(), Ok(()));
            [first]
                .into_iter()
                .chain(entries.try_iter().take(AHEAD))
                .for_each(|entry| failure = entry.map(|entry| listed.push(entry)));
            if !listed.is_empty() {
                (inputs.source, has_any) = (Source { listed: Some(listed), ..Source::default() }, true);
                Extension::read(job, &inputs, is_wanted, submitter)?.each_portion(|steps, entries| {
                    let count = steps.iter().map(|step| step.plan.count()).sum();
                    counts =
                        self.add_once(id, &Request::Add(id, steps, entries, false), counts.total(), count)?;
                    self.await_room(id, &counts)
                })?;
            }
            failure?;
        }
        Ok(has_any)
    }

    /// If the server goes before it has answered, or cannot write, the job's size tells whether the tasks have reached the disk.
    fn add_once(&mut self, id: JobId, request: &Request, before: u64, count: u64) -> Result<Counts> {
        let mut was_unexplained = false;
        loop {
            let failure = match self.request_addition(id, request) {
                Err(lost) if is_outage(&lost) => lost,
                Err(failure @ Error::Failed(_)) => self.outlast(id, failure, &mut was_unexplained)?,
                answer => return answer.map(|(_, counts)| counts),
            };
            match self.job(id)?.counts {
                counts if counts.total() == before + count => return Ok(counts),
                counts if counts.total() == before => {}
                _ => return Err(failure),
            }
        }
    }

    /// Says false if it had been cut short before.
    fn close_once(&mut self, id: JobId, is_whole: bool) -> Result<bool> {
        let (mut has_asked, mut was_unexplained) = (false, false);
        // The server may have been restarted while the input was silent.
        loop {
            match self.job(id)?.intake {
                Intake::Open => has_asked = true,
                intake => return Ok(has_asked || intake == Intake::Closed),
            }
            match self.change(id, Change::Close(is_whole)) {
                Err(failure @ Error::Failed(_)) => _ = self.outlast(id, failure, &mut was_unexplained)?,
                answer => return answer.map(|_| true),
            }
        }
    }

    /// Waits until the server can write again, and so has stored the change if it had taken it. Trouble may be over
    /// before it is seen, so only the second failure in a row for which the server shows none is final.
    fn outlast(&mut self, id: JobId, failure: Error, was_unexplained: &mut bool) -> Result<Error> {
        let mut is_explained = false;
        loop {
            match self.status().map(|status| status.trouble) {
                Ok(None) => break,
                Ok(Some(why)) => {
                    if !std::mem::replace(&mut is_explained, true) {
                        (self.tell)(&Remark::Warning(format!("{why}; the input waits until that is over")));
                    }
                    std::thread::sleep(BETWEEN_LOOKS);
                }
                // A read waits for the next server.
                Err(lost) if is_outage(&lost) => _ = self.job(id)?,
                Err(_) => return Err(failure),
            }
        }
        let is_final = std::mem::replace(was_unexplained, !is_explained) && !is_explained;
        if is_final { Err(failure) } else { Ok(failure) }
    }

    fn await_room(&mut self, id: JobId, counts: &Counts) -> Result<()> {
        if is_full(counts) {
            let mut subscription =
                self.subscribe(Filter { jobs: vec![id], topics: vec![Topic::Progress, Topic::Ends] })?;
            while is_full(&self.job(id)?.counts) {
                self.await_events(&mut subscription, Duration::MAX)?;
            }
        }
        Ok(())
    }
}
