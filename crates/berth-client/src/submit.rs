//! Handing a job to the server.

use berth_core::JobId;
use berth_core::job::{Script, Step};
use berth_spec::{Draft, Remark};
use berth_wire::api::{Query, Request, Response};
use bstr::ByteSlice;

use crate::error::{Result, answer, refuse};
use crate::folder::Folder;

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
        let draft_descriptors = draft.named_descriptors();
        let Draft { mut job, steps, entries, after, .. } = draft;
        job.after = self.jobs(&after)?.iter().map(|earlier| earlier.id).collect();
        if let Some(number) = draft_descriptors.first() {
            refuse!(
                "/dev/fd/{number} is open only in this command, as for a `<( )`, so tasks could not read it; use a file, or put it inside --shell"
            );
        } else if steps.iter().any(|step| step.plan.least_protocol > self.protocol()) {
            refuse!(
                "the server is an older Berth, which cannot run this job as it is meant; restart it with `berth server stop --keep-workers` and `berth server start`"
            );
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
            answer!(self.call(&Request::Submit(job, batch))?, Response::Submitted(id, too_large) => Submitted { id, too_large }),
        )
    }

    /// Whoever is used to `sbatch` expects the jobs before to keep their text.
    fn warn_of_changed_script(&mut self, script: &Script) -> Result<()> {
        let last = self.last_job()?.map_or(0, |job| job.id.0);
        for earlier in self
            .jobs_in((last + 1).saturating_sub(JOBS_COMPARED)..last + 1)?
            .iter()
            .rev()
            .filter(|job| job.counts.unfinished() > 0)
        {
            let theirs = answer!(self.read(Query::Steps(earlier.id, u32::MAX))?, Response::Steps(job, _) => job.script);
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
