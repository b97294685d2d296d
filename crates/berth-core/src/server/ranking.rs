//! The ready tasks of a step in the order of their predicted lengths, and the choice among them.

use std::collections::BTreeMap;
use std::ops::Range;

use super::classes::ClassId;
use crate::learn::Endgame;
use crate::{StepId, Tries};

/// So many tasks in a row may turn out to be barred from a worker before the search for one gives up.
const TRIED: usize = 512;
/// Within so many of the longest task's lengths of an end, each choice is made when a place is free.
const NEAR_THE_END: f64 = 6.0;

#[derive(Clone, Copy, Debug)]
pub(super) struct Ranked {
    pub step: StepId,
    pub tries: Tries,
    pub index: u64,
}

/// The bits of a positive length sort as it does. Among equals, the lowest index comes last, and so is taken first.
type Key = (ClassId, u64, std::cmp::Reverse<u64>);

#[derive(Default)]
pub(super) struct Ranking {
    tasks: BTreeMap<Key, Ranked>,
    keys: BTreeMap<u64, Key>,
    /// Of all lengths.
    total: f64,
    /// Made only where there is a deadline.
    pub endgame: Option<Endgame>,
}

impl Ranking {
    /// The length of a probe, which goes before all others.
    pub const PROBE: f64 = f64::INFINITY;

    pub fn insert(&mut self, class: ClassId, length: f64, task: Ranked) {
        self.remove(task.index..task.index + 1);
        let key = (class, length.to_bits(), std::cmp::Reverse(task.index));
        self.tasks.insert(key, task);
        self.keys.insert(task.index, key);
        self.total += if length == Self::PROBE { 0.0 } else { length };
    }

    pub fn remove(&mut self, indexes: Range<u64>) {
        while let Some((&index, &key)) = self.keys.range(indexes.clone()).next() {
            self.keys.remove(&index);
            self.tasks.remove(&key);
            self.total -= Some(f64::from_bits(key.1)).filter(|length| *length != Self::PROBE).unwrap_or(0.0);
        }
    }

    pub fn has(&self, index: u64) -> bool {
        self.keys.contains_key(&index)
    }

    pub fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    /// Ascending, and without the probes.
    pub fn lengths(&self) -> Vec<f64> {
        let mut all = Vec::from_iter(
            self.tasks.keys().map(|key| f64::from_bits(key.1)).filter(|length| *length != Self::PROBE),
        );
        all.sort_by(f64::total_cmp);
        all
    }

    /// Ascending.
    fn between(
        &self,
        class: ClassId,
        least: f64,
        most: f64,
    ) -> impl DoubleEndedIterator<Item = (f64, Ranked)> {
        let bounds = (class, least.to_bits(), std::cmp::Reverse(u64::MAX))
            ..=(class, most.max(least).to_bits(), std::cmp::Reverse(0));
        self.tasks.range(bounds).map(|(key, task)| (f64::from_bits(key.1), *task))
    }

    pub fn longest(&self, class: ClassId, most: f64) -> Option<(f64, Ranked)> {
        self.between(class, 0.0, most).next_back()
    }

    /// The last first, since a sorted table mostly ascends.
    pub fn probes(&self, class: ClassId) -> impl Iterator<Item = Ranked> {
        self.between(class, Self::PROBE, Self::PROBE).map(|(_, task)| task)
    }

    pub fn is_probe(&self, index: u64) -> bool {
        self.keys.get(&index).is_some_and(|key| key.1 == Self::PROBE.to_bits())
    }

    /// Whether the end of the work, or of the time `left`, is too near for choosing ahead. So many tasks run at once.
    pub fn is_near_the_end(&self, class: ClassId, left: f64, slots: f64) -> bool {
        self.longest(class, left)
            .is_none_or(|(longest, _)| left.min(self.total / slots) < NEAR_THE_END * longest)
    }

    /// The task that a worker with so much time left should start, of those that it `may`.
    pub fn choose(
        &self,
        class: ClassId,
        left: Option<f64>,
        slots: f64,
        may: impl Fn(Ranked) -> bool,
    ) -> Option<Ranked> {
        let up_to = |most: f64| self.between(class, 0.0, most).rev().take(TRIED).find(|(_, task)| may(*task));
        let best = || {
            let Some(left) = left else { return up_to(f64::MAX).map(|(_, task)| task) };
            let too_long: f64 =
                self.between(class, left, f64::MAX).rev().take(TRIED).map(|(length, _)| length).sum();
            // If all that fits will be done anyway, a risk costs nothing, and a long task has its best chance now.
            match self.endgame.as_ref().filter(|_| self.total - too_long > left * slots) {
                Some(endgame) => endgame.choose(left, up_to),
                None => up_to(left).map(|(_, task)| task),
            }
        };
        let briefest =
            || self.between(class, 0.0, f64::MAX).take(TRIED).map(|(_, task)| task).find(|task| may(*task));
        best().or_else(briefest)
    }
}
