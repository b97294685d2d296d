//! Tasks that differ from each other, and the driver's answers to surveys about them.

use std::collections::BTreeMap;
use std::time::Duration;

use berth_core::learn::{Aspect, AspectKind, Observation, Survey, Surveyed, Traits};
use berth_core::{AttemptId, JobId, Outcome};

use crate::world::World;

/// What a task is like.
#[derive(Clone, Copy, Default)]
pub struct Nature {
    /// A number, and a label.
    pub traits: [f32; 2],
    /// Of its step's time.
    pub share: f64,
    pub peak_bytes: u64,
}

/// Of the jobs whose tasks are not made up from their indexes.
#[derive(Default)]
pub struct Natures(pub BTreeMap<JobId, Vec<Nature>>);

impl Natures {
    pub fn of(&self, AttemptId { job, index, .. }: AttemptId, may_differ: bool) -> Nature {
        let size = if may_differ && job.0 % 2 == 1 { 1 + index * 7 % 10 } else { 5 };
        let made_up =
            Nature { traits: [size as f32, 0.0], share: size as f64 / 5.0, peak_bytes: size * (90 << 20) };
        self.0.get(&job).map_or(made_up, |all| all[index as usize])
    }
}

impl World {
    pub fn answer(&self, Survey { subject, tasks, wants_past }: &Survey) -> Surveyed {
        let traits = |job, index| {
            Traits::from(self.natures.of(AttemptId { job, index, attempt: 1 }, self.has_quirks).traits)
        };
        let steps = &self.disk.jobs[&subject.job].steps;
        let is_plain = |job: &JobId| self.disk.jobs[job].steps.len() == 1;
        let is_kin =
            |job: JobId| is_plain(&job) && self.disk.jobs[&job].steps[0].0.program == steps[0].0.program;
        let attempts = self
            .disk
            .attempts
            .values()
            .filter(|record| *wants_past && is_plain(&subject.job) && is_kin(record.id.job));
        let mut past = Vec::from_iter(attempts.filter_map(|record| {
            let usage = record
                .usage
                .filter(|_| matches!(record.outcome, Some(Outcome::Exited(0) | Outcome::CutOff)))?;
            Some(Observation {
                traits: traits(record.id.job, record.id.index),
                wall: Duration::from_micros(usage.wall_us),
                power: None,
                peak_bytes: usage.max_rss_bytes,
                is_cut_short: record.outcome == Some(Outcome::CutOff),
                is_inherited: record.id.job != subject.job,
            })
        }));
        past = Vec::from_iter(past.iter().step_by(past.len() / Observation::KEPT + 1).cloned());
        let aspect = |(name, kind): (&str, _)| Aspect { name: name.into(), kind };
        Surveyed {
            aspects: [("{size}", AspectKind::Number), ("{kind}", AspectKind::Label)].map(aspect).into(),
            traits: tasks.ranges().flatten().map(|index| (index, traits(subject.job, index))).collect(),
            past,
        }
    }
}
