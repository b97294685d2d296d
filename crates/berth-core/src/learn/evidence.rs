//! The observations of one quantity that are kept, and the fit to them.

use std::cmp::Ordering;

use super::model::Model;
use super::spread::{Point, Spread};
use super::survey::Observation;
use super::traits::{Aspect, Traits};

/// With each new observation, the older ones lose so much of their weight. That follows a drift.
const FADING: f64 = 1.0 / 512.0;
const FADED: f64 = 1e-3;
/// All of an earlier job together count as so many tasks, until so many of the job's own have replaced them.
const INHERITED_WEIGHT: f64 = 8.0;
const OWN_SUFFICE: u64 = 64;
/// An observation is a surprise if it lies by this factor outside all that was expected.
const SURPRISE: f64 = 1.25;

/// Values that differ by less than this part count as equally alike.
const ALIKE: f64 = 0.01;
const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;

#[derive(Clone, Debug)]
pub struct Sample {
    /// Set while its traits may yet come.
    pub index: Option<u64>,
    pub traits: Option<Traits>,
    pub point: Point,
    pub is_inherited: bool,
}

#[derive(Default)]
pub struct Evidence {
    /// By value.
    samples: Vec<Sample>,
    /// How many exact observations there have been.
    pub own: u64,
    pub inherited: u64,
    surprises: u64,
    /// Spread evenly between 0 and 1, in place of a random number.
    draw: f64,
    pub fit: Option<Fit>,
}

pub struct Fit {
    pub plain: Spread,
    /// With the spread of values' ratios to its predictions.
    pub model: Option<(Model, Spread)>,
    /// Of the exact observations.
    pub largest: f64,
    /// Of `plain`, and of the ratios.
    pub means: (f64, f64),
}

impl Fit {
    /// A task's values are those of the spread times the scale.
    pub fn of(&self, traits: Option<&Traits>) -> (f64, &Spread) {
        self.model
            .as_ref()
            .zip(traits)
            .map_or((1.0, &self.plain), |((model, ratios), traits)| (model.predict(traits), ratios))
    }
}

impl Evidence {
    pub fn inherit(&mut self, samples: Vec<Sample>) {
        let weight = (INHERITED_WEIGHT / samples.len() as f64).min(1.0);
        for mut sample in samples {
            self.inherited += u64::from(!sample.point.is_lower_bound);
            sample.point.weight = weight;
            self.insert(sample);
        }
    }

    pub fn add(&mut self, sample: Sample) {
        let is_exact = !sample.point.is_lower_bound;
        self.own += u64::from(is_exact);
        if let Some((scale, spread)) =
            self.fit.as_ref().filter(|_| self.inherited > 0).map(|fit| fit.of(sample.traits.as_ref()))
        {
            let ratio = sample.point.value / scale;
            self.surprises += u64::from(
                ratio > spread.largest() * SURPRISE
                    || is_exact && ratio * SURPRISE < spread.exceeded_with(1.0),
            );
        }
        // The script or its data may have changed since.
        if self.inherited > 0
            && (self.own >= OWN_SUFFICE || self.surprises >= 2 && 3 * self.surprises >= self.own)
        {
            self.samples.retain(|sample| !sample.is_inherited);
            self.inherited = 0;
        }
        self.samples.iter_mut().for_each(|sample| sample.point.weight *= 1.0 - FADING);
        self.samples.retain(|sample| sample.point.weight > FADED);
        self.insert(sample);
    }

    /// When there are too many, the two that are most alike become one. So rare kinds of task stay known, also while
    /// only others run.
    fn insert(&mut self, sample: Sample) {
        let place = self.samples.partition_point(|other| other.point.value <= sample.point.value);
        self.samples.insert(place, sample);
        if self.samples.len() <= Observation::KEPT {
            return;
        }
        let pairs = self.samples.windows(2).map(|pair| (pair[0].point, pair[1].point));
        let losses = pairs.zip(0..).map(|((a, b), position)| {
            let loss = (b.value / a.value - 1.0 + ALIKE) * (a.weight + b.weight);
            (if a.is_lower_bound == b.is_lower_bound { loss } else { f64::MAX }, position)
        });
        let Some((_, first)) = losses.min_by(|a, b| a.0.total_cmp(&b.0)) else { return };
        // Each stays with a chance that follows its weight. If the newer always did, the common kinds of task would all be
        // recent and the rare ones old, and any trait that grows with time would seem to tell them apart.
        self.draw = (self.draw + GOLDEN_RATIO).fract();
        let [a, b] = [&self.samples[first], &self.samples[first + 1]];
        let is_poorer = |sample: &Sample| (sample.is_inherited, sample.traits.is_none());
        let keeps_first = match is_poorer(a).cmp(&is_poorer(b)) {
            Ordering::Equal => self.draw * (a.point.weight + b.point.weight) < a.point.weight,
            order => order.is_lt(),
        };
        let weight = self.samples.remove(first + usize::from(keeps_first)).point.weight;
        self.samples[first].point.weight += weight;
    }

    /// The tasks whose traits are missing.
    pub fn unexplained(&self) -> impl Iterator<Item = u64> {
        self.samples.iter().filter(|sample| sample.traits.is_none()).filter_map(|sample| sample.index)
    }

    pub fn explain(&mut self, traits_of: impl Fn(u64) -> Option<Traits>) {
        for sample in self.samples.iter_mut().filter(|sample| sample.traits.is_none()) {
            sample.traits = sample.index.and_then(&traits_of);
        }
    }

    pub fn traits(&self) -> impl Iterator<Item = &Traits> {
        self.samples.iter().filter_map(|sample| sample.traits.as_ref())
    }

    /// `running` are lower bounds, with weights that count tasks. Without `aspects` no model is tried.
    pub fn refit(&mut self, aspects: &[Aspect], mut running: Vec<Sample>) {
        let kept: f64 =
            self.samples.iter().filter(|sample| !sample.is_inherited).map(|sample| sample.point.weight).sum();
        let share = if self.own > 0 { (kept / self.own as f64).min(1.0) } else { 1.0 };
        running.iter_mut().for_each(|sample| sample.point.weight *= share);
        let all = Vec::from_iter(self.samples.iter().chain(&running));
        let exact = all.iter().filter(|sample| !sample.point.is_lower_bound);
        let largest = exact.map(|sample| sample.point.value).fold(0.0, f64::max);
        let mean = |spread: &Spread| spread.parts::<64>().iter().sum::<f64>() / 64.0;
        self.fit = Spread::of(all.iter().map(|sample| sample.point).collect()).map(|plain| {
            let model = fit_model(aspects, &all, plain.exceeded_with(0.5).min(largest));
            let means = (mean(&plain), model.as_ref().map_or(1.0, |(_, ratios)| mean(ratios)));
            Fit { plain, model, largest, means }
        });
    }
}

fn fit_model(aspects: &[Aspect], all: &[&Sample], median: f64) -> Option<(Model, Spread)> {
    aspects.first()?;
    let known = all.iter().filter_map(|sample| Some((&sample.traits.as_ref()?[..], sample.point)));
    let (bounds, exact): (Vec<_>, Vec<_>) = known.partition(|(_, point)| point.is_lower_bound);
    let mut rows = Vec::from_iter(exact.iter().map(|(traits, point)| (*traits, point.value)));
    let first = Model::fit(aspects, &rows);
    // A task that has outlasted its prediction shows where the long ones are before any of them has ended. It is taken
    // to overrun by as much again, up to twice its age.
    for (traits, Point { value, .. }) in &bounds {
        let overrun = value / first.as_ref().map_or(median, |(model, _)| model.predict(traits));
        rows.extend((overrun > 1.0).then_some((*traits, value * overrun.min(2.0))));
    }
    let (model, ratios) =
        if rows.len() > exact.len() { Model::fit(aspects, &rows).or(first) } else { first }?;
    let of_exact = exact.iter().zip(ratios).map(|((_, point), value)| Point { value, ..*point });
    let of_bounds =
        bounds.iter().map(|(traits, point)| Point { value: point.value / model.predict(traits), ..*point });
    let spread = Spread::of(of_exact.chain(of_bounds).collect())?;
    Some((model, spread))
}
