//! The picture of a host: one character for each CPU, in hardware order.

use std::collections::HashMap;
use std::ops::Range;

use super::entry::Entry;
use super::{Rank, text};
use crate::{Core, CpuSet, NodeId, Topology};

const LETTERS: &str = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";

/// Before wrapping.
pub(super) fn lines(entry: &Entry) -> Vec<String> {
    let (host, prefix) = (entry.first(), entry.prefix());
    if host.ranks.is_empty() {
        return vec![prefix + &draw(&host.topology, &[])];
    }
    let line = |row: Range<usize>| {
        format!(
            "{:width$}{} Lrank{} {}",
            if row.start == 0 { prefix.as_str() } else { "" },
            draw(&host.topology, &host.ranks[row.clone()]),
            text::plural(row.len()),
            text::runs(row, "-").concat(),
            width = prefix.len()
        )
    };
    rows(&host.ranks).into_iter().map(line).collect()
}

/// Each rank's letter.
pub(super) fn letters(ranks: &[Rank]) -> impl Iterator<Item = char> {
    rows(ranks).into_iter().flat_map(|row| LETTERS.chars().take(row.len()))
}

/// The local ranks of each line. No rank goes back to an earlier line, so letters follow rank order.
fn rows(ranks: &[Rank]) -> Vec<Range<usize>> {
    let mut rows: Vec<Range<usize>> = Vec::new();
    let mut taken = CpuSet::default();
    for (local, rank) in ranks.iter().enumerate() {
        match rows.last_mut() {
            Some(row) if row.len() < LETTERS.len() && !taken.intersects(&rank.cpus) => row.end += 1,
            _ => {
                rows.push(local..local + 1);
                taken = CpuSet::default();
            }
        }
        taken.extend(rank.cpus.iter());
    }
    rows
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Holder {
    Package(u32),
    Node(NodeId),
}

impl Holder {
    fn both_of(core: &Core) -> [Self; 2] {
        [Self::Package(core.package), Self::Node(core.node)]
    }

    fn opening(&self) -> char {
        if matches!(self, Self::Package(_)) { '[' } else { '<' }
    }

    fn closing(&self) -> char {
        if matches!(self, Self::Package(_)) { ']' } else { '>' }
    }
}

/// One line's picture, for ranks that do not overlap.
pub(super) fn draw(topology: &Topology, ranks: &[Rank]) -> String {
    let mut cores_in: HashMap<Holder, usize> = HashMap::new();
    topology
        .cores
        .iter()
        .flat_map(Holder::both_of)
        .for_each(|holder| *cores_in.entry(holder).or_default() += 1);
    let mark = |cpu| {
        let letter = ranks.iter().zip(LETTERS.chars()).find(|(rank, _)| rank.cpus.contains(cpu));
        letter.map_or(if topology.allowed.contains(cpu) { '.' } else { '~' }, |(_, letter)| letter)
    };
    let mut picture = String::new();
    let mut open: Vec<Holder> = Vec::new();
    for core in &topology.cores {
        // A NUMA node may be part of a package or span several.
        let [package, node] = Holder::both_of(core);
        let holders = if cores_in[&node] > cores_in[&package] { [node, package] } else { [package, node] };
        let shared = open.iter().zip(&holders).take_while(|(a, b)| a == b).count();
        if shared == holders.len() {
            picture.push('/');
        }
        picture.extend(open[shared..].iter().rev().map(Holder::closing));
        picture.extend(holders[shared..].iter().map(Holder::opening));
        picture.extend(core.cpus.iter().map(mark));
        open = holders.to_vec();
    }
    picture.extend(open.iter().rev().map(Holder::closing));
    picture
}
