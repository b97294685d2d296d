//! The parts into which the time of a core or a GPU is divided. Every second is in exactly one.

use std::ops::{AddAssign, Index, IndexMut};

use berth_wire::ledger::{Ending, Entry};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Used,
    Idle,
    Unmeasured,
    Running,
    Gambled,
    Outgrown,
    Failed,
    CutOff,
    Cancelled,
    Forgotten,
    Unassigned,
}

impl Part {
    pub const ALL: [Self; 11] = [
        Self::Used,
        Self::Idle,
        Self::Unmeasured,
        Self::Running,
        Self::Gambled,
        Self::Outgrown,
        Self::Failed,
        Self::CutOff,
        Self::Cancelled,
        Self::Forgotten,
        Self::Unassigned,
    ];

    /// Its name in JSON and CSS, its name for people, and what it is.
    fn words(self) -> [&'static str; 3] {
        match self {
            Self::Used => ["used", "used", "busy in attempts that succeeded or were continued"],
            Self::Idle => ["idle", "held but idle", "held by those attempts, and not busy"],
            Self::Unmeasured => {
                ["unmeasured", "held, use unknown", "held by attempts that succeeded, and not measured"]
            }
            Self::Running => ["running", "still running", "held by attempts that have not ended"],
            Self::Gambled => ["gambled", "gambles cut off", "held by attempts that started on a chance"],
            Self::Outgrown => ["outgrown", "outgrew memory", "held by attempts that went again with more"],
            Self::Failed => ["failed", "failed", "held by attempts that failed"],
            Self::CutOff => ["cut_off", "cut off", "held by attempts that lost their worker"],
            Self::Cancelled => ["cancelled", "cancelled", "held by attempts that were cancelled"],
            Self::Forgotten => ["forgotten", "forgotten jobs", "held by jobs that have been forgotten"],
            Self::Unassigned => ["unassigned", "unassigned", "on a worker, and held by no task"],
        }
    }

    pub fn key(self) -> &'static str {
        self.words()[0]
    }

    pub fn label(self) -> &'static str {
        self.words()[1]
    }

    pub fn meaning(self) -> &'static str {
        self.words()[2]
    }
}

/// Seconds of a core or a GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Parts([f64; Part::ALL.len()]);

impl Parts {
    /// Of one attempt. Two threads on a core, or an unbound task, can be busier than what was held.
    pub fn of(entry: &Entry, held_s: f64, busy_s: Option<f64>) -> Self {
        let mut parts = Self::default();
        let rest = match (entry.ending, busy_s) {
            (Ending::Succeeded | Ending::Checkpointed, Some(busy_s)) => {
                parts[Part::Used] = busy_s.min(held_s);
                Part::Idle
            }
            (Ending::Succeeded | Ending::Checkpointed, None) => Part::Unmeasured,
            (Ending::Running, _) => Part::Running,
            (Ending::CutOff, _) if entry.is_excused => Part::Gambled,
            (Ending::OutOfMemory, _) if entry.is_excused => Part::Outgrown,
            (Ending::Failed | Ending::TimedOut | Ending::OutOfMemory, _) => Part::Failed,
            (Ending::CutOff | Ending::Lost, _) => Part::CutOff,
            (Ending::Cancelled, _) => Part::Cancelled,
        };
        parts[rest] = held_s - parts[Part::Used];
        parts
    }

    pub fn total(&self) -> f64 {
        self.0.iter().sum()
    }

    /// From 0 to 1.
    pub fn share(&self, part: Part) -> f64 {
        if self[part] > 0.0 { self[part] / self.total() } else { 0.0 }
    }

    pub fn add_scaled(&mut self, other: &Self, factor: f64) {
        self.0.iter_mut().zip(&other.0).for_each(|(ours, theirs)| *ours += theirs * factor);
    }

    /// Makes what is missing of `whole_s` unassigned.
    pub fn fill_up_to(&mut self, whole_s: f64) {
        self[Part::Unassigned] += (whole_s - self.total()).max(0.0);
    }

    /// Divides `units` among the parts so that the rounded figures add up too: those that lose most
    /// by rounding down get what is left.
    pub fn apportion(&self, units: u64) -> [u64; Part::ALL.len()] {
        let exact = Part::ALL.map(|part| self.share(part) * units as f64);
        let mut rounded = exact.map(|exact| exact as u64);
        let mut order: Vec<usize> = (0..exact.len()).filter(|part| exact[*part] > 0.0).collect();
        order.sort_by(|one, other| exact[*other].fract().total_cmp(&exact[*one].fract()));
        let left = units.saturating_sub(rounded.iter().sum());
        order.into_iter().take(left as usize).for_each(|part| rounded[part] += 1);
        rounded
    }
}

impl Index<Part> for Parts {
    type Output = f64;

    fn index(&self, part: Part) -> &f64 {
        &self.0[part as usize]
    }
}

impl IndexMut<Part> for Parts {
    fn index_mut(&mut self, part: Part) -> &mut f64 {
        &mut self.0[part as usize]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Time {
    pub cores: Parts,
    pub gpus: Parts,
}

impl AddAssign<&Self> for Time {
    fn add_assign(&mut self, other: &Self) {
        self.cores.add_scaled(&other.cores, 1.0);
        self.gpus.add_scaled(&other.gpus, 1.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounded_parts_add_up() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut parts = Parts(std::array::from_fn(|_| random.f64() * f64::from(random.u8(0..2))));
            parts[Part::Used] += 1e-9;
            let rounded = parts.apportion(100);
            assert_eq!(rounded.iter().sum::<u64>(), 100);
            for part in Part::ALL {
                assert!((rounded[part as usize] as f64 - 100.0 * parts.share(part)).abs() < 1.0);
            }
        }
    }
}
