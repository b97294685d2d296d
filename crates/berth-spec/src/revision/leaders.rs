//! Whom the tasks of a job that is given again follow.
//!
//! A draft numbers its entries by position, while the job keeps the ids that they have had. In the job, a task and
//! each of its leaders always have the same id.

use std::ops::Range;

use berth_core::job::{Array, Step};

use super::position_of;
use crate::error::{Result, refuse};
use crate::parts::ById;
use crate::source::Identity;
use crate::step::Whole;

/// For the tasks that are given at some indexes, tasks that lie in a row in the job.
struct Run {
    given: Range<u64>,
    first: u64,
    ids: Array,
}

/// From tasks as they are given to tasks in the job: themselves, or their leaders. In the order of the former.
#[derive(Default)]
pub struct Places(Vec<Run>);

impl Places {
    pub fn push(&mut self, given: u64, first: u64, ids: Array) {
        self.0.push(Run { given: given..given + ids.len(), first, ids });
    }

    fn from(&self, given: u64) -> &[Run] {
        &self.0[self.0.partition_point(|run| run.given.end <= given)..]
    }

    /// The index in the job, and how many tasks from it on lie in a row there.
    pub fn at(&self, given: u64) -> (u64, u64) {
        let run = &self.from(given)[0];
        (run.first + (given - run.given.start), run.given.end - given)
    }

    pub fn id(&self, given: u64) -> u64 {
        let run = &self.from(given)[0];
        run.ids.id(given - run.given.start)
    }

    /// As many of them as lie in a row.
    pub fn ids(&self, given: Range<u64>) -> Array {
        let run = &self.from(given.start)[0];
        run.ids.slice(given.start - run.given.start..given.end - run.given.start)
    }

    /// The first of the tasks that are given from an index on whose id here is not that in `ids`.
    fn first_other(&self, given: u64, ids: &Array) -> Option<u64> {
        let end = given + ids.len();
        self.from(given).iter().take_while(|run| run.given.start < end).find_map(|run| {
            let start = run.given.start.max(given);
            let theirs = ids.slice(start - given..run.given.end - given);
            first_difference(&self.ids(start..end), &theirs).map(|position| start + position)
        })
    }

    /// Whether these steps have here the ids that they are given with.
    pub fn has_ids_of(&self, steps: &[Step]) -> bool {
        steps.iter().all(|step| self.first_other(step.plan.indexes.start, &step.array).is_none())
    }

    /// An id that two of these tasks have. Only followers reuse ids, so one of them has been a follower's.
    pub fn repeated_id(&self, given: u64) -> Option<u64> {
        let stretches = self.from(given).iter().flat_map(|run| run.ids.stretches(0..u64::MAX));
        let mut all = Vec::from_iter(stretches.filter(|ids| ids.step == 1).map(|ids| (ids.first, ids.count)));
        all.sort_unstable();
        all.windows(2).find(|pair| pair[0].0 + pair[0].1 > pair[1].0).map(|pair| pair[1].0)
    }

    fn leaders_by_position(&self, followers: &[Step], which: usize) -> Self {
        let mut leaders = Self::default();
        for Step { plan, .. } in followers {
            let mut rest = plan.indexes.clone();
            while !rest.is_empty() {
                let given = plan.follows[which].leaders(rest.clone());
                let ((first, _), ids) = (self.at(given.start), self.ids(given));
                let start = rest.start;
                rest.start += ids.len();
                leaders.push(start, first, ids);
            }
        }
        leaders
    }

    fn leaders_by_id(&self, followers: &[Step], leader: &[Step]) -> Result<Self> {
        let all = leader[0].plan.indexes.start..leader[leader.len() - 1].plan.indexes.end;
        let runs = self.from(all.start).iter().take_while(|run| run.given.start < all.end);
        let (by_id, mut leaders) = (ById::of(runs.map(|run| (&run.ids, run.first)))?, Self::default());
        for step in followers {
            for (positions, first) in by_id.pair(&step.array)? {
                let Some(first) = first else {
                    refuse!(
                        "`{0}` would follow task {1} of `{2}`, which has none such in this folder, where entries keep their ids; take the `array` out of `{0}`, so that it follows the tasks that there are, or give another --dir",
                        name(step),
                        step.array.id(positions.start),
                        name(&leader[0])
                    );
                };
                leaders.push(step.plan.indexes.start + positions.start, first, step.array.slice(positions));
            }
        }
        Ok(leaders)
    }

    /// For each step that `whole` follows, its tasks' leaders there. An array finds them by id, and entries by position.
    pub fn leaders(&self, whole: &Whole, given: &[Step], wholes: &[Whole]) -> Result<Vec<Self>> {
        let own = &given[whole.parts.clone()];
        let followed = Vec::from_iter(own[0].plan.follows.iter().map(|follow| {
            let position = position_of(given, follow.leaders(own[0].plan.indexes.clone()).start);
            &given[wholes[wholes.partition_point(|whole| whole.parts.end <= position)].parts.clone()]
        }));
        let by_position =
            Vec::from_iter((0..followed.len()).map(|which| self.leaders_by_position(own, which)));
        for (other, steps) in by_position.iter().zip(&followed).skip(1) {
            let first = &by_position[0];
            if let Some(index) = first.0.iter().find_map(|run| other.first_other(run.given.start, &run.ids)) {
                refuse!(
                    "`{}` would follow task {} of `{}` and task {} of `{}`, since entries keep their ids in this folder; give both their entries in the order of their ids, with new ones last, or give both new names or another --dir",
                    name(&own[0]),
                    first.id(index),
                    name(&followed[0][0]),
                    other.id(index),
                    name(&steps[0])
                );
            }
        }
        match whole.identity {
            Identity::Id => followed.iter().map(|leader| self.leaders_by_id(own, leader)).collect(),
            _ => Ok(by_position),
        }
    }
}

pub fn name(step: &Step) -> &str {
    step.name.as_deref().unwrap_or_default()
}

/// The first position at which both have an id, and not the same.
fn first_difference(one: &Array, other: &Array) -> Option<u64> {
    let mut position = 0;
    loop {
        let (ours, theirs) =
            one.stretches(position..u64::MAX).next().zip(other.stretches(position..u64::MAX).next())?;
        if ours.first != theirs.first {
            return Some(position);
        }
        position += if ours.step == theirs.step { ours.count.min(theirs.count) } else { 1 };
    }
}

/// Refuses a job in which a task follows one that is dropped or has another id, however that has come about.
pub fn check(steps: &[Step]) -> Result<()> {
    for step in steps.iter().filter(|step| !step.plan.is_dropped) {
        for follow in step.plan.follows.iter().filter(|follow| follow.job.is_none()) {
            let all = follow.leaders(step.plan.indexes.clone());
            let leaders = steps[position_of(steps, all.start)..].iter();
            for leader in leaders.take_while(|leader| leader.plan.indexes.start < all.end) {
                let (first, start) = (leader.plan.indexes.start, leader.plan.indexes.start.max(all.start));
                let ours = step.array.slice(start - all.start..leader.plan.indexes.end - all.start);
                let theirs = leader.array.slice(start - first..all.end - first);
                if leader.plan.is_dropped || first_difference(&ours, &theirs).is_some() {
                    refuse!(
                        "the tasks of `{0}` would follow tasks of `{1}` that have other ids in this folder; give `{0}` a new name, or give another --dir",
                        name(step),
                        name(leader)
                    );
                }
            }
        }
    }
    Ok(())
}
