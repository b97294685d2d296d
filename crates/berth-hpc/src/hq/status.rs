//! The states of jobs and tasks, by HyperQueue's names.

use berth_core::State;
use berth_core::job::Intake;
use berth_wire::api::JobSummary;
use clap::ValueEnum;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Status {
    Waiting,
    Running,
    Finished,
    Failed,
    Canceled,
    /// No job or task ever is.
    Aborted,
    /// An open job whose tasks have all succeeded.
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

    /// An open job with nothing to do goes by its tasks so far.
    pub fn of_job(job: &JobSummary) -> Self {
        match job.intake {
            Intake::Open if job.counts[State::Succeeded] == job.counts.total() => Self::Opened,
            Intake::Open => Self::of(Intake::Closed.state(&job.counts)),
            Intake::Closed | Intake::CutShort => Self::of(job.state()),
        }
    }

    pub fn name(self) -> &'static str {
        ["waiting", "running", "finished", "failed", "canceled", "aborted", "opened"][self as usize]
    }

    pub fn states(self) -> impl Iterator<Item = State> {
        State::ALL.into_iter().filter(move |state| Self::of(*state) == self)
    }
}
