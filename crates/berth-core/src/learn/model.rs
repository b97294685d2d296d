//! A small regression of a quantity's logarithm on tasks' traits.
//!
//! Terms are added one by one, each only if it explains more than the best of so many would by chance. The whole is
//! judged by how it predicts each observation when that is left out.

use super::traits::{Aspect, AspectKind};

/// Fewer cannot show a trend that is not chance.
const FEWEST: usize = 5;
const MOST_TERMS: usize = 16;
/// An aspect with more different values than this is not taken value by value.
const MOST_LEVELS: usize = 40;
/// Added to twice the logarithm of the number of candidates, this lets noise pass for a term about once in a hundred fits.
const EVIDENCE: f64 = 7.0;
/// What a term must explain beyond a power law to be chosen in its place: that is the safest guide to larger values.
const PREFERENCE: f64 = 1.05;
/// The most of the plain distribution's squared error that a model may leave.
const MOST_ERROR: f64 = 0.7;
/// Predictions that differ by less than about 5 % are not worth having.
const LEAST_SPREAD: f64 = 0.05;
/// Beyond the observations, predictions grow ever more slowly on this scale. So they keep their order, and stay finite.
const DAMPING: f64 = 3.0;

#[derive(Clone, Copy, Debug)]
enum Form {
    /// Of the value plus a shift, which stands for a fixed overhead. With a large one it is nearly an exponential law.
    Log {
        shift: f64,
        floor: f64,
    },
    /// The square of the distance from the middle of a range of logarithms, and no more beyond it.
    Bend {
        shift: f64,
        middle: f64,
        half: f64,
    },
    /// 1 at its peak, and falling to 0 at this distance.
    Hill {
        peak: f64,
        reach: f64,
    },
    Is(f64),
    Above(f64),
}

impl Form {
    /// NaN for a value that is missing.
    fn of(self, value: f64) -> f64 {
        match self {
            _ if value.is_nan() => f64::NAN,
            Self::Log { shift, floor } => (value + shift).max(floor).ln(),
            Self::Bend { shift, middle, half } => {
                ((value + shift).max(f64::MIN_POSITIVE).ln() - middle).abs().min(half).powi(2)
            }
            Self::Hill { peak, reach } => (1.0 - (value - peak).abs() / reach).max(0.0),
            Self::Is(level) => f64::from(value == level),
            Self::Above(bound) => f64::from(value > bound),
        }
    }

    /// Those that these values, in ascending order, can bear out. None rests on a single one.
    fn candidates(sorted: &[f64], kind: AspectKind) -> Vec<Self> {
        let levels = Vec::from_iter(sorted.chunk_by(|a, b| a == b));
        if levels.len() < 2 {
            return Vec::new();
        }
        let mut forms = Vec::new();
        if kind != AspectKind::Label {
            let (least, median, most) = (sorted[0], sorted[sorted.len() / 2], sorted[sorted.len() - 1]);
            let base = if least > 0.0 { 0.0 } else { (most - least) / 50.0 - least };
            let extras = [0.0, (median + base) / 4.0, median + base, 4.0 * (most + base)];
            forms.extend(
                extras.map(|extra| Self::Log { shift: base + extra, floor: (least + base + extra) / 100.0 }),
            );
            let (low, high) = ((least + base).ln(), (most + base).ln());
            forms.push(Self::Bend { shift: base, middle: (low + high) / 2.0, half: (high - low) / 2.0 });
            let hills = (1..8).flat_map(|eighth| {
                [4.0, 8.0]
                    .map(|parts| (least + (most - least) * f64::from(eighth) / 8.0, (most - least) / parts))
            });
            let is_borne_out = |(peak, reach): &(f64, f64)| {
                sorted.iter().filter(|value| (*value - peak).abs() < reach / 2.0).count() >= 2
            };
            forms.extend(
                hills
                    .filter(|_| kind == AspectKind::Number)
                    .filter(is_borne_out)
                    .map(|(peak, reach)| Self::Hill { peak, reach }),
            );
            let mut bounds = Vec::from_iter(
                [2, 10, 25, 40, 50, 60, 75, 90, 98].map(|share| sorted[sorted.len() * share / 100]),
            );
            bounds.dedup();
            bounds.retain(|bound| {
                (2..sorted.len() - 1).contains(&sorted.partition_point(|value| value <= bound))
            });
            forms.extend(bounds.into_iter().map(Self::Above));
        }
        if levels.len() <= MOST_LEVELS || kind == AspectKind::Label {
            let repeated = levels.iter().filter(|level| (2..sorted.len() - 1).contains(&level.len()));
            forms.extend(repeated.take(MOST_LEVELS).map(|level| Self::Is(level[0])));
        }
        forms
    }
}

#[derive(Clone, Debug)]
struct Term {
    aspect: usize,
    form: Form,
    mean: f64,
    weight: f64,
}

impl Term {
    /// A task that lacks the trait is taken to be average.
    fn centred(&self, traits: &[f32]) -> f64 {
        let value = self.form.of(traits.get(self.aspect).map_or(f64::NAN, |value| f64::from(*value)));
        if value.is_finite() { value - self.mean } else { 0.0 }
    }
}

/// A term that has not been chosen yet.
struct Candidate {
    term: Term,
    /// Its values, less what the chosen terms can express.
    column: Vec<f64>,
    first_norm: f64,
    /// The multiple of each chosen term's column that was taken off.
    overlaps: Vec<f64>,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn candidates(aspects: &[Aspect], rows: &[(&[f32], f64)]) -> Vec<Candidate> {
    let mut all = Vec::new();
    for (aspect, Aspect { kind, .. }) in aspects.iter().enumerate() {
        let present = rows.iter().filter_map(|(traits, _)| Some(f64::from(*traits.get(aspect)?)));
        let mut sorted = Vec::from_iter(present.filter(|value| value.is_finite()));
        sorted.sort_by(f64::total_cmp);
        for form in Form::candidates(&sorted, *kind) {
            let mean = sorted.iter().map(|value| form.of(*value)).sum::<f64>() / sorted.len() as f64;
            let term = Term { aspect, form, mean, weight: 0.0 };
            let column = Vec::from_iter(rows.iter().map(|(traits, _)| term.centred(traits)));
            all.push(Candidate { term, first_norm: dot(&column, &column), column, overlaps: Vec::new() });
        }
    }
    all
}

#[derive(Clone, Debug)]
pub struct Model {
    terms: Vec<Term>,
    mean: f64,
    /// Of the observations' logarithms.
    range: (f64, f64),
}

impl Model {
    /// From traits and positive values. Also gives each value's ratio to what would have been predicted without it.
    /// None unless that beats taking all tasks to be alike.
    pub fn fit(aspects: &[Aspect], rows: &[(&[f32], f64)]) -> Option<(Self, Vec<f64>)> {
        let count = Some(rows.len()).filter(|count| *count >= FEWEST)? as f64;
        let logs = Vec::from_iter(rows.iter().map(|(_, value)| value.ln()));
        let mean = logs.iter().sum::<f64>() / count;
        let mut errors = Vec::from_iter(logs.iter().map(|log| log - mean));
        let plain_error = dot(&errors, &errors);
        if plain_error < count * LEAST_SPREAD.powi(2) {
            return None;
        }
        let (mut open, mut chosen) = (candidates(aspects, rows), Vec::<Candidate>::new());
        let (needed, mut leverage) =
            (2.0 * (open.len() as f64).ln() + EVIDENCE, vec![1.0 / count; rows.len()]);
        while chosen.len() < MOST_TERMS {
            let (error, freedom) = (dot(&errors, &errors), count - chosen.len() as f64 - 2.0);
            // An error of a per cent is as good as none.
            let left = |one: &Candidate| {
                error - dot(&one.column, &errors).powi(2) / dot(&one.column, &one.column) + count * 1e-4
            };
            let handicap = |one: &Candidate| {
                if matches!(one.term.form, Form::Log { shift: 0.0, .. }) { 1.0 } else { PREFERENCE }
            };
            open.retain(|one| dot(&one.column, &one.column) > one.first_norm * 1e-6);
            let scores = open.iter().enumerate().map(|(position, one)| (left(one) * handicap(one), position));
            let Some((_, best)) = scores.min_by(|a, b| a.0.total_cmp(&b.0)) else { break };
            if freedom < 1.0 || freedom * (error / left(&open[best])).ln() < needed {
                break;
            }
            let mut best = open.remove(best);
            let norm = dot(&best.column, &best.column);
            best.term.weight = dot(&best.column, &errors) / norm;
            for ((error, leverage), value) in errors.iter_mut().zip(&mut leverage).zip(&best.column) {
                *error -= best.term.weight * value;
                *leverage += value * value / norm;
            }
            // Two logarithms of one trait would cancel within the observations, and run apart beyond them.
            let is_log = |term: &Term| matches!(term.form, Form::Log { .. });
            open.retain(|other| {
                !(is_log(&best.term) && is_log(&other.term) && other.term.aspect == best.term.aspect)
            });
            for other in &mut open {
                let overlap = dot(&other.column, &best.column) / norm;
                other.column.iter_mut().zip(&best.column).for_each(|(own, theirs)| *own -= overlap * theirs);
                other.overlaps.push(overlap);
            }
            chosen.push(best);
        }
        let explained = plain_error - dot(&errors, &errors);
        errors.iter_mut().zip(leverage).for_each(|(error, leverage)| *error /= (1.0 - leverage).max(0.05));
        if dot(&errors, &errors) > MOST_ERROR * plain_error || explained < count * LEAST_SPREAD.powi(2) {
            return None;
        }
        // The weights so far are those of what each term has added to the ones before it.
        let mut terms = Vec::new();
        while let Some(Candidate { term, overlaps, .. }) = chosen.pop() {
            chosen
                .iter_mut()
                .zip(overlaps)
                .for_each(|(earlier, overlap)| earlier.term.weight -= term.weight * overlap);
            terms.insert(0, term);
        }
        let range =
            logs.iter().fold((f64::MAX, f64::MIN), |(least, most), log| (least.min(*log), most.max(*log)));
        Some((Self { terms, mean, range }, errors.into_iter().map(f64::exp).collect()))
    }

    pub fn predict(&self, traits: &[f32]) -> f64 {
        let log = self.mean + self.terms.iter().map(|term| term.weight * term.centred(traits)).sum::<f64>();
        let within = log.clamp(self.range.0, self.range.1);
        (within + DAMPING * ((log - within) / DAMPING).asinh()).exp()
    }

    /// The positions of the aspects that it goes by, the weightiest first. Some may repeat.
    pub fn aspects(&self) -> impl Iterator<Item = usize> {
        self.terms.iter().map(|term| term.aspect)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fit(seed: u64, count: usize, law: impl Fn(&[f32], f64) -> f64) -> Option<Model> {
        let mut random = fastrand::Rng::with_seed(seed);
        let kinds = [AspectKind::Number, AspectKind::Number, AspectKind::Label, AspectKind::Number];
        let aspects = kinds.map(|kind| Aspect { name: String::new(), kind });
        let rows = Vec::from_iter((0..count).map(|_| {
            let traits = [
                1.0 + 9.0 * random.f32(),
                1.0 + random.f32(),
                f32::from(random.u8(0..3)),
                random.f32() - 0.5,
            ];
            (traits, law(&traits, random.f64()))
        }));
        let rows = Vec::from_iter(rows.iter().map(|(traits, value)| (&traits[..], *value)));
        Model::fit(&aspects, &rows).map(|(model, _)| model)
    }

    #[test]
    fn finds_a_product_of_laws_and_carries_it_beyond_what_it_has_seen() {
        let law = |traits: &[f32], noise: f64| {
            f64::from(traits[0].powi(2) / traits[1] * if traits[2] == 1.0 { 3.0 } else { 1.0 })
                * (0.95 + noise / 10.0)
        };
        for seed in 0..20 {
            let model = fit(seed, 100, law).unwrap();
            for traits in [[3.0, 1.5, 1.0, 0.0], [8.0, 1.1, 2.0, f32::NAN], [15.0, 1.5, 0.0, 0.3]] {
                let ratio = model.predict(&traits) / law(&traits, 0.5);
                assert!((0.8..1.25).contains(&ratio), "seed {seed}, {traits:?}: {ratio}");
            }
        }
    }

    #[test]
    fn noise_seldom_passes_for_a_law() {
        for count in [6, 12, 40, 250] {
            let fooled =
                (0..200).filter(|seed| fit(*seed, count, |_, noise| (3.0 * noise).exp()).is_some()).count();
            assert!(fooled <= 6, "{fooled} of 200 with {count} observations");
        }
    }
}
