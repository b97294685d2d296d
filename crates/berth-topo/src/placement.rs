//! The exact place of one attempt.

use std::collections::BTreeMap;

use minicbor::{Decode, Encode};

use crate::{Amount, CpuSet, GpuToken, NodeId};

/// The one record from which the binding, the environment and every display are made.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Placement {
    /// The CPUs of each core, in hardware order.
    #[n(0)]
    pub cores: Vec<CpuSet>,
    #[n(1)]
    pub gpus: Vec<GpuToken>,
    /// The NUMA nodes of the cores.
    #[n(2)]
    pub nodes: Vec<NodeId>,
    #[n(3)]
    pub memory_policy: MemoryPolicy,
    /// Custom resources: their amounts, and the items of those that have names.
    #[n(4)]
    pub custom: BTreeMap<String, (Amount, Vec<String>)>,
    /// What is set aside for it.
    #[n(5)]
    #[cbor(default)]
    pub memory_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub enum MemoryPolicy {
    /// Whatever we inherited: as a rule, the node of the CPU that first touches a page.
    #[default]
    #[n(0)]
    Inherit,
    /// This node while it has room.
    #[n(1)]
    Prefer(#[n(0)] NodeId),
    /// These nodes and no others.
    #[n(2)]
    Bind(#[n(0)] Vec<NodeId>),
}

impl Placement {
    /// Each rank's first GPU, then each one's second. So device number `LOCAL_RANK` is that rank's own.
    pub fn gpus_in_rank_order(ranks: &[Self]) -> Vec<GpuToken> {
        let most = ranks.iter().map(|rank| rank.gpus.len()).max().unwrap_or(0);
        (0..most)
            .flat_map(|position| ranks.iter().filter_map(move |rank| rank.gpus.get(position).cloned()))
            .collect()
    }

    /// All that some ranks hold together on one node. What they share is in it once.
    pub fn union(ranks: &[Self]) -> Self {
        fn add_new<T: Clone + PartialEq>(all: &mut Vec<T>, items: &[T]) {
            for item in items {
                if !all.contains(item) {
                    all.push(item.clone());
                }
            }
        }
        let mut all = Self::default();
        for rank in ranks {
            add_new(&mut all.cores, &rank.cores);
            add_new(&mut all.gpus, &rank.gpus);
            add_new(&mut all.nodes, &rank.nodes);
            all.memory_bytes += rank.memory_bytes;
            for (name, (amount, items)) in &rank.custom {
                let (sum, all_items) = all.custom.entry(name.clone()).or_default();
                sum.0 += amount.0;
                add_new(all_items, items);
            }
        }
        all
    }

    pub fn cpus(&self) -> CpuSet {
        self.cores.iter().flat_map(CpuSet::iter).collect()
    }
}
