//! Opening a job again while nothing runs on the folder's behalf: to resume a run, or after damage.

use std::io;
use std::ops::Range;

use berth_core::job::{Entries, Intake, Job, Standing, Step};
use berth_core::server::{Past, Progress, Reopening, WorkerEnd, WorkerRecord};
use berth_core::{Counts, IndexSet, JobId, State, StepId, encode};
use rusqlite::params;

use super::{Store, decoded};
use crate::{Error, unix_ms};

/// What takes the place of a run's job. Every task that it had keeps its index.
pub struct Revised<'a> {
    pub job: &'a Job,
    pub steps: &'a [Step],
    /// Of the tasks that are new.
    pub entries: &'a mut dyn Iterator<Item = io::Result<Entries>>,
}

impl Store {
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

    pub(super) fn all_progress(&self, id: JobId) -> Result<Vec<(Range<u64>, Progress)>, Error> {
        let sql = "SELECT idx, progress FROM steps JOIN progress USING (job, position) WHERE job = ? ORDER BY position";
        self.db.rows(sql, [id.0], |row| {
            let (first, progress): (u64, Progress) = (row.get(0)?, decoded(row, 1)?);
            Ok((first..first + progress.counts.total(), progress))
        })
    }

    /// With those that have been dropped. Only the attempts of steps that have not succeeded as a whole are read.
    pub fn succeeded(&self, id: JobId) -> Result<IndexSet, Error> {
        let whole =
            self.all_progress(id)?.into_iter().filter(|(_, progress)| progress.counts.all_succeeded());
        self.succeeded_besides(id, &whole.map(|(indexes, _)| indexes).collect())
    }

    pub(super) fn succeeded_besides(&self, id: JobId, known: &IndexSet) -> Result<IndexSet, Error> {
        let (mut found, sql) = (
            IndexSet::default(),
            "SELECT idx FROM attempts WHERE job = ? AND idx >= ? AND idx < ? AND state = 'succeeded' ORDER BY idx",
        );
        for gap in known.gaps(0..i64::MAX as u64) {
            for index in
                self.db.0.prepare_cached(sql)?.query_map([id.0, gap.start, gap.end], |row| row.get(0))?
            {
                found.insert(index.map(|index: u64| index..index + 1)?);
            }
        }
        Ok(found.union(known))
    }

    /// Stores a [`Reopening`] of each of the job's steps.
    pub(super) fn reopen(&self, id: JobId, steps: &[Step], succeeded: &IndexSet) -> Result<(), Error> {
        for gap in succeeded.gaps(0..i64::MAX as u64) {
            let sql = "UPDATE attempts SET state = 'waiting', outcome = coalesce(outcome, 'lost') WHERE job = ? AND idx >= ? AND idx < ? AND state != 'waiting'";
            self.db.run(sql, [id.0, gap.start, gap.end])?;
        }
        ["verdicts", "progress"].iter().try_for_each(|table| {
            self.db.run(&format!("DELETE FROM {table} WHERE job = ?"), [id.0]).map(drop)
        })?;
        let (standing, mut counts) = (self.standing(id)?, Counts::default());
        for (Step { plan, .. }, position) in steps.iter().zip(0..).filter(|(step, _)| !step.plan.is_dropped) {
            let mut reopening = Reopening::new(plan, succeeded, &standing.cancelled);
            let sql = "SELECT idx, max(attempt), sum(outcome = 'cut_off' AND is_excused IS NOT 1), \
                       max(iif(outcome = 'cut_off', coalesce(wall_us, 0), 0)), \
                       sum(outcome = 'continued' AND NOT EXISTS (SELECT 1 FROM attempts AS later WHERE later.job = attempts.job \
                       AND later.idx = attempts.idx AND later.attempt > attempts.attempt AND later.exit_code = 0)), sum(is_excused IS 1), \
                       max(iif(outcome = 'out_of_memory', max(coalesce(memory_bytes, 0), coalesce(max_rss_bytes, 0)), 0)) \
                       FROM attempts LEFT JOIN guesses USING (job, idx, attempt) \
                       WHERE job = ? AND idx >= ? AND idx < ? GROUP BY idx";
            for gap in succeeded.gaps(plan.indexes.clone()) {
                for tried in self
                    .db
                    .0
                    .prepare_cached(sql)?
                    .query_map([id.0, gap.start, gap.end], |row| row.try_into())?
                {
                    let (index, attempts, cut_offs, longest_cut_off_us, continues, excused, outgrown_bytes) =
                        tried?;
                    reopening.add(
                        index,
                        Past { attempts, cut_offs, longest_cut_off_us, continues, excused, outgrown_bytes },
                    );
                }
            }
            let (progress, verdicts) = reopening.finish();
            verdicts.iter().try_for_each(|verdict| self.write_verdict(id, verdict))?;
            self.write_progress(StepId { job: id, position }, &progress)?;
            counts += progress.counts;
        }
        self.write_counts(id, &counts, counts[State::Waiting] == 0 && standing.intake != Intake::Open)
    }

    /// Readies the job of an earlier `berth run` to go on. Every task runs again but those that count as `succeeded`.
    pub fn resume(
        &self,
        id: JobId,
        revised: Option<Revised>,
        standing: &Standing,
        succeeded: &IndexSet,
    ) -> Result<(), Error> {
        self.transaction(|| {
            self.end_workers(WorkerEnd::Died)?;
            self.write_standing(id, standing)?;
            let Some(Revised { job, steps, entries }) = revised else {
                return self.reopen(id, &self.steps(id)?, succeeded);
            };
            let upload = self.upload_of(id)?;
            self.write_job(id, job)?;
            self.db.run("UPDATE jobs SET name = ? WHERE job = ?", params![job.name, id.0])?;
            self.db.run("DELETE FROM step_specs WHERE upload = ?", [upload.0])?;
            self.write_steps(upload, 0, steps)?;
            for chunk in entries {
                self.write_entries(upload, &[chunk?])?;
            }
            self.reopen(id, steps, succeeded)
        })
    }
}
