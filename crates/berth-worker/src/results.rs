//! The files that `BERTH_RESULT` names. They are in memory where the node allows, so that looking for one costs a
//! task that writes none a microsecond, and can hang on no file system.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use berth_core::result;

/// The places for a worker's folder, best first.
fn places(token: u64) -> [PathBuf; 2] {
    [PathBuf::from("/dev/shm"), std::env::temp_dir()]
        .map(|place| place.join(format!("berth-results-{token:016x}")))
}

/// Also for one that has vanished: `logind` empties `/dev/shm` when a user's last login ends.
pub fn create(folder: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(folder)
}

/// Without one, tasks get no `BERTH_RESULT`.
pub fn new_folder(token: u64) -> Option<PathBuf> {
    places(token).into_iter().find(|folder| create(folder).is_ok())
}

pub fn remove_folder(token: u64) {
    places(token).iter().for_each(|folder| _ = fs::remove_dir_all(folder));
}

/// Reads and removes a task's file, if it has written one. An error says what is wrong with it.
pub fn take(path: &Path) -> Option<Result<Vec<u8>, String>> {
    // It may be a pipe.
    let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path);
    if opened.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::NotFound) {
        return None;
    }
    let read = opened.and_then(|file| {
        let mut bytes = Vec::new();
        file.take(result::MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map(|_| bytes)
    });
    let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    let check = |bytes: Vec<u8>| result::parse(&bytes).map(|_| bytes).map_err(|flaw| flaw.to_string());
    Some(read.map_err(|error| format!("it cannot be read: {error}")).and_then(check))
}
