//! Answers to clients' queries. Each does a bounded amount of work, so none holds up a commit for long.

use std::ops::Range;

use berth_core::job::{Entries, Intake, Job, Step};
use berth_core::server::WorkerRecord;
use berth_core::{AttemptId, Counts, JobId, State, WorkerId};
use berth_wire::api::{JobSummary, Query, Response, Tally, WorkerSummary};
use rusqlite::{Params, Row, params};

use super::{Cbor, Store, clamped, decoded};
use crate::Error;

/// Rows looked at for one answer.
pub(super) const PAGE: u64 = 2_000;
/// Steps are large, and so are the names of a page of jobs.
pub(super) const PAGE_BYTES: usize = 1 << 20;
/// A few screens.
const TAIL_BYTES: usize = 16 << 10;

impl Store {
    pub fn answer(&mut self, query: Query) -> Result<Response, Error> {
        Ok(match query {
            Query::Jobs(ids) => Response::Jobs(self.summaries(ids)?),
            Query::LastJob => Response::Jobs(
                self.summaries(self.db.value("SELECT coalesce(max(job), 0) FROM jobs", ())?..u64::MAX)?,
            ),
            Query::Steps(job, from) => Response::Steps(
                Box::new(self.summary(job).and_then(|_| self.job_as_changed(job))?),
                self.step_page(job, from)?,
            ),
            Query::Tasks(job, from, states, extra) => self.tasks(job, from, &states, extra)?,
            Query::Task(job, index) => Response::Task(Box::new(self.task(job, index)?)),
            Query::Find(job, text) => {
                Response::Indexes(self.select(job, &text)?.ranges().next().unwrap_or_default())
            }
            Query::Select(job, text) => Response::Selected(self.select(job, &text)?),
            Query::Stored(job, index) => {
                Response::Stored(Entries::clone(&*self.summary(job).and_then(|_| self.chunk_at(job, index))?))
            }
            Query::Named(name) => Response::Jobs(self.summaries_where("name = ? ORDER BY job DESC", [name])?),
            Query::Events(query) => Response::Events(self.events(&query)?),
            Query::Stays(from) => Response::Stays(self.stays(from, None)?),
            Query::Ledger(cursor) => self.ledger(&cursor).map(|(page, next)| Response::Ledger(page, next))?,
            Query::Output(query) => Response::Output(self.output(&query)?),
            Query::Alloc(query) => Response::Alloc(self.answer_alloc(query)?),
            Query::Workers(from) => Response::Workers(self.workers(from)?),
            Query::History(query) => Response::History(Box::new(self.history(&query, Vec::new())?)),
            Query::Findings(jobs) => {
                let tallies = jobs.into_iter().take(Tally::MOST_JOBS).map(|job| self.tallies(job));
                Response::Findings(tallies.collect::<Result<Vec<_>, _>>()?.concat())
            }
            Query::Tail(job, index, attempt, stream) => {
                Response::Tail(self.tail(AttemptId { job, index, attempt }, stream, TAIL_BYTES)?.into())
            }
        })
    }

    /// Whether what the store calls running has died: the tasks of a `berth run` end with it.
    pub(super) fn is_dead_run(&self) -> Result<bool, Error> {
        Ok(self.owner.is_none() && self.unended_workers()?.iter().any(|(_, record)| record.profile.of_run))
    }

    fn summaries(&self, ids: Range<u64>) -> Result<Vec<JobSummary>, Error> {
        self.summaries_where("job >= ? AND job < ? ORDER BY job", [clamped(ids.start), clamped(ids.end)])
    }

    fn summaries_where(&self, condition: &str, parameters: impl Params) -> Result<Vec<JobSummary>, Error> {
        let sql = format!(
            "SELECT job, name, submitted_ms, finished_ms, intake, is_held, waiting, running, succeeded, failed, cancelled, skipped \
             FROM jobs LEFT JOIN standings USING (job) WHERE {condition} LIMIT {PAGE}"
        );
        let is_dead_run = self.is_dead_run()?;
        self.db.rows(&sql, parameters, |row| {
            let mut counts = counts(row)?;
            if is_dead_run {
                counts.shift(State::Running, State::Waiting, counts[State::Running]);
            }
            Ok(JobSummary {
                id: JobId(row.get(0)?),
                name: row.get(1)?,
                submitted_ms: row.get(2)?,
                finished_ms: row.get(3)?,
                counts,
                intake: row.get::<_, Option<_>>(4)?.map_or(Intake::Closed, |Cbor(intake)| intake),
                is_held: row.get::<_, Option<_>>(5)? == Some(true),
                time_to_finish: None,
            })
        })
    }

    pub(super) fn find_summary(&self, id: JobId) -> Result<Option<JobSummary>, Error> {
        Ok(self.summaries(id.0..id.0.saturating_add(1))?.pop())
    }

    pub fn summary(&self, id: JobId) -> Result<JobSummary, Error> {
        self.find_summary(id)?.ok_or_else(|| Error::Refused(format!("there is no job {id}")))
    }

    pub(super) fn job_as_changed(&self, id: JobId) -> Result<Job, Error> {
        let job = self.job(id)?;
        Ok(Job { limits: self.standing(id)?.limits(job.limits), ..job })
    }

    fn step_page(&self, job: JobId, from: u32) -> Result<Vec<(Step, Counts)>, Error> {
        let sql = "SELECT spec, position, length(spec) FROM steps WHERE job = ? AND position >= ? ORDER BY position LIMIT ?";
        let mut statement = self.db.0.prepare_cached(sql)?;
        let mut rows = statement.query(params![job.0, from, PAGE])?;
        let (mut page, mut bytes, standing) = (Vec::new(), 0, self.standing(job)?);
        while let Some(row) = rows.next()?.filter(|_| bytes < PAGE_BYTES) {
            let mut step: Step = decoded(row, 0)?;
            standing.amendments.general().into_iter().for_each(|amendment| amendment.apply(&mut step));
            let counts = self.progress(job, row.get(1)?, &step.plan)?.counts;
            page.push((step, counts));
            bytes += row.get::<_, usize>(2)?;
        }
        Ok(page)
    }

    fn workers(&self, from: WorkerId) -> Result<Vec<WorkerSummary>, Error> {
        let sql = "SELECT worker, record, started_ms, ended_ms FROM workers WHERE worker >= ? ORDER BY worker LIMIT ?";
        self.db.rows(sql, [clamped(from.0), PAGE], |row| {
            let record: WorkerRecord = decoded(row, 1)?;
            Ok(WorkerSummary {
                id: WorkerId(row.get(0)?),
                record,
                started_ms: row.get(2)?,
                ended_ms: row.get(3)?,
                connected: false,
                running: 0,
                queued: 0,
                totals: None,
            })
        })
    }
}

/// Reads the columns that are named after states.
pub(super) fn counts(row: &Row) -> rusqlite::Result<Counts> {
    let mut counts = Counts::default();
    for state in State::ALL {
        counts[state] = row.get(state.name())?;
    }
    Ok(counts)
}
