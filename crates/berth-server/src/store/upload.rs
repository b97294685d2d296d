//! Jobs entering the store. Steps and entries come in batches ahead of their job, so that the server
//! never holds them all, and results go on reaching the disk in between.

use berth_core::job::{Entries, Job, Outline, Step};
use berth_core::server::OpenJob;
use berth_core::{Counts, JobId, encode};
use berth_wire::events::News;
use rusqlite::params;

use super::{Store, clamped};
use crate::{Error, unix_ms};

/// Under which the parts of one job are kept.
#[derive(Clone, Copy, Debug)]
pub struct Upload(pub(super) i64);

impl Upload {
    pub fn new() -> Result<Self, Error> {
        Ok(Self(berth_host::identity::token()? as i64))
    }
}

impl Store {
    /// `first` is the position of the first of the steps.
    pub fn stage(
        &self,
        upload: Upload,
        first: usize,
        steps: &[Step],
        entries: &[Entries],
    ) -> Result<(), Error> {
        self.transaction(|| {
            self.db.run("REPLACE INTO open_uploads VALUES (?)", [upload.0])?;
            for chunk in entries {
                self.db.run(
                    "REPLACE INTO entries VALUES (?, ?, ?)",
                    params![upload.0, clamped(chunk.indexes().start), encode(chunk)],
                )?;
            }
            self.write_steps(upload, first, steps)
        })
    }

    pub fn discard(&self, upload: Upload) -> Result<(), Error> {
        self.transaction(|| self.remove_upload(upload))
    }

    pub(super) fn remove_upload(&self, upload: Upload) -> Result<(), Error> {
        ["step_specs", "entries", "open_uploads"].iter().try_for_each(|table| {
            self.db.run(&format!("DELETE FROM {table} WHERE upload = ?"), [upload.0]).map(drop)
        })
    }

    /// The outline is that of all its steps, of which only the `last_steps` have not been staged.
    pub fn insert(
        &self,
        job: &Job,
        outline: Outline,
        last_steps: &[Step],
        upload: Upload,
        fingerprint: Option<&str>,
    ) -> Result<OpenJob, Error> {
        outline.check().map_err(Error::Refused)?;
        let after = job
            .after
            .iter()
            .map(|earlier| Ok((*earlier, self.summary(*earlier)?.counts.state())))
            .collect::<Result<_, Error>>()?;
        self.transaction(|| {
            let sql = "INSERT INTO jobs VALUES (NULL, ?, ?, NULL, ?, 0, 0, 0, 0, 0, ?, ?, ?) RETURNING job";
            let row =
                params![job.name, unix_ms(), outline.task_count(), upload.0, self.log.end(), fingerprint];
            let id = JobId(self.db.value(sql, row)?);
            self.write_job(id, job)?;
            self.write_steps(upload, outline.step_count() - last_steps.len(), last_steps)?;
            for earlier in &job.after {
                self.db.run("REPLACE INTO job_order VALUES (?, ?)", [earlier.0, id.0])?;
            }
            self.db.run("DELETE FROM open_uploads WHERE upload = ?", [upload.0])?;
            self.journal.record(Some(id), News::Submitted(Counts::waiting(outline.task_count())));
            Ok(OpenJob::new(id, job.limits, after, outline))
        })
    }

    pub(super) fn upload_of(&self, id: JobId) -> Result<Option<Upload>, Error> {
        Ok(self.db.optional("SELECT upload FROM jobs WHERE job = ?", [id.0])?.map(Upload))
    }

    pub(super) fn write_job(&self, id: JobId, job: &Job) -> Result<(), Error> {
        self.db.run("REPLACE INTO job_specs VALUES (?, ?)", params![id.0, encode(job)]).map(drop)
    }

    pub(super) fn write_steps(&self, upload: Upload, first: usize, steps: &[Step]) -> Result<(), Error> {
        let mut statement = self.db.0.prepare_cached("REPLACE INTO step_specs VALUES (?, ?, ?, ?, ?)")?;
        for (step, position) in steps.iter().zip(first..) {
            statement.execute(params![
                upload.0,
                position,
                step.plan.indexes.start,
                step.name,
                encode(step)
            ])?;
        }
        Ok(())
    }
}
