//! `berth log`

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashSet};
use std::io::{self, BufWriter, IsTerminal, Read, Write};
use std::ops::Range;
use std::time::Duration;

use berth_client::events::{Filter, Topic};
use berth_client::{Folder, TaskFilter, task_files};
use berth_core::job::{Intake, MAX_TASKS, Step};
use berth_core::protocol::Stream;
use berth_core::watch::Kind;
use berth_core::{IndexSet, JobId};
use berth_wire::api::{OutputOrder, OutputQuery};
use bstr::ByteSlice;
use clap::Args;

use crate::error::{Result, SUCCESS, refuse};
use crate::global::Global;
use crate::options::{FilterOptions, TaskRef};
use crate::show;

/// A line that grows beyond this is printed unfinished.
const LINE_BYTES: usize = 64 << 10;
/// Of a page of tags, so many are of tasks before the one that is wanted.
const TAGS_BEHIND: u64 = 500;

#[derive(Args)]
pub struct Log {
    /// A job, for all its tasks in order, or one task
    #[arg(value_name = "JOB[.TASK]", default_value = "last")]
    what: TaskRef,
    #[command(flatten)]
    filter: FilterOptions,
    /// Print errors instead of output
    #[arg(long)]
    stderr: bool,
    /// Print output as it arrives, in whole lines, until the job or task has finished
    #[arg(long, short)]
    follow: bool,
    /// Print this attempt's [default: the last, and those that it continues]
    #[arg(long, value_name = "N", conflicts_with = "follow")]
    attempt: Option<u32>,
    /// Start each line with its task's entry and a tab
    #[arg(long)]
    tag: bool,
}

/// Where tasks' output goes.
struct Out<W> {
    writer: W,
    job: JobId,
    /// Set if lines are tagged: the tags that are at hand, by index.
    tags: Option<BTreeMap<u64, Vec<u8>>>,
    /// The task that has left a tagged line open.
    mid_line: Option<u64>,
}

impl<W: Write> Out<W> {
    fn write(&mut self, folder: &mut Folder, index: u64, bytes: &[u8]) -> Result<()> {
        if self.mid_line != Some(index) {
            self.end_line()?;
        }
        let Some(tags) = &mut self.tags else { return Ok(self.writer.write_all(bytes)?) };
        if !tags.contains_key(&index) {
            // Tasks that run side by side write in turns.
            let page = folder.task_page(self.job, index.saturating_sub(TAGS_BEHIND), &[])?.0;
            *tags = page.iter().map(|task| (task.index, show::task::tag(task))).collect();
            if let Entry::Vacant(lacking) = tags.entry(index) {
                lacking.insert(show::task::tag(&folder.task(self.job, index)?.summary));
            }
        }
        let mut mid_line = self.mid_line.is_some();
        show::task::write_tagged(&mut self.writer, &tags[&index], bytes, &mut mid_line)?;
        self.mid_line = mid_line.then_some(index);
        Ok(())
    }

    fn end_line(&mut self) -> Result<()> {
        Ok(self.mid_line.take().map_or(Ok(()), |_| self.writer.write_all(b"\n"))?)
    }
}

impl Log {
    pub fn execute(self, global: &Global) -> Result<u8> {
        if global.json {
            refuse!("`log` prints tasks' own bytes and has no JSON form");
        }
        let folder = &mut global.open()?;
        let (job, tasks) = folder.split(&self.what)?;
        let is_followed = self.follow && !job.is_finished();
        let filter = &self.filter.into();
        folder.check_filter(&[job.id], filter)?;
        let indexes = &if is_followed && tasks.is_none() && filter.is_empty() && job.intake == Intake::Open {
            (0..MAX_TASKS).into()
        } else {
            let among = folder.select(&job, tasks.as_deref())?;
            folder.filter_tasks(job.id, among, filter)?
        };
        let out = &mut Out {
            writer: BufWriter::new(io::stdout().lock()),
            job: job.id,
            tags: self.tag.then(BTreeMap::new),
            mid_line: None,
        };
        let stream = if self.stderr { Stream::Stderr } else { Stream::Stdout };
        let has_output = if is_followed {
            follow(folder, indexes, stream, out)?
        } else {
            write_parts(folder, indexes, stream, self.attempt, out)?
        };
        out.end_line()?;
        out.writer.flush()?;
        if let Some(tally) = folder
            .serious_findings(&[job.id])?
            .iter()
            .find(|tally| tally.example.finding.kind() == Kind::OutputLost)
        {
            show::warning(&show::findings::of_tally(tally));
        } else if !has_output && io::stderr().is_terminal() {
            show::note("no output is stored: there was none yet, or a `run` without --dir did not keep it");
        }
        Ok(SUCCESS)
    }
}

/// The indexes in parts, each with whether its tasks write this stream to files.
fn parts(
    folder: &mut Folder,
    job: JobId,
    indexes: &IndexSet,
    stream: Stream,
) -> Result<Vec<(Range<u64>, bool)>> {
    let steps = match indexes.first().filter(|_| indexes.len() == 1) {
        Some(index) => vec![folder.task(job, index)?.step],
        None => folder.steps(job)?.1.into_iter().map(|(step, _)| step).collect(),
    };
    let has_files = |step: &Step| step.program.sink(stream).file().is_some();
    let parts = |alike: &[Step]| {
        let (first, last) = (&alike[0], &alike[alike.len() - 1]);
        Vec::from_iter(
            indexes
                .within(first.plan.indexes.start..last.plan.indexes.end)
                .map(|part| (part, has_files(first))),
        )
    };
    Ok(steps.chunk_by(|a, b| has_files(a) == has_files(b)).flat_map(parts).collect())
}

/// Task by task, the last attempt of each. Says whether there was any output.
pub fn write_all(
    folder: &mut Folder,
    job: JobId,
    indexes: &IndexSet,
    stream: Stream,
    writer: impl Write,
) -> Result<bool> {
    write_parts(folder, indexes, stream, None, &mut Out { writer, job, tags: None, mid_line: None })
}

fn write_parts(
    folder: &mut Folder,
    indexes: &IndexSet,
    stream: Stream,
    attempt: Option<u32>,
    out: &mut Out<impl Write>,
) -> Result<bool> {
    let (job, mut has_output) = (out.job, false);
    for (indexes, has_files) in parts(folder, job, indexes, stream)? {
        has_output |= match has_files {
            true => write_files(folder, indexes, stream, attempt, out)?,
            false => {
                let query = &mut OutputQuery {
                    job,
                    indexes,
                    stream,
                    order: OutputOrder::ByTask(attempt),
                    cursor: (0, 0),
                };
                each_chunk(folder, query, |folder, index, bytes| out.write(folder, index, bytes))?
            }
        };
    }
    Ok(has_output)
}

/// Moves the cursor to the end of what is stored, and says whether there was anything.
fn each_chunk(
    folder: &mut Folder,
    query: &mut OutputQuery,
    mut take: impl FnMut(&mut Folder, u64, &[u8]) -> Result<()>,
) -> Result<bool> {
    let mut has_output = false;
    loop {
        let page = folder.output_page(query.clone())?;
        page.chunks.iter().try_for_each(|(index, bytes)| take(folder, *index, bytes))?;
        (query.cursor, has_output) = (page.cursor, has_output || !page.chunks.is_empty());
        if !page.has_more {
            return Ok(has_output);
        }
    }
}

/// As they are now, and each only once.
fn write_files(
    folder: &mut Folder,
    indexes: Range<u64>,
    stream: Stream,
    attempt: Option<u32>,
    out: &mut Out<impl Write>,
) -> Result<bool> {
    let (job, mut tried, mut seen) = (out.job, Vec::new(), HashSet::new());
    for page in folder.task_pages(job, &indexes.clone().into(), &TaskFilter::default(), None) {
        tried.extend(page?.iter().filter(|task| task.last.is_some()).map(|task| task.index));
    }
    for index in tried {
        let Some(path) = task_files::file(job, &folder.task(job, index)?, stream, attempt) else { continue };
        if seen.is_empty() {
            let others =
                if indexes.end - indexes.start > 1 { " and the files of the other tasks" } else { "" };
            show::note(&format!("this is from {}{others}", path.display()));
        }
        match seen.insert(path.clone()).then(|| task_files::open_regular(&path)) {
            Some(Ok(mut file)) => {
                let mut piece = vec![0; LINE_BYTES];
                while let count @ 1.. = file.read(&mut piece)? {
                    out.write(folder, index, &piece[..count])?;
                }
            }
            Some(Err(error)) => show::warning(&format!("cannot read {}: {error}", path.display())),
            None => {}
        }
    }
    Ok(!seen.is_empty())
}

fn follow(
    folder: &mut Folder,
    indexes: &IndexSet,
    stream: Stream,
    out: &mut Out<impl Write>,
) -> Result<bool> {
    let (job, single) = (out.job, indexes.first().filter(|_| indexes.len() == 1));
    if parts(folder, job, indexes, stream)?.iter().any(|(_, has_files)| *has_files) {
        show::note("output that goes to files is printed at the end; `berth task info` names a task's file");
    }
    let mut query =
        OutputQuery { job, indexes: indexes.span(), stream, order: OutputOrder::ByArrival, cursor: (0, 0) };
    // The unfinished last line of each task.
    let mut partial: BTreeMap<u64, Vec<u8>> = BTreeMap::new();
    let topics = [Topic::Output, Topic::Ends].into_iter().chain(single.map(|_| Topic::Tasks)).collect();
    let (mut subscription, mut has_output) = (folder.subscribe(Filter { jobs: vec![job], topics })?, false);
    loop {
        // Output is stored before its task's end, so a look after that finds all of it.
        let finished = folder.job(job)?.is_finished()
            || single.map_or(Ok(false), |index| {
                folder.task(job, index).map(|task| task.summary.state.is_final())
            })?;
        has_output |= each_chunk(folder, &mut query, |folder, index, bytes| {
            let mut text = partial.remove(&index).unwrap_or_default();
            text.extend_from_slice(if indexes.contains(index) { bytes } else { &[] });
            let whole = text.rfind_byte(b'\n').map_or(0, |last| last + 1);
            if single.is_none() && (1..LINE_BYTES).contains(&(text.len() - whole)) {
                partial.insert(index, text.split_off(whole));
            }
            out.write(folder, index, &text)
        })?;
        out.writer.flush()?;
        if finished {
            break;
        }
        while !folder.await_events(&mut subscription, Duration::MAX)?.has_news() {}
    }
    partial.iter().try_for_each(|(index, rest)| out.write(folder, *index, rest))?;
    for (indexes, _) in parts(folder, job, indexes, stream)?.into_iter().filter(|(_, has_files)| *has_files) {
        has_output |= write_files(folder, indexes, stream, None, out)?;
    }
    Ok(has_output)
}
