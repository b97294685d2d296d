//! Changing a job while it lives. Each call returns when the change is on disk.

use berth_core::job::{Amendment, Array, Limits};
pub use berth_core::server::Change;
use berth_core::{IndexSet, JobId};
use berth_spec::Extension;
use berth_wire::api::{Request, Response};

use crate::error::{Error, Result, answer};
use crate::folder::Folder;

impl Folder {
    /// Tells to how many tasks it has applied. Once it has returned, no task starts against it.
    pub fn change(&mut self, job: JobId, change: Change) -> Result<u64> {
        match answer!(self.call(&Request::Change(job, change))?, Response::Changed(count, silent) => (count, silent))
        {
            (count, silent) if silent.is_empty() => Ok(count),
            (_, silent) => Err(Error::Unheeded(silent.iter().map(|worker| worker.0..worker.0 + 1).collect())),
        }
    }

    /// Runs again those of these tasks, or else of all, that have ended without success, and what was skipped because of
    /// them. Tells how many of the job's tasks that makes, unless the server is too old to say.
    pub fn retry(
        &mut self,
        job: JobId,
        tasks: Option<IndexSet>,
        amendment: &Amendment,
    ) -> Result<Option<u64>> {
        if tasks.is_none() && amendment.is_empty() && !self.speaks(3) {
            return self.call(&Request::Retry(job)).map(|_| None);
        }
        let request =
            Request::RetryTasks(job, tasks.unwrap_or((0..u64::MAX).into()), Box::new(amendment.clone()));
        let count = answer!(self.call(&request)?, Response::Changed(count, _) => count);
        // These are the whole job's. It may be over already.
        if count > 0 && amendment.limits != Limits::default() {
            match self.change(
                job,
                Change::Set(Box::new(Amendment { limits: amendment.limits, ..Amendment::default() })),
            ) {
                Ok(_) | Err(Error::Refused(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Some(count))
    }

    /// Gives the numbers of the new tasks. Very many go in several portions, and an error says which have got there.
    pub fn add(&mut self, job: JobId, extension: Extension) -> Result<Array> {
        let (mut numbers, has_own_ids) = (Array::default(), extension.has_own_ids);
        let sent = extension.each_portion(|steps, entries| {
            let added = answer!(self.call(&Request::Add(job, steps, entries, has_own_ids))?, Response::Added(added, _) => added);
            added.stretches(0..u64::MAX).for_each(|stretch| numbers.push(stretch));
            Ok(())
        });
        match sent {
            Err(error) if !numbers.is_empty() => {
                Err(Error::Failed(format!("{error}; the tasks {numbers} have been added")))
            }
            sent => sent.map(|()| numbers),
        }
    }
}
