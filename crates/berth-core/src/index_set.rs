//! Sets of tasks, kept as ranges so that an array of any size takes a few bytes.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;

use minicbor::{Decode, Encode};

/// Tasks leave at the front and come back near it, which is where a deque is cheap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct IndexSet {
    /// Ascending, not empty, and with gaps between them.
    #[n(0)]
    ranges: VecDeque<Range<u64>>,
}

impl IndexSet {
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn len(&self) -> u64 {
        self.ranges.iter().map(|range| range.end - range.start).sum()
    }

    pub fn first(&self) -> Option<u64> {
        self.ranges.front().map(|range| range.start)
    }

    /// From its first index to its last.
    pub fn span(&self) -> Range<u64> {
        self.first().unwrap_or(0)..self.ranges.back().map_or(0, |range| range.end)
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.ranges.iter().cloned()
    }

    pub fn contains(&self, index: u64) -> bool {
        self.position(index).is_some()
    }

    fn position(&self, index: u64) -> Option<usize> {
        let position = self.ranges.partition_point(|range| range.end <= index);
        self.ranges.get(position)?.contains(&index).then_some(position)
    }

    pub fn insert(&mut self, mut new: Range<u64>) {
        match self.ranges.back_mut() {
            _ if new.is_empty() => return,
            Some(last) if last.end == new.start => return last.end = new.end,
            _ => {}
        }
        let position = self.ranges.partition_point(|range| range.end < new.start);
        while let Some(touching) = self.ranges.get(position).filter(|range| range.start <= new.end) {
            new = new.start.min(touching.start)..new.end.max(touching.end);
            self.ranges.remove(position);
        }
        self.ranges.insert(position, new);
    }

    pub fn remove(&mut self, index: u64) {
        self.take(index..index + 1);
    }

    /// Its parts that lie in `bounds`.
    pub fn within(&self, bounds: Range<u64>) -> impl Iterator<Item = Range<u64>> + '_ {
        let later = self.ranges.range(self.ranges.partition_point(|range| range.end <= bounds.start)..);
        later
            .map(move |range| range.start.max(bounds.start)..range.end.min(bounds.end))
            .take_while(|range| !range.is_empty())
    }

    /// Removes the parts that lie in `bounds`, and gives them.
    pub fn take(&mut self, bounds: Range<u64>) -> Vec<Range<u64>> {
        let taken = Vec::from_iter(self.within(bounds.clone()));
        if !taken.is_empty() {
            let first = self.ranges.partition_point(|range| range.end <= bounds.start);
            let touched = self.ranges[first].start..self.ranges[first + taken.len() - 1].end;
            self.ranges.drain(first..first + taken.len());
            self.insert(touched.start..bounds.start);
            self.insert(bounds.end..touched.end);
        }
        taken
    }

    /// The parts of `bounds` that are not in it.
    pub fn gaps(&self, bounds: Range<u64>) -> impl Iterator<Item = Range<u64>> + '_ {
        let mut next = bounds.start;
        let present = self.within(bounds.clone()).chain(std::iter::once(bounds.end..bounds.end));
        present
            .map(move |range| std::mem::replace(&mut next, range.end)..range.start)
            .filter(|gap| !gap.is_empty())
    }

    pub fn intersection(&self, other: &Self) -> Self {
        self.ranges().flat_map(|range| other.within(range)).collect()
    }

    pub fn without(&self, other: &Self) -> Self {
        self.ranges().flat_map(|range| other.gaps(range)).collect()
    }

    pub fn union(&self, other: &Self) -> Self {
        self.ranges().chain(other.ranges()).collect()
    }

    /// Removes up to `most` consecutive indexes from the front.
    pub fn take_first(&mut self, most: u64) -> Option<Range<u64>> {
        let front = self.ranges.front_mut()?;
        let taken = front.start..front.end.min(front.start.saturating_add(most));
        front.start = taken.end;
        if front.is_empty() {
            self.ranges.pop_front();
        }
        Some(taken)
    }
}

/// The ranges may come in any order, and overlap.
impl FromIterator<Range<u64>> for IndexSet {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let (mut set, mut ranges) = (Self::default(), Vec::from_iter(ranges));
        ranges.sort_by_key(|range| range.start);
        ranges.into_iter().for_each(|range| set.insert(range));
        set
    }
}

/// As in `1-10,20`.
impl fmt::Display for IndexSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.ranges().enumerate().try_for_each(|(position, range)| {
            write!(f, "{}{}", if position > 0 { "," } else { "" }, range.start)?;
            if range.end - range.start > 1 { write!(f, "-{}", range.end - 1) } else { Ok(()) }
        })
    }
}

impl From<Range<u64>> for IndexSet {
    fn from(range: Range<u64>) -> Self {
        Self { ranges: Some(range).filter(|range| !range.is_empty()).into_iter().collect() }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn behaves_as_a_plain_set_and_keeps_its_ranges_apart() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut set, mut plain) = (IndexSet::default(), BTreeSet::new());
        for _ in 0..5_000 {
            let (index, count) = (random.u64(0..60), random.u64(1..5));
            match random.u8(0..4) {
                0 => {
                    set.insert(index..index + count);
                    plain.extend(index..index + count);
                }
                1 => set
                    .take_first(count)
                    .into_iter()
                    .flatten()
                    .for_each(|i| assert_eq!(plain.pop_first(), Some(i))),
                _ => {
                    assert_eq!(set.contains(index), plain.remove(&index));
                    set.remove(index);
                }
            }
            assert!(set.ranges().flatten().eq(plain.iter().copied()));
            assert!(set.ranges().zip(set.ranges().skip(1)).all(|(a, b)| a.end < b.start));
        }
    }

    #[test]
    fn cuts_and_combines_as_a_plain_set_does() {
        let random = &mut fastrand::Rng::with_seed(2);
        let range = |random: &mut fastrand::Rng, longest| {
            let start = random.u64(0..40);
            start..start + random.u64(0..longest)
        };
        // Equality also shows that the ranges are merged and in order.
        let set_of =
            |indexes: &mut dyn Iterator<Item = &u64>| IndexSet::from_iter(indexes.map(|i| *i..i + 1));
        for _ in 0..3_000 {
            let [(mut a, plain_a), (b, plain_b)] = [(); 2].map(|()| {
                let ranges = Vec::from_iter((0..random.u8(0..8)).map(|_| range(random, 7)));
                (IndexSet::from_iter(ranges.clone()), BTreeSet::from_iter(ranges.into_iter().flatten()))
            });
            assert!(a.ranges().flatten().eq(plain_a.iter().copied()));
            assert_eq!(a.union(&b), set_of(&mut plain_a.union(&plain_b)));
            assert_eq!(a.intersection(&b), set_of(&mut plain_a.intersection(&plain_b)));
            assert_eq!(a.without(&b), set_of(&mut plain_a.difference(&plain_b)));

            let bounds = range(random, 25);
            let plain_bounds = BTreeSet::from_iter(bounds.clone());
            let inside = set_of(&mut plain_a.intersection(&plain_bounds));
            assert!(a.within(bounds.clone()).eq(inside.ranges()));
            assert!(a.gaps(bounds.clone()).eq(set_of(&mut plain_bounds.difference(&plain_a)).ranges()));
            assert!(a.take(bounds).into_iter().eq(inside.ranges()));
            assert_eq!(a, set_of(&mut plain_a.difference(&plain_bounds)));
        }
    }
}
