//! What a rank has now, against what it was given.

use std::collections::BTreeMap;

use super::{Rank, Thread, text, threads};
use crate::{CpuSet, Topology};

/// Every difference from the rank's plan, in words that are safe to print. None without a plan.
///
/// Threads may divide the planned CPUs among themselves, and may leave a core's other CPUs idle, as
/// OpenMP's do. A narrower mask counts only where it costs a whole core.
pub fn differences(rank: &Rank, topology: &Topology) -> Vec<String> {
    let Some(plan) = &rank.plan else { return Vec::new() };
    if rank.cpus.is_empty() {
        return vec!["none of its processes was found".into()];
    }
    let other_gpus = (rank.gpus != plan.gpus).then(|| {
        format!("its mask names {}, but it was given {}", text::gpus(&rank.gpus), text::gpus(&plan.gpus))
    });
    let narrower = idle(rank, &plan.cpus, topology).or_else(|| crowded(rank, &plan.cpus, topology));
    [strayed(rank, &plan.cpus), narrower, other_gpus]
        .iter()
        .flatten()
        .map(|words| text::escaped(words))
        .collect()
}

fn strayed(rank: &Rank, planned: &CpuSet) -> Option<String> {
    let outside = Some(rank.cpus.difference(planned)).filter(|outside| !outside.is_empty())?;
    let strays: Vec<&Thread> = rank.threads.iter().filter(|thread| !thread.cpus.is_subset(planned)).collect();
    let who = match strays.len() {
        count if count == 0 || count == rank.threads.len() => "it".into(),
        count => format!("{count} of its {} threads ({})", rank.threads.len(), threads::names(&strays)),
    };
    Some(format!("{who} may run on {}, outside the planned {}", text::cpus(&outside), text::cpus(planned)))
}

fn idle(rank: &Rank, planned: &CpuSet, topology: &Topology) -> Option<String> {
    let idle = cores_left_out(planned, &rank.cpus, topology)?;
    Some(format!("no thread may run on {} of the planned {}", text::cpus(&idle), text::cpus(planned)))
}

/// A wrapper script that keeps the whole mask hides a program whose threads all sit on one core.
fn crowded(rank: &Rank, planned: &CpuSet, topology: &Topology) -> Option<String> {
    let mut by_process: BTreeMap<u32, Vec<&Thread>> = BTreeMap::new();
    rank.threads.iter().for_each(|thread| by_process.entry(thread.pid).or_default().push(thread));
    let team: Vec<&Thread> = by_process.into_values().filter(|threads| threads.len() > 1).flatten().collect();
    let shared: CpuSet = team.iter().flat_map(|thread| thread.cpus.iter()).collect();
    let cores = topology.cores.iter().filter(|core| core.cpus.intersects(&shared)).count();
    let spare = cores_left_out(planned, &shared, topology).filter(|_| team.len() > cores)?;
    Some(format!(
        "{} threads ({}) share {} and leave out the planned {}",
        team.len(),
        threads::names(&team),
        text::cpus(&shared),
        text::cpus(&spare)
    ))
}

/// The planned CPUs of those cores of which `used` has none, if there are any.
fn cores_left_out(planned: &CpuSet, used: &CpuSet, topology: &Topology) -> Option<CpuSet> {
    let touched = topology.cores.iter().filter(|core| core.cpus.intersects(used));
    let covered: CpuSet = touched.flat_map(|core| core.cpus.iter()).chain(used.iter()).collect();
    Some(planned.difference(&covered)).filter(|left_out| !left_out.is_empty())
}
