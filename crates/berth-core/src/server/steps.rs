//! The steps of an unfinished job. A workflow may have millions, so one with which nothing is
//! happening takes a few dozen bytes.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::Arc;

use super::classes::ClassId;
use super::records::Progress;
use crate::job::{Outline, Plan};
use crate::{Counts, State, Tries};

pub(super) struct StepState {
    /// See [`Outline::terms`].
    pub terms: Arc<Plan>,
    pub indexes: Range<u64>,
    /// That of its tasks that have no amendment.
    pub class: ClassId,
    /// How many of the steps and jobs that it comes after it still waits for, and one for a hold of its job.
    pub blockers: u32,
    stage: Stage,
}

enum Stage {
    Untouched,
    Begun(Box<Progress>),
    /// Its counts are in the store. Here all its tasks count as being in the state of the whole.
    Over(State),
}

impl StepState {
    pub fn new(terms: Arc<Plan>, indexes: Range<u64>, class: ClassId, progress: Option<Progress>) -> Self {
        let stage = progress.map_or(Stage::Untouched, |progress| Stage::Begun(Box::new(progress)));
        Self { terms, indexes, class, blockers: 0, stage }
    }

    pub fn counts(&self) -> Counts {
        let mut counts =
            Counts::waiting(if self.terms.is_dropped { 0 } else { self.indexes.end - self.indexes.start });
        match &self.stage {
            Stage::Untouched => {}
            Stage::Begun(progress) => counts = progress.counts,
            Stage::Over(state) => counts.shift(State::Waiting, *state, counts.total()),
        }
        counts
    }

    pub fn closed(&self) -> Option<State> {
        if let Stage::Begun(progress) = &self.stage { progress.closed } else { None }
    }

    /// How many tasks it could lend, by their past.
    pub fn unlent_counts(&self) -> Vec<(Tries, u64)> {
        match &self.stage {
            Stage::Untouched => vec![(Tries::default(), self.counts().total())],
            Stage::Begun(progress) => {
                progress.unlent.iter().map(|(tries, set)| (*tries, set.len())).collect()
            }
            Stage::Over(_) => Vec::new(),
        }
    }

    /// Gives one that is over its true counts again, from the store.
    pub fn restore(&mut self, stored: Option<&Progress>) {
        if let (Stage::Over(_), Some(stored)) = (&self.stage, stored) {
            self.stage = Stage::Begun(Box::new(stored.clone()));
        }
    }

    /// Whether it has tasks that may yet run, but not before others have.
    pub fn is_blocked(&self) -> bool {
        self.blockers > 0 && self.counts().unfinished() > 0
    }

    pub fn progress(&self) -> Cow<'_, Progress> {
        match &self.stage {
            Stage::Untouched => Cow::Owned(Progress::new(self.indexes.clone())),
            Stage::Begun(progress) => Cow::Borrowed(progress),
            Stage::Over(_) => Cow::Owned(Progress { counts: self.counts(), ..Progress::default() }),
        }
    }

    pub fn progress_mut(&mut self) -> &mut Progress {
        if !matches!(self.stage, Stage::Begun(_)) {
            self.stage = Stage::Begun(Box::new(self.progress().into_owned()));
        }
        let Stage::Begun(progress) = &mut self.stage else { unreachable!("it has just been begun") };
        progress
    }

    /// Only once its progress has been handed to the store.
    pub fn shrink_if_over(&mut self) {
        if self.counts().unfinished() == 0 {
            self.stage = Stage::Over(self.counts().state());
        }
    }
}

/// For each step of a job, the positions of those that need it.
#[derive(Default)]
pub(super) struct Dependents {
    /// Those of a step lie between its bound and the next.
    bounds: Vec<u32>,
    positions: Vec<u32>,
}

impl Dependents {
    pub fn of(outline: &Outline) -> Self {
        let count = outline.step_count();
        let edges = || {
            (0..count)
                .flat_map(|step| outline.needs(step).iter().map(move |need| (*need as usize, step as u32)))
        };
        if edges().next().is_none() {
            return Self::default();
        }
        let mut bounds = vec![0; count + 1];
        edges().for_each(|(need, _)| bounds[need] += 1);
        (1..=count).for_each(|step| bounds[step] += bounds[step - 1]);
        // Each step's part is filled from its end, which leaves the bound at its start.
        let mut positions = vec![0; bounds[count] as usize];
        for (need, step) in edges().rev() {
            bounds[need] -= 1;
            positions[bounds[need] as usize] = step;
        }
        Self { bounds, positions }
    }

    pub fn get(&self, position: u32) -> &[u32] {
        match self.bounds.get(position as usize..) {
            Some([start, end, ..]) => &self.positions[*start as usize..*end as usize],
            _ => &[],
        }
    }
}
