//! One row of an id map: a range of ranks, and where their ids of one kind lead.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use minicbor::{Decode, Encode};

use super::MapError;
use crate::{CpuSet, GpuToken};

/// What an id counts. A map lists its entries in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Rank,
    Core,
    Gpu,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Rank => "rank",
            Self::Core => "core",
            Self::Gpu => "gpu",
        })
    }
}

impl FromStr for Kind {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        [Self::Rank, Self::Core, Self::Gpu]
            .into_iter()
            .find(|kind| text.eq_ignore_ascii_case(&kind.to_string()))
            .ok_or_else(|| format!("`{text}` is not a type of id; use gpu, core or rank"))
    }
}

/// Consecutive ranks, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
pub struct Ranks {
    #[n(0)]
    pub first: u32,
    #[n(1)]
    pub last: u32,
}

impl Ranks {
    pub(super) fn one(rank: u32) -> Self {
        Self { first: rank, last: rank }
    }

    pub(super) fn count(self) -> u64 {
        self.last.checked_sub(self.first).map_or(0, |more| u64::from(more) + 1)
    }
}

impl fmt::Display for Ranks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { first, last } = self;
        if first == last { write!(f, "{first}") } else { write!(f, "{first}-{last}") }
    }
}

/// A core as the whole machine knows it.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct OuterCore {
    /// Its position in [`Topology::cores`](crate::Topology::cores).
    #[n(0)]
    pub index: u32,
    #[n(1)]
    pub cpus: CpuSet,
}

/// The answer to a query. A core is displayed as its logical index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OuterId<'a> {
    Rank(u32),
    Core(&'a OuterCore),
    Gpu(&'a GpuToken),
}

impl fmt::Display for OuterId<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rank(rank) => rank.fmt(f),
            Self::Core(core) => core.index.fmt(f),
            Self::Gpu(token) => token.fmt(f),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Mapping {
    /// The outer ranks, one for each of the entry's.
    #[n(0)]
    Ranks(#[n(0)] Ranks),
    /// The cores of each of the entry's ranks, by the child's id.
    #[n(1)]
    Cores(#[n(0)] Vec<OuterCore>),
    /// The GPUs of each of the entry's ranks, by the child's id.
    #[n(2)]
    Gpus(#[n(0)] Vec<GpuToken>),
}

impl Mapping {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Ranks(_) => Kind::Rank,
            Self::Cores(_) => Kind::Core,
            Self::Gpus(_) => Kind::Gpu,
        }
    }

    /// How many ids it maps.
    pub(super) fn count(&self) -> u64 {
        match self {
            Self::Ranks(ranks) => ranks.count(),
            Self::Cores(cores) => cores.len() as u64,
            Self::Gpus(gpus) => gpus.len() as u64,
        }
    }

    /// Hardware that two ids lead to, and that the child would hand out twice. Cores are compared by
    /// their CPUs, since threads that count as cores have the same index.
    fn shared(&self) -> Option<OuterId<'_>> {
        match self {
            Self::Ranks(_) => None,
            Self::Cores(cores) => {
                let mut seen = HashSet::new();
                cores.iter().find(|core| core.cpus.iter().any(|cpu| !seen.insert(cpu))).map(OuterId::Core)
            }
            Self::Gpus(gpus) => {
                let mut seen = HashSet::new();
                gpus.iter().find(|token| !seen.insert(*token)).map(OuterId::Gpu)
            }
        }
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Entry {
    /// In the child's numbering.
    #[n(0)]
    pub ranks: Ranks,
    #[n(1)]
    pub mapping: Mapping,
}

impl Entry {
    pub(super) fn check(&self) -> Result<(), MapError> {
        let ranks = self.ranks;
        if ranks.first > ranks.last {
            return Err(MapError::Reversed(ranks));
        }
        if let Mapping::Ranks(outer) = self.mapping
            && outer.count() != ranks.count()
        {
            return Err(MapError::UnequalLength { inner: ranks, outer });
        }
        self.mapping.shared().map_or(Ok(()), |outer| {
            Err(MapError::SharedHardware { kind: self.mapping.kind(), ranks, outer: outer.to_string() })
        })
    }

    /// Grows by one rank if it would give that rank the mapping `next`, and says whether it did.
    pub(super) fn absorb_next_rank(&mut self, next: &Mapping) -> bool {
        match (&mut self.mapping, next) {
            (Mapping::Ranks(outer), Mapping::Ranks(next)) => {
                if outer.last.checked_add(1) != Some(next.first) {
                    return false;
                }
                outer.last = next.first;
            }
            (ours, next) if ours == next => {}
            _ => return false,
        }
        self.ranks.last += 1;
        true
    }

    /// In an entry for ranks, `id` must be one of them.
    pub(super) fn outer_id(&self, id: u32) -> Option<OuterId<'_>> {
        match &self.mapping {
            Mapping::Ranks(outer) => Some(OuterId::Rank(outer.first + (id - self.ranks.first))),
            Mapping::Cores(cores) => cores.get(id as usize).map(OuterId::Core),
            Mapping::Gpus(gpus) => gpus.get(id as usize).map(OuterId::Gpu),
        }
    }
}
