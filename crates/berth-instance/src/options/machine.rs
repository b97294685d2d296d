//! Which part of a machine a worker manages.

use std::path::{Path, PathBuf};

use berth_topo::{CpuSet, Machine, Prefer, Size, Supply, discover};
use clap::Args;
use clap::builder::{PathBufValueParser, TypedValueParser};

use super::resource_set::ResourceSetFile;
use crate::error::{Error, Result, refuse};
use berth_spec::options::resource_name;

#[derive(Args, Default)]
#[command(next_help_heading = "Machine")]
pub struct MachineOptions {
    /// Manage only these CPUs, such as 0-15,32-47
    #[arg(long, value_name = "LIST")]
    use_cpus: Option<CpuSet>,
    /// Manage at most this much memory, such as 64G
    #[arg(long, value_name = "SIZE")]
    use_mem: Option<Size>,
    /// Count each hardware thread as a core
    #[arg(long)]
    smt: bool,
    /// Offer a custom resource: an amount (licence=4) or named items (port=[8001,8002])
    #[arg(long, value_name = "NAME=N", value_parser = supply)]
    provide: Vec<(String, Supply)>,
    /// Which ids to hand out first among equally good ones [default: low]
    #[arg(long, value_parser = ["low", "high"], value_name = "low|high", hide_possible_values = true)]
    prefer: Option<String>,
    /// Describe another machine: hwloc XML, a folder with sys and proc, or "pack:2 numa:2 core:8 pu:2".
    /// Tasks run unbound
    #[arg(long, value_name = "SOURCE")]
    topology: Option<PathBuf>,
    /// Manage only what this file names: a resource set in Flux's format R, version 1
    #[arg(long, value_name = "R.json", value_parser = PathBufValueParser::new().try_map(ResourceSetFile::read))]
    resource_set: Option<ResourceSetFile>,
}

fn supply(text: &str) -> std::result::Result<(String, Supply), String> {
    let (name, value) = text.split_once('=').ok_or("expected NAME=N or NAME=[a,b]")?;
    let Some(list) = value.strip_prefix('[').and_then(|value| value.strip_suffix(']')) else {
        return Ok((resource_name(name)?, Supply::Amount(value.parse()?)));
    };
    let items: Vec<String> = list.split(',').map(|item| item.trim().to_owned()).collect();
    let distinct: std::collections::BTreeSet<&String> =
        items.iter().filter(|item| !item.is_empty()).collect();
    if distinct.len() < items.len() {
        return Err("an item is empty or is listed twice".into());
    }
    Ok((resource_name(name)?, Supply::Items(items)))
}

impl MachineOptions {
    pub fn machine(&self) -> Result<Machine> {
        self.within(self.resource_set.as_ref())
    }

    /// For a process that only starts workers elsewhere, and whose host need not be in the resource set.
    pub fn like_other_nodes(&self) -> Result<Machine> {
        self.within(self.resource_set.as_ref().filter(|_| !self.leaves_out_this_host()))
    }

    /// Whether the user has said what to use, so that it need not be what was granted.
    pub fn is_narrowed(&self) -> bool {
        self.use_cpus.is_some() || self.topology.is_some() || self.resource_set.is_some()
    }

    pub fn counts_threads(&self) -> bool {
        self.smt
    }

    /// On how many of these hosts a worker would start.
    pub fn count_used(&self, hosts: &[String]) -> usize {
        hosts
            .iter()
            .filter(|host| {
                self.topology.is_some() || self.resource_set.as_ref().is_none_or(|set| set.has(host))
            })
            .count()
    }

    pub fn leaves_out_this_host(&self) -> bool {
        self.topology.is_none()
            && self.resource_set.as_ref().is_some_and(|set| !set.has(&berth_host::identity::host()))
    }

    fn within(&self, set: Option<&ResourceSetFile>) -> Result<Machine> {
        let mut machine = self.whole_or_share()?;
        set.iter().try_for_each(|set| set.narrow(&mut machine))?;
        let topology = &mut machine.topology;
        if let Some(wanted) = &self.use_cpus {
            if !wanted.is_subset(&topology.allowed) {
                refuse!(
                    "--use-cpus names CPUs {}, but only {} may be used here",
                    wanted.difference(&topology.allowed),
                    topology.allowed
                );
            }
            topology.allowed = wanted.clone();
        }
        if let Some(Size(bytes)) = self.use_mem {
            topology.memory_limit_bytes = Some(bytes.min(topology.memory_bytes()));
        }
        if topology.allowed.is_empty() {
            refuse!("there is no CPU that may be used");
        }
        machine.smt |= self.smt;
        machine.prefer = self
            .prefer
            .as_deref()
            .map_or(machine.prefer, |prefer| if prefer == "high" { Prefer::High } else { Prefer::Low });
        machine.supplies.extend(self.provide.iter().cloned());
        Ok(machine)
    }

    /// When the resource set expires.
    pub fn end_ms(&self) -> Option<u64> {
        self.resource_set.as_ref()?.end_ms()
    }

    /// So that it means the same in any folder.
    fn source(&self) -> Option<String> {
        self.topology
            .as_ref()
            .map(|source| source.canonicalize().as_ref().unwrap_or(source).display().to_string())
    }

    /// Inside a task we have only its share, unless another machine than the task's is described.
    fn whole_or_share(&self) -> Result<Machine> {
        let share = berth_worker::nest::own_share().map_err(Error::Refused)?;
        let share = share.filter(|share| self.topology.is_none() || share.source == self.source());
        let source = self.source().or_else(|| share.as_ref()?.source.clone());
        let variables = |name: &str| {
            let value = std::env::var(name).ok();
            share.as_ref().map_or(value.clone(), |share| share.variable(name, value))
        };
        let topology = match self.topology.as_deref().or(source.as_deref().map(Path::new)) {
            Some(source) => {
                discover::described(source, &variables).map_err(|error| Error::Refused(error.to_string()))?
            }
            None => {
                berth_worker::wake_nvidia_driver();
                discover::this_machine(&variables).map_err(|error| Error::Machine(error.to_string()))?
            }
        };
        let mut machine = Machine { described: source.is_some(), source, ..Machine::new(topology) };
        share.iter().for_each(|share| share.narrow(&mut machine));
        Ok(machine)
    }

    /// The flags that say the same again.
    pub fn flags(&self) -> Vec<String> {
        let Self { use_cpus, use_mem, smt, provide, prefer, topology: _, resource_set } = self;
        let supplies = provide.iter().map(|(name, supply)| match supply {
            Supply::Amount(amount) => ("provide", format!("{name}={amount}")),
            Supply::Items(items) => ("provide", format!("{name}=[{}]", items.join(","))),
        });
        let others = [
            use_cpus.as_ref().map(|cpus| ("use-cpus", cpus.to_string())),
            use_mem.map(|Size(bytes)| ("use-mem", format!("{bytes}B"))),
            prefer.clone().map(|prefer| ("prefer", prefer)),
            self.source().map(|source| ("topology", source)),
            resource_set.as_ref().map(|set| ("resource-set", set.path.display().to_string())),
        ];
        let flags =
            supplies.chain(others.into_iter().flatten()).map(|(flag, value)| format!("--{flag}={value}"));
        flags.chain(smt.then(|| "--smt".into())).collect()
    }
}
