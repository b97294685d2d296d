//! Telling whether a job's script is still what it was.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;

use berth_core::job::Script;

/// One byte more than a job may keep, so that a longer script can be told.
pub fn read(script: impl Read) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    script.take(Script::MAX_BYTES + 1).read_to_end(&mut bytes).map(|_| bytes)
}

pub fn digest(bytes: &[u8]) -> u64 {
    xxhash_rust::xxh3::xxh3_64(bytes)
}

/// Whether tasks would now run another text than the submitted one. A file that has gone fails them by itself.
pub fn has_changed(script: &Script) -> bool {
    script.text.is_none()
        && File::open(OsStr::from_bytes(&script.path))
            .and_then(read)
            .is_ok_and(|bytes| digest(&bytes) != script.digest)
}
