//! Changing a job while it lives. Each call returns when the change is on disk.

use berth_core::job::{Amendment, Array, Limits};
pub use berth_core::server::Change;
use berth_core::{Counts, IndexSet, JobId, State};
use berth_spec::{Extension, Remark};
use berth_wire::api::{Request, Response};

use crate::error::{Error, Result, answer};
use crate::folder::Folder;

impl Folder {
    /// Tells to how many tasks it has applied. Once it has returned, no task starts against it.
    pub fn change(&mut self, job: JobId, change: Change) -> Result<u64> {
        if let Change::Set(amendment) = &change {
            self.check_understood(amendment)?;
        }
        self.request_change(job, &Request::Change(job, change))
    }

    /// An older server would pass over what it does not know, and take `--mem auto` for no memory at all.
    fn check_understood(&self, amendment: &Amendment) -> Result<()> {
        if (amendment.learns_memory || amendment.max_continues.is_some()) && !self.speaks(4) {
            let why = "the server is too old for --mem auto and --max-continues; restart it with this Berth";
            return Err(Error::Refused(why.into()));
        }
        Ok(())
    }

    /// A stream would otherwise say the same for every line.
    fn warn_if_too_large(&mut self, job: JobId, too_large: Option<String>) {
        if let Some(what) = too_large.filter(|_| self.too_large.replace(job) != Some(job)) {
            (self.tell)(&Remark::Warning(format!(
                "tasks ask for {what}; job {job} waits until a worker has that"
            )));
        }
    }

    /// Gives the new tasks' numbers and the job's counts.
    pub(crate) fn request_addition(&mut self, job: JobId, request: &Request) -> Result<(Array, Counts)> {
        let (numbers, counts, too_large) = answer!(self.call(request)?, Response::Added(numbers, counts, too_large) => (numbers, counts, too_large));
        self.warn_if_too_large(job, too_large);
        Ok((numbers, counts))
    }

    fn request_change(&mut self, job: JobId, request: &Request) -> Result<u64> {
        let (count, silent, too_large) = answer!(self.call(request)?, Response::Changed(count, silent, too_large) => (count, silent, too_large));
        self.warn_if_too_large(job, too_large);
        match silent.is_empty() {
            true => Ok(count),
            false => Err(Error::Unheeded(silent.iter().map(|worker| worker.0..worker.0 + 1).collect())),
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
        self.check_understood(amendment)?;
        if tasks.is_none() && amendment.is_empty() && !self.speaks(3) {
            return self.call(&Request::Retry(job)).map(|_| None);
        }
        let request =
            Request::RetryTasks(job, tasks.unwrap_or((0..u64::MAX).into()), Box::new(amendment.clone()));
        let mut summaries = self.steps(job)?.1;
        summaries.retain(|(step, counts)| {
            !step.plan.tolerates.is_empty()
                && !step.plan.is_dropped
                && counts[State::Succeeded] + counts[State::Running] > 0
        });
        let count = self.request_change(job, &request)?;
        if let Some(name) = summaries.iter().find_map(|(step, _)| step.name.as_ref()).filter(|_| count > 0) {
            (self.tell)(&Remark::Warning(format!(
                "`{name}` has needs-any and has started already, so it does not run again; if it reads what is retried, its result is outdated until a run with --rerun {name}"
            )));
        }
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
        let (mut failure, mut unsent) = (None, 0);
        let sent = extension.each_portion(|steps, entries| {
            if failure.is_some() {
                unsent += steps.iter().map(|step| step.plan.count()).sum::<u64>();
                return Ok(());
            }
            match self.request_addition(job, &Request::Add(job, steps, entries, has_own_ids)) {
                Ok((added, _)) => added.stretches(0..u64::MAX).for_each(|stretch| numbers.push(stretch)),
                // A server that cannot write may still add this portion, and says so. That is not true of the rest.
                Err(Error::Failed(why)) => failure = Some(why),
                Err(error) => return Err(error),
            }
            Ok(())
        });
        let sent = sent.and(match failure {
            Some(why) if unsent > 0 => Err(Error::Failed(format!(
                "{why}; the last {unsent} tasks were never sent, and have to be added again"
            ))),
            Some(why) => Err(Error::Failed(why)),
            None => Ok(()),
        });
        match sent {
            Err(error) if !numbers.is_empty() => {
                Err(Error::Failed(format!("{error}; the tasks {numbers} have been added")))
            }
            sent => sent.map(|()| numbers),
        }
    }
}
