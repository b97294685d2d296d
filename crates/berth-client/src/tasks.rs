//! Reading tasks. A task's index is its position in its job, from 0.

use std::ops::Range;

use berth_core::{JobId, State};
use berth_spec::options::TaskRef;
use berth_wire::api::{JobSummary, Query, Response, TaskDetails, TaskSummary};
use berth_wire::ledger::{Cursor, Sheet};

use crate::error::{Result, answer, refuse};
use crate::folder::Folder;
use crate::task_files;

impl Folder {
    /// The job, and the indexes of the tasks that are meant.
    pub fn resolve(&mut self, TaskRef { job, task }: &TaskRef) -> Result<(JobSummary, Range<u64>)> {
        let Some(job) = self.jobs(std::slice::from_ref(job))?.pop() else { refuse!("there is no job yet") };
        let indexes = match task {
            Some(task) => {
                answer!(self.read(Query::Find(job.id, task.clone()))?, Response::Indexes(indexes) => indexes)
            }
            None => 0..job.counts.total(),
        };
        Ok((job, indexes))
    }

    pub fn task(&mut self, job: JobId, index: u64) -> Result<TaskDetails> {
        let mut task = answer!(self.read(Query::Task(job, index))?, Response::Task(details) => *details);
        task_files::add_tail_of_file(job, &mut task);
        Ok(task)
    }

    /// Some tasks from an index on, in any of these states or else in all, and the index from which to go on.
    pub fn task_page(
        &mut self,
        job: JobId,
        from: u64,
        states: &[State],
    ) -> Result<(Vec<TaskSummary>, Option<u64>)> {
        Ok(
            answer!(self.read(Query::Tasks(job, from, states.to_vec()))?, Response::Tasks(tasks, next) => (tasks, next)),
        )
    }

    /// Calls `take` with each page from the index `from` on, until it says that it has enough.
    pub fn each_task_page(
        &mut self,
        job: JobId,
        from: u64,
        states: &[State],
        mut take: impl FnMut(Vec<TaskSummary>) -> bool,
    ) -> Result<()> {
        let mut cursor = Some(from);
        while let Some(from) = cursor {
            let (tasks, next) = self.task_page(job, from, states)?;
            cursor = if take(tasks) { None } else { next };
        }
        Ok(())
    }

    pub fn first_tasks(&mut self, job: JobId, state: State, count: usize) -> Result<Vec<TaskDetails>> {
        let mut indexes = Vec::new();
        self.each_task_page(job, 0, &[state], |tasks| {
            indexes.extend(tasks.iter().map(|task| task.index));
            indexes.len() >= count
        })?;
        indexes.into_iter().take(count).map(|index| self.task(job, index)).collect()
    }

    /// Calls `take` with what all attempts of these jobs held and used, a sheet at a time.
    pub fn each_ledger_sheet(&mut self, jobs: Range<u64>, mut take: impl FnMut(Sheet)) -> Result<()> {
        let mut cursor = Some(Cursor::from(jobs));
        while let Some(from) = cursor {
            let sheets;
            (sheets, cursor) =
                answer!(self.read(Query::Ledger(from))?, Response::Ledger(sheets, next) => (sheets, next));
            sheets.into_iter().for_each(&mut take);
        }
        Ok(())
    }
}
