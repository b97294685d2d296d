//! What can be wrong with the way in which a task uses its place.

use berth_topo::{CpuSet, GpuToken};
use minicbor::{Decode, Encode};

use crate::JobId;

/// All that holds of one attempt on one node. It replaces whatever was said before.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Findings {
    #[n(0)]
    pub job: JobId,
    #[n(1)]
    pub index: u64,
    #[n(2)]
    pub attempt: u32,
    #[n(3)]
    pub all: Vec<Finding>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Finding {
    #[n(0)]
    pub fault: Fault,
    /// For a task that has ranks, how many are on this node. The figures are of all these together.
    #[n(1)]
    pub ranks: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Fault {
    #[n(0)]
    Outside {
        #[n(0)]
        given: CpuSet,
        #[n(1)]
        strays: CpuSet,
    },
    #[n(1)]
    Crowded {
        #[n(0)]
        threads: u32,
        /// The cores on which the busy threads may run.
        #[n(1)]
        room: u32,
        #[n(2)]
        cores: u32,
    },
    #[n(2)]
    IdleCores {
        #[n(0)]
        held: f32,
        #[n(1)]
        busy: f32,
    },
    #[n(3)]
    IdleGpus {
        #[n(0)]
        idle: Vec<GpuToken>,
        #[n(1)]
        held: u32,
    },
    #[n(4)]
    ForeignLoad {
        #[n(0)]
        cpus: CpuSet,
        #[n(1)]
        cores: f32,
    },
    #[n(5)]
    Memory {
        #[n(0)]
        asked_bytes: u64,
        #[n(1)]
        used_bytes: u64,
    },
}

/// Those that harm other tasks come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
#[cbor(index_only)]
pub enum Kind {
    #[n(0)]
    Outside,
    #[n(1)]
    Memory,
    #[n(2)]
    Crowded,
    #[n(3)]
    IdleGpus,
    #[n(4)]
    IdleCores,
    #[n(5)]
    ForeignLoad,
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::Outside, Self::Memory, Self::Crowded, Self::IdleGpus, Self::IdleCores, Self::ForeignLoad];

    /// The name in JSON and in the store.
    pub fn name(self) -> &'static str {
        ["outside", "memory", "crowded", "idle_gpus", "idle_cores", "foreign_load"][self as usize]
    }
}

impl Finding {
    pub fn kind(&self) -> Kind {
        match self.fault {
            Fault::Outside { .. } => Kind::Outside,
            Fault::Crowded { .. } => Kind::Crowded,
            Fault::IdleCores { .. } => Kind::IdleCores,
            Fault::IdleGpus { .. } => Kind::IdleGpus,
            Fault::ForeignLoad { .. } => Kind::ForeignLoad,
            Fault::Memory { .. } => Kind::Memory,
        }
    }
}
