//! What the server asks its driver in order to learn, and what it tells users of the outcome.

use std::time::Duration;

use super::traits::{Aspect, Traits};
use crate::time::Power;
use crate::{IndexSet, StepId};

/// Tasks that are briefer than this on average gain nothing from being told apart.
pub const SLOW: Duration = Duration::from_millis(100);

/// A question for the store and the file system. Each must be answered, if only with nothing.
#[derive(Clone, Debug)]
pub struct Survey {
    /// The first part of the step in question. In a plain job that is the job's first.
    pub subject: StepId,
    /// Those whose traits are wanted. They may be in any of its parts.
    pub tasks: IndexSet,
    /// Set in a step's first survey, if [`crate::server::OpenJob::has_past`]. Traits are then wanted only if that past is slow,
    /// or the step has `--mem auto`. The step's tasks wait for this answer, up to a second.
    pub wants_past: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Surveyed {
    /// The same in every answer about one step. Empty if no traits were read.
    pub aspects: Vec<Aspect>,
    /// By index.
    pub traits: Vec<(u64, Traits)>,
    /// At most [`Observation::KEPT`], spread evenly over all that there are.
    pub past: Vec<Observation>,
}

/// An attempt that has succeeded or been cut off, and that began from the start.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    /// Empty if they are not known.
    pub traits: Traits,
    pub wall: Duration,
    pub power: Option<Power>,
    pub peak_bytes: u64,
    /// If so, the task takes longer than `wall`.
    pub is_cut_short: bool,
    /// Whether it is of an earlier job with the same command.
    pub is_inherited: bool,
}

impl Observation {
    /// Enough to show a kind of task that is one in fifty.
    pub const KEPT: usize = 256;
}

/// What is expected of a task, and why.
#[derive(Clone, Debug, Default, PartialEq, minicbor::Encode, minicbor::Decode)]
pub struct Prediction {
    /// The median.
    #[n(0)]
    pub typical: Duration,
    /// Nine in ten such tasks take a time between these.
    #[n(1)]
    pub range: (Duration, Duration),
    /// The names of the aspects that it goes by. With none, it is the same for all tasks of the step.
    #[n(2)]
    pub aspects: Vec<String>,
    /// How many finished tasks it rests on: of this job, and of earlier ones.
    #[n(3)]
    pub own: u64,
    #[n(4)]
    pub inherited: u64,
    /// How long the task had run when it was cut off, or has run so far.
    #[n(5)]
    pub at_least: Duration,
    /// With `--mem auto`: what it gets.
    #[n(6)]
    pub memory_bytes: Option<u64>,
}
