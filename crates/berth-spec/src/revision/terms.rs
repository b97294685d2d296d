//! Whether a job is given again with other requests than it had.

use std::collections::{HashMap, HashSet};

use berth_core::job::select::live;
use berth_core::job::{Job, Standing, Step};
use berth_core::time::Timing;

/// Without the order, which `--keep-order` and `-j 1` set, but did not in the folders of older releases.
pub fn of(Step { plan, program, .. }: &Step) -> impl PartialEq {
    let more = (plan.max_continues, plan.learns_memory());
    let timing = Timing { keeps_order: false, ..plan.timing };
    (&plan.requests, plan.shape, timing, plan.priority, plan.retries, program.memory_limit_bytes, more)
}

/// For the steps that keep none of the tasks that they had, so that none can be compared with itself. They are
/// compared with what had their name, or else with the whole job.
pub fn differ_in_new_steps(old: &[Step], steps: &[Step]) -> bool {
    let before = live(old);
    let (mut all, mut by_name) = (Vec::new(), HashMap::<_, Vec<_>>::new());
    for step in old.iter().filter(|step| !step.plan.is_dropped) {
        all.push(of(step));
        by_name.entry(&step.name).or_default().push(of(step));
    }
    all.dedup();
    let now = || steps.iter().filter(|step| !step.plan.is_dropped);
    let keeping = HashSet::<_>::from_iter(
        now().filter(|step| before.contains(step.plan.indexes.start)).map(|step| &step.name),
    );
    now()
        .filter(|step| !keeping.contains(&step.name))
        .any(|step| !by_name.get(&step.name).unwrap_or(&all).contains(&of(step)))
}

/// Whether another order is given now, which an amendment would override.
pub fn differ_in_amended_order(old: &[Step], steps: &[Step], standing: &Standing) -> bool {
    let keeps_order =
        |steps: &[Step]| steps.iter().any(|step| !step.plan.is_dropped && step.plan.timing.keeps_order);
    let amended = standing.amendments.general().and_then(|amendment| amendment.keeps_order);
    keeps_order(old) != keeps_order(steps) && amended == Some(keeps_order(old))
}

/// For the tasks that are still to come.
pub fn differ_in_patterns(old: &Job, new: &Job) -> bool {
    let patterns = old.pattern.as_ref().zip(new.pattern.as_ref());
    patterns.is_some_and(|(old, new)| of(&old.step) != of(&new.step) || old.varying != new.varying)
}
