//! Reading jobs: their steps, their entries and their standing.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use berth_core::job::{Amendment, Entries, Job, Outline, Plan, Standing, Step};
use berth_core::server::{OpenJob, Progress, WorkerRecord};
use berth_core::{Counts, IndexSet, JobId, encode};
use rusqlite::params;

use super::{Cbor, Store, clamped, decoded};
use crate::Error;

/// Tasks with different requests, and the factors of a sweep, take turns among many chunks of entries.
const CHUNKS_KEPT: usize = 256;
const LARGE_CHUNK_BYTES: usize = 64 << 10;

impl Store {
    pub fn job(&self, id: JobId) -> Result<Job, Error> {
        self.db.value("SELECT spec FROM job_specs WHERE job = ?", [id.0]).map(|Cbor(job)| job)
    }

    /// How these tasks would be run with one more amendment; in an open job without any, its first.
    pub fn amended_plans(&self, id: JobId, tasks: &IndexSet, new: &Amendment) -> Result<Vec<Plan>, Error> {
        let (summary, standing, mut plans) = (self.summary(id)?, self.standing(id)?, Vec::new());
        let mut amend = |mut plan: Plan, earlier: Option<&Amendment>| {
            earlier.into_iter().chain([new]).for_each(|amendment| amendment.apply_to_plan(&mut plan));
            plans.push(plan);
        };
        if summary.counts.total() == 0
            && let Some(pattern) = self.job(id)?.pattern
        {
            amend(pattern.step.plan, standing.amendments.general());
        }
        for Step { plan, .. } in self.steps(id)?.into_iter().filter(|step| !step.plan.is_dropped) {
            let runs = standing.amendments.split(plan.indexes.clone()).into_iter();
            let chosen = runs.filter(|(_, run)| tasks.within(run.clone()).next().is_some());
            for number in BTreeSet::from_iter(chosen.map(|(number, _)| number)) {
                amend(plan.clone(), standing.amendments.get(number));
            }
        }
        Ok(plans)
    }

    pub fn steps(&self, id: JobId) -> Result<Vec<Step>, Error> {
        self.db.rows("SELECT spec FROM steps WHERE job = ? ORDER BY idx", [id.0], |row| decoded(row, 0))
    }

    /// The step that has the task with this index, and its position.
    pub(super) fn step_at(&self, id: JobId, index: u64) -> Result<(u32, Step), Error> {
        let sql = "SELECT position, spec FROM steps WHERE job = ? AND idx <= ? ORDER BY idx DESC LIMIT 1";
        let found = self
            .db
            .rows(sql, [id.0, clamped(index)], |row| Ok((row.get(0)?, decoded::<Step>(row, 1)?)))?
            .pop();
        found
            .filter(|(_, step)| step.plan.indexes.contains(&index))
            .ok_or_else(|| Error::Refused(format!("job {id} has no such task")))
    }

    pub(super) fn progress(&self, id: JobId, position: u32, plan: &Plan) -> Result<Progress, Error> {
        let sql = "SELECT progress FROM progress WHERE job = ? AND position = ?";
        let stored = self.db.optional(sql, params![id.0, position])?;
        Ok(stored.map_or_else(|| Progress::at_first(plan, plan.indexes.clone()), |Cbor(progress)| progress))
    }

    pub fn last_step(&self, id: JobId) -> Result<Option<(u32, Step)>, Error> {
        let sql = "SELECT position, spec FROM steps WHERE job = ? ORDER BY idx DESC LIMIT 1";
        Ok(self.db.rows(sql, [id.0], |row| Ok((row.get(0)?, decoded(row, 1)?)))?.pop())
    }

    pub fn standing(&self, id: JobId) -> Result<Arc<Standing>, Error> {
        let known = self.last_read.borrow_mut().standing.take().filter(|(last, _)| *last == id);
        let read = || self.db.optional("SELECT standing FROM standings WHERE job = ?", [id.0]);
        let standing = known.map_or_else(
            || read().map(|found| found.map_or_else(Arc::default, |Cbor(standing)| Arc::new(standing))),
            |(_, standing)| Ok(standing),
        )?;
        self.last_read.borrow_mut().standing = Some((id, standing.clone()));
        Ok(standing)
    }

    pub(super) fn write_standing(&self, id: JobId, standing: &Standing) -> Result<(), Error> {
        self.last_read.take();
        let row = params![id.0, encode(&standing.intake), standing.is_held, encode(standing)];
        self.db.run("REPLACE INTO standings VALUES (?, ?, ?, ?)", row).map(drop)
    }

    /// The one that has this index, if any has.
    pub(super) fn chunk_at(&self, id: JobId, index: u64) -> Result<Arc<Entries>, Error> {
        let chunks = &mut self.last_read.borrow_mut().entries;
        if let Some((_, chunk)) =
            chunks.iter().rfind(|(job, chunk)| *job == id && chunk.indexes().contains(&index))
        {
            return Ok(chunk.clone());
        }
        let sql = "SELECT entries FROM entries WHERE upload = (SELECT upload FROM jobs WHERE job = ?) AND idx <= ? ORDER BY idx DESC LIMIT 1";
        let chunk: Arc<Entries> =
            self.db.value(sql, [id.0, clamped(index)]).map(|Cbor(chunk)| Arc::new(chunk))?;
        if chunks.len() >= CHUNKS_KEPT || chunk.size_bytes() > LARGE_CHUNK_BYTES {
            chunks.clear();
        }
        chunks.push((id, chunk.clone()));
        Ok(chunk)
    }

    pub fn stored_entries(&self, id: JobId, indexes: Range<u64>) -> Result<Entries, Error> {
        let entries = Entries::gather(indexes.clone(), |index| self.chunk_at(id, index))?;
        if entries.indexes() == indexes {
            Ok(entries)
        } else {
            Err(Error::Damaged(format!("job {id} lacks some of its entries")))
        }
    }

    /// Of some of a step's tasks, if they have any. Those of calls mean something only to their interpreter.
    pub fn entries(&self, id: JobId, step: &Step, indexes: Range<u64>) -> Result<Option<Entries>, Error> {
        if step.plan.calls.is_some() {
            return Ok(None);
        }
        step.entries(indexes, |stored| self.stored_entries(id, stored))
    }

    /// Fills in what a job must know of earlier ones. One that has been forgotten holds nothing up.
    pub(super) fn with_earlier(&self, mut open: OpenJob, after: &[JobId]) -> Result<OpenJob, Error> {
        for earlier in after {
            open.after.extend(self.find_summary(*earlier)?.map(|earlier| (earlier.id, earlier.state())));
        }
        for followed in open.followed() {
            let setbacks =
                if self.find_summary(followed)?.is_some() { self.setbacks(followed)? } else { Vec::new() };
            open.failed_leaders
                .insert(followed, setbacks.into_iter().map(|setback| setback.indexes).collect());
        }
        Ok(OpenJob { has_past: self.has_past(&open)?, ..open })
    }

    pub(super) fn open_job(&self, id: JobId) -> Result<OpenJob, Error> {
        let mut outline = Outline::default();
        let mut statement = self.db.0.prepare_cached("SELECT spec FROM steps WHERE job = ? ORDER BY idx")?;
        for step in statement.query_map([id.0], |row| decoded(row, 0))? {
            outline.push(&step?).map_err(Error::Damaged)?;
        }
        outline.check().map_err(Error::Damaged)?;
        let mut statement =
            self.db.0.prepare_cached("SELECT position, progress FROM progress WHERE job = ?")?;
        let progress = statement
            .query_map([id.0], |row| Ok((row.get(0)?, decoded(row, 1)?)))?
            .collect::<Result<_, _>>()?;
        let (spec, standing) = (self.job(id)?, Standing::clone(&*self.standing(id)?));
        let job = self
            .with_earlier(OpenJob { standing, progress, ..OpenJob::new(id, &spec, outline) }, &spec.after)?;
        // A lost row of progress must not pass for a step with which nothing has happened.
        match job.counts() == self.stored_counts(id)? {
            true => Ok(job),
            false => Err(Error::Damaged(format!("the tasks of job {id} do not add up"))),
        }
    }

    fn stored_counts(&self, id: JobId) -> Result<Counts, Error> {
        Ok(self
            .db
            .rows("SELECT * FROM jobs WHERE job = ?", [id.0], super::read::counts)?
            .pop()
            .unwrap_or_default())
    }

    /// The job of a folder that only `berth run` has used. Such a job has a fingerprint, whose text no longer matters.
    pub fn job_of_run(&self) -> Result<Option<JobId>, Error> {
        let jobs = self.db.rows("SELECT job, fingerprint FROM jobs LIMIT 2", (), |row| {
            Ok((JobId(row.get(0)?), row.get::<_, Option<String>>(1)?))
        })?;
        let has_standing_workers = self.unended_workers()?.iter().any(|(_, record)| !record.profile.of_run);
        match &jobs[..] {
            [] if !has_standing_workers => Ok(None),
            [(job, Some(_))] if !has_standing_workers => Ok(Some(*job)),
            _ => Err(Error::Refused(format!(
                "{} is a server's state folder; give `run` a --dir of its own",
                self.folder.display()
            ))),
        }
    }

    pub fn unended_workers(&self) -> Result<Vec<(u64, WorkerRecord)>, Error> {
        self.db.rows("SELECT worker, record FROM workers WHERE ended_ms IS NULL", (), |row| {
            Ok((row.get(0)?, decoded(row, 1)?))
        })
    }
}
