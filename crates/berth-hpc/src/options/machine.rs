//! Which part of a machine a worker manages.

use std::path::PathBuf;

use berth_topo::{CpuSet, Machine, Prefer, Supply, discover};
use clap::Args;

use super::job::resource_name;
use crate::error::{Error, Result, refuse};

#[derive(Args, Default)]
#[command(next_help_heading = "Machine")]
pub struct MachineOptions {
    /// Manage only these CPUs, such as 0-15,32-47
    #[arg(long, value_name = "LIST")]
    use_cpus: Option<CpuSet>,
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
        let variables = |name: &str| std::env::var(name).ok();
        let mut topology = match &self.topology {
            Some(source) => {
                discover::described(source, &variables).map_err(|error| Error::Usage(error.to_string()))?
            }
            None => discover::this_machine(&variables).map_err(|error| Error::System(error.to_string()))?,
        };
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
        if topology.allowed.is_empty() {
            refuse!("there is no CPU that may be used");
        }
        Ok(Machine {
            topology,
            smt: self.smt,
            prefer: if self.prefer.as_deref() == Some("high") { Prefer::High } else { Prefer::Low },
            supplies: self.provide.iter().cloned().collect(),
            described: self.topology.is_some(),
        })
    }

    /// The flags that say the same again.
    pub fn flags(&self) -> Vec<String> {
        let Self { use_cpus, smt, provide, prefer, topology } = self;
        let supplies = provide.iter().map(|(name, supply)| match supply {
            Supply::Amount(amount) => ("provide", format!("{name}={amount}")),
            Supply::Items(items) => ("provide", format!("{name}=[{}]", items.join(","))),
        });
        let others = [
            use_cpus.as_ref().map(|cpus| ("use-cpus", cpus.to_string())),
            prefer.clone().map(|prefer| ("prefer", prefer)),
            topology.as_ref().map(|source| {
                ("topology", source.canonicalize().as_ref().unwrap_or(source).display().to_string())
            }),
        ];
        let flags =
            supplies.chain(others.into_iter().flatten()).map(|(flag, value)| format!("--{flag}={value}"));
        flags.chain(smt.then(|| "--smt".into())).collect()
    }
}
