//! Entries between being read and being stored. Long inputs wait on disk, not in memory.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::sync::Arc;

use berth_core::job::{Entries, Factor, Step};
use tempfile::SpooledTempFile;

use crate::error::{Error, Result};

/// A loan reads whole chunks from the store to get its entries, so they are small.
const CHUNK_BYTES: usize = 16 << 10;
/// What stays in memory, and what goes to the store at once.
const BATCH_BYTES: usize = 2 << 20;

/// Whatever has entries by their indexes: a spool, or a job in a store.
pub trait Stored {
    fn stored(&mut self, indexes: Range<u64>) -> Result<Entries>;

    /// Calls `take` with the index and the entry of each of these tasks of a step, if they have entries.
    fn each_entry(
        &mut self,
        step: &Step,
        indexes: Range<u64>,
        take: &mut dyn FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        for page in pages(step, indexes) {
            let Some(entries) = step.entries(page.clone(), |indexes| self.stored(indexes))? else { break };
            page.zip(entries.iter()).try_for_each(|(index, entry)| take(index, entry))?;
        }
        Ok(())
    }
}

/// These tasks of a step in runs whose entries take no more than about a megabyte.
pub fn pages(step: &Step, indexes: Range<u64>) -> impl Iterator<Item = Range<u64>> + use<> {
    let length = step.plan.entry_bytes.map_or(u64::MAX, |bytes| ((1 << 20) / (bytes + 8)).max(1));
    indexes
        .clone()
        .step_by(length as usize)
        .map(move |start| start..indexes.end.min(start.saturating_add(length)))
}

pub struct Spool {
    /// Encoded chunks, and by the first index of each where it lies.
    file: SpooledTempFile,
    places: BTreeMap<u64, Range<u64>>,
    open: Entries,
    last_read: Arc<Entries>,
    next_of_factors: u64,
}

impl Default for Spool {
    fn default() -> Self {
        let (open, last_read) = (Entries::starting_at(0), Arc::new(Entries::starting_at(0)));
        Self {
            file: SpooledTempFile::new(BATCH_BYTES),
            places: BTreeMap::new(),
            open,
            last_read,
            next_of_factors: Factor::FIRST_STORED,
        }
    }
}

impl Spool {
    pub(crate) fn push(&mut self, index: u64, entry: &[u8]) -> Result<()> {
        if self.open.indexes().end != index || self.open.size_bytes() >= CHUNK_BYTES {
            self.close_chunk(index).map_err(Error::Spool)?;
        }
        self.open.push(entry);
        Ok(())
    }

    /// Adds a value to a factor, which must be the last that was made.
    pub(crate) fn push_value(&mut self, factor: &mut Range<u64>, value: &[u8]) -> Result<()> {
        if factor.is_empty() {
            factor.start = self.next_of_factors;
        }
        self.push(self.next_of_factors, value)?;
        self.next_of_factors += 1;
        factor.end = self.next_of_factors;
        Ok(())
    }

    fn close_chunk(&mut self, next_index: u64) -> io::Result<()> {
        let chunk = std::mem::replace(&mut self.open, Entries::starting_at(next_index));
        if !chunk.indexes().is_empty() {
            let (bytes, start) = (berth_core::encode(&chunk), self.file.seek(SeekFrom::End(0))?);
            self.file.write_all(&bytes)?;
            self.places.insert(chunk.indexes().start, start..start + bytes.len() as u64);
        }
        Ok(())
    }

    fn read(&mut self, place: Range<u64>) -> io::Result<Entries> {
        let mut bytes = vec![0; (place.end - place.start) as usize];
        self.file.seek(SeekFrom::Start(place.start)).and_then(|_| self.file.read_exact(&mut bytes))?;
        minicbor::decode(&bytes).map_err(io::Error::other)
    }

    pub fn into_chunks(mut self) -> impl Iterator<Item = io::Result<Entries>> {
        let open = std::mem::replace(&mut self.open, Entries::starting_at(0));
        let closed = std::mem::take(&mut self.places).into_values().map(move |place| self.read(place));
        closed.chain(Some(open).filter(|open| !open.indexes().is_empty()).map(Ok))
    }

    /// Hands out all entries, a few chunks at a time.
    pub fn drain<E: From<Error>>(
        self,
        mut take: impl FnMut(Vec<Entries>) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        let (mut batch, mut batch_bytes) = (Vec::new(), 0);
        for chunk in self.into_chunks() {
            let chunk = chunk.map_err(Error::Spool)?;
            batch_bytes += chunk.size_bytes();
            batch.push(chunk);
            if batch_bytes >= BATCH_BYTES {
                take(std::mem::take(&mut batch))?;
                batch_bytes = 0;
            }
        }
        if batch.is_empty() { Ok(()) } else { take(batch) }
    }
}

impl Stored for Spool {
    fn stored(&mut self, indexes: Range<u64>) -> Result<Entries> {
        Entries::gather(indexes, |index| {
            if self.open.indexes().contains(&index) {
                return Ok(Arc::new(self.open.clone()));
            } else if let Some((_, place)) =
                self.places.range(..=index).next_back().filter(|_| !self.last_read.indexes().contains(&index))
            {
                self.last_read = Arc::new(self.read(place.clone()).map_err(Error::Spool)?);
            }
            Ok(self.last_read.clone())
        })
    }
}
