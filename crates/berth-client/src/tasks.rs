//! Reading tasks. A task's index is its position in its job, from 0.

use std::ops::Range;

use berth_core::job::Step;
use berth_core::{IndexSet, JobId, State};
use berth_spec::options::{Selection, TaskRef};
use berth_wire::api::{Extra, JobSummary, Query, Response, TaskDetails, TaskSummary};
use berth_wire::ledger::{Cursor, Sheet};
use bstr::ByteSlice;

use crate::error::{Result, answer, refuse};
use crate::folder::Folder;
use crate::task_files;

/// Which tasks are meant. An empty list lets all pass.
#[derive(Clone, Default)]
pub struct TaskFilter {
    pub states: Vec<State>,
    /// Of the last attempt, by name.
    pub outcomes: Vec<String>,
    /// A task must have one of the values that are given for each name.
    pub parameters: Vec<(Vec<u8>, Vec<u8>)>,
}

impl TaskFilter {
    pub fn in_states(states: &[State]) -> Self {
        Self { states: states.to_vec(), ..Self::default() }
    }

    pub fn is_empty(&self) -> bool {
        self.states.is_empty() && self.outcomes.is_empty() && self.parameters.is_empty()
    }

    fn admits(&self, task: &TaskSummary) -> bool {
        let outcome = task.last.as_ref().and_then(|last| last.outcome.as_ref());
        let is_wanted = |name: &[u8], value: &[u8]| {
            self.parameters.iter().any(|wanted| (name, value) == (&wanted.0, &wanted.1))
        };
        let has = |name: &[u8]| {
            task.parameters.iter().any(|(own, value)| own[..] == *name && is_wanted(name, value))
        };
        (self.outcomes.is_empty()
            || outcome.is_some_and(|outcome| self.outcomes.iter().any(|name| name == outcome.name())))
            && self.parameters.iter().all(|(name, _)| has(name))
    }
}

impl Folder {
    /// The job, and the indexes of the tasks that are meant.
    pub fn resolve(&mut self, what: &TaskRef) -> Result<(JobSummary, IndexSet)> {
        let (job, tasks) = self.split(what)?;
        Ok((job.clone(), self.select(&job, tasks.as_deref())?))
    }

    /// The job, and the words for its tasks if there are any.
    pub fn split(&mut self, TaskRef { job, task }: &TaskRef) -> Result<(JobSummary, Option<String>)> {
        if let Selection::Name(text) = job {
            let splits =
                text.rmatch_indices('.').map(|(dot, _)| (&text[..dot], Some(text[dot + 1..].to_owned())));
            for (name, tasks) in [(&text[..], task.clone())].into_iter().chain(splits) {
                if let Some(job) = self.job_named(name)? {
                    return Ok((job, tasks));
                }
            }
        }
        let Some(job) = self.jobs(std::slice::from_ref(job))?.pop() else { refuse!("there is no job yet") };
        Ok((job, task.clone()))
    }

    /// Without words, all its tasks.
    pub fn select(&mut self, job: &JobSummary, tasks: Option<&str>) -> Result<IndexSet> {
        Ok(match tasks {
            Some("") => refuse!("job {} has no task with an empty name; is a variable not set?", job.id),
            _ if self.speaks(3) => {
                answer!(self.read(Query::Select(job.id, tasks.unwrap_or_default().into()))?, Response::Selected(indexes) => indexes)
            }
            Some(tasks) => {
                answer!(self.read(Query::Find(job.id, tasks.into()))?, Response::Indexes(indexes) => indexes.into())
            }
            None => (0..job.counts.total()).into(),
        })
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
        self.task_page_with(job, from, states, None)
    }

    pub fn task_page_with(
        &mut self,
        job: JobId,
        from: u64,
        states: &[State],
        extra: Option<Extra>,
    ) -> Result<(Vec<TaskSummary>, Option<u64>)> {
        Ok(
            answer!(self.read(Query::Tasks(job, from, states.to_vec(), extra))?, Response::Tasks(tasks, next) => (tasks, next)),
        )
    }

    /// Those of these tasks that the filter admits, a page at a time.
    pub fn task_pages<'a>(
        &'a mut self,
        job: JobId,
        among: &'a IndexSet,
        filter: &'a TaskFilter,
        extra: Option<Extra>,
    ) -> impl Iterator<Item = Result<Vec<TaskSummary>>> + 'a {
        let mut next = among.first();
        std::iter::from_fn(move || {
            let page = self.task_page_with(job, next.take()?, &filter.states, extra);
            Some(page.map(|(mut tasks, from)| {
                next = from.and_then(|from| among.within(from..u64::MAX).next()).map(|run| run.start);
                tasks.retain(|task| among.contains(task.index) && filter.admits(task));
                tasks
            }))
        })
    }

    /// A name that no task has would select nothing, and so pass for an answer.
    pub fn check_filter(&mut self, jobs: &[JobId], filter: &TaskFilter) -> Result<()> {
        let mut known = Vec::new();
        for job in jobs.iter().take_while(|_| !filter.parameters.is_empty()) {
            for (Step { program, .. }, _) in
                self.steps(*job)?.1.into_iter().filter(|(step, _)| step.plan.entry_bytes.is_some())
            {
                let names = program
                    .parameters(&vec![0; program.columns.len().saturating_sub(1)])
                    .into_iter()
                    .map(|(name, _)| name.to_vec());
                known.extend(Vec::from_iter(names.filter(|name| !known.contains(name))));
            }
        }
        match filter.parameters.iter().find(|(name, _)| !known.contains(name)) {
            Some((name, _)) if known.is_empty() => {
                refuse!("--where {}: these tasks have no parameters", name.as_bstr())
            }
            Some((name, _)) => refuse!(
                "--where {}: these tasks have only {}",
                name.as_bstr(),
                bstr::join(", ", known).as_bstr()
            ),
            None => Ok(()),
        }
    }

    pub fn filter_tasks(&mut self, job: JobId, among: IndexSet, filter: &TaskFilter) -> Result<IndexSet> {
        if filter.is_empty() {
            return Ok(among);
        } else if filter.states.contains(&State::Waiting)
            && filter.outcomes.is_empty()
            && filter.parameters.is_empty()
        {
            // A billion may wait, so it is the others that are looked at.
            let others =
                Vec::from_iter(State::ALL.into_iter().filter(|state| !filter.states.contains(state)));
            return Ok(match &others[..] {
                [] => among,
                _ => {
                    among.without(&self.filter_tasks(job, among.clone(), &TaskFilter::in_states(&others))?)
                }
            });
        }
        let mut found = IndexSet::default();
        for page in self.task_pages(job, &among, filter, None) {
            page?.iter().for_each(|task| found.insert(task.index..task.index + 1));
        }
        Ok(found)
    }

    /// The indexes of the first so many of these tasks that the filter admits.
    pub fn first_indexes(
        &mut self,
        job: JobId,
        among: &IndexSet,
        filter: &TaskFilter,
        count: usize,
    ) -> Result<Vec<u64>> {
        let indexes = |page: Result<Vec<TaskSummary>>| {
            page.map_or_else(
                |error| vec![Err(error)],
                |tasks| tasks.iter().map(|task| Ok(task.index)).collect(),
            )
        };
        self.task_pages(job, among, filter, None).flat_map(indexes).take(count).collect()
    }

    pub fn first_tasks(&mut self, job: JobId, state: State, count: usize) -> Result<Vec<TaskDetails>> {
        let indexes =
            self.first_indexes(job, &(0..u64::MAX).into(), &TaskFilter::in_states(&[state]), count)?;
        indexes.into_iter().map(|index| self.task(job, index)).collect()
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
