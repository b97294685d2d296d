//! The states of a task, and the one rule by which an attempt's outcome leads to the next.

use std::ops::{AddAssign, Index, IndexMut, SubAssign};
use std::time::Duration;

use minicbor::{Decode, Encode};

use crate::job::{Intake, Plan};
use crate::{Outcome, Usage};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
#[cbor(index_only)]
pub enum State {
    #[n(0)]
    Waiting,
    #[n(1)]
    Running,
    #[n(2)]
    Succeeded,
    #[n(3)]
    Failed,
    #[n(4)]
    Cancelled,
    /// Something that it came after did not succeed.
    #[n(5)]
    Skipped,
}

impl State {
    pub const ALL: [Self; 6] =
        [Self::Waiting, Self::Running, Self::Succeeded, Self::Failed, Self::Cancelled, Self::Skipped];

    pub fn name(self) -> &'static str {
        ["waiting", "running", "succeeded", "failed", "cancelled", "skipped"][self as usize]
    }

    pub fn from_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| state.name() == name)
    }

    /// Whether it has ended without success.
    pub fn is_setback(self) -> bool {
        self.is_final() && self != Self::Succeeded
    }

    pub fn is_final(self) -> bool {
        !matches!(self, Self::Waiting | Self::Running)
    }
}

/// How many tasks are in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Encode, Decode)]
#[cbor(transparent)]
pub struct Counts(#[n(0)] [u64; 6]);

impl Counts {
    pub fn waiting(count: u64) -> Self {
        Self([count, 0, 0, 0, 0, 0])
    }

    pub fn total(&self) -> u64 {
        self.0.iter().sum()
    }

    pub fn unfinished(&self) -> u64 {
        self[State::Waiting] + self[State::Running]
    }

    pub fn all_succeeded(&self) -> bool {
        self[State::Succeeded] == self.total()
    }

    pub fn shift(&mut self, from: State, to: State, count: u64) {
        self[from] -= count;
        self[to] += count;
    }

    /// The state of the whole: what is still going on, else the worst that happened.
    pub fn state(&self) -> State {
        let by_weight = [State::Running, State::Waiting, State::Failed, State::Cancelled, State::Skipped];
        by_weight.into_iter().find(|state| self[*state] > 0).unwrap_or(State::Succeeded)
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own += other);
    }
}

impl SubAssign for Counts {
    fn sub_assign(&mut self, other: Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own -= other);
    }
}

impl std::iter::Sum for Counts {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        let mut sum = Self::default();
        parts.for_each(|part| sum += part);
        sum
    }
}

impl Index<State> for Counts {
    type Output = u64;

    fn index(&self, state: State) -> &u64 {
        &self.0[state as usize]
    }
}

impl IndexMut<State> for Counts {
    fn index_mut(&mut self, state: State) -> &mut u64 {
        &mut self.0[state as usize]
    }
}

/// Memory is given in steps, since each different amount makes a class: from 16 MiB, four to each doubling.
pub(crate) fn rung_for(bytes: f64) -> u64 {
    const LEAST: f64 = (16 << 20) as f64;
    let rung = ((bytes / LEAST).max(1.0).log2() * 4.0 - 1e-6).ceil();
    (LEAST * (rung / 4.0).exp2()) as u64 >> 20 << 20
}

/// A task's past. Tasks with the same past share one range, so none needs a record of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Encode, Decode)]
pub struct Tries {
    #[n(0)]
    pub attempts: u32,
    /// Attempts that spent a retry.
    #[n(1)]
    pub failures: u32,
    /// Attempts that lost their worker or their allocation.
    #[n(2)]
    pub requeues: u32,
    /// The longest that it has run before being cut off, rounded up. It needs at least that.
    #[n(3)]
    #[cbor(default)]
    pub at_least_s: u64,
    /// Which of its job's [`crate::job::Amendments`] its next attempt runs under.
    #[n(4)]
    #[cbor(default)]
    pub amendment: u32,
    /// Attempts that ended at a checkpoint.
    #[n(5)]
    #[cbor(default)]
    pub continues: u32,
    /// Attempts that count against no limit: gambles that were cut off, those that outgrew a guess of their memory, and
    /// failures on a sick worker.
    #[n(6)]
    #[cbor(default)]
    pub excused: u32,
    /// With `--mem auto`: what its own attempts have shown that it needs.
    #[n(7)]
    #[cbor(default)]
    pub least_bytes: u64,
    /// With `--mem auto`: what its next attempt gets. 0 while nothing is known.
    #[n(8)]
    #[cbor(default)]
    pub memory_bytes: u64,
}

impl Tries {
    /// The number of the attempt that comes next.
    pub fn attempt(self) -> u32 {
        self.attempts + 1
    }

    /// Whether its next attempt asks for just what was submitted.
    pub fn has_plain_terms(self) -> bool {
        self.amendment == 0 && self.memory_bytes == 0
    }

    pub fn at_least(self) -> Duration {
        Duration::from_secs(self.at_least_s)
    }

    /// Whether the task had come to an end, and a resume or `job retry` has opened it again.
    pub fn is_reopened(self, plan: &Plan) -> bool {
        self.attempts > self.failures + self.requeues + self.continues + self.excused
            || self.requeues > plan.max_requeues
    }

    /// Notes how long an attempt ran before it was cut off. One that checkpoints needs less next time.
    pub fn note_cut_off(&mut self, wall_us: u64, plan: &Plan) {
        if !plan.timing.checkpoints() {
            self.at_least_s = self.at_least_s.max(wall_us.div_ceil(1_000_000));
        }
    }

    /// Notes the peak of an attempt that has run out of the memory that it was given.
    pub fn note_outgrown(&mut self, given_bytes: u64, peak_bytes: u64) {
        let needed = (2.0 * given_bytes as f64).max(1.25 * peak_bytes as f64);
        let more_bytes = if needed > 0.0 { rung_for(needed) } else { 0 };
        self.least_bytes = self.least_bytes.max(more_bytes);
    }

    /// The state that a task is in after its next attempt ends so, and its past from then on.
    pub fn after(mut self, outcome: &Outcome, usage: Usage, plan: &Plan, is_excused: bool) -> (State, Self) {
        self.attempts += 1;
        if *outcome == Outcome::CutOff {
            self.note_cut_off(usage.wall_us, plan);
        }
        let again = match outcome {
            Outcome::Exited(0) => return (State::Succeeded, self),
            Outcome::Cancelled => return (State::Cancelled, self),
            _ if is_excused => {
                self.excused += 1;
                if *outcome == Outcome::OutOfMemory {
                    self.note_outgrown(self.memory_bytes, usage.max_rss_bytes);
                }
                true
            }
            Outcome::Continued => {
                self.continues += 1;
                self.continues <= plan.max_continues.unwrap_or(Plan::DEFAULT_MAX_CONTINUES)
            }
            Outcome::Interrupted | Outcome::Lost | Outcome::CutOff => {
                self.requeues += 1;
                self.requeues <= plan.max_requeues
            }
            Outcome::Exited(_)
            | Outcome::Signalled(_)
            | Outcome::TimedOut
            | Outcome::OutOfMemory
            | Outcome::CouldNotStart(_) => {
                self.failures += 1;
                self.failures <= plan.retries
            }
        };
        (if again { State::Waiting } else { State::Failed }, self)
    }
}

impl Intake {
    /// The state of a job as a whole.
    pub fn state(self, counts: &Counts) -> State {
        match (self, counts.state()) {
            (Self::Open, state) if state.is_final() => State::Waiting,
            (Self::CutShort, State::Succeeded) => State::Cancelled,
            (_, state) => state,
        }
    }
}
