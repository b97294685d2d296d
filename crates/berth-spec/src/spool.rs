//! Entries between being read and being stored. Long inputs wait on disk, not in memory.

use std::io::{self, Read, Seek, Write};

use berth_core::job::Entries;
use tempfile::SpooledTempFile;
use xxhash_rust::xxh3::Xxh3Default;

use crate::error::{Error, Result};

/// A loan reads whole chunks from the store to get its entries, so they are small.
const CHUNK_BYTES: usize = 32 << 10;
/// What stays in memory, and what goes to the store at once.
const BATCH_BYTES: usize = 2 << 20;

pub struct Spool {
    /// Encoded chunks, and their lengths.
    file: SpooledTempFile,
    lengths: Vec<usize>,
    open: Entries,
    hash: Xxh3Default,
}

impl Spool {
    pub(crate) fn new() -> Self {
        Self {
            file: SpooledTempFile::new(BATCH_BYTES),
            lengths: Vec::new(),
            open: Entries::starting_at(0),
            hash: Xxh3Default::new(),
        }
    }

    pub(crate) fn push(&mut self, index: u64, entry: &[u8]) -> Result<()> {
        if self.open.indexes().end != index || self.open.size_bytes() >= CHUNK_BYTES {
            self.close_chunk(index)?;
        }
        self.open.push(entry);
        self.hash.update(&(entry.len() as u32).to_le_bytes());
        self.hash.update(entry);
        Ok(())
    }

    fn close_chunk(&mut self, next_index: u64) -> Result<()> {
        let chunk = std::mem::replace(&mut self.open, Entries::starting_at(next_index));
        if !chunk.indexes().is_empty() {
            let bytes = berth_core::encode(&chunk);
            self.file.write_all(&bytes).map_err(Error::Spool)?;
            self.lengths.push(bytes.len());
        }
        Ok(())
    }

    pub(crate) fn digest(&self) -> u128 {
        self.hash.digest128()
    }

    /// Hands out all entries in order, a few chunks at a time.
    pub fn drain<E: From<Error>>(
        mut self,
        mut take: impl FnMut(Vec<Entries>) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        self.close_chunk(0)?;
        self.file.rewind().map_err(Error::Spool)?;
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        for length in self.lengths {
            let mut bytes = vec![0; length];
            self.file.read_exact(&mut bytes).map_err(Error::Spool)?;
            batch.push(minicbor::decode(&bytes).map_err(|error| Error::Spool(io::Error::other(error)))?);
            batch_bytes += length;
            if batch_bytes >= BATCH_BYTES {
                take(std::mem::take(&mut batch))?;
                batch_bytes = 0;
            }
        }
        if batch.is_empty() { Ok(()) } else { take(batch) }
    }
}
