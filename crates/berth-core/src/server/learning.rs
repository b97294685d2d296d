//! The server's part in learning.

use std::time::{Duration, Instant};

use super::Server;
use crate::learn::{Prediction, Survey, Surveyed};
use crate::{JobId, StepId};

impl Server {
    /// To be called after [`Self::poll_commit`], until it gives nothing.
    pub fn poll_survey(&mut self) -> Option<Survey> {
        None
    }

    pub fn handle_survey(&mut self, _subject: StepId, _surveyed: Surveyed, _now: Instant) {}

    /// Of an unfinished task; without an index, of the job's waiting task that is next.
    pub fn prediction(&self, _job: JobId, _index: Option<u64>, _now: Instant) -> Option<Prediction> {
        None
    }

    /// Until the job's last task has ended, if as many run at once as now.
    pub fn time_to_finish(&self, _job: JobId, _now: Instant) -> Option<Duration> {
        None
    }
}
