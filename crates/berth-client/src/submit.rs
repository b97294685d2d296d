//! Handing a job to the server.

use std::ops::Range;
use std::sync::Arc;

use berth_core::JobId;
use berth_core::job::{Entries, Intake, Script, Step};
use berth_spec::options::Selection;
use berth_spec::{Draft, Earlier, Remark};
use berth_wire::api::{Query, Request, Response};
use bstr::ByteSlice;

use crate::error::{Error, Result, answer, refuse};
use crate::folder::{Folder, RESTART};

/// Steps go to the server in frames of about this size.
const STEP_BATCH_BYTES: usize = 2 << 20;

/// So many of the newest jobs are checked for an older text of a script.
const JOBS_COMPARED: u64 = 4;

pub struct Submitted {
    pub id: JobId,
    /// What its tasks ask for, if no worker could hold them.
    pub too_large: Option<String>,
}

impl Folder {
    /// Returns when the job is on disk.
    pub fn submit(&mut self, draft: Draft) -> Result<Submitted> {
        let (draft_descriptors, least_protocol) = (draft.named_descriptors(), draft.least_protocol());
        let Draft { mut job, steps, entries, after, after_any, .. } = draft;
        let [strict, tolerated] = [after, after_any].map(|selections| {
            self.jobs(&selections).map(|jobs| Vec::from_iter(jobs.iter().map(|job| job.id)))
        });
        (job.after, job.tolerates) = (strict?, tolerated?);
        job.tolerates.retain(|earlier| !job.after.contains(earlier));
        job.after.extend(&job.tolerates);
        if let Some(number) = draft_descriptors.first() {
            refuse!(
                "/dev/fd/{number} is open only in this command, as for a `<( )`, so tasks could not read it; use a file, or put it inside --shell"
            );
        } else if least_protocol > self.protocol() {
            refuse!("the server is an older Berth, which cannot run this job as it is meant; {RESTART}");
        } else if self.protocol() == Some(1) {
            (self.tell)(&Remark::Warning("the server is an older Berth, so tasks get neither bash nor your limits; restart it and its workers".into()));
        }
        job.script.as_ref().map(|script| self.warn_of_changed_script(script)).transpose()?;
        entries.drain(|chunks| self.call(&Request::Stage(Vec::new(), chunks)).map(drop))?;
        let (mut batch, mut batch_bytes): (Vec<Step>, _) = (Vec::new(), 0);
        for step in steps {
            if batch_bytes >= STEP_BATCH_BYTES {
                self.call(&Request::Stage(std::mem::take(&mut batch), Vec::new()))?;
                batch_bytes = 0;
            }
            batch_bytes += berth_core::encode(&step).len();
            batch.push(step);
        }
        Ok(
            answer!(self.call(&Request::Submit(Box::new(job), batch))?, Response::Submitted(id, too_large) => Submitted { id, too_large }),
        )
    }

    /// Whoever is used to `sbatch` expects the jobs before to keep their text.
    fn warn_of_changed_script(&mut self, script: &Script) -> Result<()> {
        let last = self.last_job()?.map_or(0, |job| job.id.0);
        for earlier in self
            .jobs_in((last + 1).saturating_sub(JOBS_COMPARED)..last + 1)?
            .iter()
            .rev()
            .filter(|job| !job.is_finished())
        {
            let theirs = self.submission(earlier.id)?.script;
            if theirs.is_some_and(|theirs| {
                theirs.path == script.path && theirs.text.is_none() && theirs.digest != script.digest
            }) {
                (self.tell)(&Remark::Warning(format!(
                    "{} has changed since job {} was submitted, whose tasks will run the new text too; --snapshot keeps a job's text",
                    script.path.as_bstr(),
                    earlier.id
                )));
                break;
            }
        }
        Ok(())
    }
}

impl From<Error> for berth_spec::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Refused(why) | Error::Store(berth_server::Error::Refused(why)) => Self::Refused(why),
            other => Self::Earlier(other.to_string()),
        }
    }
}

impl Earlier for Folder {
    fn job(&mut self, selection: &Selection) -> berth_spec::Result<(JobId, Vec<Step>, bool)> {
        let [job] = &self.jobs(std::slice::from_ref(selection))?[..] else {
            return Err(berth_spec::Error::Refused(
                "--after-each takes one job; give it once for each".into(),
            ));
        };
        Ok((
            job.id,
            self.steps(job.id)?.1.into_iter().map(|(step, _)| step).collect(),
            job.intake == Intake::Open,
        ))
    }

    fn stored(&mut self, job: JobId, indexes: Range<u64>) -> berth_spec::Result<Entries> {
        let chunk_at = |index| {
            Ok(answer!(self.read(Query::Stored(job, index))?, Response::Stored(chunk) => Arc::new(chunk)))
        };
        Ok(Entries::gather::<Error>(indexes, chunk_at)?)
    }
}
