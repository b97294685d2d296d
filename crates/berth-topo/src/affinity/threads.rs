//! A rank's threads, in few words.

use std::collections::{BTreeSet, HashMap};

use super::{Rank, Thread, text};
use crate::CpuSet;

/// Enough to recognise a program and its runtime's helpers.
const MOST_NAMES: usize = 3;

/// As in `5 threads: 1 each on CPUs 0 | 1 | 2 (app); 2 on CPUs 0-3 (app, progress)`.
pub(super) fn masks(rank: &Rank) -> Option<String> {
    let all: Vec<&Thread> = rank.threads.iter().collect();
    let total = format!("{} thread{}", all.len(), text::plural(all.len()));
    let mut by_mask: HashMap<&CpuSet, Vec<&Thread>> = HashMap::new();
    all.iter().for_each(|thread| by_mask.entry(&thread.cpus).or_default().push(thread));
    if by_mask.len() <= 1 {
        // Without the CPUs, which the legend has, all such ranks share a line.
        return (!all.is_empty()).then(|| format!("{total} with the rank's whole mask ({})", names(&all)));
    }
    let mut groups: Vec<(&CpuSet, Vec<&Thread>)> = by_mask.into_iter().collect();
    groups.sort_by_key(|(mask, _)| (mask.len(), mask.first(), mask.words()));
    let alike = groups.chunk_by(|(a, on_a), (b, on_b)| {
        a.len() == b.len() && on_a.len() == on_b.len() && names(on_a) == names(on_b)
    });
    let parts = alike.map(|groups| {
        let (mask, threads) = &groups[0];
        let masks: Vec<String> = groups.iter().map(|(mask, _)| mask.to_string()).collect();
        let place = match masks.len() {
            1 => format!("on {}", text::cpus(mask)),
            _ => format!("each on CPUs {}", masks.join(" | ")),
        };
        format!("{} {place} ({})", threads.len(), names(threads))
    });
    Some(format!("{total}: {}", parts.collect::<Vec<_>>().join("; ")))
}

pub(super) fn names(threads: &[&Thread]) -> String {
    let names: BTreeSet<&str> = threads.iter().map(|thread| thread.name.as_str()).collect();
    text::cut_off(names.into_iter().map(String::from).collect(), MOST_NAMES, ", ")
}
