//! The ids of an array, such as `1-100:2,500`, never expanded.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use minicbor::{Decode, Encode};

/// Years of work at the fastest launch rate, and far from any overflow.
pub const MAX_TASKS: u64 = 1_000_000_000_000;
/// The store's integers are signed.
const MAX_ID: u64 = i64::MAX as u64;
/// Parts that overlap have to be listed id by id to be merged.
const MAX_OVERLAPPING: u64 = 100_000;

/// Ids in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Encode, Decode)]
#[cbor(transparent)]
pub struct Array(#[n(0)] Vec<Run>);

#[derive(Clone, Copy, Debug, PartialEq, Encode, Decode)]
struct Run {
    #[n(0)]
    first: u64,
    #[n(1)]
    step: u64,
    #[n(2)]
    count: u64,
    /// How many ids the earlier runs have.
    #[n(3)]
    before: u64,
}

/// Ids with equal steps between them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Stretch {
    pub first: u64,
    pub step: u64,
    pub count: u64,
}

impl Run {
    fn last(&self) -> u64 {
        self.first + (self.count - 1) * self.step
    }
}

impl Array {
    pub fn consecutive(first: u64, count: u64) -> Self {
        Self(vec![Run { first, step: 1, count, before: 0 }])
    }

    pub fn len(&self) -> u64 {
        self.0.last().map_or(0, |run| run.before + run.count)
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether one that was decoded is as parsing would have made it.
    pub(super) fn is_sound(&self) -> bool {
        let counted = self.0.iter().try_fold(0u64, |before, run| {
            let last = run.count.checked_sub(1)?.checked_mul(run.step)?.checked_add(run.first)?;
            before.checked_add(run.count).filter(|_| run.before == before && run.step > 0 && last <= MAX_ID)
        });
        counted.is_some()
    }

    /// The id at a position below [`Self::len`].
    pub fn id(&self, position: u64) -> u64 {
        let run = &self.0[self.0.partition_point(|run| run.before <= position) - 1];
        run.first + (position - run.before) * run.step
    }

    pub fn last(&self) -> Option<u64> {
        self.0.last().map(Run::last)
    }

    /// The ids at these positions.
    pub fn stretches(&self, positions: Range<u64>) -> impl Iterator<Item = Stretch> + '_ {
        let later = &self.0[self.0.partition_point(|run| run.before + run.count <= positions.start)..];
        later.iter().map_while(move |run| {
            let (start, end) = (positions.start.max(run.before), positions.end.min(run.before + run.count));
            (start < end).then(|| Stretch {
                first: run.first + (start - run.before) * run.step,
                step: run.step,
                count: end - start,
            })
        })
    }

    pub fn slice(&self, positions: Range<u64>) -> Self {
        let mut slice = Self::default();
        self.stretches(positions).for_each(|stretch| slice.push(stretch));
        slice
    }

    /// They must be higher than those that it has.
    pub fn push(&mut self, Stretch { first, step, count }: Stretch) {
        let (before, step) = (self.len(), if count == 1 { 1 } else { step });
        assert!(self.last() < Some(first), "ids ascend");
        match self.0.last_mut() {
            Some(last) if last.step == step && last.last() + step == first => last.count += count,
            _ => self.0.push(Run { first, step, count, before }),
        }
    }

    pub fn count_below(&self, id: u64) -> u64 {
        match self.0.get(self.0.partition_point(|run| run.last() < id)) {
            Some(run) => run.before + id.saturating_sub(run.first).div_ceil(run.step),
            None => self.len(),
        }
    }

    pub fn position(&self, id: u64) -> Option<u64> {
        let run = self.0.get(self.0.partition_point(|run| run.last() < id))?;
        let offset = id.checked_sub(run.first)?;
        (offset % run.step == 0).then(|| run.before + offset / run.step)
    }
}

fn parse_run(part: &str) -> Result<Run, String> {
    if part.contains('%') {
        return Err(format!("`{part}`: use --max-running to limit how many run at once"));
    }
    let (range, step) = part.split_once(':').unwrap_or((part, "1"));
    let (first, last) = range.split_once('-').unwrap_or((range, range));
    let number = |text: &str| {
        let number = text.trim().parse::<u64>().ok().filter(|number| *number <= MAX_ID);
        number.ok_or_else(|| format!("`{part}` is not an id or a range such as 1-100 or 0-99:3"))
    };
    match (number(first)?, number(last)?, number(step)?) {
        (first, last, _) if first > last => Err(format!("`{part}` ends before it starts")),
        (_, _, 0) => Err(format!("`{part}` has a step of 0")),
        (first, last, step) => Ok(Run { first, step, count: (last - first) / step + 1, before: 0 }),
    }
}

impl FromStr for Array {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut runs = text.split(',').map(parse_run).collect::<Result<Vec<Run>, String>>()?;
        let total = runs.iter().fold(0u64, |sum, run| sum.saturating_add(run.count));
        if total > MAX_TASKS {
            return Err(format!("a job can have at most {MAX_TASKS} tasks"));
        }
        runs.sort_by_key(|run| run.first);
        if runs.windows(2).any(|pair| pair[0].last() >= pair[1].first) {
            if total > MAX_OVERLAPPING {
                return Err(format!("ranges may overlap only in arrays of up to {MAX_OVERLAPPING} ids"));
            }
            let mut ids: Vec<u64> =
                runs.iter().flat_map(|run| (0..run.count).map(|n| run.first + n * run.step)).collect();
            ids.sort_unstable();
            ids.dedup();
            let stretches = ids.chunk_by(|a, b| a + 1 == *b);
            runs = stretches
                .map(|ids| Run { first: ids[0], step: 1, count: ids.len() as u64, before: 0 })
                .collect();
        }
        let mut before = 0;
        for run in &mut runs {
            run.before = before;
            before += run.count;
        }
        Ok(Self(runs))
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.0.iter().map(|run| match (run.count, run.step) {
            (1, _) => run.first.to_string(),
            (_, 1) => format!("{}-{}", run.first, run.last()),
            (_, step) => format!("{}-{}:{step}", run.first, run.last()),
        });
        f.write_str(&parts.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn any_list_of_ranges_gives_each_id_once_in_order() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let parts: Vec<_> = (0..random.u8(1..4))
                .map(|_| (random.u64(0..50), random.u64(0..12), random.usize(1..4)))
                .collect();
            let text: Vec<_> =
                parts.iter().map(|(first, span, step)| format!("{first}-{}:{step}", first + span)).collect();
            let ids: BTreeSet<u64> =
                parts.iter().flat_map(|&(first, span, step)| (first..=first + span).step_by(step)).collect();
            let array: Array = text.join(",").parse().unwrap();
            assert!((0..array.len()).map(|position| array.id(position)).eq(ids.iter().copied()), "{text:?}");
            for id in 0..70 {
                assert_eq!(array.position(id), ids.iter().position(|other| *other == id).map(|p| p as u64));
            }
            assert_eq!(array.to_string().parse::<Array>().unwrap().len(), array.len());
        }
    }

    #[test]
    fn nonsense_and_excess_are_refused_without_expanding() {
        for bad in ["", "1,", "5-1", "1-9:0", "-3", "a", "1-10%2", "0-9223372036854775807", "1-999999,5"] {
            assert!(bad.parse::<Array>().is_err(), "{bad}");
        }
        assert_eq!("1-100000000000".parse::<Array>().unwrap().len(), 100_000_000_000);
    }
}
