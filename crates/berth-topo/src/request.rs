//! What a task asks for, and sums of resources that say nothing about place.

use std::collections::BTreeMap;
use std::fmt;

use minicbor::{Decode, Encode};

use crate::{Amount, Size};

/// The placements of all ranks of a task travel in one message.
pub const MAX_RANKS: u32 = 250_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(index_only)]
pub enum Place {
    /// The fewest NUMA nodes that are possible now.
    #[default]
    #[n(0)]
    Compact,
    /// Wait for the fewest that are ever possible, and bind memory to them.
    #[n(1)]
    Numa,
    /// As many as possible.
    #[n(2)]
    Spread,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub enum Want<T> {
    #[n(0)]
    Exactly(#[n(0)] T),
    /// Whatever the worker has, which must be something.
    #[n(1)]
    All,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
pub struct Request {
    #[n(0)]
    pub cores: Want<Amount>,
    #[n(1)]
    pub gpus: Want<Amount>,
    #[n(2)]
    pub memory_bytes: Want<u64>,
    #[n(3)]
    pub custom: BTreeMap<String, Want<Amount>>,
    #[n(4)]
    pub place: Place,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            cores: Want::Exactly(Amount::ONE),
            gpus: Want::Exactly(Amount::ZERO),
            memory_bytes: Want::Exactly(0),
            custom: BTreeMap::new(),
            place: Place::Compact,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Resource {
    Cores,
    Gpus,
    Memory,
    Custom(String),
}

impl Resource {
    /// A quantity (in parts, or bytes) with this resource's name, as in "2 GPUs".
    fn quantity(&self, value: u64) -> String {
        let plural = if value == Amount::PARTS { "" } else { "s" };
        match self {
            Self::Cores => format!("{} core{plural}", Amount(value)),
            Self::Gpus => format!("{} GPU{plural}", Amount(value)),
            Self::Memory => format!("{} of memory", Size(value)),
            Self::Custom(name) => format!("{} of `{name}`", Amount(value)),
        }
    }

    fn wanted(&self, want: Want<u64>) -> String {
        match (want, self) {
            (Want::Exactly(value), _) => self.quantity(value),
            (Want::All, Self::Cores) => "all cores".into(),
            (Want::All, Self::Gpus) => "all GPUs".into(),
            (Want::All, Self::Memory) => "all memory".into(),
            (Want::All, Self::Custom(name)) => format!("all of `{name}`"),
        }
    }
}

/// The first resource of which there is too little.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shortfall {
    pub resource: Resource,
    wanted: Want<u64>,
    /// In parts, or bytes.
    pub available: u64,
}

impl Shortfall {
    /// As in "6 GPUs".
    pub fn wanted(&self) -> String {
        self.resource.wanted(self.wanted)
    }

    /// As in "4", "16 GiB" or "none".
    pub fn offered(&self) -> String {
        match (self.available, &self.resource) {
            (0, _) => "none".into(),
            (bytes, Resource::Memory) => Size(bytes).to_string(),
            (parts, _) => Amount(parts).to_string(),
        }
    }
}

impl Want<Amount> {
    fn parts(self) -> Want<u64> {
        match self {
            Self::Exactly(amount) => Want::Exactly(amount.0),
            Self::All => Want::All,
        }
    }
}

impl Request {
    /// What this request takes of a machine with the given capacity, if it can ever run there.
    pub fn resolve(&self, capacity: &Resources) -> Result<Resources, Shortfall> {
        let take = |resource: &dyn Fn() -> Resource, wanted: Want<u64>, available: u64| match wanted {
            Want::Exactly(value) if value <= available => Ok(value),
            Want::All if available > 0 => Ok(available),
            _ => Err(Shortfall { resource: resource(), wanted, available }),
        };
        let mut need = Resources {
            cores: Amount(take(&|| Resource::Cores, self.cores.parts(), capacity.cores.0)?),
            gpus: Amount(take(&|| Resource::Gpus, self.gpus.parts(), capacity.gpus.0)?),
            memory_bytes: take(&|| Resource::Memory, self.memory_bytes, capacity.memory_bytes)?,
            custom: BTreeMap::new(),
        };
        for (name, want) in &self.custom {
            let parts = take(&|| Resource::Custom(name.clone()), want.parts(), capacity.amount_of(name).0)?;
            need.custom.insert(name.clone(), Amount(parts));
        }
        Ok(need)
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let built_in = [
            (Resource::Cores, self.cores.parts()),
            (Resource::Gpus, self.gpus.parts()),
            (Resource::Memory, self.memory_bytes),
        ];
        let custom = self.custom.iter().map(|(name, want)| (Resource::Custom(name.clone()), want.parts()));
        let asked = built_in.into_iter().chain(custom).filter(|(_, want)| *want != Want::Exactly(0));
        f.write_str(&asked.map(|(resource, want)| resource.wanted(want)).collect::<Vec<_>>().join(", "))
    }
}

/// So much of everything: a capacity, a need or a remainder.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
pub struct Resources {
    #[n(0)]
    pub cores: Amount,
    #[n(1)]
    pub gpus: Amount,
    #[n(2)]
    pub memory_bytes: u64,
    #[n(3)]
    pub custom: BTreeMap<String, Amount>,
}

impl Resources {
    fn amount_of(&self, name: &str) -> Amount {
        self.custom.get(name).copied().unwrap_or_default()
    }

    /// How many times `need` fits. A share cannot straddle two cores or GPUs, so 0.6 fits into
    /// two cores twice and not three times.
    pub fn times(&self, need: &Self) -> u64 {
        let plain = |have: u64, need: u64| have.checked_div(need).unwrap_or(u64::MAX);
        let in_units = |have: Amount, need: Amount| match need.0 {
            1..Amount::PARTS => have.whole() * (Amount::PARTS / need.0) + have.fraction() / need.0,
            _ if need.fraction() > 0 && have.fraction() == 0 => {
                // So many can share the unit that their fractions come from.
                let sharers = Amount::PARTS / need.fraction();
                have.whole() * sharers / (need.whole() * sharers + 1)
            }
            _ => plain(have.0, need.0),
        };
        let custom = need.custom.iter().map(|(name, need)| plain(self.amount_of(name).0, need.0));
        custom
            .fold(plain(self.memory_bytes, need.memory_bytes), u64::min)
            .min(in_units(self.cores, need.cores))
            .min(in_units(self.gpus, need.gpus))
    }

    /// [`Self::times`], as a number of ranks.
    pub fn room_for(&self, need: &Self) -> u32 {
        self.times(need).min(MAX_RANKS.into()) as u32
    }

    /// The first resource of `need` that does not fit.
    pub fn lacks(&self, need: &Self) -> Option<Resource> {
        let custom = need.custom.iter().find(|(name, amount)| self.amount_of(name) < **amount);
        // The scarce ones first: cores are nearly always short as well.
        custom
            .map(|(name, _)| Resource::Custom(name.clone()))
            .or((self.gpus < need.gpus).then_some(Resource::Gpus))
            .or((self.memory_bytes < need.memory_bytes).then_some(Resource::Memory))
            .or((self.cores < need.cores).then_some(Resource::Cores))
    }

    /// Takes `count` times `need` away, stopping at zero.
    pub fn subtract(&mut self, need: &Self, count: u64) {
        self.combine(need, |have, need| have.saturating_sub(need.saturating_mul(count)));
    }

    /// Takes away room for up to `most` tasks, each with the first of its alternatives that fits,
    /// and tells how many found room.
    pub fn fill<'a>(&mut self, alternatives: impl IntoIterator<Item = &'a Self>, most: u64) -> u64 {
        alternatives.into_iter().fold(0, |filled, need| {
            let count = self.times(need).min(most - filled);
            self.subtract(need, count);
            filled + count
        })
    }

    pub fn scaled(&self, count: u32) -> Self {
        let mut scaled = self.clone();
        scaled.combine(self, |one, _| one.saturating_mul(count.into()));
        scaled
    }

    pub fn add(&mut self, need: &Self) {
        self.combine(need, u64::saturating_add);
    }

    fn combine(&mut self, other: &Self, operation: impl Fn(u64, u64) -> u64) {
        self.cores.0 = operation(self.cores.0, other.cores.0);
        self.gpus.0 = operation(self.gpus.0, other.gpus.0);
        self.memory_bytes = operation(self.memory_bytes, other.memory_bytes);
        for (name, amount) in &other.custom {
            if let Some(ours) = self.custom.get_mut(name) {
                ours.0 = operation(ours.0, amount.0);
            }
        }
    }
}
