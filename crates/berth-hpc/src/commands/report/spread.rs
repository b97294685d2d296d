//! How any number of durations or sizes are distributed, in a few hundred counters.

use std::collections::BTreeMap;
use std::ops::Range;

/// A value's bucket is the leading bits of its `f32`. Dropping this many leaves 32 buckets for each
/// doubling, whose middles are within 1.6 % of all that they hold.
const DROPPED_BITS: u32 = 18;

#[derive(Clone, Debug, Default)]
pub struct Spread {
    buckets: BTreeMap<u32, u64>,
    pub count: u64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    pub fn add(&mut self, value: f64) {
        self.least = if self.count == 0 { value } else { self.least.min(value) };
        self.most = self.most.max(value);
        self.count += 1;
        *self.buckets.entry((value as f32).to_bits() >> DROPPED_BITS).or_default() += 1;
    }

    /// Ascending, each with the number of values in it.
    pub fn ranges(&self) -> impl Iterator<Item = (Range<f64>, u64)> {
        let edge =
            |bucket: u32| f64::from(f32::from_bits(bucket << DROPPED_BITS)).clamp(self.least, self.most);
        self.buckets.iter().map(move |(bucket, count)| (edge(*bucket)..edge(bucket + 1), *count))
    }

    /// The value that this share of all do not exceed.
    pub fn quantile(&self, share: f64) -> f64 {
        let (rank, mut seen) = ((share * self.count as f64).ceil() as u64, 0);
        let reaches = |(_, count): &(Range<f64>, u64)| {
            seen += count;
            seen >= rank
        };
        let found = self.ranges().find(reaches).filter(|_| rank < self.count);
        found.map_or(self.most, |(range, _)| range.start.midpoint(range.end))
    }

    /// The least, the median, the 95th percentile and the most.
    pub fn marks(&self) -> Option<[f64; 4]> {
        (self.count > 0).then(|| [self.least, self.quantile(0.5), self.quantile(0.95), self.most])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_within_two_percent_and_the_ends_are_exact() {
        let mut random = fastrand::Rng::with_seed(1);
        for count in [1, 2, 7, 100, 5000] {
            let mut values: Vec<f64> = (0..count).map(|_| (random.f64() * 30.0 - 8.0).exp()).collect();
            let mut spread = Spread::default();
            values.iter().for_each(|value| spread.add(*value));
            values.sort_by(f64::total_cmp);
            let [least, median, high, most] = spread.marks().unwrap();
            assert_eq!((least, most), (values[0], values[count - 1]));
            for (found, share) in [(median, 0.5), (high, 0.95)] {
                let exact = values[(share * count as f64).ceil() as usize - 1];
                assert!((found / exact - 1.0).abs() < 0.02, "{found} for {exact}");
            }
        }
    }
}
