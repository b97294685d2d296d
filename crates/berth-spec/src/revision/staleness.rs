//! A result counts only while all that it was made from does.

use std::collections::{BTreeMap, HashSet};

use berth_core::IndexSet;
use berth_core::job::Step;

/// Takes those tasks out of `succeeded` that come after any which will run. The steps that have `lost` or regained
/// tasks are given by their heads. Gives the tasks that will not run: the `cancelled`, and those that are
/// skipped because of them.
pub fn pass_on(
    steps: &[Step],
    succeeded: &mut IndexSet,
    once_succeeded: &IndexSet,
    lost: &HashSet<u32>,
    cancelled: &IndexSet,
) -> IndexSet {
    let mut blocked = cancelled.clone();
    if steps.iter().all(|step| step.plan.is_free()) {
        return blocked;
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
    let mut has_blocked = vec![false; steps.len()];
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
            if plan.needs.iter().any(|need| has_blocked[*need as usize] && !plan.tolerates.contains(need)) {
                Vec::from_iter(succeeded.gaps(plan.indexes.clone()))
                    .into_iter()
                    .for_each(|run| blocked.insert(run));
            }
            for follow in &plan.follows {
                let leaders = follow.leaders(plan.indexes.clone());
                Vec::from_iter(succeeded.gaps(leaders.clone()))
                    .into_iter()
                    .for_each(|run| _ = succeeded.take(follow.followers(run)));
                Vec::from_iter(succeeded.gaps(leaders).flat_map(|run| blocked.within(run)))
                    .into_iter()
                    .for_each(|run| blocked.insert(follow.followers(run)));
            }
            if !plan.is_dropped {
                has_blocked[head] |=
                    succeeded.gaps(plan.indexes.clone()).any(|run| blocked.within(run).next().is_some());
                is_stale[head] |= succeeded.gaps(plan.indexes.clone()).any(|run| {
                    blocked.gaps(run.clone()).next().is_some() || once_succeeded.within(run).next().is_some()
                });
            }
        }
        is_stale[head] |= lost.contains(&(head as u32));
    }
    blocked
}
