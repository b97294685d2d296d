//! Finds holes in SQLite's write-ahead log.
//!
//! SQLite takes the first bad frame for the torn end of a crash and silently drops all that follows.
//! But a commit is only begun when the one before is on disk. So if two more commits follow the bad
//! frame, it was whole once, and acknowledged work would vanish.

use std::path::Path;
use std::{fs, io};

use crate::error::{Error, cannot};

const HEADER_BYTES: usize = 32;
const FRAME_HEADER_BYTES: usize = 24;
/// The last bit says whether checksums read words as big-endian.
const MAGIC: u32 = 0x377f_0682;

fn word(bytes: &[u8], offset: usize) -> u32 {
    u32::from_be_bytes(std::array::from_fn(|byte| bytes[offset + byte]))
}

pub fn check(path: &Path) -> Result<(), Error> {
    let log = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        log => log.map_err(cannot("read", path))?,
    };
    // The header is on disk before any frame is written.
    let Some((header, frames)) = log.split_at_checked(HEADER_BYTES).filter(|(_, frames)| !frames.is_empty())
    else {
        return Ok(());
    };
    if word(header, 0) & !1 != MAGIC {
        return Err(Error::Damaged("the start of berth.db-wal is overwritten".into()));
    }
    let add = |sum: (u32, u32), bytes: &[u8]| {
        let read = |pair: &[u8], offset| {
            if word(header, 0) & 1 == 1 { word(pair, offset) } else { word(pair, offset).swap_bytes() }
        };
        bytes.chunks_exact(8).fold(sum, |(first, second), pair| {
            let first = first.wrapping_add(read(pair, 0)).wrapping_add(second);
            (first, second.wrapping_add(read(pair, 4)).wrapping_add(first))
        })
    };
    let mut sum = Some((word(header, 24), word(header, 28)));
    let mut commits_after_hole = 0;
    for frame in frames.chunks_exact(FRAME_HEADER_BYTES + word(header, 8) as usize) {
        // Frames with another salt are left over from before the log was last restarted.
        let is_current = frame[8..16] == header[16..24];
        let stated = (word(frame, 16), word(frame, 20));
        sum = sum
            .map(|sum| add(add(sum, &frame[..8]), &frame[FRAME_HEADER_BYTES..]))
            .filter(|sum| is_current && *sum == stated);
        commits_after_hole += u32::from(sum.is_none() && is_current && word(frame, 4) != 0);
    }
    match commits_after_hole {
        0 | 1 => Ok(()),
        _ => Err(Error::Damaged("berth.db-wal has a hole in the middle".into())),
    }
}
