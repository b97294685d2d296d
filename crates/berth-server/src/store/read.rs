//! Answers to clients' queries. Each does a bounded amount of work, so none holds up a commit for long.

use std::collections::BTreeMap;
use std::ops::Range;

use berth_core::job::Step;
use berth_core::protocol::Stream;
use berth_core::server::{Progress, WorkerRecord};
use berth_core::{AttemptId, Counts, JobId, Outcome, State, Usage, WorkerId};
use berth_topo::GpuToken;
use berth_wire::api::{Attempt, JobSummary, Query, Response, Tally, TaskDetails, TaskSummary, WorkerSummary};
use rusqlite::{Row, params};

use super::{Cbor, Store, clamped, decoded};
use crate::Error;

/// Rows looked at for one answer.
const PAGE: u64 = 2_000;
/// Steps are large, and so are the names of a page of jobs.
const PAGE_BYTES: usize = 1 << 20;
const ATTEMPTS_SHOWN: u64 = 100;
/// A few lines of a traceback, and a few screens.
const STDERR_BYTES: usize = 2_000;
const TAIL_BYTES: usize = 16 << 10;

const ATTEMPT_COLUMNS: &str = "idx, state, attempt, worker, coalesce((SELECT host FROM workers WHERE worker = attempts.worker), ''), \
    started_ms, cpus, gpus, outcome, exit_code, signal, error, wall_us, cpu_us, max_rss_bytes, nodes, gpu_busy_us";

impl Store {
    pub fn answer(&mut self, query: Query) -> Result<Response, Error> {
        Ok(match query {
            Query::Jobs(ids) => Response::Jobs(self.summaries(ids)?),
            Query::LastJob => Response::Jobs(
                self.summaries(self.db.value("SELECT coalesce(max(job), 0) FROM jobs", ())?..u64::MAX)?,
            ),
            Query::Steps(job, from) => Response::Steps(
                Box::new(self.summary(job).and_then(|_| self.job(job))?),
                self.step_page(job, from)?,
            ),
            Query::Tasks(job, from, states) => self.tasks(job, from, &states)?,
            Query::Task(job, index) => Response::Task(Box::new(self.task(job, index)?)),
            Query::Find(job, text) => Response::Indexes(self.find(job, &text)?),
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
        let sql = "SELECT job, name, submitted_ms, finished_ms, waiting, running, succeeded, failed, cancelled, skipped \
                   FROM jobs WHERE job >= ? AND job < ? ORDER BY job LIMIT ?";
        let is_dead_run = self.is_dead_run()?;
        self.db.rows(sql, [clamped(ids.start), clamped(ids.end), PAGE], |row| {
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
            })
        })
    }

    pub(super) fn find_summary(&self, id: JobId) -> Result<Option<JobSummary>, Error> {
        Ok(self.summaries(id.0..id.0.saturating_add(1))?.pop())
    }

    pub fn summary(&self, id: JobId) -> Result<JobSummary, Error> {
        self.find_summary(id)?.ok_or_else(|| Error::Refused(format!("there is no job {id}")))
    }

    fn step_page(&self, job: JobId, from: u32) -> Result<Vec<(Step, Counts)>, Error> {
        let sql = "SELECT spec, position, length(spec) FROM steps WHERE job = ? AND position >= ? ORDER BY position LIMIT ?";
        let mut statement = self.db.0.prepare_cached(sql)?;
        let mut rows = statement.query(params![job.0, from, PAGE])?;
        let (mut page, mut bytes) = (Vec::new(), 0);
        while let Some(row) = rows.next()?.filter(|_| bytes < PAGE_BYTES) {
            let step: Step = decoded(row, 0)?;
            let counts = self.progress(job, row.get(1)?, &step.plan)?.counts;
            page.push((step, counts));
            bytes += row.get::<_, usize>(2)?;
        }
        Ok(page)
    }

    /// The tasks of one step, as far as `indexes` reaches.
    fn tasks_of(
        &self,
        job: JobId,
        step: &Step,
        progress: &Progress,
        indexes: Range<u64>,
    ) -> Result<Vec<TaskSummary>, Error> {
        let sql = format!(
            "SELECT {ATTEMPT_COLUMNS} FROM attempts WHERE job = ? AND idx >= ? AND idx < ? ORDER BY idx, attempt"
        );
        let mut last: BTreeMap<u64, (State, Attempt)> =
            self.db.rows(&sql, [job.0, indexes.start, indexes.end], attempt)?.into_iter().collect();
        let is_dead_run = self.is_dead_run()?;
        let task = |index| {
            let (state, last) = last.remove(&index).unzip();
            let own = state.filter(|state| state.is_final() || (*state == State::Running && !is_dead_run));
            let name = step.name.as_ref().map(|name| match step.plan.count() {
                1 => name.clone(),
                _ => format!("{name}[{}]", step.array_id(index)),
            });
            TaskSummary {
                index,
                number: step.number(index),
                name,
                state: own.or(progress.closed).unwrap_or(State::Waiting),
                last,
            }
        };
        Ok(indexes.map(task).collect())
    }

    fn tasks(&self, job: JobId, mut next: u64, states: &[State]) -> Result<Response, Error> {
        let total = self.summary(job)?.counts.total();
        let wanted = |state: State| states.is_empty() || states.contains(&state);
        let (mut tasks, mut effort) = (Vec::new(), 0);
        while next < total && effort < PAGE {
            let (position, step) = self.step_at(job, next)?;
            let progress = self.progress(job, position, &step.plan)?;
            let mut indexes = next..step.plan.indexes.end;
            // Tasks that were never tried are all alike, and there may be a trillion of them.
            if !wanted(progress.closed.unwrap_or(State::Waiting)) {
                let tried = self.db.optional(
                    "SELECT idx FROM attempts WHERE job = ? AND idx >= ? ORDER BY idx LIMIT 1",
                    [job.0, next],
                )?;
                indexes.start = tried.unwrap_or(u64::MAX).min(indexes.end);
            }
            indexes.end = indexes.end.min(indexes.start + PAGE - effort);
            (next, effort) = (indexes.end, effort + 1 + indexes.end - indexes.start);
            tasks.extend(
                self.tasks_of(job, &step, &progress, indexes)?.into_iter().filter(|task| wanted(task.state)),
            );
        }
        Ok(Response::Tasks(tasks, Some(next).filter(|next| *next < total)))
    }

    pub fn task(&mut self, id: JobId, index: u64) -> Result<TaskDetails, Error> {
        let (position, step) = self.summary(id).and_then(|_| self.step_at(id, index))?;
        let summary =
            self.tasks_of(id, &step, &self.progress(id, position, &step.plan)?, index..index + 1)?.remove(0);
        let sql = format!(
            "SELECT {ATTEMPT_COLUMNS} FROM attempts WHERE job = ? AND idx = ? ORDER BY attempt DESC LIMIT ?"
        );
        let attempts = self
            .db
            .rows(&sql, [id.0, index, ATTEMPTS_SHOWN], attempt)?
            .into_iter()
            .rev()
            .map(|(_, (_, attempt))| attempt)
            .collect();
        let entries = step.plan.entry_bytes.map(|_| self.entries(id, index..index + 1)).transpose()?;
        let last = summary.last.as_ref().map_or(0, |last| last.number);
        let stderr_tail =
            self.tail(AttemptId { job: id, index, attempt: last }, Stream::Stderr, STDERR_BYTES)?.into();
        let sql = "SELECT layout FROM layouts WHERE job = ? AND idx = ? AND attempt = ?";
        let layout = self.db.optional(sql, params![id.0, index, last])?.map(|Cbor(layout)| layout);
        let entry = entries.and_then(|entries| Some(entries.get(index)?.to_vec().into()));
        let findings = self.findings_of(id, index, last)?;
        Ok(TaskDetails { summary, job: self.job(id)?, step, entry, attempts, stderr_tail, layout, findings })
    }

    fn find(&self, job: JobId, text: &str) -> Result<Range<u64>, Error> {
        let total = self.summary(job)?.counts.total();
        let one = |index: u64| index..index + 1;
        let in_array = |step: &Step, id: u64| {
            step.array.position(id).map(|position| one(step.plan.indexes.start + position))
        };
        let found = if let Ok(number) = text.parse::<u64>() {
            match self.step_at(job, 0)? {
                (_, step) if step.name.is_none() => in_array(&step, number),
                _ => number.checked_sub(1).filter(|index| *index < total).map(one),
            }
        } else {
            let (name, id) = text.strip_suffix(']').and_then(|text| text.split_once('[')).unzip();
            let step = self.db.optional(
                "SELECT spec FROM steps WHERE job = ? AND name = ?",
                params![job.0, name.unwrap_or(text)],
            )?;
            step.and_then(|Cbor::<Step>(step)| {
                id.map_or(Some(step.plan.indexes.clone()), |id| in_array(&step, id.parse().ok()?))
            })
        };
        found.ok_or_else(|| Error::Refused(format!("job {job} has no task {text}")))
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

/// Reads [`ATTEMPT_COLUMNS`]: the task's index, the state in which the attempt left it, and the attempt.
fn attempt(row: &Row) -> rusqlite::Result<(u64, (State, Attempt))> {
    let text = |column| row.get::<_, Option<String>>(column).map(Option::unwrap_or_default);
    let usage = match row.get(12)? {
        Some(wall_us) => Some(Usage {
            wall_us,
            cpu_us: row.get(13)?,
            max_rss_bytes: row.get(14)?,
            gpu_busy_us: row.get(16)?,
        }),
        None => None,
    };
    let attempt = Attempt {
        number: row.get(2)?,
        worker: WorkerId(row.get(3)?),
        host: row.get(4)?,
        started_ms: row.get(5)?,
        cpus: text(6)?.parse().unwrap_or_default(),
        gpus: text(7)?.split_terminator(',').map(|token| GpuToken(token.to_owned())).collect(),
        outcome: Outcome::from_parts(&text(8)?, row.get(9)?, row.get(10)?, row.get(11)?),
        usage,
        nodes: row.get(15)?,
    };
    Ok((row.get(0)?, (State::from_name(&text(1)?).unwrap_or(State::Waiting), attempt)))
}
