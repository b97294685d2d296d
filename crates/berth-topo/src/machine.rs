//! A topology together with the user's choices about how to hand it out.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};

use crate::{Amount, Core, CpuSet, Resources, Topology};

/// Which ids go first among equally good ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum Prefer {
    #[default]
    #[n(0)]
    Low,
    #[n(1)]
    High,
}

/// A custom resource.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub enum Supply {
    #[n(0)]
    Amount(#[n(0)] Amount),
    #[n(1)]
    Items(#[n(0)] Vec<String>),
}

/// Everything that one worker manages.
#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Machine {
    #[n(0)]
    pub topology: Topology,
    /// Whether each hardware thread counts as a core.
    #[n(1)]
    pub smt: bool,
    #[n(2)]
    pub prefer: Prefer,
    #[n(3)]
    pub supplies: BTreeMap<String, Supply>,
    /// Whether the topology describes some other machine, so that nothing may be bound to it.
    #[n(4)]
    pub described: bool,
    /// Where that description came from.
    #[n(5)]
    pub source: Option<String>,
    /// Set where it is a part of something larger, a task or a resource set: its node's rank there.
    #[n(6)]
    pub outer_rank: Option<u32>,
}

impl Machine {
    pub fn new(topology: Topology) -> Self {
        Self {
            topology,
            smt: false,
            prefer: Prefer::Low,
            supplies: BTreeMap::new(),
            described: false,
            source: None,
            outer_rank: None,
        }
    }

    /// What is handed out as one core, in hardware order, with only its allowed CPUs.
    pub fn cores(&self) -> Vec<Core> {
        let mut cores = Vec::new();
        for core in &self.topology.cores {
            let cpus = core.cpus.intersection(&self.topology.allowed);
            if self.smt {
                cores.extend(cpus.iter().map(|cpu| Core { cpus: CpuSet::from_iter([cpu]), ..*core }));
            } else if !cpus.is_empty() {
                cores.push(Core { cpus, ..*core });
            }
        }
        cores
    }

    pub fn capacity(&self) -> Resources {
        let cores = self.cores().len() as u64;
        let quota = self.topology.cpu_quota.map_or(cores, |quota| quota.0.div_ceil(Amount::PARTS).max(1));
        let amount = |supply: &Supply| match supply {
            Supply::Amount(amount) => *amount,
            Supply::Items(items) => Amount::units(items.len() as u64),
        };
        Resources {
            cores: Amount::units(cores.min(quota)),
            gpus: Amount::units(self.topology.gpus.devices.len() as u64),
            memory_bytes: self.topology.memory_bytes(),
            custom: self.supplies.iter().map(|(name, supply)| (name.clone(), amount(supply))).collect(),
        }
    }
}
