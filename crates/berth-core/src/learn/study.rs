//! All that is learned of one step.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use super::endgame::Endgame;
use super::estimate::Estimate;
use super::evidence::{Evidence, Sample};
use super::probes::Probing;
use super::spread::Point;
use super::survey::{Observation, Prediction, SLOW, Surveyed};
use super::traits::{Aspect, Traits};
use crate::IndexSet;
use crate::state::rung_for;
use crate::time::{Power, between, seconds};

/// Fewer finished tasks say too little about the spread.
pub const FEWEST: u64 = 3;
/// So many of the running tasks speak for all.
const WATCHED: usize = 256;
/// On top of the memory that all but one task in fifty get by with; and the same while few have shown theirs.
const MEMORY_MARGINS: [f64; 2] = [1.1, 1.5];
#[derive(Default)]
pub struct Study {
    durations: Evidence,
    /// With `--mem auto`.
    peaks: Option<Evidence>,
    /// Since the last fit. Of brief tasks there may be very many, and the first speak for the rest.
    news: Vec<(u64, Observation)>,
    /// When some of the running tasks started.
    running: BTreeMap<u64, u64>,
    /// Durations are kept as they would be at this power: the first that was known.
    power: Option<Power>,
    aspects: Vec<Aspect>,
    /// Of the unfinished tasks that have been surveyed.
    traits: BTreeMap<u64, Traits>,
    probing: Probing,
}

impl Study {
    pub fn learn_memory(&mut self) {
        self.peaks.get_or_insert_default();
    }

    pub fn learns_memory(&self) -> bool {
        self.peaks.is_some()
    }

    pub fn note_start(&mut self, index: u64, unix_ms: u64) {
        if self.running.len() < WATCHED {
            self.running.insert(index, unix_ms);
        }
    }

    pub fn note_end(&mut self, index: u64, observation: Option<Observation>) {
        self.running.remove(&index);
        if let Some(mut observation) = observation.filter(|_| self.news.len() < Observation::KEPT) {
            self.traits.get(&index).into_iter().for_each(|traits| observation.traits = traits.clone());
            self.news.push((index, observation));
        }
    }

    /// For an attempt that has run out of memory.
    pub fn note_outgrown(&mut self, index: u64, peak_bytes: u64) {
        let point = Point { value: peak_bytes.max(1) as f64, weight: 1.0, is_lower_bound: true };
        let sample = Sample {
            index: Some(index),
            traits: self.traits.get(&index).cloned(),
            point,
            is_inherited: false,
        };
        self.peaks.get_or_insert_default().add(sample);
    }

    /// For tasks that will not run again.
    pub fn forget(&mut self, indexes: Range<u64>) {
        while let Some((&index, _)) = self.traits.range(indexes.clone()).next() {
            self.traits.remove(&index);
        }
    }

    /// As a sample of durations, and of peaks.
    fn samples(&mut self, index: Option<u64>, observation: &Observation) -> (Sample, Option<Sample>) {
        let &Observation { wall, power, peak_bytes, is_cut_short: is_lower_bound, is_inherited, .. } =
            observation;
        self.power = self.power.or(power);
        let speed = power.zip(self.power).map_or(1.0, |(own, usual)| own.0.as_f64() / usual.0.as_f64());
        let traits = Some(&observation.traits).filter(|traits| !traits.is_empty());
        let sample = |value| Sample {
            index,
            traits: traits.cloned(),
            point: Point { value, weight: 1.0, is_lower_bound },
            is_inherited,
        };
        let peak = (self.learns_memory() && !is_lower_bound).then(|| sample(peak_bytes.max(1 << 20) as f64));
        (sample(wall.as_secs_f64().max(1e-6) * speed), peak)
    }

    fn add(&mut self, index: Option<u64>, observation: &Observation) {
        let (duration, peak) = self.samples(index, observation);
        self.durations.add(duration);
        self.peaks.iter_mut().zip(peak).for_each(|(peaks, peak)| peaks.add(peak));
    }

    fn take_in_news(&mut self) {
        std::mem::take(&mut self.news)
            .iter()
            .for_each(|(index, observation)| self.add(Some(*index), observation));
    }

    /// The finished tasks whose traits a survey should bring.
    pub fn unexplained(&mut self) -> IndexSet {
        self.take_in_news();
        let of_peaks = self.peaks.iter().flat_map(Evidence::unexplained);
        self.durations.unexplained().chain(of_peaks).map(|index| index..index + 1).collect()
    }

    pub fn take_in(&mut self, Surveyed { aspects, traits, past }: Surveyed, unfinished: &IndexSet) {
        self.take_in_news();
        if !aspects.is_empty() {
            self.aspects = aspects;
        }
        let mut traits = BTreeMap::from_iter(traits);
        for evidence in [&mut self.durations].into_iter().chain(&mut self.peaks) {
            evidence.explain(|index| traits.get(&index).cloned());
        }
        traits.retain(|index, _| unfinished.contains(*index));
        self.traits.append(&mut traits);
        let (inherited, own): (Vec<_>, Vec<_>) =
            past.iter().partition(|observation| observation.is_inherited);
        let (durations, peaks): (Vec<_>, Vec<_>) =
            inherited.into_iter().map(|observation| self.samples(None, observation)).unzip();
        self.durations.inherit(durations);
        self.peaks.iter_mut().for_each(|own| own.inherit(peaks.iter().flatten().cloned().collect()));
        own.into_iter().for_each(|observation| self.add(None, observation));
    }

    pub fn has_news(&self) -> bool {
        !self.news.is_empty()
    }

    /// Whether so much has come in, beside what is known, that it should not wait.
    pub fn has_much_news(&self) -> bool {
        let known = self.durations.own;
        known < Observation::KEPT as u64 && 4 * self.news.len() as u64 > known
    }

    /// So many tasks run now.
    pub fn refit(&mut self, running: u64, now_ms: u64) {
        self.take_in_news();
        let weight = (running as f64 / self.running.len() as f64).max(1.0);
        // The newest may have ended, with their reports still on the way.
        let ages = self
            .running
            .iter()
            .map(|(index, started_ms)| (index, between(*started_ms, now_ms).saturating_sub(SLOW)));
        let bounds = ages.filter(|(_, age)| !age.is_zero()).map(|(index, age)| Sample {
            index: None,
            traits: self.traits.get(index).cloned(),
            point: Point { value: age.as_secs_f64(), weight, is_lower_bound: true },
            is_inherited: false,
        });
        self.durations.refit(&self.aspects, bounds.collect());
        self.peaks.iter_mut().for_each(|peaks| peaks.refit(&self.aspects, Vec::new()));
    }

    /// Over all its tasks, as far as is known. While none has ended, the age of the oldest.
    pub fn mean(&self, now_ms: u64) -> Duration {
        let oldest = || self.running.values().min().map(|started_ms| between(*started_ms, now_ms));
        self.durations.fit.as_ref().map(|fit| seconds(fit.means.0)).or_else(oldest).unwrap_or_default()
    }

    fn is_borrowed(&self) -> bool {
        self.durations.own < FEWEST
    }

    /// Without an index, of any task of the step.
    pub fn estimate(&self, index: Option<u64>) -> Option<Estimate<'_>> {
        let fit =
            self.durations.fit.as_ref().filter(|_| self.durations.own + self.durations.inherited >= FEWEST);
        let (scale, spread) = fit?.of(index.and_then(|index| self.traits.get(&index)));
        Some(Estimate { scale, spread, at_least: 0.0, power: self.power, is_borrowed: self.is_borrowed() })
    }

    /// Whether its tasks' traits say how long they take.
    pub fn tells_apart(&self) -> bool {
        self.durations.fit.as_ref().is_some_and(|fit| fit.model.is_some())
    }

    /// What tasks are ordered by: the model's prediction in seconds, or more for one that is known to be longer.
    pub fn length(&self, index: u64, at_least: Duration) -> Option<f64> {
        let (model, _) = self.durations.fit.as_ref()?.model.as_ref()?;
        Some(model.predict(self.traits.get(&index)?).max(at_least.as_secs_f64()))
    }

    /// So much time on a core of this power, in the seconds of [`Self::length`].
    pub fn as_length(&self, time: Duration, power: Option<Power>) -> f64 {
        time.as_secs_f64()
            * power.zip(self.power).map_or(1.0, |(own, usual)| own.0.as_f64() / usual.0.as_f64())
    }

    /// The time that these tasks are expected to take one after another, in seconds, and the longest of them.
    pub fn total(&self, indexes: Range<u64>) -> Option<(f64, f64)> {
        let fit = self.durations.fit.as_ref()?;
        let (mut rest, mut sum, mut longest) = (indexes.end - indexes.start, 0.0, 0.0);
        if let Some((model, _)) = &fit.model {
            for length in self.traits.range(indexes).map(|(_, traits)| model.predict(traits) * fit.means.1) {
                (rest, sum, longest) = (rest - 1, sum + length, f64::max(longest, length));
            }
        }
        Some((sum + rest as f64 * fit.means.0, longest.max(if rest > 0 { fit.means.0 } else { 0.0 })))
    }

    /// Over the unfinished tasks, as far as they are told apart.
    pub fn mean_of_surveyed(&self) -> Option<Duration> {
        let fit = self.durations.fit.as_ref()?;
        let some = self.traits.values().step_by(self.traits.len() / 64 + 1);
        let lengths = Vec::from_iter(
            some.filter_map(|traits| Some(fit.model.as_ref()?.0.predict(traits) * fit.means.1)),
        );
        Some(seconds(if lengths.is_empty() {
            fit.means.0
        } else {
            lengths.iter().sum::<f64>() / lengths.len() as f64
        }))
    }

    pub fn endgame(&self, lengths: &[f64], takers: usize) -> Option<Endgame> {
        let fit = self.durations.fit.as_ref()?;
        Endgame::new(lengths, takers, &fit.model.as_ref()?.1, fit.largest)
    }

    pub fn surveyed_count(&self) -> usize {
        self.traits.len()
    }

    pub fn surveyed(&self, indexes: Range<u64>) -> impl Iterator<Item = u64> {
        self.traits.range(indexes).map(|(index, _)| *index)
    }

    /// Of the tasks that wait, those that should be tried early. So many run at once.
    pub fn choose_probes(&mut self, waits: impl Fn(u64) -> bool, running: u64) -> BTreeSet<u64> {
        let of_running = self.running.keys().filter_map(|index| self.traits.get(index));
        let tried = Vec::from_iter(self.durations.traits().chain(of_running));
        let waiting = Vec::from_iter(
            self.traits.iter().map(|(index, traits)| (*index, traits)).filter(|(index, _)| waits(*index)),
        );
        self.probing.choose(&self.aspects, &tried, &waiting, running)
    }

    /// With `--mem auto`: what a task should get. Without an index, any task of the step.
    pub fn memory_for(&self, index: Option<u64>) -> Option<u64> {
        let peaks = self.peaks.as_ref()?;
        let (scale, spread) = peaks.fit.as_ref()?.of(index.and_then(|index| self.traits.get(&index)));
        let margin = MEMORY_MARGINS[usize::from(peaks.own + peaks.inherited < 2 * FEWEST)];
        Some(rung_for(scale * spread.exceeded_with(0.02).min(spread.largest()) * margin))
    }

    pub fn tells_memory_apart(&self) -> bool {
        self.peaks.as_ref().and_then(|peaks| peaks.fit.as_ref()).is_some_and(|fit| fit.model.is_some())
    }

    pub fn prediction(&self, index: u64, at_least: Duration) -> Option<Prediction> {
        let estimate = self.estimate(Some(index))?.beyond(at_least);
        let model = self.durations.fit.as_ref()?.model.as_ref().filter(|_| self.traits.contains_key(&index));
        let mut aspects = Vec::new();
        for name in
            model.into_iter().flat_map(|(model, _)| model.aspects()).map(|aspect| &self.aspects[aspect].name)
        {
            aspects.extend((!aspects.contains(name)).then(|| name.clone()));
        }
        let (typical, Evidence { own, inherited, .. }) = (estimate.quantile(0.5), &self.durations);
        let range = (estimate.quantile(0.05), estimate.high().max(typical));
        Some(Prediction {
            typical,
            range,
            aspects,
            own: *own,
            inherited: *inherited,
            at_least,
            memory_bytes: None,
        })
    }
}
