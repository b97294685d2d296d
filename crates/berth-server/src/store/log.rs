//! The files that hold tasks' output, one piece after another. The database says whose each is.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use berth_core::job::Rlimit;
use berth_host::limits;
use nix::fcntl::{FallocateFlags, fallocate};

use crate::error::{Error, cannot};

/// Not a name that users give their own folders, since a state folder may be their working one.
pub const FOLDER: &str = "berth.output";

/// Large enough for few files, small enough that forgetting old jobs frees some.
const FILE_BYTES: u64 = 256 << 20;
/// Less than this frees nothing.
const BLOCK_BYTES: u64 = 4096;

/// A position is a file's number in the high half and an offset in the low. Positions only grow.
pub struct Log {
    folder: PathBuf,
    /// Each owner starts a file of its own, so one that was replaced cannot write into ours.
    writing: Option<File>,
    end: u64,
    reading: Option<(u64, File)>,
}

pub fn file_number(position: u64) -> u64 {
    position >> 32
}

fn offset(position: u64) -> u64 {
    position & u64::from(u32::MAX)
}

impl Log {
    pub fn new(state_folder: &Path, last_position: u64) -> Self {
        Self { folder: state_folder.join(FOLDER), writing: None, end: last_position, reading: None }
    }

    fn path(&self, number: u64) -> PathBuf {
        self.folder.join(format!("{number}.log"))
    }

    /// Nothing that is appended from now on lies before it.
    pub fn end(&self) -> u64 {
        self.end
    }

    fn start_file(&mut self) -> io::Result<File> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)?;
        loop {
            self.end = (file_number(self.end) + 1) << 32;
            match File::options()
                .write(true)
                .create_new(true)
                .mode(0o600)
                .open(self.path(file_number(self.end)))
            {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                file => return file.and_then(|file| File::open(&self.folder)?.sync_all().map(|()| file)),
            }
        }
    }

    /// Puts the bytes on disk and gives their position. Until [`Self::keep`], the next write goes
    /// to the same place, so that trying again and again on a full disk takes no more room.
    pub fn write(&mut self, bytes: &[u8]) -> Result<u64, Error> {
        // `ulimit -f` is for each file.
        let most_bytes = FILE_BYTES.min(limits::own(Rlimit::FileSize).0);
        let has_room = offset(self.end) == 0 || offset(self.end) + bytes.len() as u64 <= most_bytes;
        let file = match self.writing.take().filter(|_| has_room) {
            Some(file) => file,
            None => self.start_file().map_err(cannot("write to", &self.folder))?,
        };
        let written = file.write_all_at(bytes, offset(self.end)).and_then(|()| file.sync_data());
        self.writing = Some(file);
        if written.is_err() {
            self.drop_unkept();
        }
        written.map(|()| self.end).map_err(cannot("write to", &self.path(file_number(self.end))))
    }

    /// Gives back the room of a write that has come to nothing.
    pub fn drop_unkept(&self) {
        self.writing.iter().for_each(|file| _ = file.set_len(offset(self.end)));
    }

    /// Gives back the room of these pieces, each a position and a length, where the file system can.
    pub fn free(&self, mut pieces: Vec<(u64, u64)>) {
        pieces.sort_unstable();
        for run in pieces.chunk_by(|(position, length), (next, _)| position + length == *next) {
            let (start, length) = (run[0].0, run.iter().map(|(_, length)| length).sum::<u64>());
            if length >= BLOCK_BYTES
                && let Ok(file) = File::options().write(true).open(self.path(file_number(start)))
            {
                let hole = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
                let _ = fallocate(file, hole, offset(start) as i64, length as i64);
            }
        }
    }

    pub fn keep(&mut self, length: usize) {
        self.end += length as u64;
    }

    pub fn read(&mut self, position: u64, length: usize) -> Result<Vec<u8>, Error> {
        let (number, mut bytes) = (file_number(position), vec![0; length]);
        let path = self.path(number);
        let file = match self.reading.take().filter(|(open, _)| *open == number) {
            Some((_, file)) => file,
            None => File::open(&path).map_err(cannot("read", &path))?,
        };
        file.read_exact_at(&mut bytes, offset(position)).map_err(cannot("read", &path))?;
        self.reading = Some((number, file));
        Ok(bytes)
    }

    /// Removes the files for which `is_used` says no.
    pub fn prune(&mut self, is_used: impl Fn(u64) -> Result<bool, Error>) -> Result<(), Error> {
        self.reading = None;
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let number =
                entry.file_name().to_str().and_then(|name| name.strip_suffix(".log")?.parse::<u32>().ok());
            let Some(number) = number.map(u64::from) else { continue };
            if !is_used(number)? {
                if number == file_number(self.end) {
                    self.writing = None;
                }
                fs::remove_file(entry.path()).map_err(cannot("remove", &entry.path()))?;
            }
        }
        Ok(())
    }
}
