//! Tasks that are added to an open job.

use std::ops::Range;

use super::array::{Array, MAX_TASKS};
use super::entries::Entries;
use super::outline::MAX_STEPS;
use super::step::{Plan, Step};
use crate::{IndexSet, JobId};

#[derive(Clone, Debug)]
pub struct Addition {
    pub job: JobId,
    /// Of the first of the steps. If that is the job's last, it has grown.
    pub position: u32,
    pub steps: Vec<Step>,
    pub entries: Vec<Entries>,
    /// Of the new tasks.
    pub indexes: Range<u64>,
    pub numbers: Array,
}

impl Addition {
    /// Moves steps and entries whose indexes start at 0 to the end of a job, whose last step is given with its
    /// position. Tasks that have entries get the ids after `highest_id`, and others keep theirs if they have any.
    pub fn new(
        job: JobId,
        last: Option<(u32, Step)>,
        mut highest_id: Option<u64>,
        (steps, entries, has_own_ids): (Vec<Step>, Vec<Entries>, bool),
    ) -> Result<Self, String> {
        let (position, first) =
            last.as_ref().map_or((0, 0), |(position, last)| (*position, last.plan.indexes.end));
        let (mut all, mut numbers, mut end) =
            (Vec::from_iter(last.map(|(_, step)| step)), Array::default(), first);
        for mut step in steps {
            let Step { plan, product, name, .. } = &step;
            if !step.is_sound()
                || plan.indexes.start != end - first
                || !plan.is_free()
                || plan.head.is_some()
                || plan.is_dropped
                || product.is_some()
                || name.is_some()
            {
                return Err("the tasks to add are malformed".into());
            } else if plan.count() > MAX_TASKS - end {
                return Err(format!("a job can have at most {MAX_TASKS} tasks"));
            } else if !has_own_ids {
                // A job's ids start at 1, unless its first tasks count from 0.
                let next = highest_id.map_or(step.array.id(0).min(1), |id| id.saturating_add(1));
                step.array = Array::consecutive(next, plan.count());
                if !step.array.is_sound() {
                    return Err(format!(
                        "job {job} has no ids left for these tasks; the highest is {}",
                        i64::MAX
                    ));
                }
            } else if let Some(highest) = highest_id.filter(|highest| *highest >= step.array.id(0)) {
                return Err(format!(
                    "job {job} has ids up to {highest}, and those that are added must be higher"
                ));
            }
            step.plan.indexes = end..end + step.plan.count();
            (end, highest_id) = (step.plan.indexes.end, step.array.last());
            step.array.stretches(0..u64::MAX).for_each(|stretch| numbers.push(stretch));
            match all.last_mut().filter(|last| goes_on(last, &step)) {
                Some(last) => {
                    step.array.stretches(0..u64::MAX).for_each(|stretch| last.array.push(stretch));
                    (last.plan.indexes.end, last.plan.entry_bytes) =
                        (end, last.plan.entry_bytes.max(step.plan.entry_bytes));
                }
                None => all.push(step),
            }
        }
        let expected = all
            .iter()
            .filter(|step| step.plan.entry_bytes.is_some())
            .map(|step| step.plan.indexes.start.max(first) - first..step.plan.indexes.end - first);
        if IndexSet::from_iter(entries.iter().map(Entries::indexes)) != expected.collect() {
            return Err("the tasks to add lack entries".into());
        } else if position as usize + all.len() > MAX_STEPS {
            return Err(format!(
                "a job's requests can change from one task to the next at most {MAX_STEPS} times"
            ));
        }
        let moved = |chunk: Entries| {
            let start = first + chunk.indexes().start;
            chunk.moved_to(start)
        };
        Ok(Self {
            job,
            position,
            steps: all,
            entries: entries.into_iter().map(moved).collect(),
            indexes: first..end,
            numbers,
        })
    }
}

/// So that a job which is fed one task at a time stays one step.
fn goes_on(last: &Step, next: &Step) -> bool {
    let terms = |plan: &Plan| Plan { entry_bytes: plan.entry_bytes.map(|_| 0), ..plan.terms() };
    last.product.is_none()
        && last.plan.needs.is_empty()
        && last.array.last().map(|id| id + 1) == Some(next.array.id(0))
        && terms(&last.plan) == terms(&next.plan)
        && last.program == next.program
}
