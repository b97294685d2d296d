//! Choosing GPUs: those that have free cores beside them, and that lie together.

use super::cores::Cores;
use super::layout::Layout;
use super::units::{Units, pieces};
use crate::{Amount, Place};

/// Returns each chosen GPU with the parts to take of it.
pub(super) fn choose(
    layout: &Layout,
    gpus: &Units,
    cores: &Cores,
    amount: Amount,
    cores_wanted: Amount,
    place: Place,
) -> Option<Vec<(usize, u64)>> {
    let pieces: Vec<u64> = pieces(amount).collect();
    let Some(&first) = pieces.first() else { return Some(Vec::new()) };
    // Grow a set from each possible first GPU and keep the best. Nodes have a few GPUs, not hundreds.
    let sets = gpus.with_room(first).filter_map(|seed| {
        let mut set = vec![(seed, first)];
        let mut span = 0;
        for &parts in &pieces[1..] {
            let others = gpus.with_room(parts).filter(|gpu| set.iter().all(|(chosen, _)| chosen != gpu));
            let rated = others.map(|gpu| {
                let distance =
                    set.iter().map(|(chosen, _)| gpu_distance(layout, gpu, *chosen)).min().unwrap_or(0);
                (if place == Place::Spread { -distance } else { distance }, gpus.free_parts(gpu), gpu)
            });
            let (distance, _, gpu) = rated.min()?;
            span += distance;
            set.push((gpu, parts));
        }
        Some((far_cores(layout, cores, &set, cores_wanted), span, gpus.free_parts(seed), set))
    });
    sets.min_by_key(|(far, span, free, _)| (*far, *span, *free)).map(|(.., set)| set)
}

fn gpu_distance(layout: &Layout, a: usize, b: usize) -> i64 {
    let distances = layout.gpus[a].anchor.iter().map(|cell| layout.distance(*cell, &layout.gpus[b].anchor));
    distances.min().map_or(0, |distance| distance as i64)
}

/// How many of the wanted cores would not be beside these GPUs.
fn far_cores(layout: &Layout, cores: &Cores, set: &[(usize, u64)], wanted: Amount) -> u64 {
    let mut cells: Vec<usize> = set.iter().flat_map(|(gpu, _)| layout.gpus[*gpu].cells.clone()).collect();
    cells.sort_unstable();
    cells.dedup();
    let share_is_near = wanted.fraction() == 0
        || (!cells.is_empty()
            && cores
                .shared_with_room(layout, &cells, wanted.fraction())
                .is_some_and(|(_, core)| cells.contains(&layout.cell_of_core[core])));
    (wanted.whole() + u64::from(!share_is_near)).saturating_sub(cores.free_in(&cells))
}
