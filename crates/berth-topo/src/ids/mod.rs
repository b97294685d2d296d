//! What the ids of a nested instance mean in the outermost one.
//!
//! A child numbers its ranks (its nodes) from 0, and the cores and GPUs of each rank from 0. Its
//! [`IdMap`] leads straight to the outermost ids, so a look-up is one step at any depth.

mod entry;
mod inventory;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use minicbor::{Decode, Decoder, Encode, Encoder, decode, encode};

pub use entry::{Entry, Kind, Mapping, OuterCore, OuterId, Ranks};
pub use inventory::Inventory;

use crate::GpuToken;

/// One rank of a child, in the outermost ids. The position of a core or GPU is its id in the child.
#[derive(Clone, Debug, PartialEq)]
pub struct OuterNode {
    pub rank: u32,
    pub cores: Vec<OuterCore>,
    pub gpus: Vec<GpuToken>,
}

/// Each kind has ranges of its own, so that nodes whose GPUs have UUIDs, or whose outer ranks are
/// scattered, still share one entry for their cores.
#[derive(Clone, Debug, PartialEq)]
pub struct IdMap {
    /// By kind and first rank.
    entries: BTreeMap<(Kind, u32), Entry>,
}

/// Why some entries do not make a map.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum MapError {
    #[error("the range of ranks {0} runs backwards")]
    Reversed(Ranks),
    #[error("the {kind} ids of ranks {new} overlap those of ranks {old}")]
    Overlap { kind: Kind, new: Ranks, old: Ranks },
    #[error("the {kind} ids of ranks {ranks} are given twice")]
    Repeated { kind: Kind, ranks: Ranks },
    #[error("ranks {inner} cannot map to ranks {outer}, which are not as many")]
    UnequalLength { inner: Ranks, outer: Ranks },
    #[error("two ids of ranks {ranks} lead to the same {kind}, {outer}")]
    SharedHardware { kind: Kind, ranks: Ranks, outer: String },
    #[error("rank {0} has no outer rank")]
    MissingRank(u32),
}

/// A query that has no answer.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Miss {
    #[error("this instance has no rank {rank}; it has {}", first_ids(Kind::Rank, *.count))]
    Rank { rank: u32, count: u64 },
    #[error("rank {rank} has no {kind} {id}; it has {}", first_ids(*.kind, *.count))]
    Id { rank: u32, kind: Kind, id: u32, count: u64 },
}

fn first_ids(kind: Kind, count: u64) -> String {
    match count {
        0 => format!("no {kind}s"),
        1 => format!("only {kind} 0"),
        _ => format!("{kind}s 0-{}", count - 1),
    }
}

impl IdMap {
    /// The map of a child that has these nodes, in the order of its own ranks. Like neighbours share
    /// their entries.
    pub fn from_nodes(nodes: impl IntoIterator<Item = OuterNode>) -> Result<Self, MapError> {
        let mut runs: [Vec<Entry>; 3] = Default::default();
        for (rank, node) in (0..=u32::MAX).zip(nodes) {
            let mappings =
                [Mapping::Ranks(Ranks::one(node.rank)), Mapping::Cores(node.cores), Mapping::Gpus(node.gpus)];
            for (runs, mapping) in runs.iter_mut().zip(mappings) {
                if !runs.last_mut().is_some_and(|run| run.absorb_next_rank(&mapping)) {
                    runs.push(Entry { ranks: Ranks::one(rank), mapping });
                }
            }
        }
        Self::from_entries(runs.into_iter().flatten().filter(|entry| entry.mapping.count() > 0))
    }

    fn from_entries(entries: impl IntoIterator<Item = Entry>) -> Result<Self, MapError> {
        let mut map = Self { entries: BTreeMap::new() };
        entries.into_iter().try_for_each(|entry| map.insert(entry))?;
        // Entries for ranks come first. They must count up from 0 and hold every other entry.
        let mut count = 0;
        for Entry { ranks, mapping } in map.entries() {
            match mapping {
                Mapping::Ranks(_) if u64::from(ranks.first) == count => count += ranks.count(),
                Mapping::Cores(_) | Mapping::Gpus(_) if u64::from(ranks.last) < count => {}
                _ => return Err(MapError::MissingRank(count as u32)),
            }
        }
        Ok(map)
    }

    fn insert(&mut self, entry: Entry) -> Result<(), MapError> {
        entry.check()?;
        let (kind, ranks) = (entry.mapping.kind(), entry.ranks);
        match self.last_overlapping(kind, ranks) {
            Some(old) if old.ranks == ranks => Err(MapError::Repeated { kind, ranks }),
            Some(old) => Err(MapError::Overlap { kind, new: ranks, old: old.ranks }),
            None => {
                self.entries.insert((kind, ranks.first), entry);
                Ok(())
            }
        }
    }

    /// The outermost id of what `rank` knows as `id`. All ranks know each other by the same numbers,
    /// so for [`Kind::Rank`] it only matters that `rank` exists.
    pub fn query(&self, rank: u32, kind: Kind, id: u32) -> Result<OuterId<'_>, Miss> {
        self.outer_rank(rank)?;
        if kind == Kind::Rank {
            return self.outer_rank(id);
        }
        let entry = self.last_overlapping(kind, Ranks::one(rank));
        let count = entry.map_or(0, |entry| entry.mapping.count());
        entry.and_then(|entry| entry.outer_id(id)).ok_or(Miss::Id { rank, kind, id, count })
    }

    /// Those for ranks, then for cores, then for GPUs, each by ascending rank. A rank that has no GPU
    /// has no entry for them.
    pub fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    fn outer_rank(&self, rank: u32) -> Result<OuterId<'_>, Miss> {
        let highest = self.last_overlapping(Kind::Rank, Ranks { first: 0, last: u32::MAX });
        let count = highest.map_or(0, |entry| u64::from(entry.ranks.last) + 1);
        let entry = self.last_overlapping(Kind::Rank, Ranks::one(rank));
        entry.and_then(|entry| entry.outer_id(rank)).ok_or(Miss::Rank { rank, count })
    }

    /// Entries of a kind are disjoint: if any reaches into `ranks`, the last that starts in time does.
    fn last_overlapping(&self, kind: Kind, ranks: Ranks) -> Option<&Entry> {
        let (_, entry) = self.entries.range((kind, 0)..=(kind, ranks.last)).next_back()?;
        (entry.ranks.last >= ranks.first).then_some(entry)
    }
}

impl<C> Encode<C> for IdMap {
    fn encode<W: encode::Write>(&self, e: &mut Encoder<W>, c: &mut C) -> Result<(), encode::Error<W::Error>> {
        self.entries().collect::<Vec<_>>().encode(e, c)
    }
}

impl<'b, C> Decode<'b, C> for IdMap {
    fn decode(d: &mut Decoder<'b>, c: &mut C) -> Result<Self, decode::Error> {
        Self::from_entries(Vec::<Entry>::decode(d, c)?).map_err(decode::Error::message)
    }
}
