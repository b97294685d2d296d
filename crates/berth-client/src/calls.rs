//! Adding calls to their open job, and hearing how they end. Both go on when the server is restarted.

use std::collections::HashMap;
use std::time::Duration;

use berth_core::job::{Array, Entries, Intake, Step};
use berth_core::protocol::Stream;
use berth_core::{Bytes, Counts, IndexSet, JobId, State};
use berth_spec::Remark;
use berth_wire::api::{OutputOrder, OutputQuery, Request, Response};
use berth_wire::events::{Filter, News, Topic};

use crate::error::{Error, Result, answer, refuse};
use crate::folder::Folder;
use crate::subscription::Subscription;
use crate::tasks::TaskFilter;

/// Between tries to add to a store that cannot be written.
const RETRY: Duration = Duration::from_millis(500);
/// A refusal may mean that an earlier try has arrived, and is about to be on disk.
const TRIES: u32 = 4;

/// The only one who adds to a job, so its n-th call has the index n.
pub struct Caller {
    folder: Folder,
    job: JobId,
    pattern: Step,
}

impl Caller {
    pub fn new(mut folder: Folder, job: JobId) -> Result<Self> {
        match folder.submission(job)?.pattern.filter(|pattern| pattern.step.plan.calls.is_some()) {
            Some(pattern) => Ok(Self { folder, job, pattern: pattern.step }),
            None => refuse!("the tasks of job {job} are no calls"),
        }
    }

    /// Returns when they are on disk, with the job's counts. None if it takes no more. Since they name their ids,
    /// they can be sent again when it is not known whether they have arrived.
    pub fn add(&mut self, entries: Entries) -> Result<Option<Counts>> {
        let (indexes, mut step) = (entries.indexes(), self.pattern.clone());
        step.array = Array::consecutive(indexes.start + 1, indexes.end - indexes.start);
        step.plan.indexes = 0..step.array.len();
        step.plan.entry_bytes = entries.iter().map(|entry| entry.len() as u64).max();
        let request = Request::Add(self.job, vec![step], vec![entries.moved_to(0)], true);
        let (mut tries_left, mut has_warned) = (TRIES, false);
        loop {
            let error = match self.folder.request_addition(self.job, &request) {
                Ok((_, counts)) => return Ok(Some(counts)),
                Err(error) => error,
            };
            match self.folder.find_job(self.job)?.filter(|job| job.intake == Intake::Open) {
                None => return Ok(None),
                Some(job) if job.counts.total() >= indexes.end => return Ok(Some(job.counts)),
                Some(_) => {}
            }
            match (error, self.folder.status().ok().and_then(|status| status.trouble)) {
                (Error::Lost(_), _) => continue,
                (Error::Failed(_), Some(trouble)) if !std::mem::replace(&mut has_warned, true) => {
                    (self.folder.tell)(&Remark::Warning(format!("{trouble}; calls wait until there is room")))
                }
                (Error::Failed(_), Some(_)) => {}
                (Error::Failed(_) | Error::Refused(_), _) if tries_left > 0 => tries_left -= 1,
                (other, _) => return Err(other),
            }
            std::thread::sleep(RETRY);
        }
    }

    /// Lets the job finish with the calls that it has.
    pub fn close(mut self) -> Result<()> {
        while self.folder.find_job(self.job)?.is_some_and(|job| job.intake == Intake::Open) {
            match self.folder.change(self.job, crate::Change::Close(true)) {
                Ok(_) | Err(Error::Lost(_) | Error::Refused(_)) => {}
                Err(other) => return Err(other),
            }
        }
        Ok(())
    }
}

impl Folder {
    /// Cancels those of these tasks that have never started, and tells which they are. They never will.
    pub fn withdraw(&mut self, job: JobId, tasks: IndexSet) -> Result<IndexSet> {
        Ok(answer!(self.call(&Request::Withdraw(job, tasks))?, Response::Selected(tasks) => tasks))
    }
}

/// Of the call with this index.
pub enum CallNews {
    Started(u64),
    Output(u64, Stream, Bytes),
    /// All its output has come before.
    Ended(u64, State, Option<Bytes>),
}

/// Hears of a job's calls. It must be made before the first is added.
pub struct Follower {
    folder: Folder,
    job: JobId,
    subscription: Subscription,
    output_cursors: [(u64, u64); 2],
    /// They come just before their calls' ends.
    answers: HashMap<u64, Bytes>,
    ended: IndexSet,
}

impl Follower {
    pub fn new(mut folder: Folder, job: JobId) -> Result<Self> {
        let topics = vec![Topic::Tasks, Topic::Answers, Topic::Output, Topic::Ends];
        let subscription = folder.subscribe(Filter { jobs: vec![job], topics })?;
        let (output_cursors, answers, ended) = Default::default();
        Ok(Self { folder, job, subscription, output_cursors, answers, ended })
    }

    /// Tells all news, a commit's at a time, until the job has finished.
    pub fn follow<E: From<Error>>(
        mut self,
        mut tell: impl FnMut(Vec<CallNews>) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        // The ends that the store shows, where events may have been lost. They count once all later events are read.
        let (mut shown, mut is_over) = (Vec::new(), self.is_over()?);
        loop {
            let update = match is_over || !shown.is_empty() {
                true => self.folder.stored_events(&mut self.subscription)?,
                false => self.folder.await_events(&mut self.subscription, Duration::MAX)?,
            };
            if update.events.iter().any(|event| event.news == News::Output) {
                Stream::BOTH.into_iter().try_for_each(|stream| self.read_output(stream, &mut tell))?;
            }
            let (mut news, was_over) = (Vec::new(), is_over);
            for event in update.events {
                match event.news {
                    News::Answers(answers) => self.answers.extend(answers),
                    News::Tasks(state, indexes) => self.note(state, &indexes, &mut news),
                    other => is_over |= other.topic() == Topic::Ends,
                }
            }
            if update.may_be_incomplete {
                (is_over, shown) = (self.is_over()?, self.untold_ends()?);
            } else if !update.has_more {
                shown.drain(..).for_each(|(state, indexes)| self.note(state, &indexes, &mut news));
            }
            tell(news)?;
            if was_over && is_over && !update.has_more && shown.is_empty() {
                return Ok(());
            }
        }
    }

    fn is_over(&mut self) -> Result<bool> {
        Ok(self.folder.find_job(self.job)?.is_none_or(|job| job.is_finished()))
    }

    fn note(&mut self, state: State, indexes: &IndexSet, news: &mut Vec<CallNews>) {
        if state == State::Running {
            news.extend(indexes.ranges().flatten().map(CallNews::Started));
        } else if state.is_final() {
            for run in indexes.ranges() {
                let new = self.ended.gaps(run.clone()).flatten();
                news.extend(new.map(|index| CallNews::Ended(index, state, self.answers.remove(&index))));
                self.ended.insert(run);
            }
        }
    }

    fn untold_ends(&mut self) -> Result<Vec<(State, IndexSet)>> {
        let Some(job) = self.folder.find_job(self.job)? else { return Ok(Vec::new()) };
        let (untold, mut found) = (IndexSet::from_iter(self.ended.gaps(0..job.counts.total())), Vec::new());
        for state in State::ALL.into_iter().filter(|state| state.is_final() && job.counts[*state] > 0) {
            found.push((
                state,
                self.folder.filter_tasks(self.job, untold.clone(), &TaskFilter::in_states(&[state]))?,
            ));
        }
        Ok(found)
    }

    fn read_output<E: From<Error>>(
        &mut self,
        stream: Stream,
        tell: &mut impl FnMut(Vec<CallNews>) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        loop {
            let (cursor, order) = (&mut self.output_cursors[stream as usize], OutputOrder::ByArrival);
            let query = OutputQuery { job: self.job, indexes: 0..u64::MAX, stream, order, cursor: *cursor };
            let page = match self.folder.output_page(query) {
                // The job has been forgotten.
                Err(Error::Refused(_)) => return Ok(()),
                page => page?,
            };
            *cursor = page.cursor;
            tell(
                page.chunks
                    .into_iter()
                    .map(|(index, bytes)| CallNews::Output(index, stream, bytes))
                    .collect(),
            )?;
            if !page.has_more {
                return Ok(());
            }
        }
    }
}
