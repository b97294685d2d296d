//! What users are told of the future.

use std::time::{Duration, Instant};

use super::Server;
use crate::learn::Prediction;
use crate::time::{between, seconds};
use crate::{JobId, State, StepId, Tries};

/// Of a workflow with more steps that are not done, nothing is predicted.
const MOST_STEPS: usize = 10_000;

impl Server {
    /// Every running task of the job, with when it started.
    fn running_in(&self, job: JobId) -> impl Iterator<Item = (StepId, Tries, u64, u64)> {
        let loans = self
            .peers
            .values()
            .flat_map(|peer| peer.loans.values())
            .filter(move |loan| loan.record.step.job == job);
        let plain = loans.flat_map(|loan| {
            loan.running
                .iter()
                .map(|(index, start)| (loan.record.step, loan.record.tries, *index, start.started_ms))
        });
        let gangs = self.gangs.values().map(|gang| &gang.record).filter(move |gang| gang.step.job == job);
        plain.chain(gangs.filter_map(|gang| Some((gang.step, gang.tries, gang.index, gang.started_ms?))))
    }

    /// The job's tasks that are lent and have not started.
    fn queued_in(&self, job: JobId) -> impl Iterator<Item = (StepId, Tries, std::ops::Range<u64>)> {
        let loans = self.peers.values().flat_map(|peer| peer.loans.values()).map(|loan| &loan.record);
        let gangs = self.gangs.values().map(|gang| &gang.record).filter(|gang| gang.started_ms.is_none());
        let all = loans
            .map(|loan| (loan.step, loan.tries, loan.unstarted.clone()))
            .chain(gangs.map(|gang| (gang.step, gang.tries, gang.index..gang.index + 1)));
        all.filter(move |(step, _, indexes)| step.job == job && !indexes.is_empty())
    }

    fn waiting_in(&self, job: JobId) -> impl Iterator<Item = (StepId, Tries, std::ops::Range<u64>)> {
        let steps = self.jobs.get(job).into_iter().flat_map(|open| (0..).zip(&open.steps));
        let at_rest =
            steps.filter(|(_, step)| step.counts()[State::Waiting] > 0).flat_map(move |(position, step)| {
                let (id, progress) = (StepId { job, position }, step.progress());
                Vec::from_iter(
                    progress
                        .at_rest()
                        .flat_map(|(tries, set)| set.ranges().map(move |run| (id, *tries, run))),
                )
            });
        self.queued_in(job).chain(at_rest)
    }

    /// Of an unfinished task; without an index, of the job's first that waits.
    pub fn prediction(&self, job: JobId, index: Option<u64>, now: Instant) -> Option<Prediction> {
        let running = self.running_in(job).find(|(_, _, own, _)| Some(*own) == index);
        let running = running.map(|(step, tries, index, started_ms)| {
            (step, tries, index, between(started_ms, self.epoch.unix_ms(now)))
        });
        let (step, tries, index, age) = running.or_else(|| {
            let (step, tries, run) =
                self.waiting_in(job).find(|(.., run)| index.is_none_or(|index| run.contains(&index)))?;
            Some((step, tries, index.unwrap_or(run.start), Duration::ZERO))
        })?;
        // Of a task that goes on from a checkpoint, it is not known how far it has come.
        let study = self.jobs.study(step).filter(|_| tries.continues == 0)?;
        let prediction = study.prediction(index, age.max(tries.at_least()))?;
        Some(Prediction { memory_bytes: Some(tries.memory_bytes).filter(|bytes| *bytes > 0), ..prediction })
    }

    /// Until the job's last task has ended, if as many run at once as now. None unless all its steps have shown their durations.
    pub fn time_to_finish(&self, job: JobId, now: Instant) -> Option<Duration> {
        let (now_ms, open) = (self.epoch.unix_ms(now), self.jobs.get(job)?);
        let running = Some(open.counts[State::Running])
            .filter(|running| *running > 0 && open.steps.len() <= MOST_STEPS)?;
        let study = |step| {
            self.jobs
                .study(step)
                .filter(|study| study.estimate(None).is_some() && study.mean(now_ms) >= crate::learn::SLOW)
        };
        let (mut total, mut longest) = (0.0, 0.0_f64);
        // A few thousand speak for any number.
        let every = running.div_ceil(4_096) as usize;
        for (step, tries, index, started_ms) in self.running_in(job).step_by(every) {
            let age = between(started_ms, now_ms);
            let rest = study(step)?
                .estimate(Some(index))?
                .beyond(age.max(tries.at_least()))
                .quantile(0.5)
                .saturating_sub(age)
                .as_secs_f64();
            (total, longest) = (total + rest * every as f64, longest.max(rest));
        }
        for (step, _, indexes) in self.waiting_in(job) {
            let (sum, most) = study(step)?.total(indexes)?;
            (total, longest) = (total + sum, longest.max(most));
        }
        Some(seconds(longest.max(total / running as f64)))
    }
}
