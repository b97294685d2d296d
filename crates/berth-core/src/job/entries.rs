//! The entries of consecutive tasks, packed into one buffer.

use std::ops::Range;
use std::sync::Arc;

use minicbor::{Decode, Encode};

use crate::Bytes;

/// Stands between the fields of a table's row. No argument can hold it, so no field does.
pub const FIELD_SEPARATOR: u8 = 0;

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Entries {
    /// The index of the task that has the first entry.
    #[n(0)]
    first: u64,
    #[n(1)]
    bytes: Bytes,
    #[n(2)]
    ends: Vec<u32>,
}

impl Entries {
    pub fn starting_at(first: u64) -> Self {
        Self { first, bytes: Vec::new().into(), ends: Vec::new() }
    }

    pub fn indexes(&self) -> Range<u64> {
        self.first..self.first + self.ends.len() as u64
    }

    /// The same entries, for the tasks from this index on.
    pub fn moved_to(self, first: u64) -> Self {
        Self { first, ..self }
    }

    pub fn iter(&self) -> impl Iterator<Item = &[u8]> {
        self.indexes().map_while(|index| self.get(index))
    }

    /// Puts together what is kept in chunks. `chunk_at` gives the one that has an index; if it does not, the result ends there.
    pub fn gather<E>(
        indexes: Range<u64>,
        mut chunk_at: impl FnMut(u64) -> Result<Arc<Self>, E>,
    ) -> Result<Self, E> {
        let mut entries = Self::starting_at(indexes.start);
        while let next = entries.indexes().end
            && next < indexes.end
        {
            let chunk = chunk_at(next)?;
            (next..indexes.end).map_while(|index| chunk.get(index)).for_each(|entry| entries.push(entry));
            if entries.indexes().end == next {
                break;
            }
        }
        Ok(entries)
    }

    /// Roughly the memory that they take.
    pub fn size_bytes(&self) -> usize {
        self.bytes.len() + 4 * self.ends.len()
    }

    pub fn push(&mut self, entry: &[u8]) {
        self.bytes.extend_from_slice(entry);
        self.ends.push(self.bytes.len() as u32);
    }

    pub fn get(&self, index: u64) -> Option<&[u8]> {
        let position = index.checked_sub(self.first)? as usize;
        let start = position.checked_sub(1).map_or(Some(&0), |previous| self.ends.get(previous))?;
        self.bytes.get(*start as usize..*self.ends.get(position)? as usize)
    }
}
