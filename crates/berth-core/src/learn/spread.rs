//! The distribution of a quantity of which some observations are only lower bounds, as the ages of running tasks are.
//! Leaving those out would make every step look brief at first, since its brief tasks end first.

/// An observation also speaks for values down to this part of it, unless a smaller one is nearer.
const REACH: f64 = 0.77;
/// Beyond all that was seen, twice the value is a quarter as likely to be exceeded.
const TAIL_EXPONENT: f64 = 2.0;

#[derive(Clone, Copy, Debug)]
pub struct Point {
    pub value: f64,
    pub weight: f64,
    pub is_lower_bound: bool,
}

/// The Kaplan-Meier estimate, drawn with straight lines.
#[derive(Clone, Debug)]
pub struct Spread {
    /// Ascending values, each with the chance of exceeding it. The last is the largest seen, and its chance is never 0.
    knots: Vec<(f64, f64)>,
}

impl Spread {
    /// None unless some value is known exactly. All must be positive.
    pub fn of(mut points: Vec<Point>) -> Option<Self> {
        points.sort_by(|a, b| a.value.total_cmp(&b.value).then(a.is_lower_bound.cmp(&b.is_lower_bound)));
        let total: f64 = points.iter().map(|point| point.weight).sum();
        // The next task may exceed all, as each of these might have.
        let mut at_risk = total + total / points.len() as f64;
        let (mut knots, mut beyond) = (Vec::new(), 1.0);
        for point in &points {
            if !point.is_lower_bound {
                let from = knots.last().map_or(point.value, |(last, _)| f64::max(*last, point.value * REACH));
                knots.push((from, beyond));
                beyond *= 1.0 - point.weight / at_risk;
                knots.push((point.value, beyond));
            }
            at_risk -= point.weight;
        }
        knots.first()?;
        knots.push((points.last()?.value, beyond));
        Some(Self { knots })
    }

    fn last(&self) -> (f64, f64) {
        self.knots[self.knots.len() - 1]
    }

    pub fn largest(&self) -> f64 {
        self.last().0
    }

    pub fn chance_above(&self, value: f64) -> f64 {
        match self.knots.partition_point(|(knot, _)| *knot <= value) {
            0 => 1.0,
            all if all == self.knots.len() => self.last().1 * (self.largest() / value).powf(TAIL_EXPONENT),
            next => {
                let ((from, before), (to, after)) = (self.knots[next - 1], self.knots[next]);
                before + (after - before) * (value - from) / (to - from)
            }
        }
    }

    /// The value that is exceeded with this chance, which must not be 0.
    pub fn exceeded_with(&self, chance: f64) -> f64 {
        match self.knots.partition_point(|(_, beyond)| *beyond > chance) {
            0 => self.knots[0].0,
            all if all == self.knots.len() => {
                self.largest() * (self.last().1 / chance).powf(1.0 / TAIL_EXPONENT)
            }
            next => {
                let ((from, before), (to, after)) = (self.knots[next - 1], self.knots[next]);
                from + (to - from) * (before - chance) / (before - after)
            }
        }
    }

    /// Values of equal likelihood, none beyond the largest seen.
    pub fn parts<const N: usize>(&self) -> [f64; N] {
        std::array::from_fn(|part| {
            self.exceeded_with(1.0 - (part as f64 + 0.5) / N as f64).min(self.largest())
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn point(value: f64, is_lower_bound: bool) -> Point {
        Point { value, weight: 1.0, is_lower_bound }
    }

    #[test]
    fn lower_bounds_keep_the_first_to_end_from_speaking_for_all() {
        let (ended, running) =
            ((0..10).map(|n| point(1.0 + f64::from(n) / 100.0, false)), (0..89).map(|_| point(5.0, true)));
        let spread = Spread::of(ended.chain(running).collect()).unwrap();
        assert!((spread.chance_above(2.0) - 0.9).abs() < 1e-9 && spread.chance_above(0.9) == 1.0);
        assert!(spread.exceeded_with(0.5) > 5.0);
        assert!(Spread::of(vec![point(1.0, true)]).is_none());
    }

    #[test]
    fn chances_fall_and_quantiles_undo_them() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut points = vec![point(3.0, false)];
            points.extend((0..random.u8(0..40)).map(|_| Point {
                value: f64::from(random.u8(1..30)),
                weight: random.f64() + 0.01,
                is_lower_bound: random.u8(0..4) == 0,
            }));
            let spread = Spread::of(points).unwrap();
            let (value, chance) = (random.f64() * 60.0, random.f64() * 0.99 + 0.005);
            assert!(spread.chance_above(value) >= spread.chance_above(value + random.f64()));
            assert!(spread.chance_above(value) > 0.0);
            let quantile = spread.exceeded_with(chance);
            assert!(
                spread.chance_above(quantile * 1.000_001) <= chance
                    && chance <= spread.chance_above(quantile * 0.999_999)
            );
        }
    }
}
