//! Which of tasks with different predictions a core should start, so that it finishes the most by a deadline.
//!
//! The longest that fits is often wrong: it may overrun, or leave a gap that nothing fills. So a table gives the time
//! that a core can expect to waste with any time left, if it chooses well from then on.

use super::spread::Spread;

/// Of the table, on a logarithmic scale.
const ROWS: usize = 160;
/// The lengths of task that are tried for every choice, besides those that nearly fill the time.
const RUNGS: usize = 16;
const OUTCOMES: usize = 12;
/// With time for so many of the longest tasks, any will do.
const FAR: f64 = 4.0;
/// A longer task is preferred if it is expected to waste no more than this part of its length besides. Brief tasks are
/// worth keeping, for the gaps of other cores and later allocations.
const TOLERANCE: f64 = 0.01;

pub struct Endgame {
    ratios: Spread,
    outcomes: [f64; OUTCOMES],
    /// Of the tasks that have finished.
    longest_seen: f64,
    rungs: Vec<f64>,
    /// The time left in the first row, and the logarithm of its growth from row to row.
    grid: (f64, f64),
    waste: Vec<f64>,
}

impl Endgame {
    /// `lengths` are the predictions for the tasks that wait, ascending. So many cores will want the briefest of them.
    pub fn new(lengths: &[f64], takers: usize, ratios: &Spread, longest_seen: f64) -> Option<Self> {
        let lengths = &lengths[takers.min(lengths.len() / 4)..];
        let (least, most) = (*lengths.first()?, *lengths.last()?);
        let rungs =
            (0..=RUNGS).map(|rung| least * (most / least).powf(rung as f64 / RUNGS as f64) * 1.000_001);
        let grid = (least / 4.0, (4.0 * FAR * most / least).ln() / ROWS as f64);
        let (ratios, outcomes) = (ratios.clone(), ratios.parts());
        let mut table =
            Self { ratios, outcomes, longest_seen, rungs: rungs.collect(), grid, waste: Vec::new() };
        for row in 0..=ROWS {
            let left = grid.0 * (grid.1 * row as f64).exp();
            let up_to = |bound: f64| {
                Some((lengths[lengths.partition_point(|length| *length <= bound).checked_sub(1)?], ()))
            };
            let least_waste =
                table.options(left, up_to).into_iter().map(|(_, waste, ())| waste).fold(left, f64::min);
            table.waste.push(least_waste);
        }
        Some(table)
    }

    /// A prediction beyond all that has been seen is likely to be off, and by the same for every core that trusts it.
    fn cautious(&self, length: f64) -> f64 {
        length * (length / self.longest_seen).max(1.0).sqrt()
    }

    fn waste_with(&self, left: f64) -> f64 {
        let (place, Some(last)) = ((left / self.grid.0).ln() / self.grid.1, self.waste.last()) else {
            return left;
        };
        match self.waste.get(place as usize..) {
            _ if place < 0.0 => left,
            Some([below, above, ..]) => below + (above - below) * place.fract(),
            _ => *last,
        }
    }

    fn waste_of(&self, length: f64, left: f64) -> f64 {
        let length = self.cautious(length);
        let overrun = self.ratios.chance_above(left / length);
        let ends = &self.outcomes[..self.outcomes.partition_point(|ratio| ratio * length <= left)];
        let later: f64 = ends.iter().map(|ratio| self.waste_with(left - ratio * length)).sum();
        overrun * left + (1.0 - overrun) * later / ends.len().max(1) as f64
    }

    /// Each task that is worth a look, with its length and the waste to be expected after choosing it.
    fn options<T>(&self, left: f64, up_to: impl Fn(f64) -> Option<(f64, T)>) -> Vec<(f64, f64, T)> {
        let fillers =
            [0.5, 0.1, 0.02].map(|risk| left / self.ratios.exceeded_with(risk).min(self.ratios.largest()));
        let halves = [0.5, 0.45, 0.33].map(|share| share * fillers[0]);
        let bounds =
            self.rungs.iter().copied().filter(|rung| *rung < 2.0 * left).chain(fillers).chain(halves);
        bounds.filter_map(up_to).map(|(length, task)| (length, self.waste_of(length, left), task)).collect()
    }

    /// `up_to` gives the longest task that is no longer than a bound, with its length.
    pub fn choose<T>(&self, left: f64, up_to: impl Fn(f64) -> Option<(f64, T)>) -> Option<T> {
        let (longest, task) = up_to(f64::MAX)?;
        if left > FAR * self.cautious(longest) * self.ratios.largest() {
            return Some(task);
        }
        let options = self.options(left, up_to);
        let least_waste = options.iter().map(|(_, waste, _)| *waste).fold(left * 0.999, f64::min);
        let good = options.into_iter().filter(|(length, waste, _)| {
            *waste <= least_waste + TOLERANCE * length.min(left) && *waste < left
        });
        good.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(.., task)| task)
    }
}

#[cfg(test)]
mod tests {
    use super::super::spread::Point;
    use super::*;

    fn choice(kinds: &[f64], noise: f64, left: f64) -> Option<f64> {
        let ratio = |n| Point {
            value: 1.0 + noise * (f64::from(n) / 100.0 - 1.0),
            weight: 1.0,
            is_lower_bound: false,
        };
        let ratios = Spread::of((0..200).map(ratio).collect()).unwrap();
        let up_to = |bound| kinds.iter().rfind(|length| **length <= bound).map(|length| (*length, *length));
        Endgame::new(kinds, 0, &ratios, 100.0).unwrap().choose(left, up_to)
    }

    #[test]
    fn the_longest_goes_first_unless_it_leaves_a_gap_or_may_overrun() {
        assert_eq!(choice(&[6.0, 10.0], 0.01, 1000.0), Some(10.0));
        assert_eq!(choice(&[6.0, 10.0], 0.01, 10.5), Some(10.0));
        assert_eq!(choice(&[6.0, 10.0], 0.01, 12.6), Some(6.0));
        assert_eq!(choice(&[0.5, 10.0], 0.3, 11.0), Some(0.5));
        assert_eq!(choice(&[6.0, 10.0], 0.01, 5.0), None);
    }
}
