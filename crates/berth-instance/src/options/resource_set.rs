//! `--resource-set`: limiting an instance to what a Flux resource set names.

use std::fs::File;
use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;

use berth_batch::resource_set::{Node, ResourceSet};
use berth_topo::{CpuSet, GpuToken, Machine};
use berth_worker::surroundings::unix_ms;
use encoding_rs_io::DecodeReaderBytes;

use crate::error::{Result, refuse};
use berth_spec::words;

/// Far above a set that gives every node of the largest machine an entry of its own.
const MOST_BYTES: u64 = 64 << 20;

#[derive(Clone)]
pub struct ResourceSetFile {
    pub path: PathBuf,
    set: Arc<ResourceSet>,
}

impl ResourceSetFile {
    pub fn read(path: PathBuf) -> std::result::Result<Self, String> {
        let text = File::open(&path)
            .and_then(|file| io::read_to_string(DecodeReaderBytes::new(file.take(MOST_BYTES))));
        let text = text.map_err(|error| format!("cannot read it: {error}"))?;
        let set = Arc::new(ResourceSet::parse(text.trim_start_matches('\u{feff}'))?);
        Ok(Self { path: std::path::absolute(&path).unwrap_or(path), set })
    }

    pub fn end_ms(&self) -> Option<u64> {
        self.set.expiration().map(unix_ms)
    }

    /// A host may go by its name with or without its domain.
    fn nodes_of<'a>(&'a self, host: &'a str) -> impl Iterator<Item = &'a Node> {
        self.set.nodes().iter().filter(move |node| node.host.split('.').next() == host.split('.').next())
    }

    pub fn has(&self, host: &str) -> bool {
        self.nodes_of(host).next().is_some()
    }

    /// A machine that is only described stands in for the set's first node, unless it has our name.
    pub fn narrow(&self, machine: &mut Machine) -> Result<()> {
        let (host, file) = (berth_host::identity::host(), self.path.display());
        let first = self.set.nodes().first().map_or("", |node| &node.host);
        let nodes: Vec<&Node> =
            self.nodes_of(if machine.described && !self.has(&host) { first } else { &host }).collect();
        let Some(own) = nodes.first() else {
            refuse!("this host, {host}, is not in {file}, whose first is {}", words::safe(first))
        };
        machine.outer_rank = Some(own.rank);
        let (topology, mut cpus) = (&mut machine.topology, CpuSet::default());
        for index in nodes.iter().flat_map(|node| node.cores.iter()) {
            match topology.cores.get(index as usize) {
                Some(core) if core.cpus.intersects(&topology.allowed) => cpus.extend(core.cpus.iter()),
                Some(core) => refuse!(
                    "{file} names core {index} (CPUs {}), but only CPUs {} may be used here",
                    core.cpus,
                    topology.allowed
                ),
                None => refuse!(
                    "{file} names core {index}, but this machine has {}",
                    words::count(topology.cores.len() as u64, "core")
                ),
            }
        }
        topology.allowed = topology.allowed.intersection(&cpus);

        let tokens: Vec<GpuToken> = topology.gpus.devices.iter().map(|gpu| gpu.token.clone()).collect();
        let mut named = Vec::new();
        for id in nodes.iter().flat_map(|node| node.gpus.iter()) {
            match tokens.iter().find(|token| token.number(&tokens) == Some(id)) {
                Some(token) => named.push(token),
                None => {
                    refuse!("{file} names GPU {id}, which may not be used here; `berth topo` shows which may")
                }
            }
        }
        topology.gpus.devices.retain(|gpu| named.contains(&&gpu.token));
        Ok(())
    }
}
