//! The state machines that ship, on a simulated clock, network and disk.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use berth_core::job::{Entries, Outline, Step};
use berth_core::learn::{self, Survey, Surveyed};
use berth_core::protocol::{Lend, Loan, ToServer, ToWorker};
use berth_core::server::{Commit, OpenJob, Outgoing, Saved, Server, Session};
use berth_core::time::Epoch;
use berth_core::{JobId, StepId};

use crate::Result;
use crate::fake_worker::{self, FakeWorker};
use crate::measure::thread_cpu_time;

/// The clock's step, and the time that a message takes.
const LATENCY: Duration = Duration::from_millis(1);
const COMMIT_TIME: Duration = Duration::from_millis(10);

/// What the store and the file system would know of a plain job.
#[derive(Default)]
pub struct StoredJob {
    pub steps: Vec<Step>,
    pub chunks: Vec<Arc<Entries>>,
    /// By index. Empty if its tasks have no input files.
    pub input_bytes: Vec<u64>,
}

impl StoredJob {
    pub fn of(step: Step) -> Self {
        Self { steps: vec![step], ..Self::default() }
    }

    fn step_at(&self, index: u64) -> &Step {
        &self.steps[self.steps.partition_point(|step| step.plan.indexes.end <= index)]
    }

    fn entries(&self, indexes: Range<u64>) -> Result<Option<Entries>> {
        let chunk_at = |index| {
            let chunk = self.chunks.iter().find(|chunk| chunk.indexes().contains(&index));
            chunk.cloned().ok_or("an entry is missing")
        };
        Ok(self.step_at(indexes.start).entries(indexes, |stored| Entries::gather(stored, chunk_at))?)
    }

    fn complete(&self, loan: Loan) -> Result<ToWorker> {
        let (step, entries) = (self.step_at(loan.indexes.start).clone(), self.entries(loan.indexes.clone())?);
        Ok(ToWorker::Lend(Box::new(Lend { loan, job: Some(fake_worker::job()), step, entries })))
    }

    /// No job has a past here.
    fn answer(&self, survey: &Survey) -> Result<Surveyed> {
        let traits_of = |index: u64| {
            let entries = self.entries(index..index + 1)?;
            let entry = entries.as_ref().and_then(|entries| entries.get(index));
            let input_bytes = self.input_bytes.get(index as usize).copied();
            Ok((index, learn::traits_of(self.step_at(index), index, entry, input_bytes)))
        };
        Ok(Surveyed {
            aspects: learn::aspects_of(&self.steps[survey.subject.position as usize]),
            traits: survey.tasks.ranges().flatten().map(traits_of).collect::<Result<_>>()?,
            ..Surveyed::default()
        })
    }
}

pub struct Simulation {
    pub now: Instant,
    pub server: Server,
    /// A worker's position is also its session.
    pub workers: Vec<FakeWorker>,
    pub busy_cores: u64,
    /// Of the server, by CPU time, which other programs on this machine do not stretch.
    pub longest_step: Duration,
    /// Each worker's next alarm, and all alarms in order. One that has been replaced is passed over.
    alarms: Vec<Option<Instant>>,
    agenda: BinaryHeap<Reverse<(Instant, usize)>>,
    up: Vec<(Session, ToServer)>,
    down: Vec<(Session, ToWorker)>,
    answers: Vec<(StepId, Surveyed)>,
    committing: Option<(Instant, Commit)>,
    jobs: Vec<StoredJob>,
}

impl Simulation {
    pub fn epoch() -> Epoch {
        Epoch { instant: Instant::now(), unix_ms: 1 << 40 }
    }

    /// The workers join one after another, evenly over `joining`.
    pub fn new(epoch: Epoch, workers: Vec<FakeWorker>, joining: Duration) -> Self {
        let (now, count) = (epoch.instant, workers.len());
        let joins = |position| now + joining * position as u32 / count as u32;
        Self {
            now,
            server: Server::new(Saved::default(), epoch),
            workers,
            busy_cores: 0,
            longest_step: Duration::ZERO,
            alarms: (0..count).map(|position| Some(joins(position))).collect(),
            agenda: (0..count).map(|position| Reverse((joins(position), position))).collect(),
            up: Vec::new(),
            down: Vec::new(),
            answers: Vec::new(),
            committing: None,
            jobs: Vec::new(),
        }
    }

    pub fn submit(&mut self, job: StoredJob) -> Result<()> {
        let id = JobId(self.jobs.len() as u64 + 1);
        self.server.add_job(&OpenJob::new(id, &fake_worker::job(), Outline::of(&job.steps)?));
        self.jobs.push(job);
        Ok(())
    }

    /// As [`Self::advance`], after passing over the time before `limit` in which nothing is due.
    pub fn advance_to_next_event(&mut self, limit: Instant) -> Result<()> {
        if self.up.is_empty() && self.down.is_empty() && self.answers.is_empty() {
            let of_server = self.committing.as_ref().map(|(done, _)| *done).or(self.server.poll_timeout());
            let of_workers = self.agenda.peek().map(|Reverse((due, _))| *due);
            let due = of_server.into_iter().chain(of_workers).fold(limit, Instant::min);
            self.now = self.now.max(due - LATENCY);
        }
        self.advance()
    }

    /// By one step of the clock.
    pub fn advance(&mut self) -> Result<()> {
        self.now += LATENCY;
        let (now, up) = (self.now, std::mem::take(&mut self.up));
        for (Session(position), message) in std::mem::take(&mut self.down) {
            if self.workers[position as usize].exited.is_none() {
                self.workers[position as usize].worker.handle_message(message, now);
                self.drive(position as usize)?;
            }
        }
        while let Some(&Reverse((due, position))) = self.agenda.peek().filter(|alarm| alarm.0.0 <= now) {
            self.agenda.pop();
            if self.alarms[position].take_if(|alarm| *alarm == due).is_some() {
                self.drive(position)?;
            }
        }
        for (session, message) in up {
            self.down
                .extend(self.server.handle_message(session, message, now).map(|answer| (session, answer)));
        }
        if let Some((_, commit)) = self.committing.take_if(|(done, _)| *done <= now) {
            self.server.handle_committed();
            for (session, outgoing) in commit.messages {
                let message = match outgoing {
                    Outgoing::Message(message) => message,
                    Outgoing::Loan(loan) => self.job(loan.step).complete(loan)?,
                };
                self.down.push((session, message));
            }
        }
        if self.committing.is_none() { self.step_server() } else { Ok(()) }
    }

    fn job(&self, step: StepId) -> &StoredJob {
        &self.jobs[step.job.0 as usize - 1]
    }

    fn step_server(&mut self) -> Result<()> {
        let (now, start) = (self.now, thread_cpu_time()?);
        for (subject, surveyed) in std::mem::take(&mut self.answers) {
            self.server.handle_survey(subject, surveyed, now);
        }
        self.server.handle_timeout(now);
        self.committing = self.server.poll_commit(now).map(|commit| (now + COMMIT_TIME, commit));
        let surveys = Vec::from_iter(std::iter::from_fn(|| self.server.poll_survey()));
        self.longest_step = self.longest_step.max(thread_cpu_time()? - start);
        for survey in surveys {
            self.answers.push((survey.subject, self.job(survey.subject).answer(&survey)?));
        }
        Ok(())
    }

    fn drive(&mut self, position: usize) -> Result<()> {
        let fake_worker = &mut self.workers[position];
        self.busy_cores -= fake_worker.busy_cores;
        fake_worker.work(self.now);
        self.busy_cores += fake_worker.busy_cores;
        while let Some(frame) = fake_worker.worker.poll_transmit(self.now) {
            self.up.push((Session(position as u64), minicbor::decode(&frame)?));
        }
        if fake_worker.exited.is_some() {
            self.server.handle_disconnected(Session(position as u64));
            self.alarms[position] = None;
            return Ok(());
        }
        let due = fake_worker.due().map(|due| due.max(self.now + LATENCY));
        if std::mem::replace(&mut self.alarms[position], due) != due {
            self.agenda.extend(due.map(|due| Reverse((due, position))));
        }
        Ok(())
    }
}
