//! A result counts only while all that it was made from does.

use std::collections::{BTreeMap, HashSet};

use berth_core::IndexSet;
use berth_core::job::Step;

/// Takes those tasks out of `succeeded` that come after any which will run. The steps that have `lost` or regained
/// tasks are given by their heads. The `cancelled` tasks will not run.
pub fn pass_on(steps: &[Step], succeeded: &mut IndexSet, lost: &HashSet<u32>, cancelled: &IndexSet) {
    if steps.iter().all(|step| step.plan.is_free()) {
        return;
    }
    let head = |position: usize| steps[position].plan.head.map_or(position, |head| head as usize);
    let mut parts: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    (0..steps.len()).for_each(|position| parts.entry(head(position)).or_default().push(position));
    let earlier = |own: &[usize]| {
        let live = own.iter().map(|position| &steps[*position].plan).filter(|plan| !plan.is_dropped);
        let leaders = live
            .flat_map(|plan| plan.follows.iter().map(|follow| follow.leaders(plan.indexes.clone()).start));
        let leaders = leaders.map(|index| head(steps.partition_point(|step| step.plan.indexes.end <= index)));
        HashSet::<usize>::from_iter(steps[own[0]].plan.needs.iter().map(|need| *need as usize).chain(leaders))
    };
    let (mut is_stale, mut is_begun) = (vec![false; steps.len()], vec![false; steps.len()]);
    // A stack of our own, since a chain may be a million steps long.
    let mut pending = Vec::from_iter(parts.keys().rev().map(|head| (*head, false)));
    while let Some((head, is_due)) = pending.pop() {
        let own = &parts[&head];
        if !is_due {
            if !std::mem::replace(&mut is_begun[head], true) {
                pending.push((head, true));
                pending.extend(
                    earlier(own).into_iter().filter(|other| !is_begun[*other]).map(|other| (other, false)),
                );
            }
            continue;
        }
        for plan in own.iter().map(|position| &steps[*position].plan) {
            if plan.needs.iter().any(|need| is_stale[*need as usize]) {
                succeeded.take(plan.indexes.clone());
            }
            for follow in &plan.follows {
                Vec::from_iter(succeeded.gaps(follow.leaders(plan.indexes.clone())))
                    .into_iter()
                    .for_each(|run| _ = succeeded.take(follow.followers(run)));
            }
            is_stale[head] |= !plan.is_dropped
                && succeeded.gaps(plan.indexes.clone()).any(|run| cancelled.gaps(run).next().is_some());
        }
        is_stale[head] |= lost.contains(&(head as u32));
    }
}
