//! Hosts that would be drawn alike are one entry.

use std::collections::HashMap;

use super::entry::Entry;
use super::{Host, Rank, map};
use crate::{CpuSet, GpuToken};

/// What matters of a GPU. A UUID differs on every host, so its place stands for it.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum GpuIdentity<'a> {
    Token(&'a GpuToken),
    Place { position: usize, near_cpus: &'a CpuSet },
}

impl<'a> GpuIdentity<'a> {
    pub fn of(token: &'a GpuToken, host: &'a Host) -> Self {
        let is_index = token.0.starts_with(|c: char| c.is_ascii_digit());
        match host.topology.gpus.devices.iter().enumerate().find(|(_, gpu)| gpu.token == *token) {
            Some((position, gpu)) if !is_index => Self::Place { position, near_cpus: &gpu.near_cpus },
            _ => Self::Token(token),
        }
    }
}

/// What is left of a label such as `pid 4711 (lmp)` on other hosts too.
pub(super) fn label_without_pid(rank: &Rank) -> &str {
    let label = rank.label.as_deref().unwrap_or_default();
    let after_pid =
        label.strip_prefix("pid ").map(|rest| rest.trim_start_matches(|c: char| c.is_ascii_digit()));
    after_pid.unwrap_or(label).trim_start()
}

/// All that the map and the legend show of a host.
#[derive(PartialEq, Eq, Hash)]
struct Likeness<'a> {
    empty_map: String,
    cores: Vec<&'a CpuSet>,
    ranks: Vec<(&'a CpuSet, Vec<GpuIdentity<'a>>, &'a str)>,
}

impl<'a> Likeness<'a> {
    fn of(host: &'a Host) -> Self {
        let rank = |rank: &'a Rank| {
            let gpus = rank.gpus.iter().map(|token| GpuIdentity::of(token, host)).collect();
            (&rank.cpus, gpus, label_without_pid(rank))
        };
        Self {
            empty_map: map::draw(&host.topology, &[]),
            cores: host.topology.cores.iter().map(|core| &core.cpus).collect(),
            ranks: host.ranks.iter().map(rank).collect(),
        }
    }
}

/// In the order of their first hosts.
pub(super) fn entries(hosts: &[Host]) -> Vec<Entry<'_>> {
    let mut alike: HashMap<Likeness, Vec<(usize, &Host)>> = HashMap::new();
    for (index, host) in hosts.iter().enumerate() {
        alike.entry(Likeness::of(host)).or_default().push((index, host));
    }
    let mut entries: Vec<Entry> = alike.into_values().map(|hosts| Entry { hosts }).collect();
    entries.sort_by_key(|entry| entry.hosts[0].0);
    entries
}
