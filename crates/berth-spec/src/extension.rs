//! More tasks for an open job: new entries under the command that it was submitted with.

use berth_core::job::{Array, Entries, Job, Pattern, Plan, Step, reordered};
use bstr::ByteSlice;

use crate::error::{Result, refuse};
use crate::options::Inputs;
use crate::outputs::{check_files_differ, check_own_files};
use crate::placeholders::{Written, uses_entry};
use crate::source::{Identity, Reader, Tasks};
use crate::spool::{Spool, Stored, pages};
use crate::submitter::Submitter;
use crate::{lines, parameters, parts};

/// A sweep that is added to a job, or changed, is written out row by row.
pub const MOST_WRITTEN_OUT: u64 = 20_000_000;
/// Of one request to the server.
const PORTION_BYTES: usize = 1 << 20;

/// Steps and entries whose indexes start at 0.
pub struct Extension {
    pub steps: Vec<Step>,
    pub entries: Spool,
    /// If not, the tasks get the ids after the job's highest.
    pub has_own_ids: bool,
}

impl Extension {
    /// Only the entries that `is_wanted` picks make tasks.
    pub fn read(
        job: &Job,
        inputs: &Inputs,
        is_wanted: &mut dyn FnMut(&[u8]) -> bool,
        submitter: &Submitter,
    ) -> Result<Self> {
        let Some(Pattern { step: pattern, varying, .. }) = job.pattern.as_deref() else {
            refuse!("the job is not open; only one that was submitted with --open takes more tasks");
        };
        if pattern.plan.calls.is_some() {
            refuse!("the job's tasks are the calls of a Python executor, and only that can add to them");
        } else if pattern.program.argv.is_empty() {
            refuse!("the job has no command of its own; give it tasks with `hq submit --job`");
        }
        let own = Vec::from_iter(pattern.program.columns.iter().map(|name| name.to_vec()));
        let texts = pattern.program.templates().chain(&job.texts).chain(varying.iter().map(|(_, text)| text));
        let uses_entry = pattern.plan.entry_bytes.is_some() && uses_entry(texts);
        let written = &Written {
            names: own.iter().filter(|name| !name.is_empty()).cloned().collect(),
            split_names: Vec::new(),
            uses_entry,
            calls_parallel: false,
        };
        let (mut given, mut entries) = (Spool::default(), Spool::default());
        let tasks =
            Reader { inputs, batch: pattern.program.batch, written, submitter }.read(0, &mut given)?;
        let as_given = tasks.step(0, Plan::new(0..0), pattern.program.clone());
        if tasks.entry_bytes.is_none() && uses_entry {
            refuse!(
                "the job's command has {{}}, so its tasks need entries; give them with --each-line, --each-file or --table"
            );
        } else if tasks.product.is_some() && tasks.array.len() > MOST_WRITTEN_OUT {
            refuse!(
                "a sweep that is added to a job can have at most {MOST_WRITTEN_OUT} tasks; submit this one as a job of its own"
            );
        }
        let (order, tasks) = in_order_of(&own, pattern.program.swept, tasks)?;
        let mut count = 0;
        given.each_entry(&as_given, as_given.plan.indexes.clone(), &mut |_, entry| {
            let entry = if order.is_sorted() { entry.into() } else { reordered(entry, &order) };
            // In other input, the same entries fall into other batches.
            let wanted = match pattern.program.batch {
                Some(_) => lines::thinned(&as_given.program, &entry, &mut *is_wanted),
                None => is_wanted(&entry).then_some(entry),
            };
            if let Some(entry) = wanted {
                entries.push(count, &entry)?;
                count += 1;
            }
            Ok(())
        })?;
        let (has_own_ids, array) = (
            tasks.identity == Identity::Id,
            if tasks.entry_bytes.is_some() { Array::consecutive(1, count) } else { tasks.array.clone() },
        );
        let mut whole = Tasks { array, product: None, ..tasks.clone() }.step(
            0,
            pattern.plan.clone(),
            pattern.program.clone(),
        );
        parameters::set(&mut whole.program, submitter);
        check_own_files(&whole.program)?;
        check_files_differ(&whole, &mut entries)?;
        let mut steps = if whole.plan.count() == 0 {
            Vec::new()
        } else {
            parts::by_requests(whole, varying, &tasks.name, &mut entries)?
        };
        steps.iter_mut().for_each(|step| {
            step.note_protocol(job.script.as_ref().is_some_and(|script| script.text.is_some()))
        });
        Ok(Self { steps, entries, has_own_ids })
    }

    /// Hands it out in portions that each fit a request, and each start at index 0.
    pub fn each_portion<E: From<crate::Error>>(
        mut self,
        mut take: impl FnMut(Vec<Step>, Vec<Entries>) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let (mut steps, mut chunks, mut bytes) = (Vec::<Step>::new(), Vec::new(), 0);
        for (step, page) in self
            .steps
            .iter()
            .flat_map(|step| pages(step, step.plan.indexes.clone()).map(move |page| (step, page)))
        {
            let (first, mut part) =
                (steps.last().map_or(0, |last| last.plan.indexes.end), step.part(page.clone()));
            let entries = step.entries(page.clone(), |indexes| self.entries.stored(indexes))?;
            (part.plan.indexes, part.product) = (first..first + part.plan.count(), None);
            bytes += berth_core::encode(&part).len() + entries.as_ref().map_or(0, Entries::size_bytes);
            // A loan reads whole chunks.
            for start in entries.iter().flat_map(|entries| entries.indexes().step_by(1_000)) {
                let mut chunk = Entries::starting_at(first + start - page.start);
                (start..page.end.min(start + 1_000))
                    .filter_map(|index| entries.as_ref()?.get(index))
                    .for_each(|entry| chunk.push(entry));
                chunks.push(chunk);
            }
            steps.push(part);
            if bytes >= PORTION_BYTES {
                take(std::mem::take(&mut steps), std::mem::take(&mut chunks))?;
                bytes = 0;
            }
        }
        if steps.is_empty() { Ok(()) } else { take(steps, chunks) }
    }
}

/// The job's `own` columns come first, since its placeholders go by their positions. Gives which of the given fields each is.
fn in_order_of(own: &[Vec<u8>], swept: u32, tasks: Tasks) -> Result<(Vec<u32>, Tasks)> {
    if own.is_empty() || own == tasks.columns {
        return Ok((Vec::new(), tasks));
    }
    let mut order = Vec::new();
    for name in own {
        match (0..tasks.columns.len() as u32)
            .find(|given| tasks.columns[*given as usize] == *name && !order.contains(given))
        {
            Some(given) => order.push(given),
            None if name.is_empty() => {
                refuse!("the job's tasks have a line and a sweep, so give --each-line or --each-file too")
            }
            None => refuse!(
                "the job's tasks have {{{0}}}, which these lack; give it as a column of --table, or with --sweep {0}=VALUE",
                name.as_bstr()
            ),
        }
    }
    order.extend(Vec::from_iter((0..tasks.columns.len() as u32).filter(|given| !order.contains(given))));
    let columns = order.iter().map(|given| tasks.columns[*given as usize].clone()).collect();
    let swept = if swept > 0 { swept + (order.len() - own.len()) as u32 } else { 0 };
    Ok((order, Tasks { columns, swept, ..tasks }))
}
