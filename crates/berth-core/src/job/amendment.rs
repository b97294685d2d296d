//! Requests and limits that are laid over those that a step was submitted with.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use berth_topo::{Amount, Place, Shape, Want};
use minicbor::{Decode, Encode};

use super::step::{Limits, Plan, Step};
use crate::IndexSet;
use crate::time::Work;

#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Amendment {
    #[n(0)]
    pub cores: Option<Want<Amount>>,
    #[n(1)]
    pub gpus: Option<Want<Amount>>,
    #[n(2)]
    pub memory_bytes: Option<Want<u64>>,
    #[n(3)]
    pub custom: BTreeMap<String, Want<Amount>>,
    #[n(4)]
    pub place: Option<Place>,
    #[n(5)]
    pub shape: Option<Shape>,
    #[n(6)]
    pub priority: Option<i32>,
    #[n(7)]
    pub retries: Option<u32>,
    #[n(8)]
    pub max_requeues: Option<u32>,
    #[n(9)]
    pub time_request: Option<Duration>,
    #[n(10)]
    pub work: Option<Work>,
    #[n(11)]
    pub time_limit: Option<Duration>,
    #[n(12)]
    pub memory_limit_bytes: Option<u64>,
    #[n(13)]
    pub grace: Option<Duration>,
    /// Those of the job, and so the same for all its tasks.
    #[n(14)]
    pub limits: Limits,
    /// Whether `memory_bytes` stands for `--mem auto`.
    #[n(15)]
    #[cbor(default)]
    pub learns_memory: bool,
    #[n(16)]
    pub max_continues: Option<u32>,
    #[n(17)]
    pub is_strict: Option<bool>,
    #[n(18)]
    pub keeps_order: Option<bool>,
}

impl Amendment {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    fn over(&self, base: &Self) -> Self {
        Self {
            cores: self.cores.or(base.cores),
            gpus: self.gpus.or(base.gpus),
            memory_bytes: self.memory_bytes.or(base.memory_bytes),
            custom: base.custom.clone().into_iter().chain(self.custom.clone()).collect(),
            place: self.place.or(base.place),
            shape: self.shape.or(base.shape),
            priority: self.priority.or(base.priority),
            retries: self.retries.or(base.retries),
            max_requeues: self.max_requeues.or(base.max_requeues),
            time_request: self.time_request.or(base.time_request),
            work: self.work.or(base.work),
            time_limit: self.time_limit.or(base.time_limit),
            memory_limit_bytes: self.memory_limit_bytes.or(self.raised(base.memory_limit_bytes)),
            grace: self.grace.or(base.grace),
            limits: self.limits_over(base.limits),
            learns_memory: self.memory_bytes.map_or(base.learns_memory, |_| self.learns_memory),
            max_continues: self.max_continues.or(base.max_continues),
            is_strict: self.is_strict.or(base.is_strict),
            keeps_order: self.keeps_order.or(base.keeps_order),
        }
    }

    /// Whoever gives a task more memory does not mean it to be killed for using that.
    fn raised(&self, limit_bytes: Option<u64>) -> Option<u64> {
        match self.memory_bytes {
            Some(Want::Exactly(bytes)) => limit_bytes.map(|limit| limit.max(bytes)),
            Some(Want::All) => None,
            None => limit_bytes,
        }
    }

    pub fn limits_over(&self, base: Limits) -> Limits {
        Limits {
            max_running: self.limits.max_running.or(base.max_running),
            max_fails: self.limits.max_fails.or(base.max_fails),
        }
    }

    pub fn apply_to_plan(&self, plan: &mut Plan) {
        for request in &mut plan.requests {
            request.cores = self.cores.unwrap_or(request.cores);
            request.gpus = self.gpus.unwrap_or(request.gpus);
            request.memory_bytes = self.memory_bytes.unwrap_or(request.memory_bytes);
            request.custom.extend(self.custom.clone());
            request.place = self.place.unwrap_or(request.place);
        }
        plan.shape = self.shape.or(plan.shape);
        plan.priority = self.priority.unwrap_or(plan.priority);
        plan.retries = self.retries.unwrap_or(plan.retries);
        plan.max_requeues = self.max_requeues.unwrap_or(plan.max_requeues);
        plan.timing.request = self.time_request.or(plan.timing.request);
        plan.timing.work = self.work.or(plan.timing.work);
        plan.timing.limit = self.time_limit.or(plan.timing.limit);
        plan.timing.is_strict = self.is_strict.unwrap_or(plan.timing.is_strict);
        plan.timing.keeps_order = self.keeps_order.unwrap_or(plan.timing.keeps_order);
        plan.max_continues = self.max_continues.or(plan.max_continues);
        let most_bytes = self.memory_limit_bytes.or(plan.learns_memory_up_to).unwrap_or(u64::MAX);
        let learns_memory = self.memory_bytes.map_or(plan.learns_memory(), |_| self.learns_memory);
        plan.learns_memory_up_to = learns_memory.then_some(most_bytes);
    }

    pub fn apply(&self, Step { plan, program, .. }: &mut Step) {
        self.apply_to_plan(plan);
        program.memory_limit_bytes = self.memory_limit_bytes.or(self.raised(program.memory_limit_bytes));
        program.grace = self.grace.unwrap_or(program.grace);
    }
}

/// Which amendment each task of a job is under. They are numbered, and 0 is none. An attempt keeps the one
/// that it was lent with, so none is ever changed or removed.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
pub struct Amendments {
    /// From number 1 on.
    #[n(0)]
    all: Vec<Amendment>,
    /// No task is in two of them.
    #[n(1)]
    of_some: Vec<(u32, IndexSet)>,
    #[n(2)]
    of_rest: u32,
}

impl Amendments {
    pub fn get(&self, number: u32) -> Option<&Amendment> {
        self.all.get(number.checked_sub(1)? as usize)
    }

    /// That of the tasks which have not been singled out.
    pub fn general(&self) -> Option<&Amendment> {
        self.get(self.of_rest)
    }

    pub fn of(&self, index: u64) -> Option<&Amendment> {
        self.get(
            self.of_some
                .iter()
                .find(|(_, tasks)| tasks.contains(index))
                .map_or(self.of_rest, |(number, _)| *number),
        )
    }

    /// The tasks in runs, each with its number.
    pub fn split(&self, indexes: Range<u64>) -> Vec<(u32, Range<u64>)> {
        let own = self
            .of_some
            .iter()
            .flat_map(|(number, tasks)| tasks.within(indexes.clone()).map(|run| (*number, run)));
        let mut runs = Vec::from_iter(own);
        let singled_out = IndexSet::from_iter(runs.iter().map(|(_, run)| run.clone()));
        runs.extend(singled_out.gaps(indexes).map(|run| (self.of_rest, run)));
        runs
    }

    /// Lays one more over what these tasks have, or else all. Its limits are the job's, so they always go to all.
    pub fn add(&mut self, amendment: &Amendment, tasks: Option<&IndexSet>) {
        if tasks.is_some() && amendment.limits != Limits::default() {
            self.add(&Amendment { limits: amendment.limits, ..Amendment::default() }, None);
        }
        let mut rest = tasks.cloned();
        for (number, own) in std::mem::take(&mut self.of_some) {
            let (changed, unchanged) = tasks.map_or((own.clone(), IndexSet::default()), |tasks| {
                (own.intersection(tasks), own.without(tasks))
            });
            rest = rest.map(|rest| rest.without(&own));
            self.assign(number, unchanged);
            if !changed.is_empty() {
                let new = self.number_of(amendment, number);
                self.assign(new, changed);
            }
        }
        let new = self.number_of(amendment, self.of_rest);
        match rest {
            Some(rest) => self.assign(new, rest),
            None => self.of_rest = new,
        }
    }

    fn assign(&mut self, number: u32, tasks: IndexSet) {
        match self.of_some.iter_mut().find(|(other, _)| *other == number) {
            Some((_, known)) => *known = known.union(&tasks),
            None if tasks.is_empty() => {}
            None => self.of_some.push((number, tasks)),
        }
    }

    fn number_of(&mut self, amendment: &Amendment, base: u32) -> u32 {
        let whole = amendment.over(self.get(base).unwrap_or(&Amendment::default()));
        let position = self.all.iter().position(|known| *known == whole).unwrap_or_else(|| {
            self.all.push(whole);
            self.all.len() - 1
        });
        position as u32 + 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_task_has_what_was_last_said_of_it_and_no_number_changes_its_meaning() {
        const TASKS: u64 = 24;
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let (mut amendments, mut plain) =
                (Amendments::default(), vec![Amendment::default(); TASKS as usize]);
            for _ in 0..10 {
                let new = Amendment {
                    priority: random.bool().then(|| random.i32(0..3)),
                    retries: random.bool().then(|| random.u32(0..3)),
                    limits: Limits {
                        max_running: (random.u8(0..4) == 0).then(|| random.u64(1..3)),
                        max_fails: None,
                    },
                    ..Amendment::default()
                };
                let some = IndexSet::from_iter((0..TASKS).filter(|_| random.bool()).map(|i| i..i + 1));
                let (tasks, earlier) = (Some(&some).filter(|_| random.u8(0..3) > 0), amendments.all.clone());
                amendments.add(&new, tasks);
                assert!(amendments.all.starts_with(&earlier));
                for (index, own) in (0..).zip(&mut plain) {
                    own.limits.max_running = new.limits.max_running.or(own.limits.max_running);
                    if tasks.is_none_or(|tasks| tasks.contains(index)) {
                        (own.priority, own.retries) =
                            (new.priority.or(own.priority), new.retries.or(own.retries));
                    }
                    assert_eq!(amendments.of(index).cloned().unwrap_or_default(), *own);
                }

                let bounds = random.u64(0..TASKS / 2)..random.u64(TASKS / 2..=TASKS);
                let mut runs = amendments.split(bounds.clone());
                runs.sort_by_key(|(_, run)| run.start);
                assert!(runs.iter().flat_map(|(_, run)| run.clone()).eq(bounds));
                for (number, mut run) in runs {
                    assert!(run.all(|index| amendments.of(index) == amendments.get(number)));
                }
            }
        }
    }
}
