//! Each allocation's script and log, in the state folder.

use std::collections::BTreeSet;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use berth_core::alloc::{AllocationId, Queue};

/// Of an ended allocation's log, only so much of the end is kept: a line from each of 10,000 workers.
const LOG_BYTES: u64 = 1 << 20;

pub struct Files(PathBuf);

impl Files {
    pub fn of(state_folder: &Path) -> Self {
        Self(state_folder.join("allocations"))
    }

    pub fn script(&self, id: AllocationId) -> PathBuf {
        self.0.join(format!("{id}.sh"))
    }

    pub fn log(&self, id: AllocationId) -> PathBuf {
        self.0.join(format!("{id}.log"))
    }

    /// The log is made here too, so that it is as private as the rest of the folder.
    pub(super) fn create(&self, id: AllocationId, script: &[u8]) -> Result<(), String> {
        let write = |path, bytes| {
            File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?.write_all(bytes)
        };
        (DirBuilder::new().recursive(true).mode(0o700).create(&self.0))
            .and_then(|()| write(self.script(id), script))
            .and_then(|()| write(self.log(id), b""))
            .map_err(|error| format!("cannot write to {}: {error}", self.0.display()))
    }

    pub(super) fn remove(&self, id: AllocationId) {
        [self.script(id), self.log(id)].into_iter().for_each(|path| _ = fs::remove_file(path));
    }

    /// The end of a log.
    pub fn read_log(&self, id: AllocationId) -> io::Result<Vec<u8>> {
        let (mut file, mut bytes) = (File::open(self.log(id))?, Vec::new());
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LOG_BYTES)))?;
        file.take(LOG_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Removes the files of allocations that a queue has forgotten, and cuts the logs of those that
    /// have ended. What fails now is tried again the next time.
    pub fn tidy(&self, queue: &Queue) {
        let numbers = fs::read_dir(&self.0).into_iter().flatten().flatten().filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            name.strip_prefix(&format!("{}.", queue.id))?.split_once('.')?.0.parse().ok()
        });
        // A higher number is of an allocation that is newer than this copy of the queue.
        for number in numbers.filter(|number| *number <= queue.last_number).collect::<BTreeSet<u64>>() {
            let id = AllocationId { queue: queue.id, number };
            let is_long = || fs::metadata(self.log(id)).is_ok_and(|log| log.len() > LOG_BYTES);
            match queue.allocations.get(&number) {
                None => self.remove(id),
                Some(allocation) if allocation.end.is_some() && is_long() => {
                    let _ = self.read_log(id).and_then(|end| fs::write(self.log(id), end));
                }
                Some(_) => {}
            }
        }
    }
}
