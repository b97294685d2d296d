//! CPUs, caches and memory, from `/sys` and `/proc`.

use super::{Error, Root, cgroup, field, gpus};
use crate::gpu::Device;
use crate::topology::Parts;
use crate::{Cpu, CpuSet, NodeId, NumaNode, Topology};

const CPUS: &str = "/sys/devices/system/cpu";
const NODES: &str = "/sys/devices/system/node";

pub(super) fn read(root: &Root) -> Result<(Topology, Vec<Device>), Error> {
    let mut parts = Parts { cpus: online_cpus(root), nodes: nodes(root), ..Parts::default() };
    if parts.cpus.is_empty() {
        return Err(Error::NoCpus(root.0.to_owned()));
    }
    // Each core and cache is read once, not once for each of its CPUs: start-up time is mostly this.
    let (mut in_a_core, mut in_a_cache) = (CpuSet::default(), CpuSet::default());
    for cpu in parts.cpus.iter() {
        if in_a_core.contains(cpu) {
            continue;
        }
        let siblings = |name| root.mask(&format!("{CPUS}/cpu{cpu}/topology/{name}"));
        let mut core = siblings("core_cpus").or_else(|| siblings("thread_siblings")).unwrap_or_default();
        core.insert(cpu);
        in_a_core.extend(core.iter());
        // Some architectures give every package the id -1, and only say which CPUs share one.
        let package = root.parsed(&format!("{CPUS}/cpu{cpu}/topology/physical_package_id")).or_else(|| {
            let fellows = siblings("package_cpus").or_else(|| siblings("core_siblings"))?;
            let known = parts.packages.iter().find(|(_, cpus)| cpus.intersects(&fellows));
            Some(known.map_or(parts.packages.len() as u32, |(id, _)| *id))
        });
        parts.packages.entry(package.unwrap_or(0)).or_default().extend(core.iter());
        parts.cores.push(core);
        if !in_a_cache.contains(cpu)
            && let Some(cache) = last_level_cache(root, cpu)
        {
            in_a_cache.extend(cache.iter());
            parts.caches.push(cache.intersection(&parts.cpus));
        }
    }
    if parts.nodes.is_empty() {
        let memory_bytes = memory_bytes(root, "/proc/meminfo");
        parts.nodes.push(NumaNode { id: NodeId(0), cpus: parts.cpus.clone(), memory_bytes, allowed: true });
    }
    let mut topology = Topology::assemble(parts);
    restrict(root, &mut topology);
    Ok((topology, gpus::find(root)))
}

fn online_cpus(root: &Root) -> CpuSet {
    root.parsed(&format!("{CPUS}/online")).unwrap_or_else(|| {
        let online = |cpu: &u16| root.text(&format!("{CPUS}/cpu{cpu}/online")).is_none_or(|flag| flag != "0");
        root.numbered(CPUS, "cpu").into_iter().filter(online).map(Cpu).collect()
    })
}

fn last_level_cache(root: &Root, cpu: Cpu) -> Option<CpuSet> {
    let folder = format!("{CPUS}/cpu{cpu}/cache");
    let last = root.numbered(&folder, "index").pop()?;
    root.mask(&format!("{folder}/index{last}/shared_cpu_map"))
}

fn nodes(root: &Root) -> Vec<NumaNode> {
    let node = |id| NumaNode {
        id: NodeId(id),
        cpus: root.mask(&format!("{NODES}/node{id}/cpumap")).unwrap_or_default(),
        memory_bytes: memory_bytes(root, &format!("{NODES}/node{id}/meminfo")),
        allowed: true,
    };
    root.numbered(NODES, "node").into_iter().map(node).collect()
}

fn memory_bytes(root: &Root, meminfo: &str) -> u64 {
    let kibibytes = root.text(meminfo).and_then(|text| field(&text, "MemTotal:")?.parse::<u64>().ok());
    kibibytes.unwrap_or(0).saturating_mul(1024)
}

fn restrict(root: &Root, topology: &mut Topology) {
    let status = root.text("/proc/self/status").unwrap_or_default();
    let of_process = |key| field(&status, key).and_then(|list| list.parse::<CpuSet>().ok());
    let limits = cgroup::limits(root);
    for cpus in [of_process("Cpus_allowed_list:"), limits.cpus].into_iter().flatten() {
        topology.allowed = topology.allowed.intersection(&cpus);
    }
    // Lists of nodes have the syntax of lists of CPUs.
    for nodes in [of_process("Mems_allowed_list:"), limits.nodes].into_iter().flatten() {
        for node in &mut topology.nodes {
            node.allowed &= nodes.contains(Cpu(node.id.0));
        }
    }
    topology.memory_limit_bytes = limits.memory_bytes;
    topology.cpu_quota = limits.cpu_quota;
}
