//! The jobs that one follows task by task, with `--after-each`.

use std::ops::Range;

use berth_core::JobId;
use berth_core::job::{Entries, Factor, Product, Step};

use crate::error::{Result, refuse};
use crate::options::Selection;
use crate::parts::Leaders;
use crate::source::{Identity, Tasks, runs};
use crate::spool::{Spool, Stored};

/// A server's jobs.
pub trait Earlier {
    /// The one job that is meant, its steps, and whether it is open.
    fn job(&mut self, selection: &Selection) -> Result<(JobId, Vec<Step>, bool)>;
    fn stored(&mut self, job: JobId, indexes: Range<u64>) -> Result<Entries>;
}

pub struct NoServer;

impl Earlier for NoServer {
    fn job(&mut self, _: &Selection) -> Result<(JobId, Vec<Step>, bool)> {
        refuse!(
            "--after-each names a job of a server, and a `run` is its own instance; use `submit`, or `needs-each` in a --workflow"
        )
    }

    fn stored(&mut self, job: JobId, _: Range<u64>) -> Result<Entries> {
        refuse!("there is no job {job}")
    }
}

struct EntriesOf<'a>(&'a mut dyn Earlier, JobId);

impl Stored for EntriesOf<'_> {
    fn stored(&mut self, indexes: Range<u64>) -> Result<Entries> {
        self.0.stored(self.1, indexes)
    }
}

pub struct Followed {
    job: JobId,
    steps: Vec<Step>,
}

impl Followed {
    pub fn read(earlier: &mut dyn Earlier, selection: &Selection) -> Result<Self> {
        let (job, mut steps, is_open) = earlier.job(selection)?;
        steps.retain(|step| !step.plan.is_dropped);
        match steps.first() {
            _ if is_open => refuse!("job {job} is open, so not all its tasks are known; close it first"),
            None => refuse!("job {job} has no tasks to follow"),
            Some(Step { name: Some(_), .. }) => {
                refuse!("job {job} is a workflow; add this step to it, with `needs-each`")
            }
            Some(_) => Ok(Self { job, steps }),
        }
    }

    pub fn leaders(&self) -> Leaders<'_> {
        Leaders { job: Some(self.job), name: format!("job {}", self.job), steps: &self.steps }
    }

    /// Its own ids and entries, for a job that has no source. They are copied, since it may be forgotten.
    pub fn tasks(&self, earlier: &mut dyn Earlier, spool: &mut Spool) -> Result<Tasks> {
        let (steps, mut entries) = (&self.steps, EntriesOf(earlier, self.job));
        let layout = |step: &Step| {
            (
                step.plan.entry_bytes.is_some(),
                step.program.columns.clone(),
                step.program.swept,
                step.program.batch,
            )
        };
        if steps.windows(2).any(|pair| {
            layout(&pair[0]) != layout(&pair[1]) || pair[0].array.last() >= Some(pair[1].array.id(0))
        }) {
            refuse!(
                "the tasks of job {} have been added with different columns, or out of order; give this job a source of its own",
                self.job
            );
        }
        let tasks = Tasks::like(
            steps,
            if steps[0].plan.entry_bytes.is_some() { Identity::Entry } else { Identity::Id },
        );
        let is_whole = |product: &&Product| {
            product.count() == Some(tasks.array.len())
                && steps.iter().all(|step| step.product.as_ref() == Some(product))
        };
        let Some(mut product) = steps[0].product.as_ref().filter(is_whole).cloned() else {
            let mut next = 0..;
            for step in steps {
                entries.each_entry(step, step.plan.indexes.clone(), &mut |_, entry| {
                    spool.push(next.next().unwrap_or(0), entry)
                })?;
            }
            return Ok(Tasks { product: None, ..tasks });
        };
        for factor in &mut product.factors {
            if let Factor::Stored(indexes) = factor {
                for run in runs(std::mem::take(indexes)) {
                    entries.stored(run)?.iter().try_for_each(|value| spool.push_value(indexes, value))?;
                }
            }
        }
        Ok(Tasks { product: Some(product), ..tasks })
    }
}
