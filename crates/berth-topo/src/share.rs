//! The part of a machine that a task holds, as a Berth inside that task learns it.
//!
//! Discovery alone would not tell: a task may be unbound, its memory is only counted, and its
//! machine may be only described. A share is always in the outermost ids.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};

use crate::{CpuSet, GpuToken, Gpus, Machine, Placement, Prefer, Supply, Vendor};

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Share {
    #[n(0)]
    cpus: CpuSet,
    #[n(1)]
    gpus: Vec<GpuToken>,
    #[n(2)]
    memory_bytes: Option<u64>,
    #[n(3)]
    supplies: BTreeMap<String, Supply>,
    /// Its node's rank in the outermost instance.
    #[n(4)]
    pub outer_rank: Option<u32>,
    #[n(5)]
    vendor: Option<Vendor>,
    #[n(6)]
    smt: bool,
    #[n(7)]
    prefer: Prefer,
    /// The `--topology` of a machine that is only described.
    #[n(8)]
    pub source: Option<String>,
}

impl Share {
    /// The variable that carries it.
    pub const VARIABLE: &str = "BERTH_SHARE";

    /// What all tasks of a machine have in common. It holds no hardware yet.
    pub fn template(machine: &Machine) -> Self {
        Self {
            memory_bytes: machine.topology.memory_limit_bytes,
            outer_rank: machine.outer_rank,
            vendor: machine.topology.gpus.vendor,
            smt: machine.smt,
            prefer: machine.prefer,
            source: machine.source.clone(),
            ..Self::default()
        }
    }

    /// A task that has asked for no memory may use as much as its worker, up to its own limit.
    pub fn of(&self, placement: &Placement, memory_limit_bytes: Option<u64>) -> Self {
        let supply = |(name, (amount, items)): (&String, &(_, Vec<String>))| {
            (
                name.clone(),
                if items.is_empty() { Supply::Amount(*amount) } else { Supply::Items(items.clone()) },
            )
        };
        let limits =
            [self.memory_bytes, memory_limit_bytes, Some(placement.memory_bytes).filter(|bytes| *bytes > 0)];
        Self {
            cpus: placement.cpus(),
            gpus: placement.gpus.clone(),
            memory_bytes: limits.into_iter().flatten().min(),
            supplies: placement.custom.iter().map(supply).collect(),
            ..self.clone()
        }
    }

    pub fn to_text(&self) -> String {
        hex::encode(minicbor::to_vec(self).unwrap_or_default())
    }

    pub fn from_text(text: &str) -> Option<Self> {
        minicbor::decode(&hex::decode(text).ok()?).ok()
    }

    /// What discovery should take for a variable that has this value. A script may narrow its GPU
    /// mask, but masks do not compose: one that is removed or names other GPUs would leave the share.
    pub fn variable(&self, name: &str, value: Option<String>) -> Option<String> {
        let is_ours = |token: &str| token.is_empty() || self.gpus.iter().any(|gpu| gpu.0 == token);
        match (Gpus { vendor: self.vendor, ..Gpus::default() }).mask(&self.gpus) {
            Some((own, mask)) if own == name => {
                value.filter(|value| value.split(',').all(is_ours)).or(Some(mask))
            }
            _ => value,
        }
    }

    /// Leaves of a machine only this share, to be handed out as its parent would.
    pub fn narrow(&self, machine: &mut Machine) {
        let topology = &mut machine.topology;
        topology.allowed = topology.allowed.intersection(&self.cpus);
        topology.gpus.devices.retain(|gpu| self.gpus.contains(&gpu.token));
        topology.memory_limit_bytes = topology.memory_limit_bytes.into_iter().chain(self.memory_bytes).min();
        (machine.smt, machine.prefer, machine.outer_rank) = (self.smt, self.prefer, self.outer_rank);
        machine.supplies = self.supplies.clone();
    }
}
