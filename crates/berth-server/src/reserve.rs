//! Room that is set aside, so that on a full disk a server can still start, cancel and forget.

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;

use crate::{Error, Shortage};

/// As much as SQLite's log may hold before it is copied into the database.
const MOST_BYTES: u64 = 4 << 20;
/// With less, no commit could be made. Output of this size shows that a run may fill its disk.
const LEAST_BYTES: u64 = 64 << 10;

enum Room {
    /// It has not been made yet, or there has never been space.
    Missing,
    Held,
    /// Output may take a quarter of it.
    Spent {
        bytes: u64,
        on_output_bytes: u64,
    },
}

pub struct Reserve {
    path: PathBuf,
    room: Room,
    /// Whether the file stays for the next owner.
    is_lasting: bool,
}

impl Reserve {
    pub fn path(folder: &Path) -> PathBuf {
        folder.join("berth.reserve")
    }

    pub fn new(folder: &Path, is_lasting: bool) -> Self {
        Self { path: Self::path(folder), room: Room::Missing, is_lasting }
    }

    /// Only where as much again stays free. A quota can be found out only by trying.
    pub fn make(&mut self) {
        let free = || {
            self.path
                .parent()
                .and_then(|folder| statvfs(folder).ok())
                .map_or(0, |disk| disk.blocks_available() * disk.fragment_size())
        };
        let bytes = match self.room {
            Room::Held => return,
            Room::Missing => (free() / 4).clamp(LEAST_BYTES, MOST_BYTES),
            Room::Spent { bytes, .. } => bytes,
        };
        let make = || -> std::io::Result<()> {
            let file =
                File::options().write(true).create(true).truncate(true).mode(0o600).open(&self.path)?;
            nix::fcntl::posix_fallocate(&file, 0, 2 * bytes as i64)?;
            file.set_len(bytes)
        };
        match free() >= 2 * bytes && make().is_ok() {
            true => self.room = Room::Held,
            false => _ = fs::remove_file(&self.path),
        }
    }

    pub fn spend(&mut self) {
        if let Ok(file) = fs::metadata(&self.path)
            && fs::remove_file(&self.path).is_ok()
        {
            self.room = Room::Spent { bytes: file.len().clamp(LEAST_BYTES, MOST_BYTES), on_output_bytes: 0 };
        }
    }

    /// Goes before output is written, which is what fills a disk quickly.
    pub fn admit(&mut self, length: u64) -> Result<(), Error> {
        if matches!(self.room, Room::Spent { .. }) || length >= LEAST_BYTES {
            self.make();
        }
        match &mut self.room {
            Room::Spent { bytes, on_output_bytes } if *on_output_bytes + length > *bytes / 4 => {
                return Err(Error::Full(Shortage::Reserve));
            }
            Room::Spent { on_output_bytes, .. } => *on_output_bytes += length,
            _ => {}
        }
        Ok(())
    }
}

impl Drop for Reserve {
    fn drop(&mut self) {
        if !self.is_lasting && matches!(self.room, Room::Held) {
            self.spend();
        }
    }
}
