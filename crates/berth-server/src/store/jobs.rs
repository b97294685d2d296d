//! Jobs in the store: reading them, and opening them again.

use std::collections::BTreeSet;
use std::ops::Range;

use berth_core::job::{Entries, Job, Outline, Plan, Step};
use berth_core::server::{OpenJob, Past, Progress, Reopening, WorkerEnd, WorkerRecord};
use berth_core::{Counts, IndexSet, JobId, State, StepId, encode};
use rusqlite::params;

use super::{Cbor, Store, clamped, decoded};
use crate::{Error, unix_ms};

impl Store {
    pub fn job(&self, id: JobId) -> Result<Job, Error> {
        self.db.value("SELECT spec FROM job_specs WHERE job = ?", [id.0]).map(|Cbor(job)| job)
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
        Ok(stored.map_or_else(|| Progress::new(plan.indexes.clone()), |Cbor(progress)| progress))
    }

    pub fn entries(&self, id: JobId, indexes: Range<u64>) -> Result<Entries, Error> {
        let mut entries = Entries::starting_at(indexes.start);
        while entries.indexes().end < indexes.end {
            let next = entries.indexes().end;
            let sql = "SELECT entries FROM entries WHERE upload = (SELECT upload FROM jobs WHERE job = ?) AND idx <= ? ORDER BY idx DESC LIMIT 1";
            let Cbor::<Entries>(chunk) = self.db.value(sql, [id.0, next])?;
            (next..indexes.end).map_while(|index| chunk.get(index)).for_each(|entry| entries.push(entry));
            if entries.indexes().end == next {
                return Err(Error::Damaged(format!("job {id} lacks some of its entries")));
            }
        }
        Ok(entries)
    }

    pub(super) fn open_job(&self, id: JobId) -> Result<OpenJob, Error> {
        let Job { limits, after, .. } = self.job(id)?;
        // A job that has been forgotten holds nothing up.
        let after = after.into_iter().filter_map(|earlier| self.find_summary(earlier).transpose());
        let after = after
            .map(|earlier| earlier.map(|earlier| (earlier.id, earlier.counts.state())))
            .collect::<Result<_, _>>()?;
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
        let job = OpenJob { id, limits, after, outline, progress };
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

    /// Stores a [`Reopening`] of each of the job's steps.
    pub(super) fn reopen(&self, id: JobId, remember_cut_offs: bool) -> Result<(), Error> {
        let sql = "UPDATE attempts SET state = 'waiting', outcome = coalesce(outcome, 'lost') WHERE job = ? AND state NOT IN ('succeeded', 'waiting')";
        self.db.run(sql, [id.0])?;
        let mut all = Vec::new();
        for (Step { plan, .. }, position) in self.steps(id)?.into_iter().zip(0..) {
            let mut reopening = Reopening::new(
                &plan,
                self.progress(id, position, &plan).unwrap_or_default(),
                remember_cut_offs,
            );
            let sql = "SELECT idx, max(attempt), max(state = 'succeeded'), sum(outcome = 'cut_off'), max(iif(outcome = 'cut_off', wall_us, 0)) \
                       FROM attempts WHERE job = ? AND idx >= ? AND idx < ? GROUP BY idx";
            let mut statement = self.db.0.prepare_cached(sql)?;
            let mut tried = statement.query([id.0, plan.indexes.start, plan.indexes.end])?;
            while let Some(row) = tried.next()? {
                let (index, attempts, has_succeeded, cut_offs, longest_cut_off_us) = row.try_into()?;
                reopening.add(index, Past { attempts, has_succeeded, cut_offs, longest_cut_off_us });
            }
            let progress = reopening.finish();
            self.write_progress(StepId { job: id, position }, &progress)?;
            all.push(progress.counts);
        }
        self.write_counts(id, &all.into_iter().sum())
    }

    /// Opens a finished job again, and with it the jobs that were skipped because of it.
    pub(crate) fn retry(&self, id: JobId) -> Result<Vec<OpenJob>, Error> {
        let counts = self.summary(id)?.counts;
        if counts.unfinished() > 0 {
            return Err(Error::Refused(format!("job {id} has not finished; wait for it or cancel it first")));
        }
        if counts[State::Skipped] == counts.total() {
            for earlier in self.job(id)?.after {
                self.find_summary(earlier)?.ok_or_else(|| {
                    Error::Refused(format!(
                        "job {id} comes after job {earlier}, which has been forgotten; submit it anew"
                    ))
                })?;
            }
        }
        let culprit = self
            .open_job(id)?
            .after
            .into_iter()
            .find(|(_, state)| state.is_final() && *state != State::Succeeded);
        if let Some((earlier, _)) = culprit.filter(|_| !counts.all_succeeded()) {
            return Err(Error::Refused(format!(
                "job {id} comes after job {earlier}, which has not succeeded; retry that one"
            )));
        }
        self.transaction(|| {
            let mut pending: BTreeSet<JobId> = Some(id).filter(|_| !counts.all_succeeded()).into_iter().collect();
            let mut opened = Vec::new();
            // In the order of ids, so that each job finds those before it open already.
            while let Some(job) = pending.pop_first() {
                self.reopen(job, false)?;
                opened.push(self.open_job(job)?);
                let sql = "SELECT job FROM job_order JOIN jobs USING (job) WHERE earlier = ? AND skipped > 0 AND finished_ms IS NOT NULL";
                pending.extend(self.db.rows(sql, [job.0], |row| row.get(0).map(JobId))?);
            }
            Ok(opened)
        })
    }

    /// The job of a folder that only `berth run` has used, with its fingerprint.
    pub fn job_of_run(&self) -> Result<Option<(JobId, String)>, Error> {
        let jobs = self.db.rows("SELECT job, fingerprint FROM jobs LIMIT 2", (), |row| {
            Ok((JobId(row.get(0)?), row.get::<_, Option<String>>(1)?))
        })?;
        let has_standing_workers = self.unended_workers()?.iter().any(|(_, record)| !record.profile.of_run);
        match &jobs[..] {
            [] if !has_standing_workers => Ok(None),
            [(job, Some(fingerprint))] if !has_standing_workers => Ok(Some((*job, fingerprint.clone()))),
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

    /// Ends every worker and loan. Only for a folder on whose behalf nothing runs any more.
    pub(super) fn end_workers(&self, end: WorkerEnd) -> Result<(), Error> {
        for (worker, record) in self.unended_workers()? {
            let record = encode(&WorkerRecord { end: Some(end), ..record });
            self.db.run(
                "UPDATE workers SET ended_ms = ?, record = ? WHERE worker = ?",
                params![unix_ms(), record, worker],
            )?;
        }
        self.db.run("DELETE FROM loans", ()).and(self.db.run("DELETE FROM gangs", ())).map(drop)
    }

    /// Readies the job of an earlier `berth run` to go on, with new options if they are given. The
    /// `void` tasks run again even if they have succeeded.
    pub fn resume(&self, id: JobId, anew: Option<(&Job, &[Step])>, void: &IndexSet) -> Result<(), Error> {
        self.transaction(|| {
            self.end_workers(WorkerEnd::Died)?;
            if let Some((job, steps)) = anew {
                self.write_job(id, job)?;
                self.upload_of(id)?.into_iter().try_for_each(|upload| self.write_steps(upload, 0, steps))?;
                self.db.run("UPDATE jobs SET name = ? WHERE job = ?", params![job.name, id.0])?;
            }
            for indexes in void.ranges() {
                let sql = "UPDATE attempts SET state = 'waiting' WHERE job = ? AND idx >= ? AND idx < ? AND state = 'succeeded'";
                self.db.run(sql, [id.0, indexes.start, indexes.end])?;
            }
            self.reopen(id, true)
        })
    }
}
