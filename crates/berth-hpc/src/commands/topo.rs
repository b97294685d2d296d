//! `berth topo`

use std::collections::BTreeSet;

use berth_topo::{Core, CpuSet, Gpu, Machine, Size, Topology};
use clap::Args;
use serde_json::{Value, json};

use crate::error::{Result, SUCCESS};
use crate::global::Global;
use crate::options::MachineOptions;
use crate::show::{self, Table};
use berth_client::json::cpu_numbers;

/// A wider map has its like caches folded, so that a row fits a terminal.
const MAP_COLUMNS: usize = 24;

#[derive(Args)]
pub struct Topo {
    #[command(flatten)]
    machine: MachineOptions,
}

impl Topo {
    pub fn execute(self, global: &Global) -> Result<u8> {
        let machine = self.machine.machine()?;
        if global.json {
            show::print(to_json(&machine.topology))?
        } else {
            draw(&machine)?
        }
        Ok(SUCCESS)
    }
}

fn to_json(topology: &Topology) -> Value {
    let of_core = |(index, core): (usize, &Core)| {
        core.cpus.iter().map(|cpu| (cpu, index, core.clone())).collect::<Vec<_>>()
    };
    let mut cpus: Vec<_> = topology.cores.iter().enumerate().flat_map(of_core).collect();
    cpus.sort_by_key(|(cpu, ..)| *cpu);
    let cpus = cpus.iter().map(|(cpu, index, core)| {
        json!({"id": cpu.0, "core": index, "package": core.package, "numa": core.node.0, "cache": core.cache, "allowed": topology.allowed.contains(*cpu)})
    });
    let vendor = topology.gpus.vendor.map(|vendor| vendor.name());
    let gpus =
        topology.gpus.devices.iter().map(
            |gpu| json!({"id": gpu.token.0, "vendor": vendor, "near_cpus": cpu_numbers(&gpu.near_cpus)}),
        );
    let nodes = topology.nodes.iter().map(|node| json!({"id": node.id.0, "cpus": cpu_numbers(&node.cpus), "memory_bytes": node.memory_bytes, "allowed": node.allowed}));
    json!({
        "cpus": Value::from_iter(cpus),
        "gpus": Value::from_iter(gpus),
        "numa_nodes": Value::from_iter(nodes),
        "memory_bytes": topology.memory_bytes(),
    })
}

fn draw(machine: &Machine) -> Result<()> {
    let topology = &machine.topology;
    let (all, capacity) = (topology.cpus(), machine.capacity());
    let packages: BTreeSet<u32> = topology.cores.iter().map(|core| core.package).collect();
    let sizes = [
        (packages.len(), "package"),
        (topology.nodes.len(), "NUMA node"),
        (topology.cores.len(), "core"),
        (all.len(), "CPU"),
    ];
    show::print(sizes.map(|(count, noun)| show::count(count as u64, noun)).join(", ") + "\n")?;

    let is_local = |gpu: &&Gpu| !gpu.near_cpus.is_empty() && gpu.near_cpus != all;
    let tokens = |gpus: &mut dyn Iterator<Item = &Gpu>| {
        gpus.map(|gpu| show::safe(&gpu.token.0)).collect::<Vec<_>>().join(",")
    };
    let mut cores: Vec<&Core> = topology.cores.iter().collect();
    cores.sort_by_key(|core| (core.package, core.node));
    let rows = cores.chunk_by(|a, b| (a.package, a.node) == (b.package, b.node)).map(|cores| {
        let cpus: CpuSet = cores.iter().flat_map(|core| core.cpus.iter()).collect();
        let memory =
            topology.nodes.iter().find(|node| node.id == cores[0].node).map_or(0, |node| node.memory_bytes);
        let near = tokens(
            &mut topology.gpus.devices.iter().filter(is_local).filter(|gpu| gpu.near_cpus.intersects(&cpus)),
        );
        vec![
            cores[0].package.to_string(),
            cores[0].node.to_string(),
            Size(memory).to_string(),
            map(cores, &topology.allowed),
            strided(&cpus),
            near,
        ]
    });
    let without_cpus = topology.nodes.iter().filter(|node| node.cpus.is_empty());
    let without_cpus = without_cpus.map(|node| {
        ["", &node.id.to_string(), &Size(node.memory_bytes).to_string(), "", "", ""]
            .map(String::from)
            .to_vec()
    });
    Table::new(&["PACKAGE", "NUMA", "MEMORY", "CORES", "CPUS", "GPUS"])
        .print(rows.chain(without_cpus).collect())?;
    show::print("\n# a core that may be used   . one that may not   [ ] a last-level cache")?;

    let mut usable = vec![
        format!("{} (CPUs {})", show::count(capacity.cores.whole(), "core"), strided(&topology.allowed)),
        format!("{} of memory", Size(capacity.memory_bytes)),
        match (topology.gpus.vendor, &topology.gpus.devices[..]) {
            (Some(vendor), gpus @ [_, ..]) => format!(
                "{} ({} {})",
                show::count(gpus.len() as u64, "GPU"),
                vendor.name(),
                tokens(&mut gpus.iter())
            ),
            _ => "no GPU".into(),
        },
    ];
    usable.extend(capacity.custom.iter().map(|(name, amount)| format!("{amount} of `{name}`")));
    show::print(format_args!("Usable: {}", usable.join(", ")))?;
    if let Some(vendor) = topology.gpus.vendor.filter(|_| topology.gpus.inherited) {
        show::print(format_args!(
            "The GPUs are those of the inherited mask, such as {}.",
            vendor.mask_variable()
        ))?;
    }
    match topology.cpu_quota.filter(|_| capacity.cores.whole() < machine.cores().len() as u64) {
        Some(quota) => show::print(format_args!("The cgroup allows the time of {quota} CPUs.")),
        None => Ok(()),
    }
}

fn map(cores: &[&Core], allowed: &CpuSet) -> String {
    let cache = |cores: &[&Core]| {
        let marks: String =
            cores.iter().map(|core| if core.cpus.intersects(allowed) { '#' } else { '.' }).collect();
        let runs =
            marks.as_bytes().chunk_by(|a, b| a == b).map(|run| format!("{}{}", run.len(), run[0] as char));
        format!("[{}]", if marks.len() > MAP_COLUMNS { runs.collect::<Vec<_>>().join(" ") } else { marks })
    };
    let caches: Vec<String> = cores.chunk_by(|a, b| a.cache == b.cache).map(cache).collect();
    if caches.concat().len() <= MAP_COLUMNS {
        return caches.concat();
    }
    let folded = caches
        .chunk_by(|a, b| a == b)
        .map(|run| if run.len() > 1 { format!("{}x{}", run.len(), run[0]) } else { run[0].clone() });
    folded.collect::<Vec<_>>().join(" ")
}

/// Where packages take turns with their numbers, `0-94:2` says what would take 48 numbers.
fn strided(cpus: &CpuSet) -> String {
    let ids = cpu_numbers(cpus);
    match ids[..] {
        [first, second, _, _, .., last]
            if second - first > 1 && ids.windows(2).all(|pair| pair[1] - pair[0] == second - first) =>
        {
            format!("{first}-{last}:{}", second - first)
        }
        _ => cpus.to_string(),
    }
}
