//! Probes: tasks that start early because they are unlike all that have been tried. In a sorted table, the long ones
//! would else be found last. They come in pairs, since no term of the model rests on one task.

use std::collections::BTreeSet;

use super::traits::{Aspect, AspectKind, Traits};

/// A number that is by this factor outside those that have been tried is worth a probe.
const UNTRIED: f32 = 1.5;
const MOST_PAIRS: usize = 16;
/// Where most numbers lie outside those tried, so many places between them are probed too; but no more than one for so
/// many tasks that run at once.
const MOST_BETWEEN: u64 = 7;
const RUNNING_FOR_ONE: u64 = 8;

#[derive(Default)]
pub struct Probing {
    /// By aspect: the labels for which probes have been chosen, or the places among its numbers.
    done: BTreeSet<(usize, u32)>,
}

/// A task's value in one aspect, and its index.
type Valued = (f32, u64);

/// `waiting` ascends. Each pair comes with what it stands for.
fn pairs<'a>(
    kind: AspectKind,
    tried: &[f32],
    waiting: &'a [Valued],
    running: u64,
) -> Vec<(u32, &'a [Valued])> {
    let range = tried.iter().copied().reduce(f32::min).zip(tried.iter().copied().reduce(f32::max));
    let Some((least, most)) = range.filter(|_| waiting.len() >= 2) else { return Vec::new() };
    let (levels, last) = (waiting.chunk_by(|a, b| a.0 == b.0), waiting.len() - 2);
    match kind {
        AspectKind::Label if levels.clone().count() <= MOST_PAIRS => {
            let new = levels.filter(|level| !tried.contains(&level[0].0));
            new.map(|level| (level[0].0.to_bits(), &level[..level.len().min(2)])).collect()
        }
        AspectKind::Label | AspectKind::Id => Vec::new(),
        AspectKind::Number => {
            let outside = waiting.iter().filter(|(value, _)| !(least..=most).contains(value)).count();
            let is_sorted = 2 * outside > waiting.len();
            let ends = [(0, waiting[0].0 * UNTRIED < least), (last, waiting[last + 1].0 > most * UNTRIED)];
            let parts = MOST_BETWEEN.min(running / RUNNING_FOR_ONE) as usize + 1;
            let between = (1..parts).map(|part| (last * part / parts, is_sorted));
            let places =
                (0..).zip(ends.into_iter().chain(between)).filter(|(_, (_, is_untried))| *is_untried);
            places.map(|(key, (place, _))| (key, &waiting[place..place + 2])).collect()
        }
    }
}

impl Probing {
    pub fn choose(
        &mut self,
        aspects: &[Aspect],
        tried: &[&Traits],
        waiting: &[(u64, &Traits)],
        running: u64,
    ) -> BTreeSet<u64> {
        let mut probes = BTreeSet::new();
        for (aspect, Aspect { kind, .. }) in aspects.iter().enumerate() {
            let value = |traits: &Traits| traits.get(aspect).copied().filter(|value| value.is_finite());
            let tried = Vec::from_iter(tried.iter().copied().filter_map(value));
            let mut waiting =
                Vec::from_iter(waiting.iter().filter_map(|(index, traits)| Some((value(traits)?, *index))));
            waiting.sort_by(|a, b| a.0.total_cmp(&b.0));
            for (key, pair) in pairs(*kind, &tried, &waiting, running) {
                if probes.len() < 2 * MOST_PAIRS && self.done.insert((aspect, key)) {
                    probes.extend(pair.iter().map(|(_, index)| *index));
                }
            }
        }
        probes
    }
}
