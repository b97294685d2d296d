//! `berth log`

use std::collections::{BTreeMap, HashSet};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::ops::Range;
use std::time::Duration;

use berth_client::events::{Filter, Topic};
use berth_client::task_files;
use berth_core::JobId;
use berth_core::job::Step;
use berth_core::protocol::Stream;
use berth_core::watch::Kind;
use berth_wire::api::{OutputOrder, OutputQuery};
use bstr::ByteSlice;
use clap::Args;

use crate::error::{Result, SUCCESS, refuse};
use crate::global::Global;
use crate::options::TaskRef;
use crate::show;
use berth_client::Folder;

/// A line that grows beyond this is printed unfinished.
const LINE_BYTES: usize = 64 << 10;

#[derive(Args)]
pub struct Log {
    /// A job, for all its tasks in order, or one task
    #[arg(value_name = "JOB[.TASK]", default_value = "last")]
    what: TaskRef,
    /// Print errors instead of output
    #[arg(long)]
    stderr: bool,
    /// Print output as it arrives, in whole lines, until the job or task has finished
    #[arg(long, short)]
    follow: bool,
    /// Print this attempt's [default: the last]
    #[arg(long, value_name = "N", conflicts_with = "follow")]
    attempt: Option<u32>,
}

impl Log {
    pub fn execute(self, global: &Global) -> Result<u8> {
        if global.json {
            refuse!("`log` prints tasks' own bytes and has no JSON form");
        }
        let (folder, out) = (&mut global.open()?, &mut BufWriter::new(io::stdout().lock()));
        let (job, indexes) = folder.resolve(&self.what)?;
        let stream = if self.stderr { Stream::Stderr } else { Stream::Stdout };
        let has_output = match self.follow && job.counts.unfinished() > 0 {
            true => follow(folder, job.id, indexes, stream, out)?,
            false => write_all(folder, job.id, indexes, stream, self.attempt, out)?,
        };
        out.flush()?;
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
    indexes: Range<u64>,
    stream: Stream,
) -> Result<Vec<(Range<u64>, bool)>> {
    let steps = match indexes.end - indexes.start {
        1 => vec![folder.task(job, indexes.start)?.step],
        _ => folder.steps(job)?.1.into_iter().map(|(step, _)| step).collect(),
    };
    let has_files = |step: &Step| step.program.sink(stream).file().is_some();
    let part = |alike: &[Step]| {
        let (first, last) = (&alike[0], &alike[alike.len() - 1]);
        (
            first.plan.indexes.start.max(indexes.start)..last.plan.indexes.end.min(indexes.end),
            has_files(first),
        )
    };
    Ok(steps
        .chunk_by(|a, b| has_files(a) == has_files(b))
        .map(part)
        .filter(|(part, _)| !part.is_empty())
        .collect())
}

/// Task by task: this attempt of each, or else its last. Says whether there was any output.
pub fn write_all(
    folder: &mut Folder,
    job: JobId,
    indexes: Range<u64>,
    stream: Stream,
    attempt: Option<u32>,
    out: &mut impl Write,
) -> Result<bool> {
    let mut has_output = false;
    for (indexes, has_files) in parts(folder, job, indexes, stream)? {
        let mut query =
            OutputQuery { job, indexes, stream, order: OutputOrder::ByTask(attempt), cursor: (0, 0) };
        has_output |= match has_files {
            true => write_files(folder, &query, attempt, out)?,
            false => each_chunk(folder, &mut query, |_, bytes| out.write_all(bytes))?,
        };
    }
    Ok(has_output)
}

/// Moves the cursor to the end of what is stored, and says whether there was anything.
fn each_chunk(
    folder: &mut Folder,
    query: &mut OutputQuery,
    mut take: impl FnMut(u64, &[u8]) -> io::Result<()>,
) -> Result<bool> {
    let mut has_output = false;
    loop {
        let page = folder.output_page(query.clone())?;
        page.chunks.iter().try_for_each(|(index, bytes)| take(*index, bytes))?;
        (query.cursor, has_output) = (page.cursor, has_output || !page.chunks.is_empty());
        if !page.has_more {
            return Ok(has_output);
        }
    }
}

/// As they are now, and each only once.
fn write_files(
    folder: &mut Folder,
    OutputQuery { job, indexes, stream, .. }: &OutputQuery,
    attempt: Option<u32>,
    out: &mut impl Write,
) -> Result<bool> {
    let mut tried = Vec::new();
    folder.each_task_page(*job, indexes.start, &[], |tasks| {
        let is_last = tasks.last().is_some_and(|task| task.index + 1 >= indexes.end);
        tried.extend(
            tasks
                .iter()
                .filter(|task| task.last.is_some() && indexes.contains(&task.index))
                .map(|task| task.index),
        );
        is_last
    })?;
    let mut seen = HashSet::new();
    for index in tried {
        let Some(path) = task_files::file(*job, &folder.task(*job, index)?, *stream, attempt) else {
            continue;
        };
        if seen.is_empty() {
            show::note(&format!(
                "this is from {}{}",
                path.display(),
                if indexes.end - indexes.start > 1 { " and the files of the other tasks" } else { "" }
            ));
        }
        match seen.insert(path.clone()).then(|| task_files::open_regular(&path)) {
            Some(Ok(mut file)) => _ = io::copy(&mut file, out)?,
            Some(Err(error)) => show::warning(&format!("cannot read {}: {error}", path.display())),
            None => {}
        }
    }
    Ok(!seen.is_empty())
}

fn follow(
    folder: &mut Folder,
    job: JobId,
    indexes: Range<u64>,
    stream: Stream,
    out: &mut impl Write,
) -> Result<bool> {
    let mut in_files = parts(folder, job, indexes.clone(), stream)?;
    in_files.retain(|(_, has_files)| *has_files);
    if !in_files.is_empty() {
        show::note("output that goes to files is printed at the end; `berth task info` names a task's file");
    }
    let is_single = indexes.end - indexes.start == 1;
    let mut query = OutputQuery { job, indexes, stream, order: OutputOrder::ByArrival, cursor: (0, 0) };
    // The unfinished last line of each task.
    let mut partial: BTreeMap<u64, Vec<u8>> = BTreeMap::new();
    let topics = [Topic::Output, Topic::Ends].into_iter().chain(is_single.then_some(Topic::Tasks)).collect();
    let (mut subscription, mut has_output) = (folder.subscribe(Filter { jobs: vec![job], topics })?, false);
    loop {
        // Output is stored before its task's end, so a look after that finds all of it.
        let finished = folder.job(job)?.counts.unfinished() == 0
            || (is_single && folder.task(job, query.indexes.start)?.summary.state.is_final());
        has_output |= each_chunk(folder, &mut query, |index, bytes| {
            let mut text = partial.remove(&index).unwrap_or_default();
            text.extend_from_slice(bytes);
            let whole = text.rfind_byte(b'\n').map_or(0, |last| last + 1);
            if !is_single && (1..LINE_BYTES).contains(&(text.len() - whole)) {
                partial.insert(index, text.split_off(whole));
            }
            out.write_all(&text)
        })?;
        out.flush()?;
        if finished {
            break;
        }
        while !folder.await_events(&mut subscription, Duration::MAX)?.has_news() {}
    }
    partial.values().try_for_each(|rest| out.write_all(rest))?;
    for (indexes, _) in in_files {
        has_output |= write_files(folder, &OutputQuery { indexes, ..query.clone() }, None, out)?;
    }
    Ok(has_output)
}
