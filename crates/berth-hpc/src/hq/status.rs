//! The states of jobs and tasks, by HyperQueue's names.

use berth_core::State;
use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Status {
    Waiting,
    Running,
    Finished,
    Failed,
    Canceled,
    /// No job or task is ever in these two.
    Aborted,
    Opened,
}

impl Status {
    pub const IN_USE: [Self; 5] =
        [Self::Waiting, Self::Running, Self::Finished, Self::Failed, Self::Canceled];

    pub fn of(state: State) -> Self {
        match state {
            State::Waiting => Self::Waiting,
            State::Running => Self::Running,
            State::Succeeded => Self::Finished,
            State::Failed => Self::Failed,
            State::Cancelled | State::Skipped => Self::Canceled,
        }
    }

    pub fn name(self) -> &'static str {
        ["waiting", "running", "finished", "failed", "canceled", "aborted", "opened"][self as usize]
    }

    pub fn states(self) -> impl Iterator<Item = State> {
        State::ALL.into_iter().filter(move |state| Self::of(*state) == self)
    }
}
