//! This host, with ranks that Berth did not place.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use berth_host::identity;
use berth_topo::affinity::{Host, Rank};
use berth_topo::{CpuSet, GPU_MASK_VARIABLES, Topology, discover};
use berth_worker::observe::{self, Process};
use nix::unistd::Pid;

use crate::error::{Error, Result};

/// A rank that is yet to be looked at.
pub struct Subject {
    pub number: u32,
    pub label: Option<String>,
    pub processes: Vec<Pid>,
    /// The mask of the process that started it, where that can be seen. It stands for the CPUs that
    /// are ours, since the rank's own mask is only its share.
    pub starter_cpus: Option<CpuSet>,
}

/// Leaves out the subjects that have ended meanwhile.
pub fn host(subjects: Vec<Subject>) -> Result<Option<Host>> {
    // Discovery knows how the vendors' masks combine, and that a process without one sees every GPU.
    let mut by_gpu_masks: HashMap<_, Topology> = HashMap::new();
    let mut whole: Option<Host> = None;
    for Subject { number, label, processes, starter_cpus } in subjects {
        let program = observe::innermost_with(&processes, &GPU_MASK_VARIABLES);
        let variable =
            |name: &str| program.as_ref().and_then(|p: &Process| p.variable(name)).map(String::from);
        let mut topology = match by_gpu_masks.entry(GPU_MASK_VARIABLES.map(variable)) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let found =
                    discover::this_machine(&variable).map_err(|error| Error::System(error.to_string()))?;
                new.insert(found).clone()
            }
        };
        topology.allowed = starter_cpus.unwrap_or_else(|| topology.cpus());
        let gpus = topology.gpus.devices.iter().map(|gpu| gpu.token.clone()).collect();
        let rank = Rank { number, label, gpus, ..observe::rank(&processes, None) };
        if !rank.cpus.is_empty() {
            let part = Host { name: identity::host(), topology, ranks: vec![rank] };
            match &mut whole {
                Some(whole) => merge(whole, part),
                None => whole = Some(part),
            }
        }
    }
    Ok(whole)
}

/// Joins two views of one host, each with its own ranks and the GPUs that those see.
pub fn merge(whole: &mut Host, part: Host) {
    whole.topology.allowed.extend(part.topology.allowed.iter());
    for gpu in part.topology.gpus.devices {
        if !whole.topology.gpus.devices.contains(&gpu) {
            whole.topology.gpus.devices.push(gpu);
        }
    }
    whole.ranks.extend(part.ranks);
}
