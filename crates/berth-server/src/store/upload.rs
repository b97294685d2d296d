//! Jobs entering the store. Steps and entries come in batches ahead of their job, so that the server
//! never holds them all, and results go on reaching the disk in between.

use berth_core::job::{Addition, Entries, Job, Outline, Step};
use berth_core::server::OpenJob;
use berth_core::{JobId, encode};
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
            self.write_entries(upload, entries)?;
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
        is_of_run: bool,
    ) -> Result<OpenJob, Error> {
        outline.check().map_err(Error::Refused)?;
        let open = OpenJob::new(JobId::default(), job, outline);
        let earlier = Vec::from_iter(
            job.after.iter().copied().chain(open.followed()).filter(|earlier| *earlier != open.id),
        );
        earlier.iter().try_for_each(|earlier| self.summary(*earlier).map(drop))?;
        if open.outline.step_count() == 0 && job.pattern.is_none() {
            return Err(Error::Refused("the job has no tasks".into()));
        }
        self.transaction(|| {
            let sql = "INSERT INTO jobs VALUES (NULL, ?, ?, NULL, ?, 0, 0, 0, 0, 0, ?, ?, ?) RETURNING job";
            let counts = open.counts();
            let row = params![
                job.name,
                unix_ms(),
                counts.total(),
                upload.0,
                self.log.end(),
                is_of_run.then_some("run")
            ];
            let id = JobId(self.db.value(sql, row)?);
            self.write_job(id, job)?;
            self.write_steps(upload, open.outline.step_count() - last_steps.len(), last_steps)?;
            job.pattern.as_ref().map_or(Ok(()), |_| self.write_standing(id, &open.standing))?;
            for earlier in earlier {
                self.db.run("REPLACE INTO job_order VALUES (?, ?)", [earlier.0, id.0])?;
            }
            self.db.run("DELETE FROM open_uploads WHERE upload = ?", [upload.0])?;
            self.journal.record(Some(id), News::Submitted(counts));
            self.with_earlier(OpenJob { id, ..open }, &job.after)
        })
    }

    pub(super) fn upload_of(&self, id: JobId) -> Result<Upload, Error> {
        self.db.value("SELECT upload FROM jobs WHERE job = ?", [id.0]).map(Upload)
    }

    pub(super) fn write_addition(
        &self,
        Addition { job, position, steps, entries, .. }: &Addition,
    ) -> Result<(), Error> {
        let upload = self.upload_of(*job)?;
        self.write_entries(upload, entries)?;
        self.write_steps(upload, *position as usize, steps)
    }

    pub(super) fn write_entries(&self, upload: Upload, chunks: &[Entries]) -> Result<(), Error> {
        chunks.iter().try_for_each(|chunk| {
            self.db
                .run(
                    "REPLACE INTO entries VALUES (?, ?, ?)",
                    params![upload.0, clamped(chunk.indexes().start), encode(chunk)],
                )
                .map(drop)
        })
    }

    pub(super) fn write_job(&self, id: JobId, job: &Job) -> Result<(), Error> {
        self.last_read.take();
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
