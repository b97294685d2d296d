//! `berth log`

use std::collections::HashMap;
use std::io::{self, BufWriter, IsTerminal, Write};
use std::time::Duration;

use berth_core::protocol::Stream;
use berth_wire::api::{OutputOrder, OutputQuery, Query, Response};
use bstr::ByteSlice;
use clap::Args;

use super::task;
use crate::cli::Global;
use crate::error::{Result, SUCCESS, refuse};
use crate::folder::{Folder, answer};
use crate::options::TaskRef;
use crate::show;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(100);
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
        let folder = &mut Folder::open(global)?;
        let (job, indexes) = task::resolve(folder, &self.what)?;
        let (is_single, follows) =
            (indexes.end - indexes.start == 1, self.follow && job.counts.unfinished() > 0);
        let mut query = OutputQuery {
            job: job.id,
            stream: if self.stderr { Stream::Stderr } else { Stream::Stdout },
            order: if follows { OutputOrder::ByArrival } else { OutputOrder::ByTask(self.attempt) },
            cursor: (0, 0),
            indexes,
        };
        let mut out = BufWriter::new(io::stdout().lock());
        // The unfinished last line of each task.
        let mut partial: HashMap<u64, Vec<u8>> = HashMap::new();
        let (mut finished, mut is_empty) = (!follows, true);
        loop {
            let page = answer!(folder.read(Query::Output(query.clone()))?, Response::Output(page) => page);
            is_empty &= page.chunks.is_empty();
            for (index, bytes) in page.chunks {
                let mut text = partial.remove(&index).unwrap_or_default();
                text.extend_from_slice(&bytes);
                let whole = text.rfind_byte(b'\n').map_or(0, |last| last + 1);
                if follows && !is_single && (1..LINE_BYTES).contains(&(text.len() - whole)) {
                    partial.insert(index, text.split_off(whole));
                }
                out.write_all(&text)?;
            }
            out.flush()?;
            query.cursor = page.cursor;
            if page.has_more {
                continue;
            } else if finished {
                break;
            }
            // Output is stored before its task's end, so one more look after this finds all of it.
            finished = folder.wait(job.id, FOLLOW_INTERVAL)?.counts.unfinished() == 0
                || (is_single
                    && task::details(folder, job.id, query.indexes.start)?.summary.state.is_final());
        }
        if is_empty && io::stderr().is_terminal() {
            show::note(
                "no output is stored: there was none yet, it went to a file, or a `run` without --dir did not keep it",
            );
        }
        let mut rests: Vec<_> = partial.into_iter().collect();
        rests.sort();
        rests.iter().try_for_each(|(_, rest)| out.write_all(rest))?;
        Ok(out.flush().map(|()| SUCCESS)?)
    }
}
