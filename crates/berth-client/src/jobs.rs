//! Finding, awaiting and changing jobs.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::{Duration, Instant};

use berth_core::job::{Job, Step};
use berth_core::learn::Prediction;
use berth_core::server::Obstacle;
use berth_core::{Counts, IndexSet, JobId};
use berth_spec::Remark;
use berth_spec::options::Selection;
use berth_wire::api::{JobSummary, Query, Request, Response, Tally};
use berth_wire::events::{Filter, News, Topic};

use crate::error::{Error, Result, answer, refuse};
use crate::folder::Folder;

impl Folder {
    fn job_page(&mut self, query: Query) -> Result<Vec<JobSummary>> {
        Ok(answer!(self.read(query)?, Response::Jobs(page) => page))
    }

    /// `None` if it has been forgotten, or never was.
    pub fn find_job(&mut self, id: JobId) -> Result<Option<JobSummary>> {
        Ok(self.job_page(Query::Jobs(id.0..id.0.saturating_add(1)))?.pop())
    }

    pub fn job(&mut self, id: JobId) -> Result<JobSummary> {
        self.find_job(id)?.ok_or_else(|| Error::Refused(format!("there is no job {id}")))
    }

    pub fn last_job(&mut self) -> Result<Option<JobSummary>> {
        Ok(self.job_page(Query::LastJob)?.pop())
    }

    pub fn jobs_in(&mut self, mut ids: Range<u64>) -> Result<Vec<JobSummary>> {
        let mut jobs = Vec::new();
        while !ids.is_empty() {
            let page = self.job_page(Query::Jobs(ids.clone()))?;
            ids.start = page.last().map_or(ids.end, |last| last.id.0 + 1);
            jobs.extend(page);
        }
        Ok(jobs)
    }

    /// Those that exist. One query serves all the ids that lie close together.
    pub fn jobs_among(&mut self, ids: &BTreeSet<u64>) -> Result<Vec<JobSummary>> {
        let (mut found, mut next) = (Vec::new(), 0);
        while let (Some(&first), Some(&last)) = (ids.range(next..).next(), ids.last()) {
            let page = self.job_page(Query::Jobs(first..last.saturating_add(1)))?;
            let Some(end) = page.last() else { break };
            next = end.id.0 + 1;
            found.extend(page.into_iter().filter(|job| ids.contains(&job.id.0)));
        }
        Ok(found)
    }

    /// Of several, the one that is unfinished, or else the newest.
    pub(crate) fn job_named(&mut self, name: &str) -> Result<Option<JobSummary>> {
        let jobs = self.job_page(Query::Named(name.into()))?;
        let unfinished = Vec::from_iter(jobs.iter().filter(|job| !job.is_finished()));
        if unfinished.len() > 1 {
            refuse!(
                "the unfinished jobs {} are all named `{name}`; give an id",
                IndexSet::from_iter(unfinished.iter().map(|job| job.id.0..job.id.0 + 1))
            );
        }
        let job = unfinished.first().copied().or(jobs.first()).cloned();
        if let Some(JobSummary { id, .. }) = job.as_ref().filter(|_| jobs.len() > 1) {
            (self.tell)(&Remark::Note(format!(
                "of the {} jobs named `{name}`, this is job {id}",
                jobs.len()
            )));
        }
        Ok(job)
    }

    /// In the order of their ids. A range may have gaps, but each id or range must name some job.
    pub fn jobs(&mut self, selections: &[Selection]) -> Result<Vec<JobSummary>> {
        let mut jobs = BTreeMap::new();
        for selection in selections {
            let parts = match selection {
                Selection::Ids(ranges) => {
                    ranges.iter().map(|range| Selection::Ids(vec![range.clone()])).collect()
                }
                other => vec![other.clone()],
            };
            for part in parts {
                let found = match &part {
                    Selection::Ids(ranges) => self.jobs_in(ranges[0].clone())?,
                    Selection::All => self.jobs_in(0..u64::MAX)?,
                    Selection::Last => Vec::from_iter(self.last_job()?),
                    Selection::Name(name) => Vec::from_iter(self.job_named(name)?),
                };
                if found.is_empty() && part != Selection::All {
                    refuse!("there is no job {part}");
                }
                jobs.extend(found.into_iter().map(|job| (job.id, job)));
            }
        }
        Ok(jobs.into_values().collect())
    }

    /// A job as it was submitted, and the counts of each of its steps.
    pub fn steps(&mut self, id: JobId) -> Result<(Job, Vec<(Step, Counts)>)> {
        let mut steps = Vec::new();
        loop {
            match answer!(self.read(Query::Steps(id, steps.len() as u32))?, Response::Steps(job, page) => (job, page))
            {
                (job, page) if page.is_empty() => return Ok((*job, steps)),
                (_, page) => steps.extend(page),
            }
        }
    }

    /// Without its steps.
    pub fn submission(&mut self, id: JobId) -> Result<Job> {
        Ok(answer!(self.read(Query::Steps(id, u32::MAX))?, Response::Steps(job, _) => *job))
    }

    /// What workers have noticed in the tasks of these jobs.
    pub fn findings(&mut self, ids: &[JobId]) -> Result<Vec<Tally>> {
        let mut all = Vec::new();
        for ids in ids.chunks(Tally::MOST_JOBS) {
            all.extend(
                answer!(self.read(Query::Findings(ids.to_vec()))?, Response::Findings(tallies) => tallies),
            );
        }
        Ok(all)
    }

    /// Those that may bear on results, unlike a waste of cores.
    pub fn serious_findings(&mut self, ids: &[JobId]) -> Result<Vec<Tally>> {
        Ok(self
            .findings(ids)?
            .into_iter()
            .filter(|tally| !tally.example.finding.kind().is_sampled())
            .collect())
    }

    /// What keeps the task with this index waiting, or else the job's next.
    pub fn obstacle(&mut self, job: JobId, index: Option<u64>) -> Result<Option<Obstacle>> {
        Ok(answer!(self.call(&Request::Why(job, index))?, Response::Why(obstacle) => obstacle))
    }

    /// What is expected of an unfinished task, or else of the job's next. Only a running server knows.
    pub fn prediction(&mut self, job: JobId, index: Option<u64>) -> Result<Option<Prediction>> {
        let request = Request::Prediction(job, index);
        if self.protocol() < Some(request.protocol()) {
            return Ok(None);
        }
        Ok(answer!(self.call(&request)?, Response::Prediction(prediction) => prediction))
    }

    /// Gives the job once it has finished, or `most` has passed.
    pub fn wait(&mut self, id: JobId, most: Duration) -> Result<JobSummary> {
        self.wait_for(id, most, vec![Topic::Ends], |_| {})
    }

    /// Gives the job once it has finished. Until then, `hear` gets its counts whenever they change.
    pub fn follow(&mut self, id: JobId, hear: impl FnMut(Counts)) -> Result<JobSummary> {
        self.follow_for(id, Duration::MAX, hear)
    }

    /// As [`Self::follow`], but it also returns when `most` has passed.
    pub fn follow_for(&mut self, id: JobId, most: Duration, hear: impl FnMut(Counts)) -> Result<JobSummary> {
        self.wait_for(id, most, vec![Topic::Ends, Topic::Progress], hear)
    }

    fn wait_for(
        &mut self,
        id: JobId,
        most: Duration,
        topics: Vec<Topic>,
        mut hear: impl FnMut(Counts),
    ) -> Result<JobSummary> {
        let (start, mut subscription) = (Instant::now(), self.subscribe(Filter { jobs: vec![id], topics })?);
        let mut job = self.job(id)?;
        while !job.is_finished() {
            hear(job.counts);
            let update = self.await_events(&mut subscription, most.saturating_sub(start.elapsed()))?;
            match update.events.last().map(|event| &event.news) {
                Some(News::Progress(counts)) if !update.may_be_incomplete && counts.unfinished() > 0 => {
                    job.counts = *counts
                }
                _ if update.has_news() => job = self.job(id)?,
                _ => {}
            }
            if start.elapsed() >= most {
                break;
            }
        }
        Ok(job)
    }

    /// Returns when that is on disk. Running tasks then still have their grace.
    pub fn cancel(&mut self, jobs: Vec<JobId>) -> Result<()> {
        self.call(&Request::Cancel(jobs)).map(drop)
    }

    /// Removes finished jobs, with their output.
    pub fn forget(&mut self, jobs: Vec<JobId>) -> Result<()> {
        self.call(&Request::Forget(jobs)).map(drop)
    }
}
