//! Tasks that had been dropped, and are back as succeeded. Others may have written over their files since.

use std::collections::{HashMap, HashSet};

use berth_core::IndexSet;
use berth_core::job::Step;

use super::position_of;
use crate::submitter::Remark;

/// More would not be read, or typed.
const MOST_RANGES: usize = 100;

/// The tasks of the steps that had none in the job.
pub fn of_whole_steps(old: &[Step], steps: &[Step]) -> IndexSet {
    let had = HashSet::<_>::from_iter(old.iter().filter(|step| !step.plan.is_dropped).map(|step| &step.name));
    let back = steps.iter().filter(|step| !step.plan.is_dropped && !had.contains(&step.name));
    back.map(|step| step.plan.indexes.clone()).collect()
}

/// Those of `back` whose files the tasks that are `to_run` may read, and so on for those.
pub fn needed(steps: &[Step], back: &IndexSet, to_run: &IndexSet) -> IndexSet {
    if back.is_empty() {
        return IndexSet::default();
    }
    let mut parts = HashMap::<u32, Vec<_>>::new();
    for (Step { plan, .. }, position) in steps.iter().zip(0..) {
        parts.entry(plan.head.unwrap_or(position)).or_default().push(plan.indexes.clone());
    }
    let (mut left, mut pending) = (back.clone(), Vec::from_iter(to_run.ranges()));
    while let Some(run) = pending.pop() {
        let plans = steps[position_of(steps, run.start)..].iter().map(|step| &step.plan);
        for plan in plans.take_while(|plan| plan.indexes.start < run.end) {
            let own = run.start.max(plan.indexes.start)..run.end.min(plan.indexes.end);
            let leaders = plan.follows.iter().map(|follow| follow.leaders(own.clone()));
            let needs = plan.needs.iter().filter_map(|need| parts.remove(need)).flatten();
            pending.extend(leaders.chain(needs).flat_map(|earlier| left.take(earlier)));
        }
    }
    back.without(&left)
}

pub fn note(steps: &[Step], back: &IndexSet) -> Option<Remark> {
    let first = back.first()?;
    let mut numbers = IndexSet::default();
    for step in steps {
        let start = step.plan.indexes.start;
        for run in back.within(step.plan.indexes.clone()) {
            if step.name.is_some() {
                numbers.insert(run.start + 1..run.end + 1);
                continue;
            }
            for ids in step.array.stretches(run.start - start..run.end - start) {
                match ids.step {
                    1 => numbers.insert(ids.first..ids.first + ids.count),
                    _ => (0..ids.count.min(MOST_RANGES as u64 + 1))
                        .map(|position| ids.first + position * ids.step)
                        .for_each(|id| numbers.insert(id..id + 1)),
                }
            }
        }
    }
    let ranges =
        Vec::from_iter(numbers.ranges().take(MOST_RANGES + 1).map(|run| match run.end - run.start {
            1 => run.start.to_string(),
            _ => format!("{}-{}", run.start, run.end - 1),
        }));
    let is_listed = ranges.len() <= MOST_RANGES && numbers.len() == back.len();
    let all = if is_listed { ranges.join(",") } else { "all".into() };
    let (others, their) = match back.len() {
        1 => (String::new(), "its"),
        count => (format!(", and so are {} more", count - 1), "their"),
    };
    Some(Remark::Note(format!(
        "task {} had been dropped and is back as succeeded{others}; if other tasks have since written over {their} files, add --rerun {all}",
        steps[position_of(steps, first)].number(first)
    )))
}
