//! `--scratch` and staging: a folder for each attempt on the node's own disk.
//!
//! ```text
//! berth-scratch-HOST-WORKER/lock                    held while the worker lives
//!                           JOB.INDEX.ATTEMPT/tmp   the attempt's; beside it are our notes
//!                           shared.JOB/             the node's one copy of what tasks share, and its `claims`
//! ```
//!
//! Copying is a stage of the attempt, and so a process of its own. It is limited, cancelled and ended like any other.

mod claims;
mod copy_in;
mod copy_out;
mod order;

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use berth_core::job::WorkerContext;
use berth_core::watch::Fault;
use berth_core::{AttemptId, JobId};
use nix::sys::statvfs::statvfs;
use parking_lot::Mutex;
use walkdir::WalkDir;
use xxhash_rust::xxh3::xxh3_64;

pub(crate) use self::order::order;
pub use self::order::{COMMAND, carry_out};
use crate::failure::Failure;
use crate::prepare::files::path;

/// Shared inputs are kept this long after a job's last attempt here, since more may follow.
const KEPT: Duration = Duration::from_secs(60);
/// Some file systems refuse a write while they still show a little room.
const LEAST_ROOM_BYTES: u64 = 1 << 20;

/// Where this node's scratch folders go.
pub fn disk() -> PathBuf {
    let named = std::env::var_os("BERTH_SCRATCH_ROOT").filter(|folder| !folder.is_empty());
    let folder = named.map_or_else(std::env::temp_dir, PathBuf::from);
    std::path::absolute(&folder).unwrap_or(folder)
}

/// With the host, since the disk may be a shared one whose locks hold only on each node.
fn prefix() -> String {
    format!("berth-scratch-{:06x}-", xxh3_64(berth_host::identity::host().as_bytes()) >> 40)
}

/// Short, since programs put sockets into their `TMPDIR`.
pub(crate) fn folder_of(token: u64) -> Vec<u8> {
    disk().join(format!("{}{:010x}", prefix(), token >> 24)).into_os_string().into_vec()
}

fn is_full(folder: &Path) -> bool {
    statvfs(folder).is_ok_and(|disk| {
        disk.blocks() > 0 && disk.blocks_available() * disk.fragment_size() < LEAST_ROOM_BYTES
    })
}

/// Also where a task has taken away the right to write.
fn remove(folder: &Path) {
    if fs::remove_dir_all(folder).is_err_and(|error| error.kind() == io::ErrorKind::PermissionDenied) {
        let mut pending = vec![folder.to_owned()];
        while let Some(next) = pending.pop() {
            let _ = fs::set_permissions(&next, Permissions::from_mode(0o700));
            let below = WalkDir::new(next).min_depth(1).max_depth(1).into_iter().flatten();
            pending
                .extend(below.filter(|entry| entry.file_type().is_dir()).map(walkdir::DirEntry::into_path));
        }
        let _ = fs::remove_dir_all(folder);
    }
}

/// For a worker of which no process is left.
pub(crate) fn remove_all(folder: &Path) {
    fs::read_dir(folder).into_iter().flatten().flatten().for_each(|attempt| copy_out::undo(&attempt.path()));
    remove(folder);
}

/// Those of workers whose two processes were killed together.
fn remove_abandoned(disk: &Path) {
    for folder in fs::read_dir(disk).into_iter().flatten().flatten() {
        let is_ours = folder.file_name().as_encoded_bytes().starts_with(prefix().as_bytes())
            && folder
                .metadata()
                .is_ok_and(|found| found.is_dir() && found.uid() == nix::unistd::geteuid().as_raw());
        let lock = || File::options().write(true).open(folder.path().join("lock"));
        if is_ours && lock().is_ok_and(|lock| lock.try_lock().is_ok()) {
            remove_all(&folder.path());
        }
    }
}

/// A job's attempts here, by index and number, and when the last has ended.
type Users = (BTreeSet<(u64, u32)>, Instant);

#[derive(Default)]
pub(crate) struct Scratch {
    /// Set once the worker's folder is there. Making that may hang, so it is apart from the rest.
    lock: Mutex<Option<File>>,
    jobs: Mutex<HashMap<JobId, Users>>,
}

impl Scratch {
    /// Once for each stage of the attempt.
    pub fn make(&self, id: AttemptId, context: &WorkerContext) -> Result<(), Failure> {
        let (root, mut lock) = (path(&context.scratch_folder), self.lock.lock());
        let failed =
            |error| Failure::of(format_args!("make its scratch folder in {}", disk().display()), error);
        if lock.is_none() {
            remove_abandoned(&disk());
            DirBuilder::new().recursive(true).mode(0o700).create(root).map_err(failed)?;
            // Whoever finds it must find it locked. Where there are no locks, nobody gets one.
            let file = tempfile::NamedTempFile::new_in(root).map_err(failed)?;
            let _ = file.as_file().try_lock();
            *lock = Some(file.persist(root.join("lock")).map_err(|error| failed(error.error))?);
        }
        drop(lock);
        self.jobs
            .lock()
            .entry(id.job)
            .or_insert((BTreeSet::new(), Instant::now()))
            .0
            .insert((id.index, id.attempt));
        DirBuilder::new().recursive(true).mode(0o700).create(path(&context.scratch_of(id))).map_err(failed)
    }

    /// For an attempt of which no process is left.
    pub fn clear(&self, id: AttemptId, context: &WorkerContext) -> Option<Fault> {
        let own = context.scratch_of(id);
        let folder = path(&own).parent()?;
        let fault = is_full(folder).then(|| Fault::ScratchFull(disk().display().to_string()));
        copy_out::undo(folder);
        remove(folder);
        self.jobs.lock().entry(id.job).and_modify(|(attempts, last)| {
            attempts.remove(&(id.index, id.attempt));
            *last = Instant::now();
        });
        fault
    }

    /// Called now and then.
    pub fn tidy(&self, context: &WorkerContext) {
        let is_over = |_: &JobId, (attempts, last): &mut Users| attempts.is_empty() && last.elapsed() > KEPT;
        for (job, _) in self.jobs.lock().extract_if(is_over) {
            let shared = path(&context.scratch_folder).join(format!("shared.{job}"));
            let _ = crate::thread("scratch", move || copy_in::drop_unused(&shared));
        }
    }
}
