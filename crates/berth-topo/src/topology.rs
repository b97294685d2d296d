//! The hardware of one machine, and the part of it that may be used.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;

use minicbor::{Decode, Encode};

use crate::{Amount, Cpu, CpuSet, Gpus};

/// A NUMA node, by the number that the kernel gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Encode, Decode)]
#[cbor(transparent)]
pub struct NodeId(#[n(0)] pub u16);

impl fmt::Display for NodeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Core {
    #[n(0)]
    pub cpus: CpuSet,
    #[n(1)]
    pub package: u32,
    #[n(2)]
    pub node: NodeId,
    /// Cores with the same number share a last-level cache.
    #[n(3)]
    pub cache: u32,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct NumaNode {
    #[n(0)]
    pub id: NodeId,
    /// Empty for the memory of a GPU, and for high-bandwidth or expander memory.
    #[n(1)]
    pub cpus: CpuSet,
    #[n(2)]
    pub memory_bytes: u64,
    /// Whether the cgroup lets us take memory from it.
    #[n(3)]
    pub allowed: bool,
}

#[derive(Clone, Debug, PartialEq, Encode, Decode)]
pub struct Topology {
    /// In hardware order. A core's position is its logical index.
    #[n(0)]
    pub cores: Vec<Core>,
    #[n(1)]
    pub nodes: Vec<NumaNode>,
    #[n(2)]
    pub allowed: CpuSet,
    #[n(3)]
    pub gpus: Gpus,
    /// The cgroup's limit.
    #[n(4)]
    pub memory_limit_bytes: Option<u64>,
    /// The cgroup's limit on CPU time, in CPUs, as containers have it.
    #[n(5)]
    pub cpu_quota: Option<Amount>,
}

/// What a reader found, before it is put in order.
#[derive(Default)]
pub(crate) struct Parts {
    pub cpus: CpuSet,
    /// A CPU that is in none of these is a core by itself.
    pub cores: Vec<CpuSet>,
    pub packages: BTreeMap<u32, CpuSet>,
    /// Of any level; the widest that holds a core is its last.
    pub caches: Vec<CpuSet>,
    pub nodes: Vec<NumaNode>,
}

impl Topology {
    pub(crate) fn assemble(mut parts: Parts) -> Self {
        let all = &parts.cpus;
        if parts.nodes.is_empty() {
            parts.nodes.push(NumaNode { id: NodeId(0), cpus: all.clone(), memory_bytes: 0, allowed: true });
        }
        parts.nodes.sort_by_key(|node| node.id);
        // A CPU belongs to one node. hwloc gives the same CPUs to every kind of memory near them.
        let mut claimed = CpuSet::default();
        let mut narrowest_first: Vec<&mut NumaNode> = parts.nodes.iter_mut().collect();
        narrowest_first.sort_by_key(|node| node.cpus.len());
        for node in narrowest_first {
            node.cpus = node.cpus.intersection(all).difference(&claimed);
            claimed.extend(node.cpus.iter());
        }
        parts.caches.sort_by_cached_key(|cache| Reverse(cache.len()));

        let mut seen = CpuSet::default();
        let mut cores = Vec::new();
        let alone = all.iter().map(|cpu| CpuSet::from_iter([cpu]));
        for cpus in parts.cores.iter().map(|core| core.intersection(all)).chain(alone) {
            let cpus = cpus.difference(&seen);
            let Some(cpu) = cpus.first() else { continue };
            seen.extend(cpus.iter());
            let (package, package_cpus) =
                parts.packages.iter().find(|(_, cpus)| cpus.contains(cpu)).unwrap_or((&0, all));
            let node = parts.nodes.iter().find(|node| node.cpus.contains(cpu)).unwrap_or(&parts.nodes[0]);
            let cache = parts.caches.iter().find(|cache| cache.contains(cpu));
            let cache = cache.unwrap_or(if parts.caches.is_empty() { package_cpus } else { &cpus });
            let position = tree_position([package_cpus, &node.cpus, cache, &cpus]);
            let core = Core {
                package: *package,
                node: node.id,
                cache: cache.first().map_or(0, |first| first.0.into()),
                cpus,
            };
            cores.push((position, core));
        }
        cores.sort_by_key(|(position, _)| *position);
        Self {
            cores: cores.into_iter().map(|(_, core)| core).collect(),
            nodes: parts.nodes,
            allowed: parts.cpus,
            gpus: Gpus::default(),
            memory_limit_bytes: None,
            cpu_quota: None,
        }
    }

    pub fn cpus(&self) -> CpuSet {
        self.cores.iter().flat_map(|core| core.cpus.iter()).collect()
    }

    /// The nodes that tasks' memory is counted on. Those without CPUs mostly belong to GPUs, so
    /// they count only on a machine that has no other memory.
    pub fn memory_nodes(&self) -> Vec<&NumaNode> {
        let usable = self.nodes.iter().filter(|node| node.allowed && node.memory_bytes > 0);
        let (without_cpus, with_cpus): (Vec<_>, Vec<_>) = usable.partition(|node| node.cpus.is_empty());
        if with_cpus.is_empty() { without_cpus } else { with_cpus }
    }

    /// The memory that tasks may use.
    pub fn memory_bytes(&self) -> u64 {
        let installed =
            self.memory_nodes().iter().fold(0u64, |sum, node| sum.saturating_add(node.memory_bytes));
        installed.min(self.memory_limit_bytes.unwrap_or(u64::MAX))
    }
}

/// A core's place in a depth-first walk, as hwloc orders it: by the first CPU of everything that
/// holds it, widest first. Which is wider differs: a NUMA node may be part of a package or span two.
fn tree_position(mut holders: [&CpuSet; 4]) -> [Option<Cpu>; 4] {
    holders.sort_by_key(|holder| Reverse(holder.len()));
    holders.map(CpuSet::first)
}
