//! A change that the user has asked for, and how it is carried out.

use std::fmt;
use std::path::Path;

use berth_client::{Change, Folder};
use berth_core::job::Amendment;
use berth_core::{IndexSet, JobId};
use berth_wire::api::{JobSummary, TaskSummary};

use crate::error::{Result, refuse};
use crate::show;

/// A job or a task, by what never changes about it.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub job: JobId,
    /// Its index, and the TASK of `JOB.TASK`.
    pub task: Option<(u64, String)>,
}

impl Target {
    pub fn job(job: JobId) -> Self {
        Self { job, task: None }
    }

    pub fn task(job: JobId, task: &TaskSummary) -> Self {
        let name = task.name.as_ref().map_or(task.number.to_string(), show::safe);
        Self { job, task: Some((task.index, name)) }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.task {
            Some((_, name)) => write!(f, "task {}.{name}", self.job),
            None => write!(f, "job {}", self.job),
        }
    }
}

#[derive(Debug, PartialEq)]
pub enum Action {
    Cancel,
    Hold,
    Release,
    Retry(Box<Amendment>),
    /// Always for a whole job.
    Set(Box<Amendment>),
}

#[derive(Debug, PartialEq)]
pub struct Order {
    pub action: Action,
    pub target: Target,
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = match self.action {
            Action::Cancel => "cancel",
            Action::Hold => "hold",
            Action::Release => "release",
            Action::Retry(_) => "retry",
            Action::Set(_) => "change",
        };
        write!(f, "{verb} {}", self.target)
    }
}

impl Order {
    /// Tells what has been done. That nothing has is an error. It may wait long for a silent worker.
    pub fn carry_out(&self, path: &Path) -> Result<String> {
        let folder = &mut Folder::glance(path.into())?;
        if !folder.is_live() {
            refuse!("no server is running, so nothing has changed");
        }
        let (job, target) = (&folder.job(self.target.job)?, &self.target);
        let tasks = target.task.as_ref().map(|(index, _)| IndexSet::from(*index..index + 1));
        match (&self.action, tasks) {
            (Action::Retry(amendment), tasks) => match folder.retry(job.id, tasks, amendment)? {
                Some(0) if target.task.is_some() => {
                    refuse!("it has succeeded, has not ended, or needs a task that has not succeeded")
                }
                Some(0) => refuse!("it has no task that can be retried"),
                Some(count) if count > 1 => Ok(format!("retrying {target}: {}", show::count(count, "task"))),
                _ => Ok(format!("retrying {target}")),
            },
            _ if job.is_finished() => refuse!("job {} has finished already", job.id),
            (Action::Set(amendment), _) => {
                folder.change(job.id, Change::Set(amendment.clone()))?;
                Ok(format!("changed job {}, for attempts that have not started", job.id))
            }
            (Action::Cancel, None) => {
                folder.cancel(vec![job.id])?;
                Ok(format!("cancelled {target}"))
            }
            (Action::Cancel, Some(tasks)) => self.change(folder, Change::Cancel(tasks), "cancelled"),
            (Action::Hold, tasks) => self.change(folder, Change::Hold(tasks), "holding"),
            (Action::Release, tasks) => self.release(folder, job, tasks),
        }
    }

    fn change(&self, folder: &mut Folder, change: Change, done: &str) -> Result<String> {
        match folder.change(self.target.job, change)? {
            0 if self.target.task.is_some() => refuse!("it has ended already"),
            _ => Ok(format!("{done} {}", self.target)),
        }
    }

    /// A job's hold and its tasks' are apart, and either keeps a task from starting.
    fn release(&self, folder: &mut Folder, job: &JobSummary, tasks: Option<IndexSet>) -> Result<String> {
        let (target, is_task) = (&self.target, tasks.is_some());
        if !is_task && !job.is_held {
            refuse!("it is not held; tasks that are, are released one by one");
        }
        let count = folder.change(job.id, Change::Release(tasks))?;
        match (is_task, count, job.is_held) {
            (true, 0, true) => refuse!("job {} is held as a whole; release that", job.id),
            (true, 0, false) => refuse!("it is not held"),
            (true, _, true) => Ok(format!("released {target}, but job {} is still held", job.id)),
            _ => Ok(format!("released {target}")),
        }
    }
}
