//! The files to which tasks write instead of Berth's log.

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use berth_core::job::Invocation;
use berth_core::protocol::Stream;
use berth_core::{AttemptId, JobId};
use berth_topo::Placement;
use berth_wire::api::TaskDetails;

const TAIL_BYTES: u64 = 2_000;

/// The store has no errors that went to a file.
pub fn add_tail_of_file(job: JobId, task: &mut TaskDetails) {
    let tail = |path: PathBuf| {
        let (mut file, mut tail) = (open_regular(&path)?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
        file.take(TAIL_BYTES).read_to_end(&mut tail).map(|_| tail)
    };
    if let Some(Ok(tail)) =
        file(job, task, Stream::Stderr, None).filter(|_| task.summary.last.is_some()).map(tail)
    {
        task.stderr_tail = tail.into();
    }
}

/// Reading a pipe or a terminal would take what is meant for another.
pub fn open_regular(path: &Path) -> io::Result<File> {
    if path.metadata()?.is_file() && !path.starts_with("/dev") && !path.starts_with("/proc")
        || path.starts_with("/dev/shm")
    {
        File::open(path)
    } else {
        Err(io::Error::other("it is no ordinary file"))
    }
}

/// Where a stream of this attempt goes, or else of the last, unless Berth keeps it.
pub fn file(job: JobId, task: &TaskDetails, stream: Stream, attempt: Option<u32>) -> Option<PathBuf> {
    let placement = Placement::default();
    let mut invocation = last_invocation(job, task, &placement);
    invocation.id.attempt = attempt.unwrap_or(invocation.id.attempt);
    Some(OsString::from_vec(invocation.file(stream).ok()??).into())
}

/// Of its last attempt, or else of its first.
pub fn last_invocation<'a>(job: JobId, task: &'a TaskDetails, placement: &'a Placement) -> Invocation<'a> {
    let id = AttemptId {
        job,
        index: task.summary.index,
        attempt: task.summary.last.as_ref().map_or(1, |last| last.number),
    };
    Invocation {
        id,
        job: &task.job,
        step: &task.step,
        entry: task.entry.as_ref().map(|entry| &entry[..]),
        placement,
        continues: 0,
    }
}
